"""The hyperparameters with which the distributions of numeric columns are estimated."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DistributionConfig:
    """The hyperparameters of `estimate_distributions`.

    A z-threshold is a bin count, in standard deviations of the noise. A refinement is a further
    histogram, whose bins have equal probability under the current estimate of the quantiles.
    """

    # The fraction of the budget for the log-scale histogram.
    log_histogram_budget_fraction: float = 0.45
    # The largest fraction of the remaining budget for one refinement.
    refinement_budget_fraction: float = 0.6

    # A bin is considered occupied above these counts: any bin, a bin far from the fullest one, a
    # bin in which values are expected, and a bin adjacent to an occupied one.
    occupied_bin_z_threshold: float = 4.2
    isolated_bin_z_threshold: float = 5.5
    expected_bin_z_threshold: float = 2.5
    adjacent_bin_z_threshold: float = 1.0
    # A bin is far from the fullest one beyond this distance, in bins.
    isolated_bin_distance: int = 3
    # The number of adjacent bins by which an occupied range can grow in each direction.
    max_dilation_count: int = 4
    # A column has both signs if the mirror images of its occupied bins together exceed this count.
    opposite_sign_z_threshold: float = 2.5
    # If no bin is significant, a bin's z-score is reduced by 1 per this many bins from a typical
    # magnitude, and by the penalty if its values are negative.
    magnitude_prior_width: float = 8
    negative_value_penalty: float = 1

    # A column is refined again while one bin holds over this fraction of its values. That is
    # typical of dates, whose range is narrow relative to their magnitude.
    crowded_bin_fraction: float = 0.5
    max_refinement_count: int = 6
    # A refinement has as many bins as can each hold this count, but at least the minimum.
    refinement_bin_z_threshold: float = 3
    min_refinement_bin_count: int = 6
    # The count in each tail that is attributed to noise, and trimmed when moments are computed.
    trimmed_tail_z_threshold: float = 3


DEFAULT_DISTRIBUTION_CONFIG = DistributionConfig()
