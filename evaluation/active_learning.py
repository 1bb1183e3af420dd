"""Active learning: selecting the unlabelled rows to label next. It runs locally."""

import numpy as np

from ..datasets.dataset import Dataset
from ..models.model import Model
from ..models.numerics import compute_squared_distances

# Distances are computed for at most this many unlabelled rows, and as many labelled ones.
MAX_CANDIDATE_COUNT = 1500
# After this many selections, the remaining rows are ranked by uncertainty alone.
MAX_DIVERSITY_SELECTIONS = 300
# Keeps the weight of a row positive when the model is certain of its class.
MIN_UNCERTAINTY = 1e-9


def select_rows_to_label(model: Model, dataset: Dataset, row_count: int) -> np.ndarray:
    """Return the indices of up to `row_count` unlabelled rows of `dataset`, best first.

    A row ranks high if `model` is uncertain of its class, if it is close to many other uncertain
    rows, and if it is far from the rows that are already labelled or selected.
    """
    rng = np.random.default_rng(0)
    unlabelled_indices = rng.permutation(np.flatnonzero(~dataset.labelled_mask))
    if not len(unlabelled_indices):
        return unlabelled_indices
    uncertainties, predicted_classes = _compute_uncertainties(model, dataset, unlabelled_indices)
    class_fractions = np.bincount(predicted_classes) / len(unlabelled_indices)

    uncertainty_order = np.argsort(-uncertainties, kind="stable")
    ranked_indices = unlabelled_indices[uncertainty_order]
    candidate_order = uncertainty_order[:MAX_CANDIDATE_COUNT]
    candidate_count = len(candidate_order)

    labelled_indices = rng.permutation(np.flatnonzero(dataset.labelled_mask))[:MAX_CANDIDATE_COUNT]
    table = dataset.features.take_rows(
        np.append(ranked_indices[:candidate_count], labelled_indices)
    )
    embedding = model.predictor.compute_embedding(table)
    distances = np.sqrt(compute_squared_distances(embedding, embedding[:candidate_count]))
    selected_ranks = _select_diverse_candidates(
        distances,
        weights=np.sqrt(uncertainties[candidate_order]).astype(np.float32),
        predicted_classes=predicted_classes[candidate_order],
        class_fractions=class_fractions,
        selection_count=min(row_count, candidate_count, MAX_DIVERSITY_SELECTIONS),
    )
    remaining_indices = np.delete(ranked_indices, selected_ranks)
    return np.append(ranked_indices[selected_ranks], remaining_indices)[:row_count]


def _compute_uncertainties(
    model: Model, dataset: Dataset, row_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the uncertainty and the predicted class of the rows `row_indices` of `dataset`.

    The uncertainty is 1 minus the margin between the two highest class probabilities. In a
    regression, every row has uncertainty 1 and class 0.
    """
    if not model.schema.classes:
        return np.ones(len(row_indices)), np.zeros(len(row_indices), int)
    probabilities = model.predict(dataset.features)[row_indices]
    second_highest, highest = np.partition(probabilities, -2, axis=1)[:, -2:].T
    return 1 - (highest - second_highest) + MIN_UNCERTAINTY, probabilities.argmax(axis=1)


def _select_diverse_candidates(
    distances: np.ndarray,
    weights: np.ndarray,
    predicted_classes: np.ndarray,
    class_fractions: np.ndarray,
    selection_count: int,
) -> list[int]:
    """Return the indices of `selection_count` candidates, by greedy weighted facility location.

    Each step selects the candidate that most reduces the weighted distance from all candidates to
    their nearest labelled or selected row.

    Args:
        distances: From the candidates and then the labelled rows to the candidates, shape
            (candidate_count + labelled_count, candidate_count).
        weights: The weight of each candidate, shape (candidate_count,).
        predicted_classes: The predicted class index of each candidate, shape (candidate_count,).
        class_fractions: The fraction of the selections that each predicted class should get.
        selection_count: The number of candidates to select.
    """
    candidate_count = len(weights)
    candidate_distances = distances[:candidate_count]
    nearest_distances = np.min(distances[candidate_count:], axis=0, initial=distances.max())
    selected_indices: list[int] = []
    for _ in range(selection_count):
        gains = (np.maximum(nearest_distances - candidate_distances, 0) @ weights) * weights

        # Stratify by predicted class, so that the labels still reflect the class frequencies.
        selected_counts = np.bincount(
            predicted_classes[selected_indices], minlength=len(class_fractions)
        )
        class_deficits = class_fractions * (len(selected_indices) + 1) - selected_counts
        deficits = class_deficits[predicted_classes]
        deficits[selected_indices] = -np.inf
        gains[deficits < deficits.max()] = -1

        best_index = int(gains.argmax())
        selected_indices.append(best_index)
        nearest_distances = np.minimum(nearest_distances, candidate_distances[best_index])
    return selected_indices
