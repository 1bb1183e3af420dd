"""The ledger's locking, durability and detection of corrupt files."""

import os
from pathlib import Path

import pytest

from peerfit.core.errors import InputError
from peerfit.privacy.dp.ledger import (
    LEDGER_FILE,
    REPLICA_FILE,
    RUNNING_FILE,
    Ledger,
    lock_ledger,
    read_ledger,
    read_spent_budget,
    set_cap,
)
from peerfit.privacy.dp.ledger_files import LedgerEntry, ReplayRecord

FORMATS_DIRECTORY = Path(__file__).parents[2] / "formats"


def test_locked_ledger_can_be_read_but_not_changed(tmp_path):
    with lock_ledger(tmp_path):
        with pytest.raises(InputError, match="Another run"):
            set_cap(tmp_path, 5)
        assert not read_spent_budget(tmp_path).mu_per_run
    set_cap(tmp_path, 5)


@pytest.mark.parametrize(
    ("version", "expected_mu_per_run", "expected_cap"), [(1, (6,), None), (2, (6, 0.5), 50)]
)
def test_released_ledger_keeps_its_total_and_is_refused_if_corrupt(
    tmp_path, version, expected_mu_per_run, expected_cap
):
    path = tmp_path / LEDGER_FILE
    content = (FORMATS_DIRECTORY / f"version-{version}" / LEDGER_FILE).read_bytes()
    truncations = [content[:length] for length in (0, -1, -100, 4096)]
    for corrupt_content in (*truncations, content + b"x", b"text " * 100):
        path.write_bytes(corrupt_content)
        with pytest.raises(InputError, match="is damaged"), lock_ledger(tmp_path):
            pass
    path.write_bytes(content)
    assert read_spent_budget(tmp_path).mu_per_run == expected_mu_per_run
    assert read_ledger(tmp_path).cap == expected_cap
    set_cap(tmp_path, 60)
    assert read_spent_budget(tmp_path).mu_per_run == expected_mu_per_run


def test_flipped_bit_is_detected_or_has_no_effect(tmp_path):
    ledger = Ledger(tmp_path, [LedgerEntry("now", "ab", 0.7, "cd")], 9.0)
    ledger.save()
    path = tmp_path / LEDGER_FILE
    content = path.read_bytes()
    nonzero_offsets = [offset for offset, byte in enumerate(content) if byte]
    detection_count = 0
    for offset in nonzero_offsets:
        corrupt_content = bytearray(content)
        corrupt_content[offset] ^= 1 << (offset % 8)
        path.write_bytes(corrupt_content)
        try:
            assert read_ledger(tmp_path) == ledger
        except InputError:
            detection_count += 1
    assert detection_count > 100


def test_deleted_or_restored_database_keeps_the_totals_and_drops_replay_secrets(tmp_path):
    entry = LedgerEntry("now", "ab", 0.3, "cd", ReplayRecord("rows", "secret"))
    ledger = Ledger(tmp_path, [entry])
    ledger.save()
    path = tmp_path / LEDGER_FILE
    backup = path.read_bytes()
    entry.mu = 0.7
    ledger.cap = 9.0
    ledger.queried_id_count = 3
    ledger.save()
    assert read_ledger(tmp_path) == ledger
    assert b"secret" not in (tmp_path / REPLICA_FILE).read_bytes()

    expected = Ledger(tmp_path, [LedgerEntry("now", "ab", 0.7, "cd")], 9.0, 3)
    path.write_bytes(backup)
    assert read_ledger(tmp_path) == expected
    path.unlink()
    assert read_ledger(tmp_path) == expected

    path.write_bytes(b"")
    with pytest.raises(InputError, match="Delete it"):
        read_spent_budget(tmp_path)
    (tmp_path / REPLICA_FILE).write_bytes(b"")
    with pytest.raises(InputError, match="latest backup"):
        read_spent_budget(tmp_path)


def test_crash_leaves_the_actual_cost_or_the_full_budget_if_the_record_is_corrupt(tmp_path):
    entry = LedgerEntry("now", "ab", 0, "cd", ReplayRecord("rows", "secret"))
    crashed_ledger = Ledger(tmp_path, [LedgerEntry("then", "ef", 2.0), entry])
    for entry.mu in (0.1, 0.25, 0.5):
        entry.script.releases.append(["query digest", "key"])
        crashed_ledger.record_charge(entry, 1.0)
        assert read_ledger(tmp_path).entries == crashed_ledger.entries

    path = tmp_path / RUNNING_FILE
    content = path.read_bytes()
    for corrupt_content in (b"", content[:-1], content.replace(b"0.5", b"0.1")):
        path.write_bytes(corrupt_content)
        assert read_ledger(tmp_path).entries[1] == LedgerEntry("now", "ab", 1.0, "cd")
    path.unlink()
    assert read_spent_budget(tmp_path).mu_per_run == (2, 1)

    path.write_bytes(content)
    (tmp_path / LEDGER_FILE).unlink()
    with lock_ledger(tmp_path):
        pass
    assert not path.exists()
    assert read_ledger(tmp_path).entries == crashed_ledger.entries


def test_closed_ledger_cannot_overwrite_later_changes(tmp_path):
    with lock_ledger(tmp_path) as closed_ledger:
        pass
    set_cap(tmp_path, 5)
    with pytest.raises(InterruptedError):
        closed_ledger.save()
    assert read_ledger(tmp_path).cap == 5


def test_saving_ends_by_syncing_the_directory(tmp_path, monkeypatch):
    synced_inodes = []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced_inodes.append(os.fstat(descriptor).st_ino)
    )
    Ledger(tmp_path).save()
    assert synced_inodes[-1] == tmp_path.stat().st_ino
