"""Reader for Parquet files. Numeric columns stay numeric, and other types become text."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.errors import InputError
from .arrow import (
    CellArray,
    RowBatch,
    cast_to_text,
    is_text,
    make_numeric_array,
    make_string_array,
    pc,
    to_floats,
)
from .raw_table import BATCH_CELL_COUNT, RawTable, wrap_read_errors

# A longer dictionary value is replaced with a prefix and a hash before it is copied to its rows.
_MAX_DICTIONARY_VALUE_LENGTH = 256
_ABBREVIATION_PREFIX_LENGTH = 40
_ABBREVIATION_HASH_LENGTH = 16
# A file is rejected if its uncompressed text exceeds this size and this multiple of the file size.
_MAX_UNCOMPRESSED_BYTES = 2**29
_MAX_COMPRESSION_RATIO = 100
_READ_BUFFER_BYTES = 2**16
_MIN_BATCH_SIZE = 2048
# Delta-encoded strings can expand to any length, so fewer rows of them are read at a time.
_DELTA_ENCODED_BATCH_SIZE = 1024


def open_parquet(path: Path) -> RawTable:
    """Return the table in the Parquet file at `path`, without its nested columns."""
    from pyarrow.parquet import ParquetFile

    with (
        wrap_read_errors(path, "Parquet", pa.ArrowException, OSError, ValueError),
        ParquetFile(path) as file,
    ):
        schema = file.schema_arrow
        metadata = file.metadata
        pandas_columns = (schema.pandas_metadata or {}).get("columns", ())
    flat_fields = [field for field in schema if not pa.types.is_nested(field.type)]
    names = [field.name for field in flat_fields]
    if not names:
        raise InputError(f"{path} has no column of numbers, dates or text.")
    string_chunks = list(_iter_string_chunks(metadata, names))
    _check_uncompressed_size(path, string_chunks)

    dictionary_names = {
        chunk.path_in_schema for chunk in string_chunks if chunk.has_dictionary_page
    }
    if any("DELTA_BYTE_ARRAY" in chunk.encodings for chunk in string_chunks):
        batch_size = _DELTA_ENCODED_BATCH_SIZE
    else:
        batch_size = max(BATCH_CELL_COUNT // len(names), _MIN_BATCH_SIZE)
    categorical_names = {
        column.get("name")
        for column in pandas_columns
        if column.get("pandas_type") == "categorical"
    }
    table = RawTable(
        str(path),
        names,
        read_raw_batches=lambda: _read_batches(path, dictionary_names, batch_size),
        count_rows=lambda _: metadata.num_rows,
        categorical_indices=[
            index
            for index, field in enumerate(flat_fields)
            if pa.types.is_dictionary(field.type) or field.name in categorical_names
        ],
    )
    for name in schema.names:
        if name not in names:
            table.add_note(f"column {name!r} contains lists or records, and was left out.")
    return table


def _iter_string_chunks(metadata: Any, column_names: Collection[str]) -> Iterator[Any]:
    """Yield the metadata of each string or binary column chunk that belongs to `column_names`."""
    for group_index in range(metadata.num_row_groups):
        row_group = metadata.row_group(group_index)
        for column_index in range(row_group.num_columns):
            chunk = row_group.column(column_index)
            if chunk.physical_type == "BYTE_ARRAY" and chunk.path_in_schema in column_names:
                yield chunk


def _check_uncompressed_size(path: Path, string_chunks: Sequence[Any]) -> None:
    """Raise `InputError` if `string_chunks` would decompress to an excessive size."""
    byte_count = sum(chunk.total_uncompressed_size for chunk in string_chunks)
    if byte_count > max(_MAX_UNCOMPRESSED_BYTES, _MAX_COMPRESSION_RATIO * path.stat().st_size):
        largest_chunk = max(string_chunks, key=lambda chunk: chunk.total_uncompressed_size)
        raise InputError(
            f"{path} decompresses to {byte_count:,} bytes of text. "
            f"Save it without {largest_chunk.path_in_schema!r}."
        )


def _read_batches(
    path: Path, dictionary_names: Collection[str], batch_size: int
) -> Iterator[RowBatch]:
    """Yield batches of `batch_size` rows. Arrow reads `dictionary_names` as dictionary arrays."""
    from pyarrow.parquet import ParquetFile

    first_row_number = 1
    with (
        wrap_read_errors(path, "Parquet", pa.ArrowException, OSError),
        ParquetFile(
            path,
            read_dictionary=list(dictionary_names),
            coerce_int96_timestamp_unit="us",
            buffer_size=_READ_BUFFER_BYTES,
            pre_buffer=False,
        ) as file,
    ):
        for record_batch in file.iter_batches(batch_size, use_threads=False):
            columns = [
                _convert_to_cells(array)
                for array in record_batch.columns
                if not pa.types.is_nested(array.type)
            ]
            yield RowBatch(columns, np.arange(len(record_batch)) + first_row_number)
            first_row_number += len(record_batch)


def _convert_to_cells(array: Any) -> CellArray:
    """Convert an Arrow `array` of any flat type to numbers or strings. Durations become days."""
    data_type = array.type
    if data_type == pa.uuid():
        return make_string_array([str(value or "") for value in array.to_pylist()])
    if isinstance(data_type, pa.BaseExtensionType):
        return _convert_to_cells(array.storage)
    if pa.types.is_dictionary(data_type):
        dictionary = _abbreviate_long_values(_convert_to_cells(array.dictionary))
        cells = dictionary.take(array.indices)
        return cast_to_text(cells) if is_text(cells) else cells
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type):
        return array
    if pa.types.is_decimal(data_type) and data_type.scale:
        return array.cast(pa.string()).cast(pa.float64())
    if pa.types.is_duration(data_type):
        ticks_per_day = np.timedelta64(1, "D") / np.timedelta64(1, data_type.unit)
        return make_numeric_array(to_floats(array.cast(pa.int64())) / ticks_per_day)
    if pa.types.is_timestamp(data_type):
        array = array.cast(pa.timestamp("us"), safe=False)
    try:
        return cast_to_text(array)
    except pa.ArrowInvalid:  # Binary values that are not valid UTF-8.
        return make_string_array([(value or b"").hex() for value in array.to_pylist()])


def _abbreviate_long_values(cells: CellArray) -> CellArray:
    if not is_text(cells):
        return cells
    max_byte_count = pc.max(pc.binary_length(cells)).as_py() or 0
    if max_byte_count <= _MAX_DICTIONARY_VALUE_LENGTH:
        return cells
    return make_string_array([_abbreviate_text(text) for text in cells.to_pylist()])


def _abbreviate_text(text: str) -> str:
    """Replace a long `text` with its prefix and a hash, which keeps distinct texts distinct."""
    if len(text) <= _MAX_DICTIONARY_VALUE_LENGTH:
        return text
    digest = hashlib.sha256(text.encode()).hexdigest()
    return f"{text[:_ABBREVIATION_PREFIX_LENGTH]}... {digest[:_ABBREVIATION_HASH_LENGTH]}"
