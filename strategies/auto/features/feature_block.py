"""Blocks of GLM features: a feature map, its scaling, and the prior structure of its weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ....core.serialisation import Serialisable
from ....models.encoders import EncodedFeatures
from ....models.feature_maps import FeatureMap

# The group ID of a feature that belongs to no group.
NO_GROUP = -1


class FeatureType(IntEnum):
    """The type of a feature. Features of one type share a factor of their prior variance.

    The order matters, because the prior selects ranges of types by slicing.
    """

    INTERCEPT = 0
    # Functions of one column: its value, the lowest-frequency cosine of its rank (a monotonic
    # function), the higher-frequency cosines, and soft thresholds.
    LINEAR = 1
    RANK = 2
    COSINE = 3
    THRESHOLD = 4
    # Interactions: products of shape functions, products of thresholds, random Fourier features.
    PAIR = 5
    THRESHOLD_PAIR = 6
    FOURIER = 7
    # Unsupervised features: principal or random components, a Nystrom map of the kernel to the
    # anchors, and the eigenfunctions of the anchor graph.
    PROJECTION = 8
    NYSTROM = 9
    GRAPH = 10


@dataclass(frozen=True)
class FeatureBlock(Serialisable, tag="features"):
    """The activations of a feature map, multiplied by `scale`.

    Attributes:
        feature_map: Computes the activations.
        scale: A factor for each activation, of shape `(activation_count,)`, or a matrix that
            combines them, of shape `(activation_count, feature_count)`.
        feature_types: The `FeatureType` of each feature, of shape `(feature_count,)`.
        group_ids: The group of each feature, or `NO_GROUP`. A group's features share a second
            factor of their prior variance. An additive feature's group is its column index.
    """

    feature_map: FeatureMap
    scale: np.ndarray
    feature_types: np.ndarray
    group_ids: np.ndarray

    @staticmethod
    def from_feature_map(
        feature_map: FeatureMap,
        scale: np.ndarray,
        feature_types: np.ndarray | FeatureType,
        group_ids: np.ndarray | int = NO_GROUP,
    ) -> FeatureBlock:
        """Return a block of `feature_map` and `scale`.

        A scalar `feature_types` or `group_ids` applies to every feature.
        """
        feature_count = scale.shape[-1]
        return FeatureBlock(
            feature_map,
            scale.astype(np.float32),
            np.full(feature_count, feature_types),
            np.full(feature_count, group_ids),
        )

    def __call__(self, encoded_features: EncodedFeatures) -> np.ndarray:
        """Return the features of `encoded_features`, of shape `(row_count, feature_count)`."""
        return self.apply_scale(self.feature_map(encoded_features).T)

    def apply_scale(self, activations: np.ndarray) -> np.ndarray:
        """Convert `activations`, of shape `(row_count, activation_count)`, to features."""
        if self.scale.ndim > 1:
            return activations @ self.scale
        return activations * self.scale

    def fold_scale_into_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return weights on the activations that give the same scores as `weights` on the features.

        `weights` has shape `(feature_count, output_count)`.
        """
        if self.scale.ndim > 1:
            return self.scale @ weights
        return self.scale[:, None] * weights


def stack_features(
    feature_blocks: Sequence[FeatureBlock], encoded_features: EncodedFeatures
) -> np.ndarray:
    """Evaluate `feature_blocks` on `encoded_features`, and concatenate the results.

    The shape is `(row_count, feature_count)`, where `feature_count` is 0 if there is no block.
    """
    empty_features = np.zeros((len(encoded_features), 0), np.float32)
    block_features = [block(encoded_features) for block in feature_blocks]
    return np.hstack([empty_features, *block_features])


def split_weights_by_feature_map(
    feature_blocks: Sequence[FeatureBlock], weights: np.ndarray
) -> list[np.ndarray]:
    """Return, for each of `feature_blocks`, the float32 weights on its feature map's activations.

    `weights`, of shape `(feature_count, output_count)`, applies to the result of `stack_features`.
    """
    block_ends = np.cumsum([len(block.feature_types) for block in feature_blocks])
    weights_by_block = np.split(weights, block_ends)[:-1]
    return [
        block.fold_scale_into_weights(block_weights).astype(np.float32)
        for block, block_weights in zip(feature_blocks, weights_by_block, strict=True)
    ]
