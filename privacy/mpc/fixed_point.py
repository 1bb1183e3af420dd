"""Fixed-point encoding of real numbers as integers modulo 2^64 or 2^256.

In such a ring, adding a uniform mask hides a value perfectly. An array of ring elements is uint64
of shape `(word_count, entry_count)`, in two's complement with the least significant word first.
"""

import math
from dataclasses import dataclass
from typing import override

import numpy as np

from .prg import WORD_BITS

# The encoding of values that have no public bound.
WIDE_WORD_COUNT = 4
WIDE_FRACTION_BITS = 128
# The high bits that the magnitude of a sum leaves unused: the sign bit, and one bit of margin.
HEADROOM_BITS = 2


@dataclass(frozen=True)
class FixedPointEncoding:
    """A fixed-point format in which one value from each peer can be summed without overflow.

    Attributes:
        word_count: The number of 64-bit words per value.
        fraction_bits: The number of fractional bits. The resolution is `2 ** -fraction_bits`.
        max_magnitude: The largest absolute value that one peer may encode.
    """

    word_count: int
    fraction_bits: int
    max_magnitude: float

    @staticmethod
    def from_sum_bound(peer_count: int, bound: float | None) -> FixedPointEncoding:
        """Return an encoding for the sum of `peer_count` values of magnitude at most `bound`.

        It has one word per value, or four words if `bound` is None.
        """
        if bound is None:
            integer_bits = WIDE_WORD_COUNT * WORD_BITS - WIDE_FRACTION_BITS - HEADROOM_BITS
            max_magnitude = 2.0**integer_bits / peer_count
            return FixedPointEncoding(WIDE_WORD_COUNT, WIDE_FRACTION_BITS, max_magnitude)
        _, integer_bits = math.frexp(bound * peer_count)
        return FixedPointEncoding(1, WORD_BITS - HEADROOM_BITS - integer_bits, bound)

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """Round the float `values` to ring elements of shape `(word_count, values.size)`."""
        scaled = np.rint(values.ravel() * 2.0**self.fraction_bits)
        if self.word_count == 1:
            return scaled.astype(np.int64).view(np.uint64)[None]
        remainder = np.abs(scaled)
        magnitudes = np.empty((self.word_count, len(scaled)), np.uint64)
        for word_index in reversed(range(self.word_count)):
            word_weight = 2.0 ** (WORD_BITS * word_index)
            magnitudes[word_index], remainder = np.divmod(remainder, word_weight)
        return np.where(scaled < 0, _negate_integers(magnitudes), magnitudes)

    def decode_values(self, integers: np.ndarray) -> np.ndarray:
        """Decode `integers` of shape `(word_count, entry_count)` as float64 `(entry_count,)`."""
        signed_high_word = integers[-1].view(np.int64)
        if self.word_count == 1:
            return signed_high_word * 2.0**-self.fraction_bits
        magnitudes = np.where(signed_high_word < 0, _negate_integers(integers), integers)
        word_weights = 2.0 ** (WORD_BITS * np.arange(self.word_count)[:, None] - self.fraction_bits)
        return np.copysign((magnitudes * word_weights).sum(axis=0), signed_high_word)


class IdentityEncoding(FixedPointEncoding):
    """The encoding of values that are already integers modulo 2^64. It never converts to float."""

    def __init__(self) -> None:
        super().__init__(word_count=1, fraction_bits=0, max_magnitude=math.inf)

    @override
    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """Return a copy of the uint64 `values` with shape `(1, values.size)`."""
        return values.reshape(1, -1).copy()

    @override
    def decode_values(self, integers: np.ndarray) -> np.ndarray:
        """Return `integers` of shape `(1, entry_count)` as uint64 `(entry_count,)`."""
        return integers[0]


def add_in_place(total: np.ndarray, addend: np.ndarray) -> None:
    """Add `addend` to `total` in the ring, with carries. Both are `(word_count, entry_count)`."""
    total += addend
    if len(total) > 1:
        carries = total < addend
        for word_index in range(1, len(total)):
            carry_in = carries[word_index - 1]
            total[word_index] += carry_in
            carries[word_index] |= carry_in & (total[word_index] == 0)


def _negate_integers(integers: np.ndarray) -> np.ndarray:
    """Return the two's complement of `integers`, using -x = ~(x - 1)."""
    decremented = np.full_like(integers, np.iinfo(np.uint64).max)  # -1 in the ring.
    add_in_place(decremented, integers)
    return ~decremented
