"""Training `auto` on a column split: accuracy, noise, budgets, and the content of its messages."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from column_splits import (
    MessageRecorder,
    is_uniformly_distributed,
    make_column_jobs,
    make_column_partitions,
    make_sign_of_sum_data,
    train_column_split,
)

from peerfit.core.errors import InputError
from peerfit.datasets.joining import join_on_id
from peerfit.datasets.table import Table
from peerfit.peers.job import train_peer
from peerfit.peers.local_runtime import run_jobs_locally, run_protocol_locally
from peerfit.privacy.dp.deferred_charges import DeferredCharges
from peerfit.privacy.dp.noise_keys import NoiseKeySource
from peerfit.privacy.dp.queries import Histograms, OuterProductSum, Query
from peerfit.privacy.dp.sampling import RowSample
from peerfit.privacy.dp.secure_product import PrivateProductProtocol
from peerfit.privacy.mpc import beaver
from peerfit.strategies.columns.alignment import prepare_vertical_setup
from peerfit.strategies.plan import DEALER_DATASET

CLASSES = "no", "yes"
FIXED_NOISE_SECRET = bytes(32)
# The relative tolerance on a noise standard deviation that is estimated from thousands of draws.
NOISE_STD_TOLERANCE = 0.04


def compute_error_rate(model, partitions, y_true):
    probabilities = model.predict(join_on_id(partitions).features)
    return np.mean(probabilities.argmax(axis=1) != y_true)


@pytest.mark.parametrize("disclosure, max_error_rate", [("open", 0.08), ("guarded", 0.17)])
def test_federated_model_beats_the_local_model_and_is_calibrated(disclosure, max_error_rate):
    x, _, y = make_sign_of_sum_data(2000, 12, 400)
    x_test, y_test, _ = make_sign_of_sum_data(2000, 12, 0, seed=1)
    partitions = make_column_partitions(x, y, 3, CLASSES)
    test_partitions = make_column_partitions(x_test, y, 3, CLASSES)

    model, results = train_column_split(partitions, disclosure=disclosure)

    min_local_error_rate = 0.25
    error_rate = compute_error_rate(model, test_partitions, y_test)
    assert error_rate < max_error_rate < min_local_error_rate
    assert compute_error_rate(results[0].model, test_partitions[:1], y_test) > min_local_error_rate
    assert ("mu" in results[0].details) == (disclosure == "guarded")
    mean_confidence = model.predict(join_on_id(test_partitions).features).max(axis=1).mean()
    assert mean_confidence == pytest.approx(1 - error_rate, abs=0.06)


def test_label_owner_fits_interactions_of_its_columns_with_quantised_scores(monkeypatch):
    monkeypatch.setattr(beaver, "BATCH_ENTRY_COUNT", 2**16)
    x, *_ = make_sign_of_sum_data(3000, 4, 0)
    y = 1e6 + 1e3 * (x[:, 0] + x[:, 1] + x[:, 0] * x[:, 1])
    partitions = [*make_column_partitions(x, y, 2), DEALER_DATASET]

    model, _ = train_column_split(partitions)

    y_predicted = model.predict(join_on_id(partitions).features)
    max_residual_std = 450  # A model that is additive across peers cannot get below 1,000.
    assert np.std(y_predicted - y) < max_residual_std
    lower, upper = model.predict_interval(y_predicted, 0.9).T
    assert np.mean((lower < y) & (y < upper)) == pytest.approx(0.9, abs=0.06)


def test_guest_has_at_most_16_distinct_scores_and_none_is_rare():
    row_count = 3000
    x, *_ = make_sign_of_sum_data(row_count, 6, 0)
    x[:, 1] = np.exp(2 * x[:, 1])
    y = np.digitize(x[:, 3] + np.log(x[:, 1]), [-2, 0, 2]).astype(float)
    partitions = [*make_column_partitions(x, y, 2, tuple("abcd")), DEALER_DATASET]

    model, results = train_column_split(partitions)

    guest_shard = results[1].model.predictor
    scores = guest_shard.feature_map(partitions[1].features)
    _, cluster_sizes = np.unique(scores, axis=0, return_counts=True)
    assert guest_shard.has_quantised_scores
    assert 4 < len(cluster_sizes) <= 16
    assert cluster_sizes.min() >= row_count // 100
    assert compute_error_rate(model, partitions, y) < 0.3


def test_rare_class_rate_is_preserved_with_and_without_guest_scores():
    x, *_ = make_sign_of_sum_data(12_000, 6, 0)
    true_probabilities = 1 / (1 + np.exp(5 - x[:, :3].sum(axis=1)))
    y = (np.random.default_rng(1).random(12_000) < true_probabilities).astype(float)
    owner, guest = make_column_partitions(x[:6000], y[:6000], 2, CLASSES)
    test_table = join_on_id(make_column_partitions(x[6000:], y[6000:], 2, CLASSES)).features

    model, results = train_column_split([owner, guest.take_rows(slice(4000)), DEALER_DATASET])

    assert y.mean() == pytest.approx(0.02, abs=0.005)
    for evaluated_model in (model, results[0].model):
        probabilities = evaluated_model.predict(test_table)[:, 1]
        assert probabilities.mean() == pytest.approx(y.mean(), rel=0.2)
        assert probabilities.min() < 0.002


def test_guest_that_is_absent_only_in_prediction_leaves_the_local_model_s_accuracy():
    rng = np.random.default_rng(0)
    y = rng.normal(size=3000)
    noise_std_by_peer = [0.4, 0.1, 9]
    x = y[:, None] + rng.normal(size=(3000, 3)) * noise_std_by_peer
    partitions = make_column_partitions(x, y, 3)
    model, _ = train_column_split(partitions, disclosure="open")
    shard = model.predictor.label_owner_shard
    owner_table, party_scores = model.predictor.split_party_inputs(join_on_id(partitions).features)

    def compute_residual_std(guests):
        available_scores = {guest: party_scores[guest] for guest in guests}
        table = shard.append_party_scores(owner_table, available_scores)
        return np.std(shard.predict_scores(table)[:, 0] - y)

    assert compute_residual_std([1, 2]) < 0.15
    assert compute_residual_std([2]) < 1.05 * compute_residual_std([]) < 0.45


def test_label_owner_and_one_guest_may_have_no_feature_columns():
    x, y_true, y = make_sign_of_sum_data(1000, 4, 400)
    (dataset,) = make_column_partitions(x, y, 1, CLASSES)
    owner = replace(dataset, features=Table((), 1000))
    partitions = [replace(owner, target=None), replace(dataset, target=None), owner]

    model, results = train_column_split(partitions)

    assert compute_error_rate(model, partitions, y_true) < 0.2
    assert "peer-1 adds nothing" in results[2].notes[0]


def test_only_the_guest_receives_the_product_with_replace_one_noise():
    x, _, y = make_sign_of_sum_data(50, 2, 50)
    partitions = [*make_column_partitions(x, y, 2, CLASSES), DEALER_DATASET]
    residuals, features = np.random.default_rng(0).normal(size=(2, 50, 80)) * 1e3
    mu_squared = 0.25

    async def compute_local_product(peer):
        setup = await prepare_vertical_setup(peer, require_all_peers=False)
        factor = None
        if peer.links.peer_index == 0:
            factor = residuals
        elif peer.links.peer_index == 1:
            factor = features[setup.labelled_rows_by_party[1]]
        product_protocol = PrivateProductProtocol(
            DeferredCharges(peer.mechanism),
            setup.alignment.beaver_products,
            setup.alignment.label_owner,
            setup.padded_row_counts,
            setup.labelled_rows_by_party,
        )
        return await product_protocol.compute_product(factor, mu_squared)

    def compute_guest_product(jobs):
        return run_protocol_locally(jobs, compute_local_product)[1]

    clipped_residuals = residuals / np.linalg.norm(residuals, axis=1)[:, None]
    clipped_features = features / np.linalg.norm(features, axis=1)[:, None]
    exact_product = compute_guest_product(make_column_jobs(partitions, disclosure="open"))
    assert exact_product == pytest.approx(clipped_features.T @ clipped_residuals, abs=1e-3)

    jobs = make_column_jobs(partitions)
    owner_result, noisy_product, dealer_result = run_protocol_locally(jobs, compute_local_product)
    assert owner_result.size == 0
    assert dealer_result.size == 0
    expected_std = 2 / mu_squared**0.5
    actual_std = np.std(noisy_product - exact_product)
    assert actual_std == pytest.approx(expected_std, rel=NOISE_STD_TOLERANCE)

    # The noise depends on the dealer's secret, and on neither the owner's nor the guest's.
    rekeyed_jobs = [replace(job, noise_secret=FIXED_NOISE_SECRET) for job in jobs]
    assert np.array_equal(compute_guest_product([*rekeyed_jobs[:2], jobs[2]]), noisy_product)
    assert not np.isin(compute_guest_product([*jobs[:2], rekeyed_jobs[2]]), noisy_product).all()


def test_local_noise_has_replace_one_scale_and_is_independent_between_queries():
    entry_count = 9000

    def release_noise(statistic):
        """Release `statistic`, and return all but the first two entries, whose true sums are 0."""

        async def release_statistic(peer):
            query = Query("", RowSample("all", np.arange(1), 1), 1.0, statistic)
            aggregator = DeferredCharges(peer.mechanism).make_aggregator()
            return await aggregator.release_sums("", {"total": query})

        (job,) = make_column_jobs([DEALER_DATASET], classes=())
        job = replace(job, noise_secret=FIXED_NOISE_SECRET)
        (totals,) = run_protocol_locally([job], release_statistic)
        return totals["total"].ravel()[2:]

    noise = release_noise(Histograms(np.array([[0]]), entry_count))
    repeated_query_noise = release_noise(Histograms(np.array([[0]]), entry_count))
    other_query_noise = release_noise(Histograms(np.array([[1]]), entry_count))
    signed_sum_noise = release_noise(OuterProductSum(None, np.zeros((1, entry_count)), 1))

    assert np.array_equal(noise, repeated_query_noise)
    assert abs(np.corrcoef(noise, other_query_noise)[0, 1]) < 0.05
    assert noise.std() == pytest.approx(2**0.5, rel=NOISE_STD_TOLERANCE)
    assert signed_sum_noise.std() == pytest.approx(2, rel=NOISE_STD_TOLERANCE)


@pytest.mark.parametrize(
    "label_count, min_guest_labelled_charge, min_guest_unlabelled_charge",
    [(100, 0.74, 0.9), (2500, 0.95, 0.2)],
)
def test_each_peer_is_charged_for_all_releases_and_stays_within_the_budget(
    label_count, min_guest_labelled_charge, min_guest_unlabelled_charge, monkeypatch
):
    total_charges = defaultdict(float)
    charge_and_get_key = NoiseKeySource.charge_and_get_key

    async def record_charges(key_source, all_reduce, query_bytes, charges):
        for partition, mu_squared in charges.items():
            total_charges[all_reduce.links.peer_index, partition] += mu_squared
        return await charge_and_get_key(key_source, all_reduce, query_bytes, charges)

    monkeypatch.setattr(NoiseKeySource, "charge_and_get_key", record_charges)
    x, _, y = make_sign_of_sum_data(2500, 4, label_count)

    train_column_split([*make_column_partitions(x, y, 2, CLASSES), DEALER_DATASET])

    owner, guest, dealer = range(3)
    actual = dict(total_charges)
    assert max(actual.values()) <= 1 + 1e-9
    assert actual[dealer, "labelled"] == 0
    assert actual[owner, "labelled"] > 0.95
    assert actual[guest, "labelled"] > min_guest_labelled_charge
    assert actual[guest, "unlabelled"] > min_guest_unlabelled_charge


def test_each_guest_receives_the_residuals_under_an_independent_mask():
    x, _, y = make_sign_of_sum_data(400, 9, 150)
    jobs = make_column_jobs(make_column_partitions(x, y, 3, CLASSES), "star", encryption="off")
    recorder = MessageRecorder()

    run_protocol_locally(jobs, train_peer, on_message=recorder)

    def get_masked_residuals(guest):
        entries = recorder.get_received_values(guest)
        return next(value for _, key, value in entries if key == "padded")

    first = get_masked_residuals(1)
    second = get_masked_residuals(2)
    assert first.shape == (150, 1)
    for masked_values in (first, second, first - second):
        assert is_uniformly_distributed(masked_values.tobytes())


def test_dealer_at_the_hub_receives_only_counts_noisy_values_and_ciphertexts():
    dealer = 0
    broadcasts_by_run = []
    for seed in (0, 1):
        x, _, y = make_sign_of_sum_data(200, 8, 60, seed)
        partitions = [DEALER_DATASET, *make_column_partitions(x, y, 2, CLASSES)]
        recorder = MessageRecorder()
        run_protocol_locally(make_column_jobs(partitions, "star"), train_peer, on_message=recorder)

        ciphertexts = recorder.get_received_ciphertexts(dealer)
        steps_for_dealer = {step for step, (_, receiver), _ in ciphertexts if receiver == dealer}
        assert steps_for_dealer <= {"pad seeds"}
        assert is_uniformly_distributed(b"".join(payload for *_, payload in ciphertexts))
        broadcasts = recorder.get_received_broadcasts(dealer)
        broadcasts_by_run.append({envelope.step: envelope.message for envelope in broadcasts})

    pseudorandom_steps = {"keys", "marks"}
    noisy_steps = {"spread", "widths"}
    count_steps = {"members", "ID counts", "matched", "counts"}
    first_run, second_run = broadcasts_by_run
    assert first_run.keys() == pseudorandom_steps | noisy_steps | count_steps
    for step in count_steps:
        assert first_run[step] == second_run[step]


def test_broadcasts_to_a_guest_acting_as_dealer_do_not_depend_on_the_other_guest_s_fit():
    x, _, y_additive = make_sign_of_sum_data(2100, 9, 2100)
    y_interaction = (x[:, 1] * x[:, 4] > 0).astype(float)  # Both columns are at peer 1.
    jobs = make_column_jobs(make_column_partitions(x, y_additive, 3, CLASSES), "complete", seed=0)
    variable_steps = {"keys", "marks", "spread"}  # These are pseudorandom or have noise.

    def record_broadcasts(y):
        owner_job = replace(jobs[0], data=make_column_partitions(x, y, 3, CLASSES)[0])
        recorder = MessageRecorder()
        run_protocol_locally([owner_job, *jobs[1:]], train_peer, on_message=recorder)
        return [
            (envelope.step, envelope.message)
            for envelope in recorder.get_received_broadcasts(2)
            if envelope.step not in variable_steps
        ]

    expected = record_broadcasts(y_additive)
    assert record_broadcasts(y_interaction) == expected
    assert [step for step, _ in expected].count("widths") >= 3  # All three product rounds ran.


def test_two_colluders_or_a_missing_dealer_are_rejected():
    x, _, y = make_sign_of_sum_data(100, 9, 30)
    with pytest.raises(InputError, match="more than one colluder"):
        train_column_split(make_column_partitions(x, y, 3, CLASSES), colluders=2)
    with pytest.raises(InputError, match="need a dealer"):
        train_column_split(make_column_partitions(x, y, 2, CLASSES))


@pytest.mark.parametrize("labels", [[0], [0, 0, 0], [0, 1]])
def test_very_few_labels_and_constant_columns_give_valid_probabilities(labels):
    x, _, y = make_sign_of_sum_data(8, 9, 0)
    x[:, 1::3] = 7  # All columns of peer 1.
    y[: len(labels)] = labels
    partitions = make_column_partitions(x, y, 3, CLASSES)
    for disclosure in ("open", "guarded"):
        model, _ = train_column_split(partitions, disclosure=disclosure, classes=CLASSES)
        probabilities = model.predict(join_on_id(partitions).features)
        assert probabilities.sum(axis=1) == pytest.approx(np.ones(8))
    # A single peer's regression on the same labels must not raise either.
    run_jobs_locally(make_column_jobs(make_column_partitions(x, y, 1), classes=()))
