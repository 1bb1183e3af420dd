"""Collective operations (reduce, broadcast, gather) along the topology's spanning tree.

All peers must call each collective together, with the same `step` name. Messages travel only
between neighbours, and are visible to every peer that relays them. The tree's root is the leader.
"""

from collections.abc import Callable
from typing import Any

from .links import Links
from .messages import Message, MessageSpec


def is_leader(links: Links) -> bool:
    """Return whether the peer that owns `links` is the root of the spanning tree."""
    return links.peer_index == links.topology.spanning_tree.root


async def reduce_to_leader(
    links: Links,
    step: str,
    local_message: Message,
    merge: Callable[[Message, Message], Message],
    spec: MessageSpec,
) -> Message | None:
    """Reduce all peers' messages up the tree. Return the result at the leader, and None elsewhere.

    Args:
        links: This peer's links.
        step: The name of the protocol step.
        local_message: This peer's input.
        merge: Combines the accumulated message with the message of one child's subtree.
        spec: The expected structure of each child's message.
    """
    tree = links.topology.spanning_tree
    accumulated = local_message
    for child in tree.children[links.peer_index]:
        child_message = await links.receive_message(child, step, spec)
        accumulated = merge(accumulated, child_message)
    if is_leader(links):
        return accumulated
    links.send_message(tree.parents[links.peer_index], step, accumulated)
    return None


async def broadcast_from_leader(
    links: Links, step: str, message: Message | None, spec: MessageSpec
) -> Message:
    """Send the leader's message down the tree, and return it at every peer.

    Args:
        links: This peer's links.
        step: The name of the protocol step.
        message: The message to broadcast at the leader, and None at every other peer.
        spec: The expected structure of the message.
    """
    tree = links.topology.spanning_tree
    if message is None:
        message = await links.receive_message(tree.parents[links.peer_index], step, spec)
    for child in tree.children[links.peer_index]:
        links.send_message(child, step, message)
    return message


async def gather_to_leader(
    links: Links, step: str, local_value: Any, value_type: Any
) -> list[Any] | None:
    """Return all peers' values, ordered by peer index, at the leader, and None elsewhere.

    Args:
        links: This peer's links.
        step: The name of the protocol step.
        local_value: This peer's value: a number, string or bytes, or a container of those.
        value_type: The type against which received values are validated.
    """
    tree = links.topology.spanning_tree
    spec = {"values": dict[int, value_type]}
    values_by_peer = {links.peer_index: local_value}
    for child in tree.children[links.peer_index]:
        message = await links.receive_message(child, step, spec)
        if message["values"].keys() != tree.get_subtree(child):
            raise links.make_message_error(
                child, step, "its peer indices do not match the sender's subtree"
            )
        values_by_peer |= message["values"]
    if is_leader(links):
        return [values_by_peer[peer_index] for peer_index in sorted(values_by_peer)]
    links.send_message(tree.parents[links.peer_index], step, {"values": values_by_peer})
    return None


async def gather_and_decide[T](
    links: Links,
    step: str,
    local_value: Any,
    value_type: Any,
    postprocess: Callable[[list[Any]], T],
    result_type: Any,
) -> T:
    """Gather all peers' values at the leader, and return its `postprocess(values)` at every peer.

    Args:
        links: This peer's links.
        step: The name of the protocol step.
        local_value: This peer's value: a number, string or bytes, or a container of those.
        value_type: The type against which received values are validated.
        postprocess: Maps the values, ordered by peer index, to the result, at the leader only.
        result_type: The type against which the broadcast result is validated.
    """
    spec = {"answer": result_type}

    async def run_attempt() -> Message:
        values = await gather_to_leader(links, step, local_value, value_type)
        message = None if values is None else {"answer": postprocess(values)}
        return await broadcast_from_leader(links, step, message, spec)

    result = await links.run_collective(step, run_attempt, spec)
    return result["answer"]


async def all_gather(links: Links, step: str, local_value: Any, value_type: Any) -> list[Any]:
    """Return all peers' values, ordered by peer index, at every peer.

    Args:
        links: This peer's links.
        step: The name of the protocol step.
        local_value: This peer's value: a number, string or bytes, or a container of those.
        value_type: The type against which received values are validated.
    """
    values = await gather_and_decide(links, step, local_value, value_type, list, list[value_type])
    peer_count = links.topology.peer_count
    if len(values) != peer_count:
        parent = links.topology.spanning_tree.parents[links.peer_index]
        raise links.make_message_error(
            parent, step, f"it has {len(values)} values for {peer_count} peers"
        )
    return values
