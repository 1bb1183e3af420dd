"""Comparing a simulated federation with local and centralised training, and across budgets."""

import os
import threading
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np

from ..core.threads import WORKER_THREAD_NAME, limit_blas_threads, skip_worker_join_on_error
from ..datasets.dataset import Dataset
from ..datasets.labels import encode_labels
from ..datasets.table import RowSelector
from ..evaluation.comparison import select_best_predictions
from ..evaluation.metrics import compute_error
from ..models.model import Model
from ..reporting.result import PeerSummary, SummarySection
from ..strategies.peer import ProgressCallback
from .baseline_training import SitePredictions, compare_with_baselines, train_baselines
from .experiment import ExperimentSetup
from .personalisation import build_site_model
from .training import TrainingResult

# With very many peers, a local baseline for each would take longer than the federation.
MAX_LOCAL_BASELINE_COUNT = 32
MAX_THREAD_COUNT = 4
# The privacy budgets of `--sweep`. None means a run with no noise.
SWEEP_EPSILONS = (1, 4.4, 10, 43, None)
# The keys of the test metrics that are reported for each budget. A regression has no `auc`.
SWEEP_METRIC_NAMES = ("auc", "gain", "skill", "verdict")


@dataclass(frozen=True)
class SimulationBaselines:
    """The models and predictions that a simulation's shared model is compared with.

    Attributes:
        test_dataset: The rows that the predictions are for.
        sites: The personalised model and local baseline of each compared peer, by peer index.
        centralised_model: The strategy trained on all rows with no noise, or None if that failed.
        centralised_predictions: The predictions of the best baseline trained on all rows.
    """

    test_dataset: Dataset
    sites: dict[int, SitePredictions]
    centralised_model: Model | None
    centralised_predictions: np.ndarray


def train_simulation_baselines(
    setup: ExperimentSetup, training: TrainingResult, progress: ProgressCallback
) -> SimulationBaselines | None:
    """Personalise the model of `training` for each peer of `setup`, and train the baselines.

    The work runs in a thread pool, and reports to `progress`. Returns None if `setup` has no test
    rows.
    """
    test_dataset = setup.test_dataset
    if test_dataset is None:
        return None
    test_rows_by_peer = _select_test_rows_by_peer(setup)

    def train_site(peer_index: int) -> SitePredictions:
        partition = setup.partitions[peer_index]
        model = build_site_model(training.model, partition, training.refitted_models[peer_index])
        return SitePredictions.from_site_model(
            setup.plan, model, partition, test_dataset, test_rows_by_peer[peer_index]
        )

    progress_label = "Training each site alone, and all pooled"
    progress(progress_label, 0)
    thread_count = min(os.cpu_count() or 1, MAX_THREAD_COUNT)
    sites = {}
    with (
        limit_blas_threads(),
        skip_worker_join_on_error(),
        ThreadPool(thread_count, _mark_worker_thread) as pool,
    ):
        centralised_task = pool.apply_async(
            train_baselines, (setup.plan, setup.centralised_dataset, test_dataset.features)
        )
        site_results = pool.imap(train_site, test_rows_by_peer)
        for peer_index, site in zip(test_rows_by_peer, site_results, strict=True):
            sites[peer_index] = site
            progress(progress_label, len(sites) / len(test_rows_by_peer))
        centralised_model, candidates = centralised_task.get()
    y = encode_labels(test_dataset, setup.plan.classes)
    centralised_predictions = select_best_predictions(candidates, y)
    return SimulationBaselines(test_dataset, sites, centralised_model, centralised_predictions)


def build_comparison_section(
    setup: ExperimentSetup, shared_model: Model, baselines: SimulationBaselines | None
) -> SummarySection:
    """Return the summary's `test` metrics for `shared_model`, and `members` for `setup`'s peers.

    If `baselines` is None, `test` is None and `members` has only row counts.
    """
    members = [
        PeerSummary(
            name=name,
            rows=partition.row_count,
            labelled=int(partition.labelled_mask.sum()),
            alone=None,
        )
        for name, partition in zip(setup.topology.peer_names, setup.partitions, strict=True)
    ]
    if baselines is None:
        return SummarySection({"test": None, "members": members})
    overall_metrics, metrics_by_site = compare_with_baselines(
        shared_model,
        list(baselines.sites.values()),
        baselines.test_dataset,
        baselines.centralised_predictions,
    )
    y = encode_labels(baselines.test_dataset, setup.plan.classes)
    for (peer_index, site), metrics in zip(baselines.sites.items(), metrics_by_site, strict=True):
        members[peer_index]["alone"] = compute_error(y, site.local_predictions)
        members[peer_index]["test"] = metrics
    return SummarySection({"test": overall_metrics, "members": members})


def build_sweep_section(
    setup: ExperimentSetup, baselines: SimulationBaselines, progress: ProgressCallback
) -> SummarySection:
    """Retrain `setup` at each of `SWEEP_EPSILONS`, and return the summary's `sweep` entry.

    The `baselines` add no noise, so they are reused. `progress` receives progress updates.
    """
    sweep: list[dict[str, Any]] = []
    for epsilon in SWEEP_EPSILONS:
        progress("Trying other budgets", len(sweep) / len(SWEEP_EPSILONS))
        disclosure = "guarded" if epsilon else "open"
        plan = replace(setup.plan, disclosure=disclosure, epsilon=epsilon, min_peers=None)
        training = replace(setup, plan=plan).run_training()
        sites = []
        for peer_index, site in baselines.sites.items():
            site_model = build_site_model(
                training.model, setup.partitions[peer_index], training.refitted_models[peer_index]
            )
            sites.append(replace(site, model=site_model))
        metrics, _ = compare_with_baselines(
            training.model, sites, baselines.test_dataset, baselines.centralised_predictions
        )
        reported_metrics = {name: metrics[name] for name in SWEEP_METRIC_NAMES if name in metrics}
        sweep.append({"disclosure": disclosure, "epsilon": epsilon, **reported_metrics})
    return SummarySection({"sweep": sweep})


def _mark_worker_thread() -> None:
    """Name the current thread so that `skip_worker_join_on_error` recognises it."""
    threading.current_thread().name = WORKER_THREAD_NAME


def _select_test_rows_by_peer(setup: ExperimentSetup) -> dict[int, RowSelector]:
    """Return the test rows to score each peer of `setup` on, by peer index.

    Only the first `MAX_LOCAL_BASELINE_COUNT` peers that have labels are included. If the peers'
    distributions differ, each is scored on the test rows that came from it, and a peer with none is
    omitted. Otherwise, or if that omits every peer, all test rows are used.
    """
    labelled_peer_indices = [
        index for index, partition in enumerate(setup.partitions) if partition.labelled_mask.any()
    ]
    peer_indices = labelled_peer_indices[:MAX_LOCAL_BASELINE_COUNT]
    test_rows_by_peer: dict[int, RowSelector] = {}
    if setup.test_peer_indices is not None:
        for peer_index in peer_indices:
            row_indices = np.flatnonzero(setup.test_peer_indices == peer_index)
            if len(row_indices):
                test_rows_by_peer[peer_index] = row_indices
    return test_rows_by_peer or dict.fromkeys(peer_indices, slice(None))
