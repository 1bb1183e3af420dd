"""Checks of interval coverage, site verdicts, feature importance, and the speed of saved models.

    python benchmarks/decisions.py coverage|verdict|importance|speed TABLE...

A verdict states whether joining the federation helped or hurt a site's accuracy, or is unclear.
Each table is a CSV file whose last column is `target`.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from peerfit.cli.main import app
from peerfit.estimators import load

SITE_COUNT = 4
VERDICT_SITE_COUNT = 3
VERDICT_REPEAT_COUNT = 20
SINGLE_ROW_REPEAT_COUNT = 200


def run_peerfit(*arguments):
    """Run `peerfit` in this process, without start-up time. Return its stdout and CPU seconds."""
    stdout = io.StringIO()
    start_time = time.process_time()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(io.StringIO()):
        app([str(argument) for argument in arguments], standalone_mode=False)
    return stdout.getvalue(), time.process_time() - start_time


def write_csv(frame, stem):
    """Write `frame` to `stem`.csv in the working directory, and return that file name."""
    frame.to_csv(f"{stem}.csv", index=False)
    return f"{stem}.csv"


def run_simulation(*arguments):
    """Run `peerfit simulate` with `arguments`, and return its parsed JSON result."""
    stdout, _ = run_peerfit("simulate", *arguments, "--target", "target", "--json")
    return json.loads(stdout)


def measure_coverage(frame):
    """Print the test coverage of 90% prediction intervals, with 100% and 5% of `frame` labelled."""
    train_count = len(frame) * 3 // 4
    test_frame = frame[train_count:]
    test_path = write_csv(test_frame, "test")
    site_indices = np.arange(train_count) * SITE_COUNT // train_count
    for label_stride in (1, 20):
        train_frame = frame[:train_count].assign(target=frame.target[:train_count:label_stride])
        paths = [write_csv(rows, index) for index, rows in train_frame.groupby(site_indices)]
        run_simulation(*paths, "--test", 0, "--out", "run")
        run_peerfit("adapt", "run", paths[0], "--out", "run")
        for model_name, flags in {"shared": ["--shared"], "site": []}.items():
            stdout, _ = run_peerfit("predict", "run", test_path, "--interval", 0.9, *flags)
            intervals = pd.read_csv(io.StringIO(stdout)).set_index(test_frame.index)
            coverage = test_frame.target.between(intervals.low, intervals.high).mean()
            print(f"  {1 / label_stride:.0%} labelled, {model_name} model: {coverage:.1%}")


def count_verdicts(frame):
    """Print how often joining is judged "helped", "hurt" or "unclear", on samples of `frame`.

    All sites but the first have shuffled labels. The first site's verdicts and the overall verdicts
    are counted separately.
    """
    for rows_per_site in (200, 1000):
        verdict_counts = Counter()
        for seed in range(VERDICT_REPEAT_COUNT):
            row_count = min(VERDICT_SITE_COUNT * rows_per_site, len(frame))
            sample = frame.sample(row_count, random_state=seed)
            rng = np.random.default_rng(seed)
            paths = []
            for site_index in range(VERDICT_SITE_COUNT):
                rows = sample[site_index::VERDICT_SITE_COUNT]
                if site_index > 0:
                    rows = rows.assign(target=rng.permutation(rows.target))
                paths.append(write_csv(rows, site_index))
            result = run_simulation(*paths)
            verdict_counts[result["members"][0]["test"]["verdict"]] += 1
            verdict_counts[f"overall {result['test']['verdict']}"] += 1
        print(f"  {rows_per_site} rows per site: {dict(sorted(verdict_counts.items()))}")


def rank_noise_feature(frame):
    """Print the importance and rank of a column of random numbers added to `frame`."""
    frame = frame.assign(random_noise=np.random.default_rng(0).random(len(frame)))
    run_simulation(write_csv(frame, "all"), "--out", "run")
    importances = json.loads(Path("run/result.json").read_text())["importance"]
    rank = list(importances).index("random_noise") + 1
    skill_loss = 100 * importances["random_noise"]
    print(f"  rank {rank} of {len(importances)}, with {skill_loss:.2f} points of skill")


def measure_speed(frame):
    """Print the CPU time of `predict`, `explain` and `evaluate` for a model trained on `frame`."""
    run_simulation(write_csv(frame, "all"), "--test", 0, "--out", "run")
    site_path = write_csv(frame[::SITE_COUNT], "site")
    run_peerfit("adapt", "run", site_path, "--out", "run")
    run_peerfit("evaluate", "run", site_path)  # A warm-up, so that imports are not timed.
    for row_count in (20_000, 200_000):
        path = write_csv(frame.sample(row_count, replace=True, random_state=0), "test")
        timings = []
        for command in ("predict", "explain", "evaluate"):
            _, seconds = run_peerfit(command, "run", path)
            timings.append(f"{command} {seconds:.2f} s")
        print(f"  {row_count:,} rows:", ", ".join(timings))
    model = load("run")
    row = frame[:1]
    start_time = time.process_time()
    for _ in range(SINGLE_ROW_REPEAT_COUNT):
        model.predict(row)
    seconds_per_call = (time.process_time() - start_time) / SINGLE_ROW_REPEAT_COUNT
    print(f"  one row in Python: {1000 * seconds_per_call:.1f} ms")


CHECKS = {
    "coverage": measure_coverage,
    "verdict": count_verdicts,
    "importance": rank_noise_feature,
    "speed": measure_speed,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("tables", nargs="+", type=Path, metavar="TABLE")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for path in options.tables:
        print(path.name, flush=True)
        frame = pd.read_csv(path)
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            CHECKS[options.check](frame)


if __name__ == "__main__":
    main()
