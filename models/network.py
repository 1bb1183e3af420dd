"""RVFL and stochastic configuration networks: a fixed hidden layer and linear output weights."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import override

import numpy as np

from ..core.serialisation import Serialisable
from ..datasets.table import Table
from .encoders import StandardEncoding
from .model import Predictor

# Rows per batch in prediction.
PREDICTION_BATCH_SIZE = 8192


class HiddenLayer(Serialisable, ABC):
    """A fixed non-linear map from encoded inputs to hidden node activations."""

    @abstractmethod
    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Map `x`, (row_count, input_count), to the hidden matrix H, (row_count, node_count)."""


@dataclass(frozen=True)
class TargetTransform(Serialisable, tag="targets"):
    """The conversion between labels and network outputs.

    Classes are one-hot encoded. If `class_count` is 0, the target is numeric, and is standardised
    with `mean` and `scale`.
    """

    class_count: int = field(metadata={"stored_name": "classes"})
    mean: float = 0.0
    scale: float = 1.0

    def encode_targets(self, labels: np.ndarray) -> np.ndarray:
        """Map `labels`, (row_count,), to (row_count, output_count). A NaN label becomes zeros."""
        if self.class_count:
            return (labels[:, None] == np.arange(self.class_count)).astype(float)
        return np.nan_to_num((labels[:, None] - self.mean) / self.scale)

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Convert `outputs`, (row_count, output_count), to class scores or to target units."""
        return outputs if self.class_count else self.mean + self.scale * outputs


@dataclass(frozen=True)
class Network(Predictor, tag="network"):
    """A network with one hidden layer, and output `weights`, (node_count, output_count)."""

    encoding: StandardEncoding
    hidden_layer: HiddenLayer = field(metadata={"stored_name": "hidden"})
    weights: np.ndarray
    targets: TargetTransform

    @override
    def predict_scores(self, table: Table) -> np.ndarray:
        outputs = [
            self.hidden_layer(self.encoding(batch)) @ self.weights
            for batch in table.iter_batches(PREDICTION_BATCH_SIZE)
        ]
        return self.targets.decode_outputs(np.vstack(outputs))

    @override
    def count_categories(self) -> dict[str, int]:
        return {name: len(levels) for name, levels in self.encoding.levels.items()}

    @override
    def find_unknown_categories(self, table: Table) -> dict[str, np.ndarray]:
        return {
            name: table[name].present_mask & (table[name].find_level_indices(levels) < 0)
            for name, levels in self.encoding.levels.items()
        }
