"""An empirical lower bound on the Gaussian DP parameter mu of a column split, from canary rows.

The owner is the peer with the labels, and a guest is a peer with only feature columns. Training
releases noisy products G'O of a guest's factor G and the owner's factor O, to which each row adds
one term.

A random bit gives each canary one of two labels, or one of two feature rows at a guest. The
adversary knows the noisy products, and every term in them except the canaries'. It learns the two
possible terms of each canary from two reference rows, which have the first and the second value.

Each table starts with three blocks of `CANARIES_PER_RUN` rows: the reference rows with the first
value, those with the second value, and the canaries.
"""

import itertools
from dataclasses import dataclass, field, replace
from typing import override

import numpy as np

from ...core.serialisation import STRING_DTYPE
from ...datasets.dataset import Dataset
from ...datasets.table import Table
from ...peers.job import make_simulated_jobs
from ...peers.local_runtime import run_protocol_locally
from ...privacy.dp.deferred_charges import DeferredCharges
from ...privacy.dp.secure_product import (
    PrivateProductProtocol,
    clip_factor_rows,
    get_product_noise_std,
)
from ...strategies.columns.alignment import prepare_vertical_setup
from ...strategies.columns.auto.protocol import fit_feature_parties
from ...strategies.peer import Peer
from ...strategies.plan import Plan
from ...workflows.training import build_federation
from .canaries import compute_mu_from_scores
from .replay import make_labelled_dataset

CANARY_TYPES = "labels", "cells"
RUN_COUNT = 8
CANARIES_PER_RUN = 10
GUESS_COUNT = RUN_COUNT * CANARIES_PER_RUN * 3 // 4
BLOCK_COUNT = 3
# More rows or labels than these slow the runs, and do not make the canaries harder to detect.
MAX_ROWS = 2000
MAX_LABELS = 200
# The assumed noise standard deviation of a product that has no noise.
NON_PRIVATE_NOISE_STD = 1e-3
# Peer indices in the canary runs.
OWNER_INDEX = 0
GUEST_INDEX = 1


@dataclass
class _ProductLog:
    """The inputs and outputs of each secure product in a run, with one list entry per product.

    A product is `guest_factor.T @ owner_factor` plus noise with the logged standard deviation. The
    factors are clipped, and have one row for each labelled row, in dataset order.
    """

    owner_factors: list[np.ndarray] = field(default_factory=list)
    guest_factors: list[np.ndarray] = field(default_factory=list)
    products: list[np.ndarray] = field(default_factory=list)
    noise_stds: list[float] = field(default_factory=list)


def estimate_vertical_mu(
    plan: Plan,
    label_owner_table: Table,
    feature_party_table: Table,
    y: np.ndarray,
    canary_type: str,
    rng: np.random.Generator,
) -> float:
    """Return a 95% lower confidence bound on mu, for the owner's labels or a guest's features.

    Args:
        plan: The configuration of the runs.
        label_owner_table: The owner's features.
        feature_party_table: One guest's features, for the same rows in the same order.
        y: The labels of those rows, `(row_count,)`, with NaN for unlabelled rows.
        canary_type: "labels" to randomise the canaries' labels, or "cells" their guest features.
        rng: Draws the canaries, their bits and the noise secrets.
    """
    label_values = (0, len(plan.classes) - 1) if plan.classes else (np.nanmin(y), np.nanmax(y))
    y = np.where(np.cumsum(~np.isnan(y)) <= MAX_LABELS, y, np.nan)
    # These index `2 * CANARIES_PER_RUN` alternatives: all first values, then all second values.
    first_indices: np.ndarray = np.arange(CANARIES_PER_RUN)
    second_indices: np.ndarray = first_indices + CANARIES_PER_RUN
    fixed_indices: np.ndarray = np.tile(first_indices, BLOCK_COUNT)
    first_value_masks: np.ndarray = rng.random((RUN_COUNT, CANARIES_PER_RUN)) < 0.5
    scores = []
    for first_value_mask in first_value_masks:
        canary_indices = np.where(first_value_mask, first_indices, second_indices)
        varied_indices: np.ndarray = np.hstack([first_indices, second_indices, canary_indices])
        if canary_type == "labels":
            label_indices = varied_indices // CANARIES_PER_RUN
            guest_indices = fixed_indices
        else:
            label_indices = fixed_indices % 2
            guest_indices = varied_indices
        owner_table = _prepend_random_rows(label_owner_table, fixed_indices, rng)
        guest_table = _prepend_random_rows(feature_party_table, guest_indices, rng)
        labels = np.append(np.take(label_values, label_indices), y)
        ids = np.array([str(row) for row in range(owner_table.row_count)], STRING_DTYPE)
        owner = replace(make_labelled_dataset(plan.classes, owner_table, labels), ids=ids)
        guest = replace(Dataset("guest", guest_table), ids=ids)
        scores.append(_score_canaries(_record_products(plan, [owner, guest], rng)))
    return compute_mu_from_scores(np.array(scores), first_value_masks, GUESS_COUNT)


def _prepend_random_rows(table: Table, row_indices: np.ndarray, rng: np.random.Generator) -> Table:
    """Generate `2 * CANARIES_PER_RUN` rows, and prepend those at `row_indices` to `table`.

    Each generated value is drawn independently from the distinct values of its column.
    """
    columns = []
    for column in table.columns:
        random_values = rng.choice(np.unique(column.values), 2 * CANARIES_PER_RUN)
        columns.append(replace(column, values=np.append(random_values[row_indices], column.values)))
    return Table(tuple(columns), len(row_indices) + table.row_count)


def _record_products(
    plan: Plan, partitions: list[Dataset], rng: np.random.Generator
) -> _ProductLog:
    """Fit the guest's model on `partitions` (owner, guest), and return its secure products."""
    log = _ProductLog()

    class LoggingProductProtocol(PrivateProductProtocol):
        @override
        async def compute_product(
            self, local_factor: np.ndarray | None, mu_squared: float
        ) -> np.ndarray:
            product = await super().compute_product(local_factor, mu_squared)
            if local_factor is None:  # The dealer, which only supplies Beaver triples.
                return product
            row_indices = self.labelled_rows_by_party[GUEST_INDEX]
            if self.links.peer_index == OWNER_INDEX:
                log.owner_factors.append(clip_factor_rows(local_factor[np.sort(row_indices)]))
            else:
                log.guest_factors.append(clip_factor_rows(local_factor[np.argsort(row_indices)]))
                log.products.append(product)
                log.noise_stds.append(get_product_noise_std(mu_squared) or NON_PRIVATE_NOISE_STD)
            return product

    async def fit_with_logging(peer: Peer) -> None:
        setup = await prepare_vertical_setup(peer, require_all_peers=False)
        product_protocol = LoggingProductProtocol(
            DeferredCharges(peer.mechanism),
            setup.alignment.beaver_products,
            setup.alignment.label_owner,
            setup.padded_row_counts,
            setup.labelled_rows_by_party,
        )
        await fit_feature_parties(peer, setup, product_protocol)

    jobs = make_simulated_jobs(plan, *build_federation(plan, partitions, "complete"))
    jobs = [replace(job, noise_secret=rng.bytes(32)) for job in jobs]
    run_protocol_locally(jobs, fit_with_logging)
    return log


def _score_canaries(log: _ProductLog) -> np.ndarray:
    """Return the log-odds that each canary has its first value, given the products in `log`.

    The likelihood is summed exactly over all assignments of the canaries' bits.
    """
    added_row_count = BLOCK_COUNT * CANARIES_PER_RUN
    differences: list[np.ndarray] = []
    residuals: list[np.ndarray] = []
    for owner_factor, guest_factor, product, noise_std in zip(
        log.owner_factors, log.guest_factors, log.products, log.noise_stds, strict=True
    ):
        outer_products: np.ndarray = (
            guest_factor[:added_row_count, :, None] * owner_factor[:added_row_count, None]
        )
        terms: np.ndarray = outer_products.reshape(BLOCK_COUNT, CANARIES_PER_RUN, -1)
        first_terms, second_terms, canary_terms = terms
        non_canary_sum: np.ndarray = (guest_factor.T @ owner_factor).ravel() - canary_terms.sum(
            axis=0
        )
        expected_sum: np.ndarray = non_canary_sum + terms[:2].sum(axis=(0, 1)) / 2
        differences.append((first_terms - second_terms) / noise_std)
        residuals.append((product.ravel() - expected_sum) / noise_std)

    design: np.ndarray = np.hstack(differences)  # (canary_count, entry_count)
    assignments = np.array(list(itertools.product((0.5, -0.5), repeat=CANARIES_PER_RUN)))
    errors: np.ndarray = np.hstack(residuals) - assignments @ design
    mean_squared_errors: np.ndarray = np.mean(errors**2, axis=1)
    # Use the profile likelihood over the noise variance, which may be smaller than claimed.
    log_likelihoods: np.ndarray = -design.shape[1] / 2 * np.log(mean_squared_errors + 1e-12)
    given_first: np.ndarray = np.where(assignments > 0, log_likelihoods[:, None], -np.inf)
    given_second: np.ndarray = np.where(assignments < 0, log_likelihoods[:, None], -np.inf)
    return np.logaddexp.reduce(given_first) - np.logaddexp.reduce(given_second)
