"""The setup of a column split: it finds the label owner and matches the peers' rows by ID.

The label owner holds the labels. A guest (feature party) holds only feature columns. A dealer holds
no data, and supplies the randomness for secure products. With several guests under `auto`, the
guests are isolated: nothing that a guest receives or relays depends on another guest's IDs. That is
a privacy guarantee (docs/columns.md).
"""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ...communication.collectives import all_gather
from ...communication.messages import ArraySpec
from ...core.errors import Outcome, RunFailed
from ...core.serialisation import pack_value
from ...datasets.dataset import Dataset
from ...datasets.joining import map_ids_to_rows
from ...datasets.labels import encode_labels
from ...datasets.schema import Schema
from ...datasets.text import normalise_name
from ...models.vertical import LocalFeatureMap
from ...privacy.mpc.beaver import BeaverMultiplier
from ...privacy.mpc.key_agreement import derive_key
from ...privacy.mpc.pairwise_masks import exchange_mask_seeds
from ...privacy.mpc.psi import PrivateSetIntersection, hash_ids
from ..peer import Peer
from ..schema_agreement import ColumnTypes, build_column_declarations, select_usable_columns

# The fraction of the progress bar that ID matching takes.
MATCHING_PROGRESS_FRACTION = 0.3
# The default limit on another peer's ID count is this multiple of the local row count.
MAX_IDS_PER_ROW = 10
# The lower bound on that default limit.
MIN_ID_LIMIT = 10_000


@dataclass(frozen=True)
class Alignment:
    """The result of ID matching at one peer. All dictionaries are keyed by peer index.

    Attributes:
        label_owner: The peer index of the label owner.
        id_counts: The number of IDs at each peer that has data. At an isolated guest, the entries
            of the other guests are 0.
        row_indices: The local rows that have an ID.
        shared_rows_by_party: For each guest, the local rows whose IDs both it and the label owner
            have, in an order that is independent of their files' row order. A guest has only its
            own entry.
        match_counts: For a guest, its number of shared rows. For the label owner, the number of
            IDs that all peers have. An isolated guest has only its own entry.
        beaver_products: The protocol for secure products between a guest and the label owner.
        notes: Messages for the local user.
        isolates_guests: If true, nothing that a guest receives or relays may depend on another
            guest's IDs.
    """

    label_owner: int
    id_counts: dict[int, int]
    row_indices: np.ndarray
    shared_rows_by_party: dict[int, np.ndarray]
    match_counts: dict[int, int]
    beaver_products: BeaverMultiplier
    notes: tuple[str, ...]
    isolates_guests: bool

    @property
    def common_row_indices(self) -> np.ndarray:
        """The shared rows, if they are the same for every guest. With no guest, `row_indices`."""
        return next(iter(self.shared_rows_by_party.values()), self.row_indices)

    def get_payload_bytes(self, bytes_per_id: int) -> int | None:
        """Return the padded size of a message with `bytes_per_id` for each of a guest's matches.

        The size depends only on the label owner's ID count, which is public. It is None, for no
        padding, if the guests are not isolated.
        """
        return bytes_per_id * self.id_counts[self.label_owner] if self.isolates_guests else None


@dataclass(frozen=True)
class VerticalSetup:
    """One peer's inputs for training on a column split. All dictionaries are keyed by guest.

    Attributes:
        alignment: The result of ID matching.
        schema: This peer's usable columns, and the classes.
        y: Values or class indices, of shape `(row_count,)`, with NaN for unlabelled rows.
        labelled_rows_by_party: The shared rows that have a label. A guest has only its own entry.
        label_counts: The number of those rows, for each guest that has at least one, and a usable
            column. If guests are isolated, only the guest and the label owner have its entry.
        padded_row_counts: A public upper bound on that number, for each guest that takes part in
            the secure products.
        notes: Messages for the local user.
    """

    alignment: Alignment
    schema: Schema
    y: np.ndarray
    labelled_rows_by_party: dict[int, np.ndarray]
    label_counts: dict[int, int]
    padded_row_counts: dict[int, int]
    notes: tuple[str, ...]


def get_default_id_limit(row_count: int) -> int:
    """Return the default limit on another peer's ID count, for a peer with `row_count` rows.

    Without a limit, a peer could submit every possible ID, and so obtain this peer's list of IDs.
    """
    return max(MAX_IDS_PER_ROW * row_count, MIN_ID_LIMIT)


def sort_rows_by_id_key(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the rows of `data` that have an ID, and the IDs' hashes `(count, 2)`.

    Both are sorted by hash, so any slice of them is a pseudorandom sample.
    """
    row_index_by_id = map_ids_to_rows(data)
    id_keys = hash_ids(row_index_by_id)
    row_indices = np.fromiter(row_index_by_id.values(), np.int64, len(row_index_by_id))
    order = np.lexsort(id_keys.T)
    return row_indices[order], id_keys[order]


async def align_rows(peer: Peer, is_label_owner: bool, require_all_peers: bool) -> Alignment:
    """Match the peers' IDs by private set intersection. All peers call this once in a run.

    Args:
        peer: This peer.
        is_label_owner: Whether this peer has the labels.
        require_all_peers: If true, an ID matches only if every peer with data has it. Otherwise
            each guest is matched with the label owner separately and, if there are several guests,
            nothing that one guest receives or relays depends on another guest's IDs.

    Raises:
        RunFailed: If the number of label owners is not 1.
    """
    links = peer.links
    data = peer.data
    row_indices, id_keys = _get_rows_and_id_keys(peer)
    has_data = data.ids is not None or data.row_count > 0
    label_owner, id_counts = await _exchange_roles(peer, is_label_owner, has_data, len(row_indices))
    guests = [member for member in id_counts if member != label_owner]
    isolates_guests = not require_all_peers and len(guests) > 1
    id_counts |= await _exchange_guest_id_counts(
        peer, label_owner, guests, len(row_indices), isolates_guests
    )
    if has_data:
        # With `require_all_peers`, a guest's matches reveal which IDs the other guests have too.
        counterparts = id_counts if is_label_owner or require_all_peers else [label_owner]
        names = links.topology.peer_names
        peer.check_owner_id_count(
            {names[other]: id_counts[other] for other in counterparts if other != links.peer_index}
        )

    def report_matching_progress(fraction: float) -> None:
        peer.report_progress("Matching IDs", MATCHING_PROGRESS_FRACTION * fraction)

    padded_id_count = get_default_id_limit(id_counts[label_owner]) if isolates_guests else None
    pairwise_masks = await exchange_mask_seeds(links, peer.mail, peer.entropy)
    psi = PrivateSetIntersection(
        links,
        peer.mail,
        pairwise_masks,
        peer.entropy,
        label_owner,
        id_counts,
        report_matching_progress,
        padded_id_count,
    )
    intersections = await psi.compute_intersections(id_keys, require_all_peers)
    shared_rows_by_party = {guest: row_indices[matches] for guest, matches in intersections.items()}

    common_count = len(functools.reduce(np.intersect1d, shared_rows_by_party.values(), row_indices))
    if isolates_guests:
        match_counts = {guest: len(rows) for guest, rows in shared_rows_by_party.items()}
        match_counts[links.peer_index] = common_count
    else:
        common_counts = await all_gather(links, "matched", common_count, int)
        match_counts = {member: common_counts[member] for member in id_counts}

    blank_id_count = data.row_count - len(row_indices)
    dealer = min(set(range(peer.peer_count)) - set(id_counts), default=None)
    return Alignment(
        label_owner=label_owner,
        id_counts=id_counts,
        row_indices=row_indices,
        shared_rows_by_party=shared_rows_by_party,
        match_counts=match_counts,
        beaver_products=BeaverMultiplier(links, peer.mail, pairwise_masks, label_owner, dealer),
        notes=make_blank_id_notes(data.source, blank_id_count),
        isolates_guests=isolates_guests,
    )


def make_blank_id_notes(source: str, blank_id_count: int) -> tuple[str, ...]:
    """Return a note that `blank_id_count` rows of `source` are omitted, or no note if that is 0."""
    if blank_id_count == 0:
        return ()
    return (f"{source}: rows with a blank ID are left out: {blank_id_count:,}.",)


def require_matches(peer: Peer, alignment: Alignment) -> None:
    """Raise `RunFailed` at `peer` if a guest in `alignment` shares no ID with the label owner."""
    names = peer.links.topology.peer_names
    unmatched_names = [
        names[member]
        for member, match_count in alignment.match_counts.items()
        if member != alignment.label_owner and match_count == 0
    ]
    if unmatched_names:
        raise RunFailed(
            f"{names[alignment.label_owner]} has no ID in common with "
            f"{' and '.join(unmatched_names)}. Check that all write their IDs the same way.",
            Outcome.NO_MATCH,
        )


async def prepare_vertical_setup(peer: Peer, require_all_peers: bool) -> VerticalSetup:
    """Select the usable columns of `peer`, match the IDs, and exchange the label counts.

    Each guest learns which of its shared rows are labelled. `require_all_peers` is as in
    `align_rows`. All peers call this together.

    Raises:
        RunFailed: If no matched ID has a label, if no peer has a usable column, or if a guest that
            is not isolated has no match.
    """
    plan = peer.plan
    data = peer.data
    y = encode_labels(data, plan.classes)
    declarations = build_column_declarations(data, plan.is_private)
    column_names = sorted((column.name for column in data.features.columns), key=normalise_name)
    column_types: ColumnTypes = {name: declarations[name][0] for name in column_names}
    usable_columns, column_notes = select_usable_columns(column_types)

    alignment = await align_rows(peer, bool(data.labelled_mask.any()), require_all_peers)
    # A failure would reveal to all isolated guests that one of them has no match.
    if not alignment.isolates_guests:
        require_matches(peer, alignment)
    labelled_rows = await send_row_mask(peer, alignment, "labelled rows", data.labelled_mask)
    label_counts, padded_row_counts = await _exchange_label_counts(
        peer, alignment, labelled_rows, bool(usable_columns)
    )
    return VerticalSetup(
        alignment=alignment,
        schema=plan.make_schema(usable_columns),
        y=y,
        labelled_rows_by_party=labelled_rows,
        label_counts=label_counts,
        padded_row_counts=padded_row_counts,
        notes=(*alignment.notes, *column_notes),
    )


async def send_row_mask(
    peer: Peer, alignment: Alignment, step: str, row_mask: np.ndarray
) -> dict[int, np.ndarray]:
    """Send each guest the label owner's `row_mask`, restricted to the rows that they share.

    Args:
        peer: This peer. All peers call this together.
        alignment: The result of ID matching.
        step: The name of the protocol step.
        row_mask: Selects among the label owner's rows, `(row_count,)`. Ignored at other peers.

    Returns:
        For each guest in `alignment.shared_rows_by_party`, the selected local row indices.
    """
    peer_index = peer.links.peer_index
    label_owner = alignment.label_owner
    shared_rows = alignment.shared_rows_by_party
    masks = {}
    expected_specs = {}
    if peer_index == label_owner:
        masks = {guest: row_mask[rows] for guest, rows in shared_rows.items()}
    if peer_index in shared_rows:
        expected_specs = {label_owner: {"marked": ArraySpec(shared_rows[peer_index].shape, bool)}}
    outgoing = {guest: {"marked": mask} for guest, mask in masks.items()}
    received = await peer.mail.exchange_padded_messages(
        step, outgoing, expected_specs, alignment.get_payload_bytes(bytes_per_id=1)
    )
    if received:
        masks[peer_index] = received[label_owner]["marked"]
    return {guest: shared_rows[guest][mask] for guest, mask in masks.items()}


async def derive_run_id(peer: Peer, features: LocalFeatureMap | None) -> bytes:
    """Return an ID that is equal at all peers, and that only an identical rerun repeats.

    Each `peer` contributes a hash of its fitted `features`, keyed with its noise secret.
    """
    features_digest = hashlib.sha256(pack_value(features)).digest()
    contribution = derive_key(peer.mechanism.noise_key_source.secret, "mark", features_digest)
    contributions = await all_gather(peer.links, "marks", contribution, bytes)
    return hashlib.sha256(b"".join(contributions)).digest()


def _get_rows_and_id_keys(peer: Peer) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of `sort_rows_by_id_key`, or all rows if this peer needs no ID column."""
    data = peer.data
    is_empty = data.row_count == 0 and not data.features.columns
    if data.ids is None and (peer.peer_count == 1 or is_empty):
        return np.arange(data.row_count), np.zeros((data.row_count, 2), np.uint64)
    return sort_rows_by_id_key(data)


async def _exchange_roles(
    peer: Peer, is_label_owner: bool, has_data: bool, id_count: int
) -> tuple[int, dict[int, int]]:
    """Return the label owner's index, and an ID count for each peer that has data.

    Only the label owner publishes its `id_count` here. The guests' entries are 0.
    """
    public_id_count = None
    if has_data:
        public_id_count = id_count if is_label_owner else 0
    members = await all_gather(
        peer.links, "members", (is_label_owner, public_id_count), tuple[bool, int | None]
    )
    id_counts = {}
    label_owners = []
    for member, (has_labels, member_id_count) in enumerate(members):
        if member_id_count is None:
            continue
        id_counts[member] = member_id_count
        if has_labels:
            label_owners.append(member)
    if not label_owners:
        raise RunFailed("No peer has a label. Fill in the target for some rows.", Outcome.NO_LABELS)
    if len(label_owners) > 1:
        owner_names = " and ".join(peer.links.topology.peer_names[owner] for owner in label_owners)
        raise RunFailed(
            f"{owner_names} have labels. On a column split, only one peer may.", Outcome.MISMATCH
        )
    return label_owners[0], id_counts


async def _exchange_guest_id_counts(
    peer: Peer, label_owner: int, guests: list[int], id_count: int, isolates_guests: bool
) -> dict[int, int]:
    """Return the guests' ID counts that this peer may learn.

    An isolated guest sends its `id_count` to the label owner only. Otherwise the counts are public.
    """
    if not isolates_guests:
        id_counts = await all_gather(peer.links, "ID counts", id_count, int)
        return {guest: id_counts[guest] for guest in guests}
    peer_index = peer.links.peer_index
    outgoing = {}
    expected_specs = {}
    if peer_index in guests:
        # Unlike an integer's, an array's serialised length does not depend on its value.
        outgoing = {label_owner: {"count": np.array([id_count], np.uint64)}}
    if peer_index == label_owner:
        expected_specs = {guest: {"count": ArraySpec((1,), np.uint64)} for guest in guests}
    received = await peer.mail.exchange_messages("ID counts", outgoing, expected_specs)
    if peer_index in guests:
        return {peer_index: id_count}
    return {guest: int(message["count"][0]) for guest, message in received.items()}


async def _exchange_label_counts(
    peer: Peer,
    alignment: Alignment,
    labelled_rows_by_party: Mapping[int, np.ndarray],
    has_usable_columns: bool,
) -> tuple[dict[int, int], dict[int, int]]:
    """Return each guest's number of labelled shared rows, and a public upper bound on it.

    These are the `label_counts` and the `padded_row_counts` of a `VerticalSetup`.
    """
    if alignment.isolates_guests:
        # This is 0 at a guest, so only the label owner's count is published.
        public_count = int(peer.data.labelled_mask[alignment.row_indices].sum())
    else:
        public_count = len(labelled_rows_by_party.get(peer.links.peer_index, ()))
    announcements = await all_gather(
        peer.links, "counts", (public_count, has_usable_columns), tuple[int, bool]
    )
    public_counts = [count for count, _ in announcements]
    peers_with_columns = [
        member for member, (_, has_columns) in enumerate(announcements) if has_columns
    ]
    if len(alignment.id_counts) > 1 and not any(public_counts):
        raise RunFailed("None of the IDs that the peers share has a label.", Outcome.NO_LABELS)
    if not peers_with_columns:
        raise RunFailed("No column is left to learn from.", Outcome.MISMATCH)

    if not alignment.isolates_guests:
        label_counts = {
            guest: public_counts[guest] for guest in peers_with_columns if public_counts[guest]
        }
        return label_counts, label_counts
    guests = [
        member
        for member in alignment.id_counts
        if member != alignment.label_owner and member in peers_with_columns
    ]
    label_counts = {
        guest: len(labelled_rows_by_party[guest])
        for guest in guests
        if len(labelled_rows_by_party.get(guest, ())) > 0
    }
    return label_counts, dict.fromkeys(guests, int(public_counts[alignment.label_owner]))
