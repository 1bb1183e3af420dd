"""Link functions and losses, as in a generalised linear model (McCullagh and Nelder, 1989).

In this module, `scores` are raw scores (the linear predictor), with shape
(row_count, output_count). `y`, (row_count,), holds class indices or values in the target's units.

A score of zero is the constant prediction. Scores are scaled so that at zero each output's
residual has a variance of about 1, and the second derivative of the loss is about 1.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, override

import numpy as np

from ..core.serialisation import Serialisable

# Under the log link, the variance is proportional to the mean to this power. It is between the
# Poisson (1) and gamma (2) distributions.
TWEEDIE_POWER = 1.5
# The mean of a few labels may be 0, so it is shrunk by this fraction towards the constant
# prediction before its logarithm is taken.
MEAN_SMOOTHING = 0.05
# Before a logarithm, a prediction is raised to at least this fraction of the constant prediction.
MIN_PREDICTION_RATIO = 1e-3
# The Tweedie link is infinite at `max_prediction`, so its input is clipped to this fraction of it.
MAX_PREDICTION_FRACTION = 0.999
# Bound on the absolute logarithm of a Tweedie prediction divided by the mean.
MAX_LOG_RATIO = 30
# Lower bound on a Tweedie prediction divided by the mean, in the variance function.
MIN_VARIANCE_RATIO = 0.02
# Bound on an absolute regression residual, in units of the family's `scale`.
MAX_RESIDUAL = 1e6


class Family(Serialisable, ABC):
    """The link function and log-likelihood of a target."""

    is_classification: ClassVar[bool] = False
    # Whether predictions are an affine function of the scores.
    has_identity_link: ClassVar[bool] = False

    @property
    def output_count(self) -> int:
        """The number of raw scores for each row."""
        return 1

    @abstractmethod
    def apply_inverse_link(self, scores: np.ndarray) -> np.ndarray:
        """Map `scores` to logits, (row_count, class_count), or target values, (row_count, 1)."""

    @abstractmethod
    def apply_link(self, predictions: np.ndarray) -> np.ndarray:
        """Return the raw scores, (row_count, output_count), that produce `predictions`.

        `predictions` are probabilities, (row_count, class_count), or target values, (row_count,).
        """

    @abstractmethod
    def compute_residuals(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the gradient of the log-likelihood of `y`, with the shape of `scores`."""

    @abstractmethod
    def compute_expected_residuals(self, scores: np.ndarray, true_scores: np.ndarray) -> np.ndarray:
        """Return the expectation of `compute_residuals(scores, y)`, with the shape of `scores`.

        The labels `y` are distributed as the raw scores `true_scores` predict.
        """

    @abstractmethod
    def compute_fisher_information(self, scores: np.ndarray) -> np.ndarray:
        """Return the Fisher information at `scores`, (row_count,). A row's outputs share it."""

    @abstractmethod
    def encode_targets(self, y: np.ndarray) -> np.ndarray:
        """Return `y` one-hot encoded, (row_count, class_count), or standardised, (row_count, 1)."""

    @abstractmethod
    def convert_means_to_scores(self, means: np.ndarray) -> np.ndarray:
        """Return the raw scores that predict `means`, which are averages of `encode_targets`."""

    def compute_derivatives(
        self, scores: np.ndarray, y: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the residuals of `y` and the Fisher information, both at `scores`."""
        return self.compute_residuals(scores, y), self.compute_fisher_information(scores)

    @abstractmethod
    def compute_squared_errors(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the squared error, (row_count,), of `scores` against `y`.

        It is normalised so that its mean is about 1 for the constant prediction.
        """


@dataclass(frozen=True)
class Multinomial(Family, tag="multinomial"):
    """Classification with a softmax link. `class_priors` has shape (class_count,).

    The private methods use class-major arrays, (class_count, row_count), because NumPy reductions
    are slow along a short last axis.
    """

    is_classification: ClassVar[bool] = True

    class_priors: np.ndarray = field(metadata={"stored_name": "shares"})

    @property
    @override
    def output_count(self) -> int:
        return len(self.class_priors) - 1

    @property
    def gini_impurity(self) -> float:
        """The Gini impurity of the priors, which is the constant prediction's Brier score."""
        return float(1 - self.class_priors @ self.class_priors)

    @cached_property
    def contrasts(self) -> np.ndarray:
        """The matrix, (class_count, output_count), that maps raw scores to logits.

        Output k contrasts class k with all later classes. These contrasts are uncorrelated.
        """
        class_count = len(self.class_priors)
        # Without a lower bound, a rare class would be scaled up and use most of the clip norm.
        min_prior = (1 - self.class_priors.max()) / self.output_count
        priors = np.maximum(self.class_priors, min_prior)
        priors = priors / priors.sum()
        later_priors = 1 - np.cumsum(priors)[:-1]
        # The standard deviation of each unscaled contrast, if the class is drawn from `priors`.
        norms = np.sqrt(priors[:-1] * later_priors * (priors[:-1] + later_priors))
        diagonal = np.eye(class_count, self.output_count) * later_priors
        below_diagonal = np.tri(class_count, self.output_count, -1) * priors[:-1]
        return (below_diagonal - diagonal) / norms

    @override
    def apply_inverse_link(self, scores: np.ndarray) -> np.ndarray:
        return np.log(self.class_priors) + scores @ self.contrasts.T

    @override
    def apply_link(self, predictions: np.ndarray) -> np.ndarray:
        probabilities = np.maximum(predictions, MIN_PREDICTION_RATIO * self.class_priors)
        logits = np.log(probabilities / self.class_priors)
        # The last basis vector absorbs the additive constant, which the softmax ignores.
        basis = np.column_stack([self.contrasts, np.ones(len(self.class_priors))])
        return np.linalg.solve(basis, logits.T).T[:, :-1]

    @override
    def compute_residuals(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        probabilities = self._compute_probabilities(scores)
        return self._project_onto_contrasts(_subtract_from_one_hot(y, probabilities))

    @override
    def compute_expected_residuals(self, scores: np.ndarray, true_scores: np.ndarray) -> np.ndarray:
        true_probabilities = self._compute_probabilities(true_scores)
        probabilities = self._compute_probabilities(scores)
        return self._project_onto_contrasts(true_probabilities - probabilities)

    @override
    def compute_fisher_information(self, scores: np.ndarray) -> np.ndarray:
        return self._compute_relative_variance(self._compute_probabilities(scores))

    @override
    def compute_derivatives(
        self, scores: np.ndarray, y: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        probabilities = self._compute_probabilities(scores)
        residuals = self._project_onto_contrasts(_subtract_from_one_hot(y, probabilities))
        return residuals, self._compute_relative_variance(probabilities)

    @override
    def compute_squared_errors(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        class_residuals = _subtract_from_one_hot(y, self._compute_probabilities(scores))
        return np.square(class_residuals).sum(0) / self.gini_impurity

    @override
    def encode_targets(self, y: np.ndarray) -> np.ndarray:
        return (y[:, None] == np.arange(len(self.class_priors))).astype(float)

    @override
    def convert_means_to_scores(self, means: np.ndarray) -> np.ndarray:
        return self.apply_link(means + MEAN_SMOOTHING * (self.class_priors - means))

    def _compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Return the softmax probabilities, (class_count, row_count), for the raw `scores`."""
        contrasts = self.contrasts.astype(np.result_type(scores, np.float32))
        logits = contrasts * scores.T if self.output_count == 1 else contrasts @ scores.T
        logits += np.log(self.class_priors, dtype=logits.dtype)[:, None]
        logits -= logits.max(0)
        probabilities = np.exp(logits, out=logits)
        probabilities /= probabilities.sum(0)
        return probabilities

    def _project_onto_contrasts(self, class_residuals: np.ndarray) -> np.ndarray:
        """Map class-major `class_residuals` to shape (row_count, output_count)."""
        return (self.contrasts.T.astype(class_residuals.dtype) @ class_residuals).T

    def _compute_relative_variance(self, probabilities: np.ndarray) -> np.ndarray:
        """Return each row's one-hot label variance, divided by its value under the priors.

        `probabilities` has shape (class_count, row_count), and the result (row_count,).
        """
        return (probabilities * (1 - probabilities)).sum(0) / self.gini_impurity


def _subtract_from_one_hot(y: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return one-hot `y` minus `probabilities`, both with shape (class_count, row_count)."""
    return (y == np.arange(len(probabilities))[:, None]) - probabilities


@dataclass(frozen=True)
class Gaussian(Family, tag="gaussian"):
    """Regression with the identity link. A prediction is `mean + scale * score`."""

    has_identity_link: ClassVar[bool] = True

    mean: float = field(metadata={"stored_name": "centre"})
    scale: float = field(metadata={"stored_name": "spread"})

    @override
    def apply_inverse_link(self, scores: np.ndarray) -> np.ndarray:
        return self.mean + self.scale * scores.astype(float)

    @override
    def apply_link(self, predictions: np.ndarray) -> np.ndarray:
        return (predictions[:, None] - self.mean) / self.scale

    @override
    def compute_residuals(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self._compute_standardised_errors(scores, y)

    @override
    def compute_expected_residuals(self, scores: np.ndarray, true_scores: np.ndarray) -> np.ndarray:
        return self.compute_residuals(scores, self.apply_inverse_link(true_scores)[:, 0])

    @override
    def compute_fisher_information(self, scores: np.ndarray) -> np.ndarray:
        return np.ones(len(scores))

    @override
    def compute_squared_errors(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self._compute_standardised_errors(scores, y)[:, 0] ** 2

    @override
    def encode_targets(self, y: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return (y[:, None] - self.mean) / self.scale

    @override
    def convert_means_to_scores(self, means: np.ndarray) -> np.ndarray:
        return means

    def compute_error_scales(self, scores: np.ndarray) -> np.ndarray:
        """Return the scale of each row's error, (row_count, 1), at `scores`, in target units."""
        return np.full((len(scores), 1), self.scale)

    def _compute_standardised_errors(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return `y` minus the predictions, (row_count, 1), in units of `scale`."""
        with np.errstate(over="ignore"):
            errors = (y[:, None] - self.apply_inverse_link(scores)) / self.scale
            return np.clip(errors, -MAX_RESIDUAL, MAX_RESIDUAL)


@dataclass(frozen=True)
class Tweedie(Gaussian, tag="tweedie"):
    """Regression with a log link, for non-negative targets that are skewed or mostly zero.

    Predictions saturate at `max_prediction`, so that they are bounded for any input. The base
    class only supplies the code that all regressions share: the distribution is not Gaussian.
    """

    has_identity_link: ClassVar[bool] = False

    max_prediction: float = field(metadata={"stored_name": "ceiling"})

    @override
    def apply_inverse_link(self, scores: np.ndarray) -> np.ndarray:
        log_ratios = scores.astype(float) * (self.scale / self.mean)
        ratios = np.exp(np.clip(log_ratios, -MAX_LOG_RATIO, MAX_LOG_RATIO))
        # A smooth cap: about `mean * ratios` when that is small, and at most `max_prediction`.
        return self.mean * ratios / np.hypot(1, ratios * self.mean / self.max_prediction)

    @override
    def apply_link(self, predictions: np.ndarray) -> np.ndarray:
        values = np.clip(
            predictions[:, None],
            MIN_PREDICTION_RATIO * self.mean,
            MAX_PREDICTION_FRACTION * self.max_prediction,
        )
        # Invert the smooth cap of `apply_inverse_link`.
        ratios = values / self.mean / np.sqrt(1 - (values / self.max_prediction) ** 2)
        return np.log(ratios) * self.mean / self.scale

    @override
    def compute_residuals(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        errors = self._compute_standardised_errors(scores, y)
        return errors * self._compute_ratios_to_mean(scores) ** (1 - TWEEDIE_POWER)

    @override
    def compute_fisher_information(self, scores: np.ndarray) -> np.ndarray:
        return self._compute_ratios_to_mean(scores)[:, 0] ** (2 - TWEEDIE_POWER)

    @override
    def compute_error_scales(self, scores: np.ndarray) -> np.ndarray:
        return self.scale * self._compute_ratios_to_mean(scores) ** (TWEEDIE_POWER / 2)

    @override
    def convert_means_to_scores(self, means: np.ndarray) -> np.ndarray:
        smoothed_offsets = (1 - MEAN_SMOOTHING) * self.scale * means[:, 0].astype(float)
        return self.apply_link(self.mean + smoothed_offsets)

    def _compute_ratios_to_mean(self, scores: np.ndarray) -> np.ndarray:
        """Return the predictions, (row_count, 1), divided by `mean` and bounded away from 0."""
        return np.maximum(self.apply_inverse_link(scores) / self.mean, MIN_VARIANCE_RATIO)
