"""The adversary's prior distribution over rows, estimated from its auxiliary data."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...datasets.dataset import Dataset
from ...datasets.labels import encode_labels
from ...datasets.schema import Schema
from ...datasets.schema_casting import cast_to_schema
from ...datasets.table import Column, Table

MAX_ENUMERATED_ROWS = 4096
# A numeric column is discrete if its distinct value count is at most its row count divided by
# `MIN_ROWS_PER_DISCRETE_VALUE`. That limit is clipped to [2, `MAX_DISCRETE_VALUES`].
MAX_DISCRETE_VALUES = 20
MIN_ROWS_PER_DISCRETE_VALUE = 4
# Above this count, numeric columns are treated as independent: the eigendecomposition of their
# correlation matrix would take longer than the reconstruction.
MAX_CORRELATED_COLUMNS = 500
# Numeric columns are clipped to these quantiles, so that outliers do not distort the prior.
CLIPPING_QUANTILES = 0.01, 0.99
# Added to the eigenvalues of the correlation matrix.
CORRELATION_RIDGE = 0.01
# The values that represent a regression target when rows are enumerated.
TARGET_QUANTILES = 0.1, 0.5, 0.9
# A sampled row is an auxiliary row, shrunk towards the mean, plus scaled noise from the prior.
SAMPLE_SHRINKAGE = 0.85
SAMPLE_NOISE_SCALE = 0.5


class FeatureDomain:
    """The possible values of each column, and a Gaussian prior over the numeric columns.

    Rows are encoded as `cells`, a float array `(row_count, feature_count + 1)` with the label in
    the last column. A category or class is encoded as its index.

    Attributes:
        discrete_values: The possible values of each discrete column, by column index.
        continuous_indices: The columns that gradient steps may change. A numeric column with few
            distinct values is both continuous and discrete.
        mean: The prior mean of the continuous columns, `(continuous_count,)`.
        covariance_factor: The prior's principal axes as rows, each one standard deviation long, in
            decreasing order of standardised variance: `(continuous_count, continuous_count)`.
    """

    def __init__(
        self, schema: Schema, auxiliary_dataset: Dataset, is_labelled: bool = True
    ) -> None:
        """Fit the prior over the columns of `schema` to the rows of `auxiliary_dataset`.

        If `is_labelled` is false, the prior is over unlabelled rows, whose label is NaN.
        """
        self._columns = cast_to_schema(auxiliary_dataset, schema).features.columns
        if is_labelled:
            y = encode_labels(auxiliary_dataset, schema.classes)
        else:
            y = np.full(auxiliary_dataset.row_count, np.nan)
        features = [
            np.where(column.present_mask, column.values, np.nan) for column in self._columns
        ]
        cells: np.ndarray = np.column_stack([*features, y])

        self.discrete_values: dict[int, np.ndarray] = {}
        for index, column in enumerate(self._columns):
            values = _find_discrete_values(column, cells[:, index])
            if values is not None:
                self.discrete_values[index] = values
        label_index = len(self._columns)
        if not is_labelled:
            self.discrete_values[label_index] = y[:1]
        elif schema.classes:
            self.discrete_values[label_index] = np.arange(len(schema.classes))
        is_continuous = [not column.is_dictionary_encoded for column in self._columns]
        is_continuous.append(label_index not in self.discrete_values)
        self.continuous_indices: np.ndarray = np.flatnonzero(is_continuous)

        self._impute_missing_values(cells)
        self._auxiliary_cells = cells
        self.mean, self.covariance_factor, self._whitening_matrix = _fit_gaussian(
            cells[:, self.continuous_indices]
        )

    def decode_rows(self, cells: np.ndarray) -> tuple[Table, np.ndarray]:
        """Return the feature table and the labels `(row_count,)` that `cells` encode."""
        columns = (
            replace(
                column, values=values.astype(np.int32) if column.is_dictionary_encoded else values
            )
            for column, values in zip(self._columns, np.ascontiguousarray(cells.T), strict=False)
        )
        return Table(tuple(columns), len(cells)), cells[:, -1]

    def compute_z_scores(self, cells: np.ndarray) -> np.ndarray:
        """Return the z-scores of `cells` on the principal axes: `(row_count, continuous_count)`."""
        return (cells[:, self.continuous_indices] - self.mean) @ self._whitening_matrix

    def list_all_rows(self) -> np.ndarray | None:
        """Return every possible encoded row, `(row_count, feature_count + 1)`.

        The result is None if a feature is not discrete, or there are over `MAX_ENUMERATED_ROWS`.
        """
        value_counts = [len(values) for _, values in self._column_groups]
        if not value_counts or math.prod(value_counts) > MAX_ENUMERATED_ROWS:
            return None
        combinations = np.indices(value_counts).reshape(len(value_counts), -1)
        cells = np.zeros((combinations.shape[1], self._auxiliary_cells.shape[1]))
        for (indices, values), value_indices in zip(self._column_groups, combinations, strict=True):
            cells[:, indices] = values[value_indices]
        return cells

    def sample_rows(self, row_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return perturbed auxiliary rows, encoded with shape `(row_count, feature_count + 1)`.

        `rng` draws the rows, the perturbations, and a uniformly random class for each row.
        """
        row_indices = rng.integers(len(self._auxiliary_cells), size=row_count)
        cells = self.resample_discrete_cell(self._auxiliary_cells[row_indices], rng)
        z_scores: np.ndarray = rng.normal(size=(row_count, len(self.continuous_indices)))
        noise: np.ndarray = z_scores @ self.covariance_factor
        centred: np.ndarray = cells[:, self.continuous_indices] - self.mean
        cells[:, self.continuous_indices] = (
            self.mean + SAMPLE_SHRINKAGE * centred + SAMPLE_NOISE_SCALE * noise
        )
        label_values = self.discrete_values.get(len(self._columns))
        if label_values is not None:
            cells[:, -1] = rng.choice(label_values, row_count)
        return self.round_discrete_cells(cells)

    def resample_discrete_cell(self, cells: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a copy of `cells` with one random discrete column of each row resampled."""
        cells = cells.copy()
        selected_positions = rng.integers(max(len(self.discrete_values), 1), size=len(cells))
        for position, (index, values) in enumerate(self.discrete_values.items()):
            row_mask: np.ndarray = selected_positions == position
            cells[row_mask, index] = rng.choice(values, int(row_mask.sum()))
        return cells

    def round_discrete_cells(self, cells: np.ndarray) -> np.ndarray:
        """Return a copy of `cells` with each discrete column at its nearest possible value.

        `cells` has shape `(row_count, column_count)`.
        """
        cells = cells.copy()
        for index, values in self.discrete_values.items():
            distances: np.ndarray = np.abs(cells[:, index, None] - values)
            cells[:, index] = values[distances.argmin(axis=1)]
        return cells

    def _impute_missing_values(self, cells: np.ndarray) -> None:
        """Replace each NaN in `cells`, in place, with a random value from the same column."""
        rng = np.random.default_rng(0)
        for index in range(cells.shape[1]):
            missing_mask: np.ndarray = np.isnan(cells[:, index])
            values: np.ndarray = cells[~missing_mask, index]
            if not len(values):
                values = self.discrete_values.get(index, np.zeros(1))
            cells[missing_mask, index] = rng.choice(values, int(missing_mask.sum()))

    @cached_property
    def _column_groups(self) -> list[tuple[list[int], np.ndarray]]:
        """The column indices and joint values of each group of mutually dependent columns.

        The list is empty unless all features are discrete.
        """
        cells = self._auxiliary_cells
        label_index = len(self._columns)
        if any(index not in self.discrete_values for index in range(label_index)):
            return []
        # Columns that partition the rows identically determine each other.
        indices_by_partition: dict[bytes, list[int]] = {}
        for index in range(label_index):
            _, first_rows, inverse = np.unique(
                cells[:, index], return_index=True, return_inverse=True
            )
            indices_by_partition.setdefault(first_rows[inverse].tobytes(), []).append(index)
        feature_groups = [
            (indices, np.unique(cells[:, indices], axis=0))
            for indices in indices_by_partition.values()
        ]
        label_values = self.discrete_values.get(label_index)
        if label_values is None:
            label_values = np.unique(np.quantile(cells[:, label_index], TARGET_QUANTILES))
        return [([label_index], label_values[:, None]), *feature_groups]


def _find_discrete_values(column: Column, values: np.ndarray) -> np.ndarray | None:
    """Return the distinct non-NaN `values` of `column`, or None if it is not discrete.

    A column with no values has the single value -1, the code of a missing category.
    """
    present_values: np.ndarray = values[~np.isnan(values)]
    if not len(present_values):
        return np.array([-1.0])
    distinct_values: np.ndarray = np.unique(present_values)
    max_count = np.clip(len(present_values) / MIN_ROWS_PER_DISCRETE_VALUE, 2, MAX_DISCRETE_VALUES)
    if column.is_dictionary_encoded or len(distinct_values) <= max_count:
        return distinct_values
    return None


def _fit_gaussian(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean, covariance factor and whitening matrix of the rows of `x`.

    `x` has shape `(row_count, column_count)`, and both matrices are square. The factor's rows are
    the principal axes, each one standard deviation long. The whitening matrix is its inverse.
    """
    row_count, column_count = x.shape
    lower, upper = np.quantile(x, CLIPPING_QUANTILES, axis=0, method="nearest")
    clipped: np.ndarray = x.clip(lower, upper)
    mean: np.ndarray = clipped.mean(axis=0)
    std: np.ndarray = clipped.std(axis=0)
    constant_column_scale: np.ndarray = np.maximum(np.abs(mean), 1) / 4
    scale: np.ndarray = np.where(std > 0, std, constant_column_scale)
    z_scores: np.ndarray = (clipped - mean) / scale
    if column_count > MAX_CORRELATED_COLUMNS:
        eigenvalues = np.ones(column_count)
        eigenvectors = np.eye(column_count)
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(z_scores.T @ z_scores / row_count)
    axis_stds: np.ndarray = np.sqrt(eigenvalues.clip(0) + CORRELATION_RIDGE + 1 / row_count)
    covariance_factor: np.ndarray = (eigenvectors * axis_stds).T[::-1] * scale
    whitening_matrix: np.ndarray = (eigenvectors / axis_stds)[:, ::-1] / scale[:, None]
    return mean, covariance_factor, whitening_matrix
