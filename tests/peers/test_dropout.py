"""With `min_peers`, the surviving peers finish with one model, and within the privacy budget."""

import itertools
import math
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from commands import run_peerfit
from fault_injection import UnreliableNetwork
from federations import make_jobs, make_row_partitions
from site_processes import (
    build_peer_arguments,
    create_federation_directory,
    release_processes,
    spawn_peer_processes,
    wait_for_process,
)

from peerfit.communication.topology import make_peer_names, make_topology
from peerfit.core.errors import Outcome, RunFailed
from peerfit.core.serialisation import pack_value
from peerfit.datasets.builtin import load_wdbc
from peerfit.datasets.labels import encode_labels
from peerfit.privacy.dp.ledger import read_ledger, read_spent_budget
from peerfit.privacy.dp.noise_keys import LedgerNoiseKeySource, NoiseKeySource
from peerfit.privacy.dp.queries import Histograms, OuterProductSum, Query
from peerfit.privacy.dp.sampling import RowSample
from peerfit.strategies.peer import Result

ROUND_COUNT = 4
SEED_COUNT = 60


def make_dropout_jobs(peer_count=5, min_peers=3, topology_name="random"):
    topology = make_topology(topology_name, make_peer_names(peer_count), 0, min_peers)
    jobs = make_jobs(make_row_partitions(load_wdbc(), peer_count), min_peers=min_peers)
    return [replace(job, topology=topology) for job in jobs]


async def accumulate_totals(peer, get_row_count=lambda peer_index: 1000, vector_size=1):
    """Spend the full budget on repeated sums, with state in the callback as the learner has.

    Returns each round's broadcast, the budget summary and the dropped peers.
    """
    mechanism = peer.mechanism
    row_count = get_row_count(peer.links.member_indices[peer.links.peer_index])
    row_sample = RowSample("all", np.arange(row_count), 0)
    histogram = Histograms(np.ones((row_count, 1), int), 2)
    await mechanism.release_row_counts(Query("rows", row_sample, 0.015, histogram))
    unit_vectors = np.full((row_count, vector_size), vector_size**-0.5)
    mu_squared = mechanism.accountant.get_remaining_budget("all") / ROUND_COUNT
    query = Query("ones", row_sample, mu_squared, OuterProductSum(None, unit_vectors, 1))
    round_totals = []

    def add_round(totals, noise_stds):
        round_totals.append(totals["ones"])
        noise_std = noise_stds["ones"]
        return {"sum": sum(round_totals), "last": round_totals[-1], "noise_std": noise_std}

    spec = {"sum": np.zeros(vector_size), "last": np.zeros(vector_size), "noise_std": float}
    broadcasts = []
    for _ in range(ROUND_COUNT):
        release = await mechanism.release_and_postprocess("ones", {"ones": query}, add_round, spec)
        broadcasts.append(dict(release.values))
    return broadcasts, mechanism.accountant.summarise_budget(), dict(peer.links.dropped_peers)


class RecordingKeySource(NoiseKeySource):
    """Records every charge and every noise key."""

    def __init__(self, secret):
        super().__init__(secret)
        self.total_charges = Counter()
        self.last_charge = None
        self.keys = []

    async def charge_and_get_key(self, all_reduce, query_bytes, charges):
        self.total_charges.update(charges)
        self.last_charge = charges["labelled"]
        self.keys.append(await super().charge_and_get_key(all_reduce, query_bytes, charges))
        return self.keys[-1]


def select_successes(outcomes):
    return [outcome for outcome in outcomes if isinstance(outcome, tuple | Result)]


@pytest.mark.parametrize(("peer_count", "min_peers"), [(3, 2), (5, 3), (7, 4)])
def test_survivors_of_any_tolerated_crashes_agree_within_the_budget(peer_count, min_peers):
    jobs = make_dropout_jobs(peer_count, min_peers)
    dropout_steps = set()
    for seed in range(SEED_COUNT):
        rng = np.random.default_rng(seed)
        key_sources = [RecordingKeySource(job.noise_secret) for job in jobs]
        network = UnreliableNetwork(jobs, rng, accumulate_totals, key_sources)
        crash_count = rng.integers(1, peer_count - min_peers + 1)
        crashed_peers = rng.choice(peer_count, crash_count, replace=False).tolist()
        # In message deliveries. Later crashes often occur while the survivors are regrouping.
        intervals = [rng.integers(22 * (peer_count - 1)), *rng.geometric(0.05, crash_count - 1)]
        crashes = [partial(network.kill_peer, peer_index) for peer_index in crashed_peers]
        outcomes = network.run_peers(zip(np.cumsum(intervals).tolist(), crashes, strict=True))

        results = select_successes(outcomes)
        assert len(results) == peer_count - outcomes.count(None)
        assert len(set(map(pack_value, results))) == 1
        broadcasts, budget_summary, dropped_peers = results[0]
        assert set(dropped_peers) <= {f"peer-{peer_index + 1}" for peer_index in crashed_peers}
        # The final leader has processed each total exactly once.
        round_totals = [broadcast["last"] for broadcast in broadcasts]
        assert broadcasts[-1]["sum"] == pytest.approx(sum(round_totals))
        if set(dropped_peers.values()) <= {"ones"}:
            assert all(total == pytest.approx(1000 * peer_count, rel=0.1) for total in round_totals)

        for key_source in key_sources:
            assert len(set(key_source.keys)) == len(key_source.keys)
            assert key_source.total_charges["labelled"] <= 1
        releases = budget_summary["releases"]
        reported_cost = sum(entry["share"] for entry in releases if entry["rows"] == "labelled")
        survivor_index = next(index for index, outcome in enumerate(outcomes) if outcome)
        assert key_sources[survivor_index].total_charges["labelled"] == pytest.approx(reported_cost)
        dropout_steps |= set(dropped_peers.values())
    assert dropout_steps >= {"keys", "census", "ones"}


@pytest.mark.parametrize("topology_name", ["random", "ring", "complete"])
def test_peers_that_finish_after_any_link_failures_agree(topology_name):
    jobs = make_dropout_jobs(6, 3, topology_name)
    success_counts = set()
    for seed in range(SEED_COUNT):
        rng = np.random.default_rng(seed)
        network = UnreliableNetwork(jobs, rng, accumulate_totals)
        group_mask = rng.permutation(6) < rng.integers(1, 4)
        failure_time = int(rng.integers(80))
        cut_edges = [(a, b) for a, b in jobs[0].topology.edges if group_mask[a] != group_mask[b]]
        failed_edges = cut_edges if seed % 2 else cut_edges[:2]
        faults = [
            (failure_time + int(rng.integers(5)), partial(network.disconnect_link, *edge))
            for edge in failed_edges
        ]
        results = select_successes(network.run_peers(faults))
        assert len({pack_value(broadcasts) for broadcasts, *_ in results}) <= 1
        success_counts.add(len(results))
    assert len(success_counts) > 2


def test_after_an_even_partition_only_the_half_with_the_first_peer_continues():
    jobs = make_dropout_jobs(4, 2, "complete")
    network = UnreliableNetwork(jobs, np.random.default_rng(0), accumulate_totals)
    cut_edges = itertools.product((0, 3), (1, 2))
    outcomes = network.run_peers(
        (20, partial(network.disconnect_link, *edge)) for edge in cut_edges
    )
    assert [isinstance(outcome, RunFailed) for outcome in outcomes] == [False, True, True, False]
    assert "only the half that contains peer-1" in str(outcomes[1]) + str(outcomes[2])


@pytest.mark.parametrize(
    ("topology_name", "crashed_peers", "expected_message"),
    [("complete", (0, 1, 2), "Too few"), ("line", (2,), "disconnected")],
)
def test_survivors_stop_if_too_few_or_disconnected(topology_name, crashed_peers, expected_message):
    jobs = make_dropout_jobs(topology_name=topology_name)
    network = UnreliableNetwork(jobs, np.random.default_rng(0), accumulate_totals)
    outcomes = network.run_peers((20, partial(network.kill_peer, index)) for index in crashed_peers)
    for error in filter(None, outcomes):
        assert error.outcome is Outcome.PEER_LOST
        assert expected_message in str(error)


def test_survivors_increase_their_noise_and_rescale_their_totals():
    vector_size = 3000
    row_counts = [1600, 100, 100, 100, 100]
    protocol = partial(
        accumulate_totals, get_row_count=row_counts.__getitem__, vector_size=vector_size
    )
    jobs = make_dropout_jobs()
    key_sources = [RecordingKeySource(job.noise_secret) for job in jobs]
    network = UnreliableNetwork(jobs, np.random.default_rng(0), protocol, key_sources)
    faults = [(51, partial(network.kill_peer, 3)), (52, partial(network.kill_peer, 4))]
    broadcasts, _, dropped_peers = network.run_peers(faults)[0]
    assert dropped_peers == {"peer-4": "ones", "peer-5": "ones"}
    total = broadcasts[-1]["last"]
    noise_std = broadcasts[-1]["noise_std"]
    assert total.std() == pytest.approx(noise_std, rel=0.05)
    assert total.mean() * vector_size**0.5 == pytest.approx(sum(row_counts), rel=0.04)
    # The noise of any two of the three survivors must suffice, and 90% of the rows remain.
    expected_noise_std = math.sqrt(3 / 2 / key_sources[0].last_charge) / 0.9
    assert noise_std == pytest.approx(expected_noise_std, rel=0.04)


def test_survivors_stop_early_and_keep_their_budget_if_all_labels_are_lost():
    protocol = partial(accumulate_totals, get_row_count=lambda index: 1000 if index == 0 else 0)
    jobs = make_dropout_jobs()
    key_sources = [RecordingKeySource(job.noise_secret) for job in jobs]
    network = UnreliableNetwork(jobs, np.random.default_rng(0), protocol, key_sources)
    outcomes = network.run_peers([("ones", partial(network.kill_peer, 0))])
    assert "labels were lost with peer-1" in "".join(map(str, outcomes))
    assert not select_successes(outcomes)
    assert key_sources[1].total_charges["labelled"] < 0.3


def test_rerun_that_loses_a_peer_is_charged_as_a_new_run(tmp_path):
    def run_federation(crash_times, allow_rerun):
        """Return the peers' outcomes, and the mu of each run in the first peer's ledger."""
        key_sources = []
        for peer_index in range(3):
            directory = tmp_path / str(peer_index)
            directory.mkdir(exist_ok=True)
            ledger = read_ledger(directory)
            key_sources.append(LedgerNoiseKeySource(ledger, "f", b"", allow_rerun=allow_rerun))
        # With no rows, the queries differ only in which peers take part.
        protocol = partial(accumulate_totals, get_row_count=lambda _: 0)
        jobs = make_dropout_jobs(3, 2)
        network = UnreliableNetwork(jobs, np.random.default_rng(0), protocol, key_sources)
        outcomes = network.run_peers((time, partial(network.kill_peer, 2)) for time in crash_times)
        return outcomes, read_spent_budget(tmp_path / "0").mu_per_run

    _, first_mu_per_run = run_federation([], allow_rerun=False)
    _, mu_per_run = run_federation([], allow_rerun=False)
    assert first_mu_per_run == mu_per_run == (pytest.approx(0.985, abs=0.001),)

    outcomes, mu_per_run = run_federation([30], allow_rerun=False)
    assert "allow=rerun" in str(outcomes[0])
    assert len(mu_per_run) == 1

    outcomes, mu_per_run = run_federation([30], allow_rerun=True)
    assert len(select_successes(outcomes)) == 2
    assert len(mu_per_run) == 2
    assert mu_per_run[1] < 1


def test_learner_survives_the_loss_of_its_leader_at_the_last_step():
    dataset = load_wdbc()
    jobs = make_dropout_jobs()
    y = encode_labels(dataset, jobs[0].plan.classes)
    leader_index = jobs[0].topology.spanning_tree.root
    network = UnreliableNetwork(jobs, np.random.default_rng(0))
    outcomes = network.run_peers([("errors", partial(network.kill_peer, leader_index))])
    results = select_successes(outcomes)
    assert len(results) == 4
    assert len({pack_value(result.model) for result in results}) == 1
    assert results[0].dropped_peers == {f"peer-{leader_index + 1}": "errors"}
    assert np.mean(results[0].model.predict(dataset.features).argmax(1) != y) < 0.2


def test_real_peers_survive_a_killed_leader_and_then_a_paused_peer(tmp_path):
    directory = create_federation_directory(tmp_path, 5, "--min-peers", 3, "--timeout", 3)
    peer_names = make_peer_names(5)
    commands = [build_peer_arguments(directory, name, "--json") for name in peer_names]
    with spawn_peer_processes(commands, ["killed@gradient", "paused@check"]) as processes:
        release_processes(*processes)
        results = [wait_for_process(process) for process in processes[2:]]
    assert [result.exit_code for result in results] == [0, 0, 0], results[0].stderr
    assert len({path.read_bytes() for path in directory.glob("*/model/model.safetensors")}) == 1
    for result in results:
        assert result.json["dropped"] == ["peer-1", "peer-2"]
        assert result.json["dropped_at"] == {"peer-1": "gradient", "peer-2": "check"}
        assert "peer-1 was lost at the step 'gradient'" in result.stderr
    for name in peer_names[1:]:
        assert 0.9 < read_spent_budget(directory / name).mu <= 1


@pytest.mark.parametrize("peer_count", range(3, 11))
def test_default_topology_stays_connected_for_any_allowed_survivors(peer_count):
    for min_peers in range((peer_count + 1) // 2, peer_count):
        topology = make_topology("random", make_peer_names(peer_count), min_peers, min_peers)
        for survivors in itertools.combinations(range(peer_count), min_peers):
            assert topology.make_subgraph(survivors).peer_count == min_peers


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--min-peers", 3, "--disclosure", "open"), "two exact sums"),
        (("--min-peers", 3, "--strategy", "hdssl"), "two exact sums"),
        (("--min-peers", 3, "--split", "columns"), "every peer's columns"),
        (("--min-peers", 3, "--max-colluders", 3), "more than --max-colluders"),
        (("--min-peers", 2), "from 3 to 5"),
        (("--min-peers", 6), "from 3 to 5"),
    ],
)
def test_unsafe_min_peers_is_refused(options, expected_message):
    result = run_peerfit("simulate", "--peers", 5, *options)
    assert result.exit_code == 2
    assert expected_message in " ".join(result.stderr.split())
