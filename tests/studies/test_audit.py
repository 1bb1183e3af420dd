"""Tests of the privacy audit: its metrics, its adversary views, its attacks and its command."""

from dataclasses import replace

import numpy as np
import pytest
from commands import run_peerfit
from scipy.spatial.distance import cdist
from scipy.stats import fisher_exact

from peerfit.core.options import ExperimentOptions
from peerfit.datasets.builtin import load_wdbc, make_dataset_from_arrays
from peerfit.datasets.labels import encode_labels
from peerfit.datasets.table import make_numeric_table
from peerfit.peers.grpc import runtime
from peerfit.privacy.dp import mechanism, secure_product
from peerfit.privacy.dp.discrete_gaussian import sample_discrete_gaussian
from peerfit.studies.audit.admm_leakage import Eavesdropper
from peerfit.studies.audit.canaries import compute_mu_lower_bound, estimate_horizontal_mu
from peerfit.studies.audit.candidate_selection import reconstruct_by_enumeration
from peerfit.studies.audit.feature_domain import FeatureDomain
from peerfit.studies.audit.horizontal import (
    AttackEvaluator,
    reconstruct_from_observation,
    reconstruct_from_releases,
)
from peerfit.studies.audit.metrics import DistanceMetric, Finding, compute_membership_bound
from peerfit.studies.audit.replay import build_observation
from peerfit.studies.audit.runner import run_audit
from peerfit.studies.audit.transcript import record_transcript
from peerfit.studies.audit.vertical_canaries import CANARY_TYPES, estimate_vertical_mu
from peerfit.workflows.experiment import build_experiment

DEFAULT_MU = 1
# The success rate above which an attack is taken to recover nearly every target.
HIGH_SUCCESS_RATE = 0.9
# The rate at which a successful reconstruction may match control rows.
MAX_CONTROL_RATE = 0.05


def make_dataset(column_count, row_count=400, binary_features=False):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, column_count))
    if binary_features:
        x = (x > 0).astype(float)
    score = x @ rng.normal(size=column_count) + rng.normal(size=row_count)
    return make_dataset_from_arrays("generated", x, score > np.median(score), ("no", "yes"))


def make_experiment(dataset, **options):
    defaults = {"labelled": 0.05, "peers": 2, "seed": 0}
    return build_experiment([dataset], ExperimentOptions(**(defaults | options)))


def make_evaluator(experiment, colluder_count=1):
    """Train `experiment`, and return an evaluator for the leader and its colluders."""
    adversary_peers = experiment.topology.spanning_tree.breadth_first_order[:colluder_count]
    transcript = record_transcript(experiment.make_jobs(), adversary_peers)
    view = transcript.build_peer_view(adversary_peers)
    return AttackEvaluator(experiment, view, experiment.test_dataset, None)


def evaluate_guesses(evaluator, guesses):
    """Score `guesses` against the labelled rows of all victims in the evaluator's view."""
    targets = evaluator.sample_victim_rows(evaluator.view.victim_peers)
    return evaluator.evaluate_reconstruction("", guesses, targets)


def get_findings_by_name(experiment):
    return {finding.name: finding for finding in run_audit(experiment).findings}


def reduce_noise(monkeypatch, module, divisor):
    """Inject a fault: `module` samples noise with its standard deviation divided by `divisor`."""

    def sample_reduced_noise(key, size, std):
        return sample_discrete_gaussian(key, size, std // divisor)

    monkeypatch.setattr(module, "sample_discrete_gaussian", sample_reduced_noise)


def test_recovery_radius_is_half_the_distance_to_the_nearest_different_row():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 3)) * [1, 1000, 0.001]
    x = np.vstack([x, x[:5]])  # Duplicates must not reduce the radius to zero.
    guesses = x + rng.normal(0, 0.2, x.shape) * x.std(axis=0)
    row_distances = cdist(x, x, "seuclidean", V=x.var(axis=0))
    row_distances[row_distances == 0] = np.inf
    guess_distances = cdist(x, guesses, "seuclidean", V=x.var(axis=0))
    expected = guess_distances.min(axis=1) < row_distances.min(axis=1) / 2

    metric = DistanceMetric(make_numeric_table(x), ["x1", "x2", "x3"])
    actual = metric.compute_recovered_mask(make_numeric_table(x), make_numeric_table(guesses))

    assert 0.2 < expected.mean() < 0.8
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("hit_count", range(7))
def test_beats_chance_matches_fishers_exact_test(hit_count):
    finding = Finding("", "rows", "", hit_count / 20, 2 / 100, 20, 100)
    p_value = fisher_exact([[hit_count, 20 - hit_count], [2, 98]], "greater").pvalue
    assert finding.beats_chance == (p_value < 0.01)


def test_membership_bound_matches_the_optimal_test_between_two_gaussians():
    mu = 1.5
    member_count = 20_000
    non_member_count = 60_000
    rng = np.random.default_rng(0)
    scores = np.append(rng.normal(mu, 1, member_count), rng.normal(0, 1, non_member_count))
    expected = np.mean(np.argsort(-scores)[:member_count] < member_count)
    actual = compute_membership_bound(mu, member_count, non_member_count)
    assert actual == pytest.approx(expected, abs=0.01)


def test_peer_view_contains_only_the_adversarys_messages_and_rows():
    experiment = make_experiment(make_dataset(5), peers=4, strategy="hdssl", topology="line")
    view = record_transcript(experiment.make_jobs(), [0]).build_peer_view([0])
    links = {frozenset((message.sender, message.receiver)) for message in view.messages}
    assert links == {frozenset((0, 1))}
    assert len(view.auxiliary_datasets) == 1
    assert view.auxiliary_datasets[0] is experiment.partitions[0]
    assert not view.aggregates, "only the leader has totals to subtract its contribution from"


@pytest.mark.parametrize(("split", "strategy"), [("rows", "hdssl"), ("columns", "vdssl")])
def test_wiretap_succeeds_only_without_tls(monkeypatch, split, strategy):
    experiment = make_experiment(
        make_dataset(4), split=split, strategy=strategy, settings={"nodes": 20}
    )
    transcript = record_transcript(experiment.make_jobs(), [0])
    assert sum(len(payload) for payload in transcript.wire_bytes) > 1000
    assert not transcript.build_wiretap_view(experiment.test_dataset).messages

    monkeypatch.setattr(runtime, "TlsConfig", lambda *_: None)
    transcript = record_transcript(experiment.make_jobs(), [0])
    view = transcript.build_wiretap_view(experiment.test_dataset)
    expected = [message.envelope.to_bytes() for message in transcript.messages]
    actual = [message.envelope.to_bytes() for message in view.messages]
    assert actual == expected
    findings = run_audit(experiment).findings
    success_rates = [finding.success for finding in findings if finding.adversary == "wiretap"]
    assert max(success_rates) > HIGH_SUCCESS_RATE


@pytest.mark.parametrize("solver", ["gossip", "paper", "exact", "masked"])
def test_gram_inversion_recovers_labelled_rows_from_hdssl(solver):
    experiment = make_experiment(load_wdbc(), strategy="hdssl", settings={"solver": solver})
    evaluator = make_evaluator(experiment)
    eavesdropper = Eavesdropper(evaluator.view)
    gram = eavesdropper.extract_gram()
    guesses = eavesdropper.invert_gram(gram, evaluator.rng)
    targets = evaluator.sample_victim_rows(gram.victim_peers)
    finding = evaluator.evaluate_reconstruction("", guesses, targets)
    assert finding.success >= 0.95
    assert finding.chance == 0
    assert finding.targets > 5


def test_inversion_differencing_and_membership_attacks_succeed_on_dscn():
    settings = {"nodes": 5, "candidates": 25}
    experiment = make_experiment(make_dataset(4), strategy="dscn", settings=settings)
    findings = get_findings_by_name(experiment)
    for name in ("gram-inversion", "score-inversion", "rerun-subtraction", "sum-membership"):
        assert findings[name].success >= 0.8, name
        assert findings[name].chance < MAX_CONTROL_RATE, name


def test_model_inversion_recovers_rows_from_an_overparameterised_model():
    experiment = make_experiment(
        make_dataset(4, 120), labelled=0.08, strategy="hdssl", settings={"nodes": 100}
    )
    evaluator = make_evaluator(experiment)
    observation = Eavesdropper(evaluator.view).build_model_observation()
    guesses = reconstruct_from_observation(evaluator, observation, restart_count=10)
    finding = evaluate_guesses(evaluator, guesses)
    assert finding.success > 0.5
    assert finding.chance < MAX_CONTROL_RATE


@pytest.mark.parametrize(("colluder_count", "encryption"), [(1, "on"), (3, "on"), (1, "off")])
def test_replay_of_true_rows_leaves_residuals_with_unit_std(colluder_count, encryption):
    experiment = make_experiment(make_dataset(8), peers=4, labelled=0.2, encryption=encryption)
    evaluator = make_evaluator(experiment, colluder_count)
    rows = evaluator.sample_victim_rows(evaluator.view.victim_peers)
    observation = build_observation(evaluator.view, True, evaluator.rng, prefer_differentiable=True)
    y = encode_labels(rows, experiment.plan.classes)
    contributions = observation.compute_contributions(rows.features, y)
    residuals = np.concatenate(observation.compute_residuals(contributions), axis=None)
    assert len(residuals) > 100
    assert residuals.std() == pytest.approx(1, abs=3 / len(residuals) ** 0.5)


@pytest.mark.parametrize("binary_features", [False, True])
def test_reconstruction_succeeds_on_open_auto_and_fails_on_guarded(binary_features):
    findings = {}
    for disclosure in ("open", "guarded"):
        dataset = make_dataset(10, binary_features=binary_features)
        evaluator = make_evaluator(make_experiment(dataset, disclosure=disclosure, labelled=0.04))
        view = evaluator.view
        if binary_features:
            domain = FeatureDomain(view.model.schema, view.auxiliary_datasets[0])
            observation = build_observation(view, True, evaluator.rng)
            guesses = reconstruct_by_enumeration(observation, domain)
        else:
            guesses = reconstruct_from_releases(evaluator)
        findings[disclosure] = evaluate_guesses(evaluator, guesses)
    assert findings["open"].success > 0.8
    assert findings["open"].chance < 0.1
    assert not findings["guarded"].beats_chance


@pytest.mark.parametrize("mu", [0.5, 1, 3])
def test_mu_lower_bound_is_valid_and_not_vacuous_for_the_gaussian_mechanism(mu):
    """Each canary's bit is released separately, with the full budget. Positive means correct."""
    canary_count = 384
    guess_count = 192
    scores = np.random.default_rng(0).normal(mu / 2, 1, (20, canary_count))
    guess_indices = np.argsort(-np.abs(scores))[:, :guess_count]
    correct_counts = (np.take_along_axis(scores, guess_indices, 1) > 0).sum(axis=1)
    bounds = [
        compute_mu_lower_bound(int(correct_count), guess_count, canary_count)
        for correct_count in correct_counts
    ]
    assert max(bounds) <= mu
    assert np.mean(bounds) > 0.25 * mu
    assert compute_mu_lower_bound(guess_count // 2, guess_count, canary_count) == 0
    assert compute_mu_lower_bound(0, guess_count, canary_count) == 0


@pytest.mark.parametrize("peer_count", [2, 4])
def test_canaries_exceed_default_mu_only_with_large_epsilon_or_low_noise(monkeypatch, peer_count):
    def estimate_mu(**options):
        experiment = make_experiment(load_wdbc(), peers=peer_count, labelled=0.1, **options)
        evaluator = make_evaluator(experiment)
        return estimate_horizontal_mu(experiment, evaluator.view, evaluator.rng)

    assert estimate_mu() <= DEFAULT_MU
    assert estimate_mu(epsilon=60) > DEFAULT_MU
    reduce_noise(monkeypatch, mechanism, 4)
    assert estimate_mu() > DEFAULT_MU


def test_no_attack_exceeds_the_guarantee_of_a_default_run():
    result = run_audit(make_experiment(make_dataset(12), peers=3, labelled=0.1))
    assert {"sum-inversion", "sum-membership"} <= {finding.name for finding in result.findings}
    assert result.mu == DEFAULT_MU
    assert 0 < result.measured_mu <= result.mu
    for finding in result.findings:
        if finding.goal == "rows":
            assert not finding.beats_chance, finding
        else:
            sampling_margin = 1 / finding.targets**0.5
            assert finding.success <= finding.bound + sampling_margin < HIGH_SUCCESS_RATE, finding


def test_the_only_labelled_partition_is_attacked_even_if_it_is_the_leaders():
    experiment = make_experiment(make_dataset(4), strategy="hdssl", settings={"nodes": 20})
    leader, other_peer = experiment.topology.spanning_tree.breadth_first_order
    partitions = list(experiment.partitions)
    partitions[other_peer] = partitions[other_peer].mask_labels(slice(None))
    finding = get_findings_by_name(replace(experiment, partitions=partitions))["gram-inversion"]
    assert finding.targets == partitions[leader].labelled_mask.sum()
    assert finding.success > HIGH_SUCCESS_RATE


def test_label_inference_and_kernel_inversion_succeed_on_vdssl():
    experiment = make_experiment(make_dataset(4), split="columns", strategy="vdssl", labelled=0.1)
    findings = get_findings_by_name(experiment)
    assert findings["label-reading"].success == 1
    assert findings["label-reading"].chance < 0.6
    assert findings["kernel-inversion"].success > HIGH_SUCCESS_RATE
    assert findings["kernel-inversion"].chance < MAX_CONTROL_RATE


def test_attribute_inference_succeeds_on_exact_scores_and_fails_on_quantised_scores():
    dataset = make_dataset(24, 1600, binary_features=True)
    open_result, guarded_result = (
        run_audit(make_experiment(dataset, split="columns", labelled=0.5, disclosure=disclosure))
        for disclosure in ("open", "guarded")
    )
    _, label_finding, quantised_finding = guarded_result.findings
    exact_finding = open_result.findings[-1]
    assert quantised_finding.success < 0.2
    assert exact_finding.success > 0.4
    assert exact_finding.chance < 0.1
    assert guarded_result.measured_mu <= DEFAULT_MU < open_result.measured_mu
    # The one-time pads are random in every run, so the inferred labels are uniformly random.
    assert label_finding.name == "label-reading"
    assert abs(label_finding.success - 0.5) < 0.12


@pytest.mark.parametrize("canary_type", CANARY_TYPES)
def test_vertical_canaries_detect_a_dealer_that_adds_too_little_noise(canary_type, monkeypatch):
    experiment = make_experiment(make_dataset(12, 900), split="columns", labelled=0.1)
    owner, guest = experiment.partitions[:2]
    y = encode_labels(owner, experiment.plan.classes)
    reduce_noise(monkeypatch, secure_product, 20)
    measured_mu = estimate_vertical_mu(
        experiment.plan, owner.features, guest.features, y, canary_type, np.random.default_rng(0)
    )
    assert measured_mu > DEFAULT_MU


def test_audit_command_reports_wiretap_and_colluders(tmp_path):
    rng = np.random.default_rng(0)
    row_with_missing_value = 7
    lines = ["a,b,colour,y"]
    for row, (a, b) in enumerate(rng.normal(size=(160, 2))):
        b_text = "" if row == row_with_missing_value else round(b, 4)
        lines.append(f"{a:.4f},{b_text},{rng.choice(['red', 'green'])},{a + b:.4f}")
    path = tmp_path / "data.csv"
    path.write_text("\n".join(lines))
    arguments = "audit", path, "--target", "y", "--labelled", 0.15, "--strategy", "hdssl"
    arguments += "--set", "nodes=20", "--colluders", 2, "--seed", 0

    attacks = run_peerfit(*arguments, "--encryption", "off", "--json").json["attacks"]

    success_by_adversary = {
        attack["adversary"]: attack["success"]
        for attack in attacks
        if attack["name"] == "gram-inversion"
    }
    assert success_by_adversary.keys() == {"wiretap", "2 colluding peers"}
    assert min(success_by_adversary.values()) > 0.5
    expected_keys = {"name", "goal", "adversary", "success", "chance"}
    assert all(expected_keys <= attack.keys() for attack in attacks)
    assert "Rows leak: as 2 colluding peers" in run_peerfit(*arguments).stdout


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--colluders", 4), "1 to 3 can collude"),
        (("--colluders", 0), "1 to 3 can collude"),
        (("--peers", 1), "two peers or more"),
        (("--test", 0), "Raise --test"),
        (("--split", "columns", "--colluders", 2), "Leave out --colluders"),
    ],
)
def test_audit_command_rejects_invalid_options(options, expected_message):
    result = run_peerfit("audit", *options)
    assert result.exit_code == 2
    assert expected_message in result.stderr


def test_replay_and_canaries_work_on_an_open_run_with_trees():
    experiment = make_experiment(make_dataset(5, 800), labelled=1, disclosure="open")
    evaluator = make_evaluator(experiment)
    observation = build_observation(evaluator.view, True, evaluator.rng)
    assert observation.row_count == evaluator.view.victim_row_counts[True]
    assert estimate_horizontal_mu(experiment, evaluator.view, evaluator.rng) > DEFAULT_MU
