"""Conversion of `X`, an array or a data frame, to a `Table`. Text is parsed as it is in files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from ..core.errors import format_names
from ..datasets.casting import cast_column
from ..datasets.io.arrow import factorise_cells, make_string_array, trim_whitespace
from ..datasets.io.column_parser import ColumnReader, build_category_column
from ..datasets.io.format_inference import AmbiguousFormatError
from ..datasets.io.header_footer import make_unique_column_names
from ..datasets.io.missing_values import MissingValues, describe_suspected_markers
from ..datasets.io.number_parser import DECIMAL_POINT
from ..datasets.io.type_inference import TypeInferrer, detect_boolean_spellings
from ..datasets.limits import check_table_size
from ..datasets.schema import Schema
from ..datasets.table import Column, ColumnType, Parser, Table
from ..datasets.text import normalise_name
from .user_warnings import emit_parser_warning, emit_warning

# pandas columns of these dtypes are extracted together, as one float matrix.
_BLOCK_DTYPES = (np.dtypes.Float64DType, np.dtypes.Int64DType)
# An object array whose elements all have these types is numeric. None becomes NaN.
_NUMERIC_ELEMENT_TYPES = {int, float, np.float64, np.float32, np.int64, np.int32, type(None)}
# Lower-case prefixes of the categorical dtypes' names in pandas, Polars and Arrow.
_CATEGORICAL_DTYPE_PREFIXES = ("categor", "enum", "dict")

# The text format of each column in training, keyed by normalised column name.
type Parsers = Mapping[str, Parser]


def convert_to_table(
    estimator: BaseEstimator,
    X: Any,
    schema: Schema | None = None,
    parsers: Parsers | None = None,
    is_private: bool = False,
) -> Table:
    """Return `X` as a table, identifying its columns by position as scikit-learn does.

    Args:
        estimator: Training sets its `n_features_in_` and `feature_names_in_`, and prediction
            validates `X` against them.
        X: An array or a data frame of shape (n_samples, n_features).
        schema: For prediction, the model's columns and their types. None means training, in which
            the types are inferred.
        parsers: For prediction, the text formats that were inferred in training.
        is_private: Whether training is differentially private. If so, a column whose type or unit
            depends on a single row is an error.
    """
    X = _validate_features(X, estimator)
    validate_data(estimator, X, reset=schema is None, skip_check_array=True)
    row_count, column_count = X.shape
    # The limit on rows applies only to training.
    check_table_size("X", 0 if schema else row_count, column_count)
    raw_names = getattr(estimator, "feature_names_in_", _make_default_column_names(column_count))
    column_names = make_unique_column_names(list(raw_names))
    if schema:
        return _convert_with_schema(X, column_names, schema, parsers or {})
    columns = [
        _infer_column(name, series, is_private)
        for name, series in zip(column_names, _extract_series(X), strict=True)
    ]
    for note in describe_suspected_markers(columns, "replace it with NaN"):
        emit_warning(note)
    return Table(tuple(map(detect_boolean_spellings, columns)), row_count)


def convert_to_table_by_name(X: Any, schema: Schema, parsers: Parsers | None = None) -> Table:
    """Return the columns of `schema` from `X`, which may have them in any order, among others.

    Text is parsed with `parsers`. An array's columns are named x1, x2 and so on.
    """
    X = _validate_features(X, None)
    if _is_arrow_table(X):  # Its `columns` are the arrays, and not their names.
        raw_names = X.column_names
    else:
        raw_names = getattr(X, "columns", _make_default_column_names(X.shape[1]))
    column_names = make_unique_column_names([str(name) for name in raw_names])
    available_names = set(map(normalise_name, column_names))
    absent_names = [name for name in schema.columns if normalise_name(name) not in available_names]
    if absent_names:
        raise ValueError(
            f"X lacks columns that the model needs: {format_names(absent_names)}. "
            "Pass a data frame with those columns."
        )
    return _convert_with_schema(X, column_names, schema, parsers or {})


def _validate_features(X: Any, estimator: BaseEstimator | None) -> Any:
    """Return a data frame `X` unchanged, or any other `X` as a 2-D array. It must not be empty."""
    if not hasattr(X, "columns"):
        if isinstance(X, list | tuple) and np.asarray(X).dtype.kind in "US":
            # A string dtype would convert the numbers and missing values to text.
            X = np.array(X, object)
        X = check_array(X, dtype=None, ensure_all_finite=False, estimator=estimator)  # pyright: ignore[reportArgumentType]
    if not all(X.shape):
        raise ValueError(f"X has shape {X.shape}, but needs at least 1 sample and 1 feature.")
    return X


def _is_arrow_table(X: Any) -> bool:
    # Test the class, because a pandas frame exposes each of its columns as an attribute.
    return hasattr(type(X), "column_names")


def _make_default_column_names(column_count: int) -> list[str]:
    return [f"x{index + 1}" for index in range(column_count)]


def _extract_series(X: Any) -> Sequence[Any]:
    """Return each column of `X` as a one-dimensional array or series, in order."""
    if _is_arrow_table(X):
        return X.columns
    if not hasattr(X, "iloc"):  # A NumPy array or a Polars frame.
        return [X[:, index] for index in range(X.shape[1])]
    # Indexing many pandas columns one by one is slow, so numeric ones are extracted as a block.
    block_mask = np.array([type(dtype) in _BLOCK_DTYPES for dtype in X.dtypes])
    block_columns = iter(X.iloc[:, block_mask].to_numpy(float).T)
    other_columns = (series for _, series in X.iloc[:, ~block_mask].items())
    return [next(block_columns if is_in_block else other_columns) for is_in_block in block_mask]


def _infer_column(name: str, series: Any, is_private: bool) -> Column:
    """Convert `series` to a training column, whose type follows from its dtype or its text."""
    dtype = series.dtype if hasattr(series, "dtype") else series.type
    is_categorical = str(dtype).lower().startswith(_CATEGORICAL_DTYPE_PREFIXES)
    declared_type: ColumnType | None = "category" if is_categorical else None
    converted = _convert_series(name, series, declared_type)
    if not isinstance(converted, Column):
        return _infer_text_column(name, converted, declared_type, is_private)
    return cast_column(converted, declared_type) if declared_type else converted


def _infer_text_column(
    name: str, texts: list[str], declared_type: ColumnType | None, is_private: bool
) -> Column:
    """Parse `texts` as a training column, inferring its type if `declared_type` is None."""
    inferrer = TypeInferrer(
        "X", name, MissingValues(), emit_parser_warning, column_type=declared_type
    )
    cells = trim_whitespace(make_string_array(texts))
    row_numbers = np.arange(len(texts)) + 1
    try:
        column = inferrer.infer_column(*factorise_cells(cells), row_numbers)
        # An empty column is reported to the peers as numeric with no unit. Any other type that is
        # inferred from a single cell would therefore reveal that this row exists.
        is_unitless_number = column.column_type == "number" and not column.parser.unit
        has_one_value = column.present_mask.sum() == 1
        if is_private and not declared_type and not is_unitless_number and has_one_value:
            raise inferrer.make_ambiguity_error(column.column_type, "empty")
    except AmbiguousFormatError as error:
        raise ValueError(
            f"{error.description}. Give it a numeric, datetime or category dtype."
        ) from None
    return column


def _convert_with_schema(
    X: Any, column_names: list[str], schema: Schema, parsers: Parsers
) -> Table:
    """Return the columns of `schema`, with its types, from `X`, whose names are `column_names`."""
    series_by_name = dict(zip(map(normalise_name, column_names), _extract_series(X), strict=True))
    missing_values = MissingValues(schema.missing_markers)
    columns = []
    for name, column_type in schema.columns.items():
        normalised_name = normalise_name(name)
        default_parser = Parser(DECIMAL_POINT if column_type == "number" else None)
        parser = parsers.get(normalised_name) or default_parser
        converted = _convert_series(name, series_by_name[normalised_name], column_type)
        if isinstance(converted, Column):
            column = _cast_to_schema_type(converted, schema, missing_values)
        elif column_type == "category" and not parser.answers:
            column = _encode_categories(name, converted, missing_values)
        else:
            parser = replace(parser, unit=schema.units.get(name, parser.unit))
            column = _parse_text_column(name, converted, column_type, parser, missing_values)
        columns.append(column)
    return Table(tuple(columns), X.shape[0])


def _cast_to_schema_type(column: Column, schema: Schema, missing_values: MissingValues) -> Column:
    """Cast a numeric or date `column` to its type in `schema`, with missing markers as NaN."""
    expected_type = schema.columns[column.name]
    if expected_type not in ("category", column.column_type) and column.present_mask.any():
        raise ValueError(
            f"Column {column.name!r} of X has type {column.column_type}, "
            f"but had type {expected_type} in training."
        )
    if schema.missing_markers and column.column_type == "number":
        values = missing_values.replace_markers_with_nan(column.values.copy())
        column = replace(column, values=values)
    return cast_column(column, expected_type)


def _encode_categories(name: str, texts: list[str], missing_values: MissingValues) -> Column:
    """Return `texts` as a categorical column. Each distinct text is trimmed only once."""
    code_by_text = {text: code for code, text in enumerate(dict.fromkeys(texts))}
    codes = np.fromiter(map(code_by_text.__getitem__, texts), np.int32, len(texts))
    levels = trim_whitespace(make_string_array(list(code_by_text))).to_pylist()
    return build_category_column(name, levels, codes, missing_values)


def _parse_text_column(
    name: str,
    texts: list[str],
    column_type: ColumnType,
    parser: Parser,
    missing_values: MissingValues,
) -> Column:
    """Parse `texts` as `column_type` with `parser`, and warn about cells that do not parse."""
    cells = make_string_array(texts)
    reader = ColumnReader("X", name, column_type, parser, missing_values, lambda: [cells])
    row_numbers = np.arange(len(texts)) + 1
    column = reader.read_column(cells, row_numbers)
    if reader.coerced_cells:
        reader.report_coercions(emit_parser_warning)
    return column


def _convert_series(name: str, series: Any, column_type: ColumnType | None) -> Column | list[str]:
    """Return a numeric or temporal `series` as a `Column`, and any other as its cells' text.

    Dates become days since 1970-01-01, and durations become days. Booleans become numbers only if
    `column_type` is "number".
    """
    if hasattr(getattr(series, "type", None), "index_type"):
        # Decode an Arrow dictionary array first. Converting it directly turns nulls into values.
        series = series.cast(series.type.value_type)
    values = np.asarray(series)
    if values.dtype.kind == "O" and set(map(type, values)) <= _NUMERIC_ELEMENT_TYPES:
        values = values.astype(float)
    dtype_kind = values.dtype.kind
    if dtype_kind == "c":
        raise ValueError(f"Complex data not supported, as in column {name!r}.")
    one_day = np.timedelta64(1, "D")
    if dtype_kind == "M":  # datetime64
        column = Column(name, "date", (values - np.datetime64(0, "D")) / one_day)
    elif dtype_kind == "m":  # timedelta64
        column = Column(name, "number", values / one_day)
    elif dtype_kind in "iuf" or (dtype_kind == "b" and column_type == "number"):
        numbers = np.ascontiguousarray(values, float)
        column = Column(name, "number", numbers, parser=Parser(DECIMAL_POINT))
    else:
        return [
            value if type(value) is str else _convert_to_text(value) for value in values.tolist()
        ]
    if np.isinf(column.values).any():
        raise ValueError(f"Column {name!r} of X contains infinity. Use NaN for a missing value.")
    return column


def _convert_to_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value)
