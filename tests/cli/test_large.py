"""Tests of `peerfit simulate` on a large table, under a memory limit."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

ROW_COUNT = 200_000
FEATURE_COUNT = 20
LABELLED_FRACTION = 0.02
MEMORY_LIMIT_KIB = 4_000_000
MAX_TEST_ERROR = 0.1
EXPECTED_STAGES = [
    "Reading the data",
    "Summarising the columns",
    "Fitting the model",
    "Training each site alone, and all pooled",
]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_200_000_rows_train_within_4_gb_and_log_progress(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(FEATURE_COUNT, ROW_COUNT)).round(4)
    unlabelled_mask = rng.random(ROW_COUNT) > LABELLED_FRACTION
    columns = {f"x{index}": values for index, values in enumerate(x)}
    columns["target"] = pa.array(np.where(x[0] + x[1] > 0, "yes", "no"), mask=unlabelled_mask)
    csv.write_csv(pa.table(columns), tmp_path / "rows.csv")

    command = '"$0" -m peerfit.cli simulate rows.csv --target target --json'
    script = f"ulimit -v {MEMORY_LIMIT_KIB}; {command}"
    process = subprocess.run(
        ["bash", "-ec", script, sys.executable], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["test"]["together"] < MAX_TEST_ERROR
    log_lines = process.stderr.splitlines()
    logged_stages = [line.removesuffix("...") for line in log_lines if line.endswith("...")]
    assert logged_stages == EXPECTED_STAGES
