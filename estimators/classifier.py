"""A scikit-learn classifier that is trained by a simulated federation."""

from typing import Any, Self, override

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets

from ..datasets.labels import normalise_class_name
from ..datasets.limits import check_class_count
from .base import PeerEstimator, insert_shared_docstring
from .targets import (
    convert_to_label_array,
    get_missing_mask,
    is_sign_encoded,
    select_labelled_targets,
)


@insert_shared_docstring
class PeerClassifier(ClassifierMixin, PeerEstimator):
    """A semi-supervised classifier, trained by a federation that is simulated in this process.

    {parameters}
    classes_ : ndarray of shape (n_classes,)
        The class labels.

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> y[100:] = -1
    >>> PeerClassifier(peers=8).fit(X, y).predict_proba(X).shape
    (569, 2)
    """

    def fit(
        self, X: Any, y: ArrayLike, peer: ArrayLike | None = None, classes: ArrayLike | None = None
    ) -> Self:
        """Partition the data among the peers, and train the shared model.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Numbers, booleans, dates, categories or text, with NaN or None for missing values.
        y : array-like of shape (n_samples,)
            Class labels. None, NaN and -1 mark an unlabelled row, except that -1 is a class if
            the only labels are -1 and +1.
        peer : array-like of shape (n_samples,), default=None
            The name of each row's peer. If None, rows are assigned to peers at random.
        classes : array-like of shape (n_classes,), default=None
            The public list of classes. If None, they are inferred from `y`. The model then
            reveals even a class that occurs in one row, so it has no privacy guarantee.

        Returns
        -------
        self : PeerClassifier
            The fitted estimator.
        """
        with self._restore_state_on_error():
            table = self._read_training_table(X)
            labels = self._validate_target(y)
            declared_classes = None
            if classes is not None:
                declared_classes = np.unique(convert_to_label_array(classes))
            class_indices, class_names = self._encode_labels(labels, declared_classes)
            self._fit_federation(
                table, class_indices, class_names, peer, are_classes_inferred=classes is None
            )
        return self

    def predict_proba(self, X: Any, peer: Any = None) -> np.ndarray:
        """Predict class probabilities.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            The rows to predict.
        peer : str, int or array-like of shape (n_samples,), default=None
            The peer whose personalised (site) model is used, for all rows or for each row. If None,
            the site model that `load` read is used, or else the model that all peers share.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            The probability of each class, in the order of `classes_`.
        """
        return self._predict_by_peer(X, peer)

    def predict(self, X: Any, peer: Any = None) -> np.ndarray:
        """Predict class labels.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            The rows to predict.
        peer : str, int or array-like of shape (n_samples,), default=None
            The peer whose personalised (site) model is used, as in `predict_proba`.

        Returns
        -------
        y_pred : ndarray of shape (n_samples,)
            The most probable class of each row.
        """
        class_indices = self._predict_by_peer(X, peer).argmax(axis=1)
        return self.classes_[class_indices]

    @override
    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy on the labelled rows.

        Unlabelled rows are skipped, so that cross-validation works on partly labelled data.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            The test rows.
        y : array-like of shape (n_samples,)
            The true labels, with unlabelled rows marked as in `fit`.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row.

        Returns
        -------
        score : float
            The weighted fraction of labelled rows that are predicted correctly.
        """
        y_pred = self.predict(X)
        labelled_mask, y_true = select_labelled_targets(self._validate_target(y), self.classes_)
        weights = None if sample_weight is None else np.asarray(sample_weight)[labelled_mask]
        return float(accuracy_score(y_true, y_pred[labelled_mask], sample_weight=weights))

    def _encode_labels(
        self, labels: np.ndarray, declared_classes: np.ndarray | None
    ) -> tuple[np.ndarray, list[str]]:
        """Set `classes_` to `declared_classes` or, if that is None, to the distinct `labels`.

        Returns each row's index into `classes_`, or NaN if it is unlabelled, and the class names.
        """
        # These determine whether -1 is a class or the marker of an unlabelled row.
        candidate_classes = declared_classes
        if candidate_classes is None:
            has_sign_labels = is_sign_encoded(labels[~get_missing_mask(labels)])
            candidate_classes = np.array([-1, 1] if has_sign_labels else [])
        labelled_mask, y_labelled = select_labelled_targets(labels, candidate_classes)
        class_indices = np.full(len(labels), np.nan)
        if not labelled_mask.any():
            return class_indices, []

        check_classification_targets(y_labelled)
        self.classes_, labelled_indices = np.unique(y_labelled, return_inverse=True)
        if declared_classes is not None:
            declared_indices = _find_declared_indices(self.classes_, declared_classes)
            labelled_indices = declared_indices[labelled_indices]
            self.classes_ = declared_classes
        class_indices[labelled_mask] = labelled_indices
        if len(self.classes_) == 1:
            raise ValueError(f"y has only 1 class, {self.classes_[0]}, and needs 2 or more.")
        check_class_count("y", len(self.classes_))
        return class_indices, _make_class_names(self.classes_)


def _find_declared_indices(
    observed_classes: np.ndarray, declared_classes: np.ndarray
) -> np.ndarray:
    """Return the index in `declared_classes` of each of `observed_classes`, or raise ValueError."""
    index_by_label = {label: index for index, label in enumerate(declared_classes.tolist())}
    indices = []
    for label in observed_classes.tolist():
        if label not in index_by_label:
            raise ValueError(f"y has the label {label!r}, which is not in `classes`.")
        indices.append(index_by_label[label])
    return np.array(indices)


def _make_class_names(classes: np.ndarray) -> list[str]:
    """Return a name for each of `classes` that remains distinct after normalisation.

    A model treats names such as "a" and "A" as one class, but scikit-learn treats them as two.
    """
    names = [str(label) for label in classes]
    if len(set(map(normalise_class_name, names))) == len(names):
        return names
    return [f"{name} ({number})" for number, name in enumerate(names, start=1)]
