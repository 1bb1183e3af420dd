"""Fits the GLM in stages: additive features, then pairs of columns, then triples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ....models.ensemble import StagedEnsemble
from ..context import TrainingContext
from ..features.additive import build_linear_features
from ..features.anchor_graph import fit_anchor_features
from ..features.config import DEFAULT_FEATURES_CONFIG, FeaturesConfig
from ..features.encoded_sample import EncodedSample
from ..features.feature_block import FeatureBlock, split_weights_by_feature_map
from ..features.pca import fit_private_pca
from ..features.screening import screen_features
from ..stage import Stage
from ..validation import FittedStage
from .design_matrix import DesignMatrix
from .feature_proposer import AnchorFit, FeatureProposer
from .newton import PrivateNewtonSolver

GLM_STAGES = (Stage.ADDITIVE, Stage.PAIRS, Stage.TRIPLES)


@dataclass(frozen=True)
class GlmStagesConfig:
    """The hyperparameters of the GLM's stages."""

    features: FeaturesConfig = DEFAULT_FEATURES_CONFIG

    # The number of Newton steps in each stage, if one, two or three stages run.
    newton_step_counts: tuple[int, int, int] = (5, 3, 3)
    # Under noise, the number of Hessian-vector products per step, in the same three cases.
    hessian_product_counts: tuple[int, int, int] = (1, 1, 2)
    # Each step's gradient budget exceeds the previous one by this fraction of the first, because
    # later steps have a better whitener.
    gradient_budget_ramp: float = 0.8
    # The fraction of the Hessian's budget with which each stage centres its features.
    centring_budget_fraction: float = 0.05
    # The fraction of the anchors' budget for the principal components.
    pca_budget_fraction: float = 0.7
    # The width, if the user sets none. It scales the number of features of each type.
    default_width: int = 60
    # The maximum number of anchors, divided by the width.
    anchors_per_width: float = 2.5
    # If the user sets no width, a stage has one product feature for this many labels. It has at
    # least `default_width` and at most `max_product_count` of them.
    labels_per_product: float = 25
    max_product_count: int = 200


DEFAULT_GLM_STAGES_CONFIG = GlmStagesConfig()


@dataclass(frozen=True)
class _NewtonSchedule:
    """The budgets, in mu^2, of the solver's queries."""

    gradient_budgets_by_stage: dict[Stage, np.ndarray]
    centring_mu_squared: float
    step_hessian_mu_squared: float
    hessian_product_count: int


async def fit_glm_stages(
    context: TrainingContext,
    solver: PrivateNewtonSolver,
    constant_model: StagedEnsemble,
    width: int | None,
    *,
    config: GlmStagesConfig = DEFAULT_GLM_STAGES_CONFIG,
) -> list[FittedStage]:
    """Return the model after each of the GLM's stages that runs.

    Args:
        context: The rows, the preprocessing results and the budget.
        solver: A new solver. On return, it holds the fit of the last stage.
        constant_model: The model to which the GLM is added.
        width: The user's `width` setting, or None for the default.
        config: The hyperparameters.
    """
    stages = context.budget.stages
    schedule = _make_schedule(context, config)
    product_count = width or _choose_product_count(solver.labelled_design.noisy_total_count, config)
    width = width or config.default_width
    leader_rng = context.public_rng.spawn(1)[0]

    anchor_fit = None
    if Stage.ANCHORS in stages:
        anchor_fit = await _fit_anchors(context, solver.unsupervised_design, width, config)
    feature_indices = np.arange(context.encoder.width)
    if Stage.SCREENING in stages:
        feature_indices = await _screen_encoded_features(
            context, solver.labelled_design, config.features
        )
    proposer = FeatureProposer(
        solver.leader, context.encoder, feature_indices, anchor_fit, leader_rng, config.features
    )

    async def fit_stage(
        stage: Stage, generate_features: Callable[[], Sequence[FeatureBlock]]
    ) -> FittedStage:
        await solver.add_features(
            generate_features, proposer.get_synthetic_features, schedule.centring_mu_squared
        )
        await solver.solve(
            schedule.gradient_budgets_by_stage[stage],
            schedule.step_hessian_mu_squared,
            schedule.hessian_product_count,
        )
        predictor = build_predictor(constant_model, solver, solver.state.weights)
        return FittedStage(stage, predictor, await solver.compute_loo_scores())

    generate_additive = partial(proposer.generate_additive_features, context.target.family)
    fitted_stages = [await fit_stage(Stage.ADDITIVE, generate_additive)]
    if Stage.PAIRS not in stages:
        return fitted_stages

    generate_pairs = partial(proposer.generate_pair_features, solver.state, width, product_count)
    fitted_stages.append(await fit_stage(Stage.PAIRS, generate_pairs))
    if Stage.TRIPLES not in stages:
        return fitted_stages

    generate_triples = partial(
        proposer.generate_triple_features, solver.state, solver.feature_blocks, product_count
    )
    fitted_stages.append(await fit_stage(Stage.TRIPLES, generate_triples))
    return fitted_stages


def build_predictor(
    template: StagedEnsemble, solver: PrivateNewtonSolver, weights: np.ndarray
) -> StagedEnsemble:
    """Return a copy of `template` with the features of `solver` and these `weights`.

    `weights` has shape `(feature_count, output_count)`, with the intercept first. The features'
    scales and means are folded into the predictor's weights and intercept.
    """
    return replace(
        template,
        feature_maps=[block.feature_map for block in solver.feature_blocks],
        weights=split_weights_by_feature_map(solver.feature_blocks, weights[1:]),
        intercept=weights[0] - solver.feature_means @ weights[1:],
    )


def _make_schedule(context: TrainingContext, config: GlmStagesConfig) -> _NewtonSchedule:
    """Divide the gradient and Hessian privacy budgets (mu^2) among the Newton steps.

    The steps are grouped by GLM stage: additive features, column pairs, then column triples.
    """
    budget = context.budget
    stages = [stage for stage in GLM_STAGES if stage in budget.stages]
    step_count = len(stages) * config.newton_step_counts[len(stages) - 1]
    step_weights = 1 + config.gradient_budget_ramp * np.arange(step_count)
    gradient_mu_squared = budget.mu_squared_by_stage[Stage.GRADIENTS]
    gradient_budgets = gradient_mu_squared * step_weights / step_weights.sum()
    stage_gradient_budgets = np.split(gradient_budgets, len(stages))

    hessian_mu_squared = budget.mu_squared_by_stage[Stage.HESSIAN]
    steps_fraction = 1 - len(stages) * config.centring_budget_fraction
    product_count = config.hessian_product_counts[len(stages) - 1]
    return _NewtonSchedule(
        gradient_budgets_by_stage=dict(zip(stages, stage_gradient_budgets, strict=True)),
        centring_mu_squared=config.centring_budget_fraction * hessian_mu_squared,
        step_hessian_mu_squared=steps_fraction * hessian_mu_squared / step_count,
        hessian_product_count=product_count if context.aggregator.is_private else 0,
    )


def _choose_product_count(label_count: float, config: GlmStagesConfig) -> int:
    product_count = label_count / config.labels_per_product
    return int(np.clip(product_count, config.default_width, config.max_product_count))


async def _fit_anchors(
    context: TrainingContext, design: DesignMatrix, width: int, config: GlmStagesConfig
) -> AnchorFit:
    """Return the anchors (cluster centres) of the unsupervised sample, and their features.

    `width` scales the number of anchors. The encoded features of `design` are reused if `design`
    holds the same rows.
    """
    row_sample = context.samples.unsupervised_sample
    if row_sample is design.row_sample:
        encoded_features = design.encoded_features
    else:
        encoded_features = context.encoder(context.table.take_rows(row_sample.indices))
    sample = EncodedSample(row_sample, encoded_features)
    mu_squared = context.budget.mu_squared_by_stage[Stage.ANCHORS]
    principal_components = await fit_private_pca(
        context.aggregator,
        sample,
        context.encoder,
        config.pca_budget_fraction * mu_squared,
        context.public_rng,
        config=config.features.pca,
        additive_config=config.features.additive,
    )
    feature_block, anchors = await fit_anchor_features(
        context.aggregator,
        sample,
        principal_components,
        int(config.anchors_per_width * width),
        (1 - config.pca_budget_fraction) * mu_squared,
        context.public_rng.spawn(1)[0],
        config=config.features.anchors,
    )
    return AnchorFit(principal_components, anchors, feature_block)


async def _screen_encoded_features(
    context: TrainingContext, design: DesignMatrix, config: FeaturesConfig
) -> np.ndarray:
    """Return the indices of the encoded features that correlate most with the residuals."""
    linear_features = build_linear_features(context.encoder, config=config.additive)
    features = linear_features(design.encoded_features).T
    residuals = context.target.family.compute_residuals(design.base_scores, context.y_labelled)
    mu_squared = context.budget.mu_squared_by_stage[Stage.SCREENING]
    return await screen_features(
        context.aggregator,
        design.row_sample,
        features,
        residuals,
        mu_squared,
        config=config.screening,
    )
