"""Model-agnostic attribution of scores to input columns."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..datasets.table import Column, Table

# A numeric column's effect is evaluated at up to this many of its values (the knots), and is
# interpolated linearly between them.
KNOT_COUNT = 32
# Added to each weight, so that all-zero attributions get equal weights. Representable in float32.
ATTRIBUTION_WEIGHT_EPSILON = 1e-30

type ScoreFunction = Callable[[Table], np.ndarray]
# The baseline score, (score_count,), and each column's attribution, (row_count, score_count).
type Attributions = tuple[np.ndarray, dict[str, np.ndarray]]


def compute_main_effects(predict_scores: ScoreFunction, table: Table) -> Attributions:
    """Return a baseline score and each column's attribution for the rows of `table`.

    The baseline is `predict_scores` of a row whose values are all missing. A column's main effect
    is the change in score when only that column is present: the first-order term of an anchored
    expansion (cut-HDMR). Interactions are distributed over the columns, so that the baseline and
    the attributions sum to the score.
    """
    missing_row = Table(tuple(map(_make_missing_cell, table.columns)), 1)
    baseline = predict_scores(missing_row)[0].astype(float)
    missing_rows = missing_row.take_rows(np.zeros(KNOT_COUNT, int))
    effects = [
        _compute_column_effect(predict_scores, column, missing_rows, baseline)
        for column in table.columns
    ]
    attributions = rescale_attributions(np.array(effects), predict_scores(table) - baseline)
    column_names = [column.name for column in table.columns]
    return baseline, dict(zip(column_names, attributions, strict=True))


def _make_missing_cell(column: Column) -> Column:
    """Return a copy of `column` with one row, whose value is missing."""
    missing_value = -1 if column.is_dictionary_encoded else np.nan
    return replace(column, values=np.array([missing_value]))


def _compute_column_effect(
    predict_scores: ScoreFunction, column: Column, missing_rows: Table, baseline: np.ndarray
) -> np.ndarray:
    """Return the main effect of `column`, (row_count, score_count), which is 0 where it is missing.

    `missing_rows` has every column of the table and `KNOT_COUNT` rows of missing values.
    """
    present_mask = column.present_mask
    if not present_mask.any():
        return np.zeros((len(present_mask), len(baseline)))
    distinct_values = np.unique(column.values[present_mask])
    knots = distinct_values
    if len(distinct_values) > KNOT_COUNT and not column.is_dictionary_encoded:
        knots = distinct_values[np.linspace(0, len(distinct_values) - 1, KNOT_COUNT).astype(int)]
    if len(knots) != KNOT_COUNT:
        missing_rows = missing_rows.take_rows(np.zeros(len(knots), int))

    knot_column = replace(column, values=knots)
    probe_columns = tuple(
        knot_column if other.name == column.name else other for other in missing_rows.columns
    )
    knot_effects = predict_scores(Table(probe_columns, len(knots))) - baseline
    # The appended 0, at index -1, is the effect of a missing value.
    effect_by_value = np.column_stack(
        [np.append(np.interp(distinct_values, knots, curve), 0) for curve in knot_effects.T]
    )
    value_indices = np.where(present_mask, np.searchsorted(distinct_values, column.values), -1)
    return effect_by_value[value_indices]


def rescale_attributions(attributions: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return `attributions`, (term_count, ...), adjusted to sum to `totals` along axis 0.

    The difference is distributed over the terms in proportion to their absolute values.
    """
    corrections = np.abs(attributions)
    corrections += ATTRIBUTION_WEIGHT_EPSILON
    corrections *= (totals - attributions.sum(0)) / corrections.sum(0)
    return np.add(attributions, corrections, out=corrections)
