"""The predictors of the default strategy, `auto`: an additive model and a two-model ensemble.

A stage is one additive term: a fixed feature map times its weights, or the boosted trees.

Raw scores, (row_count, output_count), are the GLM family's linear predictor. Scores are the result
of `Family.apply_inverse_link`: target values, (row_count, 1), or logits, (row_count, class_count),
to which the softmax is not yet applied.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self, override

import numpy as np

from ..datasets.table import Table
from .attribution import Attributions, rescale_attributions
from .encoders import EncodedFeatures, FeatureEncoder, hash_categories
from .families import Family, Gaussian, Multinomial, Tweedie
from .feature_maps import FeatureMap
from .model import Predictor
from .numerics import compress_tails, compute_softmax, make_batch_slices
from .trees import BlendedTrees, ObliviousTrees

# The cumulative probabilities of `StagedEnsemble.error_quantiles`.
ERROR_QUANTILE_LEVELS = np.linspace(0.0025, 0.9975, 200)
# Rows per batch when evaluating feature maps. A batch of this size fits in the CPU cache.
FEATURE_MAP_BATCH_SIZE = 1024
# Ranks are averaged at this many standard deviations below and above a value, so that a tied value
# gets its mid-rank.
RANK_TIE_HALF_WIDTH = 0.15
# A Tweedie target is often exactly zero, so a lower bound up to this fraction of the prediction
# is replaced by zero.
ZERO_LOWER_BOUND_FRACTION = 0.1
# The smallest raw score difference over which a secant of the inverse link is computed.
MIN_SECANT_WIDTH = 1e-6
# Keeps the logarithm of a zero probability finite.
PROBABILITY_EPSILON = 1e-300


@dataclass(frozen=True)
class StagedEnsemble(Predictor, tag="boosted network"):
    """A sum of stages, which are weighted feature maps and boosted trees, under a link function.

    The raw score is the sum of the base model, the intercept, the weighted feature maps and the
    oblivious trees. It is then blended with each of `blended_trees` in order.

    Attributes:
        encoder: Converts a table to the input of the feature maps and the trees.
        family: Converts raw scores to logits or target values.
        feature_maps: The fixed feature maps.
        weights: For each feature map, an array with shape (feature_count, output_count).
        intercept: Shape (output_count,).
        trees: The boosted oblivious trees.
        error_quantiles: Quantiles at `ERROR_QUANTILE_LEVELS` of a regression's errors, in units
            of `family.compute_error_scales`. Empty if they were not estimated.
        base_model: A model to whose raw scores the stages are added, or None. For a site model
            (one peer's personalised model), it is the model that all peers share.
        noisy_label_count: The noisy number of training labels of a differentially private model.
            Otherwise 0.
        blended_trees: Tree ensembles that are averaged with the raw score.
    """

    encoder: FeatureEncoder = field(metadata={"stored_name": "coding"})
    family: Family
    feature_maps: Sequence[FeatureMap] = field(metadata={"stored_name": "nodes"})
    weights: Sequence[np.ndarray]
    intercept: np.ndarray = field(metadata={"stored_name": "offset"})
    trees: ObliviousTrees
    error_quantiles: np.ndarray = field(metadata={"stored_name": "errors"})
    base_model: Predictor | None = field(metadata={"stored_name": "base"})
    noisy_label_count: float = field(default=0, metadata={"stored_name": "noisy_labels"})
    blended_trees: Sequence[BlendedTrees] = field(default=(), metadata={"stored_name": "opinions"})

    @staticmethod
    def create_empty(
        encoder: FeatureEncoder, family: Family, base_model: Predictor | None
    ) -> StagedEnsemble:
        """Return an ensemble with this `encoder` and `family`, and no stages.

        It predicts as `base_model` does, or the constant prediction if that is None.
        """
        empty = np.zeros(0)
        return StagedEnsemble(
            encoder=encoder,
            family=family,
            feature_maps=[],
            weights=[],
            intercept=np.zeros(family.output_count),
            trees=ObliviousTrees(empty, empty, []),
            error_quantiles=empty,
            base_model=base_model,
        )

    def apply_calibration(self, calibration_slope: float, bias_correction: float) -> Self:
        """Return a copy with its weights, intercept and oblivious trees linearly recalibrated.

        The result s of `predict_stage_scores` becomes `calibration_slope` * s + `bias_correction`.
        `base_model` and `blended_trees` are unchanged.
        """
        return replace(
            self,
            weights=[calibration_slope * weights for weights in self.weights],
            intercept=calibration_slope * self.intercept + bias_correction,
            trees=self.trees.scale_values(calibration_slope),
        )

    @override
    def predict_scores(self, table: Table) -> np.ndarray:
        return self.family.apply_inverse_link(self.predict_raw(table))

    def predict_raw(self, table: Table) -> np.ndarray:
        """Return the raw scores for `table`, (row_count, output_count)."""
        raw_scores = self.predict_base_scores(table)
        for batch, inputs in self.encoder.iter_batches(table):
            raw_scores[batch] += self.predict_stage_scores(inputs)
            for trees in self.blended_trees:
                tree_scores = trees(inputs.bins, self.family)
                raw_scores[batch] += trees.blend_weight * (tree_scores - raw_scores[batch])
        return raw_scores

    def predict_stage_scores(self, inputs: EncodedFeatures) -> np.ndarray:
        """Return the sum of the intercept, the oblivious trees and the weighted feature maps.

        The result holds raw scores for `inputs`, (row_count, output_count).
        """
        raw_scores = np.tile(self.intercept, (len(inputs), 1)) + self.trees(inputs.bins)
        for batch in make_batch_slices(len(inputs), FEATURE_MAP_BATCH_SIZE):
            batch_inputs = inputs.take_rows(batch)
            for feature_map, weights in zip(self.feature_maps, self.weights, strict=True):
                raw_scores[batch] += feature_map(batch_inputs).T @ weights.astype(float)
        return raw_scores

    def predict_base_scores(self, table: Table) -> np.ndarray:
        """Return the base model's raw scores for `table`, (row_count, output_count), or zeros."""
        if self.base_model is None:
            return np.zeros((table.row_count, self.family.output_count))
        if isinstance(self.base_model, StagedEnsemble):
            return self.base_model.predict_raw(table)
        return self._convert_to_raw_scores(self.base_model, self.base_model.predict_scores(table))

    @override
    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        return compute_softmax(scores)

    @override
    def predict_interval(self, scores: np.ndarray, level: float) -> np.ndarray | None:
        family = self.family
        if not isinstance(family, Gaussian) or len(self.error_quantiles) == 0:
            return None
        bound_levels = [(1 - level) / 2, (1 + level) / 2]
        error_bounds = np.interp(bound_levels, ERROR_QUANTILE_LEVELS, self.error_quantiles)
        error_scales = family.compute_error_scales(family.apply_link(scores[:, 0]))
        bounds = scores + error_scales * error_bounds
        if isinstance(family, Tweedie):
            bounds[:, 0] *= bounds[:, 0] > ZERO_LOWER_BOUND_FRACTION * scores[:, 0]
        return bounds

    @override
    def compute_attributions(self, table: Table) -> Attributions:
        raw_baseline, raw_attributions = self._compute_raw_attributions(table)
        baseline = self.family.apply_inverse_link(raw_baseline)
        if isinstance(self.family, Multinomial):
            attributions = raw_attributions @ self.family.contrasts.T
        else:
            # Replace the inverse link by its secant from the baseline to each row's raw score.
            raw_scores = raw_baseline + raw_attributions.sum(0)
            raw_changes = raw_scores - raw_baseline
            is_negligible = np.abs(raw_changes) < MIN_SECANT_WIDTH
            raw_changes = np.where(is_negligible, MIN_SECANT_WIDTH, raw_changes)
            score_changes = self.family.apply_inverse_link(raw_baseline + raw_changes) - baseline
            attributions = raw_attributions * score_changes / raw_changes
        attributions = rescale_attributions(attributions, self.predict_scores(table) - baseline[0])
        return baseline[0], dict(zip(self.encoder.column_names, attributions, strict=True))

    @override
    def compute_embedding(self, table: Table) -> np.ndarray:
        """Return the encoded features of `table`, (row_count, width), after soft clipping."""
        return compress_tails(self.encoder(table).values.T)

    @override
    def find_unknown_categories(self, table: Table) -> dict[str, np.ndarray]:
        encoder = self.encoder
        base_masks = self.base_model.find_unknown_categories(table) if self.base_model else {}
        masks = {}
        for name, buckets in zip(
            encoder.categorical_columns, encoder.vocabulary_buckets, strict=True
        ):
            column = table[name]
            is_in_vocabulary = np.isin(hash_categories(column, encoder.bucket_count), buckets)
            masks[name] = column.present_mask & ~is_in_vocabulary & base_masks.get(name, True)
        return masks

    @override
    def count_categories(self) -> dict[str, int]:
        encoder = self.encoder
        vocabularies = zip(encoder.categorical_columns, encoder.vocabulary_buckets, strict=True)
        # Bucket 0 is the missing value.
        return {name: int(np.count_nonzero(buckets)) for name, buckets in vocabularies}

    @override
    def compute_ranks(self, table: Table) -> dict[str, np.ndarray]:
        marginals = self.encoder.marginals
        values = table.to_numeric_matrix(self.encoder.numeric_columns)
        half_widths = RANK_TIE_HALF_WIDTH * self.encoder.scale
        lower_ranks = marginals.compute_ranks(values - half_widths)
        upper_ranks = marginals.compute_ranks(values + half_widths)
        ranks = (lower_ranks + upper_ranks) / 2
        ranks[:, marginals.zero_fractions == 1] = np.nan
        return dict(zip(self.encoder.numeric_columns, ranks.T, strict=True))

    def _convert_to_raw_scores(self, predictor: Predictor, scores: np.ndarray) -> np.ndarray:
        """Convert the `scores` of another `predictor` to raw scores under this model's link."""
        if self.family.is_classification:
            return self.family.apply_link(predictor.compute_probabilities(scores))
        return self.family.apply_link(scores[:, 0])

    def _compute_raw_attributions(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """Return a baseline and attributions for `table`, in raw score units.

        Their shapes are (1, output_count) and (column_count, row_count, output_count).
        """
        attributions = self._compute_base_attributions(table)
        for encoder_batch, inputs in self.encoder.iter_batches(table):
            for batch in make_batch_slices(len(inputs), FEATURE_MAP_BATCH_SIZE):
                batch_attributions = attributions[:, encoder_batch][:, batch]
                self._add_stage_attributions(batch_attributions, inputs.take_rows(batch))
        # The raw score minus the attributions is the same in every row, so one row determines it.
        # Summing over that row gives zeros if the table is empty.
        remainder = self.predict_raw(table.take_rows(slice(1))) - attributions[:, :1].sum(0)
        return remainder.sum(0, keepdims=True), attributions

    def _compute_base_attributions(self, table: Table) -> np.ndarray:
        """Return the base model's raw attributions, (column_count, row_count, output_count)."""
        base_model = self.base_model
        column_names = self.encoder.column_names
        attributions = np.zeros((len(column_names), table.row_count, self.family.output_count))
        if isinstance(base_model, StagedEnsemble):
            attributions += base_model._compute_raw_attributions(table)[1]
        elif base_model is not None:
            baseline, attribution_by_name = base_model.compute_attributions(table)
            single_column_scores = [
                self._convert_to_raw_scores(base_model, baseline + attribution_by_name[name])
                for name in column_names
            ]
            raw_baseline = self._convert_to_raw_scores(base_model, baseline[None])
            attributions += rescale_attributions(
                np.array(single_column_scores) - raw_baseline,
                self.predict_base_scores(table) - raw_baseline,
            )
        return attributions

    def _add_stage_attributions(self, attributions: np.ndarray, inputs: EncodedFeatures) -> None:
        """Add the contributions of the trees and feature maps for `inputs` to `attributions`.

        `attributions`, (column_count, row_count, output_count), is in raw score units and is
        modified in place. It is then blended with the attributions of each of `blended_trees`.
        """
        attributions += self.trees.compute_attributions(inputs.bins, self.family.output_count)
        for feature_map, weights in zip(self.feature_maps, self.weights, strict=True):
            attributions += feature_map.compute_attributions(inputs, weights, self.encoder)
        for trees in self.blended_trees:
            tree_attributions = trees.compute_attributions(inputs.bins, self.family)
            attributions += trees.blend_weight * (tree_attributions - attributions)


@dataclass(frozen=True)
class WeightedEnsemble(Predictor, tag="ensemble"):
    """A weighted mean of two models' probabilities or target values.

    `secondary_model` has the weight `blend_weight` (0 to 1). Averaging reduces the error where the
    models disagree. Intervals, embeddings, ranks and vocabularies come from `main_model` alone.
    """

    main_model: StagedEnsemble = field(metadata={"stored_name": "main"})
    secondary_model: StagedEnsemble = field(metadata={"stored_name": "other"})
    blend_weight: float = field(metadata={"stored_name": "share"})

    @override
    def predict_scores(self, table: Table) -> np.ndarray:
        return self._blend_scores(
            self.main_model.predict_scores(table), self.secondary_model.predict_scores(table)
        )

    @override
    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        return compute_softmax(scores)

    @override
    def compute_attributions(self, table: Table) -> Attributions:
        main_baseline, main_by_name = self.main_model.compute_attributions(table)
        secondary_baseline, secondary_by_name = self.secondary_model.compute_attributions(table)
        baseline = self._blend_scores(main_baseline, secondary_baseline)
        scores = self._blend_scores(
            main_baseline + sum(main_by_name.values()),
            secondary_baseline + sum(secondary_by_name.values()),
        )
        attributions = np.array(
            [
                attribution + self.blend_weight * (secondary_by_name[name] - attribution)
                for name, attribution in main_by_name.items()
            ]
        )
        if self.main_model.family.is_classification:
            attributions -= attributions.mean(-1, keepdims=True)
        attributions = rescale_attributions(attributions, scores - baseline)
        return baseline, dict(zip(main_by_name, attributions, strict=True))

    @override
    def predict_interval(self, scores: np.ndarray, level: float) -> np.ndarray | None:
        return self.main_model.predict_interval(scores, level)

    @override
    def compute_embedding(self, table: Table) -> np.ndarray:
        return self.main_model.compute_embedding(table)

    @override
    def find_unknown_categories(self, table: Table) -> dict[str, np.ndarray]:
        return self.main_model.find_unknown_categories(table)

    @override
    def count_categories(self) -> dict[str, int]:
        return self.main_model.count_categories()

    @override
    def compute_ranks(self, table: Table) -> dict[str, np.ndarray]:
        return self.main_model.compute_ranks(table)

    def _blend_scores(self, main_scores: np.ndarray, secondary_scores: np.ndarray) -> np.ndarray:
        """Return the weighted mean of two models' scores, with `blend_weight` on the secondary.

        `main_scores`, `secondary_scores` and the result have the same shape. For a classifier they
        are logits along the last axis: the probabilities are averaged, and the resulting logits are
        centred.
        """
        if not self.main_model.family.is_classification:
            return main_scores + self.blend_weight * (secondary_scores - main_scores)
        probabilities = (1 - self.blend_weight) * compute_softmax(main_scores)
        probabilities = probabilities + self.blend_weight * compute_softmax(secondary_scores)
        logits = np.log(probabilities + PROBABILITY_EPSILON)
        return logits - logits.mean(-1, keepdims=True)
