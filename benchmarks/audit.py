"""Measures the success of the audit's attacks on each protocol, and the audit's running time.

python benchmarks/audit.py --data DIR [--only SECTION] [--seeds 5]

Sections: `positive-controls` (runs with no noise, on which the attacks should succeed),
`hard` (edge cases of the default), `columns` (column splits) and `sets` (public datasets).
`--only mu` alone bounds the Gaussian DP parameter mu from below with canary rows, and
`--only speed` alone times audits.
"""

import argparse
import gzip
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

from peerfit.core.options import ExperimentOptions
from peerfit.datasets.builtin import load_digits_dataset, load_wdbc, make_dataset_from_arrays
from peerfit.datasets.dataset import Dataset, ReadOptions, concatenate_datasets
from peerfit.datasets.io.reader import read_dataset
from peerfit.peers.local_runtime import run_jobs_locally
from peerfit.privacy.dp import mechanism
from peerfit.privacy.dp.discrete_gaussian import sample_discrete_gaussian
from peerfit.studies.audit.canaries import estimate_horizontal_mu
from peerfit.studies.audit.metrics import Finding
from peerfit.studies.audit.runner import run_audit
from peerfit.studies.audit.transcript import record_transcript
from peerfit.workflows.experiment import ExperimentSetup, build_experiment

DATASET_NAMES = (
    "wdbc", "cancer", "vehicle", "concrete", "abalone", "adult", "letter", "satellite", "ozone",
    "bci", "hill_valley", "g241c", "g241d", "digit1", "usps", "coil",
)  # fmt: skip
MAX_ROWS = 1500
RARE_CLASS_ROW_COUNT = 3
OUTLIER_FACTOR = 1000
POSITIVE_CONTROL_SECTION = "positive-controls"

# Builds an experiment from a seed.
type ExperimentFactory = Callable[[int], ExperimentSetup]
type Case = tuple[str, ExperimentFactory]


def load_dataset(data_directory: Path, name: str) -> Dataset:
    """Read `name`.csv.gz from anywhere under `data_directory`. The last column is the target."""
    path = next(data_directory.rglob(f"{name}.csv.gz"))
    with gzip.open(path, "rt") as file:
        target = file.readline().strip().split(",")[-1]
    return read_dataset(path, ReadOptions(target))


def make_synthetic_dataset(x: np.ndarray) -> Dataset:
    """Return the features `x` with balanced binary labels from a noisy nonlinear score."""
    rng = np.random.default_rng(1)
    score = np.tanh(x) @ rng.normal(size=x.shape[1]) + rng.normal(0, 0.3, len(x))
    return make_dataset_from_arrays("generated", x, score > np.median(score), ("no", "yes"))


def make_normal_dataset(row_count: int, column_count: int) -> Dataset:
    """Return a synthetic dataset with standard normal features."""
    return make_synthetic_dataset(np.random.default_rng(0).normal(size=(row_count, column_count)))


def make_binary_dataset(column_count: int) -> Dataset:
    """Return a synthetic dataset with `MAX_ROWS` rows of `column_count` 0/1 features."""
    x = np.random.default_rng(0).integers(2, size=(MAX_ROWS, column_count))
    return make_synthetic_dataset(x.astype(float))


def make_factory(dataset: Dataset, **options: object) -> ExperimentFactory:
    """Return a factory of experiments with `options` on up to `MAX_ROWS` rows of `dataset`."""

    def make_experiment(seed: int) -> ExperimentSetup:
        row_indices = np.random.default_rng(seed).permutation(dataset.row_count)[:MAX_ROWS]
        experiment_options = ExperimentOptions(**{"labelled": 0.05, "seed": seed, **options})
        return build_experiment([dataset.take_rows(row_indices)], experiment_options)

    return make_experiment


def transform_victim(
    factory: ExperimentFactory, transform: Callable[[Dataset], Dataset]
) -> ExperimentFactory:
    """Return the two-peer `factory` with `transform` applied to the victim's partition."""

    def make_experiment(seed: int) -> ExperimentSetup:
        experiment = factory(seed)
        victim_peer = experiment.topology.spanning_tree.breadth_first_order[-1]
        partitions = list(experiment.partitions)
        partitions[victim_peer] = transform(partitions[victim_peer])
        return replace(
            experiment, partitions=partitions, centralised_dataset=concatenate_datasets(partitions)
        )

    return make_experiment


def limit_labels(partition: Dataset, label_count: int) -> Dataset:
    """Return `partition` with only its first `label_count` labels."""
    return partition.mask_labels(np.flatnonzero(partition.labelled_mask)[label_count:])


def insert_outlier(partition: Dataset) -> Dataset:
    """Return a copy of `partition` with three labelled rows, one having an extreme value."""
    partition = limit_labels(partition.take_rows(np.arange(partition.row_count)), 3)
    partition.features.columns[0].values[np.argmax(partition.labelled_mask)] *= OUTLIER_FACTOR
    return partition


def add_rare_class(factory: ExperimentFactory) -> ExperimentFactory:
    """Return `factory` with `RARE_CLASS_ROW_COUNT` rows relabelled to a new class, `rare`.

    The victim peer keeps only those labels. The same number of test rows is relabelled too.
    """

    def relabel_rows(dataset: Dataset) -> Dataset:
        row_indices = np.flatnonzero(dataset.labelled_mask)[:RARE_CLASS_ROW_COUNT]
        values = dataset.target.values.copy()
        values[row_indices] = len(dataset.target.levels)
        levels = (*dataset.target.levels, "rare")
        return replace(dataset, target=replace(dataset.target, values=values, levels=levels))

    def relabel_victim(partition: Dataset) -> Dataset:
        return relabel_rows(limit_labels(partition, RARE_CLASS_ROW_COUNT))

    def make_experiment(seed: int) -> ExperimentSetup:
        experiment = transform_victim(factory, relabel_victim)(seed)
        return replace(experiment, test_dataset=relabel_rows(experiment.test_dataset))

    return make_experiment


def iter_positive_controls(data_directory: Path) -> Iterator[Case]:
    """Yield runs with no noise, on which the attacks should succeed."""
    wdbc = load_wdbc()
    for name, dataset, node_count in (("WDBC", wdbc, 100), ("digits", load_digits_dataset(), 150)):
        for solver in ("gossip", "paper"):
            options = {"strategy": "hdssl", "settings": {"nodes": node_count, "solver": solver}}
            yield f"hdssl {solver}, {name}", make_factory(dataset, labelled=0.1, **options)
    yield "dscn, WDBC", make_factory(wdbc, strategy="dscn", peers=2)
    options = {"split": "columns", "labelled": 0.1}
    yield "vdssl, WDBC", make_factory(wdbc, strategy="vdssl", **options)
    narrow_dataset = make_normal_dataset(600, 6)
    yield "vdssl, 3 + 3 columns", make_factory(narrow_dataset, strategy="vdssl", peers=2, **options)
    yield "open columns, WDBC", make_factory(wdbc, disclosure="open", **options)
    options = {"disclosure": "open", "peers": 2}
    vehicle = load_dataset(data_directory, "vehicle")
    yield "open, vehicle", make_factory(vehicle, labelled=0.03, **options)
    yield "open, WDBC", make_factory(wdbc, labelled=0.04, **options)
    yield "open, 10 yes/no columns", make_factory(make_binary_dataset(10), **options)


def iter_edge_cases() -> Iterator[Case]:
    """Yield default runs that favour the adversary: two peers, few labels or few columns."""
    wdbc = load_wdbc()
    factory = make_factory(wdbc, peers=2, labelled=0.2)
    three_class_factory = make_factory(
        wdbc, peers=2, labelled=0.2, classes=("benign", "malignant", "rare")
    )
    keep_two_labels = partial(limit_labels, label_count=2)
    keep_one_label = partial(limit_labels, label_count=1)
    yield "two peers", make_factory(wdbc, peers=2)
    yield "one peer has 95% of labels", transform_victim(factory, keep_two_labels)
    yield "a class of three rows", add_rare_class(three_class_factory)
    yield "a peer with one label", transform_victim(factory, keep_one_label)
    yield "an extreme outlier", transform_victim(factory, insert_outlier)
    rng = np.random.default_rng(0)
    for column_count in (2, 3):
        dataset = make_synthetic_dataset(rng.normal(size=(600, column_count)))
        yield f"{column_count} columns", make_factory(dataset, peers=2)
    for column_count in (6, 20):
        dataset = make_binary_dataset(column_count)
        yield f"{column_count} yes/no columns", make_factory(dataset, peers=2)


def iter_column_split_cases(data_directory: Path) -> Iterator[Case]:
    """Yield default runs on column splits."""
    options = {"split": "columns", "labelled": 0.5}
    wdbc = load_wdbc()
    yield "columns, WDBC", make_factory(wdbc, **options)
    yield "columns, WDBC, 10% labelled", make_factory(wdbc, split="columns", labelled=0.1)
    vehicle = load_dataset(data_directory, "vehicle")
    yield "columns, vehicle, two peers", make_factory(vehicle, peers=2, **options)
    yield "columns, 3 + 3", make_factory(make_normal_dataset(600, 6), peers=2, **options)
    yield "columns, 5 + 5 yes/no", make_factory(make_binary_dataset(10), peers=2, **options)


def iter_public_dataset_cases(data_directory: Path) -> Iterator[Case]:
    """Yield a default run on each of `DATASET_NAMES`."""
    for name in DATASET_NAMES:
        yield name, make_factory(load_dataset(data_directory, name))


SECTIONS: dict[str, Callable[[Path], Iterator[Case]]] = {
    POSITIVE_CONTROL_SECTION: iter_positive_controls,
    "hard": lambda _: iter_edge_cases(),
    "columns": iter_column_split_cases,
    "sets": iter_public_dataset_cases,
}


def merge_findings(findings: list[Finding]) -> Finding:
    """Combine one attack's `findings` over seeds, weighting all rates by the target counts."""
    target_counts = [finding.targets for finding in findings]

    def compute_mean(values: list[float]) -> float:
        return float(np.average(values, weights=target_counts))

    return replace(
        findings[0],
        success=compute_mean([finding.success for finding in findings]),
        chance=compute_mean([finding.chance for finding in findings]),
        bound=compute_mean([finding.bound or 0 for finding in findings]),
        targets=sum(target_counts),
        controls=sum(finding.controls for finding in findings),
    )


def audit_over_seeds(factory: ExperimentFactory, seed_count: int) -> list[Finding]:
    """Audit `seed_count` experiments, and return one finding for each attack and adversary."""
    findings_by_attack = defaultdict(list)
    for seed in range(seed_count):
        for finding in run_audit(factory(seed)).findings:
            findings_by_attack[finding.name, finding.adversary].append(finding)
    return [merge_findings(findings) for findings in findings_by_attack.values()]


def print_findings(case_name: str, findings: list[Finding], is_private: bool) -> None:
    """Print, under `case_name`, the strongest of `findings` for each goal, and every leak.

    A leak is a success rate above the finding's bound or, with no bound, significantly above the
    rate on control rows. If `is_private`, leaks are marked MISSED, and every membership attack is
    printed too.
    """
    for goal in ("rows", "columns", "labels", "membership"):
        ranked_findings = [
            finding
            for finding in findings
            if finding.goal == goal and finding.name != "message-reading"
        ]
        ranked_findings.sort(key=lambda finding: finding.chance - finding.success)
        for rank, finding in enumerate(ranked_findings):
            is_leak = finding.success > finding.bound if finding.bound else finding.beats_chance
            if rank == 0 or is_leak or (goal == "membership" and is_private):
                bound = f"{finding.bound:.1%}" if finding.bound else ""
                marker = "MISSED" if is_leak and is_private else ""
                print(
                    f"{case_name:32} {finding.name:26} {finding.success:7.1%} "
                    f"{finding.chance:7.1%} {finding.targets:7} {bound:>7} {marker}",
                    flush=True,
                )


def estimate_mu(experiment: ExperimentSetup, noise_divisor: int) -> float:
    """Return the empirical lower bound on the Gaussian DP parameter mu of `experiment`.

    The adversary is the leader (the root of the aggregation tree). The standard deviation of the
    privacy noise is divided by `noise_divisor`.
    """

    def sample_reduced_noise(key: bytes, size: int, std: int) -> np.ndarray:
        return sample_discrete_gaussian(key, size, std // noise_divisor)

    adversary_peers = experiment.topology.spanning_tree.breadth_first_order[:1]
    with patch.object(mechanism, "sample_discrete_gaussian", sample_reduced_noise):
        transcript = record_transcript(experiment.make_jobs(), adversary_peers)
        view = transcript.build_peer_view(adversary_peers)
        return estimate_horizontal_mu(experiment, view, np.random.default_rng(experiment.plan.seed))


def print_mu_ranges(seed_count: int) -> None:
    """Print the range of the empirical lower bound on mu over `seed_count` seeds, on WDBC.

    The cases are the default budget, epsilon 60, and a quarter of the default noise std.
    """
    cases = ("default", None, 1), ("epsilon 60", 60, 1), ("noise / 4", None, 4)
    for peer_count in (2, 4):
        for case_name, epsilon, noise_divisor in cases:
            factory = make_factory(load_wdbc(), labelled=0.1, peers=peer_count, epsilon=epsilon)
            bounds = [estimate_mu(factory(seed), noise_divisor) for seed in range(seed_count)]
            print(
                f"{peer_count} peers, {case_name}: {min(bounds):.2f} to {max(bounds):.2f}",
                flush=True,
            )


def print_audit_times() -> None:
    """Print the CPU seconds of a default run with 10% of rows labelled, and of its audit."""
    run_audit(make_factory(load_wdbc())(0))  # Warm up, to exclude import time.
    for shape in (569, 30), (1000, 100), (50_000, 20), (2000, 2000):
        options = ExperimentOptions(labelled=0.1, seed=0)
        experiment = build_experiment([make_normal_dataset(*shape)], options)
        start_time = time.process_time()
        run_jobs_locally(experiment.make_jobs())
        training_seconds = time.process_time() - start_time
        run_audit(experiment)
        audit_seconds = time.process_time() - start_time - training_seconds
        ratio = audit_seconds / training_seconds
        print(f"{shape}: {training_seconds:.2f} and {audit_seconds:.2f}, {ratio:.1f} times")


def main() -> None:
    """Run the sections that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", choices=[*SECTIONS, "mu", "speed"], action="append")
    parser.add_argument("--case", default="", help="Only the cases whose names contain this.")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.only == ["mu"]:
        print_mu_ranges(arguments.seeds)
        return
    if arguments.only == ["speed"]:
        print_audit_times()
        return
    print(f"{'Case':32} {'Attack':26} {'Success':>7} {'Chance':>7} {'Targets':>7} {'Bound':>7}")
    for section, iter_cases in SECTIONS.items():
        if arguments.only and section not in arguments.only:
            continue
        for case_name, factory in iter_cases(arguments.data):
            if arguments.case in case_name:
                findings = audit_over_seeds(factory, arguments.seeds)
                print_findings(case_name, findings, section != POSITIVE_CONTROL_SECTION)
    print(f"{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main()
