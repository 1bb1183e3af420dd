"""The temporary directory through which the processes of one simulated run share files.

Jobs and results are passed as files, so Flower messages never contain rows, keys or models.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ...core.errors import InputError, RunFailed
from ...core.serialisation import pack_value, unpack_value
from ...strategies.peer import ProgressCallback, Result
from ..job import Job, ignore_event


@dataclass(frozen=True)
class RunDirectory:
    """A key-value store at `path`, for a run's topology, jobs, journals, results and failure."""

    path: Path

    def write_value(self, name: str, value: Any) -> None:
        """Serialise `value` to the file `name`."""
        (self.path / name).write_bytes(pack_value(value))

    def read_value(self, name: str) -> Any:
        """Return the value that `write_value` stored under `name`."""
        return unpack_value((self.path / name).read_bytes())

    def write_heartbeat(self) -> None:
        """Record that a worker is alive, by updating the heartbeat file's modification time."""
        (self.path / "heartbeat").touch()

    def read_heartbeat(self) -> int | None:
        """Return the time of the last heartbeat in nanoseconds, or None before the first."""
        with suppress(FileNotFoundError):
            return (self.path / "heartbeat").stat().st_mtime_ns
        return None

    def record_failure(self, error: InputError | RunFailed) -> None:
        """Store `error` unless one is already stored: later errors may result from the first."""
        if not (self.path / "failure").exists():
            outcome = error.outcome if isinstance(error, RunFailed) else None
            self.write_value("failure", (str(error), outcome))

    def raise_if_failed(self) -> None:
        """Raise the InputError or RunFailed that `record_failure` stored, if there is one."""
        if not (self.path / "failure").exists():
            return
        message, outcome = self.read_value("failure")
        if outcome:
            raise RunFailed(message, outcome)
        raise InputError(message)


def run_jobs_in_directory(
    relay: Callable[[RunDirectory, ProgressCallback], None],
    jobs: Sequence[Job],
    progress: ProgressCallback = ignore_event,
) -> list[Result]:
    """Write `jobs` to a new run directory, run them with `relay`, and return each peer's result.

    `relay` receives the directory and `progress`, and must block until the run ends. With `relay`
    bound, this function is a `Runtime`. The directory holds rows and keys, so only the current
    user can read it, and it is deleted before this function returns.
    """
    with TemporaryDirectory(prefix="peerfit-", ignore_cleanup_errors=True) as directory_path:
        directory = RunDirectory(Path(directory_path))
        directory.write_value("topology", jobs[0].topology)
        for job in jobs:
            directory.write_value(f"job {job.peer_index}", job)
        relay(directory, progress)
        directory.raise_if_failed()
        return [directory.read_value(f"result {job.peer_index}") for job in jobs]
