"""The stage that fits boosted oblivious trees, under noise, to the earlier stages' residuals."""

from dataclasses import replace

from .context import TrainingContext
from .residual_problem import ResidualProblem
from .stage import Stage
from .trees.binned_sample import BinnedSample
from .trees.oblivious import ObliviousTreeBooster
from .trees.oblivious_config import DEFAULT_OBLIVIOUS_TREE_CONFIG, ObliviousTreeConfig
from .validation import FittedStage

# A column's initial sampling weight is 1, plus this times its relevance relative to the mean.
RELEVANCE_SAMPLING_WEIGHT = 10


async def fit_oblivious_trees_stage(
    context: TrainingContext,
    problem: ResidualProblem,
    *,
    config: ObliviousTreeConfig = DEFAULT_OBLIVIOUS_TREE_CONFIG,
) -> FittedStage:
    """Fit boosted oblivious trees to the residuals of `problem`, and update `problem` in place.

    The trees are stored in `problem.predictor`, and their output is added to `problem.scores`.
    Return the extended model as a candidate for model selection.

    `context` provides the aggregator and the budget, and `config` the hyperparameters.
    """
    leader_rng = context.public_rng.spawn(1)[0]
    sample = BinnedSample(
        context.samples.tree_sample, context.encoder, problem.binned_features, problem.y
    )
    booster = ObliviousTreeBooster(
        aggregator=context.aggregator,
        sample=sample,
        target=context.target,
        dispersion=problem.dispersion,
        unit_score_variance=problem.unit_score_variance,
        scores=problem.scores,
        config=config,
    )
    column_count = len(problem.binned_features)
    sampling_weights = 1 + RELEVANCE_SAMPLING_WEIGHT * column_count * problem.column_relevance
    mu_squared = context.budget.mu_squared_by_stage[Stage.OBLIVIOUS_TREES]
    trees = await booster.fit_trees(sampling_weights, mu_squared, leader_rng)
    problem.predictor = replace(problem.predictor, trees=trees)
    problem.scores = booster.scores
    return problem.make_fitted_stage(Stage.OBLIVIOUS_TREES)
