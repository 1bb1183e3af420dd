"""The coordinates of the report's line charts, which `templates/report.html` draws as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .text import format_metric

# The edges of the plot area, in the template's SVG coordinates. SVG's y axis points down.
PLOT_LEFT = 52
PLOT_RIGHT = 286
PLOT_TOP = 10
PLOT_BOTTOM = 170
# The tick step is the smallest round number that is at least the data range divided by this.
MAX_TICK_INTERVAL_COUNT = 5
# A round number is one of these times a power of 10.
TICK_STEP_MULTIPLIERS = (1, 2, 5, 10)
# Keeps floating-point error from adding a tick or enlarging the step.
TICK_TOLERANCE = 1e-9

type Point = tuple[float, float]
# A tick's SVG coordinate along its axis, and its label.
type Tick = tuple[float, str]


@dataclass(frozen=True)
class LineChart:
    """A line through `points`, a dashed `reference_line` and the axis ticks, in SVG coordinates."""

    points: list[Point]
    reference_line: list[Point]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def build_line_chart(
    x: Sequence[float],
    y: Sequence[float],
    reference_line: Sequence[Point] = (),
    x_range: Sequence[float] = (),
    y_range: Sequence[float] = (),
) -> LineChart:
    """Return the chart of `y` against `x`. All arguments are in data coordinates.

    Args:
        x: The x coordinate of each point.
        y: The y coordinate of each point.
        reference_line: The points of a dashed line to compare with.
        x_range: Further values that the x axis must include.
        y_range: Further values that the y axis must include.
    """
    x_ticks = _compute_ticks([*x, *x_range])
    y_ticks = _compute_ticks([*y, *y_range, *(point[1] for point in reference_line)])

    def scale_x(value: float) -> float:
        return float(np.interp(value, x_ticks[[0, -1]], (PLOT_LEFT, PLOT_RIGHT)).round(1))

    def scale_y(value: float) -> float:
        return float(np.interp(value, y_ticks[[0, -1]], (PLOT_BOTTOM, PLOT_TOP)).round(1))

    return LineChart(
        points=list(zip(map(scale_x, x), map(scale_y, y), strict=True)),
        reference_line=[(scale_x(point[0]), scale_y(point[1])) for point in reference_line],
        x_ticks=[(scale_x(tick), format_metric(tick)) for tick in x_ticks],
        y_ticks=[(scale_y(tick), format_metric(tick)) for tick in y_ticks],
    )


def _compute_ticks(values: Sequence[float]) -> np.ndarray:
    """Return at least two evenly spaced round numbers, whose range includes all `values`."""
    minimum = min(values)
    maximum = max(values)
    data_range = maximum - minimum or abs(maximum) or 1
    min_step = data_range / MAX_TICK_INTERVAL_COUNT
    power_of_ten = 10 ** np.floor(np.log10(min_step))
    round_steps = [power_of_ten * multiplier for multiplier in TICK_STEP_MULTIPLIERS]
    step = next(step for step in round_steps if step >= min_step * (1 - TICK_TOLERANCE))
    first_multiple = np.floor(minimum / step + TICK_TOLERANCE)
    last_multiple = max(np.ceil(maximum / step - TICK_TOLERANCE), first_multiple + 1)
    return step * np.arange(first_multiple, last_multiple + 1)
