"""Version 2 ledger totals, and federation files with `min_peers`. Never regenerate the fixtures."""

import shutil
from pathlib import Path

import pytest

from peerfit.peers.federation import read_federation
from peerfit.privacy.dp.ledger import read_ledger

VERSION_2_DIRECTORY = Path(__file__).with_name("version-2")


def test_totals_file_alone_preserves_spent_budget_and_cap(tmp_path):
    shutil.copy(VERSION_2_DIRECTORY / "totals.db", tmp_path)
    ledger = read_ledger(tmp_path)
    assert ledger.spent_budget.mu == pytest.approx(1, abs=0.02)
    assert ledger.cap == 8


def test_federation_file_preserves_min_peers_and_fingerprint():
    federation = read_federation(VERSION_2_DIRECTORY / "min-peers.toml")
    assert federation.plan.min_peers == 2
    assert federation.fingerprint == "c7ee-5f49-6216-606d-e67f-e4e4-cc14-ca8e"
