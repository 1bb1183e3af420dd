"""End-to-end tests with Flower's real processes.

Each start of Flower takes seconds, so each test checks several behaviours.
"""

import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from commands import run_peerfit
from loopback import enter_loopback_namespace
from socket_network import find_free_port_range

from peerfit.core.errors import RunFailed
from peerfit.datasets.dataset import ReadOptions
from peerfit.datasets.io.reader import read_dataset
from peerfit.models.model import Model
from peerfit.peers.flower.subprocesses import (
    OFFLINE_ENVIRONMENT,
    find_free_port,
    open_flower_processes,
)

REPOSITORY_ROOT = Path(__file__).parents[3]
FLOWER_DOC_PATH = REPOSITORY_ROOT / "docs/flower.md"
SIMULATE_COMMAND = [sys.executable, "-m", "peerfit.cli", "simulate", "--runtime", "flower"]
TIMEOUT_SECONDS = 180
POLL_INTERVAL_SECONDS = 0.05
# The port of the local SuperLink that a user's `flwr run` starts.
DEFAULT_SUPERLINK_PORT = 39091

# Code appended to a copy of the example app, by file name. Each node records its trained weights,
# and the ServerApp records every message that it sends or receives.
EXAMPLE_INSTRUMENTATION = {
    "client_app.py": """
def fit_proximal(model, *arguments, original_fit=fit_proximal):
    original_fit(model, *arguments)
    with open({weights_path!r}, "ab") as file:
        file.write(model.coef_.tobytes())
""",
    "server_app.py": """
app = ServerApp()

@app.main()
def run_with_recording(grid, context):
    from flwr.common import serde

    def record_messages(messages):
        messages = list(messages)
        with open({traffic_path!r}, "ab") as file:
            for message in messages:
                file.write(serde.message_to_proto(message).SerializeToString())
        with open({events_path!r}, "a") as file:
            for message in messages:
                content = message.content
                message_type = message.metadata.message_type
                if "config" in content:
                    print(message_type, "request", content["config"]["server-round"], file=file)
                if "metrics" in content:
                    print(message_type, "reply", file=file)
        return messages

    push_messages = grid.push_messages
    pull_messages = grid.pull_messages
    grid.push_messages = lambda messages: push_messages(record_messages(messages))
    grid.pull_messages = lambda message_ids: record_messages(pull_messages(message_ids))
    main(grid, context)
""",
}


@pytest.fixture(autouse=True)
def is_network_isolated():
    """Run each test in a loopback-only network namespace if possible, and yield whether it is."""
    with enter_loopback_namespace() as is_isolated:
        yield is_isolated


def run_command(processes, command, working_directory):
    """Run `command` in the environment of `processes`, assert success, and return its stdout."""
    completed = subprocess.run(
        command,
        cwd=working_directory,
        env=processes.environment,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert completed.returncode == 0, completed.stdout + completed.stderr + processes.read_log()
    return completed.stdout


def run_flwr(processes, *arguments):
    return run_command(processes, ["flwr", *map(str, arguments)], REPOSITORY_ROOT)


def run_script(processes, script, working_directory):
    return run_command(processes, ["bash", "-ec", script], working_directory)


def get_run_statuses(processes, *list_arguments):
    """Return the status of each run that `flwr list` shows, the oldest first."""
    runs = json.loads(run_flwr(processes, "list", *list_arguments, "--format", "json"))["runs"]
    return [run["status"] for run in sorted(runs, key=lambda run: run["pending-at"])]


def write_dataset(path):
    """Write a CSV file of 120 rows with the binary target `kind` to `path`, and return `path`."""
    lines = ["x,y,kind\n"]
    for row_index in range(120):
        x = row_index % 7
        y = row_index**2 % 11
        label = "b" if x > 2 else "a"
        lines.append(f"{x},{y},{label}\n")
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(lines))
    return path


def filter_running(processes):
    """Return the psutil `processes` that have not exited and are not zombies."""
    running_processes = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running_processes.append(process)
    return running_processes


def read_documented_scripts(heading):
    """Return the shell code blocks in the section `heading` of docs/flower.md."""
    section = FLOWER_DOC_PATH.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


@pytest.mark.ray
def test_flwr_run_matches_simulate_and_the_example_app_runs(tmp_path):
    data_path = write_dataset(tmp_path / "a directory" / "my rows.csv")
    output_directory = tmp_path / "a directory" / "out"
    options = {
        "target": "kind",
        "strategy": "hdssl",
        "set": "solver=exact",
        "labelled": 0.5,
        "seed": 0,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    local_run = run_peerfit("simulate", data_path, "--peers=3", f"--out={tmp_path}", *flags)

    run_config = " ".join(f"{name}={value!r}" for name, value in options.items())
    run_config += f" data='{data_path}' out='{output_directory}'"
    # With two workers, peers move between them.
    federation_config = "num-supernodes=3 init-args-num-cpus=2 client-resources-num-cpus=1"
    config_arguments = ["--federation-config", federation_config, "--run-config", run_config]
    with open_flower_processes() as processes:
        processes.start_superlink(TIMEOUT_SECONDS, "--simulation")
        log = run_flwr(processes, "run", ".", "--stream", *config_arguments)
        (bundle_directory,) = (processes.home_directory / "apps").iterdir()
        assert {path.name for path in bundle_directory.iterdir()} == {"LICENSE", "pyproject.toml"}
        check_example_app(processes, tmp_path)
        assert get_run_statuses(processes) == ["finished:completed", "finished:completed"]

    report_lines = local_run.stdout.splitlines()[1:]
    assert len(report_lines) > 3
    assert all(line.strip() in log for line in report_lines)
    actual_model = (output_directory / "model.safetensors").read_bytes()
    expected_model = (tmp_path / "model.safetensors").read_bytes()
    assert actual_model == expected_model


def copy_instrumented_example(tmp_path, **recording_paths):
    """Copy the example app into `tmp_path`, with code that writes to `recording_paths`.

    The copy also has a deeply nested virtual environment, which must stay out of the app bundle.
    """
    app_directory = tmp_path / "examples/logistic"
    shutil.copytree(REPOSITORY_ROOT / "examples/logistic", app_directory)
    shutil.copy(REPOSITORY_ROOT / ".gitignore", app_directory)
    nested_directory = app_directory / "env/lib/site-packages/a/b/c/d/e/f/g/h/i/j/k/l"
    nested_directory.mkdir(parents=True)
    (nested_directory / "module.py").touch()
    substitutions = {name: str(path) for name, path in recording_paths.items()}
    for file_name, template in EXAMPLE_INSTRUMENTATION.items():
        with (app_directory / "logistic" / file_name).open("a") as file:
            file.write(template.format(**substitutions))


def check_example_app(processes, tmp_path):
    """Run the example's documented commands with an unreachable proxy, and check its traffic."""
    node_count = 8
    round_count = 2
    feature_count = 30
    weights_path = tmp_path / "weights"
    traffic_path = tmp_path / "traffic"
    events_path = tmp_path / "events"
    copy_instrumented_example(
        tmp_path, weights_path=weights_path, traffic_path=traffic_path, events_path=events_path
    )
    set_proxy = f"unset no_proxy NO_PROXY; export http_proxy=http://127.0.0.1:{find_free_port()}\n"
    (exports,) = read_documented_scripts("Before you call Flower")
    (command,) = read_documented_scripts("Gossip in your own app")
    # Limit Ray to one worker.
    command = command.strip().replace("num-supernodes", "init-args-num-cpus=1 num-supernodes")

    script = f"{set_proxy}{exports}{command} --run-config rounds={round_count}"
    log = run_script(processes, script, tmp_path)

    weights = np.fromfile(weights_path)
    traffic = traffic_path.read_bytes()
    assert len(weights) == node_count * round_count * feature_count, log
    assert len(traffic) > 2 * weights.nbytes, log
    event_counts = Counter(events_path.read_text().splitlines())
    for message_type in "train", "evaluate":
        assert event_counts[f"{message_type} request 1"] == node_count
        assert event_counts[f"{message_type} request 2"] == node_count
        assert event_counts[f"{message_type} reply"] == round_count * node_count
    assert not any(weight.tobytes() in traffic for weight in weights)
    assert "'disagreement'" in log
    accuracy = float(re.search(r"Accuracy ([\d.]+)", log)[1])
    assert accuracy > 0.9


def start_supernode(processes, site_directory, supernode_script):
    """Arrange the files in `site_directory` as the docs assume, and start its SuperNode."""
    run_script(
        processes,
        "mkdir north; mv private.key north; mv data.csv rows.csv; "
        "cp ../federation.toml ../link.crt .",
        site_directory,
    )
    command = supernode_script.strip().replace("out=", "allow='open' out=")
    script = f"cd {site_directory}; {command} --port {find_free_port()}"
    processes.start_process("env", f"FLWR_HOME={site_directory}", "bash", "-ec", script)


@contextmanager
def start_deployment(tmp_path, *split_arguments):
    """Start a SuperLink and two SuperNodes with the commands in docs/flower.md.

    Only the host, the ports and the number of sites differ from the docs. `split_arguments` go to
    `peerfit split`. Yields the `FlowerProcesses`, and the documented script that starts the run.
    """
    run_peerfit("split", *split_arguments, f"--port={find_free_port_range(2)}", f"--out={tmp_path}")
    replacements = {
        "link.example.org": "localhost",
        "0.0.0.0": "127.0.0.1",
        "peers=3": "peers=2",
        "8000": str(find_free_port()),
    }
    certificate_script, superlink_script, supernode_script, launch_script = (
        re.sub("|".join(replacements), lambda match: replacements[match[0]], script)
        for script in read_documented_scripts("Deploy")
    )
    with open_flower_processes() as processes:
        run_script(processes, certificate_script, tmp_path)
        processes.start_process("bash", "-ec", f"cd {tmp_path}; {superlink_script}")
        for site_directory in tmp_path / "peer-1", tmp_path / "peer-2":
            start_supernode(processes, site_directory, supernode_script)
        checkout_directory = processes.home_directory / "checkout"
        checkout_directory.mkdir()
        shutil.copy(REPOSITORY_ROOT / "pyproject.toml", checkout_directory)
        shutil.copy(REPOSITORY_ROOT / "LICENSE", checkout_directory)
        shutil.copy(tmp_path / "link.crt", checkout_directory)
        processes.wait_until(lambda: "SuperNode ID" in processes.read_log(), TIMEOUT_SECONDS)
        yield processes, launch_script


def test_documented_deployment_trains_the_same_model_as_simulate(tmp_path):
    data_path = write_dataset(tmp_path / "rows.csv")
    options = ["--peers=2", "--target=kind", "--strategy=hdssl", "--seed=0"]
    run_peerfit("simulate", data_path, *options, "--test=0", f"--out={tmp_path / 'local'}")
    with start_deployment(tmp_path, data_path, *options) as (processes, launch_script):
        log = run_script(processes, launch_script, processes.home_directory / "checkout")
        rejected_log = run_flwr(
            processes, "run", ".", "consortium", "--stream", "--run-config", "data='x'"
        )
        statuses = get_run_statuses(processes, "consortium")
        assert statuses == ["finished:completed", "finished:failed"], log + processes.read_log()
    assert "\nError: data is for simulations" in rejected_log
    assert log.count(": finished.") == 2
    assert "federation.toml" not in log
    features = read_dataset(data_path, ReadOptions("kind")).features
    expected = Model.load(tmp_path / "local").predict(features)
    for site_directory in tmp_path / "peer-1", tmp_path / "peer-2":
        actual = Model.load(site_directory / "model").predict(features)
        assert np.allclose(actual, expected, atol=1e-5)


def find_site_ancestor(site_directory, program_name):
    """Return the ancestor `program_name` of the site's peer process, or None until it starts."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            command = " ".join(process.cmdline())
            if "flower_site" in command and str(site_directory) in command:
                for ancestor in process.parents():
                    if program_name in (Path(argument).name for argument in ancestor.cmdline()):
                        return ancestor
    return None


def test_deployment_fails_when_a_supernode_is_killed(tmp_path):
    """The other site would wait an hour for the lost one, far longer than `TIMEOUT_SECONDS`."""
    data_path = write_dataset(tmp_path / "rows.csv")
    options = ["--peers=2", "--target=kind", "--strategy=hdssl", "--timeout=3600"]
    with (
        start_deployment(tmp_path, data_path, *options) as (processes, launch_script),
        ThreadPoolExecutor() as executor,
    ):
        processes.wait_until(
            lambda: processes.read_log().count("SuperNode ID") == 2, TIMEOUT_SECONDS
        )
        script = launch_script.replace("timeout=600", "timeout=30")
        checkout_directory = processes.home_directory / "checkout"
        log_future = executor.submit(run_script, processes, script, checkout_directory)
        find_supernode = partial(find_site_ancestor, tmp_path / "peer-2", "flower-supernode")
        processes.wait_until(find_supernode, TIMEOUT_SECONDS)
        supernode = find_supernode()
        for process in supernode, *supernode.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        log = log_future.result()
        assert get_run_statuses(processes, "consortium") == ["finished:failed"]
    assert "A Flower node failed" in log, log
    assert "The run failed at 2 of 2 sites" in log, log


@pytest.mark.ray
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_cleans_up_and_no_other_server_is_contacted(
    signal_number, is_network_isolated, tmp_path
):
    """SIGINT arrives during training, and SIGTERM while Flower is still starting.

    The mock server represents a proxy and a Ray cluster. In an isolated namespace, where the
    default port is certain to be free, it also represents the user's local SuperLink.
    """
    mock_port = DEFAULT_SUPERLINK_PORT if is_network_isolated else 0
    with socket.create_server(("127.0.0.1", mock_port)) as mock_server:
        address = f"127.0.0.1:{mock_server.getsockname()[1]}"
        environment = {
            name: value for name, value in os.environ.items() if name not in OFFLINE_ENVIRONMENT
        }
        for name in "http_proxy", "https_proxy", "grpc_proxy":
            environment[name] = f"http://{address}"
        environment |= {"FLWR_HOME": str(tmp_path), "TMPDIR": str(tmp_path), "RAY_ADDRESS": address}
        with psutil.Popen(
            [*SIMULATE_COMMAND, "--strategy=hdssl", "--peers=8", "--topology=line"],
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as launcher:

            def is_ready_for_signal():
                if signal_number == signal.SIGINT:
                    return any(tmp_path.glob("*/journal*"))
                return len(launcher.children()) == 3  # The SuperLink, SuperExec and `flwr run`.

            while not is_ready_for_signal():
                assert launcher.poll() is None, launcher.stderr.read()
                time.sleep(POLL_INTERVAL_SECONDS)
            descendants = launcher.children(recursive=True)
            child_environment = launcher.children()[0].environ()
            launcher.send_signal(signal_number)
            _, stderr = launcher.communicate(timeout=TIMEOUT_SECONDS)
        contacted_servers, _, _ = select.select([mock_server], [], [], 0)
        assert not contacted_servers
    assert launcher.returncode == 128 + signal_number
    assert "Traceback" not in stderr
    assert not filter_running(descendants)
    assert child_environment.items() >= OFFLINE_ENVIRONMENT.items()
    assert not any(tmp_path.iterdir())
    assert not Path(child_environment["HOME"]).exists()


def test_subprocesses_exit_when_their_launcher_is_killed(tmp_path):
    script = """
from contextlib import ExitStack
from pathlib import Path
from peerfit.peers.flower.subprocesses import FlowerProcesses

processes = FlowerProcesses(ExitStack(), Path())
processes.start_process("sleep", "600")
print("started", flush=True)
input()
"""
    with psutil.Popen(
        [sys.executable, "-c", script], cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as launcher:
        launcher.stdout.readline()
        descendants = launcher.children(recursive=True)
        launcher.kill()
    deadline = time.monotonic() + 30
    while filter_running(descendants) and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL_SECONDS)
    assert descendants
    assert not filter_running(descendants)


def test_error_includes_the_log_of_a_subprocess_that_exits():
    with open_flower_processes() as processes, pytest.raises(RunFailed, match="startup failure"):
        processes.start_process("sh", "-c", "echo startup failure")
        processes.wait_until(lambda: False, TIMEOUT_SECONDS)


@pytest.mark.ray
def test_missing_file_is_reported_before_flower_starts(tmp_path):
    paths = [write_dataset(tmp_path / "present.csv"), tmp_path / "missing.csv"]
    result = run_peerfit("simulate", *paths, "--target=kind", "--runtime=flower")
    assert result.exit_code == 2
    assert "missing.csv" in result.stderr
    assert "Starting Flower" not in result.stderr


@pytest.mark.parametrize(
    ("python_version", "expected", "unexpected"),
    [
        ((3, 14, 0), "pip install 'flwr[simulation]==1.47", "Use Python"),
        ((3, 15, 0), "no build for Python 3.15. Use Python 3.14", "pip install"),
    ],
)
def test_missing_ray_error_depends_on_the_python_version(
    python_version, expected, unexpected, monkeypatch
):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(
        "peerfit.peers.flower.runtime.sys", SimpleNamespace(version_info=python_version)
    )
    result = run_peerfit("simulate", "--runtime=flower")
    assert result.exit_code == 2
    assert expected in result.stderr
    assert unexpected not in result.stderr
