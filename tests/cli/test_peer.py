"""Tests of `peerfit peer`, with each peer in a separate process."""

import json
import signal
import socket
import time
from contextlib import ExitStack

import pytest
from commands import run_peerfit
from site_processes import (
    build_peer_arguments,
    create_federation_directory,
    release_processes,
    run_peer_processes,
    spawn_peer_processes,
    wait_for_process,
)
from socket_network import TcpProxy, find_free_port_range

from peerfit.datasets.builtin import load_wdbc
from peerfit.datasets.io.csv_writer import write_dataset
from peerfit.peers.federation import read_federation

HDSSL = ("--strategy", "hdssl")
ALLOW_OPEN = ("--allow", "open")
LINE_TOPOLOGY = ("--topology", "line")
TIMEOUT_SECONDS = 4
# How long after the timeout the remaining peers may take to exit.
EXIT_GRACE_SECONDS = 5
PREVIOUS_MODEL_BYTES = b"previous"


def build_all_peer_commands(directory, *options):
    """Return the arguments of `peerfit peer`, with `options`, for each peer in `directory`."""
    peer_names = read_federation(directory / "federation.toml").topology.peer_names
    return [build_peer_arguments(directory, name, *options) for name in peer_names]


def read_model_files(directory):
    """Return the bytes of each peer's saved model in `directory`."""
    return [path.read_bytes() for path in sorted(directory.glob("*/model/model.safetensors"))]


def write_previous_models(directory, peer_count):
    """Write `PREVIOUS_MODEL_BYTES` as the model file of each peer in `directory`."""
    for peer_number in range(1, peer_count + 1):
        model_directory = directory / f"peer-{peer_number}" / "model"
        model_directory.mkdir()
        (model_directory / "model.safetensors").write_bytes(PREVIOUS_MODEL_BYTES)


def assert_identical_models(directory, peer_count):
    model_files = read_model_files(directory)
    assert len(model_files) == peer_count
    assert len(set(model_files)) == 1


def assert_all_succeeded(results):
    assert [result.exit_code for result in results] == [0] * len(results), results


def assert_failed(result, exit_code, expected_message):
    assert result.exit_code == exit_code, result.stderr
    assert expected_message in result.stderr


def test_eight_peers_train_on_wdbc_with_default_options(tmp_path):
    dataset = load_wdbc()
    data_path = tmp_path / "wdbc.csv"
    write_dataset(dataset, data_path, None)
    directory = tmp_path / "name with spaces"
    create_federation_directory(directory, 8, data_path, "--target", "target")

    results = run_peer_processes(build_all_peer_commands(directory, "--json"))
    assert_all_succeeded(results)
    for result in results:
        assert "This run is guarded" in result.stderr
        assert (result.stderr + result.stdout).count("epsilon 4.4") <= 1
        assert result.json["peers"] == 8
        assert result.json["disclosure"] == "guarded"
    assert_identical_models(directory, 8)

    report = (directory / "peer-8/model/report.html").read_text()
    privacy_statement = report.split("officer of peer-8")[1]
    fingerprint = read_federation(directory / "federation.toml").fingerprint
    for expected_text in (fingerprint, "peer-1, peer-2", "One row", "4.38", "69.2%"):
        assert expected_text in privacy_statement

    _, *lines = run_peerfit("predict", directory / "peer-3/model", data_path).stdout.splitlines()
    y_true = [dataset.target.levels[code] for code in dataset.target.values]
    is_correct = [line.split(",")[0] == label for line, label in zip(lines, y_true, strict=True)]
    assert sum(is_correct) > 0.88 * len(is_correct)


def test_killed_peer_is_reported_by_all_and_a_retry_succeeds(tmp_path):
    create_federation_directory(tmp_path, 4, *HDSSL, *LINE_TOPOLOGY, "--timeout", TIMEOUT_SECONDS)
    commands = build_all_peer_commands(tmp_path, *ALLOW_OPEN, "--json")
    write_previous_models(tmp_path, 4)
    with spawn_peer_processes(commands, ["killed"]) as (killed_process, *other_processes):
        release_processes(killed_process, *other_processes)
        assert killed_process.wait(60) == -signal.SIGKILL
        killed_at = time.monotonic()
        results = [wait_for_process(process) for process in other_processes]
        assert time.monotonic() - killed_at < TIMEOUT_SECONDS + EXIT_GRACE_SECONDS
    for result in results:
        assert_failed(result, 1, "Error: peer-1 was lost")
        assert json.loads(result.stdout)["outcome"] == "peer-lost"
        assert "Traceback" not in result.stderr
    assert read_model_files(tmp_path) == [PREVIOUS_MODEL_BYTES] * 4

    assert_all_succeeded(run_peer_processes(commands))
    assert_identical_models(tmp_path, 4)
    assert PREVIOUS_MODEL_BYTES not in read_model_files(tmp_path)


def test_suspended_peer_is_reported_by_all(tmp_path):
    create_federation_directory(tmp_path, 3, *HDSSL, *LINE_TOPOLOGY, "--timeout", TIMEOUT_SECONDS)
    commands = build_all_peer_commands(tmp_path, *ALLOW_OPEN)
    with spawn_peer_processes(commands, ["paused"]) as processes:
        release_processes(*processes)
        for process in processes[1:]:
            assert_failed(wait_for_process(process), 1, "Error: peer-1 was lost")
    assert read_model_files(tmp_path) == []


def test_computation_longer_than_the_timeout_does_not_fail_the_run(tmp_path):
    create_federation_directory(tmp_path, 2, *HDSSL, "--timeout", TIMEOUT_SECONDS)
    commands = build_all_peer_commands(tmp_path, *ALLOW_OPEN)
    with spawn_peer_processes(commands, ["busy"]) as processes:
        release_processes(*processes)
        results = [wait_for_process(process) for process in processes]
    assert_all_succeeded(results)
    assert "Waiting for peer-1, which is up" in results[1].stderr


def test_peer_exits_during_a_computation_if_another_is_terminated(tmp_path):
    create_federation_directory(tmp_path, 2, *HDSSL)
    commands = build_all_peer_commands(tmp_path, *ALLOW_OPEN)
    with spawn_peer_processes(commands, ["endless"]) as (computing_process, other_process):
        release_processes(computing_process, other_process)
        assert computing_process.stdout.readline() == "computing\n"
        other_process.terminate()
        result = wait_for_process(computing_process)
    assert_failed(result, 1, "peer-2 was interrupted")


def test_late_peer_can_check_its_connections_and_then_join(tmp_path):
    create_federation_directory(tmp_path, 2, *HDSSL)
    commands = build_all_peer_commands(tmp_path, *ALLOW_OPEN)
    with spawn_peer_processes(commands) as (late_process, early_process):
        release_processes(early_process)
        log_line = next(line for line in early_process.stderr if line.startswith("Waiting"))
        assert "Waiting for peer-1" in log_line
        assert "nothing is listening" in log_line
        check_result = run_peerfit(*build_peer_arguments(tmp_path, "peer-1", "--check"))
        assert check_result.exit_code == 0
        assert "peer-2: the link works both ways" in check_result.stdout
        release_processes(late_process)
        assert_all_succeeded([wait_for_process(late_process), wait_for_process(early_process)])


def test_terminated_peer_notifies_its_neighbours(tmp_path):
    create_federation_directory(tmp_path, 3, *HDSSL, *LINE_TOPOLOGY)
    commands = build_all_peer_commands(tmp_path, *ALLOW_OPEN)[:2]
    with spawn_peer_processes(commands) as (notified_process, terminated_process):
        release_processes(notified_process, terminated_process)
        # This line is logged once the two are connected.
        next(line for line in notified_process.stderr if "peer-2, which is" in line)
        terminated_process.send_signal(signal.SIGTERM)
        notified_result = wait_for_process(notified_process)
        terminated_result = wait_for_process(terminated_process)
    assert_failed(notified_result, 1, "peer-2 was interrupted")
    assert terminated_result.exit_code == 128 + signal.SIGTERM
    assert "Traceback" not in terminated_result.stderr


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def set_proxy_environment(monkeypatch, proxy_address):
    """Point every proxy environment variable at `proxy_address`, with no exempt hosts."""
    for variable in "http_proxy", "https_proxy", "grpc_proxy", "all_proxy":
        monkeypatch.setenv(variable, f"http://{proxy_address}")
        monkeypatch.setenv(variable.upper(), f"http://{proxy_address}")
    for variable in "no_proxy", "NO_PROXY", "no_grpc_proxy":
        monkeypatch.delenv(variable, raising=False)


def test_peers_connect_by_hostname_ipv6_and_port_forward_ignoring_proxies(tmp_path, monkeypatch):
    partition_directory = create_federation_directory(tmp_path / "partitions", 3, *HDSSL)
    first_port = find_free_port_range(4)
    forwarded_port = first_port + 3
    ipv6_host = "[::1]" if has_ipv6_loopback() else "localhost"
    with ExitStack() as stack:
        http_proxy = stack.enter_context(TcpProxy(forwarded_port))
        port_forwarder = stack.enter_context(TcpProxy(forwarded_port))
        addresses = {
            "north": f"localhost:{first_port}",
            "south": port_forwarder.address,
            "west": f"{ipv6_host}:{first_port + 2}",
        }
        card_paths = []
        commands = []
        for peer_number, (name, address) in enumerate(addresses.items(), start=1):
            result = run_peerfit("keygen", name, "--address", address, "--out", tmp_path / name)
            card_paths.append(result.stdout.strip())
            data_path = partition_directory / f"peer-{peer_number}/data.csv"
            data_path.rename(tmp_path / name / "data.csv")
            commands.append(build_peer_arguments(tmp_path, name, *ALLOW_OPEN))
        commands[1] += ["--listen", f"127.0.0.1:{forwarded_port}"]
        options = ["--target", "target", "--classes", "benign,malignant", "--topology", "complete"]
        options += [*HDSSL, "--out", tmp_path / "federation.toml"]
        assert run_peerfit("init", *card_paths, *options).exit_code == 0
        set_proxy_environment(monkeypatch, http_proxy.address)
        assert_all_succeeded(run_peer_processes(commands))
    assert http_proxy.connection_count == 0
    assert port_forwarder.connection_count >= 2
    assert_identical_models(tmp_path, 3)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [(HDSSL, "can rebuild rows"), (("--encryption", "off"), "anyone on")],
)
def test_run_that_can_reveal_rows_requires_consent(tmp_path, options, expected_message):
    create_federation_directory(tmp_path, 2, *options)
    command = build_peer_arguments(tmp_path, "peer-1")
    for consent_options in (), ("--allow", "rerun"):
        result = run_peerfit(*command, *consent_options)
        assert_failed(result, 2, expected_message)
        assert "--allow open" in result.stderr
        assert "Listening" not in result.stderr
    assert "open or rerun" in run_peerfit(*command, "--allow", "all").stderr


def test_check_reports_unreachable_neighbours(tmp_path):
    create_federation_directory(tmp_path, 2, *HDSSL)
    result = run_peerfit(*build_peer_arguments(tmp_path, "peer-1", "--check", "--timeout", 1))
    assert_failed(result, 1, "no link with peer-2")
    assert "data.csv has 285 rows" in result.stdout
    assert "peer-2: at 127.0.0.1:" in result.stdout
    assert read_model_files(tmp_path) == []


def test_local_input_errors_are_reported_before_connecting(tmp_path):
    directory = create_federation_directory(tmp_path / "one", 2, *HDSSL)
    other_directory = create_federation_directory(tmp_path / "other", 2, *HDSSL)
    (tmp_path / "signs.csv").write_text("x,target\n0.5,1\n0.25,-1\n")
    (other_directory / "peer-2/private.key").write_text("damaged")
    expected_message_by_options = {
        ("--data", tmp_path / "signs.csv"): "not one of the classes",
        ("--data", tmp_path / "absent.csv"): "absent.csv",
        ("--identity", other_directory / "peer-1"): "No certificate",
        ("--identity", other_directory / "peer-2"): "is damaged",
        ("--identity", tmp_path): "holds no private.key",
        ("--out", tmp_path / "signs.csv"): "Cannot write",
        ("--listen", "7100"): "HOST:PORT",
        ("--predict", tmp_path): "peerfit predict",
    }
    for options, expected_message in expected_message_by_options.items():
        result = run_peerfit(*build_peer_arguments(directory, "peer-1", *ALLOW_OPEN, *options))
        assert_failed(result, 2, expected_message)
        assert "Listening" not in result.stderr


def test_regression_with_binary_targets_recommends_classes(tmp_path):
    data_path = tmp_path / "all.csv"
    data_path.write_text("x,y\n" + "".join(f"{index / 7},{index % 2}\n" for index in range(20)))
    create_federation_directory(tmp_path, 2, data_path, "--target", "y", "--task", "regression")
    result = run_peerfit(*build_peer_arguments(tmp_path, "peer-1", "--timeout", 0.1))
    assert "look like classes" in result.stderr
    assert "--classes" in result.stderr


def test_check_reports_a_column_that_one_site_lacks(tmp_path):
    create_federation_directory(tmp_path, 2)
    data_path = tmp_path / "peer-2/data.csv"
    data_path.write_text(data_path.read_text().replace("mean radius", "radius"))
    for result in run_peer_processes(build_all_peer_commands(tmp_path, "--check")):
        assert result.exit_code == 1
        assert "lacks the column" in result.stdout + result.stderr


def test_full_disk_at_one_peer_preserves_all_previous_model_shards(tmp_path):
    create_federation_directory(tmp_path, 2, "--split", "columns", "--disclosure", "open")
    write_previous_models(tmp_path, 2)
    # As in the documentation, the dealer has no --out.
    dealer_command = ("peer", tmp_path / "federation.toml", "--identity", tmp_path / "dealer")
    commands = [*build_all_peer_commands(tmp_path, *ALLOW_OPEN)[:2], (*dealer_command, *ALLOW_OPEN)]
    with spawn_peer_processes(commands, ["nothing", "full disk"]) as processes:
        release_processes(*processes)
        owner_result, guest_result, dealer_result = map(wait_for_process, processes)
    assert_failed(guest_result, 1, "peer-2/model/model.safetensors: File too large")
    assert_failed(owner_result, 1, "peer-2 failed")
    assert_failed(dealer_result, 1, "peer-2 failed")
    assert [path.read_bytes() for path in tmp_path.glob("*/model/*")] == [PREVIOUS_MODEL_BYTES] * 2
