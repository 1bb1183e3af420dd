"""Convergence of HDSSL and D-LapWNN to the centralised solution: exchanges, bytes and gaps.

python benchmarks/convergence.py --data DIR [PART ...]

A gap is the relative difference from the centralised solution's scores. DIR is searched for
concrete.csv.gz. The part `outside` requires CVXPY, and `tvopt` requires tvopt.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from peerfit.communication.topology import make_peer_names, make_topology
from peerfit.core.errors import RunFailed
from peerfit.core.options import ExperimentOptions
from peerfit.datasets.builtin import load_wdbc, make_sinc, make_two_moons
from peerfit.datasets.dataset import Dataset, ReadOptions
from peerfit.datasets.io.reader import read_dataset
from peerfit.evaluation.metrics import compute_model_error, compute_relative_gap
from peerfit.models.network import Network
from peerfit.peers.job import make_simulated_jobs, train_peer
from peerfit.peers.local_runtime import run_jobs_locally, run_protocol_locally
from peerfit.strategies.peer import Result
from peerfit.strategies.rows.laplacian import build_objectives
from peerfit.strategies.rows.standardising import StandardisedRows
from peerfit.strategies.solvers.graph_laplacian import compute_laplacian_term
from peerfit.workflows.experiment import ExperimentSetup, build_experiment

STRATEGIES = ("hdssl", "d-lapwnn")
PEER_COUNTS = (8, 24)
SEEDS = range(5)
HONEST_PEER_COUNT = 10
FAULTY_PEER_COUNT = 2
FAULT_SETTINGS = {
    "flipped, plain": {"solver": "exact"},
    "flipped, trim=2": {"trim": 2},
    "garbage, plain": {"trim": 0, "fault": "garbage"},
    "garbage, trim=2": {"trim": 2, "fault": "garbage"},
}
HUBER_DELTA = 0.1
TVOPT_PEER_COUNT = 24
TVOPT_ITERATION_FACTOR = 10
TVOPT_RELAXATION = 0.9
TVOPT_PENALTIES = 10.0 ** np.arange(-3, 3)


@dataclass(frozen=True)
class Problem:
    """A dataset, loaded by seed, with the parameters of Xie et al. (2020), Tables 1 and 2."""

    name: str
    load_dataset: Callable[[int], Dataset]
    labelled_fraction: float
    ridge: float
    eta: float
    is_regression: bool = False


@dataclass
class TrainingRun:
    """A finished run, with each peer's result and the CPU time of all peers.

    `weight_message_count` counts the messages of the step "weights", except the empty updates that
    peers send with the setting `trigger=true`.
    """

    setup: ExperimentSetup
    results: list[Result]
    cpu_seconds: float
    weight_message_count: int

    @property
    def network(self) -> Network:
        """The first peer's trained network."""
        return self.results[0].model.predictor

    @property
    def exchange_count(self) -> int:
        """The largest number of exchanges at any peer."""
        return max(result.exchange_count for result in self.results)

    def compute_gap(self) -> float:
        """Return the largest relative difference of any peer from the centralised solution."""
        plan = self.setup.plan
        reference = plan.implementation.fit_centralised(
            self.results[0].model, self.setup.partitions, plan
        )
        features = self.setup.centralised_dataset.features
        return max(
            compute_relative_gap(result.model.predictor, reference, features)
            for result in self.results
        )

    def standardise_partitions(self) -> list[StandardisedRows]:
        """Return each peer's rows, encoded as in training."""
        network = self.network
        classes = self.setup.plan.classes
        return [
            StandardisedRows.from_dataset(partition, network.encoding, network.targets, classes)
            for partition in self.setup.partitions
        ]

    def count_bytes(self, step: str | None = None) -> int:
        """Return the bytes that all peers sent in `step`, or in all steps if it is None."""
        if step is None:
            return sum(sum(result.bytes_sent_by_step.values()) for result in self.results)
        return sum(result.bytes_sent_by_step[step] for result in self.results)


def load_problems(data_directory: Path) -> list[Problem]:
    """Return the paper's four problems, without Concrete if it is not under `data_directory`."""
    problems = [
        Problem("SinC", partial(make_sinc, 4000), 0.1, 1e-2, 1e-4, is_regression=True),
        Problem("2-Moon", partial(make_two_moons, 800), 0.04, 1e-3, 1e-5),
    ]
    if path := next(data_directory.rglob("concrete.csv.gz"), None):
        concrete = read_dataset(path, ReadOptions("target"))
        problems.append(
            Problem("Concrete", lambda _: concrete, 0.4, 1e-4, 1e-5, is_regression=True)
        )
    else:
        print(f"Concrete is left out: {data_directory} has no concrete.csv.gz.")
    return [*problems, Problem("WDBC", lambda _: load_wdbc(), 0.1, 1e-3, 1e-4)]


def run_training(problem, peer_count, seed=0, settings=None, **options) -> TrainingRun:
    """Train HDSSL on `problem` with `peer_count` peers and `seed`, and return the finished run.

    `settings` are strategy settings, which override the problem's penalties. `options` override
    fields of `ExperimentOptions`, such as `strategy`.
    """
    options = {"strategy": "hdssl", "labelled": problem.labelled_fraction, "test": 0, **options}
    settings = {"lambda": problem.ridge, "eta": problem.eta, **(settings or {})}
    experiment_options = ExperimentOptions(
        target="target", peers=peer_count, seed=seed, settings=settings, **options
    )
    setup = build_experiment([problem.load_dataset(seed)], experiment_options)
    weight_message_count = 0

    def count_weight_message(sender, receiver, envelope):
        nonlocal weight_message_count
        # `unit` is the quantisation scale of an event-triggered update, and 0 if it is empty.
        if envelope.step == "weights" and envelope.message.get("unit") != 0:
            weight_message_count += 1

    jobs = setup.make_jobs()
    start_time = time.process_time()
    results = run_protocol_locally(jobs, train_peer, on_message=count_weight_message)
    return TrainingRun(setup, results, time.process_time() - start_time, weight_message_count)


def format_runs(runs) -> str:
    """Return the range of exchange counts and the largest gap of `runs`, as one table cell."""
    counts = sorted({run.exchange_count for run in runs})
    count_range = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
    return f"{count_range}, {max(run.compute_gap() for run in runs):.0e}"


def print_header(title, columns):
    """Print `title` and the header of a Markdown table with a row label and `columns`."""
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")


def print_row(label, cells):
    """Print one row of a Markdown table: `label`, then `cells`."""
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def list_names(problems):
    """Return the dataset names of `problems`."""
    return [problem.name for problem in problems]


def compare_default_solvers(problems):
    """Print the convergence of HDSSL and D-LapWNN on `problems` over several seeds."""
    print_header("Default solvers, seeds 0 to 4: exchanges, worst gap", list_names(problems))
    for strategy in STRATEGIES:
        for peer_count in PEER_COUNTS:
            cells = []
            for problem in problems:
                runs = [
                    run_training(problem, peer_count, seed, strategy=strategy) for seed in SEEDS
                ]
                cells.append(format_runs(runs))
            print_row(f"{strategy}, {peer_count} peers", cells)


def compare_peer_counts(problems):
    """Print the convergence of HDSSL and D-LapWNN on `problems` at the paper's peer counts."""
    title = "Default solvers at 4, 8, ..., 24 peers: exchanges, worst gap"
    print_header(title, list_names(problems))
    for strategy in STRATEGIES:
        cells = []
        for problem in problems:
            runs = [run_training(problem, count, strategy=strategy) for count in range(4, 25, 4)]
            cells.append(format_runs(runs))
        print_row(strategy, cells)


def compare_settings(problems, title, peer_count, variants, **options):
    """Print a table with a row for each settings dict in `variants`, and a column per problem."""

    def measure_cell(problem, settings):
        if settings.get("loss") == "hinge" and problem.is_regression:
            return "-"
        try:
            return format_runs([run_training(problem, peer_count, settings=settings, **options)])
        except RunFailed as failure:
            return failure.outcome

    print_header(f"{title}, {peer_count} peers: exchanges, gap", list_names(problems))
    for settings in variants:
        label = " ".join(f"{name}={value}" for name, value in settings.items())
        print_row(label, [measure_cell(problem, settings) for problem in problems])


def compare_paper_solvers(problems):
    """Print the convergence on `problems` of the solvers exactly as the paper states them."""
    compare_settings(problems, "HDSSL", 8, [{"solver": "paper"}])
    variants = [{"solver": "paper"}, {"solver": "paper", "gamma": 1e-3}]
    compare_settings(problems, "D-LapWNN", 8, variants, strategy="d-lapwnn")


def compare_network_conditions(problems):
    """Print the convergence on `problems` with other solvers and unreliable or directed links."""
    variants = [
        {"solver": "masked"},
        {"solver": "exact"},
        {"drop": 0.2},
        {"churn": 0.3},
        {"directed": True},
        {"consensus": "finite-time"},
    ]
    compare_settings(problems, "HDSSL", 24, variants)


def compare_loss_functions(problems):
    """Print the convergence on `problems` with an L1 penalty, the Huber loss and the hinge loss."""
    variants = [
        {"l1": 0.01, "lambda": 0},
        {"l1": 0.1},
        {"loss": "huber", "delta": HUBER_DELTA},
        {"loss": "hinge"},
    ]
    for peer_count in PEER_COUNTS:
        compare_settings(problems, "HDSSL", peer_count, variants)


def compare_event_triggering(problems):
    """Print the traffic of event-triggered updates on `problems`, relative to the default."""

    def measure_cell(problem, peer_count):
        baseline = run_training(problem, peer_count)
        triggered = run_training(problem, peer_count, settings={"trigger": True})
        ratios = (
            triggered.count_bytes() / baseline.count_bytes(),
            triggered.count_bytes("weights") / baseline.count_bytes("weights"),
            triggered.weight_message_count / baseline.weight_message_count,
        )
        return f"{format_runs([triggered])}; " + ", ".join(f"{ratio:.0%}" for ratio in ratios)

    title = "trigger=true: exchanges, gap; fraction of all bytes, weight bytes, weight messages"
    print_header(title, list_names(problems))
    for count in PEER_COUNTS:
        print_row(f"{count} peers", [measure_cell(problem, count) for problem in problems])


def measure_fault_errors(problem, seed):
    """Return the worst honest peer's test error for each of `FAULT_SETTINGS`.

    One more value is appended: the test error of a federation of only the honest peers.
    """
    peer_count = HONEST_PEER_COUNT + FAULTY_PEER_COUNT
    options = {"topology": "complete", "test": 0.25, "labelled": 0.15}
    errors = []
    for fault_settings in FAULT_SETTINGS.values():
        settings = {"lambda": 1, "faulty": FAULTY_PEER_COUNT, **fault_settings}
        run = run_training(problem, peer_count, seed, settings, **options)
        test_dataset = run.setup.test_dataset
        honest_results = run.results[:HONEST_PEER_COUNT]
        errors.append(
            max(compute_model_error(result.model, test_dataset) for result in honest_results)
        )
    plan = replace(run.setup.plan, settings={"solver": "exact", "eta": problem.eta})
    topology = make_topology("complete", make_peer_names(HONEST_PEER_COUNT))
    jobs = make_simulated_jobs(plan, topology, run.setup.partitions[:HONEST_PEER_COUNT])
    return [*errors, compute_model_error(run_jobs_locally(jobs)[0].model, test_dataset)]


def compare_fault_tolerance(problems):
    """Print test errors with faulty peers on the classification `problems`."""
    title = "2 of 12 peers faulty, seeds 0 to 4: mean test error of the worst honest peer"
    print_header(title, [*FAULT_SETTINGS, "honest peers only"])
    for problem in problems:
        if not problem.is_regression:
            errors = np.mean([measure_fault_errors(problem, seed) for seed in SEEDS], axis=0)
            print_row(problem.name, [f"{error:.1%}" for error in errors])


def compute_cvxpy_gap(problem, overrides):
    """Return the relative difference of HDSSL's scores, with settings `overrides`, from CVXPY's."""
    import cvxpy as cp

    run = run_training(problem, 8, settings=overrides)
    settings = run.setup.plan.parse_settings()
    hidden_layer = run.network.hidden_layer
    weights = cp.Variable(settings.nodes)
    objective = settings.ridge / 2 * cp.sum_squares(weights) + settings.l1 * cp.norm1(weights)
    partitions = run.standardise_partitions()
    activations_by_peer = [hidden_layer(rows.x) for rows in partitions]
    for rows, activations in zip(partitions, activations_by_peer, strict=True):
        laplacian_term = cp.psd_wrap(compute_laplacian_term(rows.x, hidden_layer))
        objective += settings.eta / 2 * cp.quad_form(weights, laplacian_term)
        if rows.labelled.any():
            residuals = activations[rows.labelled] @ weights - rows.y[rows.labelled, 0]
            if settings.loss == "huber":
                objective += cp.sum(cp.huber(residuals, HUBER_DELTA) / 2)
            else:
                objective += cp.sum(residuals**2 / 2)
    tolerances = dict.fromkeys(["tol_gap_abs", "tol_gap_rel", "tol_feas"], 1e-13)
    cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL, **tolerances)
    expected = np.vstack(activations_by_peer) @ weights.value
    actual = np.vstack(activations_by_peer) @ run.network.weights[:, 0]
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def compare_with_cvxpy(problems):
    """Print the gap on `problems` to an independent solver, for the L1 and Huber objectives."""
    variants = {
        "l1=0.01 lambda=0": {"l1": 0.01, "lambda": 0},
        f"loss=huber delta={HUBER_DELTA}": {"loss": "huber", "delta": HUBER_DELTA},
    }
    print_header("Gap from 8 peers' model to CVXPY's", list_names(problems))
    for label, settings in variants.items():
        print_row(label, [f"{compute_cvxpy_gap(problem, settings):.0e}" for problem in problems])


def measure_tvopt(problem):
    """Return table cells for HDSSL and for tvopt's ADMM on `problem`, and tvopt's best penalty.

    tvopt solves for one output from precomputed matrices. HDSSL's time includes computing them.
    """
    from tvopt import costs, distributed_solvers, networks

    run = run_training(problem, TVOPT_PEER_COUNT)
    settings = run.setup.plan.parse_settings()
    hidden_layer = run.network.hidden_layer
    partitions = run.standardise_partitions()
    objectives = [
        build_objectives([rows], hidden_layer, settings, 1 / TVOPT_PEER_COUNT)[0]
        for rows in partitions
    ]
    activations = np.vstack([hidden_layer(rows.x) for rows in partitions])
    expected_scores = activations @ np.linalg.solve(
        sum(objective.hessian for objective in objectives),
        sum(objective.linear_term[:, :1] for objective in objectives),
    )
    adjacency = np.zeros((TVOPT_PEER_COUNT, TVOPT_PEER_COUNT))
    for first, second in run.setup.topology.edges:
        adjacency[first, second] = 1
        adjacency[second, first] = 1
    local_costs = [
        costs.Quadratic(objective.hessian, -objective.linear_term[:, :1])
        for objective in objectives
    ]
    tvopt_problem = {"f": costs.SeparableCost(local_costs), "network": networks.Network(adjacency)}
    iteration_count = TVOPT_ITERATION_FACTOR * run.exchange_count

    def run_admm(penalty):
        start_time = time.process_time()
        weights, _ = distributed_solvers.admm(
            tvopt_problem, penalty, TVOPT_RELAXATION, num_iter=iteration_count
        )
        errors_by_peer = np.linalg.norm(activations @ weights[:, 0] - expected_scores, axis=0)
        gap = errors_by_peer.max() / np.linalg.norm(expected_scores)
        return gap, penalty, time.process_time() - start_time

    best_gap, best_penalty, seconds = min(map(run_admm, TVOPT_PENALTIES))
    return [
        f"{format_runs([run])}, {run.cpu_seconds:.1f} s",
        f"{iteration_count}, {best_gap:.0e}, {seconds:.1f} s",
        f"{best_penalty:g}",
    ]


def compare_with_tvopt(problems):
    """Print the exchanges, gap and CPU time of HDSSL and of tvopt on `problems`."""
    title = "HDSSL to 1e-6, 24 peers: exchanges, gap, CPU time. tvopt gets ten times the exchanges"
    print_header(title, ["peerfit", "tvopt", "its best penalty"])
    for problem in problems:
        print_row(problem.name, measure_tvopt(problem))


PARTS = {
    "default": compare_default_solvers,
    "sizes": compare_peer_counts,
    "literal": compare_paper_solvers,
    "networks": compare_network_conditions,
    "trigger": compare_event_triggering,
    "losses": compare_loss_functions,
    "outside": compare_with_cvxpy,
    "robust": compare_fault_tolerance,
    "tvopt": compare_with_tvopt,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("parts", nargs="*", choices=PARTS)
    options = parser.parse_args()
    problems = load_problems(options.data)
    with threadpool_limits(1):
        for name in options.parts or PARTS:
            try:
                PARTS[name](problems)
            except ModuleNotFoundError as error:
                print(f"\n{name} is left out: pip install {error.name}")


if __name__ == "__main__":
    main()
