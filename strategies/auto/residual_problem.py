"""The inputs of the MLP and oblivious tree stages, which fit the GLM's residuals.

These stages need many labels, so they use the tree sample: a set of labelled rows that contains the
labelled sample, to which the GLM was fitted.
"""

from dataclasses import dataclass

import numpy as np

from ...models.ensemble import StagedEnsemble
from ...models.families import Multinomial
from ...models.feature_maps import compute_normal_scores
from .context import TrainingContext
from .glm.newton_messages import SolverState
from .mlp import MlpConfig
from .stage import Stage
from .validation import FittedStage


@dataclass
class ResidualProblem:
    """This peer's rows of the tree sample. Each stage updates `predictor` and `scores` in place.

    Attributes:
        predictor: The model so far.
        scores: Its scores, of shape `(row_count, output_count)`.
        y: The labels, of shape `(row_count,)`.
        binned_features: The trees' inputs, of shape `(column_count, row_count)`.
        mlp_feature_indices: The indices of the encoded features that are the MLP's inputs.
        mlp_inputs: Their normal scores and a constant, of shape `(input_count + 1, row_count)`.
        column_relevance: Each input column's importance in the GLM's single-column terms, of shape
            `(column_count,)`. The values sum to 1.
        dispersion: The residual variance.
        unit_score_variance: The variance of a score that changes a logit or a residual by 1.
        validation_indices: The indices, among these rows, of those in the labelled sample.
        loo_offsets: For those rows, the GLM's leave-one-out scores minus its in-sample scores.
    """

    predictor: StagedEnsemble
    scores: np.ndarray
    y: np.ndarray
    binned_features: np.ndarray
    mlp_feature_indices: np.ndarray
    mlp_inputs: np.ndarray
    column_relevance: np.ndarray
    dispersion: float
    unit_score_variance: float
    validation_indices: np.ndarray
    loo_offsets: np.ndarray

    def make_fitted_stage(self, stage: Stage) -> FittedStage:
        """Return `predictor` and its leave-one-out scores as the candidate model of `stage`."""
        loo_scores = self.loo_offsets + self.scores[self.validation_indices]
        return FittedStage(stage, self.predictor, loo_scores)


def build_residual_problem(
    context: TrainingContext, glm_stage: FittedStage, glm_state: SolverState, config: MlpConfig
) -> ResidualProblem:
    """Return the training data of the MLP and the trees, which fit the GLM's residuals.

    It has the inputs and the GLM's scores of the labelled rows in `context.samples.tree_sample`.

    Args:
        context: The rows, the preprocessing results and the budget.
        glm_stage: The last stage of the GLM.
        glm_state: The solver's state after that stage.
        config: The MLP's hyperparameters. They apply only if the MLP stage runs.
    """
    encoder = context.encoder
    family = context.target.family
    row_indices = context.samples.tree_sample.indices
    has_mlp = Stage.MLP in context.budget.stages

    input_count = config.max_input_count if has_mlp else 0
    feature_relevance = glm_state.column_relevance[encoder.source_column_indices]
    mlp_feature_indices = np.sort(np.argsort(-feature_relevance, kind="stable")[:input_count])
    shrinkage = config.glm_score_shrinkage if has_mlp and family.is_classification else 1
    predictor = glm_stage.predictor.apply_calibration(shrinkage, 0)

    score_batches = []
    bin_batches = []
    input_batches = []
    for _, encoded_features in encoder.iter_batches(context.table.take_rows(row_indices)):
        score_batches.append(predictor.predict_stage_scores(encoded_features).T)
        bin_batches.append(encoded_features.bins)
        input_batches.append(compute_normal_scores(encoded_features, mlp_feature_indices))
    scores = np.hstack(score_batches).T.astype(np.float32)

    if isinstance(family, Multinomial):
        dispersion = 1
        unit_score_variance = 2 * family.gini_impurity / family.output_count
    else:
        dispersion = glm_state.dispersion * glm_state.mean_curvature
        unit_score_variance = dispersion
    validation_indices = np.searchsorted(row_indices, context.samples.labelled_sample.indices)
    return ResidualProblem(
        predictor=predictor,
        scores=scores,
        y=context.y[row_indices],
        binned_features=np.hstack(bin_batches),
        mlp_feature_indices=mlp_feature_indices,
        mlp_inputs=np.hstack(input_batches),
        column_relevance=glm_state.column_relevance,
        dispersion=dispersion,
        unit_score_variance=unit_score_variance,
        validation_indices=validation_indices,
        loo_offsets=shrinkage * glm_stage.loo_scores - scores[validation_indices],
    )
