"""Every runtime must match the local runtime. Each has one test, so that Flower starts once."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import pytest
from loopback import enter_loopback_namespace

from peerfit.core.errors import InputError
from peerfit.core.options import ExperimentOptions
from peerfit.peers.flower.runtime import open_flower_runtime
from peerfit.peers.job import make_simulated_jobs
from peerfit.peers.local_runtime import run_jobs_locally
from peerfit.peers.process_runtime import run_jobs_in_processes
from peerfit.workflows.experiment import load_experiment
from peerfit.workflows.training import TrainingResult

OPTIONS_BY_CASE = {
    "gossip ADMM": {"strategy": "hdssl", "peers": 4, "settings": {"nodes": 10}},
    "auto": {"peers": 3},
    "columns, with a dealer": {"split": "columns", "peers": 2},
    "no encryption": {
        "strategy": "hdssl",
        "peers": 2,
        "settings": {"solver": "exact"},
        "encryption": "off",
    },
}
PREDICTION_TOLERANCE = 1e-9
FLOWER_TIMEOUT_SECONDS = 120


def open_process_runtime():
    return nullcontext(run_jobs_in_processes)


@contextmanager
def open_isolated_flower_runtime():
    with enter_loopback_namespace(), open_flower_runtime(FLOWER_TIMEOUT_SECONDS) as runtime:
        yield runtime


def run_experiment(runtime, experiment):
    """Return each model's test predictions, and each peer's (outcome, exchange_count)."""
    results = runtime(experiment.make_jobs())
    models = TrainingResult.from_results(experiment.plan, results, experiment.partitions).models
    predictions = [model.predict(experiment.test_dataset.features) for model in models]
    return predictions, [(result.outcome, result.exchange_count) for result in results]


@pytest.mark.parametrize(
    "open_runtime",
    [open_process_runtime, pytest.param(open_isolated_flower_runtime, marks=pytest.mark.ray)],
    ids=["processes", "flower"],
)
def test_runtime_matches_local_runtime_in_results_and_errors(open_runtime):
    with open_runtime() as runtime:
        for case_name, options in OPTIONS_BY_CASE.items():
            experiment = load_experiment(ExperimentOptions(seed=3, **options))
            actual, actual_outcomes = run_experiment(runtime, experiment)
            expected, expected_outcomes = run_experiment(run_jobs_locally, experiment)
            np.testing.assert_allclose(
                actual, expected, rtol=0, atol=PREDICTION_TOLERANCE, err_msg=case_name
            )
            assert actual_outcomes == expected_outcomes, case_name

        invalid_plan = replace(experiment.plan, classes=("malignant", "other"))
        with pytest.raises(InputError, match="benign"):
            runtime(make_simulated_jobs(invalid_plan, experiment.topology, experiment.partitions))
