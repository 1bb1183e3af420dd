"""Tests of `PeerClassifier` and `PeerRegressor`: the scikit-learn API, labels, peers, privacy."""

import doctest
import pickle
import re
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import run_peerfit
from sklearn.datasets import make_blobs, make_regression
from sklearn.metrics import mean_absolute_error, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_regressors_train, parametrize_with_checks
from tables import make_clinic_rows

from peerfit.estimators import PeerClassifier, PeerRegressor, classifier, labelled_scorer, regressor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Two linearly separable clusters.
X_BLOBS, Y_BLOBS = make_blobs(60, centers=[[0, 0], [9, 9]], random_state=0)
MIN_ACCURACY_ON_SEPARABLE_DATA = 0.95


def make_hdssl_classifier(**parameters):
    """Return a classifier that defaults to `hdssl`, which is fast and adds no noise."""
    return PeerClassifier(**{"strategy": "hdssl", **parameters})


def hide_labels(labels, marker, labelled_count=20):
    """Return `labels` as a list, with `marker` for all but the first `labelled_count`."""
    return labels[:labelled_count] + [marker] * (len(labels) - labelled_count)


@parametrize_with_checks([PeerClassifier(), PeerRegressor()])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_non_private_regressor_passes_scikit_learn_score_check():
    check_regressors_train("PeerRegressor", PeerRegressor(disclosure="open"))


@pytest.mark.parametrize("module", [classifier, regressor])
def test_docstring_examples_pass(module):
    results = doctest.testmod(module)
    assert (results.failed, results.attempted) == (0, 4)


def test_documentation_examples_run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, {})
    printed_accuracy = float(capsys.readouterr().out.split()[0])
    assert printed_accuracy > 0.85


@pytest.mark.parametrize("marker", [-1, None, np.nan])
@pytest.mark.parametrize(
    "make_container",
    [list, partial(np.array, dtype=object), pd.Series, np.array],
    ids=["list", "object array", "series", "array"],
)
def test_string_labels_with_unlabelled_rows(make_container, marker):
    y_true = np.array(["cat", "dog"])[Y_BLOBS].tolist()
    y_partial = make_container(hide_labels(y_true, marker))
    estimator = make_hdssl_classifier().fit(X_BLOBS, y_partial)
    assert estimator.classes_.tolist() == ["cat", "dog"]
    assert estimator.predict(X_BLOBS).tolist() == y_true
    assert estimator.score(X_BLOBS, y_partial) == 1


@pytest.mark.parametrize(
    ("classes", "marker"), [([-1, 1], None), ([-1, 1], np.nan), ([0, 1], -1), (["A", "a"], None)]
)
def test_minus_one_is_a_class_only_if_the_other_is_plus_one(classes, marker):
    y_true = [classes[index] for index in Y_BLOBS]
    estimator = make_hdssl_classifier().fit(X_BLOBS, hide_labels(y_true, marker))
    assert estimator.predict(X_BLOBS).tolist() == y_true


def make_mixed_type_data():
    """Return a frame with ID, numeric, date, categorical and boolean columns, and its labels."""
    header, *rows = make_clinic_rows(200)
    frame = pd.DataFrame(rows, columns=header).astype({"seen": "datetime64[s]"})
    frame["patient"] = "P" + frame["patient"]
    frame["floor"] = pd.Categorical([1, 2, 3, None] * 50)
    frame["paid"] = pd.array([True, False, None, True] * 50, "boolean")
    frame.loc[:3, ["dose", "ward", "seen"]] = None
    labels = frame.pop("outcome")
    return frame, labels


def test_predictions_for_mixed_type_frame_match_the_predict_command(tmp_path):
    frame, y = make_mixed_type_data()
    with pytest.warns(UserWarning, match="'patient' is left out"):
        estimator = make_hdssl_classifier().fit(frame, y)
    assert estimator.model_.schema.columns == {
        "dose": "number",
        "floor": "category",
        "paid": "category",
        "seen": "date",
        "ward": "category",
    }
    assert estimator.score(frame, y) > 0.9
    expected = estimator.predict_proba(frame)
    np.testing.assert_allclose(estimator.predict_proba(frame[5:6]), expected[5:6])

    estimator.model_.save(str(tmp_path))
    frame.to_csv(tmp_path / "new.csv")
    run_peerfit("predict", tmp_path, tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    actual = pd.read_csv(tmp_path / "out.csv")[["probability_Well", "probability_ill"]]
    np.testing.assert_allclose(actual, expected, atol=1e-8)


def test_peer_argument_determines_the_peer_count():
    def count_exchanges(peer=None):
        estimator = make_hdssl_classifier(peers=2, topology="line")
        return estimator.fit(X_BLOBS, Y_BLOBS, peer=peer).n_exchanges_

    two_peer_exchange_count = count_exchanges()
    assert count_exchanges(peer=list("ab" * 30)) == two_peer_exchange_count
    assert count_exchanges(peer=np.arange(60) % 6) > two_peer_exchange_count
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        count_exchanges(peer=[1, 2])


def test_grid_search_over_a_pipeline_with_partly_labelled_rows():
    x, y = make_regression(300, 3, random_state=0)
    y[::2] = np.nan
    pipeline = make_pipeline(StandardScaler(), PeerRegressor(strategy="hdssl"))
    parameter_grid = {"peerregressor__settings": [{"nodes": 1}, {"nodes": 50}]}
    search = GridSearchCV(pipeline, parameter_grid, cv=2, error_score="raise")
    search.fit(x, y, peerregressor__peer=np.arange(300) % 3)
    assert search.best_params_ == {"peerregressor__settings": {"nodes": 50}}
    assert search.best_score_ > 0.8


@pytest.mark.parametrize("strategy", ["auto", "vdssl"])
def test_column_split_classifies_separable_data(strategy):
    x, y = make_blobs(400, centers=[[0] * 12, [9] * 12], random_state=0)
    estimator = PeerClassifier(split="columns", strategy=strategy).fit(x, y)
    assert estimator.score(x, y) > MIN_ACCURACY_ON_SEPARABLE_DATA


def test_model_is_protected_only_with_declared_classes():
    x, y = make_blobs(200, centers=[[0, 0], [6, 6]], random_state=0)
    y[0] = 7  # A class with a single row.
    with pytest.warns(UserWarning, match="not protected, as its classes were read from y"):
        assert not PeerClassifier().fit(x, y).details_["protected"]
    for first_row in 0, 1:
        estimator = PeerClassifier().fit(x[first_row:], y[first_row:], classes=[7, 1, 0])
        assert estimator.details_["protected"]
        assert estimator.classes_.tolist() == [0, 1, 7]
    with pytest.raises(ValueError, match="the label 7, which is not in `classes`"):
        PeerClassifier().fit(x, y, classes=[0, 1])


def test_unobserved_declared_class_does_not_shift_the_labels():
    x, y = make_blobs(200, centers=[[0, 0], [9, 9]], random_state=0)
    y_true = np.array(["b", "c"], object)[y]
    y_partial = np.where(np.arange(200) % 2, y_true, -1)
    estimator = PeerClassifier(disclosure="open").fit(x, y_partial, classes=["c", "a", "b"])
    assert np.mean(estimator.predict(x) == y_true) > MIN_ACCURACY_ON_SEPARABLE_DATA


def test_private_fit_rejects_a_column_type_inferred_from_one_cell():
    x = np.array([[row_index / 7, None] for row_index in range(20)], object)
    x[3, 1] = "HIV"
    with pytest.raises(ValueError, match="one row would decide if column 'x2'"):
        PeerRegressor().fit(x, np.arange(20.0))


def test_default_fit_is_protected_and_random():
    x, y = make_blobs(600, centers=[[0, 0], [3, 3]], random_state=0)
    first = PeerClassifier().fit(x, y, classes=[0, 1])
    second = PeerClassifier().fit(x, y, classes=[0, 1])
    assert first.details_["protected"]
    assert first.details_["epsilon"] == pytest.approx(4.4, abs=0.05)
    assert not np.array_equal(first.predict_proba(x), second.predict_proba(x))


def test_seeded_fit_is_reproducible_and_warns_that_it_is_unprotected():
    x, y = make_blobs(600, centers=[[0, 0], [3, 3]], random_state=0)
    with pytest.warns(UserWarning, match="not protected"):
        first = PeerClassifier(random_state=1).fit(x, y)
    second = PeerClassifier(random_state=1).fit(x, y)
    assert not first.details_["protected"]
    np.testing.assert_array_equal(first.predict_proba(x), second.predict_proba(x))


def test_pickled_estimator_contains_no_training_values():
    max_chance_matches = 2  # The four bytes of a float32 can occur by chance.
    training_values = [*X_BLOBS.ravel(), *X_BLOBS.astype(np.float32).ravel()]

    def count_training_values(instance):
        pickled = pickle.dumps(instance)
        return sum(value.tobytes() in pickled for value in training_values)

    assert count_training_values(X_BLOBS.T.astype(np.float32)) > max_chance_matches
    assert count_training_values(PeerClassifier().fit(X_BLOBS, Y_BLOBS)) <= max_chance_matches


def test_failed_refit_preserves_the_fitted_state():
    estimator = make_hdssl_classifier().fit(X_BLOBS, np.array(["cat", "dog"])[Y_BLOBS])
    expected = estimator.predict(X_BLOBS)
    with pytest.raises(ValueError, match="inconsistent numbers"):
        estimator.fit(np.hstack([X_BLOBS, X_BLOBS]), np.array(["b", "a"])[Y_BLOBS], peer=[1, 2])
    np.testing.assert_array_equal(estimator.predict(X_BLOBS), expected)


def test_site_model_matches_the_local_prevalence():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 3))
    site_names = np.array(["north", "south", "west"] * 1000)
    thresholds = np.where(site_names == "north", 0, 2.5)
    y = (x[:, 0] + rng.logistic(size=3000) > thresholds).astype(int)
    y_partial = np.where(site_names == "west", -1, y)
    estimator = PeerClassifier(random_state=0).fit(x, y_partial, peer=site_names)

    per_row_probabilities = estimator.predict_proba(x, peer=site_names)
    for site_name in ("north", "south"):
        site_mask = site_names == site_name
        site_probabilities = estimator.predict_proba(x, peer=site_name)[site_mask]
        assert site_probabilities[:, 1].mean() == pytest.approx(y[site_mask].mean(), abs=0.03)
        np.testing.assert_allclose(per_row_probabilities[site_mask], site_probabilities, atol=1e-6)
    # A site with no labels uses the shared model.
    np.testing.assert_array_equal(
        estimator.predict_proba(x, peer="west"), estimator.predict_proba(x)
    )
    with pytest.raises(ValueError, match="The peers are: 'north'"):
        estimator.predict(x, peer="east")


def test_labelled_scorer_skips_unlabelled_rows_in_classification():
    x, y = make_blobs(200, centers=[[0, 0], [1, 1]], random_state=0)
    y_partial = np.where(np.arange(200) < 120, y, -1)
    estimator = make_hdssl_classifier().fit(x, y_partial)
    scorer = pickle.loads(pickle.dumps(labelled_scorer("roc_auc")))
    expected = roc_auc_score(y[:120], estimator.predict_proba(x[:120])[:, 1])
    assert scorer(estimator, x, y_partial) == expected


def test_labelled_scorer_skips_nan_but_not_minus_one_in_regression():
    x, _ = make_blobs(200, centers=[[0, 0], [1, 1]], random_state=0)
    y = x[:, 0] ** 2
    y[0] = -1
    y[120:] = np.nan
    estimator = PeerRegressor(strategy="hdssl").fit(x, y)
    expected = -mean_absolute_error(y[:120], estimator.predict(x[:120]))
    assert labelled_scorer("neg_mean_absolute_error")(estimator, x, y) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("parameters", "expected_message"),
    [
        ({"peers": 0}, "peers must be"),
        ({"strategy": "best"}, "Unknown strategy"),
        ({"settings": {"nods": 3}}, "no setting 'nods'"),
    ],
)
def test_error_names_the_invalid_parameter(parameters, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        make_hdssl_classifier(**parameters).fit(X_BLOBS, Y_BLOBS)


def test_warnings_are_attributed_to_the_calling_file():
    frame = pd.DataFrame(
        {
            "weight": [f"{60 + row_index} kg" for row_index in range(40)],
            "name": [f"p{row_index}" for row_index in range(40)],
        }
    )
    with pytest.warns(UserWarning) as recorded_warnings:
        PeerClassifier(peers=2).fit(frame, np.arange(40) % 2)
    assert len(recorded_warnings) > 1
    assert {warning.filename for warning in recorded_warnings} == {__file__}
