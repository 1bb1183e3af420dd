"""The processes runtime, which runs each peer in a child process, with gRPC over loopback.

The parent controls each child through a pipe. It sends the job and receives the child's port,
then sends all peers' addresses and receives the child's result.
"""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING, Any

from ..core.errors import InputError, Outcome, RunFailed
from ..core.options import DEFAULT_TIMEOUT_SECONDS
from ..strategies.peer import ProgressCallback, Result
from .federation import MAX_NETWORK_PEERS, validate_timeout
from .identity import create_certificate
from .job import Job, ignore_event, train_peer

if TYPE_CHECKING:  # Windows has no fork server.
    from multiprocessing.context import ForkServerContext, SpawnContext

LOOPBACK_HOST = "127.0.0.1"
# Extra time for the remaining children to reply, once one child has replied.
GRACE_PERIOD_SECONDS = 4.0
# The file descriptors that the parent keeps open for each child, and for its other needs.
FILES_PER_PEER = 3
RESERVED_FILE_COUNT = 64
# Modules that NumPy and gRPC import on first use, which every child would otherwise repeat.
LAZY_IMPORTS = ("numpy.ma", "grpc._channel", "grpc._server", "grpc.experimental")


class _MessageType(Enum):
    """The first element of each tuple that a child sends to the parent."""

    REPLY = auto()  # Followed by the child's port or its result.
    PROGRESS = auto()  # Followed by the stage and the completed fraction.
    INPUT_ERROR = auto()  # Followed by the error message.
    RUN_FAILED = auto()  # Followed by the error message and the outcome.


class _ChildExited(RunFailed):
    """A child process exited without reporting an error."""


def run_jobs_in_processes(
    jobs: Sequence[Job],
    progress: ProgressCallback = ignore_event,
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
) -> list[Result]:
    """Train each peer in a child process, and return the results by peer index.

    Every child is killed before this function returns or raises.

    Args:
        jobs: One job for each peer, by peer index.
        progress: Receives the progress of the peer at the root of the spanning tree.
        timeout_seconds: How long a peer may be unreachable before it is considered lost.
    """
    validate_timeout(timeout_seconds)
    if len(jobs) > MAX_NETWORK_PEERS:
        raise InputError(
            f"`runtime=processes` runs at most {MAX_NETWORK_PEERS} peers. Use `runtime=local`."
        )
    _raise_open_file_limit(len(jobs))
    context = _get_process_context(jobs[0])
    certificates = [create_certificate(job.credentials.private_key) for job in jobs]
    peer_names = jobs[0].topology.peer_names
    children = []
    pipes = []
    try:
        for _ in jobs:
            parent_pipe, child_pipe = context.Pipe()
            child = context.Process(target=_run_child, args=(child_pipe,), daemon=True)
            children.append(child)
            child.start()
            child_pipe.close()
            pipes.append(parent_pipe)
        _send_to_children(pipes, [(job, certificates, timeout_seconds) for job in jobs])
        ports = _collect_replies(pipes, peer_names, progress, timeout_seconds)
        addresses = [f"{LOOPBACK_HOST}:{port}" for port in ports]
        _send_to_children(pipes, [addresses] * len(jobs))
        if jobs[0].tolerates_dropout:
            return _collect_results_with_dropout(pipes, peer_names, progress)
        return _collect_replies(pipes, peer_names, progress, timeout_seconds)
    finally:
        for child in children:
            if child.pid:
                child.kill()
                child.join()
                child.close()
        for pipe in pipes:
            pipe.close()


def _raise_open_file_limit(peer_count: int) -> None:
    """Increase the soft limit on open files (256 on macOS) to suffice for `peer_count` children.

    Raise `InputError` if the hard limit is too low.
    """
    if sys.platform == "win32":
        return
    import resource

    required_count = FILES_PER_PEER * peer_count + RESERVED_FILE_COUNT
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)  # Negative if unlimited.
    if 0 <= hard_limit < required_count:
        raise InputError(
            f"{peer_count} processes need {required_count} open files, and this system allows "
            f"{hard_limit}. Raise the limit (ulimit -n), or use `runtime=local`."
        )
    if 0 <= soft_limit < required_count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (required_count, hard_limit))


def _get_process_context(job: Job) -> ForkServerContext | SpawnContext:
    """Return a fork server context that preloads the modules `job` needs, or a spawn context.

    A fork server imports peerfit once for all children. Forking the current process would be
    unsafe, as it has threads. Spawn is used on Windows, and if the program has selected it.
    """
    if multiprocessing.get_start_method(allow_none=True) == "spawn" or sys.platform == "win32":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    preloaded_modules = [
        __name__,
        job.plan.implementation.train.__module__,
        f"{__package__}.grpc.runtime",
        # Each child repeats the imports of the main script, which is usually the CLI.
        "peerfit.cli.main",
        *LAZY_IMPORTS,
    ]
    context.set_forkserver_preload(preloaded_modules)
    return context


def _send_to_children(pipes: Sequence[Connection], values: Sequence[Any]) -> None:
    """Send each of `values` on the corresponding pipe, without blocking.

    Errors are ignored here: a dead or suspended child is reported when its reply is collected.
    """

    def send_value(pipe: Connection, value: Any) -> None:
        with suppress(OSError):
            pipe.send(value)

    for pipe, value in zip(pipes, values, strict=True):
        threading.Thread(target=send_value, args=(pipe, value), daemon=True).start()


def _collect_replies(
    pipes: Sequence[Connection],
    peer_names: Sequence[str],
    progress: ProgressCallback,
    timeout_seconds: float,
) -> list[Any]:
    """Return the next reply from each of `pipes`, or raise the first error of any child."""
    replies: dict[int, Any] = {}
    while len(replies) < len(pipes):
        pending_indices = [index for index in range(len(pipes)) if index not in replies]
        # Children reply at about the same time, so a long wait after the first reply means that
        # one of them is unresponsive.
        wait_seconds = timeout_seconds + GRACE_PERIOD_SECONDS if replies else None
        ready_pipes = wait([pipes[index] for index in pending_indices], wait_seconds)
        if not ready_pipes:
            raise RunFailed(
                f"{peer_names[pending_indices[0]]} was lost: its process is unresponsive.",
                Outcome.PEER_LOST,
            )
        for index in pending_indices:
            if pipes[index] in ready_pipes:
                reply = _receive_reply(pipes[index], peer_names[index], progress)
                if reply is not None:
                    replies[index] = reply
    return [replies[index] for index in range(len(pipes))]


def _collect_results_with_dropout(
    pipes: Sequence[Connection], peer_names: Sequence[str], progress: ProgressCallback
) -> list[Result]:
    """Return a result for each of `pipes`, in a run that continues without lost peers.

    The peers themselves detect a child that exits or is suspended. Such a child's result is a
    copy of a surviving peer's, without its `site_model` (a local refit) and `bytes_sent_by_step`.
    """
    pending_names = dict(zip(pipes, peer_names, strict=True))
    results: dict[str, Result] = {}
    while pending_names:
        ready_pipes = wait(pending_names, GRACE_PERIOD_SECONDS if results else None)
        if not ready_pipes:
            break
        for pipe in [pipe for pipe in pending_names if pipe in ready_pipes]:
            try:
                result = _receive_reply(pipe, pending_names[pipe], progress)
            except _ChildExited:
                if len(pending_names) == 1 and not results:
                    raise
                del pending_names[pipe]
                continue
            if result is not None:
                results[pending_names.pop(pipe)] = result
    surviving_result = next(iter(results.values()))
    lost_peer_result = replace(surviving_result, bytes_sent_by_step={}, site_model=None)
    return [results.get(name, lost_peer_result) for name in peer_names]


def _receive_reply(pipe: Connection, peer_name: str, progress: ProgressCallback) -> Any:
    """Read one message from `pipe`, and return its reply or raise its error.

    A progress message is passed to `progress`, and None is returned.
    """
    try:
        message_type, *arguments = pipe.recv()
    except EOFError, ConnectionError:
        raise _ChildExited(f"{peer_name} was lost: its process ended.", Outcome.PEER_LOST) from None
    match message_type:
        case _MessageType.INPUT_ERROR:
            raise InputError(*arguments)
        case _MessageType.RUN_FAILED:
            raise RunFailed(*arguments)
        case _MessageType.PROGRESS:
            progress(*arguments)
            return None
        case _:
            return arguments[0]


def _run_child(pipe: Connection) -> None:
    """The entry point of a child: train the job received on `pipe`, then wait to be killed."""
    from .grpc.runtime import make_connection_manager, run_peer

    # The parent handles Ctrl-C, and kills the children.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_wait_for_parent_exit, daemon=True).start()

    def report_progress(stage: str, completed_fraction: float) -> None:
        if job.peer_index == job.topology.spanning_tree.root:
            pipe.send((_MessageType.PROGRESS, stage, completed_fraction))

    with suppress(EOFError, ConnectionError):
        job, certificates, timeout_seconds = pipe.recv()
        # Not used as a context manager: the parent receives any failure directly, so the
        # neighbours need no close message.
        connection_manager = make_connection_manager(job, certificates, timeout_seconds)
        try:
            port = connection_manager.start_server(f"{LOOPBACK_HOST}:0")
            pipe.send((_MessageType.REPLY, port))
            addresses = pipe.recv()
            connection_manager.dial_neighbours(addresses)
            result = run_peer(job, connection_manager, train_peer, report_progress)
            pipe.send((_MessageType.REPLY, result))
        except InputError as error:
            pipe.send((_MessageType.INPUT_ERROR, str(error)))
        except RunFailed as error:
            pipe.send((_MessageType.RUN_FAILED, str(error), error.outcome))
        except Exception:
            traceback.print_exc()
            os._exit(1)
    _wait_for_parent_exit()


def _wait_for_parent_exit() -> None:
    """Block until the parent process exits, and then terminate this process."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
