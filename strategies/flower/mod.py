"""`gossip_mod`, the client side of the gossip strategies.

The wrapped ClientApp receives and returns arrays as under FedAvg. The mod removes the arrays from
each reply, and replaces them with payloads for the neighbours, which are encrypted by default.
"""

import numpy as np
from flwr.app import ArrayRecord, Context, Error, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode

from .messages import (
    RECORD_KEY,
    UNKNOWN_SESSION_REASON,
    BlindingSeedRequest,
    ControlRequest,
    InitRequest,
    MaskedShareRequest,
    RoundReply,
    RoundRequest,
    flatten_arrays,
    pack_record,
    unflatten_arrays,
    unpack_record,
)
from .node_state import NodeState


def gossip_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Store the node's model between rounds, and exchange it with the node's neighbours.

    List this mod first in `ClientApp(mods=[...])`, so that later mods receive plain arrays.

    Args:
        message: A request from GossipAvg or GossipADMM. Any other is passed on unchanged.
        context: The node's context, whose `state` stores the `NodeState`.
        call_next: The next mod, or the ClientApp's handler.
    """
    if RECORD_KEY not in message.content:
        return call_next(message, context)
    request = unpack_record(message.content)
    state = unpack_record(context.state) if RECORD_KEY in context.state else None
    if state is None or state.session_id != request.session_id:
        if not isinstance(request, InitRequest):
            error = Error(ErrorCode.MOD_FAILED_PRECONDITION, UNKNOWN_SESSION_REASON)
            return Message(error, reply_to=message)
        node_id = message.metadata.dst_node_id
        state = NodeState(
            node_id, request.session_id, request.is_encrypted, request.layout, request.model
        )
    if isinstance(request, RoundRequest):
        reply = _run_round(state, request, message, context, call_next)
    else:
        response = _handle_control_request(state, request)
        reply = Message(RecordDict({RECORD_KEY: pack_record(response)}), reply_to=message)
    context.state[RECORD_KEY] = pack_record(state)
    return reply


def _handle_control_request(state: NodeState, request: ControlRequest) -> object:
    match request:
        case InitRequest():
            return state.public_key
        case MaskedShareRequest():
            return state.layout, state.compute_masked_share(request)
        case BlindingSeedRequest():
            return state.derive_blinding_seed(request)


def _run_round(
    state: NodeState,
    request: RoundRequest,
    message: Message,
    context: Context,
    call_next: ClientAppCallable,
) -> Message:
    """Apply the neighbours' payloads, call the ClientApp, and return its reply without arrays."""
    is_training = message.metadata.message_type == MessageType.TRAIN
    state.apply_neighbour_payloads(request)
    weights = state.get_initial_weights() if is_training else state.model
    arrays = unflatten_arrays(state.layout, weights)
    app_records = {name: record for name, record in message.content.items() if name != RECORD_KEY}
    message.content = RecordDict({request.arrays_key: arrays, **app_records})

    reply = call_next(message, context)
    if reply.has_error():
        return reply

    # Remove every ArrayRecord, even from an evaluate reply, so that none reaches the ServerApp.
    array_records = reply.content.array_records
    returned_records = [array_records.pop(name) for name in list(array_records)]
    payloads = {}
    if is_training:
        _store_trained_model(state, returned_records, request.is_admm)
        payloads = state.build_payloads(request)
    reply.content[RECORD_KEY] = pack_record(RoundReply(state.disagreement, payloads))
    return reply


def _store_trained_model(state: NodeState, records: list[ArrayRecord], is_admm: bool) -> None:
    """Validate the ArrayRecords of a train reply, and store their model in `state`."""
    if len(records) != 1:
        raise ValueError(f"A train reply must hold one ArrayRecord, not {len(records)}.")
    layout, model = flatten_arrays(records[0])
    if not np.isfinite(model).all():
        raise ValueError("The trained model contains NaN or infinity, so it was not sent.")
    if is_admm and model.shape != state.model.shape:
        raise ValueError(
            "GossipADMM needs `initial_arrays` with the shapes of the trained model. They have "
            f"{state.model.size} values, and the trained model has {model.size}."
        )
    state.layout = layout
    state.model = model
