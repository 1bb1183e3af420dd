"""The hyperparameters of the private Newton solver."""

from dataclasses import dataclass

from .hessian import DEFAULT_HESSIAN_CONFIG, HessianConfig
from .posterior import DEFAULT_POSTERIOR_CONFIG, PosteriorConfig


@dataclass(frozen=True)
class NewtonConfig:
    """The hyperparameters of `PrivateNewtonSolver`."""

    hessian: HessianConfig = DEFAULT_HESSIAN_CONFIG
    posterior: PosteriorConfig = DEFAULT_POSTERIOR_CONFIG

    # Under heavy noise, the clip norm of a row's features, relative to a typical row's norm.
    feature_clip_scale: float = 0.7
    # Under heavy noise, the clip norm of a regression residual, relative to a large residual.
    regression_residual_clip_scale: float = 0.45
    # With more than two classes, a rare class's residual is clipped at this many typical residuals.
    multiclass_residual_clip_scale: float = 1.0
    # The clip norm of a squared residual, relative to the square of a large residual.
    squared_residual_clip_scale: float = 1.5
    # The clip norms above are widened by a multiplier: the fourth root of the signal-to-noise ratio
    # (SNR) per parameter times one of these scales. A numeric label is more informative than a
    # class, so it is clipped less.
    classification_snr_scale: float = 0.3
    regression_snr_scale: float = 1.0
    max_clip_multiplier: float = 6.0
    # Because numeric labels are more informative, regression uses this weaker hyperprior on each
    # feature type's variance.
    regression_type_hyperprior_weight: float = 0.5
    # The clip norm for the means of new features, relative to a typical row's norm, is this
    # multiple of the SNR, within the limits.
    centring_clip_scale: float = 0.005
    centring_clip_limits: tuple[float, float] = (1.5, 20)

    # The fraction of a step's gradient budget for the residual sum of squares (RSS), in regression.
    rss_budget_fraction: float = 0.05
    # The fractions of a step's Hessian budget for Hessian-vector products and for the line search.
    product_budget_fraction: float = 0.35
    line_search_budget_fraction: float = 0.1

    # The largest multiple of the Newton step that the line search accepts.
    max_step_size: float = 1.5
    # Without noise, iteration stops when a step gains less than either tolerance: the first in
    # twice the log-likelihood, and the second as a fraction of the residual variance.
    deviance_tolerance: float = 1.5
    relative_tolerance: float = 1e-3

    # The relative bias of the clipped RSS at a clip multiplier of 1.
    rss_clipping_bias: float = 0.15
    # The factor on the model's effective degrees of freedom in the dispersion estimate.
    dof_inflation: float = 1.5
    # The prior coefficient of variation of the dispersion, around its previous value.
    dispersion_prior_cv: float = 0.4


DEFAULT_NEWTON_CONFIG = NewtonConfig()
