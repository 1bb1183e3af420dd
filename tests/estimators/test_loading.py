"""Tests of `load`, which opens a saved model as a fitted estimator, and of `save`."""

import pickle

import numpy as np
import pytest
from commands import run_peerfit
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from synthetic_patients import (
    make_patient_frame,
    run_csv_command,
    train_patient_model,
    write_patient_csv,
)

from peerfit.estimators import PeerClassifier, load

TEST_FRAME = make_patient_frame(600, seed=1)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A directory with a shared model and a site model."""
    directory = train_patient_model(tmp_path_factory.mktemp("run"), "ill", "--test", 0)
    site_frame = make_patient_frame(600, seed=2, risk_shift=1)
    site_data_path = write_patient_csv(site_frame, "ill", directory / "site.csv")
    assert run_peerfit("adapt", directory, site_data_path, "--out", directory).exit_code == 0
    return directory


@pytest.mark.parametrize("shared", [False, True])
def test_loaded_model_matches_predict_command_in_any_column_order(
    model_directory, tmp_path, shared
):
    data_path = write_patient_csv(TEST_FRAME, "ill", tmp_path / "new.csv")
    options = ["--shared"] if shared else []
    expected = run_csv_command("predict", model_directory, data_path, *options)
    estimator = pickle.loads(pickle.dumps(load(str(model_directory), shared)))
    reordered_frame = TEST_FRAME.iloc[:, ::-1].rename(columns=str.upper)
    for frame in (TEST_FRAME, reordered_frame):
        np.testing.assert_allclose(estimator.predict_proba(frame), expected.iloc[:, 1:], atol=1e-6)
    assert estimator.predict(TEST_FRAME[:1]).tolist() == expected.prediction[:1].tolist()
    with pytest.raises(ValueError, match="sport"):
        estimator.predict(TEST_FRAME.drop(columns="sport"))
    with pytest.raises(ValueError, match="frame"):
        estimator.predict(np.zeros((2, 4)))


def test_loaded_model_works_with_pipelines_and_inspection_tools(model_directory):
    x = TEST_FRAME[["lottery", "age", "sport", "habit"]]
    pipeline = make_pipeline(FunctionTransformer(), load(model_directory))
    importances = permutation_importance(
        pipeline, x, TEST_FRAME.ill, scoring="roc_auc", random_state=0
    )
    assert x.columns[importances.importances_mean.argmin()] == "lottery"
    dependence = partial_dependence(load(model_directory), x, ["age"], grid_resolution=4)
    (age_curve,) = dependence["average"]
    assert np.all(np.diff(age_curve) > 0)


def test_load_then_save_preserves_shared_and_site_model_files(model_directory, tmp_path):
    load(model_directory).save(tmp_path)
    for file_name in ("model.safetensors", "site.safetensors"):
        assert (tmp_path / file_name).read_bytes() == (model_directory / file_name).read_bytes()


@pytest.mark.parametrize("classes", [[0, 1], [False, True], [-1, 1], ["10", "x"], [2, 10]])
def test_save_then_load_preserves_class_values_and_array_input(tmp_path, classes):
    x = TEST_FRAME[["age", "sport"]].to_numpy()
    y = np.array(classes)[(TEST_FRAME.ill == "yes").astype(int)]
    estimator = PeerClassifier(strategy="hdssl").fit(x, y)
    estimator.save(str(tmp_path))
    assert load(tmp_path).predict(x).tolist() == estimator.predict(x).tolist()
