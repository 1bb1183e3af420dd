"""The processes runtime: its results, its error reporting and the clean-up of its children."""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest
from federations import make_jobs, make_row_partitions

from peerfit.core.errors import InputError
from peerfit.core.serialisation import pack_value
from peerfit.datasets.builtin import load_wdbc
from peerfit.peers.grpc.connection_manager import wait_until
from peerfit.peers.local_runtime import run_jobs_locally
from peerfit.peers.process_runtime import (
    _collect_results_with_dropout,
    _MessageType,
    run_jobs_in_processes,
)
from peerfit.strategies.peer import Result

# The `peerfit` command, patched to print its children's PIDs and block on stdin during training.
PARENT_SCRIPT = """
import multiprocessing, sys
from peerfit.cli import main, terminal

def log_after_pause(text, log_message=terminal.log_message):
    if children := multiprocessing.active_children():
        print(*(child.pid for child in children), flush=True)
        sys.stdin.readline()
    log_message(text)

terminal.log_message = log_after_pause
main.main()
"""
NON_CONVERGING_OPTIONS = ("--set", "solver=paper", "--set", "rho=1e6", "--set", "rounds=100000")
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def make_hdssl_jobs():
    return make_jobs(make_row_partitions(load_wdbc(), 3, 0.2), strategy="hdssl")


def list_live_pids(process_group_id):
    """Return the PIDs in the process group `process_group_id`, excluding zombies."""
    pids = []
    for stat_path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, group_id = stat_path.read_text().rpartition(")")[2].split()[:3]
            if state != "Z" and int(group_id) == process_group_id:
                pids.append(stat_path.parent.name)
    return pids


@contextmanager
def start_endless_simulation():
    """Yield a training `simulate` process and its children's PIDs. On exit, assert that all end."""
    options = ("--strategy", "hdssl", *NON_CONVERGING_OPTIONS, "--peers", "3", "--timeout", "3")
    parent = subprocess.Popen(
        [sys.executable, "-c", PARENT_SCRIPT, "simulate", "--runtime", "processes", *options],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        child_pids = list(map(int, parent.stdout.readline().split()))
        assert len(child_pids) == 3, parent.stderr.read()
        yield parent, child_pids
        wait_until(lambda: not list_live_pids(parent.pid), 30)
        assert list_live_pids(parent.pid) == []
    finally:
        with suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)


@requires_linux
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_children_exit_when_parent_is_signalled(signal_number):
    with start_endless_simulation() as (parent, _):
        if signal_number == signal.SIGINT:  # Ctrl-C signals the entire process group.
            os.killpg(parent.pid, signal_number)
        else:
            os.kill(parent.pid, signal_number)
        assert parent.wait(60) != 0
        _, stderr = parent.communicate(timeout=60)
        assert "Traceback" not in stderr


@requires_linux
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_error_names_killed_or_suspended_child(signal_number):
    with start_endless_simulation() as (parent, child_pids):
        os.kill(sorted(child_pids)[1], signal_number)
        _, stderr = parent.communicate(timeout=60)
        assert parent.returncode == 1
        assert "Error: peer-2 was lost" in stderr


def test_consecutive_runs_match_local_models_and_report_progress():
    expected = [pack_value(result.model) for result in run_jobs_locally(make_hdssl_jobs())]
    stages = []
    for _ in range(2):
        results = run_jobs_in_processes(make_hdssl_jobs(), lambda stage, _: stages.append(stage))
        assert [pack_value(result.model) for result in results] == expected
        assert multiprocessing.active_children() == []
    assert stages


def test_input_error_in_child_is_raised_with_its_message():
    jobs = make_hdssl_jobs()
    invalid_target = replace(jobs[2].data.target, levels=("cat", "dog"))
    jobs[2] = replace(jobs[2], data=replace(jobs[2].data, target=invalid_target))
    with pytest.raises(InputError, match="not one of the classes"):
        run_jobs_in_processes(jobs)


def test_spawn_start_method_with_spaces_in_path_matches_local_model(tmp_path):
    directory = tmp_path / "a directory"
    directory.mkdir()
    (directory / "my script.py").write_text(
        "import multiprocessing\n"
        "from peerfit.cli.main import main\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.set_start_method('spawn')\n"
        "    main()\n"
    )
    for runtime in ("local", "processes"):
        arguments = (
            f"simulate --strategy hdssl --peers 2 --test 0 --runtime {runtime} --out {runtime}"
        )
        command = [sys.executable, "my script.py", *arguments.split()]
        subprocess.run(command, cwd=directory, check=True)
    expected = (directory / "local/model.safetensors").read_bytes()
    actual = (directory / "processes/model.safetensors").read_bytes()
    assert actual == expected


@requires_linux
def test_soft_open_file_limit_is_increased_and_low_hard_limit_is_reported():
    script = """
import resource, multiprocessing.context
del multiprocessing.context.ForkServerContext  # As on Windows.
from peerfit.peers.process_runtime import _raise_open_file_limit
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 400))
_raise_open_file_limit(100)
print(len([open("/dev/null") for _ in range(320)]))
_raise_open_file_limit(120)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "320\n"
    assert "this system allows 400" in result.stderr


def test_result_of_lost_peer_has_no_site_model():
    survivor_pipe, survivor_child_pipe = multiprocessing.Pipe()
    lost_pipe, lost_child_pipe = multiprocessing.Pipe()
    lost_child_pipe.close()
    survivor_child_pipe.send((_MessageType.REPLY, Result("shared", site_model="private")))

    results = _collect_results_with_dropout([survivor_pipe, lost_pipe], ["a", "b"], print)

    actual = [(result.model, result.site_model) for result in results]
    assert actual == [("shared", "private"), ("shared", None)]
