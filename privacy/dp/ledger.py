"""The record of the privacy budget that an identity has spent.

An identity is one peer's key and its directory. It is not possible to detect whether an edited
table describes other people, so all differentially private runs of one identity compose as runs on
the same people.

The totals are replicated in `ledger.db`, `totals.db` and `checkpoint.dat`, and a run costs the
maximum that any of them records. Deleting files or restoring old ones therefore lowers no total
while one replica is current.

Rewriting the two `.db` files at each of a run's hundreds of releases (noisy query results) is slow.
During a run they hold a reservation of its full budget, while `running.dat` and `checkpoint.dat`
hold its actual cost. The actual cost replaces the reservation only if both `.dat` files are intact
and have the reservation's ID.
"""

import math
import os
import secrets
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from ...core.errors import InputError
from ...core.files import OWNER_ONLY_FILE_MODE, sync_directory
from .accountant import compute_epsilon
from .ledger_files import (
    CorruptDatabaseError,
    LedgerEntry,
    Snapshot,
    read_database,
    read_record,
    replace_record,
    write_database,
    write_record,
)

LEDGER_FILE = "ledger.db"
REPLICA_FILE = "totals.db"
RUNNING_FILE = "running.dat"
CHECKPOINT_FILE = "checkpoint.dat"
LOCK_FILE = "run.lock"
# The name of a run that no budget covers. Its mu is written as 0, and is in no total.
NON_PRIVATE_RUN_NAME = "open"


@dataclass(frozen=True)
class SpentBudget:
    """The composition of several runs, given the mu of each in `mu_per_run`."""

    mu_per_run: tuple[float, ...]

    @property
    def mu(self) -> float:
        """The total Gaussian DP parameter: the root of the sum of squares of `mu_per_run`."""
        return math.hypot(*self.mu_per_run)

    @property
    def epsilon(self) -> float:
        """The total as epsilon, at delta 1e-5."""
        return compute_epsilon(self.mu)

    def __str__(self) -> str:
        if not self.mu_per_run:
            return "no privacy budget"
        run_count = len(self.mu_per_run)
        runs_text = "1 run" if run_count == 1 else f"{run_count} runs"
        return f"mu {self.mu:.3g} (epsilon {self.epsilon:.3g} at delta 1e-5) in {runs_text}"


@dataclass(frozen=True)
class _Reservation:
    """A provisional charge of a run's full budget, `entry.mu`, with a random `id` per attempt."""

    id: str
    entry: LedgerEntry


@dataclass
class Ledger:
    """The privacy ledger of the identity in `directory`. Modify it only within `lock_ledger`.

    `cap` is a limit on the total epsilon, which no consent overrides. `queried_id_count` is the
    number of IDs that other peers have matched against this identity's, over all runs.
    """

    directory: Path
    entries: list[LedgerEntry] = field(default_factory=list)
    cap: float | None = None
    queried_id_count: int = 0
    # The highest number of releases that any replica records, by run ID.
    release_counts: Counter[str] = field(default_factory=Counter, compare=False)
    # The status of the lock file when this process locked it.
    lock_status: os.stat_result | None = field(default=None, compare=False, repr=False)
    _reservation: _Reservation | None = field(default=None, compare=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, compare=False, repr=False)
    _is_closed: bool = field(default=False, compare=False)

    @property
    def spent_budget(self) -> SpentBudget:
        """The composition of all differentially private runs."""
        return SpentBudget(tuple(entry.mu for entry in self.entries if entry.mu))

    @property
    def non_private_run_count(self) -> int:
        """The number of non-private or unencrypted runs, which no budget covers."""
        return sum(entry.run == NON_PRIVATE_RUN_NAME for entry in self.entries)

    def record_non_private_run(self, federation: str) -> None:
        """Durably record a non-private or unencrypted run. `federation` is its fingerprint."""
        self.entries.append(LedgerEntry(format_current_time(), NON_PRIVATE_RUN_NAME, 0, federation))
        self.save()

    def record_charge(self, entry: LedgerEntry, mu_limit: float) -> None:
        """Durably record `entry.mu`, the cost so far of a run that is already in `self.entries`.

        The run's first charge also reserves its full budget, `mu_limit`, in both databases.
        """
        is_first_charge = not self._reservation or self._reservation.entry.run != entry.run
        if is_first_charge:  # In this order, a crash at any point leaves the actual costs.
            self._reservation = None
            self.save()
            with self._guard_writes():
                (self.directory / RUNNING_FILE).unlink(missing_ok=True)  # It may be read-only.
            reserved_entry = replace(entry, mu=mu_limit, script=None)
            self._reservation = _Reservation(secrets.token_hex(16), reserved_entry)
        with self._guard_writes():
            write_record(self.directory / RUNNING_FILE, self._make_snapshot([entry]))
            write_record(self.directory / CHECKPOINT_FILE, self._make_checkpoint())
        if is_first_charge:
            self.save()

    def save(self) -> None:
        """Durably write all replicas."""
        entries = self.entries
        if self._reservation:
            entries = _replace_entry(entries, self._reservation.entry)
        with self._guard_writes():
            write_database(self.directory / LEDGER_FILE, self._make_snapshot(entries))
            write_database(
                self.directory / REPLICA_FILE, self._make_snapshot(_remove_secrets(entries))
            )
            replace_record(self.directory / CHECKPOINT_FILE, self._make_checkpoint())
            sync_directory(self.directory)

    def close(self) -> None:
        """Refuse further writes, and replace any reservation with the run's actual cost."""
        with self._lock:  # A failed run's thread may still be computing.
            self._is_closed = True
        if (self.directory / RUNNING_FILE).exists() and self._has_lock():
            with suppress(OSError):  # The files stay correct if this fails.
                read_ledger(self.directory).save()
                (self.directory / RUNNING_FILE).unlink()

    def _make_snapshot(self, entries: list[LedgerEntry]) -> Snapshot:
        reservation_id = self._reservation.id if self._reservation else None
        for entry in self.entries:
            if entry.script:
                self.release_counts[entry.run] = len(entry.script.releases)
        release_counts = dict(self.release_counts)
        return Snapshot(entries, self.cap, self.queried_id_count, reservation_id, release_counts)

    def _make_checkpoint(self) -> Snapshot:
        return self._make_snapshot(_remove_secrets(self.entries))

    def _has_lock(self) -> bool:
        """Return False if the lock file was deleted or replaced, so another process may write."""
        if self.lock_status is None:
            return True
        try:
            return os.path.samestat(self.lock_status, (self.directory / LOCK_FILE).stat())
        except FileNotFoundError:
            return False

    @contextmanager
    def _guard_writes(self) -> Iterator[None]:
        with self._lock:
            if self._is_closed:
                raise InterruptedError("The ledger is closed, and another run may have locked it.")
            if not self._has_lock():
                raise InputError(
                    f"{self.directory / LOCK_FILE} was deleted or replaced during the run, so the "
                    "ledger is no longer locked. Run the same command again to resume."
                )
            yield


def format_current_time() -> str:
    """Return the current UTC time in the format of `LedgerEntry.time`."""
    return f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}"


def read_ledger(directory: Path) -> Ledger:
    """Return the ledger of the identity in `directory`, merged from all of its replicas."""
    # Reading in reverse order of writing means that a concurrent save is not taken for a rollback.
    checkpoint = read_record(directory / CHECKPOINT_FILE)
    running = read_record(directory / RUNNING_FILE)
    copy = _read_intact_database(directory, REPLICA_FILE, LEDGER_FILE)
    primary = _read_intact_database(directory, LEDGER_FILE, REPLICA_FILE)

    def resolve_reservation(database: Snapshot) -> list[LedgerEntry]:
        reservation_id = database.reservation_id
        if reservation_id and reservation_id == running.reservation_id == checkpoint.reservation_id:
            return _replace_entry(database.entries, running.entries[0])
        return database.entries

    databases = [resolve_reservation(primary), resolve_reservation(copy)]
    merged_entries = _merge_entries(*databases, checkpoint.entries, running.entries)
    # Replay secrets from a stale replica would repeat a run's later releases free of charge.
    current_databases = (
        entries for entries in databases if _remove_secrets(entries) == merged_entries
    )
    entries = next(current_databases, merged_entries)
    replicas = (primary, copy, checkpoint)
    release_counts = Counter[str]()
    for replica in replicas:
        release_counts |= Counter(replica.release_counts)
    for entry in entries:
        if entry.script and len(entry.script.releases) < release_counts[entry.run]:
            entry.script = None
    cap = min((replica.cap for replica in replicas if replica.cap), default=None)
    queried_id_count = max(replica.queried_id_count for replica in replicas)
    return Ledger(directory, entries, cap, queried_id_count, release_counts)


def read_spent_budget(directory: Path) -> SpentBudget:
    """Return the total budget that the identity in `directory` has spent."""
    return read_ledger(directory).spent_budget


@contextmanager
def lock_ledger(directory: Path) -> Iterator[Ledger]:
    """Yield the ledger in `directory` under an exclusive lock, which a crash also releases.

    Raises InputError if another run holds the lock, or if the ledger is not writable.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(
                FileLock(directory / LOCK_FILE, blocking=False, mode=OWNER_ONLY_FILE_MODE)
            )
            ledger = stack.enter_context(closing(read_ledger(directory)))
            ledger.lock_status = (directory / LOCK_FILE).stat()
            ledger.save()  # Repairs stale replicas, and fails before connecting if it cannot write.
        except Timeout:
            raise InputError(
                f"Another run is using the ledger in {directory}. Wait for it to end."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot update the ledger: {error.filename}: {error.strerror}. "
                f"{directory} must be writable."
            ) from None
        yield ledger


def set_cap(directory: Path, cap: float) -> None:
    """Limit the total epsilon of the identity in `directory` to `cap`. Infinity removes it."""
    if not cap > 0:
        raise InputError("`cap` is a total epsilon above 0, or inf for none.")
    with lock_ledger(directory) as ledger:
        ledger.cap = float(cap) if math.isfinite(cap) else None
        ledger.save()


def _replace_entry(entries: list[LedgerEntry], replacement: LedgerEntry) -> list[LedgerEntry]:
    return [replacement if entry.run == replacement.run else entry for entry in entries]


def _remove_secrets(entries: list[LedgerEntry]) -> list[LedgerEntry]:
    return [replace(entry, script=None) for entry in entries]


def _merge_entries(*replicas: list[LedgerEntry]) -> list[LedgerEntry]:
    """Return each run in any of `replicas` at its highest recorded cost, without replay secrets."""
    merged: dict[tuple[str, str, int], LedgerEntry] = {}
    for entries in replicas:
        occurrence_counts = Counter[tuple[str, str]]()  # Open runs can share a time and a name.
        for entry in _remove_secrets(entries):
            occurrence_counts[entry.time, entry.run] += 1
            key = (entry.time, entry.run, occurrence_counts[entry.time, entry.run])
            if key not in merged or entry.mu > merged[key].mu:
                merged[key] = entry
    return list(merged.values())


def _read_intact_database(directory: Path, file_name: str, replica_name: str) -> Snapshot:
    """Read one database. If it is corrupt, raise an InputError that says how to recover."""
    try:
        return read_database(directory / file_name)
    except CorruptDatabaseError:
        remedy = "The budget that this identity has spent is unknown. Restore its latest backup."
        with suppress(OSError, CorruptDatabaseError):
            if (directory / replica_name).exists():
                read_database(directory / replica_name)
                remedy = f"Delete it, and the totals are read from {replica_name}, which is intact."
        raise InputError(f"The ledger {directory / file_name} is damaged. {remedy}") from None
