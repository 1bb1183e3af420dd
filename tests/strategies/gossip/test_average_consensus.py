"""Average consensus algorithms, simulated link failures and event-triggered channels."""

from functools import partial

import numpy as np
import pytest
from federations import make_empty_jobs
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from peerfit.communication.topology import EDGE_GENERATORS, Topology, make_peer_names, make_topology
from peerfit.core.errors import RunFailed
from peerfit.peers.local_runtime import run_protocol_locally
from peerfit.strategies.gossip.average_consensus import (
    AverageConsensus,
    FiniteTimeConsensus,
    PushSumConsensus,
    compute_eigenvalue_schedule,
    compute_max_degree_weights,
)
from peerfit.strategies.gossip.channels import EventTriggeredChannel, GossipChannel
from peerfit.strategies.gossip.link_failures import NetworkConditions


async def make_consensus(algorithm, links):
    """Return the consensus `algorithm` over `links`, with failures if it is meant for them."""
    if algorithm == "metropolis":
        conditions = NetworkConditions(link_failure_probability=0.2)
        return AverageConsensus(GossipChannel(links, "mean", conditions))
    if algorithm == "push-sum":
        conditions = NetworkConditions(
            is_directed=True, link_failure_probability=0.2, message_loss_probability=0.2
        )
        return PushSumConsensus(GossipChannel(links, "mean", conditions))
    if algorithm == "max-degree":
        return AverageConsensus(GossipChannel(links, "mean"), compute_max_degree_weights)
    return await FiniteTimeConsensus.from_leader_schedule(GossipChannel(links, "mean"))


async def count_received_values(peer, conditions):
    """Return the number of values that `peer` receives in each of 1,000 rounds."""
    channel = GossipChannel(peer.links, "mean", conditions)
    return [len(await channel.broadcast_value(np.ones(1))) for _ in range(1000)]


@pytest.mark.parametrize("algorithm", ["metropolis", "max-degree", "push-sum", "finite-time"])
@given(
    peer_count=st.integers(2, 7),
    topology=st.sampled_from(sorted(EDGE_GENERATORS)),
    seed=st.integers(0, 99),
)
def test_every_peer_computes_the_mean_at_any_scale(algorithm, peer_count, topology, seed):
    scales = np.array([1e-9, 1, 1e9])
    values = np.random.default_rng(seed).normal(size=(peer_count, 2, 3)) * scales

    async def compute_mean(peer):
        consensus = await make_consensus(algorithm, peer.links)
        return await consensus.compute_mean(values[peer.links.peer_index], tolerance=1e-7)

    jobs = make_empty_jobs(peer_count, topology, seed=seed, encryption="off")
    actual = run_protocol_locally(jobs, compute_mean)
    max_relative_error = 1e-5
    assert np.abs((actual - values.mean(axis=0)) / scales).max() < max_relative_error


def test_finite_time_consensus_takes_one_round_per_distinct_eigenvalue():
    round_counts = {
        name: len(compute_eigenvalue_schedule(make_topology(name, make_peer_names(12))))
        for name in EDGE_GENERATORS
    }
    assert round_counts == {"complete": 1, "star": 2, "ring": 6, "line": 11, "random": 11}


def test_finite_time_consensus_rejects_numerically_unstable_topology():
    tree_edges = tuple(
        (int(np.random.default_rng(child).integers(child)), child) for child in range(1, 100)
    )
    with pytest.raises(RunFailed, match="magnifies rounding"):
        compute_eigenvalue_schedule(Topology(make_peer_names(100), tree_edges))


@given(peer_count=st.integers(2, 30), seed=st.integers(0, 99))
def test_directed_networks_are_strongly_connected_and_mostly_one_way(peer_count, seed):
    topology = make_topology("random", make_peer_names(peer_count), seed)
    adjacency = np.zeros((peer_count, peer_count))
    for sender, receiver in NetworkConditions(is_directed=True, seed=seed).get_arcs(topology):
        adjacency[sender, receiver] = 1

    component_count, _ = connected_components(adjacency, connection="strong")
    assert component_count == 1
    if peer_count >= 8:
        two_way_link_count = np.sum(adjacency * adjacency.T) / 2
        assert two_way_link_count < len(topology.edges) / 2


def test_link_failure_affects_both_directions():
    conditions = NetworkConditions(link_failure_probability=0.3)
    first_counts, second_counts = run_protocol_locally(
        make_empty_jobs(2), partial(count_received_values, conditions=conditions)
    )
    assert first_counts == second_counts
    assert np.mean(first_counts) == pytest.approx(0.7, abs=0.05)


def test_message_loss_affects_each_direction_separately():
    conditions = NetworkConditions(message_loss_probability=0.2)
    first_counts, second_counts = run_protocol_locally(
        make_empty_jobs(2), partial(count_received_values, conditions=conditions)
    )
    assert first_counts != second_counts
    assert np.mean([first_counts, second_counts]) == pytest.approx(0.8, abs=0.05)


def test_event_triggered_channel_suppresses_small_updates():
    update_sizes = []

    async def broadcast_values(peer):
        channel = EventTriggeredChannel(peer.links, "value")
        await channel.reset_reference_values(dict.fromkeys(channel.links.neighbours, np.zeros(3)))
        return [
            await channel.broadcast_value(np.full(3, value)) for value in (1.0, 1.01, 1.02, 2.0)
        ]

    def record_update_size(sender, receiver, envelope):
        if sender == 1 and "move" in envelope.message:
            update_sizes.append(envelope.message["move"].size)

    jobs = make_empty_jobs(2, encryption="off")
    received_by_round, _ = run_protocol_locally(
        jobs, broadcast_values, on_message=record_update_size
    )
    assert update_sizes == [3, 0, 0, 3]
    assert [received[1][0] for received in received_by_round] == pytest.approx([1, 1, 1, 2])
