"""Tests of saving and loading a `Model`, and of the default conversion to probabilities."""

import errno
import os

import numpy as np
import pytest
import safetensors.numpy
from federations import make_jobs, make_row_partitions
from scipy import optimize

from peerfit.core.errors import InputError
from peerfit.core.serialisation import pack_value
from peerfit.datasets.builtin import load_wdbc
from peerfit.models.model import MODEL_FILE_NAME, Model
from peerfit.peers.local_runtime import run_jobs_locally


@pytest.fixture(scope="module", params=["auto", "hdssl"])
def model(request):
    partitions = make_row_partitions(load_wdbc(), 2, 0.2)
    return run_jobs_locally(make_jobs(partitions, strategy=request.param))[0].model


def test_saved_model_round_trips_and_contains_no_training_row(model, tmp_path):
    model.save(tmp_path)
    table = load_wdbc().features
    loaded_model = Model.load(tmp_path)
    np.testing.assert_array_equal(loaded_model.predict(table), model.predict(table))
    assert loaded_model.schema == model.schema
    assert safetensors.numpy.load_file(tmp_path / MODEL_FILE_NAME)
    file_bytes = (tmp_path / MODEL_FILE_NAME).read_bytes()
    for dtype in (np.float64, np.float32):
        rows = table.to_numeric_matrix(model.schema.numeric_columns).astype(dtype)
        assert not any(row[:2].tobytes() in file_bytes for row in rows)


def test_failed_save_preserves_existing_file(model, tmp_path, monkeypatch):
    def raise_disk_full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / MODEL_FILE_NAME).write_bytes(b"existing")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError):
        model.save(tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"existing"]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (None, "holds no model"),
        (b"\x80\x04cos\nsystem\n", "damaged"),
        (pack_value({"version": 1, "model": b"truncated"}), "damaged"),
        (pack_value({"version": 1, "model": pack_value([1, 2])}), "damaged"),
        (pack_value({"version": 99, "model": b""}), "version 99. Upgrade"),
    ],
    ids=["missing", "pickle", "truncated", "wrong type", "newer version"],
)
def test_load_rejects_invalid_file(tmp_path, content, expected_message):
    if content:
        (tmp_path / MODEL_FILE_NAME).write_bytes(content)
    with pytest.raises(InputError, match=expected_message):
        Model.load(tmp_path)


def test_network_probabilities_are_the_projection_onto_the_simplex():
    class_count = 4
    sum_constraint_weight = 1e4
    network = run_jobs_locally(make_jobs([load_wdbc()], strategy="hdssl"))[0].model.predictor
    scores = np.random.default_rng(0).normal(size=(10, class_count))
    design_matrix = np.vstack([np.eye(class_count), [sum_constraint_weight] * class_count])
    for row_scores, actual in zip(scores, network.compute_probabilities(scores), strict=True):
        targets = [*row_scores, sum_constraint_weight]
        expected = optimize.lsq_linear(design_matrix, targets, bounds=(0, 1), method="bvls").x
        np.testing.assert_allclose(actual, expected, atol=1e-6)
