"""The SCN strategies on the datasets of Li and Ai (2024): time, convergence and accuracy.

python benchmarks/scn.py --data DIR
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from peerfit.cli.terminal import print_table
from peerfit.core.errors import InputError
from peerfit.core.options import ExperimentOptions
from peerfit.datasets.table import make_numeric_table
from peerfit.evaluation.metrics import compute_relative_gap
from peerfit.studies.reproduce.datasets import SCN_DATASETS, SCN_LABELLED_FRACTION
from peerfit.studies.reproduce.experiment import ACCURACY, ExperimentCase
from peerfit.studies.reproduce.scn import AGENT_COUNTS, PAPER_SOLVER_SETTINGS, TEST_FRACTION
from peerfit.workflows.experiment import build_experiment

# Targets for runs with default settings.
MAX_SECONDS = 10
MAX_GAP = 1e-6

RIDGE_PENALTIES = (1e-4, 1e-2, 1, 10)
ACCURACY_AGENT_COUNT = 4
SEED_COUNT = 10
# The strategy and settings of each column of the accuracy table.
METHODS = {
    "DSCN": ("dscn", {}),
    "DMT-SCN, undamped": ("dmt-scn", {"damped": False}),
    "DMT-SCN": ("dmt-scn", {}),
}


def measure_training(dataset, strategy, agent_count, settings):
    """Train with encryption on. Return elapsed seconds, CPU seconds, exchanges and the largest gap.

    The gap is a peer's relative difference from the centralised SCN's scores on `dataset`.
    """
    options = ExperimentOptions(
        strategy=strategy, peers=agent_count, labelled=SCN_LABELLED_FRACTION, settings=settings
    )
    setup = build_experiment([dataset], options)
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    results = setup.run_training().results
    wall_seconds = time.perf_counter() - wall_start
    cpu_seconds = time.process_time() - cpu_start
    reference = setup.plan.implementation.fit_centralised(
        results[0].model, setup.partitions, setup.plan
    )
    max_gap = max(
        compute_relative_gap(result.model.predictor, reference, dataset.features)
        for result in results
    )
    return wall_seconds, cpu_seconds, max(result.exchange_count for result in results), max_gap


def check_speed_targets(datasets):
    """Print time and gap on `datasets`, and return whether all default runs meet the targets."""
    runs = [(strategy, count, {}) for strategy in ("dscn", "dmt-scn") for count in AGENT_COUNTS]
    runs += [("dmt-scn", 12, {"batch": 1}), ("dmt-scn", 12, PAPER_SOLVER_SETTINGS)]
    rows = []
    meets_targets = True
    for spec, dataset in datasets.items():
        for strategy, agent_count, settings in runs:
            wall_seconds, cpu_seconds, exchange_count, gap = measure_training(
                dataset, strategy, agent_count, settings
            )
            if not settings:
                meets_targets &= wall_seconds < MAX_SECONDS and gap < MAX_GAP
            name = " ".join([strategy, *(f"{key}={value}" for key, value in settings.items())])
            times = (f"{wall_seconds:.2f}", f"{cpu_seconds:.2f}")
            rows.append(
                [spec.title, name, str(agent_count), *times, str(exchange_count), f"{gap:.0e}"]
            )
    print_table(["Dataset", "Strategy", "Agents", "Seconds", "CPU", "Exchanges", "Gap"], rows)
    return meets_targets


def print_accuracy_by_ridge(datasets):
    """Print the accuracy of `METHODS` on `datasets` at each of `RIDGE_PENALTIES`.

    The paper does not state its penalty, and the gain from the mean teacher depends on it.
    """
    rows = []
    for spec, dataset in datasets.items():
        cases = [
            ExperimentCase(spec, dataset, seed, TEST_FRACTION, is_quick=False)
            for seed in range(SEED_COUNT)
        ]
        for ridge in RIDGE_PENALTIES:
            row = [spec.title, f"{ridge:g}"]
            for strategy, settings in METHODS.values():
                accuracies = []
                for case in cases:
                    setup = case.build_setup(
                        strategy, ACCURACY_AGENT_COUNT, {"ridge": ridge, **settings}
                    )
                    accuracies.append(case.measure_setup(setup)[ACCURACY])
                row.append(f"{np.mean(accuracies):.1f}")
            rows.append(row)
    print(f"Test accuracy (%) with {ACCURACY_AGENT_COUNT} agents, over {SEED_COUNT} splits:")
    print_table(["Dataset", "Ridge", *METHODS], rows)


def standardise_rows(dataset):
    """Return `dataset` with each row at mean 0 and std 1, which keeps only a curve's shape."""
    x = dataset.features.to_numeric_matrix([column.name for column in dataset.features.columns])
    x = (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)
    return replace(dataset, features=make_numeric_table(x))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a directory of NAME.csv.gz files")
    data_directory = parser.parse_args().data
    try:
        datasets = {spec: spec.load_dataset(data_directory) for spec in SCN_DATASETS}
    except InputError as error:
        parser.error(str(error))
    for spec, dataset in datasets.items():
        if dataset is None:
            parser.error(f"{spec.file_stem}.csv.gz is not under {data_directory}.")
    with threadpool_limits(1):
        meets_targets = check_speed_targets(datasets)
        hill_valley = SCN_DATASETS[0]
        standardised_spec = replace(hill_valley, title=f"{hill_valley.title}, rows standardised")
        datasets[standardised_spec] = standardise_rows(datasets[hill_valley])
        print_accuracy_by_ridge(datasets)
    answer = "yes" if meets_targets else "NO"
    print(f"Defaults are under {MAX_SECONDS} s and within {MAX_GAP:g}: {answer}")
    return 0 if meets_targets else 1


if __name__ == "__main__":
    raise SystemExit(main())
