"""Models of a column split (vertical federated learning), in which each peer stores one shard.

The label owner holds the labels. A feature party (a guest, in user-facing text) holds only feature
columns. A dealer holds no data.

VDSSL and version 1 of `auto` sum partial scores under an `OutputHead`. In the current `auto`, each
feature party has a `FeaturePartyScorer`, whose scores are input columns of a `LabelOwnerShard`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import ClassVar, override

import numpy as np

from ..core.errors import InputError
from ..core.serialisation import Serialisable
from ..datasets.joining import rename_columns
from ..datasets.table import Table, make_numeric_table
from .attribution import Attributions, rescale_attributions
from .encoders import FeatureEncoder, StandardEncoding
from .ensemble import StagedEnsemble
from .families import Family
from .feature_maps import FeatureMap
from .model import Predictor
from .network import PREDICTION_BATCH_SIZE, HiddenLayer
from .numerics import compute_softmax, compute_squared_distances

# Maps a feature party's peer index to its scores for the label owner's rows, with shape
# (row_count, score_width). A row is NaN if the feature party does not have its ID.
type ScoresByParty = Mapping[int, np.ndarray]


class ShardRole(Enum):
    """The role in a column split of the peer that holds a `ModelShard`."""

    LABEL_OWNER = auto()
    FEATURE_PARTY = auto()
    DEALER = auto()


class LocalFeatureMap(Serialisable, ABC):
    """A function of one peer's columns, which that peer evaluates locally."""

    # Whether the output is multiplied securely by the label owner's weights, which needs a dealer.
    needs_dealer: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, table: Table) -> np.ndarray:
        """Return the features or scores of `table`, row-major: (row_count, width)."""


@dataclass(frozen=True)
class PartialScores(LocalFeatureMap, tag="partial-scores"):
    """Peer i's additive term H_i w_i of the scores of a VDSSL (vertical RVFL) model.

    H_i is the output of `hidden_layer` on the peer's encoded columns, and w_i is `weights`,
    (node_count, output_count).
    """

    encoding: StandardEncoding
    hidden_layer: HiddenLayer = field(metadata={"stored_name": "hidden"})
    weights: np.ndarray

    @override
    def __call__(self, table: Table) -> np.ndarray:
        return self.hidden_layer(self.encoding(table)) @ self.weights


@dataclass(frozen=True)
class OutputHead(Serialisable, tag="head"):
    """The output layer, which only the label owner stores.

    Attributes:
        weights: Maps a peer index to that peer's weights, (feature_count, output_count). None if
            the peers' feature maps already output partial scores.
        intercept: Added to the scaled sum of partial scores, (output_count,).
        scale: Multiplies the sum of partial scores.
        smoothing_weight: The probability mass that is distributed uniformly over the classes.
    """

    weights: dict[int, np.ndarray] | None
    intercept: np.ndarray = field(metadata={"stored_name": "offset"})
    scale: float = 1.0
    smoothing_weight: float = field(default=0.0, metadata={"stored_name": "doubt"})

    def apply_weights(self, peer_index: int, features: np.ndarray) -> np.ndarray:
        """Map the `features` of peer `peer_index` to partial scores, (row_count, output_count)."""
        return features if self.weights is None else features @ self.weights[peer_index]

    def compute_scores(self, partial_score_sum: np.ndarray) -> np.ndarray:
        """Map `partial_score_sum` over all peers, (row_count, output_count), to final scores."""
        return self.intercept + self.scale * partial_score_sum


@dataclass(frozen=True)
class ModelShard(Predictor, tag="share"):
    """One peer's part of a column split's model.

    Attributes:
        peer_index: The peer that holds the shard.
        run_id: Identical in all shards of one training run. Empty for a dealer.
        feature_map: The function of this peer's columns, or None if it contributes none.
        head: The output layer. None except at the label owner.
        is_complete: Whether the shard can predict without other peers.
    """

    peer_index: int = field(metadata={"stored_name": "peer"})
    run_id: bytes = field(metadata={"stored_name": "run"})
    feature_map: LocalFeatureMap | None = field(metadata={"stored_name": "features"})
    head: OutputHead | None
    is_complete: bool = field(metadata={"stored_name": "complete"})

    @property
    def role(self) -> ShardRole:
        """The role of the peer that holds this shard.

        A version 1 dealer, which takes part in joint prediction, has a `run_id`. Its shard is
        indistinguishable from that of a feature party with no `feature_map`, and has that role.
        """
        if self.head is not None:
            return ShardRole.LABEL_OWNER
        return ShardRole.FEATURE_PARTY if self.run_id else ShardRole.DEALER

    @property
    def needs_dealer(self) -> bool:
        """Whether joint prediction needs the dealer, a helper peer that holds no data.

        Only the models that `auto` saved in format version 1 do.
        """
        return self.feature_map is not None and self.feature_map.needs_dealer

    @property
    def has_quantised_scores(self) -> bool:
        """Whether the shard outputs codebook entries instead of exact scores."""
        scorer = self.feature_map
        return isinstance(scorer, FeaturePartyScorer) and scorer.codebook is not None

    @override
    def require_standalone(self) -> None:
        if not self.is_complete:
            raise InputError(
                "This is one peer's part of a model that needs the other peers' columns too. "
                "Have every peer run `peerfit peer` with `predict` and its own model directory."
            )

    @override
    def predict_scores(self, table: Table) -> np.ndarray:
        self.require_standalone()
        assert self.head
        return self.head.compute_scores(self.compute_partial_scores(table, self.head))

    def compute_partial_scores(self, table: Table, head: OutputHead) -> np.ndarray:
        """Return this peer's partial scores for `table` under `head`, (row_count, output_count)."""
        assert self.feature_map
        batch_scores = [
            head.apply_weights(self.peer_index, self.feature_map(batch))
            for batch in table.iter_batches(PREDICTION_BATCH_SIZE)
        ]
        return np.vstack(batch_scores)

    @override
    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        assert self.head
        smoothing_weight = self.head.smoothing_weight
        probabilities = super().compute_probabilities(scores)
        return (1 - smoothing_weight) * probabilities + smoothing_weight / scores.shape[1]


@dataclass(frozen=True)
class VerticalModel(Predictor, tag="combined"):
    """All the `shards` of a simulated federation. Its input table has every peer's columns.

    For each shard, `column_name_maps` maps the names in that table to the peer's local names.
    """

    shards: tuple[ModelShard, ...] = field(metadata={"stored_name": "shares"})
    column_name_maps: tuple[dict[str, str], ...] = field(metadata={"stored_name": "names"})

    @property
    def label_owner_shard(self) -> ModelShard:
        """The shard of the peer that holds the labels."""
        return next(shard for shard in self.shards if shard.role is ShardRole.LABEL_OWNER)

    @override
    def predict_scores(self, table: Table) -> np.ndarray:
        head = self.label_owner_shard.head
        assert head
        partial_scores = [
            shard.compute_partial_scores(rename_columns(table, name_map), head)
            for shard, name_map in zip(self.shards, self.column_name_maps, strict=True)
        ]
        return head.compute_scores(np.sum(partial_scores, axis=0))

    @override
    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        return self.label_owner_shard.compute_probabilities(scores)


def find_nearest_centroids(scores: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the indices, (row_count,), of the centroid nearest to each row of `scores`.

    `scores` has shape (row_count, score_width), and `centroids` (centroid_count, score_width).
    """
    return compute_squared_distances(scores, centroids).argmin(1)


@dataclass(frozen=True)
class FeaturePartyScorer(LocalFeatureMap, tag="guest scores"):
    """A feature party's linear model, whose quantised scores are all it releases in prediction.

    Attributes:
        label_owner_index: The only peer that may receive the scores.
        encoder: Encodes the feature party's columns.
        feature_maps: The fixed feature maps.
        weights: For each feature map, an array with shape (feature_count, score_width).
        intercept: Shape (score_width,).
        codebook: Centroids, (centroid_count, score_width). Each row's scores are replaced by the
            nearest. If None, as in a run without differential privacy, the scores are exact.
    """

    label_owner_index: int = field(metadata={"stored_name": "owner"})
    encoder: FeatureEncoder = field(metadata={"stored_name": "coding"})
    feature_maps: Sequence[FeatureMap] = field(metadata={"stored_name": "nodes"})
    weights: Sequence[np.ndarray]
    intercept: np.ndarray = field(metadata={"stored_name": "offset"})
    codebook: np.ndarray | None = field(metadata={"stored_name": "centres"})

    @override
    def __call__(self, table: Table) -> np.ndarray:
        batches = table.iter_batches(PREDICTION_BATCH_SIZE)
        scores = np.vstack([self._compute_exact_scores(batch) for batch in batches])
        if self.codebook is None:
            return scores
        return self.codebook[find_nearest_centroids(scores, self.codebook)]

    def _compute_exact_scores(self, table: Table) -> np.ndarray:
        inputs = self.encoder(table)
        return self.intercept + sum(
            feature_map(inputs).T @ weights
            for feature_map, weights in zip(self.feature_maps, self.weights, strict=True)
        )


@dataclass(frozen=True)
class FeaturePartyInfo(Serialisable, tag="guest"):
    """What the label owner stores about one feature party.

    Attributes:
        name: The feature party's peer name.
        score_columns: The column names of its scores in the label owner's table.
        imputation_weights: Linear weights that impute its missing scores from the label owner's
            local scores and a constant 1, (local_score_count + 1, score_width).
    """

    name: str
    score_columns: tuple[str, ...] = field(metadata={"stored_name": "columns"})
    imputation_weights: np.ndarray = field(metadata={"stored_name": "guess"})


@dataclass(frozen=True)
class LinearInitialPredictor(Predictor, tag="hunch"):
    """A linear model of the feature parties' scores, used as a `StagedEnsemble.base_model`.

    The label owner's ensemble adds its terms to this model's raw scores. `weights`,
    (len(`score_columns`), output_count), give raw scores under the link of `family`. A missing
    score counts as 0.
    """

    family: Family
    score_columns: tuple[str, ...] = field(metadata={"stored_name": "columns"})
    weights: np.ndarray

    @override
    def predict_scores(self, table: Table) -> np.ndarray:
        party_scores = np.nan_to_num(table.to_numeric_matrix(self.score_columns))
        return self.family.apply_inverse_link(party_scores @ self.weights)

    @override
    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        return compute_softmax(scores)


@dataclass(frozen=True)
class LabelOwnerShard(ModelShard, tag="owner share"):
    """The label owner's shard under `auto`. Its `feature_map` and `head` are None.

    Attributes:
        local_model: Predicts from the label owner's columns. It alone scores a row that has no
            scores from any feature party.
        federated_model: Predicts from the label owner's columns and the feature parties' scores.
        shrinkage_weight: The weight (0 to 1) of `federated_model` against `local_model`, in rows
            that have scores from a feature party.
        feature_parties: Maps each feature party's peer index to its description.
    """

    local_model: StagedEnsemble = field(metadata={"stored_name": "alone"})
    federated_model: StagedEnsemble = field(metadata={"stored_name": "together"})
    shrinkage_weight: float = field(metadata={"stored_name": "trust"})
    feature_parties: dict[int, FeaturePartyInfo] = field(metadata={"stored_name": "guests"})

    @property
    @override
    def role(self) -> ShardRole:
        return ShardRole.LABEL_OWNER

    def append_party_scores(self, table: Table, scores_by_party: ScoresByParty) -> Table:
        """Return the label owner's columns of `table`, followed by `scores_by_party` as columns.

        The columns of a feature party that is absent from `scores_by_party` are all missing.
        """
        columns = table.select_columns(self.local_model.encoder.column_names).columns
        for peer_index, party in self.feature_parties.items():
            scores = scores_by_party.get(peer_index)
            if scores is None:
                scores = np.full((table.row_count, len(party.score_columns)), np.nan)
            columns += make_numeric_table(scores, party.score_columns).columns
        return Table(columns, table.row_count)

    def impute_party_scores(self, table: Table, local_scores: np.ndarray) -> Table:
        """Return `table` with missing feature party scores imputed from `local_scores`.

        `local_scores`, (row_count, score_count), are those of `local_model`. Imputation is needed
        because `federated_model` may rely on a feature party's scores for information that the
        label owner's columns also contain.
        """
        design_matrix = np.column_stack([local_scores, np.ones(table.row_count)])
        scores_by_party = {}
        for peer_index, party in self.feature_parties.items():
            scores = table.to_numeric_matrix(party.score_columns)
            imputed_scores = design_matrix @ party.imputation_weights
            scores_by_party[peer_index] = np.where(np.isnan(scores), imputed_scores, scores)
        return self.append_party_scores(table, scores_by_party)

    def has_party_scores(self, table: Table) -> np.ndarray:
        """Return a mask, (row_count,), of the rows of `table` with any feature party's scores."""
        first_columns = [party.score_columns[0] for party in self.feature_parties.values()]
        present_columns = [name for name in first_columns if name in table]
        return np.isfinite(table.to_numeric_matrix(present_columns)).sum(axis=1) > 0

    @override
    def predict_scores(self, table: Table) -> np.ndarray:
        joint_mask = self.has_party_scores(table)
        scores = self.local_model.predict_scores(table)
        if joint_mask.any():
            local_scores = scores[joint_mask]
            joint_table = self.impute_party_scores(table.take_rows(joint_mask), local_scores)
            federated_scores = self.federated_model.predict_scores(joint_table)
            scores[joint_mask] += self.shrinkage_weight * (federated_scores - local_scores)
        return scores

    @override
    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        return self.local_model.compute_probabilities(scores)

    @override
    def predict_interval(self, scores: np.ndarray, level: float) -> np.ndarray | None:
        return self.local_model.predict_interval(scores, level)

    @override
    def compute_attributions(self, table: Table) -> Attributions:
        if not self.has_party_scores(table).any():
            return self.local_model.compute_attributions(table)
        imputed_table = self.impute_party_scores(table, self.local_model.predict_scores(table))
        baseline, attribution_by_name = self.federated_model.compute_attributions(imputed_table)
        attributions = rescale_attributions(
            np.array(list(attribution_by_name.values())), self.predict_scores(table) - baseline
        )
        return baseline, dict(zip(attribution_by_name, attributions, strict=True))

    @override
    def compute_embedding(self, table: Table) -> np.ndarray:
        return self.local_model.compute_embedding(table)

    @override
    def find_unknown_categories(self, table: Table) -> dict[str, np.ndarray]:
        return self.local_model.find_unknown_categories(table)


@dataclass(frozen=True)
class QuantisedVerticalModel(VerticalModel, tag="combined bands"):
    """A vertical model from a simulation of the `auto` strategy, with every peer's submodel.

    Its input table has every peer's columns, so every feature party scores every row.
    """

    @property
    @override
    def label_owner_shard(self) -> LabelOwnerShard:
        return next(shard for shard in self.shards if isinstance(shard, LabelOwnerShard))

    def split_party_inputs(self, table: Table) -> tuple[Table, ScoresByParty]:
        """Return the label owner's columns of `table`, and each feature party's scores for it."""
        local_tables = {}
        scores_by_party = {}
        for shard, name_map in zip(self.shards, self.column_name_maps, strict=True):
            local_table = rename_columns(table, name_map)
            local_tables[shard.peer_index] = local_table
            if shard.feature_map is not None:
                scores_by_party[shard.peer_index] = shard.feature_map(local_table)
        return local_tables[self.label_owner_shard.peer_index], scores_by_party

    @override
    def predict_scores(self, table: Table) -> np.ndarray:
        shard = self.label_owner_shard
        local_table, scores_by_party = self.split_party_inputs(table)
        return shard.predict_scores(shard.append_party_scores(local_table, scores_by_party))

    @override
    def predict_interval(self, scores: np.ndarray, level: float) -> np.ndarray | None:
        return self.label_owner_shard.federated_model.predict_interval(scores, level)
