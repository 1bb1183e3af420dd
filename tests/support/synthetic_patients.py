"""Synthetic patient data with known feature effects, and helpers to train and predict on it."""

import io

import numpy as np
import pandas as pd
from commands import run_peerfit

# A binary, a three-class and a continuous target.
TARGET_COLUMNS = ("ill", "grade", "cost")


def make_patient_frame(row_count, seed=0, risk_shift=0.0):
    """Return `row_count` patients with four features and all of `TARGET_COLUMNS`.

    Each target increases with a latent risk. `age` and `habit == "smokes"` raise the risk, `sport`
    lowers it, and `lottery` is noise. `risk_shift` is added to every patient's risk.
    """
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.normal(55, 12, row_count).round(),
            "sport": rng.exponential(2, row_count).round(1),
            "habit": rng.choice(["never", "former", "smokes"], row_count),
            "lottery": rng.random(row_count).round(4),
        }
    )
    risk = (frame.age - 55) / 10 - 0.5 * frame.sport + 1.5 * (frame.habit == "smokes") + risk_shift
    is_ill = risk + rng.logistic(size=row_count) > 1.5
    grade_indices = np.digitize(risk + rng.logistic(size=row_count), [-1.5, 0.5])
    cost = 1000 * np.exp(0.4 * risk + 0.5 * rng.normal(size=row_count))
    return frame.assign(
        ill=np.where(is_ill, "yes", "no"),
        grade=np.array(["a", "b", "c"])[grade_indices],
        cost=cost.round(2),
    )


def write_patient_csv(frame, target, path):
    """Write `frame` to `path` without the target columns other than `target`. Return `path`."""
    other_targets = [name for name in TARGET_COLUMNS if name != target]
    frame.drop(columns=other_targets).to_csv(path, index=False)
    return path


def train_patient_model(directory, target, *options, row_count=3000):
    """Run a seeded `simulate` with `options` on `row_count` patients. Return `directory`.

    The training file and the model are both saved in `directory`.
    """
    data_path = write_patient_csv(make_patient_frame(row_count), target, directory / "train.csv")
    result = run_peerfit(
        "simulate", data_path, "--target", target, "--seed", 0, "--out", directory, *options
    )
    assert result.exit_code == 0, result.stderr
    return directory


def run_csv_command(*arguments):
    """Run `peerfit` with `arguments`, assert success, and return its CSV output as a data frame."""
    result = run_peerfit(*arguments)
    assert result.exit_code == 0, result.stderr
    return pd.read_csv(io.StringIO(result.stdout))
