"""Output of summarised measurements as a CSV file, a PNG plot and a terminal table."""

import csv
import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ...core.files import open_atomic_writer, write_file_atomically
from .experiment import CPU_SECONDS, ERROR_METRICS, GAP_TO_CENTRALISED
from .summary import SummaryRow

# Curves with more points than this are drawn without markers.
MAX_MARKER_COUNT = 12
# One Matplotlib marker style per method.
MARKER_STYLES = "os^vDPX"
DASH_LENGTH_POINTS = 4
PANEL_WIDTH_INCHES = 3.6
PANEL_HEIGHT_INCHES = 3
MIN_FIGURE_WIDTH_INCHES = 7
TITLE_AND_LEGEND_HEIGHT_INCHES = 1.2
DOTS_PER_INCH = 120


@dataclass(frozen=True)
class Chart:
    """One of the papers' figures or tables, plotted with a column of axes per panel.

    A panel usually shows one dataset. The parameter `regression_titles` names the panels whose
    errors are mean squared errors. Errors in all other panels are in per cent.

    Attributes:
        name: The stem of the output files, such as `figure-5`.
        title: The title of the plot.
        x_label: The label of the x axis. If None, methods are plotted as bars, not curves.
        metric_names: The metrics to plot, one per row of axes.
    """

    name: str
    title: str
    x_label: str | None
    metric_names: tuple[str, ...]

    def save_csv_and_plot(
        self,
        summary_rows: Sequence[SummaryRow],
        output_directory: Path,
        regression_titles: Collection[str],
    ) -> None:
        """Write `summary_rows` to `NAME.csv` and plot them in `NAME.png` in `output_directory`."""
        csv_text = self._format_csv(summary_rows, regression_titles)
        write_file_atomically(output_directory / f"{self.name}.csv", csv_text.encode())
        figure = self.build_figure(summary_rows, regression_titles)
        with open_atomic_writer(output_directory / f"{self.name}.png") as file:
            figure.savefig(file, format="png", dpi=DOTS_PER_INCH)

    def build_figure(
        self, summary_rows: Sequence[SummaryRow], regression_titles: Collection[str]
    ) -> Figure:
        """Return a plot of the means in `summary_rows`, with one standard error either side."""
        panels = _list_panels(summary_rows)
        methods = _list_methods(summary_rows)
        width = max(PANEL_WIDTH_INCHES * len(panels), MIN_FIGURE_WIDTH_INCHES)
        height = PANEL_HEIGHT_INCHES * len(self.metric_names) + TITLE_AND_LEGEND_HEIGHT_INCHES
        figure = Figure((width, height), layout="constrained")
        axes_grid = figure.subplots(len(self.metric_names), len(panels), squeeze=False)
        plot_rows = _plot_curves if self.x_label else _plot_bars
        for axes_row, metric_name in zip(axes_grid, self.metric_names, strict=True):
            metric_rows = [row for row in summary_rows if row.metric_name == metric_name]
            for axes, panel in zip(axes_row, panels, strict=True):
                plot_rows(axes, [row for row in metric_rows if row.panel == panel], methods)
                y_label = metric_name + _get_unit_suffix(metric_name, panel, regression_titles)
                axes.set(title=panel, xlabel=self.x_label or "", ylabel=y_label)
                if metric_name == CPU_SECONDS or panel in regression_titles:
                    _set_log_scale(axes)
                axes.spines[["top", "right"]].set_visible(False)
        _add_legend(figure)
        figure.suptitle(self.title)
        return figure

    def build_summary_table(
        self, summary_rows: Sequence[SummaryRow], regression_titles: Collection[str]
    ) -> tuple[str, list[str], list[list[str]]]:
        """Return the title, header and rows of a table of `summary_rows` for the terminal.

        Each cell is the mean of the chart's last metric for one method and panel, at the largest x.
        """
        metric_name = self.metric_names[-1]
        metric_rows = [row for row in summary_rows if row.metric_name == metric_name]
        title = f"{self.title}. {metric_name}"
        if self.x_label:
            max_x = max(row.x or 0 for row in metric_rows)
            title += f", at {max_x} {self.x_label.lower()}"

        panels = _list_panels(summary_rows)
        header = ["Method"]
        for panel in panels:
            header.append(panel + _get_unit_suffix(metric_name, panel, regression_titles))
        # Rows are in ascending order of x, so each cell keeps the value at the largest x.
        cells = {(row.panel, row.method): f"{row.mean:.3g}" for row in metric_rows}
        table_rows = [
            [method, *(cells.get((panel, method), "") for panel in panels)]
            for method in _list_methods(summary_rows)
        ]
        return f"{title}:", header, table_rows

    def _format_csv(
        self, summary_rows: Sequence[SummaryRow], regression_titles: Collection[str]
    ) -> str:
        """Return CSV text of the plotted metrics, and of the gap to the centralised solution."""
        buffer = io.StringIO()
        writer = csv.writer(buffer)
        x_column = (self.x_label or "x").lower()
        writer.writerow(["set", "method", x_column, "measure", "mean", "sd", "repeats"])
        for row in summary_rows:
            if row.metric_name in (*self.metric_names, GAP_TO_CENTRALISED):
                unit_suffix = _get_unit_suffix(row.metric_name, row.panel, regression_titles)
                writer.writerow(row._replace(metric_name=row.metric_name + unit_suffix))
        return buffer.getvalue()


def _plot_curves(axes: Axes, summary_rows: Sequence[SummaryRow], methods: Sequence[str]) -> None:
    """Plot each method as a curve with a standard error band, or as a dashed line if x is None."""
    for method_index, method in enumerate(methods):
        method_rows = [row for row in summary_rows if row.method == method]
        if not method_rows:
            continue
        colour = f"C{method_index}"
        if method_rows[0].x is None:
            # Offset the dashes, so that two baselines with equal values are both visible.
            dash_offset = method_index * DASH_LENGTH_POINTS
            line_style = (dash_offset, (DASH_LENGTH_POINTS, DASH_LENGTH_POINTS))
            axes.axhline(method_rows[0].mean, color=colour, linestyle=line_style, label=method)
            continue
        x = np.array([row.x for row in method_rows], dtype=float)
        means = np.array([row.mean for row in method_rows])
        errors = np.array([row.standard_error for row in method_rows])
        marker = MARKER_STYLES[method_index] if len(x) <= MAX_MARKER_COUNT else None
        axes.plot(x, means, color=colour, marker=marker, markersize=4, label=method)
        axes.fill_between(x, means - errors, means + errors, color=colour, alpha=0.12, linewidth=0)
        if marker:
            axes.set_xticks(x)


def _plot_bars(axes: Axes, summary_rows: Sequence[SummaryRow], methods: Sequence[str]) -> None:
    """Plot each row as a labelled bar, with an error bar if its standard error is not 0."""
    for row in summary_rows:
        method_index = methods.index(row.method)
        error = row.standard_error or None
        bar = axes.bar(
            method_index, row.mean, yerr=error, color=f"C{method_index}", label=row.method
        )
        axes.bar_label(bar, fmt="%.1f")
    axes.set_xticks([])
    axes.margins(y=0.1)


def _set_log_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()


def _add_legend(figure: Figure) -> None:
    """Add one legend below all axes of `figure`, with one entry per method."""
    handles_by_label = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        handles_by_label.update(zip(labels, handles, strict=True))
    figure.legend(
        list(handles_by_label.values()),
        list(handles_by_label),
        loc="outside lower center",
        ncols=3,
        frameon=False,
    )


def _get_unit_suffix(metric_name: str, panel: str, regression_titles: Collection[str]) -> str:
    """Return the unit of an error metric in `panel`. Other metrics have a fixed unit or none."""
    if metric_name not in ERROR_METRICS:
        return ""
    return " (MSE)" if panel in regression_titles else " (%)"


def _list_panels(summary_rows: Sequence[SummaryRow]) -> list[str]:
    """Return the distinct panels, in order of first occurrence."""
    return list(dict.fromkeys(row.panel for row in summary_rows))


def _list_methods(summary_rows: Sequence[SummaryRow]) -> list[str]:
    """Return the distinct methods, in order of first occurrence."""
    return list(dict.fromkeys(row.method for row in summary_rows))
