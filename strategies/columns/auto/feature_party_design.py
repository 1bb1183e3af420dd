"""A guest's row samples, its private encoder, and the design matrices of those samples."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from ....datasets.schema import Schema
from ....models.encoders import EncodedFeatures
from ....privacy.dp.aggregator import Aggregator
from ....privacy.dp.sampling import RowSample
from ....privacy.dp.secure_product import MAX_PRODUCT_ROWS
from ...auto.budget import MAX_ENCODED_FEATURES
from ...auto.features.additive import COSINE_FEATURES_PER_COLUMN, MAX_COSINE_FEATURES
from ...auto.features.feature_block import FeatureBlock, stack_features
from ...auto.features.synthetic_data import generate_synthetic_features
from ...auto.preprocessing.encoder import MAX_CATEGORIES_PER_COLUMN, EncoderFit, fit_private_encoder
from ...auto.preprocessing.row_counts import MAX_UNSUPERVISED_ROWS
from ...peer import Peer
from ..alignment import VerticalSetup
from .config import VerticalBudgetConfig

# The maximum number of encoded inputs that get a linear feature. Further inputs are sketched, into
# the same number of features.
MAX_LINEAR_FEATURES = MAX_ENCODED_FEATURES // 2
# A numeric column is encoded as its value and, at most, a missing-value indicator.
MAX_INPUTS_PER_NUMERIC_COLUMN = 2


class SampleType(Enum):
    """The three sets of rows for which a guest computes features."""

    UNSUPERVISED = auto()  # The rows from which the Gram matrix and the codebook are estimated.
    LABELLED = auto()  # The rows in the secure products.
    SYNTHETIC = auto()  # Rows drawn from the released marginals, which cost no budget.


@dataclass(frozen=True)
class FeaturePartySamples:
    """A guest's encoded rows.

    Attributes:
        encoder_fit: The encoder, and the names of the columns that it cannot use.
        unsupervised_sample: The rows of `SampleType.UNSUPERVISED`.
        unsupervised_mu_squared: The budget of all local releases, including the encoder's.
        encoded_features: The encoded rows of each sample.
    """

    encoder_fit: EncoderFit
    unsupervised_sample: RowSample
    unsupervised_mu_squared: float
    encoded_features: dict[SampleType, EncodedFeatures]


class FeaturePartyDesign:
    """The design matrices of a guest's `encoded_features`, to which feature blocks are appended.

    Attributes:
        matrices: For each sample, an array `(row_count, 1 + feature_count)`. Column 0 is the
            intercept, and the other columns are centred on `feature_means`.
        feature_blocks: The blocks added so far.
        feature_means: The features' means over the synthetic rows, `(feature_count,)`.
    """

    def __init__(self, encoded_features: dict[SampleType, EncodedFeatures]) -> None:
        self._encoded_features = encoded_features
        self.matrices: dict[SampleType, np.ndarray] = {
            sample_type: np.ones((len(rows), 1), np.float32)
            for sample_type, rows in encoded_features.items()
        }
        self.feature_blocks: list[FeatureBlock] = []
        self.feature_means = np.zeros(0)

    @property
    def width(self) -> int:
        """The number of columns of each design matrix, including the intercept."""
        return 1 + len(self.feature_means)

    def add_feature_blocks(self, feature_blocks: list[FeatureBlock]) -> None:
        """Append the centred features of `feature_blocks` to each design matrix."""
        new_features = {
            sample_type: stack_features(feature_blocks, rows)
            for sample_type, rows in self._encoded_features.items()
        }
        means = new_features[SampleType.SYNTHETIC].mean(axis=0)
        self.matrices = {
            sample_type: np.hstack([matrix, new_features[sample_type] - means])
            for sample_type, matrix in self.matrices.items()
        }
        self.feature_blocks += feature_blocks
        self.feature_means = np.append(self.feature_means, means)


def get_max_additive_width(schema: Schema) -> int:
    """Return an upper bound on the design matrix's width before interactions are added.

    The bound includes the intercept. It depends only on `schema`, and on no row.
    """
    numeric_count = len(schema.numeric_columns)
    categorical_count = len(schema.categorical_columns)
    input_count = (
        MAX_INPUTS_PER_NUMERIC_COLUMN * numeric_count
        + MAX_CATEGORIES_PER_COLUMN * categorical_count
    )
    linear_count = min(input_count, MAX_LINEAR_FEATURES)
    sketch_count = MAX_LINEAR_FEATURES if input_count > linear_count else 0
    cosine_count = min(COSINE_FEATURES_PER_COLUMN * numeric_count, MAX_COSINE_FEATURES)
    return 1 + linear_count + sketch_count + cosine_count


async def encode_samples(
    peer: Peer,
    setup: VerticalSetup,
    aggregator: Aggregator,
    rng: np.random.Generator,
    budget: VerticalBudgetConfig,
) -> FeaturePartySamples:
    """Select a guest's samples, fit its encoder, and encode them.

    Args:
        peer: The guest.
        setup: Its schema and its matched rows.
        aggregator: Releases its local sums, with noise if the run is private.
        rng: Draws the synthetic rows. The draws need not be secret.
        budget: The division of the budget.
    """
    table = peer.data.features
    labelled_rows = setup.labelled_rows_by_party[peer.links.peer_index]
    row_indices = setup.alignment.row_indices
    unlabelled_rows = row_indices[~np.isin(row_indices, labelled_rows)][:MAX_UNSUPERVISED_ROWS]
    labelled_rows = labelled_rows[:MAX_PRODUCT_ROWS]

    sample, mu_squared = _select_unsupervised_sample(
        aggregator, labelled_rows, unlabelled_rows, budget
    )
    encoder_fit = await fit_private_encoder(
        aggregator,
        sample,
        table.take_rows(sample.indices),
        setup.schema,
        budget.encoder_fraction * mu_squared,
    )
    if not aggregator.is_private:
        # Least squares is exact with the Gram matrix of the labelled rows.
        sample = RowSample("labelled", labelled_rows, len(labelled_rows))
    encoder = encoder_fit.encoder
    encoded_features = {
        SampleType.UNSUPERVISED: encoder(table.take_rows(sample.indices)),
        SampleType.LABELLED: encoder(table.take_rows(labelled_rows)),
        SampleType.SYNTHETIC: generate_synthetic_features(encoder, rng),
    }
    return FeaturePartySamples(encoder_fit, sample, mu_squared, encoded_features)


def _select_unsupervised_sample(
    aggregator: Aggregator,
    labelled_rows: np.ndarray,
    unlabelled_rows: np.ndarray,
    budget: VerticalBudgetConfig,
) -> tuple[RowSample, float]:
    """Return the sample with the higher signal-to-noise ratio, row count times mu, and its budget.

    The unlabelled rows have a whole budget of their own. A sample that includes the labelled rows
    has only the fraction that the secure products leave.
    """
    mu_squared = aggregator.accountant.mu**2
    remaining_fraction = 1 - budget.product_fraction
    all_rows = np.append(labelled_rows, unlabelled_rows)
    if aggregator.is_private and len(unlabelled_rows) >= len(all_rows) * remaining_fraction**0.5:
        return RowSample("unlabelled", unlabelled_rows, len(unlabelled_rows)), mu_squared
    return RowSample("all", all_rows, len(all_rows)), remaining_fraction * mu_squared
