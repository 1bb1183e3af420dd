"""Messages between peers: their types, serialisation, size accounting and validation."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from pydantic import ConfigDict, TypeAdapter, ValidationError

from ..core.serialisation import pack_value, unpack_value

# The limit on the payload of one message.
MAX_MESSAGE_BYTES = 512 * 2**20
# The payload size that is counted for a number, a boolean or None.
SCALAR_BYTES = 8

# Named fields. Each is an array or a plain value: a number, a string, bytes, or a list, tuple or
# dict of plain values.
type Message = Mapping[str, Any]
# For each field of a message: an `ArraySpec`, an array of the expected shape and dtype, or a type.
type MessageSpec = Mapping[str, Any]


@dataclass(frozen=True)
class ArraySpec:
    """The expected `shape` and `dtype` of an array. An axis of length None may have any length."""

    shape: tuple[int | None, ...]
    dtype: DTypeLike = np.float64


@dataclass(frozen=True)
class Envelope:
    """A message with its header.

    Attributes:
        step: The name of the protocol step that the message belongs to.
        logical_clock: The length of the longest causal chain of messages that ends in this one.
        message: The payload.
    """

    step: str
    logical_clock: int
    message: Message

    def to_bytes(self) -> bytes:
        """Serialise the envelope for transmission."""
        return pack_value((self.step, self.logical_clock, dict(self.message)))

    @staticmethod
    def from_bytes(data: bytes) -> Envelope:
        """Deserialise `data`. Raise ValueError unless it holds only arrays and plain values."""
        match unpack_value(data, allowed_classes={}):
            case (str(step), int(logical_clock), dict(message)):
                return Envelope(step, logical_clock, message)
        raise ValueError("not a message")


def count_payload_bytes(value: Any) -> int:
    """Return the size in bytes of `value`, a message or a field, without serialisation overhead."""
    match value:
        case np.ndarray():
            return value.nbytes
        case bytes() | str():
            return len(value)
        case Mapping():
            return sum(
                count_payload_bytes(key) + count_payload_bytes(entry)
                for key, entry in value.items()
            )
        case list() | tuple():
            return sum(map(count_payload_bytes, value))
    return SCALAR_BYTES


def freeze_message(message: Message) -> Message:
    """Return `message` with writeable arrays as read-only copies, and NumPy scalars as Python's.

    Peers in one process then behave as they do over a network: neither the sender nor the receiver
    can modify the other's arrays.
    """
    return {name: _freeze_value(value) for name, value in message.items()}


def validate_message(message: Message, spec: MessageSpec) -> None:
    """Raise ValueError, naming the cause, unless `message` matches `spec` and is finite."""
    if message.keys() != spec.keys():
        raise ValueError(f"its fields are not {sorted(spec)}")
    for name, expected in spec.items():
        if isinstance(expected, np.ndarray | ArraySpec):
            _validate_array(name, message[name], expected)
        else:
            _validate_plain_value(name, message[name], expected)


def _freeze_value(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.flags.writeable:
        value = value.copy()
        value.flags.writeable = False
    return value


def _validate_array(name: str, value: Any, expected: np.ndarray | ArraySpec) -> None:
    if not isinstance(value, np.ndarray) or value.dtype != expected.dtype:
        raise ValueError(f"{name} is not an array of type {np.dtype(expected.dtype)}")
    if value.ndim != len(expected.shape) or any(
        expected_length not in (None, actual_length)
        for expected_length, actual_length in zip(expected.shape, value.shape, strict=True)
    ):
        raise ValueError(f"{name} has shape {value.shape}, not {expected.shape}")
    if value.dtype.kind == "f" and not np.isfinite(value).all():
        raise ValueError(f"{name} is not finite")


def _validate_plain_value(name: str, value: Any, expected_type: Any) -> None:
    try:
        _get_type_adapter(expected_type).validate_python(value)
    except ValidationError as error:
        raise ValueError(f"{name} has the wrong type ({error.errors()[0]['msg']})") from None


@cache
def _get_type_adapter(value_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(value_type, config=ConfigDict(strict=True, allow_inf_nan=False))
