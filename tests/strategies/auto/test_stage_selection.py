"""The selection and calibration of a stage from out-of-sample scores."""

import numpy as np
import pytest

from peerfit.models.families import Gaussian
from peerfit.privacy.dp.aggregator import make_local_aggregator
from peerfit.privacy.dp.sampling import RowSample
from peerfit.strategies.auto.preprocessing.target import TargetSummary
from peerfit.strategies.auto.stage_selection import select_stage
from peerfit.strategies.auto.validation import ValidationSet

ROW_COUNT = 2000
RESIDUAL_STD = 0.5
SIGNAL, RESIDUALS, PERTURBATION = np.random.default_rng(0).normal(size=(3, ROW_COUNT))
Y = SIGNAL + RESIDUAL_STD * RESIDUALS


def select_from_scores(*stage_scores):
    """Select without noise among a constant model (index 0) and models with `stage_scores`."""
    row_sample = RowSample("labelled", np.arange(ROW_COUNT), ROW_COUNT)
    candidates = [
        ValidationSet(row_sample, Y, scores[:, None])
        for scores in (np.zeros(ROW_COUNT), *stage_scores)
    ]
    target = TargetSummary.from_family(Gaussian(0, 1))
    coroutine = select_stage(make_local_aggregator(), candidates, target, RESIDUAL_STD**2, 1.0)
    with pytest.raises(StopIteration) as completion:
        coroutine.send(None)
    return completion.value.value


def test_last_stage_is_selected_if_it_has_the_lowest_error():
    selection = select_from_scores(SIGNAL + 0.5 * PERTURBATION, SIGNAL)
    assert selection.stage_index == 2
    assert selection.calibration_slope == pytest.approx(1, abs=0.05)


def test_earlier_stage_is_selected_unscaled_if_it_is_significantly_better():
    selection = select_from_scores(SIGNAL, SIGNAL + 0.5 * PERTURBATION)
    assert selection.stage_index == 1
    assert selection.calibration_slope == 1


def test_last_stage_is_selected_if_an_earlier_one_is_insignificantly_better():
    slightly_better_scores = SIGNAL + 1e-3 * (Y - SIGNAL)
    assert select_from_scores(slightly_better_scores, SIGNAL).stage_index == 2


def test_constant_model_is_selected_if_the_scores_are_uninformative():
    assert select_from_scores(PERTURBATION).stage_index == 0


def test_slope_of_overconfident_scores_removes_most_of_their_excess_error():
    scores = 1.4 * SIGNAL
    optimal_slope = scores @ Y / (scores @ scores)

    def compute_excess_error(slope):
        return np.mean((Y - slope * scores) ** 2 - (Y - optimal_slope * scores) ** 2)

    slope = select_from_scores(scores).calibration_slope
    assert optimal_slope < slope < 1
    assert compute_excess_error(slope) < compute_excess_error(1) / 2


def test_slope_does_not_exceed_one_without_noise():
    assert select_from_scores(0.7 * SIGNAL).calibration_slope == 1
