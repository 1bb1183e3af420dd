"""A file-based lease, by which a site's peer process detects that its Flower run was stopped.

A SuperNode does not notify a ClientApp of a stop, and accepts no message while a ClientApp is
running. The peer therefore runs in a separate process (the lease holder), and each Flower message
of the run renews its lease. Messages arrive up to 12 s apart, so only a longer gap indicates a
stop. A stop of the site's SuperNode is detected by process ID, and needs no message.
"""

import fcntl
import json
import math
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.files import write_file_atomically

# The lease age at which the peer pauses until the next renewal.
PAUSE_AFTER_SECONDS = 15.0
# The lease age at which the peer exits.
EXPIRY_SECONDS = 60.0
POLL_INTERVAL_SECONDS = 0.1

# Whether the peer finished successfully, and a message that is safe to send to the SuperLink.
type ExitReport = tuple[bool, str]


@dataclass(frozen=True)
class Lease:
    """A lease whose files are in `directory`, shared by the ClientApp and the holder process.

    The lease file contains the process ID of Flower's SuperExec, which exits with its SuperNode.
    The file's modification time is the last renewal, and it is locked while the holder runs.
    """

    directory: Path

    @staticmethod
    def start_holder(command: Sequence[str]) -> Lease:
        """Create and return a lease, and start `command` with the lease's directory appended."""
        lease = Lease(Path(tempfile.mkdtemp(prefix="peerfit-")))
        with lease._lease_path.open("w") as lease_file:
            lease_file.write(str(os.getppid()))  # The ClientApp's parent is the SuperExec.
            lease_file.flush()
            # The holder inherits the lock, so it is released only when the holder exits.
            fcntl.flock(lease_file, fcntl.LOCK_EX)
            subprocess.Popen([*command, str(lease.directory)], pass_fds=[lease_file.fileno()])
        return lease

    def renew_and_wait(self, timeout_seconds: float) -> ExitReport | None:
        """Renew the lease, and wait up to `timeout_seconds` for the holder to exit.

        Returns None if the holder is still running. Otherwise, removes the lease directory and
        returns the holder's exit report.
        """
        deadline = time.monotonic() + timeout_seconds
        try:
            os.utime(self._lease_path)
            while self._is_locked():
                if time.monotonic() > deadline:
                    return None
                time.sleep(POLL_INTERVAL_SECONDS)
            has_finished, exit_message = json.loads(self._exit_report_path.read_text())
        except FileNotFoundError:
            has_finished = False
            exit_message = "exited unexpectedly. See the site's log for the cause."
        self.remove_directory()
        return has_finished, exit_message

    @property
    def age_seconds(self) -> float:
        """The time since the last renewal. Infinite if the lease or its SuperExec is gone."""
        try:
            superexec_pid = int(self._lease_path.read_text())
            os.kill(superexec_pid, 0)  # Signal 0 only checks that the process exists.
            return time.time() - self._lease_path.stat().st_mtime
        except FileNotFoundError, ProcessLookupError:
            return math.inf

    def wait_for_renewal(self) -> None:
        """Block while the lease is older than `PAUSE_AFTER_SECONDS`."""
        while self.age_seconds > PAUSE_AFTER_SECONDS:
            time.sleep(POLL_INTERVAL_SECONDS)

    def wait_for_expiry(self) -> None:
        """Block until the age of the lease reaches `EXPIRY_SECONDS`."""
        while self.age_seconds < EXPIRY_SECONDS:
            time.sleep(POLL_INTERVAL_SECONDS)

    @property
    def tolerates_dropouts(self) -> bool:
        """Whether the holder has declared that it can finish after another site is lost."""
        return self._dropout_marker_path.exists()

    def declare_dropout_tolerance(self) -> None:
        """Record that the holder can finish after another site is lost."""
        self._dropout_marker_path.touch()

    def write_exit_report(self, exit_report: ExitReport) -> None:
        """Store `exit_report`, which `renew_and_wait` returns after the holder has exited."""
        write_file_atomically(self._exit_report_path, json.dumps(exit_report).encode())

    def remove_directory(self) -> None:
        """Delete the lease directory, if it still exists."""
        shutil.rmtree(self.directory, ignore_errors=True)

    @property
    def _lease_path(self) -> Path:
        return self.directory / "lease"

    @property
    def _exit_report_path(self) -> Path:
        return self.directory / "exit_report"

    @property
    def _dropout_marker_path(self) -> Path:
        return self.directory / "tolerates_dropouts"

    def _is_locked(self) -> bool:
        with self._lease_path.open() as lease_file:
            try:
                fcntl.flock(lease_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False
