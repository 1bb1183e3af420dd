"""Queries for an aggregator: sums of one clipped term per row, and their L2 sensitivities.

All clipping and summation is in float64, because the rounding error of a float32 sum depends on
every row.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, Self, override

import numpy as np

from ...models.numerics import (
    compute_row_norms,
    make_batch_slices,
    pack_lower_triangle,
    unpack_lower_triangle,
)
from .sampling import RowSample

# Rows per batch in matrix products, so that a batch stays in the processor's cache.
BATCH_SIZE = 2048
# Rows per batch in `BinnedSums`, so that a batch stays in the processor's cache.
LARGE_BATCH_SIZE = 2**14
# Replaces a clip norm of 0, under which a row of zeros would make the whole sum NaN.
MIN_CLIP_NORM = 1e-200
# A row whose norm is not below this is treated as a row of zeros.
MAX_ROW_NORM = 1e18
# The lower bound on a gradient norm that is used as a divisor.
MIN_GRADIENT_NORM = 1e-30

# Two matrices, each with one row per data row. The first may be sparse.
type Factors = tuple[Any, np.ndarray]


class NeighbouringRelation(Enum):
    """How two neighbouring data sets differ: by the presence of one row, or by its values."""

    ADD_OR_REMOVE = auto()
    REPLACE_ONE = auto()

    @property
    def max_sensitivity(self) -> int:
        """The largest L2 sensitivity of a sum whose terms have norm at most 1."""
        return 2 if self is NeighbouringRelation.REPLACE_ONE else 1


class ClippedSum(ABC):
    """A sum over rows, in which each row's term is clipped to `max_term_norm`."""

    # Whether the inner product of any two rows' terms is at least 0.
    has_non_negative_inner_products: ClassVar[bool] = False

    @property
    @abstractmethod
    def max_term_norm(self) -> float:
        """The largest L2 norm of one row's clipped term."""

    @abstractmethod
    def compute_sum(self, weights: np.ndarray) -> np.ndarray:
        """Return the weighted sum of the clipped terms, in the form that `unpack_sum` accepts.

        `weights`, (row_count,), holds each row's multiplier, in [0, 1].
        """

    @abstractmethod
    def compute_row_factors(self) -> Factors:
        """Return two matrices whose row-wise outer products are the unpacked, clipped terms.

        Only the privacy audit uses this.
        """

    def unpack_sum(self, packed_sum: np.ndarray) -> np.ndarray:
        """Convert `packed_sum`, in the form that `compute_sum` returns, to its natural shape."""
        return packed_sum

    def get_l2_sensitivity(
        self, relation: NeighbouringRelation = NeighbouringRelation.ADD_OR_REMOVE
    ) -> float:
        """Return the largest L2 distance between the sums of data sets adjacent by `relation`."""
        if relation is NeighbouringRelation.REPLACE_ONE and self.has_non_negative_inner_products:
            # For terms a and b with a . b >= 0, |a - b|^2 <= |a|^2 + |b|^2.
            return math.sqrt(2) * self.max_term_norm
        return relation.max_sensitivity * self.max_term_norm


@dataclass(frozen=True)
class OuterProductSum(ClippedSum):
    """The sum over rows i of `outer(left[i], right[i])`, with each term clipped to `clip_norm`.

    `left` has shape `(row_count, m)`, `right` `(row_count, n)` and the sum `(m, n)`. If `left` is
    None, the terms are the rows of `right`, and the sum has shape `(n,)`.
    """

    left: np.ndarray | None
    right: np.ndarray
    clip_norm: float

    @property
    @override
    def max_term_norm(self) -> float:
        return self.clip_norm

    @override
    def compute_sum(self, weights: np.ndarray) -> np.ndarray:
        if self.left is None:
            return _clip_and_weight_rows(self.right, self.clip_norm, weights).sum(0)
        total = np.zeros((self.left.shape[1], self.right.shape[1]))
        for batch in make_batch_slices(len(weights), BATCH_SIZE):
            left, left_norms = _zero_non_finite_rows(self.left[batch])
            total += left.T @ _clip_and_weight_rows(
                self.right[batch], self.clip_norm, weights[batch], left_norms
            )
        return total

    @override
    def compute_row_factors(self) -> Factors:
        ones = np.ones(len(self.right))
        left, left_norms = _zero_non_finite_rows(ones[:, None] if self.left is None else self.left)
        return left, _clip_and_weight_rows(self.right, self.clip_norm, ones, left_norms)


@dataclass(frozen=True)
class LayerGradientSum(ClippedSum):
    """The sum of a neural network's per-row gradients, of shape `(parameter_count, 1)`.

    Each gradient's norm is computed without forming the gradient (Goodfellow, 2015).

    Attributes:
        layer_inputs: For each layer, its inputs, of shape `(input_count, row_count)`.
        output_gradients: For each layer, the gradient with respect to its outputs, of shape
            `(output_count, row_count)`.
        target_norms: The L2 norm to which each row's gradient is scaled, of shape `(row_count,)`.
            Values outside [0, 1] are clipped.
    """

    layer_inputs: Sequence[np.ndarray]
    output_gradients: Sequence[np.ndarray]
    target_norms: np.ndarray

    @property
    @override
    def max_term_norm(self) -> float:
        return 1.0

    @override
    def compute_sum(self, weights: np.ndarray) -> np.ndarray:
        batch_sums: list[np.ndarray] = []
        for batch in make_batch_slices(len(weights), BATCH_SIZE):
            layer_sums = [
                (inputs.T @ gradients).reshape(-1, 1)
                for inputs, gradients in self._scale_layer_factors(batch, weights[batch])
            ]
            batch_sums.append(np.vstack(layer_sums))
        return np.array(batch_sums).sum(axis=0)

    @override
    def compute_row_factors(self) -> Factors:
        row_count = len(self.target_norms)
        ones = np.ones(row_count)
        layer_terms = []
        for inputs, gradients in self._scale_layer_factors(slice(None), ones):
            parameter_count = inputs.shape[1] * gradients.shape[1]
            outer_products = inputs[..., None] * gradients[:, None]
            layer_terms.append(outer_products.reshape(row_count, parameter_count))
        return np.hstack(layer_terms), ones[:, None]

    def _scale_layer_factors(self, batch: slice, weights: np.ndarray) -> list[Factors]:
        """Return each layer's inputs and output gradients for the rows in `batch`, one per row.

        The output gradients are scaled so that each row's gradient over all layers has the norm
        `target_norms[batch] * weights`.
        """
        layers = []
        squared_norms = 0
        for all_inputs, all_gradients in zip(self.layer_inputs, self.output_gradients, strict=True):
            inputs, input_norms = _zero_non_finite_rows(all_inputs[:, batch].T)
            gradients, gradient_norms = _zero_non_finite_rows(all_gradients[:, batch].T)
            layers.append((inputs, gradients))
            squared_norms = squared_norms + (input_norms * gradient_norms) ** 2
        target_norms = np.fmax(np.fmin(self.target_norms[batch], 1), 0) * weights
        scales = (target_norms / np.maximum(np.sqrt(squared_norms), MIN_GRADIENT_NORM))[:, None]
        return [(inputs, gradients * scales) for inputs, gradients in layers]


@dataclass(frozen=True)
class GramMatrix(ClippedSum):
    """The Gram matrix `rows.T @ rows`, after each row is clipped to the L2 norm `clip_norm`.

    `rows` has shape `(row_count, feature_count)`. The sum is packed as a lower triangle, with its
    off-diagonal entries times sqrt(2), so that its L2 norm is the full matrix's Frobenius norm.
    """

    has_non_negative_inner_products: ClassVar[bool] = True

    rows: np.ndarray
    clip_norm: float

    @property
    @override
    def max_term_norm(self) -> float:
        return self.clip_norm**2

    @override
    def compute_sum(self, weights: np.ndarray) -> np.ndarray:
        feature_count = self.rows.shape[1]
        gram = np.zeros((feature_count, feature_count))
        for batch in make_batch_slices(len(weights), BATCH_SIZE):
            rows = _clip_and_weight_rows(self.rows[batch], self.clip_norm, np.sqrt(weights[batch]))
            gram += rows.T @ rows
        np.fill_diagonal(gram, gram.diagonal() / math.sqrt(2))
        return pack_lower_triangle(gram) * math.sqrt(2)

    @override
    def compute_row_factors(self) -> Factors:
        rows = _clip_and_weight_rows(self.rows, self.clip_norm, np.ones(len(self.rows)))
        return rows, rows

    @override
    def unpack_sum(self, packed_sum: np.ndarray) -> np.ndarray:
        gram = unpack_lower_triangle(packed_sum / math.sqrt(2))
        np.fill_diagonal(gram, 2 * gram.diagonal() / math.sqrt(2))
        return gram


@dataclass(frozen=True)
class Histograms(ClippedSum):
    """One histogram with `bin_count` bins for each column of `bin_indices`.

    `bin_indices` has shape `(row_count, column_count)`, and the sum `(column_count, bin_count)`.
    """

    has_non_negative_inner_products: ClassVar[bool] = True

    bin_indices: np.ndarray
    bin_count: int

    @property
    @override
    def max_term_norm(self) -> float:
        return math.sqrt(self.bin_indices.shape[1])

    @override
    def compute_sum(self, weights: np.ndarray) -> np.ndarray:
        columns = np.clip(self.bin_indices, 0, self.bin_count - 1).T
        return np.array([np.bincount(column, weights, self.bin_count) for column in columns], float)

    @override
    def compute_row_factors(self) -> Factors:
        ones = np.ones((len(self.bin_indices), 1))
        return _encode_one_hot(self.bin_indices, self.bin_count), ones


@dataclass(frozen=True)
class BinnedSums(ClippedSum):
    """For each column of `bin_indices` and each bin, the sum of the rows of `values` in the bin.

    `bin_indices` has shape `(row_count, column_count)`. `values` has shape
    `(row_count, value_count)`, and its rows are clipped to `clip_norm`. The sum has shape
    `(column_count, bin_count, value_count)`.
    """

    bin_indices: np.ndarray
    bin_count: int
    values: np.ndarray
    clip_norm: float

    @property
    @override
    def max_term_norm(self) -> float:
        return self.clip_norm * math.sqrt(self.bin_indices.shape[1])

    @override
    def compute_sum(self, weights: np.ndarray) -> np.ndarray:
        # Values are added in pairs, as complex numbers: that takes no longer than adding one.
        value_count = self.values.shape[1]
        pair_count = (value_count + 1) // 2
        sums = np.zeros((self.bin_indices.shape[1], pair_count, self.bin_count), complex)
        for batch in make_batch_slices(len(weights), LARGE_BATCH_SIZE):
            values = _clip_and_weight_rows(self.values[batch], self.clip_norm, weights[batch]).T
            pairs: Any = np.zeros((pair_count, values.shape[1]), complex)
            pairs.real = values[::2]
            pairs.imag[: value_count // 2] = values[1::2]
            bins_by_column = _clip_bin_indices(self.bin_indices[batch].T, self.bin_count)
            for column_sums, column_bins in zip(sums, bins_by_column, strict=True):
                for pair_sums, pair in zip(column_sums, pairs, strict=True):
                    np.add.at(pair_sums, column_bins, pair)
        return np.ascontiguousarray(sums.transpose(0, 2, 1)).view(float)[..., :value_count]

    @override
    def compute_row_factors(self) -> Factors:
        values = _clip_and_weight_rows(self.values, self.clip_norm, np.ones(len(self.values)))
        return _encode_one_hot(self.bin_indices, self.bin_count), values


@dataclass(frozen=True)
class Query:
    """A statistic to sum over all peers.

    Attributes:
        description: The text that identifies the query in the user's privacy report.
        row_sample: The local rows that are summed.
        mu_squared: The budget of the query, in mu^2.
        statistic: The clipped sum, with one term for each row of `row_sample`.
    """

    description: str
    row_sample: RowSample
    mu_squared: float
    statistic: ClippedSum

    @classmethod
    def make_exact(cls, description: str, row_sample: RowSample, statistic: ClippedSum) -> Self:
        """Return a query, with the given attributes, that only an exact aggregator accepts.

        An exact sum costs an infinite budget, which a private mechanism refuses.
        """
        return cls(description, row_sample, math.inf, statistic)


type Queries = Mapping[str, Query]


def _zero_non_finite_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `rows` as float64 and their norms, with zeros for non-finite or oversized rows."""
    rows = rows.astype(np.float64, copy=False)
    norms = compute_row_norms(rows)
    is_valid = norms < MAX_ROW_NORM
    if is_valid.all():
        return rows, norms
    return np.where(is_valid[:, None], rows, 0), np.where(is_valid, norms, 0)


def _clip_and_weight_rows(
    rows: np.ndarray,
    clip_norm: float,
    weights: np.ndarray,
    other_factor_norms: np.ndarray | float = 1.0,
) -> np.ndarray:
    """Return a copy of `rows` with each row clipped, and then multiplied by its entry of `weights`.

    After clipping, a row's norm times `other_factor_norms` is at most `clip_norm`. For an outer
    product, `other_factor_norms` has the row norms of the other matrix, of shape `(row_count,)`.
    """
    rows, relative_norms = _zero_non_finite_rows(rows)
    relative_norms *= other_factor_norms / max(clip_norm, MIN_CLIP_NORM)
    return rows * (weights / np.maximum(1, relative_norms, out=relative_norms))[:, None]


def _clip_bin_indices(bin_indices: np.ndarray, bin_count: int) -> np.ndarray:
    return bin_indices.clip(0, bin_count - 1).astype(np.intp, copy=False)


def _encode_one_hot(bin_indices: np.ndarray, bin_count: int) -> Any:
    """Return a sparse indicator matrix of shape `(row_count, column_count * bin_count)`."""
    from scipy.sparse import csr_array

    row_count, column_count = bin_indices.shape
    indices = _clip_bin_indices(bin_indices, bin_count) + bin_count * np.arange(column_count)
    row_offsets = column_count * np.arange(row_count + 1)
    entries = (np.ones(bin_indices.size), indices.ravel(), row_offsets)
    return csr_array(entries, (row_count, column_count * bin_count))
