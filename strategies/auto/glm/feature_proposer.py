"""Generates the features of each GLM stage at the leader, from released values only.

The leader is the peer that post-processes the totals over all peers and broadcasts the result. A
feature block is a feature map with the prior type and group of each of its features.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ....models.encoders import EncodedFeatures, FeatureEncoder
from ....models.families import Family
from ....models.feature_maps import InteractionFeatures
from ..features.additive import (
    LONG_TAIL_Z_THRESHOLD,
    TAIL_Z_THRESHOLD,
    build_additive_features,
    build_linear_features,
)
from ..features.config import FeaturesConfig
from ..features.feature_block import FeatureBlock
from ..features.interactions import InteractionGenerator
from ..features.pca import PrincipalComponents
from ..features.synthetic_data import generate_synthetic_features
from .newton_leader import NewtonLeader
from .newton_messages import SolverState


@dataclass(frozen=True)
class AnchorFit:
    """The released result of the anchors stage, which clusters the rows without using labels.

    Attributes:
        principal_components: The projection in which the rows were clustered.
        anchors: The cluster centres, of shape `(anchor_count, component_count)`.
        feature_block: The features derived from the components and the anchors.
    """

    principal_components: PrincipalComponents
    anchors: np.ndarray
    feature_block: FeatureBlock


@dataclass
class FeatureProposer:
    """Generates feature blocks, which are broadcast without noise. It must hold no private rows.

    Attributes:
        leader: The solver's post-processing state.
        encoder: The feature encoder.
        feature_indices: The indices of the encoded features that passed screening.
        anchor_fit: The result of the anchors stage, or None if that did not run.
        leader_rng: A generator of which only the leader's draws are used.
        config: The hyperparameters.
    """

    leader: NewtonLeader
    encoder: FeatureEncoder
    feature_indices: np.ndarray
    anchor_fit: AnchorFit | None
    leader_rng: np.random.Generator
    config: FeaturesConfig
    _synthetic_features: EncodedFeatures | None = field(default=None, init=False)

    def get_synthetic_features(self) -> EncodedFeatures:
        """Return encoded synthetic rows, drawn from released statistics and cached on first use."""
        if self._synthetic_features is None:
            components = self.anchor_fit.principal_components if self.anchor_fit else None
            anchors = self.anchor_fit.anchors if self.anchor_fit else None
            self._synthetic_features = generate_synthetic_features(
                self.encoder, self.leader_rng, components, anchors
            )
        return self._synthetic_features

    def generate_additive_features(self, family: Family) -> list[FeatureBlock]:
        """Return features that each depend on one column.

        The link function of `family` sets the z-score above which extreme values are compressed.
        """
        z_threshold = LONG_TAIL_Z_THRESHOLD if family.has_identity_link else TAIL_Z_THRESHOLD
        return build_additive_features(
            self.encoder,
            self.feature_indices,
            z_threshold,
            self.leader_rng,
            config=self.config.additive,
        )

    def generate_pair_features(
        self, state: SolverState, width: int, pair_count: int
    ) -> list[FeatureBlock]:
        """Return non-additive features, guided by the additive fit in `state`.

        They are up to `pair_count` products of two columns, random features whose number grows
        with `width`, and the k-means cluster features of `anchor_fit`, if there is one.
        """
        generator = self._make_interaction_generator(state)
        linear_features = build_linear_features(
            self.encoder, self.feature_indices, config=self.config.additive
        )
        blocks = [
            generator.generate_pair_features(width, pair_count),
            generator.generate_fourier_features(linear_features, width),
        ]
        if self.anchor_fit:
            blocks.append(self.anchor_fit.feature_block)
        return blocks

    def generate_triple_features(
        self, state: SolverState, fitted_blocks: Sequence[FeatureBlock], triple_count: int
    ) -> list[FeatureBlock]:
        """Return up to `triple_count` three-column interaction features.

        They extend the best two-column features in `fitted_blocks`, whose fit is `state`.
        """
        generator = self._make_interaction_generator(state)
        pair_block = next(
            block for block in fitted_blocks if isinstance(block.feature_map, InteractionFeatures)
        )
        posterior = self.leader.posterior
        pair_mask = np.isin(posterior.feature_types, pair_block.feature_types)
        pair_variances = posterior.compute_feature_variances()[pair_mask]
        return [generator.generate_triple_features(pair_block, pair_variances, triple_count)]

    def _make_interaction_generator(self, state: SolverState) -> InteractionGenerator:
        return InteractionGenerator(
            self.encoder,
            self.get_synthetic_features(),
            state.column_relevance,
            self.leader.compute_shape_functions(state.weights),
            self.leader_rng,
            config=self.config.interactions,
        )
