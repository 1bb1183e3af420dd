"""Gradient boosting (Friedman, 2001) from noisy histograms: the side that holds the rows.

The trees are oblivious, as in CatBoost: all nodes of a level use the same split. Each tree reuses
the latest splits of the previous tree and adds one. A single aggregation therefore gives both the
leaf values of the current tree and the new split of the next.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from ....models.encoders import BIN_COUNT
from ....models.families import Multinomial
from ....models.numerics import compute_row_norms, make_batch_slices
from ....models.trees import ObliviousTrees, advance_node_indices, apply_lookup_table
from ....privacy.dp.aggregator import Aggregator
from ....privacy.dp.queries import BinnedSums
from ..leader_messages import broadcast_leader_message
from ..preprocessing.target import TargetSummary
from .binned_sample import BinnedSample
from .histograms import STEP_NAME, release_histograms
from .oblivious_config import DEFAULT_OBLIVIOUS_TREE_CONFIG, ObliviousTreeConfig
from .oblivious_grower import (
    ColumnSampler,
    HistogramLayout,
    ObliviousTreeGrower,
    RoundUpdate,
    SplitCandidates,
    StatisticScales,
)
from .split_criterion import BayesianSplitCriterion

# Rows per batch when computing derivatives, so that a batch stays in the processor's cache.
BATCH_SIZE = 2**14


@dataclass
class ObliviousTreeBooster:
    """Holds this peer's rows, builds each round's histogram query, and applies the update.

    Attributes:
        aggregator: Sums the histograms over the peers.
        sample: The local training rows.
        target: The family, and the scale of a large residual.
        dispersion: The residual variance.
        unit_score_variance: The variance of a score that changes a logit or a residual by 1.
        scores: The rows' scores, `(row_count, output_count)`. `fit_trees` adds the trees to them.
        config: The hyperparameters.
    """

    aggregator: Aggregator
    sample: BinnedSample
    target: TargetSummary
    dispersion: float
    unit_score_variance: float
    scores: np.ndarray
    config: ObliviousTreeConfig = DEFAULT_OBLIVIOUS_TREE_CONFIG

    async def fit_trees(
        self,
        feature_sampling_weights: np.ndarray,
        mu_squared_budget: float,
        leader_rng: np.random.Generator,
    ) -> ObliviousTrees:
        """Return trees that are fitted to the residuals of `scores`, and update `scores`.

        Args:
            feature_sampling_weights: Each column's initial weight in the sampling of candidates.
            mu_squared_budget: The budget, which is divided equally among the rounds.
            leader_rng: Draws the split candidates. Only the leader uses it.
        """
        sizes = self.config.compute_sizes(
            self._compute_signal_to_noise_ratio(mu_squared_budget), len(self.sample.bins)
        )
        scales = self._compute_statistic_scales()
        column_sampler = ColumnSampler(
            self.sample.encoder, feature_sampling_weights, sizes, self.config, leader_rng
        )
        prior_variance = self.config.leaf_prior_variance * self.unit_score_variance
        criterion = BayesianSplitCriterion(prior_variance, self.dispersion)
        grower = ObliviousTreeGrower(column_sampler, criterion, scales, self.config)
        candidates = await broadcast_leader_message(
            self.aggregator,
            STEP_NAME,
            column_sampler.sample_candidates,
            SplitCandidates.make_format(candidate=sizes.candidate_feature_count, bin=BIN_COUNT),
        )

        self.scores = self.scores.astype(np.float32)
        # Each bit records a row's branch at one recent split. Bit 0 is the latest split.
        node_indices = np.zeros(len(self.sample.y), np.uint8)
        # The first round only selects a split, and the last round only fits leaf values.
        round_count = sizes.tree_count + 1
        updates = []
        for round_index in range(round_count):
            layout = HistogramLayout(
                candidates,
                leaf_count=2 ** min(round_index, sizes.max_depth),
                node_count=2 ** min(round_index, sizes.max_depth - 1),
            )
            statistic = self._build_histograms(layout, node_indices, scales)
            update = await self._run_round(
                grower, layout, statistic, mu_squared_budget / round_count
            )
            if round_index > 0:
                leaf_indices = node_indices & (layout.leaf_count - 1)
                self.scores += update.leaf_values.take(leaf_indices, axis=0, mode="wrap")
            node_indices = advance_node_indices(
                node_indices, self.sample.bins[update.split_column], update.right_bin_mask
            )
            candidates = SplitCandidates(update.columns, update.bin_groups)
            updates.append(update)
        return ObliviousTrees(
            split_columns=np.array([update.split_column for update in updates[:-1]], int),
            right_bin_masks=np.array([update.right_bin_mask for update in updates[:-1]], bool),
            leaf_values=[update.leaf_values for update in updates[1:]],
        )

    async def _run_round(
        self,
        grower: ObliviousTreeGrower,
        layout: HistogramLayout,
        statistic: BinnedSums,
        mu_squared: float,
    ) -> RoundUpdate:
        """Release `statistic` at the budget `mu_squared`, and return the leader's update."""
        message_format = RoundUpdate.make_format(
            candidate=len(layout.candidates.columns),
            bin=BIN_COUNT,
            leaf=layout.leaf_count,
            output=self.target.family.output_count,
        )
        return await release_histograms(
            self.aggregator,
            self.sample.row_sample,
            statistic,
            partial(grower.compute_round_update, layout),
            message_format,
            mu_squared=mu_squared,
        )

    def _build_histograms(
        self, layout: HistogramLayout, node_indices: np.ndarray, scales: StatisticScales
    ) -> BinnedSums:
        """Return the statistic that sums the rows' residuals and Hessians into histograms.

        `layout` defines the histograms. The low bits of `node_indices`, of shape `(row_count,)`,
        give each row's node and leaf. `scales` normalises the summed values.
        """
        candidates = layout.candidates
        parent_indices = (node_indices & (layout.node_count - 1)).astype(np.int16)
        node_offsets = parent_indices * np.int16(layout.group_count)
        cell_indices = np.empty((len(candidates.columns) + 1, len(self.sample.y)), np.int16)
        for index, column in enumerate(candidates.columns):
            groups = apply_lookup_table(candidates.bin_groups[index], self.sample.bins[column])
            np.add(groups, node_offsets, out=cell_indices[index])
        cell_indices[-1] = node_indices & (layout.leaf_count - 1)

        row_statistics = self._compute_row_statistics(scales)
        clip_norm = math.hypot(1, self.config.hessian_weight)
        return BinnedSums(cell_indices.T, layout.cell_count, row_statistics, clip_norm)

    def _compute_row_statistics(self, scales: StatisticScales) -> np.ndarray:
        """Return each row's residuals and Hessian, of shape `(row_count, output_count + 1)`.

        The residuals are scaled to a norm of at most 1, and the Hessian to `hessian_weight`.
        """
        family = self.target.family
        statistics = np.empty((len(self.sample.y), family.output_count + 1), np.float32, order="F")
        for batch in make_batch_slices(len(self.sample.y), BATCH_SIZE):
            residuals, hessians = family.compute_derivatives(
                self.scores[batch], self.sample.y[batch]
            )
            divisors = np.maximum(compute_row_norms(residuals), scales.residual_clip_norm)
            statistics[batch, :-1] = residuals / divisors[:, None]
            relative_hessians = np.minimum(hessians / scales.max_hessian, 1)
            statistics[batch, -1] = self.config.hessian_weight * relative_hessians
        return statistics

    def _compute_signal_to_noise_ratio(self, mu_squared: float) -> float:
        noise_multiplier = self.aggregator.get_noise_multiplier(mu_squared)
        return (
            self.sample.row_sample.noisy_total_count / noise_multiplier / self.target.residual_scale
        )

    def _compute_statistic_scales(self) -> StatisticScales:
        family = self.target.family
        max_hessian = self.config.max_hessian
        if isinstance(family, Multinomial):
            # The Hessian is largest when all classes are equally probable.
            max_gini_impurity = 1 - 1 / len(family.class_priors)
            max_hessian = min(max_hessian, max_gini_impurity / family.gini_impurity)
        residual_clip_norm = self.target.residual_scale * math.sqrt(self.dispersion)
        return StatisticScales(residual_clip_norm, max_hessian)
