"""Tests of a Flower deployment on a fake Grid: site isolation, timeouts and the lease."""

import itertools
import json
import os
import subprocess
import time
from types import SimpleNamespace

import pytest
from commands import run_peerfit
from flower_grids import (
    FIRST_NODE_ID,
    RUN_ID,
    FakeClock,
    RecordingGrid,
    fake_task_identity,  # noqa: F401
    set_message_id,
)
from flwr.app import Context, Message, RecordDict
from site_processes import create_federation_directory

from peerfit.cli import flower_client, flower_server, flower_site
from peerfit.core.errors import Outcome, RunFailed
from peerfit.peers.flower import deployment, requests
from peerfit.peers.flower.lease import EXPIRY_SECONDS, PAUSE_AFTER_SECONDS, Lease
from peerfit.peers.flower.messages import encode_content
from peerfit.peers.site import open_site
from peerfit.privacy.dp.ledger import read_ledger
from peerfit.workflows.site_data import read_site_dataset

SILENT_NODE_ID = FIRST_NODE_ID
RESPONSIVE_NODE_ID = FIRST_NODE_ID + 1
FINISHED_REPORT = (True, "finished.")


@pytest.fixture
def node_config(tmp_path):
    """The node config of the first of two peers, in a federation with `open` disclosure."""
    split = run_peerfit("split", "--peers=2", "--strategy=hdssl", f"--out={tmp_path}")
    assert split.exit_code == 0
    return {
        "federation": str(tmp_path / "federation.toml"),
        "identity": str(tmp_path / "peer-1"),
        "data": str(tmp_path / "peer-1/data.csv"),
        "out": str(tmp_path / "model"),
    }


@pytest.fixture
def fake_clock(monkeypatch):
    """A fake clock for the deployment's polling loop and its request timeouts."""
    clock = FakeClock()
    for module in deployment, requests:
        monkeypatch.setattr(module, "time", clock)
    return clock


class ScriptedGrid(RecordingGrid):
    """Two nodes: one never replies, and the other replies with each of `statuses` in order.

    If `disconnects` is true, the silent node disconnects after the first request.
    """

    def __init__(self, statuses, disconnects):
        super().__init__(2)
        self.statuses = iter(statuses)
        self.disconnects = disconnects

    def get_node_ids(self):
        if self.disconnects and self.recorded_messages:
            return [RESPONSIVE_NODE_ID]
        return [SILENT_NODE_ID, RESPONSIVE_NODE_ID]

    def push_messages(self, messages):
        for message in messages:
            message_id = str(len(self.recorded_messages))
            set_message_id(message, message_id)
            self.recorded_messages.append(message)
            if message.metadata.dst_node_id == RESPONSIVE_NODE_ID:
                content = encode_content(next(self.statuses))
                self.replies[message_id] = Message(content, reply_to=message)
            yield message_id


def run_failing_server_app(grid, **run_config):
    """Run the ServerApp on `grid`, assert that it raises RunFailed, and return the message."""
    context = Context(RUN_ID, 1, {}, RecordDict(), {"peers": 1} | run_config)
    with pytest.raises(RunFailed) as failure:
        flower_server.app(grid, context)
    return str(failure.value)


def test_consent_in_the_run_config_is_ignored(node_config, capfd):
    grid = RecordingGrid(1, run_config={"allow": "open"}, **node_config)
    assert "failed at 1 of 1 sites" in run_failing_server_app(grid)
    assert "--allow open" in capfd.readouterr().err


def test_error_that_quotes_data_is_not_sent_to_the_superlink(node_config, tmp_path, capfd):
    (tmp_path / "peer-1/data.csv").write_text("x,target\n1,benign\n2,confidential\n")
    grid = RecordingGrid(1, allow="open", **node_config)
    run_failing_server_app(grid)
    assert "confidential" in capfd.readouterr().err
    assert b"confidential" not in grid.get_recorded_bytes()
    assert b"data.csv" not in grid.get_recorded_bytes()


def test_error_names_the_missing_node_config_key(node_config, capfd):
    del node_config["identity"]
    run_failing_server_app(RecordingGrid(1, **node_config))
    assert "--node-config, identity" in capfd.readouterr().err


def test_data_path_in_the_run_config_is_rejected(node_config):
    grid = RecordingGrid(1, allow="open", **node_config)
    assert "own node config" in run_failing_server_app(grid, data="/etc/other.csv")
    assert not grid.recorded_messages


def test_simulation_error_names_the_missing_file(tmp_path, capfd):
    grid = RecordingGrid(2)
    grid.run = SimpleNamespace(primary_task_type="flwr-simulation")
    missing_path = tmp_path / "missing.csv"
    message = run_failing_server_app(grid, data=str(missing_path), target="kind", peers=2)
    assert "missing.csv" in message
    assert "Error: " in capfd.readouterr().err


def test_no_site_starts_until_all_have_connected(node_config):
    grid = RecordingGrid(1, **node_config)
    assert "1 of 2 SuperNodes" in run_failing_server_app(grid, peers=2, timeout=0.1)
    assert not grid.recorded_messages


@pytest.mark.parametrize("rejected_id", [None, ""])
def test_message_rejected_by_the_superlink_fails_its_site(node_config, rejected_id, capfd):
    grid = RecordingGrid(1, **node_config)
    grid.push_messages = lambda messages: [rejected_id]
    assert "failed at 1 of 1 sites" in run_failing_server_app(grid)
    assert "did not accept the message" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("disconnects", "expected_reason"), [(True, "disconnected"), (False, "no reply within 100 s")]
)
def test_run_ends_within_its_timeout_after_losing_a_node(
    disconnects, expected_reason, fake_clock, capfd
):
    """Without the timeout, the remaining site would wait for the lost one indefinitely."""
    grid = ScriptedGrid(itertools.repeat({"tolerates_dropouts": False}), disconnects)
    assert "failed at 2 of 2 sites" in run_failing_server_app(grid, peers=2, timeout=100)
    output = capfd.readouterr().out
    assert expected_reason in output
    assert f"SuperNode {RESPONSIVE_NODE_ID}: stopped" in output
    assert 100 <= fake_clock.elapsed_seconds <= 101


def test_site_that_tolerates_dropouts_finishes_after_the_timeout(fake_clock, capfd):
    running_statuses = [{"tolerates_dropouts": True}] * 400
    grid = ScriptedGrid([*running_statuses, FINISHED_REPORT], disconnects=True)
    assert "failed at 1 of 2 sites" in run_failing_server_app(grid, peers=2, timeout=100)
    assert f"SuperNode {RESPONSIVE_NODE_ID}: finished." in capfd.readouterr().out
    assert fake_clock.elapsed_seconds > 200


def test_reply_timeout_has_a_minimum(fake_clock):
    grid = ScriptedGrid([FINISHED_REPORT], disconnects=False)
    run_failing_server_app(grid, peers=2, timeout=1)
    assert fake_clock.elapsed_seconds >= deployment.MIN_REPLY_TIMEOUT_SECONDS


@pytest.mark.parametrize(
    ("options", "expected"), [([], False), (["--min-peers=3"], True), (["--min-peers=4"], False)]
)
def test_site_tolerates_dropouts_only_with_min_peers(options, expected, tmp_path, monkeypatch):
    create_federation_directory(tmp_path, 4, *options)
    config = {"federation": str(tmp_path / "federation.toml"), "identity": str(tmp_path / "peer-1")}
    monkeypatch.setattr(flower_site, "run_peer_command", lambda *_, **__: None)
    lease = Lease(tmp_path)
    assert flower_site._run_site(config, lease) == FINISHED_REPORT
    assert lease.tolerates_dropouts == expected


def test_site_process_that_exits_without_a_report_fails_the_run(node_config, monkeypatch):
    monkeypatch.setattr(flower_client, "SITE_COMMAND", ["sh", "-c", "sleep 0.3"])
    monkeypatch.setattr(flower_client, "REPLY_TIMEOUT_SECONDS", 0)
    grid = RecordingGrid(1, **node_config)
    assert "failed at 1 of 1 sites" in run_failing_server_app(grid)
    assert len(grid.recorded_messages) > 2
    assert b"exited unexpectedly" in grid.get_recorded_bytes()


def test_site_of_a_stopped_run_spends_no_budget_and_exits(tmp_path, capfd):
    """The second peer connects only after the first peer's lease has stopped being renewed."""
    directory = create_federation_directory(tmp_path, 2)
    first_directory = directory / "peer-1"
    second_directory = directory / "peer-2"
    config = {
        "federation": directory / "federation.toml",
        "identity": first_directory,
        "data": first_directory / "data.csv",
        "out": first_directory / "model",
    }
    lease = Lease.start_holder([*flower_client.SITE_COMMAND, json.dumps(config, default=str)])

    def set_lease_age(seconds):
        renewal_time = time.time() - seconds
        os.utime(lease.directory / "lease", (renewal_time, renewal_time))

    def expire_lease_once_paused(message):
        if message.startswith("Waiting for peer-1, which is up"):
            set_lease_age(EXPIRY_SECONDS)

    set_lease_age(PAUSE_AFTER_SECONDS)
    second_site = open_site(
        directory / "federation.toml", second_directory, log_message=expire_lease_once_paused
    )
    with pytest.raises(RunFailed, match="peer-1 was interrupted"):
        second_site.train_model(read_site_dataset(second_site, second_directory / "data.csv"))
    assert "Flower run was stopped" in capfd.readouterr().err
    assert not lease.directory.exists()
    assert not (first_directory / "model/model.safetensors").exists()
    assert read_ledger(first_directory).entries == []
    assert read_ledger(second_directory).entries == []


def test_lease_expires_immediately_when_the_superexec_exits(monkeypatch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as superexec:
        monkeypatch.setattr(os, "getppid", lambda: superexec.pid)
        lease = Lease.start_holder(["true"])
        assert lease.age_seconds < PAUSE_AFTER_SECONDS
    assert lease.age_seconds > EXPIRY_SECONDS
    lease.remove_directory()


def test_schema_mismatch_details_are_only_logged_locally(node_config, monkeypatch, capfd):
    def raise_mismatch(*_, **__):
        raise RunFailed("glucose is a date at north.", Outcome.MISMATCH)

    monkeypatch.setattr(flower_site, "run_peer_command", raise_mismatch)
    has_finished, exit_message = flower_site._run_site(node_config, Lease(None))
    assert not has_finished
    assert "glucose" not in exit_message
    assert "glucose" in capfd.readouterr().err
