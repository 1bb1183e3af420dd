"""Time and traffic of private set intersection (PSI) between peers with half their IDs in common.

All peers run in this process, so the time is that of one core doing every peer's work. The
OpenMined PSI baseline also runs in one process, under --openmined, a Python with `openmined-psi`.
"""

import argparse
import subprocess
import time

import numpy as np

from peerfit.cli.terminal import open_progress_bar
from peerfit.communication.topology import make_peer_names, make_topology
from peerfit.core.serialisation import STRING_DTYPE
from peerfit.datasets.dataset import Dataset
from peerfit.datasets.table import Table
from peerfit.peers.job import make_simulated_jobs
from peerfit.peers.local_runtime import run_protocol_locally
from peerfit.strategies.columns.alignment import align_rows
from peerfit.strategies.peer import Peer
from peerfit.strategies.plan import Plan

# The IDs per peer and the peer count of each run.
CASES = ((100_000, 2), (1_000_000, 2), (100_000, 4))
OPENMINED_ID_COUNT = 100_000
OPENMINED_SCRIPT = """
import sys
import time
import private_set_intersection.python as psi
id_count = int(sys.argv[1])
client_ids = [f"customer-{number}" for number in range(id_count)]
server_ids = [f"customer-{number + id_count // 2}" for number in range(id_count)]
start_time = time.process_time()
client = psi.client.CreateWithNewKey(True)
server = psi.server.CreateWithNewKey(True)
setup = server.CreateSetupMessage(1e-9, id_count, server_ids, psi.DataStructure.RAW)
response = server.ProcessRequest(client.CreateRequest(client_ids))
assert len(client.GetIntersection(setup, response)) == id_count // 2
print(time.process_time() - start_time)
"""


def measure_matching(id_count: int, peer_count: int) -> tuple[float, float, int]:
    """Match `id_count` IDs per peer. Return CPU seconds, elapsed seconds and total bytes sent."""
    rng = np.random.default_rng(0)
    common_count = id_count // 2
    partitions = []
    for peer_index in range(peer_count):
        numbers = rng.permutation(id_count)
        numbers[numbers >= common_count] += peer_index * id_count
        ids = np.array([f"customer-{number}" for number in numbers], STRING_DTYPE)
        partitions.append(Dataset("generated", Table((), id_count), ids=ids))
    plan = Plan(target="target", split="columns", strategy="vdssl")
    topology = make_topology("complete", make_peer_names(peer_count))
    jobs = make_simulated_jobs(plan, topology, partitions)

    async def match_ids(peer: Peer) -> int:
        alignment = await align_rows(peer, peer.links.peer_index == 0, require_all_peers=True)
        assert len(alignment.common_row_indices) == common_count
        return peer.links.bytes_sent_by_step.total()

    cpu_start = time.process_time()
    wall_start = time.perf_counter()
    with open_progress_bar() as progress:
        byte_counts = run_protocol_locally(jobs, match_ids, progress)
    return time.process_time() - cpu_start, time.perf_counter() - wall_start, sum(byte_counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--openmined", metavar="PYTHON")
    options = parser.parse_args()
    print(f"{'':14}{'peers':>6}{'IDs each':>11}{'CPU s':>8}{'s':>8}{'MB':>7}")
    for id_count, peer_count in CASES:
        cpu_seconds, wall_seconds, byte_count = measure_matching(id_count, peer_count)
        print(
            f"{'peerfit':14}{peer_count:6}{id_count:11,}{cpu_seconds:8.2f}{wall_seconds:8.2f}"
            f"{byte_count / 1e6:7.0f}",
            flush=True,
        )
    if options.openmined:
        command = [options.openmined, "-c", OPENMINED_SCRIPT, str(OPENMINED_ID_COUNT)]
        cpu_seconds = float(subprocess.check_output(command))
        print(f"{'OpenMined PSI':14}{2:6}{OPENMINED_ID_COUNT:11,}{cpu_seconds:8.2f}")


if __name__ == "__main__":
    main()
