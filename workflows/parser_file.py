"""`parsers.json`: the cell formats of a site's columns, which are not part of the shared model."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter

from ..core.errors import InputError
from ..datasets.dataset import Dataset
from ..datasets.table import Parser
from ..datasets.text import normalise_name

PARSERS_FILE_NAME = "parsers.json"
FORMAT_VERSION = 1


def get_column_parsers(dataset: Dataset) -> dict[str, Parser]:
    """Return the parser of each feature and of the target of `dataset`, by normalised name."""
    columns = list(dataset.features.columns)
    if dataset.target:
        columns.append(dataset.target)
    return {normalise_name(column.name): column.parser for column in columns}


def serialise_parsers(parsers: Mapping[str, Parser]) -> bytes:
    """Return `parsers`, the cell formats by normalised column name, as `parsers.json` content."""
    columns = {name: asdict(parser) for name, parser in parsers.items()}
    document = {"format": "peerfit parsers", "version": FORMAT_VERSION, "columns": columns}
    return json.dumps(document, indent=1).encode()


def load_parsers(directory: Path) -> dict[str, Parser]:
    """Return the parsers saved in `directory`, or an empty dict if it has no `parsers.json`.

    `directory` is a run directory, or the path of the model file in it.
    """
    path = (directory.parent if directory.is_file() else directory) / PARSERS_FILE_NAME
    if not path.is_file():
        return {}
    try:
        document = json.loads(path.read_bytes())
        version = document["version"]
        if version <= FORMAT_VERSION:
            return TypeAdapter(dict[str, Parser]).validate_python(document["columns"])
    except ValueError, LookupError, TypeError:
        raise InputError(
            f"{path} is damaged. Restore it, or delete it to infer the formats again."
        ) from None
    raise InputError(f"{path} has format version {version}. Upgrade peerfit to open it.")
