"""The choice of stages by data size, and the division of the privacy budget among them."""

import numpy as np
import pytest

from peerfit.datasets.schema import Schema
from peerfit.privacy.dp.accountant import Accountant
from peerfit.privacy.dp.aggregator import make_local_aggregator, make_local_all_reduce
from peerfit.privacy.dp.mechanism import GaussianMechanism
from peerfit.privacy.dp.noise_keys import NoiseKeySource
from peerfit.privacy.dp.sampling import RowSample
from peerfit.strategies.auto.budget import allocate_budget
from peerfit.strategies.auto.preprocessing.row_counts import TrainingSamples
from peerfit.strategies.auto.stage import REQUIRED_STAGES, Stage
from peerfit.strategies.auto.stage_planning import plan_stages

UNSUPERVISED_STAGES = {Stage.ENCODER, Stage.ANCHORS, Stage.HESSIAN}
INTERACTION_STAGES = {Stage.PAIRS, Stage.TRIPLES}


def make_mechanism(mu=1.0):
    """Return a single peer's mechanism. A count that spends its budget has noise std 1 / `mu`."""
    return GaussianMechanism(make_local_all_reduce(), NoiseKeySource(bytes(32)), Accountant(mu))


def make_schema(classes=("no", "yes"), column_type="number"):
    columns = {f"x{index}": column_type for index in range(5)}
    return Schema(columns=columns, target="target", classes=classes)


def make_samples(label_count, unlabelled_count=0):
    """Return samples with these noisy counts. The GLM's sample is limited to 24,000 rows."""
    no_rows = np.zeros(0, int)
    unsupervised_sample = RowSample("all", no_rows, label_count)
    if unlabelled_count:
        unsupervised_sample = RowSample("unlabelled", no_rows, unlabelled_count)
    labelled_sample = RowSample("labelled", no_rows, min(label_count, 24_000))
    tree_sample = RowSample("labelled", no_rows, label_count)
    return TrainingSamples(unsupervised_sample, labelled_sample, tree_sample, True, 0.0)


def plan_optional_stages(aggregator, samples, schema=None, excluded_stages=frozenset()):
    stages = plan_stages(aggregator, samples, schema or make_schema(), excluded_stages)
    assert stages >= REQUIRED_STAGES
    return stages - REQUIRED_STAGES


def plan_and_allocate_budget(aggregator, samples, schema):
    return allocate_budget(aggregator, samples, schema, plan_stages(aggregator, samples, schema))


@pytest.mark.parametrize(
    ("mu", "label_count", "unlabelled_count", "expected"),
    [
        (1, 100, 0, set()),
        (1, 500, 0, {Stage.PAIRS}),
        (0.5, 500, 0, set()),
        (1, 100, 5000, {Stage.ANCHORS, Stage.PAIRS}),
        (1, 10, 5000, set()),
        (1, 5000, 0, INTERACTION_STAGES),
        (1, 30_000, 0, {*INTERACTION_STAGES, Stage.OBLIVIOUS_TREES}),
        (1, 100_000, 12_000, {Stage.MLP, Stage.OBLIVIOUS_TREES}),
    ],
)
def test_private_stages_depend_on_size_and_noise(mu, label_count, unlabelled_count, expected):
    samples = make_samples(label_count, unlabelled_count)
    assert plan_optional_stages(make_mechanism(mu), samples) == expected


@pytest.mark.parametrize(
    ("label_count", "expected"),
    [
        (10, set()),
        (100, {Stage.ANCHORS, Stage.PAIRS, Stage.RANDOM_FOREST}),
        (500, {Stage.ANCHORS, Stage.PAIRS, Stage.RANDOM_FOREST, Stage.GRADIENT_BOOSTING}),
        (10_000, {Stage.ANCHORS, *INTERACTION_STAGES, Stage.GRADIENT_BOOSTING}),
        (100_000, {Stage.MLP, Stage.GRADIENT_BOOSTING}),
    ],
)
def test_exact_stages_depend_on_size(label_count, expected):
    assert plan_optional_stages(make_local_aggregator(), make_samples(label_count)) == expected


def test_anchors_require_mostly_numeric_columns():
    schema = make_schema(column_type="category")
    assert plan_optional_stages(make_mechanism(), make_samples(100, 5000), schema) == set()


def test_excluding_the_mlp_enables_the_interaction_stages():
    samples = make_samples(100_000)
    actual = plan_optional_stages(make_mechanism(), samples, excluded_stages={Stage.MLP})
    assert actual == {*INTERACTION_STAGES, Stage.OBLIVIOUS_TREES}


@pytest.mark.parametrize("seed", range(30))
def test_stage_budgets_sum_to_the_remaining_budget_of_each_partition(seed):
    rng = np.random.default_rng(seed)
    mu = 10 ** rng.uniform(-0.5, 1)
    unlabelled_count = 10 ** rng.uniform(2, 4) if seed % 2 else 0
    samples = make_samples(10 ** rng.uniform(0, 6), unlabelled_count)
    schema = make_schema(classes=("no", "yes") if seed % 3 else ())
    mechanism = make_mechanism(mu)
    mechanism.accountant.charge_budget("row counts", "all", 0.1 * mu**2)
    expected = pytest.approx(0.9 * mu**2)

    budget = plan_and_allocate_budget(mechanism, samples, schema)

    costs = budget.mu_squared_by_stage
    assert costs.keys() <= budget.stages
    assert min(costs.values()) > 0
    unsupervised_cost = sum(costs[stage] for stage in costs.keys() & UNSUPERVISED_STAGES)
    supervised_cost = sum(costs[stage] for stage in costs.keys() - UNSUPERVISED_STAGES)
    if unlabelled_count:
        assert unsupervised_cost == expected
        assert supervised_cost == expected
    else:
        assert unsupervised_cost + supervised_cost == expected


@pytest.mark.parametrize("unlabelled_count", [0, 5000])
def test_gradients_and_screening_receive_the_unspent_labelled_budget(unlabelled_count):
    mechanism = make_mechanism()
    samples = make_samples(100_000, unlabelled_count)
    budget = plan_and_allocate_budget(mechanism, samples, make_schema())
    spent_mu_squared = 0.001
    mechanism.accountant.charge_budget("preprocessing", "labelled", spent_mu_squared)

    budget = budget.reallocate_gradient_budget(mechanism).add_screening_stage(0.25)

    costs = budget.mu_squared_by_stage
    later_stages = costs.keys() - {Stage.ENCODER, Stage.TARGET}
    if unlabelled_count:
        later_stages -= {Stage.HESSIAN}
    assert sum(costs[stage] for stage in later_stages) == pytest.approx(1 - spent_mu_squared)
    assert costs[Stage.GRADIENTS] == pytest.approx(3 * costs[Stage.SCREENING])
