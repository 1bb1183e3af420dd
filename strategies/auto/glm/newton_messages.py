"""The messages of the private Newton solver. The leader computes them, and all peers hold them."""

from dataclasses import dataclass, field

import numpy as np

from ..leader_messages import LeaderMessage, describe_array


@dataclass(frozen=True)
class SolverState(LeaderMessage):
    """The replicated state of the solver. Feature 0 is the intercept.

    Attributes:
        weights: The current weights.
        prior_variances: The prior variance of each feature's weights.
        column_relevance: Each input column's importance in the single-column terms. The values sum
            to 1.
        whitening_matrix: Maps a row's features to whitened coordinates.
        whitened_variances: The expected diagonal of the whitened Hessian per row.
        mean_curvature: The second derivative of the loss, averaged over rows.
        dispersion: The residual variance. It is 1 in classification.
    """

    weights: np.ndarray = field(metadata=describe_array("features", "outputs"))
    prior_variances: np.ndarray = field(metadata=describe_array("features"))
    column_relevance: np.ndarray = field(metadata=describe_array("columns"))
    whitening_matrix: np.ndarray = field(
        metadata=describe_array("features", "features", dtype=np.float32)
    )
    whitened_variances: np.ndarray = field(metadata=describe_array("features"))
    mean_curvature: float
    dispersion: float


@dataclass(frozen=True)
class StateAfterCentring(SolverState):
    """The state after features were added, with the estimated `new_feature_means`."""

    new_feature_means: np.ndarray = field(metadata=describe_array("new_features", dtype=np.float32))


@dataclass(frozen=True)
class StateAfterLineSearch(SolverState):
    """The state after a Newton step.

    Attributes:
        curvature_ratio: The true curvature along the step, divided by the Hessian's estimate.
        explained_variance: The residual variance that the step removed.
    """

    curvature_ratio: float
    explained_variance: float


@dataclass(frozen=True)
class FeatureProposal(LeaderMessage):
    """New features for the GLM, and their statistics on synthetic rows.

    Attributes:
        packed_blocks: The serialised list of `FeatureBlock`s.
        synthetic_means: The mean of each new feature.
        typical_norm: The root mean square norm of a row of centred new features.
    """

    packed_blocks: bytes
    synthetic_means: np.ndarray = field(metadata=describe_array("new_features", dtype=np.float32))
    typical_norm: float


@dataclass(frozen=True)
class NewtonStep(LeaderMessage):
    """A full Newton step, before the line search.

    Attributes:
        weight_update: The change from the current weights to the posterior mean.
        principal_direction: The main axis of `weight_update` over the outputs, scaled so that the
            estimated curvature along it is 1.
        squared_norm: The quadratic form of `weight_update` with the Hessian per row.
        likelihood_fraction: The fraction of the curvature along the step that is due to the
            likelihood. The rest is due to the prior.
    """

    weight_update: np.ndarray = field(metadata=describe_array("features", "outputs"))
    principal_direction: np.ndarray = field(metadata=describe_array("features"))
    squared_norm: float
    likelihood_fraction: float


@dataclass(frozen=True)
class NewtonStepWithGradient(NewtonStep):
    """A Newton step, and the released gradient from which it was computed.

    Attributes:
        gradient_sum: The noisy sum of the clipped, whitened gradients.
        attenuation: The factor by which clipping is estimated to have reduced that sum.
        noise_std: The standard deviation of the noise in `gradient_sum / attenuation`.
    """

    gradient_sum: np.ndarray = field(metadata=describe_array("features", "outputs"))
    attenuation: float
    noise_std: float


@dataclass(frozen=True)
class InfluenceMatrix(LeaderMessage):
    """The `matrix` that maps a change in the gradient to the change in the posterior mean."""

    matrix: np.ndarray = field(metadata=describe_array("features", "features", dtype=np.float32))
