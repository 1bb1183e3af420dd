"""The schema of a model: its input columns and its target."""

from dataclasses import dataclass, field
from typing import Literal

from ..core.serialisation import Serialisable
from .table import ColumnType

type Task = Literal["classification", "regression"]


@dataclass(frozen=True)
class Schema(Serialisable, tag="schema"):
    """A model's inputs and target, with the options needed to read new files like training files.

    Attributes:
        columns: Maps each feature's name to `number`, `date` or `category`.
        target: The name of the target column.
        classes: The class names. Empty for a regression.
        id_column: The name of the ID column, if there is one.
        missing_markers: The user's additional missing value markers.
        has_header: Whether the first row of a file holds the column names.
        units: Maps a column's name to the unit of its values, for the columns that have one.
    """

    columns: dict[str, ColumnType]
    target: str
    classes: tuple[str, ...] = ()
    id_column: str | None = field(default=None, metadata={"stored_name": "id"})
    missing_markers: tuple[str, ...] = field(default=(), metadata={"stored_name": "missing"})
    has_header: bool = field(default=True, metadata={"stored_name": "header"})
    units: dict[str, str] = field(default_factory=dict)

    @property
    def numeric_columns(self) -> tuple[str, ...]:
        """The names of the number and date columns."""
        return tuple(name for name in self.columns if self.columns[name] != "category")

    @property
    def categorical_columns(self) -> tuple[str, ...]:
        """The names of the categorical columns."""
        return tuple(name for name in self.columns if self.columns[name] == "category")
