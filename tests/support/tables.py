"""Helpers that write test tables to files and convert columns to Python values."""

import csv
import io

import numpy as np

from peerfit.datasets.dataset import ReadOptions
from peerfit.datasets.io.reader import read_dataset


def format_csv(rows, **dialect):
    """Return `rows` as CSV text. `dialect` has the formatting arguments of `csv.writer`."""
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return buffer.getvalue()


def write_data_file(directory, content, name="data.csv"):
    """Write `content` (bytes, text or a list of rows) to `directory / name`; return that path."""
    if isinstance(content, list):
        content = format_csv(content)
    if isinstance(content, str):
        content = content.encode()
    path = directory / name
    path.write_bytes(content)
    return path


def write_and_read_dataset(directory, content, target=None, name="data.csv", **read_options):
    """Write `content` to `directory / name`, and read it with `target` and `read_options`."""
    path = write_data_file(directory, content, name)
    return read_dataset(path, ReadOptions(target, **read_options))


def get_column_values(column):
    """Return the values of `column` as a list of floats or strings, with None where missing."""
    if column.is_dictionary_encoded:
        return [None if code < 0 else column.levels[code] for code in column.values]
    return [None if np.isnan(value) else value for value in column.values.tolist()]


def make_clinic_rows(row_count=120, seed=0):
    """Return a header and `row_count` mixed-type rows. `dose` and `ward` determine `outcome`."""
    rng = np.random.default_rng(seed)
    rows = [["patient", "dose", "ward", "seen", "outcome"]]
    for index in range(row_count):
        dose = round(rng.uniform(0, 10), 2)
        ward = str(rng.choice(["East", "Süd", "West"]))
        visit_date = str(np.datetime64("2024-01-01") + np.timedelta64(rng.integers(300), "D"))
        ward_effect = 4 if ward == "Süd" else 0
        outcome = "Well" if dose + ward_effect > 6 else "ill"
        rows.append([f"{index:03}", dose, ward, visit_date, outcome])
    return rows
