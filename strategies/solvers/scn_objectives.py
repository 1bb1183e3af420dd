"""The least-squares objectives of a stochastic configuration network, as sums over local rows.

H is the hidden layer's output and T the targets. Equation numbers are those of Li and Ai (2024).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, override

import numpy as np

from ...models.rvfl import Sigmoids

# The number of rows whose hidden outputs are computed at a time.
BATCH_SIZE = 512
# Whether input noise follows the mean and standard deviation of each column or of each row.
NoiseAxis = Literal["columns", "rows"]


@dataclass(frozen=True)
class SupervisedObjective:
    """The squared error on labelled rows (Li and Ai, 2024, equation 6).

    Attributes:
        x: The labelled rows, (row_count, feature_count).
        y: Their targets T, (row_count, output_count).
    """

    x: np.ndarray
    y: np.ndarray

    def compute_candidate_statistics(
        self, candidates: Sigmoids, hidden: Sigmoids, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the sums over rows that score each node of `candidates`, whose output is h.

        With e the residual of the network of `hidden` and `weights`, the keys are "inner" (h'e,
        (candidate_count, output_count)), "norms" (h'h, (candidate_count,)) and "residual" (e'e,
        (output_count,)).
        """
        candidate_count = len(candidates.biases)
        output_count = self.y.shape[1]
        inner_products = np.zeros((candidate_count, output_count))
        squared_norms = np.zeros(candidate_count)
        squared_errors = np.zeros(output_count)
        for x, y in _iter_batch_pairs(self.x, self.y):
            h = candidates(x)
            residuals = y - hidden(x) @ weights
            inner_products += h.T @ residuals
            squared_norms += np.einsum("ij,ij->j", h, h)
            squared_errors += np.sum(residuals**2, axis=0)
        return {"inner": inner_products, "norms": squared_norms, "residual": squared_errors}

    def compute_normal_equations(self, hidden: Sigmoids) -> dict[str, np.ndarray]:
        """Return "gram" (H'H), "moment" (H'T) and "squares" (the diagonal of T'T) for `hidden`.

        Subclasses add "unlabelled", (node_count, node_count), the term of the unlabelled rows.
        """
        gram = _make_zero_matrix(hidden)
        moment = np.zeros((len(hidden.biases), self.y.shape[1]))
        for x, y in _iter_batch_pairs(self.x, self.y):
            h = hidden(x)
            gram += h.T @ h
            moment += h.T @ y
        return {"gram": gram, "moment": moment, "squares": np.sum(self.y**2, axis=0)}

    def compute_teacher_matrix(self, hidden: Sigmoids) -> np.ndarray:
        """Return the coefficient of the teacher's weights in the student's normal equations.

        It is (node_count, node_count) for the nodes of `hidden`, and zero without a teacher.
        """
        return _make_zero_matrix(hidden)


@dataclass(frozen=True)
class StackedObjective(SupervisedObjective):
    """Least squares over all rows, in which the rows `x_unlabelled` have targets of zero.

    This is one reading of equation 23 of Li and Ai (2024), which is garbled as printed. It shrinks
    all outputs by the fraction of rows that are labelled, so the Gram matrix is rescaled to
    compensate.
    """

    x_unlabelled: np.ndarray

    @override
    def compute_normal_equations(self, hidden: Sigmoids) -> dict[str, np.ndarray]:
        equations = super().compute_normal_equations(hidden)
        unlabelled_gram = _compute_cross_product(hidden, self.x_unlabelled, self.x_unlabelled)
        stacked_gram = equations["gram"] + unlabelled_gram
        labelled_fraction = len(self.x) / (len(self.x) + len(self.x_unlabelled))
        return {**equations, "unlabelled": labelled_fraction * stacked_gram - equations["gram"]}


@dataclass(frozen=True)
class MeanTeacherObjective(SupervisedObjective):
    """The mean-teacher objective at its fixed point, where teacher and student weights are equal.

    This is equation 9 of Li and Ai (2024). The normal equations gain the term H1'(H1 - H2). H1 and
    H2 are the hidden outputs for `x_student` and `x_teacher`, two noisy views of the unlabelled
    rows.
    """

    x_student: np.ndarray
    x_teacher: np.ndarray

    @override
    def compute_normal_equations(self, hidden: Sigmoids) -> dict[str, np.ndarray]:
        consistency_term = _make_zero_matrix(hidden)
        for x_student, x_teacher in _iter_batch_pairs(self.x_student, self.x_teacher):
            h_student = hidden(x_student)
            consistency_term += h_student.T @ (h_student - hidden(x_teacher))
        return {**super().compute_normal_equations(hidden), "unlabelled": consistency_term}

    @override
    def compute_teacher_matrix(self, hidden: Sigmoids) -> np.ndarray:
        """Return hidden(x_student)' hidden(x_teacher), (node_count, node_count)."""
        return _compute_cross_product(hidden, self.x_student, self.x_teacher)


def add_gaussian_noise(
    x: np.ndarray, noise_scale: float, noise_axis: NoiseAxis, rng: np.random.Generator
) -> np.ndarray:
    """Return the standardised rows `x`, (row_count, feature_count), plus noise drawn from `rng`.

    The noise has the mean of each column or row, as `noise_axis` selects, and `noise_scale` times
    its standard deviation.
    """
    mean, std = _compute_mean_and_std(x, noise_axis)
    return x + mean + noise_scale * std * rng.standard_normal(x.shape)


def add_impulse_noise(
    x: np.ndarray, fraction: float, noise_axis: NoiseAxis, rng: np.random.Generator
) -> np.ndarray:
    """Return the standardised rows `x` with a `fraction` of entries, drawn from `rng`, replaced.

    The replacement is the mean of the entry's column or row, as `noise_axis` selects.
    """
    mean, _ = _compute_mean_and_std(x, noise_axis)
    return np.where(rng.random(x.shape) < fraction, mean, x)


def _compute_mean_and_std(
    x: np.ndarray, noise_axis: NoiseAxis
) -> tuple[np.ndarray | float, np.ndarray | float]:
    if noise_axis == "columns":
        return 0.0, 1.0  # The columns are standardised.
    return x.mean(axis=1, keepdims=True), x.std(axis=1, keepdims=True)


def _compute_cross_product(hidden: Sigmoids, x_left: np.ndarray, x_right: np.ndarray) -> np.ndarray:
    """Return hidden(x_left)' hidden(x_right), (node_count, node_count), summed in batches."""
    product = _make_zero_matrix(hidden)
    for left_batch, right_batch in _iter_batch_pairs(x_left, x_right):
        product += hidden(left_batch).T @ hidden(right_batch)
    return product


def _make_zero_matrix(hidden: Sigmoids) -> np.ndarray:
    node_count = len(hidden.biases)
    return np.zeros((node_count, node_count))


def _iter_batch_pairs(
    first: np.ndarray, second: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield corresponding batches of rows from two arrays with the same number of rows."""
    for start in range(0, len(first), BATCH_SIZE):
        yield first[start : start + BATCH_SIZE], second[start : start + BATCH_SIZE]
