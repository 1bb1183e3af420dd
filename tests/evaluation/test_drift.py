"""Notes on the columns of a site whose distribution differs from the federation's."""

import numpy as np
from commands import run_peerfit
from tables import write_data_file

ROW_COUNT = 600
GLUCOSE_MG_PER_DL_PER_MMOL_PER_L = 18


def write_site_file(directory, name, seed, glucose_divisor=1, sex_names=("male", "female")):
    """Write a site's CSV file, in which the label depends on glucose, and return its path."""
    rng = np.random.default_rng(seed)
    rows = [["glucose", "age", "insured", "sex", "y"]]
    for _ in range(ROW_COUNT):
        glucose = rng.normal(110, 20)
        age = rng.integers(20, 90)
        insured = int(rng.random() < 0.93)
        sex = rng.choice(sex_names)
        label = "b" if glucose > rng.normal(110, 20) else "a"
        rows.append([round(glucose / glucose_divisor, 2), age, insured, sex, label])
    return write_data_file(directory, rows, f"{name}.csv")


def test_different_unit_and_category_spellings_are_reported_for_that_site(tmp_path):
    north_path = write_site_file(tmp_path, "north", seed=0)
    south_path = write_site_file(tmp_path, "south", seed=1)
    shifted_path = write_site_file(
        tmp_path,
        "west",
        seed=2,
        glucose_divisor=GLUCOSE_MG_PER_DL_PER_MMOL_PER_L,
        sex_names=("M", "F"),
    )
    run_directory = tmp_path / "run"
    options = ("--target", "y", "--seed", 0, "--out", run_directory, "--json")

    notes = run_peerfit("simulate", north_path, south_path, shifted_path, *options).json["notes"]

    numeric_drift_notes = [note for note in notes if "lies far" in note]
    assert len(numeric_drift_notes) == 1
    assert "west.csv: column 'glucose' lies far below" in numeric_drift_notes[0]
    assert any("west.csv: column 'sex'" in note for note in notes)
    assert "'glucose' lies far below" in run_peerfit("predict", run_directory, shifted_path).stderr
    assert "lies far" not in run_peerfit("predict", run_directory, north_path).stderr
