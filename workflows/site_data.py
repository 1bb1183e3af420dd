"""Reading a real peer's data file, with the checks that need no other peer."""

from pathlib import Path

from ..core.errors import InputError
from ..core.options import FileOptions, SiteOptions
from ..datasets.dataset import Dataset
from ..datasets.io.batch_reader import SchemaReader
from ..datasets.io.reader import read_dataset
from ..datasets.joining import map_ids_to_rows
from ..datasets.labels import is_classification_target
from ..datasets.schema import Schema
from ..evaluation.data_checks import check_data_quality
from ..peers.site import Site
from ..strategies.plan import DEALER_DATASET
from .parser_file import load_parsers


def read_site_dataset(
    site: Site, path: Path | None, schema: Schema | None = None, options: SiteOptions | None = None
) -> Dataset:
    """Read and check a real peer's data file, log any notes, and return its rows.

    Args:
        site: The peer. A dealer (a column split's helper peer) gets an empty dataset.
        path: The data file. It must be None for a dealer, and only for a dealer.
        schema: The model's schema, if the rows are for prediction instead of training.
        options: The file's sheet and dialect and, for prediction, the model's directory.
    """
    if site.is_dealer:
        if path:
            raise InputError("The dealer holds no data. Leave out `data`.")
        return DEALER_DATASET
    if path is None:
        raise InputError(f"Name the table of {site.name} with `data`.")
    plan = site.federation.plan
    file_options = options or FileOptions()
    if schema:
        parsers = load_parsers(options.predict) if options and options.predict else {}
        reader = SchemaReader(schema, parsers, file_options.sheet, require_id=True)
        dataset = reader.read_dataset(path)
    else:
        dataset = read_dataset(path, plan.make_read_options(file_options), require_target=False)
    for note in dataset.notes:
        site.log_message(f"Note: {note}")
    if plan.split == "columns":
        map_ids_to_rows(dataset)  # Validates the IDs before any connection is made.
    if not schema:
        _log_training_data_warnings(site, dataset)
    return dataset


def _log_training_data_warnings(site: Site, dataset: Dataset) -> None:
    plan = site.federation.plan
    for note in check_data_quality([dataset], plan.classes):
        site.log_message(f"Note: {note}")
    if dataset.target is None:
        if plan.split == "rows":
            site.log_message(
                f"Note: {dataset.source} has no column {plan.target!r}, so no row is labelled."
            )
        return
    is_labelled_regression = not plan.classes and dataset.labelled_mask.any()
    if is_labelled_regression and is_classification_target(dataset.target):
        site.log_message(
            f"Warning: the labels in {dataset.source} look like classes, but the federation "
            "file names none, so this run is a regression. For a classification, make "
            "the file again with `classes`."
        )


def log_id_limit(site: Site, max_ids: int) -> None:
    """Log that other peers may submit at most `max_ids` IDs to ID matching with `site`."""
    if not site.is_dealer:
        site.log_message(
            f"In this run, another peer may ask about at most {max_ids:,} IDs (--max-ids)."
        )
