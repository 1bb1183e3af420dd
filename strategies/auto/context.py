"""The inputs that all of the learner's model-fitting stages share."""

from dataclasses import dataclass

import numpy as np

from ...datasets.table import Table
from ...models.encoders import FeatureEncoder
from ...privacy.dp.aggregator import Aggregator
from .budget import BudgetAllocation
from .preprocessing.row_counts import TrainingSamples
from .preprocessing.target import TargetSummary


@dataclass(frozen=True)
class TrainingContext:
    """This peer's private rows, and the results of preprocessing.

    Attributes:
        aggregator: Sums statistics over the peers.
        table: The features of all local rows.
        y: The labels of all local rows, of shape `(row_count,)`. NaN marks an unlabelled row.
        samples: The subsets of the rows on which the stages are fitted.
        encoder: The feature encoder.
        target: The target's family and scale.
        budget: The stages that run, and their budgets.
        public_rng: A generator that gives the same draws at every peer.
    """

    aggregator: Aggregator
    table: Table
    y: np.ndarray
    samples: TrainingSamples
    encoder: FeatureEncoder
    target: TargetSummary
    budget: BudgetAllocation
    public_rng: np.random.Generator

    @property
    def y_labelled(self) -> np.ndarray:
        """The labels of `samples.labelled_sample`, of shape `(labelled_row_count,)`."""
        return self.y[self.samples.labelled_sample.indices]
