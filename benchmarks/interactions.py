"""Synthetic binary classification datasets whose target depends on feature interactions.

Each logit function maps `x` of shape `(row_count, COLUMN_COUNT)` to shape `(row_count,)`, and
draws its features and coefficients from `rng`. A new seed gives a formula not used in tuning.
"""

import numpy as np

COLUMN_COUNT = 30
# Logits are standardised on a reference sample of this size, then scaled to `LOGIT_STD`.
REFERENCE_ROW_COUNT = 20_000
LOGIT_STD = 4


def compute_product_logits(x, rng):
    """Return linear terms plus products of two features, which need have no marginal effect."""
    pair_indices = rng.choice(COLUMN_COUNT, (5, 2), replace=False)
    linear_indices = rng.choice(COLUMN_COUNT, 6)
    product_term = x[:, pair_indices].prod(axis=2) @ rng.normal(size=5)
    return product_term + x[:, linear_indices] @ rng.normal(size=6)


def compute_rule_logits(x, rng):
    """Return a weighted sum of 20 rules, each a conjunction of two to four thresholds."""
    feature_indices = rng.choice(COLUMN_COUNT, 15, replace=False)
    logits = 0
    for condition_count in rng.integers(2, 5, 20):
        rule_indices = rng.choice(feature_indices, condition_count, replace=False)
        signs = rng.choice([-1, 1], condition_count)
        weight = rng.normal()
        thresholds = rng.normal(-0.3, 0.5, condition_count)
        logits += weight * (x[:, rule_indices] * signs > thresholds).all(axis=1)
    return logits


def compute_curve_logits(x, rng):
    """Return a weighted sum of sine, absolute value, maximum, conditional and quadratic terms."""
    z = x[:, rng.choice(COLUMN_COUNT, 10, replace=False)].T
    terms = (
        np.sin(2 * z[0]) * z[1],
        np.abs(z[2] - z[3]),
        np.maximum(z[4], z[5]),
        np.where(z[6] > 0.5, z[7], -z[8]),
        z[9] ** 2 / 2,
    )
    return rng.uniform(0.5, 1.5, len(terms)) @ terms


def compute_network_logits(x, rng):
    """Return the output of a random network with 10 input features and 12 tanh units."""
    inputs = x[:, rng.choice(COLUMN_COUNT, 10, replace=False)]
    preactivations = inputs @ rng.normal(0, 0.5, (10, 12)) + rng.normal(size=12)
    return np.tanh(preactivations) @ rng.normal(size=12)


LOGIT_FUNCTIONS = {
    "products": compute_product_logits,
    "rules": compute_rule_logits,
    "curves": compute_curve_logits,
    "network": compute_network_logits,
}


def draw_dataset(
    target_name: str, formula_seed: int, row_count: int, row_seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return features `(row_count, COLUMN_COUNT)` and labels 0 or 1 `(row_count,)`.

    The features have one common factor, and every third one is log-normal. `target_name` is a key
    of `LOGIT_FUNCTIONS`, whose coefficients `formula_seed` fixes. `row_seed` fixes the rows.
    """

    def draw_features_and_logits(rng, size):
        x = 0.95 * rng.normal(size=(size, COLUMN_COUNT)) + 0.3 * rng.normal(size=(size, 1))
        return x, LOGIT_FUNCTIONS[target_name](x, np.random.default_rng(formula_seed))

    _, reference_logits = draw_features_and_logits(np.random.default_rng(0), REFERENCE_ROW_COUNT)
    rng = np.random.default_rng([1, row_seed])
    x, logits = draw_features_and_logits(rng, row_count)
    x[:, ::3] = np.exp(x[:, ::3] / 2)
    scaled_logits = LOGIT_STD * (logits - reference_logits.mean()) / reference_logits.std()
    return x.round(4), (scaled_logits > rng.logistic(size=row_count)).astype(int)
