"""The ledger never under-reports after crashes, deleted files and restored backups."""

import errno
import hashlib
import itertools
import json
import math
import os
import sys
from types import SimpleNamespace

import pytest

from peerfit.core import files
from peerfit.core.errors import InputError
from peerfit.privacy.dp import ledger as ledger_module
from peerfit.privacy.dp.ledger import (
    CHECKPOINT_FILE,
    LEDGER_FILE,
    LOCK_FILE,
    REPLICA_FILE,
    RUNNING_FILE,
    Ledger,
    lock_ledger,
    read_ledger,
    set_cap,
)
from peerfit.privacy.dp.ledger_files import LedgerEntry, ReplayRecord

FILE_NAMES = (LEDGER_FILE, REPLICA_FILE, RUNNING_FILE, CHECKPOINT_FILE)
BUDGET_MU = 1.0


def read_files(directory):
    paths = [directory / name for name in FILE_NAMES]
    return {path.name: path.read_bytes() if path.exists() else None for path in paths}


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).unlink(missing_ok=True)
        if content is not None:
            (directory / name).write_bytes(content)


def iter_charges(directory, run_id, mu_values):
    """Start or resume a run, charge each of `mu_values`, and stop as a crash would."""
    ledger = read_ledger(directory)
    if not any(entry.run == run_id for entry in ledger.entries):
        ledger.entries.append(
            LedgerEntry("time", run_id, 0, "federation", ReplayRecord("rows", "secret"))
        )
    entry = ledger.entries[-1]
    for entry.mu in mu_values:
        ledger.record_charge(entry, BUDGET_MU)
        yield ledger.spent_budget.mu


def iter_history(directory):
    """Yield the true total mu at each point of two crashes, a completed run and a second run."""
    yield from iter_charges(directory, "first", [0.2, 0.4])
    yield from iter_charges(directory, "first", [0.6])
    yield from iter_charges(directory, "first", [0.98])
    with lock_ledger(directory):
        pass
    yield 0.98
    yield from iter_charges(directory, "second", [0.3])
    with lock_ledger(directory):
        pass
    yield math.hypot(0.98, 0.3)


def test_total_never_falls_while_one_changed_file_is_current(tmp_path):
    backups = [read_files(tmp_path)]
    case_count = 0
    for true_mu in iter_history(tmp_path):
        current = read_files(tmp_path)
        assert read_ledger(tmp_path).spent_budget.mu == pytest.approx(true_mu)
        for backup in backups:
            changed_names = [
                name for name in FILE_NAMES if current[name] not in (backup[name], None)
            ]
            versions = [{current[name], backup[name], None} for name in FILE_NAMES]
            for contents in itertools.product(*versions):
                state = dict(zip(FILE_NAMES, contents, strict=True))
                current_names = {name for name in changed_names if state[name] == current[name]}
                if current_names - {RUNNING_FILE}:
                    write_files(tmp_path, state)
                    assert read_ledger(tmp_path).spent_budget.mu >= true_mu - 1e-12, current_names
                    case_count += 1
        write_files(tmp_path, current)
        backups.append(current)
    assert case_count > 500


def test_stale_running_record_restored_after_completion_is_ignored(tmp_path):
    list(iter_charges(tmp_path, "run", [0.2]))
    backup = read_files(tmp_path)
    list(iter_charges(tmp_path, "run", [0.98]))
    set_cap(tmp_path, 5)
    write_files(tmp_path, {name: backup[name] for name in (LEDGER_FILE, RUNNING_FILE)})
    with lock_ledger(tmp_path) as ledger:
        assert ledger.spent_budget.mu >= 0.98
        assert ledger.cap == 5
        assert ledger.entries[0].script is None


@pytest.mark.parametrize("is_closed", [False, True])
@pytest.mark.parametrize("name", [LEDGER_FILE, RUNNING_FILE])
def test_stale_replay_record_is_dropped_even_if_later_releases_were_free(tmp_path, name, is_closed):
    entry = LedgerEntry("time", "run", 0.5, "federation", ReplayRecord("rows", "secret"))
    ledger = Ledger(tmp_path, [entry])
    backups = []
    for query_digest in ("first batch", "second batch"):
        entry.script.releases.append([query_digest, "key"])
        ledger.record_charge(entry, BUDGET_MU)
        if is_closed:
            ledger.close()
            ledger = Ledger(tmp_path, [entry])
        backups.append(read_files(tmp_path))
    assert read_ledger(tmp_path).entries == [entry]
    for _ in range(2):  # The second restore follows a repair.
        write_files(tmp_path, {name: backups[0][name]})
        with lock_ledger(tmp_path) as restored_ledger:
            assert restored_ledger.entries[0].script in (None, entry.script)


def test_read_only_files_are_replaced_with_writable_ones(tmp_path):
    list(iter_charges(tmp_path, "run", [0.2]))
    for name in FILE_NAMES:
        (tmp_path / name).chmod(0o400)
    list(iter_charges(tmp_path, "run", [0.4]))
    assert {(tmp_path / name).stat().st_mode & 0o777 for name in FILE_NAMES} == {0o600}


def test_crash_between_any_two_writes_keeps_the_released_cost(tmp_path, monkeypatch):
    observed_mu_values = []

    def observe_writes(write_file):
        def write_and_read(path, snapshot):
            write_file(path, snapshot)
            observed_mu_values.append(read_ledger(tmp_path).spent_budget.mu)

        return write_and_read

    for name in ("write_database", "write_record", "replace_record"):
        monkeypatch.setattr(ledger_module, name, observe_writes(getattr(ledger_module, name)))
    released_mu = 0
    for true_mu in iter_history(tmp_path):
        assert observed_mu_values
        assert all(released_mu <= mu <= true_mu + 1e-12 for mu in observed_mu_values)
        observed_mu_values.clear()
        released_mu = true_mu


def test_running_record_without_reservation_id_cannot_lower_the_total(tmp_path):
    Ledger(tmp_path, [LedgerEntry("time", "run", BUDGET_MU)]).save()
    entry = LedgerEntry("time", "run", 0.2, script=ReplayRecord("rows", "secret"))
    content = json.dumps([2, entry], default=vars).encode()
    (tmp_path / RUNNING_FILE).write_bytes(hashlib.sha256(content).digest() + content)
    assert read_ledger(tmp_path).spent_budget.mu_per_run == (BUDGET_MU,)


def test_only_the_primary_database_keeps_replay_secrets_after_a_run(tmp_path):
    list(iter_charges(tmp_path, "run", [0.5]))
    with lock_ledger(tmp_path):
        pass
    names = [path.name for path in tmp_path.iterdir() if b"secret" in path.read_bytes()]
    assert names == [LEDGER_FILE]


def test_corrupt_lock_file_does_not_stop_a_run(tmp_path):
    (tmp_path / LOCK_FILE).write_bytes(b"not a database" * 100)
    set_cap(tmp_path, 5)
    assert read_ledger(tmp_path).cap == 5


def test_run_stops_writing_when_its_lock_file_is_deleted(tmp_path):
    with lock_ledger(tmp_path) as first_ledger:
        (tmp_path / LOCK_FILE).unlink()
        set_cap(tmp_path, 5)
        with pytest.raises(InputError, match="no longer locked"):
            first_ledger.save()
    assert read_ledger(tmp_path).cap == 5


@pytest.mark.parametrize(
    ("error_number", "expected_calls"), [(None, ["full"]), (errno.ENOTSUP, ["full", "fsync"])]
)
def test_macos_flushes_the_drive_cache(monkeypatch, error_number, expected_calls):
    calls = []

    def call_fcntl(descriptor, command):
        calls.append(command)
        if error_number:
            raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setitem(sys.modules, "fcntl", SimpleNamespace(fcntl=call_fcntl, F_FULLFSYNC="full"))
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    files.sync_descriptor(3)
    assert calls == expected_calls
