"""The base class of the estimators: parameters, federated training and prediction.

All peers train one shared model. A site model is that model personalised with one peer's rows.
"""

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state, column_or_1d
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from ..core.errors import format_names
from ..core.options import DEFAULT_PEER_COUNT, FederationOptions
from ..core.validation import validate_values
from ..datasets.dataset import Dataset
from ..datasets.holdout import assign_peers
from ..datasets.labels import make_target_column
from ..datasets.partitioning import assign_rows_to_peers, partition_columns, split_rows_by_peer
from ..datasets.table import Table
from ..models.model import Model
from ..reporting.text import format_seeded_run_warning
from ..strategies.plan import Plan
from ..workflows.parser_file import get_column_parsers
from ..workflows.personalisation import build_site_model
from ..workflows.run_directory import save_run
from ..workflows.training import build_federation, train_federation
from .features import Parsers, convert_to_table, convert_to_table_by_name
from .targets import convert_to_label_array
from .user_warnings import emit_warning

# The exclusive upper bound of a seed that is drawn from a RandomState.
SEED_UPPER_BOUND = 2**31

# Not indented, because Python strips the indentation of the docstrings that it is inserted in.
SHARED_DOCSTRING = """\
Parameters
----------
peers : int, default=4
    Number of peers to partition the data among. Ignored if `fit` is given `peer`.
split : {"rows", "columns"}, default="rows"
    Horizontal or vertical federated learning. With "columns", the first peer has the labels.
strategy : str, default="auto"
    The training algorithm: "auto", or a published one: "hdssl", "vdssl" and "d-lapwnn" (Xie,
    Liu, Dai and Rong, 2020), "dmt-scn" and "dscn".
settings : dict, default=None
    Hyperparameters of the strategy, such as `{"nodes": 100}`.
disclosure : {"guarded", "open"}, default=None
    "guarded" is differentially private, and "open" adds no noise. None selects "guarded" if
    the strategy supports it.
epsilon : float, default=None
    The privacy budget of a guarded run, at delta 1e-5. None means 4.4.
max_colluders : int, default=1
    Number of peers that may collude, by subtracting their noise from the aggregates, without
    weakening the privacy guarantee.
encryption : {"on", "off"}, default="on"
    Whether to use secure aggregation and to encrypt messages.
topology : str, default="random"
    The communication graph: "random", "ring", "line", "star", "complete", or the path of an
    edge list file.
random_state : int, RandomState instance or None, default=None
    Makes `fit` reproducible. It also seeds the noise, so the model has no privacy guarantee.

Attributes
----------
model_ : Model
    The model that all peers share. It contains no training row.
site_models_ : dict of str to Model
    Each peer's personalised model, if `fit` was given `peer`. The privacy guarantee does not
    cover these models, so they are as sensitive as the training rows.
details_ : dict
    Statistics of the run, such as `epsilon` and `protected`.
n_exchanges_ : int
    Number of communication rounds between neighbouring peers.
n_features_in_ : int
    Number of features seen during `fit`.
feature_names_in_ : ndarray of shape (n_features_in_,)
    Names of the features seen during `fit`. Defined only if `X` had column names."""


def insert_shared_docstring[T](estimator_class: type[T]) -> type[T]:
    """Replace `{parameters}` in the docstring of `estimator_class` with `SHARED_DOCSTRING`."""
    docstring = estimator_class.__doc__ or ""
    estimator_class.__doc__ = docstring.replace("{parameters}", SHARED_DOCSTRING)
    return estimator_class


class PeerEstimator(BaseEstimator):
    """Base class of `PeerClassifier` and `PeerRegressor`, which document the parameters."""

    def __init__(
        self,
        peers: int = DEFAULT_PEER_COUNT,
        *,
        split: str = FederationOptions.split,
        strategy: str = FederationOptions.strategy,
        settings: Mapping[str, Any] | None = None,
        disclosure: str | None = None,
        epsilon: float | None = None,
        max_colluders: int = FederationOptions.colluders,
        encryption: str = FederationOptions.encryption,
        topology: str = FederationOptions.topology,
        random_state: int | np.random.RandomState | None = FederationOptions.seed,
    ) -> None:
        self.peers = peers
        self.split = split
        self.strategy = strategy
        self.settings = settings
        self.disclosure = disclosure
        self.epsilon = epsilon
        self.max_colluders = max_colluders
        self.encryption = encryption
        self.topology = topology
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags

    def save(self, folder: Path | str, peer: Any = None) -> None:
        """Save the shared model, in the format that `load` and the `peerfit` commands read.

        Parameters
        ----------
        folder : str or Path
            The output directory.
        peer : str or int, default=None
            A peer whose personalised (site) model is saved too. If None, the site model that
            `load` read is saved, if there is one.
        """
        check_is_fitted(self, "model_")
        site_model = self._loaded_site_model if peer is None else self._get_peer_model(peer)
        save_run(Path(folder), self.model_, self._parsers, site_model=site_model)

    @property
    def _is_private(self) -> bool:
        """Whether the parameters select differentially private training."""
        return self.strategy == "auto" and self.disclosure != "open"

    def _set_fitted_models(
        self, shared_model: Model, site_model: Model | None, parsers: Parsers
    ) -> None:
        """Set the fitted attributes from saved models, instead of by training."""
        self.model_ = shared_model
        self.site_models_ = {}
        self.feature_names_in_ = np.array(list(shared_model.schema.columns), object)
        self.n_features_in_ = len(self.feature_names_in_)
        self._loaded_site_model = site_model
        self._parsers = parsers
        self._should_match_columns_by_name = True

    def _validate_target(self, y: ArrayLike | None) -> np.ndarray:
        """Return `y` as an array of shape (n_samples,). Raise ValueError if it is None."""
        if y is None:
            class_name = type(self).__name__
            raise ValueError(f"{class_name} requires y to be passed, but the target y is None.")
        return convert_to_label_array(y)

    @contextmanager
    def _restore_state_on_error(self) -> Iterator[None]:
        """Restore all attributes if the block raises, so that a failed `fit` changes nothing."""
        previous_attributes = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = previous_attributes
            raise

    def _read_training_table(self, X: Any) -> Table:
        return convert_to_table(self, X, is_private=self._is_private)

    def _fit_federation(
        self,
        table: Table,
        y: np.ndarray,
        class_names: Sequence[str],
        peer: ArrayLike | None,
        are_classes_inferred: bool = False,
    ) -> None:
        """Train a simulated federation, and set the fitted attributes.

        Args:
            table: The features.
            y: Regression targets or indices into `class_names`, of shape (n_samples,). NaN marks
                an unlabelled row.
            class_names: The names of the classes. It is empty for regression.
            peer: The name of each row's peer, or None to partition the data automatically.
            are_classes_inferred: Whether `class_names` came from the private labels, which voids
                the privacy guarantee.
        """
        check_consistent_length(y, np.empty((table.row_count, 0)), peer)
        if np.isnan(y).all():
            raise ValueError("No row has a label: y contains only NaN, None or -1.")
        plan = self._build_plan(class_names)
        dataset = Dataset("X", table, make_target_column(y, class_names))
        partitions = self._partition_dataset(dataset, y, peer, plan)
        training = train_federation(
            plan,
            *build_federation(plan, partitions, self.topology),
            needs_site_models=peer is not None,
        )

        first_peer_result = training.results[0]
        is_protected = plan.is_protected_in_simulation and not are_classes_inferred
        self.model_ = training.model
        self.details_ = first_peer_result.details | {"protected": is_protected}
        self.n_exchanges_ = first_peer_result.exchange_count
        self._parsers = get_column_parsers(dataset)
        self._should_match_columns_by_name = False
        self._loaded_site_model = None
        self.site_models_ = {}
        if peer is not None:
            peer_names, _ = _encode_peer_names(peer)
            for name, partition, refitted_model in zip(
                peer_names, partitions, training.refitted_models, strict=False
            ):
                site_model = build_site_model(self.model_, partition, refitted_model)
                self.site_models_[str(name)] = site_model

        for note in first_peer_result.notes:
            emit_warning(note)
        _warn_if_unprotected(plan, are_classes_inferred)

    def _build_plan(self, class_names: Sequence[str]) -> Plan:
        """Return the validated training plan for the estimator's parameters and `class_names`."""
        seed = self.random_state
        if seed is not None and not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(SEED_UPPER_BOUND)
        plan_values = {
            "target": "target",
            "classes": class_names,
            "settings": dict(self.settings or {}),
            "colluders": self.max_colluders,
            "seed": None if seed is None else int(seed),
            "split": self.split,
            "strategy": self.strategy,
            "disclosure": self.disclosure,
            "epsilon": self.epsilon,
            "encryption": self.encryption,
        }
        return validate_values(Plan, plan_values)

    def _partition_dataset(
        self, dataset: Dataset, y: np.ndarray, peer: ArrayLike | None, plan: Plan
    ) -> list[Dataset]:
        """Return one partition of `dataset` per peer, by rows or by columns as `plan` specifies.

        `peer` names each row's peer. If it is None, the assignment is random. `y`, of shape
        (n_samples,), holds the encoded labels.
        """
        if not isinstance(self.peers, numbers.Integral) or self.peers < 1:
            raise ValueError(f"peers must be an integer of at least 1, not {self.peers!r}.")
        rng = np.random.default_rng(plan.public_seed)
        if plan.split == "columns":
            if peer is not None:
                raise ValueError('`peer` assigns rows to peers, so it requires split="rows".')
            peer_count = min(self.peers, len(dataset.features.columns))
            return partition_columns(dataset, peer_count, rng)
        if peer is not None:
            peer_names, peer_indices = _encode_peer_names(peer)
            return split_rows_by_peer(dataset, peer_indices, len(peer_names))

        peer_count = min(self.peers, dataset.row_count)
        if plan.is_protected_in_simulation:
            # With a shuffle, adding one row would move many other rows to different peers.
            peer_indices = assign_peers(dataset, peer_count, plan.public_seed)
        else:
            peer_indices = assign_rows_to_peers(y, peer_count, rng)
        return split_rows_by_peer(dataset, peer_indices, peer_count)

    def _get_peer_model(self, peer: Any) -> Model:
        """Return the personalised (site) model of the peer named `peer`.

        If `peer` is None, return the site model that `load` read, or else the shared `model_`.
        """
        if peer is None:
            return self._loaded_site_model or self.model_
        peer_name = str(peer)
        if peer_name not in self.site_models_:
            valid_names = format_names(list(self.site_models_))
            raise ValueError(
                f"There is no site model for {peer_name!r}. "
                f"The peers are: {valid_names or 'none, as `fit` was given no `peer`'}."
            )
        return self.site_models_[peer_name]

    def _predict_by_peer(
        self, X: Any, peer: Any, predict: Callable[[Model, Table], np.ndarray] = Model.predict
    ) -> np.ndarray:
        """Apply `predict` to the rows of `X`, each with the model that `peer` selects for it.

        `peer` is None, one name, or an array with a name for each row.
        """
        check_is_fitted(self, "model_")
        if self._should_match_columns_by_name:
            table = convert_to_table_by_name(X, self.model_.schema, self._parsers)
        else:
            table = convert_to_table(self, X, self.model_.schema, self._parsers)
        if np.ndim(peer) == 0:
            return predict(self._get_peer_model(peer), table)

        check_consistent_length(np.empty((table.row_count, 0)), peer)
        peer_names, peer_indices = _encode_peer_names(peer)
        predictions_by_peer = [
            predict(self._get_peer_model(name), table.take_rows(peer_indices == peer_index))
            for peer_index, name in enumerate(peer_names)
        ]
        # The concatenation is sorted by peer. The inverse permutation restores the order of `X`.
        order_by_peer = np.argsort(peer_indices, kind="stable")
        return np.concatenate(predictions_by_peer)[np.argsort(order_by_peer)]


def _encode_peer_names(peer: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct names in `peer`, as strings, and each row's index into them."""
    return np.unique(column_or_1d(peer).astype(str), return_inverse=True)


def _warn_if_unprotected(plan: Plan, are_classes_inferred: bool) -> None:
    """Warn if `plan` is differentially private, but a seed or inferred classes void that."""
    if not plan.is_private:
        return
    if not plan.is_protected_in_simulation:
        emit_warning(format_seeded_run_warning("random_state"))
    elif are_classes_inferred:
        emit_warning(
            "This model is not protected, as its classes were read from y. For a privacy "
            "guarantee, pass the public list of classes to fit as `classes`."
        )
