"""DSCN and DMT-SCN against a reference implementation and their centralised equivalents."""

import numpy as np
import pytest
from federations import make_jobs, make_row_partitions
from reference_scn import (
    compute_hidden_outputs,
    fit_reference_scn,
    get_node_parameters,
    solve_mean_teacher,
    solve_ridge,
)

from peerfit.core.errors import InputError, RunFailed
from peerfit.core.options import ExperimentOptions
from peerfit.datasets.builtin import (
    load_digits_dataset,
    load_wdbc,
    make_dataset_from_arrays,
    make_sinc,
    make_two_moons,
)
from peerfit.evaluation.metrics import compute_model_error, compute_relative_gap
from peerfit.models.model import Model
from peerfit.peers.local_runtime import run_jobs_locally
from peerfit.strategies.peer import public_rng
from peerfit.strategies.plan import Plan
from peerfit.strategies.rows.dscn import standardise_for_model

SMALL_NETWORK_SETTINGS = {"nodes": 8, "candidates": 6}
# The strategies' default settings.
RIDGE = 10
RHO = 1
GAUSSIAN_NOISE_STD = 0.1
IMPULSE_FRACTION = 0.01

MAX_RELATIVE_GAP = 1e-6


def run_strategy(partitions, strategy, topology="random", **settings):
    """Train `strategy` on `partitions`, and return the peers' results and the plan."""
    jobs = make_jobs(partitions, topology, strategy=strategy, settings=settings)
    return run_jobs_locally(jobs), jobs[0].plan


def encode_labelled_rows(model, partitions):
    """Return each partition's labelled rows as an (x, y) pair, in the encoding of `model`."""
    encoded = [standardise_for_model(model, partition) for partition in partitions]
    return [(rows.x[rows.labelled], rows.y[rows.labelled]) for rows in encoded]


def concatenate_rows(pairs):
    return np.vstack([x for x, _ in pairs]), np.vstack([y for _, y in pairs])


def draw_noisy_views(model, partitions, plan):
    """Return the student and teacher views of all unlabelled rows, as the peers draw them."""
    student_views = []
    teacher_views = []
    for peer_index, partition in enumerate(partitions):
        x = standardise_for_model(model, partition).x[~partition.labelled_mask]
        rng = public_rng(plan, f"views {peer_index}")
        student_views.append(x + rng.normal(0, GAUSSIAN_NOISE_STD, x.shape))
        teacher_views.append(x * (rng.random(x.shape) >= IMPULSE_FRACTION))
    return np.vstack(student_views), np.vstack(teacher_views)


def solve_reference_weights(nodes, model, partitions, plan):
    """Return the centralised output weights of `nodes` for the strategy of `plan`."""
    x, y = concatenate_rows(encode_labelled_rows(model, partitions))
    h = compute_hidden_outputs(x, nodes)
    if plan.strategy == "dscn":
        return solve_ridge(h, y, RIDGE)
    x_student, x_teacher = draw_noisy_views(model, partitions, plan)
    h_student = compute_hidden_outputs(x_student, nodes)
    h_teacher = compute_hidden_outputs(x_teacher, nodes)
    return solve_mean_teacher(h, y, h_student, h_teacher, RIDGE)


@pytest.mark.parametrize("candidate_test", ["global", "every-agent"])
@pytest.mark.parametrize("strategy", ["dscn", "dmt-scn"])
def test_federated_growth_matches_reference_algorithm_1(strategy, candidate_test):
    partitions = make_row_partitions(load_wdbc(), 3, labelled_fraction=0.2)
    results, plan = run_strategy(
        partitions, strategy, test=candidate_test, batch=1, **SMALL_NETWORK_SETTINGS
    )
    model = results[-1].model

    agents = encode_labelled_rows(model, partitions)
    x, y = concatenate_rows(agents)
    expected_nodes, expected_weights = fit_reference_scn(
        agents if candidate_test == "every-agent" else [(x, y)],
        node_count=SMALL_NETWORK_SETTINGS["nodes"],
        candidate_count=SMALL_NETWORK_SETTINGS["candidates"],
        ridge=RIDGE,
        rng=public_rng(plan, "candidates"),
        fit_weights=lambda nodes: solve_reference_weights(nodes, model, partitions, plan),
    )
    assert model.predictor.hidden_layer.biases.tolist() == [bias for _, bias in expected_nodes]
    np.testing.assert_allclose(model.predictor.weights, expected_weights, atol=1e-8)
    residuals = y - compute_hidden_outputs(x, expected_nodes) @ expected_weights
    expected_rmse = np.sqrt(np.sum(residuals**2) / len(y))
    assert results[0].residual_history[-1] == pytest.approx(expected_rmse)


@pytest.mark.parametrize("strategy", ["dscn", "dmt-scn"])
@pytest.mark.parametrize(
    ("load_data", "peer_count", "skew", "max_error"),
    [
        (load_wdbc, 1, None, 0.1),
        (load_wdbc, 12, 0.1, 0.1),
        (make_sinc, 4, None, 0.2),
        (load_digits_dataset, 8, None, 0.3),
    ],
)
def test_default_settings_match_centralised_scn_with_low_error(
    strategy, load_data, peer_count, skew, max_error
):
    data = load_data()
    partitions = make_row_partitions(data, peer_count, labelled_fraction=0.1, skew=skew)
    results, plan = run_strategy(partitions, strategy)

    reference = plan.implementation.fit_centralised(results[0].model, partitions, plan)
    for result in results:
        relative_gap = compute_relative_gap(result.model.predictor, reference, data.features)
        assert relative_gap < MAX_RELATIVE_GAP
        assert result.exchange_count < 100
    assert compute_model_error(results[0].model, data) < max_error
    assert results[0].outcome == "converged"
    assert results[0].details["nodes"] == 100


@pytest.mark.parametrize("topology", ["line", "complete"])
@pytest.mark.parametrize(("strategy", "settings"), [("dscn", {}), ("dmt-scn", {"alpha": 0.5})])
def test_paper_admm_converges_to_centralised_weights(strategy, settings, topology):
    partitions = make_row_partitions(make_two_moons(120), 4, labelled_fraction=0.5)
    results, plan = run_strategy(
        partitions, strategy, topology, solver="paper", nodes=2, rounds=500, **settings
    )
    model = results[0].model

    nodes = get_node_parameters(model.predictor.hidden_layer)
    expected = solve_reference_weights(nodes, model, partitions, plan)
    for result in results:
        np.testing.assert_allclose(result.model.predictor.weights, expected, atol=1e-6)
    centralised = plan.implementation.fit_centralised(model, partitions, plan)
    np.testing.assert_allclose(centralised.weights, expected, atol=1e-9)


def test_paper_admm_stops_at_round_limit_and_warm_starts_each_node():
    peer_count = 4
    partitions = make_row_partitions(make_two_moons(120), peer_count, labelled_fraction=0.5)
    results, plan = run_strategy(
        partitions, "dscn", "line", solver="paper", nodes=40, candidates=4, rounds=1
    )
    model = results[0].model
    assert results[0].outcome == "round-limit"

    x, y = encode_labelled_rows(model, partitions)[0]
    h = model.predictor.hidden_layer(x)
    expected_scores = h @ plan.implementation.fit_centralised(model, partitions, plan).weights
    # One round from a cold start is a local ridge fit, with an extra 2 rho for the peer's one link.
    cold_start_weights = solve_ridge(h, y, RIDGE / peer_count + 2 * RHO)
    cold_start_error = np.linalg.norm(h @ cold_start_weights - expected_scores)
    warm_start_error = np.linalg.norm(h @ model.predictor.weights - expected_scores)
    assert 1e-6 < warm_start_error < cold_start_error / 2


def test_unstable_teacher_is_damped_by_default_and_diverges_with_paper_solver():
    data = load_wdbc()
    partitions = make_row_partitions(data, 2, labelled_fraction=0.05)
    settings = {"noise": "rows", "ridge": 0.01, "nodes": 20, "candidates": 6}
    results, _ = run_strategy(partitions, "dmt-scn", **settings)
    assert results[0].details["damping"] < 1
    assert "teacher" in results[0].notes[-1]
    assert compute_model_error(results[0].model, data) < 0.3
    with pytest.raises(RunFailed, match="diverged"):
        run_strategy(
            partitions, "dmt-scn", solver="paper", alpha=0, rho=0.01, rounds=300, **settings
        )


@pytest.mark.parametrize("settings", [{}, {"test": "every-agent"}, {"solver": "paper"}])
def test_trains_with_fully_labelled_and_fully_unlabelled_peers(settings):
    data = make_two_moons(90)
    partitions = make_row_partitions(data, 3)
    partitions[1] = partitions[1].mask_labels(slice(None))
    results, _ = run_strategy(partitions, "dmt-scn", **SMALL_NETWORK_SETTINGS, **settings)
    assert compute_model_error(results[1].model, data) < 0.25


@pytest.mark.parametrize("solver", ["exact", "paper"])
def test_constant_target_is_predicted_by_saved_and_centralised_models(solver, tmp_path):
    constant = 7.5
    data = make_dataset_from_arrays("constant", np.arange(20.0)[:, None], np.full(20, constant))
    partitions = make_row_partitions(data, 2)
    jobs = make_jobs(partitions, classes=(), strategy="dmt-scn", settings={"solver": solver})
    model = run_jobs_locally(jobs)[0].model

    model.save(tmp_path)
    np.testing.assert_allclose(Model.load(tmp_path).predict(data.features), constant)
    plan = jobs[0].plan
    centralised = plan.implementation.fit_centralised(model, partitions, plan)
    np.testing.assert_allclose(centralised.predict_scores(data.features), constant)


def test_batch_is_rejected_with_every_agent_test():
    options = ExperimentOptions(strategy="dscn", settings={"test": "every-agent", "batch": 5})
    with pytest.raises(InputError, match="one node at a time"):
        Plan.from_options(options, ())
