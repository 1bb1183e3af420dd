"""Tests of GossipAvg and GossipADMM, on a fake Grid with no Flower subprocess."""

import importlib
import logging
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from flower_grids import (
    FIRST_NODE_ID,
    Fault,
    FaultInjectingGrid,
    fake_strategy_clock,  # noqa: F401
    fake_task_identity,  # noqa: F401
)
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from sklearn.linear_model import LogisticRegression

from peerfit.core.errors import InputError, RunFailed
from peerfit.strategies.flower import GossipADMM, GossipAvg, gossip_mod
from peerfit.strategies.flower.messages import (
    RECORD_KEY,
    BlindingSeedRequest,
    MaskedShareRequest,
    RoundRequest,
    pack_record,
    unpack_record,
)

PARAMETER_COUNT = 5
# The minimiser of each node's loss, and each node's example count, by partition index.
TARGETS = np.random.default_rng(0).normal(size=(6, PARAMETER_COUNT))
EXAMPLE_COUNTS = np.array([5, 40, 10, 20, 80, 15])
# Without a `proximal-mu` in the config, each round keeps this fraction of a node's error.
DEFAULT_MU = 3
CONTRACTION_FACTOR = DEFAULT_MU / (1 + DEFAULT_MU)

ROUNDING_TOLERANCE = 1e-8
CONVERGENCE_TOLERANCE = 1e-4
# Unmasked weights are of order 1, and masked ones are uniform over about +-2e9.
MIN_MASKED_MAGNITUDE = 1e3


@pytest.fixture(autouse=True)
def suppress_info_logs(caplog):
    caplog.set_level(logging.WARNING, "flwr")


@pytest.fixture
def example_modules(monkeypatch):
    """The `client_app` and `task` modules of `examples/logistic`."""
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples/logistic")
    return importlib.import_module("logistic.client_app"), importlib.import_module("logistic.task")


def make_quadratic_app(mods=(gossip_mod,), trained_weights=None, should_diverge=lambda _: False):
    """Return a ClientApp whose loss is half the squared distance to the node's row of `TARGETS`.

    The centralised optimum is therefore the weighted mean of the targets. All trained weights are
    appended to `trained_weights`. A node returns NaN if `should_diverge(partition_index)` is true.
    """
    app = ClientApp(mods=list(mods))

    @app.train()
    def train_model(message, context):
        partition_index = context.node_id - FIRST_NODE_ID
        (initial_weights,) = message.content["arrays"].to_numpy_ndarrays()
        mu = message.content["config"].get("proximal-mu", DEFAULT_MU)
        weights = (TARGETS[partition_index] + mu * initial_weights) / (1 + mu)
        if should_diverge(partition_index):
            weights = np.full_like(weights, np.nan)
        if trained_weights is not None:
            trained_weights.extend(weights)
        metrics = MetricRecord(
            {"num-examples": int(EXAMPLE_COUNTS[partition_index]), "partition": partition_index}
        )
        # The keys differ from FedAvg's defaults, since a reply may use any.
        content = RecordDict({"weights": ArrayRecord([weights]), "statistics": metrics})
        return Message(content, reply_to=message)

    return app


def make_quadratic_grid(node_count, choose_fault=lambda message: None):
    return FaultInjectingGrid(make_quadratic_app(), node_count, choose_fault)


def run_strategy(strategy, grid, round_count, **options):
    return strategy.start(grid, ArrayRecord([np.zeros(PARAMETER_COUNT)]), round_count, **options)


def make_admm(**options):
    return GossipADMM(proximal_mu=1.0, fraction_evaluate=0, **options)


def get_node_models(grid):
    """Return the nodes' local models, of shape `(node_count, parameter_count)`."""
    return np.array([unpack_record(context.state).model for context in grid.contexts.values()])


def compute_optimum(partitions=slice(None)):
    """Return the centralised optimum of the quadratic app over the indices `partitions`."""
    return np.average(TARGETS[partitions], axis=0, weights=EXAMPLE_COUNTS[partitions])


def get_masked_shares(grid):
    """Return the masked shares that the ServerApp received."""
    return [
        unpack_record(reply.content)[1]
        for message, reply in grid.reply_history
        if isinstance(unpack_record(message.content), MaskedShareRequest) and reply.has_content()
    ]


def decode_fixed_point(words):
    return words.view(np.int64) / 2**32


def get_round_number(message):
    """Return the round number of `message`, or None if it is not a `RoundRequest`."""
    request = unpack_record(message.content)
    return request.round_number if isinstance(request, RoundRequest) else None


def make_fault_selector(request_type, node_ids, fault=Fault.DROP_REQUEST):
    """Return a `choose_fault` that applies `fault` to each `request_type` sent to `node_ids`."""

    def choose_fault(message):
        is_selected = isinstance(unpack_record(message.content), request_type)
        return fault if is_selected and message.metadata.dst_node_id in node_ids else None

    return choose_fault


def test_example_admm_converges_to_centralised_logistic_regression(example_modules):
    client_app, task = example_modules
    grid = FaultInjectingGrid(client_app.app, 8)
    initial_arrays = ArrayRecord(task.get_arrays(task.make_initial_model()))
    result = GossipADMM(fraction_evaluate=0).start(grid, initial_arrays, 100)

    (x, y), _ = task.load_data()
    reference = LogisticRegression(
        alpha=task.L2_PENALTY * len(y), solver="newton-cholesky", tol=1e-12
    ).fit(x, y)
    expected = np.append(reference.coef_, reference.intercept_)
    released_mean = np.append(*result.arrays.to_numpy_ndarrays())
    assert np.abs(get_node_models(grid) - expected).max() < CONVERGENCE_TOLERANCE
    assert np.abs(released_mean - expected).max() < CONVERGENCE_TOLERANCE
    disagreements = [metrics["disagreement"] for metrics in result.train_metrics_clientapp.values()]
    assert disagreements[1] > 1e-2
    assert disagreements[-1] < CONVERGENCE_TOLERANCE


def test_example_gossip_accuracy_is_within_one_percentage_point_of_fedavg(example_modules):
    client_app, task = example_modules
    round_count = 10
    initial_arrays = ArrayRecord(task.get_arrays(task.make_initial_model()))

    def compute_final_metrics(strategy):
        result = strategy.start(FaultInjectingGrid(client_app.app, 8), initial_arrays, round_count)
        return result.evaluate_metrics_clientapp[round_count]

    gossip_metrics = compute_final_metrics(GossipAvg())
    fedavg_metrics = compute_final_metrics(FedAvg())
    assert gossip_metrics.keys() - fedavg_metrics.keys() == {"disagreement"}
    assert gossip_metrics["accuracy"] > fedavg_metrics["accuracy"] - 0.01 > 0.9
    assert gossip_metrics["log-loss"] < 1.1 * fedavg_metrics["log-loss"]


def test_gossip_on_a_complete_topology_equals_fedavg():
    # Positional, to check that FedAvg's `fraction_train` and `fraction_evaluate` are forwarded.
    actual = run_strategy(GossipAvg(1, 0, topology="complete"), make_quadratic_grid(6), 4)
    expected = run_strategy(FedAvg(1, 0), make_quadratic_grid(6), 4)
    assert np.allclose(
        actual.arrays.to_numpy_ndarrays(),
        expected.arrays.to_numpy_ndarrays(),
        atol=ROUNDING_TOLERANCE,
    )
    assert actual.train_metrics_clientapp[4]["partition"] == pytest.approx(
        expected.train_metrics_clientapp[4]["partition"]
    )


def test_mixing_on_a_star_topology_preserves_the_weighted_mean():
    round_count = 5
    strategy = GossipAvg(fraction_evaluate=0, topology="star")
    result = run_strategy(strategy, make_quadratic_grid(6), round_count)
    expected = (1 - CONTRACTION_FACTOR**round_count) * compute_optimum()
    assert np.allclose(result.arrays.to_numpy_ndarrays(), expected, atol=ROUNDING_TOLERANCE)


@pytest.mark.parametrize("strategy_class", [GossipAvg, GossipADMM])
@pytest.mark.parametrize("encryption", [True, False])
def test_relayed_bytes_contain_weights_only_with_encryption_off(strategy_class, encryption):
    trained_weights = []
    grid = FaultInjectingGrid(make_quadratic_app(trained_weights=trained_weights), 4)
    run_strategy(strategy_class(fraction_evaluate=0, encryption=encryption), grid, 3)
    is_exposed = {weight.tobytes() in grid.recorded_bytes for weight in trained_weights}
    assert is_exposed == {not encryption}


def test_each_share_of_the_final_mean_is_masked():
    grid = make_quadratic_grid(3)
    run_strategy(make_admm(), grid, 1)
    shares = np.array(get_masked_shares(grid))
    assert len(shares) == 3
    assert np.abs(decode_fixed_point(shares)).min() > MIN_MASKED_MAGNITUDE


def test_admm_converges_with_dropped_messages_and_partial_sampling():
    rng = np.random.default_rng(0)
    possible_faults = np.array([None, None, Fault.DROP_REPLY, Fault.DROP_REQUEST])
    previous_faults = {}

    def choose_fault(message):
        """Fail half of the round requests, but never two in a row to the same node."""
        node_id = message.metadata.dst_node_id
        fault = None
        if previous_faults.get(node_id) is None and get_round_number(message) is not None:
            fault = rng.choice(possible_faults)
        previous_faults[node_id] = fault
        return fault

    grid = make_quadratic_grid(6, choose_fault)
    run_strategy(make_admm(fraction_train=0.9), grid, 100)
    assert np.abs(get_node_models(grid) - compute_optimum()).max() < 1e-3


@pytest.mark.parametrize("fault", [Fault.DROP_REQUEST, None], ids=["down", "non-finite"])
def test_line_topology_is_reconnected_after_its_middle_node_fails(fault):
    failed_partitions = set()

    def fail_from_round_three(message):
        if get_round_number(message) == 3:
            failed_partitions.add(2)
        partition_index = message.metadata.dst_node_id - FIRST_NODE_ID
        return fault if partition_index in failed_partitions else None

    app = make_quadratic_app(should_diverge=lambda index: index in failed_partitions)
    grid = FaultInjectingGrid(app, 5, fail_from_round_three)
    result = run_strategy(make_admm(topology="line"), grid, 50)
    expected = compute_optimum([0, 1, 3, 4])
    assert np.abs(result.arrays.to_numpy_ndarrays() - expected).max() < CONVERGENCE_TOLERANCE


def test_admm_converges_with_a_restarted_node_and_a_late_joining_node():
    # By node ID and the number of the request to that node, from 1.
    faults = {
        (FIRST_NODE_ID + 1, 5): Fault.RESTART,
        (FIRST_NODE_ID + 2, 1): Fault.DROP_REQUEST,
        (FIRST_NODE_ID + 2, 2): Fault.DROP_REPLY,
    }
    request_counts = Counter()

    def choose_fault(message):
        node_id = message.metadata.dst_node_id
        request_counts[node_id] += 1
        return faults.get((node_id, request_counts[node_id]))

    grid = make_quadratic_grid(4, choose_fault)
    run_strategy(make_admm(), grid, 45)
    assert np.abs(get_node_models(grid) - compute_optimum(slice(4))).max() < CONVERGENCE_TOLERANCE


def test_mean_excludes_a_node_that_fails_during_the_release():
    grid = make_quadratic_grid(4, make_fault_selector(MaskedShareRequest, {FIRST_NODE_ID}))
    (actual,) = run_strategy(make_admm(), grid, 2).arrays.to_numpy_ndarrays()
    expected = np.average(get_node_models(grid)[1:], axis=0, weights=EXAMPLE_COUNTS[1:4])
    assert np.allclose(actual, expected, atol=ROUNDING_TOLERANCE)


def test_late_share_does_not_unmask_the_sum_of_an_abandoned_attempt():
    grid = make_quadratic_grid(4)
    first_attempt_shares = []
    unblinded_attempt_ids = set()

    def choose_fault(message):
        request = unpack_record(message.content)
        node_id = message.metadata.dst_node_id
        if isinstance(request, BlindingSeedRequest):
            unblinded_attempt_ids.add(request.attempt_id)
            # The reply of the other node that has the seed is enough.
            return Fault.DROP_REQUEST if node_id == FIRST_NODE_ID else None
        # The ID of an attempt is its number of nodes.
        if isinstance(request, MaskedShareRequest) and request.attempt_id == 4:
            state = unpack_record(grid.contexts[node_id].state)
            first_attempt_shares.append(state.compute_masked_share(request))
            return Fault.DROP_REPLY if node_id == FIRST_NODE_ID + 3 else None
        return None

    grid.choose_fault = choose_fault
    (actual,) = run_strategy(make_admm(), grid, 2).arrays.to_numpy_ndarrays()
    expected = np.average(get_node_models(grid)[:3], axis=0, weights=EXAMPLE_COUNTS[:3])
    assert np.allclose(actual, expected, atol=ROUNDING_TOLERANCE)
    assert len(first_attempt_shares) == 4
    assert unblinded_attempt_ids == {3}
    first_attempt_sum = decode_fixed_point(np.sum(first_attempt_shares, axis=0))
    assert np.abs(first_attempt_sum).min() > MIN_MASKED_MAGNITUDE


@pytest.mark.parametrize(("release", "expected_rounds"), [(True, [0, 3]), (False, [0])])
def test_evaluate_fn_receives_only_the_initial_and_released_arrays(release, expected_rounds):
    result = run_strategy(
        make_admm(release=release),
        make_quadratic_grid(3),
        3,
        evaluate_fn=lambda round_number, arrays: MetricRecord({"array-count": len(arrays)}),
    )
    assert list(result.evaluate_metrics_serverapp) == expected_rounds
    assert bool(result.arrays) == release


@pytest.mark.parametrize("request_type", [RoundRequest, MaskedShareRequest])
@pytest.mark.parametrize(("node_count", "failed_count"), [(4, 3), (4, 2), (2, 1), (1, 0)])
def test_no_mean_is_released_over_too_few_nodes(request_type, node_count, failed_count):
    seed_requests = []
    failed_node_ids = range(FIRST_NODE_ID, FIRST_NODE_ID + failed_count)
    choose_fault = make_fault_selector(request_type, failed_node_ids)

    def record_seed_request(message):
        if isinstance(unpack_record(message.content), BlindingSeedRequest):
            seed_requests.append(message)
        return choose_fault(message)

    grid = make_quadratic_grid(node_count, record_seed_request)
    with pytest.raises(RunFailed, match=f"and {node_count - failed_count} replied"):
        run_strategy(make_admm(min_train_nodes=1, min_available_nodes=1), grid, 2)
    assert not seed_requests


def test_run_of_two_nodes_releases_their_mean():
    result = run_strategy(GossipAvg(fraction_evaluate=0), make_quadratic_grid(2), 1)
    expected = (1 - CONTRACTION_FACTOR) * compute_optimum(slice(2))
    assert np.allclose(result.arrays.to_numpy_ndarrays(), expected, atol=ROUNDING_TOLERANCE)


def test_restarted_node_that_has_not_trained_does_not_count_towards_the_mean():
    """It holds the initial arrays, which the server could subtract to get the other model."""
    faults_by_round = {2: Fault.RESTART, 3: Fault.DROP_REQUEST}

    def choose_fault(message):
        if message.metadata.dst_node_id != FIRST_NODE_ID:
            return None
        return faults_by_round.get(get_round_number(message))

    grid = make_quadratic_grid(2, choose_fault)
    with pytest.raises(RunFailed, match="needs 2 trained nodes"):
        run_strategy(GossipAvg(fraction_evaluate=0), grid, 3)
    assert not get_node_models(grid)[0].any()
    assert not get_masked_shares(grid)


@pytest.mark.parametrize("includes_itself", [False, True])
def test_node_rejects_a_share_request_without_another_node(includes_itself):
    grid = make_quadratic_grid(2)
    run_strategy(make_admm(release=False), grid, 1)
    state = unpack_record(grid.contexts[FIRST_NODE_ID].state)
    request = MaskedShareRequest(
        state.session_id,
        attempt_id=1,
        public_keys={FIRST_NODE_ID: state.public_key} if includes_itself else {},
        aggregation_weight=1.0,
        blinding_public_key=b"",
    )
    with pytest.raises(ValueError, match="no other node"):
        state.compute_masked_share(request)


def test_missing_blinding_seed_raises_without_a_second_attempt():
    node_count = 5
    last_node_id = FIRST_NODE_ID + node_count - 1
    choose_fault = make_fault_selector(
        BlindingSeedRequest, {FIRST_NODE_ID, last_node_id}, Fault.DROP_REPLY
    )
    grid = make_quadratic_grid(node_count, choose_fault)
    with pytest.raises(RunFailed, match=f"nodes {FIRST_NODE_ID} and {last_node_id}"):
        run_strategy(make_admm(), grid, 1)
    assert len(get_masked_shares(grid)) == node_count


@pytest.mark.parametrize("release", [True, False])
@pytest.mark.parametrize("should_stop", [None, lambda *_: True])
def test_run_in_which_no_node_trains_raises(release, should_stop):
    grid = FaultInjectingGrid(make_quadratic_app(should_diverge=lambda _: True), 3)
    with pytest.raises(RunFailed, match="no trained model"):
        run_strategy(make_admm(release=release), grid, 2, should_stop=should_stop)


def test_zero_rounds_are_rejected():
    with pytest.raises(InputError, match="num_rounds"):
        run_strategy(make_admm(), make_quadratic_grid(3), 0)


@pytest.mark.parametrize("round_count", [3, 10])
def test_should_stop_releases_the_mean_of_its_round_once(round_count):
    stop_round = 3
    node_count = 6
    array_counts = []

    def should_stop(round_number, result):
        array_counts.append(len(result.arrays))
        return round_number == stop_round

    grid = make_quadratic_grid(node_count)
    result = run_strategy(
        GossipAvg(fraction_evaluate=0),
        grid,
        round_count,
        evaluate_fn=lambda round_number, arrays: MetricRecord({"array-count": len(arrays)}),
        should_stop=should_stop,
    )
    expected = (1 - CONTRACTION_FACTOR**stop_round) * compute_optimum()
    assert np.allclose(result.arrays.to_numpy_ndarrays(), expected, atol=ROUNDING_TOLERANCE)
    assert list(result.evaluate_metrics_serverapp) == [0, stop_round]
    assert array_counts[:2] == [0, 0]
    assert len(get_masked_shares(grid)) == node_count


@pytest.mark.parametrize("fraction_evaluate", [0, 1])
def test_waiting_for_the_required_nodes_times_out(fraction_evaluate):
    grid = make_quadratic_grid(3)

    def disconnect_in_training(message):
        if isinstance(unpack_record(message.content), RoundRequest):
            grid.disconnected_node_ids.add(FIRST_NODE_ID)

    grid.choose_fault = disconnect_in_training
    strategy = GossipAvg(fraction_evaluate=fraction_evaluate, min_available_nodes=3)
    with pytest.raises(RunFailed, match="2 of the 3 required nodes"):
        run_strategy(strategy, grid, 2, timeout=0.01)


def test_release_does_not_wait_for_a_disconnected_node(fake_strategy_clock):  # noqa: F811
    grid = make_quadratic_grid(4, make_fault_selector(MaskedShareRequest, {FIRST_NODE_ID}))

    def disconnect_and_stop(round_number, result):
        grid.disconnected_node_ids.add(FIRST_NODE_ID)
        return True

    result = run_strategy(make_admm(), grid, 3, should_stop=disconnect_and_stop)
    assert result.arrays
    assert fake_strategy_clock.elapsed_seconds == 0


def test_payload_modified_by_the_relay_is_rejected():
    def corrupt_payloads(message):
        request = unpack_record(message.content)
        if isinstance(request, RoundRequest):
            for sender_id, payload in request.payloads.items():
                request.payloads[sender_id] = payload[::-1]
            message.content[RECORD_KEY] = pack_record(request)

    result = run_strategy(make_admm(), make_quadratic_grid(3, corrupt_payloads), 2)
    # Only round 1 succeeds, since it delivers no payload.
    assert list(result.train_metrics_clientapp) == [1]


def test_arrays_keep_their_names_order_shapes_and_dtypes():
    expected = {"z": np.ones((2, 3), np.float32), "count": np.array(7), "a": np.arange(2.0)}
    app = ClientApp(mods=[gossip_mod])

    @app.train()
    def copy_arrays(message, context):
        content = {"arrays": message.content["custom"], "metrics": MetricRecord({"rows": 1})}
        return Message(RecordDict(content), reply_to=message)

    initial_arrays = ArrayRecord({name: Array(array) for name, array in expected.items()})
    strategy = GossipAvg(fraction_evaluate=0, arrayrecord_key="custom", weighted_by_key="rows")
    actual = strategy.start(FaultInjectingGrid(app, 4), initial_arrays, 2).arrays
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name].numpy(), array, strict=True)


def test_client_app_without_the_mod_does_not_train_and_the_error_names_the_mod():
    trained_weights = []
    app = make_quadratic_app(mods=(), trained_weights=trained_weights)
    with pytest.raises(RunFailed, match=r"mods=\[gossip_mod\]"):
        run_strategy(GossipAvg(), FaultInjectingGrid(app, 3), 1)
    assert not trained_weights


@pytest.mark.parametrize(
    ("name", "value"), [("topology", "web"), ("encryption", "no"), ("proximal_mu", 0)]
)
def test_error_names_the_invalid_parameter(name, value):
    with pytest.raises(InputError, match=name):
        GossipADMM(**{name: value})
