"""Measurement of the time and peak memory of child processes, for the speed benchmarks.

A child process inherits its parent's peak memory figure, so callers must use little memory.
"""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

PEERFIT_COMMAND = (sys.executable, "-m", "peerfit.cli")


@dataclass
class ProcessMeasurement:
    """The resource usage and standard output of a finished process."""

    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float
    stdout: str

    def __str__(self):
        return (
            f"{self.wall_seconds:.2f} s ({self.cpu_seconds:.2f} of CPU), "
            f"{self.peak_megabytes:,.0f} MB"
        )


def measure_process(*command, environment=None) -> ProcessMeasurement:
    """Run `command` in `environment` (default: inherited). Exit with its output if it fails."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=stdout, stderr=stderr, env=environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall_seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{stdout.read()}{stderr.read()}")
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return ProcessMeasurement(wall_seconds, cpu_seconds, usage.ru_maxrss / 1000, stdout.read())


def measure_median_run(*command, repeat_count) -> ProcessMeasurement:
    """Run `command` `repeat_count` times, and return the run with the median wall time."""
    runs = [measure_process(*command) for _ in range(repeat_count)]
    return sorted(runs, key=lambda run: run.wall_seconds)[repeat_count // 2]
