"""Four peer processes with default settings, against XGBoost's federated mode on the same files.

Times are for whole processes, including start-up, reading and saving. The baseline requires
xgboost==3.2.0, the last release in which federated mode works. --no-rival skips it.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
from csv_files import score_prediction_file
from federated_xgboost import require_xgboost_version
from interactions import LOGIT_FUNCTIONS, draw_dataset
from process_timing import PEERFIT_COMMAND, ProcessMeasurement, measure_process
from pyarrow import csv

PEER_COUNT = 4
TEST_ROW_COUNT = 50_000
TEST_PATH = "test.csv"
# Files are written in batches, because a child process inherits its parent's peak memory figure.
BATCH_SIZE = 25_000
# Keeps the row seeds of different files distinct.
ROW_SEED_STRIDE = 10**9
XGBOOST_TRAINER_PATH = Path(__file__).resolve().with_name("federated_xgboost.py")
# Runs the command that follows in a new network namespace with only a loopback interface.
NAMESPACE_PREFIX = ("unshare", "-rn", "sh", "-c", 'ip link set lo up; exec "$@"', "sh")
XGBOOST_PREDICT_SCRIPT = """
import sys
import pandas as pd
import xgboost
x = pd.read_csv(sys.argv[2]).drop(columns="target")
probabilities = xgboost.Booster(model_file=sys.argv[1]).inplace_predict(x)
predictions = pd.DataFrame({"probability_0": 1 - probabilities, "probability_1": probabilities})
predictions.to_csv(sys.argv[3], index=False)
"""


def write_dataset(path, target_name, formula_seed, row_count, file_index):
    """Write `row_count` rows of `draw_dataset` to the CSV file `path`, seeded by `file_index`."""
    with Path(path).open("wb") as file:
        for start in range(0, row_count, BATCH_SIZE):
            batch_size = min(BATCH_SIZE, row_count - start)
            row_seed = ROW_SEED_STRIDE * file_index + start
            x, y = draw_dataset(target_name, formula_seed, batch_size, row_seed)
            columns = {f"x{index}": values for index, values in enumerate(x.T)}
            batch = pa.table(columns | {"target": y})
            csv.write_csv(batch, file, csv.WriteOptions(include_header=start == 0))


def measure_concurrent_processes(commands):
    """Run `commands` at once. Return elapsed time, total CPU time and the largest peak memory."""
    with tempfile.TemporaryFile("w+") as log:
        start_time = time.perf_counter()
        processes = [
            subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
            for command in commands
        ]
        _, statuses, usages = zip(*(os.wait4(process.pid, 0) for process in processes), strict=True)
        wall_seconds = time.perf_counter() - start_time
        log.seek(0)
        output = log.read()
    if any(statuses):
        sys.exit(output)
    cpu_seconds = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    peak_megabytes = max(usage.ru_maxrss for usage in usages) / 1000
    return ProcessMeasurement(wall_seconds, cpu_seconds, peak_megabytes, output)


def run_peerfit(*arguments):
    """Run the `peerfit` command with `arguments`, and exit if it fails."""
    measure_process(*PEERFIT_COMMAND, *arguments)


def measure_peerfit(csv_paths, first_port):
    """Train one peer per file of `csv_paths`, print the results, and return the elapsed seconds.

    The peers listen on consecutive loopback ports, starting at `first_port`.
    """
    names = [f"site{index}" for index in range(PEER_COUNT)]
    for port, name in enumerate(names, start=first_port):
        run_peerfit("keygen", name, "--address", f"127.0.0.1:{port}", "--out", name)
    card_paths = [next(Path(name).glob("*.card")) for name in names]
    run_peerfit("init", *card_paths, "--target", "target", "--classes", "0,1", "--out", "all.toml")
    peer_command = (*PEERFIT_COMMAND, "peer", "all.toml")
    run = measure_concurrent_processes(
        (*peer_command, "--identity", name, "--data", path, "--out", f"{name}/model")
        for name, path in zip(names, csv_paths, strict=True)
    )
    run_peerfit("predict", "site0/model", TEST_PATH, "--out", "site.csv")
    run_peerfit("predict", "site0/model", TEST_PATH, "--out", "shared.csv", "--shared")
    site_skill = score_prediction_file("site.csv", TEST_PATH)
    shared_skill = score_prediction_file("shared.csv", TEST_PATH)
    print(
        f"  peerfit  {run} per peer, skill {site_skill:.1f} (shared {shared_skill:.1f})", flush=True
    )
    return run.wall_seconds


def measure_xgboost(csv_paths, port, peerfit_seconds):
    """Train federated XGBoost on `csv_paths`, and print its results against `peerfit_seconds`."""
    python = sys.executable
    run = measure_process(
        *NAMESPACE_PREFIX, python, XGBOOST_TRAINER_PATH, port, "trees.json", *csv_paths
    )
    measure_process(python, "-c", XGBOOST_PREDICT_SCRIPT, "trees.json", TEST_PATH, "xgboost.csv")
    skill = score_prediction_file("xgboost.csv", TEST_PATH)
    print(
        f"  XGBoost  {run.wall_seconds:.2f} s ({run.cpu_seconds:.2f} of CPU), skill {skill:.1f}: "
        f"{run.wall_seconds / peerfit_seconds:.2f}x the time",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", choices=LOGIT_FUNCTIONS)
    parser.add_argument("--rows", type=int, default=400_000)
    parser.add_argument("--world", type=int, default=0, help="the seed of the targets' formulas")
    parser.add_argument("--port", type=int, default=17200, help="the first of 5 free ports")
    parser.add_argument("--no-rival", action="store_true", help="skip the XGBoost baseline")
    options = parser.parse_args()
    if not options.no_rival:
        require_xgboost_version()
    for target_name in options.targets or LOGIT_FUNCTIONS:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            write_dataset(TEST_PATH, target_name, options.world, TEST_ROW_COUNT, PEER_COUNT)
            csv_paths = [f"{index}.csv" for index in range(PEER_COUNT)]
            for index, path in enumerate(csv_paths):
                write_dataset(path, target_name, options.world, options.rows // PEER_COUNT, index)
            print(f"{target_name}, {options.rows:,} rows", flush=True)
            peerfit_seconds = measure_peerfit(csv_paths, options.port)
            if not options.no_rival:
                measure_xgboost(csv_paths, options.port + PEER_COUNT, peerfit_seconds)


if __name__ == "__main__":
    main()
