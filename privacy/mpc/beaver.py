"""Secure matrix multiplication with Beaver triples (Beaver, 1991; Gascón et al., 2017).

Two peers hold the secret factors X and Y. A third peer, the dealer, shares a pseudorandom mask A
with the first and B with the second. The two exchange X + A and Y + B. With ' for the transpose,

    X'Y = X'(Y + B) - (X + A)'B + A'B,

so the holder of X, the holder of Y and the dealer each compute one additive share of X'Y.

Each holder sees only the other's masked factor, which is pseudorandom. The dealer learns only the
shapes. It could unmask the factors, so they are sent encrypted end to end, and it must not collude
with a holder. Only a designated receiver learns the reconstructed product.

Entries are integers modulo 2^44, which floating-point BLAS can multiply exactly in 22-bit limbs.
Products are stored in the high 44 bits of uint64 words, so adding them needs no modular reduction.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from ...communication.links import Links
from ...communication.messages import ArraySpec
from .pairwise_masks import PairwiseMasks
from .prg import WORD_BITS
from .secure_channel import SecureChannel

RING_BITS = 44
LIMB_BITS = RING_BITS // 2
# The left shift that moves a ring element to the high bits of a word.
PRODUCT_SHIFT = WORD_BITS - RING_BITS
# A float64 holds the sum of this many products of two limbs exactly.
MAX_EXACT_ROWS = 2048
# The number of matrix entries that are sent in one round.
BATCH_ENTRY_COUNT = 2**23

# The indices of the peers that hold the left factor X and the right factor Y.
type PeerPair = tuple[int, int]


@dataclass(frozen=True)
class ProductEncoding:
    """Fixed-point encoding of products whose entries, noise included, are <= `max_magnitude`."""

    max_magnitude: float

    @property
    def scale_factor(self) -> float:
        """The power of two by which each factor is scaled. A product is scaled by its square."""
        # One bit is for the sign, and one because the logarithm is truncated.
        product_fraction_bits = RING_BITS - 2 - int(np.log2(self.max_magnitude))
        return 2.0 ** (product_fraction_bits // 2)

    def encode_factor(self, values: np.ndarray) -> np.ndarray:
        """Encode `values` as a uint64 factor, rounding towards zero so that no row's norm grows."""
        return (values * self.scale_factor).astype(np.int64).view(np.uint64)

    def encode_addend(self, values: np.ndarray) -> np.ndarray:
        """Encode `values` as uint64 words that can be added to a product or to a share of one."""
        integers = np.rint(values * self.scale_factor**2).astype(np.int64)
        return integers.view(np.uint64) << PRODUCT_SHIFT

    def decode_product(self, product: np.ndarray) -> np.ndarray:
        """Decode the reconstructed uint64 `product` as float64 values of the same shape."""
        return product.view(np.int64) * (2.0**-PRODUCT_SHIFT / self.scale_factor**2)


def compute_batch_row_count(column_count: int) -> int:
    """Return the number of rows, of `column_count` entries each, to send in one round."""
    return max(1, BATCH_ENTRY_COUNT // max(column_count, 1))


def multiply_in_ring(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left.T @ right` modulo 2^44, in the high 44 bits of uint64 words.

    `left` is uint64 of shape `(row_count, left_column_count)`, and `right` is uint64 of shape
    `(row_count, right_column_count)`.
    """
    product = np.zeros((left.shape[1], right.shape[1]), np.uint64)
    for start in range(0, len(left), MAX_EXACT_ROWS):
        batch = slice(start, start + MAX_EXACT_ROWS)
        left_limbs = _split_limbs(left[batch])
        right_limbs = _split_limbs(right[batch])
        for left_index, left_limb in enumerate(left_limbs):
            # The product of the two high limbs is zero modulo 2^44, so it is skipped.
            for right_index, right_limb in enumerate(right_limbs[: 2 - left_index]):
                limb_product = (left_limb.T @ right_limb).astype(np.int64).view(np.uint64)
                product += limb_product << (PRODUCT_SHIFT + LIMB_BITS * (left_index + right_index))
    return product


def _split_limbs(words: np.ndarray) -> list[np.ndarray]:
    """Return the signed low and high limbs of `words` as float64, omitting a zero high limb."""
    sign_extension_shift = WORD_BITS - LIMB_BITS
    low = (words << sign_extension_shift).view(np.int64) >> sign_extension_shift
    high = ((words.view(np.int64) - low) << PRODUCT_SHIFT) >> sign_extension_shift
    if high.any():
        return [low.astype(float), high.astype(float)]
    return [low.astype(float)]


class BeaverMultiplier:
    """One peer's side of secure products between the label owner and each guest.

    The label owner is the peer with the target column, and a guest is any other peer with data.
    All peers must call each coroutine together, even if they hold no factor.

    Args:
        links: This peer's links.
        secure_channel: The channel for masked factors and shares.
        masks: The pairwise masks from which triples and shares of zero are derived.
        label_owner: The index of the peer that is in every pair.
        dedicated_dealer: The index of a peer without data that deals for all pairs, or None.
    """

    def __init__(
        self,
        links: Links,
        secure_channel: SecureChannel,
        masks: PairwiseMasks,
        label_owner: int,
        dedicated_dealer: int | None,
    ) -> None:
        self._links = links
        self._secure_channel = secure_channel
        self._masks = masks
        self._label_owner = label_owner
        self._dedicated_dealer = dedicated_dealer
        self._operation_count = 0  # An input to mask derivation, so that no mask is reused.

    def get_dealer(self, pair: PeerPair) -> int:
        """Return the index of the third peer that supplies the masks for the product of `pair`.

        That is the dedicated dealer if there is one, or else the first peer outside `pair` that
        follows the pair's guest in cyclic index order.
        """
        if self._dedicated_dealer is not None:
            return self._dedicated_dealer
        guest = pair[1] if pair[0] == self._label_owner else pair[0]
        candidates = [(guest + offset) % self._links.topology.peer_count for offset in (1, 2)]
        return next(peer for peer in candidates if peer not in pair)

    async def compute_product_shares(
        self,
        step: str,
        local_factors: Mapping[PeerPair, np.ndarray],
        shapes: Mapping[PeerPair, tuple[int, int, int]],
    ) -> dict[PeerPair, np.ndarray]:
        """Return this peer's additive share of X'Y for each pair that it is in, or deals for.

        Args:
            step: The name of the protocol step.
            local_factors: This peer's factor for each pair that it is in, encoded with
                `ProductEncoding.encode_factor`.
            shapes: `(row_count, x_column_count, y_column_count)` for every pair. Each share has
                the shape `(x_column_count, y_column_count)`.
        """
        peer_index = self._links.peer_index
        self._operation_count += 1

        # `side` is 0 for the left factor X, and 1 for the right factor Y.
        def get_factor_shape(pair: PeerPair, side: int) -> tuple[int, int]:
            row_count, *column_counts = shapes[pair]
            return row_count, column_counts[side]

        def derive_factor_mask(pair: PeerPair, side: int) -> np.ndarray:
            other_index = self.get_dealer(pair) if peer_index in pair else pair[side]
            purpose = f"factor {self._operation_count} {pair}"
            return self._masks.derive_mask(other_index, purpose, get_factor_shape(pair, side))

        local_sides = {pair: pair.index(peer_index) for pair in shapes if peer_index in pair}
        expected_specs = {
            pair[1 - side]: {"padded": ArraySpec(get_factor_shape(pair, 1 - side), np.uint64)}
            for pair, side in local_sides.items()
        }
        received = await self._secure_channel.exchange_messages(
            step,
            {
                pair[1 - side]: {"padded": local_factors[pair] + derive_factor_mask(pair, side)}
                for pair, side in local_sides.items()
            },
            expected_specs,
        )

        shares = {}
        for pair in shapes:
            x_holder, y_holder = pair
            if peer_index == x_holder:  # X'(Y + B)
                masked_factor = received.pop(y_holder)["padded"]
                shares[pair] = multiply_in_ring(local_factors[pair], masked_factor)
            elif peer_index == y_holder:  # -(X + A)'B
                masked_factor = received.pop(x_holder)["padded"]
                shares[pair] = -multiply_in_ring(masked_factor, derive_factor_mask(pair, 1))
            elif peer_index == self.get_dealer(pair):  # A'B
                shares[pair] = multiply_in_ring(
                    derive_factor_mask(pair, 0), derive_factor_mask(pair, 1)
                )
        return shares

    async def reconstruct_sums(
        self,
        step: str,
        local_shares: Mapping[int, np.ndarray],
        sum_specs: Mapping[int, tuple[Collection[int], tuple[int, ...]]],
    ) -> np.ndarray | None:
        """Send each receiver its shares. Return their uint64 sum at a receiver, and None elsewhere.

        The senders re-randomise their shares with a sharing of zero, so a receiver learns the sum
        of their shares and nothing more about any one of them.

        Args:
            step: The name of the protocol step.
            local_shares: This peer's uint64 share of each sum, by receiver index.
            sum_specs: The indices of the shareholders and the shape of each sum, by receiver index.
        """
        peer_index = self._links.peer_index
        self._operation_count += 1
        outgoing = {}
        expected_specs = {}
        for receiver, (shareholders, shape) in sum_specs.items():
            senders = set(shareholders) - {receiver}
            if peer_index == receiver:
                expected_specs = {
                    sender: {"term": ArraySpec(shape, np.uint64)} for sender in senders
                }
            elif peer_index in senders:
                purpose = f"sum {self._operation_count} {receiver}"
                zero_share = self._masks.derive_zero_share(senders, purpose, shape)
                outgoing[receiver] = {"term": local_shares[receiver] + zero_share}

        received = await self._secure_channel.exchange_messages(step, outgoing, expected_specs)
        if peer_index not in sum_specs:
            return None
        _, shape = sum_specs[peer_index]
        total = local_shares.get(peer_index, np.zeros(shape, np.uint64))
        for message in received.values():
            total = total + message["term"]
        return total
