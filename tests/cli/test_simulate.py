"""Tests of `peerfit simulate`: scores, input errors, saved files and resource use."""

import errno
import gc
import json
import os
import re
import signal
import subprocess
import sys
import threading
import tracemalloc
from html.parser import HTMLParser
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from commands import run_peerfit
from synthetic_patients import run_csv_command

from peerfit.core.files import write_files_atomically
from peerfit.core.options import ExperimentOptions
from peerfit.datasets.builtin import load_wdbc
from peerfit.workflows.experiment import build_experiment

ROW_COUNT = 800
TRAINING_ROW_COUNT = 600

# The `peerfit` command, with baselines that compute forever and send SIGTERM to their process.
ENDLESS_BASELINES_SCRIPT = """
import os, signal, threading, numpy as np, threadpoolctl
from peerfit.cli.main import main
from peerfit.workflows import simulation_baselines

def compute_forever(*_):
    threadpoolctl.threadpool_limits(2)
    matrix = np.ones((1500, 1500))
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGTERM)).start()
    while True:
        matrix @ matrix

simulation_baselines.train_baselines = compute_forever
main()
"""


@pytest.fixture
def frame():
    """Mixed features with missing values, a continuous target `amount` and a binary one, `kind`."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": rng.normal(size=ROW_COUNT), "b": rng.normal(50, 9, ROW_COUNT)})
    data["colour"] = rng.choice(["red", "green", "blue"], ROW_COUNT)
    data["amount"] = 100 + 10 * (data.a + (data.b - 50) / 9 + 2 * (data.colour == "red"))
    data["kind"] = np.where(data.amount > 106, "High", "low")
    data.loc[::37, "b"] = None
    data.loc[::41, "colour"] = None
    return data


def write_csv(frame, path):
    """Write `frame` to `path`, with "?" for missing values, and return `path`."""
    frame.to_csv(path, index=False, na_rep="?")
    return path


def read_directory(directory):
    """Return the bytes of each file in `directory`, by name."""
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def count_training_rows(summary):
    return sum(member["rows"] for member in summary["members"])


@pytest.mark.parametrize("strategy", ["auto", "hdssl"])
@pytest.mark.parametrize(("target", "other_target"), [("kind", "amount"), ("amount", "kind")])
def test_saved_model_predicts_new_rows(frame, tmp_path, strategy, target, other_target):
    training_path = write_csv(frame[:TRAINING_ROW_COUNT], tmp_path / "old.csv")
    options = ["--target", target, "--ignore", other_target, "--labelled", 0.3, "--peers", 8]
    options += ["--strategy", strategy, "--out", tmp_path / "out"]
    result = run_peerfit("simulate", training_path, *options)
    assert result.exit_code == 0, result.stderr
    for expected_text in ("Alone", "Together", "Pooled"):
        assert expected_text in result.stdout

    test_frame = frame[TRAINING_ROW_COUNT:]
    test_path = write_csv(test_frame[["colour", "b", "a"]], tmp_path / "new.csv")
    y_pred = run_csv_command("predict", tmp_path / "out", test_path).prediction.to_numpy()
    if target == "kind":
        assert np.mean(y_pred == test_frame.kind) > 0.85
    else:
        assert np.std(y_pred - test_frame.amount) < 0.4 * test_frame.amount.std()


def test_json_output_has_the_documented_fields_and_matches_result_file(tmp_path):
    options = ("--strategy", "hdssl", "--peers", 8, "--json", "--out", tmp_path)
    summary = run_peerfit("simulate", *options).json
    expected = {
        "task": "classification",
        "strategy": "hdssl",
        "disclosure": "open",
        "peers": 8,
        "outcome": "converged",
    }
    assert {key: summary[key] for key in expected} == expected
    assert summary["gap_to_pooled"] < 1e-6
    assert min(summary["exchanges"], summary["bytes"], summary["seconds"]) > 0
    assert summary["test"]["metric"] == "error"
    assert summary["test"]["rows"] == 142
    local_errors = [member["alone"] for member in summary["members"] if member["labelled"]]
    assert summary["test"]["alone"] == pytest.approx(np.mean(local_errors))
    assert summary.items() <= json.loads((tmp_path / "result.json").read_text()).items()


def test_default_is_guarded_and_a_seed_makes_it_reproducible():
    first, same_seed, other_seed = (
        run_peerfit("simulate", "--json", "--peers", 2, "--seed", seed).json for seed in (1, 1, 2)
    )
    assert first["strategy"] == "auto"
    assert first["disclosure"] == "guarded"
    assert first["mu"] == pytest.approx(1)
    assert first["test"] == same_seed["test"]
    assert first["test"] != other_seed["test"]
    assert first["protected"] is False
    assert first["dropped"] == []


def test_epsilon_is_printed_only_for_an_unseeded_run():
    seeded_stdout = run_peerfit("simulate", "--test", 0, "--seed", 1).stdout
    assert "not protected" in seeded_stdout
    assert "epsilon" not in seeded_stdout
    unseeded_stdout = run_peerfit("simulate", "--test", 0).stdout
    assert re.findall(r"epsilon ([\d.]+)", unseeded_stdout) == ["4.4"]
    assert "Share" not in unseeded_stdout


def test_test_predictions_reproduce_the_error_and_exclude_training_rows(frame, tmp_path):
    frame.loc[::10, "kind"] = frame.kind[::10].map({"High": "low", "low": "High"})  # Label noise.
    frame["key"] = [f"row {index}" for index in range(ROW_COUNT)]
    data_path = write_csv(frame.drop(columns="amount"), tmp_path / "data.csv")
    predictions_path = tmp_path / "test.csv"
    options = ("--target", "kind", "--id", "key", "--json", "--test-predictions", predictions_path)
    summary = run_peerfit("simulate", data_path, *options).json

    test_rows = pd.read_csv(predictions_path).merge(frame, on="key", validate="1:1")
    expected_error = np.mean(test_rows.prediction != test_rows.kind)
    assert summary["test"]["together"] == pytest.approx(expected_error)
    assert len(test_rows) == summary["test"]["rows"] == ROW_COUNT - count_training_rows(summary)


def test_saved_model_is_the_model_that_was_scored(frame, tmp_path):
    frame = frame.drop(columns="kind")
    model_directory = tmp_path / "out"
    predictions_path = tmp_path / "test.csv"
    data_path = write_csv(frame, tmp_path / "a.csv")
    command = ("simulate", data_path, "--target", "amount", "--out", model_directory, "--json")
    test_metrics = run_peerfit(*command, "--test-predictions", predictions_path).json["test"]

    first_data_line = 2
    test_indices = pd.read_csv(predictions_path).line - first_data_line
    test_path = write_csv(frame.iloc[test_indices], tmp_path / "b.csv")
    evaluation = run_peerfit("evaluate", model_directory, test_path, "--json").json
    assert evaluation["rmse"] == pytest.approx(test_metrics["together"])
    assert evaluation["skill"] == pytest.approx(test_metrics["skill"]["shared"])
    assert evaluation["constant"] == pytest.approx(test_metrics["constant"])

    summary_without_test = run_peerfit(*command, "--test", 0).json
    assert summary_without_test["test"] is None
    assert count_training_rows(summary_without_test) == ROW_COUNT


def test_test_file_is_scored_and_excluded_from_training(frame, tmp_path):
    frame = frame.drop(columns="amount")
    test_frame = frame[TRAINING_ROW_COUNT:]
    training_path = write_csv(frame[:TRAINING_ROW_COUNT], tmp_path / "a.csv")
    test_path = write_csv(test_frame, tmp_path / "b.csv")
    options = ("--target", "kind", "--test", test_path, "--json", "--out", tmp_path)
    summary = run_peerfit("simulate", training_path, *options).json
    y_pred = run_csv_command("predict", tmp_path, test_path).prediction.to_numpy()
    assert summary["test"]["together"] == pytest.approx(np.mean(y_pred != test_frame.kind))
    assert count_training_rows(summary) == TRAINING_ROW_COUNT


def test_peer_files_may_differ_in_column_order_case_and_labels(frame, tmp_path):
    frame = frame.drop(columns="amount")
    second_frame = frame[300:600]
    reformatted_frame = second_frame.iloc[:, ::-1].rename(columns=lambda name: f" {name.upper()}")
    reformatted_frame[" COLOUR"] = reformatted_frame[" COLOUR"].str.title()
    unlabelled_frame = frame[600:].drop(columns="kind")

    def simulate_peers(*peer_frames):
        paths = [
            write_csv(peer_frame, tmp_path / f"{index}.csv")
            for index, peer_frame in enumerate(peer_frames)
        ]
        return run_peerfit("simulate", *paths, "--target", "kind", "--json", "--seed", 0).json

    expected = simulate_peers(frame[:300], second_frame, unlabelled_frame)
    actual = simulate_peers(frame[:300], reformatted_frame, unlabelled_frame)
    assert actual["test"] == expected["test"]
    assert expected["members"][2] == {"name": "2", "rows": 200, "labelled": 0, "alone": None}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("absent.csv --target kind", "absent.csv"),
        ("data.csv", "--target"),
        ("data.csv --target knid", "knid"),
        ("data.csv --target kind --topology two_pairs.txt", "disconnected"),
        ("unlabelled.csv --target kind", "label"),
        ("data.csv --target kind --labelled 0.00001", "No label is left"),
        ("data.csv narrow.csv --target kind", "peer-2 (narrow.csv) lacks the column 'b'"),
        ("data.csv numbered.csv --target kind", "numbered.csv"),
        ("data.csv data.csv --target kind --peers 3", "2 files make 2 peers"),
        ("data.csv --target kind --task regression", "regression"),
        ("data.csv --target kind --peers 900", "Lower --peers"),
        ("data.csv --target kind --test narrow.csv", "'b'"),
        ("--strategy hdssl --set nodez=3", "It has: "),
        ("--strategy hdssl --set nodes=many", "nodes = 'many'"),
        ("--strategy hdssl --disclosure guarded", "Only auto"),
        ("--strategy vdssl", "--split columns"),
        ("--strategy best", "auto, hdssl"),
        ("--disclosure open --epsilon 3", "--epsilon"),
        ("--epsilon nan", "epsilon"),
        ("--labelled 1.5", "labelled"),
        ("--peers 0", "1 to 2000 peers"),
        ("--sweep --test 0", "Raise --test"),
        ("--sweep --strategy hdssl", "--strategy auto"),
        ("--test 1", "--test"),
        ("--seed -1", "seed"),
        ("--encryption maybe", "'on' or 'off'"),
    ],
)
def test_invalid_input_is_rejected_and_nothing_is_saved(
    frame, tmp_path, monkeypatch, arguments, expected_message
):
    monkeypatch.chdir(tmp_path)
    write_csv(frame, "data.csv")
    write_csv(frame.assign(kind=None), "unlabelled.csv")
    write_csv(frame.drop(columns="b"), "narrow.csv")
    write_csv(frame.assign(kind=np.where(frame.kind == "low", -1, 1)), "numbered.csv")
    (tmp_path / "two_pairs.txt").write_text("1 2\n3 4\n")
    result = run_peerfit("simulate", *arguments.split(), "--out", "out")
    assert result.exit_code == 2
    _, _, error_message = result.stderr.partition("Error: ")
    assert expected_message in error_message
    assert not (tmp_path / "out").exists()


def test_unwritable_output_directory_is_reported_before_training(tmp_path):
    (tmp_path / "file").touch()
    result = run_peerfit("simulate", "--out", tmp_path / "file" / "out")
    assert result.exit_code == 2
    assert "Change --out" in result.stderr
    assert "Training" not in result.stderr


@pytest.mark.parametrize(
    ("failing_function", "error", "expected_message"),
    [
        ("peerfit.reporting.html.render_report", KeyboardInterrupt, ""),
        ("peerfit.reporting.html.render_report", MemoryError, "ran out of memory"),
        ("os.fsync", OSError(errno.ENOSPC, "No space left"), "report.html: No space left"),
    ],
    ids=["interrupted", "no memory", "full disk"],
)
def test_failed_save_preserves_the_previous_run(
    tmp_path, failing_function, error, expected_message
):
    command = ("simulate", "--strategy", "hdssl", "--test", 0, "--out", tmp_path)
    assert run_peerfit(*command).exit_code == 0
    previous_files = read_directory(tmp_path)
    # fsync is called once per file, and only the last call fails.
    successful_call_count = len(previous_files) - 1 if failing_function == "os.fsync" else 0
    with mock.patch(failing_function, side_effect=[None] * successful_call_count + [error]):
        result = run_peerfit(*command, "--seed", 1)
    assert result.exit_code in (1, 128 + signal.SIGINT)
    assert expected_message in result.stderr
    assert read_directory(tmp_path) == previous_files


def test_interrupt_between_renames_still_completes_the_save(tmp_path):
    write_files_atomically(tmp_path, dict.fromkeys("abc", b"old"))
    original_replace = Path.replace
    should_interrupt = iter([False, True, False])

    def replace_or_interrupt(source_path, destination_path):
        if next(should_interrupt):
            raise KeyboardInterrupt
        original_replace(source_path, destination_path)

    with mock.patch.object(Path, "replace", replace_or_interrupt), pytest.raises(KeyboardInterrupt):
        write_files_atomically(tmp_path, {"a": b"new", "b": b"new", "c": None})
    assert read_directory(tmp_path) == {"a": b"new", "b": b"new"}


def test_sigterm_ends_the_process_while_baselines_are_training():
    environment = {name: value for name, value in os.environ.items() if "_THREADS" not in name}
    command = [sys.executable, "-c", ENDLESS_BASELINES_SCRIPT, "simulate", "--peers", "2"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert process.returncode == 128 + signal.SIGTERM
    assert "Traceback" not in process.stderr


def test_redirected_output_is_utf_8_and_avoids_scientific_notation(frame, tmp_path):
    frame = frame.drop(columns="kind").assign(amount=1000 * frame.amount)
    paths = [
        write_csv(frame[::2], tmp_path / "Łódź.csv"),
        write_csv(frame[1::2], tmp_path / "b.csv"),
    ]
    process = subprocess.run(
        [sys.executable, "-m", "peerfit.cli", "simulate", *paths, "--target", "amount"],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
    )
    stdout = process.stdout.decode()
    assert "Łódź" in stdout, process.stderr
    assert re.search(r"Constant baseline +0.0% +1\d,\d{3} ", stdout)


@pytest.mark.parametrize(
    ("split", "expected_public_files"), [("rows", ["model.safetensors"]), ("columns", [])]
)
def test_only_differentially_private_files_are_readable_by_other_users(
    frame, tmp_path, split, expected_public_files
):
    data_path = write_csv(frame, tmp_path / "rows.csv")
    directory = tmp_path / "out"
    options = ("--target", "kind", "--peers", 2, "--split", split, "--out", directory)
    run_peerfit("simulate", data_path, *options, "--test-predictions", directory / "tested.csv")
    run_peerfit("predict", directory, data_path, "--out", directory / "predicted.csv")
    paths = list(directory.iterdir())
    assert len(paths) == 6
    group_and_other_bits = 0o077
    public_files = [path.name for path in paths if path.stat().st_mode & group_and_other_bits]
    assert public_files == expected_public_files


def test_version_option_prints_the_package_version():
    assert run_peerfit("--version").stdout == f"peerfit {version('peerfit')}\n"


def test_markup_in_user_text_is_escaped_in_report_and_terminal(frame, tmp_path):
    markup_name = "<script>x</script>[red]\x1b[2J"
    markup_label = '"><img src=x>'
    frame = frame.rename(columns={"a": markup_name + "a", "kind": markup_name})
    frame = frame.drop(columns="amount")
    frame[markup_name] = frame[markup_name].replace("low", markup_label)
    frame[markup_name + "name"] = [f"name {index} x" for index in range(ROW_COUNT)]
    data_path = write_csv(frame, tmp_path / "d.csv")
    result = run_peerfit("simulate", data_path, "--target", markup_name, "--out", tmp_path)
    assert result.exit_code == 0
    assert "[red]" in result.stderr
    assert "\x1b" not in result.stdout + result.stderr

    tags_and_attributes = set()
    text_nodes = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags_and_attributes.update(
        [tag, *dict(attributes)]
    )
    parser.handle_data = text_nodes.add
    parser.feed((tmp_path / "report.html").read_text())
    assert tags_and_attributes.isdisjoint({"script", "img", "link", "src", "href"})
    assert {markup_name + "a", markup_label} <= text_nodes


def test_repeated_simulations_leak_no_memory_threads_or_file_descriptors():
    max_memory_growth_bytes = 500_000

    def measure_usage_after_simulation():
        assert run_peerfit("simulate", "--peers", 2, "--test", 0).exit_code == 0
        gc.collect()
        traced_bytes, _ = tracemalloc.get_traced_memory()
        return {
            "bytes": traced_bytes,
            "threads": threading.active_count(),
            "file_descriptors": len(list(Path("/dev/fd").iterdir())),
        }

    measure_usage_after_simulation()  # A warm-up, for imports and caches.
    tracemalloc.start()
    try:
        second, *_, tenth = (measure_usage_after_simulation() for _ in range(9))
    finally:
        tracemalloc.stop()
    assert tenth["bytes"] - second["bytes"] < max_memory_growth_bytes
    assert tenth["threads"] <= second["threads"]
    assert tenth["file_descriptors"] <= second["file_descriptors"]


def test_removing_rows_from_a_protected_run_changes_no_other_assignment():
    dataset = load_wdbc()
    options = ExperimentOptions(peers=1, labelled=0.5)
    column_names = [column.name for column in dataset.features.columns]

    def collect_training_rows(input_dataset):
        """Return the set of (feature bytes, is labelled) of the rows used for training."""
        training_set = build_experiment([input_dataset], options).centralised_dataset
        features = training_set.features.to_numeric_matrix(column_names)
        return set(zip(map(bytes, features), training_set.labelled_mask, strict=True))

    original_rows = collect_training_rows(dataset)
    for removed_count in (1, 2, 3):
        remaining_rows = collect_training_rows(dataset.take_rows(slice(removed_count, None)))
        assert len(original_rows ^ remaining_rows) <= removed_count


def test_column_split_reports_matched_ids_when_a_guest_is_listed_first(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(300, 3)), columns=["a", "b", "y"]).rename_axis("id")
    paths = [tmp_path / f"{name}.csv" for name in table]
    for path in paths:
        table[[path.stem]].assign(**{f"{path.stem}2": rng.normal(size=300)}).to_csv(path)
    options = ("--split", "columns", "--id", "id", "--target", "y", "--test", 0, "--json")
    summary = run_peerfit("simulate", *paths, *options).json
    assert summary["matched"] == 300
    assert "matched_with_owner" not in summary
