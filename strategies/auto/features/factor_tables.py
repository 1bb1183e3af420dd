"""Factors of interaction features. A factor is a lookup table with one value per bin of a column.

Every table, and every array of bin frequencies, has shape `(BIN_COUNT,)`.
"""

import numpy as np

from ....models.encoders import BIN_COUNT

# A standardised factor is clipped to this z-score, or a rare value would give outlying products.
MAX_FACTOR_Z_SCORE = 3.0
# The width of a soft threshold's transition, in bins.
THRESHOLD_WIDTH = 3.0
# A threshold's quantile level is the minimum, plus the range times a draw from a symmetric beta
# distribution with this shape parameter. A shape below 1 favours both tails.
MIN_THRESHOLD_LEVEL = 0.03
THRESHOLD_LEVEL_RANGE = 0.94
THRESHOLD_BETA_SHAPE = 0.7
# If the chosen bin's cumulative frequency reaches this, the threshold is below the bin, not above.
MAX_CUMULATIVE_FREQUENCY = 0.98
DIVISION_EPSILON = 1e-9


def tabulate_bin_means(
    bins: np.ndarray, values: np.ndarray, bin_frequencies: np.ndarray, is_numeric: bool
) -> np.ndarray:
    """Return the mean of `values` in each bin. `bins` and `values` have shape `(row_count,)`.

    A bin whose entry in `bin_frequencies` is 0 is interpolated if `is_numeric`, and is otherwise 0.
    """
    sums = np.bincount(bins, values, BIN_COUNT)
    means = sums / (len(bins) * bin_frequencies + DIVISION_EPSILON)
    if not is_numeric:
        return means
    occupied_bins = np.flatnonzero(bin_frequencies)
    return np.interp(np.arange(BIN_COUNT), occupied_bins, means[occupied_bins])


def standardise_factor(table: np.ndarray, bin_frequencies: np.ndarray) -> np.ndarray:
    """Return clipped z-scores of the per-bin values `table`, centred under `bin_frequencies`."""
    centred = table - bin_frequencies @ table
    std = np.sqrt(bin_frequencies @ centred**2) + DIVISION_EPSILON
    z_scores = np.clip(centred / std, -MAX_FACTOR_Z_SCORE, MAX_FACTOR_Z_SCORE)
    return z_scores - bin_frequencies @ z_scores


def compute_rank_residual(factor: np.ndarray, bin_frequencies: np.ndarray) -> np.ndarray:
    """Return the part of a numeric column's standardised rank that is orthogonal to `factor`.

    `factor` and the result are lookup tables with one value per bin of the column. Inner products
    are weighted by `bin_frequencies`.
    """
    # The last bin holds missing values, which get the median rank.
    bin_ranks = np.append(np.arange(BIN_COUNT - 1), BIN_COUNT // 2)
    rank_factor = standardise_factor(bin_ranks, bin_frequencies)
    covariance = bin_frequencies @ (factor * rank_factor)
    variance = bin_frequencies @ factor**2 + DIVISION_EPSILON
    return rank_factor - factor * covariance / variance


def draw_soft_threshold(bin_frequencies: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw from `rng` a sigmoid between 0 and 2, at a random quantile of `bin_frequencies`."""
    cumulative_frequencies = bin_frequencies.cumsum()
    beta_draw = rng.beta(THRESHOLD_BETA_SHAPE, THRESHOLD_BETA_SHAPE)
    level = MIN_THRESHOLD_LEVEL + THRESHOLD_LEVEL_RANGE * beta_draw
    bin_index = int(np.searchsorted(cumulative_frequencies, level))
    if cumulative_frequencies[bin_index] < MAX_CUMULATIVE_FREQUENCY:
        threshold = bin_index + 0.5
    else:
        threshold = bin_index - 0.5
    sign = rng.choice([-1, 1])
    table = 1 + np.tanh((np.arange(BIN_COUNT) - threshold) / THRESHOLD_WIDTH * sign)
    # The last bin holds missing values, which get the frequency-weighted sum of the other bins.
    table[-1] = bin_frequencies[:-1] @ table[:-1]
    return table


def draw_category_subset(rng: np.random.Generator) -> np.ndarray:
    """Draw from `rng` a table that is 2 on a random subset of the categories, and 0 elsewhere."""
    table = rng.choice([0.0, 2.0], BIN_COUNT)
    # Always separate the two most frequent categories, which are in bins 1 and 2.
    table[2] = 2 - table[1]
    return table
