"""Applying a saved model to files: the `predict`, `evaluate`, `explain` and `suggest` workflows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..core.errors import InputError, format_names
from ..core.serialisation import STRING_DTYPE
from ..core.threads import limit_blas_threads
from ..datasets.io.batch_reader import BatchStream, SchemaReader
from ..datasets.io.raw_table import RawTable
from ..datasets.labels import normalise_class_name
from ..datasets.schema import Schema
from ..datasets.table import ColumnType
from ..datasets.text import parse_plain_number
from ..evaluation.active_learning import select_rows_to_label
from ..evaluation.drift import DriftDetector
from ..evaluation.evaluate import describe_unpredicted_classes, evaluate_model
from ..evaluation.explain import Explanation, get_explanation_batch_size
from ..evaluation.thresholds import DecisionThreshold, round_probabilities, select_classes
from ..models.model import Model
from ..models.vertical import LabelOwnerShard, QuantisedVerticalModel, VerticalModel
from ..reporting.prediction_csv import write_explanations, write_predictions

# The maximum number of distinct values in the column given to `evaluate --by`.
MAX_SUBGROUP_COUNT = 100

NO_FEATURE_PARTY_NOTE = (
    "No guest contributed, so these predictions come from the owner's columns alone. To ask the "
    "guests, have each peer run `peerfit peer` with --predict."
)


def evaluate_file(
    model: Model,
    reader: SchemaReader,
    path: Path,
    subgroup_column: str | None,
    threshold: DecisionThreshold | None,
) -> dict[str, Any]:
    """Return the metrics of `model` on the labelled rows of a file, as `evaluate --json` has them.

    Args:
        model: The model to evaluate.
        reader: The reader for its schema.
        path: The data file.
        subgroup_column: If given, metrics are also computed for each value of this column.
        threshold: Overrides the default rule of predicting the most probable class.
    """
    dataset, labelled_rows = reader.read_labelled_rows(path)
    subgroups = {}
    if subgroup_column is not None:
        subgroups = _read_subgroups(reader, path, subgroup_column, labelled_rows)
    evaluation = evaluate_model(model, dataset, threshold, subgroups)
    evaluation["notes"] = [*dataset.notes, *evaluation["notes"]]
    if subgroup_column:
        evaluation["by"] = subgroup_column
    return evaluation


def _read_subgroups(
    reader: SchemaReader, path: Path, column_name: str, labelled_rows: np.ndarray
) -> dict[str, np.ndarray]:
    """Map each value of the column `column_name` in the file `path` ("" if missing) to its rows.

    Only the file's `labelled_rows` are considered, and the row indices are relative to that subset.
    """
    category_reader = reader.with_columns({column_name: "category"})
    column = category_reader.read_dataset(path).features[column_name]
    codes = column.map_levels(range(len(column.levels)))[labelled_rows]
    distinct_codes = np.unique(codes)
    if len(distinct_codes) > MAX_SUBGROUP_COUNT:
        raise InputError(
            f"Column {column_name!r} has {len(distinct_codes):,} values, and `by` takes at most "
            f"{MAX_SUBGROUP_COUNT}. Add a column that groups them into bins."
        )
    subgroups = {}
    for code in distinct_codes:
        level = column.levels[code] if code >= 0 else ""
        subgroups[level] = np.flatnonzero(codes == code)
    return subgroups


@limit_blas_threads()  # One core reads the next batch while another explains this one.
def explain_file(
    model: Model, reader: SchemaReader, path: Path, class_index: int | None, output_file: BinaryIO
) -> list[str]:
    """Write each row's additive feature attributions as CSV, and return notes for the user.

    Args:
        model: The model to explain.
        reader: The reader for its schema.
        path: The data file.
        class_index: The class to explain. None means the second of two classes or, with more
            classes, each row's most probable one.
        output_file: The destination of the CSV.
    """
    batches = BatchStream(reader, path)
    if class_index is None and len(model.schema.classes) <= 2:
        class_index = 1
    slice_size = get_explanation_batch_size(model)
    include_header = True
    for batch in batches:
        for start in range(0, batch.row_count, slice_size):
            dataset = batch.take_rows(slice(start, start + slice_size))
            explanation = Explanation.from_model(model, dataset.features)
            if class_index is None:
                class_indices = explanation.scores.argmax(axis=1)
            else:
                class_indices = np.full(dataset.row_count, class_index)
            base_values, attributions = explanation.compute_additive_terms(class_indices)
            write_explanations(
                output_file,
                model.schema,
                dataset.ids,
                class_indices,
                base_values,
                attributions,
                include_header,
            )
            include_header = False
    return list(batches.collect_notes())


def find_class_index(schema: Schema, class_name: str, option_name: str) -> int:
    """Return the index of `class_name` in `schema`, or raise an InputError about `option_name`."""
    if not schema.classes:
        raise InputError(f"This model predicts a number, so `{option_name}` does not apply.")
    valid_names = [normalise_class_name(name) for name in schema.classes]
    if normalise_class_name(class_name) not in valid_names:
        raise InputError(
            f"In `{option_name}`, {class_name!r} is not one of {format_names(schema.classes)}."
        )
    return valid_names.index(normalise_class_name(class_name))


def parse_threshold(schema: Schema, text: str | None) -> DecisionThreshold | None:
    """Parse `text` of the form CLASS=P, for a class of `schema`. Return None if `text` is None."""
    if text is None:
        return None
    class_name, _, probability_text = text.rpartition("=")
    probability = parse_plain_number(probability_text)
    if not class_name or probability is None or not 0 <= probability <= 1:
        raise InputError(f"`threshold` takes CLASS=P, with P from 0 to 1, not {text!r}.")
    return DecisionThreshold(find_class_index(schema, class_name, "threshold"), probability)


@limit_blas_threads()  # One core reads the next batch while another scores this one.
def predict_files(
    model: Model,
    reader: SchemaReader,
    paths: Sequence[Path],
    output_file: BinaryIO,
    threshold: DecisionThreshold | None = None,
    interval_level: float | None = None,
) -> list[str]:
    """Write a prediction for each input row as CSV, and return notes for the user.

    Args:
        model: The model to apply.
        reader: The reader for its schema.
        paths: The data files, which are concatenated. For a simulated column split's model, they
            can instead be one file for each peer, which are joined on their IDs.
        output_file: The destination of the CSV.
        threshold: Overrides the default rule of predicting the most probable class.
        interval_level: If given, the coverage (0 to 1) of a prediction interval for each row.
    """
    if interval_level is not None:
        # Raises if the model has no intervals, before the files are read.
        model.predict_interval(np.zeros(1), interval_level)
    predictor = model.predictor
    if isinstance(predictor, VerticalModel) and (
        len(paths) > 1 or isinstance(predictor, QuantisedVerticalModel)
    ):
        raw_tables = [reader.open_table(path) for path in paths]
        if _has_file_per_party(predictor, model.schema, raw_tables):
            return _predict_from_party_files(
                model, reader, paths, raw_tables, output_file, threshold, interval_level
            )
    return _predict_in_batches(model, reader, paths, output_file, threshold, interval_level)


def _predict_in_batches(
    model: Model,
    reader: SchemaReader,
    paths: Sequence[Path],
    output_file: BinaryIO,
    threshold: DecisionThreshold | None,
    interval_level: float | None,
) -> list[str]:
    """Stream predictions for files that each have all columns of the model. Return the notes."""
    schema = model.schema
    predictor = model.predictor
    lacks_guest_scores = isinstance(predictor, LabelOwnerShard) and bool(predictor.feature_parties)
    notes = [NO_FEATURE_PARTY_NOTE] if lacks_guest_scores else []
    streams = [BatchStream(reader, path) for path in paths]
    has_ids = any(stream.id_column_index is not None for stream in streams)
    class_counts = np.zeros(len(schema.classes), int)
    include_header = True
    for stream in streams:
        drift_detector = DriftDetector(model)
        for batch in stream:
            ids = batch.ids
            if has_ids and ids is None:
                ids = np.full(batch.row_count, "", STRING_DTYPE)
            predictions = model.predict(batch.features)
            write_predictions(
                output_file,
                schema,
                ids,
                predictions,
                include_header,
                threshold=threshold,
                interval_bounds=_compute_prediction_intervals(model, predictions, interval_level),
                feature_party_names=[""] * batch.row_count if lacks_guest_scores else None,
            )
            include_header = False
            if schema.classes:
                class_indices = select_classes(round_probabilities(predictions), threshold)
                class_counts += np.bincount(class_indices, minlength=len(class_counts))
            drift_detector.observe_batch(batch)
        for note in drift_detector.describe_drift():
            stream.raw_table.add_note(note)
        notes += stream.collect_notes()
    return notes + describe_unpredicted_classes(schema.classes, class_counts, threshold)


def suggest_rows_to_label(
    model: Model, reader: SchemaReader, path: Path, row_count: int, output_file: BinaryIO
) -> list[str]:
    """Write the unlabelled rows that active learning selects as CSV, and return notes.

    Args:
        model: The current model.
        reader: The reader for its schema.
        path: The data file. If it has no target column, all rows count as unlabelled.
        row_count: The maximum number of rows to select.
        output_file: The destination of each selected row's prediction and line number.
    """
    schema = model.schema
    has_target = reader.open_table(path).find_column_index(schema.target) is not None
    dataset = reader.read_dataset(path, require_target=has_target)
    unlabelled_count = int(np.count_nonzero(~dataset.labelled_mask))
    if not unlabelled_count:
        raise InputError(f"Every row of {path} has a label. Give a file with unlabelled rows.")
    notes = list(dataset.notes)
    if not has_target:
        notes.append(f"{path} has no column {schema.target!r}, so all rows count as unlabelled.")
    if unlabelled_count < row_count:
        noun = "row" if unlabelled_count == 1 else "rows"
        notes.append(f"{path} has only {unlabelled_count:,} unlabelled {noun}.")
    selected = dataset.take_rows(select_rows_to_label(model, dataset, row_count))
    assert selected.line_numbers is not None
    extra_columns = {"line": [str(number) for number in selected.line_numbers]}
    predictions = model.predict(selected.features)
    write_predictions(output_file, schema, selected.ids, predictions, extra_columns=extra_columns)
    return notes


def _compute_prediction_intervals(
    model: Model, predictions: np.ndarray, level: float | None
) -> np.ndarray | None:
    return None if level is None else model.predict_interval(predictions, level)


def _has_file_per_party(
    predictor: VerticalModel, schema: Schema, raw_tables: Sequence[RawTable]
) -> bool:
    """Return whether `raw_tables` each hold one peer's columns, rather than all of `schema`'s."""
    missing_names = {
        name
        for raw_table in raw_tables
        for name in schema.columns
        if raw_table.find_column_index(name) is None
    }
    if not missing_names:
        return False
    if len(raw_tables) > 1:
        return True
    # A single file is the label owner's only if it has no column of a guest (a peer without
    # labels). With some guest columns, it is an incomplete full table, which the reader reports.
    shard_peer_indices = [shard.peer_index for shard in predictor.shards]
    owner_shard_index = shard_peer_indices.index(predictor.label_owner_shard.peer_index)
    guest_names = schema.columns.keys() - predictor.column_name_maps[owner_shard_index].keys()
    return missing_names >= guest_names


def _find_party_column_types(
    predictor: VerticalModel, schema: Schema, raw_table: RawTable, file_index: int
) -> dict[str, ColumnType]:
    """Return the types of the columns of every peer whose columns are all in `raw_table`.

    Two peers can use one column name for different types. The peer with the most columns then
    takes precedence, and on a tie the one whose shard index is `file_index`.
    """
    matches_by_precedence = sorted(
        (len(name_map), shard_index == file_index, shard_index)
        for shard_index, name_map in enumerate(predictor.column_name_maps)
        if all(raw_table.find_column_index(name) is not None for name in name_map.values())
    )
    column_types: dict[str, ColumnType] = {}
    for _, _, shard_index in matches_by_precedence:
        for joined_name, local_name in predictor.column_name_maps[shard_index].items():
            column_types[local_name] = schema.columns[joined_name]
    return column_types


def _predict_from_party_files(
    model: Model,
    reader: SchemaReader,
    paths: Sequence[Path],
    raw_tables: Sequence[RawTable],
    output_file: BinaryIO,
    threshold: DecisionThreshold | None,
    interval_level: float | None,
) -> list[str]:
    """Write a column split's predictions from one file for each peer. Return the notes."""
    from ..strategies.columns.combined_model import predict_from_files

    predictor = model.predictor
    assert isinstance(predictor, VerticalModel)
    reader = replace(reader, require_id=reader.require_id or len(paths) > 1)
    datasets = []
    for file_index, (path, raw_table) in enumerate(zip(paths, raw_tables, strict=True)):
        column_types = _find_party_column_types(predictor, model.schema, raw_table, file_index)
        datasets.append(reader.with_columns(column_types).read_dataset(path))
    predictions = predict_from_files(model, datasets)

    bounds = _compute_prediction_intervals(model, predictions.values, interval_level)
    party_names = predictions.feature_party_names
    if bounds is not None and party_names and isinstance(predictor, QuantisedVerticalModel):
        # Rows that no other peer scored get the intervals of the label owner's local model.
        owner_only_mask = np.array(party_names) == ""
        owner_model = replace(model, predictor=predictor.label_owner_shard)
        bounds[owner_only_mask] = _compute_prediction_intervals(
            owner_model, predictions.values[owner_only_mask], interval_level
        )
    write_predictions(
        output_file,
        model.schema,
        predictions.ids,
        predictions.values,
        threshold=threshold,
        interval_bounds=bounds,
        feature_party_names=party_names,
    )
    reader_notes = [note for dataset in datasets for note in dataset.notes]
    return [*reader_notes, *predictions.notes]
