"""Helpers that run the peers of a directory written by `peerfit split`, in processes or threads.

As a script, this module is the `peerfit` command with fault injection. Its first argument is a
key of `FAULTS`, which is injected during the run, or FAULT@STEP, which is injected before the
first message of that step. After its imports it waits for a line on stdin, so that slow start-up
on a loaded machine cannot make a peer time out.
"""

import ctypes
import importlib
import itertools
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
from commands import CommandResult, run_peerfit
from socket_network import find_free_port_range, run_concurrently
from threadpoolctl import threadpool_limits

from peerfit.communication.links import Links
from peerfit.peers.site import open_site
from peerfit.workflows.site_data import read_site_dataset

# If a fault names no step, it precedes the message with this index, not counting `SETUP_STEPS`.
DEFAULT_FAULT_MESSAGE_INDEX = 2
SETUP_STEPS = ("start", "keys")
PROCESS_TIMEOUT_SECONDS = 120


def run_endless_computation():
    """Print "computing", and then multiply matrices on two BLAS threads forever."""
    matrix = np.ones((1500, 1500))
    threadpool_limits(2)
    print("computing", flush=True)
    while True:
        matrix @ matrix


FAULTS = {
    "endless": run_endless_computation,
    "nothing": lambda: None,
    "killed": lambda: signal.raise_signal(signal.SIGKILL),
    # raise_signal takes effect immediately, even when it is called from a worker thread.
    "paused": lambda: signal.raise_signal(signal.SIGSTOP),
    "full disk": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
    # A call through PyDLL holds the GIL, as some computations do.
    "busy": lambda: ctypes.PyDLL(None).sleep(7),
}


def create_federation_directory(directory, peer_count, *options):
    """Run `peerfit split` for `peer_count` peers on free ports, and return its output `directory`.

    Unless `options` override them, the strategy is `auto` and the dataset is WDBC.
    """
    port = find_free_port_range(peer_count + 1)
    result = run_peerfit(
        "split", "--peers", peer_count, "--port", port, "--out", directory, *options
    )
    assert result.exit_code == 0, result.stderr
    return directory


def build_peer_arguments(directory, peer_name, *options):
    """Return the `peerfit peer` arguments for `peer_name` in `directory`, followed by `options`."""
    identity_directory = directory / peer_name
    data_path = identity_directory / "data.csv"
    arguments = ["peer", directory / "federation.toml", "--identity", identity_directory]
    if data_path.exists():
        arguments += ["--data", data_path]
    return [*arguments, "--out", identity_directory / "model", *options]


@contextmanager
def spawn_peer_processes(commands, faults=()):
    """Yield a process for each of `commands`, waiting for `release_processes`. Kill them on exit.

    `faults` has the fault to inject into each of the first processes.
    """
    processes = []
    try:
        for command, fault in itertools.zip_longest(commands, faults, fillvalue="nothing"):
            process = subprocess.Popen(
                [sys.executable, __file__, fault, *map(str, command)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            processes.append(process)
        for process in processes:
            assert process.stdout.readline() == "loaded\n", process.stderr.read()
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def release_processes(*processes):
    """Let `processes`, from `spawn_peer_processes`, start their commands."""
    for process in processes:
        process.stdin.write("\n")
        process.stdin.flush()


def wait_for_process(process):
    """Wait for `process` to exit, and return its exit code and output."""
    stdout, stderr = process.communicate(timeout=PROCESS_TIMEOUT_SECONDS)
    return CommandResult(process.returncode, stdout, stderr)


def run_peer_processes(commands):
    """Run `commands` in concurrent processes, and return each one's exit code and output."""
    with spawn_peer_processes(commands) as processes:
        release_processes(*processes)
        return [wait_for_process(process) for process in processes]


def train_in_threads(
    directory, peer_count, allow=("open",), federation_files=(), logged_messages=None
):
    """Train each peer in a thread, and return each one's result or exception.

    Args:
        directory: The output of `create_federation_directory`.
        peer_count: The number of peers, named peer-1 and so on.
        allow: The consents of every peer, as given with `--allow`.
        federation_files: Replacement federation files, by peer number (from 1).
        logged_messages: A list to which all peers' log messages are appended.
    """
    if logged_messages is None:
        logged_messages = []

    def train_site(peer_number):
        identity_directory = directory / f"peer-{peer_number}"
        federation_file = dict(federation_files).get(peer_number, directory / "federation.toml")
        site = open_site(
            federation_file, identity_directory, allow, log_message=logged_messages.append
        )
        return site.train_model(read_site_dataset(site, identity_directory / "data.csv"))

    return run_concurrently(train_site, range(1, peer_count + 1))


def install_fault(fault_argument):
    """Patch `Links.send_message` to inject `fault_argument`, which is FAULT or FAULT@STEP."""
    fault_name, _, fault_step = fault_argument.partition("@")
    inject_fault = FAULTS[fault_name]
    fault_message_index = 0 if fault_step else DEFAULT_FAULT_MESSAGE_INDEX
    message_counter = itertools.count()
    send_message = Links.send_message

    def send_with_fault(links, receiver, step, message):
        is_counted = (step == fault_step) if fault_step else (step not in SETUP_STEPS)
        if is_counted and next(message_counter) == fault_message_index:
            inject_fault()
        send_message(links, receiver, step, message)

    Links.send_message = send_with_fault


if __name__ == "__main__":
    # The command would import this lazily, after the process has been released.
    importlib.import_module("peerfit.workflows.run_directory")
    from peerfit.cli.main import main

    install_fault(sys.argv.pop(1))
    print("loaded", flush=True)
    input()
    main()
