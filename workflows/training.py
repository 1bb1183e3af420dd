"""Training a simulated federation, for the commands, the estimators, Flower and the studies."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from ..communication.topology import Topology, make_peer_names, make_topology
from ..core.options import RuntimeName
from ..core.serialisation import pack_value
from ..datasets.dataset import Dataset
from ..models.model import Model
from ..peers.job import Runtime, ignore_event, make_simulated_jobs
from ..peers.local_runtime import run_jobs_locally
from ..strategies.peer import ProgressCallback, Result
from ..strategies.plan import DEALER_DATASET, DEALER_NAME, Plan, needs_dealer


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of training a simulated federation.

    Attributes:
        results: The peers' results. That of the first peer with labels is moved to the front.
        models: The peers' distinct models. A column split has one, combined from their parts.
        refitted_models: Each peer's starting point for personalisation (`Result.site_model`), by
            peer index.
        elapsed_seconds: The wall-clock duration of training.
    """

    results: list[Result]
    models: list[Model]
    refitted_models: list[Model | None]
    elapsed_seconds: float

    @staticmethod
    def from_results(
        plan: Plan,
        results: Sequence[Result],
        partitions: Sequence[Dataset],
        elapsed_seconds: float = 0,
    ) -> TrainingResult:
        """Combine the `results` of training `plan` on `partitions`, both in peer order."""
        models = [result.model for result in results]
        if plan.split == "columns":
            from ..strategies.columns.combined_model import combine_model_shards

            models = [combine_model_shards(models, partitions)]
        else:
            models_by_digest = {
                hashlib.sha256(pack_value(model)).digest(): model for model in models
            }
            models = list(models_by_digest.values())
        labelled_peer_indices = (
            index for index, partition in enumerate(partitions) if partition.labelled_mask.any()
        )
        ordered_results = list(results)
        first_result = ordered_results.pop(next(labelled_peer_indices, 0))
        refitted_models = [result.site_model for result in results]
        return TrainingResult(
            [first_result, *ordered_results], models, refitted_models, elapsed_seconds
        )

    @property
    def model(self) -> Model:
        """The shared model, which is the first peer's if the peers' models differ."""
        return self.models[0]


def build_federation(
    plan: Plan, partitions: Sequence[Dataset], topology_name: str
) -> tuple[Topology, list[Dataset]]:
    """Return the topology `topology_name` with one peer for each of `partitions`, and their data.

    If `plan` needs a dealer (a helper peer with no data), the topology gets one more peer, and the
    returned list an empty dataset.
    """
    peer_names = make_peer_names(len(partitions))
    if needs_dealer(plan, len(partitions)):
        peer_names = (*peer_names, DEALER_NAME)
        partitions = [*partitions, DEALER_DATASET]
    topology = make_topology(topology_name, peer_names, plan.public_seed, plan.min_peers)
    return topology, list(partitions)


def train_federation(
    plan: Plan,
    topology: Topology,
    partitions: Sequence[Dataset],
    runtime: Runtime = run_jobs_locally,
    progress: ProgressCallback = ignore_event,
    needs_site_models: bool = False,
) -> TrainingResult:
    """Train a simulated federation, and return its result.

    Args:
        plan: The settings that all peers share.
        topology: The peers and their links.
        partitions: Each peer's training data, by peer index.
        runtime: Runs the peers' jobs.
        progress: Receives progress updates.
        needs_site_models: Whether to compute `refitted_models`, which personalisation uses.
    """
    start_time = time.perf_counter()
    results = runtime(make_simulated_jobs(plan, topology, partitions, needs_site_models), progress)
    return TrainingResult.from_results(plan, results, partitions, time.perf_counter() - start_time)


def train_single_peer(plan: Plan, dataset: Dataset) -> Result:
    """Return the result of training `plan` on `dataset` with no noise, as nothing is sent."""
    plan = replace(plan, disclosure="open", epsilon=None, min_peers=None)
    return train_federation(plan, Topology(("one place",), ()), [dataset]).results[0]


def open_runtime(name: RuntimeName, timeout_seconds: float) -> AbstractContextManager[Runtime]:
    """Return a context manager for the runtime `name`: "local", "processes" or "flower".

    `timeout_seconds` limits the wait for an unresponsive peer. The local runtime does not use it.
    """
    if name == "flower":
        from ..peers.flower.runtime import open_flower_runtime

        return open_flower_runtime(timeout_seconds)
    if name == "processes":
        from ..peers.process_runtime import run_jobs_in_processes

        return nullcontext(partial(run_jobs_in_processes, timeout_seconds=timeout_seconds))
    return nullcontext(run_jobs_locally)
