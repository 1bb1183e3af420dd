"""The keys of a simulation's summary."""

from contextlib import nullcontext

import pytest

from peerfit.core.options import ExperimentOptions
from peerfit.peers.local_runtime import run_jobs_locally
from peerfit.reporting.result import RunSummary
from peerfit.strategies.plan import STRATEGIES
from peerfit.workflows.simulation import simulate_federation


@pytest.mark.parametrize(
    ("strategy", "split"),
    [(strategy, split) for strategy, modules in STRATEGIES.items() for split in modules],
)
def test_run_summary_declares_every_key(strategy, split):
    experiment = ExperimentOptions(strategy=strategy, split=split, peers=2, seed=0)
    summary = simulate_federation(experiment, nullcontext(run_jobs_locally))
    assert RunSummary.__required_keys__ <= summary.keys()
    assert summary.keys() - RunSummary.__required_keys__ <= RunSummary.__optional_keys__
