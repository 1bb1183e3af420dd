"""Federated standardisation of a row split: shared scaling and categories from exact sums.

It discloses row counts, means, standard deviations and category names, so only strategies without
differential privacy use it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...communication.collectives import gather_and_decide
from ...core.errors import Outcome, RunFailed
from ...datasets.dataset import Dataset
from ...datasets.labels import encode_labels
from ...datasets.schema import Schema
from ...datasets.table import Column, Table
from ...datasets.text import normalise_category
from ...models.encoders import (
    StandardEncoding,
    compute_outlier_limits,
    compute_safe_scale,
    count_magnitudes,
)
from ...models.network import TargetTransform
from ..peer import Peer
from ..schema_agreement import negotiate_schema

# The maximum number of categories that are encoded for one column.
MAX_CATEGORIES = 200
# The maximum number of categories of one column whose counts a peer reports.
MAX_REPORTED_CATEGORIES = 10 * MAX_CATEGORIES

# Row counts by column name and then by category.
CategoryCounts = dict[str, dict[str, int]]


@dataclass(frozen=True)
class StandardisedRows:
    """One peer's rows as matrices.

    Attributes:
        x: The encoded features, (row_count, feature_count).
        y: The encoded targets, (row_count, output_count). Unlabelled rows are zero.
        labelled: A boolean mask of the labelled rows, (row_count,).
    """

    x: np.ndarray
    y: np.ndarray
    labelled: np.ndarray

    @classmethod
    def from_dataset(
        cls,
        data: Dataset,
        encoding: StandardEncoding,
        targets: TargetTransform,
        classes: Sequence[str],
    ) -> Self:
        """Encode the features of `data` with `encoding`, and its labels with `targets`.

        `classes` has the class names in output order, and is empty for a regression.
        """
        y = targets.encode_targets(encode_labels(data, classes))
        return cls(encoding(data.features), y, data.labelled_mask)


@dataclass(frozen=True)
class HorizontalSetup:
    """The result of `standardise`.

    Attributes:
        schema: The columns and classes that all peers share.
        encoding: The feature encoding that all peers share.
        targets: The target encoding that all peers share.
        rows: This peer's rows under those encodings.
        notes: Messages for the user from the schema negotiation.
    """

    schema: Schema
    encoding: StandardEncoding
    targets: TargetTransform
    rows: StandardisedRows
    notes: tuple[str, ...]


async def standardise(peer: Peer) -> HorizontalSetup:
    """Compute the schema and encodings with the other peers, and encode the rows of `peer`."""
    schema, table, y, notes = await negotiate_schema(peer)
    magnitudes = await peer.sums.total(
        "sizes", {"counts": count_magnitudes(table, schema.numeric_columns)}
    )
    outlier_limits = compute_outlier_limits(magnitudes["counts"])
    features = [
        _mask_outliers(table[name], limit)
        for name, limit in zip(schema.numeric_columns, outlier_limits, strict=True)
    ]
    means, scales = await _compute_means_and_scales(peer, features, y)
    categories = await _negotiate_categories(peer, table, schema.categorical_columns)

    encoding = StandardEncoding(
        schema.numeric_columns, means[:-1], scales[:-1], categories, outlier_limits
    )
    targets = TargetTransform(len(schema.classes), float(means[-1]), float(scales[-1]))
    rows = StandardisedRows(encoding(table), targets.encode_targets(y), peer.data.labelled_mask)
    return HorizontalSetup(schema, encoding, targets, rows, notes)


def _mask_outliers(column: Column, limit: float) -> np.ndarray:
    """Return the values of the numeric `column`, with NaN where the magnitude exceeds `limit`."""
    outlier_mask = np.abs(column.values) > limit
    return column.mask_rows(outlier_mask).values if outlier_mask.any() else column.values


async def _compute_means_and_scales(
    peer: Peer, features: Sequence[np.ndarray], y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and scales, over all peers, of the columns `features` and then of `y`.

    Each column is (row_count,), with NaN for a missing value. Both results are (len(features) +
    1,). Raises `RunFailed` if no peer has a label.
    """
    columns = [*features, y]
    totals = await peer.sums.total(
        "means",
        {
            "count": [np.count_nonzero(~np.isnan(values)) for values in columns],
            "sum": [np.nansum(values) for values in columns],
        },
    )
    label_count = totals["count"][-1]
    if not label_count:
        raise RunFailed("No peer has a label. Fill in the target for some rows.", Outcome.NO_LABELS)
    value_counts = np.maximum(totals["count"], 1)
    means = totals["sum"] / value_counts
    squared_deviations = [
        np.nansum((values - mean) ** 2) for values, mean in zip(columns, means, strict=True)
    ]
    totals = await peer.sums.total("spreads", {"squares": squared_deviations})
    return means, compute_safe_scale(np.sqrt(totals["squares"] / value_counts), means)


async def _negotiate_categories(
    peer: Peer, table: Table, column_names: Sequence[str]
) -> dict[str, tuple[str, ...]]:
    """Return the categories to encode for each of `column_names`, from all peers' counts."""
    if not column_names:
        return {}
    local_counts = {name: count_categories(table[name]) for name in column_names}
    categories = await gather_and_decide(
        peer.links,
        "categories",
        local_counts,
        CategoryCounts,
        select_frequent_categories,
        dict[str, tuple[str, ...]],
    )
    if categories.keys() != local_counts.keys():
        raise RunFailed(
            "The leader's categories do not match the schema's categorical columns.",
            Outcome.BAD_MESSAGE,
        )
    return categories


def count_categories(column: Column) -> dict[str, int]:
    """Return the row count of each of the most frequent categories in `column`.

    Spellings with the same normalised form are merged. A numeric column has no categories.
    """
    if not column.is_dictionary_encoded:
        return {}
    counts = np.bincount(column.values[column.present_mask])
    reported_count = min(np.count_nonzero(counts), MAX_REPORTED_CATEGORIES)
    merged_counts: Counter[str] = Counter()
    for code in np.argsort(-counts, kind="stable")[:reported_count]:
        merged_counts[normalise_category(column.levels[code])] += int(counts[code])
    return dict(merged_counts)


def select_frequent_categories(
    counts_by_peer: Sequence[CategoryCounts],
) -> dict[str, tuple[str, ...]]:
    """Return each column's most frequent categories in `counts_by_peer`, sorted by name.

    A column has at most `MAX_CATEGORIES`, each of which occurs more than once over all peers.
    """
    categories = {}
    for name in counts_by_peer[0]:
        totals: Counter[str] = Counter()
        for counts in counts_by_peer:
            totals.update(counts.get(name, {}))
        ranked = sorted(totals, key=lambda category: (-totals[category], category))
        frequent = [category for category in ranked[:MAX_CATEGORIES] if totals[category] > 1]
        categories[name] = tuple(sorted(frequent))
    return categories
