"""Column splits: the convergence of VDSSL, and the skill and scaling of `auto`."""

import argparse
import resource
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from accuracy_protocol import load_dataset

from peerfit.core.options import ExperimentOptions
from peerfit.datasets.builtin import make_dataset_from_arrays
from peerfit.datasets.dataset import Dataset, ReadOptions
from peerfit.datasets.io.reader import read_dataset
from peerfit.datasets.labels import encode_labels
from peerfit.evaluation.comparison import select_best_predictions
from peerfit.evaluation.metrics import compute_relative_gap, compute_skill_score
from peerfit.studies.reproduce.datasets import VERTICAL_DATASETS
from peerfit.workflows.baseline_training import train_baselines
from peerfit.workflows.experiment import build_experiment

MAX_ROW_COUNT = 20_000
PAPER_SETTINGS = {"lambda": 1e-2, "eta": 1e-4, "nodes": 50, "rho": 1e-3}
ENCRYPTION_BY_SOLVER = {"kernel": "on", "paper": "off"}
METHOD_NAMES = ("alone", "guarded", "open", "pooled")
# The row count and labelled fraction of each scaling run.
SCALING_CASES = ((10_000, 1), (100_000, 0.01), (100_000, 1), (1_000_000, 0.01))


def print_vdssl_convergence(data_directory: Path) -> None:
    """Print each VDSSL solver's all-reduce count and relative gap to the centralised solution."""
    header = "".join(f"{solver + ' sums':>13}{'gap':>9}" for solver in ENCRYPTION_BY_SOLVER)
    print(f"{'VDSSL, 8 peers':16}{header}")
    for spec in VERTICAL_DATASETS:
        line = f"{spec.title:16}"
        for solver, encryption in ENCRYPTION_BY_SOLVER.items():
            options = ExperimentOptions(
                split="columns",
                strategy="vdssl",
                settings=PAPER_SETTINGS | {"solver": solver},
                peers=8,
                labelled=spec.labelled_fraction,
                encryption=encryption,
                test=0,
            )
            setup = build_experiment([load_dataset(data_directory, spec.file_stem)], options)
            training = setup.run_training()
            model = training.model
            reference = setup.plan.implementation.fit_centralised(
                model, setup.partitions, setup.plan
            )
            features = setup.centralised_dataset.features
            gap = compute_relative_gap(model.predictor, reference, features)
            line += f"{training.results[0].details['sums']:13}{gap:9.1e}"
        print(line, flush=True)


def print_skill_scores(data_directory: Path, seed_count: int) -> None:
    """Print mean skill scores over `seed_count` seeds for each NAME.csv.gz in `data_directory`."""
    for labelled_fraction in (0.05, 1):
        title = f"Skill, %; {labelled_fraction:.0%} labelled"
        print(f"{title:24}" + "".join(f"{name:>9}" for name in METHOD_NAMES))
        rows = []
        for path in sorted(data_directory.glob("*.csv.gz")):
            dataset = read_dataset(path, ReadOptions("target")).sample_rows(MAX_ROW_COUNT)
            runs = [measure_skills(dataset, labelled_fraction, seed) for seed in range(seed_count)]
            rows.append(np.mean(runs, axis=0))
            print_row(path.name.removesuffix(".csv.gz"), rows[-1], "9.1f")
        means = np.mean(rows, axis=0)
        local_skill, *_, pooled_skill = means
        print_row("mean", means, "9.1f")
        print_row(
            "of the pooled gain", (means - local_skill) / (pooled_skill - local_skill), "9.0%"
        )


def print_row(name: str, values: np.ndarray, format_spec: str) -> None:
    """Print one table row: `name`, then each of `values` in `format_spec`."""
    print(f"{name:24}" + "".join(format(value, format_spec) for value in values), flush=True)


def measure_skills(dataset: Dataset, labelled_fraction: float, seed: int) -> list[float]:
    """Return the test skill score of each of `METHOD_NAMES`: Brier skill score or R², in %.

    The columns of `dataset` are split between 2 peers with `seed`, and `labelled_fraction` of the
    training rows keep their labels.
    """
    options = ExperimentOptions(split="columns", peers=2, labelled=labelled_fraction, seed=seed)
    setup = build_experiment([dataset], options)
    assert setup.test_dataset
    test_features = setup.test_dataset.features
    y = encode_labels(setup.test_dataset, setup.plan.classes)

    def predict_best_baseline(train: Dataset) -> np.ndarray:
        _, candidates = train_baselines(setup.plan, train, test_features)
        return select_best_predictions(candidates, y)

    open_setup = replace(setup, plan=replace(setup.plan, disclosure="open"))
    predictions_by_method = [
        predict_best_baseline(setup.partitions[0]),
        setup.run_training().model.predict(test_features),
        open_setup.run_training().model.predict(test_features),
        predict_best_baseline(setup.centralised_dataset),
    ]
    return [100 * (compute_skill_score(y, predicted) or 0) for predicted in predictions_by_method]


def print_scaling() -> None:
    """Print the CPU time of `auto` and this process's peak memory for each of `SCALING_CASES`."""
    print(f"{'auto, 20 columns':>16}{'labelled':>10}{'CPU s':>8}{'peak MB':>9}")
    for row_count, labelled_fraction in SCALING_CASES:
        x = np.random.default_rng(0).normal(size=(row_count, 20))
        dataset = make_dataset_from_arrays("generated", x, x.sum(axis=1) > 0, ("no", "yes"))
        options = ExperimentOptions(split="columns", labelled=labelled_fraction, test=0)
        setup = build_experiment([dataset], options)
        start_time = time.process_time()
        setup.run_training()
        cpu_seconds = time.process_time() - start_time
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
        print(
            f"{row_count:16,}{labelled_fraction:10.0%}{cpu_seconds:8.1f}{peak_megabytes:9.0f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a directory of NAME.csv.gz files")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=["growth", "vdssl", "accuracy"])
    options = parser.parse_args()
    if options.only in (None, "growth"):
        print_scaling()
    if options.only in (None, "vdssl"):
        print_vdssl_convergence(options.data)
    if options.only in (None, "accuracy"):
        print_skill_scores(options.data, options.seeds)


if __name__ == "__main__":
    main()
