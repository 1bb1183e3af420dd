"""Comparing federated with local training on test rows, and measuring each party's contribution."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..datasets.table import Table
from ..models.families import Multinomial
from ..models.vertical import LabelOwnerShard, ScoresByParty
from .bootstrap import ClusterBootstrap, compute_confidence_interval
from .metrics import (
    compute_error,
    compute_mean_prediction,
    compute_roc_auc,
    compute_skill_score,
    compute_squared_errors,
)

# With fewer people in the test set, the bootstrap confidence interval is too narrow.
MIN_GROUP_COUNT = 20
# The same limit for people with a label other than the most frequent one.
MIN_MINORITY_GROUP_COUNT = 5


@dataclass(frozen=True)
class ModelComparison:
    """The predictions of several training methods for the same test rows.

    Attributes:
        y: The class indices or target values, shape (row_count,).
        group_ids: The person that each row belongs to, shape (row_count,).
        predictions_by_method: Predictions as `Model.predict` returns them. The keys "site" (the
            federated model adapted to a site's rows) and "alone" (the best local baseline) are
            required.
    """

    y: np.ndarray
    group_ids: np.ndarray
    predictions_by_method: dict[str, np.ndarray]

    @staticmethod
    def from_comparisons(comparisons: Sequence[ModelComparison]) -> ModelComparison:
        """Concatenate the rows of `comparisons`, which must all have the same methods."""
        predictions_by_method = {
            method: np.concatenate(
                [comparison.predictions_by_method[method] for comparison in comparisons]
            )
            for method in comparisons[0].predictions_by_method
        }
        return ModelComparison(
            np.concatenate([comparison.y for comparison in comparisons]),
            np.concatenate([comparison.group_ids for comparison in comparisons]),
            predictions_by_method,
        )

    def compute_metrics(self) -> dict[str, Any]:
        """Return `skill`, `loss` and (for classes) `auc` by method, and `gain` and `verdict`.

        `gain` is the skill score of "site" minus that of "alone", with its 95% confidence
        interval, or None if there are too few people. `verdict` is "helped" or "hurt" if that
        interval excludes 0, and otherwise "unclear".
        """
        gain = self._compute_skill_gain() if self._has_enough_groups() else None
        metrics = {
            "skill": self._score_methods(compute_skill_score),
            "loss": self._score_methods(compute_error),
            "gain": gain,
            "verdict": _classify_gain(gain),
        }
        if self.predictions_by_method["site"].ndim > 1:
            metrics["auc"] = self._score_methods(compute_roc_auc)
        return metrics

    def _score_methods(
        self, metric: Callable[[np.ndarray, np.ndarray], float | None]
    ) -> dict[str, float | None]:
        return {
            method: metric(self.y, predicted)
            for method, predicted in self.predictions_by_method.items()
        }

    def _has_enough_groups(self) -> bool:
        """Return whether the test set has enough people for a bootstrap confidence interval."""
        labels, label_counts = np.unique(self.y, return_counts=True)
        minority_mask = self.y != labels[label_counts.argmax()]
        return (
            len(np.unique(self.group_ids)) >= MIN_GROUP_COUNT
            and len(np.unique(self.group_ids[minority_mask])) >= MIN_MINORITY_GROUP_COUNT
        )

    def _compute_skill_gain(self) -> dict[str, float]:
        """Return the skill score of "site" minus that of "alone", with a paired 95% interval.

        "site" is the federated model adapted to a site, and "alone" is its best local baseline.
        """
        bootstrap = ClusterBootstrap.from_group_ids(self.group_ids)

        def sum_squared_errors(predicted: np.ndarray) -> np.ndarray:
            return bootstrap.compute_sums(compute_squared_errors(self.y, predicted))

        site_predictions = self.predictions_by_method["site"]
        site_errors = sum_squared_errors(site_predictions)
        local_errors = sum_squared_errors(self.predictions_by_method["alone"])
        constant_errors = sum_squared_errors(compute_mean_prediction(self.y, site_predictions))
        gains = (local_errors - site_errors) / constant_errors
        lower, upper = compute_confidence_interval(gains) or (0, 0)
        return {"value": float(gains[0]), "low": lower, "high": upper}


def _classify_gain(gain: dict[str, float] | None) -> str:
    if gain and gain["low"] > 0:
        return "helped"
    if gain and gain["high"] < 0:
        return "hurt"
    return "unclear"


def select_best_predictions(
    candidates: Sequence[np.ndarray], y: np.ndarray, row_indices: np.ndarray | slice = slice(None)
) -> np.ndarray:
    """Return the one of `candidates` with the least squared error on the `row_indices` of `y`.

    Baselines are selected on the test rows deliberately: the selection bias then favours the
    baseline, and not the federated model.
    """
    errors = [
        compute_squared_errors(y[row_indices], predicted[row_indices]).sum()
        for predicted in candidates
    ]
    return candidates[int(np.nanargmin(errors))]


def compute_party_contributions(
    label_owner_shard: LabelOwnerShard,
    label_owner_name: str,
    table: Table,
    feature_party_scores: ScoresByParty,
    y: np.ndarray,
) -> dict[str, float]:
    """Return each party's contribution to the skill score of a column split, by party name.

    The label owner is the peer with the labels, and a feature party is a peer with only feature
    columns. The label owner's entry is its skill score with no feature party. A feature party's
    entry is the decrease in skill score when it alone is left out.

    Args:
        label_owner_shard: The label owner's part of the model.
        label_owner_name: The key of the label owner's entry.
        table: The label owner's columns of the test rows.
        feature_party_scores: Each feature party's scores for the test rows, by peer index.
        y: The class indices or target values of the test rows, shape (row_count,).
    """

    def compute_skill_without(excluded_peers: Collection[int]) -> float:
        included_scores = {
            peer_index: scores
            for peer_index, scores in feature_party_scores.items()
            if peer_index not in excluded_peers
        }
        combined_table = label_owner_shard.append_party_scores(table, included_scores)
        scores = label_owner_shard.predict_scores(combined_table)
        if isinstance(label_owner_shard.local_model.family, Multinomial):
            predicted = label_owner_shard.compute_probabilities(scores)
        else:
            predicted = scores[:, 0]
        return compute_skill_score(y, predicted) or 0.0

    full_skill = compute_skill_without([])
    contributions = {label_owner_name: compute_skill_without(feature_party_scores.keys())}
    for peer_index, party in label_owner_shard.feature_parties.items():
        contributions[party.name] = full_skill - compute_skill_without([peer_index])
    return contributions
