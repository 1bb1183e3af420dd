"""Tests of `peerfit adapt`, and of prediction intervals with and without a site model."""

import shutil

import pytest
from commands import run_peerfit
from synthetic_patients import (
    make_patient_frame,
    run_csv_command,
    train_patient_model,
    write_patient_csv,
)

SITE_RISK_SHIFT = 1.7  # Makes the site's costs twice the federation's.
INTERVAL_LEVEL = 0.9
MIN_COVERAGE = 0.87
MAX_COVERAGE = 0.94


@pytest.fixture(scope="module", params=["auto", "hdssl"])
def model_directory(request, tmp_path_factory):
    """A directory with a shared regression model, for each strategy."""
    directory = tmp_path_factory.mktemp("run")
    return train_patient_model(directory, "cost", "--test", 0, "--strategy", request.param)


def adapt_to_site(model_directory, working_directory):
    """Write site.csv in `working_directory`, adapt the model to it, and return the output."""
    site_frame = make_patient_frame(1500, seed=1, risk_shift=SITE_RISK_SHIFT)
    data_path = write_patient_csv(site_frame, "cost", working_directory / "site.csv")
    site_directory = working_directory / "site"
    result = run_peerfit("adapt", model_directory, data_path, "--out", site_directory)
    assert result.exit_code == 0, result.stderr
    return site_directory


def assert_interval_coverage(y_true, predictions):
    coverage = y_true.between(predictions.low, predictions.high).mean()
    assert MIN_COVERAGE <= coverage <= MAX_COVERAGE


def test_site_model_improves_local_r2_and_has_calibrated_intervals(model_directory, tmp_path):
    site_directory = adapt_to_site(model_directory, tmp_path)
    test_frame = make_patient_frame(4000, seed=2, risk_shift=SITE_RISK_SHIFT)
    test_path = write_patient_csv(test_frame, "cost", tmp_path / "new.csv")
    shared_model_bytes = (model_directory / "model.safetensors").read_bytes()
    assert (site_directory / "model.safetensors").read_bytes() == shared_model_bytes
    assert (site_directory / "site.safetensors").stat().st_mode & 0o777 == 0o600

    evaluate_command = ("evaluate", site_directory, test_path, "--json")
    site_r2 = run_peerfit(*evaluate_command).json["skill"]
    shared_r2 = run_peerfit(*evaluate_command, "--shared").json["skill"]
    assert site_r2 > max(0.4, shared_r2 + 0.2)
    shared_predictions = run_csv_command("predict", site_directory, test_path, "--shared")
    assert shared_predictions.equals(run_csv_command("predict", model_directory, test_path))

    predictions = run_csv_command(
        "predict", site_directory, test_path, "--interval", INTERVAL_LEVEL
    )
    assert_interval_coverage(test_frame.cost, predictions)
    scores = run_csv_command("explain", site_directory, test_path).score
    assert scores.tolist() == pytest.approx(predictions.prediction.tolist(), rel=1e-4, abs=0.01)


def test_shared_model_has_calibrated_intervals_or_recommends_adapt(model_directory, tmp_path):
    test_frame = make_patient_frame(4000, seed=2)
    test_path = write_patient_csv(test_frame, "cost", tmp_path / "new.csv")
    command = ("predict", model_directory, test_path, "--interval", INTERVAL_LEVEL)
    if '"hdssl"' in (model_directory / "result.json").read_text():
        assert "peerfit adapt" in run_peerfit(*command).stderr
    else:
        assert_interval_coverage(test_frame.cost, run_csv_command(*command))


def test_site_model_is_never_paired_with_a_different_shared_model(model_directory, tmp_path):
    site_directory = adapt_to_site(model_directory, tmp_path)
    data_path = tmp_path / "site.csv"
    other_directory = tmp_path / "other"
    other_directory.mkdir()
    training_options = ("--test", 0, "--strategy", "hdssl")
    train_patient_model(other_directory, "cost", *training_options, row_count=100)

    result = run_peerfit("adapt", model_directory, data_path, "--out", other_directory)
    assert result.exit_code == 2
    assert "another run's model" in result.stderr
    site_model_path = site_directory / "site.safetensors"
    result = run_peerfit("adapt", site_model_path, data_path, "--out", tmp_path / "unused")
    assert result.exit_code == 2
    assert "is a site model" in result.stderr

    shutil.copy(other_directory / "model.safetensors", site_directory)
    assert "made from another model" in run_peerfit("predict", site_directory, data_path).stderr
    train_patient_model(site_directory, "cost", *training_options, row_count=100)
    assert not site_model_path.exists()


def test_unlabelled_data_is_rejected(model_directory, tmp_path):
    unlabelled_frame = make_patient_frame(50).assign(cost=None)
    data_path = write_patient_csv(unlabelled_frame, "cost", tmp_path / "site.csv")
    result = run_peerfit("adapt", model_directory, data_path, "--out", tmp_path / "site")
    assert result.exit_code == 2
    assert "No row has a label" in result.stderr
    assert not (tmp_path / "site").exists()
