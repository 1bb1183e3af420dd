"""Non-private baselines trained on a single machine, and their comparison with a federation."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.errors import RunFailed
from ..datasets.dataset import Dataset
from ..datasets.labels import encode_labels
from ..datasets.partitioning import assign_privacy_unit_ids
from ..datasets.table import RowSelector, Table
from ..evaluation.baselines import predict_linear_baselines
from ..evaluation.comparison import ModelComparison, select_best_predictions
from ..evaluation.metrics import compute_error, compute_mean_prediction
from ..models.ensemble import WeightedEnsemble
from ..models.model import Model
from ..strategies.plan import Plan
from .training import train_single_peer

# More unlabelled rows than this slow a baseline down, and hardly change its predictions.
MAX_UNLABELLED_ROW_COUNT = 20_000


def train_baselines(
    plan: Plan, dataset: Dataset, test_table: Table, model: Model | None = None
) -> tuple[Model | None, list[np.ndarray]]:
    """Train the strategy of `plan` and the linear baselines on `dataset`, with no noise.

    Args:
        plan: The strategy and its settings.
        dataset: The training rows.
        test_table: The features to predict from.
        model: The strategy's model of `dataset`, if it has been trained already.

    Returns:
        The strategy's model, or None if it could not be trained, and each baseline's predictions
        for `test_table`.
    """
    dataset = _subsample_unlabelled_rows(dataset)
    if model is None:
        with suppress(RunFailed):  # These rows alone may have no usable column.
            model = train_single_peer(plan, dataset).model
    predictions = [model.predict(test_table)] if model else []
    labelled_dataset = dataset.take_rows(dataset.labelled_mask)
    predictions += predict_linear_baselines(labelled_dataset, test_table, plan.classes)
    return model, predictions


def _subsample_unlabelled_rows(dataset: Dataset) -> Dataset:
    unlabelled_indices = np.flatnonzero(~dataset.labelled_mask)
    shuffled_indices = np.random.default_rng(0).permutation(unlabelled_indices)
    dropped_indices = shuffled_indices[MAX_UNLABELLED_ROW_COUNT:]
    if not len(dropped_indices):
        return dataset
    return dataset.take_rows(np.delete(np.arange(dataset.row_count), dropped_indices))


@dataclass(frozen=True)
class SitePredictions:
    """One site's model and local baseline, for comparison on a test set.

    Attributes:
        model: The federation's model, personalised on this site's rows.
        test_row_indices: The test rows that this site is scored on.
        local_predictions: The predictions for all test rows of the best baseline that was trained
            on this site's rows alone.
    """

    model: Model
    test_row_indices: RowSelector
    local_predictions: np.ndarray

    @staticmethod
    def from_site_model(
        plan: Plan,
        model: Model,
        training_dataset: Dataset,
        test_dataset: Dataset,
        test_row_indices: RowSelector = slice(None),
    ) -> SitePredictions:
        """Return a site's personalised `model`, paired with its best local baseline's predictions.

        The baselines of `plan` are trained on `training_dataset`. The one with the least squared
        error on the rows `test_row_indices` of `test_dataset` is selected.
        """
        local_model = None
        if isinstance(model.predictor, WeightedEnsemble) and not plan.settings:
            # Personalisation has already trained a local model with the default settings.
            local_model = Model(model.schema, model.predictor.secondary_model)
        _, candidates = train_baselines(plan, training_dataset, test_dataset.features, local_model)
        y = encode_labels(test_dataset, plan.classes)
        local_predictions = select_best_predictions(candidates, y, test_row_indices)
        return SitePredictions(model, test_row_indices, local_predictions)


def compare_with_baselines(
    shared_model: Model,
    sites: Sequence[SitePredictions],
    test_dataset: Dataset,
    centralised_predictions: np.ndarray | None = None,
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Score `shared_model`, and the models and local baselines of `sites`, on `test_dataset`.

    `centralised_predictions` are those of a baseline trained on all peers' rows, if there is one.

    Returns:
        The metrics over all sites (the summary's `test` entry), and the metrics of each site.
    """
    y = encode_labels(test_dataset, shared_model.schema.classes)
    group_ids = assign_privacy_unit_ids(test_dataset)
    shared_predictions = shared_model.predict(test_dataset.features)

    comparisons = []
    for site in sites:
        row_indices = site.test_row_indices
        if site.model is shared_model:
            site_predictions = shared_predictions[row_indices]
        else:
            site_predictions = site.model.predict(test_dataset.features.take_rows(row_indices))
        predictions_by_method = {
            "site": site_predictions,
            "shared": shared_predictions[row_indices],
            "alone": site.local_predictions[row_indices],
        }
        if centralised_predictions is not None:
            predictions_by_method["pooled"] = centralised_predictions[row_indices]
        comparisons.append(
            ModelComparison(y[row_indices], group_ids[row_indices], predictions_by_method)
        )

    metrics_by_site = [
        {"rows": len(comparison.y), **comparison.compute_metrics()} for comparison in comparisons
    ]
    centralised_error = None
    if centralised_predictions is not None:
        centralised_error = compute_error(y, centralised_predictions)
    overall_metrics = {
        "metric": "error" if shared_model.schema.classes else "rmse",
        "rows": test_dataset.row_count,
        "together": compute_error(y, shared_predictions),
        "alone": float(np.mean([compute_error(y, site.local_predictions) for site in sites])),
        "pooled": centralised_error,
        "constant": compute_error(y, compute_mean_prediction(y, shared_predictions)),
        **ModelComparison.from_comparisons(comparisons).compute_metrics(),
    }
    return overall_metrics, metrics_by_site
