"""The commands that train a model: `simulate` and `peer`."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..core.errors import Outcome
from ..core.options import DEFAULT_TIMEOUT_SECONDS, ExperimentOptions, RuntimeName, SiteOptions
from .options import JsonOption, TimeoutOption, add_options
from .output import open_csv_output, print_summary, report_failures_as_json
from .terminal import log_message, open_progress_bar, print_result

if TYPE_CHECKING:
    from ..peers.job import Runtime


@add_options(ExperimentOptions)
def simulate_training(
    experiment: ExperimentOptions,
    runtime_name: Annotated[
        RuntimeName, Option("--runtime", help="The runtime that executes the peers.")
    ] = "local",
    timeout_seconds: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
    output_directory: Annotated[
        Path | None,
        Option("--out", metavar="DIR", help="Save the model, result.json and report.html."),
    ] = None,
    test_predictions_path: Annotated[
        Path | None,
        Option(
            "--test-predictions",
            metavar="FILE",
            help="Save the test rows' predictions and labels as CSV.",
        ),
    ] = None,
    should_sweep_epsilon: Annotated[
        bool,
        Option("--sweep", help="Also evaluate at epsilon 1, 4.4, 10 and 43, and with no noise."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Simulate a federation on this machine, and compare it with each peer training alone.

    One DATA file is split among the peers. With several files, each file is one peer.

    Without DATA, the built-in breast cancer data set is used.
    """
    from ..workflows.training import open_runtime

    runtime = open_runtime(runtime_name, timeout_seconds)
    run_simulation(
        experiment, runtime, output_directory, test_predictions_path, as_json, should_sweep_epsilon
    )


def run_simulation(
    experiment: ExperimentOptions,
    runtime: AbstractContextManager[Runtime],
    output_directory: Path | None,
    test_predictions_path: Path | None,
    as_json: bool,
    should_sweep_epsilon: bool = False,
) -> None:
    """Run a simulation with a progress bar, and print its summary.

    Args:
        experiment: The data files, the partitioning and the training options.
        runtime: A context manager that yields the runtime that executes the peers.
        output_directory: Where to save the model and the report, or None to save nothing.
        test_predictions_path: Where to save the test rows' predictions as CSV, or None.
        as_json: Whether to print the summary, or a failure, as JSON.
        should_sweep_epsilon: Whether to train and evaluate at other privacy budgets too.
    """
    from ..workflows.simulation import simulate_federation

    predictions_output = nullcontext()
    if test_predictions_path:
        input_paths = [Path(str(name)) for name in (*experiment.data, experiment.test)]
        predictions_output = open_csv_output(test_predictions_path, input_paths)
    with (
        report_failures_as_json(as_json),
        open_progress_bar() as progress,
        predictions_output as predictions_file,
    ):
        summary = simulate_federation(
            experiment, runtime, progress, output_directory, predictions_file, should_sweep_epsilon
        )
    print_summary(summary, as_json)
    if output_directory:
        log_message(f"Saved the model and report.html in {output_directory}.")
    else:
        log_message("Add --out DIR to save the model.")


@add_options(SiteOptions)
def run_peer(
    options: SiteOptions,
    is_check_only: Annotated[
        bool,
        Option("--check", help="Check the files, the key and each connection, without training."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Run one peer of a federation, connected to the others over the network."""
    from ..workflows.site_training import check_site

    with report_failures_as_json(as_json):
        if is_check_only:
            check_site(options, log_message, print_result)
        else:
            run_peer_command(options, as_json)


def run_peer_command(
    options: SiteOptions,
    as_json: bool = False,
    before_each_stage: Callable[[], None] = lambda: None,
) -> None:
    """Train as one peer and print the summary, or predict if `options.predict` is set.

    Prediction runs jointly with the other peers of a column split, which hold the other columns.

    Args:
        options: This peer's federation file, identity, data file and output directory.
        as_json: Whether to print the summary as JSON.
        before_each_stage: Called before each progress update. It may block, to pause the peer.
    """
    from ..models.model import SITE_MODEL_FILE_NAME
    from ..reporting.text import SITE_MODEL_PRIVACY_NOTICE
    from ..workflows.site_training import predict_at_site, train_site

    with open_progress_bar() as update_progress_bar:

        def report_progress(stage: str, completed_fraction: float) -> None:
            before_each_stage()
            update_progress_bar(stage, completed_fraction)

        if options.predict:
            predict_at_site(options, log_message, report_progress, open_csv_output)
            return
        summary = train_site(options, log_message, report_progress)

    if summary is None:  # The dealer, a peer that holds no data, has no model.
        log_message("The dealer has finished.")
        if as_json:
            print_result(json.dumps({"outcome": Outcome.CONVERGED}))
        return
    print_summary(summary, as_json)
    log_message(f"Saved the model and report.html in {options.out}.")
    if options.out and (options.out / SITE_MODEL_FILE_NAME).exists():
        log_message(SITE_MODEL_PRIVACY_NOTICE)
