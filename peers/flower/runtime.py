"""The runtime behind `--runtime flower`: one `flwr run` on a private SuperLink.

This process (the launcher) submits any number of federated runs to that one Flower run, over a
Unix socket. `server_app.py` describes the socket's protocol.
"""

import importlib.metadata
import importlib.util
import json
import os
import select
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from ...core.errors import InputError
from ...strategies.peer import ProgressCallback, Result
from ..job import Job, Runtime, ignore_event
from .relay import WORKER_STARTUP_SECONDS
from .run_directory import RunDirectory, run_jobs_in_directory
from .subprocesses import FlowerProcesses, open_flower_processes

# The latest Python for which Ray, Flower's simulation engine, has a build.
RAY_PYTHON_VERSION = (3, 14)
PYPROJECT_TEMPLATE = """
[project]
name = "peerfit-simulation"
version = "1.0.0"
description = "Relays the runs of peerfit simulate"
license = "Apache-2.0"

[tool.flwr.app]
publisher = "peerfit"
config.launcher = "{socket_path}"
config.timeout = {timeout_seconds}
components.serverapp = "{package}.server_app:app"
components.clientapp = "{package}.client_app:app"
"""


@contextmanager
def open_flower_runtime(timeout_seconds: float) -> Iterator[Runtime]:
    """Yield a `Runtime` that runs jobs in Flower's simulation engine, and stop Flower on exit.

    Flower starts on the first run, with one SuperNode for each of that run's peers. It has
    `WORKER_STARTUP_SECONDS + timeout_seconds` to start. After that, a run fails if the worker or
    the ServerApp sends no heartbeat for that long.

    Raises InputError if the system is not POSIX, or if Ray is not installed.
    """
    if os.name != "posix":
        raise InputError("`runtime=flower` needs Linux or macOS. On Windows, use WSL.")
    if importlib.util.find_spec("ray") is None:
        raise InputError(_describe_missing_ray())
    with open_flower_processes() as processes, ExitStack() as stack:
        connection: socket.socket | None = None

        def run_jobs(
            jobs: Sequence[Job], progress: ProgressCallback = ignore_event
        ) -> list[Result]:
            nonlocal connection
            if connection is None:
                progress("Starting Flower", 0)
                connection = stack.enter_context(
                    _start_app(processes, len(jobs), WORKER_STARTUP_SECONDS + timeout_seconds)
                )
            relay = partial(_request_relay, processes, connection)
            return run_jobs_in_directory(relay, jobs, progress)

        yield run_jobs


def _describe_missing_ray() -> str:
    """Return an error message with the way to get Ray on the current Python version."""
    requirement = "`runtime=flower` needs Ray, Flower's simulation engine"
    if sys.version_info[:2] > RAY_PYTHON_VERSION:
        # On these versions, flwr[simulation] installs successfully but omits Ray.
        current_version = ".".join(map(str, sys.version_info[:2]))
        supported_version = ".".join(map(str, RAY_PYTHON_VERSION))
        return (
            f"{requirement}, which has no build for Python {current_version}. Use Python "
            f"{supported_version} with peerfit's simulation extra, or `runtime=processes`."
        )
    return (
        f"{requirement}. Install peerfit with its simulation extra, or add it with: "
        f"pip install 'flwr[simulation]=={importlib.metadata.version('flwr')}'"
    )


def _start_app(
    processes: FlowerProcesses, node_count: int, timeout_seconds: float
) -> socket.socket:
    """Start a SuperLink and the simulation app, and return the connection to its ServerApp."""
    app_directory = processes.home_directory / "app"
    socket_path = str(processes.home_directory / "launcher")
    app_directory.mkdir()
    (app_directory / "pyproject.toml").write_text(
        PYPROJECT_TEMPLATE.format(
            socket_path=socket_path, timeout_seconds=timeout_seconds, package=__package__
        )
    )
    # Each Ray worker must replay the rounds that other workers ran, so one worker is the fastest.
    federation_config = (
        f"num-supernodes={node_count} init-args-num-cpus=1 client-resources-num-cpus=1"
    )
    with socket.create_server(socket_path, family=socket.AF_UNIX) as listener:

        def has_pending_connection() -> bool:
            readable, _, _ = select.select([listener], [], [], 0)
            return bool(readable)

        processes.start_superlink(timeout_seconds, "--simulation")
        processes.start_process(
            "flwr", "run", str(app_directory), "--stream", "--federation-config", federation_config
        )
        processes.wait_until(has_pending_connection, timeout_seconds)
        connection, _ = listener.accept()
    connection.settimeout(timeout_seconds)
    return connection


def _request_relay(
    processes: FlowerProcesses,
    connection: socket.socket,
    directory: RunDirectory,
    progress: ProgressCallback,
) -> None:
    """Submit the run in `directory` to the ServerApp, and forward its progress until it ends."""
    with suppress(ConnectionError, TimeoutError), connection.makefile() as lines:
        connection.sendall(f"{json.dumps(str(directory.path))}\n".encode())
        for line in lines:
            update = json.loads(line)
            if update is None:  # The run has ended.
                return
            if update:  # An empty list is a heartbeat.
                stage, fraction_done = update
                progress(stage, fraction_done)
    raise processes.make_error("Flower stopped during the run")
