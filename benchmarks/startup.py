"""Whole-process time of `peerfit simulate` on WDBC with 8 peers, against a Flower FedAvg app.

Both use the same partitions, labels and test rows. FedAvg has two advantages: its inputs are
standardised with the pooled rows, and the start-up of its SuperLink is not timed.
"""

import argparse
import json
import re
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from process_timing import PEERFIT_COMMAND, measure_process

from peerfit.core.options import ExperimentOptions
from peerfit.datasets.dataset import Dataset
from peerfit.datasets.labels import encode_labels
from peerfit.peers.flower.subprocesses import FlowerProcesses, open_flower_processes
from peerfit.workflows.experiment import load_experiment

PEER_COUNT = 8
FEDAVG_NAME = "Flower FedAvg, 20 rounds"
SUPERLINK_TIMEOUT_SECONDS = 60
SUPEREXEC_STARTUP_SECONDS = 3


def measure_peerfit(seed: int, options: str) -> tuple[float, float]:
    """Return the elapsed seconds and test error (NaN if none) of `simulate` with `options`."""
    arguments = f"simulate --json --peers {PEER_COUNT} --seed {seed} {options}".split()
    run = measure_process(*PEERFIT_COMMAND, *arguments)
    test_result = json.loads(run.stdout)["test"] or {}
    return run.wall_seconds, test_result.get("together", np.nan)


def stack_features(dataset: Dataset) -> np.ndarray:
    """Return the numeric features of `dataset`, with shape `(row_count, feature_count)`."""
    return np.column_stack([column.values for column in dataset.features.columns])


def measure_fedavg(seed: int, flower: FlowerProcesses) -> tuple[float, float]:
    """Return the elapsed seconds and test error of the FedAvg app on the SuperLink of `flower`."""
    setup = load_experiment(ExperimentOptions(peers=PEER_COUNT, seed=seed))
    x_pooled = stack_features(setup.centralised_dataset)
    for name, dataset in [*enumerate(setup.partitions), ("test", setup.test_dataset)]:
        labelled_rows = dataset.take_rows(dataset.labelled_mask)
        x = (stack_features(labelled_rows) - x_pooled.mean(axis=0)) / x_pooled.std(axis=0)
        y = encode_labels(labelled_rows, setup.plan.classes)
        np.savez(flower.home_directory / f"{name}.npz", x=x, y=y)
    run = measure_process(
        *("flwr", "run", Path(__file__).with_name("fedavg"), "--stream"),
        *("--federation-config", f"num-supernodes={PEER_COUNT}"),
        *("--run-config", f"data-directory='{flower.home_directory}'"),
        environment=flower.environment,
    )
    match = re.search(r"test error: (\S+)", run.stdout)
    if match is None:
        sys.exit(f"The FedAvg app printed no test error:\n{run.stdout}")
    return run.wall_seconds, float(match[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--flower", action="store_true", help="time --runtime flower too")
    arguments = parser.parse_args()
    simulate_options = ["--runtime local", "--runtime processes", "--test 0"]
    if arguments.flower:
        simulate_options.append("--runtime flower")
    runs_by_name = defaultdict(list)
    for seed in range(arguments.seeds):
        with open_flower_processes() as flower:
            flower.start_superlink(SUPERLINK_TIMEOUT_SECONDS, "--simulation")
            time.sleep(SUPEREXEC_STARTUP_SECONDS)
            runs_by_name[FEDAVG_NAME].append(measure_fedavg(seed, flower))
        for options in simulate_options:
            runs_by_name[f"peerfit simulate {options}"].append(measure_peerfit(seed, options))
    fedavg_seconds = statistics.median(seconds for seconds, _ in runs_by_name[FEDAVG_NAME])
    print("| Run | Median time | Times faster | Mean test error |\n|---|---|---|---|")
    for name, runs in runs_by_name.items():
        median_seconds = statistics.median(seconds for seconds, _ in runs)
        mean_error = statistics.mean(error for _, error in runs)
        speedup = fedavg_seconds / median_seconds
        print(f"| {name} | {median_seconds:.2f} s | {speedup:.1f} | {mean_error:.1%} |")


if __name__ == "__main__":
    main()
