"""Building a simulated federation from `ExperimentOptions`: its plan, topology and partitions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..communication.topology import Topology, make_peer_names
from ..core.errors import InputError
from ..core.options import DEFAULT_PEER_COUNT, ExperimentOptions
from ..datasets.builtin import load_wdbc
from ..datasets.casting import blank_text_columns
from ..datasets.dataset import Dataset, concatenate_datasets
from ..datasets.holdout import assign_peers, assign_peers_by_class, select_by_hash
from ..datasets.joining import join_on_id
from ..datasets.labels import encode_labels, find_classes
from ..datasets.partitioning import (
    assign_privacy_unit_ids,
    assign_rows_to_peers,
    check_peer_count,
    get_first_label_per_unit,
    partition_columns,
    subsample_labels,
)
from ..datasets.table import ColumnType, Table
from ..datasets.text import normalise_name
from ..peers.job import Job, Runtime, ignore_event, make_simulated_jobs
from ..peers.local_runtime import run_jobs_locally
from ..strategies.peer import ProgressCallback
from ..strategies.plan import DEALER_NOTE, Plan
from ..strategies.schema_agreement import merge_column_types, select_usable_columns
from .holdout import read_test_dataset, select_simulation_test_mask
from .protection import INFERRED_LABELS_NOTE, are_labels_declared, check_inferred_labels
from .training import TrainingResult, build_federation, train_federation

# The default of the `labelled` option for the bundled dataset, in which every row has a label.
BUILTIN_LABELLED_FRACTION = 0.1


@dataclass(frozen=True)
class ExperimentSetup:
    """A simulated federation that is ready to train.

    Attributes:
        plan: The settings that all peers share.
        topology: The peers and their links.
        partitions: Each peer's training data, by peer index.
        centralised_dataset: All partitions in one table, for the centralised baseline.
        test_dataset: The labelled test rows, or None if there are none.
        notes: Notes for the user from reading and partitioning the data.
        test_peer_indices: The peer that each test row came from, shape `(test_row_count,)`. It is
            None unless the peers' distributions differ (several files, or `skew`).
    """

    plan: Plan
    topology: Topology
    partitions: list[Dataset]
    centralised_dataset: Dataset
    test_dataset: Dataset | None
    notes: tuple[str, ...] = ()
    test_peer_indices: np.ndarray | None = None

    def make_jobs(self) -> list[Job]:
        """Return one job for each peer, with new keys."""
        return make_simulated_jobs(self.plan, self.topology, self.partitions)

    def run_training(
        self, runtime: Runtime = run_jobs_locally, progress: ProgressCallback = ignore_event
    ) -> TrainingResult:
        """Train the federation on `runtime`, report to `progress`, and return the result."""
        needs_site_models = self.test_dataset is not None
        return train_federation(
            self.plan, self.topology, self.partitions, runtime, progress, needs_site_models
        )


def load_experiment(experiment: ExperimentOptions, publishes_plan: bool = False) -> ExperimentSetup:
    """Read the files of `experiment`, or the bundled dataset if it has none, and return the setup.

    `publishes_plan` means that real peers will treat the plan as public. For a differentially
    private plan, InputError is then raised if a single person's label could determine the inferred
    task or a class.
    """
    # Validate the options before reading files, which can be slow.
    plan = Plan.from_options(experiment, experiment.classes)
    if not experiment.data:
        dataset = _load_builtin_dataset(experiment)
        labelled_fraction = experiment.labelled or BUILTIN_LABELLED_FRACTION
        return build_experiment([dataset], replace(experiment, labelled=labelled_fraction))
    if experiment.target is None:
        raise InputError("Name the column to predict with `target`.")
    from ..datasets.io.reader import read_dataset

    read_options = plan.make_read_options(experiment)
    datasets = [
        read_dataset(Path(path), read_options, require_target=len(experiment.data) == 1)
        for path in experiment.data
    ]
    if all(dataset.target is None for dataset in datasets):
        raise InputError(f"None of the files has the target column {experiment.target!r}.")
    setup = build_experiment(datasets, experiment)
    if publishes_plan and plan.is_private and not are_labels_declared(experiment):
        labelled_datasets = [dataset for dataset in datasets if dataset.labelled_mask.any()]
        check_inferred_labels(concatenate_datasets(labelled_datasets), setup.plan)
        return replace(setup, notes=(*setup.notes, INFERRED_LABELS_NOTE))
    return setup


def build_experiment(datasets: list[Dataset], experiment: ExperimentOptions) -> ExperimentSetup:
    """Return the setup of `experiment` for `datasets`.

    A single dataset is partitioned among the peers. Of several, each becomes one peer's data.
    """
    _validate_options(experiment, len(datasets))
    task = None if experiment.task == "auto" else experiment.task
    inferred_classes = find_classes(datasets, "classification" if experiment.classes else task)
    plan = Plan.from_options(experiment, experiment.classes or inferred_classes)
    peer_count = len(datasets) if len(datasets) > 1 else experiment.peers
    peer_names = make_peer_names(DEFAULT_PEER_COUNT if peer_count is None else peer_count)
    rng = np.random.default_rng(plan.public_seed)
    if plan.split == "rows":
        setup = _build_horizontal_experiment(datasets, experiment, plan, peer_names, rng)
    else:
        setup = _build_vertical_experiment(datasets, experiment, plan, len(peer_names), rng)
    if not setup.centralised_dataset.labelled_mask.any():
        raise InputError("No label is left to learn from. Raise `labelled`, or lower `test`.")
    if isinstance(experiment.test, Path):
        setup = _attach_test_file(setup, experiment.test, experiment.sheet)

    notes = [note for dataset in datasets for note in dataset.notes]
    if experiment.data:
        from ..evaluation.data_checks import check_data_quality

        notes += check_data_quality(datasets, plan.classes)
    return replace(setup, notes=(*notes, *setup.notes))


def _validate_options(experiment: ExperimentOptions, file_count: int) -> None:
    if file_count > 1 and experiment.peers not in (None, file_count):
        raise InputError(f"{file_count} files make {file_count} peers. Leave out `peers`.")
    if experiment.skew and (file_count > 1 or experiment.split == "columns"):
        raise InputError("`skew` partitions the rows of one file, so it does not apply here.")
    if experiment.classes and experiment.task == "regression":
        raise InputError("A regression has no classes. Leave out `classes` or `task`.")


def _attach_test_file(
    setup: ExperimentSetup, path: Path, sheet_name: str | None
) -> ExperimentSetup:
    """Return `setup` with the labelled rows of the file at `path` as its test set."""
    column_types = select_usable_columns(_get_column_types(setup.centralised_dataset))[0]
    schema = setup.plan.make_schema(column_types)
    test_dataset = read_test_dataset(path, setup.centralised_dataset, sheet_name, schema)
    return replace(setup, test_dataset=test_dataset, notes=(*setup.notes, *test_dataset.notes))


def _build_horizontal_experiment(
    datasets: list[Dataset],
    experiment: ExperimentOptions,
    plan: Plan,
    peer_names: Sequence[str],
    rng: np.random.Generator,
) -> ExperimentSetup:
    """Return the setup of a row split, in which each peer has all columns of some rows."""
    peer_count = len(peer_names)
    has_file_per_peer = len(datasets) > 1
    if has_file_per_peer:
        dataset = _concatenate_peer_datasets(datasets, plan, peer_names)
        y = encode_labels(dataset, plan.classes)
        row_counts = [peer_dataset.row_count for peer_dataset in datasets]
        peer_indices = np.repeat(np.arange(peer_count), row_counts)
        sources = [peer_dataset.source for peer_dataset in datasets]
    else:
        dataset = datasets[0]
        y = encode_labels(dataset, plan.classes)
        peer_indices = _assign_rows(dataset, y, peer_count, experiment.skew, plan, rng)
        sources = [dataset.source] * peer_count
    test_mask = select_simulation_test_mask(dataset, experiment.test, plan, rng)
    if plan.is_protected_in_simulation:
        # Subsample before sorting. Identical rows are hashed with their occurrence number, which
        # sorting would change.
        dataset = _subsample_labels_by_hash(dataset, test_mask, experiment.labelled, plan)

    # Sorting the rows by group makes one copy, of which every partition is a view. The groups are
    # each peer's training rows, each peer's test rows, and the test people's unlabelled rows,
    # which are not used.
    unused_group = 2 * peer_count
    groups = np.where(test_mask & np.isnan(y), unused_group, peer_indices + peer_count * test_mask)
    dataset = dataset.take_rows(np.argsort(groups, kind="stable"))
    group_sizes = np.bincount(groups, minlength=unused_group)[:unused_group]
    offsets = np.append(0, np.cumsum(group_sizes))
    training_dataset = dataset.take_rows(slice(offsets[peer_count]))
    test_dataset = dataset.take_rows(slice(offsets[peer_count], offsets[-1]))
    if not plan.is_protected_in_simulation:
        training_dataset = _subsample_labels_by_shuffle(
            training_dataset, experiment.labelled, plan, rng
        )

    partitions = []
    for peer_index, source in enumerate(sources):
        partition = training_dataset.take_rows(slice(offsets[peer_index], offsets[peer_index + 1]))
        partitions.append(replace(partition, source=source, notes=()))
    topology, partitions = build_federation(plan, partitions, experiment.topology)
    if not test_dataset.row_count:
        return ExperimentSetup(plan, topology, partitions, training_dataset, None)
    test_peer_indices = None
    if has_file_per_peer or experiment.skew:
        test_peer_indices = np.repeat(np.arange(peer_count), group_sizes[peer_count:])
    return ExperimentSetup(
        plan, topology, partitions, training_dataset, test_dataset, (), test_peer_indices
    )


def _concatenate_peer_datasets(
    datasets: Sequence[Dataset], plan: Plan, peer_names: Sequence[str]
) -> Dataset:
    """Return all peers' rows in one dataset, after the column type check that real peers make."""
    peer_labels = [
        f"{name} ({dataset.source})" for name, dataset in zip(peer_names, datasets, strict=True)
    ]
    merge_column_types([_get_column_types(dataset) for dataset in datasets], peer_labels)
    if plan.is_private:
        datasets = [
            replace(dataset, features=blank_text_columns(dataset.features)) for dataset in datasets
        ]
    return concatenate_datasets(datasets)


def _build_vertical_experiment(
    datasets: list[Dataset],
    experiment: ExperimentOptions,
    plan: Plan,
    peer_count: int,
    rng: np.random.Generator,
) -> ExperimentSetup:
    """Return the setup of a column split, in which each peer has some columns and one has labels.

    `peer_count` excludes the dealer, a helper peer with no data that is added if `plan` needs one.
    """
    has_file_per_peer = len(datasets) > 1
    if has_file_per_peer and plan.id is None:
        raise InputError("Files with different columns are joined on an ID. Name it with `id`.")
    owner_indices = [index for index, dataset in enumerate(datasets) if dataset.labelled_mask.any()]
    if len(owner_indices) > 1:
        sources = " and ".join(datasets[index].source for index in owner_indices)
        raise InputError(f"{sources} have labels. On a column split, only one file may.")
    partitions = datasets if has_file_per_peer else partition_columns(datasets[0], peer_count, rng)
    topology, partitions = build_federation(plan, partitions, experiment.topology)
    owner_index = owner_indices[0]
    notes = (DEALER_NOTE,) if len(partitions) > peer_count else ()

    joined_dataset = join_on_id(partitions)
    if not joined_dataset.row_count:
        raise InputError("The files have no ID in common. Check `id`, and how each writes its IDs.")
    # Generated IDs are row numbers, which one more row would shift, so they must not be hashed.
    has_generated_ids = not has_file_per_peer and datasets[0].ids is None
    hashed_dataset = datasets[0] if has_generated_ids else joined_dataset
    test_mask = select_simulation_test_mask(hashed_dataset, experiment.test, plan, rng)
    test_dataset = joined_dataset.take_rows(test_mask)

    test_ids = set(_list_ids(test_dataset))
    test_masks = [
        np.array([row_id in test_ids for row_id in _list_ids(partition)], bool)
        for partition in partitions
    ]
    training_partitions = [
        partition.take_rows(~mask) for partition, mask in zip(partitions, test_masks, strict=True)
    ]
    owner_partition = training_partitions[owner_index]
    if plan.is_protected_in_simulation:
        # Hash the label owner's input file, not its partition: if one file was split, rows that are
        # equal in the owner's columns may differ in the other columns.
        owner_test_mask = test_masks[owner_index]
        subsampled_dataset = _subsample_labels_by_hash(
            datasets[owner_index], owner_test_mask, experiment.labelled, plan
        )
        target = subsampled_dataset.take_rows(~owner_test_mask).target
        training_partitions[owner_index] = replace(owner_partition, target=target)
    else:
        training_partitions[owner_index] = _subsample_labels_by_shuffle(
            owner_partition, experiment.labelled, plan, rng
        )
    return ExperimentSetup(
        plan,
        topology,
        training_partitions,
        join_on_id(training_partitions),
        test_dataset if test_dataset.row_count else None,
        notes,
    )


def _list_ids(dataset: Dataset) -> list[str]:
    return [] if dataset.ids is None else dataset.ids.tolist()


def _subsample_labels_by_shuffle(
    dataset: Dataset, labelled_fraction: float | None, plan: Plan, rng: np.random.Generator
) -> Dataset:
    """Keep `labelled_fraction` of the labels, stratified by class. None keeps all of them."""
    if labelled_fraction is None:
        return dataset
    return subsample_labels(dataset, labelled_fraction, plan.classes, rng)


def _subsample_labels_by_hash(
    dataset: Dataset, test_mask: np.ndarray, labelled_fraction: float | None, plan: Plan
) -> Dataset:
    """Return `dataset` with labels kept for only about `labelled_fraction` of the people.

    Each person is selected independently, by hash. The rows of `test_mask` always keep their
    labels, and so do all rows if `labelled_fraction` is None.
    """
    if labelled_fraction is None:
        return dataset
    # A different seed makes these draws independent of the test split's.
    keep_mask = select_by_hash(dataset, labelled_fraction, plan.public_seed + 1)
    return dataset.mask_labels(~(keep_mask | test_mask))


def _assign_rows(
    dataset: Dataset,
    y: np.ndarray,
    peer_count: int,
    skew: float | None,
    plan: Plan,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return each row's peer index, shape `(row_count,)`. A person's rows all go to one peer.

    If `plan` adds secret noise, each person is assigned by hash, because in a shuffle one more
    person would move many others. A regression with `skew` is the exception. `y`, `(row_count,)`,
    has the encoded labels. `skew` is the concentration of each class's Dirichlet distribution over
    peers.
    """
    privacy_unit_ids = assign_privacy_unit_ids(dataset)
    is_skewed_regression = bool(skew) and not plan.classes
    if not plan.is_protected_in_simulation or is_skewed_regression:
        unit_labels = get_first_label_per_unit(y, privacy_unit_ids)
        return assign_rows_to_peers(unit_labels, peer_count, rng, skew)[privacy_unit_ids]
    check_peer_count(int(privacy_unit_ids.max()) + 1, peer_count)
    if not skew:
        return assign_peers(dataset, peer_count, plan.public_seed)
    peer_probabilities = rng.dirichlet([skew] * peer_count, len(plan.classes))
    return assign_peers_by_class(dataset, y, peer_probabilities, plan.public_seed)


def _load_builtin_dataset(experiment: ExperimentOptions) -> Dataset:
    """Return the bundled WDBC dataset without the columns in `experiment.ignore`."""
    dataset = load_wdbc()
    if normalise_name(experiment.target or "target") != "target" or experiment.id:
        raise InputError(
            "No file was named, and the bundled WDBC set has no such column. Add DATA."
        )
    for name in experiment.ignore:
        if name not in dataset.features:
            raise InputError(f"The bundled WDBC set has no column {name!r} to ignore.")
    ignored_names = set(map(normalise_name, experiment.ignore))
    columns = tuple(
        column
        for column in dataset.features.columns
        if normalise_name(column.name) not in ignored_names
    )
    return replace(dataset, features=Table(columns, dataset.row_count))


def _get_column_types(dataset: Dataset) -> dict[str, ColumnType]:
    return {column.name: column.column_type for column in dataset.features.columns}
