"""The experiments on stochastic configuration networks (SCNs) in Li and Ai (2024), section 4.

The paper calls peers agents.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...communication.messages import Envelope
from ...models.network import Network
from ...models.rvfl import Sigmoids
from ...peers.job import train_peer
from ...peers.local_runtime import run_protocol_locally
from ...strategies.rows import dscn
from ...strategies.solvers.scn import take_nodes
from ...strategies.solvers.scn_objectives import StackedObjective
from .experiment import ACCURACY, ExperimentCase, Measurement

AGENT_COUNTS = (4, 8, 12)
TEST_FRACTION = 0.25
TRAINING_RMSE = "Training RMSE"
PAPER_SOLVER_SETTINGS = {"solver": "paper", "test": "every-agent"}
# Adding one hidden node per step is slow, so those runs have fewer repeats.
SLOW_REPEAT_COUNT = 3
# The hidden node count under `--quick` of the runs that add one node per step.
QUICK_NODE_COUNT = 10
# The supervised and semi-supervised accuracies (%) of the paper's Table 1, by file stem.
PUBLISHED_ACCURACIES = {
    "hill_valley": (93.536, 85.439),
    "cancer": (87.431, 90.617),
    "vehicle": (74.675, 74.327),
}


def run_centralised_study(case: ExperimentCase) -> Iterator[Measurement]:
    """Yield the accuracy on `case` of an SCN fitted with and without unlabelled rows (Table 1)."""
    setup = case.build_setup("dscn", 1, _make_incremental_settings(case))
    supervised_model, supervised_metrics = case.train_and_evaluate(setup)
    yield case.make_measurement("Supervised SCN", None, supervised_metrics)

    rows = dscn.standardise_for_model(supervised_model, setup.centralised_dataset)
    objective = StackedObjective(
        rows.x[rows.labelled], rows.y[rows.labelled], rows.x[~rows.labelled]
    )
    predictor = dscn.grow_centralised_scn(supervised_model, objective, setup.plan)
    semi_supervised_metrics = case.evaluate_model(replace(supervised_model, predictor=predictor))
    yield case.make_measurement("Semi-supervised SCN", None, semi_supervised_metrics)
    yield from case.horizontal_auto_measurements

    # Published values are constants, so they are reported for the first repeat only.
    if case.seed == 0 and case.dataset_spec.file_stem in PUBLISHED_ACCURACIES:
        methods = ("Supervised SCN, as printed", "Semi-supervised SCN, as printed")
        accuracies = PUBLISHED_ACCURACIES[case.dataset_spec.file_stem]
        for method, accuracy in zip(methods, accuracies, strict=True):
            yield case.make_measurement(method, None, {ACCURACY: accuracy})


def run_learning_curve_study(case: ExperimentCase) -> Iterator[Measurement]:
    """Yield the training RMSE and test accuracy on `case` after each hidden node (Figure 3)."""
    if case.seed >= SLOW_REPEAT_COUNT:
        return
    panels = {count: f"{case.dataset_spec.title}, {count} agents" for count in AGENT_COUNTS}
    incremental_settings = _make_incremental_settings(case)
    settings_by_method = {
        "DMT-SCN": incremental_settings,
        "DMT-SCN, literal": incremental_settings | PAPER_SOLVER_SETTINGS,
    }
    for agent_count, panel in panels.items():
        for method, settings in settings_by_method.items():
            for measurement in _measure_learning_curve(case, method, agent_count, settings):
                yield measurement._replace(panel=panel)
    for measurement in case.horizontal_auto_measurements:
        for panel in panels.values():
            yield measurement._replace(panel=panel)


def run_decentralised_study(case: ExperimentCase) -> Iterator[Measurement]:
    """Yield the test accuracy on `case` against the agent count (Figure 4)."""
    # Each method's strategy and settings.
    methods: dict[str, tuple[str, dict[str, Any]]] = {
        "DSCN": ("dscn", {}),
        "DMT-SCN": ("dmt-scn", {}),
    }
    if not case.is_quick:
        methods["DMT-SCN, noise along rows"] = ("dmt-scn", {"noise": "rows"})
        if case.seed < SLOW_REPEAT_COUNT:
            methods["DSCN, literal"] = ("dscn", PAPER_SOLVER_SETTINGS)
            methods["DMT-SCN, literal"] = ("dmt-scn", PAPER_SOLVER_SETTINGS)
    for agent_count in AGENT_COUNTS:
        for method, (strategy, settings) in methods.items():
            setup = case.build_setup(strategy, agent_count, settings)
            metrics = case.measure_setup(setup, include_gap=True)
            yield case.make_measurement(method, agent_count, metrics)
    yield from case.horizontal_auto_measurements


def _make_incremental_settings(case: ExperimentCase) -> dict[str, Any]:
    """Return strategy settings that add one hidden node per step."""
    if case.is_quick:
        return {"batch": 1, "nodes": QUICK_NODE_COUNT}
    return {"batch": 1}


def _measure_learning_curve(
    case: ExperimentCase, method: str, agent_count: int, settings: dict[str, Any]
) -> Iterator[Measurement]:
    """Train DMT-SCN once, and yield a measurement of the network at each hidden node count.

    The output weights of the intermediate networks are captured from the protocol's messages, so
    `settings` must add one node per step.
    """
    weights_by_node_count: dict[int, np.ndarray] = {}

    def record_weights(sender: int, receiver: int, envelope: Envelope) -> None:
        """Keep the last output weights that agent 0 sends or receives at each node count."""
        weights = envelope.message.get("weights")
        if weights is not None and 0 in (sender, receiver):
            weights_by_node_count[len(weights)] = weights

    jobs = case.build_setup("dmt-scn", agent_count, settings).make_jobs()
    result = run_protocol_locally(jobs, train_peer, on_message=record_weights)[0]
    network = result.model.predictor
    assert isinstance(network, Network) and isinstance(network.hidden_layer, Sigmoids)
    for node_count, rmse in enumerate(result.residual_history, start=1):
        truncated_network = replace(
            network,
            hidden_layer=take_nodes(network.hidden_layer, np.arange(node_count)),
            weights=weights_by_node_count[node_count],
        )
        metrics = case.evaluate_model(replace(result.model, predictor=truncated_network))
        yield case.make_measurement(method, node_count, {TRAINING_RMSE: rmse, **metrics})
