"""Bayesian split gains and leaf values for oblivious trees, computed from noisy histograms."""

from dataclasses import dataclass

import numpy as np

from .histograms import DIVISION_EPSILON

# The prior correlation between two leaves whose paths differ in one branch. It lets the main
# effect of a split be estimated from all rows.
LEAF_PRIOR_CORRELATION = 0.4
# These multiples of the Hessian's noise standard deviation are added to a noisy Hessian sum, to
# regularise a leaf value and a category's mean residual.
LEAF_HESSIAN_NOISE_MARGIN = 0.7
CATEGORY_HESSIAN_NOISE_MARGIN = 3
# A node's fraction of its Hessian sum left of a threshold is shrunk towards the pooled fraction of
# all nodes. This multiplies the Hessian's noise standard deviation in that shrinkage.
LEFT_FRACTION_NOISE_FACTOR = 4
# Keeps the Hessian of a node, and of a split, positive.
MIN_HESSIAN = 1e-3


@dataclass(frozen=True)
class GradientHistogram:
    """Noisy sums over the rows in each cell of a histogram.

    Attributes:
        gradient_sums: The sums of residuals (negative gradients), `(*cell_shape, output_count)`.
        hessian_sums: The sums of Hessians, of shape `cell_shape`.
        gradient_noise_std: The noise standard deviation of each entry of `gradient_sums`.
        hessian_noise_std: The noise standard deviation of each entry of `hessian_sums`.
    """

    gradient_sums: np.ndarray
    hessian_sums: np.ndarray
    gradient_noise_std: float
    hessian_noise_std: float


@dataclass(frozen=True)
class BayesianSplitCriterion:
    """A normal model of leaf values that accounts for both sampling variance and privacy noise.

    Attributes:
        leaf_prior_variance: The prior variance of a leaf value.
        dispersion: The variance of a residual.
    """

    leaf_prior_variance: float
    dispersion: float

    def compute_leaf_values(self, histogram: GradientHistogram) -> np.ndarray:
        """Return the posterior mean of each leaf value, of shape `(leaf_count, output_count)`.

        `histogram` has one cell per leaf. The bits of a leaf's index are the branches on its path.
        """
        noise_margin = LEAF_HESSIAN_NOISE_MARGIN * histogram.hessian_noise_std
        hessians = np.maximum(histogram.hessian_sums, 0) + noise_margin
        leaf_indices = np.arange(len(hessians))
        hamming_distances = np.bitwise_count(leaf_indices[:, None] ^ leaf_indices)
        prior_covariance = self.leaf_prior_variance * LEAF_PRIOR_CORRELATION**hamming_distances
        error_covariance = np.diag(
            hessians * self.dispersion + histogram.gradient_noise_std**2 + DIVISION_EPSILON
        )
        gradient_covariance = prior_covariance * np.outer(hessians, hessians) + error_covariance
        cross_covariance = prior_covariance * hessians
        return cross_covariance @ np.linalg.solve(gradient_covariance, histogram.gradient_sums)

    def order_categories(self, histogram: GradientHistogram) -> np.ndarray:
        """Return the categories' order along the first principal component of their residuals.

        The cells of `histogram` have shape `(node_count, category_count)`.
        """
        hessians = np.maximum(histogram.hessian_sums, 0)
        noise_margin = CATEGORY_HESSIAN_NOISE_MARGIN * histogram.hessian_noise_std
        penalised_hessians = hessians + noise_margin + self.dispersion / self.leaf_prior_variance
        means = histogram.gradient_sums / penalised_hessians[..., None]
        node_weights = np.sqrt(hessians.sum(1) + DIVISION_EPSILON)
        centred_means = (means - means.mean(1, keepdims=True)) * node_weights[:, None, None]
        category_vectors = centred_means.transpose(1, 0, 2).reshape(hessians.shape[1], -1)
        _, eigenvectors = np.linalg.eigh(category_vectors @ category_vectors.T)
        return np.argsort(eigenvectors[:, -1])

    def compute_split_gains(self, histogram: GradientHistogram) -> np.ndarray:
        """Return twice the log Bayes factor of splitting all nodes after each bin.

        The cells of `histogram` have shape `(column_count, node_count, bin_count)`, and the result
        has shape `(column_count, bin_count)`.
        """
        bin_count = histogram.hessian_sums.shape[-1]
        left_gradients = histogram.gradient_sums.cumsum(2)
        left_hessians = histogram.hessian_sums.cumsum(2)
        node_hessians = np.maximum(left_hessians[..., -1:], MIN_HESSIAN)
        left_fractions = _estimate_left_fractions(
            left_hessians, node_hessians, histogram.hessian_noise_std
        )
        # The gradient and Hessian with respect to the difference between the children's values.
        split_gradients = left_gradients - left_fractions[..., None] * left_gradients[:, :, -1:]
        split_hessians = node_hessians * left_fractions * (1 - left_fractions) + MIN_HESSIAN

        left_bin_counts = np.arange(1, bin_count + 1)
        noise_variances = histogram.gradient_noise_std**2 * (
            left_bin_counts * (1 - left_fractions) ** 2
            + (bin_count - left_bin_counts) * left_fractions**2
        )
        weights = split_hessians / (split_hessians * self.dispersion + noise_variances)
        return self._compute_context_tree_gains(
            split_gradients * weights[..., None], split_hessians * weights
        )

    def _compute_context_tree_gains(self, score: np.ndarray, information: np.ndarray) -> np.ndarray:
        """Return twice the log of the Bayes factor, averaged over the ways to pool nodes.

        A split's effect usually depends on few of the earlier branches, so pooling nodes reduces
        the noise (context-tree weighting: Willems, 1995). Axis 1 of the Fisher `score` and
        `information` is the node, and is removed.
        """
        if score.shape[1] == 1:
            return self._compute_log_bayes_factor(score, information)[:, 0]
        gains = self._compute_context_tree_gains(
            _stack_branches(score), _stack_branches(information)
        )
        left_gains, right_gains, pooled_gains = np.split(gains, 3)
        return 2 * np.logaddexp((left_gains + right_gains) / 2, pooled_gains / 2) - np.log(4)

    def _compute_log_bayes_factor(self, score: np.ndarray, information: np.ndarray) -> np.ndarray:
        """Return twice the log Bayes factor of a normally distributed effect against no effect."""
        squared_norms = np.einsum("...c,...c->...", score, score)
        posterior_precision = information + 1 / self.leaf_prior_variance
        complexity_penalty = score.shape[-1] * np.log1p(self.leaf_prior_variance * information)
        return squared_norms / posterior_precision - complexity_penalty


def _estimate_left_fractions(
    left_hessians: np.ndarray, node_hessians: np.ndarray, noise_std: float
) -> np.ndarray:
    """Return the fraction of each node's Hessian sum that is left of each threshold.

    A small node's fraction is dominated by noise, so it is shrunk towards that of all nodes.
    """
    bin_count = left_hessians.shape[-1]
    node_fractions = np.clip(left_hessians / node_hessians, 0, 1)
    pooled_fractions = np.clip(
        left_hessians.sum(1, keepdims=True) / node_hessians.sum(1, keepdims=True), 0, 1
    )
    variance_ratios = bin_count * (LEFT_FRACTION_NOISE_FACTOR * noise_std / node_hessians) ** 2
    return pooled_fractions + (node_fractions - pooled_fractions) / (1 + variance_ratios)


def _stack_branches(node_sums: np.ndarray) -> np.ndarray:
    """Stack, on axis 0, the latest split's left nodes, its right nodes, and their sums."""
    left_sums = node_sums[:, ::2]
    right_sums = node_sums[:, 1::2]
    return np.concatenate([left_sums, right_sums, left_sums + right_sums])
