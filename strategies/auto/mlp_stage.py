"""The stage that fits a multilayer perceptron (MLP) to the GLM's residuals."""

from dataclasses import replace

from ...models.ensemble import FEATURE_MAP_BATCH_SIZE
from ...models.feature_maps import MlpFeatures, compute_activations
from ...models.numerics import make_batch_slices
from .context import TrainingContext
from .mlp import DEFAULT_MLP_CONFIG, DpAdamTrainer, MlpConfig, MlpSample
from .residual_problem import ResidualProblem
from .stage import Stage
from .validation import FittedStage


async def fit_mlp_stage(
    context: TrainingContext, problem: ResidualProblem, *, config: MlpConfig = DEFAULT_MLP_CONFIG
) -> FittedStage:
    """Fit an MLP to the residuals of `problem`, and update `problem` in place.

    The MLP is appended to `problem.predictor`, and its output is added to `problem.scores`.
    Return the extended model as a candidate for model selection.

    `context` provides the aggregator and the budget, and `config` the hyperparameters.
    """
    trainer = DpAdamTrainer(
        aggregator=context.aggregator,
        sample=MlpSample(
            context.samples.tree_sample, problem.mlp_inputs, problem.y, problem.scores
        ),
        family=context.target.family,
        clip_norm=context.target.residual_scale * problem.dispersion**0.5,
        score_scale=problem.unit_score_variance**0.5,
        config=config,
    )
    mu_squared = context.budget.mu_squared_by_stage[Stage.MLP]
    *hidden_layers, output_layer = await trainer.train_layers(mu_squared, context.public_rng)

    feature_map = MlpFeatures(problem.mlp_feature_indices, hidden_layers)
    problem.predictor = replace(
        problem.predictor,
        feature_maps=[*problem.predictor.feature_maps, feature_map],
        weights=[*problem.predictor.weights, output_layer],
    )
    for batch in make_batch_slices(len(problem.y), FEATURE_MAP_BATCH_SIZE):
        activations = compute_activations(problem.mlp_inputs[:, batch], hidden_layers)
        problem.scores[batch] += activations[-1].T @ output_layer
    return problem.make_fitted_stage(Stage.MLP)
