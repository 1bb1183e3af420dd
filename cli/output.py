"""Command output: CSV to stdout or to a file, and run summaries as text or JSON."""

import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from ..core.errors import InputError, RunFailed, format_settings_as_flags
from ..core.files import OWNER_ONLY_FILE_MODE, open_atomic_writer
from .terminal import escape_control_characters, log_message, print_result, print_tables

if TYPE_CHECKING:
    from ..reporting.result import RunSummary


class _StdoutWriter:
    """A binary writer to stdout: UTF-8 in any locale, with control characters escaped on a TTY."""

    def __init__(self) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="\n")

    def write(self, data: bytes) -> None:
        """Write the UTF-8 text in `data` to stdout."""
        text = data.decode()
        if sys.stdout.isatty():
            text = escape_control_characters(text)
        sys.stdout.write(text)


@contextmanager
def open_csv_output(output_path: Path | None, input_paths: Sequence[Path]) -> Iterator[BinaryIO]:
    """Yield a binary writer for a command's CSV output.

    Args:
        output_path: The destination, or None for stdout. A regular file is replaced atomically
            when the block succeeds, and is readable only by its owner.
        input_paths: Files that must not be overwritten. For a model directory, these are the model
            files in it.

    Raises:
        InputError: If `output_path` is a directory or one of the inputs.
    """
    if output_path is None:
        try:
            yield cast(BinaryIO, _StdoutWriter())
            sys.stdout.flush()
        except BrokenPipeError:
            # The reader has exited, as `head` does. Without this, the flush at exit fails again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return

    _validate_output_path(output_path, input_paths)
    if output_path.exists() and not output_path.is_file():
        # A pipe or a device cannot be replaced atomically.
        with output_path.open("wb") as output_file:
            yield output_file
    else:
        with open_atomic_writer(output_path.resolve(), OWNER_ONLY_FILE_MODE) as output_file:
            yield output_file


def _validate_output_path(output_path: Path, input_paths: Sequence[Path]) -> None:
    """Raise InputError if `output_path` is a directory, an input file or an input model file."""
    from ..models.model import MODEL_FILE_NAME, SITE_MODEL_FILE_NAME

    if output_path.is_dir():
        raise InputError(
            f"{output_path} is a directory. Name a file, such as {output_path / 'predictions.csv'}."
        )
    if not output_path.exists():
        return
    for input_path in input_paths:
        for path in (input_path, input_path / MODEL_FILE_NAME, input_path / SITE_MODEL_FILE_NAME):
            if path.exists() and output_path.samefile(path):
                raise InputError(f"{output_path} is one of the inputs. Give --out another name.")


def print_summary(summary: RunSummary, as_json: bool = False) -> None:
    """Print a run's `summary` to stdout, as JSON if `as_json`, and its notes to stderr."""
    from ..reporting.text import format_privacy_notice

    if as_json:
        print(json.dumps(summary))
        if summary["disclosure"] == "guarded" and not summary["protected"]:
            log_message(format_privacy_notice(summary))
    else:
        _print_summary_as_text(summary)
    for note in summary["notes"]:
        log_message(f"Note: {note}")


def _print_summary_as_text(summary: RunSummary) -> None:
    from ..reporting import text

    print_result(text.format_headline(summary))
    print_tables(text.build_summary_tables(summary))
    _print_if_not_empty(text.format_comparison_result(summary))
    _print_if_not_empty(text.format_matched_id_count(summary))
    print_tables([text.build_contribution_table(summary)])
    _print_if_not_empty(text.format_centralised_gap(summary))
    _print_if_not_empty(text.format_privacy_notice(summary))


def _print_if_not_empty(sentence: str | None) -> None:
    if sentence:
        print_result(sentence)


@contextmanager
def report_failures_as_json(as_json: bool) -> Iterator[None]:
    """If `as_json`, print the outcome and message of a RunFailed as JSON before it propagates."""
    try:
        yield
    except RunFailed as error:
        if as_json:
            message = format_settings_as_flags(str(error))
            print(json.dumps({"outcome": error.outcome, "error": message}))
        raise
