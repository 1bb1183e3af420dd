"""All-reduce: exact sums of named arrays over all peers, computed along the spanning tree."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from ..core.errors import Outcome, RunFailed
from .collectives import broadcast_from_leader, is_leader, reduce_to_leader
from .links import Links
from .messages import ArraySpec, Message, MessageSpec, freeze_message

type Arrays = Mapping[str, np.ndarray]
# A public bound on the absolute value of any one peer's entries: per array name, or for all arrays.
type Bounds = Mapping[str, float] | float | None
# Arrays of this dtype are summed exactly, modulo 2^64. All other arrays are summed as float64.
RingElement = np.uint64


class AllReduce:
    """Sums named arrays up the spanning tree to the leader, which broadcasts the result.

    The leader is the peer at the tree's root. Each peer learns the partial sum of each child's
    subtree. The subclass `SecureAggregation` masks those partial sums. All peers must call the
    same methods in the same order.

    Attributes:
        links: This peer's links to its neighbours.
        reduction_count: The number of reductions started so far.
    """

    def __init__(self, links: Links) -> None:
        self.links = links
        self.reduction_count = 0

    async def total(
        self, step: str, arrays: Mapping[str, ArrayLike], bounds: Bounds = None
    ) -> Arrays:
        """Return the element-wise sum of all peers' `arrays`, as read-only float64 or uint64.

        Args:
            step: The name of the protocol step.
            arrays: This peer's summands. Names and shapes must be equal at all peers.
            bounds: A public bound on the absolute value of each peer's entries. It makes secure
                aggregation about six times cheaper.
        """
        return await self._reduce_and_broadcast(
            step, arrays, lambda totals: totals, _make_spec(arrays), bounds
        )

    async def decide(
        self,
        step: str,
        arrays: Mapping[str, ArrayLike],
        postprocess: Callable[[Arrays], Message],
        spec: MessageSpec,
        bounds: Bounds = None,
    ) -> Message:
        """Sum `arrays` over all peers, and return the leader's `postprocess(totals)` at every peer.

        Computing the result at one peer keeps it identical everywhere, even if it is sensitive to
        floating-point rounding, as a basis or a discrete choice can be.

        While the run can tolerate a dropout, the other peers also receive the totals and call
        `postprocess`, so that any state that it updates is current if one of them becomes the
        leader. They discard their own result, and return the leader's.

        Args:
            step: The name of the protocol step.
            arrays: This peer's summands. Names and shapes must be equal at all peers.
            postprocess: Maps the totals to the message that is broadcast.
            spec: The expected structure of that message.
            bounds: A public bound on the absolute value of each peer's entries.
        """
        if not self.links.tolerates_dropout:
            return await self._reduce_and_broadcast(step, arrays, postprocess, spec, bounds)

        def postprocess_with_totals(totals: Arrays) -> Message:
            # Copy the totals first, because `postprocess` may modify them in place.
            frozen_totals = freeze_message(_prefix_total_names(totals))
            return {**frozen_totals, **postprocess(totals)}

        extended_spec = {**spec, **_prefix_total_names(_make_spec(arrays))}
        result = await self._reduce_and_broadcast(
            step, arrays, postprocess_with_totals, extended_spec, bounds
        )
        if not is_leader(self.links):
            postprocess({name: result[_prefix_total_name(name)].copy() for name in arrays})
        return {name: result[name] for name in spec}

    async def _reduce_and_broadcast(
        self,
        step: str,
        arrays: Mapping[str, ArrayLike],
        postprocess: Callable[[Arrays], Message],
        spec: MessageSpec,
        bounds: Bounds,
    ) -> Message:
        """Sum `arrays` at the leader and broadcast `postprocess(totals)`, as one collective."""
        local_arrays = {
            name: np.asarray(array, _get_dtype(array)) for name, array in arrays.items()
        }
        for array in local_arrays.values():
            if array.dtype != RingElement and not np.isfinite(array).all():
                raise RunFailed(
                    f"The run diverged: the sum for {step!r} is not finite.", Outcome.DIVERGED
                )
        self.reduction_count += 1

        async def run_attempt() -> Message:
            totals = await self._sum_at_leader(step, local_arrays, bounds)
            result = None if totals is None else freeze_message(postprocess(totals))
            return await broadcast_from_leader(self.links, step, result, spec)

        return await self.links.run_collective(step, run_attempt, spec)

    async def _sum_at_leader(
        self, step: str, local_arrays: Arrays, bounds: Bounds
    ) -> Arrays | None:
        """Return the sum of all peers' `local_arrays` at the leader, and None at other peers."""
        return await reduce_to_leader(
            self.links, step, local_arrays, _add_arrays, spec=local_arrays
        )


def _add_arrays(left: Message, right: Message) -> Message:
    return {name: np.asarray(left[name] + right[name]) for name in left}


def _get_dtype(array: ArrayLike) -> type:
    """Return the dtype in which `array` is summed."""
    if isinstance(array, np.ndarray) and array.dtype == RingElement:
        return RingElement
    return np.float64


def _make_spec(arrays: Mapping[str, ArrayLike]) -> MessageSpec:
    return {name: ArraySpec(np.shape(array), _get_dtype(array)) for name, array in arrays.items()}


def _prefix_total_name(name: str) -> str:
    """Return a key for the total `name` that does not collide with a post-processing result."""
    return f"(total) {name}"


def _prefix_total_names(totals: Message) -> Message:
    return {_prefix_total_name(name): total for name, total in totals.items()}
