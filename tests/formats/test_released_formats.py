"""Models and identities saved by a release must load in later ones. Never regenerate fixtures."""

import io
import shutil
from pathlib import Path

import pandas as pd
import pytest
from commands import run_peerfit
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from peerfit.peers.identity import read_public_identity
from peerfit.peers.site import open_site
from peerfit.privacy.dp import ledger

VERSION_1_DIRECTORY = Path(__file__).with_name("version-1")
MODEL_PATHS = sorted(Path(__file__).parent.glob("version-*/*.safetensors"))
# The fixture cards belong to the private keys 1 and 2, so that no key file is committed.
SOUTH_PRIVATE_VALUE = 2


@pytest.mark.parametrize(
    "model_path", MODEL_PATHS, ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_saved_model_reproduces_recorded_predictions(model_path):
    result = run_peerfit("predict", model_path, VERSION_1_DIRECTORY / "rows.csv")
    assert result.exit_code == 0, result.stderr
    expected = pd.read_csv(model_path.with_suffix(".csv"))
    actual = pd.read_csv(io.StringIO(result.stdout))
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)


def test_version_1_identity_preserves_peer_index_and_ledger(tmp_path):
    private_key = ec.derive_private_key(SOUTH_PRIVATE_VALUE, ec.SECP256R1())
    pem = private_key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (tmp_path / "private.key").write_bytes(pem)
    shutil.copy(VERSION_1_DIRECTORY / "ledger.db", tmp_path)

    site = open_site(VERSION_1_DIRECTORY / "federation.toml", tmp_path)

    expected_identity = read_public_identity(VERSION_1_DIRECTORY / "south.card")
    assert site.federation.public_identities[site.peer_index] == expected_identity
    assert site.federation.plan.classes == ("high", "low")
    assert site.federation.plan.epsilon == 10
    assert site.federation.fingerprint == "19c8-4b99-6afc-c96f-78aa-b900-e6d5-d2d8"
    assert "mu 6 " in str(ledger.read_spent_budget(tmp_path))
