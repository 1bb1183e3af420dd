"""The table encoder that `auto` saved in format version 1."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...core.serialisation import Serialisable
from ...datasets.table import Table
from ..encoders import INDICATOR_SCALE, hash_levels, standardise_values


@dataclass(frozen=True)
class LegacyEncoder(Serialisable, tag="encoder"):
    """Encodes standardised numbers, then missing value indicators, then category indicators.

    The fields have the same meaning as in `FeatureEncoder`, except that each array of
    `vocabulary_buckets` is sorted by bucket. It stores hashes of categories, never their names.
    """

    numeric_columns: tuple[str, ...] = field(metadata={"stored_name": "numeric"})
    mean: np.ndarray = field(metadata={"stored_name": "centre"})
    scale: np.ndarray = field(metadata={"stored_name": "spread"})
    columns_with_missing: np.ndarray = field(metadata={"stored_name": "gappy"})
    categorical_columns: tuple[str, ...] = field(metadata={"stored_name": "categorical"})
    bucket_count: int = field(metadata={"stored_name": "buckets"})
    vocabulary_buckets: Sequence[np.ndarray] = field(metadata={"stored_name": "kept"})
    indicator_means: np.ndarray = field(metadata={"stored_name": "shares"})

    @property
    def width(self) -> int:
        """The number of encoded features."""
        return len(self.numeric_columns) + len(self.indicator_means)

    def __call__(self, table: Table) -> np.ndarray:
        """Encode `table` as a row-major float32 matrix, (row_count, width)."""
        numeric_values = table.to_numeric_matrix(self.numeric_columns)
        indicators = [np.isnan(numeric_values[:, self.columns_with_missing])]
        for name, buckets in zip(self.categorical_columns, self.vocabulary_buckets, strict=True):
            indicators.append(hash_levels(table[name], self.bucket_count)[:, None] == buckets)
        centred_indicators = np.hstack(indicators) - self.indicator_means.astype(np.float32)
        z_scores = standardise_values(numeric_values, self.mean, self.scale)
        return np.hstack([z_scores, INDICATOR_SCALE * centred_indicators])

    def find_unknown_categories(self, table: Table) -> dict[str, np.ndarray]:
        """Map each categorical column to a mask of the rows of `table` outside its vocabulary."""
        masks = {}
        for name, buckets in zip(self.categorical_columns, self.vocabulary_buckets, strict=True):
            is_in_vocabulary = np.isin(hash_levels(table[name], self.bucket_count), buckets)
            masks[name] = table[name].present_mask & ~is_in_vocabulary
        return masks
