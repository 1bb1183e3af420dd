"""Pseudorandom masks that are expanded from a seed which only two peers know."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ...communication.links import Links
from .key_agreement import derive_key
from .prg import generate_random_words
from .secure_channel import SecureChannel


@dataclass(frozen=True)
class PairwiseMasks:
    """The `seeds` that the peer `peer_index` shares with each other peer, by peer index.

    Each mask is a one-time pad, so a `purpose` must never be used for two different values.
    """

    peer_index: int
    seeds: dict[int, bytes] = field(repr=False)

    def derive_mask(self, other_index: int, purpose: str, shape: tuple[int, ...]) -> np.ndarray:
        """Return the uint64 mask of `shape` that the peer `other_index` also gets for `purpose`."""
        return generate_random_words(derive_key(self.seeds[other_index], purpose), shape)

    def derive_zero_share(
        self, group: Iterable[int], purpose: str, shape: tuple[int, ...]
    ) -> np.ndarray:
        """Return this peer's additive share of zero, as pseudorandom uint64 of the given `shape`.

        The shares that all peers in `group` derive for one `purpose` sum to zero modulo 2^64.
        """
        share = np.zeros(shape, np.uint64)
        for other_index in group:
            if other_index > self.peer_index:
                share += self.derive_mask(other_index, purpose, shape)
            elif other_index < self.peer_index:
                share -= self.derive_mask(other_index, purpose, shape)
        return share


async def exchange_mask_seeds(
    links: Links, secure_channel: SecureChannel, entropy: bytes
) -> PairwiseMasks:
    """Establish a seed between every pair of the peers in `links`, and return this peer's masks.

    The peer with the lower index derives the seed from its secret `entropy`, and sends it through
    `secure_channel`. With encryption off, the peers that relay a seed also learn it.
    """
    generated_seeds = {
        other_index: derive_key(entropy, f"pads with {other_index}")
        for other_index in range(links.peer_index + 1, links.topology.peer_count)
    }
    received = await secure_channel.exchange_messages(
        "pad seeds",
        {receiver: {"seed": seed} for receiver, seed in generated_seeds.items()},
        {sender: {"seed": bytes} for sender in range(links.peer_index)},
    )
    received_seeds = {sender: message["seed"] for sender, message in received.items()}
    return PairwiseMasks(links.peer_index, generated_seeds | received_seeds)
