"""A wrapper for scikit-learn scorers that skips unlabelled rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import get_scorer
from sklearn.utils import _safe_indexing

from .targets import select_labelled_targets

type Scorer = Callable[[Any, Any, ArrayLike], float]


def labelled_scorer(scoring: str | Scorer) -> Scorer:
    """Make a scorer that evaluates an estimator on the labelled rows only.

    Parameters
    ----------
    scoring : str or callable
        The name of a scikit-learn scorer, such as "roc_auc", or a scorer.

    Returns
    -------
    scorer : callable
        A picklable function `scorer(estimator, X, y)`. Pass it as `scoring` to a hyperparameter
        search, to cross-validation or to `permutation_importance`.
    """
    return partial(_score_labelled_rows, get_scorer(scoring))


def _score_labelled_rows(scorer: Any, estimator: Any, X: Any, y: ArrayLike) -> float:
    labelled_mask, y_labelled = select_labelled_targets(y, getattr(estimator, "classes_", None))
    return scorer(estimator, _safe_indexing(X, np.flatnonzero(labelled_mask)), y_labelled)
