"""Out-of-sample scores, on which the learner selects, calibrates and evaluates its models."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...models.ensemble import StagedEnsemble
from ...privacy.dp.sampling import RowSample
from .stage import Stage

ERROR_QUERY_DESCRIPTION = "the size of the errors"


@dataclass(frozen=True)
class FittedStage:
    """A candidate model.

    Attributes:
        stage: The stage that produced the model.
        predictor: The model, including all earlier stages.
        loo_scores: Its approximate leave-one-out scores on this peer's labelled sample, of shape
            `(row_count, output_count)`. They are private.
    """

    stage: Stage
    predictor: StagedEnsemble
    loo_scores: np.ndarray


@dataclass(frozen=True)
class ValidationSet:
    """This peer's labelled rows, with scores from a model that was fitted without them.

    Attributes:
        row_sample: The rows.
        y: Their labels, of shape `(row_count,)`.
        scores: Their scores, of shape `(row_count, output_count)`.
    """

    row_sample: RowSample
    y: np.ndarray
    scores: np.ndarray

    def blend_scores(self, other_scores: np.ndarray, blend_weight: float) -> Self:
        """Return a copy with scores `(1 - blend_weight) * scores + blend_weight * other_scores`."""
        return replace(self, scores=self.scores + blend_weight * (other_scores - self.scores))
