"""VDSSL against centralised solutions of equation 23 of Xie, Liu, Dai and Rong (2020)."""

from dataclasses import replace

import numpy as np
import pytest
from column_splits import (
    MessageRecorder,
    make_column_jobs,
    make_column_partitions,
    make_sign_of_sum_data,
    train_column_split,
)
from sklearn.linear_model import ElasticNet

from peerfit.datasets.builtin import load_wdbc
from peerfit.datasets.joining import join_on_id
from peerfit.datasets.partitioning import partition_columns, subsample_labels
from peerfit.peers.job import train_peer
from peerfit.peers.local_runtime import run_protocol_locally
from peerfit.strategies.columns import vdssl, vdssl_solvers
from peerfit.strategies.columns.alignment import sort_rows_by_id_key

PAPER_SETTINGS = {"lambda": 1e-2, "eta": 1e-4, "nodes": 50}
CLASSES = ("no", "yes")
MAX_RELATIVE_ERROR = 1e-6
MAX_REDUCTION_COUNT = 150


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def build_least_squares_system(model, partitions, settings):
    """Return H for all rows, and A and b such that |Aw - b|^2 is equation 23 without its ridge."""
    node_count = settings["nodes"]
    total_node_count = node_count * len(partitions)
    graph_rows = np.zeros((total_node_count, total_node_count))
    hidden_outputs = []
    for index, (shard, partition) in enumerate(
        zip(model.predictor.shards, partitions, strict=True)
    ):
        x = shard.feature_map.encoding(partition.features)
        layer = shard.feature_map.hidden_layer
        local_h = 1 / (1 + np.exp(-x @ layer.weights - layer.biases))
        hidden_outputs.append(local_h)
        similarity = np.exp(-np.sum((x[:, None] - x) ** 2, axis=2) / (2 * x.shape[1]))
        degrees = similarity.sum(axis=1)
        laplacian = (np.diag(degrees) - similarity) / np.sqrt(np.outer(degrees, degrees))
        penalty = settings["eta"] * local_h.T @ laplacian @ local_h
        eigenvalues, eigenvectors = np.linalg.eigh(penalty)
        block = slice(index * node_count, (index + 1) * node_count)
        graph_rows[block, block] = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T

    h = np.hstack(hidden_outputs)
    owner_data = partitions[0]
    labels = owner_data.target.values[owner_data.labelled_mask]
    if owner_data.target.is_dictionary_encoded:
        y = np.eye(2)[labels]
    else:
        y = ((labels - labels.mean()) / labels.std())[:, None]
    design = np.vstack([h[owner_data.labelled_mask], graph_rows])
    return h, design, np.pad(y, ((0, total_node_count), (0, 0)))


def compute_centralised_scores(model, partitions, settings):
    """Return the scores of all rows under the minimiser of equation 23."""
    h, design, targets = build_least_squares_system(model, partitions, settings)
    hessian = design.T @ design + settings["lambda"] * np.eye(design.shape[1])
    return h @ np.linalg.solve(hessian, design.T @ targets)


def test_default_solver_converges_to_centralised_solution_on_wdbc():
    rng = np.random.default_rng(0)
    classes = ("malignant", "benign")
    partitions = partition_columns(subsample_labels(load_wdbc(), 0.1, classes, rng), 8, rng)
    options = {"strategy": "vdssl", "settings": PAPER_SETTINGS, "classes": classes}
    model, results = train_column_split(partitions, **options)

    table = join_on_id(partitions).features
    expected = compute_centralised_scores(model, partitions, PAPER_SETTINGS)
    actual = model.predictor.predict_scores(table)
    assert compute_relative_error(actual, expected) < MAX_RELATIVE_ERROR
    assert results[0].outcome == "converged"
    assert results[0].details["sums"] <= MAX_REDUCTION_COUNT

    plan = make_column_jobs(partitions, **options)[0].plan
    centralised_scores = vdssl.fit_centralised(model, partitions, plan).predict_scores(table)
    direct_solve_tolerance = 1e-8
    assert compute_relative_error(centralised_scores, expected) < direct_solve_tolerance


def test_sketched_preconditioner_converges_and_regression_keeps_target_units(monkeypatch):
    monkeypatch.setattr(vdssl_solvers, "MIN_SKETCH_ROWS", 10)
    x, *_ = make_sign_of_sum_data(400, 6, 0)
    y = 5000 + 100 * np.sin(x).sum(axis=1)
    settings = PAPER_SETTINGS | {"nodes": 15}
    partitions = make_column_partitions(x, y, 3)
    model, results = train_column_split(partitions, strategy="vdssl", settings=settings)

    expected = compute_centralised_scores(model, partitions, settings)[:, 0]
    actual = (model.predict(join_on_id(partitions).features) - y.mean()) / y.std()
    assert compute_relative_error(actual, expected) < MAX_RELATIVE_ERROR
    max_unsketched_reduction_count = 10
    assert max_unsketched_reduction_count < results[0].details["sums"] <= MAX_REDUCTION_COUNT


@pytest.mark.parametrize(
    ("solver", "ridge", "tolerance"),
    [("kernel", 0.0, 1e-6), ("kernel", 0.1, 1e-6), ("paper", 0.1, 1e-3)],
)
def test_l1_solution_matches_scikit_learn(solver, ridge, tolerance):
    x, _, y = make_sign_of_sum_data(120, 6, 60)
    partitions = make_column_partitions(x, y, 2, CLASSES)
    l1 = 0.3
    settings = {"lambda": ridge, "l1": l1, "eta": 0.01, "nodes": 8, "solver": solver, "rho": 0.3}
    model, _ = train_column_split(partitions, strategy="vdssl", settings=settings, encryption="off")

    _, design, targets = build_least_squares_system(model, partitions, settings)
    reference = ElasticNet(
        (l1 + ridge) / len(design),
        l1_ratio=l1 / (l1 + ridge),
        fit_intercept=False,
        tol=1e-13,
        max_iter=10**6,
    )
    expected = reference.fit(design, targets).coef_.T
    actual = np.vstack([shard.feature_map.weights for shard in model.predictor.shards])
    assert compute_relative_error(actual, expected) < tolerance
    assert np.array_equal(actual == 0, expected == 0)
    assert (actual == 0).any()


@pytest.mark.parametrize(
    ("rho", "expected_outcome", "is_accurate"),
    [(1.0, "converged", True), (1e-3, "round-limit", False)],
)
def test_paper_solver_reports_convergence_only_near_optimum(rho, expected_outcome, is_accurate):
    x, _, y = make_sign_of_sum_data(60, 6, 40)
    partitions = make_column_partitions(x, y, 2, CLASSES)
    settings = {"lambda": 1, "eta": 0.01, "nodes": 5, "solver": "paper", "rho": rho}
    model, results = train_column_split(
        partitions, strategy="vdssl", settings=settings, encryption="off"
    )

    actual = model.predictor.predict_scores(join_on_id(partitions).features)
    expected = compute_centralised_scores(model, partitions, settings)
    tolerance = 1e-5
    assert {result.outcome for result in results} == {expected_outcome}
    assert (compute_relative_error(actual, expected) < tolerance) == is_accurate


def test_first_residual_discloses_labels_and_guarded_mode_is_rejected():
    x, _, y = make_sign_of_sum_data(50, 4, 50)
    partitions = make_column_partitions(x, y, 2, CLASSES)
    recorder = MessageRecorder()
    jobs = make_column_jobs(partitions, "line", strategy="vdssl")
    run_protocol_locally(jobs, train_peer, on_message=recorder)

    first_residual = next(
        envelope.message["residual"]
        for envelope in recorder.get_received_envelopes(1)
        if envelope.step == "residual"
    )
    row_order = sort_rows_by_id_key(partitions[1])[0]
    assert np.array_equal(first_residual.argmin(axis=1), y[row_order])
    with pytest.raises(ValueError, match="Only auto can be guarded"):
        make_column_jobs(partitions, strategy="vdssl", disclosure="guarded")


def test_single_peer_trains_without_ids():
    x, y_true, y = make_sign_of_sum_data(200, 3, 100)
    data = replace(make_column_partitions(x, y, 1, CLASSES)[0], ids=None)
    _, (result,) = train_column_split([data], strategy="vdssl")
    accuracy = np.mean(result.model.predict(data.features).argmax(axis=1) == y_true)
    assert accuracy > 0.9
