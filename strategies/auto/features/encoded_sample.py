"""The input of PCA and of the k-means features: a sample of rows with its encoding."""

from dataclasses import dataclass

from ....models.encoders import EncodedFeatures
from ....privacy.dp.sampling import RowSample


@dataclass(frozen=True)
class EncodedSample:
    """This peer's private rows in `row_sample`, and their `encoded_features`."""

    row_sample: RowSample
    encoded_features: EncodedFeatures
