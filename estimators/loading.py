"""Loading a saved model as a fitted estimator."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..models.model import SITE_MODEL_FILE_NAME, Model, find_model_file
from ..workflows.model_loading import load_model_and_reader
from .classifier import PeerClassifier
from .regressor import PeerRegressor


def load(folder: Path | str, shared: bool = False) -> PeerClassifier | PeerRegressor:
    """Load a saved model as a fitted estimator.

    Parameters
    ----------
    folder : str or Path
        The `--out` directory of a run, or a directory that `save` wrote.
    shared : bool, default=False
        Whether to use the model that all peers share, even if the directory also has a site model,
        which is personalised with one peer's rows.

    Returns
    -------
    estimator : PeerClassifier or PeerRegressor
        It matches a data frame's columns by name, in any order, and ignores extra columns.
    """
    model_directory = Path(folder)
    model, reader = load_model_and_reader(model_directory, shared)
    if model.schema.classes:
        estimator = PeerClassifier()
        estimator.classes_ = _infer_class_values(model.schema.classes)
    else:
        estimator = PeerRegressor()
    model_path = find_model_file(model_directory, shared)
    if model_path.name == SITE_MODEL_FILE_NAME:
        shared_model = Model.load(model_path.parent)
        estimator._set_fitted_models(shared_model, site_model=model, parsers=reader.parsers)
    else:
        estimator._set_fitted_models(model, site_model=None, parsers=reader.parsers)
    return estimator


def _infer_class_values(class_names: Sequence[str]) -> np.ndarray:
    """Return `class_names` as booleans, integers or floats if all parse as such, else as strings.

    A model stores its classes as text, but predictions must compare equal to the user's labels.
    """
    if {name.lower() for name in class_names} == {"false", "true"}:
        return np.array([name.lower() == "true" for name in class_names])
    for dtype in (int, float):
        with suppress(ValueError, OverflowError):
            return np.array(class_names).astype(dtype)
    return np.array(class_names, object)
