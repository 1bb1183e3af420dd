"""A peer's long-term identity: a P-256 private key and a self-signed certificate.

The private key never leaves the peer's identity directory. The peer's name, address and
certificate are public, and are distributed in a TOML file called a card (`NAME.card`).
"""

import base64
import hashlib
import os
import re
import stat
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)
from pydantic import AfterValidator, BaseModel, ConfigDict, model_validator

from ..core.errors import InputError
from ..core.files import write_file_atomically
from ..core.validation import validate_values
from ..privacy.mpc.key_agreement import CURVE, encode_public_key
from .addresses import normalise_address
from .toml_files import format_commented_toml, open_versioned_toml

KEY_FILE_NAME = "private.key"
KEY_FILE_MODE = 0o600
# The DNS name in every certificate. Peers are identified by pinned certificates, not by address.
TLS_HOST_NAME = "peerfit"
CERTIFICATE_LIFETIME = timedelta(days=3650)
# A certificate is backdated by this much, since another peer's clock may be behind.
MAX_CLOCK_SKEW = timedelta(days=1)
# The length to which SHA-256 is truncated in fingerprints and certificate subjects.
FINGERPRINT_BYTES = 16

CARD_FORMAT_VERSION = 1
CARD_COMMENT = "A peerfit card. It holds no secret: send it to whoever runs `peerfit init`."

PrivateKey = ec.EllipticCurvePrivateKey


def create_key(directory: Path) -> PrivateKey:
    """Generate a private key, save it in `directory` and return it. Never overwrite a key."""
    path = directory / KEY_FILE_NAME
    if path.exists():
        raise InputError(f"{directory} already holds a private key. Choose another `out`.")
    key = ec.generate_private_key(CURVE)
    write_file_atomically(path, encode_key_as_pem(key), KEY_FILE_MODE)
    return key


def load_key(directory: Path) -> PrivateKey:
    """Return the private key in `directory`. Raise `InputError` if it is missing or invalid."""
    path = directory / KEY_FILE_NAME
    if not path.is_file():
        raise InputError(
            f"{directory} holds no {KEY_FILE_NAME}. Give the directory that keygen created."
        )
    try:
        key = load_pem_private_key(path.read_bytes(), password=None)
    except ValueError, TypeError, UnsupportedAlgorithm:
        key = None
    if not isinstance(key, PrivateKey) or key.curve.name != CURVE.name:
        raise InputError(f"{path} is damaged, or is not a key that keygen created.")
    return key


def is_key_exposed(directory: Path) -> bool:
    """Return whether the key file in `directory` grants any POSIX permission to other users."""
    if os.name != "posix":
        return False
    mode = (directory / KEY_FILE_NAME).stat().st_mode
    return bool(mode & (stat.S_IRWXG | stat.S_IRWXO))


def encode_key_as_pem(key: PrivateKey) -> bytes:
    """Return `key` as unencrypted PKCS #8 in PEM."""
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def create_certificate(key: PrivateKey, now: datetime | None = None) -> bytes:
    """Return a self-signed certificate for `key`, as DER, issued at `now` or the current time.

    It is not a CA certificate, so trusting it trusts exactly one peer.
    """
    now = now or datetime.now(UTC)
    # TLS looks up a pinned certificate by its subject, so each key needs a unique subject.
    key_id = hashlib.sha256(encode_public_key(key.public_key())).digest()[:FINGERPRINT_BYTES].hex()
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"peerfit {key_id}")])
    key_usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - MAX_CLOCK_SKEW)
        .not_valid_after(now + CERTIFICATE_LIFETIME)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_HOST_NAME)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(key_usage, critical=True)
        .sign(key, hashes.SHA256())
        .public_bytes(Encoding.DER)
    )


def extract_public_key(certificate_der: bytes) -> bytes:
    """Return the encoded public key of `certificate_der`, after verifying its self-signature.

    Raises:
        ValueError: The certificate is malformed, not self-issued, or not for a P-256 key.
        InvalidSignature: The signature does not verify.
    """
    certificate = x509.load_der_x509_certificate(certificate_der)
    key = certificate.public_key()
    if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != CURVE.name:
        raise ValueError("not a P-256 key")
    certificate.verify_directly_issued_by(certificate)
    return encode_public_key(key)


def require_valid_dates(certificate_der: bytes, peer_name: str) -> None:
    """Raise `InputError`, naming `peer_name`, if `certificate_der` is expired or not yet valid."""
    certificate = x509.load_der_x509_certificate(certificate_der)
    valid_from = certificate.not_valid_before_utc
    valid_until = certificate.not_valid_after_utc
    now = datetime.now(UTC)
    if now > valid_until:
        raise InputError(
            f"The certificate of {peer_name} expired on {valid_until:%Y-%m-%d}. Its owner must run "
            "keygen `renew`, and the federation file must be made again from the new card."
        )
    if now < valid_from:
        raise InputError(
            f"The certificate of {peer_name} is not valid before {valid_from:%Y-%m-%d}. "
            "Check the system clocks."
        )


def format_fingerprint(data: bytes) -> str:
    """Return a truncated SHA-256 hash of `data` in groups of four hex digits, to compare by eye."""
    return hashlib.sha256(data).digest()[:FINGERPRINT_BYTES].hex("-", bytes_per_sep=2)


def _validate_peer_name(name: str) -> str:
    """Return `name`, or raise `InputError` if it is not a valid peer name."""
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise InputError(
            f"{name!r} is not a valid peer name. Use up to 64 letters, digits, dots and hyphens."
        )
    return name


class PublicIdentity(BaseModel):
    """The public part of a peer's identity, as stored in its card and in the federation file.

    Attributes:
        name: The peer's name.
        address: The HOST:PORT that its neighbours dial.
        certificate: Its self-signed certificate, as base64-encoded DER.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: Annotated[str, AfterValidator(_validate_peer_name)]
    address: Annotated[str, AfterValidator(normalise_address)]
    certificate: str

    @model_validator(mode="after")
    def _validate_certificate(self) -> Self:
        try:
            extract_public_key(self.certificate_der)
        except ValueError, InvalidSignature, UnsupportedAlgorithm:
            raise ValueError(
                f"The certificate of {self.name} is damaged. Ask for its card again."
            ) from None
        return self

    @property
    def certificate_der(self) -> bytes:
        """The certificate as DER."""
        return base64.b64decode(self.certificate)

    @property
    def public_key_bytes(self) -> bytes:
        """The encoded public key of the certificate."""
        return extract_public_key(self.certificate_der)

    @property
    def fingerprint(self) -> str:
        """A short hash of the public key, which renewing the certificate does not change."""
        return format_fingerprint(self.public_key_bytes)

    def get_card_path(self, directory: Path) -> Path:
        """Return the path of this identity's card in `directory`."""
        return directory / f"{self.name}.card"

    def save(self, directory: Path) -> None:
        """Write this public identity to `directory`, as the `.card` file that peers exchange."""
        values = {"version": CARD_FORMAT_VERSION, **self.model_dump()}
        text = format_commented_toml(CARD_COMMENT, values)
        write_file_atomically(self.get_card_path(directory), text.encode())


def create_identity(
    name: str, address: str, directory: Path, *, renew: bool = False
) -> PublicIdentity:
    """Write a new private key and its card, and return the public identity.

    Args:
        name: The peer's name.
        address: The HOST:PORT that its neighbours will dial.
        directory: The identity directory to write to.
        renew: If true, keep the existing key, and write only a card with a new certificate.
    """
    # Validate first, so that invalid arguments leave no key file behind.
    name = _validate_peer_name(name)
    address = normalise_address(address)
    key = load_key(directory) if renew else create_key(directory)
    certificate = base64.b64encode(create_certificate(key)).decode()
    identity = PublicIdentity(name=name, address=address, certificate=certificate)
    identity.save(directory)
    return identity


def read_public_identity(path: Path) -> PublicIdentity:
    """Read a peer's public identity from `path`: a `.card` file, or a directory with just one."""
    if path.is_dir():
        card_paths = list(path.glob("*.card"))
        if len(card_paths) != 1:
            raise InputError(f"{path} holds {len(card_paths)} cards. Name a .card file.")
        path = card_paths[0]
    with open_versioned_toml(path, "card", CARD_FORMAT_VERSION) as values:
        return validate_values(PublicIdentity, values)
