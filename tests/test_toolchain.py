"""Interpreter selection for `make`, and the test suite's own guards."""

import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

FIND_PYTHON = Path(__file__).parent.parent / "scripts" / "find-python"


def run_find_python(home, *arguments):
    """Run the script with a PATH whose only interpreter reports version 3.11."""
    bin_directory = home / "bin"
    bin_directory.mkdir()
    old_python = bin_directory / "python3"
    old_python.write_text('#!/bin/sh\n[ "$1" = -V ] && echo Python 3.11.2\n')
    old_python.chmod(0o755)
    (bin_directory / "head").symlink_to(shutil.which("head"))
    environment = {"HOME": str(home), "PATH": str(bin_directory)}
    return subprocess.run(
        ["/bin/sh", FIND_PYTHON, *arguments], env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("arguments", [(), ("python3",)])
def test_old_interpreter_is_refused_with_its_version(tmp_path, arguments):
    result = run_find_python(tmp_path, *arguments)
    assert result.returncode == 1
    assert "needs Python 3.14 or later, but python3 is Python 3.11.2" in result.stderr


def test_pyenv_interpreter_is_found_when_shims_give_an_old_one(tmp_path):
    pyenv_python = tmp_path / ".pyenv/versions/3.15.1/bin/python3"
    pyenv_python.parent.mkdir(parents=True)
    pyenv_python.symlink_to(os.path.realpath(sys.executable))
    assert run_find_python(tmp_path).stdout.strip() == str(pyenv_python)


def test_deprecation_warning_from_peerfit_is_an_error_here_and_in_subprocesses():
    arguments = ("deprecated", DeprecationWarning, "ledger.py", 1, "peerfit.privacy")
    with pytest.raises(DeprecationWarning):
        warnings.warn_explicit(*arguments)
    code = "import warnings; warnings.warn_explicit('', DeprecationWarning, '', 1, 'peerfit.cli')"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 1
