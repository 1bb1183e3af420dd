"""Non-interference and sensitivity of the messages that `auto` sends on a row split."""

from collections import Counter
from dataclasses import dataclass, field, fields, replace

import numpy as np
import pytest
from federations import make_jobs, make_row_partitions
from learner_config import override_learner_config

from peerfit.communication.messages import Envelope
from peerfit.core.options import ExperimentOptions
from peerfit.core.serialisation import STRING_DTYPE, pack_value
from peerfit.datasets.builtin import make_dataset_from_arrays
from peerfit.datasets.dataset import concatenate_datasets
from peerfit.datasets.table import Column, Table
from peerfit.peers.job import train_peer
from peerfit.peers.local_runtime import run_jobs_locally, run_protocol_locally
from peerfit.privacy.dp.mechanism import SENSITIVITY_MARGIN, GaussianMechanism, charge_queries
from peerfit.strategies.auto.glm.stages import GlmStagesConfig
from peerfit.strategies.auto.mlp import MlpConfig
from peerfit.strategies.auto.stage_planning import StageThresholds
from peerfit.workflows.experiment import build_experiment
from peerfit.workflows.holdout import split_train_test

CLASSES = ("a", "b", "c")
BOTH_TASKS = pytest.mark.parametrize("classes", [CLASSES, ()], ids=["classification", "regression"])
# The last name occurs only in the rows of `iter_extra_privacy_units`.
WARD_NAMES = ("oncology", "maternity", "psychiatry", "unique ward")
REQUIRED_STEPS = {"census", "log histogram", "means", "gradient", "line search", "check", "errors"}
ANCHOR_STEPS = {"directions", "anchors", "anchor graph"}
OPTIONAL_STEPS = {"screening", "descent", "trees", *ANCHOR_STEPS}

# The unpatched method.
EXECUTE_RELEASE = GaussianMechanism.execute_release


@pytest.fixture(params=["small", "wide", "deep"])
def stage_profile(request, monkeypatch):
    """Enable on small tables: nothing, or screening and trees with either anchors or the MLP."""
    if request.param != "small":
        names = [threshold.name for threshold in fields(StageThresholds)]
        minimums = {name: 0 for name in names if "_min_" in name}
        minimums["mlp_min_rows"] = 0 if request.param == "deep" else np.inf
        override_learner_config(
            monkeypatch,
            thresholds=StageThresholds(**minimums, max_unscreened_features=8),
            glm_stages=GlmStagesConfig(default_width=8),
            mlp=MlpConfig(target_step_count=6, batch_size_per_sqrt_rows=4),
        )
    return request.param


def assert_stages_ran(step_names, stage_profile, has_unlabelled_sample):
    """Fail unless `step_names` has exactly the optional steps of `stage_profile`."""
    anchor_steps = ANCHOR_STEPS if has_unlabelled_sample else set()
    expected = {
        "small": set(),
        "wide": {"screening", "trees", *anchor_steps},
        "deep": {"screening", "descent", "trees"},
    }[stage_profile]
    assert set(step_names) >= REQUIRED_STEPS
    assert set(step_names) & OPTIONAL_STEPS == expected


def append_ward_column(dataset, ward_codes):
    ward = Column("ward", "category", ward_codes, WARD_NAMES)
    return replace(dataset, features=Table((*dataset.features.columns, ward), dataset.row_count))


def make_mixed_dataset(row_count, classes, labelled_fraction, seed=0, is_binary=False):
    """Return nine numeric columns, one date-like and one with missing values, and a category."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 9))
    if is_binary:
        x = np.sign(x)
    y = np.digitize(x[:, 0], [-0.5, 0.5]) if classes else x[:, 0] + 0.05 * x[:, 8]
    x[:, 1] += 20_000
    x[rng.random(row_count) < 0.2, 2] = np.nan
    y = np.where(rng.random(row_count) < labelled_fraction, y, np.nan)
    dataset = make_dataset_from_arrays("mixed", x, y, classes)
    return append_ward_column(dataset, rng.integers(3, size=row_count, dtype=np.int32))


def make_fixed_secret_jobs(partitions, classes):
    """Return unencrypted jobs whose noise secrets do not depend on `partitions`."""
    jobs = make_jobs(partitions, classes=classes, encryption="off")
    return [replace(job, noise_secret=bytes([job.peer_index]) * 32) for job in jobs]


def run_and_capture_messages(jobs):
    """Return the first peer's result, and every message of the run in serialised form."""
    messages = []

    def record_message(_sender, _receiver, envelope):
        messages.append(envelope.to_bytes())

    results = run_protocol_locally(jobs, train_peer, on_message=record_message)
    return results[0], messages


def remove_query_rows(query):
    """Return `query` with no rows in its sample or its statistic."""
    empty_fields = {}
    for name, value in vars(query.statistic).items():
        if isinstance(value, np.ndarray):
            empty_fields[name] = value[:0]
        elif isinstance(value, list):  # One array per layer, with the rows on the last axis.
            empty_fields[name] = [layer[:, :0] for layer in value]
    return replace(
        query,
        statistic=replace(query.statistic, **empty_fields),
        row_sample=replace(query.row_sample, indices=query.row_sample.indices[:0]),
    )


async def execute_release_without_first_peer_rows(mechanism, step, queries, postprocess, spec):
    if mechanism.all_reduce.links.peer_index == 0:
        queries = {name: remove_query_rows(query) for name, query in queries.items()}
    return await EXECUTE_RELEASE(mechanism, step, queries, postprocess, spec)


@BOTH_TASKS
@pytest.mark.parametrize(
    ("labelled_fraction", "is_binary"), [(0.2, False), (1, False), (0.2, True)]
)
def test_rows_affect_messages_only_through_the_mechanism(
    monkeypatch, stage_profile, classes, labelled_fraction, is_binary
):
    """If the mechanism discards a peer's terms, no message depends on that peer's rows."""
    remote_dataset = make_mixed_dataset(600, classes, labelled_fraction, is_binary=is_binary)

    def capture_outputs(local_dataset):
        jobs = make_fixed_secret_jobs([local_dataset, remote_dataset], classes)
        result, messages = run_and_capture_messages(jobs)
        assert_stages_ran(result.bytes_sent_by_step, stage_profile, labelled_fraction < 1)
        if stage_profile == "wide":  # One broadcast each for additive features, pairs and triples.
            steps = [Envelope.from_bytes(message).step for message in messages]
            assert steps.count("features") >= 3
        return messages, pack_value(result.model)

    first_dataset = make_mixed_dataset(50, classes, labelled_fraction, seed=1)
    second_dataset = make_mixed_dataset(300, classes, 0, seed=2)
    assert capture_outputs(first_dataset) != capture_outputs(second_dataset)

    monkeypatch.setattr(
        GaussianMechanism, "execute_release", execute_release_without_first_peer_rows
    )
    expected = capture_outputs(first_dataset)
    assert capture_outputs(second_dataset) == expected
    assert capture_outputs(first_dataset.take_rows(slice(0))) == expected


def iter_extra_privacy_units(rng, classes):
    """Yield the rows of one person: extreme or many, and labelled, unlabelled or both."""
    extreme_label = 2 if classes else -1e300
    for magnitude, y in (
        (1e308, [0]),
        (1e-300, [np.nan]),
        (1e6, [extreme_label]),
        (3, [np.nan]),
        (50, [extreme_label] * 21),
        (50, [np.nan] * 21),
        (rng.exponential(5, (30, 9)), [0, np.nan, extreme_label] * 10),
    ):
        row_count = len(y)
        x = np.broadcast_to(magnitude * rng.choice([-1, 1], 9), (row_count, 9))
        dataset = make_dataset_from_arrays("person", x, np.array(y), classes)
        dataset = append_ward_column(dataset, np.full(row_count, 3, np.int32))
        yield replace(dataset, ids=np.full(row_count, "new", STRING_DTYPE))


@dataclass
class Transcript:
    """What the first peer computed and sent in one run."""

    release_steps: set = field(default_factory=set)
    # Each query, with the peer's exact sum for it.
    queries_and_sums: list = field(default_factory=list)
    releases: list = field(default_factory=list)
    # The step and content of each message that was sent outside the mechanism.
    noiseless_messages: list = field(default_factory=list)
    packed_model: bytes = b""


def record_transcript(monkeypatch, jobs, replayed_releases=None):
    """Run `jobs`. If `replayed_releases` are given, they replace the mechanism's results."""
    transcript = Transcript()
    release_counts_by_peer = Counter()

    async def execute_and_record_release(mechanism, step, queries, postprocess, spec):
        peer_index = mechanism.all_reduce.links.peer_index
        transcript.release_steps.add(step)
        if replayed_releases:
            charge_queries(mechanism.accountant, queries)
            release = replayed_releases[release_counts_by_peer[peer_index]]
            release_counts_by_peer[peer_index] += 1
        else:
            release = await EXECUTE_RELEASE(mechanism, step, queries, postprocess, spec)
        if peer_index == 0:
            transcript.releases.append(release)
            for query in queries.values():
                transcript.queries_and_sums.append((query, mechanism.compute_local_sum(query)))
        return release

    def record_message(sender, _receiver, envelope):
        if sender == 0 and envelope.step not in transcript.release_steps:
            content = pack_value(dict(envelope.message))
            transcript.noiseless_messages.append((envelope.step, content))

    monkeypatch.setattr(GaussianMechanism, "execute_release", execute_and_record_release)
    results = run_protocol_locally(jobs, train_peer, on_message=record_message)
    transcript.packed_model = pack_value(results[0].model)
    return transcript


def assert_privacy_loss_is_within_budget(original, neighbour, extra_unit):
    """Compare the transcripts of two runs that differ by the rows of `extra_unit`."""
    weight_by_partition = {
        "labelled": np.mean(extra_unit.labelled_mask),
        "unlabelled": np.mean(~extra_unit.labelled_mask),
        "all": 1,
    }
    realised_mu_squared = 0
    query_pairs = zip(original.queries_and_sums, neighbour.queries_and_sums, strict=True)
    for (original_query, original_sum), (query, neighbour_sum) in query_pairs:
        sensitivity = query.statistic.get_l2_sensitivity()
        assert query.mu_squared == original_query.mu_squared
        assert sensitivity == original_query.statistic.get_l2_sensitivity()
        relative_change = np.linalg.norm(neighbour_sum - original_sum) / sensitivity
        max_relative_change = weight_by_partition[query.row_sample.partition] + SENSITIVITY_MARGIN
        assert relative_change <= max_relative_change, query.description
        realised_mu_squared += query.mu_squared * relative_change**2
    assert 0 < realised_mu_squared <= (1 + SENSITIVITY_MARGIN) ** 2


@BOTH_TASKS
@pytest.mark.parametrize(
    ("seed", "labelled_fraction", "is_binary"), [(0, 0.1, False), (1, 0.5, True), (2, 1, False)]
)
def test_adding_a_privacy_unit_changes_no_sum_by_more_than_its_sensitivity(
    monkeypatch, stage_profile, classes, seed, labelled_fraction, is_binary
):
    """The neighbouring run replays the original run's releases, so its queries are the same."""
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(50, 600))
    local_dataset = make_mixed_dataset(row_count, classes, labelled_fraction, seed, is_binary)
    unit_ids = rng.integers(row_count, size=row_count).astype(STRING_DTYPE)
    local_dataset = replace(local_dataset, ids=unit_ids)
    remote_dataset = make_mixed_dataset(300, classes, 0.3, seed=9)

    def run_with_dataset(dataset, replayed_releases=None):
        jobs = make_fixed_secret_jobs([dataset, remote_dataset], classes)
        transcript = record_transcript(monkeypatch, jobs, replayed_releases)
        assert_stages_ran(transcript.release_steps, stage_profile, labelled_fraction < 1)
        return transcript

    original = run_with_dataset(local_dataset)
    assert original.noiseless_messages
    for extra_unit in iter_extra_privacy_units(rng, classes):
        neighbouring_dataset = concatenate_datasets([local_dataset, extra_unit])
        neighbour = run_with_dataset(neighbouring_dataset, original.releases)
        assert neighbour.noiseless_messages == original.noiseless_messages
        assert neighbour.packed_model == original.packed_model
        assert_privacy_loss_is_within_budget(original, neighbour, extra_unit)


def test_category_names_appear_in_no_message_and_not_in_the_model():
    partitions = make_row_partitions(make_mixed_dataset(600, CLASSES, 0.3), 3)
    result, messages = run_and_capture_messages(make_jobs(partitions, encryption="off"))
    published_bytes = b"".join(messages) + pack_value(result.model)
    assert b"ward" in published_bytes
    assert not any(name.encode() in published_bytes for name in WARD_NAMES)


def test_releases_spend_most_of_a_smaller_epsilon_and_do_not_exceed_it():
    partitions = make_row_partitions(make_mixed_dataset(600, (), 0.3), 3)
    details = run_jobs_locally(make_jobs(partitions, epsilon=3))[0].details
    assert details["epsilon"] <= 3
    spent_fraction_by_partition = Counter()
    for release in details["releases"]:
        spent_fraction_by_partition[release["rows"]] += release["share"]
    assert 0.9 < max(spent_fraction_by_partition.values()) <= 1 + 1e-9


@pytest.mark.parametrize("skew", [None, 0.5])
def test_rows_of_a_privacy_unit_stay_in_one_partition_and_one_side_of_the_test_split(skew):
    dataset = make_mixed_dataset(900, CLASSES, 0.6)
    unit_ids = np.random.default_rng(0).integers(150, size=900).astype(STRING_DTYPE)
    dataset = replace(dataset, ids=unit_ids)
    experiment = build_experiment([dataset], ExperimentOptions(id="id", skew=skew))
    expected_test_unit_count = 37
    # A site assigns each of its 150 units independently, so its count has a standard deviation of
    # 5.3. The last subset is the test set.
    for subsets, tolerance in (
        ([*experiment.partitions, experiment.test_dataset], 2),
        (split_train_test(dataset, 0.25, experiment.plan), 11),
    ):
        id_sets = [set(subset.ids.tolist()) for subset in subsets]
        assert sum(map(len, id_sets)) == len(set().union(*id_sets)) == len(set(unit_ids.tolist()))
        assert subsets[-1].labelled_mask.all()
        assert len(id_sets[-1]) == pytest.approx(expected_test_unit_count, abs=tolerance)
        assert sum(subset.labelled_mask.sum() for subset in subsets) == dataset.labelled_mask.sum()
