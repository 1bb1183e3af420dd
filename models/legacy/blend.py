"""The predictor that the `auto` strategy saved for a row split, in model format version 1."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import override

import numpy as np

from ...datasets.table import Table
from ..model import Predictor
from ..numerics import compress_tails, compute_softmax
from .blocks import AnchorBlock, FeatureBlock
from .encoder import LegacyEncoder

# Values per batch when encoding. It is large because each batch hashes every category level again.
ENCODING_BATCH_CELL_COUNT = 2**22
# Rows per batch when evaluating blocks. A batch of this size fits in the CPU cache.
BLOCK_BATCH_SIZE = 512


@dataclass(frozen=True)
class BlockBlend(Predictor, tag="blend"):
    """A linear model on the outputs of several fixed feature maps, `blocks`.

    The score is `intercept` plus `output_scale` times the sum of each block's features times its
    `weights`, (feature_count, output_count). A classifier's scores are calibrated logits.
    """

    encoder: LegacyEncoder
    blocks: Sequence[FeatureBlock]
    weights: Sequence[np.ndarray]
    intercept: np.ndarray = field(metadata={"stored_name": "offset"})
    output_scale: float = field(metadata={"stored_name": "unit"})

    @override
    def predict_scores(self, table: Table) -> np.ndarray:
        batch_size = 1 + ENCODING_BATCH_CELL_COUNT // (1 + self.encoder.width)
        batch_sums = [
            self._sum_weighted_blocks(self.encoder(batch))
            for batch in table.iter_batches(batch_size)
        ]
        return self.intercept + self.output_scale * np.vstack(batch_sums)

    def _sum_weighted_blocks(self, encoded: np.ndarray) -> np.ndarray:
        """Map `encoded`, (row_count, width), to unscaled scores, (row_count, output_count)."""
        sums = np.zeros((len(encoded), len(self.intercept)))
        for start in range(0, len(encoded), BLOCK_BATCH_SIZE):
            batch = slice(start, start + BLOCK_BATCH_SIZE)
            squared_distances = None  # Computed once, since all anchor blocks share their anchors.
            for block, weights in zip(self.blocks, self.weights, strict=True):
                if isinstance(block, AnchorBlock):
                    if squared_distances is None:
                        squared_distances = block.compute_anchor_distances(encoded[batch])
                    features = block.transform_distances(squared_distances)
                else:
                    features = block(encoded[batch])
                sums[batch] += features @ weights
        return sums

    @override
    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        return compute_softmax(scores)

    @override
    def compute_embedding(self, table: Table) -> np.ndarray:
        return compress_tails(self.encoder(table))

    @override
    def find_unknown_categories(self, table: Table) -> dict[str, np.ndarray]:
        return self.encoder.find_unknown_categories(table)
