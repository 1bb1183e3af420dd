"""An empirical lower bound on the Gaussian DP parameter mu of a row split, from canary rows.

Each canary is included with probability 1/2, and the adversary infers which were. The method is
that of Steinke, Nasr and Jagielski (2023), and the bound that of Mahloujifar, Melis and Chaudhuri
(2024). As the guarantee allows, the adversary knows every row that is not a canary.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from ...datasets.dataset import Dataset, concatenate_datasets
from ...datasets.labels import encode_labels
from ...datasets.table import Table
from ...peers.job import make_simulated_jobs
from ...workflows.experiment import ExperimentSetup
from .observations import compute_row_dot_products
from .replay import make_labelled_dataset, replay_strategy
from .transcript import AdversaryView, record_transcript

CANARY_COUNT = 384
# The adversary guesses the membership of this many canaries, and abstains on the others.
GUESS_COUNT = 128
# The number of training runs among which the canaries are divided, by minimum column count.
# Canaries in one run interfere, more so with fewer columns. Together the runs are one mechanism.
RUN_COUNT_BY_MIN_COLUMNS = {0: 8, 50: 6, 80: 4, 130: 3, 200: 2, 500: 1}
# The approximate limit on non-canary rows. With more, a peer might subsample and omit canaries.
MAX_ROWS = 2000
# The standard deviation of a canary's numeric values, in standard deviations of their column.
CANARY_Z_SCORE = 3.0
# The median, and the quantiles one standard deviation from it in a normal distribution.
ONE_STD_QUANTILES = 0.16, 0.5, 0.84
# In a run with no noise, the assumed noise std is the query's sensitivity divided by this.
NON_PRIVATE_SNR = 100
SIGNIFICANCE_LEVEL = 0.05
# The upper limit and the tolerance of the bisection for mu.
MAX_MU = 16.0
MU_TOLERANCE = 1e-3
# Expectation propagation (EP).
EP_ITERATION_COUNT = 8
EP_DAMPING = 0.5
EP_MIN_VARIANCE = 1e-4
# The variance of a Bernoulli variable with probability 1/2.
PRIOR_VARIANCE = 0.25


def estimate_horizontal_mu(
    experiment: ExperimentSetup, view: AdversaryView, rng: np.random.Generator
) -> float:
    """Return a 95% lower confidence bound on mu, against the adversary peers of `view`.

    `experiment` is rerun with canaries at the first victim. `rng` draws the canaries, their
    membership and the noise secrets.
    """
    max_rows_per_peer = MAX_ROWS // experiment.topology.peer_count + 1
    base_partitions = [
        replace(partition.sample_rows(max_rows_per_peer), ids=None)
        for partition in experiment.partitions
    ]
    run_count = min(
        count
        for min_columns, count in RUN_COUNT_BY_MIN_COLUMNS.items()
        if len(view.model.schema.columns) >= min_columns
    )
    target_peer = view.victim_peers[0]
    unmasked_plan = replace(experiment.plan, encryption="off")
    member_masks: np.ndarray = rng.random((run_count, CANARY_COUNT // run_count)) < 0.5
    scores = []
    for member_mask in member_masks:
        canaries = _generate_canaries(experiment, len(member_mask), rng)
        partitions = list(base_partitions)
        partitions[target_peer] = concatenate_datasets(
            [partitions[target_peer], canaries.take_rows(member_mask)]
        )
        jobs = make_simulated_jobs(experiment.plan, experiment.topology, partitions)
        # Masking changes no total, so run without it, and build the view for the original plan.
        unmasked_jobs = [
            replace(job, plan=unmasked_plan, noise_secret=rng.bytes(32)) for job in jobs
        ]
        transcript = replace(record_transcript(unmasked_jobs, view.adversary_peers), jobs=jobs)
        canary_view = transcript.build_peer_view(view.adversary_peers, target_peer)
        victim_partitions = [base_partitions[peer] for peer in canary_view.victim_peers]
        scores.append(_score_canaries(canary_view, canaries, victim_partitions))
    return compute_mu_from_scores(np.array(scores), member_masks, GUESS_COUNT)


def compute_mu_from_scores(log_odds: np.ndarray, true_bits: np.ndarray, guess_count: int) -> float:
    """Return the lower bound on mu from the `guess_count` most confident guesses of `true_bits`.

    `log_odds` has the adversary's log-odds that each canary's bit is true, in the same shape.
    """
    correct_mask: np.ndarray = ((log_odds > 0) == true_bits).ravel()
    guess_indices: np.ndarray = np.argsort(-np.abs(log_odds), axis=None)[:guess_count]
    correct_count = int(correct_mask[guess_indices].sum())
    return compute_mu_lower_bound(correct_count, guess_count, true_bits.size)


def compute_mu_lower_bound(correct_count: int, guess_count: int, canary_count: int) -> float:
    """Return the largest mu that the test of Mahloujifar et al. (2024, algorithm 3) rejects.

    The adversary guessed `guess_count` of `canary_count` bits, and `correct_count` correctly.
    """
    normal = NormalDist()

    def is_rejected(mu: float) -> bool:
        correct_mass = SIGNIFICANCE_LEVEL * correct_count / canary_count
        incorrect_mass = SIGNIFICANCE_LEVEL * (guess_count - correct_count) / canary_count
        for count in reversed(range(correct_count)):
            new_incorrect_mass = max(incorrect_mass, normal.cdf(normal.inv_cdf(correct_mass) - mu))
            correct_mass += count / (guess_count - count) * (new_incorrect_mass - incorrect_mass)
            incorrect_mass = new_incorrect_mass
            if correct_mass + incorrect_mass > guess_count / canary_count:
                return True
        return False

    lower = 0.0
    upper = MAX_MU
    while upper - lower > MU_TOLERANCE:
        midpoint = (lower + upper) / 2
        if is_rejected(midpoint):
            lower = midpoint
        else:
            upper = midpoint
    return lower


def _generate_canaries(
    experiment: ExperimentSetup, canary_count: int, rng: np.random.Generator
) -> Dataset:
    """Return independent outlier rows, large enough to be clipped. Half have a random label."""

    def draw_outliers(values: np.ndarray) -> np.ndarray:
        values = values[np.isfinite(values)]
        lower, median, upper = np.quantile(values if len(values) else [0], ONE_STD_QUANTILES)
        std = (upper - lower) / 2 or 1
        return median + CANARY_Z_SCORE * std * rng.normal(size=canary_count)

    population = experiment.centralised_dataset.sample_rows(MAX_ROWS)
    classes = experiment.plan.classes
    columns = []
    for column in population.features.columns:
        if column.is_dictionary_encoded:
            values = rng.choice(np.unique(column.values), canary_count)
        else:
            values = draw_outliers(column.values)
        columns.append(replace(column, values=values))
    if classes:
        y = rng.integers(len(classes), size=canary_count)
    else:
        y = draw_outliers(encode_labels(population, classes))
    y = np.where(np.arange(canary_count) % 2, y, np.nan)
    return make_labelled_dataset(classes, Table(tuple(columns), canary_count), y)


def _score_canaries(
    view: AdversaryView, canaries: Dataset, base_partitions: Sequence[Dataset]
) -> np.ndarray:
    """Return the log-odds that each of `canaries` was in the run of `view`.

    `base_partitions` are the victim peers' non-canary rows. The result has shape `(canary_count,)`.
    """
    from scipy.sparse import issparse

    canary_count = canaries.row_count
    precision_matrix: np.ndarray = np.zeros((canary_count, canary_count))
    information_vector: np.ndarray = np.zeros(canary_count)
    replay = replay_strategy(view, concatenate_datasets([canaries, *base_partitions]))
    for replayed in replay.iter_replayed_queries():
        statistic = replayed.query.statistic
        left, right = statistic.compute_row_factors()
        row_indices: np.ndarray = replayed.query.row_sample.indices
        canary_mask: np.ndarray = row_indices < canary_count
        inclusion_probabilities: np.ndarray = np.where(canary_mask, 0.5, 1)
        expected_sum: np.ndarray = left.T @ (right * inclusion_probabilities[:, None])
        residual: np.ndarray = replayed.victim_contribution - expected_sum

        positions = np.flatnonzero(canary_mask)
        left = left[positions]
        right = right[positions]
        canary_indices = row_indices[positions]
        left_gram = (left @ left.T).toarray() if issparse(left) else left @ left.T
        if view.plan.is_private:
            variance = replayed.noise_std**2
        else:
            variance = (statistic.get_l2_sensitivity() / NON_PRIVATE_SNR) ** 2
        gram: np.ndarray = left_gram * (right @ right.T)
        correlations = compute_row_dot_products(left @ residual, right)
        precision_matrix[np.ix_(canary_indices, canary_indices)] += gram / variance
        information_vector[canary_indices] += correlations / variance
    return _infer_log_odds(precision_matrix, information_vector)


def _infer_log_odds(precision_matrix: np.ndarray, information_vector: np.ndarray) -> np.ndarray:
    """Return the posterior log-odds that each entry of a vector x is +1/2 and not -1/2.

    The log-likelihood is `information_vector @ x - x @ precision_matrix @ x / 2`. Expectation
    propagation (Minka, 2001) approximates the binary prior of each entry by a Gaussian site.
    """
    site_precisions: np.ndarray = np.full(len(information_vector), 1 / PRIOR_VARIANCE)
    site_shifts: np.ndarray = np.zeros(len(information_vector))
    log_odds: np.ndarray = information_vector
    for _ in range(EP_ITERATION_COUNT):
        covariance: np.ndarray = np.linalg.inv(precision_matrix + np.diag(site_precisions))
        variances: np.ndarray = covariance.diagonal()
        means: np.ndarray = covariance @ (information_vector + site_shifts)
        # For values of +-1/2, the log-odds equal the cavity distribution's precision times mean.
        log_odds = means / variances - site_shifts
        cavity_precisions: np.ndarray = 1 / variances - site_precisions
        tilted_means: np.ndarray = np.tanh(log_odds / 2) / 2
        tilted_variances: np.ndarray = np.maximum(PRIOR_VARIANCE - tilted_means**2, EP_MIN_VARIANCE)
        new_precisions: np.ndarray = np.maximum(1 / tilted_variances - cavity_precisions, 1)
        new_shifts: np.ndarray = tilted_means * (new_precisions + cavity_precisions) - log_odds
        site_precisions += EP_DAMPING * (new_precisions - site_precisions)
        site_shifts += EP_DAMPING * (new_shifts - site_shifts)
    return log_odds
