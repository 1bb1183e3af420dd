"""The comparison of federated training with local and centralised baselines."""

import numpy as np
import pytest
from commands import run_peerfit
from site_processes import build_peer_arguments, create_federation_directory
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from synthetic_patients import make_patient_frame, write_patient_csv

from peerfit.evaluation.comparison import ModelComparison

# The smallest difference in skill score that counts as clearly worse.
MIN_SKILL_DIFFERENCE = 0.05


def run_simulation(directory, frames_by_site, target, *options):
    """Simulate a federation with one file for each site, and return the JSON summary."""
    paths = [
        write_patient_csv(frame, target, directory / f"{name}.csv")
        for name, frame in frames_by_site.items()
    ]
    return run_peerfit("simulate", *paths, "--target", target, "--json", "--seed", 0, *options).json


def compute_linear_model_skill(training_frame, test_frame, target):
    """Return the test skill score of scikit-learn's ridge or logistic regression."""

    def select_features(frame):
        return frame[["age", "sport", "lottery"]].assign(smokes=frame.habit == "smokes")

    estimator = Ridge() if target == "cost" else LogisticRegression()
    pipeline = make_pipeline(StandardScaler(), estimator)
    pipeline.fit(select_features(training_frame), training_frame[target])
    x_test = select_features(test_frame)
    if target == "cost":
        return r2_score(test_frame.cost, pipeline.predict(x_test))
    return r2_score(test_frame.ill == "yes", pipeline.predict_proba(x_test)[:, 1])


def test_verdict_is_helped_for_a_small_site_but_not_for_a_large_one(tmp_path):
    frames = {"village": make_patient_frame(16, 1), "city": make_patient_frame(4000, 2)}
    test_path = write_patient_csv(make_patient_frame(2000, 3), "ill", tmp_path / "test.csv")

    village, city = run_simulation(tmp_path, frames, "ill", "--test", test_path)["members"]

    assert village["name"] == "village"
    assert village["test"]["verdict"] == "helped"
    assert city["name"] == "city"
    assert city["test"]["verdict"] != "helped"


def test_verdict_is_not_helped_when_other_sites_have_permuted_labels(tmp_path):
    frames = {
        name: make_patient_frame(1200, seed) for seed, name in enumerate(["north", "south", "west"])
    }
    for name in ("south", "west"):
        frames[name]["ill"] = np.random.default_rng(0).permutation(frames[name].ill)

    north_metrics = run_simulation(tmp_path, frames, "ill")["members"][0]["test"]

    assert north_metrics["verdict"] != "helped"
    assert north_metrics["rows"] == pytest.approx(300, abs=45)
    assert north_metrics["skill"]["shared"] < north_metrics["skill"]["alone"] - MIN_SKILL_DIFFERENCE


@pytest.mark.parametrize("target", ["ill", "cost"])
def test_local_and_centralised_baselines_match_a_linear_model(tmp_path, target):
    skill_tolerance = 0.01
    training_frame = make_patient_frame(600, 1)
    test_frame = make_patient_frame(1000, 2)
    test_path = write_patient_csv(test_frame, target, tmp_path / "test.csv")
    frames = {"first": training_frame[:300], "second": training_frame[300:]}
    weak_strategy_options = ("--strategy", "hdssl", "--set", "nodes=1")

    summary = run_simulation(tmp_path, frames, target, "--test", test_path, *weak_strategy_options)

    centralised_skill = compute_linear_model_skill(training_frame, test_frame, target)
    local_skill = compute_linear_model_skill(frames["first"], test_frame, target)
    skill_by_method = summary["test"]["skill"]
    assert skill_by_method["pooled"] > centralised_skill - skill_tolerance
    assert skill_by_method["shared"] < centralised_skill - skill_tolerance
    assert summary["members"][0]["test"]["skill"]["alone"] > local_skill - skill_tolerance


def test_false_verdict_rate_for_equal_models_with_clustered_rows():
    trial_count = 100
    max_false_verdict_count = 6  # In each direction, where 2.5 are expected.
    person_count = 60
    rows_per_person = 5
    group_ids = np.repeat(np.arange(person_count), rows_per_person)
    rng = np.random.default_rng(0)

    verdicts = []
    for _ in range(trial_count):
        y = rng.normal(size=person_count)[group_ids]
        site_errors, local_errors = rng.normal(0, 0.5, size=(2, person_count))[:, group_ids]
        predictions = {"site": y + site_errors, "alone": y + local_errors}
        verdicts.append(ModelComparison(y, group_ids, predictions).compute_metrics()["verdict"])

    assert verdicts.count("helped") <= max_false_verdict_count
    assert verdicts.count("hurt") <= max_false_verdict_count


def test_verdict_is_unclear_with_only_two_positive_rows():
    row_count = 500
    y = (np.arange(row_count) < 2).astype(float)
    predictions = {
        "site": np.tile([0.999, 0.001], (row_count, 1)),
        "alone": np.tile([0.9, 0.1], (row_count, 1)),
    }

    metrics = ModelComparison(y, np.arange(row_count), predictions).compute_metrics()

    assert metrics["verdict"] == "unclear"


def test_sweep_reports_skill_for_each_privacy_budget():
    sweep = run_peerfit("simulate", "--sweep", "--json", "--seed", 0, "--peers", 2).json["sweep"]

    assert [run["epsilon"] for run in sweep] == [1, 4.4, 10, 43, None]
    assert sweep[0]["skill"]["shared"] < sweep[-1]["skill"]["shared"] - MIN_SKILL_DIFFERENCE


@pytest.mark.parametrize(
    ("test_option", "expected_message"),
    [
        ("absent.csv", "There is no file"),
        ("narrow.csv", "lacks columns"),
        ("peer-1/data.csv", "is the training file"),
        ("0.0001", "too few labels"),
    ],
)
def test_peer_rejects_invalid_test_option_before_connecting(
    tmp_path, monkeypatch, test_option, expected_message
):
    monkeypatch.chdir(create_federation_directory(tmp_path, 2))
    (tmp_path / "narrow.csv").write_text("a,target\n1,benign\n")

    result = run_peerfit(*build_peer_arguments(tmp_path, "peer-1", "--test", test_option))

    assert result.exit_code == 2
    assert expected_message in result.stderr
    assert "Listening" not in result.stderr
