"""Tests of the simulation's relay and ClientApp, on a fake Grid with no Flower subprocess."""

import socket
import stat
import time
import tomllib
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import typer
from federations import make_jobs, make_row_partitions
from flower_grids import (
    FIRST_NODE_ID,
    FakeClock,
    RecordingGrid,
    fake_task_identity,  # noqa: F401
)

from peerfit.cli.main import app
from peerfit.core.errors import InputError, RunFailed
from peerfit.core.options import ExperimentOptions, parse_flag_values
from peerfit.core.serialisation import pack_value
from peerfit.core.validation import validate_values
from peerfit.datasets.builtin import load_wdbc
from peerfit.peers.flower import client_app, heartbeat, requests, runtime
from peerfit.peers.flower.hosted_peer import HostedPeer
from peerfit.peers.flower.messages import decode_content, encode_content
from peerfit.peers.flower.relay import relay_messages, wait_for_simulated_nodes
from peerfit.peers.flower.run_directory import RunDirectory, run_jobs_in_directory
from peerfit.peers.job import train_peer
from peerfit.peers.local_runtime import run_jobs_locally, run_protocol_locally
from peerfit.workflows.experiment import load_experiment

LABELLED_FRACTION = 0.3


def run_jobs_on_grid(grid, jobs, timeout_seconds=60):
    """Run `jobs` through the relay on `grid`, and return each peer's result."""
    node_ids = wait_for_simulated_nodes(grid, timeout_seconds)
    return run_jobs_in_directory(partial(relay_messages, grid, node_ids, timeout_seconds), jobs)


def make_hdssl_jobs(peer_count=4, **plan_options):
    """Return the jobs of a small HDSSL run on WDBC, with `plan_options` added to the plan."""
    partitions = make_row_partitions(load_wdbc(), peer_count, LABELLED_FRACTION)
    settings = {"solver": "gossip", "nodes": 8}
    return make_jobs(partitions, strategy="hdssl", settings=settings, **plan_options)


def serialise_models(results):
    return [pack_value(result.model) for result in results]


@pytest.mark.parametrize("encryption", ["on", "off"])
def test_relayed_bytes_contain_coefficients_only_with_encryption_off(encryption):
    min_coefficient_count = 100
    sent_values = []

    def record_first_values(sender, receiver, envelope):
        for value in envelope.message.values():
            if isinstance(value, np.ndarray) and value.dtype == float and value.size:
                sent_values.append(value.flat[0])

    local_results = run_protocol_locally(
        make_hdssl_jobs(encryption=encryption), train_peer, on_message=record_first_values
    )
    candidates = [*sent_values, *local_results[0].model.predictor.weights.flat]
    # A value that is exact in float32, such as 1.0, could match the recorded bytes by chance.
    coefficients = {value for value in candidates if value != np.float32(value)}

    grid = RecordingGrid(4)
    relayed_results = run_jobs_on_grid(grid, make_hdssl_jobs(encryption=encryption))

    assert serialise_models(relayed_results) == serialise_models(local_results)
    recorded_bytes = grid.get_recorded_bytes()
    exposed_count = sum(value.tobytes() in recorded_bytes for value in coefficients)
    assert len(coefficients) > min_coefficient_count
    if encryption == "on":
        assert exposed_count == 0
        assert b'"keys"' not in recorded_bytes
    else:
        assert exposed_count > min_coefficient_count


def test_frames_follow_only_the_edges_of_the_topology():
    peer_count = 5
    grid = RecordingGrid(peer_count)
    run_jobs_on_grid(grid, make_hdssl_jobs(peer_count, topology="line"))
    actual_edges = set()
    # Requests and replies alternate, and the first pair is the node count query.
    for request in grid.recorded_messages[2::2]:
        _, round_requests = decode_content(request)
        for receiver, (_, frames) in round_requests.items():
            actual_edges.update((sender, receiver) for sender, _ in frames)
    expected_edges = {
        (sender, receiver)
        for sender in range(peer_count)
        for receiver in range(peer_count)
        if abs(sender - receiver) == 1
    }
    assert actual_edges == expected_edges


@pytest.mark.parametrize(("peer_count", "node_count"), [(1, 1), (5, 2), (2, 5)])
def test_models_match_the_local_runtime_for_any_node_count(peer_count, node_count):
    actual = run_jobs_on_grid(RecordingGrid(node_count), make_hdssl_jobs(peer_count))
    expected = run_jobs_locally(make_hdssl_jobs(peer_count))
    assert serialise_models(actual) == serialise_models(expected)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"strategy": "hdssl", "settings": {"nodes": 8}}, id="hdssl"),
        pytest.param({"strategy": "dmt-scn", "settings": {"nodes": 25}}, id="dmt-scn"),
        pytest.param({"strategy": "vdssl", "split": "columns"}, id="vdssl-columns"),
        pytest.param({"strategy": "auto"}, id="auto"),
        pytest.param({"strategy": "auto", "split": "columns"}, id="auto-columns"),
    ],
)
def test_new_or_stale_worker_replays_the_journal(monkeypatch, options):
    experiment = load_experiment(ExperimentOptions(peers=3, seed=0, **options))
    rng = np.random.default_rng(0)
    worker_caches = [{}, {}, {}]
    new_worker_probability = 0.05

    def choose_worker_cache(directory):
        if rng.random() < new_worker_probability:
            return {}
        return worker_caches[rng.integers(len(worker_caches))]

    monkeypatch.setattr(client_app, "_get_hosted_peers", choose_worker_cache)
    actual = run_jobs_on_grid(RecordingGrid(3), experiment.make_jobs())
    expected = run_jobs_locally(experiment.make_jobs())
    assert serialise_models(actual) == serialise_models(expected)


@pytest.mark.parametrize(
    "replace_frame",
    [
        pytest.param(lambda frame: [frame[::-1]], id="modified"),
        pytest.param(lambda frame: [frame, frame], id="duplicated"),
    ],
)
def test_modified_or_duplicated_frame_fails_the_run(replace_frame):
    def corrupt_frames(message):
        if message.metadata.message_type != "train.turn":
            return
        directory_path, round_requests = decode_content(message)
        for peer_index, (round_index, frames) in round_requests.items():
            corrupted_frames = [
                (sender, replacement)
                for sender, frame in frames
                for replacement in replace_frame(frame)
            ]
            round_requests[peer_index] = (round_index, corrupted_frames)
        message.content = encode_content((directory_path, round_requests))

    with pytest.raises(RunFailed, match="ciphertext failed authentication") as failure:
        run_jobs_on_grid(RecordingGrid(2, corrupt_frames), make_hdssl_jobs(2))
    assert failure.value.outcome == "bad-message"


def test_input_error_keeps_its_type_and_is_not_relayed():
    grid = RecordingGrid(2)
    with pytest.raises(InputError, match="benign"):
        run_jobs_on_grid(grid, make_hdssl_jobs(2, classes=("malignant", "other")))
    assert b"benign" not in grid.get_recorded_bytes()


def test_run_directory_is_owner_only_and_deleted_after_the_run():
    modes_by_directory = {}

    def record_directory_mode(message):
        request = decode_content(message)
        if request is not None:
            directory = Path(request[0])
            modes_by_directory[directory] = directory.stat().st_mode & 0o777

    run_jobs_on_grid(RecordingGrid(2, record_directory_mode), make_hdssl_jobs(2))
    ((directory, mode),) = modes_by_directory.items()
    assert mode == stat.S_IRWXU
    assert not directory.exists()


@pytest.mark.parametrize("message_type", ["query.count", "train.turn"])
def test_worker_that_never_replies_times_out(message_type):
    grid = RecordingGrid(2)
    pull_messages = grid.pull_messages

    def drop_replies(message_ids):
        replies = pull_messages(message_ids)
        return [reply for reply in replies if reply.metadata.message_type != message_type]

    grid.pull_messages = drop_replies
    with pytest.raises(RunFailed, match=r"no reply within 0\.1 s") as failure:
        run_jobs_on_grid(grid, make_hdssl_jobs(2), timeout_seconds=0.1)
    assert failure.value.outcome == "peer-lost"


def test_heartbeats_extend_the_timeout_of_a_request(monkeypatch):
    last_heartbeat_time = 100
    timeout_seconds = 10
    poll_interval_seconds = 1
    clock = FakeClock()
    monkeypatch.setattr(requests, "time", clock)
    grid = RecordingGrid(1)
    grid.pull_messages = lambda message_ids: []
    pending = requests.PendingRequests(
        grid,
        timeout_seconds,
        read_heartbeat=lambda: min(clock.elapsed_seconds, last_heartbeat_time),
    )
    pending.send_values("query.count", {FIRST_NODE_ID: None})
    (reply,) = pending.wait_for_replies(poll_interval_seconds)
    assert reply.has_error()
    assert clock.elapsed_seconds == last_heartbeat_time + timeout_seconds + poll_interval_seconds


def test_worker_sends_heartbeats_during_a_round(monkeypatch):
    expected_count = 4
    heartbeats = set()
    run_round = HostedPeer.run_round

    def run_slow_round(peer, *arguments):
        deadline = time.monotonic() + 30
        while len(heartbeats) < expected_count and time.monotonic() < deadline:
            heartbeats.add(peer._directory.read_heartbeat())
            time.sleep(0.01)
        return run_round(peer, *arguments)

    monkeypatch.setattr(heartbeat, "HEARTBEAT_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(HostedPeer, "run_round", run_slow_round)
    run_jobs_on_grid(RecordingGrid(1), make_hdssl_jobs(1))
    assert len(heartbeats) == expected_count


def test_launcher_skips_heartbeats_and_times_out_when_they_stop(tmp_path):
    processes = SimpleNamespace(make_error=RunFailed)
    updates = []
    launcher_socket, server_socket = socket.socketpair()
    with launcher_socket, server_socket, pytest.raises(RunFailed, match="stopped during the run"):
        launcher_socket.settimeout(0.1)
        server_socket.sendall(b'[]\n["Training", 0.5]\n[]\n')
        runtime._request_relay(
            processes,
            launcher_socket,
            RunDirectory(tmp_path),
            lambda *update: updates.append(update),
        )
    assert updates == [("Training", 0.5)]


def test_real_site_rejects_simulation_requests():
    with pytest.raises(RunFailed, match="rejects simulation requests"):
        run_jobs_on_grid(RecordingGrid(2, identity="keys"), make_hdssl_jobs(2))


def test_run_config_declares_every_option_of_simulate():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())
    simulate_command = typer.main.get_command(app).commands["simulate"]
    options = {parameter.opts[0].removeprefix("--") for parameter in simulate_command.params}
    assert project["tool"]["flwr"]["app"]["config"].keys() == options - {"runtime"}


def test_run_config_parses_to_the_same_options_as_the_command_line():
    run_config = {
        "data": 'a b.csv, "c,d.csv"',
        "missing": -200,
        "set": "a=1,b=2",
        "classes": "x,y",
        "no-header": True,
        "max-colluders": 2,
    }
    actual = validate_values(ExperimentOptions, parse_flag_values(ExperimentOptions, run_config))
    expected = ExperimentOptions(
        data=("a b.csv", "c,d.csv"),
        missing=("-200",),
        settings={"a": "1", "b": "2"},
        classes=("x", "y"),
        header=False,
        colluders=2,
    )
    assert actual == expected
