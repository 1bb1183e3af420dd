"""Writing a run's output: the models, `parsers.json`, `result.json` and `report.html`."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from ..core.files import stage_files
from ..datasets.dataset import Dataset
from ..datasets.labels import encode_labels
from ..datasets.table import Parser
from ..models.model import MODEL_FILE_NAME, SITE_MODEL_FILE_NAME, Model
from ..models.vertical import ModelShard, VerticalModel
from ..reporting.result import RunSummary
from .parser_file import PARSERS_FILE_NAME, serialise_parsers

RESULT_FILE_NAME = "result.json"
REPORT_FILE_NAME = "report.html"
# These files are derived from a site's rows with no noise, so only their owner may read them.
PRIVATE_FILE_NAMES = (SITE_MODEL_FILE_NAME, PARSERS_FILE_NAME, RESULT_FILE_NAME, REPORT_FILE_NAME)

# Opens an output path for CSV, or stdout for None. It refuses to overwrite the given input paths.
type OutputOpener = Callable[[Path | None, Sequence[Path]], AbstractContextManager[BinaryIO]]


def is_column_split(model: Model) -> bool:
    """Return whether `model` was trained on a column split.

    Such a model has parameters that are not differentially private, and is never personalised.
    """
    return isinstance(model.predictor, ModelShard | VerticalModel)


def save_test_predictions(file: BinaryIO, model: Model, test_dataset: Dataset) -> None:
    """Write the predictions of `model` and the labels of `test_dataset` to `file`, as CSV.

    The test metrics can be recomputed from this file.
    """
    from ..reporting.prediction_csv import write_predictions

    classes = model.schema.classes
    labels = encode_labels(test_dataset, classes).tolist()
    extra_columns = {}
    if test_dataset.line_numbers is not None:
        extra_columns["line"] = [str(number) for number in test_dataset.line_numbers.tolist()]
    extra_columns["actual"] = [classes[int(label)] if classes else repr(label) for label in labels]
    predictions = model.predict(test_dataset.features)
    write_predictions(
        file, model.schema, test_dataset.ids, predictions, extra_columns=extra_columns
    )


def stage_run_directory(
    output_directory: Path,
    model: Model,
    parsers: Mapping[str, Parser],
    summary: RunSummary | None = None,
    site_model: Model | None = None,
) -> AbstractContextManager[None]:
    """Return a context manager that saves a run in two phases.

    On entry, all files are written to disk under temporary names. On a normal exit, they replace
    the files of any earlier run.

    Args:
        output_directory: The run directory.
        model: The shared model, or this peer's shard on a column split.
        parsers: The cell formats of the training data, by normalised column name.
        summary: The content of `result.json` and `report.html`, if they are to be written.
        site_model: The personalised model, if there is one.
    """
    from ..reporting.html import render_report

    contents_by_name = model.serialise_files(site_model) | {
        PARSERS_FILE_NAME: serialise_parsers(parsers) if parsers else None,
        RESULT_FILE_NAME: json.dumps(summary, indent=1).encode() if summary else None,
        REPORT_FILE_NAME: render_report(summary).encode() if summary else None,
    }
    private_names = PRIVATE_FILE_NAMES
    if is_column_split(model):
        private_names = (*PRIVATE_FILE_NAMES, MODEL_FILE_NAME)
    return stage_files(output_directory, contents_by_name, private_names)


def save_run(
    output_directory: Path,
    model: Model,
    parsers: Mapping[str, Parser],
    summary: RunSummary | None = None,
    site_model: Model | None = None,
) -> None:
    """Save a run in `output_directory` at once. `stage_run_directory` describes the arguments."""
    with stage_run_directory(output_directory, model, parsers, summary, site_model):
        pass
