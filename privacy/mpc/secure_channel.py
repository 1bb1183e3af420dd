"""End-to-end authenticated encryption between any two peers, routed along the spanning tree.

A peer that relays a message learns its sender, receiver, step name and length, but not its content.
Optional padding hides the length. With encryption off, relays can read the messages.
"""

from collections.abc import Mapping

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from ...communication.links import Links
from ...communication.messages import Envelope, Message, MessageSpec, validate_message
from .key_agreement import PairwiseKeys

# Serialised messages by (sender index, receiver index). Also used as a message spec.
RoutedPayloads = dict[tuple[int, int], bytes]

NONCE_BYTES = 12
# An upper bound on the serialisation overhead of a message with a few arrays.
MAX_FRAMING_BYTES = 1024
# The limit on the padding of one message.
MAX_PADDING_BYTES = 2**24
# ISO/IEC 7816-4 padding is this byte, followed by zeros.
PADDING_MARKER = b"\x80"


class MessageCipher:
    """AES-GCM for one direction of a channel. `key` must not be used for any other channel.

    The nonce is a message counter, so a replayed, dropped or reordered message makes
    authentication fail.
    """

    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCM(key)
        self._message_count = 0

    def encrypt_message(self, plaintext: bytes) -> bytes:
        """Encrypt `plaintext` as the next message, and return the ciphertext with its tag."""
        return self._cipher.encrypt(self._advance_nonce(), plaintext, None)

    def decrypt_message(self, ciphertext: bytes) -> bytes:
        """Decrypt `ciphertext` as the next message. Raise ValueError if authentication fails."""
        try:
            return self._cipher.decrypt(self._advance_nonce(), ciphertext, None)
        except InvalidTag:
            raise ValueError("its ciphertext failed authentication") from None

    def _advance_nonce(self) -> bytes:
        self._message_count += 1
        return self._message_count.to_bytes(NONCE_BYTES)


class SecureChannel:
    """Point-to-point messages between any two peers, relayed over `links`.

    Messages are encrypted with keys derived from `keys`, or are plaintext if `keys` is None.
    """

    def __init__(self, links: Links, keys: PairwiseKeys | None) -> None:
        self._links = links
        self._keys = keys
        self._round_count = 0  # An input to key derivation, so that each round has new keys.

    async def exchange_messages(
        self, step: str, outgoing: Mapping[int, Message], expected_specs: Mapping[int, MessageSpec]
    ) -> dict[int, Message]:
        """Run one round of point-to-point messages, and return those received, by sender index.

        All peers must call this together, even with no messages, because any of them may relay.

        Args:
            step: The name of the protocol step.
            outgoing: The messages to send, by receiver index.
            expected_specs: The structure of each message to receive, by sender index.

        Raises:
            RunFailed: If an expected message is missing, fails authentication or is malformed.
        """
        peer_index = self._links.peer_index
        self._round_count += 1
        payloads: RoutedPayloads = {}
        for receiver, message in outgoing.items():
            payload = Envelope(step, 0, message).to_bytes()
            if self._keys is not None:
                cipher = self._make_cipher(self._keys, peer_index, receiver)
                payload = cipher.encrypt_message(payload)
            payloads[peer_index, receiver] = payload

        payloads = await self._route_payloads(step, payloads)

        received = {}
        for sender, spec in expected_specs.items():
            payload = payloads.get((sender, peer_index), b"")
            try:
                if self._keys is not None:
                    cipher = self._make_cipher(self._keys, sender, peer_index)
                    payload = cipher.decrypt_message(payload)
                received[sender] = _parse_message(payload, spec)
            except ValueError as error:
                raise self._links.make_message_error(sender, step, error) from None
        return received

    async def exchange_padded_messages(
        self,
        step: str,
        outgoing: Mapping[int, Message],
        expected_specs: Mapping[int, MessageSpec],
        payload_bytes: int | None,
    ) -> dict[int, Message]:
        """Run `exchange_messages`, with padding that hides the lengths of messages from relays.

        Args:
            step: The name of the protocol step.
            outgoing: The messages to send, by receiver index.
            expected_specs: The structure of each message to receive, by sender index.
            payload_bytes: Relayed messages of up to this size are padded to one length, subject to
                `MAX_PADDING_BYTES`. None disables padding, and must then be passed at every peer.
        """
        if payload_bytes is None or self._keys is None:
            return await self.exchange_messages(step, outgoing, expected_specs)
        padded_messages = {}
        for receiver, message in outgoing.items():
            content = Envelope(step, 0, message).to_bytes() + PADDING_MARKER
            if self._needs_relay(receiver):
                content = content.ljust(_get_padded_length(len(content), payload_bytes), b"\0")
            padded_messages[receiver] = {"content": content}
        padded_specs = {sender: {"content": bytes} for sender in expected_specs}

        padded_received = await self.exchange_messages(step, padded_messages, padded_specs)

        received = {}
        for sender, message in padded_received.items():
            content = message["content"].rstrip(b"\0")[: -len(PADDING_MARKER)]
            try:
                received[sender] = _parse_message(content, expected_specs[sender])
            except ValueError as error:
                raise self._links.make_message_error(sender, step, error) from None
        return received

    def _needs_relay(self, receiver: int) -> bool:
        """Return whether `receiver` is neither this peer's parent nor its child in the tree."""
        peer_index = self._links.peer_index
        parents = self._links.topology.spanning_tree.parents
        return parents.get(peer_index) != receiver and parents.get(receiver) != peer_index

    def _make_cipher(self, keys: PairwiseKeys, sender: int, receiver: int) -> MessageCipher:
        """Return the cipher for the current round's message from `sender` to `receiver`."""
        other_index = receiver if sender == self._links.peer_index else sender
        purpose = f"mail {self._round_count} from {sender} to {receiver}"
        return MessageCipher(keys.derive_pair_key(other_index, purpose))

    async def _route_payloads(self, step: str, payloads: RoutedPayloads) -> RoutedPayloads:
        """Route this peer's `payloads`, relay those of others, and return those addressed to it.

        A payload moves up the tree until its receiver is in the current subtree, and then down.
        `payloads` is modified in place.
        """
        links = self._links
        tree = links.topology.spanning_tree

        async def receive_payloads(neighbour: int) -> None:
            message = await links.receive_message(neighbour, step, {"parcels": RoutedPayloads})
            payloads.update(message["parcels"])

        def forward_payloads(neighbour: int, receivers: set[int]) -> None:
            routes = [(sender, receiver) for sender, receiver in payloads if receiver in receivers]
            forwarded = {route: payloads.pop(route) for route in routes}
            links.send_message(neighbour, step, {"parcels": forwarded})

        for child in tree.children[links.peer_index]:
            await receive_payloads(child)
        if links.peer_index != tree.root:
            parent = tree.parents[links.peer_index]
            outside_subtree = set(tree.breadth_first_order) - tree.get_subtree(links.peer_index)
            forward_payloads(parent, outside_subtree)
            await receive_payloads(parent)
        for child in tree.children[links.peer_index]:
            forward_payloads(child, tree.get_subtree(child))
        return payloads


def _parse_message(data: bytes, spec: MessageSpec) -> Message:
    """Deserialise the envelope `data`, and return its message, validated against `spec`."""
    message = Envelope.from_bytes(data).message
    validate_message(message, spec)
    return message


def _get_padded_length(length: int, payload_bytes: int) -> int:
    """Return the smallest of a public sequence of lengths that is at least `length` bytes.

    The sequence starts at `payload_bytes` plus framing, and doubles. Its start and its increments
    are capped at `MAX_PADDING_BYTES`.
    """
    padded_length = min(payload_bytes + MAX_FRAMING_BYTES, MAX_PADDING_BYTES)
    while padded_length < length:
        padded_length += min(padded_length, MAX_PADDING_BYTES)
    return padded_length
