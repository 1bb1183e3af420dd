"""Detecting distribution shift between a site's rows and a model's training data.

The checks run locally: they send nothing, and spend no privacy budget.
"""

from collections import Counter, defaultdict

import numpy as np

from ..core.errors import format_names
from ..datasets.dataset import Dataset
from ..datasets.schema_casting import cast_to_schema
from ..models.model import Model

# With no drift, a column's quantile ranks in the training distribution are uniform on [0, 1].
UNIFORM_RANK_MEAN = 0.5
UNIFORM_RANK_STD = 12**-0.5
# Drift is reported if the mean rank shifts by more than this plus `RANK_SHIFT_Z_THRESHOLD` standard
# errors. About three in four values are then on one side of a random training value.
MEAN_RANK_SHIFT_THRESHOLD = 0.2
RANK_SHIFT_Z_THRESHOLD = 2
MAX_EXAMPLE_COUNT = 3
# Larger batches are subsampled to compute ranks.
MAX_RANKED_ROW_COUNT = 5000
# Absent categories are reported only if a site has this many rows for each of the model's
# categories. With fewer rows, half of the categories could be absent by chance.
MIN_ROWS_PER_CATEGORY = 20


class DriftDetector:
    """Accumulates unknown categories and numeric ranks over batches of input to `model`.

    Every attribute except `predictor` is keyed by column name.
    """

    def __init__(self, model: Model) -> None:
        self.predictor = model.predictor
        self.unknown_category_counts = Counter[str]()
        # The inner dictionaries are ordered sets.
        self.unknown_category_examples: dict[str, dict[str, None]] = defaultdict(dict)
        self.rank_counts = Counter[str]()
        self.rank_sums: dict[str, float] = defaultdict(float)

    def observe_batch(self, batch: Dataset) -> None:
        """Add the rows of `batch`, which must have the model's schema, to the statistics."""
        for name, unknown_mask in self.predictor.find_unknown_categories(batch.features).items():
            column = batch.features[name]
            self.unknown_category_counts[name] += int(np.count_nonzero(unknown_mask))
            examples = self.unknown_category_examples[name]
            unknown_codes = np.unique(column.values[unknown_mask])
            for code in unknown_codes[: MAX_EXAMPLE_COUNT - len(examples)]:
                examples[column.levels[code]] = None

        sample = batch.sample_rows(MAX_RANKED_ROW_COUNT)
        for name, ranks in self.predictor.compute_ranks(sample.features).items():
            self.rank_counts[name] += int(np.count_nonzero(~np.isnan(ranks)))
            self.rank_sums[name] += float(np.nansum(ranks))

    def describe_drift(self) -> list[str]:
        """Return a note for each column with shifted numbers or with any unknown category."""
        notes = self.describe_numeric_drift()
        for name, row_count in self.unknown_category_counts.items():
            if not row_count:
                continue
            noun = "row" if row_count == 1 else "rows"
            examples = format_names(list(self.unknown_category_examples[name]))
            notes.append(
                f"in {row_count:,} {noun}, column {name!r} has a category that was unseen or rare "
                f"in training, such as {examples}."
            )
        return notes

    def describe_numeric_drift(self) -> list[str]:
        """Return a note for each numeric column whose mean rank has shifted significantly."""
        notes = []
        for name, rank_count in self.rank_counts.items():
            if not rank_count:
                continue
            shift = self.rank_sums[name] / rank_count - UNIFORM_RANK_MEAN
            standard_error = UNIFORM_RANK_STD / rank_count**0.5
            if abs(shift) > MEAN_RANK_SHIFT_THRESHOLD + RANK_SHIFT_Z_THRESHOLD * standard_error:
                direction = "above" if shift > 0 else "below"
                notes.append(
                    f"column {name!r} lies far {direction} the federation's values. "
                    "Check its unit and its codes."
                )
        return notes


def check_column_drift(model: Model, dataset: Dataset) -> list[str]:
    """Return notes on the columns of a site's training `dataset` that differ from the federation's.

    The federation's distribution is read from the shared `model`. There are no notes if `dataset`
    lacks one of the model's columns.
    """
    if any(name not in dataset.features for name in model.schema.columns):
        return []
    sample = cast_to_schema(dataset.sample_rows(MAX_RANKED_ROW_COUNT), model.schema)
    detector = DriftDetector(model)
    detector.observe_batch(sample)

    notes = detector.describe_numeric_drift()
    for name, unknown_count in detector.unknown_category_counts.items():
        if unknown_count > sample.features[name].present_mask.sum() / 2:
            examples = format_names(list(detector.unknown_category_examples[name]))
            notes.append(
                f"column {name!r} mostly has categories that are rare in the federation, such as "
                f"{examples}. Check how the other peers spell them."
            )
    notes += _check_absent_categories(model, sample)
    return [f"{sample.source}: {note}" for note in notes]


def _check_absent_categories(model: Model, dataset: Dataset) -> list[str]:
    """Return a note for each column in which `dataset` has at most half of `model`'s categories.

    This detects sites that spell the same categories differently. The model was trained on every
    site's spellings, so none is unknown to it: the only symptom is that `dataset` lacks many.
    """
    notes = []
    for name, vocabulary_size in model.predictor.count_categories().items():
        column = dataset.features[name]
        local_codes = np.unique(column.values[column.present_mask]).tolist()
        has_enough_rows = column.present_mask.sum() >= MIN_ROWS_PER_CATEGORY * vocabulary_size
        if has_enough_rows and 0 < len(local_codes) <= vocabulary_size / 2:
            local_names = [column.levels[code] for code in local_codes]
            notes.append(
                f"column {name!r} has only {format_names(local_names, MAX_EXAMPLE_COUNT)}, of "
                f"about {vocabulary_size} categories in the federation. "
                "Check how other peers spell them."
            )
    return notes
