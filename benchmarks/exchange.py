"""Network cost: the time and bytes of one exchange and one sum, and of `auto` with latency.

Peers are timed as processes on loopback. A TCP proxy in front of each counts bytes or adds delay.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import chdir, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from csv_files import write_clustered_csv
from process_timing import PEERFIT_COMMAND, measure_process

from peerfit.communication.collectives import all_gather
from peerfit.datasets.dataset import Dataset
from peerfit.datasets.table import Table
from peerfit.peers.federation import read_federation
from peerfit.peers.site import open_site
from peerfit.strategies.peer import Peer

PEER_COUNT = 8
# The operation, the float count per message, and the number of rounds to average over.
CASES = (("exchange", 50, 100), ("exchange", 50_000, 20), ("sum", 50, 100), ("sum", 50_000, 20))
ONE_WAY_DELAYS_SECONDS = (0.0, 0.05)
READ_BUFFER_BYTES = 2**20

# Returns the current value of an increasing counter: elapsed seconds, or bytes transferred.
type CounterReader = Callable[[], float]


class DelayProxy:
    """A loopback TCP proxy that delays each direction by `delay_seconds` and counts the bytes."""

    def __init__(self) -> None:
        self.delay_seconds = 0.0
        self.byte_count = 0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def forward_port(self, target_port: int) -> str:
        """Listen on a free port that forwards to `target_port`, and return its address."""
        handler = partial(self._handle_connection, target_port)
        startup = asyncio.start_server(handler, "127.0.0.1", 0)
        server = asyncio.run_coroutine_threadsafe(startup, self._loop).result()
        return f"127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def _handle_connection(
        self,
        target_port: int,
        client_reader: asyncio.StreamReader,
        client_writer: asyncio.StreamWriter,
    ) -> None:
        try:
            await asyncio.sleep(2 * self.delay_seconds)  # The round trip of the TCP handshake.
            target_reader, target_writer = await asyncio.open_connection("127.0.0.1", target_port)
        except OSError:
            client_writer.close()
        else:
            await asyncio.gather(
                self._copy_stream(client_reader, target_writer),
                self._copy_stream(target_reader, client_writer),
            )

    async def _copy_stream(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        def write_block(block: bytes) -> None:
            if not writer.is_closing():
                writer.write(block)

        with suppress(OSError):
            while block := await reader.read(READ_BUFFER_BYTES):
                self.byte_count += len(block)
                self._loop.call_later(self.delay_seconds, write_block, block)
        self._loop.call_later(self.delay_seconds, writer.close)


class LoopbackFederation:
    """A federation that `peerfit split` writes to `directory`, with further `options`.

    `direct_path` is its federation file. `proxied_path` is a copy with the addresses of `proxy`.
    """

    def __init__(
        self, directory: Path, first_port: int, proxy: DelayProxy, *options: object
    ) -> None:
        split_options = ("--peers", PEER_COUNT, "--port", first_port, "--out", directory)
        measure_process(*PEERFIT_COMMAND, "split", *split_options, *options)
        self.directory = directory
        self.direct_path = directory / "federation.toml"
        self.proxied_path = directory / "proxied.toml"
        self.federation = read_federation(self.direct_path)
        proxied_identities = tuple(
            identity.model_copy(update={"address": proxy.forward_port(port)})
            for port, identity in enumerate(self.federation.public_identities, start=first_port)
        )
        replace(self.federation, public_identities=proxied_identities).save(self.proxied_path)

    def measure_cases(
        self, executor: Executor, federation_path: Path, read_counter: CounterReader
    ) -> np.ndarray:
        """Return, for each of `CASES`, the largest increase per round of any peer's counter."""
        futures = []
        for identity in self.federation.public_identities:
            arguments = (federation_path, self.directory / identity.name, identity.address)
            futures.append(executor.submit(run_peer, *arguments, read_counter))
        return np.max([future.result() for future in futures], axis=0)

    def measure_training(self) -> tuple[float, int]:
        """Train through the proxy. Return the elapsed seconds and the largest exchange count."""
        start_time = time.perf_counter()
        processes = []
        for identity in self.federation.public_identities:
            peer_directory = self.directory / identity.name
            command = [
                *(*PEERFIT_COMMAND, "peer", self.proxied_path, "--json", "--allow", "open"),
                *("--identity", peer_directory, "--listen", identity.address),
                *("--data", peer_directory / "data.csv", "--out", peer_directory / "model"),
            ]
            processes.append(
                subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
            )
        outputs = [process.communicate() for process in processes]
        if any(process.returncode for process in processes):
            sys.exit("\n".join(stderr for _, stderr in outputs))
        seconds = time.perf_counter() - start_time
        return seconds, max(json.loads(stdout)["exchanges"] for stdout, _ in outputs)


def run_peer(
    federation_path: Path, identity_directory: Path, address: str, read_counter: CounterReader
) -> list[float]:
    """Run `CASES` as the peer in `identity_directory`, listening on `address`.

    Return the increase of `read_counter` per round, for each case.
    """
    site = open_site(federation_path, identity_directory, ["open"], listen_address=address)
    protocol = partial(run_cases, read_counter=read_counter)
    return site.run_protocol(Dataset("empty", Table((), 0)), protocol, "train")


async def run_cases(peer: Peer, read_counter: CounterReader) -> list[float]:
    """Run each of `CASES` at `peer`, and return the increase of `read_counter` per round."""
    links = peer.links
    costs_per_round = []
    for operation, float_count, round_count in CASES:
        message = {"x": np.random.default_rng(links.peer_index).random(float_count)}
        await all_gather(links, "ready", True, bool)
        initial_value = read_counter()
        # A barrier, so that no peer starts before all have read the counter.
        await all_gather(links, "set", True, bool)
        for _ in range(round_count):
            if operation == "exchange":
                messages = dict.fromkeys(links.neighbours, message)
                await links.exchange_messages(operation, messages, message)
            else:
                await peer.sums.total(operation, message, bounds=1.0)
        await all_gather(links, "done", True, bool)
        costs_per_round.append((read_counter() - initial_value) / round_count)
    return costs_per_round


def print_round_costs(federations: dict[str, LoopbackFederation], proxy: DelayProxy) -> None:
    """Print the time and message size of `CASES`. `federations` is keyed by encryption mode."""
    print("| Round | Numbers | Encryption | Milliseconds | Bytes on the wire per message |")
    print("|---|---|---|---|---|")
    for encryption, loopback in federations.items():
        with ProcessPoolExecutor(PEER_COUNT, multiprocessing.get_context("spawn")) as executor:
            durations = loopback.measure_cases(executor, loopback.direct_path, time.perf_counter)
        with ThreadPoolExecutor(PEER_COUNT) as executor:
            byte_counts = loopback.measure_cases(
                executor, loopback.proxied_path, lambda: proxy.byte_count
            )
        messages_per_round = {
            "exchange": 2 * len(loopback.federation.topology.edges),
            "sum": 2 * (PEER_COUNT - 1),
        }
        for case, seconds, byte_count in zip(CASES, durations, byte_counts, strict=True):
            operation, float_count, _ = case
            print(
                f"| {operation} | {float_count:,} | {encryption} | {1e3 * seconds:.1f} | "
                f"{byte_count / messages_per_round[operation]:,.0f} |"
            )


def print_training_times(
    federations: dict[str, LoopbackFederation], proxy: DelayProxy, repeat_count: int
) -> None:
    """Print the median training time of each of `federations`, with and without link delay.

    Each is trained `repeat_count` times. Every run after the first also checks the statistics
    that it releases against the peers' privacy ledgers.
    """
    print("\n| `auto` on | Delay | Seconds | Exchanges |\n|---|---|---|---|")
    for (name, loopback), delay_seconds in product(federations.items(), ONE_WAY_DELAYS_SECONDS):
        proxy.delay_seconds = delay_seconds
        runs = [loopback.measure_training() for _ in range(repeat_count)]
        durations, exchange_counts = zip(*runs, strict=True)
        delay = f"{1e3 * delay_seconds:.0f} ms each way" if delay_seconds else "none"
        print(f"| {name} | {delay} | {statistics.median(durations):.1f} | {exchange_counts[0]} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=17100, help="the first of 8 free ports")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["exchanges", "delay"])
    options = parser.parse_args()
    proxy = DelayProxy()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as directory:
        wdbc = {
            mode: LoopbackFederation(
                Path(directory, mode), options.port, proxy, "--encryption", mode
            )
            for mode in ("on", "off")
        }
        if options.only != "delay":
            print_round_costs(wdbc, proxy)
        if options.only != "exchanges":
            with chdir(directory):
                csv_path = write_clustered_csv(15_000, labelled_fraction=1).resolve()
            large = LoopbackFederation(
                Path(directory, "large"), options.port, proxy, csv_path, "--target", "target"
            )
            federations = {"WDBC": wdbc["on"], "15,000 labels": large}
            print_training_times(federations, proxy, options.repeats)


if __name__ == "__main__":
    main()
