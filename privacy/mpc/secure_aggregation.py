"""Secure aggregation with pairwise additive masks.

Every pair of peers expands its shared secret into a mask that one peer adds and the other
subtracts, so the masks cancel only in the sum over all peers. The leader (the root of the spanning
tree) learns that sum, and every partial sum is pseudorandom. Colluding peers learn only the sum of
the remaining peers' inputs.

Peers that are not neighbours share masks too. Otherwise a leaf's only neighbour could unmask it.
"""

from collections.abc import Mapping, Sequence
from typing import override

import numpy as np
from cryptography.hazmat.primitives.ciphers import CipherContext

from ...communication.aggregation import AllReduce, Arrays, Bounds, RingElement
from ...communication.collectives import reduce_to_leader
from ...communication.links import Links
from ...communication.messages import Message
from ...core.errors import Outcome, RunFailed
from .fixed_point import WIDE_WORD_COUNT, FixedPointEncoding, IdentityEncoding, add_in_place
from .key_agreement import PairwiseKeys
from .prg import WORD_BYTES, make_keystream

# The number of entries that are masked at a time, so that a block stays in the CPU cache.
MASK_BLOCK_SIZE = 8192
# Encrypting these zeros yields enough keystream for one block in the widest encoding.
ZERO_BLOCK = memoryview(bytes(WIDE_WORD_COUNT * WORD_BYTES * MASK_BLOCK_SIZE))
# The name of an extra input that is zero at every peer. A non-zero sum of it shows that the masks
# did not cancel.
CANARY = "(canary)"


class SecureAggregation(AllReduce):
    """An all-reduce over `links` that hides each peer's input with masks derived from `keys`."""

    def __init__(self, links: Links, keys: PairwiseKeys) -> None:
        super().__init__(links)
        self._keys = keys

    @override
    async def _sum_at_leader(
        self, step: str, local_arrays: Arrays, bounds: Bounds
    ) -> Arrays | None:
        inputs = {**local_arrays, CANARY: np.zeros(1, RingElement)}
        encodings = {
            name: self._select_encoding(step, name, array, bounds) for name, array in inputs.items()
        }
        encoded = {name: encodings[name].encode_values(array) for name, array in inputs.items()}
        # The masks depend on the encodings. If peers disagree on one, the canary check fails
        # instead of a wrong sum being decoded.
        fraction_bits = [encodings[name].fraction_bits for name in sorted(inputs)]
        self._mask_in_place(encoded, f"mask {self.reduction_count} {fraction_bits}")

        totals = await reduce_to_leader(self.links, step, encoded, _add_masked_arrays, spec=encoded)
        if totals is None:
            return None
        if totals[CANARY].any():
            raise RunFailed(
                f"The masks for {step!r} did not cancel. Run again.", Outcome.BAD_MESSAGE
            )
        return {
            name: encodings[name].decode_values(totals[name]).reshape(array.shape)
            for name, array in local_arrays.items()
        }

    def _select_encoding(
        self, step: str, name: str, array: np.ndarray, bounds: Bounds
    ) -> FixedPointEncoding:
        """Return the encoding of the input `name`, or raise RunFailed if `array` overflows it."""
        if array.dtype == RingElement:
            return IdentityEncoding()
        bound = bounds.get(name) if isinstance(bounds, Mapping) else bounds
        encoding = FixedPointEncoding.from_sum_bound(self.links.topology.peer_count, bound)
        if max(array.max(initial=0), -array.min(initial=0)) > encoding.max_magnitude:
            raise RunFailed(
                f"The sum for {step!r} exceeds {encoding.max_magnitude:.0e}, the limit of secure "
                "aggregation. The run diverged, or a column needs a smaller unit.",
                Outcome.DIVERGED,
            )
        return encoding

    def _mask_in_place(self, encoded: dict[str, np.ndarray], purpose: str) -> None:
        """Mask each `(word_count, entry_count)` array of `encoded`, with masks keyed by `purpose`.

        A mask is added if it is shared with a peer of higher index, and is subtracted otherwise.
        """
        members = self.links.member_indices
        peer_index = self.links.peer_index
        lower_keystreams = self._make_keystreams(members[:peer_index], purpose)
        higher_keystreams = self._make_keystreams(members[peer_index + 1 :], purpose)
        for name in sorted(encoded):
            for start in range(0, encoded[name].shape[1], MASK_BLOCK_SIZE):
                block = encoded[name][:, start : start + MASK_BLOCK_SIZE]
                _add_masks(block, higher_keystreams)
                # Subtract by adding, as a - b = ~(~a + b).
                np.invert(block, out=block)
                _add_masks(block, lower_keystreams)
                np.invert(block, out=block)

    def _make_keystreams(self, peer_indices: Sequence[int], purpose: str) -> list[CipherContext]:
        return [make_keystream(self._keys.derive_pair_key(peer, purpose)) for peer in peer_indices]


def _add_masks(block: np.ndarray, keystreams: Sequence[CipherContext]) -> None:
    """Add the next words of each of `keystreams` to `block`, in place."""
    for keystream in keystreams:
        mask = np.frombuffer(keystream.update(ZERO_BLOCK[: block.nbytes]), "<u8")
        add_in_place(block, mask.reshape(block.shape))


def _add_masked_arrays(totals: Message, addends: Message) -> Message:
    """Add `addends` to `totals` in place, and return `totals`."""
    for name in totals:
        add_in_place(totals[name], addends[name])
    return totals
