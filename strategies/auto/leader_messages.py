"""Typed messages that the leader computes from released values and broadcasts to all peers.

A message is published without further noise, so the function that computes it must hold no
reference to a private row.

The leader is the peer that post-processes the totals over all peers and broadcasts the result. A
released value is such a total, including any privacy noise.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from ...communication.aggregation import Arrays
from ...communication.messages import ArraySpec, Message, MessageSpec
from ...privacy.dp.aggregator import Aggregator, NoiseStds
from ...privacy.dp.queries import Queries


def describe_array(*axes: str, dtype: DTypeLike = np.float64) -> dict[str, Any]:
    """Return the metadata of a `LeaderMessage` field: an array of `dtype` with named `axes`."""
    return {"axes": axes, "dtype": dtype}


@dataclass(frozen=True)
class LeaderMessage:
    """The base class of messages. An array field needs metadata from `describe_array`."""

    @classmethod
    def make_format(cls, **axis_lengths: int | None) -> MessageFormat[Self]:
        """Return the format of this class, for these `axis_lengths`. None allows any length."""
        spec = {}
        for message_field in fields(cls):
            metadata = message_field.metadata
            if "axes" in metadata:
                shape = tuple(axis_lengths[axis] for axis in metadata["axes"])
                spec[message_field.name] = ArraySpec(shape, metadata["dtype"])
            else:
                spec[message_field.name] = message_field.type
        return MessageFormat(cls, spec)


@dataclass(frozen=True)
class MessageFormat[M: LeaderMessage]:
    """A message class, and the spec against which a received instance is validated."""

    message_class: type[M]
    spec: MessageSpec


@dataclass(frozen=True)
class LeaderRelease[M: LeaderMessage]:
    """The result of `release_to_leader` at one peer.

    Attributes:
        message: The leader's message, which is identical at all peers.
        local_contributions: This peer's private addend to each total, by query name, including
            its share of the noise.
    """

    message: M
    local_contributions: Arrays


async def release_to_leader[M: LeaderMessage](
    aggregator: Aggregator,
    step: str,
    queries: Queries,
    postprocess: Callable[[Arrays, NoiseStds], M],
    message_format: MessageFormat[M],
) -> LeaderRelease[M]:
    """Sum `queries` over all peers, and return the leader's result of `postprocess`.

    Args:
        aggregator: Computes the totals.
        step: The name of the protocol step.
        queries: The queries by name.
        postprocess: Maps the totals and their noise levels to a message. It must hold no rows.
        message_format: The format of that message.
    """
    release = await aggregator.release_and_postprocess(
        step, queries, partial(_compute_message_fields, postprocess), message_format.spec
    )
    message = message_format.message_class(**release.values)
    return LeaderRelease(message, release.local_contributions)


async def broadcast_leader_message[M: LeaderMessage](
    aggregator: Aggregator,
    step: str,
    compute_message: Callable[[], M],
    message_format: MessageFormat[M],
) -> M:
    """Return the leader's result of `compute_message`, which must hold no rows, at every peer.

    Nothing is summed, and no budget is spent. The other arguments are those of `release_to_leader`.
    """
    values = await aggregator.broadcast_from_leader(
        step, partial(_compute_message_fields, compute_message), message_format.spec
    )
    return message_format.message_class(**values)


def _compute_message_fields[**P](
    compute_message: Callable[P, LeaderMessage], *args: P.args, **kwargs: P.kwargs
) -> Message:
    return vars(compute_message(*args, **kwargs))
