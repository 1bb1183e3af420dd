"""The logistic regression model, its training functions, and the data.

The data set is WDBC (Wolberg, Street and Mangasarian), which scikit-learn includes. Throughout,
`x` has the shape `(row_count, FEATURE_COUNT)`, and `y` holds `row_count` labels of 0 or 1.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

type Dataset = tuple[np.ndarray, np.ndarray]  # (x, y)

FEATURE_COUNT = 30
# The objective is the mean log loss + L2_PENALTY / 2 * the squared norm of the coefficients.
L2_PENALTY = 0.02
LEARNING_RATE = 0.005


def load_data(partition_index: int = 0, partition_count: int = 1) -> tuple[Dataset, Dataset]:
    """Return the training and test sets of partition `partition_index` of `partition_count`.

    The defaults return all rows.
    """
    x, y = load_breast_cancer(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(scale(x), y, stratify=y, random_state=0)
    partition = slice(partition_index, None, partition_count)
    return (x_train[partition], y_train[partition]), (x_test[partition], y_test[partition])


def make_model(arrays: list[np.ndarray]) -> LogisticRegression:
    """Return a model from `arrays`: coefficients `(1, FEATURE_COUNT)` and an intercept `(1,)`."""
    model = LogisticRegression()
    model.coef_, model.intercept_ = arrays
    model.classes_ = np.arange(2)
    return model


def get_arrays(model: LogisticRegression) -> list[np.ndarray]:
    """Return the coefficients and the intercept of `model`, as `make_model` takes them."""
    return [model.coef_, model.intercept_]


def make_initial_model() -> LogisticRegression:
    """Return a model whose coefficients and intercept are zero."""
    return make_model([np.zeros((1, FEATURE_COUNT)), np.zeros(1)])


def fit_one_epoch(model: LogisticRegression, x: np.ndarray, y: np.ndarray) -> None:
    """Update `model` in place with one epoch of stochastic gradient descent on `x` and `y`."""
    classifier = SGDClassifier(
        "log_loss",
        alpha=L2_PENALTY,
        learning_rate="constant",
        eta0=LEARNING_RATE,
        max_iter=1,
        tol=None,
        random_state=0,
    )
    classifier.fit(x, y, coef_init=model.coef_, intercept_init=model.intercept_)
    model.coef_ = classifier.coef_
    model.intercept_ = classifier.intercept_


def fit_proximal(model: LogisticRegression, x: np.ndarray, y: np.ndarray, mu: float) -> None:
    """Update `model` in place to minimise the objective on `x` and `y` plus a proximal term.

    As in FedProx, that term is `mu` / 2 times the squared distance from the current weights.
    """
    design_matrix = np.column_stack([x, np.ones(len(x))])
    initial_weights = np.append(*get_arrays(model))
    penalties = np.append(np.full(FEATURE_COUNT, L2_PENALTY), 0)  # The intercept has no penalty.

    def compute_objective_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design_matrix @ weights
        displacement = weights - initial_weights
        loss = np.mean(np.logaddexp(0, logits) - y * logits)
        regularisation = (penalties @ weights**2 + mu * displacement @ displacement) / 2
        loss_gradient = design_matrix.T @ (expit(logits) - y) / len(y)
        return loss + regularisation, loss_gradient + penalties * weights + mu * displacement

    solution = minimize(
        compute_objective_and_gradient, initial_weights, jac=True, method="L-BFGS-B", tol=1e-14
    )
    model.coef_ = solution.x[None, :-1]
    model.intercept_ = solution.x[-1:]


def fit_centralised(x: np.ndarray, y: np.ndarray) -> LogisticRegression:
    """Return the model that minimises the objective on all rows `x` and labels `y`."""
    model = LogisticRegression(alpha=L2_PENALTY * len(y), solver="newton-cholesky", tol=1e-12)
    return model.fit(x, y)
