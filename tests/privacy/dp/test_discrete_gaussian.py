"""The discrete Gaussian sampler against exact probabilities, OpenDP and a floating-point attack."""

import math

import numpy as np
import pytest
from federations import make_empty_jobs
from scipy import stats

from peerfit.peers.local_runtime import run_protocol_locally
from peerfit.privacy.dp import discrete_gaussian
from peerfit.privacy.dp.accountant import Accountant
from peerfit.privacy.dp.discrete_gaussian import (
    MAX_NOISE_Z_SCORE,
    SLOT_BITS,
    sample_discrete_gaussian,
)
from peerfit.privacy.dp.mechanism import QUANTISED_NOISE_STD, GaussianMechanism
from peerfit.privacy.dp.noise_keys import NoiseKeySource
from peerfit.privacy.dp.queries import Histograms, Query
from peerfit.privacy.dp.sampling import RowSample

KEY = bytes(32)
SIGNIFICANCE_LEVEL = 0.001


@pytest.mark.parametrize("sigma", [1, 3, 200])
def test_frequencies_match_the_exact_probabilities(sigma):
    values = np.arange(-4 * sigma, 4 * sigma + 1)
    samples = sample_discrete_gaussian(KEY, 1_000_000, sigma)
    counts = np.bincount(samples[np.abs(samples) <= 4 * sigma] + 4 * sigma, minlength=len(values))
    densities = np.exp(-(values**2) / (2 * sigma**2))
    expected_counts = densities * counts.sum() / densities.sum()
    assert stats.chisquare(counts, expected_counts).pvalue > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("sigma", [1, 200, QUANTISED_NOISE_STD, 10**12])
def test_envelope_bounds_the_density_and_covers_its_tails(sigma):
    envelope = discrete_gaussian._build_rejection_envelope(sigma)
    step_ends = envelope.step_starts + envelope.step_width - 1
    for values in (envelope.step_starts, step_ends):
        scaled_densities = envelope.density_scale * np.exp(-((values / sigma) ** 2) / 2)
        assert (scaled_densities <= envelope.slot_counts).all()
    assert np.array_equal(np.bincount(envelope.step_index_by_slot), envelope.slot_counts)
    assert len(envelope.step_index_by_slot) == 2**SLOT_BITS
    assert envelope.step_starts[0] <= -MAX_NOISE_Z_SCORE * sigma
    assert step_ends[-1] >= MAX_NOISE_Z_SCORE * sigma


def test_floating_point_acceptance_agrees_with_exact_arithmetic(monkeypatch):
    actual = sample_discrete_gaussian(KEY, 2000, QUANTISED_NOISE_STD)
    monkeypatch.setattr(discrete_gaussian, "FLOAT_ERROR_MARGIN", math.inf)
    assert np.array_equal(actual, sample_discrete_gaussian(KEY, 2000, QUANTISED_NOISE_STD))


def test_distribution_matches_opendp():
    import opendp.prelude as dp

    dp.enable_features("contrib")
    input_space = dp.vector_domain(dp.atom_domain(T=int)), dp.l2_distance(T=int)
    reference_samples = dp.m.make_gaussian(*input_space, 300.0)([0] * 20_000)
    samples = sample_discrete_gaussian(KEY, 200_000, 300)
    # OpenDP takes no seed, so the significance level must make false failures negligible.
    assert stats.ks_2samp(samples, reference_samples).pvalue > 1e-6


def test_samples_are_normal_with_uniform_low_bits_and_are_determined_by_the_key():
    samples = sample_discrete_gaussian(KEY, 200_000, QUANTISED_NOISE_STD)
    assert stats.kstest(samples / QUANTISED_NOISE_STD, "norm").pvalue > SIGNIFICANCE_LEVEL
    assert stats.chisquare(np.bincount(samples % 1024)).pvalue > SIGNIFICANCE_LEVEL
    assert np.array_equal(samples, sample_discrete_gaussian(KEY, 200_000, QUANTISED_NOISE_STD))
    other_key_samples = sample_discrete_gaussian(bytes([1]) * 32, 200_000, QUANTISED_NOISE_STD)
    for other_samples in (np.roll(samples, 1), other_key_samples):
        assert abs(np.corrcoef(samples, other_samples)[0, 1]) < 0.01


def recover_counts_from_box_muller_noise(noisy_counts):
    """Return the nearby integer counts whose noise, in pairs, best fits a float32 angle."""
    offsets = np.indices((21, 21)).reshape(2, 1, -1) - 10
    candidates = np.rint(noisy_counts).reshape(2, -1, 1) + offsets
    x, y = noisy_counts.reshape(2, -1, 1) - candidates
    angles = (np.arctan2(y, x) % (2 * np.pi)).astype(np.float32)
    angle_errors = np.abs(x * np.sin(angles) - y * np.cos(angles)) / np.hypot(x, y)
    return np.take_along_axis(candidates, angle_errors.argmin(axis=1)[None, :, None], 2).ravel()


def test_floating_point_attack_by_one_of_two_peers_does_no_better_than_rounding():
    bin_count = 2000
    rng = np.random.default_rng(0)
    bin_indices = rng.integers(bin_count, size=(5000, 1))
    true_counts = np.bincount(bin_indices[:, 0], minlength=bin_count)

    async def release_and_remove_local_noise(peer):
        local_bin_indices = bin_indices if peer.links.peer_index == 1 else bin_indices[:0]
        row_sample = RowSample("all", np.arange(len(local_bin_indices)), 0)
        queries = {"x": Query("counts", row_sample, 0.25, Histograms(local_bin_indices, bin_count))}
        key_source = peer.mechanism.noise_key_source
        mechanism = GaussianMechanism(peer.sums, key_source, Accountant(1))
        total = (await mechanism.release_sums("counts", queries))["x"][0]
        step_size = mechanism.make_quantiser(queries, {"x": total}).step_sizes["x"]
        key = await NoiseKeySource(key_source.secret).charge_and_get_key(peer.sums, b"", {})
        return total - step_size * sample_discrete_gaussian(key, bin_count, QUANTISED_NOISE_STD)

    observed_counts = run_protocol_locally(make_empty_jobs(2), release_and_remove_local_noise)[0]
    remaining_noise_std = 2
    assert np.std(observed_counts - true_counts) == pytest.approx(remaining_noise_std, rel=0.05)

    # The control: the attack succeeds against floating-point noise of the same size.
    radii = np.sqrt(-2 * np.log(rng.random(bin_count // 2)))
    angles = np.float32(2 * np.pi * rng.random(bin_count // 2))
    box_muller_noise = np.concatenate([radii * np.cos(angles), radii * np.sin(angles)])
    control_counts = true_counts + remaining_noise_std * box_muller_noise
    assert np.mean(recover_counts_from_box_muller_noise(control_counts) == true_counts) > 0.9

    attack_accuracy = np.mean(recover_counts_from_box_muller_noise(observed_counts) == true_counts)
    assert attack_accuracy <= np.mean(np.rint(observed_counts) == true_counts)
