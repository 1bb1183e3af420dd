"""The Laplacian-regularised objective of HDSSL and D-LapWNN, and the training that they share.

The objective is equation 18 of Xie, Liu, Dai and Rong (2020).
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

import numpy as np

from ...core.errors import InputError, Outcome
from ...core.threads import limit_blas_threads
from ...datasets.dataset import Dataset
from ...models.model import Model
from ...models.network import HiddenLayer, Network
from ..gossip.iteration import Solution
from ..gossip.objectives import NonsmoothObjective, QuadraticObjective
from ..laplacian_settings import HorizontalLaplacianSettings
from ..peer import Peer, Result, public_rng
from ..plan import Plan
from ..solvers.proximal import LossTerms
from .standardising import StandardisedRows, standardise

type HiddenLayerFactory = Callable[[int, int, np.random.Generator], HiddenLayer]
type ObjectiveSolver = Callable[[Peer, QuadraticObjective], Awaitable[Solution]]


async def fit_laplacian_network(
    peer: Peer,
    settings: HorizontalLaplacianSettings,
    draw_hidden_layer: HiddenLayerFactory,
    solve_objective: ObjectiveSolver,
) -> Result:
    """Standardise the rows, draw a shared hidden layer, and solve for the output weights.

    Args:
        peer: This peer.
        settings: The strategy's settings.
        draw_hidden_layer: Maps an input count, a node count and a generator to a hidden layer.
        solve_objective: Given this peer and its objective, minimises the sum over all peers.
    """
    if settings.loss == "hinge" and not peer.plan.classes:
        raise InputError("loss=hinge is for classes. For a regression, use loss=huber.")
    if settings.faulty >= peer.peer_count > 1:
        raise InputError(
            f"faulty={settings.faulty} must be less than the number of peers, {peer.peer_count}."
        )
    setup = await standardise(peer)
    rows = setup.rows
    is_faulty = peer.links.peer_index in get_faulty_peers(settings, peer.peer_count)
    if is_faulty and settings.fault == "flipped":
        corrupted_y = np.roll(rows.y, 1, axis=1) if peer.plan.classes else -rows.y
        rows = replace(rows, y=corrupted_y)
    hidden = draw_hidden_layer(
        setup.encoding.width, settings.nodes, public_rng(peer.plan, "hidden")
    )

    solutions = []
    for objective in build_objectives([rows], hidden, settings, 1 / peer.peer_count):
        if peer.links.neighbours:
            solutions.append(await solve_objective(peer, objective))
        else:
            solutions.append(Solution(objective.find_minimum()))

    weights = stack_output_weights([solution.weights for solution in solutions], peer.plan)
    has_converged = all(solution.outcome == Outcome.CONVERGED for solution in solutions)
    return Result(
        model=Model(setup.schema, Network(setup.encoding, hidden, weights, setup.targets)),
        outcome=Outcome.CONVERGED if has_converged else Outcome.ROUND_LIMIT,
        notes=setup.notes + _build_notes(peer, settings),
        residual_history=sum((solution.residual_history for solution in solutions), ()),
    )


def _build_notes(peer: Peer, settings: HorizontalLaplacianSettings) -> tuple[str, ...]:
    """Return notes for the user on simulated faults, inexact solutions and unmasked sums."""
    notes = []
    if faulty_peers := get_faulty_peers(settings, peer.peer_count):
        names = ", ".join(peer.links.topology.peer_names[index] for index in faulty_peers)
        notes.append(f"Faults are simulated ({settings.fault}) at {names}.")
    if settings.trim is not None:
        notes.append(
            "With trim, each peer's weights only approximate the pooled solution, "
            "and differ slightly between peers."
        )
    if settings.solver == "masked" and peer.plan.encryption == "off":
        notes.append("Encryption is off, so the sums were not masked.")
    return tuple(notes)


@limit_blas_threads()
def fit_centralised(model: Model, partitions: Sequence[Dataset], plan: Plan) -> Network:
    """Return the network of `model` with the centralised minimiser of the objective of `plan`.

    `partitions` has each peer's rows. Those of simulated faulty peers are excluded.
    """
    network = model.predictor
    assert isinstance(network, Network)
    settings = plan.parse_settings()
    faulty_peers = get_faulty_peers(settings, len(partitions))
    rows = [
        StandardisedRows.from_dataset(partition, network.encoding, network.targets, plan.classes)
        for peer_index, partition in enumerate(partitions)
        if peer_index not in faulty_peers
    ]
    objectives = build_objectives(rows, network.hidden_layer, settings, penalty_fraction=1.0)
    weights = stack_output_weights([objective.find_minimum() for objective in objectives], plan)
    return replace(network, weights=weights)


def build_objectives(
    partitions: Sequence[StandardisedRows],
    hidden: HiddenLayer,
    settings: HorizontalLaplacianSettings,
    penalty_fraction: float,
) -> list[QuadraticObjective]:
    """Return the terms of the training objective that the rows of `partitions` contribute.

    The objective is equation 18 of Xie et al. (2020). The list has one entry for all outputs if
    `settings.is_smooth`. Otherwise it has one per output, or one for two classes under the hinge
    loss.

    Args:
        partitions: The rows of one or more peers. Each peer has a separate similarity graph.
        hidden: The hidden layer.
        settings: The loss and the penalties.
        penalty_fraction: The fraction of the L1 and L2 penalties to include.
    """
    hessian = penalty_fraction * settings.ridge * np.eye(settings.nodes)
    for rows in partitions:
        hessian += settings.compute_graph_penalty(rows.x, hidden)
    h = np.vstack([hidden(rows.x[rows.labelled]) for rows in partitions])
    y = np.vstack([rows.y[rows.labelled] for rows in partitions])
    output_count = y.shape[1]
    linear_term = np.zeros((settings.nodes, output_count))
    if settings.loss == "squared":  # Equation 11.
        hessian = hessian + h.T @ h
        linear_term = h.T @ y
    if settings.is_smooth:
        return [QuadraticObjective(hessian, linear_term)]

    if settings.loss == "hinge" and output_count == 2:
        output_count = 1  # `stack_output_weights` restores the second class.
    return [
        NonsmoothObjective(
            hessian,
            linear_term[:, [output_index]],
            _build_loss_terms(h, y[:, output_index], settings),
            penalty_fraction * settings.l1,
        )
        for output_index in range(output_count)
    ]


def _build_loss_terms(
    h: np.ndarray, y: np.ndarray, settings: HorizontalLaplacianSettings
) -> LossTerms | None:
    """Return the hinge or Huber terms of one output `y`, or None for the squared loss."""
    if settings.loss == "hinge":
        return LossTerms.from_hinge_loss(h, y)
    if settings.loss == "huber":
        return LossTerms.from_huber_loss(h, y, settings.delta)
    return None


def stack_output_weights(columns: Sequence[np.ndarray], plan: Plan) -> np.ndarray:
    """Join the objectives' weights, `columns`, into one array, (node_count, output_count).

    With two classes in `plan`, the hinge loss fits only the first. The second class then gets the
    negated weights.
    """
    weights = np.hstack(columns)
    if weights.shape[1] < len(plan.classes):
        return np.hstack([weights, -weights])
    return weights


def get_faulty_peers(settings: HorizontalLaplacianSettings, peer_count: int) -> range:
    """Return the indices of the last `settings.faulty` of `peer_count` peers.

    Peer 0 is never faulty, because a run with a single peer serves as a baseline.
    """
    return range(max(peer_count - settings.faulty, 1), peer_count)
