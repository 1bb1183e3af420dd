"""The table of reproducible studies and their charts, and the loop that runs them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import InputError
from ...core.files import require_writable
from ...core.threads import limit_blas_threads
from ...datasets.dataset import Dataset
from ...strategies.peer import ProgressCallback
from . import rvfl, scn
from .datasets import (
    HORIZONTAL_DATASETS,
    SCN_DATASETS,
    SCN_FALLBACK_DATASET,
    VERTICAL_DATASETS,
    DatasetSpec,
)
from .experiment import ACCURACY, CPU_SECONDS, ERROR_METRICS, ExperimentCase, Measurement
from .plots import Chart
from .summary import summarise_measurements

REPEAT_COUNT = 10


@dataclass(frozen=True)
class Study:
    """An experiment that is repeated on several datasets, and the charts of its measurements.

    Attributes:
        method: The name that selects the study in `peerfit reproduce`.
        measure_case: Yields the measurements of one repeat on one dataset.
        dataset_specs: The datasets that the paper uses.
        charts: The figures or tables to produce.
        test_fraction: The fraction of rows held out. If 0, errors are on the training rows.
        fallback_dataset_spec: A built-in dataset to use if none of `dataset_specs` is available.
    """

    method: str
    measure_case: Callable[[ExperimentCase], Iterator[Measurement]]
    dataset_specs: tuple[DatasetSpec, ...]
    charts: tuple[Chart, ...]
    test_fraction: float = 0
    fallback_dataset_spec: DatasetSpec | None = None


STUDIES = (
    Study(
        method="hdssl",
        measure_case=rvfl.run_horizontal_study,
        dataset_specs=HORIZONTAL_DATASETS,
        charts=(
            Chart("figure-5", "Xie et al., Figure 5: error, by rows", "Peers", ERROR_METRICS),
            Chart("figure-6", "Xie et al., Figure 6: time, by rows", "Peers", (CPU_SECONDS,)),
        ),
    ),
    Study(
        method="vdssl",
        measure_case=rvfl.run_vertical_study,
        dataset_specs=VERTICAL_DATASETS,
        charts=(
            Chart(
                "figure-7",
                "Xie et al., Figure 7: error, by columns",
                "Basis functions",
                ERROR_METRICS,
            ),
            Chart(
                "figure-8",
                "Xie et al., Figure 8: time, by columns",
                "Basis functions",
                (CPU_SECONDS,),
            ),
        ),
    ),
    Study(
        method="dmt-scn",
        measure_case=scn.run_centralised_study,
        dataset_specs=SCN_DATASETS,
        charts=(Chart("table-1", "Li and Ai, Table 1: centralised SCNs", None, (ACCURACY,)),),
        test_fraction=scn.TEST_FRACTION,
        fallback_dataset_spec=SCN_FALLBACK_DATASET,
    ),
    Study(
        method="dmt-scn",
        measure_case=scn.run_learning_curve_study,
        dataset_specs=SCN_DATASETS[:1],
        charts=(
            Chart(
                "figure-3",
                "Li and Ai, Figure 3: learning curves",
                "Nodes",
                (scn.TRAINING_RMSE, ACCURACY),
            ),
        ),
        test_fraction=scn.TEST_FRACTION,
        fallback_dataset_spec=SCN_FALLBACK_DATASET,
    ),
    Study(
        method="dmt-scn",
        measure_case=scn.run_decentralised_study,
        dataset_specs=SCN_DATASETS,
        charts=(
            Chart("figure-4", "Li and Ai, Figure 4: DMT-SCN against DSCN", "Agents", (ACCURACY,)),
        ),
        test_fraction=scn.TEST_FRACTION,
        fallback_dataset_spec=SCN_FALLBACK_DATASET,
    ),
)


@dataclass(frozen=True)
class ChartSummary:
    """A saved chart's main values as a terminal table, with `notes` on unavailable datasets."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def run_studies(
    name: str,
    data_directory: Path | None,
    output_directory: Path,
    is_quick: bool,
    progress: ProgressCallback,
) -> Iterator[ChartSummary]:
    """Run the selected studies, and yield a summary of each chart as soon as it is saved.

    Args:
        name: `all`, a study's method such as `hdssl`, or a chart's name such as `figure-5`.
        data_directory: Searched recursively for the datasets that are not built in.
        output_directory: Where each chart's CSV and PNG files are written.
        is_quick: Whether to run one repeat on a reduced grid, in place of `REPEAT_COUNT` repeats.
        progress: Called with a description and the completed fraction of the current study.
    """
    selections = _select_charts(name)
    if data_directory and not data_directory.is_dir():
        raise InputError(f"`data` must be a directory of datasets, but {data_directory} is not.")
    require_writable(output_directory)
    # Load every dataset before training, so that an invalid file is reported immediately.
    study_inputs = [_load_datasets(study, data_directory) for study, _ in selections]

    repeat_count = 1 if is_quick else REPEAT_COUNT
    # Studies reuse each other's cases, since a case caches its measurements of `auto`.
    case_cache: dict[tuple[DatasetSpec, int, float], ExperimentCase] = {}
    for (study, charts), (datasets, notes) in zip(selections, study_inputs, strict=True):
        cases = []
        for spec, dataset in datasets.items():
            for seed in range(repeat_count):
                case = ExperimentCase(spec, dataset, seed, study.test_fraction, is_quick)
                cases.append(case_cache.setdefault((spec, seed, study.test_fraction), case))
        summary_rows = summarise_measurements(_measure_cases(study, charts, cases, progress))
        regression_titles = {spec.title for spec in datasets if spec.is_regression}
        for chart in charts:
            chart.save_csv_and_plot(summary_rows, output_directory, regression_titles)
            title, header, rows = chart.build_summary_table(summary_rows, regression_titles)
            yield ChartSummary(title, header, rows, notes)


def _select_charts(name: str) -> list[tuple[Study, list[Chart]]]:
    """Return each study that `name` selects, with its selected charts, or raise `InputError`."""
    selections = []
    for study in STUDIES:
        charts = [
            chart for chart in study.charts if name.lower() in ("all", study.method, chart.name)
        ]
        if charts:
            selections.append((study, charts))
    if not selections:
        methods = dict.fromkeys(study.method for study in STUDIES)
        chart_names = [chart.name for study in STUDIES for chart in study.charts]
        raise InputError(f"Unknown name {name!r}. Use all, {', '.join([*methods, *chart_names])}.")
    return selections


def _load_datasets(
    study: Study, data_directory: Path | None
) -> tuple[dict[DatasetSpec, Dataset], list[str]]:
    """Return the available datasets of `study` or its fallback, and notes on the missing ones."""
    if data_directory:
        reason = f"is not under {data_directory}"
    else:
        reason = "is required; set `data` to its directory"
    datasets: dict[DatasetSpec, Dataset] = {}
    notes = []
    for spec in study.dataset_specs:
        dataset = spec.load_dataset(data_directory)
        if dataset is None:
            notes.append(f"{spec.title} is left out: {spec.file_stem}.csv.gz (or .csv) {reason}.")
        else:
            datasets[spec] = dataset
    if study.fallback_dataset_spec and not datasets:
        fallback_dataset = study.fallback_dataset_spec.load_dataset(data_directory)
        assert fallback_dataset is not None
        datasets[study.fallback_dataset_spec] = fallback_dataset
        notes.append("The bundled WDBC dataset is used instead, though the paper does not use it.")
    return datasets, notes


def _measure_cases(
    study: Study,
    charts: Sequence[Chart],
    cases: Sequence[ExperimentCase],
    progress: ProgressCallback,
) -> list[Measurement]:
    """Run `study` on each of `cases`, and report `progress` under the names of `charts`."""
    chart_names = " and ".join(chart.name for chart in charts)
    measurements: list[Measurement] = []
    # The matrices are small, and idle BLAS threads would add to the measured CPU time.
    with limit_blas_threads():
        for case_index, case in enumerate(cases):
            progress(f"Running {chart_names} on {case.dataset_spec.title}", case_index / len(cases))
            measurements.extend(study.measure_case(case))
    return measurements
