"""The label owner's model, which predicts from its own columns and the guests' scores.

It is fitted without noise and never leaves the label owner.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ....datasets.joining import deduplicate_column_names
from ....datasets.table import ColumnType, Table
from ....models.ensemble import StagedEnsemble
from ....models.vertical import (
    FeaturePartyInfo,
    LabelOwnerShard,
    LinearInitialPredictor,
    ScoresByParty,
)
from ....privacy.dp.aggregator import make_local_aggregator
from ....privacy.dp.deferred_charges import DeferredCharges
from ...auto.config import DEFAULT_LEARNER_CONFIG
from ...auto.personalisation import ALWAYS_EXCLUDED_STAGES
from ...auto.pipeline import AutoLearner, fit_local_model
from ...auto.stage import Stage
from ...peer import Peer
from ..alignment import VerticalSetup
from ..score_exchange import get_output_count
from .config import DEFAULT_VERTICAL_CONFIG, LabelOwnerConfig, VerticalConfig
from .residuals import ClippedResiduals, compute_clipped_residuals, fit_constant_model

# In least squares, singular values below this fraction of the largest are treated as 0.
LEAST_SQUARES_RCOND = 1e-6
# These prevent division by zero if scores are constant.
MIN_SCORE_VARIANCE = 1e-12
MIN_COLUMN_SCALE = 1e-300


@dataclass(frozen=True)
class LabelOwnerTrainer:
    """Holds the label owner's residuals during the secure products, and then fits its shard.

    Attributes:
        peer: The label owner.
        setup: Its schema, labels and training rows.
        residuals: Its operand in the secure matrix products with the guests' features.
        local_model: With `disclosure=open` (no differential privacy), the noise-free model of its
            own columns, from which the residuals were computed. None in a private run, where the
            residuals must not depend on that model.
        config: The hyperparameters.
    """

    peer: Peer
    setup: VerticalSetup
    residuals: ClippedResiduals
    local_model: StagedEnsemble | None
    config: LabelOwnerConfig

    @classmethod
    async def from_peer(
        cls,
        peer: Peer,
        setup: VerticalSetup,
        deferred_charges: DeferredCharges,
        *,
        config: VerticalConfig = DEFAULT_VERTICAL_CONFIG,
    ) -> Self:
        """Return a trainer for the label owner `peer`, with its residuals. Nothing is sent.

        `setup` gives its labels, `deferred_charges` records the cost of its local releases, and
        `config` has the hyperparameters.
        """
        local_model = None if peer.plan.is_private else await _fit_noise_free_model(peer, setup)
        if setup.padded_row_counts:
            residuals = await compute_clipped_residuals(
                peer, setup, deferred_charges, local_model, config
            )
        else:  # No guest takes part in the products, so no budget is spent.
            output_count = get_output_count(len(setup.schema.classes))
            residuals = ClippedResiduals(np.zeros((peer.data.row_count, output_count)), 1.0)
        return cls(peer, setup, residuals, local_model, config.label_owner)

    async def fit_shard(
        self, run_id: bytes, scores_by_party: ScoresByParty, leverage_by_party: Mapping[int, float]
    ) -> LabelOwnerShard:
        """Return the label owner's model shard. Nothing is sent, so no noise is added.

        Args:
            run_id: The ID of this training run.
            scores_by_party: The guests' scores for all of the label owner's rows.
            leverage_by_party: Each guest's mean leverage: the weight of a labelled row's own
                residual in its score.
        """
        local_model = self.local_model
        if local_model is None:
            local_model = await _fit_noise_free_model(self.peer, self.setup)
        shard = LabelOwnerShard(
            peer_index=self.peer.links.peer_index,
            run_id=run_id,
            feature_map=None,
            head=None,
            is_complete=True,
            local_model=local_model,
            federated_model=local_model,
            shrinkage_weight=0,
            feature_parties={},
        )
        if not scores_by_party:
            return shard

        # Append the guests' scores to the labelled rows, and impute those that are missing.
        row_indices = self.setup.alignment.row_indices
        labelled_rows = row_indices[~np.isnan(self.setup.y[row_indices])]
        table = self.peer.data.features.take_rows(labelled_rows)
        y = self.setup.y[labelled_rows]
        party_scores = {guest: scores[labelled_rows] for guest, scores in scores_by_party.items()}
        local_scores = local_model.predict_scores(table)
        shard = replace(shard, feature_parties=self._build_party_infos(party_scores, local_scores))
        table = shard.append_party_scores(table, party_scores)
        table = shard.impute_party_scores(table, local_scores)

        # The guests' scores were fitted to these labels, so they are optimistic on these rows. The
        # bias is added to the base predictor during training only, so that it is not learned.
        residuals = self.residuals.values[labelled_rows] / self.residuals.std
        score_conversion = self._fit_score_conversion(local_model, table, y, residuals)
        weights, optimism_bias = self._compute_initial_weights(
            party_scores, leverage_by_party, residuals, score_conversion
        )
        score_columns = tuple(
            name for party in shard.feature_parties.values() for name in party.score_columns
        )
        base_predictor = LinearInitialPredictor(local_model.family, score_columns, weights)
        biased_predictor = replace(base_predictor, weights=weights + optimism_bias)
        federated_model = await self._fit_federated_model(table, y, biased_predictor)

        local_weight = self.config.local_weight_scale / len(y) ** 0.5
        return replace(
            shard,
            federated_model=replace(federated_model, base_model=base_predictor),
            shrinkage_weight=1 - min(local_weight, self.config.max_local_weight),
        )

    def _build_party_infos(
        self, scores_by_party: ScoresByParty, local_scores: np.ndarray
    ) -> dict[int, FeaturePartyInfo]:
        """Name each guest's score columns, and fit the weights that impute its missing scores.

        `local_scores` are the local model's scores for the rows of `scores_by_party`.
        """
        design_matrix = np.column_stack([local_scores, np.ones(len(local_scores))])
        column_scales = np.abs(design_matrix).max(axis=0) + MIN_COLUMN_SCALE
        used_names = list(self.setup.schema.columns)
        party_infos = {}
        for guest, scores in scores_by_party.items():
            guest_name = self.peer.links.topology.peer_names[guest]
            names = [f"{guest_name}'s score"]
            names += [f"{guest_name}'s score {number}" for number in range(2, scores.shape[1] + 1)]
            _, unique_names = deduplicate_column_names([used_names, names])
            score_columns = tuple(unique_names.values())
            used_names += score_columns

            scored_mask = ~np.isnan(scores[:, 0])
            scaled_weights = _solve_least_squares(
                design_matrix[scored_mask] / column_scales, scores[scored_mask]
            )
            imputation_weights = scaled_weights / column_scales[:, None]
            party_infos[guest] = FeaturePartyInfo(guest_name, score_columns, imputation_weights)
        return party_infos

    def _fit_score_conversion(
        self, local_model: StagedEnsemble, table: Table, y: np.ndarray, residuals: np.ndarray
    ) -> np.ndarray:
        """Return the matrix that converts a guest's scores to raw scores of `local_model`.

        The guest's scores have the units of `residuals`, the standardised clipped residuals of the
        rows of `table`, whose labels are `y`. The matrix has shape `(output_count, output_count)`.
        """
        family = local_model.family
        raw_scores = local_model.predict_raw(table)
        conversion = _solve_least_squares(residuals, family.compute_residuals(raw_scores, y))
        mean_curvature = family.compute_fisher_information(raw_scores).mean()
        return conversion / max(mean_curvature, self.config.min_curvature)

    def _compute_initial_weights(
        self,
        scores_by_party: ScoresByParty,
        leverage_by_party: Mapping[int, float],
        residuals: np.ndarray,
        score_conversion: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return initial linear weights on the feature parties' scores, and their optimism bias.

        The bias arises because those scores were fitted to the same labelled rows. Both arrays have
        shape `(score_column_count, output_count)`. Only a party's total scores, which are its first
        `output_count` columns, have non-zero weights.
        """
        output_count = residuals.shape[1]
        residual_variance = residuals.var(axis=0).sum()
        weights = []
        optimism_biases = []
        for guest, scores in scores_by_party.items():
            guest_weights = np.eye(scores.shape[1], output_count) @ score_conversion
            score_variance = np.nanvar(scores[:, :output_count], axis=0).sum() + MIN_SCORE_VARIANCE
            relative_bias = leverage_by_party[guest] * residual_variance / score_variance
            relative_bias = min(relative_bias, self.config.max_optimism_bias)
            weights.append(guest_weights / len(scores_by_party) ** 0.5)
            optimism_biases.append(guest_weights * relative_bias)
        return np.vstack(weights), np.vstack(optimism_biases)

    async def _fit_federated_model(
        self, table: Table, y: np.ndarray, base_predictor: LinearInitialPredictor
    ) -> StagedEnsemble:
        """Fit the residuals of `base_predictor` on `table`, which includes other peers' scores."""
        score_types: dict[str, ColumnType] = dict.fromkeys(base_predictor.score_columns, "number")
        schema = replace(self.setup.schema, columns=self.setup.schema.columns | score_types)
        learner_config = DEFAULT_LEARNER_CONFIG
        if not self.peer.plan.is_private:
            learner_config = replace(
                learner_config, residual_signal_fraction=self.config.open_residual_signal_fraction
            )
        learner = AutoLearner(
            make_local_aggregator(),
            np.random.default_rng(0),
            base_predictor=base_predictor,
            excluded_stages=ALWAYS_EXCLUDED_STAGES,
            config=learner_config,
        )
        result = await learner.fit_model(table, y, schema)
        return result.predictor


async def _fit_noise_free_model(peer: Peer, setup: VerticalSetup) -> StagedEnsemble:
    """Return the label owner's model of its own columns, or a constant if it has none."""
    row_indices = setup.alignment.row_indices
    y = setup.y[row_indices]
    if not setup.schema.columns:
        return await fit_constant_model(make_local_aggregator(), y, setup.schema, math.inf)
    # The model's scores on its own training rows are used, and a forest would memorise those.
    table = peer.data.features.take_rows(row_indices)
    return fit_local_model(table, y, setup.schema, excluded_stages={Stage.RANDOM_FOREST}).predictor


def _solve_least_squares(design_matrix: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(design_matrix, targets, rcond=LEAST_SQUARES_RCOND)[0]
