"""The training set of the tree ensembles."""

from dataclasses import dataclass

import numpy as np

from ....models.encoders import FeatureEncoder
from ....privacy.dp.sampling import RowSample


@dataclass(frozen=True)
class BinnedSample:
    """This peer's private labelled rows, with each column mapped to bins.

    Attributes:
        row_sample: The rows.
        encoder: The encoder that produced `bins`.
        bins: The bins of the rows, of shape `(column_count, row_count)`.
        y: Their labels, of shape `(row_count,)`.
    """

    row_sample: RowSample
    encoder: FeatureEncoder
    bins: np.ndarray
    y: np.ndarray
