"""The two protocols by which the label owner of a column split obtains the guests' scores.

Under `auto`, it receives each guest's scores separately. For a model with an `OutputHead`, such as
VDSSL's, it receives only the sum of all peers' partial scores.
"""

from collections.abc import Collection, Mapping

import numpy as np

from ...communication.collectives import all_gather
from ...communication.messages import ArraySpec
from ...models.vertical import LocalFeatureMap, ModelShard, ScoresByParty
from ...privacy.mpc.beaver import ProductEncoding, compute_batch_row_count
from ..peer import Peer
from .alignment import MATCHING_PROGRESS_FRACTION, Alignment
from .legacy_prediction import sum_weighted_features

# The bound on the absolute value of a sum of partial scores, for fixed-point encoding.
MAX_PARTIAL_SCORE = 2.0**16
# Under `open` (no noise), a guest also sends up to this many scores that are the additive terms of
# single columns, so that the label owner can fit interactions with them.
MAX_COLUMN_TERM_SCORES = 8
# Scores are sent as float64.
BYTES_PER_SCORE = 8


async def gather_party_scores(
    peer: Peer,
    alignment: Alignment,
    requested_rows_by_party: Mapping[int, np.ndarray],
    feature_parties: Collection[int],
    local_scorer: LocalFeatureMap | None,
    class_count: int,
) -> ScoresByParty:
    """Send each guest's scores to the label owner only. All peers call this together.

    Args:
        peer: This peer.
        alignment: The result of ID matching.
        requested_rows_by_party: For each guest, the local indices of the shared rows to score.
        feature_parties: The guests from which the label owner expects scores.
        local_scorer: This guest's scorer, or None if this peer has none.
        class_count: The number of classes, or 0 for regression.

    Returns:
        At the label owner, each guest's scores, `(row_count, score_width)`, with NaN in the rows
        that were not requested from it. Empty at the other peers.
    """
    peer_index = peer.links.peer_index
    label_owner = alignment.label_owner
    outgoing = {}
    if local_scorer is not None:
        requested_table = peer.data.features.take_rows(requested_rows_by_party[peer_index])
        outgoing = {label_owner: {"scores": local_scorer(requested_table)}}
    elif alignment.isolates_guests and peer_index in requested_rows_by_party:
        # A missing message would show a relay that this guest had no labelled match in training.
        outgoing = {label_owner: {"scores": np.zeros((0, 0))}}
    expected_specs = {}
    if peer_index == label_owner:
        expected_specs = {
            guest: {"scores": ArraySpec((len(requested_rows_by_party[guest]), None))}
            for guest in feature_parties
        }
    max_score_width = get_output_count(class_count)
    if not peer.plan.is_private:
        max_score_width += MAX_COLUMN_TERM_SCORES
    payload_bytes = alignment.get_payload_bytes(BYTES_PER_SCORE * max_score_width)

    received = await peer.mail.exchange_padded_messages(
        "answers", outgoing, expected_specs, payload_bytes
    )

    scores_by_party = {}
    for guest, message in received.items():
        scores = np.full((peer.data.row_count, message["scores"].shape[1]), np.nan)
        scores[requested_rows_by_party[guest]] = message["scores"]
        scores_by_party[guest] = scores
    return scores_by_party


def get_output_count(class_count: int) -> int:
    """Return the number of raw scores per row in `auto`. `class_count` is 0 for regression."""
    return max(class_count - 1, 1)


async def sum_partial_scores(
    peer: Peer, alignment: Alignment, shard: ModelShard, output_count: int
) -> np.ndarray:
    """Securely sum all peers' exact partial scores, for the IDs that all of them have.

    Args:
        peer: This peer. All peers call this together.
        alignment: The result of ID matching with `require_all_peers`, with at least one match.
        shard: This peer's model shard.
        output_count: The number of scores per row.

    Returns:
        At the label owner, the sum for `alignment.common_row_indices`, of shape
        `(match_count, output_count)`. An empty array at the other peers.
    """
    table = peer.data.features
    feature_map = shard.feature_map
    local_width = 0 if feature_map is None else feature_map(table.take_rows(slice(0))).shape[1]
    # A shard that needs a dealer outputs features, for which the label owner has the weights.
    outputs_scores = feature_map is not None and not shard.needs_dealer
    announcements = await all_gather(
        peer.links, "widths", (local_width, outputs_scores), tuple[int, bool]
    )
    widths = [width for width, _ in announcements]
    any_peer_outputs_scores = any(has_scores for _, has_scores in announcements)

    match_count = alignment.match_counts[alignment.label_owner]
    batch_size = compute_batch_row_count(sum(widths))
    batch_sums = []
    for start in range(0, match_count, batch_size):
        progress = (1 - MATCHING_PROGRESS_FRACTION) * start / match_count
        peer.report_progress("Predicting", MATCHING_PROGRESS_FRACTION + progress)
        score_shape = (min(batch_size, match_count - start), output_count)
        batch = table.take_rows(alignment.common_row_indices[start : start + batch_size])
        outputs = np.zeros((0, 0)) if feature_map is None else feature_map(batch)
        if any_peer_outputs_scores:
            batch_sum = await _sum_score_batch(alignment, outputs, score_shape)
        else:
            batch_sum = await sum_weighted_features(alignment, shard, outputs, widths, score_shape)
        batch_sums.append(batch_sum)
    return np.concatenate(batch_sums) if batch_sums else np.zeros(0)


async def _sum_score_batch(
    alignment: Alignment, local_scores: np.ndarray, score_shape: tuple[int, int]
) -> np.ndarray:
    """Return the sum of all peers' `local_scores` at the label owner, or an empty array."""
    encoding = ProductEncoding(MAX_PARTIAL_SCORE)
    label_owner = alignment.label_owner
    addends = {label_owner: encoding.encode_addend(local_scores)} if len(local_scores) else {}
    total = await alignment.beaver_products.reconstruct_sums(
        "scores", addends, {label_owner: (alignment.id_counts, score_shape)}
    )
    return np.zeros(0) if total is None else encoding.decode_product(total)
