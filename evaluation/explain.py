"""Additive feature attributions for each row, and the importance and effect of each column.

A column's effect is its mean centred attribution in each of its categories or quantile bins.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..datasets.dataset import Dataset
from ..datasets.io.date_parser import format_date
from ..datasets.labels import encode_labels
from ..datasets.table import Column, Table
from ..models.attribution import rescale_attributions
from ..models.model import Model
from .metrics import compute_skill_score

# The RVFL and SCN models can predict a probability of 0, whose log-odds are not finite.
MIN_PROBABILITY = 1e-9
# Keeps a denominator positive in a row whose attributions are all 0.
ATTRIBUTION_EPSILON = 1e-9
# Rows are explained in batches of about this many values. Feature importance uses one batch.
MAX_ATTRIBUTIONS_PER_BATCH = 2**23
MAX_IMPORTANCE_ROW_COUNT = 5000
# Effects are computed for at most this many of the most important columns.
MAX_EFFECT_COUNT = 6
MAX_EFFECT_QUANTILE_COUNT = 10
# The quantile bins, and one bin each for the minimum and the maximum.
MAX_EFFECT_POINT_COUNT = MAX_EFFECT_QUANTILE_COUNT + 2
# A bin or a category with fewer rows is omitted from an effect.
MIN_ROWS_PER_EFFECT_POINT = 5
# An effect rises or falls if at least this fraction of its total variation is in that direction.
MIN_MONOTONIC_FRACTION = 0.8


@dataclass(frozen=True)
class Explanation:
    """A model's raw scores for some rows, as a base score plus one attribution for each column.

    Attributes:
        model: The explained model.
        base_scores: The part of the scores that is the same in all rows, shape (score_count,).
        attributions: Shape (column_count, row_count, score_count), in the schema's column order.
    """

    model: Model
    base_scores: np.ndarray
    attributions: np.ndarray

    @staticmethod
    def from_model(model: Model, table: Table) -> Explanation:
        """Explain the scores of `model` on `table`. Columns that it does not use get zeros."""
        column_names = model.schema.columns
        base_scores, attributions_by_column = model.predictor.compute_attributions(
            table.select_columns(column_names)
        )
        zeros = np.zeros((table.row_count, len(base_scores)))
        attributions = [attributions_by_column.get(name, zeros) for name in column_names]
        return Explanation(model, np.asarray(base_scores, float), np.array(attributions, float))

    @cached_property
    def scores(self) -> np.ndarray:
        """The model's raw scores, shape (row_count, score_count)."""
        return self.base_scores + self.attributions.sum(axis=0)

    def convert_scores_to_predictions(self, scores: np.ndarray) -> np.ndarray:
        """Map raw `scores` (row_count, score_count) to class probabilities or predicted values."""
        if self.model.schema.classes:
            return self.model.predictor.compute_probabilities(scores)
        return scores[:, 0]

    def compute_additive_terms(
        self, class_indices: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a base value (row_count,) and terms (column_count, row_count) for each row.

        In a regression, they sum to the predicted value. In a classification, they sum to the
        log-odds of `class_indices`, which is one class for all rows or one for each row.

        A column's term is its attribution to that class, minus the probability-weighted mean of
        its attributions to the other classes. This is exact for two logits. Otherwise, the terms
        are rescaled to have the right sum.
        """
        row_count, score_count = self.attributions.shape[1:]
        if not self.model.schema.classes:
            return np.full(row_count, self.base_scores[0]), self.attributions[:, :, 0]
        class_mask = np.broadcast_to(class_indices, row_count)[:, None] == np.arange(score_count)
        base_log_odds, base_weights = self._compute_one_vs_rest(self.base_scores[None], class_mask)
        row_log_odds, row_weights = self._compute_one_vs_rest(self.scores, class_mask)

        other_class_weights = (base_weights + row_weights) / 2
        terms = np.einsum("cro,ro->cr", self.attributions, class_mask - other_class_weights)
        log_odds_change = row_log_odds - base_log_odds
        term_magnitudes = np.abs(terms).sum(axis=0) + ATTRIBUTION_EPSILON
        scale = np.maximum(1, np.abs(log_odds_change) / term_magnitudes)
        return base_log_odds, rescale_attributions(scale * terms, log_odds_change)

    def _compute_one_vs_rest(
        self, scores: np.ndarray, class_mask: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log-odds of one class in each row, and the other classes' distribution.

        `class_mask` selects that class: it is one-hot, shape (row_count, class_count). The raw
        `scores` broadcast to that shape. The results have shape (row_count,) and that shape.
        """
        probabilities = np.maximum(self.convert_scores_to_predictions(scores), MIN_PROBABILITY)
        other_probabilities = probabilities * ~class_mask
        other_totals = other_probabilities.sum(axis=1)
        log_odds = np.log((probabilities * class_mask).sum(axis=1) / other_totals)
        return log_odds, other_probabilities / other_totals[:, None]


def compute_feature_importance(
    model: Model, dataset: Dataset, positive_class_index: int
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return each column's importance in decreasing order, and the effects of the top columns.

    A column's importance is the decrease in skill score when its attribution is replaced by the
    mean. Both results are empty if the labels are constant.

    Args:
        model: The model to explain.
        dataset: The rows to evaluate on, which must all be labelled. They are subsampled.
        positive_class_index: The one of two classes whose log-odds the effects are on. With more
            classes, each effect is on the class whose score varies most with the column.
    """
    sample = dataset.sample_rows(min(MAX_IMPORTANCE_ROW_COUNT, get_explanation_batch_size(model)))
    classes = model.schema.classes
    column_names = list(model.schema.columns)
    explanation = Explanation.from_model(model, sample.features)
    importances = _compute_skill_decreases(explanation, encode_labels(sample, classes))
    if importances is None:
        return {}, []

    importance_order = np.argsort(importances)[::-1]
    effects = []
    for column_index in importance_order[:MAX_EFFECT_COUNT]:
        if not importances[column_index] > 0:
            continue
        if len(classes) == 2:
            class_index = positive_class_index
        else:
            class_index = int(explanation.attributions[column_index].std(axis=0).argmax())
        _, terms_by_column = explanation.compute_additive_terms(class_index)
        terms = terms_by_column[column_index]
        column_name = column_names[column_index]
        effect = _compute_feature_effect(sample.features[column_name], terms - terms.mean())
        if effect:
            class_name = classes[class_index] if classes else None
            effects.append({"column": column_name, "class": class_name, **effect})
    return {column_names[index]: importances[index] for index in importance_order}, effects


def _compute_skill_decreases(explanation: Explanation, y: np.ndarray) -> list[float] | None:
    """Return the decrease in skill score on `y` when each column's attribution is set to its mean.

    The list is in the schema's column order. The result is None if `y` is constant.
    """
    scores = explanation.scores
    full_skill = compute_skill_score(y, explanation.convert_scores_to_predictions(scores))
    if full_skill is None:
        return None
    decreases = []
    for attribution in explanation.attributions:
        ablated_scores = scores - attribution + attribution.mean(axis=0)
        predicted = explanation.convert_scores_to_predictions(ablated_scores)
        decreases.append(full_skill - (compute_skill_score(y, predicted) or 0))
    return decreases


def _compute_feature_effect(column: Column, terms: np.ndarray) -> dict[str, Any] | None:
    """Return the mean of `terms` (row_count,) in each frequent category or bin of `column`.

    The key `y` holds those means. A categorical column adds `levels`, the category names. A
    numeric column adds `x`, its mean in each bin, and `direction`. A date column also adds `dates`,
    the first and last of `x`. The result is None if under two categories or bins have enough rows.
    """
    values = column.values[column.present_mask]
    terms = terms[column.present_mask]
    if len(values) < 2 * MIN_ROWS_PER_EFFECT_POINT:
        return None
    bin_indices = values if column.is_dictionary_encoded else _assign_quantile_bins(values)
    bin_sizes = np.bincount(bin_indices)
    point_count = min(MAX_EFFECT_POINT_COUNT, np.sum(bin_sizes >= MIN_ROWS_PER_EFFECT_POINT))
    if point_count < 2:
        return None
    largest_bins = np.sort(np.argsort(-bin_sizes)[:point_count])
    mean_terms = np.bincount(bin_indices, terms)[largest_bins] / bin_sizes[largest_bins]

    if column.is_dictionary_encoded:
        order = np.argsort(-mean_terms)
        levels = [column.levels[code] for code in largest_bins[order]]
        return {"levels": levels, "y": mean_terms[order].tolist()}
    mean_values = np.bincount(bin_indices, values)[largest_bins] / bin_sizes[largest_bins]
    effect = {
        "x": mean_values.tolist(),
        "y": mean_terms.tolist(),
        "direction": _classify_direction(mean_terms),
    }
    if column.column_type == "date":
        effect["dates"] = [format_date(float(round(day))) for day in mean_values[[0, -1]]]
    return effect


def _assign_quantile_bins(values: np.ndarray) -> np.ndarray:
    """Return the bin index of each of `values`, with separate bins for the minimum and maximum.

    Without those two bins, a column that is nearly always 0 would have only one bin.
    """
    quantile_count = min(MAX_EFFECT_QUANTILE_COUNT, len(values) // (2 * MIN_ROWS_PER_EFFECT_POINT))
    quantile_edges = np.quantile(values, np.linspace(0, 1, quantile_count + 1)[:-1])
    extreme_edges = [np.nextafter(values.min(), np.inf), values.max()]
    return np.digitize(values, np.sort(np.append(quantile_edges, extreme_edges)))


def _classify_direction(values: np.ndarray) -> str:
    """Return "rises" or "falls" if `values` are nearly monotonic, and otherwise "mixed"."""
    differences = np.diff(values)
    total_variation = np.abs(differences).sum()
    if not total_variation:
        return "mixed"
    increasing_fraction = np.maximum(differences, 0).sum() / total_variation
    if increasing_fraction >= MIN_MONOTONIC_FRACTION:
        return "rises"
    if increasing_fraction <= 1 - MIN_MONOTONIC_FRACTION:
        return "falls"
    return "mixed"


def get_explanation_batch_size(model: Model) -> int:
    """Return the number of rows of `model`'s input to explain at once, which bounds the memory."""
    score_count = len(model.schema.classes) or 1
    return 1 + MAX_ATTRIBUTIONS_PER_BATCH // (len(model.schema.columns) * score_count)
