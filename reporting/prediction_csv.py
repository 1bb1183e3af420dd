"""Writing predictions and explanations as CSV, with protection against formula injection."""

from collections.abc import Mapping, Sequence
from typing import BinaryIO

import numpy as np

from ..datasets.io.arrow import CellArray, make_string_array, pc, take_cells
from ..datasets.io.csv_writer import format_csv_lines, format_number_cells, quote_cells
from ..datasets.joining import deduplicate_column_names
from ..datasets.schema import Schema
from ..datasets.text import normalise_name
from ..evaluation.thresholds import DecisionThreshold, round_probabilities, select_classes

# Matches text that a spreadsheet would evaluate: it starts with = or @, or with a sign that is
# followed by a non-numeric character or a later sign. "-1" and a lone "+" do not match.
FORMULA_PATTERN = r"(?s)^\s*(?:[=@]|[-+].*[^-+\d.\s])|^[-+].+[-+]"


def write_predictions(
    file: BinaryIO,
    schema: Schema,
    ids: np.ndarray | None,
    predictions: np.ndarray,
    include_header: bool = True,
    extra_columns: Mapping[str, Sequence[str]] | None = None,
    threshold: DecisionThreshold | None = None,
    interval_bounds: np.ndarray | None = None,
    feature_party_names: Sequence[str] | None = None,
) -> None:
    """Write one CSV line for each row of `predictions`.

    Args:
        file: The destination.
        schema: The model's schema, for the names of the classes and of the ID column.
        ids: The ID of each row, or None to omit that column.
        predictions: The output of `Model.predict`. A row of NaN is written as empty cells.
        include_header: Whether to write the column names first.
        extra_columns: Text columns to write before all others, by name.
        threshold: Overrides the rule of predicting the most probable class.
        interval_bounds: A regression's prediction intervals, shape (row_count, 2), which are
            written as `low` and `high`.
        feature_party_names: For each row of a column split, the names of the feature parties that
            contributed, which are written as `guests`.
    """
    columns = {name: format_text_cells(texts) for name, texts in (extra_columns or {}).items()}
    trailing_columns = {}
    if interval_bounds is not None:
        trailing_columns["low"] = format_number_cells(interval_bounds[:, 0])
        trailing_columns["high"] = format_number_cells(interval_bounds[:, 1])
    if feature_party_names is not None:
        trailing_columns["guests"] = format_text_cells(feature_party_names)
    if ids is not None:
        id_name = _choose_id_column_name(schema, ["prediction", *columns, *trailing_columns])
        columns[id_name] = format_text_cells(ids.tolist())
    if schema.classes:
        columns |= _format_class_columns(schema.classes, predictions, threshold)
    else:
        columns["prediction"] = format_number_cells(predictions)
    _write_columns(file, columns | trailing_columns, include_header)


def _format_class_columns(
    classes: Sequence[str], probabilities: np.ndarray, threshold: DecisionThreshold | None
) -> dict[str, CellArray]:
    """Return the `prediction` column, and a `probability_CLASS` column for each of `classes`."""
    probabilities = round_probabilities(probabilities)
    label_cells = format_text_cells(["", *classes])  # Index 0 is for rows with no prediction.
    missing_mask = np.isnan(probabilities[:, 0])
    label_indices = np.where(missing_mask, 0, select_classes(probabilities, threshold) + 1)
    columns = {"prediction": take_cells(label_cells, label_indices)}
    for name, class_probabilities in zip(classes, probabilities.T, strict=True):
        columns[f"probability_{name}"] = format_number_cells(class_probabilities)
    return columns


def write_explanations(
    file: BinaryIO,
    schema: Schema,
    ids: np.ndarray | None,
    class_indices: np.ndarray,
    base_scores: np.ndarray,
    attributions: np.ndarray,
    include_header: bool = True,
) -> None:
    """Write one CSV line for each row: `base`, each column's attribution, and their sum `score`.

    An input column with a reserved name is renamed: `score` is written as `score (2)`.

    Args:
        file: The destination.
        schema: The model's schema, for the names of the columns and the classes.
        ids: The ID of each row, or None to omit that column.
        class_indices: The explained class of each row, shape (row_count,). Unused in a regression.
        base_scores: The base value of each row, shape (row_count,).
        attributions: Shape (column_count, row_count), in the order of `schema.columns`.
        include_header: Whether to write the column names first.
    """
    reserved_names = ["base", "score", "class"] if schema.classes else ["base", "score"]
    _, output_names = deduplicate_column_names([reserved_names, schema.columns])
    columns = {}
    if ids is not None:
        id_name = _choose_id_column_name(schema, [*reserved_names, *output_names.values()])
        columns[id_name] = format_text_cells(ids.tolist())
    if schema.classes:
        columns["class"] = take_cells(format_text_cells(schema.classes), class_indices)
    columns["base"] = format_number_cells(base_scores)
    for name, attribution in zip(output_names.values(), attributions, strict=True):
        columns[name] = format_number_cells(attribution)
    columns["score"] = format_number_cells(base_scores + attributions.sum(axis=0))
    _write_columns(file, columns, include_header)


def format_text_cells(texts: Sequence[str]) -> CellArray:
    """Return `texts` as CSV cells, with an apostrophe before each that looks like a formula."""
    return quote_cells(
        pc.replace_substring_regex(make_string_array(texts), FORMULA_PATTERN, r"'\0")
    )


def _choose_id_column_name(schema: Schema, used_names: Sequence[str]) -> str:
    """Return the schema's ID column name, or a unique variant of "id" if it is in `used_names`."""
    name = schema.id_column or "id"
    if normalise_name(name) not in map(normalise_name, used_names):
        return name
    _, output_names = deduplicate_column_names([used_names, ["id"]])
    return output_names["id"]


def _write_columns(file: BinaryIO, columns: Mapping[str, CellArray], include_header: bool) -> None:
    if include_header:
        file.write(format_csv_lines([format_text_cells([name]) for name in columns]))
    file.write(format_csv_lines(list(columns.values())))
