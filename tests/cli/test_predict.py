"""Tests of `peerfit predict`: input formats, batching and the output file."""

import csv
import io
import tracemalloc

import numpy as np
import pytest
from commands import run_peerfit
from tables import format_csv, make_clinic_rows, write_data_file

from peerfit.datasets.dataset import ReadOptions
from peerfit.datasets.io import csv_reader
from peerfit.datasets.io.reader import read_dataset
from peerfit.models.model import Model

# The columns are patient, dose, ward, seen and outcome.
TABLE = make_clinic_rows()
HEADER, *ROWS = TABLE


def train_model(working_directory, *arguments):
    """Run `simulate` with `arguments` and no test set, and return the model directory."""
    model_directory = working_directory / "model"
    result = run_peerfit("simulate", *arguments, "--test", 0, "--out", model_directory)
    assert result.exit_code == 0, result.stderr
    return model_directory


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A directory with a classifier that was trained on `TABLE`."""
    directory = tmp_path_factory.mktemp("predict")
    options = ("--target", "outcome", "--id", "patient", "--missing", -9, "--strategy", "hdssl")
    return train_model(directory, write_data_file(directory, TABLE), *options)


@pytest.fixture
def small_blocks(monkeypatch):
    """Make the CSV reader split even a small file into several batches."""
    monkeypatch.setattr(csv_reader, "_MIN_BLOCK_SIZE", 500)
    monkeypatch.setattr(csv_reader, "_BLOCK_SIZE_PER_COLUMN", 0)


def run_predict(*arguments):
    """Run `predict` with `arguments`, and return its output rows, as dicts, and its stderr."""
    result = run_peerfit("predict", *arguments)
    assert result.exit_code == 0, result.stderr
    return list(csv.DictReader(io.StringIO(result.stdout))), result.stderr


def get_probabilities(predictions):
    return [float(row["probability_Well"]) for row in predictions]


def test_output_has_one_line_per_row_in_input_order(model_directory, tmp_path, small_blocks):
    data_path = write_data_file(tmp_path, TABLE)
    predictions, stderr = run_predict(model_directory, data_path)
    assert list(predictions[0]) == ["patient", "prediction", "probability_ill", "probability_Well"]
    assert [row["patient"] for row in predictions] == [row[0] for row in ROWS]
    is_correct = [
        prediction["prediction"] == row[-1]
        for prediction, row in zip(predictions, ROWS, strict=True)
    ]
    assert np.mean(is_correct) > 0.9
    features = read_dataset(data_path, ReadOptions("outcome", "patient")).features
    expected = Model.load(model_directory).predict(features)
    np.testing.assert_allclose(get_probabilities(predictions), expected[:, 1], atol=1e-9)
    assert stderr == ""


def test_predictions_do_not_depend_on_column_order_or_file_format(
    model_directory, tmp_path, small_blocks
):
    # Only the last row's date is unambiguously day-first.
    rows_by_day = sorted(ROWS, key=lambda row: row[3][-2:])
    rows = [*rows_by_day[:30], rows_by_day[-1]]
    reformatted_table = [[" SEEN", "remark", "Ward", "dose"]]
    for _, dose, ward, iso_date, _ in rows:
        day_first_date = "/".join(reversed(iso_date.split("-")))
        reformatted_table.append([day_first_date, "x", ward.upper(), str(dose).replace(".", ",")])
    content = format_csv(reformatted_table, delimiter=";").encode("utf-16")

    actual, stderr = run_predict(model_directory, write_data_file(tmp_path, content))
    expected, _ = run_predict(model_directory, write_data_file(tmp_path, [HEADER, *rows]))
    assert get_probabilities(actual) == pytest.approx(get_probabilities(expected))
    assert "does not use 'remark'" in stderr


def test_missing_unparsable_and_unseen_values_are_reported(model_directory, tmp_path):
    text = "dose,ward,seen\n,East,2024-03-01\n-9,East,2024-03-01\nlots,East,2024-03-01\n2,Nord,\n"
    predictions, stderr = run_predict(model_directory, write_data_file(tmp_path, text))
    assert len(predictions) == 4
    assert predictions[0] == predictions[1] == predictions[2]
    assert "4 cells are missing, in 'dose', 'seen'" in stderr
    assert "'lots' (first on line 4)" in stderr
    assert "in 1 row, column 'ward' has a category that was unseen" in stderr
    assert "'Nord'" in stderr


def test_single_row_is_parsed_with_the_training_column_types(tmp_path):
    table = [["rooms", "y"], *[["1", "a"], ["2", "b"], ["3+", "a"]] * 20]
    options = ("--target", "y", "--strategy", "hdssl")
    model_directory = train_model(tmp_path, write_data_file(tmp_path, table), *options)
    predictions, _ = run_predict(model_directory, write_data_file(tmp_path, "rooms\n2.0\n"))
    assert predictions[0]["prediction"] == "b"


def test_multiple_files_are_concatenated(model_directory, tmp_path):
    path_without_ids = write_data_file(tmp_path, [row[1:] for row in TABLE[:3]], "a.csv")
    path_with_ids = write_data_file(tmp_path, TABLE[:2], "b.csv")
    predictions, _ = run_predict(model_directory, path_without_ids, path_with_ids)
    assert [row["patient"] for row in predictions] == ["", "", "000"]
    probabilities = get_probabilities(predictions)
    assert probabilities[0] == probabilities[2]


def test_headerless_file_may_omit_the_target_column(tmp_path):
    rows = [[dose * 2 + 1, dose, ward] for _, dose, ward, _, _ in ROWS]
    options = ("--no-header", "--target", "column1", "--strategy", "hdssl")
    model_directory = train_model(tmp_path, write_data_file(tmp_path, rows), *options)
    expected, _ = run_predict(model_directory, write_data_file(tmp_path, rows))
    actual, _ = run_predict(model_directory, write_data_file(tmp_path, [row[1:] for row in rows]))
    assert actual == expected
    y_pred = [float(row["prediction"]) for row in actual]
    y_true = [row[0] for row in rows]
    assert np.corrcoef(y_pred, y_true)[0, 1] > 0.98


def test_column_split_model_accepts_one_file_or_one_per_peer(tmp_path):
    owner_table = [[row[0], row[1], row[4]] for row in TABLE]
    # The guest's rows are reversed, and lack the first patient.
    guest_table = [[row[0], row[2], row[3]] for row in [HEADER, *reversed(ROWS[1:])]]
    owner_path = write_data_file(tmp_path, owner_table, "a.csv")
    guest_path = write_data_file(tmp_path, guest_table, "b.csv")
    options = ["--target", "outcome", "--id", "patient"]
    options += ["--split", "columns", "--strategy", "vdssl"]
    model_directory = train_model(tmp_path, owner_path, guest_path, *options)

    expected, _ = run_predict(model_directory, write_data_file(tmp_path, TABLE))
    actual, stderr = run_predict(model_directory, owner_path, guest_path)
    assert set(actual[0].values()) == {"000", ""}
    assert get_probabilities(actual[1:]) == pytest.approx(get_probabilities(expected[1:]))
    assert "No prediction for 1 of 120 rows" in stderr


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("doses,ward,seen\n1,East,\n", "no column 'dose'. Did you mean 'doses'?"),
        ("x,ward\n1,East\n", "lacks columns that the model needs: 'dose', 'seen'"),
        ("dose,ward,seen\n1,East,45306\n1,East,45307\n", "needs dates in column 'seen'"),
        (format_csv(TABLE) + "1,2\n", "line 122: 2 cells"),
    ],
    ids=["misspelt column", "absent columns", "wrong type", "short last row"],
)
def test_invalid_input_preserves_the_existing_output_file(
    model_directory, tmp_path, small_blocks, text, expected_message
):
    output_path = write_data_file(tmp_path, "old", "out.csv")
    data_path = write_data_file(tmp_path, text)
    result = run_peerfit("predict", model_directory, data_path, "--out", output_path)
    assert result.exit_code == 2
    assert expected_message in result.stderr
    assert output_path.read_text() == "old"
    assert set(tmp_path.iterdir()) == {data_path, output_path}


def test_output_never_overwrites_an_input(model_directory, tmp_path):
    data_path = write_data_file(tmp_path, TABLE)
    symlink_path = tmp_path / "link.csv"
    symlink_path.symlink_to(data_path)
    for output_path in data_path, symlink_path, model_directory / "model.safetensors":
        original_bytes = output_path.read_bytes()
        result = run_peerfit("predict", model_directory, data_path, "--out", output_path)
        assert result.exit_code == 2
        assert output_path.read_bytes() == original_bytes


def test_peak_memory_does_not_grow_with_the_row_count(model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_reader, "_MIN_BLOCK_SIZE", 64 * 1024)
    output_path = tmp_path / "out.csv"
    peak_bytes = {}
    for copy_count in 1, 100, 400:  # The first run is a warm-up.
        data_path = write_data_file(tmp_path, [HEADER, *ROWS * copy_count])
        tracemalloc.start()
        result = run_peerfit("predict", model_directory, data_path, "--out", output_path)
        _, peak_bytes[copy_count] = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert result.exit_code == 0
    assert peak_bytes[400] < 1.2 * peak_bytes[100]
    assert output_path.read_text().count("\n") == 1 + 400 * len(ROWS)
