"""The file formats of the privacy ledger. Each has a checksum, so corruption is detected.

A release is one noisy query result. Replay secrets (`ReplayRecord`) let a rerun repeat its noise.

- `ledger.db` and `totals.db` are SQLite databases that are replaced atomically. Only `ledger.db`
  has replay secrets. Format version 1 had only the table `runs`, with its first three columns.
- `running.dat` and `checkpoint.dat` are JSON records that are overwritten in place, which is fast
  enough to do at every release. Only `running.dat` has replay secrets.
"""

import hashlib
import json
import math
import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...core.errors import InputError
from ...core.files import OWNER_ONLY_FILE_MODE, sync_descriptor, write_file_atomically

FORMAT_VERSION = 2
DIGEST_SIZE = hashlib.sha256().digest_size


class CorruptDatabaseError(Exception):
    """A ledger database fails its integrity check or its checksum."""


@dataclass
class ReplayRecord:
    """The secrets needed to repeat a run. They allow its noise to be removed, so keep them private.

    The field names are JSON keys in the ledger's files.

    Attributes:
        fingerprint: A hash of the peer's inputs and program, in hexadecimal.
        secret: The secret from which noise keys and row samples are derived, in hexadecimal.
        releases: The query digest and the noise key of each release, in order.
        paid: The cost so far, in mu^2, to the labelled and to the unlabelled rows.
    """

    fingerprint: str
    secret: str
    releases: list[tuple[str, str]] = field(default_factory=list)
    paid: dict[str, float] = field(default_factory=dict)


@dataclass
class LedgerEntry:
    """One run in the ledger. The field names are JSON keys and column names in its files.

    Attributes:
        time: When the run started, in UTC.
        run: The run's ID, which is the same at every peer.
        mu: The privacy cost of the run's releases so far, as the Gaussian DP parameter mu.
        federation: The fingerprint of the federation file.
        script: The replay secrets, which only a federation's last run keeps.
    """

    time: str
    run: str
    mu: float
    federation: str = ""
    script: ReplayRecord | None = None


@dataclass(frozen=True)
class Snapshot:
    """The ledger's state as one file records it.

    `reservation_id` is a random ID shared by the files that one unfinished attempt at a run has
    written, and is None otherwise. `release_counts` has the number of releases by run ID, which
    identifies a stale replay record even if the later releases cost nothing.
    """

    entries: list[LedgerEntry] = field(default_factory=list)
    cap: float | None = None
    queried_id_count: int = 0
    reservation_id: str | None = None
    release_counts: dict[str, int] = field(default_factory=dict)


def write_database(path: Path, snapshot: Snapshot) -> None:
    """Atomically replace the database at `path` with `snapshot`."""
    rows = []
    for entry in snapshot.entries:
        replay_json = entry.script and json.dumps(vars(entry.script))
        rows.append((entry.time, entry.run, float(entry.mu), entry.federation, replay_json))
    checksum = _compute_checksum(rows, snapshot.cap, snapshot.queried_id_count)
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        database.executescript(
            f"PRAGMA user_version = {FORMAT_VERSION};"
            "CREATE TABLE runs (time TEXT, run TEXT, mu REAL, federation TEXT, script TEXT);"
            "CREATE TABLE seal (cap REAL, asked INTEGER, checksum TEXT);"
        )
        database.executemany("INSERT INTO runs VALUES (?, ?, ?, ?, ?)", rows)
        database.execute(
            "INSERT INTO seal VALUES (?, ?, ?)", (snapshot.cap, snapshot.queried_id_count, checksum)
        )
        database.execute("CREATE TABLE release_counts (run TEXT, count INTEGER)")
        database.executemany(
            "INSERT INTO release_counts VALUES (?, ?)", snapshot.release_counts.items()
        )
        if snapshot.reservation_id:
            # Needs no checksum: a corrupt ID matches no record, so the reservation stays charged.
            database.execute("CREATE TABLE reservation (id TEXT)")
            database.execute("INSERT INTO reservation VALUES (?)", (snapshot.reservation_id,))
        content = database.serialize()
    write_file_atomically(path, content, OWNER_ONLY_FILE_MODE)


def read_database(path: Path) -> Snapshot:
    """Return the ledger state in the database at `path`, or an empty one if the file is missing.

    Raises CorruptDatabaseError, or InputError if a later release wrote the file.
    """
    try:
        return _parse_database(path)
    except FileNotFoundError:
        return Snapshot()
    except InputError:
        raise
    except (sqlite3.Error, ValueError, TypeError) as error:
        raise CorruptDatabaseError from error


def replace_record(path: Path, snapshot: Snapshot) -> None:
    """Atomically replace the record at `path` with `snapshot`, whatever the old file's mode."""
    write_file_atomically(path, _serialise_record(snapshot), OWNER_ONLY_FILE_MODE)


def write_record(path: Path, snapshot: Snapshot) -> None:
    """Overwrite the record at `path` with `snapshot`, and flush it to permanent storage."""
    content = _serialise_record(snapshot)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, OWNER_ONLY_FILE_MODE), "wb") as file:
        file.write(content)
        file.truncate()
        sync_descriptor(file.fileno())


def read_record(path: Path) -> Snapshot:
    """Return the ledger state saved at `path` (`running.dat` or `checkpoint.dat`).

    The result is empty if the file is missing or fails its checksum.
    """
    try:
        file_bytes = path.read_bytes()
    except FileNotFoundError:
        return Snapshot()
    content = file_bytes[DIGEST_SIZE:]
    if file_bytes[:DIGEST_SIZE] != hashlib.sha256(content).digest():
        return Snapshot()
    match json.loads(content):
        case [2, dict(entry)]:  # As first released: one entry, with no reservation ID.
            return Snapshot([_parse_entry(entry)])
        case values:
            entries = [_parse_entry(entry) for entry in values.pop("entries")]
            return Snapshot(entries, **values)


def _serialise_record(snapshot: Snapshot) -> bytes:
    content = json.dumps(snapshot, default=vars).encode()
    return hashlib.sha256(content).digest() + content


def _parse_entry(values: dict[str, Any]) -> LedgerEntry:
    replay_values = values.pop("script")
    return LedgerEntry(**values, script=replay_values and ReplayRecord(**replay_values))


def _parse_database(path: Path) -> Snapshot:
    content = path.read_bytes()
    if not content:
        raise CorruptDatabaseError
    with closing(sqlite3.connect(":memory:")) as database:
        database.deserialize(content)
        version = _read_pragma(database, "user_version")
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}. Upgrade peerfit.")
        expected_size = _read_pragma(database, "page_size") * _read_pragma(database, "page_count")
        if _read_pragma(database, "integrity_check") != "ok" or len(content) != expected_size:
            raise CorruptDatabaseError
        rows = database.execute("SELECT * FROM runs ORDER BY rowid").fetchall()
        if version == 1:
            if not all(0 < mu < math.inf for _, _, mu in rows):
                raise CorruptDatabaseError
            return Snapshot([LedgerEntry(*row) for row in rows])
        ((cap, queried_id_count, checksum),) = database.execute("SELECT * FROM seal")
        reservation_id = None
        if _has_table(database, "reservation"):
            ((reservation_id,),) = database.execute("SELECT * FROM reservation")
        release_counts = {}
        if _has_table(database, "release_counts"):
            for run_id, count in database.execute("SELECT * FROM release_counts"):
                release_counts[run_id] = int(count)
    if checksum != _compute_checksum(rows, cap, queried_id_count):
        raise CorruptDatabaseError
    entries = [
        LedgerEntry(*values, script=replay_json and ReplayRecord(**json.loads(replay_json)))
        for *values, replay_json in rows
    ]
    return Snapshot(entries, cap, queried_id_count, reservation_id, release_counts)


def _has_table(database: sqlite3.Connection, name: str) -> bool:
    query = "SELECT 1 FROM sqlite_master WHERE name = ?"
    return database.execute(query, (name,)).fetchone() is not None


def _read_pragma(database: sqlite3.Connection, name: str) -> Any:
    return database.execute(f"PRAGMA {name}").fetchone()[0]


def _compute_checksum(rows: list[Any], cap: float | None, queried_id_count: int) -> str:
    return hashlib.sha256(json.dumps([rows, cap, queried_id_count]).encode()).hexdigest()
