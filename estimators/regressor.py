"""A scikit-learn regressor that is trained by a simulated federation."""

from typing import Any, Self, override

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from ..datasets.table import Table
from ..models.model import Model
from .base import PeerEstimator, insert_shared_docstring
from .targets import get_missing_mask


@insert_shared_docstring
class PeerRegressor(RegressorMixin, PeerEstimator):
    """A semi-supervised regressor, trained by a federation that is simulated in this process.

    {parameters}

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> y[100:] = float("nan")
    >>> PeerRegressor().fit(X, y).predict(X).shape
    (442,)
    """

    @override
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        assert tags.regressor_tags
        # scikit-learn's checks use 200 rows, on which the default budget's noise lowers R² a lot.
        tags.regressor_tags.poor_score = self._is_private
        return tags

    def fit(self, X: Any, y: ArrayLike, peer: ArrayLike | None = None) -> Self:
        """Partition the data among the peers, and train the shared model.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Numbers, booleans, dates, categories or text, with NaN or None for missing values.
        y : array-like of shape (n_samples,)
            Target values. None and NaN mark an unlabelled row.
        peer : array-like of shape (n_samples,), default=None
            The name of each row's peer. If None, rows are assigned to peers at random.

        Returns
        -------
        self : PeerRegressor
            The fitted estimator.
        """
        with self._restore_state_on_error():
            table = self._read_training_table(X)
            targets = self._convert_target_to_float(y)
            self._fit_federation(table, targets, class_names=(), peer=peer)
        return self

    def predict(self, X: Any, peer: Any = None) -> np.ndarray:
        """Predict target values.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            The rows to predict.
        peer : str, int or array-like of shape (n_samples,), default=None
            The peer whose personalised (site) model is used, for all rows or for each row. If None,
            the site model that `load` read is used, or else the model that all peers share.

        Returns
        -------
        y_pred : ndarray of shape (n_samples,)
            The predicted values.
        """
        return self._predict_by_peer(X, peer)

    def predict_interval(self, X: Any, level: float = 0.9, peer: Any = None) -> np.ndarray:
        """Predict an interval for each row's target value.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            The rows to predict.
        level : float, default=0.9
            The nominal coverage: the fraction of true values that the intervals should contain.
        peer : str, int or array-like of shape (n_samples,), default=None
            The peer whose personalised (site) model is used, as in `predict`.

        Returns
        -------
        intervals : ndarray of shape (n_samples, 2)
            The lower and upper bound of each prediction interval.
        """

        def predict_bounds(model: Model, table: Table) -> np.ndarray:
            return model.predict_interval(model.predict(table), level)

        return self._predict_by_peer(X, peer, predict_bounds)

    @override
    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the coefficient of determination, R², on the labelled rows.

        Unlabelled rows are skipped, so that cross-validation works on partly labelled data.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            The test rows.
        y : array-like of shape (n_samples,)
            The true values. None and NaN mark an unlabelled row.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row.

        Returns
        -------
        score : float
            The weighted R² of the predictions for the labelled rows.
        """
        y_pred = self.predict(X)
        y_true = self._convert_target_to_float(y)
        labelled_mask = ~np.isnan(y_true)
        weights = None if sample_weight is None else np.asarray(sample_weight)[labelled_mask]
        return float(r2_score(y_true[labelled_mask], y_pred[labelled_mask], sample_weight=weights))

    def _convert_target_to_float(self, y: ArrayLike) -> np.ndarray:
        """Return `y` as floats of shape (n_samples,), with NaN for each unlabelled row."""
        labels = self._validate_target(y)
        labelled_mask = ~get_missing_mask(labels)
        targets = np.full(len(labels), np.nan)
        targets[labelled_mask] = labels[labelled_mask]
        if np.isinf(targets).any():
            raise ValueError("Input y contains infinity. Use NaN for an unlabelled row.")
        return targets
