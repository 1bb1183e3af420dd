"""Time and peak memory of whole processes on generated datasets, compared with other libraries.

python benchmarks/speed.py [CASE...]

Each case yields pairs of a name and a result. Its docstring is printed as its heading.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from csv_files import score_prediction_file, write_clustered_csv
from process_timing import PEERFIT_COMMAND, measure_median_run, measure_process

FIRST_PORT = 17400
# The row count and labelled fraction of a small and a large dataset.
DATASET_SIZES = ((1000, 0.1), (100_000, 0.01))
# Train on 8 peers, with no test set and therefore no comparison with baselines.
TRAINING_OPTIONS = ("--peers", 8, "--test", 0)

# Precedes each of the other scripts.
READ_CSV_SCRIPT = """
import sys
import pandas as pd
x = pd.read_csv(sys.argv[1])
y = x.pop("target")
"""
LABEL_SPREADING_SCRIPT = """
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import LabelSpreading
x_test = pd.read_csv(sys.argv[2])
y_test = x_test.pop("target")
scaler = StandardScaler().fit(x)
model = LabelSpreading(kernel="knn", alpha=0.8).fit(scaler.transform(x), y.fillna(-1))
print((model.predict(scaler.transform(x_test)) != y_test).mean())
"""
PEER_CLASSIFIER_SCRIPT = """
from peerfit.estimators import PeerClassifier
x_test = pd.read_csv(sys.argv[2])
y_test = x_test.pop("target")
print((PeerClassifier(peers=8).fit(x, y).predict(x_test) != y_test).mean())
"""
LIGHTGBM_FIT_SCRIPT = """
from lightgbm import LGBMClassifier
LGBMClassifier(verbose=-1).fit(x[y.notna()], y.dropna()).booster_.save_model(sys.argv[2])
"""
LIGHTGBM_PREDICT_SCRIPT = """
from lightgbm import Booster
probabilities = Booster(model_file=sys.argv[2]).predict(x)
predictions = pd.DataFrame(probabilities).add_prefix("probability_")
predictions.insert(0, "prediction", probabilities.argmax(axis=1))
predictions.to_csv(sys.argv[3], index=False)
"""
ESTIMATOR_METHODS_SCRIPT = """
import time
from peerfit.estimators import PeerClassifier, PeerRegressor
arguments_by_method = {"fit": (x, y), "score": (x, y.fillna(0))}
for model, method_names in (
    (PeerClassifier(), ("fit", "predict", "predict_proba", "score")),
    (PeerRegressor(), ("fit", "predict", "predict_interval", "score")),
):
    for name in method_names:
        start_time = time.process_time()
        getattr(model, name)(*arguments_by_method.get(name, (x,)))
        print(f"{type(model).__name__}.{name} {time.process_time() - start_time:.2f}", end="  ")
"""
SINGLE_ROW_SCRIPT = """
import time
import timeit
from peerfit.estimators import PeerClassifier
model = PeerClassifier().fit(x, y)
row = x[:1]
seconds = timeit.timeit(lambda: model.predict_proba(row), timer=time.process_time, number=100)
print(f"{seconds / 100:.4f}")
"""


def measure_script(script, csv_path, *arguments):
    """Measure Python running `script`, with `csv_path` read into the variables `x` and `y`."""
    return measure_process(sys.executable, "-c", READ_CSV_SCRIPT + script, csv_path, *arguments)


def measure_simulation(csv_path, *options, repeat_count=1):
    """Time `peerfit simulate csv_path` with `options`, `repeat_count` times.

    Return the `ProcessMeasurement` of the run with the median wall time.
    """
    command = (*PEERFIT_COMMAND, "simulate", csv_path, "--target", "target", "--json", *options)
    return measure_median_run(*command, repeat_count=repeat_count)


def measure_peer(peer_directory):
    """Measure `peerfit peer` on a `peer_directory` that `peerfit split` wrote."""
    return measure_process(
        *(*PEERFIT_COMMAND, "peer", peer_directory.with_name("federation.toml")),
        *("--identity", peer_directory),
        *("--data", peer_directory / "data.csv"),
        *("--out", peer_directory / "model"),
    )


def measure_large_dataset():
    """auto on 100,000 x 50, 1% labelled, 8 peers, against LabelSpreading on the pooled rows"""
    train_path = write_clustered_csv(100_000)
    test_path = write_clustered_csv(10_000, labelled_fraction=1)
    baseline = measure_script(LABEL_SPREADING_SCRIPT, train_path, test_path)
    yield "LabelSpreading", f"{baseline}, error {float(baseline.stdout):.1%}"
    run = measure_script(PEER_CLASSIFIER_SCRIPT, train_path, test_path)
    speedup = baseline.wall_seconds / run.wall_seconds
    yield "PeerClassifier", f"{run}, error {float(run.stdout):.1%}: {speedup:.1f}x faster"
    for runtime in ("local", "processes"):
        run = measure_simulation(
            train_path, *TRAINING_OPTIONS, "--runtime", runtime, "--out", "model"
        )
        speedup = baseline.wall_seconds / run.wall_seconds
        yield f"simulate, {runtime}", f"{run}: {speedup:.1f}x faster"
    run = measure_simulation(train_path, "--peers", 8, "--test", test_path)
    yield "with the comparison", f"{run}, error {json.loads(run.stdout)['test']['together']:.1%}"


def measure_million_rows():
    """auto on 1,000,000 x 50 (400 MB as float64), 1% labelled, 8 peers, against 100,000 rows"""
    for name, test_options in (("simulate", ("--test", 0)), ("with the comparison", ())):
        options = ("--peers", 8, "--out", "model", *test_options)
        small_run = measure_simulation(write_clustered_csv(100_000), *options)
        large_run = measure_simulation(write_clustered_csv(1_000_000), *options)
        ratio = large_run.wall_seconds / small_run.wall_seconds
        yield name, f"{large_run}: {ratio:.1f}x the time of 100,000"


def measure_prediction():
    """predict on 1,000,000 x 50 from CSV, against pandas and LightGBM on all cores"""
    train_path = write_clustered_csv(100_000)
    measure_simulation(train_path, *TRAINING_OPTIONS, "--out", "model")
    measure_script(LIGHTGBM_FIT_SCRIPT, train_path, "trees")

    def measure_both(path):
        return (
            measure_script(LIGHTGBM_PREDICT_SCRIPT, path, "trees", "lightgbm.csv"),
            measure_process(*PEERFIT_COMMAND, "predict", "model", path, "--out", "peerfit.csv"),
        )

    test_path = write_clustered_csv(10_000, labelled_fraction=1)
    measure_both(test_path)
    baseline_skill = score_prediction_file("lightgbm.csv", test_path)
    skill = score_prediction_file("peerfit.csv", test_path)
    baseline, run = measure_both(write_clustered_csv(1_000_000))
    speedup = baseline.wall_seconds / run.wall_seconds
    yield "LightGBM", f"{baseline}, skill {baseline_skill:.1f}"
    yield "peerfit", f"{run}, skill {skill:.1f}: {speedup:.1f}x faster"


def measure_wide_datasets():
    """auto on 8 peers and 10,000 rows, 5% labelled"""
    runs = []
    for column_count in (2000, 5000):  # Including the target.
        path = write_clustered_csv(10_000, column_count - 1, labelled_fraction=0.05)
        runs.append(measure_simulation(path, *TRAINING_OPTIONS, "--out", "model"))
    narrow_run, wide_run = runs
    ratio = wide_run.wall_seconds / narrow_run.wall_seconds
    yield "2,000 columns", narrow_run
    yield "5,000 columns", f"{wide_run}: {ratio:.1f}x the time"


def measure_commands():
    """Each command, on 50 columns at 1,000 rows and then at 100,000"""
    for row_count, labelled_fraction in DATASET_SIZES:
        path = write_clustered_csv(row_count, labelled_fraction=labelled_fraction)
        labelled_path = write_clustered_csv(row_count, labelled_fraction=1)
        sites_directory = Path(f"sites{row_count}")
        split_options = ("--peers", 2, "--port", FIRST_PORT, "--out", sites_directory)
        for command, *arguments in (
            ("simulate", path, "--target", "target", "--out", "model"),
            ("predict", "model", path, "--out", "out.csv"),
            ("evaluate", "model", labelled_path),
            ("explain", "model", path, "--out", "out.csv"),
            ("adapt", "model", path, "--out", f"adapted{row_count}"),
            ("suggest", "model", path),
            ("split", path, "--target", "target", *split_options),
        ):
            run = measure_process(*PEERFIT_COMMAND, command, *arguments)
            yield f"{command}, {row_count:,} rows", run
        peer_directories = (sites_directory / "peer-1", sites_directory / "peer-2")
        with ThreadPoolExecutor(len(peer_directories)) as executor:
            first_run, _ = executor.map(measure_peer, peer_directories)
        yield f"peer, one of two, {row_count:,} rows", first_run
    for command, *arguments in (
        ("keygen", "north", "--address", f"127.0.0.1:{FIRST_PORT + 2}", "--out", "north"),
        ("init", *sites_directory.glob("*/*.card"), "--target", "target"),
        ("ledger", sites_directory / "peer-1"),
    ):
        yield command, measure_process(*PEERFIT_COMMAND, command, *arguments)


def measure_estimators():
    """CPU seconds in each estimator method, on 50 columns"""
    for row_count, labelled_fraction in DATASET_SIZES:
        path = write_clustered_csv(row_count, labelled_fraction=labelled_fraction)
        yield f"{row_count:,} rows", measure_script(ESTIMATOR_METHODS_SCRIPT, path).stdout.strip()
    path = write_clustered_csv(1000, 240, labelled_fraction=1, category_count=4)
    yield "one row of 241 columns", measure_script(SINGLE_ROW_SCRIPT, path).stdout.strip()


def measure_hdssl():
    """hdssl on 1,000,000 x 50, 1% labelled, 8 peers"""
    path = write_clustered_csv(1_000_000)
    yield "hdssl", measure_simulation(path, *TRAINING_OPTIONS, "--strategy", "hdssl")


def measure_peer_counts():
    """auto on many simulated peers of 100 rows x 20 each, 5% labelled"""
    for encryption, peer_counts in (("off", (100, 1000)), ("on", (25, 100, 200))):
        for peer_count in peer_counts:
            path = write_clustered_csv(100 * peer_count, 20, labelled_fraction=0.05)
            options = ("--peers", peer_count, "--test", 0, "--encryption", encryption)
            yield f"{peer_count} peers, encryption {encryption}", measure_simulation(path, *options)


def measure_encryption():
    """auto on 8 peers with encryption on and off, median of 5"""
    for row_count, labelled_fraction in DATASET_SIZES:
        path = write_clustered_csv(row_count, labelled_fraction=labelled_fraction)
        for runtime in ("local", "processes"):
            seconds = {}
            for mode in ("on", "off"):
                options = (*TRAINING_OPTIONS, "--runtime", runtime, "--encryption", mode)
                seconds[mode] = measure_simulation(path, *options, repeat_count=5).wall_seconds
            ratio = seconds["on"] / seconds["off"]
            yield f"{row_count:,} rows, {runtime}", f"{seconds['on']:.2f} s on: {ratio:.2f}x off"


def measure_dataset_shapes():
    """auto on 8 peers: 20,000 x 50 with 4 classes and 5% labelled, varying one parameter"""
    for name, overrides in {
        "no change": {},
        "200 columns": {"column_count": 200},
        "100 classes": {"class_count": 100},
        "a category of 10,000 values": {"category_count": 10_000},
        "all rows labelled": {"labelled_fraction": 1},
    }.items():
        path = write_clustered_csv(20_000, **{"labelled_fraction": 0.05, **overrides})
        options = (*TRAINING_OPTIONS, "--task", "classification", "--out", "model")
        yield name, measure_simulation(path, *options)


def measure_column_split():
    """auto on a column split of 50 columns among 3 peers, 1% labelled, ID matching included"""
    options = ("--split", "columns", "--peers", 3, "--test", 0)
    for row_count in (100_000, 1_000_000):
        yield f"{row_count:,} rows", measure_simulation(write_clustered_csv(row_count), *options)


def measure_help():
    """peerfit --help, median of 11"""
    yield "--help", measure_median_run(*PEERFIT_COMMAND, "--help", repeat_count=11)


CASES = {
    "help": measure_help,
    "commands": measure_commands,
    "estimators": measure_estimators,
    "large": measure_large_dataset,
    "predict": measure_prediction,
    "million": measure_million_rows,
    "wide": measure_wide_datasets,
    "shapes": measure_dataset_shapes,
    "columns": measure_column_split,
    "papers": measure_hdssl,
    "peers": measure_peer_counts,
    "encryption": measure_encryption,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, metavar="CASE", help=", ".join(CASES))
    case_names = parser.parse_args().cases or CASES
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for case_name in case_names:
            measure_case = CASES[case_name]
            print(measure_case.__doc__)
            for name, result in measure_case():
                print(f"  {name:32}{result}", flush=True)


if __name__ == "__main__":
    main()
