"""Rendering the report and other self-contained HTML pages. All values are HTML-escaped."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

from . import text
from .charts import LineChart, build_line_chart
from .result import RunSummary

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")

UNIT_INTERVAL = (0, 1)


def render_template(template_path: Path, **values: Any) -> str:
    """Render the Jinja template at `template_path` with the variables `values`.

    It can extend or include the templates in its own directory, and `templates/base.html`.
    """
    loader = FileSystemLoader([template_path.parent, TEMPLATE_DIRECTORY])
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template(template_path.name).render(values)


def render_report(summary: RunSummary) -> str:
    """Return the content of `report.html` for the run that `summary` describes."""
    effects = summary.get("effects", [])
    # All effect charts have the same y axis, so that their sizes can be compared.
    effect_values = [value for effect in effects for value in effect["y"]]
    return render_template(
        TEMPLATE_DIRECTORY / "report.html",
        run=summary,
        text=text,
        curves=_build_curve_charts(summary.get("evaluation", {}).get("curves", {})),
        effects=[(effect, _build_effect_chart(effect, effect_values)) for effect in effects],
        largest_effect=max(map(abs, effect_values), default=0),
        convergence=_build_convergence_chart(summary["history"]),
    )


def _build_curve_charts(curves: dict[str, Any]) -> dict[str, LineChart]:
    """Return a chart for each of the ROC, precision-recall and calibration `curves` present."""
    charts = {}
    if "roc" in curves:
        charts["roc"] = build_line_chart(*curves["roc"], reference_line=[(0, 0), (1, 1)])
        charts["precision_recall"] = build_line_chart(
            *curves["precision_recall"],
            reference_line=[(recall, curves["prevalence"]) for recall in UNIT_INTERVAL],
            x_range=UNIT_INTERVAL,
            y_range=UNIT_INTERVAL,
        )
    if "calibration" in curves:
        predicted, observed = curves["calibration"]
        limits = (min(predicted + observed), max(predicted + observed))
        diagonal = [(limit, limit) for limit in limits]
        charts["calibration"] = build_line_chart(
            predicted, observed, reference_line=diagonal, x_range=limits, y_range=limits
        )
    return charts


def _build_effect_chart(effect: dict[str, Any], y_range: list[float]) -> LineChart | None:
    """Return the chart of a numeric or date column's `effect`, or None for a categorical one."""
    if "x" not in effect:
        return None
    x = effect["x"]
    zero_line = [(x[0], 0), (x[-1], 0)]
    chart = build_line_chart(x, effect["y"], reference_line=zero_line, y_range=y_range)
    if "dates" not in effect:
        return chart
    first_date, last_date = effect["dates"]
    date_ticks = [(chart.points[0][0], first_date), (chart.points[-1][0], last_date)]
    return replace(chart, x_ticks=date_ticks)


def _build_convergence_chart(history: list[tuple[int, float]]) -> LineChart | None:
    """Return the chart of log10(residual) by iteration, or None with fewer than two points."""
    iterations = []
    log_residuals = []
    for iteration, residual in history:
        if 0 < residual < math.inf:
            iterations.append(iteration)
            log_residuals.append(math.log10(residual))
    if len(iterations) < 2:
        return None
    return build_line_chart(iterations, log_residuals)
