"""The local feature map that `auto` saved for each peer of a column split in format version 1."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, override

import numpy as np

from ...datasets.table import Table
from ..numerics import clip_row_norms
from ..vertical import LocalFeatureMap
from .blocks import FeatureBlock
from .encoder import LegacyEncoder


@dataclass(frozen=True)
class BlockFeatures(LocalFeatureMap, tag="block-features"):
    """The principal components of each block, clipped so that each row's L2 norm is at most 1.

    Attributes:
        encoder: Encodes the peer's columns. None if it has no feature columns.
        blocks: The fixed feature maps that are applied to the encoded columns.
        matrices: For each block, its projection, (feature_count, component_count).
        offsets: For each block, the vector subtracted after the projection, (component_count,).
        bias_feature: The value of a constant last feature, which is omitted if this is 0.
    """

    needs_dealer: ClassVar[bool] = True

    encoder: LegacyEncoder | None
    blocks: Sequence[FeatureBlock]
    matrices: Sequence[np.ndarray]
    offsets: Sequence[np.ndarray]
    bias_feature: float = field(metadata={"stored_name": "constant"})

    @override
    def __call__(self, table: Table) -> np.ndarray:
        no_features = np.zeros((table.row_count, 0))
        encoded = self.encoder(table) if self.encoder else no_features
        projections = [
            block(encoded) @ matrix - offset
            for block, matrix, offset in zip(self.blocks, self.matrices, self.offsets, strict=True)
        ]
        features = np.nan_to_num(np.hstack([no_features, *projections]), copy=False)
        features = clip_row_norms(features, np.sqrt(1 - self.bias_feature**2))
        if not self.bias_feature:
            return features
        return np.column_stack([features, np.full(len(features), self.bias_feature)])
