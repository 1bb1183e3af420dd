"""Authenticated key agreement between all pairs of peers, and key derivation.

Each peer signs an ephemeral X25519 key with its long-term P-256 identity key. Each pair of peers
learns one shared secret for the run. Peers that relay the messages see only public keys and
signatures, and cannot substitute a key without detection.
"""

import hashlib
import secrets
from dataclasses import dataclass, field

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from ...communication.collectives import all_gather
from ...communication.links import Links
from ...core.errors import Outcome, RunFailed
from ...core.serialisation import Serialisable

CURVE = ec.SECP256R1()
SIGNATURE_ALGORITHM = ec.ECDSA(hashes.SHA256())
KEY_BYTES = 32
KEY_EXCHANGE_STEP = "keys"


def derive_key(secret: bytes, purpose: str, salt: bytes = b"") -> bytes:
    """Derive a 32-byte key from `secret` and `salt` with HKDF-SHA256.

    `purpose` provides domain separation: different purposes give independent keys.
    """
    return HKDF(hashes.SHA256(), KEY_BYTES, salt, f"peerfit {purpose}".encode()).derive(secret)


def encode_public_key(key: ec.EllipticCurvePublicKey) -> bytes:
    """Return `key` as an uncompressed X9.62 point."""
    return key.public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)


@dataclass(frozen=True)
class Credentials(Serialisable, tag="credentials"):
    """The long-term keys with which a peer authenticates itself and the other peers.

    Attributes:
        private_value: The scalar of this peer's P-256 private key.
        public_keys: Every peer's key from `encode_public_key`, by index in the federation.
        federation_digest: The hash of the federation's configuration.
    """

    private_value: int = field(repr=False)
    public_keys: tuple[bytes, ...]
    federation_digest: bytes

    @property
    def private_key(self) -> ec.EllipticCurvePrivateKey:
        """This peer's identity key."""
        return ec.derive_private_key(self.private_value, CURVE)

    def get_public_key(self, peer_index: int) -> ec.EllipticCurvePublicKey:
        """Return the public identity key of the peer with the federation index `peer_index`."""
        return ec.EllipticCurvePublicKey.from_encoded_point(CURVE, self.public_keys[peer_index])


def generate_ephemeral_credentials(peer_count: int) -> list[Credentials]:
    """Return new random credentials for each of the `peer_count` peers of a simulation."""
    private_keys = [ec.generate_private_key(CURVE) for _ in range(peer_count)]
    public_keys = tuple(encode_public_key(key.public_key()) for key in private_keys)
    federation_digest = secrets.token_bytes(hashes.SHA256().digest_size)
    return [
        Credentials(key.private_numbers().private_value, public_keys, federation_digest)
        for key in private_keys
    ]


@dataclass(frozen=True)
class PairwiseKeys:
    """The secrets that this peer shares with the other peers for one run.

    Attributes:
        shared_secrets: The X25519 shared secret with each other peer, by index in the federation.
        run_digest: The hash of the federation digest and of all ephemeral public keys of the run.
    """

    shared_secrets: dict[int, bytes] = field(repr=False)
    run_digest: bytes

    def derive_pair_key(self, other_index: int, purpose: str) -> bytes:
        """Return the key for `purpose` that only this peer and the peer `other_index` share."""
        return derive_key(self.shared_secrets[other_index], purpose, self.run_digest)


async def exchange_keys(links: Links, credentials: Credentials, entropy: bytes) -> PairwiseKeys:
    """Run a signed ephemeral X25519 key exchange between all pairs of peers.

    Each peer signs the hash of all ephemeral public keys. The verifier's own key in that hash acts
    as a nonce, so a signature cannot be replayed in another run.

    Args:
        links: This peer's links.
        credentials: This peer's identity key, and the public keys of all peers.
        entropy: The seed of the ephemeral key. It must be secret, and new for each run.

    Raises:
        RunFailed: If a key was modified in transit, or a signature is invalid.
    """
    private_key = X25519PrivateKey.from_private_bytes(derive_key(entropy, "run key"))
    public_keys = await _gather_public_keys(links, private_key.public_key().public_bytes_raw())
    run_digest = hashlib.sha256(credentials.federation_digest + b"".join(public_keys)).digest()

    local_signature = credentials.private_key.sign(
        _build_signed_data(run_digest, links.peer_index), SIGNATURE_ALGORITHM
    )
    signatures = await all_gather(links, KEY_EXCHANGE_STEP, local_signature, bytes)

    shared_secrets = {}
    for peer_index, (public_key, signature) in enumerate(zip(public_keys, signatures, strict=True)):
        if peer_index == links.peer_index:
            continue
        federation_index = links.member_indices[peer_index]
        try:
            credentials.get_public_key(federation_index).verify(
                signature, _build_signed_data(run_digest, peer_index), SIGNATURE_ALGORITHM
            )
            ephemeral_key = X25519PublicKey.from_public_bytes(public_key)
            shared_secrets[federation_index] = private_key.exchange(ephemeral_key)
        except InvalidSignature, ValueError:
            peer_name = links.topology.peer_names[peer_index]
            raise RunFailed(
                f"The ephemeral key of {peer_name} failed verification.", Outcome.BAD_MESSAGE
            ) from None
    return PairwiseKeys(shared_secrets, run_digest)


async def _gather_public_keys(links: Links, local_key: bytes) -> list[bytes]:
    """Return all peers' ephemeral public keys, after checking that `local_key` is unmodified."""
    public_keys: list[bytes] = await all_gather(links, KEY_EXCHANGE_STEP, local_key, bytes)
    has_valid_lengths = all(len(key) == len(local_key) for key in public_keys)
    if public_keys[links.peer_index] != local_key or not has_valid_lengths:
        raise RunFailed("The run's ephemeral keys were modified in transit.", Outcome.BAD_MESSAGE)
    return public_keys


def _build_signed_data(run_digest: bytes, signer_index: int) -> bytes:
    return b"peerfit run keys" + run_digest + signer_index.to_bytes(4)
