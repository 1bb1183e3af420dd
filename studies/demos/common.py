"""The demonstration runner, and the experiment functions that all demonstrations use."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.files import require_writable, write_file_atomically
from ...core.options import ExperimentOptions
from ...core.threads import limit_blas_threads
from ...core.validation import validate_values
from ...datasets.dataset import Dataset
from ...evaluation.metrics import compute_model_error
from ...workflows.experiment import ExperimentSetup, build_experiment
from ...workflows.training import TrainingResult
from ..audit.transcript import Transcript, record_transcript

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
DEFAULT_LABELLED_FRACTION = 0.1


@dataclass(frozen=True)
class DemoResult:
    """A demonstration's output: `summary_lines` for the terminal, and self-contained `html`."""

    summary_lines: Sequence[str]
    html: str


def run_demo(name: str, seed: int, output_path: Path) -> Sequence[str]:
    """Run a demonstration, write its HTML page, and return its terminal summary lines.

    Args:
        name: The demonstration's module in this package: `wiretap`, `neighbour` or `labels`.
        seed: The seed of the simulated experiments.
        output_path: The HTML file to write.
    """
    require_writable(output_path.parent)
    # The thread limit applies only to BLAS libraries that are already loaded, so load SciPy's.
    importlib.import_module("scipy.optimize")
    with limit_blas_threads():
        demo_module = importlib.import_module(f".{name}", __package__)
        result: DemoResult = demo_module.run_demo(seed)
    write_file_atomically(output_path, result.html.encode())
    return result.summary_lines


def record_experiment(dataset: Dataset, **options: Any) -> tuple[ExperimentSetup, Transcript]:
    """Simulate a federation on `dataset`, and return its setup and a transcript of all peers.

    `options` are fields of `ExperimentOptions`.
    """
    experiment_options = validate_values(
        ExperimentOptions, {"labelled": DEFAULT_LABELLED_FRACTION, **options}
    )
    setup = build_experiment([dataset], experiment_options)
    return setup, record_transcript(setup.make_jobs(), range(setup.topology.peer_count))


def compute_test_error(setup: ExperimentSetup, transcript: Transcript) -> float:
    """Return the error rate of the model trained in `transcript` on the test set of `setup`."""
    assert setup.test_dataset
    training_result = TrainingResult.from_results(setup.plan, transcript.results, setup.partitions)
    return compute_model_error(training_result.model, setup.test_dataset)
