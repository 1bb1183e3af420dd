"""The wire format: a JSON handshake in each direction, followed by a stream of binary frames."""

import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Self

from pydantic import BaseModel, Field

from ...core.errors import Outcome

# Increment this whenever a release can no longer train with peers of the previous release.
PROTOCOL_VERSION = 5
# The maximum payload of one frame. Longer messages are fragmented.
FRAGMENT_BYTES = 2**20
# The maximum length of `CloseMessage.cause`, in characters.
MAX_CAUSE_LENGTH = 4000
# The `CloseMessage.outcome` of a successful run.
FINISHED_OUTCOME = "finished"
# In network byte order: frame_type, received_count, sequence_number, message_length.
FRAME_HEADER = struct.Struct("!BQQQ")

ShortString = Annotated[str, Field(max_length=100)]


class HandshakeMessage(BaseModel):
    """The request of an RPC, and also the first message of its response stream.

    The field names are JSON keys on the wire. Every protocol version must keep `protocol` and
    `name`, so that a version mismatch can be reported.

    Attributes:
        protocol: The sender's `PROTOCOL_VERSION`.
        name: The sender's peer name.
        federation: The digest of the sender's federation file, in hexadecimal.
        purpose: The operation that the sender was started for, such as "train" or "check".
        session: A random ID of the sender's process, which changes if the peer restarts.
        partner: The receiver's session ID as recorded by the sender, or "" if it has none yet.
        received: The number of fragments that the sender has received. In a request, this is
            the sequence number at which the response stream resumes.
        columns: The (type, unit) of each of the sender's columns, by name. It is set only in the
            response to a connectivity check.
    """

    protocol: int
    name: ShortString
    federation: ShortString = ""
    purpose: ShortString = ""
    session: ShortString = ""
    partner: ShortString = ""
    received: Annotated[int, Field(ge=0)] = 0
    columns: dict[str, tuple[str, str]] = {}


class CloseMessage(BaseModel):
    """The payload of the last frame of a stream, which reports how the sender's run ended.

    Attributes:
        outcome: `FINISHED_OUTCOME`, or the type of failure. An outcome added by a later release
            is parsed as a plain string, and forwarded unchanged.
        origin: The name of the peer that first reported the failure, or "" if `cause` names it.
        cause: The error message, which any peer in the federation may receive.
    """

    outcome: Annotated[Outcome | ShortString, Field(union_mode="left_to_right")]
    origin: ShortString = ""
    cause: Annotated[str, Field(max_length=MAX_CAUSE_LENGTH)] = ""


class FrameType(IntEnum):
    """The first byte of a frame."""

    HEARTBEAT = 0
    FRAGMENT = 1
    CLOSE = 2


@dataclass(frozen=True)
class Frame:
    """One message of a response stream, after the handshake.

    Attributes:
        frame_type: Whether this is a heartbeat, a message fragment or the last frame.
        received_count: A cumulative acknowledgement: the number of fragments that the sender has
            received, and that the receiver therefore no longer needs to retransmit.
        sequence_number: In a fragment, its index in the stream. A heartbeat reuses the field for
            the index of the peer that blocks the sender, or the sender's index if it is computing.
        message_length: In a fragment, the length in bytes of the complete message.
        payload: The bytes of a fragment, or a `CloseMessage` as JSON.
    """

    frame_type: FrameType
    received_count: int
    sequence_number: int = 0
    message_length: int = 0
    payload: bytes | memoryview = b""

    def to_bytes(self) -> bytes:
        """Return the encoded header, followed by the payload."""
        header = FRAME_HEADER.pack(
            self.frame_type, self.received_count, self.sequence_number, self.message_length
        )
        return header + self.payload

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Decode `data` without copying its payload. Raise ValueError if the header is invalid."""
        try:
            type_code, received_count, sequence_number, length = FRAME_HEADER.unpack_from(data)
            frame_type = FrameType(type_code)
        except struct.error, ValueError:
            raise ValueError("the frame header is invalid") from None
        payload = memoryview(data)[FRAME_HEADER.size :]
        return cls(frame_type, received_count, sequence_number, length, payload)
