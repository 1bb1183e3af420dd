"""The train/test splits of simulations and of real peers.

Every split assigns all of a person's rows to the same set. The method depends on the run:

- Simulation (`select_simulation_test_mask`): with secret privacy noise, a hash of the person's ID
  or row values, because in a shuffle one more person would move many others. Otherwise a
  stratified shuffle.
- Real peer, row split (`split_train_test`, `split_site_dataset`): the same hash in every
  differentially private run, because a real peer's noise is secret even if the plan has a seed.
  Otherwise the shuffle.
- Real label owner, column split (`select_label_owner_test_mask`): a hash of the ID alone, because
  the other peers learn which IDs are held out.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from ..core.errors import InputError
from ..core.options import SiteOptions
from ..datasets.dataset import Dataset
from ..datasets.holdout import select_by_hash
from ..datasets.labels import encode_labels
from ..datasets.partitioning import (
    assign_privacy_unit_ids,
    get_first_label_per_unit,
    sample_labelled_rows,
)
from ..datasets.schema import Schema
from ..datasets.schema_casting import cast_to_schema
from ..datasets.table import ColumnType
from ..strategies.plan import Plan
from .parser_file import get_column_parsers

# The number of values of one 64-bit word of an ID's hash.
HASH_WORD_RANGE = 2.0**64

# Returns the test rows cast to a schema, which is not known until the peers have agreed on it.
type TestSetLoader = Callable[[Schema], Dataset | None]


def select_simulation_test_mask(
    dataset: Dataset, test: float | Path, plan: Plan, rng: np.random.Generator
) -> np.ndarray:
    """Return a mask, shape `(row_count,)`, of all rows of the people whom a simulation holds out.

    Args:
        dataset: All peers' rows.
        test: The fraction of labelled people to hold out. A test file's path selects nobody.
        plan: Determines whether people are selected by hash or by shuffle.
        rng: The generator of the shuffle.
    """
    test_fraction = 0 if isinstance(test, Path) else test
    if test_fraction and plan.is_protected_in_simulation:
        return select_by_hash(dataset, test_fraction, plan.public_seed)
    return _select_by_shuffle(dataset, test_fraction, plan, rng)


def split_train_test(dataset: Dataset, test_fraction: float, plan: Plan) -> tuple[Dataset, Dataset]:
    """Return a real peer's training rows and labelled test rows, on a row split of `plan`.

    About `test_fraction` of the labelled people in `dataset` are held out.
    """
    if plan.is_private:
        test_mask = select_by_hash(dataset, test_fraction, plan.public_seed)
    else:
        rng = np.random.default_rng(plan.public_seed)
        test_mask = _select_by_shuffle(dataset, test_fraction, plan, rng)
    return dataset.take_rows(~test_mask), dataset.take_rows(test_mask & dataset.labelled_mask)


def select_label_owner_test_mask(dataset: Dataset, test_fraction: float) -> np.ndarray:
    """Return a mask, shape `(row_count,)`, of about `test_fraction` of the labelled rows.

    `dataset` is a real label owner's table on a column split. If it has no IDs, none is selected.
    """
    from ..privacy.mpc.psi import hash_ids

    if dataset.ids is None:
        return np.zeros(dataset.row_count, bool)
    id_hashes = hash_ids(dataset.ids.tolist())[:, 0]
    return dataset.labelled_mask & (id_hashes < test_fraction * HASH_WORD_RANGE)


def _select_by_shuffle(
    dataset: Dataset, test_fraction: float, plan: Plan, rng: np.random.Generator
) -> np.ndarray:
    """Return a mask, `(row_count,)`, of the rows of `dataset` to hold out, drawn with `rng`.

    It selects all rows of `test_fraction` of the privacy units (people) that have a label. The
    sample is stratified if `plan` has classes.
    """
    privacy_unit_ids = assign_privacy_unit_ids(dataset)
    unit_labels = get_first_label_per_unit(encode_labels(dataset, plan.classes), privacy_unit_ids)
    unit_mask = sample_labelled_rows(
        unit_labels, test_fraction, bool(plan.classes), rng, min_unselected_per_class=1
    )
    return unit_mask[privacy_unit_ids]


def split_site_dataset(
    plan: Plan, dataset: Dataset, options: SiteOptions, log_message: Callable[[str], None]
) -> tuple[Dataset, TestSetLoader]:
    """Apply `options.test` to the `dataset` of a real peer, on a row split of `plan`.

    A test file is read once here, so that an error in it is raised before any privacy budget is
    spent. The reader's notes go to `log_message`.

    Returns:
        The training rows, and a loader of the test rows, which returns None if there are none.
    """
    test = options.test
    if not test:
        return dataset, lambda _: None
    if not isinstance(test, Path):
        training_dataset, test_dataset = split_train_test(dataset, test, plan)
        if not test_dataset.row_count:
            raise InputError(f"{dataset.source} has too few labels to set aside. Leave out `test`.")
        return training_dataset, partial(cast_to_schema, test_dataset)

    if not dataset.labelled_mask.any():
        raise InputError(f"{dataset.source} has no label to train alone on. Leave out `test`.")
    if options.data and test.exists() and test.samefile(options.data):
        raise InputError(f"{test} is the training file. Give `test` a fraction, such as 0.25.")
    # A column that is empty here can be in the agreed schema, as other peers may have values.
    column_types: dict[str, ColumnType] = {
        column.name: "category" if column.column_type == "empty" else column.column_type
        for column in dataset.features.columns
        if column.column_type != "text"
    }
    load_test_dataset = partial(read_test_dataset, test, dataset, options.sheet)
    for note in load_test_dataset(plan.make_schema(column_types)).notes:
        log_message(f"Note: {note}")
    return dataset, load_test_dataset


def read_test_dataset(
    path: Path, training_dataset: Dataset, sheet_name: str | None, schema: Schema
) -> Dataset:
    """Return the labelled rows of the test file at `path`, in the columns of `schema`.

    Cells are parsed in the formats of `training_dataset`. `sheet_name` selects a workbook's sheet.
    """
    from ..datasets.io.batch_reader import SchemaReader

    if not path.exists():
        raise InputError(f"`test` is a fraction below 1, or a file. There is no file {path}.")
    reader = SchemaReader(schema, get_column_parsers(training_dataset), sheet_name)
    test_dataset, _ = reader.read_labelled_rows(path)
    return test_dataset
