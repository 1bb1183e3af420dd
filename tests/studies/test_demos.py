"""Tests of `peerfit demo`: each attack's result, in the terminal and on the HTML page."""

import re

import pytest
from commands import run_peerfit

from peerfit.studies.audit import rvfl_inversion
from peerfit.studies.demos.digits import DISPLAYED_DIGIT_COUNT, HDSSL_OPTIONS

MIN_HDSSL_RECOVERED_FRACTION = 0.8
MAX_AUTO_INFERRED_LABEL_PERCENT = 75
TLS_RECORD_HEADER = "17 03 03"
EXTERNAL_RESOURCE_PATTERN = r"https?:|<script|<link|src=\"(?!data:)"


@pytest.fixture
def run_demo(tmp_path, monkeypatch):
    """Return a function that runs a demo with a reduced search, and returns its stdout and HTML."""
    monkeypatch.setitem(HDSSL_OPTIONS, "settings", {"nodes": 110})
    monkeypatch.setattr(rvfl_inversion, "MAX_RESTARTS", 1)

    def run_named_demo(name):
        result = run_peerfit("demo", name, "--out", tmp_path)
        assert result.exit_code == 0, result.stderr
        html = (tmp_path / f"{name}.html").read_text()
        assert not re.search(EXTERNAL_RESOURCE_PATTERN, html)
        return result.stdout, html

    return run_named_demo


def parse_fractions(pattern, text):
    """Return group 1 divided by group 2, for each match of `pattern` in `text`."""
    return [int(count) / int(total) for count, total in re.findall(pattern, text)]


def test_wiretap_reads_messages_only_without_encryption(run_demo):
    stdout, html = run_demo("wiretap")
    assert parse_fractions(r"reads (\d+) of (\d+)", stdout) == [1, 0]
    assert parse_fractions(r"(\d+) of (\d+) messages read", html) == [1, 0]
    assert TLS_RECORD_HEADER in html
    (recovered_fraction,) = parse_fractions(r"reconstructs (\d+) of (\d+)", stdout)
    assert recovered_fraction > MIN_HDSSL_RECOVERED_FRACTION
    # The first column name appears in the plaintext capture only.
    assert html.count("pixel 00") == 1


def test_neighbour_reconstructs_digits_from_hdssl_but_not_auto(run_demo):
    stdout, html = run_demo("neighbour")
    hdssl_fraction, auto_fraction = parse_fractions(r"reconstructs (\d+) of (\d+)", stdout)
    assert hdssl_fraction > MIN_HDSSL_RECOVERED_FRACTION
    assert auto_fraction == 0
    html_fractions = parse_fractions(r"(\d+) of (\d+) digits reconstructed", html)
    assert html_fractions == [hdssl_fraction, auto_fraction]
    image_row_count = 4  # The originals, the guesses of both attacks, and the baseline.
    assert html.count("<img") == image_row_count * DISPLAYED_DIGIT_COUNT


def test_labels_are_inferred_from_vdssl_but_not_auto(run_demo):
    stdout, html = run_demo("labels")
    assert "reads 100% of" in stdout
    vdssl_percent, auto_percent = map(int, re.findall(r"(\d+)% of the diagnoses right", html))
    assert vdssl_percent == 100
    assert auto_percent < MAX_AUTO_INFERRED_LABEL_PERCENT


def test_unknown_demo_name_is_rejected(tmp_path):
    result = run_peerfit("demo", "nothing", "--out", tmp_path)
    assert result.exit_code == 2
    assert "wiretap" in result.stderr
