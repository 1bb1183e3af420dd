"""A vectorised, keyed sampler of the discrete Gaussian (Canonne, Kamath and Steinke 2020).

It uses rejection sampling from a piecewise-constant envelope of the density. Floating point decides
only the acceptances that rounding cannot affect, so every processor draws the same integers.
"""

import decimal
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ..mpc.key_agreement import derive_key
from ..mpc.prg import make_keystream

# Samples are truncated at this many standard deviations. The tails beyond have mass under 1e-43.
MAX_NOISE_Z_SCORE = 14
# The random bits that select a step of the envelope, and those of the acceptance test.
SLOT_BITS = 16
UNIFORM_BITS = 32
# The envelope has at least this many steps in each standard deviation, if sigma allows.
STEPS_PER_STD = 64
BATCH_SIZE = 2**14
# Candidates drawn for each sample still needed, so that one batch usually suffices.
OVERSAMPLING_FACTOR = 1.15
# A generous bound on the error of the floating-point threshold, in units of the draw's last bit.
FLOAT_ERROR_MARGIN = 2.0**-8


@dataclass(frozen=True)
class RejectionEnvelope:
    """The piecewise-constant proposal distribution, with steps of `step_width` integers each.

    A uniformly random slot (an index into `step_index_by_slot`, of length 2^SLOT_BITS) selects a
    step. Step i starts at `step_starts[i]` and has `slot_counts[i]` slots, which is at least
    `density_scale` times the maximum of exp(-x^2 / (2 sigma^2)) on that step.
    """

    sigma: int
    step_width: int
    density_scale: int
    step_index_by_slot: np.ndarray
    step_starts: np.ndarray
    slot_counts: np.ndarray

    def is_accepted_exactly(
        self, value: int, step_index: int, uniform_draw: int, extra_bits: bytes
    ) -> bool:
        """Return whether to accept `value`, from step `step_index`, in 100-digit arithmetic.

        `uniform_draw` has UNIFORM_BITS random bits, and `extra_bits` extends it with a fraction.
        """
        with decimal.localcontext(prec=100):
            density = (decimal.Decimal(-(value**2)) / (2 * self.sigma**2)).exp()
            fraction = decimal.Decimal(int.from_bytes(extra_bits)) / 256 ** len(extra_bits)
            scaled_draw = (uniform_draw + fraction) * int(self.slot_counts[step_index])
            return scaled_draw < density * self.density_scale * 2**UNIFORM_BITS


@lru_cache(maxsize=16)
def _build_rejection_envelope(sigma: int) -> RejectionEnvelope:
    # The largest power of two that is at most sigma / STEPS_PER_STD, or else 1.
    step_width = 1 << max((sigma // STEPS_PER_STD).bit_length() - 1, 0)
    steps_per_side = MAX_NOISE_Z_SCORE * sigma // step_width + 1
    step_starts = step_width * np.arange(-steps_per_side, steps_per_side)
    # The density is highest at the end of each step that is nearest to zero.
    peak_z_scores = np.where(step_starts < 0, step_starts + step_width - 1, step_starts) / sigma
    peak_densities = np.exp(-(peak_z_scores**2) / 2)
    # Two slots for each step are set aside for rounding up, and the central step gets the rest.
    density_scale = int((2**SLOT_BITS - 2 * len(step_starts)) / peak_densities.sum())
    # Adding just over 1 before truncation keeps each count strictly above the scaled density.
    slot_counts = (density_scale * peak_densities + 1.001).astype(np.int64)
    slot_counts[steps_per_side] += 2**SLOT_BITS - slot_counts.sum()
    step_index_by_slot = np.repeat(np.arange(len(slot_counts)), slot_counts)
    return RejectionEnvelope(
        sigma, step_width, density_scale, step_index_by_slot, step_starts, slot_counts
    )


def sample_discrete_gaussian(key: bytes, sample_count: int, sigma: int) -> np.ndarray:
    """Return `sample_count` integers, with probability proportional to exp(-x^2 / (2 `sigma`^2)).

    The result is an int64 array that depends only on the arguments. `key` must be secret, and
    `sigma` below 2^54.
    """
    envelope = _build_rejection_envelope(sigma)
    keystream = make_keystream(key)
    samples = np.empty(sample_count, np.int64)
    accepted_count = 0
    candidate_count = 0
    while accepted_count < sample_count:
        missing_count = sample_count - accepted_count
        batch_size = min(BATCH_SIZE, math.ceil(OVERSAMPLING_FACTOR * missing_count) + 8)
        # Each candidate takes 8 bytes for its value, and 4 for its acceptance test.
        random_bytes = keystream.update(bytes(12 * batch_size))
        words = np.frombuffer(random_bytes, "<i8", batch_size)
        uniform_draws = np.frombuffer(random_bytes, "<u4", batch_size, 8 * batch_size)

        step_indices = envelope.step_index_by_slot[words & (2**SLOT_BITS - 1)]
        offsets = (words >> SLOT_BITS) & (envelope.step_width - 1)
        candidates = envelope.step_starts[step_indices] + offsets

        densities = np.exp(np.square(candidates, dtype=float) * (-0.5 / sigma**2))
        scaled_densities = densities * (envelope.density_scale * 2.0**UNIFORM_BITS)
        margins = scaled_densities / envelope.slot_counts[step_indices] - uniform_draws
        # A margin is the acceptance threshold minus the integer draw. In [0, 1], the result
        # depends on the draw's fractional bits, so those candidates get the exact test.
        accepted_mask = margins > 1
        undecided_mask = (margins > -FLOAT_ERROR_MARGIN) & (margins < 1 + FLOAT_ERROR_MARGIN)
        for index in np.flatnonzero(undecided_mask).tolist():
            extra_bits = derive_key(key, f"coin {candidate_count + index}")
            accepted_mask[index] = envelope.is_accepted_exactly(
                int(candidates[index]), step_indices[index], int(uniform_draws[index]), extra_bits
            )

        accepted = candidates[accepted_mask][:missing_count]
        samples[accepted_count : accepted_count + len(accepted)] = accepted
        accepted_count += len(accepted)
        candidate_count += batch_size
    return samples
