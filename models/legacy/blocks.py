"""The feature maps of format version 1. Their inputs and outputs are row-major.

The constants are part of the format: changing one changes the predictions of saved models.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import override

import numpy as np

from ...core.serialisation import Serialisable
from ..numerics import (
    clip_row_norms,
    compress_tails,
    compute_anchor_weights,
    compute_laplace_kernel,
    compute_squared_distances,
)

# `StumpBlock` divides its features by this times the square root of their number.
STUMP_SCALE = 1.5
ROW_QUANTILE_COUNT = 9
# `RowQuantileBlock` divides its features by this times the row's standard deviation.
ROW_QUANTILE_SCALE = 5
# Prevents division by zero for a constant row.
ROW_STD_EPSILON = 1e-6
PROJECTION_CLIP_NORM = 1.5


class FeatureBlock(Serialisable, ABC):
    """A feature map whose output rows have an L2 norm of about 1 or less."""

    @abstractmethod
    def __call__(self, encoded: np.ndarray) -> np.ndarray:
        """Map `encoded`, (row_count, width), to float32 features, (row_count, feature_count).

        Each output row depends only on the same row of `encoded`.
        """


@dataclass(frozen=True)
class LinearBlock(FeatureBlock, tag="linear block"):
    """The encoded values, unclipped so that a linear trend extrapolates into the tails."""

    @override
    def __call__(self, encoded: np.ndarray) -> np.ndarray:
        return encoded / math.sqrt(encoded.shape[1])


@dataclass(frozen=True)
class CompressedLinearBlock(FeatureBlock, tag="tamed block"):
    """The encoded values times `scales`, (width,), with extreme values soft-clipped.

    `scales` restores the relative magnitudes of columns whose original scales are similar.
    """

    scales: np.ndarray = field(metadata={"stored_name": "units"})

    @override
    def __call__(self, encoded: np.ndarray) -> np.ndarray:
        return compress_tails(encoded * self.scales) / math.sqrt(encoded.shape[1])


@dataclass(frozen=True)
class StumpBlock(FeatureBlock, tag="steps block"):
    """Soft decision stumps and products of two, which approximate the splits of shallow trees.

    Stump k is 1 + tanh(`slopes[k]` * (encoded feature `feature_indices[k]` - `thresholds[k]`)).
    The last `pair_count` stumps are not outputs: they multiply the first `pair_count` stumps.
    """

    feature_indices: np.ndarray = field(metadata={"stored_name": "columns"})
    thresholds: np.ndarray = field(metadata={"stored_name": "cuts"})
    slopes: np.ndarray
    pair_count: int = field(metadata={"stored_name": "pairs"})

    @override
    def __call__(self, encoded: np.ndarray) -> np.ndarray:
        stumps = np.ascontiguousarray(encoded.T)[self.feature_indices]
        stumps -= self.thresholds[:, None]
        stumps *= self.slopes[:, None]
        np.tanh(stumps, out=stumps)
        stumps += 1
        feature_count = len(stumps) - self.pair_count
        stumps[: self.pair_count] *= stumps[feature_count:]
        return stumps[:feature_count].T / (STUMP_SCALE * math.sqrt(feature_count))


@dataclass(frozen=True)
class RowQuantileBlock(FeatureBlock, tag="profile block"):
    """Standardised quantiles of the values within each row, for columns that share a unit.

    `mean` and `scale`, (numeric_column_count,), invert the standardisation of the columns.
    """

    mean: np.ndarray = field(metadata={"stored_name": "centre"})
    scale: np.ndarray = field(metadata={"stored_name": "spread"})

    @override
    def __call__(self, encoded: np.ndarray) -> np.ndarray:
        values = np.sort(encoded[:, : len(self.mean)] * self.scale + self.mean, axis=1)
        values -= values.mean(1, keepdims=True)
        indices = np.linspace(0, values.shape[1] - 1, ROW_QUANTILE_COUNT).round().astype(int)
        row_scales = ROW_QUANTILE_SCALE * values.std(1, keepdims=True) + ROW_STD_EPSILON
        return values[:, indices] / row_scales


@dataclass(frozen=True)
class ProjectionBlock(FeatureBlock, tag="projection block"):
    """The principal components of `block`, scaled so that a typical row has a norm of 1.

    `matrix` has shape (feature_count, component_count), and `offset` has shape (component_count,).
    """

    block: FeatureBlock
    matrix: np.ndarray
    offset: np.ndarray

    @override
    def __call__(self, encoded: np.ndarray) -> np.ndarray:
        return clip_row_norms(self.block(encoded) @ self.matrix - self.offset, PROJECTION_CLIP_NORM)


@dataclass(frozen=True)
class AnchorBlock(FeatureBlock):
    """A function of the distances from `projection` to `anchors`, (anchor_count, component_count).

    All anchor blocks of one model have the same projection and anchors.
    """

    projection: ProjectionBlock
    anchors: np.ndarray

    @override
    def __call__(self, encoded: np.ndarray) -> np.ndarray:
        return self.transform_distances(self.compute_anchor_distances(encoded))

    def compute_anchor_distances(self, encoded: np.ndarray) -> np.ndarray:
        """Return the squared distances of `encoded` to the anchors, (row_count, anchor_count)."""
        return compute_squared_distances(self.projection(encoded), self.anchors)

    @abstractmethod
    def transform_distances(self, squared_distances: np.ndarray) -> np.ndarray:
        """Map `squared_distances`, (row_count, anchor_count), to features of the same shape."""


class NystromBlock(AnchorBlock, tag="nearness block"):
    """A Laplace kernel to each anchor. Row norms are at most 1 only after Nystrom normalisation."""

    @override
    def transform_distances(self, squared_distances: np.ndarray) -> np.ndarray:
        return compute_laplace_kernel(squared_distances)


class AnchorGraphBlock(AnchorBlock, tag="graph block"):
    """Each row's weights on its nearest anchors (landmark points). The weights sum to 1.

    The anchors connect all peers' rows in one graph.
    """

    @override
    def transform_distances(self, squared_distances: np.ndarray) -> np.ndarray:
        return compute_anchor_weights(squared_distances)
