"""Sensitivities of the clipped sums, and the noise and charges of the aggregators."""

import math

import numpy as np
import pytest
from federations import EMPTY_DATASET, make_jobs
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from peerfit.peers.local_runtime import run_protocol_locally
from peerfit.privacy.dp.accountant import Accountant
from peerfit.privacy.dp.aggregator import ExactAggregator, make_local_all_reduce
from peerfit.privacy.dp.mechanism import QUANTISED_NOISE_STD, SENSITIVITY_MARGIN, GaussianMechanism
from peerfit.privacy.dp.noise_keys import NoiseKeySource
from peerfit.privacy.dp.queries import (
    BinnedSums,
    GramMatrix,
    Histograms,
    LayerGradientSum,
    NeighbouringRelation,
    OuterProductSum,
    Query,
)
from peerfit.privacy.dp.sampling import RowSample

# Each factory builds a statistic from rows with five columns.
STATISTIC_FACTORIES = {
    "row_sum": lambda rows: OuterProductSum(None, rows, 1.5),
    "outer_products": lambda rows: OuterProductSum(rows[:, :3], rows[:, 3:], 0.7),
    "layer_gradients": lambda rows: LayerGradientSum(
        [rows[:, :2].T, rows[:, 2:3].T], [rows[:, 2:4].T, rows[:, :3].T], rows[:, 4]
    ),
    "gram_matrix": lambda rows: GramMatrix(rows, 2.0),
    "histograms": lambda rows: Histograms(np.nan_to_num(rows).clip(-99, 99).astype(int), 4),
    "binned_sums": lambda rows: BinnedSums((rows[:, :2] > 0).astype(np.uint8), 3, rows[:, 2:], 0.5),
}
ALL_STATISTICS = pytest.mark.parametrize(
    "make_statistic", STATISTIC_FACTORIES.values(), ids=STATISTIC_FACTORIES
)
SINGLE_ROW = RowSample("all", np.arange(1), 1)
ZERO_QUERY_MU_SQUARED = 4
ZERO_QUERY_CLIP_NORM = 3
MAX_CORRELATION = 0.05


def compute_sum_distance(make_statistic, rows, other_rows):
    """Return the L2 distance between the unweighted sums over `rows` and `other_rows`."""
    total = make_statistic(rows).compute_sum(np.ones(len(rows)))
    other_total = make_statistic(other_rows).compute_sum(np.ones(len(other_rows)))
    return np.linalg.norm(total - other_total)


def make_row_query(row, mu_squared, clip_norm):
    return Query("a sum", SINGLE_ROW, mu_squared, OuterProductSum(None, row, clip_norm))


def make_mechanism(peer, mu, max_colluders=1):
    noise_key_source = peer.mechanism.noise_key_source
    return GaussianMechanism(peer.sums, noise_key_source, Accountant(mu), max_colluders)


def run_peers(peer_count, protocol, seed=0):
    jobs = make_jobs([EMPTY_DATASET] * peer_count, classes=(), seed=seed)
    return run_protocol_locally(jobs, protocol)


def release_zeros(peer_count, mu, max_colluders=1, seed=0):
    """Return two releases of a sum of zeros, and their reported noise standard deviation."""

    async def release_twice(peer):
        if math.isinf(mu):
            aggregator = ExactAggregator(peer.sums, peer.mechanism.noise_key_source)
        else:
            aggregator = make_mechanism(peer, mu, max_colluders)
        query = make_row_query(np.zeros((1, 20_000)), ZERO_QUERY_MU_SQUARED, ZERO_QUERY_CLIP_NORM)
        totals = [(await aggregator.release_sums("zeros", {"x": query}))["x"] for _ in range(2)]
        return totals, aggregator.get_noise_std(query)

    return run_peers(peer_count, release_twice, seed)[0]


@ALL_STATISTICS
@pytest.mark.parametrize("bits", [32, 64])
@settings(max_examples=60, derandomize=True, deadline=None)
@given(data=st.data())
def test_adding_a_row_changes_a_sum_by_at_most_the_sensitivity(make_statistic, bits, data):
    row = data.draw(arrays(f"f{bits // 8}", (1, 5), elements=st.floats(width=bits)))
    rows = np.random.default_rng(0).normal(size=(20, 5)).astype(row.dtype)
    distance = compute_sum_distance(make_statistic, np.vstack([rows, row]), rows)
    assert distance <= make_statistic(rows).get_l2_sensitivity() * (1 + 1e-9)


@ALL_STATISTICS
def test_replace_one_sensitivity_is_a_tight_bound(make_statistic):
    row_pairs = np.random.default_rng(0).normal(0, 9, (400, 2, 1, 5))
    max_distance = max(compute_sum_distance(make_statistic, *pair) for pair in row_pairs)
    statistic = make_statistic(row_pairs[0, 0])
    sensitivity = statistic.get_l2_sensitivity(NeighbouringRelation.REPLACE_ONE)
    assert 0.8 * sensitivity < max_distance <= sensitivity * (1 + 1e-9)


@ALL_STATISTICS
def test_sum_equals_the_weighted_sum_of_row_factor_products(make_statistic):
    rng = np.random.default_rng(0)
    statistic = make_statistic(rng.normal(size=(1500, 5)))
    weights = rng.random(1500)
    left, right = statistic.compute_row_factors()
    expected = left.T @ (right * weights[:, None])
    actual = statistic.unpack_sum(statistic.compute_sum(weights))
    assert np.allclose(actual.ravel(), expected.ravel())


@ALL_STATISTICS
def test_rounding_error_over_many_float32_rows_is_within_the_margin(make_statistic):
    rows = np.random.default_rng(0).normal(9, 1, (100_001, 5)).astype(np.float32)
    expected = make_statistic(rows).get_l2_sensitivity()
    actual = compute_sum_distance(make_statistic, rows, rows[1:])
    assert actual == pytest.approx(expected, rel=SENSITIVITY_MARGIN / 1000)


def test_rows_within_the_clip_norm_are_not_clipped():
    rows = np.random.default_rng(0).normal(size=(3000, 4))
    weights = np.ones(3000)
    gram = GramMatrix(rows, 100)
    assert np.allclose(gram.unpack_sum(gram.compute_sum(weights)), rows.T @ rows)
    outer_products = OuterProductSum(rows, rows[:, :2], 100)
    assert np.allclose(outer_products.compute_sum(weights), rows.T @ rows[:, :2])


def test_out_of_range_bins_and_a_zero_clip_norm_give_finite_sums():
    """An exception or a NaN would reveal that the row is present."""
    weights = np.ones(2)
    binned_sums = BinnedSums(np.array([[-1], [7]]), 2, np.ones((2, 1)), 1)
    assert binned_sums.compute_sum(weights).ravel().tolist() == [1, 1]
    assert np.allclose(OuterProductSum(None, np.array([[0.0], [1]]), 0).compute_sum(weights), 0)


@pytest.mark.parametrize("mu_squared", [1e-8, 1e-3, 1, 1e9])
def test_budget_covers_the_quantisation_error(mu_squared):
    """In the worst case, the added row pushes every entry across a rounding boundary."""
    size = 10_000
    query = make_row_query(np.zeros((1, 1)), mu_squared, 1)
    mechanism = GaussianMechanism(make_local_all_reduce(), NoiseKeySource(bytes(32)), Accountant(1))
    quantiser = mechanism.make_quantiser({"x": query}, {"x": np.zeros(size)})
    total = np.full(size, 0.4999 * quantiser.step_sizes["x"])
    without_row = quantiser.quantise_sums({"x": total})
    with_row = quantiser.quantise_sums({"x": total + size**-0.5})
    assert np.linalg.norm(with_row - without_row) / QUANTISED_NOISE_STD <= math.sqrt(mu_squared)


@pytest.mark.parametrize(("peer_count", "max_colluders"), [(1, 1), (2, 1), (5, 1), (5, 3)])
def test_honest_peers_alone_add_the_required_noise(peer_count, max_colluders):
    (total, _), reported_std = release_zeros(peer_count, 3, max_colluders)
    honest_peer_count = max(1, peer_count - max_colluders)
    required_std = ZERO_QUERY_CLIP_NORM / math.sqrt(ZERO_QUERY_MU_SQUARED)
    honest_std = total.std() * math.sqrt(honest_peer_count / peer_count)
    assert honest_std == pytest.approx(required_std, rel=0.02)
    assert total.std() == pytest.approx(reported_std, rel=0.02)


def test_noise_repeats_only_under_a_seed_and_never_within_a_run():
    def get_first_total(seed):
        totals, _ = release_zeros(2, 3, seed=seed)
        return totals[0]

    (first, second), _ = release_zeros(2, 3, seed=0)
    assert np.array_equal(first, get_first_total(0))
    independent_pairs = [
        (first, second),
        (first, get_first_total(1)),
        (get_first_total(None), get_first_total(None)),
    ]
    for pair in independent_pairs:
        assert abs(np.corrcoef(*pair)[0, 1]) < MAX_CORRELATION


def test_exact_aggregator_adds_no_noise():
    (total, _), _ = release_zeros(3, math.inf)
    assert not total.any()


def test_release_over_the_budget_is_refused():
    with pytest.raises(RuntimeError, match="is left"):
        release_zeros(2, 2.8)


def test_private_mechanism_refuses_an_exact_query():
    async def release_exact_query(peer):
        query = Query.make_exact("a sum", SINGLE_ROW, OuterProductSum(None, np.ones((1, 1)), 1))
        await make_mechanism(peer, 1).release_sums("exact", {"x": query})

    with pytest.raises(RuntimeError, match="is left"):
        run_peers(2, release_exact_query)


def test_local_contributions_sum_to_the_noisy_total():
    async def release_ones(peer):
        query = make_row_query(np.ones((1, 5)), 1, 3)
        return await make_mechanism(peer, 1).execute_release("ones", {"x": query}, None, None)

    releases = run_peers(3, release_ones)
    actual = sum(release.local_contributions["x"] for release in releases)
    assert np.allclose(actual, releases[0].values["x"])
