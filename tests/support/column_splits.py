"""Test helpers for column splits: synthetic partitions, local training and message capture."""

from dataclasses import replace

import numpy as np
from federations import make_jobs

from peerfit.communication.messages import Envelope
from peerfit.core.serialisation import STRING_DTYPE
from peerfit.datasets.builtin import make_dataset_from_arrays
from peerfit.datasets.dataset import Dataset
from peerfit.datasets.table import make_numeric_table
from peerfit.peers.local_runtime import run_jobs_locally
from peerfit.strategies.columns.combined_model import combine_model_shards

BYTE_VALUE_COUNT = 256
# A chi-squared variable with 255 degrees of freedom exceeds this with probability about 1e-9.
CHI_SQUARED_THRESHOLD = 415


def make_column_partitions(x, y, peer_count, classes=(), first_id=0):
    """Return `peer_count` datasets, to which the columns of `x` are assigned round-robin.

    The first dataset has the labels `y`, which are NaN for unlabelled rows and index `classes` if
    those are given. All datasets have the same IDs, numbered from `first_id`.
    """
    ids = np.array([f"person {first_id + row}" for row in range(len(x))], STRING_DTYPE)
    column_names = [f"x{column + 1}" for column in range(x.shape[1])]
    partitions = []
    for peer_index in range(peer_count):
        columns = slice(peer_index, None, peer_count)
        table = make_numeric_table(x[:, columns], column_names[columns])
        partitions.append(Dataset(f"file {peer_index}", table, ids=ids))
    target = make_dataset_from_arrays("", x, y, classes).target
    partitions[0] = replace(partitions[0], target=target)
    return partitions


def make_sign_of_sum_data(row_count, column_count, label_count, seed=0):
    """Return standard normal features, the classes `sum(row) > 0`, and partial labels.

    The features have shape `(row_count, column_count)`, and are drawn with `seed`. The partial
    labels equal the classes in the first `label_count` rows, and are NaN in the others.
    """
    x = np.random.default_rng(seed).normal(size=(row_count, column_count))
    y_true = (x.sum(axis=1) > 0).astype(float)
    return x, y_true, np.where(np.arange(row_count) < label_count, y_true, np.nan)


def make_column_jobs(partitions, topology="random", **plan_options):
    """Return a job for each of `partitions`, for a column split on `topology`."""
    return make_jobs(partitions, topology, split="columns", id="id", **plan_options)


def train_column_split(partitions, **plan_options):
    """Train on `partitions` in this process. Return the combined model and each peer's result."""
    results = run_jobs_locally(make_column_jobs(partitions, **plan_options))
    return combine_model_shards([result.model for result in results], partitions), results


class MessageRecorder:
    """An `on_message` callback for `run_protocol_locally` that stores every message.

    `envelopes` is a list of (sender index, receiver index, envelope), with one entry per link hop.
    """

    def __init__(self):
        self.envelopes = []

    def __call__(self, sender, receiver, envelope):
        self.envelopes.append((sender, receiver, envelope))

    def get_received_envelopes(self, peer_index):
        """Return the envelopes that the peer `peer_index` received from its neighbours."""
        return [envelope for _, receiver, envelope in self.envelopes if receiver == peer_index]

    def get_received_broadcasts(self, peer_index):
        """Return the envelopes that `peer_index` received outside the secure channel."""
        envelopes = self.get_received_envelopes(peer_index)
        return [envelope for envelope in envelopes if "parcels" not in envelope.message]

    def get_received_ciphertexts(self, peer_index):
        """Return (step, route, payload) for each secure channel message that reached `peer_index`.

        Relayed messages are included. A route is a pair (sender index, receiver index).
        """
        return [
            (envelope.step, route, payload)
            for envelope in self.get_received_envelopes(peer_index)
            for route, payload in envelope.message.get("parcels", {}).items()
        ]

    def get_received_values(self, peer_index):
        """Return (step, key, value) for each message entry that reached `peer_index`.

        This requires a run with encryption off.
        """
        messages = [
            (envelope.step, envelope.message)
            for envelope in self.get_received_broadcasts(peer_index)
        ]
        messages += [
            (step, Envelope.from_bytes(payload).message)
            for step, _, payload in self.get_received_ciphertexts(peer_index)
        ]
        return [(step, key, value) for step, message in messages for key, value in message.items()]


def is_uniformly_distributed(data):
    """Return whether the bytes of `data` pass a chi-squared test of uniformity."""
    counts = np.bincount(np.frombuffer(data, np.uint8), minlength=BYTE_VALUE_COUNT)
    return np.sum((counts - counts.mean()) ** 2) / counts.mean() < CHI_SQUARED_THRESHOLD
