"""The commands that run a study: `audit`, `demo` and `reproduce`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, get_args

from typer import Argument, Option

from ..core.errors import format_settings_as_flags
from ..core.options import ExperimentOptions
from .options import JsonOption, add_options
from .output import report_failures_as_json
from .terminal import log_message, open_progress_bar, print_result, print_table

DemoName = Literal["wiretap", "neighbour", "labels"]

DEFAULT_DEMO_DIRECTORY = Path("demo")
DEFAULT_REPRODUCTION_DIRECTORY = Path("reproduced")


@add_options(ExperimentOptions)
def audit_federation(
    options: ExperimentOptions,
    colluder_count: Annotated[
        int,
        Option(
            "--colluders",
            metavar="K",
            help="The number of adversarial peers that combine their received messages.",
        ),
    ] = 1,
    as_json: JsonOption = False,
) -> None:
    """Simulate a federation, then try to recover rows and labels from its messages."""
    from ..studies.audit.runner import build_audit_json, run_audit, summarise_findings
    from ..workflows.experiment import load_experiment

    with report_failures_as_json(as_json), open_progress_bar() as progress:
        progress("Reading the data", 0)
        # No peer drops out of an audit.
        experiment = load_experiment(replace(options, min_peers=None))
        audit = run_audit(experiment, colluder_count, progress)
    for note in experiment.notes:
        log_message(f"Note: {note}")
    if as_json:
        print(json.dumps(build_audit_json(experiment, audit)))
        return

    rows = [
        (
            finding.name,
            finding.goal,
            finding.adversary,
            f"{finding.success:.0%} of {finding.targets:,}",
            f"{finding.chance:.0%}",
        )
        for finding in audit.findings
    ]
    print_table(("Attack", "Goal", "Adversary", "Success", "Chance"), rows)
    legend = "Chance is the same attack's success rate on rows that no peer trained on."
    if any(finding.goal == "columns" for finding in audit.findings):
        legend += " For columns, it is the success rate without the guest's messages."
    print_result(legend)
    for sentence in summarise_findings(experiment, audit):
        print_result(format_settings_as_flags(sentence))


def run_demos(
    name: Annotated[
        DemoName | None, Argument(help="The demonstration to run. Default: all three.")
    ] = None,
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="Where to save each demonstration's HTML page.")
    ] = DEFAULT_DEMO_DIRECTORY,
    seed: Annotated[
        int, Option(metavar="N", min=0, help="Random seed for assigning rows to peers.")
    ] = 0,
) -> None:
    """Demonstrate what the papers' protocols leak, compared with the default protocol."""
    from ..studies.demos.common import run_demo

    demo_names = [name] if name else get_args(DemoName)
    for demo_name in demo_names:
        log_message(f"Running {demo_name}...")
        page_path = output_directory / f"{demo_name}.html"
        summary_lines = run_demo(demo_name, seed, page_path)
        print_result("\n".join([*summary_lines, f"Open {page_path} in a browser to see it.", ""]))


def reproduce_experiments(
    name: Annotated[
        str,
        Argument(
            metavar="[NAME]",
            help="all; a method (hdssl, vdssl, dmt-scn); table-1; or one of figure-3 to figure-8.",
        ),
    ] = "all",
    data_directory: Annotated[
        Path | None,
        Option("--data", metavar="DIR", help="A directory with the papers' public data sets."),
    ] = None,
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="Where to save the plots and CSV files.")
    ] = DEFAULT_REPRODUCTION_DIRECTORY,
    is_quick: Annotated[
        bool, Option("--quick", help="Run one repetition on a coarser grid, in under a minute.")
    ] = False,
) -> None:
    """Rerun the papers' experiments, and save their tables and figures."""
    from ..studies.reproduce.runner import run_studies

    with open_progress_bar() as progress:
        charts = list(run_studies(name, data_directory, output_directory, is_quick, progress))
    for chart in charts:
        print_result(chart.title)
        print_table(chart.header, chart.rows)
    unique_notes = dict.fromkeys(note for chart in charts for note in chart.notes)
    for note in unique_notes:
        print_result(note)
    log_message(f"Saved the plots and CSV files in {output_directory}.")
