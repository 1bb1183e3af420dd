import math

import numpy as np
import pytest
from prv_accountant import GaussianMechanism, PRVAccountant

from peerfit.privacy.dp.accountant import (
    DELTA,
    Accountant,
    Minibatch,
    compute_epsilon,
    compute_max_membership_accuracy,
    compute_mu,
)


@pytest.mark.parametrize("sigmas", [[1.0], [0.5, 2.0, 1.0], [3.0, 8.0], [0.2, 0.302]])
def test_epsilon_of_composed_releases_matches_prv_accountant(sigmas):
    accountant = Accountant(6)
    for sigma in sigmas:
        accountant.charge_budget("a sum", "labelled", sigma**-2)
    composition_counts = [1] * len(sigmas)
    reference_accountant = PRVAccountant(
        [GaussianMechanism(sigma) for sigma in sigmas],
        0.02,
        1e-9,
        max_self_compositions=composition_counts,
    )
    low, _, high = reference_accountant.compute_epsilon(DELTA, composition_counts)
    assert low <= compute_epsilon(math.sqrt(accountant.get_spent_budget())) <= high


@pytest.mark.parametrize("epsilon", [1e-3, 0.1, 1, 10, 42, 1000])
def test_epsilon_round_trips_through_mu_without_increasing(epsilon):
    assert epsilon * (1 - 1e-6) <= compute_epsilon(compute_mu(epsilon)) <= epsilon


def test_default_budget_is_mu_1():
    assert compute_mu(None) == 1
    assert compute_epsilon(1) == pytest.approx(4.377, abs=1e-3)


def test_epsilon_is_finite_and_increasing_for_large_mu():
    assert compute_epsilon(0) == 0
    assert 0 < compute_epsilon(6) < compute_epsilon(30) < compute_epsilon(300) < math.inf


def test_membership_accuracy_matches_a_midpoint_threshold():
    expected = np.mean(np.random.default_rng(0).normal(1.5, 1, 1_000_000) > 0.75)
    assert compute_max_membership_accuracy(1.5) == pytest.approx(expected, abs=0.002)


def test_epoch_costs_its_maximum_batch_and_each_retry_costs_in_full():
    accountant = Accountant(5**0.5)
    batches = (1, 0), (1, 1), (1, 2), (1, 1), (1, 0), (2, 0)
    charges = [
        accountant.charge_budget("step", "labelled", 1, Minibatch(*batch)) for batch in batches
    ]
    assert charges == [1, 0, 0, 1, 1, 1]
    assert accountant.get_spent_budget() == 4
    with pytest.raises(RuntimeError):
        accountant.charge_budget("step", "labelled", 2.1, Minibatch(2, 1))


def test_each_partition_has_the_full_budget_and_no_more():
    accountant = Accountant(2)
    accountant.charge_budget("counts", "all", 1)
    accountant.charge_budget("features", "unlabelled", 3)
    accountant.charge_budget("labels", "labelled", 2)
    assert accountant.get_remaining_budget("labelled") == 1
    assert accountant.get_remaining_budget("unlabelled") == 0
    assert accountant.get_remaining_budget("all") == 0
    for partition, mu_squared in (
        ("all", 0.1),
        ("labelled", 1.1),
        ("labelled", -1),
        ("labelled", math.nan),
    ):
        with pytest.raises(RuntimeError):
            accountant.charge_budget("more", partition, mu_squared)
