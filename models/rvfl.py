"""Random hidden layers for RVFL (random vector functional link) and wavelet networks.

Equation numbers refer to Xie, Liu, Dai and Rong (2020).
"""

from dataclasses import dataclass
from typing import override

import numpy as np

from .network import HiddenLayer

# Wavelet weights are uniform within +-WAVELET_WEIGHT_SCALE / input_count**WAVELET_WEIGHT_EXPONENT,
# because finer detail can be learned with few inputs than with many.
WAVELET_WEIGHT_SCALE = 4
WAVELET_WEIGHT_EXPONENT = 0.75
MAX_WAVELET_SHIFT = 2


@dataclass(frozen=True)
class Sigmoids(HiddenLayer, tag="sigmoids"):
    """The sigmoid of `x @ weights + biases` (Equation 3).

    `weights` has shape (input_count, node_count), and `biases` has shape (node_count,).
    """

    weights: np.ndarray
    biases: np.ndarray

    @staticmethod
    def draw(
        input_count: int, node_count: int, rng: np.random.Generator, scale: float = 1.0
    ) -> Sigmoids:
        """Draw `node_count` nodes on `input_count` inputs from `rng`, uniform within +-`scale`."""
        weights = rng.uniform(-scale, scale, (input_count, node_count))
        biases = rng.uniform(-scale, scale, node_count)
        return Sigmoids(weights, biases)

    @override
    def __call__(self, x: np.ndarray) -> np.ndarray:
        # sigmoid(t) = (tanh(t / 2) + 1) / 2, computed in place because the array is large.
        activations = x @ (self.weights / 2)
        activations += self.biases / 2
        np.tanh(activations, out=activations)
        activations += 1
        activations /= 2
        return activations


@dataclass(frozen=True)
class Wavelets(HiddenLayer, tag="wavelets"):
    """The Gaussian wavelet -t exp(-t^2 / 2) of t = `x @ weights - shifts`.

    `weights` has shape (input_count, node_count), and `shifts` has shape (node_count,). Each node
    uses one projection, because a product of wavelets over many inputs is almost always near zero.
    """

    weights: np.ndarray
    shifts: np.ndarray

    @staticmethod
    def draw(input_count: int, node_count: int, rng: np.random.Generator) -> Wavelets:
        """Draw `node_count` nodes on `input_count` inputs from `rng`, with uniform parameters."""
        max_weight = WAVELET_WEIGHT_SCALE / input_count**WAVELET_WEIGHT_EXPONENT
        weights = rng.uniform(-max_weight, max_weight, (input_count, node_count))
        shifts = rng.uniform(-MAX_WAVELET_SHIFT, MAX_WAVELET_SHIFT, node_count)
        return Wavelets(weights, shifts)

    @override
    def __call__(self, x: np.ndarray) -> np.ndarray:
        t = x @ self.weights - self.shifts
        return -t * np.exp(-(t**2) / 2)
