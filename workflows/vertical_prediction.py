"""Joint prediction at a real peer of a column split (`peer --predict`)."""

import json
from dataclasses import replace
from pathlib import Path

from ..core.errors import InputError
from ..core.files import require_writable
from ..core.options import SiteOptions
from ..models.model import MODEL_FILE_NAME, Model
from ..models.vertical import ModelShard, ShardRole
from ..peers.consent import (
    EXACT_SCORES_WARNING,
    check_score_cap,
    make_id_limit_check,
    needs_consent,
    require_consent,
    require_score_consent,
    resolve_max_ids,
)
from ..peers.site import Site
from ..privacy.dp.ledger import lock_ledger, read_ledger
from ..strategies.columns.prediction import Predictions, predict_jointly
from ..strategies.peer import Peer, ProgressCallback
from ..strategies.plan import Plan
from .run_directory import RESULT_FILE_NAME, OutputOpener
from .site_data import log_id_limit, read_site_dataset

# The name of the output file if `out` is a directory.
PREDICTIONS_FILE_NAME = "predictions.csv"
DEALER_NOT_REQUIRED_MESSAGE = (
    "Prediction needs no dealer. The other peers can go ahead without this one."
)


def run_joint_prediction(
    site: Site, options: SiteOptions, progress: ProgressCallback, open_output: OutputOpener
) -> None:
    """Predict the rows of `options.data` with the other peers. Only the label owner gets results.

    Args:
        site: This peer.
        options: Its model directory (`predict`), data file, output path and ID limit.
        progress: Receives progress updates.
        open_output: Opens the file for the predictions.
    """
    plan = site.federation.plan
    model_path = options.predict or Path()
    if plan.split != "columns":
        raise InputError("A row split's model needs no other peer. Use `peerfit predict`.")
    if site.is_dealer and not (model_path.is_file() or (model_path / MODEL_FILE_NAME).exists()):
        site.log_message(DEALER_NOT_REQUIRED_MESSAGE)
        return
    require_consent(plan, site.consents)
    model = Model.load(model_path)
    shard = model.predictor
    if not isinstance(shard, ModelShard):
        raise InputError("That is not this peer's part of a column split's model.")
    if shard.role is ShardRole.DEALER:
        site.log_message(DEALER_NOT_REQUIRED_MESSAGE)
        return

    is_non_private = _has_non_private_scores(plan, shard)
    if is_non_private:
        require_score_consent(site.consents)
        check_score_cap(read_ledger(site.identity_directory))
        if plan.is_private and not shard.has_quantised_scores:
            site.log_message(f"Warning: there are no bands in this run, as {EXACT_SCORES_WARNING}.")
    # Only format version 1 models need the dealer (the helper peer with no data) to predict. Its
    # own shard always has `needs_dealer` false, hence the check of `site.is_dealer`.
    if not site.is_dealer and not shard.needs_dealer:
        site = site.exclude_dealer()
    output_path = _resolve_output_path(options)
    dataset = read_site_dataset(site, options.data, model.schema, options)
    # The label owner may predict a few rows against another peer's full table, so the owner's row
    # count would give too low a default for `max_ids`.
    is_label_owner = shard.role is ShardRole.LABEL_OWNER
    min_default = _load_training_id_limit(model_path) if is_label_owner else 0
    max_ids = resolve_max_ids(options.max_ids, dataset.row_count, min_default)
    log_id_limit(site, max_ids)

    with lock_ledger(site.identity_directory) as ledger:

        async def record_and_predict(peer: Peer) -> Predictions:
            if is_non_private:
                ledger.record_non_private_run(site.federation.fingerprint)
            peer = replace(peer, check_owner_id_count=make_id_limit_check(max_ids, ledger))
            return await predict_jointly(peer, model)

        predictions = site.run_protocol(dataset, record_and_predict, "predict", progress)
    if len(predictions.ids):
        _write_joint_predictions(site, model, predictions, output_path, open_output)
    for note in predictions.notes:
        site.log_message(note)


def _has_non_private_scores(plan: Plan, shard: ModelShard) -> bool:
    """Return whether the peer with `shard` would send exact or unencrypted scores under `plan`.

    Only a guest (a peer with features but no labels) sends scores, to the label owner.
    """
    # A version 1 dealer, and a guest with no labelled match in training, have no feature map.
    if shard.role is not ShardRole.FEATURE_PARTY or shard.feature_map is None:
        return False
    return not shard.has_quantised_scores or needs_consent(plan)


def _resolve_output_path(options: SiteOptions) -> Path | None:
    """Return the writable CSV path that `options.out` denotes, or None for stdout."""
    path = options.out
    if path is None:
        return None
    if path.suffix.lower() != ".csv":
        path /= PREDICTIONS_FILE_NAME
    if options.data and path.exists() and path.samefile(options.data):
        raise InputError(f"{path} is the input. Give `out` another name.")
    require_writable(path.parent)
    return path


def _load_training_id_limit(model_path: Path) -> int:
    """Return the `max_ids` of the training run, or 0 if its `result.json` cannot be read."""
    path = (model_path.parent if model_path.is_file() else model_path) / RESULT_FILE_NAME
    try:
        return int(json.loads(path.read_bytes())["max_ids"])
    except OSError, ValueError, LookupError, TypeError:
        return 0


def _write_joint_predictions(
    site: Site,
    model: Model,
    predictions: Predictions,
    output_path: Path | None,
    open_output: OutputOpener,
) -> None:
    from ..reporting.prediction_csv import write_predictions

    with open_output(output_path, []) as file:
        write_predictions(
            file,
            model.schema,
            predictions.ids,
            predictions.values,
            feature_party_names=predictions.feature_party_names,
        )
    destination = f", in {output_path}" if output_path else ""
    site.log_message(f"Predicted {predictions.matched_mask.sum():,} rows{destination}.")
