"""A pseudorandom generator (PRG): the AES-CTR keystream of a key."""

import math

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

WORD_BITS = 64
WORD_BYTES = 8
AES_BLOCK_BYTES = 16


def make_keystream(key: bytes) -> CipherContext:
    """Return an AES-CTR encryptor. Encrypting zero bytes with it yields the keystream of `key`.

    The counter always starts at zero, so each `key` must be used for one purpose only.
    """
    return Cipher(algorithms.AES(key), modes.CTR(bytes(AES_BLOCK_BYTES))).encryptor()


def generate_random_words(key: bytes, shape: tuple[int, ...]) -> np.ndarray:
    """Expand `key` into a read-only array of pseudorandom uint64 words with the given `shape`."""
    keystream = make_keystream(key).update(bytes(WORD_BYTES * math.prod(shape)))
    return np.frombuffer(keystream, "<u8").reshape(shape)
