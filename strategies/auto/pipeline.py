"""The `auto` learner's sequence of stages. It communicates only through an `Aggregator`.

A stage is one step of training (see `Stage`). The GLM is the generalised linear model, and the MLP
the multilayer perceptron.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...core.threads import limit_blas_threads
from ...datasets.schema import Schema
from ...datasets.table import Table
from ...models.ensemble import StagedEnsemble
from ...models.model import Predictor
from ...privacy.dp.aggregator import Aggregator, make_local_aggregator
from .budget import BudgetAllocation, allocate_budget
from .config import DEFAULT_LEARNER_CONFIG, LearnerConfig
from .context import TrainingContext
from .error_estimation import ErrorEstimate, estimate_errors
from .glm.leave_one_out import estimate_intraclass_correlation
from .glm.local_refit import refit_local_weights
from .glm.newton import PrivateNewtonSolver
from .glm.stages import build_predictor, fit_glm_stages
from .mlp_stage import fit_mlp_stage
from .oblivious_trees_stage import fit_oblivious_trees_stage
from .preprocessing.encoder import EncoderFit, fit_private_encoder, has_values_in_labelled_rows
from .preprocessing.row_counts import TrainingSamples, estimate_row_counts
from .preprocessing.target import TargetSummary, estimate_target_summary
from .residual_problem import build_residual_problem
from .stage import Stage
from .stage_planning import plan_stages
from .stage_selection import select_stage
from .trees.ensembles import fit_tree_ensembles
from .validation import FittedStage, ValidationSet


@dataclass(frozen=True)
class LearnerResult:
    """The result of `AutoLearner.fit_model`.

    Attributes:
        predictor: The shared model, which is identical at all peers.
        site_predictor: The GLM refitted locally, from this peer's exact rows and the other peers'
            noisy gradients, or None if no refit ran. It is not differentially private, and must
            not leave the peer.
        stage: The stage whose model was selected.
        estimated_loss: The estimated error rate or RMSE of `predictor`.
        uninformative_columns: The names of the columns in which the encoder found no value.
        is_noise_dominated: Whether the noise is too large for the model to be useful.
    """

    predictor: StagedEnsemble
    site_predictor: StagedEnsemble | None
    stage: Stage
    estimated_loss: float
    uninformative_columns: tuple[str, ...]
    is_noise_dominated: bool


@dataclass(frozen=True)
class _ValidatedModel:
    """The model that validation selected (`candidate`), and the final `predictor`.

    `predictor` is `candidate` after calibration, blended with any fitted tree ensembles.
    """

    candidate: FittedStage
    predictor: StagedEnsemble
    calibration_slope: float
    errors: ErrorEstimate


@dataclass(frozen=True)
class AutoLearner:
    """Fits a staged ensemble from sums over peers. All peers call `fit_model` together.

    Attributes:
        aggregator: Sums statistics over the peers, with or without noise.
        public_rng: A generator that gives the same draws at every peer.
        width: Scales the number of GLM features. If None, it depends on the label count.
        report_progress: Called with a description and the completed fraction, from 0 to 1.
        base_predictor: If given, the learner fits the residuals of this model.
        excluded_stages: The optional stages that must not run.
        config: The hyperparameters.
    """

    aggregator: Aggregator
    public_rng: np.random.Generator
    width: int | None = None
    report_progress: Callable[[str, float], None] = lambda *_: None
    base_predictor: Predictor | None = None
    excluded_stages: Set[Stage] = frozenset()
    config: LearnerConfig = DEFAULT_LEARNER_CONFIG

    async def fit_model(self, table: Table, y: np.ndarray, schema: Schema) -> LearnerResult:
        """Fit a model to this peer's `table`, which has `schema`, and to the other peers' rows.

        `y` has shape `(row_count,)`. It holds values or class indices, and NaN for unlabelled rows.
        """
        initial_peer_count = self.aggregator.peer_count

        # 1. Count the rows, allocate the budget, and fit the encoder and the target's family.
        self.report_progress("Summarising the columns", 0)
        context, uninformative_columns = await self._preprocess_data(table, y, schema)

        # 2. Fit the GLM, with features of increasing interaction order.
        self.report_progress("Fitting the model", 0.2)
        constant_model = StagedEnsemble.create_empty(
            context.encoder, context.target.family, self.base_predictor
        )
        solver = PrivateNewtonSolver(context, constant_model, config=self.config.newton)
        fallback = FittedStage(Stage.CONSTANT, constant_model, solver.labelled_design.base_scores)
        glm_stages = await fit_glm_stages(
            context, solver, constant_model, self.width, config=self.config.glm_stages
        )

        # 3. With enough labels, fit an MLP and oblivious trees to the GLM's residuals.
        residual_stages = await self._fit_residual_stages(context, glm_stages[-1], solver)

        # 4. Select a stage, calibrate it, blend in tree ensembles, and estimate the errors.
        candidates = [fallback, *glm_stages, *residual_stages]
        if not context.samples.has_labels:
            candidates = [fallback, fallback]
        model = await self._select_and_validate_model(context, solver, candidates)

        # 5. Refit the GLM with this peer's rows free of noise. The solver's step history describes
        # the model only if the last GLM stage was selected and no peer dropped out.
        site_predictor = None
        if model.candidate is glm_stages[-1] and self.aggregator.peer_count == initial_peer_count:
            site_predictor = self._refit_site_predictor(context, solver, model)

        return LearnerResult(
            predictor=model.predictor,
            site_predictor=site_predictor,
            stage=model.candidate.stage,
            estimated_loss=model.errors.loss,
            uninformative_columns=uninformative_columns,
            is_noise_dominated=self._is_noise_dominated(context, len(uninformative_columns)),
        )

    async def _preprocess_data(
        self, table: Table, y: np.ndarray, schema: Schema
    ) -> tuple[TrainingContext, tuple[str, ...]]:
        """Return the context for the later stages, and the names of the uninformative columns."""
        aggregator = self.aggregator
        class_count = len(schema.classes)
        aggregator.sampler.apply_design_effect_weights(
            partial(estimate_intraclass_correlation, y, bool(class_count))
        )
        values_per_row = len(schema.columns) + class_count
        samples = await estimate_row_counts(
            aggregator, ~np.isnan(y), values_per_row, config=self.config.sampling
        )

        budget, encoder_fit = await self._allocate_budget_and_fit_encoder(samples, table, schema)
        if await self._has_labelled_only_columns(samples, table, encoder_fit, budget):
            samples = replace(samples, unsupervised_sample=samples.labelled_sample)
            budget, encoder_fit = await self._allocate_budget_and_fit_encoder(
                samples, table, schema
            )

        target = await estimate_target_summary(
            aggregator,
            samples.labelled_sample,
            y[samples.labelled_sample.indices],
            class_count,
            budget.mu_squared_by_stage[Stage.TARGET],
            config=self.config.target,
        )
        if self.base_predictor:
            target = self._adjust_target_for_base(target)

        encoder = encoder_fit.encoder
        budget = budget.reallocate_gradient_budget(aggregator)
        if encoder.width > self.config.thresholds.max_unscreened_features:
            budget = budget.add_screening_stage(self.config.budget.screening_fraction)
        context = TrainingContext(
            aggregator, table, y, samples, encoder, target, budget, self.public_rng
        )
        return context, encoder_fit.uninformative_columns

    async def _allocate_budget_and_fit_encoder(
        self, samples: TrainingSamples, table: Table, schema: Schema
    ) -> tuple[BudgetAllocation, EncoderFit]:
        aggregator = self.aggregator
        stages = plan_stages(
            aggregator, samples, schema, self.excluded_stages, thresholds=self.config.thresholds
        )
        budget = allocate_budget(aggregator, samples, schema, stages, config=self.config.budget)
        encoder_fit = await fit_private_encoder(
            aggregator,
            samples.unsupervised_sample,
            table.take_rows(samples.unsupervised_sample.indices),
            schema,
            budget.mu_squared_by_stage[Stage.ENCODER],
            config=self.config.encoder,
        )
        return budget, encoder_fit

    async def _has_labelled_only_columns(
        self,
        samples: TrainingSamples,
        table: Table,
        encoder_fit: EncoderFit,
        budget: BudgetAllocation,
    ) -> bool:
        """Return whether labelled rows have values in columns that unlabelled rows mostly lack."""
        column_names = encoder_fit.mostly_missing_columns
        if not column_names or samples.unsupervised_sample.partition != "unlabelled":
            return False
        rows = table.select_columns(column_names).take_rows(samples.labelled_sample.indices)
        mu_squared = budget.mu_squared_by_stage[Stage.TARGET] / 2
        return await has_values_in_labelled_rows(
            self.aggregator, samples.labelled_sample, rows, mu_squared
        )

    def _adjust_target_for_base(self, target: TargetSummary) -> TargetSummary:
        """Return a copy of `target` for fitting the residuals of `base_predictor`.

        The signal variance is multiplied by `residual_signal_fraction`. If `base_predictor` is a
        `StagedEnsemble`, its family replaces that of `target`.
        """
        if isinstance(self.base_predictor, StagedEnsemble):
            target = TargetSummary.from_family(
                self.base_predictor.family, target.residual_scale, config=self.config.target
            )
        signal_variance = self.config.residual_signal_fraction * target.signal_variance
        return replace(target, signal_variance=signal_variance)

    async def _fit_residual_stages(
        self, context: TrainingContext, glm_stage: FittedStage, solver: PrivateNewtonSolver
    ) -> list[FittedStage]:
        stages = context.budget.stages
        if stages.isdisjoint({Stage.MLP, Stage.OBLIVIOUS_TREES}):
            return []
        self.report_progress("Fitting the residuals", 0.5)
        problem = build_residual_problem(context, glm_stage, solver.state, self.config.mlp)
        fitted_stages = []
        if Stage.MLP in stages:
            fitted_stages.append(await fit_mlp_stage(context, problem, config=self.config.mlp))
        if Stage.OBLIVIOUS_TREES in stages:
            fitted_stages.append(
                await fit_oblivious_trees_stage(
                    context, problem, config=self.config.oblivious_trees
                )
            )
        return fitted_stages

    async def _select_and_validate_model(
        self, context: TrainingContext, solver: PrivateNewtonSolver, candidates: list[FittedStage]
    ) -> _ValidatedModel:
        """Build the final model from `candidates`, of which the first is the constant model."""
        aggregator = self.aggregator
        config = self.config
        dispersion = solver.state.dispersion
        # A third of the budget selects the stage, and the rest estimates the errors.
        mu_squared = context.budget.mu_squared_by_stage[Stage.VALIDATION]
        validation_sets = [
            ValidationSet(context.samples.labelled_sample, context.y_labelled, candidate.loo_scores)
            for candidate in candidates
        ]
        selection = await select_stage(
            aggregator,
            validation_sets,
            context.target,
            dispersion,
            mu_squared / 3,
            config=config.selection,
        )
        candidate = candidates[selection.stage_index]
        slope = selection.calibration_slope
        if selection.stage_index == 0:
            dispersion = max(dispersion, config.min_fallback_dispersion)

        blended_trees, validation_set = await fit_tree_ensembles(
            context,
            validation_sets[0].blend_scores(candidate.loo_scores, slope),
            solver.labelled_design.encoded_features.bins,
            config=config.tree_ensembles,
        )
        errors = await estimate_errors(
            aggregator,
            validation_set,
            context.target.family,
            dispersion,
            mu_squared * 2 / 3,
            config=config.error_estimation,
        )
        label_count = context.samples.tree_sample.noisy_total_count
        predictor = replace(
            candidate.predictor.apply_calibration(slope, errors.bias_correction),
            error_quantiles=errors.quantiles,
            noisy_label_count=label_count if aggregator.is_private else 0,
            blended_trees=blended_trees,
        )
        return _ValidatedModel(candidate, predictor, slope, errors)

    def _refit_site_predictor(
        self, context: TrainingContext, solver: PrivateNewtonSolver, model: _ValidatedModel
    ) -> StagedEnsemble | None:
        """Return a predictor for this peer only, with the GLM's weights re-estimated locally.

        The fit combines this peer's labelled rows, without noise, with the other peers' noisy
        gradients in `solver.step_history`. The result has the calibration of `model`, and is not
        differentially private. Return None if `Stage.LOCAL_REFIT` is not among the stages of
        `context`, or if this peer's labelled sample is empty.
        """
        y = context.y_labelled
        if Stage.LOCAL_REFIT not in context.budget.stages or len(y) == 0:
            return None
        design = solver.labelled_design
        weights = refit_local_weights(
            solver.step_history,
            context.samples.remote_label_fraction * design.noisy_total_count,
            context.target.family,
            design.features,
            y,
            config=self.config.refit,
        )
        predictor = build_predictor(model.predictor, solver, weights)
        return predictor.apply_calibration(model.calibration_slope, model.errors.bias_correction)

    def _is_noise_dominated(self, context: TrainingContext, uninformative_count: int) -> bool:
        if not self.aggregator.is_private:
            return False
        config = self.config
        noise_std = self.aggregator.get_noise_multiplier(self.aggregator.accountant.mu**2)
        label_count = context.samples.labelled_sample.noisy_total_count
        column_count = len(context.encoder.column_names)
        return (
            context.target.is_scale_unknown
            or uninformative_count > config.max_uninformative_column_fraction * column_count
            or label_count < config.min_signal_to_noise_ratio * noise_std
        )


@limit_blas_threads()
def fit_local_model(
    table: Table,
    y: np.ndarray,
    schema: Schema,
    base_predictor: Predictor | None = None,
    excluded_stages: Set[Stage] = frozenset(),
    privacy_unit_ids: np.ndarray | None = None,
) -> LearnerResult:
    """Run the learner on local rows only, without noise or communication.

    Args:
        table: The features.
        y: Values or class indices, of shape `(row_count,)`, with NaN for unlabelled rows.
        schema: The columns and the classes.
        base_predictor: If given, the learner fits the residuals of this model.
        excluded_stages: The optional stages that must not run.
        privacy_unit_ids: The privacy unit of each row, or None if each row is its own unit.
    """
    learner = AutoLearner(
        make_local_aggregator(privacy_unit_ids),
        np.random.default_rng(0),
        base_predictor=base_predictor,
        excluded_stages=excluded_stages,
    )
    try:
        learner.fit_model(table, y, schema).send(None)
    except StopIteration as completion:
        return completion.value
    raise AssertionError("fit_model was suspended, but a local aggregator never awaits a message.")
