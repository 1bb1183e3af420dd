"""The differentially private product of a guest's features and the label owner's residuals.

On a column split, the label owner has the target column, and a guest has only features. Only the
guest receives the product. A third peer, the dealer, adds the noise. Neither the guest nor the
owner knows the noise, so it protects the rows of both.
"""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ...communication.collectives import all_gather
from ...communication.links import Links
from ...core.errors import InputError
from ...models.numerics import clip_row_norms
from ..mpc.beaver import (
    RING_BITS,
    BeaverMultiplier,
    PeerPair,
    ProductEncoding,
    compute_batch_row_count,
)
from ..mpc.key_agreement import derive_key
from .deferred_charges import DeferredCharges
from .discrete_gaussian import MAX_NOISE_Z_SCORE, sample_discrete_gaussian
from .mechanism import EPSILON_TOO_SMALL_MESSAGE, SENSITIVITY_MARGIN
from .queries import NeighbouringRelation

# More labelled rows than this make a guest's fit slower, and hardly more accurate.
MAX_PRODUCT_ROWS = 24_000
# The smallest fixed-point scale factor at which a product is computed.
MIN_SCALE_FACTOR = 2**10
PRODUCT_QUERY_DESCRIPTION = "products of a guest's features and the owner's residuals"


def get_product_noise_std(mu_squared: float) -> float:
    """Return the noise standard deviation of a product with the budget `mu_squared`.

    The product is X'Y, and each row of X and Y has norm at most 1. Replacing one person's row
    therefore changes the product by at most 2 in Frobenius norm.
    """
    sensitivity = NeighbouringRelation.REPLACE_ONE.max_sensitivity
    return sensitivity * (1 + SENSITIVITY_MARGIN) / math.sqrt(mu_squared)


def clip_factor_rows(factor: np.ndarray) -> np.ndarray:
    """Return the matrix `factor` with non-finite entries set to 0, and rows clipped to norm 1."""
    return clip_row_norms(np.nan_to_num(factor.astype(float), posinf=0, neginf=0))


@dataclass(frozen=True)
class PrivateProductProtocol:
    """Computes, for each guest, its features transposed times the label owner's residuals.

    Attributes:
        deferred_charges: This peer's pending charges, which are committed before each product.
        multiplier: The secure multiplication protocol.
        label_owner: The peer index of the label owner.
        padded_row_counts: The public row count to which both factors of a guest's product are
            padded with zeros, by the guest's peer index. `MAX_PRODUCT_ROWS` caps it.
        labelled_rows_by_party: The indices of the local rows that are in each guest's product.
    """

    deferred_charges: DeferredCharges
    multiplier: BeaverMultiplier
    label_owner: int
    padded_row_counts: Mapping[int, int]
    labelled_rows_by_party: Mapping[int, np.ndarray]

    @property
    def links(self) -> Links:
        """This peer's links to its neighbours."""
        return self.deferred_charges.run_aggregator.all_reduce.links

    async def compute_product(
        self, local_factor: np.ndarray | None, mu_squared: float
    ) -> np.ndarray:
        """Return the noisy product at each guest, and an empty array at the other peers.

        All peers call this together. The product has shape `(feature_count, residual_count)`.

        Args:
            local_factor: At the label owner, the residuals, `(row_count, residual_count)`. At a
                guest, the `feature_count` features of each of its first `MAX_PRODUCT_ROWS`
                labelled rows. None at any other peer.
            mu_squared: The budget of the product. Each guest receives only its own product, so
                the owner is charged once for all guests.
        """
        row_counts = {
            guest: min(row_count, MAX_PRODUCT_ROWS)
            for guest, row_count in self.padded_row_counts.items()
        }
        noise_std = get_product_noise_std(mu_squared)
        # Each row adds at most 1 to an entry of the product, and the noise is truncated.
        encoding = ProductEncoding(max(row_counts.values()) + MAX_NOISE_Z_SCORE * noise_std)
        if encoding.scale_factor < MIN_SCALE_FACTOR:
            raise InputError(EPSILON_TOO_SMALL_MESSAGE)
        factors = self._encode_factors(local_factor, row_counts, encoding)
        noise_key = await self._charge_and_get_key(factors, row_counts, mu_squared)

        local_width = 0 if local_factor is None else local_factor.shape[1]
        widths = await all_gather(self.links, "widths", local_width, int)
        shapes = {guest: (widths[guest], widths[self.label_owner]) for guest in row_counts}
        batch_size = compute_batch_row_count(sum(widths))
        shares = await self._compute_shares(factors, row_counts, shapes, batch_size)
        if self.deferred_charges.run_aggregator.is_private:
            self._add_dealer_noise(shares, noise_key, noise_std * encoding.scale_factor**2)
        sum_specs = {
            guest: ({guest, self.label_owner, self._get_dealer(guest)}, shape)
            for guest, shape in shapes.items()
        }
        product = await self.multiplier.reconstruct_sums("products", shares, sum_specs)
        return np.zeros(0) if product is None else encoding.decode_product(product)

    def _get_dealer(self, guest: int) -> int:
        return self.multiplier.get_dealer((guest, self.label_owner))

    def _encode_factors(
        self,
        local_factor: np.ndarray | None,
        row_counts: Mapping[int, int],
        encoding: ProductEncoding,
    ) -> dict[PeerPair, np.ndarray]:
        """Return this peer's factor for each (guest, owner) pair: clipped, encoded and padded."""
        if local_factor is None:
            return {}
        if self.links.peer_index == self.label_owner:
            factors_by_guest = {
                guest: local_factor[self.labelled_rows_by_party[guest][:MAX_PRODUCT_ROWS]]
                for guest in row_counts
            }
        else:
            factors_by_guest = {self.links.peer_index: local_factor}
        encoded_factors = {}
        for guest, factor in factors_by_guest.items():
            padding = {0: (0, row_counts[guest] - len(factor))}
            encoded_factor = encoding.encode_factor(clip_factor_rows(factor))
            encoded_factors[guest, self.label_owner] = np.pad(encoded_factor, padding)
        return encoded_factors

    async def _charge_and_get_key(
        self,
        factors: Mapping[PeerPair, np.ndarray],
        row_counts: Mapping[int, int],
        mu_squared: float,
    ) -> bytes:
        """Commit pending charges, plus `mu_squared` if this peer has `factors`. Return a noise key.

        `factors` are this peer's private operands of the secure matrix products. They and
        `row_counts` are hashed, so that a rerun reuses the key only if they match.
        """
        query_hash = hashlib.sha256(repr((mu_squared, row_counts)).encode())
        for factor in factors.values():
            query_hash.update(factor.tobytes())
        if not factors:
            return await self.deferred_charges.commit_charges(query_hash.digest())
        accountant = self.deferred_charges.run_aggregator.accountant
        accountant.charge_budget(PRODUCT_QUERY_DESCRIPTION, "labelled", mu_squared)
        return await self.deferred_charges.commit_charges(query_hash.digest(), mu_squared)

    async def _compute_shares(
        self,
        factors: Mapping[PeerPair, np.ndarray],
        row_counts: Mapping[int, int],
        shapes: Mapping[int, tuple[int, int]],
        batch_size: int,
    ) -> dict[int, np.ndarray]:
        """Return this peer's additive shares of the products, by the guest's peer index.

        Args:
            factors: This peer's encoded factor for each pair (guest, label owner) that includes it.
            row_counts: The number of rows in each guest's factors.
            shapes: The shape of each guest's product.
            batch_size: The number of rows that are multiplied at once.
        """
        shares: dict[int, np.ndarray] = {}
        for start in range(0, max(row_counts.values()), batch_size):
            batch = slice(start, start + batch_size)
            batch_factors = {pair: factor[batch] for pair, factor in factors.items()}
            batch_shapes = {
                (guest, self.label_owner): (len(range(row_counts[guest])[batch]), *shape)
                for guest, shape in shapes.items()
            }
            batch_shares = await self.multiplier.compute_product_shares(
                "padded rows", batch_factors, batch_shapes
            )
            for (guest, _), share in batch_shares.items():
                shares[guest] = share + shares.get(guest, 0)
        return shares

    def _add_dealer_noise(
        self, shares: Mapping[int, np.ndarray], noise_key: bytes, encoded_noise_std: float
    ) -> None:
        """Add discrete Gaussian noise, in place, to each product whose dealer is this peer.

        Args:
            shares: This peer's uint64 share of each guest's product, by the guest's peer index.
            noise_key: The secret from which each product's noise is derived.
            encoded_noise_std: The standard deviation of the noise, in fixed-point units.
        """
        for guest, share in shares.items():
            if self.links.peer_index == self._get_dealer(guest):
                guest_key = derive_key(noise_key, f"product {guest}")
                noise = sample_discrete_gaussian(
                    guest_key, share.size, math.ceil(encoded_noise_std)
                )
                # A share is stored in the high RING_BITS bits of each word.
                share += noise.view(np.uint64).reshape(share.shape) << (64 - RING_BITS)
