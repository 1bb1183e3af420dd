"""Privacy of `auto` on a column split: sensitivity, non-interference and guest isolation."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from column_splits import (
    MessageRecorder,
    make_column_jobs,
    make_column_partitions,
    make_sign_of_sum_data,
    train_column_split,
)

from peerfit.core.serialisation import pack_value
from peerfit.datasets.table import Column
from peerfit.peers.job import train_peer
from peerfit.peers.local_runtime import run_jobs_locally, run_protocol_locally
from peerfit.privacy.dp.mechanism import GaussianMechanism
from peerfit.privacy.dp.secure_product import PrivateProductProtocol, clip_factor_rows
from peerfit.strategies.columns.prediction import predict_jointly
from peerfit.strategies.plan import DEALER_DATASET

CLASSES = "no", "yes"
# The steps whose messages are signatures, or hashes under secret keys.
PSEUDORANDOM_STEPS = "keys", "marks", "models"
# Replacing one row, of norm at most 1, changes a secure product by at most this.
PRODUCT_SENSITIVITY = 2
# The relative tolerance for rounding error in a change that equals the sensitivity.
SENSITIVITY_TOLERANCE = 1e-6


class ReleaseReplay:
    """Records the inputs of one run's noisy releases, and substitutes them in a second run.

    The second run then has the same noisy outputs, so anything that still differs between the runs
    has bypassed the noise.

    Attributes:
        is_replaying: False for the first run. Set it to true for the second.
        privacy_loss_by_peer: The mu^2 that the differences between the runs' inputs amount to.
    """

    def __init__(self, monkeypatch):
        self.is_replaying = False
        self.privacy_loss_by_peer = defaultdict(float)
        self._recorded_inputs = defaultdict(list)
        compute_local_sum = GaussianMechanism.compute_local_sum
        compute_product = PrivateProductProtocol.compute_product

        def replay_local_sum(mechanism, query):
            peer_index = mechanism.noise_key_source.run_aggregator.all_reduce.links.peer_index
            local_sum = compute_local_sum(mechanism, query)
            parameters = (query.mu_squared, query.statistic.get_l2_sensitivity())
            recorded_sum = self._record_or_replay(peer_index, local_sum, parameters)
            change = np.linalg.norm(local_sum - recorded_sum)
            sensitivity = query.statistic.get_l2_sensitivity(mechanism.relation)
            self._add_privacy_loss(peer_index, change / sensitivity, query.mu_squared)
            return recorded_sum

        async def replay_product(protocol, factor, mu_squared):
            if factor is None:
                return await compute_product(protocol, None, mu_squared)
            peer_index = protocol.links.peer_index
            recorded_factor = self._record_or_replay(peer_index, factor, mu_squared)
            difference = clip_factor_rows(factor) - clip_factor_rows(recorded_factor)
            change = np.linalg.norm(difference, axis=1).sum()
            self._add_privacy_loss(peer_index, change / PRODUCT_SENSITIVITY, mu_squared)
            return await compute_product(protocol, recorded_factor, mu_squared)

        monkeypatch.setattr(GaussianMechanism, "compute_local_sum", replay_local_sum)
        monkeypatch.setattr(PrivateProductProtocol, "compute_product", replay_product)

    def _record_or_replay(self, peer_index, value, parameters):
        """Return the first run's `value`. Its shape and its release's `parameters` must match."""
        if not self.is_replaying:
            self._recorded_inputs[peer_index].append((value, parameters))
            return value
        recorded_value, recorded_parameters = self._recorded_inputs[peer_index].pop(0)
        assert parameters == recorded_parameters
        assert value.shape == recorded_value.shape
        return recorded_value

    def _add_privacy_loss(self, peer_index, relative_change, mu_squared):
        """Account for an input that changed by `relative_change` times its sensitivity."""
        assert relative_change <= 1 + SENSITIVITY_TOLERANCE
        self.privacy_loss_by_peer[peer_index] += mu_squared * relative_change**2


@pytest.mark.parametrize(
    "peer_count, row_count, label_count, classes",
    [
        (2, 300, 30, ()),
        (2, 900, 250, ("a", "b", "c")),
        (2, 1200, 1100, ()),
        (3, 2100, 2100, CLASSES),
    ],
)
def test_replacing_one_row_affects_the_guests_only_through_noisy_releases(
    peer_count, row_count, label_count, classes, monkeypatch
):
    x, _, y = make_sign_of_sum_data(row_count, 2 * peer_count, label_count)
    if not classes:
        y = y + x[:, 1]
    neighbour_x = x.copy()
    neighbour_x[0] = [np.nan, -1e30] * peer_count
    neighbour_y = y.copy()
    neighbour_y[0] = 1 - y[0] if classes else 1e30
    dealers = [DEALER_DATASET] if peer_count == 2 else []
    partitions = make_column_partitions(x, y, peer_count, classes) + dealers
    neighbours = make_column_partitions(neighbour_x, neighbour_y, peer_count, classes) + dealers
    replay = ReleaseReplay(monkeypatch)
    jobs = make_column_jobs(partitions, seed=0)
    neighbour_jobs = [replace(job, data=data) for job, data in zip(jobs, neighbours, strict=True)]

    results = run_jobs_locally(jobs)
    replay.is_replaying = True
    neighbour_results = run_jobs_locally(neighbour_jobs)

    for peer_index in range(peer_count):
        assert 0 < replay.privacy_loss_by_peer[peer_index] <= 1
    # The label owner's model is excluded, because it is fitted without noise.
    expected = pack_value([result.model for result in results[1:]])
    assert pack_value([result.model for result in neighbour_results[1:]]) == expected


@pytest.mark.parametrize("row_count, non_zero_count", [(30, 30), (600, 20)])
def test_target_with_few_non_zero_values_stays_within_the_budget(row_count, non_zero_count):
    x, *_ = make_sign_of_sum_data(row_count, 4, 0)
    y = np.exp(x[:, 1]) * (np.arange(row_count) < non_zero_count)

    _, results = train_column_split([*make_column_partitions(x, y, 2), DEALER_DATASET], seed=0)

    releases = results[0].details["releases"]
    budget_fractions = [release["share"] for release in releases if release["rows"] == "labelled"]
    assert sum(budget_fractions) < 1 + 1e-9


def test_ciphertext_lengths_at_the_dealer_do_not_depend_on_the_labels():
    x, _, y = make_sign_of_sum_data(300, 4, 300)
    partitions = [DEALER_DATASET, *make_column_partitions(x, y, 2, CLASSES)]
    dealer_job, owner_job, guest_job = make_column_jobs(partitions, "star", seed=0)
    length_sequences = set()
    for seed in range(6):
        permuted_y = np.random.default_rng(seed).permutation(y)
        owner, _ = make_column_partitions(x, permuted_y, 2, CLASSES)
        jobs = [dealer_job, replace(owner_job, data=owner), guest_job]
        recorder = MessageRecorder()
        run_protocol_locally(jobs, train_peer, on_message=recorder)
        ciphertexts = recorder.get_received_ciphertexts(0)
        length_sequences.add(tuple(len(payload) for *_, payload in ciphertexts))
    assert len(length_sequences) == 1


def record_guest_view(jobs, run_protocol):
    """Run `run_protocol` on `jobs`, and return all peers' results and the view of peer 0.

    The view has every message that peer 0 can read, and the length of each ciphertext that reaches
    it, including those that it only relays. `jobs` determine each peer's keys and noise.
    """
    recorder = MessageRecorder()
    decrypted_messages = []

    async def run_and_record(peer):
        exchange_messages = peer.mail.exchange_messages

        async def exchange_and_record(step, outgoing, expected_specs):
            received = await exchange_messages(step, outgoing, expected_specs)
            decrypted_messages.append((step, received))
            return received

        if peer.links.peer_index == 0:
            peer.mail.exchange_messages = exchange_and_record
        return await run_protocol(peer)

    results = run_protocol_locally(jobs, run_and_record, on_message=recorder)
    view = {
        "broadcasts": [
            (envelope.step, None if envelope.step in PSEUDORANDOM_STEPS else envelope.message)
            for envelope in recorder.get_received_broadcasts(0)
        ],
        "ciphertext lengths": [
            (step, route, len(payload))
            for step, route, payload in recorder.get_received_ciphertexts(0)
        ],
        "decrypted": [(step, pack_value(messages)) for step, messages in decrypted_messages],
    }
    return results, view


def record_guest_observations(jobs):
    """Train and predict with `jobs`. Return the training results, and all that peer 0 observes."""
    results, training_view = record_guest_view(jobs, train_peer)

    async def predict_rows(peer):
        return await predict_jointly(peer, results[peer.links.peer_index].model)

    predictions, prediction_view = record_guest_view(jobs, predict_rows)
    guest_result = results[0]
    observations = {
        "training": training_view,
        "prediction": prediction_view,
        "scorer": pack_value(guest_result.model.predictor.feature_map),
        "details": guest_result.details,
        "training notes": guest_result.notes,
        "prediction notes": predictions[0].notes,
        # The step "keys" is excluded, because a signature's length varies.
        "bytes sent": guest_result.bytes_sent_by_step | {"keys": None},
    }
    return results, observations


@pytest.mark.parametrize("disclosure, label_count", [("guarded", 2050), ("open", 210)])
def test_guest_view_does_not_depend_on_another_guest_s_ids(disclosure, label_count):
    """Peer 0 is the hub and the other guest's dealer, so it relays all of that guest's traffic."""
    row_count = label_count + 50
    x, _, y = make_sign_of_sum_data(row_count, 6, label_count)
    owner, observer, other_guest = make_column_partitions(x, y, 3, CLASSES)
    observer = observer.take_rows(slice(150))
    # The number of these categories that get a feature depends on the guest's row count.
    category_codes = np.arange(row_count, dtype=np.int32) % 4
    category_column = Column("district", "category", category_codes, tuple("abcd"))
    columns = (*other_guest.features.columns, category_column)
    other_guest = replace(other_guest, features=replace(other_guest.features, columns=columns))
    variants = {
        "one ID removed": other_guest.take_rows(slice(1, None)),
        "three IDs": other_guest.take_rows(slice(3)),
        "no labelled match": other_guest.take_rows(slice(label_count, None)),
        "no match": replace(other_guest, ids=other_guest.ids + "?"),
    }
    jobs = make_column_jobs([observer, owner, other_guest], "star", disclosure=disclosure)

    _, expected = record_guest_observations(jobs)

    owner_notes = {}
    for variant_name, data in variants.items():
        results, actual = record_guest_observations([*jobs[:2], replace(jobs[2], data=data)])
        for key in expected:
            assert actual[key] == expected[key], f"{key} differs with {variant_name}"
        owner_notes[variant_name] = results[1].notes
    guest_to_owner_route = (2, 1)
    routes = [route for _, route, _ in expected["training"]["ciphertext lengths"]]
    assert guest_to_owner_route in routes
    assert "peer-3 adds nothing: it has no ID in common" in owner_notes["no match"][0]
