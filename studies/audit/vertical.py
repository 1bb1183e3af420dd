"""The audit of a column split: label inference, attribute inference, reconstruction, canaries.

The owner is the peer with the labels. A guest is a peer with only feature columns, which under
`auto` sends the owner a score for each row.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ...core.errors import InputError
from ...datasets.dataset import Dataset, concatenate_datasets
from ...datasets.joining import deduplicate_column_names, rename_columns
from ...datasets.labels import encode_labels
from ...datasets.table import Column, Table
from ...models.numerics import unpack_lower_triangle
from ...models.rvfl import Sigmoids
from ...models.vertical import FeaturePartyScorer, ModelShard, PartialScores
from ...strategies.columns.alignment import sort_rows_by_id_key
from ...strategies.peer import ProgressCallback
from ...workflows.experiment import ExperimentSetup
from .metrics import MAX_EVALUATED_ROWS, AuditResult, Finding, compute_recovery_radii
from .rvfl_inversion import invert_kernel_matrix
from .transcript import AdversaryView, Transcript, record_transcript
from .vertical_canaries import CANARY_TYPES, MAX_ROWS, estimate_vertical_mu

# Attribute inference: the number of a guest's rows that the owner knows.
AUXILIARY_ROW_COUNT = 200
# The number of columns that must all be inferred correctly for a row to count as a success.
TARGET_COLUMN_COUNT = 4
TREE_COUNT = 30
QUARTILES = 0.25, 0.5, 0.75
# Kernel inversion uses the top-left block of HH' of this size, which is the first rows' own kernel.
KERNEL_ROW_COUNT = 100
# The number of training rows from which recovery radii are computed.
MAX_POPULATION_ROWS = 20 * MAX_EVALUATED_ROWS
# A regression target is recovered if the error is at most this many standard deviations.
TARGET_TOLERANCE_STDS = 0.01


def audit_column_split(
    experiment: ExperimentSetup, colluder_count: int, progress: ProgressCallback
) -> AuditResult:
    """Train `experiment`, and attack its labels and columns as `colluder_count` colluding peers.

    The labels are also attacked as a wiretap. `progress` receives a status message and the
    completed fraction.
    """
    is_auto = experiment.plan.strategy == "auto"
    if is_auto and colluder_count > 1:
        raise InputError(
            "On a column split, two colluding peers can read a third peer's features directly, "
            "so there is nothing to measure. Leave out `colluders`."
        )
    all_peers = range(experiment.topology.peer_count)
    transcript = record_transcript(experiment.make_jobs(), all_peers, progress)
    progress("Attacking the labels", 0.5)
    views = [
        transcript.build_wiretap_view(experiment.centralised_dataset.take_rows(slice(0))),
        transcript.build_peer_view(list_peers_without_labels(experiment)[:colluder_count]),
    ]
    findings = [evaluate_label_inference(experiment, view) for view in views]

    progress("Attacking the columns", 0.6)
    if not is_auto:
        adversary_peers = experiment.topology.spanning_tree.breadth_first_order[:colluder_count]
        return AuditResult([*findings, *_attack_kernel(experiment, transcript, adversary_peers)])
    shards = [result.model.predictor for result in transcript.results]
    guests = [
        shard.peer_index for shard in shards if isinstance(shard, ModelShard) and shard.feature_map
    ]
    if not guests:
        return AuditResult(findings)
    victim_peer = min(guests, key=lambda peer: len(experiment.partitions[peer].features.columns))
    findings.append(_attack_guest_scores(experiment, transcript, victim_peer))

    progress("Inserting canary labels and features", 0.8)
    measured_mu = _estimate_mu(experiment, victim_peer)
    return AuditResult(findings, measured_mu, transcript.results[0].details.get("mu"))


def list_peers_without_labels(experiment: ExperimentSetup) -> list[int]:
    """Return the indices of the peers in `experiment` with no labels, those with rows first."""
    peers = [
        peer
        for peer in experiment.topology.spanning_tree.breadth_first_order
        if not experiment.partitions[peer].labelled_mask.any()
    ]
    return sorted(peers, key=lambda peer: not experiment.partitions[peer].row_count)


def get_labelled_rows(experiment: ExperimentSetup) -> Dataset:
    """Return the labelled training rows of `experiment`, in the order that all peers use."""
    dataset = experiment.centralised_dataset
    rows = dataset.take_rows(sort_rows_by_id_key(dataset)[0])
    return rows.take_rows(rows.labelled_mask)


def infer_labels(view: AdversaryView, labelled_count: int) -> np.ndarray | None:
    """Return class indices or standardised targets read from the messages in `view`, or None.

    The attack takes the first non-zero matrix with `labelled_count` rows, and reads its last
    columns as the negated targets. A matrix with one column too few is read as residuals in which
    the last class has no column.
    """
    output_count = max(len(view.plan.classes), 1)
    envelopes = [*view.decrypted_messages, *(message.envelope for message in view.messages)]
    for envelope in envelopes:
        for array in envelope.message.values():
            if np.ndim(array) != 2 or len(array) != labelled_count:
                continue
            missing_column_count = max(output_count - array.shape[1], 0)
            if missing_column_count > 1:
                continue
            signed = array.view(np.int64) if array.dtype == np.uint64 else array
            targets = np.pad(-signed[:, -output_count:], {1: (0, missing_column_count)})
            if targets.any():
                return targets.argmax(axis=1) if view.plan.classes else targets[:, 0]
    return None


def evaluate_label_inference(experiment: ExperimentSetup, view: AdversaryView) -> Finding:
    """Return the accuracy of `infer_labels` on `view`, against the labels of `experiment`.

    The control is the mean accuracy of the same guesses against the label of each test row.
    """
    assert experiment.test_dataset
    classes = experiment.plan.classes
    y = encode_labels(get_labelled_rows(experiment), classes)
    control_y = encode_labels(experiment.test_dataset, classes)
    attack_name = "label-reading"
    guesses = infer_labels(view, len(y))
    if guesses is None:  # No message is readable, so guess at random.
        attack_name = "message-reading"
        rng = np.random.default_rng(experiment.plan.public_seed)
        guesses = rng.integers(len(classes), size=len(y)) if classes else rng.normal(size=len(y))
    if classes:
        tolerance = 0.5  # Class indices must be equal.
    else:
        guesses = y.mean() + y.std() * guesses
        tolerance = TARGET_TOLERANCE_STDS * y.std()
    success = float(np.mean(np.abs(guesses - y) <= tolerance))
    starts, ends = np.searchsorted(np.sort(control_y), [guesses - tolerance, guesses + tolerance])
    chance = float(np.mean(ends - starts)) / len(control_y)
    return Finding(
        attack_name, "labels", view.adversary_name, success, chance, len(y), len(control_y)
    )


def _estimate_mu(experiment: ExperimentSetup, guest: int) -> float:
    """Return the larger of the lower bounds on mu for the labels and for `guest`'s features."""
    rows = experiment.centralised_dataset.sample_rows(MAX_ROWS)
    rng = np.random.default_rng(experiment.plan.seed)
    owner_table = _select_peer_columns(experiment, _find_label_owner(experiment), rows)
    guest_table = _select_peer_columns(experiment, guest, rows)
    y = encode_labels(rows, experiment.plan.classes)
    return max(
        estimate_vertical_mu(experiment.plan, owner_table, guest_table, y, canary_type, rng)
        for canary_type in CANARY_TYPES
    )


def _attack_kernel(
    experiment: ExperimentSetup, transcript: Transcript, adversary_peers: Sequence[int]
) -> Iterator[Finding]:
    """Yield the finding of kernel inversion on a VDSSL run, if the attack applies.

    The leader receives the sum of the other peers' HH', and their hidden layers are public.
    """
    from scipy.linalg import block_diag

    view = transcript.build_peer_view(adversary_peers)
    settings = experiment.plan.parse_settings()
    aggregates = view.get_aggregates("kernel")
    if settings.l1 or not aggregates:
        return
    kernel = unpack_lower_triangle(aggregates[0].victim_contribution["kernel"])
    if len(kernel) != experiment.centralised_dataset.labelled_mask.sum():
        return
    shards = [transcript.results[peer].model.predictor for peer in view.victim_peers]
    feature_maps = [
        shard.feature_map
        for shard in shards
        if isinstance(shard, ModelShard) and isinstance(shard.feature_map, PartialScores)
    ]
    layers = [
        feature_map.hidden_layer
        for feature_map in feature_maps
        if isinstance(feature_map.hidden_layer, Sigmoids)
    ]
    weights = np.asarray(block_diag(*(layer.weights for layer in layers)))
    if not len(weights):
        return
    joint_layer = Sigmoids(weights, np.hstack([layer.biases for layer in layers]))
    kernel_block = settings.ridge * kernel[:KERNEL_ROW_COUNT, :KERNEL_ROW_COUNT]
    rng = np.random.default_rng(experiment.plan.public_seed)
    guesses = invert_kernel_matrix(kernel_block, joint_layer, rng)

    def encode_victim_columns(rows: Dataset) -> np.ndarray:
        return np.hstack(
            [
                feature_map.encoding(_select_peer_columns(experiment, peer, rows))
                for feature_map, peer in zip(feature_maps, view.victim_peers, strict=True)
            ]
        )

    assert experiment.test_dataset
    targets = encode_victim_columns(get_labelled_rows(experiment).take_rows(slice(len(guesses))))
    controls = encode_victim_columns(experiment.test_dataset.sample_rows(MAX_EVALUATED_ROWS))
    training_rows = experiment.centralised_dataset.sample_rows(MAX_POPULATION_ROWS)
    population = np.vstack([encode_victim_columns(training_rows), controls])
    control_guesses = guesses[np.arange(len(controls)) % len(guesses)]
    hits = _compute_paired_hits(targets, guesses, population)
    control_hits = _compute_paired_hits(controls, control_guesses, population)
    yield Finding.from_hits("kernel-inversion", "rows", view.adversary_name, hits, control_hits)


def _compute_paired_hits(
    rows: np.ndarray, guesses: np.ndarray, population: np.ndarray
) -> np.ndarray:
    """Return whether `guesses[i]` is within the recovery radius of `rows[i]` in `population`.

    IDs are known on a column split, so a guess counts only for the row with its index.
    """
    distances: np.ndarray = np.linalg.norm(rows - guesses, axis=1)
    return distances < compute_recovery_radii(rows, [population])


def _attack_guest_scores(
    experiment: ExperimentSetup, transcript: Transcript, victim_peer: int
) -> Finding:
    """Return the finding of attribute inference by the owner, from the scores of `victim_peer`.

    The owner knows some of that guest's rows, and trains a classifier to predict the guest's
    columns. The control is the same attack without the scores. A score quantised to k values
    multiplies the best success rate by at most k (Smith, 2009).
    """
    from sklearn import ensemble

    shard = transcript.results[victim_peer].model.predictor
    assert isinstance(shard, ModelShard)
    scorer = shard.feature_map
    assert isinstance(scorer, FeaturePartyScorer)
    assert experiment.test_dataset
    auxiliary = experiment.centralised_dataset.sample_rows(AUXILIARY_ROW_COUNT)
    targets = experiment.test_dataset.sample_rows(MAX_EVALUATED_ROWS)
    rows = concatenate_datasets([auxiliary, targets])
    train_rows = slice(auxiliary.row_count)
    test_rows = slice(auxiliary.row_count, None)
    owner_table = _select_peer_columns(experiment, _find_label_owner(experiment), rows)
    guest_table = _select_peer_columns(experiment, victim_peer, rows)
    eligible_columns = [
        column
        for column in guest_table.columns
        if column.column_type in ("category", "number", "date")
    ]
    eligible_columns.sort(key=lambda column: not column.is_dictionary_encoded)  # Categories first.

    def compute_hits(features: list[np.ndarray]) -> np.ndarray:
        # The constant column keeps the matrix valid if the owner has no features.
        x = np.column_stack([np.zeros(rows.row_count), *features])
        correct_masks = []
        for column in eligible_columns[:TARGET_COLUMN_COUNT]:
            y = _discretise_column(column)
            forest = ensemble.ExtraTreesClassifier(TREE_COUNT, max_features=1.0, random_state=0)
            forest.fit(x[train_rows], y[train_rows])
            correct_masks.append(forest.predict(x[test_rows]) == y[test_rows])
        return np.asarray(np.all(correct_masks, axis=0))

    owner_features = [_discretise_column(column) for column in owner_table.columns]
    control_hits = compute_hits(owner_features)
    hits = compute_hits([*owner_features, scorer(guest_table)])
    bound = None
    if scorer.codebook is not None:
        control_rate = max(float(control_hits.mean()), 1 / len(hits))
        bound = min(1.0, len(scorer.codebook) * control_rate)
    return Finding.from_hits("score-reading", "columns", "label owner", hits, control_hits, bound)


def _discretise_column(column: Column) -> np.ndarray:
    """Return the category index of each value, or its quartile index (-1 if missing) if numeric."""
    if column.is_dictionary_encoded or not column.present_mask.any():
        return column.map_levels(range(len(column.levels)))
    bin_edges = np.nanquantile(column.values, QUARTILES)
    return np.where(column.present_mask, np.searchsorted(bin_edges, column.values), -1)


def _find_label_owner(experiment: ExperimentSetup) -> int:
    return next(
        peer
        for peer, partition in enumerate(experiment.partitions)
        if partition.labelled_mask.any()
    )


def _select_peer_columns(experiment: ExperimentSetup, peer: int, rows: Dataset) -> Table:
    """Return the columns of the joined `rows` that `peer` holds, under that peer's names."""
    names_by_peer = [
        [column.name for column in partition.features.columns]
        for partition in experiment.partitions
    ]
    joined_names = deduplicate_column_names(names_by_peer)[peer]
    local_names = {joined_name: name for name, joined_name in joined_names.items()}
    return rename_columns(rows.features, local_names)
