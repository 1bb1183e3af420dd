"""The commands that use a saved model: `predict`, `evaluate`, `explain`, `adapt` and `suggest`.

None of them uses the network.
"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import JsonOption
from .output import open_csv_output
from .terminal import log_message, print_result, print_tables

DEFAULT_SUGGESTION_COUNT = 20

ModelDirectoryArgument = Annotated[
    Path, Argument(metavar="DIR", help="The --out directory of a finished run.")
]
OutputFileOption = Annotated[
    Path | None, Option("--out", metavar="FILE", help="Write to this file instead of stdout.")
]
IdColumnOption = Annotated[
    str | None,
    Option("--id", metavar="COL", help="The ID column, if training had none or a different one."),
]
MissingMarkersOption = Annotated[
    list[str] | None,
    Option("--missing", metavar="VALUE", help="An additional missing value marker. Repeatable."),
]
SheetNameOption = Annotated[
    str | None, Option("--sheet", metavar="NAME", help="The workbook sheet to read.")
]
SharedModelOption = Annotated[
    bool, Option("--shared", help="Use the shared model, even if the directory has a site model.")
]
ThresholdOption = Annotated[
    str | None,
    Option(
        "--threshold", metavar="CLASS=P", help="Predict CLASS when its probability is at least P."
    ),
]


def predict_rows(
    model_directory: ModelDirectoryArgument,
    data: Annotated[
        list[Path], Argument(metavar="DATA...", help="The files with the rows to predict.")
    ],
    output_path: OutputFileOption = None,
    id_column: IdColumnOption = None,
    missing_markers: MissingMarkersOption = None,
    sheet_name: SheetNameOption = None,
    use_shared_model: SharedModelOption = False,
    threshold_text: ThresholdOption = None,
    interval_level: Annotated[
        float | None,
        Option(
            "--interval",
            metavar="LEVEL",
            help="Add a prediction interval (low and high) with this coverage, such as 0.9.",
        ),
    ] = None,
) -> None:
    """Write a model's predictions as CSV, with one line for each input row."""
    from ..workflows.model_loading import load_model_and_reader
    from ..workflows.prediction import parse_threshold, predict_files

    model, reader = load_model_and_reader(
        model_directory, use_shared_model, id_column, missing_markers, sheet_name
    )
    threshold = parse_threshold(model.schema, threshold_text)
    with open_csv_output(output_path, [model_directory, *data]) as output_file:
        for note in predict_files(model, reader, data, output_file, threshold, interval_level):
            log_message(note)


def evaluate_model(
    model_directory: ModelDirectoryArgument,
    data: Annotated[
        Path, Argument(metavar="DATA", help="A file of labelled rows not used in training.")
    ],
    subgroup_column: Annotated[
        str | None,
        Option("--by", metavar="COL", help="Also report metrics for each value of this column."),
    ] = None,
    threshold_text: ThresholdOption = None,
    id_column: IdColumnOption = None,
    missing_markers: MissingMarkersOption = None,
    sheet_name: SheetNameOption = None,
    use_shared_model: SharedModelOption = False,
    as_json: JsonOption = False,
) -> None:
    """Evaluate a saved model on a labelled file, and compare it with the constant baseline."""
    from ..reporting.text import build_evaluation_tables
    from ..workflows.model_loading import load_model_and_reader
    from ..workflows.prediction import evaluate_file, parse_threshold

    model, reader = load_model_and_reader(
        model_directory, use_shared_model, id_column, missing_markers, sheet_name
    )
    threshold = parse_threshold(model.schema, threshold_text)
    evaluation = evaluate_file(model, reader, data, subgroup_column, threshold)
    if as_json:
        print(json.dumps(evaluation))
    else:
        print_result(f"Scored on {evaluation['rows']:,} labelled rows.")
        print_tables(build_evaluation_tables(evaluation))
    for note in evaluation["notes"]:
        log_message(note)


def explain_predictions(
    model_directory: ModelDirectoryArgument,
    data: Annotated[Path, Argument(metavar="DATA", help="The file with the rows to explain.")],
    class_name: Annotated[
        str | None,
        Option(
            "--class",
            metavar="CLASS",
            help="The class whose log-odds to explain. Default: the second of two classes, "
            "or else each row's most probable class.",
        ),
    ] = None,
    output_path: OutputFileOption = None,
    id_column: IdColumnOption = None,
    missing_markers: MissingMarkersOption = None,
    sheet_name: SheetNameOption = None,
    use_shared_model: SharedModelOption = False,
) -> None:
    """Write each column's additive contribution to each row's score, as CSV."""
    from ..workflows.model_loading import load_model_and_reader
    from ..workflows.prediction import explain_file, find_class_index

    model, reader = load_model_and_reader(
        model_directory, use_shared_model, id_column, missing_markers, sheet_name
    )
    class_index = None
    if class_name is not None:
        class_index = find_class_index(model.schema, class_name, "class")
    with open_csv_output(output_path, [model_directory, data]) as output_file:
        for note in explain_file(model, reader, data, class_index, output_file):
            log_message(note)


def adapt_model(
    model_directory: ModelDirectoryArgument,
    data: Annotated[
        list[Path], Argument(metavar="DATA...", help="The files with all of the site's rows.")
    ],
    output_directory: Annotated[
        Path,
        Option(
            "--out",
            metavar="DIR",
            help="Where to save the shared and site models. It may be the model directory.",
        ),
    ],
    id_column: IdColumnOption = None,
    missing_markers: MissingMarkersOption = None,
    sheet_name: SheetNameOption = None,
) -> None:
    """Personalise a shared model with a site's rows. Uses no network and no privacy budget."""
    from ..reporting.text import SITE_MODEL_PRIVACY_NOTICE
    from ..workflows.model_loading import load_model_and_reader
    from ..workflows.personalisation import personalise_from_files

    use_shared_model = True  # An existing site model is replaced, and not adapted further.
    shared_model, reader = load_model_and_reader(
        model_directory, use_shared_model, id_column, missing_markers, sheet_name
    )
    labelled_count, notes = personalise_from_files(
        shared_model, reader, model_directory, data, output_directory
    )
    for note in notes:
        log_message(note)
    log_message(f"Saved a site model from {labelled_count:,} labelled rows in {output_directory}.")
    log_message(SITE_MODEL_PRIVACY_NOTICE)


def suggest_rows(
    model_directory: ModelDirectoryArgument,
    data: Annotated[
        Path, Argument(metavar="DATA", help="The file with the candidate rows. It stays local.")
    ],
    suggestion_count: Annotated[
        int, Option("--count", metavar="N", min=1, help="The number of rows to list.")
    ] = DEFAULT_SUGGESTION_COUNT,
    output_path: OutputFileOption = None,
    id_column: IdColumnOption = None,
    missing_markers: MissingMarkersOption = None,
    sheet_name: SheetNameOption = None,
    use_shared_model: SharedModelOption = False,
) -> None:
    """List the unlabelled rows to label next, most informative first, as CSV."""
    from ..workflows.model_loading import load_model_and_reader
    from ..workflows.prediction import suggest_rows_to_label

    model, reader = load_model_and_reader(
        model_directory, use_shared_model, id_column, missing_markers, sheet_name
    )
    with open_csv_output(output_path, [model_directory, data]) as output_file:
        for note in suggest_rows_to_label(model, reader, data, suggestion_count, output_file):
            log_message(note)
