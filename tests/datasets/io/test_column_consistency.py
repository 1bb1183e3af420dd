"""A column is parsed identically at each site and in prediction, and ambiguities are reported."""

import io

import numpy as np
import pandas as pd
import pytest
from commands import run_peerfit
from tables import (
    format_csv,
    get_column_values,
    make_clinic_rows,
    write_and_read_dataset,
    write_data_file,
)

from peerfit.core.errors import InputError
from peerfit.datasets.dataset import concatenate_datasets
from peerfit.datasets.io.batch_reader import SchemaReader
from peerfit.datasets.labels import encode_labels, find_classes
from peerfit.datasets.schema import Schema
from peerfit.evaluation.data_checks import check_data_quality
from peerfit.workflows.parser_file import get_column_parsers


def make_dataset(directory, cells, labels="ab", column_name="x", file_name="data.csv", **options):
    """Read a file with a numeric `dose`, a column of `cells`, and a target that cycles `labels`."""
    rows = [
        [index % 7 + 0.5, cell, labels[index % len(labels)]] for index, cell in enumerate(cells)
    ]
    header = ["dose", column_name, "y"]
    return write_and_read_dataset(directory, [header, *rows], "y", file_name, **options)


def parse_for_prediction(directory, training_dataset, cells):
    """Return the values of `cells`, parsed like the column `x` of `training_dataset`."""
    schema = Schema({"x": training_dataset.features["x"].column_type}, "y")
    path = write_data_file(directory, [["dose", "x"], *([1, cell] for cell in cells)], "new.csv")
    reader = SchemaReader(schema, get_column_parsers(training_dataset))
    return get_column_values(reader.read_dataset(path).features["x"])


@pytest.mark.parametrize("training_cells", [("TRUE", "FALSE"), ("t", "f"), ("Y", "N"), (1, 0)])
@pytest.mark.parametrize("new_cells", [("Yes", "No"), ("T", "F"), ("1", "0"), ("1.0", "0.0")])
def test_boolean_spellings_are_equivalent_in_prediction(tmp_path, training_cells, new_cells):
    dataset = make_dataset(tmp_path, training_cells * 2)
    expected = get_column_values(dataset.features["x"])[:2]
    assert parse_for_prediction(tmp_path, dataset, new_cells) == expected


def test_boolean_class_spellings_are_merged_across_files(tmp_path):
    label_spellings = ["Yes", "No"], ["FALSE", "TRUE"], "10"
    datasets = [make_dataset(tmp_path, [1, 2], labels) for labels in label_spellings]
    classes = find_classes(datasets, None)
    assert classes == ("No", "Yes")
    assert encode_labels(concatenate_datasets(datasets), classes).tolist() == [1, 0, 0, 1, 1, 0]
    assert find_classes([make_dataset(tmp_path, [1] * 3, "FNT")], None) == ("F", "N", "T")


@pytest.mark.parametrize(
    ("training_template", "other_template", "message"),
    [("{} kg", "{} lbs", "'kg'.*'lb'|'lb'.*'kg'"), ("CHF {}", "{} €", "'CHF'.*'EUR'|'EUR'.*'CHF'")],
)
def test_unit_conflict_error_names_both_units(tmp_path, training_template, other_template, message):
    training_cells = [training_template.format(value) for value in range(30)]
    other_cells = [other_template.format(value) for value in range(30)]
    dataset = make_dataset(tmp_path, training_cells)
    with pytest.raises(InputError, match=message):
        concatenate_datasets([dataset, make_dataset(tmp_path, other_cells)])
    with pytest.raises(InputError, match=message):
        parse_for_prediction(tmp_path, dataset, other_cells[:1])
    with pytest.raises(InputError, match=message):
        make_dataset(tmp_path, training_cells + other_cells)
    mixed_cells = [training_cells[3], "4", training_cells[5], other_cells[6]]
    assert parse_for_prediction(tmp_path, dataset, mixed_cells) == [3, 4, 5, None]


@pytest.mark.parametrize(
    ("column_type", "cells", "expected"),
    [
        ("category", ["428", "250", "V45"], ["428", "250", "V45"]),
        ("number", ["1", "3+", "3+", "many"], [1, 3, 3, None]),
        ("date", ["19700102", "19700201"], [1, 31]),
    ],
)
def test_declared_type_overrides_inference(tmp_path, column_type, cells, expected):
    column = make_dataset(tmp_path, cells, types={"X": column_type}).features["x"]
    assert column.column_type == column_type
    assert get_column_values(column) == expected


def test_declared_type_that_matches_no_cell_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"column 'x' has no valid date\. .* value is 'red'"):
        make_dataset(tmp_path, ["red"] * 3, types={"x": "date"})


@pytest.mark.parametrize("marker", [".", "-", "n.a."])
def test_missing_marker_among_numeric_classes_is_unlabelled(tmp_path, marker):
    dataset = make_dataset(tmp_path, [1] * 6, [marker, "0", marker, "1", marker, marker])
    assert get_column_values(dataset.target) == [None, 0, None, 1, None, None]


def test_censored_target_is_read_as_its_bound(tmp_path):
    dataset = make_dataset(tmp_path, [1] * 60, [*range(60, 90), *[">90"] * 25, *["< 5"] * 5])
    assert get_column_values(dataset.target)[29:56] == [89, *[90] * 25, 5]
    income_dataset = make_dataset(tmp_path, [1] * 4, ["<=50K", ">50K"])
    assert find_classes([income_dataset], None) == ("<=50K", ">50K")


@pytest.mark.parametrize(
    ("column_name", "cells", "expected_note"),
    [
        ("patient_id", ["", *range(1001, 1060)], "left out: it is a row number or a key"),
        ("patient_id", [1001, *range(1001, 1090)], "1 of its values repeat. Add `id=patient_id`"),
        ("patient", [f"P{index // 3}" for index in range(90)], "Add `id=patient`"),
        ("x", ["1,4", "2", "2,3"] * 9, "`type=x=category`"),
        ("x", [*range(100, 200), *["V45", "E8"] * 15], "`type=x=category`"),
    ],
)
def test_suspect_column_is_reported(tmp_path, column_name, cells, expected_note):
    assert expected_note in " ".join(make_dataset(tmp_path, cells, column_name=column_name).notes)


def test_data_quality_warnings(tmp_path):
    def collect_warnings(*datasets):
        return " ".join(check_data_quality(datasets, find_classes(datasets, None)))

    noise = np.random.default_rng(0).normal(size=300).round(3)
    assert collect_warnings(make_dataset(tmp_path, noise)) == ""

    class_leakage = make_dataset(tmp_path, [7, 3] * 50)
    assert "'x' almost determines the target" in collect_warnings(class_leakage)
    regression_leakage = make_dataset(tmp_path, np.exp(noise), noise)
    assert "'x' almost determines the target" in collect_warnings(regression_leakage)

    high_cardinality = make_dataset(tmp_path, [f"{index // 2}/80" for index in range(300)])
    assert "'x' is of little or no use" in collect_warnings(high_cardinality)

    subtotal_row = make_dataset(tmp_path, [*["north"] * 40, "North total", *["south"] * 40])
    assert "'North total' among its values" in collect_warnings(subtotal_row)

    misspelt_label = make_dataset(tmp_path, noise[:41], ["well", "ill"] * 20 + ["wel"])
    assert "'wel' has only 1 row (first on line 42)" in collect_warnings(misspelt_label)

    different_class_codes = [
        make_dataset(tmp_path, noise, labels, file_name=f"{labels}.csv") for labels in ("01", "12")
    ]
    assert "has the classes '0', '1', and" in collect_warnings(*different_class_codes)


@pytest.mark.parametrize(
    ("subheader", "footer"),
    [
        ("", "Total,600,,,\n,,,,\nSource: finance office,,,,\n"),
        ("", "Average,5,,,\nGrand total,600,,,\n\n* Provisional\nPrinted on 3 May\n"),
        (",mg,-,,\n", ""),
        (",Open-Ended Response,Response,Response,Response\n", ""),
        ('Who?,How much?,Where?,When?,How?\n"{""id"":""Q1""}",{Q2},{Q3},{Q4},{Q5}\n', ""),
    ],
)
def test_subheaders_and_footers_are_dropped_and_reported(tmp_path, subheader, footer):
    header, *rows = make_clinic_rows(30)
    content = format_csv([header]) + subheader + format_csv(rows) + footer
    dataset = write_and_read_dataset(tmp_path, content, "outcome", id="patient")
    assert get_column_values(dataset.features["dose"]) == [row[1] for row in rows]
    assert "was left out" in dataset.notes[-1]


def test_names_that_differ_only_in_case_need_an_exact_match(tmp_path):
    content = "ab,y,AB\n1,a,3\n2,b,4\n"
    dataset = write_and_read_dataset(tmp_path, content, "y", ignore=("AB",))
    assert get_column_values(dataset.features.columns[0]) == [1, 2]
    with pytest.raises(InputError, match="has 'ab', 'AB'"):
        write_and_read_dataset(tmp_path, content, "y", ignore=("Ab",))


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("in_cell_separator", ",;|")
def test_separator_is_detected_from_column_names(tmp_path, separator, in_cell_separator):
    tags = in_cell_separator.join("abc")
    rows = [["tags", "y"], *([tags, "ab"[index % 2]] for index in range(6))]
    dataset = write_and_read_dataset(tmp_path, format_csv(rows, delimiter=separator), "y")
    assert get_column_values(dataset.features["tags"]) == [tags] * 6


def test_predict_command_parses_ambiguous_cells_as_in_training(tmp_path):
    header = ["x", "day", "y"]
    rows = []
    for index in range(80):
        amount = f"{index / 8:.3f}".replace(".", ",")
        date = f"{index % 12 + 1}/{index % 28 + 1}/2024"
        rows.append([amount, date, "b" if index > 40 else "a"])
    ambiguous_index = 10
    assert rows[ambiguous_index][:2] == ["1,250", "11/11/2024"]
    training_path = write_data_file(tmp_path, [header, *rows])
    single_row_path = write_data_file(tmp_path, [header, rows[ambiguous_index]], "single.csv")
    model_directory = tmp_path / "run"
    options = "--target", "y", "--strategy", "hdssl", "--test", 0, "--out", model_directory
    assert run_peerfit("simulate", training_path, *options).exit_code == 0

    def predict_probabilities(path):
        output = run_peerfit("predict", model_directory, path).stdout
        return pd.read_csv(io.StringIO(output))["probability_a"]

    expected = predict_probabilities(training_path)[ambiguous_index]
    assert predict_probabilities(single_row_path)[0] == pytest.approx(expected, abs=1e-8)
