import os
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

# Tests run in parallel, so each uses one core. This must be set before NumPy is imported.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

STARTUP_DIRECTORY = Path(__file__).parent / "support" / "startup"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(STARTUP_DIRECTORY), os.environ.get("PYTHONPATH")])
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-ray", action="store_true", help="fail if a Ray test would skip")


def pytest_runtest_setup(item):
    if item.get_closest_marker("ray") and find_spec("ray") is None:
        pytest.skip("Ray is not installed. It needs Python 3.14 and the `simulation` extra.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("ray") and item.config.option.require_ray:
        report.outcome = "failed"
        report.longrepr = f"--require-ray forbids this skip: {report.longrepr}"
    return report
