"""Serialisation of plain Python values to and from the content of Flower messages."""

from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.constant import ErrorCode

from ...core.errors import Outcome, RunFailed
from ...core.serialisation import pack_value, unpack_value


def encode_content(payload: Any) -> RecordDict:
    """Return Flower message content that holds the serialised `payload`."""
    return RecordDict({"peerfit": ConfigRecord({"value": pack_value(payload)})})


def decode_content(message: Message) -> Any:
    """Return the payload that `encode_content` stored in `message`.

    Only plain values are deserialised, never class instances. Raises RunFailed if `message` is an
    error reply, or if its payload is not bytes.
    """
    if message.has_error():
        description = f"A Flower node failed: {message.error.reason}"
        if message.error.code == ErrorCode.NODE_UNAVAILABLE:
            raise RunFailed(description, Outcome.PEER_LOST)
        raise RunFailed(description)
    serialised_payload = message.content["peerfit"]["value"]
    if not isinstance(serialised_payload, bytes):
        raise RunFailed(
            "A Flower node sent a message whose payload is not bytes.", Outcome.BAD_MESSAGE
        )
    return unpack_value(serialised_payload, allowed_classes={})
