"""ID matching between CSV files, and joint prediction, on a column split."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from column_splits import (
    MessageRecorder,
    make_column_jobs,
    make_column_partitions,
    make_sign_of_sum_data,
    train_column_split,
)

from peerfit.core.errors import InputError, RunFailed
from peerfit.core.serialisation import STRING_DTYPE, pack_value
from peerfit.datasets.dataset import Dataset, ReadOptions
from peerfit.datasets.io.batch_reader import SchemaReader
from peerfit.datasets.io.reader import read_dataset
from peerfit.datasets.joining import join_on_id, rename_columns
from peerfit.models.model import Model
from peerfit.models.vertical import ModelShard
from peerfit.peers.job import train_peer
from peerfit.peers.local_runtime import run_protocol_locally
from peerfit.privacy.mpc import beaver
from peerfit.strategies.columns.combined_model import predict_from_files
from peerfit.strategies.columns.prediction import predict_jointly
from peerfit.strategies.plan import DEALER_DATASET

CLASSES = "no", "yes"
VDSSL_OPTIONS = {"strategy": "vdssl", "settings": {"nodes": 10}}
VERSION_1_DIRECTORY = Path(__file__).parents[2] / "formats/version-1"
# The bank and the shop each have a column named `age`. The label is whether the bank's is larger.
BANK_AGES, SHOP_AGES = np.random.default_rng(0).uniform(20, 80, (2, 200)).round(1)
LABELS = np.where(BANK_AGES > SHOP_AGES, "yes", "no")
BANK_LINES = [f"p{row},{BANK_AGES[row]},{LABELS[row]}" for row in range(200)]
SHOP_LINES = [f"p{row},{SHOP_AGES[row]}" for row in reversed(range(200))]


def make_csv_partitions(
    directory,
    bank_lines=BANK_LINES,
    shop_lines=SHOP_LINES,
    shop_header="id,age",
    prefix="",
    newline="\n",
):
    """Write the label owner's and the guest's CSV files to `directory`, and return them as read."""
    lines_by_name = {"bank": ["id,age,target", *bank_lines], "shop": [shop_header, *shop_lines]}
    partitions = []
    for name, lines in lines_by_name.items():
        path = directory / f"{name}.csv"
        path.write_bytes((prefix + newline.join(lines) + newline).encode())
        partitions.append(read_dataset(path, ReadOptions("target", "id"), require_target=False))
    return partitions


def make_unlabelled_partitions(peer_count):
    """Return partitions with 60 rows and 9 columns, whose IDs do not occur in training."""
    x, _, y = make_sign_of_sum_data(60, 9, 0, seed=1)
    return make_column_partitions(x, y, peer_count, first_id=1000)


def train_peer_models(partitions, **plan_options):
    """Train on `partitions`. Return the combined model, and a list of each peer's own model."""
    model, results = train_column_split(partitions, **plan_options)
    return model, [result.model for result in results]


def run_joint_prediction(partitions, peer_models, **plan_options):
    """Return each peer's `Predictions`. `partitions` and `peer_models` are in peer order."""

    async def predict_rows(peer):
        return await predict_jointly(peer, peer_models[peer.links.peer_index])

    jobs = make_column_jobs(partitions, classes=CLASSES, **plan_options)
    return run_protocol_locally(jobs, predict_rows)


def test_all_peers_report_an_empty_id_intersection(tmp_path):
    async def get_failure_message(peer):
        with pytest.raises(RunFailed) as failure:
            await train_peer(peer)
        return str(failure.value)

    partitions = make_csv_partitions(tmp_path, shop_lines=[f"x{line}" for line in SHOP_LINES])
    jobs = make_column_jobs([*partitions, DEALER_DATASET])

    messages = run_protocol_locally(jobs, get_failure_message)

    assert len(messages) == 3
    assert all("no ID in common" in message for message in messages)


def test_duplicate_id_is_reported_locally_and_never_sent(tmp_path):
    partitions = make_csv_partitions(tmp_path, shop_lines=[*SHOP_LINES, "p198,33"])
    jobs = make_column_jobs(partitions, encryption="off", **VDSSL_OPTIONS)
    recorder = MessageRecorder()
    with pytest.raises(InputError, match=r"shop.csv: the ID 'p198' is on lines 3, 202"):
        run_protocol_locally(jobs, train_peer, on_message=recorder)
    assert not any(b"p198" in envelope.to_bytes() for *_, envelope in recorder.envelopes)


def test_blank_ids_never_match_and_the_id_na_does(tmp_path):
    partitions = make_csv_partitions(
        tmp_path, [*BANK_LINES, ",1,no", " ,2,no", "NA,3,no"], [*SHOP_LINES, ",4", "NA,5"]
    )
    _, (bank_result, shop_result) = train_column_split(partitions, **VDSSL_OPTIONS)
    assert bank_result.details["matched"] == shop_result.details["matched"] == 201
    assert "blank ID are left out: 2." in bank_result.notes[0]
    assert "blank ID are left out: 1." in shop_result.notes[0]


def test_model_is_invariant_to_quotes_a_byte_order_mark_and_crlf(tmp_path):
    expected, _ = train_column_split(make_csv_partitions(tmp_path), **VDSSL_OPTIONS)
    partitions = make_csv_partitions(
        tmp_path, shop_header='"id","age"', prefix="\ufeff", newline="\r\n"
    )
    actual, results = train_column_split(partitions, **VDSSL_OPTIONS)
    assert results[0].details["matched"] == 200
    assert pack_value(actual) == pack_value(expected)


def test_columns_with_the_same_name_at_two_peers_are_both_used(tmp_path):
    partitions = make_csv_partitions(tmp_path)
    model, _ = train_column_split([*partitions, DEALER_DATASET], disclosure="open")
    model.save(tmp_path)
    assert list(model.schema.columns) == ["age", "age (2)"]
    predictions = predict_from_files(Model.load(tmp_path), partitions)
    predicted_labels = np.array(CLASSES)[predictions.values.argmax(axis=1)]
    assert np.mean(predicted_labels == LABELS) > 0.93


@pytest.mark.parametrize("plan_options", [VDSSL_OPTIONS, {"disclosure": "open"}])
def test_model_is_invariant_to_row_and_column_order(plan_options):
    x, _, y = make_sign_of_sum_data(150, 9, 50)
    partitions = make_column_partitions(x, y, 3, CLASSES)
    rng = np.random.default_rng(0)
    permuted_partitions = []
    for partition in partitions:
        shuffled = partition.take_rows(rng.permutation(150))
        reversed_table = replace(shuffled.features, columns=shuffled.features.columns[::-1])
        permuted_partitions.append(replace(shuffled, features=reversed_table))

    model, _ = train_column_split(partitions, **plan_options)
    permuted_model, _ = train_column_split(permuted_partitions, **plan_options)

    table = join_on_id(partitions).features
    assert np.array_equal(permuted_model.predict(table), model.predict(table))


@pytest.mark.parametrize("peer_count", [2, 3])
def test_vdssl_joint_prediction_matches_the_combined_model_at_the_owner_only(
    peer_count, monkeypatch
):
    # The partitions are reversed, so the label owner is the last peer.
    x, _, y = make_sign_of_sum_data(150, 9, 50)
    training_partitions = make_column_partitions(x, y, peer_count, CLASSES)[::-1]
    model, peer_models = train_peer_models(training_partitions, **VDSSL_OPTIONS)
    full_partitions = make_unlabelled_partitions(peer_count)[::-1]
    # The first guest lacks the first 3 IDs, and has the others in reverse order.
    partitions = [full_partitions[0].take_rows(np.arange(59, 2, -1)), *full_partitions[1:]]
    monkeypatch.setattr(beaver, "BATCH_ENTRY_COUNT", 5000)

    *guest_predictions, actual = run_joint_prediction(partitions, peer_models, **VDSSL_OPTIONS)

    for predictions in guest_predictions:
        assert len(predictions.ids) == len(predictions.values) == 0
    assert actual.ids.tolist() == full_partitions[0].ids.tolist()
    assert actual.matched_mask.tolist() == [False] * 3 + [True] * 57
    assert np.isnan(actual.values[:3]).all()
    assert "3 of 60 rows" in actual.notes[0]
    assert "'person 1000'" in actual.notes[0]
    expected = model.predict(join_on_id(full_partitions).features)
    assert actual.values[3:] == pytest.approx(expected[3:], abs=1e-4)
    file_predictions = predict_from_files(model, partitions[::-1])
    assert file_predictions.values[3:] == pytest.approx(expected[3:], abs=1e-5)
    assert np.isnan(file_predictions.values[:3]).all()


def test_auto_predicts_every_owner_row_from_the_guests_that_have_its_id():
    x, _, y = make_sign_of_sum_data(600, 9, 300)
    model, peer_models = train_peer_models(make_column_partitions(x, y, 3, CLASSES))
    full_partitions = make_unlabelled_partitions(3)
    owner = full_partitions[0]
    guests = [
        full_partitions[1].take_rows(np.arange(39, -1, -1)),
        full_partitions[2].take_rows(slice(20, 50)),
    ]

    actual, *guest_predictions = run_joint_prediction([owner, *guests], peer_models)

    assert all(len(predictions.values) == 0 for predictions in guest_predictions)
    expected_names = ["peer-2"] * 20 + ["peer-2; peer-3"] * 20 + ["peer-3"] * 10 + [""] * 10
    assert actual.feature_party_names == expected_names
    federated_values = model.predict(join_on_id(full_partitions).features)
    local_values = peer_models[0].predict(owner.features)
    assert actual.values[20:40] == pytest.approx(federated_values[20:40])
    assert actual.values[50:] == pytest.approx(local_values[50:])
    assert np.abs(actual.values - local_values)[:50].mean() > 0.05
    assert predict_from_files(model, [*guests[::-1], owner]).values == pytest.approx(actual.values)
    assert predict_from_files(model, [owner]).values == pytest.approx(local_values)

    unmatched_owner = replace(owner, ids=owner.ids + "?")
    unmatched_predictions, *_ = run_joint_prediction([unmatched_owner, *guests], peer_models)
    assert unmatched_predictions.values == pytest.approx(local_values)


def test_guest_sends_scores_only_to_the_label_owner_of_its_training_run():
    x, _, y = make_sign_of_sum_data(100, 6, 50)
    partitions = make_column_partitions(x, y, 3, CLASSES)
    _, peer_models = train_peer_models(partitions, seed=1)
    _, other_run_models = train_peer_models(partitions, seed=2)
    with pytest.raises(RunFailed, match="different training runs"):
        run_joint_prediction(partitions, [other_run_models[0], *peer_models[1:]])

    # The label owner and the first guest exchange their peer indices.
    swapped_order = [1, 0, 2]
    swapped_models = []
    for new_index, old_index in enumerate(swapped_order):
        model = peer_models[old_index]
        shard = replace(model.predictor, peer_index=new_index)
        swapped_models.append(replace(model, predictor=shard))
    with pytest.raises(RunFailed, match="sends its scores only to peer-1"):
        run_joint_prediction([partitions[index] for index in swapped_order], swapped_models)


def test_version_1_shards_predict_jointly_as_their_combined_model_does():
    model = Model.load(VERSION_1_DIRECTORY / "auto-columns.safetensors")
    predictor = model.predictor
    owner_shard = predictor.label_owner_shard
    table = SchemaReader(model.schema).read_dataset(VERSION_1_DIRECTORY / "rows.csv").features
    ids = np.array([f"p{row}" for row in range(table.row_count)], STRING_DTYPE)
    partitions = [
        Dataset("", rename_columns(table, name_map), ids=ids)
        for name_map in predictor.column_name_maps
    ]
    shards = list(predictor.shards)
    if len(shards) == 2:  # A single guest needs a dealer.
        shards.append(ModelShard(2, owner_shard.run_id, None, None, False))
        partitions.append(DEALER_DATASET)
    peer_models = [Model(replace(model.schema, columns={}), shard) for shard in shards]

    actual = run_joint_prediction(partitions, peer_models)[owner_shard.peer_index]

    assert actual.values == pytest.approx(model.predict(table), abs=1e-3)


def test_shards_are_rejected_standalone_from_another_run_or_at_another_peer():
    x, _, y = make_sign_of_sum_data(50, 4, 50)
    other_x, *_ = make_sign_of_sum_data(50, 4, 50, seed=1)
    partitions = make_column_partitions(x, y, 2, CLASSES)
    other_partitions = make_column_partitions(other_x, y, 2, CLASSES)
    _, peer_models = train_peer_models(partitions, **VDSSL_OPTIONS)
    _, other_run_models = train_peer_models(other_partitions, **VDSSL_OPTIONS)

    with pytest.raises(InputError, match="`predict`"):
        peer_models[0].predict(partitions[0].features)
    with pytest.raises(RunFailed, match="different training runs"):
        run_joint_prediction(partitions, [peer_models[0], other_run_models[1]], **VDSSL_OPTIONS)
    with pytest.raises(InputError, match="not this peer's part"):
        run_joint_prediction(partitions, peer_models[::-1], **VDSSL_OPTIONS)


def test_training_requires_exactly_one_label_owner_and_a_labelled_match():
    x, _, y = make_sign_of_sum_data(20, 4, 20)
    owner, guest = make_column_partitions(x, y, 2, CLASSES)
    with pytest.raises(RunFailed, match="peer-1 and peer-2 have labels"):
        train_column_split([owner, owner], **VDSSL_OPTIONS)
    with pytest.raises(RunFailed, match="No peer has a label"):
        train_column_split([guest, guest], classes=CLASSES, **VDSSL_OPTIONS)
    partitions = [owner.mask_labels(slice(10)), guest.take_rows(slice(10))]
    with pytest.raises(RunFailed, match="None of the IDs that the peers share has a label"):
        train_column_split(partitions, **VDSSL_OPTIONS)
