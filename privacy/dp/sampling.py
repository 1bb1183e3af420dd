"""Secret sampling and weighting of a peer's rows: Poisson samples, bagging and minibatches.

A privacy unit is the set of rows that the guarantee protects together, usually one person's.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ..mpc.key_agreement import derive_key
from ..mpc.prg import generate_random_words
from .accountant import Minibatch, Partition

# The number of fraction bits in a float64.
MANTISSA_BITS = 52


@dataclass(frozen=True)
class RowSample:
    """A subset of this peer's rows.

    Attributes:
        partition: Whether the rows are "labelled", "unlabelled" or either ("all"). Queries on the
            sample are charged to that partition's budget.
        indices: The indices of the rows in this peer's table.
        noisy_total_count: A noisy count of the rows in this sample, summed over all peers.
        batch: The epoch and batch index, if the sample is a minibatch.
    """

    partition: Partition
    indices: np.ndarray
    noisy_total_count: float
    batch: Minibatch | None = None


class RowSampler:
    """Draws samples of this peer's rows, and stores each row's weight in a sum.

    Args:
        secret: The key from which all draws are derived. It never leaves the peer.
        privacy_unit_ids: The privacy unit of each row, of shape `(row_count,)`, or None if each
            row is its own unit.
        normalise_unit_weights: Whether the weights of each unit's rows sum to 1, so that a unit
            changes a sum by no more than a single row can.
    """

    def __init__(
        self,
        secret: bytes,
        privacy_unit_ids: np.ndarray | None = None,
        *,
        normalise_unit_weights: bool = False,
    ) -> None:
        self._secret = secret
        self._privacy_unit_ids = privacy_unit_ids
        self._normalise_unit_weights = normalise_unit_weights
        self._epoch_count = 0
        self._row_weights: np.ndarray | None = None
        if privacy_unit_ids is not None and normalise_unit_weights:
            self._row_weights = 1 / _count_unit_rows(privacy_unit_ids)

    def get_privacy_unit_ids(self, row_sample: RowSample) -> np.ndarray:
        """Return the privacy unit of each row of `row_sample`, renumbered from 0."""
        if self._privacy_unit_ids is None:
            return np.arange(len(row_sample.indices))
        return np.unique(self._privacy_unit_ids[row_sample.indices], return_inverse=True)[1]

    def get_row_weights(self, row_sample: RowSample) -> np.ndarray:
        """Return the weight, in (0, 1], of each row of `row_sample`."""
        if self._row_weights is None:
            return np.ones(len(row_sample.indices))
        return self._row_weights[row_sample.indices]

    def apply_design_effect_weights(
        self, compute_correlation: Callable[[np.ndarray], float]
    ) -> None:
        """Down-weight the correlated rows of each privacy unit by Kish's design effect.

        `compute_correlation` maps the rows' privacy unit IDs to their intraclass correlation.
        Each row of a unit with n rows gets the weight 1 / (1 + (n - 1) * correlation). With
        `normalise_unit_weights` nothing changes, because the sensitivity depends on those weights.
        """
        if self._privacy_unit_ids is None or self._normalise_unit_weights:
            return
        other_row_counts = _count_unit_rows(self._privacy_unit_ids) - 1
        self._row_weights = 1 / (1 + other_row_counts * compute_correlation(self._privacy_unit_ids))

    def sample_poisson(self, mask: np.ndarray, sample_rate: float, label: str) -> np.ndarray:
        """Return the indices of a Poisson sample of the rows that `mask` selects.

        Each row is included independently with probability `sample_rate`. Calls with the same
        `label` use the same draws.
        """
        indices = np.flatnonzero(mask)
        return indices[self._draw_uniform(f"sample of {label}", len(indices)) < sample_rate]

    def sample_bagging_masks(
        self, row_sample: RowSample, bag_count: int, sample_rate: float, label: str
    ) -> np.ndarray:
        """Return masks of shape `(bag_count, row_count)` over the rows of `row_sample`.

        Each privacy unit is in a bag with probability `sample_rate`, with all of its rows.
        Otherwise trees would be validated on near-duplicates of their training rows. Calls with
        the same `label` use the same draws.
        """
        unit_ids = self.get_privacy_unit_ids(row_sample)
        unit_count = int(unit_ids.max(initial=-1)) + 1
        draws = self._draw_uniform(f"sample of {label}", bag_count * unit_count)
        return draws.reshape(bag_count, unit_count)[:, unit_ids] < sample_rate

    def iter_minibatches(
        self, row_sample: RowSample, batch_count: int
    ) -> Iterator[tuple[np.ndarray, RowSample]]:
        """Yield the `batch_count` disjoint minibatches of a new epoch over `row_sample`.

        Each row is assigned to a batch independently. Each item is a pair: the indices of the
        batch's rows within `row_sample`, and the batch as a `RowSample`.
        """
        self._epoch_count += 1
        epoch = self._epoch_count
        draws = self._draw_uniform(f"epoch {epoch}", len(row_sample.indices))
        assignments = (draws * batch_count).astype(np.int16)
        for batch_index in range(batch_count):
            indices = np.flatnonzero(assignments == batch_index)
            batch = RowSample(
                row_sample.partition,
                row_sample.indices[indices],
                row_sample.noisy_total_count / batch_count,
                Minibatch(epoch, batch_index),
            )
            yield indices, batch

    def _draw_uniform(self, label: str, sample_count: int) -> np.ndarray:
        """Return uniform values in (0, 1). They are for selecting rows, never for noise."""
        words = generate_random_words(derive_key(self._secret, label), (sample_count,))
        return ((words >> (64 - MANTISSA_BITS)).view(np.int64) + 0.5) * 2.0**-MANTISSA_BITS


def _count_unit_rows(privacy_unit_ids: np.ndarray) -> np.ndarray:
    """Return, for each row, the number of rows in its privacy unit."""
    return np.bincount(privacy_unit_ids)[privacy_unit_ids]
