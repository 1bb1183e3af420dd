"""Terminal output: messages, tables and progress bars.

Text may come from users' files, so control characters are escaped and Rich markup is disabled.
"""

import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from ..core.errors import format_settings_as_flags

# The maximum width of a table, in characters, when stdout is a file or a pipe.
NON_TTY_TABLE_WIDTH = 400
# Rich stops the elapsed time of a task that reaches 1, and a later stage may follow.
MAX_PROGRESS_FRACTION = 0.99


def configure_stream_encoding() -> None:
    """Set stdout and stderr to UTF-8 if they are redirected.

    A terminal keeps its encoding, and characters outside it are printed as backslash escapes.
    """
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def escape_control_characters(text: str) -> str:
    """Return `text` with each unprintable character, except newline, as a backslash escape."""
    return "".join(
        character if character.isprintable() or character == "\n" else repr(character)[1:-1]
        for character in text
    )


def log_message(text: str) -> None:
    """Print `text` to stderr, with backquoted option names converted to command line flags."""
    print(escape_control_characters(format_settings_as_flags(text)), file=sys.stderr, flush=True)


def print_result(text: str) -> None:
    """Print `text`, which is part of a command's result, to stdout."""
    print(escape_control_characters(text))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `rows` to stdout under the column names in `header`, wrapping long cells."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*map(escape_control_characters, header), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    for column in table.columns:
        column.overflow = "fold"
    width = None if sys.stdout.isatty() else NON_TTY_TABLE_WIDTH
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def print_tables(tables: Iterable[Sequence[Sequence[str]]]) -> None:
    """Print each of `tables`, whose first row is its header. Empty tables are skipped."""
    for table in tables:
        if table:
            header, *rows = table
            print_table(header, rows)


@contextmanager
def open_progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yield a callback that shows a stage's name and the completed fraction (0 to 1) on stderr.

    If stderr is not a terminal, the callback logs one line for each new stage instead of a bar.
    """
    if not sys.stderr.isatty():
        logged_stages: set[str] = set()

        def log_stage(stage: str, _completed_fraction: float) -> None:
            if stage not in logged_stages:
                logged_stages.add(stage)
                log_message(f"{stage}...")

        yield log_stage
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress_bar:
        task_id = progress_bar.add_task("", total=1)

        def update_bar(stage: str, completed_fraction: float) -> None:
            progress_bar.update(
                task_id,
                description=escape_control_characters(stage),
                completed=min(completed_fraction, MAX_PROGRESS_FRACTION),
            )

        yield update_bar
