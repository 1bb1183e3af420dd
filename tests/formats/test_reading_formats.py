"""Version 2 federation files with column types, and parser files. Never regenerate the fixtures."""

from dataclasses import replace
from pathlib import Path

import pytest

from peerfit.core.errors import InputError
from peerfit.datasets.table import Parser
from peerfit.peers.federation import read_federation
from peerfit.workflows.parser_file import load_parsers, serialise_parsers

VERSION_1_DIRECTORY = Path(__file__).with_name("version-1")
VERSION_2_DIRECTORY = Path(__file__).with_name("version-2")


def test_federation_file_preserves_column_types_and_fingerprint(tmp_path):
    federation = read_federation(VERSION_2_DIRECTORY / "federation.toml")
    assert federation.plan.types == {"diagnosis": "category"}
    assert federation.fingerprint == "7ae3-1ec2-b161-c0c8-7bbb-29e8-d0df-e24c"

    path = tmp_path / "federation.toml"
    federation.save(path)
    assert "version = 2" in path.read_text()
    assert read_federation(path) == federation

    # Without column types, the file is written in version 1.
    replace(federation, plan=replace(federation.plan, types={})).save(path)
    assert path.read_text() == (VERSION_1_DIRECTORY / "federation.toml").read_text()


def test_parser_file_loads_all_fields_and_round_trips(tmp_path):
    expected = {
        "weight": Parser("decimal-comma", "kg"),
        "seen": Parser("month-first"),
        "smoker": Parser(answers=("t", "f")),
    }
    assert load_parsers(VERSION_2_DIRECTORY) == expected
    (tmp_path / "parsers.json").write_bytes(serialise_parsers(expected))
    assert load_parsers(tmp_path) == expected


@pytest.mark.parametrize(
    ("content", "expected_message"), [('{"vers', "damaged"), ('{"version": 9}', "Upgrade")]
)
def test_truncated_or_newer_parser_file_is_rejected(tmp_path, content, expected_message):
    (tmp_path / "parsers.json").write_text(content)
    with pytest.raises(InputError, match=expected_message):
        load_parsers(tmp_path)
