"""Runs the `peerfit` command line in the test process, which avoids the start-up time."""

import contextlib
import io
import json
import signal
import sys
from dataclasses import dataclass
from unittest import mock

from peerfit.cli.main import main


@dataclass
class CommandResult:
    """The exit code and the captured output of one command."""

    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        """The standard output parsed as JSON. Asserts that the command succeeded."""
        assert self.exit_code == 0, self.stderr
        return json.loads(self.stdout)


def run_peerfit(*arguments):
    """Run `peerfit` with `arguments`, converted to strings, and return its `CommandResult`."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["peerfit", *map(str, arguments)]),
        mock.patch.object(signal, "signal"),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as system_exit:
            return CommandResult(system_exit.code or 0, stdout.getvalue(), stderr.getvalue())
    raise AssertionError("peerfit returned without raising SystemExit")
