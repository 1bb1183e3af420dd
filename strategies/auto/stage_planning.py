"""Chooses the stages to run from the noisy row counts and the noise level."""

from collections.abc import Set
from dataclasses import dataclass

from ...datasets.schema import Schema
from ...privacy.dp.aggregator import Aggregator
from .budget import MAX_ENCODED_FEATURES, compute_noise_precision, has_free_unsupervised_sample
from .preprocessing.row_counts import TrainingSamples
from .stage import REQUIRED_STAGES, Stage


@dataclass(frozen=True)
class StageThresholds:
    """The data sizes at which the optional stages run.

    An effective row count is a row count divided by the variance of the noise in a query that
    spends the whole budget.
    """

    # Minimum effective row counts.
    pairs_min_effective_rows: float = 250
    triples_min_effective_rows: float = 1500
    anchors_min_effective_rows: float = 2500
    trees_min_effective_rows: float = 20_000
    # Minimum label counts, with or without noise, for the marginal likelihood to assess a stage.
    pairs_min_labels: float = 40
    triples_min_labels: float = 1000
    anchors_min_labels: float = 15
    boosting_min_labels: float = 400
    # From about this many rows, both actual and effective, an MLP outperforms random features.
    # The GLM that precedes it is then additive.
    mlp_min_rows: float = 45_000
    # The label counts between which a random forest is useful. The maximum is for one output, and
    # decreases with the number of classes because they increase the training time.
    forest_min_labels: float = 20
    forest_max_labels: float = 5000
    # Above this ratio of label count to noise standard deviation, a local refit gains little.
    refit_max_signal_to_noise_ratio: float = 5000
    # Anchors are cluster centres of the rows. Distances to them are informative only if this
    # fraction of the columns is numeric.
    anchors_min_numeric_fraction: float = 0.8
    # More encoded features than this are screened, because the GLM's time is cubic in their count.
    max_unscreened_features: int = MAX_ENCODED_FEATURES


DEFAULT_STAGE_THRESHOLDS = StageThresholds()


def plan_stages(
    aggregator: Aggregator,
    samples: TrainingSamples,
    schema: Schema,
    excluded_stages: Set[Stage] = frozenset(),
    *,
    thresholds: StageThresholds = DEFAULT_STAGE_THRESHOLDS,
) -> frozenset[Stage]:
    """Return the stages to run, except for screening, which depends on the fitted encoder.

    Args:
        aggregator: Provides the noise level and the peer count.
        samples: The training samples. Only their partitions and noisy counts are used.
        schema: The column types and the classes.
        excluded_stages: Optional stages that must not run.
        thresholds: The data sizes at which the optional stages run.
    """
    noise_precision = compute_noise_precision(aggregator)
    label_count = samples.labelled_sample.noisy_total_count
    effective_label_count = label_count * noise_precision
    effective_unsupervised_count = samples.unsupervised_sample.noisy_total_count * noise_precision
    tree_row_count = samples.tree_sample.noisy_total_count
    min_numeric_columns = thresholds.anchors_min_numeric_fraction * len(schema.columns)
    stages = set(REQUIRED_STAGES)

    def enable_stage(stage: Stage) -> None:
        if stage not in excluded_stages:
            stages.add(stage)

    if tree_row_count * min(noise_precision, 1) > thresholds.mlp_min_rows:
        enable_stage(Stage.MLP)
    if Stage.MLP not in stages:
        if (
            len(schema.numeric_columns) >= min_numeric_columns
            and has_free_unsupervised_sample(aggregator, samples)
            and effective_unsupervised_count > thresholds.anchors_min_effective_rows
            and label_count > thresholds.anchors_min_labels
        ):
            enable_stage(Stage.ANCHORS)
        # Anchor features enter the GLM in the pairs stage.
        if Stage.ANCHORS in stages or (
            effective_label_count > thresholds.pairs_min_effective_rows
            and label_count > thresholds.pairs_min_labels
        ):
            enable_stage(Stage.PAIRS)
        if (
            effective_label_count > thresholds.triples_min_effective_rows
            and label_count > thresholds.triples_min_labels
        ):
            enable_stage(Stage.TRIPLES)

    if aggregator.is_private:
        if tree_row_count * noise_precision > thresholds.trees_min_effective_rows:
            enable_stage(Stage.OBLIVIOUS_TREES)
    else:
        if tree_row_count > thresholds.boosting_min_labels:
            enable_stage(Stage.GRADIENT_BOOSTING)
        output_count = max(len(schema.classes) - 1, 1)
        forest_max_labels = thresholds.forest_max_labels / output_count**0.5
        if thresholds.forest_min_labels < label_count < forest_max_labels:
            enable_stage(Stage.RANDOM_FOREST)

    signal_to_noise_ratio = label_count * noise_precision**0.5
    if (
        aggregator.peer_count > 1
        and signal_to_noise_ratio < thresholds.refit_max_signal_to_noise_ratio
    ):
        enable_stage(Stage.LOCAL_REFIT)
    return frozenset(stages)
