"""Means and standard deviations of measurements over the repeats of an experiment."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .experiment import Measurement


class SummaryRow(NamedTuple):
    """The statistics of one metric over repeats, which are one row of a chart's CSV file.

    `panel`, `method` and `x` are as in `Measurement`. `std` is the sample standard deviation, or
    None if `repeat_count` is 1.
    """

    panel: str
    method: str
    x: int | None
    metric_name: str
    mean: float
    std: float | None
    repeat_count: int

    @property
    def standard_error(self) -> float:
        """The standard error of `mean`, or 0 if there is only one repeat."""
        if self.std is None:
            return 0.0
        return self.std / self.repeat_count**0.5


def summarise_measurements(measurements: Iterable[Measurement]) -> list[SummaryRow]:
    """Group `measurements` by panel, method, x and metric, in order of first occurrence."""
    values_by_group: defaultdict[tuple[str, str, int | None, str], list[float]] = defaultdict(list)
    for panel, method, x, metrics in measurements:
        for metric_name, value in metrics.items():
            values_by_group[panel, method, x, metric_name].append(value)
    summary_rows = []
    for group, values in values_by_group.items():
        std = float(np.std(values, ddof=1)) if len(values) > 1 else None
        summary_rows.append(SummaryRow(*group, float(np.mean(values)), std, len(values)))
    return summary_rows
