"""Trains a small multilayer perceptron (MLP) by DP-SGD (Abadi et al., 2016) with Adam.

With many labels, the GLM's random features limit the accuracy, because each must match a useful
combination of columns by chance. An epoch partitions the rows into minibatches, so each row spends
privacy budget on one step per epoch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from ...communication.aggregation import Arrays
from ...communication.messages import Message
from ...models.families import Family
from ...models.feature_maps import compute_activations
from ...models.numerics import compute_row_norms
from ...privacy.dp.aggregator import Aggregator, NoiseStds
from ...privacy.dp.queries import LayerGradientSum, Query
from ...privacy.dp.sampling import RowSample
from .glm.newton import GRADIENT_QUERY_DESCRIPTION

# The factor on the output layer, in units of `DpAdamTrainer.score_scale`.
OUTPUT_SCALE = 0.4
# Added to a denominator that may be 0.
DIVISION_EPSILON = 1e-20

type LayerShapes = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class MlpConfig:
    """The hyperparameters of the MLP stage."""

    # The MLP's inputs are the encoded features of the most relevant columns, up to this count.
    max_input_count: int = 100
    # A class label is not very informative, so a GLM classifier fitted to a subsample has large
    # errors. The MLP starts from its scores times this factor, and relearns the rest from all rows.
    glm_score_shrinkage: float = 0.6
    hidden_layer_sizes: tuple[int, ...] = (32, 16)
    # The standard deviation of the initial biases, and of the initial weights times sqrt(fan-in).
    initial_weight_scale: float = 0.3
    # The approximate number of gradient steps in all epochs together.
    target_step_count: int = 200
    # The expected minibatch size, over all peers, divided by the square root of the row count.
    batch_size_per_sqrt_rows: float = 25
    learning_rate: float = 0.06
    adam_beta_1: float = 0.87
    adam_beta_2: float = 0.97
    # The learning rate increases linearly over this many steps.
    warmup_step_count: int = 5
    # The learning rate decreases linearly to 0 over this final fraction of the steps.
    decay_fraction: float = 0.6
    # The first layer's weights are soft-thresholded (lasso) by up to this fraction of the learning
    # rate, because the weights of an irrelevant column are mostly noise.
    l1_shrinkage: float = 0.3


DEFAULT_MLP_CONFIG = MlpConfig()


@dataclass(frozen=True)
class MlpSample:
    """This peer's private training rows.

    Attributes:
        row_sample: The rows.
        x: The inputs, of shape `(input_count + 1, row_count)`. The last is the constant 1.
        y: The labels, of shape `(row_count,)`.
        base_scores: The scores to which the MLP adds, of shape `(row_count, output_count)`.
    """

    row_sample: RowSample
    x: np.ndarray
    y: np.ndarray
    base_scores: np.ndarray


@dataclass(frozen=True)
class DpAdamTrainer:
    """Holds this peer's rows, and builds the gradient query of each minibatch.

    Attributes:
        aggregator: Sums the gradients over the peers.
        sample: The training rows.
        family: The loss and the link function.
        clip_norm: The norm at which a row's residual is clipped.
        score_scale: The magnitude of a large change in a score.
        config: The hyperparameters.
    """

    aggregator: Aggregator
    sample: MlpSample
    family: Family
    clip_norm: float
    score_scale: float
    config: MlpConfig = DEFAULT_MLP_CONFIG

    async def train_layers(
        self, mu_squared_budget: float, public_rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Return each layer's weights, of shape `(fan_in + 1, fan_out)` with the biases last.

        Training spends `mu_squared_budget`. `public_rng` draws the initial weights, and must give
        the same draws at every peer.
        """
        row_sample = self.sample.row_sample
        sqrt_row_count = row_sample.noisy_total_count**0.5
        batch_count = max(round(sqrt_row_count / self.config.batch_size_per_sqrt_rows), 1)
        epoch_count = max(round(self.config.target_step_count / batch_count), 1)
        epoch_mu_squared = mu_squared_budget / epoch_count
        inputs_by_row = np.ascontiguousarray(self.sample.x.T)

        initial_layers = self._initialise_layers(public_rng)
        layer_shapes = [layer.shape for layer in initial_layers]
        weights = np.concatenate([layer.ravel() for layer in initial_layers], dtype=np.float32)
        optimiser = _AdamOptimiser(layer_shapes, epoch_count * batch_count, self.config)
        step_number = 0
        for _ in range(epoch_count):
            minibatches = self.aggregator.sampler.iter_minibatches(row_sample, batch_count)
            for row_indices, batch in minibatches:
                step_number += 1
                gradients = self._compute_gradients(
                    _split_into_layers(weights, layer_shapes),
                    inputs_by_row.take(row_indices, axis=0).T,
                    row_indices,
                )
                query = Query(GRADIENT_QUERY_DESCRIPTION, batch, epoch_mu_squared, gradients)
                release = await self.aggregator.release_and_postprocess(
                    "descent",
                    {"gradient": query},
                    partial(optimiser.update_weights, weights, step_number),
                    {"weights": weights},
                )
                weights = release.values["weights"]
        *hidden_layers, output_layer = _split_into_layers(weights, layer_shapes)
        return [*hidden_layers, OUTPUT_SCALE * self.score_scale * output_layer]

    def _initialise_layers(self, public_rng: np.random.Generator) -> list[np.ndarray]:
        """Return random hidden layers and an output layer of zeros."""
        scale = self.config.initial_weight_scale
        layer_sizes = (len(self.sample.x) - 1, *self.config.hidden_layer_sizes)
        hidden_layers = [
            scale * public_rng.normal(size=(fan_in + 1, fan_out)) / fan_in**0.5
            for fan_in, fan_out in pairwise(layer_sizes)
        ]
        for layer in hidden_layers:
            layer[-1] = scale * public_rng.normal(size=layer.shape[1])
        return [*hidden_layers, np.zeros((layer_sizes[-1] + 1, self.family.output_count))]

    def _compute_gradients(
        self, layers: list[np.ndarray], batch_inputs: np.ndarray, row_indices: np.ndarray
    ) -> LayerGradientSum:
        """Backpropagate the rows at `row_indices`, whose inputs are the columns of `batch_inputs`.

        Return the per-row gradients of `layers`, as a statistic to sum. Each row's gradient is
        rescaled to the norm of its clipped residual. That weights rows by their features only, and
        uses the full clip norm.
        """
        activations = compute_activations(batch_inputs, layers[:-1])
        mlp_scores = OUTPUT_SCALE * self.score_scale * (activations[-1].T @ layers[-1])
        scores = self.sample.base_scores.take(row_indices, axis=0) + mlp_scores
        y = self.sample.y[row_indices]
        residuals = self.family.compute_residuals(scores, y).astype(np.float32)
        residual_norms = compute_row_norms(residuals)
        output_gradients = [residuals.T / (residual_norms + DIVISION_EPSILON)]
        for index in reversed(range(1, len(layers))):
            tanh_derivatives = 1 - np.square(activations[index][:-1])
            input_gradients = layers[index][:-1] @ output_gradients[0]
            output_gradients.insert(0, input_gradients * tanh_derivatives)
        return LayerGradientSum(activations, output_gradients, residual_norms / self.clip_norm)


class _AdamOptimiser:
    """The leader's state of Adam (Kingma and Ba, 2015). It holds only released values."""

    def __init__(self, layer_shapes: LayerShapes, step_count: int, config: MlpConfig) -> None:
        self._step_count = step_count
        self._config = config
        parameter_count = sum(math.prod(shape) for shape in layer_shapes)
        self._first_moment = np.zeros(parameter_count)
        self._second_moment = np.zeros(parameter_count)
        # The first layer's weights, without its biases, are at the start of the parameter vector.
        self._penalised_count = math.prod(layer_shapes[0]) - layer_shapes[0][1]

    def update_weights(
        self, weights: np.ndarray, step_number: int, totals: Arrays, _noise_stds: NoiseStds
    ) -> Message:
        """Return the flat `weights` after step `step_number` (from 1), given the noisy `totals`."""
        config = self._config
        beta_1 = config.adam_beta_1
        beta_2 = config.adam_beta_2
        gradient = totals["gradient"][:, 0]
        self._first_moment = beta_1 * self._first_moment + (1 - beta_1) * gradient
        self._second_moment = beta_2 * self._second_moment + (1 - beta_2) * gradient**2
        first_moment = self._first_moment / (1 - beta_1**step_number)
        second_moment = self._second_moment / (1 - beta_2**step_number)

        progress = step_number / self._step_count
        warmup_factor = step_number / config.warmup_step_count
        decay_factor = (1 - progress) / config.decay_fraction
        learning_rate = config.learning_rate * min(1, warmup_factor, decay_factor)
        weights = weights + learning_rate * first_moment / np.sqrt(second_moment + DIVISION_EPSILON)

        threshold = learning_rate * config.l1_shrinkage * progress
        penalised_weights = weights[: self._penalised_count]
        penalised_weights -= np.clip(penalised_weights, -threshold, threshold)
        return {"weights": weights.astype(np.float32)}


def _split_into_layers(weights: np.ndarray, layer_shapes: LayerShapes) -> list[np.ndarray]:
    end_indices = np.cumsum([math.prod(shape) for shape in layer_shapes])
    flat_layers = np.split(weights, end_indices[:-1])
    return [layer.reshape(shape) for layer, shape in zip(flat_layers, layer_shapes, strict=True)]
