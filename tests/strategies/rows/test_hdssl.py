"""HDSSL and D-LapWNN against the centralised solution, on reliable and unreliable networks."""

from dataclasses import replace

import numpy as np
import pytest
from federations import make_jobs, make_row_partitions
from hypothesis import given
from hypothesis import strategies as st
from reference_manifold import ManifoldProblem

from peerfit.communication.topology import EDGE_GENERATORS
from peerfit.core.errors import InputError, RunFailed
from peerfit.core.serialisation import pack_value
from peerfit.core.validation import validate_values
from peerfit.datasets.builtin import load_wdbc
from peerfit.evaluation.metrics import compute_model_error, compute_relative_gap
from peerfit.models.model import Model
from peerfit.peers.job import train_peer
from peerfit.peers.local_runtime import run_jobs_locally, run_protocol_locally
from peerfit.strategies.plan import Plan

STRATEGY_NAMES = ["hdssl", "d-lapwnn"]
MAX_RELATIVE_GAP = 1e-6


def count_bytes_sent(results):
    return sum(sum(result.bytes_sent_by_step.values()) for result in results)


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
@pytest.mark.parametrize("solver", ["gossip", "masked", "exact"])
@pytest.mark.parametrize("class_count", [0, 3])
def test_all_peers_return_the_same_model_equal_to_centralised_solution(
    strategy, solver, class_count, tmp_path
):
    problem = ManifoldProblem(class_count=class_count)
    jobs = problem.make_jobs(strategy=strategy, solver=solver, encryption="on")
    results = run_jobs_locally(jobs)
    assert problem.compute_max_relative_gap(results) < MAX_RELATIVE_GAP
    assert {result.outcome for result in results} == {"converged"}
    assert len({pack_value(result.model) for result in results}) == 1

    results[0].model.save(tmp_path)
    plan = jobs[0].plan
    reference = plan.implementation.fit_centralised(Model.load(tmp_path), problem.partitions, plan)
    assert problem.compute_max_relative_gap(results, reference.weights) < MAX_RELATIVE_GAP


@given(
    partition_sizes=st.lists(st.integers(1, 40), min_size=1, max_size=9),
    topology=st.sampled_from(sorted(EDGE_GENERATORS)),
    strategy=st.sampled_from(STRATEGY_NAMES),
    class_count=st.sampled_from([0, 2]),
    unlabelled_peers=st.sets(st.integers(1, 9)),
    seed=st.integers(0, 1000),
)
def test_converges_for_any_topology_and_partition(
    partition_sizes, topology, strategy, class_count, unlabelled_peers, seed
):
    problem = ManifoldProblem([10, *partition_sizes], class_count, sorted(unlabelled_peers), seed)
    results = problem.run_federation(topology, strategy, seed)
    assert problem.compute_max_relative_gap(results) < MAX_RELATIVE_GAP


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
def test_converges_on_line_topology_with_labels_only_at_one_end(strategy):
    problem = ManifoldProblem([60] + [5] * 13, unlabelled_peers=range(1, 14))
    results = problem.run_federation("line", strategy)
    assert problem.compute_max_relative_gap(results) < MAX_RELATIVE_GAP


@pytest.mark.parametrize("solver", ["gossip", "masked", "paper", "exact"])
def test_single_peer_returns_centralised_solution(solver):
    problem = ManifoldProblem([50])
    results = problem.run_federation(solver=solver)
    direct_solve_tolerance = 1e-8
    assert problem.compute_max_relative_gap(results) < direct_solve_tolerance


@pytest.mark.parametrize("peer_count", [8, 24])
def test_wdbc_with_paper_settings_converges_within_250_exchanges(peer_count):
    data = load_wdbc()
    partitions = make_row_partitions(data, peer_count, labelled_fraction=0.1)
    jobs = make_jobs(partitions, strategy="hdssl", settings={"lambda": 1e-3, "eta": 1e-4})
    progress = []
    results = run_jobs_locally(jobs, lambda _stage, fraction: progress.append(fraction))

    plan = jobs[0].plan
    reference = plan.implementation.fit_centralised(results[0].model, partitions, plan)
    relative_gap = compute_relative_gap(results[-1].model.predictor, reference, data.features)
    assert relative_gap < MAX_RELATIVE_GAP
    assert max(result.exchange_count for result in results) <= 250
    assert results[0].residual_history[0] > 0.1
    assert results[0].residual_history[-1] <= 1e-8
    assert progress == sorted(progress)
    assert 0 < progress[0] < progress[-1] <= 1


def test_masked_solver_sends_only_unsigned_integers_towards_the_leader():
    jobs = ManifoldProblem().make_jobs(solver="masked", encryption="on")
    parents = jobs[0].topology.spanning_tree.parents
    dtype_kinds = set()

    def record_dtype_kinds(sender, receiver, envelope):
        if envelope.step in ("curvature", "weights") and parents.get(sender) == receiver:
            dtype_kinds.update(array.dtype.kind for array in envelope.message.values())

    run_protocol_locally(jobs, train_peer, on_message=record_dtype_kinds)
    assert dtype_kinds == {"u"}


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        ("hdssl", {"drop": 0.2}),
        ("hdssl", {"churn": 0.5}),
        ("hdssl", {"directed": True}),
        ("hdssl", {"directed": True, "drop": 0.2, "churn": 0.2}),
        ("hdssl", {"consensus": "finite-time"}),
        ("hdssl", {"consensus": "metropolis", "churn": 0.3}),
        ("hdssl", {"trigger": True, "churn": 0.3}),
        ("d-lapwnn", {"churn": 0.3}),
    ],
    ids=str,
)
def test_network_settings_change_the_iterates_but_not_the_solution(strategy, settings):
    problem = ManifoldProblem([20] * 7, class_count=2, unlabelled_peers=[3])
    results = problem.run_federation(strategy=strategy, **settings)
    default_results = problem.run_federation(strategy=strategy)
    assert problem.compute_max_relative_gap(results) < MAX_RELATIVE_GAP
    assert results[0].residual_history != default_results[0].residual_history


def test_event_triggering_halves_the_bytes_sent():
    problem = ManifoldProblem([20] * 8)
    default_results = problem.run_federation(nodes=50)
    triggered_results = problem.run_federation(nodes=50, trigger=True)
    assert problem.compute_max_relative_gap(triggered_results) < MAX_RELATIVE_GAP
    assert count_bytes_sent(triggered_results) < count_bytes_sent(default_results) / 2


@pytest.mark.parametrize("fault", ["garbage", "flipped"])
def test_trimmed_mean_tolerates_two_faulty_peers_of_twelve(fault):
    data = load_wdbc()
    partitions = make_row_partitions(data.take_rows(slice(0, None, 2)), 12, labelled_fraction=0.2)
    test_data = data.take_rows(slice(1, None, 2))
    honest_count = 10

    def compute_max_honest_error(partitions, **settings):
        jobs = make_jobs(
            partitions, "complete", strategy="hdssl", encryption="off", settings=settings
        )
        honest_results = run_jobs_locally(jobs)[:honest_count]
        return max(compute_model_error(result.model, test_data) for result in honest_results)

    fault_free_error = compute_max_honest_error(partitions[:honest_count], solver="exact")
    trimmed_error = compute_max_honest_error(partitions, trim=2, faulty=2, fault=fault)
    untrimmed_error = compute_max_honest_error(partitions, trim=0, rounds=40, faulty=2, fault=fault)
    error_margin = 0.03
    assert trimmed_error < fault_free_error + error_margin < untrimmed_error


def test_round_limit_fails_the_default_solver():
    with pytest.raises(RunFailed, match=r"did not agree in 5 rounds.*Raise rounds") as failure:
        ManifoldProblem().run_federation(rounds=5)
    assert failure.value.outcome == "round-limit"


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
def test_paper_solver_returns_a_result_at_the_round_limit(strategy):
    result = ManifoldProblem().run_federation(strategy=strategy, solver="paper", rounds=5)[0]
    assert result.outcome == "round-limit"
    assert len(result.residual_history) == 5


@pytest.mark.parametrize("solver", ["gossip", "masked"])
def test_converges_for_a_constant_target(solver):
    constant = 7
    partitions = []
    for partition in ManifoldProblem().partitions:
        values = np.where(partition.labelled_mask, constant, np.nan)
        partitions.append(replace(partition, target=replace(partition.target, values=values)))
    jobs = make_jobs(partitions, classes=(), strategy="hdssl", settings={"solver": solver})
    model = run_jobs_locally(jobs)[0].model
    assert np.allclose(model.predict(partitions[0].features), constant)


@pytest.mark.parametrize(
    ("strategy", "settings", "expected_message"),
    [
        ("hdssl", {"lambda": 0}, "only with l1"),
        ("hdssl", {"solver": "exact", "loss": "hinge"}, "normal equations"),
        ("hdssl", {"solver": "masked", "drop": 0.2}, "fixed tree"),
        ("hdssl", {"solver": "paper", "trim": 0}, "trim is not supported by solver=paper"),
        ("hdssl", {"consensus": "finite-time", "churn": 0.1}, "fixed and two-way"),
        ("hdssl", {"consensus": "metropolis", "directed": "true"}, "Use consensus=push-sum"),
        ("hdssl", {"trigger": True, "drop": 0.2}, "only once"),
        ("hdssl", {"trim": 1, "l1": 1}, "squared loss"),
        ("hdssl", {"faulty": 1, "fault": "garbage"}, "Set trim"),
        ("hdssl", {"rho": 1}, "for solver=paper"),
        ("d-lapwnn", {"l1": 1}, "needs a Hessian"),
        ("d-lapwnn", {"drop": 0.2}, "sum to zero"),
    ],
)
def test_unsupported_combinations_of_settings_are_rejected(strategy, settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        validate_values(Plan, {"target": "target", "strategy": strategy, "settings": settings})


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"trim": 1}, "needs 3 neighbours"),
        ({"faulty": 5}, "faulty=5 must be less than the number of peers, 5"),
        ({"loss": "hinge"}, "classes"),
    ],
)
def test_settings_incompatible_with_the_topology_or_task_are_rejected(settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        ManifoldProblem().run_federation("ring", **settings)
