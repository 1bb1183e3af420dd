"""A node's state in a gossip session, with its averaging and ADMM updates and its cryptography."""

import secrets
from dataclasses import dataclass, field

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from ...communication.messages import validate_message
from ...core.serialisation import Serialisable, pack_value, unpack_value
from ...privacy.mpc.key_agreement import derive_key
from ...privacy.mpc.pairwise_masks import PairwiseMasks
from ...privacy.mpc.prg import generate_random_words
from ...privacy.mpc.secure_channel import MessageCipher
from .messages import (
    MEAN_FIXED_POINT,
    ArrayLayout,
    BlindingSeedRequest,
    MaskedShareRequest,
    RoundRequest,
)

SALT_BYTES = 16
PRIVATE_KEY_BYTES = 32


@dataclass
class NodeState(Serialisable, tag="gossip node"):
    """What `gossip_mod` stores at one node between messages.

    Attributes:
        is_encrypted: Whether payloads to and from the neighbours are encrypted.
        layout: The arrays that `model` consists of.
        model: The node's flattened model, of shape `(parameter_count,)`.
        private_key: The node's X25519 private key, which is new in each session.
        last_received_rounds: The round of the last payload applied from each neighbour.
        auxiliary_variables: ADMM's variable for the edge to each neighbour, shaped like `model`.
        disagreement: The root mean square difference between `model` and the neighbours' models,
            when payloads were last applied.
    """

    node_id: int
    session_id: bytes
    is_encrypted: bool
    layout: ArrayLayout
    model: np.ndarray
    private_key: bytes = field(
        default_factory=lambda: secrets.token_bytes(PRIVATE_KEY_BYTES), repr=False
    )
    last_received_rounds: dict[int, int] = field(default_factory=dict)
    auxiliary_variables: dict[int, np.ndarray] = field(default_factory=dict)
    disagreement: float = 0.0

    @property
    def public_key(self) -> bytes:
        """The node's raw X25519 public key."""
        return X25519PrivateKey.from_private_bytes(self.private_key).public_key().public_bytes_raw()

    def apply_neighbour_payloads(self, request: RoundRequest) -> None:
        """Update the model, or under ADMM the auxiliary variables, from the payloads in `request`.

        A payload is delivered again if this node's last reply was lost, and is applied only once.
        """
        local_model = self.model
        if request.is_admm:
            # The topology may have changed. The variable of a new edge starts at the local model.
            self.auxiliary_variables = {
                neighbour_id: self.auxiliary_variables.get(neighbour_id, local_model)
                for neighbour_id in request.public_keys
            }
        mean_squared_differences = []
        for sender_id, encoded_payload in request.payloads.items():
            payload = self._decode_payload(sender_id, request, encoded_payload)
            if payload["round"] <= self.last_received_rounds.get(sender_id, 0):
                continue
            self.last_received_rounds[sender_id] = payload["round"]
            weight = request.mixing_weights[sender_id]
            difference = payload["model"] - local_model
            mean_squared_differences.append(np.mean(difference**2))
            if request.is_admm:
                previous = self.auxiliary_variables[sender_id]
                reflection = payload["offer"]
                self.auxiliary_variables[sender_id] = (1 - weight) * previous + weight * reflection
            else:
                self.model = self.model + weight * difference
        if mean_squared_differences:
            self.disagreement = float(np.sqrt(np.mean(mean_squared_differences)))

    def get_initial_weights(self) -> np.ndarray:
        """Return the weights `(parameter_count,)` from which the ClientApp starts training.

        Under ADMM, this is the mean of the auxiliary variables, the centre of the proximal term.
        """
        if not self.auxiliary_variables:
            return self.model
        return np.mean(list(self.auxiliary_variables.values()), axis=0)

    def build_payloads(self, request: RoundRequest) -> dict[int, bytes]:
        """Return the encoded payload for each neighbour in `request`, by node ID.

        A payload has the `round` and the `model`. Under ADMM, its `offer` is the reflection 2x - u
        of the edge's auxiliary variable u about the model x.
        """
        payloads = {}
        for receiver_id in request.public_keys:
            payload = {"round": request.round_number, "model": self.model}
            if request.is_admm:
                payload["offer"] = 2 * self.model - self.auxiliary_variables[receiver_id]
            payloads[receiver_id] = self._encode_payload(receiver_id, request, payload)
        return payloads

    def compute_masked_share(self, request: MaskedShareRequest) -> np.ndarray:
        """Return the weighted model in fixed point, plus the masks that `request` specifies.

        Raises ValueError if there would be no pairwise mask, or if a coefficient is out of range.
        """
        other_node_ids = request.public_keys.keys() - {self.node_id}
        if not other_node_ids:
            raise ValueError("The request lists no other node, so the model would be unmasked.")
        max_magnitude = MEAN_FIXED_POINT.max_magnitude
        if np.abs(self.model).max(initial=0) > max_magnitude:
            raise ValueError(
                f"A coefficient's magnitude exceeds the limit of {max_magnitude:.0e}. "
                "Scale the model."
            )
        share = MEAN_FIXED_POINT.encode_values(request.aggregation_weight * self.model)
        if request.blinding_public_key:
            share += generate_random_words(self.derive_blinding_seed(request), share.shape)
        mask_seeds = {
            node_id: self._derive_shared_secret(public_key)
            for node_id, public_key in request.public_keys.items()
        }
        pairwise_mask = PairwiseMasks(self.node_id, mask_seeds).derive_zero_share(
            request.public_keys, f"mean {request.attempt_id}", share.shape
        )
        return share + pairwise_mask

    def derive_blinding_seed(self, request: MaskedShareRequest | BlindingSeedRequest) -> bytes:
        """Return the seed of the blinding mask for the aggregation attempt of `request`."""
        shared_secret = self._derive_shared_secret(request.blinding_public_key)
        return derive_key(shared_secret, f"lock {request.attempt_id}")

    def _encode_payload(self, receiver_id: int, request: RoundRequest, payload: dict) -> bytes:
        """Serialise `payload`. If the session is encrypted, return a salt and the ciphertext."""
        plaintext = pack_value(payload)
        if not self.is_encrypted:
            return plaintext
        salt = secrets.token_bytes(SALT_BYTES)
        cipher = self._make_cipher(
            request.public_keys[receiver_id], self.node_id, receiver_id, salt
        )
        return salt + cipher.encrypt_message(plaintext)

    def _decode_payload(self, sender_id: int, request: RoundRequest, encoded: bytes) -> dict:
        """Invert `_encode_payload`, and validate the payload's arrays against the local model."""
        spec = {"round": int, "model": self.model}
        if request.is_admm:
            spec["offer"] = self.model
        try:
            plaintext = encoded
            if self.is_encrypted:
                salt = encoded[:SALT_BYTES]
                sender_key = request.public_keys[sender_id]
                cipher = self._make_cipher(sender_key, sender_id, self.node_id, salt)
                plaintext = cipher.decrypt_message(encoded[SALT_BYTES:])
            payload = dict(unpack_value(plaintext, allowed_classes={}))
            validate_message(payload, spec)
        except ValueError as error:
            raise ValueError(f"The payload from node {sender_id} is invalid: {error}.") from None
        return payload

    def _make_cipher(
        self, neighbour_public_key: bytes, sender_id: int, receiver_id: int, salt: bytes
    ) -> MessageCipher:
        """Return the cipher of one payload.

        The random `salt` gives each payload a unique key, so a repeated round reuses no nonce.
        """
        shared_secret = self._derive_shared_secret(neighbour_public_key)
        label = f"gossip from {sender_id} to {receiver_id}"
        return MessageCipher(derive_key(shared_secret, label, salt))

    def _derive_shared_secret(self, public_key: bytes) -> bytes:
        private_key = X25519PrivateKey.from_private_bytes(self.private_key)
        return private_key.exchange(X25519PublicKey.from_public_bytes(public_key))
