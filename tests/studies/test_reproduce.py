"""Tests of `peerfit reproduce`: its metrics, CSV files, plots and input validation."""

import csv

import numpy as np
import pytest
from commands import run_peerfit
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.image import imread

from peerfit.datasets.builtin import make_sinc, make_two_moons
from peerfit.datasets.io.csv_writer import write_dataset
from peerfit.datasets.labels import encode_labels
from peerfit.studies.reproduce import scn
from peerfit.studies.reproduce.datasets import DatasetSpec
from peerfit.studies.reproduce.experiment import (
    ACCURACY,
    TRAINING_ERROR,
    UNLABELLED_ERROR,
    ExperimentCase,
    Measurement,
)
from peerfit.studies.reproduce.plots import DOTS_PER_INCH, Chart
from peerfit.studies.reproduce.summary import SummaryRow, summarise_measurements

CHART_NAMES = ["table-1", *(f"figure-{number}" for number in range(3, 9))]


@pytest.fixture
def saved_figures(monkeypatch):
    """Return a list to which each Matplotlib figure is appended when it is saved."""
    figures = []
    original_savefig = Figure.savefig

    def record_and_save(figure, *args, **kwargs):
        figures.append(figure)
        original_savefig(figure, *args, **kwargs)

    monkeypatch.setattr(Figure, "savefig", record_and_save)
    return figures


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def read_csv_means(path):
    """Return the means in a chart's CSV file, by panel, method, x and metric name."""
    means = {}
    for row in read_csv_rows(path):
        panel, method, x, metric_name, mean, _, _ = row.values()
        means[panel, method, int(x) if x else None, metric_name] = float(mean)
    return means


def extract_plotted_means(figure):
    """Return the y values in `figure`, by axes title, legend label, x and y axis label."""
    means = {}
    for axes in figure.axes:
        for artist, method in zip(*axes.get_legend_handles_labels(), strict=True):
            if isinstance(artist, BarContainer):
                points = [(None, bar.get_height()) for bar in artist]
            elif artist.is_dashed():  # A horizontal line, for a method that does not depend on x.
                points = [(None, artist.get_ydata()[0])]
            else:
                points = artist.get_xydata()
            for x, y in points:
                means[axes.get_title(), method, x, axes.get_ylabel()] = y
    return means


def test_without_data_all_charts_are_plotted_and_missing_datasets_are_listed(
    tmp_path, saved_figures
):
    result = run_peerfit("reproduce", "--quick", "--out", tmp_path)
    assert result.exit_code == 0, result.stderr
    for title in ("Concrete", "g241c", "BCI", "Ozone", "Hill-Valley", "Cancer", "Vehicle"):
        assert f"{title} is left out" in result.stdout

    for name in CHART_NAMES:
        caption = name.replace("-", " ").capitalize()
        (figure,) = [figure for figure in saved_figures if caption in figure.get_suptitle()]
        csv_means = read_csv_means(tmp_path / f"{name}.csv")
        assert extract_plotted_means(figure) == csv_means, name
        methods = {method for _, method, _, _ in csv_means}
        assert {text.get_text() for text in figure.legends[0].get_texts()} == methods
        assert any(method.startswith("auto") for method in methods)
        height, width, _ = imread(tmp_path / f"{name}.png").shape
        assert (width, height) == pytest.approx(DOTS_PER_INCH * figure.get_size_inches(), abs=1)

    sinc_mse = {
        (row["method"], row["peers"]): float(row["mean"])
        for row in read_csv_rows(tmp_path / "figure-5.csv")
        if (row["set"], row["measure"]) == ("SinC", "Training error (MSE)")
    }
    assert sinc_mse["HDSSL", "24"] == pytest.approx(sinc_mse["Centralised Lap-RVFL", ""], rel=0.1)
    assert sinc_mse["HDSSL", "24"] < sinc_mse["Local Lap-RVFL", "24"]


def test_curve_band_spans_one_standard_error():
    summary_rows = [
        SummaryRow("dataset", "method", 4, ACCURACY, mean=80, std=6, repeat_count=9),
        SummaryRow("dataset", "method", 8, ACCURACY, mean=90, std=2, repeat_count=4),
    ]
    (axes,) = Chart("curve", "Curve", "Peers", (ACCURACY,)).build_figure(summary_rows, ()).axes
    (band,) = axes.collections
    actual_vertices = {tuple(vertex) for vertex in band.get_paths()[0].vertices}
    assert actual_vertices == {(4, 78), (4, 82), (8, 89), (8, 91)}


def test_error_bar_spans_one_standard_error():
    summary_rows = [SummaryRow("dataset", "method", None, ACCURACY, mean=80, std=6, repeat_count=9)]
    (axes,) = Chart("bars", "Bars", None, (ACCURACY,)).build_figure(summary_rows, ()).axes
    (error_bars,) = axes.collections
    np.testing.assert_array_equal(error_bars.get_segments(), [[(0, 78), (0, 82)]])


def test_named_chart_uses_datasets_in_nested_directories(tmp_path):
    data_directory = tmp_path / "data"
    output_directory = tmp_path / "out"
    write_dataset(make_two_moons(200), data_directory / "nested" / "cancer.csv", None)
    result = run_peerfit(
        "reproduce", "table-1", "--quick", "--data", data_directory, "--out", output_directory
    )
    assert "Vehicle is left out" in result.stdout
    assert "Cancer is left out" not in result.stdout
    file_names = sorted(path.name for path in output_directory.iterdir())
    assert file_names == ["table-1.csv", "table-1.png"]
    assert {row["set"] for row in read_csv_rows(output_directory / "table-1.csv")} == {"Cancer"}


def test_invalid_input_is_rejected_before_any_output_is_written(tmp_path):
    write_dataset(make_two_moons(40).mask_labels(slice(3)), tmp_path / "vehicle.csv", None)
    for arguments, expected_message in [
        (["figure-9"], "figure-8"),
        (["--data", tmp_path / "missing"], "must be a directory"),
        (["--data", tmp_path], "vehicle.csv"),
    ]:
        result = run_peerfit("reproduce", *arguments, "--out", tmp_path / "out")
        assert result.exit_code == 2
        assert expected_message in result.stderr
    assert not (tmp_path / "out").exists()


def test_regression_metrics_are_mse_over_all_rows_and_unlabelled_rows():
    dataset = make_sinc(300)
    spec = DatasetSpec("SinC", "sinc", labelled_fraction=0.1, is_regression=True)
    case = ExperimentCase(spec, dataset, seed=0, test_fraction=0, is_quick=True)

    model, metrics = case.train_and_evaluate(case.build_setup("dscn", 2, {"nodes": 5}))

    squared_errors = (model.predict(dataset.features) - encode_labels(dataset, ())) ** 2
    train_dataset, _ = case.train_test_datasets
    unlabelled_mask = ~train_dataset.labelled_mask
    assert unlabelled_mask.sum() == 270
    assert metrics[TRAINING_ERROR] == pytest.approx(squared_errors.mean())
    assert metrics[UNLABELLED_ERROR] == pytest.approx(squared_errors[unlabelled_mask].mean())


def test_learning_curve_matches_separate_runs_at_each_node_count():
    spec = DatasetSpec("2-Moon", "two_moons", labelled_fraction=0.3)
    case = ExperimentCase(spec, make_two_moons(), seed=0, test_fraction=0.25, is_quick=True)
    agent_count = 4

    curve = scn._measure_learning_curve(case, "", agent_count, {"batch": 1, "nodes": 6})
    accuracy_by_node_count = {point.x: point.metrics[ACCURACY] for point in curve}

    for node_count in (1, 2, 5):
        setup = case.build_setup("dmt-scn", agent_count, {"batch": 1, "nodes": node_count})
        expected = case.measure_setup(setup)[ACCURACY]
        assert accuracy_by_node_count[node_count] == expected
    assert len(set(accuracy_by_node_count.values())) > 1


def test_summary_has_mean_and_sample_std_over_repeats():
    measurements = [Measurement("dataset", "method", 4, {"error": value}) for value in (1, 2, 6)]
    expected = SummaryRow(
        "dataset", "method", 4, "error", mean=3, std=pytest.approx(np.sqrt(7)), repeat_count=3
    )
    assert summarise_measurements(measurements) == [expected]
