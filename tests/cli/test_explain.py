"""Tests of `peerfit explain`, and of the feature importances in `result.json`."""

import json
from pathlib import Path

import numpy as np
import pytest
from commands import run_peerfit
from scipy.special import expit
from synthetic_patients import (
    TARGET_COLUMNS,
    make_patient_frame,
    run_csv_command,
    train_patient_model,
    write_patient_csv,
)

TEST_FRAME = make_patient_frame(400, seed=1)
VERSION_1_DIRECTORY = Path(__file__).parents[1] / "formats" / "version-1"


def assert_attributions_sum_to_predictions(model_path, data_path, *options):
    """Assert that `explain` with `options` is additive and matches `predict`. Return its output."""
    explanations = run_csv_command("explain", model_path, data_path, *options)
    predictions = run_csv_command("predict", model_path, data_path)
    attributions = explanations.loc[:, "base":].drop(columns="score")
    np.testing.assert_allclose(attributions.sum(axis=1), explanations.score, atol=1e-9)
    if "class" in explanations:
        expected_probabilities = [
            predictions[f"probability_{class_name}"][row_index]
            for row_index, class_name in enumerate(explanations["class"])
        ]
        np.testing.assert_allclose(expit(explanations.score), expected_probabilities, atol=1e-5)
    else:
        np.testing.assert_allclose(explanations.score, predictions.prediction, rtol=1e-4, atol=1e-2)
    return explanations


@pytest.mark.parametrize("target", TARGET_COLUMNS)
@pytest.mark.parametrize(
    "training_options", ["", "--strategy hdssl", "--split columns --peers 2 --disclosure open"]
)
def test_attributions_are_additive_and_match_the_true_effects(tmp_path, target, training_options):
    model_directory = train_patient_model(tmp_path, target, *training_options.split())
    frame_with_missing = TEST_FRAME.assign(lottery=TEST_FRAME.lottery[::2])
    data_path = write_patient_csv(frame_with_missing, target, tmp_path / "new.csv")
    options = ["--class", "c"] if target == "grade" else []
    explanations = assert_attributions_sum_to_predictions(model_directory, data_path, *options)
    assert explanations.age.corr(TEST_FRAME.age, "spearman") > 0.7
    assert explanations.sport.corr(TEST_FRAME.sport, "spearman") < -0.6
    assert explanations.groupby(TEST_FRAME.habit).habit.mean().idxmax() == "smokes"

    summary = json.loads((model_directory / "result.json").read_text())
    assert list(summary["importance"])[-1] == "lottery"
    assert summary["importance"]["lottery"] < 0.01
    (age_effect,) = (effect for effect in summary["effects"] if effect["column"] == "age")
    assert age_effect["direction"] == ("falls" if age_effect["class"] == "a" else "rises")
    if target == "grade":  # Without --class, each row's predicted class is explained.
        predicted_classes = run_csv_command("predict", model_directory, data_path).prediction
        explanations = assert_attributions_sum_to_predictions(model_directory, data_path)
        assert explanations["class"].equals(predicted_classes)


@pytest.mark.parametrize(
    "model_path", sorted(VERSION_1_DIRECTORY.glob("*.safetensors")), ids=lambda path: path.stem
)
def test_version_1_models_have_additive_attributions(model_path):
    assert_attributions_sum_to_predictions(model_path, VERSION_1_DIRECTORY / "rows.csv")


def test_output_header_deduplicates_reserved_names_and_escapes_formulas(tmp_path):
    new_names = {"age": "score", "sport": "=A1", "lottery": "base"}
    frame = make_patient_frame(300).rename(columns=new_names)
    frame["Class"] = [f"p{index}" for index in range(300)]
    data_path = write_patient_csv(frame, "ill", tmp_path / "a.csv")
    options = ("--target", "ill", "--id", "Class", "--strategy", "hdssl", "--test", 0)
    assert run_peerfit("simulate", data_path, *options, "--out", tmp_path).exit_code == 0
    header = run_csv_command("explain", tmp_path, data_path).columns.tolist()
    assert header == ["id", "class", "base", "'=A1", "base (2)", "habit", "score (2)", "score"]
