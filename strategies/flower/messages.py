"""The messages between the gossip strategies and `gossip_mod`, and their serialisation.

Each is stored under `RECORD_KEY` in a Flower message, which the mod hides from the ClientApp.
Every request has a `session_id`, which is random for each call of the strategy's `start`.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict

from ...core.serialisation import Serialisable, pack_value, unpack_value
from ...privacy.mpc.fixed_point import FixedPointEncoding

RECORD_KEY = "peerfit.gossip"
# The error reason of a node that has lost its state, and needs a new `InitRequest`.
UNKNOWN_SESSION_REASON = "This node has no state for this gossip session."
# The encoding of the final mean: a resolution of 2e-10, and magnitudes up to 2e9.
MEAN_FIXED_POINT = FixedPointEncoding(word_count=1, fraction_bits=32, max_magnitude=2.0**31 - 1)

# The name, shape and dtype name of each array of a model.
type ArrayLayout = list[tuple[str, tuple[int, ...], str]]


@dataclass(frozen=True)
class InitRequest(Serialisable, tag="gossip greeting"):
    """Starts a session at a node, which replies with its X25519 public key.

    Attributes:
        layout: The arrays that `model` consists of.
        model: The flattened initial model, of shape `(parameter_count,)`.
        is_encrypted: Whether the node encrypts its payloads to its neighbours.
    """

    session_id: bytes
    layout: ArrayLayout
    model: np.ndarray
    is_encrypted: bool


@dataclass(frozen=True)
class RoundRequest(Serialisable, tag="gossip turn"):
    """Delivers the neighbours' payloads to a node, which then trains or evaluates.

    Attributes:
        round_number: Flower's server round, from 1.
        public_keys: The public key of each neighbour, by node ID.
        mixing_weights: The weight (0 to 1) of each neighbour's payload in the node's update.
        payloads: The payloads that the node has not acknowledged yet, by sender.
        is_admm: Whether the update is ADMM's, rather than a weighted mean of the models.
        arrays_key: The key under which the ClientApp expects its ArrayRecord.
    """

    session_id: bytes
    round_number: int
    public_keys: dict[int, bytes]
    mixing_weights: dict[int, float]
    payloads: dict[int, bytes]
    is_admm: bool
    arrays_key: str


@dataclass(frozen=True)
class MaskedShareRequest(Serialisable, tag="gossip release"):
    """Requests a node's masked share of the final mean. The reply is `(layout, share)`.

    Attributes:
        attempt_id: Identifies the aggregation attempt, so that each attempt has new masks.
        public_keys: The keys of the nodes with which this one derives pairwise masks, by node ID.
            Those masks cancel in the sum of all shares.
        aggregation_weight: The factor by which the node multiplies its model.
        blinding_public_key: Empty for all nodes but one. That node also adds a blinding mask,
            which does not cancel, from a seed that it shares with the owner of this key.
    """

    session_id: bytes
    attempt_id: int
    public_keys: dict[int, bytes]
    aggregation_weight: float
    blinding_public_key: bytes


@dataclass(frozen=True)
class BlindingSeedRequest(Serialisable, tag="gossip unlock"):
    """Requests the seed of the blinding mask, once all shares of `attempt_id` have arrived.

    The blinding mask hides the sum of the shares until its seed is released. Two nodes can derive
    the seed, and `blinding_public_key` is the key of the one that is not this request's receiver.
    """

    session_id: bytes
    attempt_id: int
    blinding_public_key: bytes


@dataclass(frozen=True)
class RoundReply(Serialisable, tag="gossip receipt"):
    """A node's reply to a `RoundRequest`, which acknowledges that request's payloads.

    Attributes:
        disagreement: The root mean square difference from the neighbours' models.
        payloads: The payloads for its neighbours, by receiver. Empty after evaluation.
    """

    disagreement: float
    payloads: dict[int, bytes] = field(default_factory=dict)


# The requests that `gossip_mod` handles without calling the ClientApp.
type ControlRequest = InitRequest | MaskedShareRequest | BlindingSeedRequest


def pack_record(value: Any) -> ArrayRecord:
    """Serialise `value` as an ArrayRecord, the only record type that Flower chunks when large."""
    return ArrayRecord({"packed": Array(np.frombuffer(pack_value(value), np.uint8))})


def unpack_record(content: RecordDict) -> Any:
    """Return the value that `pack_record` serialised, from under `RECORD_KEY` in `content`."""
    return unpack_value(content.array_records[RECORD_KEY]["packed"].numpy().tobytes())


def flatten_arrays(record: ArrayRecord) -> tuple[ArrayLayout, np.ndarray]:
    """Return the layout of `record`, and its values as a float64 vector `(parameter_count,)`.

    The vector has the arrays sorted by name, so that its order is the same at every node.
    """
    arrays = {name: array.numpy() for name, array in record.items()}
    layout = [(name, array.shape, array.dtype.name) for name, array in arrays.items()]
    flat_arrays = [arrays[name].ravel() for name in sorted(arrays)]
    # The leading empty array allows an empty record, which `np.concatenate` would reject.
    return layout, np.concatenate([np.zeros(0), *flat_arrays], dtype=np.float64)


def unflatten_arrays(layout: ArrayLayout, model: np.ndarray) -> ArrayRecord:
    """Invert `flatten_arrays`: split the vector `model` into the arrays that `layout` lists.

    Values are rounded for arrays whose dtype is not floating-point.
    """
    arrays = {}
    start = 0
    for name, shape, dtype_name in sorted(layout):
        stop = start + int(np.prod(shape))
        values = model[start:stop]
        if np.dtype(dtype_name).kind != "f":
            values = np.rint(values)
        arrays[name] = Array(values.astype(dtype_name).reshape(shape))
        start = stop
    return ArrayRecord({name: arrays[name] for name, _, _ in layout})
