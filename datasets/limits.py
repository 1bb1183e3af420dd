"""Size limits on training data. Prediction accepts any number of rows."""

from ..core.errors import InputError

MAX_ROWS = 10_000_000
MAX_COLUMNS = 5_000
MAX_CELLS = 500_000_000
MAX_CLASSES = 1_000


def get_max_row_count(column_count: int) -> int:
    """Return the row limit for a table with `column_count` columns."""
    return min(MAX_ROWS, MAX_CELLS // max(column_count, 1))


def check_table_size(source: str, row_count: int, column_count: int) -> None:
    """Raise InputError, naming `source`, if `row_count` or `column_count` exceeds its limit."""
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{source} has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Keep the columns that matter most."
        )
    max_row_count = get_max_row_count(column_count)
    if row_count > max_row_count:
        raise InputError(
            f"{source} has more than {max_row_count:,} rows, the limit for {column_count:,} "
            "columns. Keep the labelled rows and a sample of the others."
        )


def check_class_count(target_name: str, class_count: int) -> None:
    """Raise InputError, naming the column `target_name`, if `class_count` exceeds the limit."""
    if class_count > MAX_CLASSES:
        raise InputError(
            f"The target {target_name!r} has {class_count:,} classes, and the limit is "
            f"{MAX_CLASSES:,}. Check `target` and `task`, or merge the rare classes."
        )
