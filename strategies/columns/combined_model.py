"""The model of a simulated column split: all peers' shards in one process, with no protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...core.errors import InputError
from ...datasets.dataset import Dataset
from ...datasets.joining import (
    RowAlignment,
    deduplicate_column_names,
    map_ids_to_rows,
    rename_columns,
)
from ...datasets.table import Table
from ...models.model import Model
from ...models.vertical import (
    LabelOwnerShard,
    LocalFeatureMap,
    ModelShard,
    QuantisedVerticalModel,
    VerticalModel,
)
from .alignment import make_blank_id_notes
from .prediction import Predictions


def combine_model_shards(models: Sequence[Model], partitions: Sequence[Dataset]) -> Model:
    """Return one model whose input is a table with the columns of `join_on_id(partitions)`.

    `models` are the peers' trained models, and `partitions` their training data, in peer order.
    """
    joined_names_by_peer = deduplicate_column_names(
        [[column.name for column in partition.features.columns] for partition in partitions]
    )
    shards = []
    column_name_maps = []
    column_types = {}
    # A dealer that was added to the federation has a model, but no partition.
    for model, joined_names in zip(models, joined_names_by_peer, strict=False):
        shard = model.predictor
        assert isinstance(shard, ModelShard)
        if shard.feature_map is None and not shard.is_complete:
            continue
        local_columns = model.schema.columns
        shards.append(shard)
        column_name_maps.append({joined_names[name]: name for name in local_columns})
        column_types |= {joined_names[name]: local_columns[name] for name in local_columns}
    is_auto = any(isinstance(shard, LabelOwnerShard) for shard in shards)
    model_class = QuantisedVerticalModel if is_auto else VerticalModel
    schema = replace(models[0].schema, columns=column_types)
    return Model(schema, model_class(tuple(shards), tuple(column_name_maps)))


def predict_from_files(model: Model, datasets: Sequence[Dataset]) -> Predictions:
    """Return the predictions of `model`, a result of `combine_model_shards`.

    `datasets` has one file's rows for each peer, in any order.

    Raises:
        InputError: If a required peer's columns are in none of `datasets`, or if the model needs
            IDs that all of them have, and there is none.
    """
    predictor = model.predictor
    assert isinstance(predictor, VerticalModel)
    file_index_by_peer = _match_files_to_peers(predictor, datasets)
    if not isinstance(predictor, QuantisedVerticalModel):
        return _predict_common_rows(model, predictor, datasets, file_index_by_peer)

    owner_shard = predictor.label_owner_shard
    owner_dataset = datasets[file_index_by_peer.get(owner_shard.peer_index, 0)]
    scores_by_party = {}
    for shard in predictor.shards:
        if shard.feature_map is not None and shard.peer_index in file_index_by_peer:
            guest_dataset = datasets[file_index_by_peer[shard.peer_index]]
            scores_by_party[shard.peer_index] = _compute_party_scores(
                shard.feature_map, guest_dataset, owner_dataset
            )
    owner_model = replace(model, predictor=owner_shard)
    return Predictions.from_party_scores(owner_model, owner_dataset, scores_by_party)


def _predict_common_rows(
    model: Model,
    predictor: VerticalModel,
    datasets: Sequence[Dataset],
    file_index_by_peer: Mapping[int, int],
) -> Predictions:
    """Return predictions for the IDs that all `datasets` have. `predictor` is that of `model`."""
    row_alignment = RowAlignment.from_datasets(datasets)
    matched_rows = np.flatnonzero(row_alignment.matched_mask)
    if len(matched_rows) == 0:
        raise InputError("The files have no ID in common. Check how each writes its IDs.")
    columns = []
    for shard, name_map in zip(predictor.shards, predictor.column_name_maps, strict=True):
        file_index = file_index_by_peer.get(shard.peer_index, 0)
        joined_names = {local_name: joined_name for joined_name, local_name in name_map.items()}
        table = rename_columns(datasets[file_index].features, joined_names)
        columns += table.take_rows(row_alignment.row_indices[file_index, matched_rows]).columns
    values = model.predict(Table(tuple(columns), len(matched_rows)))
    predictions = Predictions.from_matched_rows(row_alignment.ids, matched_rows, values)

    # The first file's blank IDs are already reported, as rows with no prediction.
    notes = predictions.notes
    for dataset in datasets[1:]:
        notes += make_blank_id_notes(dataset.source, int(np.sum(dataset.ids == "")))
    return replace(predictions, notes=notes)


def _compute_party_scores(
    scorer: LocalFeatureMap, guest_dataset: Dataset, owner_dataset: Dataset
) -> np.ndarray:
    """Return a guest's scores for each of the label owner's rows, with NaN for an unmatched ID."""
    assert owner_dataset.ids is not None
    row_index_by_id = map_ids_to_rows(guest_dataset)
    scores = scorer(guest_dataset.features)
    # The index -1 selects the appended row of NaN.
    scores = np.vstack([scores, np.full(scores.shape[1], np.nan)])
    return scores[[row_index_by_id.get(row_id, -1) for row_id in owner_dataset.ids.tolist()]]


def _match_files_to_peers(predictor: VerticalModel, datasets: Sequence[Dataset]) -> dict[int, int]:
    """Map each peer's index to the index of a distinct dataset that has all of its columns.

    Peers with more columns are matched first, and ties follow the order of `datasets`. Under the
    `auto` strategy, a peer without labels may have no dataset. That is an error only if a dataset
    remains unassigned, because it was probably intended for that peer.
    """
    column_names_by_peer = {
        shard.peer_index: list(name_map.values())
        for shard, name_map in zip(predictor.shards, predictor.column_name_maps, strict=True)
    }
    file_index_by_peer = {}
    missing_column_by_peer = {}
    unassigned_files = list(range(len(datasets)))
    for peer_index, names in sorted(column_names_by_peer.items(), key=lambda item: -len(item[1])):
        missing_names_by_file = {
            file_index: [name for name in names if name not in datasets[file_index].features]
            for file_index in unassigned_files
        }
        best_file, missing_names = min(
            missing_names_by_file.items(), key=lambda item: len(item[1]), default=(None, names)
        )
        if missing_names:
            missing_column_by_peer[peer_index] = missing_names[0]
        elif best_file is not None:
            file_index_by_peer[peer_index] = best_file
            unassigned_files.remove(best_file)
    if not missing_column_by_peer:
        return file_index_by_peer

    label_owner = predictor.label_owner_shard.peer_index
    allows_absent_guests = isinstance(predictor, QuantisedVerticalModel) and not unassigned_files
    if allows_absent_guests and label_owner not in missing_column_by_peer:
        return file_index_by_peer
    name = missing_column_by_peer.get(label_owner) or next(iter(missing_column_by_peer.values()))
    raise InputError(
        f"No file has all the columns of one of the peers: {name!r} is missing. "
        "Give one file for each peer, or one file with all the columns."
    )
