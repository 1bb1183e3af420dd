"""The training protocol of `auto` on a column split.

1. The peers match their IDs.
2. The label owner computes residuals, and each guest fits an encoder to its own columns.
3. Each guest fits a score to the residuals, from up to three noisy secure products.
4. Each guest sends its scores for the requested rows to the label owner only. In a private run, the
   scores are quantised.
5. The label owner fits a model to its own columns and those scores, without noise.

`columns.alignment` defines the roles and isolation. docs/columns.md lists what each peer learns.
"""

from dataclasses import replace

import numpy as np

from ....communication.collectives import all_gather
from ....communication.messages import ArraySpec
from ....core.errors import InputError, format_names
from ....core.serialisation import pack_value
from ....models.model import Model
from ....models.vertical import ModelShard, ScoresByParty
from ....privacy.dp.deferred_charges import DeferredCharges
from ....privacy.dp.secure_product import PrivateProductProtocol
from ...peer import Peer, Result, Strategy
from ...plan import StrategySettings
from ..alignment import (
    MATCHING_PROGRESS_FRACTION,
    Alignment,
    VerticalSetup,
    derive_run_id,
    prepare_vertical_setup,
    send_row_mask,
)
from ..score_exchange import gather_party_scores
from .config import DEFAULT_VERTICAL_CONFIG, VerticalConfig
from .feature_party import MAX_INTERACTION_FEATURES, FeaturePartyTrainer
from .feature_party_design import get_max_additive_width
from .label_owner import LabelOwnerTrainer

# The index of the product round that adds interaction features. It is the last one.
INTERACTION_ROUND_INDEX = 2
# The fractions of the progress bar at which the product rounds start and end.
PRODUCT_PROGRESS_START = 0.5
PRODUCT_PROGRESS_END = 0.8

LABEL_OWNER_SHARD_WARNING = (
    "The label owner's part of the model is fitted to its rows without noise. Keep it as private "
    "as they are."
)
UNINFORMATIVE_COLUMN_REASON = "too few of its rows share a value. Add rows, or raise `epsilon`."
UNENCRYPTED_WARNING = (
    "With encryption off, a peer that relays messages can read other peers' features and the "
    "labels. The budget holds for the guests' parts of the model alone."
)


class ColumnAutoSettings(StrategySettings):
    """The user settings of `auto` on a column split. There are none."""


async def train_model(peer: Peer, settings: ColumnAutoSettings) -> Result:
    """Return the training result of `peer`, with its model shard. `settings` has no fields."""
    result, _ = await train_and_query_scores(peer)
    return result


async def train_and_query_scores(
    peer: Peer, *, config: VerticalConfig = DEFAULT_VERTICAL_CONFIG
) -> tuple[Result, ScoresByParty]:
    """Train as `peer`, with the hyperparameters `config`. All peers call this together.

    Returns:
        The result and, at the label owner, the guests' scores for its labelled rows and for the
        rows in `peer.test_mask`. The test rows are not used in training.
    """
    _validate_plan(peer)
    peer_index = peer.links.peer_index
    test_mask = np.zeros(peer.data.row_count, bool) if peer.test_mask is None else peer.test_mask
    setup = await prepare_vertical_setup(peer, require_all_peers=False)
    row_indices = setup.alignment.row_indices
    alignment = replace(setup.alignment, row_indices=row_indices[~test_mask[row_indices]])
    setup = replace(setup, alignment=alignment)

    deferred_charges = DeferredCharges(peer.mechanism)
    product_protocol = PrivateProductProtocol(
        deferred_charges,
        alignment.beaver_products,
        alignment.label_owner,
        setup.padded_row_counts,
        setup.labelled_rows_by_party,
    )
    owner_trainer, guest_trainer = await fit_feature_parties(
        peer, setup, product_protocol, config=config
    )
    scorer = None
    leverage = 0.0
    if guest_trainer is not None:
        scorer, leverage = await guest_trainer.build_scorer(alignment.label_owner)

    # Quantised scores have no noise, so a rerun is free only if it matches and requests the same
    # rows.
    requested_mask = peer.data.labelled_mask | test_mask
    await deferred_charges.commit_charges(
        pack_value((scorer, leverage, alignment.shared_rows_by_party, requested_mask))
    )
    leverage_by_party = await _send_leverage(peer, setup, leverage)
    run_id = await derive_run_id(peer, scorer)
    requested_rows = await send_row_mask(peer, alignment, "asked rows", requested_mask)
    scores_by_party = await gather_party_scores(
        peer, alignment, requested_rows, setup.label_counts, scorer, len(setup.schema.classes)
    )

    if owner_trainer is not None:
        peer.report_progress("Fitting the labels", PRODUCT_PROGRESS_END)
        shard = await owner_trainer.fit_shard(run_id, scores_by_party, leverage_by_party)
    else:
        is_dealer = peer_index not in alignment.id_counts
        shard_run_id = b"" if is_dealer else run_id
        shard = ModelShard(peer_index, shard_run_id, scorer, head=None, is_complete=False)
    details = _get_match_counts(alignment, peer_index)
    result = Result(
        Model(setup.schema, shard),
        details=details | peer.mechanism.accountant.summarise_budget(),
        notes=_collect_notes(peer, setup, guest_trainer),
    )
    return result, scores_by_party


async def fit_feature_parties(
    peer: Peer,
    setup: VerticalSetup,
    product_protocol: PrivateProductProtocol,
    *,
    config: VerticalConfig = DEFAULT_VERTICAL_CONFIG,
) -> tuple[LabelOwnerTrainer | None, FeaturePartyTrainer | None]:
    """Fit each guest's weights to the label owner's residuals. All peers call this together.

    Each round whitens the features with the priors from the previous round, and so concentrates its
    budget on the relevant features. The third round includes interaction features.

    A guest is a peer with features but no labels. It is isolated if nothing that it receives or
    relays may depend on another guest's IDs.

    Args:
        peer: This peer.
        setup: Its schema, labels and matched rows.
        product_protocol: Computes the secure products.
        config: The hyperparameters.

    Returns:
        This peer's trainer as the label owner, and as a guest. At most one is not None. Both are
        None at a dealer, and at a guest with no usable column or no labelled match.
    """
    peer_index = peer.links.peer_index
    label_owner = setup.alignment.label_owner
    charges = product_protocol.deferred_charges
    peer.report_progress("Learning from this peer's columns", MATCHING_PROGRESS_FRACTION)
    owner_trainer = None
    guest_trainer = None
    if peer_index == label_owner:
        owner_trainer = await LabelOwnerTrainer.from_peer(peer, setup, charges, config=config)
    if peer_index in setup.label_counts:
        guest_trainer = await FeaturePartyTrainer.from_peer(peer, setup, charges, config=config)

    local_std = 0.0 if owner_trainer is None else owner_trainer.residuals.std
    await charges.commit_charges(pack_value(local_std))
    residual_std = (await all_gather(peer.links, "spread", local_std, float))[label_owner]

    # The schedule depends only on public counts, so it reveals nothing of an isolated guest's IDs.
    total_mu_squared = peer.mechanism.accountant.mu**2
    public_label_count = max(setup.padded_row_counts.values(), default=0)
    round_count = _count_rounds(public_label_count, total_mu_squared, config)
    if guest_trainer is None or setup.alignment.isolates_guests:
        # The true width depends on a guest's rows and matches: only frequent categories get a
        # feature. The width is public, so an isolated guest uses an upper bound.
        width = get_max_additive_width(setup.schema)
    else:
        width = guest_trainer.design.width

    for round_index in range(round_count):
        progress = (PRODUCT_PROGRESS_END - PRODUCT_PROGRESS_START) * round_index / round_count
        peer.report_progress(
            "Multiplying features and residuals in secret", PRODUCT_PROGRESS_START + progress
        )
        mu_squared = config.budget.product_fraction * total_mu_squared / round_count
        if round_index == INTERACTION_ROUND_INDEX:
            # An isolated guest with too few labels adds no features, but pads to the same width.
            width += MAX_INTERACTION_FEATURES
            label_count = setup.label_counts.get(peer_index, 0)
            has_enough_labels = _count_rounds(label_count, total_mu_squared, config) > round_index
            if guest_trainer is not None and has_enough_labels:
                guest_trainer.add_interaction_features()

        if guest_trainer is not None:
            await guest_trainer.run_round(
                product_protocol, mu_squared, round_count, residual_std, width
            )
        elif owner_trainer is not None:
            await product_protocol.compute_product(owner_trainer.residuals.values, mu_squared)
        elif peer_index in setup.padded_row_counts:
            # An isolated guest with no labelled match sends only padding.
            await product_protocol.compute_product(np.zeros((0, width)), mu_squared)
        else:
            await product_protocol.compute_product(None, mu_squared)
    return owner_trainer, guest_trainer


def _count_rounds(label_count: int, total_mu_squared: float, config: VerticalConfig) -> int:
    """Return the number of product rounds, from 0 to 3, that `label_count` labels justify."""
    effective_label_count = label_count * min(total_mu_squared, config.budget.max_label_weight)
    return sum(effective_label_count > minimum for minimum in config.budget.min_labels_by_round)


async def _send_leverage(peer: Peer, setup: VerticalSetup, leverage: float) -> dict[int, float]:
    """Send each guest's mean `leverage` to the label owner. All peers call this together.

    Leverage is the weight of a labelled row's own residual in its score. The result maps each
    guest's index to its leverage at the label owner, and is empty at every other peer.

    The peer that generated the noise in a guest's secure products must learn nothing of that
    guest's fit. So the value is not broadcast, and is sent as an array, whose serialised length
    does not depend on the value.
    """
    label_owner = setup.alignment.label_owner
    outgoing = {}
    expected_specs = {}
    if peer.links.peer_index in setup.padded_row_counts:
        outgoing = {label_owner: {"mean": np.array([leverage])}}
    if peer.links.peer_index == label_owner:
        expected_specs = {guest: {"mean": ArraySpec((1,))} for guest in setup.label_counts}
    received = await peer.mail.exchange_messages("leverage", outgoing, expected_specs)
    return {guest: message["mean"][0] for guest, message in received.items()}


def _get_match_counts(alignment: Alignment, peer_index: int) -> dict[str, int]:
    """Return the match count for `result.json`.

    A feature party that is isolated from the others' IDs does not know how many IDs all peers
    share, so it reports only its matches with the label owner.
    """
    if alignment.label_owner in alignment.match_counts:
        return {"matched": alignment.match_counts[alignment.label_owner]}
    if peer_index in alignment.shared_rows_by_party:
        return {"matched_with_owner": alignment.match_counts[peer_index]}
    return {}


def _collect_notes(
    peer: Peer, setup: VerticalSetup, guest_trainer: FeaturePartyTrainer | None
) -> tuple[str, ...]:
    """Return messages for the local user. A note on a guest reaches no other guest."""
    alignment = setup.alignment
    peer_index = peer.links.peer_index
    names = peer.links.topology.peer_names
    notes = list(setup.notes)
    for guest, shared_rows in alignment.shared_rows_by_party.items():
        if guest in setup.label_counts:
            continue
        if len(shared_rows):
            reason = "it has no usable column, or no ID that has a label."
        else:
            reason = (
                f"it has no ID in common with {names[alignment.label_owner]}. "
                "Check that both write their IDs the same way."
            )
        notes.append(f"{names[guest]} adds nothing: {reason}")
    if peer.plan.is_private and peer_index == alignment.label_owner:
        notes.append(LABEL_OWNER_SHARD_WARNING)
    if peer.plan.is_private and peer.plan.encryption == "off":
        notes.append(UNENCRYPTED_WARNING)
    if guest_trainer is not None and guest_trainer.uninformative_columns:
        columns = format_names(guest_trainer.uninformative_columns)
        notes.append(
            f"{names[peer_index]} learned nothing from {columns}: {UNINFORMATIVE_COLUMN_REASON}"
        )
    return tuple(notes)


def _validate_plan(peer: Peer) -> None:
    """Raise `InputError` if the secure products cannot protect the federation of `peer`."""
    if peer.peer_count == 2:
        raise InputError(
            "Two peers need a dealer for auto. Write the federation with `peerfit init`."
        )
    if peer.plan.is_private and peer.peer_count > 1 and peer.plan.colluders > 1:
        raise InputError(
            "On a column split, two peers that collude can read a third one's features, so "
            "guarded cannot allow for more than one colluder. Leave out `max_colluders`."
        )


STRATEGY = Strategy(ColumnAutoSettings, train_model)
