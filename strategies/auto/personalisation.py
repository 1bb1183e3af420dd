"""Builds a site model by running the learner locally on the shared model's residuals.

A site model is the jointly trained (shared) model adapted to one peer's rows. Nothing is sent, so
no noise is added. The marginal likelihood determines how far the site's rows change the model.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...datasets.dataset import Dataset
from ...datasets.labels import encode_labels
from ...datasets.partitioning import assign_privacy_unit_ids
from ...datasets.schema import Schema
from ...models.ensemble import StagedEnsemble, WeightedEnsemble
from ...models.families import Family, Tweedie
from ...models.model import Model, Predictor
from .pipeline import fit_local_model
from .stage import Stage

# The stages that do not run when a model is fitted to another model's residuals.
ALWAYS_EXCLUDED_STAGES = frozenset({Stage.ANCHORS, Stage.MLP, Stage.RANDOM_FOREST})
SMALL_SITE_EXCLUDED_STAGES = ALWAYS_EXCLUDED_STAGES | {Stage.GRADIENT_BOOSTING}
LARGE_SITE_EXCLUDED_STAGES = ALWAYS_EXCLUDED_STAGES | {Stage.PAIRS, Stage.TRIPLES}


@dataclass(frozen=True)
class PersonalisationConfig:
    """The hyperparameters of a site model."""

    # Above this label count, the site fits boosted trees, weighted by their holdout error.
    large_site_label_count: int = 5000
    # Noise removes some of the site's information from the shared model, so a local-only model is
    # blended in. Its weight is this multiple of the site's fraction of both models' labels.
    local_weight_scale: float = 1.4
    # The local-only model's weight is multiplied by n / (n + this), for n local labels.
    half_weight_label_count: float = 60
    # A local-only model with less than the minimum weight is omitted.
    min_local_weight: float = 0.05
    max_local_weight: float = 0.9
    # The shared model is discarded if the site has at least `outlier_test_min_labels` labels, of
    # which at least `max_outlier_fraction` are outliers.
    outlier_test_min_labels: int = 10
    max_outlier_fraction: float = 0.2
    # A label is an outlier beyond this many standard deviations of the shared model's target.
    outlier_z_threshold: float = 10
    # A log link predicts only positive values, so a label this many standard deviations below 0 is
    # also an outlier.
    negative_z_threshold: float = 0.25


DEFAULT_PERSONALISATION_CONFIG = PersonalisationConfig()


def personalise_model(
    shared_model: Model,
    dataset: Dataset,
    *,
    config: PersonalisationConfig = DEFAULT_PERSONALISATION_CONFIG,
) -> Model:
    """Return `shared_model` adapted to `dataset`, or unchanged if `dataset` has no label.

    `dataset` must have the model's columns. `config` holds the hyperparameters.
    """
    schema = shared_model.schema
    y = encode_labels(dataset, schema.classes)
    if np.isnan(y).all():
        return shared_model
    return Model(schema, _personalise_predictor(shared_model.predictor, dataset, y, schema, config))


def _personalise_predictor(
    shared_predictor: Predictor,
    dataset: Dataset,
    y: np.ndarray,
    schema: Schema,
    config: PersonalisationConfig,
) -> Predictor:
    privacy_unit_ids = assign_privacy_unit_ids(dataset)
    fit_site_model = partial(
        fit_local_model, dataset.features, y, schema, privacy_unit_ids=privacy_unit_ids
    )
    y_labelled = y[~np.isnan(y)]
    base_predictor = shared_predictor
    shared_label_count = 0
    if isinstance(shared_predictor, StagedEnsemble):
        if not _is_family_compatible(shared_predictor.family, y_labelled, config):
            return fit_site_model().predictor
        # A random forest has memorised the site's rows, so its residuals on them are too small.
        boosted_trees = [trees for trees in shared_predictor.blended_trees if not trees.is_forest]
        base_predictor = replace(shared_predictor, blended_trees=boosted_trees)
        shared_label_count = shared_predictor.noisy_label_count

    is_large_site = len(y_labelled) > config.large_site_label_count
    excluded_stages = LARGE_SITE_EXCLUDED_STAGES if is_large_site else SMALL_SITE_EXCLUDED_STAGES
    residual_predictor = fit_site_model(base_predictor, excluded_stages).predictor
    corrected_predictor = replace(residual_predictor, base_model=shared_predictor)

    local_weight = _compute_local_weight(len(y_labelled), shared_label_count, config)
    if is_large_site or local_weight < config.min_local_weight:
        return corrected_predictor
    return WeightedEnsemble(corrected_predictor, fit_site_model().predictor, local_weight)


def _compute_local_weight(
    local_count: int, shared_count: float, config: PersonalisationConfig
) -> float:
    """Return the blend weight of the local-only model, from the two models' label counts.

    `shared_count` is 0 for a shared model that was fitted without noise.
    """
    if not shared_count:
        return 0
    weight = config.local_weight_scale * local_count / (local_count + shared_count)
    weight = weight * local_count / (local_count + config.half_weight_label_count)
    return min(weight, config.max_local_weight)


def _is_family_compatible(family: Family, y: np.ndarray, config: PersonalisationConfig) -> bool:
    """Return whether the scale and link of `family` can represent the labels `y`.

    They may not if noise hid most of the target's range, or if the site uses different units.
    """
    if family.is_classification or len(y) < config.outlier_test_min_labels:
        return True
    outlier_mask = np.abs(family.encode_targets(y)[:, 0]) > config.outlier_z_threshold
    if isinstance(family, Tweedie):
        outlier_mask |= y < -config.negative_z_threshold * family.scale
    return bool(np.mean(outlier_mask) < config.max_outlier_fraction)
