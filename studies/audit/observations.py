"""Sums over rows that an adversary observed, and the contribution of any row to those sums."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...datasets.table import Table

type FactorPair = tuple[np.ndarray, np.ndarray]

# A row contributes the outer product of a left and a right factor to a sum. These ridges are added
# to the eigenvalues before whitening each factor, as a fraction of the mean eigenvalue.
LEFT_WHITENING_RIDGE = 0.3
RIGHT_WHITENING_RIDGE = 0.01
# A sum whose left factor has fewer columns than this is downweighted: it has little information,
# and makes the reconstruction loss less smooth.
MIN_FULL_WEIGHT_WIDTH = 30


@dataclass(frozen=True)
class RowContributions:
    """The contributions of some rows to several matrix-valued sums, in factored form.

    Attributes:
        factor_pairs: For each sum, `left` `(row_count, left_width)` and `right`
            `(row_count, right_width)`. Row `i` contributes `outer(left[i], right[i])`.
    """

    factor_pairs: Sequence[FactorPair]

    def __getitem__(self, rows: np.ndarray | slice) -> RowContributions:
        """Return the contributions of the rows selected by the index, mask or slice `rows`."""
        return RowContributions([(left[rows], right[rows]) for left, right in self.factor_pairs])

    def __add__(self, other: RowContributions) -> RowContributions:
        """Return these rows followed by the rows of `other`."""
        pairs = zip(self.factor_pairs, other.factor_pairs, strict=True)
        return RowContributions(
            [
                (np.vstack([left, other_left]), np.vstack([right, other_right]))
                for (left, right), (other_left, other_right) in pairs
            ]
        )

    def scale_rows(self, row_weights: np.ndarray) -> RowContributions:
        """Return each row's contribution multiplied by its entry in `row_weights`."""
        return RowContributions(
            [
                (left * row_weights[:, None].astype(left.dtype), right)
                for left, right in self.factor_pairs
            ]
        )

    def compute_sums(self) -> list[np.ndarray]:
        """Return each sum over all rows, with shape `(left_width, right_width)`."""
        return [left.T @ right for left, right in self.factor_pairs]

    def compute_inner_products(self, sums: Sequence[np.ndarray]) -> np.ndarray:
        """Return the inner product of each row's contribution with `sums`: `(row_count,)`."""
        products = [
            compute_row_dot_products(left @ total, right)
            for (left, right), total in zip(self.factor_pairs, sums, strict=True)
        ]
        return np.sum(products, axis=0)

    def compute_gram_matrix(self, other: RowContributions) -> np.ndarray:
        """Return the inner products with the rows of `other`: `(row_count, other_row_count)`."""
        gram: np.ndarray = np.zeros(())
        pairs = zip(self.factor_pairs, other.factor_pairs, strict=True)
        for (left, right), (other_left, other_right) in pairs:
            gram = gram + (left @ other_left.T) * (right @ other_right.T)
        return gram

    def compute_squared_norms(self) -> np.ndarray:
        """Return the squared norm of each row's contribution to all sums: `(row_count,)`."""
        squared_norms = [
            compute_row_dot_products(left, left) * compute_row_dot_products(right, right)
            for left, right in self.factor_pairs
        ]
        return np.sum(squared_norms, axis=0)


@dataclass(frozen=True)
class Observation:
    """Observed sums over the victims' rows, with the public function that defines the sums.

    Attributes:
        compute_contributions: Maps features and labels (class indices or regression targets) to
            the contributions of those rows to `sums`.
        sums: The observed matrices, one for each factor pair.
        row_count: The approximate number of rows in the sums.
        is_noisy: Whether each entry of `sums` has noise with standard deviation 1.
    """

    compute_contributions: Callable[[Table, np.ndarray], RowContributions]
    sums: Sequence[np.ndarray]
    row_count: int
    is_noisy: bool = False

    def compute_residuals(self, contributions: RowContributions) -> list[np.ndarray]:
        """Return the observed sums minus the sums of `contributions`."""
        pairs = zip(self.sums, contributions.compute_sums(), strict=True)
        return [observed - fitted for observed, fitted in pairs]


def whiten_observation(
    observation: Observation, background_contributions: RowContributions
) -> Observation:
    """Return the noise-free `observation` with both factors of each sum whitened.

    Each observed sum adds one outer product per row, of a left and a right vector (the factors).
    Whitening amplifies the low-variance directions, which distinguish similar rows. The second
    moments are estimated from `background_contributions`, those of typical rows.
    """
    transforms: list[FactorPair] = []
    for left, right in background_contributions.factor_pairs:
        left_transform = _compute_whitening_matrix(left, LEFT_WHITENING_RIDGE)
        right_transform = _compute_whitening_matrix(right, RIGHT_WHITENING_RIDGE)
        whitened = RowContributions([(left @ left_transform, right @ right_transform)])
        rms_norm = float(np.sqrt(whitened.compute_squared_norms().mean())) + 1e-9
        weight = min(1, len(left_transform) / MIN_FULL_WEIGHT_WIDTH) ** 0.5
        transforms.append((left_transform, right_transform * weight / rms_norm))

    def compute_contributions(table: Table, y: np.ndarray) -> RowContributions:
        factor_pairs = observation.compute_contributions(table, y).factor_pairs
        pairs = zip(factor_pairs, transforms, strict=True)
        return RowContributions(
            [
                (left @ left_transform, right @ right_transform)
                for (left, right), (left_transform, right_transform) in pairs
            ]
        )

    sums = [
        left_transform.T @ total @ right_transform
        for total, (left_transform, right_transform) in zip(
            observation.sums, transforms, strict=True
        )
    ]
    return Observation(compute_contributions, sums, observation.row_count)


def compute_row_dot_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the dot product of each row of `left` with the same row of `right`."""
    return np.einsum("ij,ij->i", left, right)


def _compute_whitening_matrix(factor: np.ndarray, relative_ridge: float) -> np.ndarray:
    """Return the matrix that whitens the uncentred rows of `factor` by right multiplication."""
    eigenvalues, eigenvectors = np.linalg.eigh(factor.T @ factor / len(factor))
    variances: np.ndarray = eigenvalues.clip(0) + relative_ridge * eigenvalues.mean() + 1e-12
    return eigenvectors / np.sqrt(variances)
