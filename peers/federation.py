"""The federation file, which all peers share: the training plan, the peers and their links."""

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..communication.topology import Topology
from ..core.errors import InputError
from ..core.files import write_file_atomically
from ..core.validation import validate_values
from ..datasets.text import normalise_name
from ..strategies.plan import DEALER_NAME, DEALER_NOTE, Plan, is_dealer, needs_dealer
from .identity import PublicIdentity, format_fingerprint, require_valid_dates
from .toml_files import MAX_TOML_BYTES, format_commented_toml, open_versioned_toml

FORMAT_VERSION = 2
# The plan keys that format version 2 added. If none is set, the file and its digest are identical
# to those of version 1. Ledgers store the fingerprint of the digest, so it must not change.
VERSION_2_KEYS = ("types", "min_peers")
MAX_NETWORK_PEERS = 128
MAX_TIMEOUT_SECONDS = 7 * 24 * 60 * 60

FILE_HEADER_COMMENT = (
    "A peerfit federation. It holds no secret. Every peer needs the same file, but for "
    "comments, addresses and the time-out."
)
TIMEOUT_COMMENT = "Seconds to wait for a silent peer."
LINKS_COMMENT = "The pairs of peers that connect to each other."
# Each group of plan keys, in the order of the file, and the comment that is written above it.
SECTION_COMMENTS = {
    ("target", "classes"): "The column to predict, and its classes. No classes: a regression.",
    ("id", "ignore", "missing", "header"): "How to read the peers' files.",
    ("split", "strategy", "seed"): "How to learn. The seed fixes features, never a key or a mask.",
    ("disclosure", "epsilon", "colluders"): (
        "guarded adds noise to every sum, enough even if this many colluders subtract their own. "
        "open does not, and each peer's owner must consent to it."
    ),
    ("min_peers",): "A run goes on without lost peers, as long as this many remain.",
    ("encryption",): "off is for demonstrations, and needs each owner's consent too.",
    ("types",): "The kinds of columns that are not to be guessed, as given with --type.",
    ("settings",): "The strategy's settings, as given with --set.",
}


class _NetworkFields(BaseModel):
    """The keys of a federation file that are not fields of `Plan`."""

    timeout: float
    links: list[str]
    peers: list[PublicIdentity]


@dataclass(frozen=True)
class Federation:
    """The contents of a federation file. Construction raises `InputError` if they are invalid.

    Attributes:
        plan: What to train, and with which privacy settings.
        public_identities: Each peer's name, address and certificate, by peer index.
        topology: The pairs of peers that connect to each other.
        timeout_seconds: How long a link may be down before its neighbour is considered lost.
    """

    plan: Plan
    public_identities: tuple[PublicIdentity, ...]
    topology: Topology
    timeout_seconds: float

    def __post_init__(self) -> None:
        validate_identities(self.public_identities)
        validate_timeout(self.timeout_seconds)
        self.plan.validate_peer_count(len(self.public_identities))
        if self.plan.split == "columns":
            self._validate_column_split()

    def _validate_column_split(self) -> None:
        """Require an ID column, at least two peers with data, and a dealer iff one is needed."""
        if self.plan.id is None:
            raise InputError("A column split joins rows by an ID column. Name it with `id`.")
        peer_names = self.topology.peer_names
        data_peer_count = sum(name != DEALER_NAME for name in peer_names)
        if data_peer_count < 2:
            raise InputError("A column split needs two peers that hold data.")
        is_dealer_required = needs_dealer(self.plan, data_peer_count)
        if is_dealer_required and peer_names[-1] != DEALER_NAME:
            raise InputError(
                f"{DEALER_NOTE} Have a third party run `peerfit keygen {DEALER_NAME}`, "
                "and list that card last."
            )
        if not is_dealer_required and DEALER_NAME in peer_names:
            raise InputError(f"These peers need no dealer. Leave out the card of {DEALER_NAME}.")

    def is_dealer(self, peer_index: int) -> bool:
        """Return whether `peer_index` is the dealer, which supplies masks and noise but no data."""
        return is_dealer(self.plan, self.public_identities[peer_index].name)

    @property
    def _stored_plan_fields(self) -> dict[str, Any]:
        """The fields of the plan, without any of `VERSION_2_KEYS` that is unset."""
        fields = dataclasses.asdict(self.plan)
        return {key: value for key, value in fields.items() if value or key not in VERSION_2_KEYS}

    @cached_property
    def digest(self) -> bytes:
        """The SHA-256 hash of what all peers must agree on: plan, names, public keys and edges.

        Addresses and the timeout do not affect the result of a run and are excluded, so a site
        that reaches a neighbour by another route can edit them in its copy of the file.
        """
        settings = self.plan.parse_settings().model_dump(mode="json")
        plan_fields = self._stored_plan_fields | {"settings": settings}
        public_keys = [
            (identity.name, identity.public_key_bytes.hex()) for identity in self.public_identities
        ]
        canonical_json = json.dumps((plan_fields, public_keys, self.topology.edges), sort_keys=True)
        return hashlib.sha256(canonical_json.encode()).digest()

    @property
    def fingerprint(self) -> str:
        """A short, readable hash of `digest`, for users to compare."""
        return format_fingerprint(self.digest)

    def save(self, path: Path) -> None:
        """Write the file to `path`, overwriting only an empty file or another federation file."""
        if path.exists() and path.stat().st_size and not _is_federation_file(path):
            raise InputError(f"{path} exists, and is not a federation file. Change `out`.")
        write_file_atomically(path, self._format_toml().encode())

    def _format_toml(self) -> str:
        """Return the text of the file, in the earliest format version that can represent it."""
        plan_fields = self._stored_plan_fields
        version = FORMAT_VERSION if plan_fields.keys() & VERSION_2_KEYS else 1
        names = self.topology.peer_names
        links = [f"{names[first]} {names[second]}" for first, second in self.topology.edges]
        sections = [
            format_commented_toml(FILE_HEADER_COMMENT, {"version": version}),
            format_commented_toml(TIMEOUT_COMMENT, {"timeout": self.timeout_seconds}),
            format_commented_toml(LINKS_COMMENT, {"links": links}),
        ]
        for keys, comment in SECTION_COMMENTS.items():
            values = {key: plan_fields[key] for key in keys if plan_fields.get(key) is not None}
            if values:
                sections.append(format_commented_toml(comment, values))
        for identity in self.public_identities:
            sections.append("[[peers]]\n" + format_commented_toml("", identity.model_dump()))
        return "\n".join(sections)


def validate_timeout(timeout_seconds: float) -> None:
    """Raise `InputError` unless `timeout_seconds` is in (0, `MAX_TIMEOUT_SECONDS`]."""
    if not 0 < timeout_seconds <= MAX_TIMEOUT_SECONDS:
        raise InputError(
            f"The timeout must be above 0 and at most {MAX_TIMEOUT_SECONDS} s, "
            f"not {timeout_seconds}."
        )


def validate_peer_count(peer_count: int) -> None:
    """Raise `InputError` unless `peer_count` is from 2 to `MAX_NETWORK_PEERS`."""
    if not 2 <= peer_count <= MAX_NETWORK_PEERS:
        raise InputError(
            f"A federation must have 2 to {MAX_NETWORK_PEERS} peers, not {peer_count}."
        )


def validate_identities(public_identities: Sequence[PublicIdentity]) -> None:
    """Raise `InputError` unless `public_identities` can form a federation.

    Their number must be within the limits, their names, keys and addresses must be unique, and
    their certificates must be valid at the current time.
    """
    validate_peer_count(len(public_identities))
    values_by_attribute = {
        "name": [normalise_name(identity.name) for identity in public_identities],
        "key": [identity.public_key_bytes for identity in public_identities],
        "address": [identity.address for identity in public_identities],
    }
    for attribute, values in values_by_attribute.items():
        modal_value, occurrence_count = Counter(values).most_common(1)[0]
        if occurrence_count > 1:
            duplicate_names = " and ".join(
                identity.name
                for identity, value in zip(public_identities, values, strict=True)
                if value == modal_value
            )
            raise InputError(f"{duplicate_names} have the same {attribute}. It must be unique.")
    for identity in public_identities:
        require_valid_dates(identity.certificate_der, identity.name)


def read_federation(path: Path) -> Federation:
    """Read the federation file at `path`. Raise `InputError`, naming the file, if it is invalid."""
    with open_versioned_toml(path, "federation file", FORMAT_VERSION) as values:
        network = validate_values(_NetworkFields, values)
        validate_identities(network.peers)
        peer_names = tuple(identity.name for identity in network.peers)
        edges = tuple(sorted({_parse_edge(link, peer_names) for link in network.links}))
        plan = _parse_plan(
            {key: value for key, value in values.items() if key not in _NetworkFields.model_fields}
        )
        return Federation(plan, tuple(network.peers), Topology(peer_names, edges), network.timeout)


def _is_federation_file(path: Path) -> bool:
    with path.open("rb") as file:
        return b"[[peers]]" in file.read(MAX_TOML_BYTES)


def _parse_plan(values: dict[str, Any]) -> Plan:
    valid_keys = [field.name for field in dataclasses.fields(Plan)]
    for key in values:
        if key not in valid_keys:
            raise InputError(f"There is no key {key!r}. The keys are: {', '.join(valid_keys)}.")
    return validate_values(Plan, values)


def _parse_edge(link: str, peer_names: Sequence[str]) -> tuple[int, int]:
    """Convert a `link` such as "north south" to its two indices in `peer_names`, lower first."""
    valid_names = [normalise_name(name) for name in peer_names]
    endpoints = normalise_name(link).split()
    is_distinct_pair = len(endpoints) == 2 and endpoints[0] != endpoints[1]
    if not is_distinct_pair or not set(endpoints) <= set(valid_names):
        raise InputError(
            f'{link!r} is not a link. Write two peers, as "{peer_names[0]} {peer_names[1]}".'
        )
    lower_index, higher_index = sorted(map(valid_names.index, endpoints))
    return lower_index, higher_index
