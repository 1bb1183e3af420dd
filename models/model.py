"""The `Predictor` interface, and `Model`, which saves and loads a predictor with its schema.

The shared model is the one that all peers train together. A site model is the shared model
personalised with one peer's rows, and is saved beside it.
"""

import hashlib
import importlib
import pkgutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import InputError
from ..core.files import write_files_atomically
from ..core.serialisation import Serialisable, pack_value, unpack_value
from ..datasets.schema import Schema
from ..datasets.table import Table
from .attribution import Attributions, compute_main_effects
from .numerics import project_onto_simplex

MODEL_FILE_NAME = "model.safetensors"
SITE_MODEL_FILE_NAME = "site.safetensors"
FORMAT_VERSION = 2


class Predictor(Serialisable, ABC):
    """The prediction function that a strategy trains.

    In the shapes below, `score_count` is the number of classes, or 1 for a regression. To be
    loadable, a subclass needs a `tag`, and `_register_model_classes` must import its module.
    """

    @abstractmethod
    def predict_scores(self, table: Table) -> np.ndarray:
        """Return scores for `table`, (row_count, score_count).

        A classifier's scores are the input of `compute_probabilities`. A regression's are its
        predictions, in target units.
        """

    def require_standalone(self) -> None:
        """Raise InputError if prediction needs the columns of other peers."""
        return

    def find_unknown_categories(self, table: Table) -> dict[str, np.ndarray]:
        """Map each categorical column to a mask of the rows of `table` with an unknown category.

        A category is unknown if it is not in the model's vocabulary. Masks have shape (row_count,).
        """
        return {}

    def compute_ranks(self, table: Table) -> dict[str, np.ndarray]:
        """Map each numeric column to the quantile ranks of its values in `table`, (row_count,).

        A rank is the fraction of training rows with a smaller value. The result is empty if the
        model stores no training distribution.
        """
        return {}

    def count_categories(self) -> dict[str, int]:
        """Map each categorical column to its vocabulary size, excluding the missing value."""
        return {}

    def compute_embedding(self, table: Table) -> np.ndarray:
        """Return an embedding of `table`, (row_count, width), in which similar rows are close."""
        return self.predict_scores(table)

    def compute_attributions(self, table: Table) -> Attributions:
        """Return a baseline, (score_count,), and each column's attribution for `table`.

        An attribution has shape (row_count, score_count). The baseline and the attributions sum
        to `predict_scores(table)`.
        """
        return compute_main_effects(self.predict_scores, table)

    def predict_interval(self, scores: np.ndarray, level: float) -> np.ndarray | None:
        """Return prediction intervals, (row_count, 2), for a regression's `scores`, (row_count, 1).

        `level` is the coverage probability. Returns None if the model stores no error quantiles.
        """
        return None

    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Convert a classifier's `scores`, (row_count, class_count), to probabilities."""
        return project_onto_simplex(scores)


@dataclass(frozen=True)
class Model(Serialisable, tag="model"):
    """A trained `predictor`, with the `schema` of its input columns and its target."""

    schema: Schema
    predictor: Predictor

    def predict(self, table: Table) -> np.ndarray:
        """Return probabilities, (row_count, class_count), or values, (row_count,), for `table`."""
        scores = self.predictor.predict_scores(table)
        if self.schema.classes:
            return self.predictor.compute_probabilities(scores)
        return scores[:, 0]

    def predict_interval(self, predictions: np.ndarray, level: float) -> np.ndarray:
        """Return lower and upper bounds, (row_count, 2), for regression `predictions`.

        `predictions` has shape (row_count,), and `level` is the coverage probability. Raises
        InputError for a classifier, or for a model that stores no error quantiles.
        """
        if self.schema.classes:
            raise InputError("This model predicts classes, so `interval` does not apply.")
        if not 0 < level < 1:
            raise InputError(f"An interval's level is between 0 and 1, such as 0.9, not {level:g}.")
        bounds = self.predictor.predict_interval(predictions[:, None], level)
        if bounds is None:
            raise InputError(
                "This model stores no error quantiles, so it has no prediction intervals. On a row "
                "split, `peerfit adapt` estimates them from your labelled rows."
            )
        return bounds

    def serialise_files(self, site_model: Model | None = None) -> dict[str, bytes | None]:
        """Map file names to contents for this shared model and a `site_model` derived from it.

        With no `site_model`, that file's content is None, so that a stale file is removed.
        """
        shared_model_bytes = _serialise_model(self)
        site_model_bytes = None
        if site_model is not None:
            site_model_bytes = site_model.serialise_site_model(shared_model_bytes)
        return {MODEL_FILE_NAME: shared_model_bytes, SITE_MODEL_FILE_NAME: site_model_bytes}

    def serialise_site_model(self, shared_model_bytes: bytes) -> bytes:
        """Return the file contents for this model as a site (personalised) model.

        They include the SHA-256 digest of `shared_model_bytes`, the file of the shared model from
        which this one was derived, so that `load` can detect a mismatched pair.
        """
        return _serialise_model(self, shared=hashlib.sha256(shared_model_bytes).hexdigest())

    def save(self, folder: Path | str, site_model: Model | None = None) -> None:
        """Write this model, and `site_model` if given, atomically to the directory `folder`.

        The site model's file is readable only by its owner.
        """
        write_files_atomically(
            Path(folder), self.serialise_files(site_model), private_names=[SITE_MODEL_FILE_NAME]
        )

    @staticmethod
    def load(folder: Path | str, shared: bool = True) -> Model:
        """Load a model from `folder`, which is a directory or the path of a model file.

        If `shared` is true, only the shared model is accepted. Otherwise the directory's site
        model is loaded if it exists. Raises InputError if the file is missing or invalid.
        """
        path = find_model_file(Path(folder), shared)
        _register_model_classes()
        match _unpack_or_none(path.read_bytes()):
            case {"version": int(version)} if version > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {version}. Upgrade peerfit to open it."
                )
            case {"shared": _} if shared:
                raise InputError(f"{path} is a site model. Give the shared one, {MODEL_FILE_NAME}.")
            case {"shared": digest} if not _is_shared_digest_consistent(path, digest):
                raise InputError(
                    f"{path} was made from another model than the {MODEL_FILE_NAME} beside it. "
                    "Run `peerfit adapt` again, or use `shared`."
                )
            case {"model": bytes(model_bytes)}:
                model = _unpack_or_none(model_bytes)
                if isinstance(model, Model):
                    return model
        raise InputError(f"{path} is damaged, or is not a peerfit model.")


def find_model_file(directory: Path, shared: bool = True) -> Path:
    """Return the path of the model file in `directory`, or `directory` itself if it is a file.

    The site model takes precedence unless `shared` is true. Raises InputError if there is no file.
    """
    file_names = [MODEL_FILE_NAME] if shared else [SITE_MODEL_FILE_NAME, MODEL_FILE_NAME]
    for path in [directory, *(directory / name for name in file_names)]:
        if path.is_file():
            return path
    raise InputError(f"{directory} holds no model. Give the `out` directory of a finished run.")


def _register_model_classes() -> None:
    """Import every module in this package, which registers each stored class's tag."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f".{module.name}", __package__)


def _serialise_model(model: Model, **extra_fields: str) -> bytes:
    """Return the contents of a model file: `model`, the format version and `extra_fields`."""
    # The model is packed separately, so that the version is readable even if its tags are unknown.
    envelope = {"format": "peerfit model", "version": FORMAT_VERSION, "model": pack_value(model)}
    return pack_value(envelope | extra_fields)


def _unpack_or_none(data: bytes) -> Any:
    """Return the value packed in `data`, or None if `data` is malformed."""
    try:
        return unpack_value(data)
    except ValueError:
        return None


def _is_shared_digest_consistent(site_model_path: Path, digest: str) -> bool:
    """Return whether the shared model beside `site_model_path` is absent or has this `digest`."""
    shared_model_path = site_model_path.with_name(MODEL_FILE_NAME)
    if not shared_model_path.exists():
        return True
    return hashlib.sha256(shared_model_path.read_bytes()).hexdigest() == digest
