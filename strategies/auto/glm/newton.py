"""Fits the GLM by a few Newton steps, each with a noisy gradient, Hessian and line search.

Only the gradient depends on labels, so the other queries use the unsupervised sample. This module
holds the private rows and builds the queries, and `newton_leader` post-processes their totals.
Method names follow scikit-learn's `NewtonSolver`.

The unsupervised sample is the rows used for statistics that need no label. The leader is the peer
that post-processes the totals over all peers and broadcasts the result.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from ....core.serialisation import unpack_value
from ....models.encoders import EncodedFeatures
from ....models.ensemble import StagedEnsemble
from ....models.numerics import compute_row_norms
from ....privacy.dp.queries import OuterProductSum, Query
from ..context import TrainingContext
from ..features.feature_block import FeatureBlock, stack_features
from ..leader_messages import (
    LeaderMessage,
    LeaderRelease,
    MessageFormat,
    broadcast_leader_message,
    release_to_leader,
)
from .design_matrix import build_design_matrix
from .gradient_clipping import GradientClipping, choose_gradient_clipping
from .hessian import HESSIAN_QUERY_DESCRIPTION, HessianPostprocessor, HessianQueryBuilder
from .leave_one_out import compute_loo_corrections
from .local_refit import MIN_CURVATURE, NewtonStepRecord
from .newton_config import DEFAULT_NEWTON_CONFIG, NewtonConfig
from .newton_leader import STEP_SIZES, NewtonLeader
from .newton_messages import (
    FeatureProposal,
    InfluenceMatrix,
    NewtonStep,
    NewtonStepWithGradient,
    SolverState,
    StateAfterCentring,
    StateAfterLineSearch,
)

GRADIENT_QUERY_DESCRIPTION = "gradients of the loss"
RSS_QUERY_DESCRIPTION = "the size of the errors"


class PrivateNewtonSolver:
    """Fits a Bayesian GLM to the labelled sample of `context`, on top of `constant_model`.

    The model starts with an intercept, and grows through `add_features`. `config` holds the
    hyperparameters.

    Attributes:
        labelled_design: The private design matrix for gradients.
        unsupervised_design: The private design matrix for Hessians. It is `labelled_design`, unless
            the unsupervised sample consists of unlabelled rows.
        leader: The post-processing state, which is valid only at the leader.
        state: The replicated state, which is identical at all peers.
        feature_blocks: The features added so far.
        feature_means: The mean that is subtracted from each feature other than the intercept.
        step_history: This peer's private record of each step, for a local refit.
    """

    def __init__(
        self,
        context: TrainingContext,
        constant_model: StagedEnsemble,
        *,
        config: NewtonConfig = DEFAULT_NEWTON_CONFIG,
    ) -> None:
        self._aggregator = context.aggregator
        self._target = context.target
        self._family = context.target.family
        self._y = context.y_labelled
        self._column_count = len(context.encoder.column_names)
        self._config = config

        samples = context.samples
        self.labelled_design = build_design_matrix(
            samples.labelled_sample, constant_model, context.table
        )
        self.unsupervised_design = self.labelled_design
        if samples.unsupervised_sample.partition == "unlabelled":
            self.unsupervised_design = build_design_matrix(
                samples.unsupervised_sample, constant_model, context.table
            )

        hessian_postprocessor = HessianPostprocessor(
            self.unsupervised_design.noisy_total_count, self._aggregator.is_private, config.hessian
        )
        label_count = self.labelled_design.noisy_total_count
        self.leader = NewtonLeader(
            self._target, self._column_count, label_count, hessian_postprocessor, config
        )
        self.state: SolverState = self.leader.export_state()
        self.feature_blocks: list[FeatureBlock] = []
        self.feature_means = np.zeros(0, np.float32)
        self.step_history: list[NewtonStepRecord] = []

    async def add_features(
        self,
        make_feature_blocks: Callable[[], Sequence[FeatureBlock]],
        get_synthetic_features: Callable[[], EncodedFeatures],
        mu_squared: float,
    ) -> None:
        """Add centred features to the model, with weights of 0.

        Both callbacks run at the leader, and must hold no private rows.

        Args:
            make_feature_blocks: Returns the new features.
            get_synthetic_features: Returns synthetic rows, for a first estimate of the features'
                means and covariance.
            mu_squared: The budget for correcting those means on the real rows.
        """
        proposal = await broadcast_leader_message(
            self._aggregator,
            "features",
            partial(self.leader.propose_features, make_feature_blocks, get_synthetic_features),
            FeatureProposal.make_format(new_features=None),
        )
        blocks: list[FeatureBlock] = unpack_value(proposal.packed_blocks)
        features = stack_features(blocks, self.unsupervised_design.encoded_features)
        release = await release_to_leader(
            self._aggregator,
            "means",
            {"means": self._build_centring_query(features, proposal, mu_squared)},
            partial(self.leader.add_centred_features, blocks, proposal.synthetic_means),
            self._make_format(StateAfterCentring, len(proposal.synthetic_means)),
        )
        self.state = release.message
        means = release.message.new_feature_means
        self.feature_blocks += blocks
        self.feature_means = np.append(self.feature_means, means)
        self.unsupervised_design.append_features(features - means)
        if self.labelled_design is not self.unsupervised_design:
            features = stack_features(blocks, self.labelled_design.encoded_features)
            self.labelled_design.append_features(features - means)

    async def solve(
        self, gradient_budgets: Iterable[float], hessian_mu_squared: float, product_count: int
    ) -> None:
        """Run one Newton step for each of `gradient_budgets`, or fewer if the fit converges.

        Args:
            gradient_budgets: The mu^2 that each step spends on the labelled sample.
            hessian_mu_squared: The mu^2 that each step spends on the unsupervised sample.
            product_count: The number of Hessian-vector products per step. Each corrects the
                Hessian along the step, which is then recomputed.
        """
        config = self._config
        search_mu_squared = config.line_search_budget_fraction * hessian_mu_squared
        gram_mu_squared = (1 - config.line_search_budget_fraction) * hessian_mu_squared
        products_mu_squared = config.product_budget_fraction * hessian_mu_squared
        if product_count:
            gram_mu_squared -= products_mu_squared

        for gradient_mu_squared in gradient_budgets:
            query_builder, gradient_release = await self.update_gradient_hessian(
                gradient_mu_squared, gram_mu_squared
            )
            step: NewtonStep = gradient_release.message
            for _ in range(product_count):
                step = await self.refine_hessian(
                    query_builder, step, products_mu_squared / product_count
                )
            next_state = await self.line_search(query_builder, step, search_mu_squared)
            self._record_step(gradient_release, next_state)
            self.state = next_state
            if self.check_convergence(next_state):
                break

    async def update_gradient_hessian(
        self, gradient_mu_squared: float, hessian_mu_squared: float
    ) -> tuple[HessianQueryBuilder, LeaderRelease[NewtonStepWithGradient]]:
        """Release the gradient and the Hessian, at `gradient_mu_squared` and `hessian_mu_squared`.

        Return the builder of further Hessian queries at the current weights, and the release,
        whose message is the Newton step.
        """
        state = self.state
        clipping = choose_gradient_clipping(
            state,
            self._target,
            self.labelled_design.noisy_total_count,
            self._aggregator.get_noise_multiplier(gradient_mu_squared),
            self._config,
        )
        whitened_features = self.labelled_design.features @ state.whitening_matrix.T
        queries = self._build_gradient_queries(whitened_features, clipping, gradient_mu_squared)

        design = self.unsupervised_design
        if design is not self.labelled_design:
            whitened_features = design.features @ state.whitening_matrix.T
        curvatures = self._family.compute_fisher_information(design.compute_scores(state.weights))
        query_builder = HessianQueryBuilder(
            self._aggregator,
            design.row_sample,
            whitened_features,
            np.maximum(curvatures, MIN_CURVATURE),
            clipping.feature_norm,
            self._config.hessian,
        )
        queries |= query_builder.build_hessian_queries(state.whitened_variances, hessian_mu_squared)
        release = await release_to_leader(
            self._aggregator,
            "gradient",
            queries,
            partial(self.leader.update_gradient_hessian, clipping),
            self._make_format(NewtonStepWithGradient),
        )
        return query_builder, release

    async def refine_hessian(
        self, query_builder: HessianQueryBuilder, step: NewtonStep, mu_squared: float
    ) -> NewtonStep:
        """Return a revised `step`, after measuring a Hessian-vector product along it.

        `query_builder` builds the product's queries, which cost `mu_squared`.
        """
        direction = step.principal_direction
        projections = self.unsupervised_design.features @ direction.astype(np.float32)
        release = await release_to_leader(
            self._aggregator,
            "probe",
            query_builder.build_product_queries(projections, self.state.mean_curvature, mu_squared),
            partial(self.leader.refine_hessian, direction),
            self._make_format(NewtonStep),
        )
        return release.message

    async def line_search(
        self, query_builder: HessianQueryBuilder, step: NewtonStep, mu_squared: float
    ) -> StateAfterLineSearch:
        """Return the state after the best multiple of `step`.

        The curvature of the loss along the step is a Bregman divergence, which depends on no
        label. It is therefore measured on the rows of `query_builder`, at a cost of `mu_squared`.
        """
        design = self.unsupervised_design
        scores = design.compute_scores(self.state.weights)
        score_changes = design.features @ step.weight_update.astype(np.float32)
        residual_slopes = [
            self._family.compute_expected_residuals(scores + size * score_changes, scores) / size
            for size in STEP_SIZES
        ]
        ratios = -np.einsum("kij,ij->ik", residual_slopes, score_changes) / step.squared_norm
        release = await release_to_leader(
            self._aggregator,
            "line search",
            {"ratios": query_builder.build_curvature_ratio_query(ratios, mu_squared)},
            partial(self.leader.line_search, step),
            self._make_format(StateAfterLineSearch),
        )
        return release.message

    def check_convergence(self, state: StateAfterLineSearch) -> bool:
        """Return whether the last step, recorded in `state`, explained less than the tolerance.

        The explained variance is relative to the residual variance. Under noise, return False.
        """
        if self._aggregator.is_private:
            return False
        tolerance = max(
            self._config.deviance_tolerance / self.labelled_design.noisy_total_count,
            self._config.relative_tolerance,
        )
        return state.explained_variance / state.dispersion < tolerance

    async def compute_loo_scores(self) -> np.ndarray:
        """Return each labelled row's approximate scores from a fit without its privacy unit.

        The shape is `(row_count, output_count)`.
        """
        influence = await broadcast_leader_message(
            self._aggregator,
            "influence",
            self.leader.export_influence,
            self._make_format(InfluenceMatrix),
        )
        design = self.labelled_design
        scores = design.compute_scores(self.state.weights)
        residuals, curvatures = self._family.compute_derivatives(scores, self._y)
        if self._aggregator.is_private:
            # The weights of a unit's rows sum to 1, so one row at full weight represents them all.
            unit_ids = np.arange(len(scores))
        else:
            unit_ids = self._aggregator.sampler.get_privacy_unit_ids(design.row_sample)
            row_weights = self._aggregator.sampler.get_row_weights(design.row_sample)
            residuals = row_weights[:, None] * residuals
            curvatures = row_weights * curvatures
        return scores - compute_loo_corrections(
            design.features, influence.matrix, residuals, curvatures, unit_ids
        )

    def _build_centring_query(
        self, features: np.ndarray, proposal: FeatureProposal, mu_squared: float
    ) -> Query:
        """Return a query for the offsets of `features` from their means on synthetic rows."""
        row_sample = self.unsupervised_design.row_sample
        noise_multiplier = self._aggregator.get_noise_multiplier(mu_squared)
        clip_multiplier = np.clip(
            self._config.centring_clip_scale * row_sample.noisy_total_count / noise_multiplier,
            *self._config.centring_clip_limits,
        )
        clip_norm = float(clip_multiplier * proposal.typical_norm)
        statistic = OuterProductSum(None, features - proposal.synthetic_means, clip_norm)
        return Query(HESSIAN_QUERY_DESCRIPTION, row_sample, mu_squared, statistic)

    def _build_gradient_queries(
        self, whitened_features: np.ndarray, clipping: GradientClipping, mu_squared: float
    ) -> dict[str, Query]:
        """Return queries for the gradient and, in regression, the residual sum of squares."""
        config = self._config
        row_sample = self.labelled_design.row_sample
        scores = self.labelled_design.compute_scores(self.state.weights)
        residuals = self._family.compute_residuals(scores, self._y)
        residual_norms = compute_row_norms(residuals)
        queries = {}
        if not self._family.is_classification:
            squares = residual_norms**2 / self._family.compute_fisher_information(scores)
            large_square = (self._target.residual_scale * clipping.multiplier) ** 2
            clip_norm = config.squared_residual_clip_scale * large_square * self.state.dispersion
            rss = OuterProductSum(None, squares[:, None], clip_norm)
            rss_mu_squared = config.rss_budget_fraction * mu_squared
            queries["rss"] = Query(RSS_QUERY_DESCRIPTION, row_sample, rss_mu_squared, rss)
            mu_squared *= 1 - config.rss_budget_fraction

        residual_weights = clipping.residual_norm / np.maximum(
            residual_norms, clipping.residual_norm
        )
        feature_norms = np.maximum(compute_row_norms(whitened_features), clipping.feature_norm)
        row_weights = residual_weights * clipping.feature_norm / feature_norms
        gradient = OuterProductSum(
            whitened_features,
            residuals * row_weights[:, None],
            clipping.residual_norm * clipping.feature_norm,
        )
        queries["gradient"] = Query(GRADIENT_QUERY_DESCRIPTION, row_sample, mu_squared, gradient)
        return queries

    def _record_step(
        self, release: LeaderRelease[NewtonStepWithGradient], next_state: StateAfterLineSearch
    ) -> None:
        """Append the other peers' part of the gradient in `release` to `step_history`."""
        message = release.message
        remote_sum = message.gradient_sum - release.local_contributions["gradient"]
        remote_noise_std = message.noise_std * math.sqrt(1 - 1 / self._aggregator.peer_count)
        record = NewtonStepRecord(
            state_before=self.state,
            state_after=next_state,
            remote_gradient=remote_sum / message.attenuation,
            noise_std=remote_noise_std,
        )
        self.step_history.append(record)

    def _make_format[M: LeaderMessage](
        self, message_class: type[M], new_feature_count: int = 0
    ) -> MessageFormat[M]:
        return message_class.make_format(
            features=len(self.state.weights) + new_feature_count,
            new_features=new_feature_count,
            outputs=self._family.output_count,
            columns=self._column_count,
        )
