"""Simulations of neighbouring datasets, which differ by one person.

That person must change no other row's assignment, and no class name in a protected output.
"""

import json
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from tables import write_and_read_dataset, write_data_file

from peerfit.core.errors import InputError
from peerfit.core.options import ExperimentOptions, PartitionOptions
from peerfit.datasets.casting import cast_column
from peerfit.datasets.holdout import select_by_hash
from peerfit.datasets.table import Table
from peerfit.peers.local_runtime import run_jobs_locally
from peerfit.reporting.text import format_privacy_notice
from peerfit.workflows.experiment import build_experiment
from peerfit.workflows.federation_setup import create_federation_from_data
from peerfit.workflows.simulation import simulate_federation

# The reader discards the cells of a text column with more distinct values than this.
MAX_DISTINCT_TEXT_COUNT = 10_000


def select_test_mask(dataset):
    return select_by_hash(dataset, 0.25, 0)


def test_exceeding_the_distinct_text_limit_keeps_the_test_split(tmp_path):
    rows = [["x", "name", "y"]]
    for index in range(MAX_DISTINCT_TEXT_COUNT + 1):
        rows.append([index / 7, f"name {index}", "ab"[index % 2]])
    at_limit = write_and_read_dataset(tmp_path, rows[:-1], "y", is_private=True)
    over_limit = write_and_read_dataset(tmp_path, rows, "y", is_private=True)

    assert at_limit.features["name"].present_mask.all()
    assert not over_limit.features["name"].present_mask.any()
    np.testing.assert_array_equal(select_test_mask(over_limit)[:-1], select_test_mask(at_limit))


@pytest.mark.parametrize("extra_label", ["ill", "1"])
def test_a_new_spelling_of_a_class_keeps_the_test_split(tmp_path, extra_label):
    rows = [["x", "y"], *([index / 7, ["ill.", "1.0"][index % 2]] for index in range(200))]
    expected = select_test_mask(write_and_read_dataset(tmp_path, rows, "y"))
    actual = select_test_mask(write_and_read_dataset(tmp_path, [*rows, [0.5, extra_label]], "y"))
    np.testing.assert_array_equal(actual[:-1], expected)


def test_casting_numbers_to_categories_keeps_the_test_split(tmp_path):
    rows = [["x", "y"], *([index % 40 / 2, index % 2] for index in range(200))]
    numeric = write_and_read_dataset(tmp_path, rows, "y")
    category_column = cast_column(numeric.features["x"], "category")
    categorical = replace(numeric, features=Table((category_column,), numeric.row_count))
    np.testing.assert_array_equal(select_test_mask(categorical), select_test_mask(numeric))


def count_assignments(setup):
    """Count the rows by (index of their partition or test set, *features, unmasked label)."""
    if setup.plan.split == "rows":
        datasets = [*setup.partitions, setup.test_dataset]
    else:
        datasets = [setup.centralised_dataset, setup.test_dataset]
    counts = Counter()
    for dataset_index, dataset in enumerate(datasets):
        x = dataset.features.to_numeric_matrix(["a", "b"])
        for features, label in zip(x, dataset.target.values, strict=True):
            counts[dataset_index, *features, label] += 1
    return counts


@pytest.mark.parametrize("id_column", [None, "person"])
@pytest.mark.parametrize(
    "options", [{"peers": 4}, {"peers": 4, "skew": 0.5}, {"split": "columns", "peers": 2}]
)
def test_removing_one_person_changes_no_other_rows_assignment(tmp_path, options, id_column):
    rng = np.random.default_rng(0)
    row_count = 400
    is_row_split = "split" not in options
    person_ids = rng.integers(150, size=row_count) if is_row_split else np.arange(row_count)
    rows = [["person", "a", "b", "y"]]
    for person_id in person_ids:
        rows.append([person_id, *rng.integers(4, size=2), rng.choice(["x", "z", ""])])
    ignored_columns = () if id_column else ("person",)
    dataset = write_and_read_dataset(
        tmp_path, rows, "y", id=id_column, ignore=ignored_columns, is_private=True
    )
    experiment = ExperimentOptions(
        target="y", classes=("x", "z"), id=id_column, labelled=0.5, **options
    )

    full_counts = count_assignments(build_experiment([dataset], experiment))
    expected_dataset_count = 5 if is_row_split else 2
    assert len({assignment[0] for assignment in full_counts}) == expected_dataset_count
    privacy_unit_ids = person_ids if id_column else np.arange(row_count)
    for row_index in range(0, row_count, 40):
        removed_mask = privacy_unit_ids == privacy_unit_ids[row_index]
        neighbour = dataset.take_rows(~removed_mask)
        neighbour_counts = count_assignments(build_experiment([neighbour], experiment))
        assert neighbour_counts <= full_counts
        assert (full_counts - neighbour_counts).total() <= removed_mask.sum()


def write_labelled_file(directory, labels):
    """Write a data file with the target `labels`, and return it as the `data` option."""
    rows = [["x", "z", "y"]]
    for index, label in enumerate(labels):
        rows.append([index % 2 + index / 999, index % 7, label])
    return (str(write_data_file(directory, rows)),)


def run_simulation(experiment, output_directory=None):
    runtime = nullcontext(run_jobs_locally)
    return simulate_federation(experiment, runtime, output_directory=output_directory)


@pytest.mark.parametrize(
    ("labels", "options", "expected_advice"),
    [
        (["a", "b"] * 30 + ["rare"], {}, "--classes"),
        (["a", "b"] * 30 + ["rare"], {"task": "classification"}, "--classes"),
        (["a", "b"] * 30 + ["rare"], {"classes": ("a", "b", "rare")}, None),
        (np.arange(60) / 7, {}, "--task regression"),
        (np.arange(60) / 7, {"task": "regression"}, None),
        (np.arange(60) / 7, {"task": "regression", "skew": 0.5}, "--skew"),
    ],
)
def test_a_model_is_protected_only_if_nothing_is_inferred_from_labels(
    tmp_path, labels, options, expected_advice
):
    data_paths = write_labelled_file(tmp_path, labels)
    experiment = ExperimentOptions(data=data_paths, target="y", peers=2, **options)
    output_directory = tmp_path / "run"
    summary = run_simulation(experiment, output_directory)

    result = json.loads((output_directory / "result.json").read_text())
    assert result["protected"] == (expected_advice is None)
    report = (output_directory / "report.html").read_text()
    for text in (format_privacy_notice(summary), report):
        assert ("not protected" in text) == (expected_advice is not None)
        assert (expected_advice or "Privacy: epsilon 4.4") in text


def test_the_bundled_dataset_is_protected():
    summary = run_simulation(ExperimentOptions(peers=2, test=0))
    assert summary["protected"]


def test_a_peer_with_an_empty_partition_participates(tmp_path):
    data_paths = write_labelled_file(tmp_path, ["a", "b"] * 5)
    experiment = ExperimentOptions(data=data_paths, target="y", classes=("a", "b"), peers=10)
    summary = run_simulation(experiment, tmp_path / "run")
    assert min(member["rows"] for member in summary["members"]) == 0
    assert summary["protected"]


@pytest.mark.parametrize(
    ("labels", "extra_label", "expected_message"),
    [(["a", "b"] * 30, "rare", "Only one person has the class 'rare'"), ([0, 1] * 30, 0.5, "task")],
)
def test_split_fails_if_one_person_determines_the_federation_file(
    tmp_path, labels, extra_label, expected_message
):
    def run_split(labels):
        options = PartitionOptions(data=write_labelled_file(tmp_path, labels), target="y", peers=2)
        return create_federation_from_data(options, tmp_path / "sites", "127.0.0.1", 7100, 30)

    with pytest.raises(InputError, match=expected_message):
        run_split([*labels, extra_label])
    assert not (tmp_path / "sites").exists()

    federation, notes = run_split(labels)
    assert len(federation.plan.classes) == 2
    assert "`classes`" in notes[-1]
