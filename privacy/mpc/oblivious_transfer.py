"""Random 1-out-of-2 oblivious transfer (OT), and OT extension.

In each transfer the sender obtains two random seeds, and the receiver obtains the one selected by
its choice bit. The sender learns nothing about the choice bit, and the receiver learns nothing
about the other seed. The 128 base OTs use Diffie-Hellman on P-256. The IKNP extension (Ishai,
Kilian, Nissim and Petrank, 2003) derives all further OTs with hashing only.

"Sender" and "receiver" always refer to the roles in the OTs that produced the seeds. Bit vectors
and the rows of bit matrices are packed in uint64 words, least significant bit first.
"""

import hashlib
import itertools
from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from .key_agreement import CURVE, derive_key
from .prg import WORD_BITS, WORD_BYTES

# The number of base OTs, which is the security parameter in bits.
BASE_TRANSFER_COUNT = 128
# The number of uint64 words in the hash of one row.
ROW_HASH_WORD_COUNT = 2
# The X9.62 prefix of a compressed point with an even y coordinate.
COMPRESSED_POINT_PREFIX = b"\x02"

# One seed for each transfer.
type Seeds = Sequence[bytes]


def derive_private_key(entropy: bytes, purpose: str) -> ec.EllipticCurvePrivateKey:
    """Derive a P-256 private key for `purpose` from the secret `entropy`."""
    value = int.from_bytes(derive_key(entropy, purpose))
    return ec.derive_private_key(value % (CURVE.group_order - 1) + 1, CURVE)


def encode_public_x(key: ec.EllipticCurvePrivateKey) -> bytes:
    """Return the x coordinate of the public point of `key`, which suffices for Diffie-Hellman."""
    return key.public_key().public_bytes(Encoding.X962, PublicFormat.CompressedPoint)[1:]


class BaseTransferReceiver:
    """The receiver's side of the base OTs (Masny and Rindal, 2019).

    For each transfer, the receiver sends two strings. Each string, XORed with a hash of the other,
    is a public key, so the receiver can construct them with the private key of only one.

    Args:
        choices: One choice bit per transfer, packed in uint64 words.
        entropy: The secret from which the receiver's keys are derived.

    Attributes:
        masked_key_pairs: The two strings of each transfer, which are sent to the sender.
    """

    def __init__(self, choices: np.ndarray, entropy: bytes) -> None:
        self._private_keys: list[ec.EllipticCurvePrivateKey] = []
        self.masked_key_pairs: list[tuple[bytes, bytes]] = []
        for transfer_index, choice in enumerate(unpack_bits(choices).tolist()):
            private_key = derive_private_key(entropy, f"transfer {transfer_index}")
            self._private_keys.append(private_key)
            self.masked_key_pairs.append(
                _make_masked_key_pair(encode_public_x(private_key), transfer_index, choice, entropy)
            )

    def derive_seeds(self, sender_public_key: bytes) -> Seeds:
        """Return the chosen seed of each transfer, by Diffie-Hellman with `sender_public_key`.

        Raises:
            ValueError: If `sender_public_key` is not the x coordinate of a curve point.
        """
        public_key = _decode_point(sender_public_key)
        return [private_key.exchange(ec.ECDH(), public_key) for private_key in self._private_keys]


def derive_sender_seeds(
    key: ec.EllipticCurvePrivateKey, masked_key_pairs: Sequence[tuple[bytes, bytes]]
) -> tuple[Seeds, Seeds]:
    """Return the sender's seeds of all base OTs: those for choice 0, and those for choice 1.

    `key` is the sender's private key, and `masked_key_pairs` is from `BaseTransferReceiver`.

    Raises:
        ValueError: Unless `masked_key_pairs` encodes `BASE_TRANSFER_COUNT` pairs of curve points.
    """
    if len(masked_key_pairs) != BASE_TRANSFER_COUNT:
        raise ValueError(f"it does not have {BASE_TRANSFER_COUNT} pairs of keys")

    def derive_seeds(choice: int) -> Seeds:
        seeds = []
        for transfer_index, pair in enumerate(masked_key_pairs):
            public_x = _apply_hash_mask(pair[choice], pair[1 - choice], transfer_index, choice)
            seeds.append(key.exchange(ec.ECDH(), _decode_point(public_x)))
        return seeds

    return derive_seeds(0), derive_seeds(1)


def extend_as_sender(
    seeds: tuple[Seeds, Seeds], table: np.ndarray, batch_index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a pseudorandom bit matrix R, and the correction matrix to send to the receiver.

    From the correction, the receiver learns `R ^ (table & choices)` and nothing else about `table`.

    Args:
        seeds: The sender's seeds for choice 0 and for choice 1.
        table: The sender's secret bit matrix, as uint64 of shape `(row_count, seed_count // 64)`.
            `row_count` must be a multiple of 64. Both results have the same shape.
        batch_index: Selects the pseudorandom stream. It must not repeat for the same `seeds`.
    """
    zero_matrix = _expand_seeds(seeds[0], len(table), batch_index)
    one_matrix = _expand_seeds(seeds[1], len(table), batch_index)
    return zero_matrix, zero_matrix ^ one_matrix ^ table


def extend_as_receiver(
    seeds: Seeds, choices: np.ndarray, correction: np.ndarray, batch_index: int
) -> np.ndarray:
    """Return `R ^ (table & choices)`, for the R and `table` of the sender's `extend_as_sender`.

    Args:
        seeds: The receiver's chosen seeds.
        choices: The choice bits, as uint64 of shape `(seed_count // 64,)`.
        correction: The sender's correction matrix, of shape `(row_count, seed_count // 64)`.
        batch_index: The value that the sender used.
    """
    return _expand_seeds(seeds, len(correction), batch_index) ^ (correction & choices)


def hash_rows(row_ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Hash each of `rows` with its entry of `row_ids`, which removes the correlation between rows.

    Both arrays are uint64 with `row_count` rows. The result is uint64 of shape `(row_count, 2)`.
    """
    inputs = np.column_stack([row_ids, rows])
    data = inputs.tobytes()
    row_bytes = WORD_BYTES * inputs.shape[1]
    digest_bytes = WORD_BYTES * ROW_HASH_WORD_COUNT
    digests = [
        hashlib.blake2b(data[start : start + row_bytes], digest_size=digest_bytes).digest()
        for start in range(0, len(data), row_bytes)
    ]
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, ROW_HASH_WORD_COUNT)


def hash_rows_to_seeds(rows: np.ndarray) -> Seeds:
    """Return a 16-byte seed for each of the uint64 `rows`: the hash of the row and its index."""
    row_indices = np.arange(len(rows), dtype=np.uint64)
    return [digest.tobytes() for digest in hash_rows(row_indices, rows)]


def unpack_bits(words: np.ndarray) -> np.ndarray:
    """Return the bits of the uint64 `words` as a uint8 vector, least significant bit first."""
    return np.unpackbits(words.view(np.uint8), bitorder="little")


def _make_masked_key_pair(
    public_x: bytes, transfer_index: int, choice: int, entropy: bytes
) -> tuple[bytes, bytes]:
    """Return the receiver's two masked public keys for the transfer `transfer_index`.

    Each is masked with a hash of the other. Entry `choice` (0 or 1) unmasks to `public_x`, the x
    coordinate of the receiver's public key. The other unmasks to a pseudorandom curve point,
    derived from `entropy`, whose private key is unknown.
    """
    attempts = itertools.count()
    while True:  # Rejection sampling: only half of all values are the x coordinate of a point.
        random_string = derive_key(entropy, f"string {transfer_index} {next(attempts)}")
        masked_key = _apply_hash_mask(public_x, random_string, transfer_index, choice)
        if _is_point(_apply_hash_mask(random_string, masked_key, transfer_index, 1 - choice)):
            return (random_string, masked_key) if choice else (masked_key, random_string)


def _expand_seeds(seeds: Seeds, row_count: int, batch_index: int) -> np.ndarray:
    """Return a bit matrix `(row_count, len(seeds) // 64)` whose bit column i expands `seeds[i]`."""
    streams = []
    for seed_index, seed in enumerate(seeds):
        stream = hashlib.shake_128(seed + seed_index.to_bytes(2) + batch_index.to_bytes(4))
        streams.append(stream.digest(row_count // 8))
    words = np.frombuffer(b"".join(streams), "<u8")
    blocks = words.reshape(-1, WORD_BITS, row_count // WORD_BITS).copy()
    for block in blocks:
        _transpose_bits_in_place(block)
    return np.ascontiguousarray(blocks.reshape(-1, row_count).T)


def _transpose_bits_in_place(block: np.ndarray) -> None:
    """Transpose each column of `block`, of shape `(64, matrix_count)`, as a 64 x 64 bit matrix.

    Each pass swaps the off-diagonal quadrants of every square submatrix of side `2 * width`.
    """
    for width in (32, 16, 8, 4, 2, 1):
        upper, lower = block.reshape(-1, 2, width, block.shape[1]).swapaxes(0, 1)
        low_bits_mask = 2**WORD_BITS // (2**width + 1)  # The low half of every `2 * width` bits.
        difference = ((upper >> width) ^ lower) & low_bits_mask
        lower ^= difference
        upper ^= difference << width


def _decode_point(x: bytes) -> ec.EllipticCurvePublicKey:
    return ec.EllipticCurvePublicKey.from_encoded_point(CURVE, COMPRESSED_POINT_PREFIX + x)


def _is_point(x: bytes) -> bool:
    try:
        _decode_point(x)
    except ValueError:
        return False
    return True


def _apply_hash_mask(value: bytes, hash_input: bytes, transfer_index: int, choice: int) -> bytes:
    """XOR `value` with the hash of `hash_input`, domain-separated by transfer and choice."""
    mask = hashlib.sha256(bytes([transfer_index, choice]) + hash_input).digest()
    return bytes(value_byte ^ mask_byte for value_byte, mask_byte in zip(value, mask, strict=True))
