"""Joint prediction on a column split: each peer evaluates its own model shard on its own rows."""

from dataclasses import dataclass

import numpy as np

from ...communication.collectives import all_gather
from ...core.errors import InputError, Outcome, RunFailed
from ...core.serialisation import STRING_DTYPE, Serialisable
from ...datasets.dataset import Dataset
from ...models.model import Model
from ...models.vertical import (
    FeaturePartyScorer,
    LabelOwnerShard,
    ModelShard,
    ScoresByParty,
    ShardRole,
)
from ..peer import Peer
from .alignment import Alignment, align_rows, require_matches
from .score_exchange import gather_party_scores, sum_partial_scores

# The number of unmatched IDs that a note lists.
MAX_LISTED_IDS = 5
PARTY_NAME_SEPARATOR = "; "


@dataclass(frozen=True)
class Predictions(Serialisable, tag="predictions"):
    """The predictions for the label owner's rows. At any other peer, the arrays are empty.

    Attributes:
        ids: Each row's ID, `(row_count,)`.
        values: The output of `Model.predict`, with NaN in the rows outside `matched_mask`.
        matched_mask: The rows that have a prediction, `(row_count,)`. Under `auto`, all do.
        notes: Messages for the local user.
        feature_party_names: Under `auto`, the names of the guests that contributed to each row,
            joined by semicolons. Otherwise None.
    """

    ids: np.ndarray
    values: np.ndarray
    matched_mask: np.ndarray
    notes: tuple[str, ...]
    feature_party_names: list[str] | None = None

    @staticmethod
    def from_matched_rows(
        ids: np.ndarray, row_indices: np.ndarray, values: np.ndarray
    ) -> Predictions:
        """Return predictions for all `ids`, given the `values` of the rows that all peers have.

        `values[i]` is the prediction for `ids[row_indices[i]]`. Every other row gets NaN, and a
        note gives the number of such rows and their first `MAX_LISTED_IDS` IDs.
        """
        all_values = np.full((len(ids), *values.shape[1:]), np.nan)
        all_values[row_indices] = values
        matched_mask = np.zeros(len(ids), bool)
        matched_mask[row_indices] = True
        unmatched_ids = ids[~matched_mask]
        if len(unmatched_ids) == 0:
            return Predictions(ids, all_values, matched_mask, ())
        listed_ids = ", ".join(map(repr, unmatched_ids[:MAX_LISTED_IDS].tolist()))
        ending = ", ..." if len(unmatched_ids) > MAX_LISTED_IDS else "."
        note = (
            f"No prediction for {len(unmatched_ids):,} of {len(ids):,} rows, whose ID is blank or "
            f"is missing at some peer: {listed_ids}{ending}"
        )
        return Predictions(ids, all_values, matched_mask, (note,))

    @staticmethod
    def from_party_scores(
        model: Model, data: Dataset, scores_by_party: ScoresByParty
    ) -> Predictions:
        """Return the predictions of an `auto` model for every row of the label owner.

        Args:
            model: A model whose predictor is a `LabelOwnerShard`.
            data: The label owner's rows.
            scores_by_party: The guests' scores for those rows. A guest may be absent.
        """
        shard = model.predictor
        assert isinstance(shard, LabelOwnerShard)
        row_count = data.row_count
        party_names = np.full(row_count, "", STRING_DTYPE)
        notes = []
        for peer_index, party in shard.feature_parties.items():
            scored_mask = np.zeros(row_count, bool)
            if peer_index in scores_by_party:
                scored_mask = ~np.isnan(scores_by_party[peer_index][:, 0])
            party_names[scored_mask] += PARTY_NAME_SEPARATOR + party.name
            if not scored_mask.all():
                notes.append(
                    f"{party.name} contributed to {scored_mask.sum():,} of {row_count:,} rows."
                )
        return Predictions(
            ids=np.full(row_count, "", STRING_DTYPE) if data.ids is None else data.ids,
            values=model.predict(shard.append_party_scores(data.features, scores_by_party)),
            matched_mask=np.ones(row_count, bool),
            notes=tuple(notes),
            feature_party_names=[
                names.removeprefix(PARTY_NAME_SEPARATOR) for names in party_names.tolist()
            ],
        )


async def predict_jointly(peer: Peer, model: Model) -> Predictions:
    """Predict the label owner's rows. All peers call this together, each with its own `model`.

    Only the label owner receives predictions. Any other `peer` gets a note with its match count.

    Raises:
        InputError: If `model` is not this peer's shard, or the data lacks one of its columns.
        RunFailed: If the peers' shards are from different training runs.
    """
    shard = model.predictor
    if not isinstance(shard, ModelShard) or shard.peer_index != peer.links.peer_index:
        raise InputError("That is not this peer's part of a column split's model.")
    for name in model.schema.columns:
        if name not in peer.data.features:
            raise InputError(f"{peer.data.source} lacks the column {name!r}.")
    await _require_same_training_run(peer, shard)

    if await _select_party_score_protocol(peer, shard):
        # Only an `auto` shard can combine the guests' scores, so no other may claim the labels.
        is_label_owner = isinstance(shard, LabelOwnerShard)
        alignment = await align_rows(peer, is_label_owner, require_all_peers=False)
        predictions = await _predict_from_party_scores(peer, alignment, model, shard)
    else:
        is_label_owner = shard.role is ShardRole.LABEL_OWNER
        alignment = await align_rows(peer, is_label_owner, require_all_peers=True)
        predictions = await _predict_by_secure_sum(peer, alignment, model, shard)
    if predictions is None:
        return _make_empty_predictions(peer, alignment)
    return predictions


async def _require_same_training_run(peer: Peer, shard: ModelShard) -> None:
    """Raise `RunFailed` unless all shards have the same run ID. A dealer's ID may be empty."""
    names = peer.links.topology.peer_names
    run_ids = await all_gather(peer.links, "models", shard.run_id, bytes)
    for name, run_id in zip(names, run_ids, strict=True):
        if run_id not in (run_ids[0], b""):
            raise RunFailed(
                f"The models of {names[0]} and {name} are from different training runs. "
                "Give `predict` the model directories of one run.",
                Outcome.MISMATCH,
            )


async def _select_party_score_protocol(peer: Peer, shard: ModelShard) -> bool:
    """Return True if guests send separate scores, as in `auto`, and False for a secure sum."""
    # Only the label owner announces its shard's type. A guest's type would reveal whether it had a
    # labelled match in training.
    announcements = await all_gather(peer.links, "kinds", isinstance(shard, LabelOwnerShard), bool)
    if shard.feature_map is None:
        return any(announcements)
    # A shard with a feature map runs only its own protocol, whatever the other peers announce.
    return isinstance(shard.feature_map, FeaturePartyScorer)


async def _predict_from_party_scores(
    peer: Peer, alignment: Alignment, model: Model, shard: ModelShard
) -> Predictions | None:
    """Return the predictions of an `auto` model at the label owner, and None elsewhere."""
    scorer = shard.feature_map
    if isinstance(scorer, FeaturePartyScorer) and scorer.label_owner_index != alignment.label_owner:
        owner_name = peer.links.topology.peer_names[scorer.label_owner_index]
        raise RunFailed(
            f"This part of the model sends its scores only to {owner_name}, the label owner of "
            "its training run.",
            Outcome.MISMATCH,
        )
    feature_parties = shard.feature_parties if isinstance(shard, LabelOwnerShard) else ()
    scores_by_party = await gather_party_scores(
        peer,
        alignment,
        alignment.shared_rows_by_party,
        feature_parties,
        scorer,
        len(model.schema.classes),
    )
    if shard.peer_index != alignment.label_owner:
        return None
    return Predictions.from_party_scores(model, peer.data, scores_by_party)


async def _predict_by_secure_sum(
    peer: Peer, alignment: Alignment, model: Model, shard: ModelShard
) -> Predictions | None:
    """Predict the rows whose IDs all peers have. Only the label owner's result is not None."""
    require_matches(peer, alignment)
    output_count = len(model.schema.classes) or 1
    partial_score_sum = await sum_partial_scores(peer, alignment, shard, output_count)
    if shard.role is not ShardRole.LABEL_OWNER:
        return None
    assert shard.head is not None
    assert peer.data.ids is not None
    scores = shard.head.compute_scores(partial_score_sum)
    values = shard.compute_probabilities(scores) if model.schema.classes else scores[:, 0]
    return Predictions.from_matched_rows(peer.data.ids, alignment.common_row_indices, values)


def _make_empty_predictions(peer: Peer, alignment: Alignment) -> Predictions:
    """Return the result of a peer other than the label owner: a note with its match count."""
    match_count = len(alignment.common_row_indices)
    unmatched_count = peer.data.row_count - match_count
    owner_name = peer.links.topology.peer_names[alignment.label_owner]
    note = f"{match_count:,} IDs matched, and {owner_name} has the results."
    if unmatched_count:
        note += f" Rows of {peer.data.source} that did not match: {unmatched_count:,}."
    return Predictions(np.array([], STRING_DTYPE), np.zeros(0), np.zeros(0, bool), (note,))
