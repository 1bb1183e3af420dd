"""Reading and formatting of versioned TOML files: federation files and identity cards."""

import textwrap
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from ..core.errors import InputError

MAX_TOML_BYTES = 16 * 2**20
COMMENT_LINE_WIDTH = 100


@contextmanager
def open_versioned_toml(
    path: Path, file_description: str, max_version: int
) -> Iterator[dict[str, Any]]:
    """Parse a TOML file, check its `version` key, and yield its other values.

    An `InputError` raised in the `with` block is raised again with `path` as a prefix.

    Args:
        path: The file to read.
        file_description: The type of file, for error messages, such as "federation file".
        max_version: The latest format version that this release can read.
    """
    with path.open("rb") as file:
        content = file.read(MAX_TOML_BYTES + 1)
    if len(content) > MAX_TOML_BYTES:
        raise InputError(
            f"{path} is not a {file_description}: it has over {MAX_TOML_BYTES:,} bytes."
        )
    try:
        values = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text. If it is a {file_description}, save it as UTF-8."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a valid {file_description}: {error}.") from None

    version = values.pop("version", None)
    if not isinstance(version, int):
        raise InputError(
            f"{path} is not a {file_description}: it has no line such as version = {max_version}."
        )
    if not 1 <= version <= max_version:
        raise InputError(f"{path} has format version {version!r}. Upgrade peerfit to open it.")
    try:
        yield values
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def format_commented_toml(comment: str, values: dict[str, Any]) -> str:
    """Return `values` as TOML, below `comment`. The comment is not escaped: pass no user input."""
    comment_lines = textwrap.wrap(
        comment, COMMENT_LINE_WIDTH, initial_indent="# ", subsequent_indent="# "
    )
    return "\n".join([*comment_lines, tomli_w.dumps(values)])
