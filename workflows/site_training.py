"""The `peer` workflows of one real peer: training, joint prediction and the connection check."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from ..core.errors import InputError, Outcome, RunFailed
from ..core.files import require_writable
from ..core.options import SiteOptions
from ..core.threads import skip_worker_join_on_error
from ..datasets.dataset import Dataset
from ..datasets.schema_casting import cast_to_schema
from ..evaluation.data_checks import describe_columns
from ..evaluation.drift import check_column_drift
from ..peers.consent import require_consent
from ..peers.grpc.runtime import LogCallback
from ..peers.site import Site, open_site
from ..privacy.dp.ledger import read_spent_budget
from ..reporting.privacy_statement import build_privacy_statement
from ..reporting.result import (
    RunSummary,
    SummarySection,
    build_evaluation_section,
    build_run_summary,
)
from ..strategies.peer import ProgressCallback, Result
from .holdout import split_site_dataset
from .parser_file import get_column_parsers
from .personalisation import build_site_model
from .run_directory import OutputOpener, save_run, stage_run_directory
from .site_data import read_site_dataset
from .site_evaluation import build_site_test_sections
from .vertical_prediction import run_joint_prediction
from .vertical_training import VerticalTrainingSession

# The default timeout of `peer --check`.
CHECK_TIMEOUT_SECONDS = 30.0


def train_site(
    options: SiteOptions, log_message: LogCallback, progress: ProgressCallback
) -> RunSummary | None:
    """Train as the peer that `options` describes, save the run, and return its summary.

    A dealer (a column split's helper peer, with no data) needs no output directory, and its summary
    is None. `log_message` receives messages for the local user, and `progress` receives progress
    updates.
    """
    with _open_site_from_options(options, log_message) as site:
        require_consent(site.federation.plan, site.consents)
        if options.out:
            require_writable(options.out)
        elif not site.is_dealer:
            raise InputError("Name the directory for the model with `out`.")
        dataset = read_site_dataset(site, options.data, options=options)
        if site.federation.plan.split == "rows":
            return _train_horizontal(site, dataset, options, progress)
        return _train_vertical(site, dataset, options, progress)


def _train_horizontal(
    site: Site, dataset: Dataset, options: SiteOptions, progress: ProgressCallback
) -> RunSummary:
    """Train on a row split. Each peer gets the complete model, so it saves independently."""
    assert options.out
    plan = site.federation.plan
    training_dataset, load_test_dataset = split_site_dataset(
        plan, dataset, options, site.log_message
    )
    start_time = time.perf_counter()
    result = site.train_model(training_dataset, progress)
    elapsed_seconds = time.perf_counter() - start_time

    shared_model = result.model
    training_dataset = cast_to_schema(training_dataset, shared_model.schema)
    sections = [
        SummarySection({"officer": build_privacy_statement(site, result)}),
        SummarySection(notes=check_column_drift(shared_model, training_dataset)),
    ]
    site_model = None
    if training_dataset.labelled_mask.any():
        test_dataset = load_test_dataset(shared_model.schema)
        progress("Finishing this site's model", 0.9)
        site_model = build_site_model(shared_model, training_dataset, result.site_model)
        if test_dataset is None:
            # Training metrics are far more optimistic for the site model than for the shared one.
            sections.append(
                build_evaluation_section(shared_model, training_dataset, is_test_set=False)
            )
        else:
            progress("Training alone, to compare", 0.95)
            sections += build_site_test_sections(
                plan, shared_model, site_model, training_dataset, test_dataset
            )
    summary = build_run_summary(plan, site.federation.topology, [result], elapsed_seconds, sections)
    save_run(options.out, shared_model, get_column_parsers(dataset), summary, site_model)
    return summary


def _train_vertical(
    site: Site, dataset: Dataset, options: SiteOptions, progress: ProgressCallback
) -> RunSummary | None:
    """Train `site` on `dataset` in a column split, save the run, and return its summary, if any.

    Each peer gets one shard (part) of the model. Shards of different runs cannot be combined, so no
    peer replaces its saved shard until every peer has written the new one to disk.
    """
    federation = site.federation
    session = VerticalTrainingSession.from_options(site, dataset, options)
    start_time = time.perf_counter()
    summary: RunSummary | None = None

    def stage_result(result: Result) -> AbstractContextManager[None]:
        nonlocal summary
        if not site.is_dealer:
            elapsed_seconds = time.perf_counter() - start_time
            sections = [
                SummarySection({"officer": build_privacy_statement(site, result)}),
                *session.build_test_sections(result.model),
            ]
            summary = build_run_summary(
                federation.plan, federation.topology, [result], elapsed_seconds, sections
            )
        if not options.out:
            return nullcontext()
        return stage_run_directory(options.out, result.model, get_column_parsers(dataset), summary)

    site.train_model(
        session.training_dataset, progress, session.run_training, stage_result, session.test_mask
    )
    return summary


def predict_at_site(
    options: SiteOptions,
    log_message: LogCallback,
    progress: ProgressCallback,
    open_output: OutputOpener,
) -> None:
    """Predict jointly with the other peers of a column split. Only the label owner gets results.

    Args:
        options: This peer's federation file, identity, model directory and data file.
        log_message: Receives messages for the local user.
        progress: Receives progress updates.
        open_output: Opens the file for the predictions.
    """
    with _open_site_from_options(options, log_message) as site:
        run_joint_prediction(site, options, progress, open_output)


def check_site(options: SiteOptions, log_message: LogCallback, print_result: LogCallback) -> None:
    """Check the federation file, key, data file and links of `options`, and send no row data.

    Findings go to `print_result`, and other messages to `log_message`. Raises RunFailed if a link
    fails or a neighbour's columns conflict with this peer's.
    """
    options = replace(options, timeout=options.timeout or CHECK_TIMEOUT_SECONDS)
    with _open_site_from_options(options, log_message) as site:
        print_result("The federation file and the key are in order.")
        if site.federation.plan.is_private:
            print_result(f"This identity has spent {read_spent_budget(site.identity_directory)}.")
        dataset = _check_data_file(site, options, print_result) if options.data else None
        problems = site.check_neighbours(dataset)
    for name, problem in problems.items():
        print_result(f"{name}: {problem or 'the link works both ways'}.")
    failed_names = [name for name, problem in problems.items() if problem]
    if failed_names:
        raise RunFailed(
            f"There is no link with {', '.join(failed_names)}, or the tables do not fit together: "
            "see above. A neighbour must be running too, with or without `check`.",
            Outcome.PEER_LOST,
        )


def _check_data_file(site: Site, options: SiteOptions, print_result: LogCallback) -> Dataset:
    """Read and describe `options.data`, validate the test split, and return the rows."""
    dataset = read_site_dataset(site, options.data, options=options)
    print_result(
        f"{options.data} has {dataset.row_count:,} rows, "
        f"of which {dataset.labelled_mask.sum():,} are labelled."
    )
    for description in describe_columns(dataset):
        print_result(f"  {description}")
    if site.federation.plan.split == "rows":
        split_site_dataset(site.federation.plan, dataset, options, site.log_message)
    else:
        VerticalTrainingSession.from_options(site, dataset, options)
    return dataset


@contextmanager
def _open_site_from_options(options: SiteOptions, log_message: LogCallback) -> Iterator[Site]:
    """Open the site and log its disclosure notice. On an error, do not wait for worker threads."""
    site = open_site(
        options.federation,
        options.identity,
        options.allow,
        listen_address=options.listen,
        timeout_seconds=options.timeout,
        log_message=log_message,
    )
    site.log_disclosure()
    with skip_worker_join_on_error():
        yield site
