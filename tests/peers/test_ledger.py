"""How real peers use their ledgers: free reruns, consent, caps and the reuse of noise keys."""

import math
import shutil
import subprocess
import sys

import pytest
from commands import run_peerfit
from learner_config import override_learner_config
from site_processes import create_federation_directory, train_in_threads

from peerfit.communication.aggregation import AllReduce
from peerfit.communication.links import Links
from peerfit.core.errors import InputError, Outcome, RunFailed
from peerfit.core.serialisation import pack_value
from peerfit.privacy.dp import mechanism
from peerfit.privacy.dp.ledger import (
    CHECKPOINT_FILE,
    LEDGER_FILE,
    REPLICA_FILE,
    RUNNING_FILE,
    Ledger,
    lock_ledger,
    read_ledger,
    read_spent_budget,
    set_cap,
)
from peerfit.privacy.dp.ledger_files import LedgerEntry
from peerfit.privacy.dp.mechanism import GaussianMechanism
from peerfit.strategies.auto.mlp import MlpConfig
from peerfit.strategies.auto.stage_planning import StageThresholds
from peerfit.strategies.peer import Result

STEPS_BEFORE_CONSENT = {"start", "keys", "target", "ledgers"}
MAX_MU = 1 + 1e-9


def train_model(directory, peer_count=2, allow=(), **options):
    """Train all peers, assert that they succeed, and return the serialised shared model."""
    results = train_in_threads(directory, peer_count, allow, **options)
    assert all(isinstance(result, Result) for result in results), results
    return pack_value(results[0].model)


def transform_rows(path, transform):
    header, *rows = path.read_text().splitlines()
    path.write_text("\n".join([header, *transform(rows)]))


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def directory(tmp_path):
    return create_federation_directory(tmp_path, 2)


@pytest.fixture
def sent_steps(monkeypatch):
    """A list that receives the step name of each message that any peer sends."""
    step_names = []
    send_message = Links.send_message

    def record_and_send(links, receiver, step, message):
        step_names.append(step)
        send_message(links, receiver, step, message)

    monkeypatch.setattr(Links, "send_message", record_and_send)
    return step_names


@pytest.fixture
def noise_keys(monkeypatch):
    """A list that receives the key of each noise draw at any peer."""
    keys = []
    sample_noise = mechanism.sample_discrete_gaussian

    def record_and_sample(key, *arguments):
        keys.append(key)
        return sample_noise(key, *arguments)

    monkeypatch.setattr(mechanism, "sample_discrete_gaussian", record_and_sample)
    return keys


def patch_local_sums(monkeypatch, transform, first_release_index=0):
    """From that release on, replace each local sum by `transform(peer_index, query, local_sum)`."""
    compute_local_sum = GaussianMechanism.compute_local_sum

    def compute_patched_sum(self, query):
        local_sum = compute_local_sum(self, query)
        if self.noise_key_source._release_count < first_release_index:
            return local_sum
        return transform(self.all_reduce.links.peer_index, query, local_sum)

    monkeypatch.setattr(GaussianMechanism, "compute_local_sum", compute_patched_sum)


def test_identical_rerun_is_free_and_gives_the_same_model(directory):
    first_model = train_model(directory)
    first_budget = read_spent_budget(directory / "peer-1")
    transform_rows(directory / "peer-1/data.csv", lambda rows: [f"{row}\r" for row in rows])
    messages = []
    assert train_model(directory, logged_messages=messages) == first_model
    assert sum("released nothing new" in message for message in messages) == 2
    assert read_spent_budget(directory / "peer-1") == first_budget
    assert 0.9 < first_budget.mu <= MAX_MU


def test_noise_is_not_derived_from_the_identity_key_or_the_seed(directory, tmp_path_factory):
    copy = shutil.copytree(directory, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
    assert train_model(directory) != train_model(copy)


def test_changed_rerun_is_refused_at_all_peers_before_a_release(directory, sent_steps, noise_keys):
    train_model(directory)
    data_path = directory / "peer-1/data.csv"
    federation_path = directory / "federation.toml"
    changes = [
        lambda: transform_rows(data_path, reversed),
        lambda: transform_rows(data_path, lambda rows: rows[10:]),
        lambda: replace_text(federation_path, "colluders = 1", "colluders = 1\nepsilon = 4.3772"),
    ]
    original_contents = {path: path.read_bytes() for path in (data_path, federation_path)}
    first_budget = read_spent_budget(directory / "peer-2")
    sent_steps.clear()
    for apply_change in changes:
        for path, content in original_contents.items():
            path.write_bytes(content)
        apply_change()
        for error in train_in_threads(directory, 2, allow=["open"]):
            assert isinstance(error, InputError)
            assert "`allow=rerun`" in str(error)
            assert f"total of mu {math.hypot(first_budget.mu, 1):.3g} " in str(error)
    assert set(sent_steps) == STEPS_BEFORE_CONSENT
    assert read_spent_budget(directory / "peer-2") == first_budget

    train_model(directory, allow=["rerun"])
    assert len(set(noise_keys)) == len(noise_keys)
    assert len(read_spent_budget(directory / "peer-2").mu_per_run) == 2


def test_changed_query_at_one_peer_starts_a_new_run_at_all(tmp_path, monkeypatch, noise_keys):
    peer_count = 3
    unchanged_release_count = 2
    directory = create_federation_directory(tmp_path, peer_count)
    train_model(directory, peer_count)
    first_keys = set(noise_keys)
    first_budget = read_spent_budget(directory / "peer-1")
    patch_local_sums(
        monkeypatch,
        lambda peer_index, _, local_sum: local_sum + 1e-3 * (peer_index == 1),
        unchanged_release_count,
    )
    noise_keys.clear()
    assert all("`allow=rerun`" in str(error) for error in train_in_threads(directory, peer_count))
    assert len(noise_keys) == unchanged_release_count * peer_count
    assert set(noise_keys) < first_keys
    assert read_spent_budget(directory / "peer-1") == first_budget

    noise_keys.clear()
    second_model = train_model(directory, peer_count, ["rerun"])
    assert len(first_keys & set(noise_keys)) == unchanged_release_count * peer_count
    budgets = [read_spent_budget(directory / f"peer-{number}") for number in (1, 2, 3)]
    for budget in budgets:
        first_mu, second_mu = budget.mu_per_run
        assert 0.5 < second_mu < first_mu
    assert train_model(directory, peer_count) == second_model
    assert read_spent_budget(directory / "peer-1") == budgets[0]


def test_rerun_that_diverges_within_an_epoch_is_charged_for_that_epoch(directory, monkeypatch):
    override_learner_config(
        monkeypatch,
        thresholds=StageThresholds(mlp_min_rows=0),
        mlp=MlpConfig(target_step_count=1, batch_size_per_sqrt_rows=1),
    )
    train_model(directory)
    assert read_spent_budget(directory / "peer-1").mu <= MAX_MU
    patch_local_sums(
        monkeypatch,
        lambda _, query, local_sum: local_sum + 1e-3 * (query.row_sample.batch == (1, 2)),
    )
    train_model(directory, allow=["rerun"])
    assert 0.3 < read_spent_budget(directory / "peer-1").mu_per_run[1] ** 2 < 1


@pytest.mark.parametrize("release_count", [0, 2])
def test_interrupted_run_is_charged_for_its_releases_and_resumes(directory, release_count):
    def raise_failure(*_):
        raise RunFailed("The power failed.")

    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_local_sums(monkeypatch, raise_failure, release_count)
        assert all("power" in str(error) for error in train_in_threads(directory, 2))
    partial_mu = read_spent_budget(directory / "peer-1").mu
    assert (partial_mu > 0) == (release_count > 0)
    assert partial_mu < 0.9
    train_model(directory)
    (final_mu,) = read_spent_budget(directory / "peer-1").mu_per_run
    assert 0.9 < final_mu <= MAX_MU


def test_peer_restored_to_a_mid_run_backup_repeats_its_noise(tmp_path, monkeypatch):
    """Fresh noise would reveal the other peer's sums a second time, with no charge to it."""
    directory = create_federation_directory(tmp_path / "peers", 2)
    backup_directory = tmp_path / "backup"
    record_charge = Ledger.record_charge

    def record_charge_and_back_up(ledger, *arguments):
        record_charge(ledger, *arguments)
        if ledger.directory.name == "peer-2" and not backup_directory.exists():
            backup_directory.mkdir()
            for name in (LEDGER_FILE, REPLICA_FILE, RUNNING_FILE, CHECKPOINT_FILE):
                shutil.copy(ledger.directory / name, backup_directory)

    monkeypatch.setattr(Ledger, "record_charge", record_charge_and_back_up)
    first_model = train_model(directory)
    shutil.copytree(backup_directory, directory / "peer-2", dirs_exist_ok=True)
    assert train_model(directory) == first_model


def test_ledger_votes_do_not_reveal_whose_file_changed(tmp_path, monkeypatch):
    directory = create_federation_directory(tmp_path, 3)
    compute_total = AllReduce.total
    vote_patterns = set()

    async def compute_and_record_total(all_reduce, step, *arguments):
        totals = await compute_total(all_reduce, step, *arguments)
        if step == "ledgers":
            vote_patterns.add(tuple(bool(total.any()) for total in totals.values()))
        return totals

    set_cap(directory / "peer-2", 5)
    train_model(directory, 3)
    monkeypatch.setattr(AllReduce, "total", compute_and_record_total)
    for name in ("peer-2", "peer-3"):
        data_path = directory / name / "data.csv"
        original_text = data_path.read_text()
        transform_rows(data_path, lambda rows: rows[:-1])
        assert isinstance(train_in_threads(directory, 3, ["rerun"])[0], RunFailed)
        data_path.write_text(original_text)
    assert len(vote_patterns) == 1


@pytest.mark.parametrize("split", ["rows", "columns"])
def test_cap_at_one_peer_overrides_consent_and_no_peer_is_charged(tmp_path, sent_steps, split):
    directory = create_federation_directory(tmp_path, 3, "--split", split)
    assert "The cap is epsilon 4." in run_peerfit("ledger", directory / "peer-2", "--cap", 4).stdout
    errors = train_in_threads(directory, 3, ["rerun", "open"])
    assert [type(error) for error in errors] == [RunFailed, InputError, RunFailed]
    assert "cap is epsilon 4" in str(errors[1])
    assert set(sent_steps) == STEPS_BEFORE_CONSENT
    for number in (1, 2, 3):
        assert not read_spent_budget(directory / f"peer-{number}").mu_per_run

    set_cap(directory / "peer-2", 4.4)
    for _ in range(2):
        train_model(directory, 3)
    listing = run_peerfit("ledger", directory / "peer-2", "--json").json
    assert len(listing["runs"]) == 1
    assert 4 < listing["epsilon"] <= listing["cap"] == 4.4


def test_cap_forbids_an_open_run_until_it_is_removed(tmp_path):
    directory = create_federation_directory(tmp_path, 2, "--disclosure", "open")
    for name in ("peer-1", "peer-2"):
        set_cap(directory / name, 100)
    assert all("no budget covers" in str(error) for error in train_in_threads(directory, 2))
    for name in ("peer-1", "peer-2"):
        assert "no cap" in run_peerfit("ledger", directory / name, "--cap", "inf").stdout
    train_model(directory, allow=["open"])


def test_ledger_command_rejects_an_invalid_directory_or_cap(directory):
    assert run_peerfit("ledger", directory).exit_code == 2
    for cap in (0, -1, "nan"):
        result = run_peerfit("ledger", directory / "peer-1", "--cap", cap)
        assert "--cap is a total" in result.stderr


def test_no_peer_is_charged_if_no_peer_has_the_target(directory):
    replace_text(directory / "federation.toml", 'target = "target"', 'target = "outcome"')
    assert [error.outcome for error in train_in_threads(directory, 2)] == [Outcome.NO_LABELS] * 2
    assert not read_spent_budget(directory / "peer-1").mu_per_run


@pytest.mark.parametrize("option", [("--disclosure", "open"), ("--encryption", "off")])
def test_non_private_run_is_recorded(tmp_path, option):
    directory = create_federation_directory(tmp_path, 2, *option)
    train_model(directory, allow=["open"])
    assert read_ledger(directory / "peer-1").non_private_run_count == 1


def test_non_private_run_is_listed_and_excluded_from_the_total(directory):
    with lock_ledger(directory / "peer-1") as ledger:
        ledger.record_non_private_run("ab")
    assert "1 open" in run_peerfit("ledger", directory / "peer-1").stdout
    listing = run_peerfit("ledger", directory / "peer-1", "--json").json
    assert [run["federation"] for run in listing["open_runs"]] == ["ab"]
    assert not listing["runs"]


def test_closing_line_gives_the_total_over_all_runs(directory):
    with lock_ledger(directory / "peer-1") as ledger:
        ledger.entries += [LedgerEntry("time", f"earlier {index}", 1.0) for index in range(7)]
        ledger.save()
    processes = []
    for name in ("peer-1", "peer-2"):
        options = f"--identity {name} --data {name}/data.csv --out {name}/run --allow rerun"
        command = [sys.executable, "-m", "peerfit.cli", "peer", "federation.toml", *options.split()]
        processes.append(
            subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True)
        )
    last_lines = [process.communicate(timeout=120)[0].splitlines()[-1] for process in processes]
    assert last_lines[0].startswith("Privacy: epsilon 15.")
    assert "over this identity's 8 runs" in last_lines[0]
    assert last_lines[1] == "Privacy: epsilon 4.4 for any one person, at delta 1e-5."
    assert "runs of this site (8)" in (directory / "peer-1/run/report.html").read_text()
