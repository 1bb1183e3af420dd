"""A guest's model: Bayesian linear regression of the label owner's residuals on its own features.

The guest never receives the residuals, only their noisy products with its features. All of its
other releases are local: they go through a single-peer aggregator, and nothing is broadcast.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

import numpy as np

from ....models.numerics import compute_row_norms
from ....models.vertical import FeaturePartyScorer
from ....privacy.dp.aggregator import Aggregator
from ....privacy.dp.deferred_charges import DeferredCharges
from ....privacy.dp.secure_product import PrivateProductProtocol, get_product_noise_std
from ...auto.features.additive import (
    TAIL_Z_THRESHOLD,
    build_additive_features,
    build_linear_features,
)
from ...auto.features.feature_block import FeatureBlock, split_weights_by_feature_map
from ...auto.features.interactions import InteractionGenerator
from ...auto.glm.gradient_clipping import compute_clip_multiplier
from ...auto.glm.hessian import HessianPostprocessor, HessianQueryBuilder
from ...auto.glm.posterior import Posterior, Whitener
from ...peer import Peer, public_rng
from ..alignment import VerticalSetup
from ..score_exchange import MAX_COLUMN_TERM_SCORES, get_output_count
from .config import DEFAULT_VERTICAL_CONFIG, VerticalConfig
from .feature_party_design import (
    MAX_LINEAR_FEATURES,
    FeaturePartyDesign,
    FeaturePartySamples,
    SampleType,
    encode_samples,
)
from .quantisation import fit_codebook

# The number of column pairs that are multiplied, and the number of Fourier features.
INTERACTION_COUNT = 40
# The width to which the interaction features are padded. Their true number depends on the labels,
# and must be hidden from the dealer, which knows the noise in the products.
MAX_INTERACTION_FEATURES = 4 * INTERACTION_COUNT
# These keep the estimated and the synthetic scores' standard deviations positive.
MIN_SCORE_STD = 1e-9
MIN_SYNTHETIC_SCORE_STD = 1e-12


class FeaturePartyTrainer:
    """Fits a guest's scorer from secure products. It starts with additive features.

    Args:
        aggregator: Releases the guest's local sums, with noise if the run is private.
        samples: The guest's encoded rows.
        output_count: The number of residuals per row.
        rng: Draws random features. The draws need not be secret.
        config: The hyperparameters.

    Attributes:
        design: The design matrices.
        uninformative_columns: The names of the columns with no significant bin of values.
    """

    def __init__(
        self,
        aggregator: Aggregator,
        samples: FeaturePartySamples,
        output_count: int,
        rng: np.random.Generator,
        *,
        config: VerticalConfig = DEFAULT_VERTICAL_CONFIG,
    ) -> None:
        encoder = samples.encoder_fit.encoder
        self.design = FeaturePartyDesign(samples.encoded_features)
        self.uninformative_columns = samples.encoder_fit.uninformative_columns
        self._aggregator = aggregator
        self._samples = samples
        self._encoder = encoder
        self._output_count = output_count
        self._public_rng = rng
        self._config = config
        # Every product measures the gradient at zero weights, so `_posterior.weights` stays zero,
        # and the posterior mean is stored separately.
        self._posterior = Posterior(
            len(encoder.column_names),
            output_count,
            len(samples.encoded_features[SampleType.LABELLED]),
            config.feature_party.prior_signal_variance,
        )
        self._fitted_weights = self._posterior.weights
        self._input_indices = np.arange(min(encoder.width, MAX_LINEAR_FEATURES))
        self._add_feature_blocks(
            build_additive_features(encoder, self._input_indices, TAIL_Z_THRESHOLD, rng)
        )

    @classmethod
    async def from_peer(
        cls,
        peer: Peer,
        setup: VerticalSetup,
        deferred_charges: DeferredCharges,
        *,
        config: VerticalConfig = DEFAULT_VERTICAL_CONFIG,
    ) -> Self:
        """Return a trainer for the guest `peer`, after fitting its encoder. Nothing is sent.

        `setup` gives its matched rows, `deferred_charges` records the cost of its local releases,
        and `config` has the hyperparameters.
        """
        aggregator = deferred_charges.make_aggregator()
        rng = public_rng(peer.plan, f"guest {peer.links.peer_index}")
        samples = await encode_samples(peer, setup, aggregator, rng, config.budget)
        output_count = get_output_count(len(setup.schema.classes))
        return cls(aggregator, samples, output_count, rng, config=config)

    def add_interaction_features(self) -> None:
        """Add pairwise features, built from the fitted shape functions, and Fourier features."""
        shape_functions = self._compute_shape_functions()
        linear_features = build_linear_features(self._encoder, self._input_indices)
        with self._set_fitted_weights():
            generator = InteractionGenerator(
                self._encoder,
                self._samples.encoded_features[SampleType.SYNTHETIC],
                self._posterior.compute_column_relevance(),
                shape_functions,
                self._public_rng,
            )
            pair_block = generator.generate_pair_features(INTERACTION_COUNT)
            fourier_block = generator.generate_fourier_features(linear_features, INTERACTION_COUNT)
            self._add_feature_blocks([pair_block, fourier_block])

    async def run_round(
        self,
        product_protocol: PrivateProductProtocol,
        mu_squared: float,
        round_count: int,
        residual_std: float,
        padded_width: int,
    ) -> None:
        """Update the posterior from one secure product of the whitened features and the residuals.

        Args:
            product_protocol: Computes the product, together with the other peers.
            mu_squared: The budget of the product.
            round_count: The total number of rounds, among which the Hessian's budget is divided.
            residual_std: The standard deviation of the label owner's clipped residuals.
            padded_width: The width to which the features are padded with zeros.
        """
        posterior = self._posterior
        whitener = posterior.compute_whitener()
        features = self.design.matrices[SampleType.LABELLED] @ whitener.matrix.T
        feature_count = features.shape[1]
        clip_norm = self._choose_clip_norm(features, whitener, mu_squared)
        hessian_fraction = self._config.budget.hessian_fraction / round_count
        mean_clip_weight = await self._update_hessian(
            whitener, clip_norm, hessian_fraction * self._samples.unsupervised_mu_squared
        )

        factor = np.pad(features / clip_norm, {1: (0, padded_width - feature_count)})
        padded_product = await product_protocol.compute_product(factor, mu_squared)
        gradient_scale = clip_norm / mean_clip_weight / residual_std
        posterior.gradient_filter.observe_gradient(
            whitener.inverse,
            gradient_scale * padded_product[:feature_count],
            gradient_scale * get_product_noise_std(mu_squared),
        )
        for _ in range(self._config.feature_party.evidence_step_count):
            self._fitted_weights, _ = posterior.compute_newton_step()
            posterior.commit_priors()

    async def build_scorer(self, label_owner: int) -> tuple[FeaturePartyScorer, float]:
        """Return the scorer, which sends scores only to `label_owner`, and the mean leverage.

        Scores are in standard deviations of the residuals, and are quantised if the run is private.
        A labelled row's leverage is the weight of its own residual in its score.
        """
        posterior = self._posterior
        design = self.design
        # Row 0 is the intercept, which is omitted so that the scores are centred.
        weights = self._build_score_weights()[1:]
        mean_leverage = float(np.sum(posterior.influence[1:] * posterior.mean_hessian[1:]))
        scorer = FeaturePartyScorer(
            label_owner_index=label_owner,
            encoder=self._encoder,
            feature_maps=[block.feature_map for block in design.feature_blocks],
            weights=split_weights_by_feature_map(design.feature_blocks, weights),
            intercept=-design.feature_means @ weights,
            codebook=None,
        )
        if self._aggregator.is_private:
            scorer = replace(scorer, codebook=await self._fit_score_codebook(weights))
        return scorer, mean_leverage

    def _choose_clip_norm(
        self, whitened_features: np.ndarray, whitener: Whitener, mu_squared: float
    ) -> float:
        """Return the clip norm of a row of `whitened_features`. Without noise, none is clipped."""
        if not self._aggregator.is_private:
            return float(compute_row_norms(whitened_features).max())
        config = self._config.feature_party
        effective_dof = float(whitener.variances.sum())
        noise_multiplier = self._aggregator.get_noise_multiplier(mu_squared)
        signal_to_noise_ratio = self._posterior.label_count / noise_multiplier**2
        clip_multiplier = compute_clip_multiplier(
            config.snr_scale * signal_to_noise_ratio,
            effective_dof,
            self._output_count,
            config.max_clip_multiplier,
        )
        return float(config.feature_clip_scale * clip_multiplier * effective_dof**0.5)

    async def _update_hessian(
        self, whitener: Whitener, clip_norm: float, mu_squared: float
    ) -> float:
        """Update the posterior with a Gram matrix that is released at the cost `mu_squared`.

        Return the estimated mean of the factors by which clipping to `clip_norm` scales the rows.
        """
        aggregator = self._aggregator
        row_sample = self._samples.unsupervised_sample
        features = self.design.matrices[SampleType.UNSUPERVISED] @ whitener.matrix.T
        curvatures = np.ones(len(features))  # The squared loss has constant curvature.
        query_builder = HessianQueryBuilder(aggregator, row_sample, features, curvatures, clip_norm)
        queries = query_builder.build_hessian_queries(whitener.variances, mu_squared)
        totals = await aggregator.release_sums("curvature", queries)

        postprocessor = HessianPostprocessor(row_sample.noisy_total_count, aggregator.is_private)
        estimate = postprocessor.estimate_hessian(totals, aggregator.get_noise_stds(queries))
        self._posterior.observe_hessian(whitener, estimate)
        return postprocessor.mean_clip_weight

    def _build_score_weights(self) -> np.ndarray:
        """Return the weights of the scores that the guest sends, `(design.width, score_width)`.

        The total score comes first. With `disclosure=open` (no differential privacy), the most
        relevant columns' terms follow it.
        """
        weight_blocks = [self._fitted_weights]
        if not self._aggregator.is_private:
            with self._set_fitted_weights():
                ranked_columns = np.argsort(-self._posterior.compute_column_relevance())
            term_columns = ranked_columns[: MAX_COLUMN_TERM_SCORES // self._output_count]
            weight_blocks += [self._get_column_weights(column) for column in term_columns]
        return np.hstack(weight_blocks)

    async def _fit_score_codebook(self, weights: np.ndarray) -> np.ndarray:
        """Return the centroids to which scores are quantised, `(centroid_count, score_width)`.

        They are fitted by private k-means to the scores of the unsupervised sample. `weights`, of
        shape `(feature_count, score_width)`, maps the features, without the intercept, to scores.
        """
        scores = self.design.matrices[SampleType.UNSUPERVISED][:, 1:] @ weights
        synthetic_scores = self.design.matrices[SampleType.SYNTHETIC][:, 1:] @ weights
        # Rescale the synthetic scores to the variance that the released Gram matrix implies.
        score_variance = np.sum(weights * (self._posterior.mean_hessian[1:, 1:] @ weights))
        score_std = score_variance**0.5 + MIN_SCORE_STD
        synthetic_std = np.sqrt(synthetic_scores.var(axis=0).sum()) + MIN_SYNTHETIC_SCORE_STD
        synthetic_scores *= score_std / synthetic_std
        return await fit_codebook(
            self._aggregator,
            self._samples.unsupervised_sample,
            scores,
            synthetic_scores,
            self._config.budget.codebook_fraction * self._samples.unsupervised_mu_squared,
            config=self._config.codebook,
        )

    def _compute_shape_functions(self) -> np.ndarray:
        """Return each column's additive term on the synthetic rows, `(column_count, row_count)`.

        A term with several outputs is projected on its principal axis.
        """
        synthetic_matrix = self.design.matrices[SampleType.SYNTHETIC]
        column_count = len(self._encoder.column_names)
        shape_functions = np.zeros((column_count, len(synthetic_matrix)))
        for column in range(column_count):
            term = synthetic_matrix @ self._get_column_weights(column)
            principal_axis = np.linalg.eigh(term.T @ term)[1][:, -1]
            shape_functions[column] = term @ principal_axis
        return shape_functions

    def _add_feature_blocks(self, feature_blocks: list[FeatureBlock]) -> None:
        self.design.add_feature_blocks(feature_blocks)
        feature_types = np.hstack([block.feature_types for block in feature_blocks])
        group_ids = np.hstack([block.group_ids for block in feature_blocks])
        synthetic_matrix = self.design.matrices[SampleType.SYNTHETIC].astype(float)
        gram_estimate = synthetic_matrix.T @ synthetic_matrix / len(synthetic_matrix)
        self._posterior.add_features(feature_types, group_ids, gram_estimate)

    def _get_column_weights(self, column: int) -> np.ndarray:
        """Return the weights that compute the additive term of the input column `column`.

        They are a copy of the fitted weights, `(design.width, output_count)`, in which the rows of
        all features other than the additive features of `column` are 0.
        """
        return self._fitted_weights * (self._posterior.group_ids == column)[:, None]

    @contextmanager
    def _set_fitted_weights(self) -> Iterator[None]:
        """Set the posterior's weights to the fitted ones within the context, and then to zero."""
        self._posterior.weights = self._fitted_weights
        yield
        self._posterior.weights = 0 * self._posterior.weights
