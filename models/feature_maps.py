"""The fixed feature maps on which the `auto` strategy fits a generalised linear model.

Their inputs and outputs are feature-major: the last axis indexes the rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import override

import numpy as np

from ..core.serialisation import Serialisable
from .attribution import rescale_attributions
from .encoders import EncodedFeatures, FeatureEncoder
from .numerics import (
    clip_row_norms,
    compute_anchor_weights,
    compute_laplace_kernel,
    compute_squared_distances,
)

# The maximum L2 norm of an embedded row. A typical row has a norm of 1.
EMBEDDING_CLIP_NORM = 1.5
# The logit of a quantile rank, divided by this, approximates its normal score.
LOGISTIC_SCALE = 1.75
# Keeps the logits of the ranks 0 and 1 finite.
RANK_EPSILON = 0.004
# A secant slope is treated as 0 if the pre-activation changes by less than this.
MIN_PREACTIVATION_CHANGE = 1e-6
# A secant slope is treated as 0 if the squared distance to an anchor changes by less than this.
MIN_SQUARED_DISTANCE_CHANGE = 1e-4
FACTORS_PER_INTERACTION = 3


class FeatureMap(Serialisable, ABC):
    """A fixed map from `EncodedFeatures` to features that are weighted linearly."""

    @abstractmethod
    def __call__(self, inputs: EncodedFeatures) -> np.ndarray:
        """Return the float32 features of `inputs`, feature-major: (feature_count, row_count)."""

    @abstractmethod
    def compute_attributions(
        self, inputs: EncodedFeatures, weights: np.ndarray, encoder: FeatureEncoder
    ) -> np.ndarray:
        """Attribute the weighted features to the input columns.

        A non-linear function is replaced by its secant (DeepLIFT's rescale rule).

        Args:
            inputs: The encoded rows.
            weights: The weights of this map's features, (feature_count, output_count).
            encoder: The encoder that produced `inputs`.

        Returns:
            An array with shape (column_count, row_count, output_count). Its sum over columns is
            `self(inputs).T @ weights` minus a constant.
        """


@dataclass(frozen=True)
class LinearFeatures(FeatureMap, tag="direct nodes"):
    """Scaled and soft-clipped inputs, like the direct input-to-output links of an RVFL network.

    Attributes:
        feature_indices: Indices into `EncodedFeatures.values`, (feature_count,).
        scales: The multiplier of each feature, (feature_count,).
        soft_clip_threshold: The absolute value above which a feature grows only as its square
            root: a scalar, or shape (feature_count,).
    """

    feature_indices: np.ndarray = field(metadata={"stored_name": "lines"})
    scales: np.ndarray = field(metadata={"stored_name": "units"})
    soft_clip_threshold: np.ndarray | float = field(metadata={"stored_name": "reach"})

    @override
    def __call__(self, inputs: EncodedFeatures) -> np.ndarray:
        values = inputs.values[self.feature_indices] * self.scales[:, None]
        thresholds = np.float32(self.soft_clip_threshold).reshape(-1, 1)
        return values / np.sqrt(np.sqrt(1 + np.square(values / thresholds)))

    @override
    def compute_attributions(
        self, inputs: EncodedFeatures, weights: np.ndarray, encoder: FeatureEncoder
    ) -> np.ndarray:
        attributions = self(inputs)[..., None] * weights[:, None]
        return _sum_by_source_column(encoder, self.feature_indices, attributions)


@dataclass(frozen=True)
class CosineBasis(FeatureMap, tag="wave nodes"):
    """Cosines of the ranks of single columns. A smooth function needs few terms in this basis.

    Feature k is cos(`frequencies[k]` * rank of the numeric column `column_indices[k]`).
    """

    column_indices: np.ndarray = field(metadata={"stored_name": "columns"})
    frequencies: np.ndarray

    @override
    def __call__(self, inputs: EncodedFeatures) -> np.ndarray:
        return np.cos(inputs.ranks[self.column_indices] * self.frequencies[:, None])

    @override
    def compute_attributions(
        self, inputs: EncodedFeatures, weights: np.ndarray, encoder: FeatureEncoder
    ) -> np.ndarray:
        attributions = self(inputs)[..., None] * weights[:, None]
        return _sum_by_column(encoder, self.column_indices, attributions)


@dataclass(frozen=True)
class InteractionFeatures(FeatureMap, tag="product nodes"):
    """Products of three factors, each of which is a lookup table on the bins of one column.

    Factor 0 is the constant 1, which pads a product of fewer factors.

    Attributes:
        column_indices: The column of each factor, (factor_count,).
        factor_tables: The value of each factor in each bin, (factor_count, bin_count).
        factor_means: The mean of each factor, (factor_count,).
        factor_indices: The factors of each feature, (feature_count, 3).
    """

    column_indices: np.ndarray = field(metadata={"stored_name": "columns"})
    factor_tables: np.ndarray = field(metadata={"stored_name": "tables"})
    factor_means: np.ndarray = field(metadata={"stored_name": "means"})
    factor_indices: np.ndarray = field(metadata={"stored_name": "terms"})

    @override
    def __call__(self, inputs: EncodedFeatures) -> np.ndarray:
        factors = self.compute_factors(inputs)
        first_indices, second_indices, third_indices = self.factor_indices.T
        products = factors[first_indices]
        products *= factors[second_indices]
        if third_indices.any():
            products *= factors[third_indices]
        return products

    @override
    def compute_attributions(
        self, inputs: EncodedFeatures, weights: np.ndarray, encoder: FeatureEncoder
    ) -> np.ndarray:
        """Attribute each product to its factors by Shapley value, with their means as baseline."""
        factors = self.compute_factors(inputs)
        means = self.factor_means[:, None]
        # List each factor of each product, together with the other two factors of that product.
        rotations = [
            np.roll(self.factor_indices, shift, axis=1).T.ravel()
            for shift in range(FACTORS_PER_INTERACTION)
        ]
        is_variable = rotations[0] > 0
        first, second, third = (indices[is_variable] for indices in rotations)
        term_weights = np.tile(weights, (FACTORS_PER_INTERACTION, 1))[is_variable]

        # The product of the other two factors, summed over the 3! = 6 orders of adding factors.
        cofactor_sums = factors[second] * (2 * factors[third] + means[third])
        cofactor_sums += means[second] * (factors[third] + 2 * means[third])
        shapley_values = (factors - means)[first] * cofactor_sums / 6
        attributions = shapley_values[..., None] * term_weights[:, None]
        return _sum_by_column(encoder, self.column_indices[first], attributions)

    def compute_factors(self, inputs: EncodedFeatures) -> np.ndarray:
        """Return the value of each factor, (factor_count, row_count), for `inputs`."""
        table_offsets = np.arange(0, self.factor_tables.size, self.factor_tables.shape[1])
        flat_indices = inputs.bins[self.column_indices] + table_offsets[:, None]
        return self.factor_tables.take(flat_indices, mode="wrap")


@dataclass(frozen=True)
class FourierFeatures(FeatureMap, tag="fourier nodes"):
    """Random Fourier features (Rahimi and Recht, 2007) of `linear_features`.

    `directions` has shape (feature_count, input_count), and `phases`, in radians, (feature_count,).
    """

    linear_features: LinearFeatures = field(metadata={"stored_name": "direct"})
    directions: np.ndarray
    phases: np.ndarray

    @override
    def __call__(self, inputs: EncodedFeatures) -> np.ndarray:
        return np.cos(self.directions @ self.linear_features(inputs) + self.phases[:, None])

    @override
    def compute_attributions(
        self, inputs: EncodedFeatures, weights: np.ndarray, encoder: FeatureEncoder
    ) -> np.ndarray:
        x = self.linear_features(inputs)
        angles = self.directions @ x
        feature_changes = np.cos(angles + self.phases[:, None]) - np.cos(self.phases)[:, None]
        secants = feature_changes / np.where(np.abs(angles) < MIN_PREACTIVATION_CHANGE, 1, angles)
        attributions_by_output = [
            x * (self.directions.T @ (secants * output_weights[:, None]))
            for output_weights in weights.T
        ]
        attributions = np.stack(attributions_by_output, axis=-1)
        return _sum_by_source_column(encoder, self.linear_features.feature_indices, attributions)


@dataclass(frozen=True)
class AnchorFeatures(FeatureMap, tag="anchor nodes"):
    """A principal component embedding, a Laplace kernel to each anchor, and anchor graph weights.

    Anchors are fixed landmark points in the embedding space. A row's anchor graph weights are its
    weights on its nearest anchors, and sum to 1. The output concatenates the three parts, so it has
    component_count + 2 * anchor_count features.

    Attributes:
        linear_features: The input of the projection.
        projection_matrix: The projection, (input_count, component_count).
        offset: Subtracted after the projection, (component_count,).
        anchors: The anchors in the embedding space, (anchor_count, component_count).
    """

    linear_features: LinearFeatures = field(metadata={"stored_name": "direct"})
    projection_matrix: np.ndarray = field(metadata={"stored_name": "matrix"})
    offset: np.ndarray
    anchors: np.ndarray

    @override
    def __call__(self, inputs: EncodedFeatures) -> np.ndarray:
        return self.transform_embedding(self.compute_embedding(inputs)).T

    def compute_embedding(self, inputs: EncodedFeatures) -> np.ndarray:
        """Return the clipped projection of `inputs`, row-major: (row_count, component_count)."""
        projection = self.linear_features(inputs).T @ self.projection_matrix - self.offset
        return clip_row_norms(projection, EMBEDDING_CLIP_NORM)

    def transform_embedding(self, embedding: np.ndarray) -> np.ndarray:
        """Return `embedding`, its kernel values and its anchor graph weights, side by side.

        The kernel values and the weights each have one column per anchor (landmark point).
        `embedding` is row-major, (row_count, component_count), as is the result,
        (row_count, component_count + 2 * anchor_count).
        """
        squared_distances = compute_squared_distances(embedding, self.anchors)
        kernel = compute_laplace_kernel(squared_distances)
        return np.hstack([embedding, kernel, compute_anchor_weights(squared_distances)])

    @override
    def compute_attributions(
        self, inputs: EncodedFeatures, weights: np.ndarray, encoder: FeatureEncoder
    ) -> np.ndarray:
        x = self.linear_features(inputs)
        embedding = self.compute_embedding(inputs)
        component_count = embedding.shape[1]
        kernel_features = slice(component_count, component_count + len(self.anchors))

        # Changes are relative to the origin of the embedding space.
        baseline_features = self.transform_embedding(np.zeros_like(embedding[:1]))
        feature_changes = self.transform_embedding(embedding) - baseline_features
        baseline_distances = np.sum(self.anchors**2, axis=1)
        distance_changes = compute_squared_distances(embedding, self.anchors) - baseline_distances
        is_negligible = np.abs(distance_changes) < MIN_SQUARED_DISTANCE_CHANGE
        distance_changes = np.where(is_negligible, np.inf, distance_changes)

        attributions_by_output = []
        for output_weights in np.ascontiguousarray(weights.T):
            kernel_weights = output_weights[kernel_features]
            secants = feature_changes[:, kernel_features] * kernel_weights / distance_changes
            # A squared distance changes by embedding . (embedding - 2 anchor).
            embedding_slopes = (
                output_weights[:component_count]
                + embedding * secants.sum(1, keepdims=True)
                - 2 * secants @ self.anchors
            )
            input_attributions = x * (self.projection_matrix @ embedding_slopes.T)
            # `embedding_slopes` omits the anchor graph weights. Rescaling to the total change in
            # the weighted features distributes their contribution over the inputs.
            attributions_by_output.append(
                rescale_attributions(input_attributions, feature_changes @ output_weights)
            )
        attributions = np.stack(attributions_by_output, axis=-1)
        return _sum_by_source_column(encoder, self.linear_features.feature_indices, attributions)


@dataclass(frozen=True)
class MlpFeatures(FeatureMap, tag="perceptron nodes"):
    """The last hidden layer of a tanh multilayer perceptron, followed by a constant 1.

    Attributes:
        feature_indices: The network's inputs, as indices into `EncodedFeatures.values`.
        layer_weights: For each layer, (input_count + 1, unit_count). The last row is the bias.
    """

    feature_indices: np.ndarray = field(metadata={"stored_name": "lines"})
    layer_weights: Sequence[np.ndarray] = field(metadata={"stored_name": "layers"})

    @override
    def __call__(self, inputs: EncodedFeatures) -> np.ndarray:
        x = compute_normal_scores(inputs, self.feature_indices)
        return compute_activations(x, self.layer_weights)[-1]

    @override
    def compute_attributions(
        self, inputs: EncodedFeatures, weights: np.ndarray, encoder: FeatureEncoder
    ) -> np.ndarray:
        x = compute_normal_scores(inputs, self.feature_indices)
        baseline_input = np.eye(len(x))[:, -1:]  # All zeros, but for the bias input.
        activations = compute_activations(x, self.layer_weights)
        baseline_activations = compute_activations(baseline_input, self.layer_weights)

        # Backpropagate, with each tanh derivative replaced by its secant from the baseline.
        slopes = weights[:-1, None]
        for depth, layer in reversed(list(enumerate(self.layer_weights))):
            preactivation_changes = layer.T @ (activations[depth] - baseline_activations[depth])
            activation_changes = activations[depth + 1] - baseline_activations[depth + 1]
            is_negligible = np.abs(preactivation_changes) < MIN_PREACTIVATION_CHANGE
            secants = activation_changes[:-1] / np.where(
                is_negligible, np.inf, preactivation_changes
            )
            slopes = np.tensordot(layer[:-1], secants[..., None] * slopes, axes=1)
        return _sum_by_source_column(encoder, self.feature_indices, x[:-1, :, None] * slopes)


def compute_normal_scores(inputs: EncodedFeatures, feature_indices: np.ndarray) -> np.ndarray:
    """Return the MLP input for `inputs`, feature-major: (len(`feature_indices`) + 1, row_count).

    `feature_indices` index `inputs.values`. Numeric features are replaced by the approximate
    normal scores of their ranks, and indicators are unchanged. The last feature is the constant 1.
    """
    x = np.ones((len(feature_indices) + 1, len(inputs)), np.float32)
    is_numeric = feature_indices < len(inputs.ranks)
    ranks = inputs.ranks[feature_indices[is_numeric]]
    rank_logits = np.log((RANK_EPSILON + ranks) / (1 + RANK_EPSILON - ranks))
    x[:-1][is_numeric] = rank_logits / LOGISTIC_SCALE
    x[:-1][~is_numeric] = inputs.values[feature_indices[~is_numeric]]
    return x


def compute_activations(x: np.ndarray, layer_weights: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the MLP input `x`, followed by the tanh activations of each of `layer_weights`.

    Each array is feature-major, (unit_count + 1, row_count). Its last feature is the constant 1,
    which multiplies the next layer's bias.
    """
    activations = [x]
    for weights in layer_weights:
        layer_output = np.ones((weights.shape[1] + 1, x.shape[1]), np.float32)
        np.tanh(weights.T @ activations[-1], out=layer_output[:-1])
        activations.append(layer_output)
    return activations


def _sum_by_column(
    encoder: FeatureEncoder, column_indices: np.ndarray, attributions: np.ndarray
) -> np.ndarray:
    """Sum `attributions`, (term_count, ...), by `column_indices`, giving (column_count, ...)."""
    sums = np.zeros((len(encoder.column_names), *attributions.shape[1:]), np.float32)
    for column_index, attribution in zip(column_indices, attributions, strict=True):
        sums[column_index] += attribution
    return sums


def _sum_by_source_column(
    encoder: FeatureEncoder, feature_indices: np.ndarray, attributions: np.ndarray
) -> np.ndarray:
    """Sum the `attributions` of the encoded features `feature_indices` by their source column."""
    return _sum_by_column(encoder, encoder.source_column_indices[feature_indices], attributions)
