"""Tests of `peerfit suggest`, which selects the unlabelled rows to label next."""

import csv
import io
from statistics import fmean

import pytest
from commands import run_peerfit
from tables import make_clinic_rows, write_data_file

HEADER, *ROWS = make_clinic_rows(300)
# Every third row keeps its label.
PARTLY_LABELLED_ROWS = [
    row if index % 3 == 0 else [*row[:-1], ""] for index, row in enumerate(ROWS)
]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A directory with a classifier that was trained on `PARTLY_LABELLED_ROWS`."""
    directory = tmp_path_factory.mktemp("suggest")
    data_path = write_data_file(directory, [HEADER, *PARTLY_LABELLED_ROWS])
    options = ("--target", "outcome", "--id", "patient", "--test", 0, "--out", directory)
    assert run_peerfit("simulate", data_path, *options).exit_code == 0
    return directory


def run_suggest(model_directory, data_path, suggestion_count):
    """Run `suggest`, and return its output rows, as dicts, and its stderr."""
    result = run_peerfit("suggest", model_directory, data_path, "--count", suggestion_count)
    assert result.exit_code == 0, result.stderr
    return list(csv.DictReader(io.StringIO(result.stdout))), result.stderr


def compute_mean_margin(suggestions):
    """Return the mean distance of the predicted probabilities from the decision boundary."""
    return fmean(abs(float(row["probability_ill"]) - 0.5) for row in suggestions)


def test_suggestions_are_uncertain_unlabelled_rows_with_line_numbers(model_directory, tmp_path):
    table = [["Title"], HEADER, *PARTLY_LABELLED_ROWS]
    data_path = write_data_file(tmp_path, table)
    suggestions, _ = run_suggest(model_directory, data_path, 10)
    assert len({row["patient"] for row in suggestions}) == 10
    for row in suggestions:
        patient, *_, outcome = table[int(row["line"]) - 1]
        assert patient == row["patient"]
        assert outcome == ""

    all_candidates, stderr = run_suggest(model_directory, data_path, 999)
    assert len(all_candidates) == 200
    assert "only 200 unlabelled rows" in stderr
    assert compute_mean_margin(suggestions) < compute_mean_margin(all_candidates)


def test_every_row_is_a_candidate_without_a_target_column(model_directory, tmp_path):
    data_path = write_data_file(tmp_path, [row[1:-1] for row in [HEADER, *ROWS[:5]]])
    suggestions, stderr = run_suggest(model_directory, data_path, 5)
    assert sorted(int(row["line"]) for row in suggestions) == [2, 3, 4, 5, 6]
    assert "no column 'outcome'" in stderr


def test_fully_labelled_file_is_rejected(model_directory, tmp_path):
    result = run_peerfit("suggest", model_directory, write_data_file(tmp_path, [HEADER, *ROWS]))
    assert result.exit_code == 2
    assert result.stdout == ""
    assert "Every row" in result.stderr
