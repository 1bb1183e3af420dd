"""The papers' datasets, which are generated, bundled, or read from the user's data directory."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import InputError
from ...datasets.builtin import load_wdbc, make_sinc, make_two_moons
from ...datasets.dataset import Dataset, ReadOptions
from ...datasets.io.reader import read_dataset

BUILTIN_LOADERS: dict[str, Callable[[], Dataset]] = {
    "sinc": make_sinc,
    "two_moons": make_two_moons,
    "wdbc": load_wdbc,
}


@dataclass(frozen=True)
class DatasetSpec:
    """A dataset that one of the papers uses.

    Attributes:
        title: The name in plots and tables.
        file_stem: A key of `BUILTIN_LOADERS`, or the file name without `.csv` or `.csv.gz`.
        labelled_fraction: The fraction of training rows that keep their label.
        is_regression: Whether the target is numeric.
    """

    title: str
    file_stem: str
    labelled_fraction: float
    is_regression: bool = False

    def load_dataset(self, data_directory: Path | None) -> Dataset | None:
        """Return the built-in dataset, or read its file from any depth under `data_directory`.

        Returns None if there is no such file. Raises `InputError` if a row has no target.
        """
        if self.file_stem in BUILTIN_LOADERS:
            return BUILTIN_LOADERS[self.file_stem]()
        path = self._find_file(data_directory) if data_directory else None
        if path is None:
            return None
        dataset = read_dataset(path, ReadOptions("target"))
        if not dataset.labelled_mask.all():
            raise InputError(
                f"{path} has missing values in column 'target'. Evaluation requires a label in "
                "every row."
            )
        return dataset

    def _find_file(self, data_directory: Path) -> Path | None:
        for suffix in (".csv.gz", ".csv"):
            if paths := list(data_directory.rglob(self.file_stem + suffix)):
                return min(paths)
        return None


# Xie, Liu, Dai and Rong (2020), Tables 1 and 3.
HORIZONTAL_DATASETS = (
    DatasetSpec("SinC", "sinc", 400 / 4000, is_regression=True),
    DatasetSpec("2-Moon", "two_moons", 32 / 800),
    DatasetSpec("Concrete", "concrete", 410 / 1030, is_regression=True),
    DatasetSpec("WDBC", "wdbc", 56 / 569),
)
VERTICAL_DATASETS = (
    DatasetSpec("g241c", "g241c", 150 / 1500),
    DatasetSpec("BCI", "bci", 40 / 400),
    DatasetSpec("Ozone", "ozone", 180 / 1847),
    DatasetSpec("WDBC", "wdbc", 56 / 569),
)

# Li and Ai (2024) do not state how many rows are labelled.
SCN_LABELLED_FRACTION = 0.2
SCN_DATASETS = (
    DatasetSpec("Hill-Valley", "hill_valley", SCN_LABELLED_FRACTION),
    DatasetSpec("Cancer", "cancer", SCN_LABELLED_FRACTION),
    DatasetSpec("Vehicle", "vehicle", SCN_LABELLED_FRACTION),
)
SCN_FALLBACK_DATASET = DatasetSpec("WDBC (stand-in)", "wdbc", SCN_LABELLED_FRACTION)
