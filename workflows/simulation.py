"""The `simulate` workflow: train a federation on one machine, evaluate it and save the results."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from ..core.errors import InputError, format_settings_as_flags
from ..core.files import require_writable
from ..core.options import ExperimentOptions
from ..datasets.labels import encode_labels
from ..evaluation.comparison import compute_party_contributions
from ..evaluation.drift import check_column_drift
from ..evaluation.metrics import compute_relative_gap
from ..models.model import Model
from ..models.vertical import QuantisedVerticalModel
from ..peers.job import Runtime, ignore_event
from ..reporting.result import (
    RunSummary,
    SummarySection,
    build_evaluation_section,
    build_run_summary,
)
from ..strategies.peer import ProgressCallback
from .experiment import ExperimentSetup, load_experiment
from .parser_file import get_column_parsers
from .protection import find_unprotected_reason
from .run_directory import save_run, save_test_predictions
from .simulation_baselines import (
    SimulationBaselines,
    build_comparison_section,
    build_sweep_section,
    train_simulation_baselines,
)
from .training import TrainingResult

# The gap to the centralised model is measured on at most this many rows.
GAP_SAMPLE_ROW_COUNT = 1000


def simulate_federation(
    experiment: ExperimentOptions,
    runtime: AbstractContextManager[Runtime],
    progress: ProgressCallback = ignore_event,
    output_directory: Path | None = None,
    test_predictions_file: BinaryIO | None = None,
    should_sweep_epsilon: bool = False,
) -> RunSummary:
    """Train a simulated federation, compare it with baselines, and return the run summary.

    Args:
        experiment: The data files, the plan and the partitioning.
        runtime: Provides the runtime. It is entered only for the main training run.
        progress: Receives progress updates.
        output_directory: If given, gets the shared model, `result.json` and `report.html`.
        test_predictions_file: If given, gets the shared model's test predictions as CSV.
        should_sweep_epsilon: Whether to also train and score a range of privacy budgets.
    """
    if should_sweep_epsilon and experiment.strategy != "auto":
        raise InputError("`sweep` compares privacy budgets, and only `strategy=auto` has one.")
    progress("Reading the data", 0)
    setup = _rename_peers_from_paths(load_experiment(experiment), experiment.data)
    if output_directory:
        require_writable(output_directory)
    if (test_predictions_file or should_sweep_epsilon) and not setup.test_dataset:
        raise InputError("There are no test rows to predict. Raise `test`.")
    with runtime as run_jobs:
        training = setup.run_training(run_jobs, progress)

    model = training.model
    baselines = train_simulation_baselines(setup, training, progress)
    sections = [
        _build_drift_section(experiment, setup, model),
        _build_protection_section(experiment, setup),
        _build_contribution_section(setup, model),
        _build_gap_section(setup, training, baselines),
        build_comparison_section(setup, model, baselines),
    ]
    if should_sweep_epsilon and baselines:
        sections.append(build_sweep_section(setup, baselines, progress))
    if setup.test_dataset or output_directory:
        evaluation_section = build_evaluation_section(
            model,
            setup.test_dataset or setup.centralised_dataset,
            is_test_set=setup.test_dataset is not None,
            include_feature_importance=output_directory is not None,
        )
        sections.append(evaluation_section)
    # On a column split, test rows held out of the training data have IDs that all peers share.
    held_out_id_count = 0
    if setup.test_dataset and not isinstance(experiment.test, Path):
        held_out_id_count = setup.test_dataset.row_count
    summary = build_run_summary(
        setup.plan,
        setup.topology,
        training.results,
        training.elapsed_seconds,
        sections,
        input_notes=setup.notes,
        held_out_id_count=held_out_id_count,
    )

    if test_predictions_file and setup.test_dataset:
        save_test_predictions(test_predictions_file, model, setup.test_dataset)
    if output_directory:
        save_run(output_directory, model, get_column_parsers(setup.centralised_dataset), summary)
    return summary


def _rename_peers_from_paths(setup: ExperimentSetup, data_paths: Sequence[str]) -> ExperimentSetup:
    """Name the peers after their files or, failing that, their directories, if those are unique."""
    if len(data_paths) <= 1:
        return setup
    paths = [Path(path).absolute() for path in data_paths]
    file_stems = [path.name.partition(".")[0] for path in paths]
    directory_names = [path.parent.name for path in paths]
    dealer_names = setup.topology.peer_names[len(paths) :]
    for candidate_names in (file_stems, directory_names):
        peer_names = (*candidate_names, *dealer_names)
        if all(candidate_names) and len(set(peer_names)) == setup.topology.peer_count:
            return replace(setup, topology=replace(setup.topology, peer_names=peer_names))
    return setup


def _build_drift_section(
    experiment: ExperimentOptions, setup: ExperimentSetup, model: Model
) -> SummarySection:
    """On a row split of several files, note the columns whose distribution differs at a peer."""
    notes = []
    if setup.plan.split == "rows" and len(experiment.data) > 1:
        for partition in setup.partitions:
            notes += check_column_drift(model, partition)
    return SummarySection(notes=notes)


def _build_protection_section(
    experiment: ExperimentOptions, setup: ExperimentSetup
) -> SummarySection:
    """Return a section with `unprotected_reason` if a private plan's guarantee does not hold."""
    reason = find_unprotected_reason(experiment, setup.plan)
    if reason is None:
        return SummarySection()
    return SummarySection({"unprotected_reason": format_settings_as_flags(reason)})


def _build_contribution_section(setup: ExperimentSetup, model: Model) -> SummarySection:
    """On a column split with `auto`, return the test skill score that each peer's columns add."""
    predictor = model.predictor
    if not setup.test_dataset or not isinstance(predictor, QuantisedVerticalModel):
        return SummarySection()
    owner_shard = predictor.label_owner_shard
    owner_name = setup.topology.peer_names[owner_shard.peer_index]
    owner_table, scores_by_party = predictor.split_party_inputs(setup.test_dataset.features)
    y = encode_labels(setup.test_dataset, setup.plan.classes)
    contributions = compute_party_contributions(
        owner_shard, owner_name, owner_table, scores_by_party, y
    )
    return SummarySection({"contributions": contributions})


def _build_gap_section(
    setup: ExperimentSetup, training: TrainingResult, baselines: SimulationBaselines | None
) -> SummarySection:
    """Return the largest relative difference between a peer's scores and a centralised model's.

    The reference is the strategy's centralised solver if it has one, and otherwise the baseline
    trained on all rows. With neither, `gap_to_pooled` is None.
    """
    fit_centralised = setup.plan.implementation.fit_centralised
    if fit_centralised:
        reference = fit_centralised(training.model, setup.partitions, setup.plan)
    elif baselines and baselines.centralised_model:
        reference = baselines.centralised_model.predictor
    else:
        return SummarySection({"gap_to_pooled": None})
    dataset = setup.test_dataset or setup.centralised_dataset
    table = dataset.sample_rows(GAP_SAMPLE_ROW_COUNT).features
    gap = max(compute_relative_gap(model.predictor, reference, table) for model in training.models)
    return SummarySection({"gap_to_pooled": gap})
