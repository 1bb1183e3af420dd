"""Tests of `peerfit peer` on a column split: training, joint prediction and ID limits."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from commands import run_peerfit
from site_processes import build_peer_arguments, create_federation_directory, run_peer_processes
from socket_network import find_free_port_range

from peerfit.models.model import Model

# The bank is the label owner. The shop and the clinic are guests.
COLUMNS_BY_PEER = {"bank": ("a", "b", "c", "y"), "shop": ("d", "e", "f"), "clinic": ("g", "h", "i")}
PLAN_OPTIONS = ("--split", "columns", "--target", "y", "--id", "id", "--classes", "down,up")
ALLOW_OPEN = ("--allow", "open")
ABSENT_ID_COUNT = 10
VERSION_1_MODEL_PATH = Path(__file__).parents[1] / "formats/version-1/auto-columns.safetensors"


def write_peer_files(directory, row_count, seed):
    """Write a shuffled CSV file for each of `COLUMNS_BY_PEER`, and return the paths.

    The IDs are p0, p1 and so on. The bank lacks p0 to p9, the shop p10 to p19, and the clinic p20
    to p29.
    """
    rng = np.random.default_rng(seed)
    columns = dict(zip("abcdefghi", rng.normal(size=(9, row_count)).round(3), strict=True))
    columns["y"] = np.where(columns["a"] + columns["d"] + columns["g"] > 0, "up", "down")
    directory.mkdir()
    paths = []
    for peer_index, (peer_name, column_names) in enumerate(COLUMNS_BY_PEER.items()):
        lines = [",".join(["id", *column_names])]
        for row_index in rng.permutation(row_count):
            if row_index // ABSENT_ID_COUNT != peer_index:
                cells = [str(columns[name][row_index]) for name in column_names]
                lines.append(",".join([f"p{row_index}", *cells]))
        path = directory / f"{peer_name}.csv"
        path.write_text("\n".join(lines))
        paths.append(path)
    return paths


def write_single_feature_file(path, id_numbers, feature_name, label_count=0):
    """Write a CSV file with one numeric feature for each of `id_numbers`, and return `path`.

    The first `label_count` rows are labelled by the feature's sign. With 0, there is no target.
    """
    lines = [f"id,{feature_name},y" if label_count else f"id,{feature_name}"]
    for row_index, id_number in enumerate(id_numbers):
        value = np.sin(id_number).round(3)
        cells = [f"p{id_number}", str(value)]
        if row_index < label_count:
            cells.append("up" if value > 0 else "down")
        elif label_count:
            cells.append("")
        lines.append(",".join(cells))
    path.write_text("\n".join(lines))
    return path


def create_federation(directory, peer_names, *options):
    """Create identities for `peer_names` and their federation file, with `PLAN_OPTIONS`."""
    first_port = find_free_port_range(len(peer_names))
    for peer_index, name in enumerate(peer_names):
        address = f"127.0.0.1:{first_port + peer_index}"
        run_peerfit("keygen", name, "--address", address, "--out", directory / name)
    identity_directories = [directory / name for name in peer_names]
    federation_path = directory / "federation.toml"
    result = run_peerfit(
        "init", *identity_directories, *PLAN_OPTIONS, *options, "--out", federation_path
    )
    assert result.exit_code == 0, result.stderr


def build_prediction_arguments(directory, peer_name, *options):
    """Return the `peerfit peer` arguments for joint prediction with the peer's saved model."""
    model_directory = directory / peer_name / "model"
    return build_peer_arguments(directory, peer_name, "--predict", model_directory, *options)


def parse_rows_by_id(csv_text):
    return {row["id"]: row for row in csv.DictReader(io.StringIO(csv_text))}


def get_id_block(row_id):
    """Return the index of the block of `ABSENT_ID_COUNT` IDs that has `row_id`: 1 for "p17"."""
    return int(row_id.removeprefix("p")) // ABSENT_ID_COUNT


def read_ledger_json(identity_directory):
    return run_peerfit("ledger", identity_directory, "--json").json


def get_queried_id_count(identity_directory):
    return read_ledger_json(identity_directory)["asked"]


def assert_all_succeeded(results):
    all_stderr = "\n".join(result.stderr for result in results)
    assert {result.exit_code for result in results} == {0}, all_stderr


def test_three_peers_train_and_predict_as_the_simulation_does(tmp_path):
    training_paths = write_peer_files(tmp_path / "old", 300, seed=0)
    prediction_paths = write_peer_files(tmp_path / "new", 80, seed=1)
    peer_names = list(COLUMNS_BY_PEER)
    options = ("--disclosure", "open", "--topology", "line")
    create_federation(tmp_path, peer_names, *options, "--timeout", 30)

    training_commands = [
        build_peer_arguments(tmp_path, name, *ALLOW_OPEN, "--data", path, "--json")
        for name, path in zip(peer_names, training_paths, strict=True)
    ]
    summaries = [result.json for result in run_peer_processes(training_commands)]
    assert [summary.get("matched") for summary in summaries] == [270, None, None]
    assert [summary["matched_with_owner"] for summary in summaries[1:]] == [280, 280]

    prediction_commands = [
        build_prediction_arguments(
            tmp_path, name, *ALLOW_OPEN, "--data", path, "--out", tmp_path / name
        )
        for name, path in zip(peer_names, prediction_paths, strict=True)
    ]
    results = run_peer_processes(prediction_commands)
    assert_all_succeeded(results)
    assert list(tmp_path.glob("*/predictions.csv")) == [tmp_path / "bank/predictions.csv"]
    assert "shop contributed to 60 of 70 rows" in results[0].stderr
    ledgers = [read_ledger_json(tmp_path / name) for name in peer_names]
    assert [len(ledger["open_runs"]) for ledger in ledgers] == [1, 2, 2]

    model_directory = tmp_path / "simulated"
    simulation_options = (*PLAN_OPTIONS, *options, "--test", 0, "--out", model_directory)
    assert run_peerfit("simulate", *training_paths, *simulation_options).exit_code == 0
    simulated_csv = run_peerfit("predict", model_directory, *prediction_paths).stdout
    expected_rows = parse_rows_by_id(simulated_csv)
    actual_rows = parse_rows_by_id((tmp_path / "bank/predictions.csv").read_text())
    assert list(actual_rows) == list(parse_rows_by_id(prediction_paths[0].read_text()))
    for row_id, actual in actual_rows.items():
        expected = expected_rows[row_id]
        assert actual["prediction"] == expected["prediction"]
        expected_guests = {1: "clinic", 2: "shop"}.get(get_id_block(row_id), "shop; clinic")
        assert actual["guests"] == expected["guests"] == expected_guests
        expected_probability = float(expected["probability_up"])
        assert float(actual["probability_up"]) == pytest.approx(expected_probability, abs=1e-4)


def test_two_peers_train_with_a_dealer_and_predict_without_it(tmp_path):
    bank_path, shop_path, _ = write_peer_files(tmp_path / "old", 2000, seed=0)
    topology_path = tmp_path / "links.txt"
    topology_path.write_text("bank dealer\nshop dealer\n")
    create_federation(tmp_path, ("bank", "shop", "dealer"), "--topology", topology_path)

    training_commands = [
        build_peer_arguments(tmp_path, "bank", "--data", bank_path, "--test", 0.25, "--json"),
        build_peer_arguments(tmp_path, "shop", "--data", shop_path),
        build_peer_arguments(tmp_path, "dealer"),
    ]
    results = run_peer_processes(training_commands)
    assert_all_succeeded(results)
    summary = results[0].json
    assert summary["contributions"]["shop"] > 0.1
    assert summary["test"]["verdict"] == "helped"
    report = (tmp_path / "bank/model/report.html").read_text()
    assert "shop&#39;s score" in report
    assert "between two records" in report
    assert "A membership test" not in report
    for expected_text in ("mu 1,", "at most 16 bands", "four bits"):
        assert expected_text in results[1].stderr
    assert ["at most 19,900 IDs" in result.stderr for result in results] == [True, True, False]
    for rerun_result in run_peer_processes(training_commands):
        assert "cost nothing" in rerun_result.stderr

    new_bank_path, new_shop_path, _ = write_peer_files(tmp_path / "new", 80, seed=1)
    owner_command = build_prediction_arguments(tmp_path, "bank", "--data", new_bank_path)
    guest_command = build_prediction_arguments(tmp_path, "shop", "--data", new_shop_path)
    assert_all_succeeded(run_peer_processes([owner_command, guest_command]))
    joint_rows = parse_rows_by_id((tmp_path / "bank/model/predictions.csv").read_text())
    assert len(joint_rows) == 70
    offline_result = run_peerfit("predict", tmp_path / "bank/model", new_bank_path)
    assert "No guest contributed" in offline_result.stderr
    for row_id, offline_row in parse_rows_by_id(offline_result.stdout).items():
        joint_row = joint_rows[row_id]
        is_absent_at_shop = get_id_block(row_id) == 1
        difference = float(offline_row["probability_up"]) - float(joint_row["probability_up"])
        assert (abs(difference) < 1e-6) == is_absent_at_shop
        assert (joint_row["guests"] == "") == is_absent_at_shop

    owner_result, guest_result = run_peer_processes(
        [owner_command, [*guest_command, "--max-ids", 69]]
    )
    assert owner_result.exit_code != 0
    assert guest_result.exit_code != 0
    assert "asks about 70 IDs" in guest_result.stderr
    # Two training runs and one prediction. The refused prediction is not counted.
    assert get_queried_id_count(tmp_path / "shop") == 2 * 1990 + 70
    assert "for the label owner" in run_peerfit(*training_commands[1], "--test", 0.25).stderr
    assert "needs no dealer" in run_peerfit(*build_prediction_arguments(tmp_path, "dealer")).stderr


def test_prediction_with_a_version_1_guest_shard_requires_consent(tmp_path):
    create_federation_directory(tmp_path, 2, "--split", "columns")
    combined_model = Model.load(VERSION_1_MODEL_PATH)
    Model(combined_model.schema, combined_model.predictor.shards[1]).save(tmp_path / "shard")
    command = build_peer_arguments(tmp_path, "peer-2", "--predict", tmp_path / "shard")

    result = run_peerfit(*command)
    assert result.exit_code == 2
    assert "exact scores" in result.stderr
    assert "--allow open" in result.stderr
    assert "no bands in this run" in run_peerfit(*command, *ALLOW_OPEN).stderr

    assert run_peerfit("ledger", tmp_path / "peer-2", "--cap", 10).exit_code == 0
    result = run_peerfit(*command, *ALLOW_OPEN)
    assert result.exit_code == 2
    assert "cap is epsilon 10" in result.stderr


def test_rerun_with_different_test_ids_is_not_free(tmp_path):
    """The labelled rows are unchanged, but the owner would receive 300 more quantised scores."""
    create_federation(tmp_path, ("bank", "shop", "dealer"))
    shop_path = write_single_feature_file(tmp_path / "shop.csv", range(800), "d")

    def run_training(first_test_id, *options):
        bank_path = write_single_feature_file(
            tmp_path / "bank.csv", range(first_test_id), "a", label_count=400
        )
        test_path = write_single_feature_file(
            tmp_path / "test.csv", range(first_test_id, 800), "a", label_count=800
        )
        owner_options = ("--data", bank_path, "--test", test_path)
        return run_peer_processes(
            [
                build_peer_arguments(tmp_path, "bank", *owner_options, *options),
                build_peer_arguments(tmp_path, "shop", "--data", shop_path, *options),
                build_peer_arguments(tmp_path, "dealer", *options),
            ]
        )

    assert_all_succeeded(run_training(700))
    # Options that do not affect any message keep the rerun free.
    for result in run_training(700, "--max-ids", 900, "--dialect", "decimal-point"):
        assert "released nothing new" in result.stderr
    for result in run_training(400)[:2]:
        assert result.exit_code == 2
        assert "--allow rerun" in result.stderr
        assert "released nothing new" not in result.stderr


def test_id_limit_protects_the_owner_in_training_and_prediction(tmp_path):
    create_federation(tmp_path, ("bank", "shop", "dealer"))
    bank_path = write_single_feature_file(tmp_path / "bank.csv", range(300), "a", label_count=300)
    shop_path = write_single_feature_file(tmp_path / "shop.csv", range(12_000), "d")
    applicants_path = write_single_feature_file(tmp_path / "applicants.csv", range(5), "a")

    def run_training(*owner_options):
        return run_peer_processes(
            [
                build_peer_arguments(tmp_path, "bank", "--data", bank_path, *owner_options),
                build_peer_arguments(tmp_path, "shop", "--data", shop_path),
                build_peer_arguments(tmp_path, "dealer"),
            ]
        )

    def run_prediction(guest_path, *owner_options):
        owner_command = build_prediction_arguments(tmp_path, "bank", "--data", applicants_path)
        guest_command = build_prediction_arguments(tmp_path, "shop", "--data", guest_path)
        return run_peer_processes([[*owner_command, *owner_options], guest_command])

    owner_result, guest_result, _ = run_training()
    assert owner_result.exit_code == 2
    assert guest_result.exit_code == 1
    assert "shop asks about 12,000 IDs" in owner_result.stderr
    assert "limit is 10,000" in owner_result.stderr
    assert get_queried_id_count(tmp_path / "bank") == 0
    assert_all_succeeded(run_training("--max-ids", 15_000))
    assert get_queried_id_count(tmp_path / "bank") == 12_000

    assert_all_succeeded(run_prediction(shop_path))
    oversized_path = write_single_feature_file(tmp_path / "candidates.csv", range(15_001), "d")
    owner_result, guest_result = run_prediction(oversized_path)
    assert owner_result.exit_code == 2
    assert "limit is 15,000" in owner_result.stderr
    assert "IDs matched" not in guest_result.stderr
    owner_result, _ = run_prediction(shop_path, "--max-ids", 11_999)
    assert "limit is 11,999" in owner_result.stderr
    assert get_queried_id_count(tmp_path / "bank") == 2 * 12_000


def test_vdssl_guest_id_limit_applies_to_other_guests_and_is_explained(tmp_path):
    create_federation(tmp_path, ("bank", "shop", "clinic"), "--strategy", "vdssl")
    bank_path = write_single_feature_file(tmp_path / "bank.csv", range(50), "a", label_count=50)
    shop_path = write_single_feature_file(tmp_path / "shop.csv", range(50), "d")
    clinic_path = write_single_feature_file(tmp_path / "clinic.csv", range(101), "g")
    options_by_peer = {
        "bank": ("--data", bank_path),
        "shop": ("--data", shop_path, "--max-ids", 100),
        "clinic": ("--data", clinic_path),
    }
    results = run_peer_processes(
        [
            build_peer_arguments(tmp_path, name, *ALLOW_OPEN, *options)
            for name, options in options_by_peer.items()
        ]
    )
    assert [result.exit_code for result in results] == [1, 2, 1]
    assert "clinic asks about 101 IDs" in results[1].stderr
    for result in results:
        assert "which of its own IDs all peers have" in result.stderr
