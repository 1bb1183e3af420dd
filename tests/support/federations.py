"""Factories for the jobs and data partitions of small simulated federations."""

import numpy as np

from peerfit.communication.topology import make_peer_names, make_topology
from peerfit.datasets.dataset import Dataset
from peerfit.datasets.labels import encode_labels, find_classes
from peerfit.datasets.partitioning import assign_rows_to_peers, split_rows_by_peer, subsample_labels
from peerfit.datasets.table import Table
from peerfit.peers.job import make_simulated_jobs
from peerfit.strategies.plan import Plan

EMPTY_DATASET = Dataset("nothing", Table((), 0))


def make_jobs(partitions, topology="random", **plan_options):
    """Return one job per dataset in `partitions`, on a graph of the shape `topology`.

    `plan_options` are fields of `Plan`. By default, `classes` is inferred from the partitions.
    """
    if "classes" not in plan_options:
        plan_options["classes"] = find_classes(partitions, None)
    plan = Plan(**{"target": "target", "seed": 0, **plan_options})
    graph = make_topology(topology, make_peer_names(len(partitions)), plan.public_seed)
    return make_simulated_jobs(plan, graph, partitions)


def make_empty_jobs(peer_count, topology="random", **plan_options):
    """Return `peer_count` jobs without data, to test a protocol with `run_protocol_locally`."""
    partitions = [EMPTY_DATASET] * peer_count
    return make_jobs(partitions, topology, classes=(), strategy="hdssl", **plan_options)


def make_row_partitions(dataset, peer_count, labelled_fraction=1.0, seed=0, skew=None):
    """Partition the rows of `dataset` among `peer_count` peers, with the label skew `skew`.

    Only `labelled_fraction` of the labels are kept. `seed` determines both random choices.
    """
    rng = np.random.default_rng(seed)
    classes = find_classes([dataset], None)
    peer_indices = assign_rows_to_peers(encode_labels(dataset, classes), peer_count, rng, skew)
    partially_labelled = subsample_labels(dataset, labelled_fraction, classes, rng)
    return split_rows_by_peer(partially_labelled, peer_indices, peer_count)
