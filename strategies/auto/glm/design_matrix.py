"""The GLM's design matrix for one sample of this peer's rows."""

from dataclasses import dataclass, field

import numpy as np

from ....datasets.table import Table
from ....models.encoders import EncodedFeatures
from ....models.ensemble import StagedEnsemble
from ....privacy.dp.sampling import RowSample


@dataclass
class DesignMatrix:
    """The GLM's private inputs for a sample of rows.

    Attributes:
        row_sample: The rows.
        encoded_features: The encoder's output for the rows, from which features are computed.
        base_scores: The scores to which the GLM adds, of shape `(row_count, output_count)`.
        features: The centred features, of shape `(row_count, feature_count)`. Column 0 is the
            intercept.
    """

    row_sample: RowSample
    encoded_features: EncodedFeatures
    base_scores: np.ndarray
    features: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self.features = np.ones((len(self.encoded_features), 1), np.float32)

    @property
    def noisy_total_count(self) -> float:
        """The noisy number of rows in the samples of all peers together."""
        return self.row_sample.noisy_total_count

    def append_features(self, features: np.ndarray) -> None:
        """Append `features`, of shape `(row_count, new_feature_count)`, as columns."""
        self.features = np.hstack([self.features, features])

    def compute_scores(self, weights: np.ndarray) -> np.ndarray:
        """Return `base_scores` plus the first `len(weights)` features times `weights`.

        The result has shape `(row_count, output_count)`.
        """
        return self.base_scores + self.features[:, : len(weights)] @ weights.astype(np.float32)


def build_design_matrix(
    row_sample: RowSample, constant_model: StagedEnsemble, table: Table
) -> DesignMatrix:
    """Return an intercept-only design matrix for the rows of `table` in `row_sample`.

    `constant_model` provides the encoder and the base scores.
    """
    rows = table.take_rows(row_sample.indices)
    encoded_features = constant_model.encoder(rows)
    return DesignMatrix(row_sample, encoded_features, constant_model.predict_base_scores(rows))
