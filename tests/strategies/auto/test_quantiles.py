"""The estimated distributions of numeric columns, without noise, compared with NumPy."""

import asyncio
import math

import numpy as np
import pytest

from peerfit.privacy.dp.aggregator import make_local_aggregator
from peerfit.privacy.dp.sampling import RowSample
from peerfit.strategies.auto.preprocessing.distribution_config import DEFAULT_DISTRIBUTION_CONFIG
from peerfit.strategies.auto.preprocessing.quantiles import estimate_distributions

ROW_COUNT = 5000
# The spacing of the 65 estimated quantiles, which is the resolution of the estimate.
LEVEL_TOLERANCE = 1 / 64

SAMPLERS = {
    "normal": lambda rng: rng.normal(size=ROW_COUNT),
    "tiny unit": lambda rng: 1e-12 * rng.normal(3, 1, ROW_COUNT),
    "huge unit": lambda rng: 1e12 * rng.exponential(size=ROW_COUNT),
    "negative": lambda rng: -rng.gamma(2, 50, ROW_COUNT),
    "heavy tail": lambda rng: rng.lognormal(0, 3, ROW_COUNT),
    "integers": lambda rng: rng.integers(18, 90, ROW_COUNT).astype(float),
}


def estimate_exactly(values):
    """Return the distributions of the columns of `values`, estimated with an exact aggregator."""
    row_sample = RowSample("all", np.arange(len(values)), len(values))
    aggregator = make_local_aggregator()
    return asyncio.run(estimate_distributions(aggregator, row_sample, values, math.inf, "numbers"))


def assert_quantiles_match(marginals, values):
    """Assert that the first column's inner quantiles are within `LEVEL_TOLERANCE` of NumPy's."""
    levels = marginals.quantile_levels[1:-1]
    actual = marginals.quantiles[0, 1:-1]
    assert np.all(actual >= np.quantile(values, levels - LEVEL_TOLERANCE))
    assert np.all(actual <= np.quantile(values, levels + LEVEL_TOLERANCE))


@pytest.mark.parametrize("distribution_name", SAMPLERS)
def test_quantiles_match_numpy(distribution_name):
    values = SAMPLERS[distribution_name](np.random.default_rng(0))
    assert_quantiles_match(estimate_exactly(values[:, None]).marginals, values)


def test_refinement_locates_timestamps_that_span_a_thousandth_of_their_log_bin():
    span = 3e6
    values = 1.7e9 + span * np.random.default_rng(0).random(ROW_COUNT)

    marginals = estimate_exactly(values[:, None]).marginals

    # Refinement stops when no bin is crowded, and a quantile's error is at most one bin's width.
    max_bin_width = DEFAULT_DISTRIBUTION_CONFIG.crowded_bin_fraction * span
    expected = np.quantile(values, marginals.quantile_levels)
    np.testing.assert_allclose(marginals.quantiles[0], expected, rtol=0, atol=max_bin_width)


def test_zeros_and_missing_values_are_counted_and_excluded_from_the_quantiles():
    nonzero_values = np.random.default_rng(0).normal(10, 2, 2000)
    values = np.concatenate([nonzero_values, np.zeros(2000), np.full(1000, np.nan)])

    distributions = estimate_exactly(values[:, None])

    assert distributions.missing_fractions == pytest.approx([0.2])
    assert distributions.marginals.zero_fractions == pytest.approx([0.5])
    assert_quantiles_match(distributions.marginals, nonzero_values)


def test_only_integer_columns_have_integer_quantiles():
    integers = SAMPLERS["integers"](np.random.default_rng(0))
    quantiles = estimate_exactly(np.column_stack([integers, integers + 0.5])).marginals.quantiles
    assert np.all(quantiles == np.rint(quantiles), axis=1).tolist() == [True, False]


def test_trimmed_moments_match_those_without_the_outliers():
    inliers = np.random.default_rng(0).normal(50, 5, ROW_COUNT)
    values = np.append(inliers, [1e9, -1e9])

    means, stds = estimate_exactly(values[:, None]).compute_trimmed_moments()

    # Winsorising a normal distribution at the 2.3rd percentiles lowers its std by 4%.
    std_tolerance = 0.06
    assert means[0] == pytest.approx(inliers.mean(), abs=std_tolerance * inliers.std())
    assert stds[0] == pytest.approx(inliers.std(), rel=std_tolerance)
