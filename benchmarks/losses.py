"""Dropout tolerance: five peer processes with `--min-peers 3`, each killed or paused at each step.

    python benchmarks/losses.py [--signals KILL STOP] [--steps keys gradient] [--peers 1 3]

The step `absent` means that the peer never starts. In the last cases, two peers fail in turn.
`delay` is a surviving peer's longest interval between completed collectives. The exit status is
1 if any case fails.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from peerfit.communication.fault_tolerance import FaultTolerantLinks
from peerfit.core.options import PartitionOptions
from peerfit.core.serialisation import pack_value
from peerfit.peers.site import open_site
from peerfit.privacy.dp.ledger import read_spent_budget
from peerfit.workflows.federation_setup import (
    DATA_FILE_NAME,
    FEDERATION_FILE_NAME,
    create_federation_from_data,
)
from peerfit.workflows.site_data import read_site_dataset

PEER_COUNT = 5
MIN_PEER_COUNT = 3
PEER_TIMEOUT_SECONDS = 3.0
MAX_DELAY_SECONDS = PEER_TIMEOUT_SECONDS + 10.0
RESULT_TIMEOUT_SECONDS = 90
FAULT_DELAY_SECONDS = 0.05
DEFAULT_MU = 1
STEPS = ("absent", "keys", "ledgers", "census", "gradient", "errors", "finish")


class Fault(NamedTuple):
    """A signal (`KILL` or `STOP`) that a peer sends itself after its first message of `step`."""

    signal_name: str
    step: str


def run_peer(directory: Path, name: str, fault: Fault | None, connection) -> None:
    """Train as peer `name` of the federation in `directory`, injecting `fault` if given.

    Sends the serialised model, the dropped peers and the delay in seconds on `connection`.
    """
    original_send = FaultTolerantLinks.send_message
    original_collective = FaultTolerantLinks.run_collective
    timestamps = []

    def send_and_inject_fault(links, receiver, step, message):
        # Send first, so that a broadcast may reach only some of its receivers.
        original_send(links, receiver, step, message)
        if fault and step == fault.step:
            time.sleep(FAULT_DELAY_SECONDS)
            os.kill(os.getpid(), signal.Signals[f"SIG{fault.signal_name}"])

    async def run_timed_collective(*arguments):
        outcome = await original_collective(*arguments)
        timestamps.append(time.monotonic())
        return outcome

    FaultTolerantLinks.send_message = send_and_inject_fault
    FaultTolerantLinks.run_collective = run_timed_collective
    site = open_site(directory / FEDERATION_FILE_NAME, directory / name)
    dataset = read_site_dataset(site, directory / name / DATA_FILE_NAME)
    timestamps.append(time.monotonic())
    result = site.train_model(dataset)
    timestamps.append(time.monotonic())
    delay = max(later - earlier for earlier, later in itertools.pairwise(timestamps))
    connection.send((pack_value(result.model), result.dropped_peers, delay))


def run_federation(context, directory: Path, names, faults: dict[str, Fault]) -> list[tuple]:
    """Run the peers `names` of the federation in `directory` as processes of `context`.

    Return (serialised model, dropped peers, delay in seconds) for each peer that is not in `faults`
    and finishes before the timeout.
    """
    processes = []
    connections = {}
    try:
        for name in names:
            fault = faults.get(name)
            if fault and fault.step == "absent":
                continue
            connections[name], child_connection = context.Pipe()
            arguments = (directory, name, fault, child_connection)
            process = context.Process(target=run_peer, args=arguments)
            process.start()
            processes.append(process)
        return [
            connection.recv()
            for name, connection in connections.items()
            if name not in faults and connection.poll(RESULT_TIMEOUT_SECONDS)
        ]
    finally:
        for process in processes:
            process.kill()
            process.join()


def run_case(context, faults: dict[str, Fault]) -> bool:
    """Train with `faults` (by peer name), print the outcome, and return whether the case passed.

    It passes if all peers with no fault finish with the same model, their longest interval between
    collectives is under `MAX_DELAY_SECONDS`, and no peer spends more than `DEFAULT_MU`.
    """
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        first_port = random.randrange(16_000, 30_000)
        options = PartitionOptions(peers=PEER_COUNT, min_peers=MIN_PEER_COUNT, labelled=1)
        federation, _ = create_federation_from_data(
            options, directory, "127.0.0.1", first_port, PEER_TIMEOUT_SECONDS
        )
        names = federation.topology.peer_names
        results = run_federation(context, directory, names, faults)
        mu = max(read_spent_budget(directory / name).mu for name in names)
    models = {model for model, _, _ in results}
    max_delay = max((delay for _, _, delay in results), default=0)
    dropped_peers = next((dropped for _, dropped, _ in results), None)
    has_consensus = len(results) == PEER_COUNT - len(faults) and len(models) == 1
    has_passed = has_consensus and max_delay < MAX_DELAY_SECONDS and mu <= DEFAULT_MU
    description = ", ".join(f"{name} {' at '.join(fault)}" for name, fault in faults.items())
    print(
        f"{'ok' if has_passed else 'FAILED'}  {description}: {len(results)} finished, "
        f"{len(models)} model, delay {max_delay:.1f} s, mu {mu:.3f}, dropped {dropped_peers}",
        flush=True,
    )
    return has_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", nargs="*", default=["KILL", "STOP"])
    parser.add_argument("--steps", nargs="*", default=STEPS)
    parser.add_argument("--peers", nargs="*", type=int, default=range(1, PEER_COUNT + 1))
    options = parser.parse_args()
    combinations = itertools.product(options.steps, options.peers, options.signals)
    cases = [
        {f"peer-{peer_number}": Fault(signal_name, step)}
        for step, peer_number, signal_name in combinations
        if (signal_name, step) != ("STOP", "absent")
    ]
    for first, second in itertools.product(options.signals, repeat=2):
        cases.append({"peer-1": Fault(first, "census"), "peer-2": Fault(second, "gradient")})
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "peerfit.strategies.rows.auto"])
    passed_count = sum(run_case(context, faults) for faults in cases)
    print(f"{passed_count} of {len(cases)} cases passed.")
    sys.exit(passed_count < len(cases))


if __name__ == "__main__":
    main()
