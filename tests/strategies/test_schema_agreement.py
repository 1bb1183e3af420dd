"""Tests of schema negotiation between peers that have parsed their files independently."""

from typing import NamedTuple

import numpy as np
import pytest
from federations import make_jobs
from tables import get_column_values, write_and_read_dataset

from peerfit.core.errors import InputError, RunFailed
from peerfit.datasets.dataset import concatenate_datasets
from peerfit.datasets.schema import Schema
from peerfit.datasets.table import Table
from peerfit.models.encoders import StandardEncoding
from peerfit.peers.local_runtime import run_protocol_locally
from peerfit.strategies.rows.standardising import standardise
from peerfit.strategies.schema_agreement import negotiate_schema


class NegotiationResult(NamedTuple):
    schema: Schema
    table: Table
    y: np.ndarray
    notes: tuple[str, ...]


def make_partition(directory, **columns):
    """Return a dataset of `columns` and an alternating binary target, parsed from a CSV file."""
    rows = zip(*columns.values(), "ab" * 100, strict=False)
    return write_and_read_dataset(directory, [[*columns, "target"], *rows], "target")


def run_negotiation(*partitions, is_private=False):
    """Return each peer's `NegotiationResult`, from a guarded run if `is_private`."""
    jobs = make_jobs(partitions) if is_private else make_jobs(partitions, strategy="hdssl")
    return [NegotiationResult(*result) for result in run_protocol_locally(jobs, negotiate_schema)]


def test_numeric_codes_are_cast_to_categories(tmp_path):
    partitions = [
        make_partition(tmp_path, rooms=[1, 2.0]),
        make_partition(tmp_path, Rooms=["3+", "4+", 2]),
    ]
    result, _ = run_negotiation(*partitions)
    assert list(result.schema.columns.values()) == ["category"]
    assert get_column_values(result.table["rooms"]) == ["1", "2"]
    concatenated = concatenate_datasets(partitions).features
    assert get_column_values(concatenated["rooms"]) == ["1", "2", "3+", "4+", "2"]


def test_continuous_values_are_not_cast_to_categories(tmp_path):
    continuous = make_partition(tmp_path, size=np.arange(60) / 7)
    categorical = make_partition(tmp_path, size=["big", "small"])
    with pytest.raises(InputError, match="'size' holds numbers in one file and text in another"):
        run_negotiation(continuous, categorical)


def test_date_and_number_types_conflict(tmp_path):
    dates = make_partition(tmp_path, day=["2024-01-01"] * 2)
    numbers = make_partition(tmp_path, day=[45292] * 2)
    with pytest.raises(RunFailed, match="'day' holds dates at peer-1 and numbers at peer-2"):
        run_negotiation(dates, numbers)


def test_text_column_is_excluded_even_if_a_peer_lacks_it_or_has_few_rows(tmp_path):
    names = [f"name {number}" for number in range(12)]
    x = [0.5, 2] * 6
    partitions = [
        make_partition(tmp_path, name=names[:row_count], x=x) for row_count in (12, 12, 2)
    ]
    partitions.append(make_partition(tmp_path, x=[""] * 2))
    for result in run_negotiation(*partitions):
        assert result.schema.columns == {"x": "number"}
        assert result.notes == ("Column 'name' is left out: its text never repeats.",)


def test_units_are_merged_and_a_conflict_names_both_units(tmp_path):
    kilograms = make_partition(tmp_path, w=["7kg", "8kg"])
    unitless = make_partition(tmp_path, w=["7", "8"])
    pounds = make_partition(tmp_path, w=["7 lbs", "8 lbs"])

    results = run_negotiation(unitless, kilograms)
    assert [result.schema.units for result in results] == [{"w": "kg"}] * 2
    with pytest.raises(RunFailed, match="'w' is in 'kg' at peer-1 and in 'lb' at peer-2"):
        run_negotiation(kilograms, pounds)


def test_guarded_schema_does_not_reveal_an_empty_column(tmp_path):
    empty = make_partition(tmp_path, x=[0.5, 2], z=["", ""])
    non_empty = make_partition(tmp_path, x=[0.5, 2], z=["", 7])
    expected_results = run_negotiation(empty, non_empty, is_private=True)
    actual_results = run_negotiation(empty, empty, is_private=True)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert actual.schema == expected.schema
        assert actual.notes == expected.notes


@pytest.mark.parametrize("outlier", [1e6, -1e12, 1e308])
def test_standardisation_ignores_and_clips_one_extreme_outlier(tmp_path, outlier):
    max_z_score = 6
    x = np.random.default_rng(0).normal(100, 15, 200)
    partitions = [
        make_partition(tmp_path, x=x[:100]),
        make_partition(tmp_path, x=[*x[100:], outlier]),
    ]
    expected = np.append((x[100:] - x.mean()) / x.std(), max_z_score * np.sign(outlier))

    _, setup = run_protocol_locally(make_jobs(partitions, strategy="hdssl"), standardise)
    np.testing.assert_allclose(setup.rows.x[:, 0], expected, atol=1e-6)

    pooled_features = concatenate_datasets(partitions).features
    centralised_encoding = StandardEncoding.from_table(pooled_features, ("x",), {})
    np.testing.assert_allclose(centralised_encoding(partitions[1].features)[:, 0], expected)


@pytest.mark.parametrize(("distinct_count", "expects_note"), [(50, False), (51, True)])
def test_guarded_run_has_no_limit_on_distinct_numbers(tmp_path, distinct_count, expects_note):
    numeric = make_partition(tmp_path, size=np.arange(distinct_count) / 7)
    categorical = make_partition(tmp_path, size=["big", "small"])
    result, _ = run_negotiation(numeric, categorical, is_private=True)
    assert len(result.table["size"].levels) == distinct_count
    assert any("`type=size=number`" in note for note in result.notes) == expects_note


def test_guarded_run_treats_text_cells_as_missing(tmp_path):
    text = make_partition(tmp_path, town=[f"town {number}" for number in range(12)])
    categorical = make_partition(tmp_path, town=["a", "b"] * 6)
    result, _ = run_negotiation(text, categorical, is_private=True)
    assert result.table["town"].column_type == "category"
    assert not result.table["town"].present_mask.any()
    assert "`type=town=category`" in result.notes[0]
