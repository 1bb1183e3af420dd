"""Tests of each command's `--help` output."""

import re

import pytest
from commands import run_peerfit

from peerfit.cli.main import COMMANDS

# The start of each positional argument's help text.
ARGUMENT_HELP_BY_COMMAND = {
    "simulate": ["The data files"],
    "predict": ["The --out directory", "The files with the rows to predict"],
    "evaluate": ["The --out directory", "A file of labelled rows"],
    "explain": ["The --out directory", "The file with the rows to explain"],
    "adapt": ["The --out directory", "The files with all of the site's rows"],
    "suggest": ["The --out directory", "The file with the candidate rows"],
    "keygen": ["This peer's name"],
    "init": ["Each peer's card file"],
    "split": ["The data files"],
    "peer": ["The federation file that all peers share"],
    "ledger": ["The identity directory"],
    "audit": ["The data files"],
    "demo": ["The demonstration to run"],
    "reproduce": ["all; a method"],
}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_describes_each_positional_argument(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")  # Wide enough that no help text wraps.
    result = run_peerfit(command, "--help")
    assert result.exit_code == 0
    plain_text = re.sub(r"\x1b\[[\d;]*m", "", result.stdout)  # CI can force colours.
    arguments_section = plain_text.partition(" Arguments ")[2].partition(" Options ")[0]
    for expected_text in ARGUMENT_HELP_BY_COMMAND[command]:
        assert expected_text in arguments_section
