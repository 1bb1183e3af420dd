"""Bin grouping, candidate counts and the histogram query, for ordinary and oblivious trees.

The encoder maps each column to `BIN_COUNT` bins. A grower merges those into a few bin groups, and
sums per-row statistics over all peers in one histogram cell for each node and group.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ....communication.aggregation import Arrays
from ....models.encoders import BIN_COUNT
from ....privacy.dp.aggregator import Aggregator, NoiseStds
from ....privacy.dp.queries import BinnedSums, Query
from ....privacy.dp.sampling import RowSample
from ..leader_messages import LeaderMessage, MessageFormat, release_to_leader

STEP_NAME = "trees"
QUERY_NAME = "sums"
HISTOGRAM_QUERY_DESCRIPTION = "histograms for trees"
# Added to a denominator that may be 0.
DIVISION_EPSILON = 1e-9

# Maps the summed histograms, and the noise standard deviation of each entry, to a message.
type HistogramPostprocessor[M] = Callable[[np.ndarray, float], M]


def get_candidate_count(column_count: int, fraction: float, count_range: tuple[int, int]) -> int:
    """Return `fraction` of `column_count`, rounded and clipped to the inclusive `count_range`."""
    return int(np.clip(fraction * column_count + 0.5, *count_range))


def group_ordered_bins(interval_count: int, offsets: np.ndarray | float) -> np.ndarray:
    """Return the group of each bin of a numeric column, of shape `(*offsets.shape, BIN_COUNT)`.

    The bins are divided into `interval_count` equal intervals, whose edges are then shifted by
    each of `offsets`, in [0, 1) interval widths. The groups are thus 0 to `interval_count`.
    """
    positions = np.arange(BIN_COUNT) * interval_count / (BIN_COUNT - 1)
    return (positions + np.expand_dims(offsets, -1)).astype(np.uint8)


async def release_histograms[M: LeaderMessage](
    aggregator: Aggregator,
    row_sample: RowSample,
    statistic: BinnedSums,
    postprocess: HistogramPostprocessor[M],
    message_format: MessageFormat[M],
    *,
    mu_squared: float = math.inf,
) -> M:
    """Sum histograms over all peers, and return the message that the leader computes from them.

    Args:
        aggregator: Computes the sums.
        row_sample: The local rows that are summed.
        statistic: Each row's cell index in each histogram, and the values that it adds there.
        postprocess: Called at the leader. It must hold no rows.
        message_format: The format of the result of `postprocess`.
        mu_squared: The budget of the query. Only an exact aggregator accepts the default.
    """
    query = Query(HISTOGRAM_QUERY_DESCRIPTION, row_sample, mu_squared, statistic)
    release = await release_to_leader(
        aggregator,
        STEP_NAME,
        {QUERY_NAME: query},
        partial(_postprocess_histograms, postprocess),
        message_format,
    )
    return release.message


def _postprocess_histograms[M](
    postprocess: HistogramPostprocessor[M], totals: Arrays, noise_stds: NoiseStds
) -> M:
    return postprocess(totals[QUERY_NAME], noise_stds[QUERY_NAME])
