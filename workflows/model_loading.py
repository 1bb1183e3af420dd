"""Loading a saved model together with a reader for its input files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..datasets.io.batch_reader import SchemaReader
from ..models.model import Model
from .parser_file import load_parsers


def load_model_and_reader(
    directory: Path,
    use_shared_model: bool = False,
    id_column: str | None = None,
    missing_markers: Sequence[str] | None = None,
    sheet_name: str | None = None,
) -> tuple[Model, SchemaReader]:
    """Return a saved model, and a reader that parses files as its training data was parsed.

    Raises InputError if the model is one peer's part of a column split's model, and cannot predict
    without the other peers' parts.

    Args:
        directory: A run directory, or the path of a model file.
        use_shared_model: Whether to load the federation's model even if a personalised one exists.
        id_column: Overrides the schema's ID column. Input files must then contain it.
        missing_markers: Additional strings that denote a missing value.
        sheet_name: The sheet to read from workbooks.
    """
    model = Model.load(directory, use_shared_model)
    model.predictor.require_standalone()
    schema = replace(
        model.schema,
        id_column=id_column or model.schema.id_column,
        missing_markers=(*model.schema.missing_markers, *(missing_markers or ())),
    )
    reader = SchemaReader(schema, load_parsers(directory), sheet_name, require_id=bool(id_column))
    return replace(model, schema=schema), reader
