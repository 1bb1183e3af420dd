"""The summary of a finished run, which `--json` prints and `result.json` stores.

Each step of a workflow returns a `SummarySection`, and `build_run_summary` assembles them once.
docs/reference.md describes the keys.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

from ..communication.topology import Topology
from ..core.errors import Outcome, format_settings_as_flags
from ..core.threads import limit_blas_threads
from ..datasets.dataset import Dataset
from ..datasets.labels import encode_labels
from ..evaluation.evaluate import evaluate_model
from ..evaluation.metrics import choose_positive_class
from ..models.model import Model
from ..strategies.peer import Result
from ..strategies.plan import Plan, is_dealer

# A longer history of solver residuals is subsampled to this length.
MAX_HISTORY_POINT_COUNT = 200
# Without a test set, the model is evaluated on at most this many labelled training rows.
MAX_EVALUATED_TRAINING_ROW_COUNT = 20_000


class PeerSummary(TypedDict):
    """One simulated peer's row counts and metrics. `alone` is its local baseline's test error."""

    name: str
    rows: int
    labelled: int
    alone: float | None
    test: NotRequired[dict[str, Any]]


class StrategyDetails(TypedDict, total=False):
    """The keys that the built-in strategies and protocols put in `Result.details`."""

    mu: float
    epsilon: float
    releases: list[dict[str, Any]]
    estimate: dict[str, Any]
    stage: str
    swamped: bool
    nodes: int
    damping: float
    sums: int
    matched: int
    matched_with_owner: int
    max_ids: int


class WorkflowFields(TypedDict, total=False):
    """The keys that a workflow computes locally after training."""

    unprotected_reason: str
    contributions: dict[str, float]
    test: dict[str, Any] | None
    members: list[PeerSummary]
    gap_to_pooled: float | None
    sweep: list[dict[str, Any]]
    evaluation: dict[str, Any]
    classes: list[dict[str, Any]]
    residuals: dict[str, list[float]]
    importance: dict[str, float]
    effects: list[dict[str, Any]]
    officer: dict[str, Any]


class RunSummary(StrategyDetails, WorkflowFields):
    """The content of `result.json`. The keys declared here are present in every run."""

    task: str
    target: str
    strategy: str
    split: str
    disclosure: str | None
    encryption: str
    protected: bool
    peers: int
    dropped: list[str]
    dropped_at: dict[str, str]
    outcome: Outcome
    exchanges: int
    bytes: int
    seconds: float
    notes: list[str]
    sent: dict[str, int]
    history: list[tuple[int, float]]
    network: dict[str, list[Any]]


@dataclass(frozen=True)
class SummarySection:
    """The summary `fields` and the user-facing `notes` that one workflow step produced."""

    fields: WorkflowFields = field(default_factory=WorkflowFields)
    notes: Sequence[str] = ()


def build_run_summary(
    plan: Plan,
    topology: Topology,
    results: Sequence[Result],
    elapsed_seconds: float,
    sections: Sequence[SummarySection],
    *,
    input_notes: Sequence[str] = (),
    held_out_id_count: int = 0,
) -> RunSummary:
    """Return the complete summary of a run.

    Args:
        plan: The settings of the run.
        topology: The peers and their links.
        results: Every peer's result in a simulation, or a real peer's single result. The outcome,
            the dropped peers and the residual history are taken from the first.
        elapsed_seconds: The duration of training.
        sections: The outputs of the steps after training. A differentially private run is
            reported as protected unless a section has an `unprotected_reason`.
        input_notes: Notes from reading the data, which precede all other notes.
        held_out_id_count: The number of IDs that all peers of a column split have, but that were
            held out before ID matching. It is added to `matched`.
    """
    first_result = results[0]
    bytes_sent_by_step: Counter[str] = Counter()
    for result in results:
        bytes_sent_by_step.update(result.bytes_sent_by_step)

    training_notes = dict.fromkeys(note for result in results for note in result.notes)
    notes = [*input_notes, *training_notes]
    workflow_fields = WorkflowFields()
    for section in sections:
        workflow_fields.update(section.fields)
        notes += section.notes

    return {
        "task": "classification" if plan.classes else "regression",
        "target": plan.target,
        "strategy": plan.strategy,
        "split": plan.split,
        "disclosure": plan.disclosure,
        "encryption": plan.encryption,
        "protected": plan.is_private and "unprotected_reason" not in workflow_fields,
        "peers": sum(not is_dealer(plan, name) for name in topology.peer_names),
        "dropped": list(first_result.dropped_peers),
        "dropped_at": first_result.dropped_peers,
        "outcome": first_result.outcome,
        "exchanges": max(result.exchange_count for result in results),
        "bytes": bytes_sent_by_step.total(),
        "seconds": round(elapsed_seconds, 3),
        **_select_strategy_details(results, held_out_id_count),
        "notes": [format_settings_as_flags(note) for note in notes],
        "sent": dict(bytes_sent_by_step),
        "history": _subsample_history(first_result.residual_history),
        "network": {
            "names": list(topology.peer_names),
            "links": [list(edge) for edge in topology.edges],
        },
        **workflow_fields,
    }


def _select_strategy_details(results: Sequence[Result], held_out_id_count: int) -> StrategyDetails:
    """Return the details of the first of `results` with the key `matched`, or else `results[0]`'s.

    `matched` is the number of IDs that all peers of a column split have. `held_out_id_count` is
    added to it.
    """
    # If a column split has several peers without labels, those peers do not learn `matched`.
    for result in results:
        if "matched" in result.details:
            matched_id_count = result.details["matched"] + held_out_id_count
            return StrategyDetails(**(result.details | {"matched": matched_id_count}))
    return StrategyDetails(**results[0].details)


def _subsample_history(residuals: Sequence[float]) -> list[tuple[int, float]]:
    """Return evenly spaced (iteration number from 1, residual) pairs that include the last."""
    stride = max(math.ceil(len(residuals) / MAX_HISTORY_POINT_COUNT), 1)
    first_index = (len(residuals) - 1) % stride
    return list(enumerate(residuals, start=1))[first_index::stride]


@limit_blas_threads()
def build_evaluation_section(
    model: Model, dataset: Dataset, *, is_test_set: bool, include_feature_importance: bool = True
) -> SummarySection:
    """Return the metrics and curves of `model` on the labelled rows of `dataset`.

    Args:
        model: The model to evaluate.
        dataset: Test rows or training rows. If none is labelled, the section is empty.
        is_test_set: If false, `dataset` is training data, and is subsampled.
        include_feature_importance: Whether to compute `importance` and `effects`, which only the
            HTML report shows.
    """
    max_row_count = dataset.row_count if is_test_set else MAX_EVALUATED_TRAINING_ROW_COUNT
    dataset = dataset.sample_rows(max_row_count, dataset.labelled_mask)
    if not dataset.row_count:
        return SummarySection()

    evaluation = evaluate_model(model, dataset, include_curves=True)
    notes = evaluation.pop("notes")
    fields = WorkflowFields(evaluation=evaluation)
    if model.schema.classes:
        fields["classes"] = evaluation.pop("classes")
    else:
        fields["residuals"] = evaluation["curves"].pop("residuals")
    if include_feature_importance:
        from ..evaluation.explain import compute_feature_importance

        positive_class = choose_positive_class(encode_labels(dataset, model.schema.classes))
        fields["importance"], fields["effects"] = compute_feature_importance(
            model, dataset, positive_class
        )
    return SummarySection(fields, notes)
