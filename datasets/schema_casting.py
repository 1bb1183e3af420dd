"""Casting a dataset to the columns and column types of a model's schema."""

from dataclasses import replace

from .casting import cast_column
from .dataset import Dataset
from .schema import Schema
from .table import Table


def cast_to_schema(dataset: Dataset, schema: Schema) -> Dataset:
    """Return `dataset` with only the feature columns of `schema`, in its order and types.

    `dataset` must contain every column of `schema`. Its target and IDs are unchanged.
    """
    columns = tuple(
        cast_column(dataset.features[name], column_type)
        for name, column_type in schema.columns.items()
    )
    return replace(dataset, features=Table(columns, dataset.row_count))
