"""Accuracy of `auto` on row splits, against scikit-learn baselines on the pooled rows.

`auto` is the default strategy. A guarded run (the default disclosure) adds differential privacy
noise, and an open run adds none.
"""

import argparse
import itertools
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from accuracy_protocol import (
    CLASSIFICATION_DATASETS,
    compute_baseline_errors,
    compute_geometric_means,
    encode_features,
    load_dataset,
    shuffle_rows,
    split_semi_supervised,
    split_train_test,
)
from sklearn.datasets import load_wine, make_classification, make_friedman1
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.metrics import root_mean_squared_error
from sklearn.svm import SVR

from peerfit.communication.topology import make_peer_names, make_topology
from peerfit.datasets.builtin import load_digits_dataset, make_dataset_from_arrays, make_two_moons
from peerfit.datasets.dataset import Dataset
from peerfit.datasets.labels import encode_labels, find_classes
from peerfit.datasets.partitioning import assign_rows_to_peers, split_rows_by_peer
from peerfit.evaluation.active_learning import select_rows_to_label
from peerfit.evaluation.metrics import compute_model_error
from peerfit.strategies.peer import Result
from peerfit.strategies.plan import Plan
from peerfit.workflows.training import train_federation

BASELINE_NAMES = ("forest", "SVC", "logistic", "spreading")
UNTUNED_DATASETS = ("digits", "wine", "two_moons", "generated")
REGRESSION_DATASETS = ("concrete", "abalone", "linear", "friedman", "heavy_tails")
FILE_DATASETS = (*CLASSIFICATION_DATASETS, "concrete", "abalone")
PRIVACY_OPTIONS = {"open": {"disclosure": "open"}, "epsilon 43": {"epsilon": 43}, "default": {}}
GENERATOR_SEED = 7
BOOLEAN_RULES = {
    "a and b": lambda a, b, _: a & b,
    "a xor b": lambda a, b, _: a ^ b,
    "b if a else c": np.where,
    "a and (b xor c)": lambda a, b, c: a & (b ^ c),
    "a xor b xor c": lambda a, b, c: a ^ b ^ c,
}
RULE_TRAIN_ROW_COUNT = 5000
RULE_TEST_ROW_COUNT = 2000
RULE_LABEL_NOISE = 0.05


def make_dataset(name: str) -> Dataset:
    """Return the bundled or synthetic dataset `name`."""
    if name == "wine":
        return make_dataset_from_arrays(name, *load_wine(return_X_y=True), "abc")
    if name == "generated":
        x, y = make_classification(
            4000, 30, n_informative=10, n_classes=4, random_state=GENERATOR_SEED
        )
        return make_dataset_from_arrays(name, x, y, "abcd")
    if name == "friedman":
        x, y = make_friedman1(3000, noise=0.3, random_state=GENERATOR_SEED)
        return make_dataset_from_arrays(name, x, y)
    if name in ("linear", "heavy_tails"):
        rng = np.random.default_rng(GENERATOR_SEED)
        draw_features = rng.normal if name == "linear" else rng.lognormal
        x = draw_features(size=(3000, 10))
        y = x @ rng.normal(size=10)
        return make_dataset_from_arrays(name, x, y + 0.05 * y.std() * rng.normal(size=len(y)))
    return {"digits": load_digits_dataset, "two_moons": make_two_moons}[name]()


def train_auto(
    train: Dataset, classes: tuple, seed: int, peer_count=8, skew=None, **plan_options
) -> Result:
    """Train `auto` on `train`, split among `peer_count` peers, and return peer 0's result.

    `seed` fixes the partition, topology and plan. `classes` is empty for a regression, and
    `plan_options` are further fields of `Plan`. With `skew`, the labelled rows of each class are
    concentrated at few peers.
    """
    y = encode_labels(train, classes)
    peer_indices = assign_rows_to_peers(y, peer_count, np.random.default_rng(seed), skew)
    partitions = split_rows_by_peer(train, peer_indices, peer_count)
    topology = make_topology("random", make_peer_names(peer_count), seed)
    plan = Plan(target="target", classes=classes, seed=seed, **plan_options)
    return train_federation(plan, topology, partitions).results[0]


def measure_rule_errors(rule, column_count: int, seed: int) -> list[float]:
    """Return the error rates of a random forest and `auto` on binary features and noisy `rule`."""
    rng = np.random.default_rng(seed)
    x = rng.integers(2, size=(RULE_TRAIN_ROW_COUNT + RULE_TEST_ROW_COUNT, column_count))
    y = (rule(*x.T[:3]) > 0) != (rng.random(len(x)) < RULE_LABEL_NOISE)
    dataset = make_dataset_from_arrays("rule", x.astype(float), y, "ab")
    train_rows = slice(RULE_TRAIN_ROW_COUNT)
    test_rows = slice(RULE_TRAIN_ROW_COUNT, None)
    forest = RandomForestClassifier(random_state=0).fit(x[train_rows], y[train_rows])
    model = train_auto(dataset.take_rows(train_rows), ("a", "b"), seed).model
    return [
        1 - forest.score(x[test_rows], y[test_rows]),
        compute_model_error(model, dataset.take_rows(test_rows)),
    ]


def measure_regression_errors(dataset: Dataset, seed: int) -> list[float]:
    """Return test RMSEs on the shuffled `dataset`, with 10% of its training rows labelled.

    The order is random forest, SVR, ridge, `auto` with no noise (open), `auto` with noise
    (guarded), and the guarded run's own estimate of its RMSE.
    """
    train, test = split_train_test(dataset)
    x_train, x_test = encode_features(train, test)
    label_count = train.row_count // 10
    y = encode_labels(train, ())[:label_count]
    errors = []
    for baseline in (RandomForestRegressor(random_state=0), SVR(), Ridge()):
        baseline.fit(x_train[:label_count], (y - y.mean()) / y.std())
        predictions = y.mean() + y.std() * baseline.predict(x_test)
        errors.append(root_mean_squared_error(encode_labels(test, ()), predictions))
    train = train.mask_labels(slice(label_count, None))
    open_result = train_auto(train, (), seed, disclosure="open")
    guarded_result = train_auto(train, (), seed, disclosure="guarded")
    errors += [compute_model_error(result.model, test) for result in (open_result, guarded_result)]
    return [*errors, guarded_result.details["estimate"]["together"]]


def measure_active_learning_errors(dataset: Dataset, seed: int) -> list[float]:
    """Return three test error rates of `auto` on `dataset`, which is split with `seed`.

    The first is with the initial labels. For the other two, the label count is doubled: at random,
    and by active learning.
    """
    classes = find_classes([dataset], "classification")
    train, test = split_semi_supervised(dataset, seed)
    fully_labelled_train, _ = split_train_test(shuffle_rows(dataset, seed))
    label_count = train.labelled_mask.sum()
    model = train_auto(train, classes, seed).model
    errors = [compute_model_error(model, test)]
    random_indices = np.flatnonzero(~train.labelled_mask)[:label_count]
    for indices in (random_indices, select_rows_to_label(model, train, label_count)):
        unlabelled_mask = ~train.labelled_mask
        unlabelled_mask[indices] = False
        extended = replace(train, target=fully_labelled_train.target.mask_rows(unlabelled_mask))
        errors.append(compute_model_error(train_auto(extended, classes, seed).model, test))
    return errors


def print_percentages(title: str, columns: Iterable[str], rows: dict[str, Iterable[float]]) -> None:
    """Print the fractions in `rows` in per cent, under `title` and the names in `columns`."""
    print(f"\n{title:24}" + "".join(f"{name:>12}" for name in columns))
    for name, row in rows.items():
        print(f"{name:24}" + "".join(f"{100 * value:12.2f}" for value in row), flush=True)


class AccuracyBenchmark:
    """Prints tables of test errors in per cent, as means over `seed_count` seeds."""

    def __init__(self, data_directory: Path, seed_count: int) -> None:
        self.data_directory = data_directory
        self.seeds = range(seed_count)
        self._get_error = cache(self._measure_error)

    def print_classification(self, names: Iterable[str] = CLASSIFICATION_DATASETS) -> None:
        """Print the errors of the baselines and of each privacy budget on the datasets `names`."""
        rows = {}
        for name in names:
            splits = (split_semi_supervised(self._load_dataset(name), seed) for seed in self.seeds)
            runs = [compute_baseline_errors(train, test) for train, test in splits]
            rows[name] = [np.mean([run[baseline] for run in runs]) for baseline in BASELINE_NAMES]
            rows[name] += [self._get_error(name, **options) for options in PRIVACY_OPTIONS.values()]
        means = compute_geometric_means(rows.values())
        rows["mean"] = means
        rows["% of best baseline"] = means / means[: len(BASELINE_NAMES)].min()
        print_percentages("Error", [*BASELINE_NAMES, *PRIVACY_OPTIONS], rows)

    def print_untuned(self) -> None:
        """Print the classification table for datasets that were not used in tuning."""
        self.print_classification(UNTUNED_DATASETS)

    def print_rules(self) -> None:
        """Print the errors on targets that are Boolean functions of two or three features."""
        rows = {}
        for (name, rule), column_count in itertools.product(BOOLEAN_RULES.items(), (10, 20)):
            errors = [measure_rule_errors(rule, column_count, seed) for seed in self.seeds]
            rows[f"{name}, of {column_count}"] = np.mean(errors, axis=0)
        print_percentages("Error", ["forest", "default"], rows)

    def print_regression(self) -> None:
        """Print the RMSEs on the regression datasets, relative to the target's std."""
        rows = {}
        for name in REGRESSION_DATASETS:
            dataset = self._load_dataset(name)
            errors = []
            for seed in self.seeds:
                dataset = shuffle_rows(dataset, seed)
                errors.append(measure_regression_errors(dataset, seed))
            rows[name] = np.mean(errors, axis=0) / encode_labels(dataset, ()).std()
        columns = ["forest", "SVR", "ridge", "open", "guarded", "estimated"]
        print_percentages("RMSE, % of std", columns, rows)

    def print_unlabelled_effect(self) -> None:
        """Print the errors with and without the unlabelled rows, for non-private and DP runs."""
        variants = [
            {"disclosure": "open"},
            {"disclosure": "open", "use_unlabelled": False},
            {},
            {"use_unlabelled": False},
        ]
        rows = self._measure_variants(variants)
        rows["mean"] = compute_geometric_means(rows.values())
        print_percentages("Unlabelled rows", ["open", "without", "guarded", "without"], rows)

    def print_peer_count_effect(self) -> None:
        """Print the geometric mean error for several peer counts, and with label skew."""
        variants = {
            "4": {"peer_count": 4},
            "8": {},
            "24": {"peer_count": 24},
            "8, skew 0.1": {"skew": 0.1},
        }
        means = compute_geometric_means(self._measure_variants(list(variants.values())).values())
        print_percentages("Peers", variants, {"mean": means})

    def print_active_learning(self) -> None:
        """Print the errors after doubling the labels, at random or as `peerfit suggest` selects."""
        rows = {}
        for name in CLASSIFICATION_DATASETS:
            dataset = self._load_dataset(name)
            errors = [measure_active_learning_errors(dataset, seed) for seed in self.seeds]
            rows[name] = np.mean(errors, axis=0)
        rows["mean"] = compute_geometric_means(rows.values())
        print_percentages("More labels", ["none", "random", "suggested"], rows)

    def _load_dataset(self, name: str) -> Dataset:
        if name in FILE_DATASETS:
            return load_dataset(self.data_directory, name)
        return make_dataset(name)

    def _measure_variants(self, variants: list[dict]) -> dict:
        """Return each classification dataset's error rate under each set of options."""
        return {
            name: [self._get_error(name, **options) for options in variants]
            for name in CLASSIFICATION_DATASETS
        }

    def _measure_error(self, name: str, use_unlabelled: bool = True, **options) -> float:
        """Return the mean error rate on dataset `name` of `train_auto` with `options`."""
        dataset = self._load_dataset(name)
        classes = find_classes([dataset], "classification")
        errors = []
        for seed in self.seeds:
            train, test = split_semi_supervised(dataset, seed)
            if not use_unlabelled:
                train = train.take_rows(train.labelled_mask)
            model = train_auto(train, classes, seed, **options).model
            errors.append(compute_model_error(model, test))
        return float(np.mean(errors))


TABLES = {
    "classification": AccuracyBenchmark.print_classification,
    "untuned": AccuracyBenchmark.print_untuned,
    "rules": AccuracyBenchmark.print_rules,
    "regression": AccuracyBenchmark.print_regression,
    "unlabelled": AccuracyBenchmark.print_unlabelled_effect,
    "peers": AccuracyBenchmark.print_peer_count_effect,
    "suggestions": AccuracyBenchmark.print_active_learning,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a directory of NAME.csv.gz files")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument(
        "--tables", nargs="+", choices=TABLES, default=["classification", "untuned", "rules"]
    )
    options = parser.parse_args()
    benchmark = AccuracyBenchmark(options.data, options.seeds)
    for name in options.tables:
        TABLES[name](benchmark)


if __name__ == "__main__":
    main()
