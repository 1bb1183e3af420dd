"""One repeat of an experiment: a seeded split of a dataset, and training and evaluation on it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from ...core.options import ExperimentOptions
from ...datasets.dataset import Dataset
from ...datasets.labels import encode_labels, find_classes
from ...datasets.partitioning import sample_labelled_rows, subsample_labels
from ...evaluation.metrics import compute_model_error, compute_relative_gap
from ...models.model import Model
from ...workflows.experiment import ExperimentSetup, build_experiment
from ...workflows.simulation import GAP_SAMPLE_ROW_COUNT
from ...workflows.training import train_federation
from .datasets import DatasetSpec

# Metric names, as they appear in the CSV files and on the plots' axes.
TRAINING_ERROR = "Training error"
UNLABELLED_ERROR = "Error on unlabelled rows"
ACCURACY = "Test accuracy (%)"
CPU_SECONDS = "CPU seconds a peer"
GAP_TO_CENTRALISED = "Gap to pooled"
ERROR_METRICS = (TRAINING_ERROR, UNLABELLED_ERROR)

AUTO_PEER_COUNT = 8

type Metrics = dict[str, float]


class Measurement(NamedTuple):
    """The metrics of one training run.

    Attributes:
        panel: The title of the plot panel, usually that of the dataset.
        method: The name of the method in the legend.
        x: The peer count or hidden node count on the x axis. None for a method that does not
            depend on it.
        metrics: The value of each metric, by name.
    """

    panel: str
    method: str
    x: int | None
    metrics: Metrics


@dataclass(frozen=True)
class ExperimentCase:
    """A dataset with one seeded split into labelled, unlabelled and test rows.

    Attributes:
        dataset_spec: The dataset's title, task and labelled fraction.
        dataset: All rows, with all labels.
        seed: The index of the repeat, which seeds the split and the training.
        test_fraction: The fraction of rows held out. If 0, errors are on the training rows.
        is_quick: Whether to run the reduced grid of `--quick`.
    """

    dataset_spec: DatasetSpec
    dataset: Dataset
    seed: int
    test_fraction: float
    is_quick: bool

    @property
    def task(self) -> Literal["regression", "classification"]:
        """The value of the `task` option for this dataset."""
        return "regression" if self.dataset_spec.is_regression else "classification"

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The class names, which are empty for a regression."""
        return find_classes([self.dataset], self.task)

    @cached_property
    def train_test_datasets(self) -> tuple[Dataset, Dataset]:
        """The partly labelled training set and the test set, which all methods have in common."""
        rng = np.random.default_rng([self.seed, 1])
        y = encode_labels(self.dataset, self.classes)
        test_mask = sample_labelled_rows(
            y, self.test_fraction, bool(self.classes), rng, min_unselected_per_class=1
        )
        labelled_fraction = self.dataset_spec.labelled_fraction
        train_dataset = subsample_labels(
            self.dataset.take_rows(~test_mask), labelled_fraction, self.classes, rng
        )
        return train_dataset, self.dataset.take_rows(test_mask)

    def build_setup(
        self, strategy: str, peer_count: int, settings: dict[str, Any], **options: Any
    ) -> ExperimentSetup:
        """Partition the training set among `peer_count` peers for `strategy` with `settings`.

        `options` are further fields of `ExperimentOptions`. Encryption is off, because the papers
        use no secure aggregation and it changes no result.
        """
        experiment_options = ExperimentOptions(
            task=self.task,
            classes=self.classes,
            strategy=strategy,
            peers=peer_count,
            settings=settings,
            encryption="off",
            test=0,
            seed=self.seed,
            **options,
        )
        train_dataset, _ = self.train_test_datasets
        return build_experiment([train_dataset], experiment_options)

    def train_and_evaluate(
        self, setup: ExperimentSetup, partitions: Sequence[Dataset] | None = None
    ) -> tuple[Model, Metrics]:
        """Train `setup`, and return the model and its metrics, including CPU seconds per peer.

        `partitions`, if given, replace those of `setup`.
        """
        start_time = time.process_time()
        model = train_federation(setup.plan, setup.topology, partitions or setup.partitions).model
        seconds_per_peer = (time.process_time() - start_time) / setup.topology.peer_count
        return model, {**self.evaluate_model(model), CPU_SECONDS: seconds_per_peer}

    def measure_setup(self, setup: ExperimentSetup, include_gap: bool = False) -> Metrics:
        """Train `setup`, and return its metrics.

        `include_gap` adds the relative difference from the centralised solution. That requires a
        second fit, so it is computed only for seed 0, and not under `--quick`.
        """
        model, metrics = self.train_and_evaluate(setup)
        if include_gap and self.seed == 0 and not self.is_quick:
            fit_centralised = setup.plan.implementation.fit_centralised
            assert fit_centralised
            reference = fit_centralised(model, setup.partitions, setup.plan)
            features = self.dataset.sample_rows(GAP_SAMPLE_ROW_COUNT).features
            metrics[GAP_TO_CENTRALISED] = compute_relative_gap(model.predictor, reference, features)
        return metrics

    def evaluate_model(self, model: Model) -> Metrics:
        """Return the test accuracy of `model` in per cent, or its errors if there is no test set.

        The errors are on all training rows and on the unlabelled ones. As in the papers, they are
        per cent for a classification, and the mean squared error for a regression.
        """
        train_dataset, test_dataset = self.train_test_datasets
        if self.test_fraction:
            return {ACCURACY: 100 - 100 * compute_model_error(model, test_dataset)}
        unlabelled_rows = self.dataset.take_rows(~train_dataset.labelled_mask)
        errors = {
            TRAINING_ERROR: compute_model_error(model, self.dataset),
            UNLABELLED_ERROR: compute_model_error(model, unlabelled_rows),
        }
        if self.classes:
            return {name: 100 * error_rate for name, error_rate in errors.items()}
        return {name: rmse**2 for name, rmse in errors.items()}

    @cached_property
    def horizontal_auto_measurements(self) -> list[Measurement]:
        """The measurements of `auto` on a row split, cached because several studies plot them."""
        return list(self.iter_auto_measurements("rows"))

    def iter_auto_measurements(self, split: str) -> Iterator[Measurement]:
        """Yield measurements of `auto` with privacy noise (guarded) and without it (open).

        `split` is `rows` or `columns`. The open run is skipped if `is_quick`.
        """
        disclosures = ("guarded",) if self.is_quick else ("guarded", "open")
        for disclosure in disclosures:
            setup = self.build_setup(
                "auto", AUTO_PEER_COUNT, {}, split=split, disclosure=disclosure
            )
            method = f"auto, {disclosure} ({AUTO_PEER_COUNT} peers)"
            yield self.make_measurement(method, None, self.measure_setup(setup))

    def make_measurement(self, method: str, x: int | None, metrics: Metrics) -> Measurement:
        """Return a `Measurement` of `method` at `x` with `metrics`, in this dataset's panel."""
        return Measurement(self.dataset_spec.title, method, x, metrics)
