"""scikit-learn estimators that train in a simulated federation, or wrap a saved model."""

from .classifier import PeerClassifier
from .loading import load
from .regressor import PeerRegressor
from .scorers import labelled_scorer

__all__ = ["PeerClassifier", "PeerRegressor", "labelled_scorer", "load"]
