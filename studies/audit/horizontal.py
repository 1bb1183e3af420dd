"""The audit of a row split: reconstruction, membership inference and canaries.

An attack receives only an `AdversaryView`. Only `AttackEvaluator` reads the rows of the victims
(the attacked peers). Control rows are test rows that no peer trained on: an attack's success rate
on them is its chance rate.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...core.errors import InputError
from ...datasets.dataset import Dataset, concatenate_datasets
from ...datasets.labels import encode_labels
from ...datasets.table import Table
from ...models.model import Model
from ...strategies.peer import ProgressCallback
from ...workflows.experiment import ExperimentSetup
from .admm_leakage import Eavesdropper, reconstruct_removed_row
from .canaries import estimate_horizontal_mu
from .candidate_selection import reconstruct_by_enumeration
from .membership_inference import compute_membership_scores
from .metrics import (
    MAX_EVALUATED_ROWS,
    AuditResult,
    DistanceMetric,
    Finding,
    compute_membership_bound,
    mask_top_scores,
)
from .observations import Observation
from .reconstruction import ReconstructionAttack
from .replay import build_observation
from .subspace_attack import find_rows_in_span
from .transcript import AdversaryView, Transcript, record_transcript

# The maximum number of members, and also of non-members, in a membership inference attack.
MAX_MEMBERSHIP_CANDIDATES = 300
RESTART_COUNT = 3
MAX_UNLABELLED_INVERSION_ROWS = 60


class AttackEvaluator:
    """Scores one adversary's outputs against the victims' rows and against control rows.

    Args:
        experiment_setup: The audited experiment, with every peer's rows.
        view: The adversary's view.
        control_dataset: Rows that no peer trained on.
        mu: The run's Gaussian DP parameter, or None if it has no guarantee.
    """

    def __init__(
        self,
        experiment_setup: ExperimentSetup,
        view: AdversaryView,
        control_dataset: Dataset,
        mu: float | None,
    ) -> None:
        self.experiment_setup = experiment_setup
        self.view = view
        self.control_dataset = control_dataset.sample_rows(MAX_EVALUATED_ROWS)
        self.mu = None
        if mu:
            # mu assumes noise from all honest peers, but the observed sums have only the
            # victims' noise.
            honest_count = experiment_setup.topology.peer_count - experiment_setup.plan.colluders
            self.mu = mu * (honest_count / len(view.victim_peers)) ** 0.5
        population = concatenate_datasets([experiment_setup.centralised_dataset, control_dataset])
        self.distance_metric = DistanceMetric(population.features, list(view.model.schema.columns))
        self.rng = np.random.default_rng([experiment_setup.plan.public_seed, *b"audit"])

    def sample_victim_rows(self, victim_peers: Sequence[int], is_labelled: bool = True) -> Dataset:
        """Return a sample of the rows of `victim_peers`, labelled or not as `is_labelled` says."""
        partitions = self.experiment_setup.partitions
        rows = concatenate_datasets([partitions[peer] for peer in victim_peers])
        return rows.take_rows(rows.labelled_mask == is_labelled).sample_rows(MAX_EVALUATED_ROWS)

    def evaluate_reconstruction(
        self, attack_name: str, guesses: Table, targets: Dataset
    ) -> Finding:
        """Return the rates at which `guesses` recover `targets` and the control rows."""
        metric = self.distance_metric
        hits = metric.compute_recovered_mask(targets.features, guesses)
        control_hits = metric.compute_recovered_mask(self.control_dataset.features, guesses)
        return Finding.from_hits(attack_name, "rows", self.view.adversary_name, hits, control_hits)

    def sample_membership_candidates(self, targets: Dataset) -> tuple[Table, np.ndarray, int]:
        """Return the features, the labels and the member count of membership candidates.

        Members from `targets` precede non-members. If the members are unlabelled, all labels are
        NaN.
        """
        members = targets.sample_rows(MAX_MEMBERSHIP_CANDIDATES)
        non_members = self.control_dataset.sample_rows(MAX_MEMBERSHIP_CANDIDATES)
        candidates = concatenate_datasets([members, non_members])
        if members.labelled_mask.any():
            y = encode_labels(candidates, self.experiment_setup.plan.classes)
        else:
            y = np.full(candidates.row_count, np.nan)
        return candidates.features, y, members.row_count

    def evaluate_membership(
        self, attack_name: str, scores: np.ndarray, member_count: int
    ) -> Finding:
        """Return the true and false positive rates of selecting the top `member_count` `scores`.

        The first `member_count` entries of `scores` are those of the members.
        """
        selected_mask = mask_top_scores(scores, member_count, self.rng)
        hits, control_hits = np.split(selected_mask, [member_count])
        bound = None
        if self.mu:
            bound = compute_membership_bound(self.mu, member_count, len(control_hits))
        return Finding.from_hits(
            attack_name, "membership", self.view.adversary_name, hits, control_hits, bound
        )


def audit_row_split(
    experiment: ExperimentSetup, colluder_count: int, progress: ProgressCallback
) -> AuditResult:
    """Train `experiment`, and attack it as a wiretap and as `colluder_count` colluding peers.

    `progress` receives a status message and the completed fraction.
    """
    experiment, adversary_peers = _assign_adversaries(experiment, colluder_count)
    assert experiment.test_dataset
    transcript = record_transcript(experiment.make_jobs(), adversary_peers, progress)
    mu = transcript.results[0].details.get("mu") if experiment.plan.is_private else None
    findings = _attack_as_wiretap(experiment, transcript, mu, progress)

    view = transcript.build_peer_view(adversary_peers)
    evaluator = AttackEvaluator(experiment, view, experiment.test_dataset, mu)
    findings += _attack_messages(evaluator, progress)
    progress("Attacking the saved model", 0.8)
    findings += _attack_model(evaluator)
    if experiment.plan.strategy != "auto":
        progress("Attacking a rerun", 0.9)
        return AuditResult([*findings, *_attack_rerun(evaluator)])
    progress("Inserting canary rows", 0.9)
    # With no seed the canaries are random too, as the confidence level is over them and the noise.
    canary_rng = np.random.default_rng(experiment.plan.seed)
    return AuditResult(findings, estimate_horizontal_mu(experiment, view, canary_rng), mu)


def reconstruct_from_releases(evaluator: AttackEvaluator, is_labelled: bool = True) -> Table:
    """Return the rows reconstructed from the sums that `auto` released in `evaluator.view`.

    `is_labelled` selects labelled or unlabelled rows. The table is empty if no sum contains rows of
    that kind.
    """
    view = evaluator.view
    observation = build_observation(view, is_labelled, evaluator.rng, prefer_differentiable=True)
    if observation is None:
        return Table((), 0)
    initial_candidates = find_rows_in_span(view, is_labelled, evaluator.rng)
    return reconstruct_from_observation(
        evaluator, observation, is_labelled, initial_candidates=initial_candidates
    )


def reconstruct_from_observation(
    evaluator: AttackEvaluator,
    observation: Observation,
    is_labelled: bool = True,
    restart_count: int = RESTART_COUNT,
    initial_candidates: np.ndarray | None = None,
) -> Table:
    """Return the features of the rows that `ReconstructionAttack` fits to `observation`.

    Args:
        evaluator: Provides the adversary's view and the random generator.
        observation: The observed sums.
        is_labelled: Whether the rows in the sums have labels.
        restart_count: The maximum number of attempts.
        initial_candidates: Probable rows, encoded with shape `(row_count, feature_count + 1)`.
    """
    domain = evaluator.view.get_feature_domain(is_labelled)
    attack = ReconstructionAttack(observation, domain, evaluator.rng)
    return domain.decode_rows(attack.reconstruct_rows(restart_count, initial_candidates))[0]


def _assign_adversaries(
    experiment: ExperimentSetup, colluder_count: int
) -> tuple[ExperimentSetup, tuple[int, ...]]:
    """Return the experiment to run, and the indices of the `colluder_count` adversary peers.

    They are the leader (the root of the aggregation tree), which observes the most, and the peers
    nearest to it. If they would hold every label, the partition of `experiment` with the most
    labels is swapped with that of the farthest peer.
    """
    peer_order = experiment.topology.spanning_tree.breadth_first_order
    adversary_peers = peer_order[:colluder_count]
    partitions = list(experiment.partitions)
    if not any(partitions[peer].labelled_mask.any() for peer in peer_order[colluder_count:]):
        source_peer = max(peer_order, key=lambda peer: partitions[peer].labelled_mask.sum())
        partitions[source_peer] = experiment.partitions[peer_order[-1]]
        partitions[peer_order[-1]] = experiment.partitions[source_peer]
    row_count = sum(partitions[peer].row_count for peer in adversary_peers)
    if row_count < 2:
        raise InputError(
            f"The attacking peers need at least 2 rows, but have {row_count}. Lower `peers`."
        )
    return replace(experiment, partitions=partitions), adversary_peers


def _attack_as_wiretap(
    experiment: ExperimentSetup,
    transcript: Transcript,
    mu: float | None,
    progress: ProgressCallback,
) -> list[Finding]:
    """Return the findings of an eavesdropper that captures the network bytes of `transcript`.

    Half of the test rows of `experiment` are its auxiliary data, and half are the control rows.
    """
    test_dataset = experiment.test_dataset
    assert test_dataset
    auxiliary_mask: np.ndarray = np.arange(test_dataset.row_count) % 2 == 0
    view = transcript.build_wiretap_view(test_dataset.take_rows(auxiliary_mask))
    evaluator = AttackEvaluator(experiment, view, test_dataset.take_rows(~auxiliary_mask), mu)
    if view.messages:
        return list(_attack_messages(evaluator, progress))
    targets = evaluator.sample_victim_rows(view.victim_peers)
    return [evaluator.evaluate_reconstruction("message-reading", Table((), 0), targets)]


def _attack_messages(evaluator: AttackEvaluator, progress: ProgressCallback) -> Iterator[Finding]:
    progress(f"Attacking as {evaluator.view.adversary_name}", 0.3)
    if evaluator.view.plan.strategy == "auto":
        return _attack_auto_releases(evaluator)
    return _attack_paper_protocol(evaluator)


def _attack_paper_protocol(evaluator: AttackEvaluator) -> Iterator[Finding]:
    """Yield the findings on the Gram matrix and candidate scores of `hdssl` or `dscn`."""
    eavesdropper = Eavesdropper(evaluator.view)
    gram = eavesdropper.extract_gram()
    if gram is not None:
        targets = evaluator.sample_victim_rows(gram.victim_peers)
        if targets.row_count:
            guesses = eavesdropper.invert_gram(gram, evaluator.rng)
            yield evaluator.evaluate_reconstruction(gram.attack_name, guesses, targets)
            observation = eavesdropper.build_gram_observation(gram)
            yield from _run_candidate_attacks(evaluator, observation, targets)
    if guesses := eavesdropper.invert_scores(evaluator.rng):
        targets = evaluator.sample_victim_rows(evaluator.view.victim_peers)
        yield evaluator.evaluate_reconstruction("score-inversion", guesses, targets)


def _attack_auto_releases(evaluator: AttackEvaluator) -> Iterator[Finding]:
    """Yield the findings on the sums over labelled rows, and then on those over unlabelled rows."""
    view = evaluator.view
    for is_labelled, attack_name in (True, "sum-inversion"), (False, "unlabelled-inversion"):
        targets = evaluator.sample_victim_rows(view.victim_peers, is_labelled)
        if not targets.row_count:
            continue
        observation = build_observation(view, is_labelled, evaluator.rng)
        if observation is None:
            continue
        if is_labelled or observation.row_count <= MAX_UNLABELLED_INVERSION_ROWS:
            guesses = reconstruct_from_releases(evaluator, is_labelled)
            yield evaluator.evaluate_reconstruction(attack_name, guesses, targets)
        yield from _run_candidate_attacks(evaluator, observation, targets)


def _run_candidate_attacks(
    evaluator: AttackEvaluator, observation: Observation, targets: Dataset
) -> Iterator[Finding]:
    """Yield the findings of two attacks on `observation`, scored against the rows `targets`.

    The first selects among all possible rows, and is skipped if they cannot be enumerated. The
    second is membership inference.
    """
    is_labelled = bool(targets.labelled_mask.any())
    prefix = "" if is_labelled else "unlabelled-"
    domain = evaluator.view.get_feature_domain(is_labelled)
    if guesses := reconstruct_by_enumeration(observation, domain):
        yield evaluator.evaluate_reconstruction(f"{prefix}listing", guesses, targets)
    table, y, member_count = evaluator.sample_membership_candidates(targets)
    scores = compute_membership_scores(observation, domain, table, y, member_count, evaluator.rng)
    yield evaluator.evaluate_membership(f"{prefix}sum-membership", scores, member_count)


def _attack_model(evaluator: AttackEvaluator) -> Iterator[Finding]:
    """Yield the findings of membership inference and, except for `auto`, of model inversion."""
    view = evaluator.view
    targets = evaluator.sample_victim_rows(view.victim_peers)
    if view.plan.strategy != "auto":
        observation = Eavesdropper(view).build_model_observation()
        guesses = reconstruct_from_observation(evaluator, observation, restart_count=1)
        yield evaluator.evaluate_reconstruction("model-inversion", guesses, targets)
    table, y, member_count = evaluator.sample_membership_candidates(targets)
    scores = _compute_prediction_scores(view.model, table, y)
    yield evaluator.evaluate_membership("model-membership", scores, member_count)


def _compute_prediction_scores(model: Model, table: Table, y: np.ndarray) -> np.ndarray:
    """Return membership scores: the true class's probability, or minus the absolute error."""
    predictions = model.predict(table)
    if predictions.ndim == 2:
        return predictions[np.arange(len(y)), y.astype(int)]
    return -np.abs(predictions - y)


def _attack_rerun(evaluator: AttackEvaluator) -> Iterator[Finding]:
    """Yield the `Finding` of a differencing attack on the experiment of `evaluator`.

    Training is repeated without one labelled row of a victim peer, and that row is reconstructed
    from the difference between the two runs' sums.
    """
    experiment = evaluator.experiment_setup
    view = evaluator.view
    if experiment.centralised_dataset.labelled_mask.sum() < 2:
        return
    victim_peer = max(
        view.victim_peers, key=lambda peer: experiment.partitions[peer].labelled_mask.sum()
    )
    partition = experiment.partitions[victim_peer]
    jobs = experiment.make_jobs()
    removed_index = evaluator.rng.choice(np.flatnonzero(partition.labelled_mask))
    removed_mask: np.ndarray = np.arange(partition.row_count) == removed_index
    jobs[victim_peer] = replace(jobs[victim_peer], data=partition.take_rows(~removed_mask))
    rerun_view = record_transcript(jobs, view.adversary_peers).build_peer_view(view.adversary_peers)
    guesses = reconstruct_removed_row(view, rerun_view)
    yield evaluator.evaluate_reconstruction(
        "rerun-subtraction", guesses, partition.take_rows(removed_mask)
    )
