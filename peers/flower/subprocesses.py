"""Flower's executables as managed subprocesses.

They run in a temporary home directory with telemetry and update checks disabled. On exit, the
processes are killed and the directory is deleted.
"""

import os
import re
import signal
import site
import socket
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ...core.errors import RunFailed

# Environment variables that stop Flower and Ray from contacting external hosts.
OFFLINE_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this binds Ray to loopback.
}
# Runs a command, and kills its process group when stdin closes, as it does if the parent is killed.
WATCHDOG_SCRIPT = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@"'
# Matches log lines other than INFO messages and tracebacks, which would hide an error's cause.
ERROR_LINE_PATTERN = re.compile(r"^(?!.*INFO|Traceback|The above)\S.*", re.MULTILINE)
MAX_ERROR_LINE_COUNT = 15
POLL_INTERVAL_SECONDS = 0.05
# How often, and how many times, to check that a killed process group has exited.
EXIT_POLL_INTERVAL_SECONDS = 0.01
MAX_EXIT_POLL_COUNT = 50


class FlowerProcesses:
    """Subprocesses that share `home_directory` and one log, and are killed when `stack` closes.

    Attributes:
        environment: The environment variables with which every subprocess starts.
    """

    def __init__(self, stack: ExitStack, home_directory: Path) -> None:
        self.home_directory = home_directory
        self._stack = stack
        self._log_path = home_directory / "log"
        self._log_file = stack.enter_context(self._log_path.open("ab"))
        self._processes: list[subprocess.Popen[bytes]] = []
        # Ray queries cloud metadata addresses for details of its host unless this file exists.
        (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = os.environ | OFFLINE_ENVIRONMENT
        self.environment |= {
            "HOME": str(home_directory),
            "FLWR_HOME": str(home_directory),
            "RAY_TMPDIR": str(home_directory),
            "RAY_ADDRESS": "local",
            "PYTHONUSERBASE": site.getuserbase(),
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
            "NO_PROXY": "*",
            "no_proxy": "*",
            "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.2",
        }

    def start_process(self, *command: str) -> None:
        """Start the long-running `command` in a new process group. `wait_until` monitors it."""
        process = subprocess.Popen(
            ["/bin/sh", "-c", WATCHDOG_SCRIPT, "sh", *command],
            cwd=self.home_directory,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=self._log_file,
            stderr=self._log_file,
            start_new_session=True,
        )
        self._stack.callback(_kill_process_group, process)
        self._processes.append(process)

    def start_superlink(self, timeout_seconds: float, *options: str) -> str:
        """Start a SuperLink and its SuperExec on a free loopback port, and return its address.

        The SuperLink gets the extra command-line `options`, and must listen within
        `timeout_seconds`. It becomes the default for `flwr` commands that use `environment`.
        """
        port = find_free_port()
        address = f"127.0.0.1:{port}"
        (self.home_directory / "config.toml").write_text(
            f'[superlink]\ndefault = "own"\nown = {{address = "{address}", insecure = true}}\n'
        )
        # A SuperExec that the SuperLink started itself would be outside its process group.
        self.start_process(
            "flower-superlink", "--insecure", "--isolation=process", f"--port={port}", *options
        )
        self.wait_until(lambda: _is_listening(port), timeout_seconds)
        self.start_process("flower-superexec", "--insecure", f"--runtime-api-address={address}")
        return address

    def wait_until(self, condition: Callable[[], object], timeout_seconds: float) -> None:
        """Block until `condition` returns a true value.

        Raises RunFailed if any subprocess exits first, or after `timeout_seconds`.
        """
        deadline = time.monotonic() + timeout_seconds
        while not condition():
            if any(process.poll() is not None for process in self._processes):
                raise self.make_error("Flower could not start")
            if time.monotonic() > deadline:
                raise self.make_error(f"Flower did not start within {timeout_seconds:g} s")
            time.sleep(POLL_INTERVAL_SECONDS)

    def read_log(self) -> str:
        """Return the combined stdout and stderr of all subprocesses, without ANSI escape codes."""
        from rich.text import Text

        return Text.from_ansi(self._log_path.read_text(errors="replace")).plain

    def make_error(self, description: str) -> RunFailed:
        """Return a RunFailed whose message is `description` and the last error lines of the log."""
        error_lines = ERROR_LINE_PATTERN.findall(self.read_log())[-MAX_ERROR_LINE_COUNT:]
        return RunFailed("\n".join([f"{description}. Its log ends:", *error_lines]))


@contextmanager
def open_flower_processes() -> Iterator[FlowerProcesses]:
    """Yield an empty `FlowerProcesses`. On exit, kill its processes and delete its directory."""
    with ExitStack() as stack:
        # Ray creates Unix sockets here. Their paths must be short, and TMPDIR may be too long.
        home_directory = stack.enter_context(
            TemporaryDirectory(prefix="peerfit-", dir="/tmp", ignore_cleanup_errors=True)
        )
        yield FlowerProcesses(stack, Path(home_directory))


def find_free_port() -> int:
    """Return a loopback TCP port that is unused at the time of the call."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def _kill_process_group(process: subprocess.Popen[bytes]) -> None:
    """Send SIGKILL to the process group of `process`, and wait briefly for the group to exit.

    A graceful shutdown takes Flower seconds, and these processes have no state to preserve.
    """
    with process, suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for _ in range(MAX_EXIT_POLL_COUNT):
            os.killpg(process.pid, 0)  # Raises once no process of the group is left.
            time.sleep(EXIT_POLL_INTERVAL_SECONDS)
