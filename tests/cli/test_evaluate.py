"""Tests of `peerfit evaluate`, with scikit-learn's metrics as the reference."""

import numpy as np
import pandas as pd
import pytest
from commands import run_peerfit
from scipy.special import logit
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from synthetic_patients import (
    TARGET_COLUMNS,
    make_patient_frame,
    run_csv_command,
    train_patient_model,
    write_patient_csv,
)

TEST_FRAME = make_patient_frame(1500, seed=1)
TEST_FILE_NAME = "new.csv"
# The width of a normal 95% confidence interval, in standard deviations.
INTERVAL_WIDTH_IN_STDS = 3.92


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    """For each target, a directory with a trained model and `TEST_FRAME` as a CSV file."""
    directories = {}
    for target in TARGET_COLUMNS:
        directory = train_patient_model(tmp_path_factory.mktemp(target), target, "--test", 0)
        write_patient_csv(TEST_FRAME, target, directory / TEST_FILE_NAME)
        directories[target] = directory
    return directories


def evaluate_model(model_directory, *options, data_path=None):
    """Return the JSON output of `evaluate` on `data_path`, which defaults to the test file."""
    data_path = data_path or model_directory / TEST_FILE_NAME
    return run_peerfit("evaluate", model_directory, data_path, "--json", *options).json


def predict_test_rows(model_directory, *options):
    return run_csv_command("predict", model_directory, model_directory / TEST_FILE_NAME, *options)


def compute_calibration_slope(is_positive, probabilities):
    unregularised_model = LogisticRegression(alpha=1e-12, tol=1e-9)
    return unregularised_model.fit(logit(probabilities)[:, None], is_positive).coef_[0, 0]


def compute_reference_metrics(y_true, predictions):
    """Return scikit-learn's metrics for the `predict` command's output, keyed as in `evaluate`."""
    if y_true.dtype == float:
        return {
            "skill": metrics.r2_score(y_true, predictions.prediction),
            "rmse": metrics.root_mean_squared_error(y_true, predictions.prediction),
            "mae": metrics.mean_absolute_error(y_true, predictions.prediction),
            "constant": y_true.std(ddof=0),
        }
    probabilities = predictions.filter(like="probability").to_numpy()
    one_hot = pd.get_dummies(y_true).to_numpy()
    class_count = probabilities.shape[1]
    scored_classes = [1] if class_count == 2 else range(class_count)
    calibration_slopes = [
        compute_calibration_slope(one_hot[:, index], probabilities[:, index])
        for index in scored_classes
    ]
    return {
        "skill": metrics.r2_score(one_hot, probabilities, multioutput="variance_weighted"),
        "error": metrics.zero_one_loss(y_true, predictions.prediction),
        "auc": metrics.roc_auc_score(one_hot, probabilities),
        "average_precision": metrics.average_precision_score(
            one_hot[:, scored_classes], probabilities[:, scored_classes]
        ),
        "log_loss": metrics.log_loss(y_true, probabilities / probabilities.sum(1, keepdims=True)),
        "calibration_slope": np.mean(calibration_slopes),
        "constant": 1 - one_hot.mean(0).max(),
    }


@pytest.mark.parametrize("target", TARGET_COLUMNS)
def test_overall_and_subgroup_metrics_match_scikit_learn(model_directories, target):
    directory = model_directories[target]
    evaluation = evaluate_model(directory, "--by", "habit")
    predictions = predict_test_rows(directory)
    groups = [(evaluation, np.ones(len(TEST_FRAME), bool))]
    for habit in TEST_FRAME.habit.unique():
        groups.append((evaluation["groups"][habit], TEST_FRAME.habit == habit))
    for actual, row_mask in groups:
        expected = compute_reference_metrics(TEST_FRAME[target][row_mask], predictions[row_mask])
        assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-4)
        assert actual["rows"] == row_mask.sum()
        assert actual["intervals"].keys() == expected.keys()

    stdout = run_peerfit("evaluate", directory, directory / TEST_FILE_NAME, "--by", "habit").stdout
    for expected_text in ("Constant baseline", "95% confidence interval", "smokes"):
        assert expected_text in stdout


def test_confidence_intervals_match_a_reference_bootstrap(model_directories):
    directory = model_directories["ill"]
    predictions = predict_test_rows(directory)
    row_count = len(TEST_FRAME)
    resamples = np.random.default_rng(1).integers(row_count, size=(100, row_count))
    bootstrap_metrics = pd.DataFrame(
        compute_reference_metrics(TEST_FRAME.ill.iloc[row_indices], predictions.iloc[row_indices])
        for row_indices in resamples
    )
    for name, (low, high) in evaluate_model(directory)["intervals"].items():
        std = bootstrap_metrics[name].std()
        assert high - low == pytest.approx(INTERVAL_WIDTH_IN_STDS * std, rel=0.25), name
        assert (high + low) / 2 == pytest.approx(bootstrap_metrics[name].mean(), abs=std / 2), name


def test_duplicate_rows_with_one_id_do_not_narrow_the_interval(model_directories, tmp_path):
    frame = TEST_FRAME[:300].assign(person=[f"p{index}" for index in range(300)])
    unique_path = write_patient_csv(frame, "ill", tmp_path / "unique.csv")
    duplicated_path = write_patient_csv(pd.concat([frame] * 9), "ill", tmp_path / "duplicated.csv")

    def measure_auc_interval_width(data_path, *options):
        evaluation = evaluate_model(model_directories["ill"], *options, data_path=data_path)
        return np.ptp(evaluation["intervals"]["auc"])

    unique_width = measure_auc_interval_width(unique_path)
    width_with_ids = measure_auc_interval_width(duplicated_path, "--id", "person")
    width_without_ids = measure_auc_interval_width(duplicated_path)
    assert width_with_ids == pytest.approx(unique_width, rel=0.05)
    assert width_without_ids == pytest.approx(unique_width / np.sqrt(9), rel=0.25)


@pytest.mark.parametrize(("target", "class_name"), [("ill", "yes"), ("ill", "no"), ("grade", "b")])
def test_threshold_is_consistent_between_predict_and_evaluate(
    model_directories, target, class_name
):
    threshold = 0.3
    options = ("--threshold", f"{class_name.upper()}={threshold}")
    predictions = predict_test_rows(model_directories[target], *options)
    evaluation = evaluate_model(model_directories[target], *options)
    y_pred = predictions.prediction == class_name
    y_true = TEST_FRAME[target] == class_name
    assert y_pred.equals(predictions[f"probability_{class_name}"] >= threshold)
    assert 0 < y_pred.mean() < 1
    expected_error = np.mean(predictions.prediction != TEST_FRAME[target])
    assert evaluation["error"] == pytest.approx(expected_error)
    (threshold_row,) = (row for row in evaluation["thresholds"] if row["threshold"] == threshold)
    for actual in (threshold_row, evaluation):
        assert actual["recall"] == pytest.approx(metrics.recall_score(y_true, y_pred))
        assert actual["precision"] == pytest.approx(metrics.precision_score(y_true, y_pred))


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_note_names_a_class_that_is_never_predicted(model_directories, tmp_path, command):
    low_risk_frame = TEST_FRAME[(TEST_FRAME.age < 45) & (TEST_FRAME.habit != "smokes")]
    data_path = write_patient_csv(low_risk_frame, "ill", tmp_path / "low_risk.csv")
    arguments = (command, model_directories["ill"], data_path)
    assert "never predicts 'yes'" in run_peerfit(*arguments).stderr
    assert "never predicts" not in run_peerfit(*arguments, "--threshold", "yes=0.02").stderr


@pytest.mark.parametrize("target", ["ill", "cost"])
def test_skill_and_auc_are_undefined_for_one_labelled_row(model_directories, tmp_path, target):
    frame = TEST_FRAME[:9].assign(**{target: TEST_FRAME[target][:1]})
    data_path = write_patient_csv(frame, target, tmp_path / "one_label.csv")
    evaluation = evaluate_model(model_directories[target], data_path=data_path)
    assert evaluation["rows"] == 1
    assert evaluation["skill"] is None
    assert evaluation.get("auc") is None
    assert "1 of 9" in run_peerfit("evaluate", model_directories[target], data_path).stderr


def test_empty_subgroup_column_gives_one_subgroup(model_directories, tmp_path):
    data_path = write_patient_csv(TEST_FRAME.assign(ward=None), "ill", tmp_path / "new.csv")
    groups = evaluate_model(model_directories["ill"], "--by", "ward", data_path=data_path)["groups"]
    assert {value: group["rows"] for value, group in groups.items()} == {"": len(TEST_FRAME)}


@pytest.mark.parametrize(
    ("target", "arguments", "expected_message"),
    [
        ("ill", "predict --threshold 0.3", "CLASS=P"),
        ("ill", "predict --threshold yes=30", "from 0 to 1"),
        ("ill", "evaluate --threshold maybe=0.3", "'maybe' is not one of 'no', 'yes'"),
        ("ill", "predict --interval 0.9", "--interval does not apply"),
        ("ill", "evaluate --by lottery", "into bins"),
        ("ill", "evaluate --by habbit", "Did you mean 'habit'"),
        ("cost", "predict --threshold a=0.3", "--threshold does not apply"),
        ("cost", "predict --interval 90", "such as 0.9"),
        ("cost", "explain --class a", "--class does not apply"),
    ],
)
def test_invalid_option_is_rejected(model_directories, target, arguments, expected_message):
    command, *options = arguments.split()
    directory = model_directories[target]
    result = run_peerfit(command, directory, directory / TEST_FILE_NAME, *options)
    assert result.exit_code == 2
    assert result.stdout == ""
    assert expected_message in result.stderr
