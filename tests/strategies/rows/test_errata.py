"""The corrections to the equations of Xie, Liu, Dai and Rong (2020)."""

import numpy as np
import pytest
from federations import make_jobs, make_row_partitions
from reference_manifold import ManifoldProblem

from peerfit.communication.topology import make_peer_names, make_topology
from peerfit.core.errors import RunFailed
from peerfit.datasets.builtin import load_wdbc
from peerfit.peers.local_runtime import run_jobs_locally
from peerfit.strategies.gossip.average_consensus import (
    build_mixing_laplacian,
    compute_max_degree_weights,
)

MAX_RELATIVE_GAP = 1e-6


def test_equation_17_with_each_peers_degree_preserves_the_mean():
    topology = make_topology("star", make_peer_names(4))
    mixing_matrix = np.eye(4) - build_mixing_laplacian(topology, compute_max_degree_weights)
    assert np.allclose(np.diag(mixing_matrix), [1 - 3 / 4, 1 - 1 / 4, 1 - 1 / 4, 1 - 1 / 4])
    assert np.allclose(mixing_matrix.sum(axis=0), 1)


def test_corrected_algorithm_1_minimises_equation_18_when_rho_differs_from_lambda():
    problem = ManifoldProblem([15] * 3)
    results = problem.run_federation("complete", solver="paper", ridge=2.0, rho=1.5, rounds=1000)
    assert results[0].outcome == "converged"
    assert problem.compute_max_relative_gap(results, ridge=2.0) < MAX_RELATIVE_GAP


def test_large_rho_does_not_cause_false_convergence():
    """A large rho forces consensus, so the primal residual is small far from the optimum."""
    problem = ManifoldProblem([15] * 3)
    results = problem.run_federation("complete", solver="paper", rho=1e10, rounds=5)
    assert results[0].outcome == "round-limit"
    assert problem.compute_max_relative_gap(results) > 0.9


def test_published_zero_gradient_sum_converges_on_a_well_conditioned_problem():
    problem = ManifoldProblem([15] * 3)
    results = problem.run_federation("line", "d-lapwnn", solver="paper", ridge=5.0)
    assert results[0].outcome == "converged"
    assert problem.compute_max_relative_gap(results, ridge=5.0) < MAX_RELATIVE_GAP


def test_zero_gradient_sum_diverges_with_published_gamma():
    settings = {"solver": "paper", "lambda": 1e-3, "gamma": 1e-3}
    partitions = make_row_partitions(load_wdbc(), 8, labelled_fraction=0.1)
    jobs = make_jobs(partitions, strategy="d-lapwnn", settings=settings)
    with pytest.raises(RunFailed, match="diverged in round") as failure:
        run_jobs_locally(jobs)
    assert failure.value.outcome == "diverged"
