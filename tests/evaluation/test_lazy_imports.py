"""`--help` and `predict` start fast, because the evaluation code imports slow libraries lazily."""

import subprocess
import sys

from synthetic_patients import train_patient_model


def list_imported_modules(*python_arguments):
    """Run Python with `python_arguments`, and return the names of the modules that it imports."""
    command = [sys.executable, "-X", "importtime", *map(str, python_arguments)]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    return {
        line.split()[-1] for line in process.stderr.splitlines() if line.startswith("import time:")
    }


def test_help_does_not_import_numpy():
    modules = list_imported_modules("-m", "peerfit.cli", "--help")

    assert "typer" in modules
    assert "numpy" not in modules


def test_predict_does_not_import_slow_libraries(tmp_path):
    train_patient_model(tmp_path, "ill", "--test", 0, row_count=300)

    modules = list_imported_modules(
        "-m", "peerfit.cli", "predict", tmp_path, tmp_path / "train.csv"
    )

    assert "numpy" in modules
    assert not modules & {"sklearn", "scipy", "pandas", "flwr"}


def test_estimators_do_not_import_the_baselines_and_their_warning_filters():
    modules = list_imported_modules("-c", "from peerfit.estimators import PeerClassifier")

    assert "peerfit.estimators.base" in modules
    assert "peerfit.evaluation.baselines" not in modules
