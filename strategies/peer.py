"""The strategy interface: its input (`Peer`), its output (`Result`) and its definition."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..communication.aggregation import AllReduce
from ..communication.links import Links
from ..core.errors import Outcome
from ..core.serialisation import Serialisable
from ..datasets.dataset import Dataset
from ..models.model import Model, Predictor
from ..privacy.dp.aggregator import Aggregator
from ..privacy.mpc.key_agreement import PairwiseKeys
from ..privacy.mpc.secure_channel import SecureChannel
from .plan import Plan, StrategySettings

# Called with a label for the current activity, and the completed fraction of the run (0 to 1).
ProgressCallback = Callable[[str, float], None]


@dataclass
class Peer:
    """One peer's data, communication channels and secret randomness for one run.

    Attributes:
        plan: The settings that all peers share.
        data: This peer's rows.
        links: Sends to and receives from neighbours.
        sums: Adds arrays over all peers, without noise.
        mail: Exchanges end-to-end encrypted messages with any peer.
        pair_keys: The key shared with each other peer, or None if no keys were exchanged.
        mechanism: Releases clipped sums, with noise in a guarded (differentially private) run. In
            such a run, every value that depends on the rows must be released through it.
        entropy: A secret that is new in every run, for deriving keys and blinding factors.
        report_progress: The progress callback.
        check_owner_id_count: On a column split, called with the ID count, by name, of each peer
            that will learn which of its IDs this peer has. It raises if one exceeds the limit.
        needs_site_model: Whether the result should include `Result.site_model`.
        test_mask: At a column split's label owner, the rows whose labels are held out, if any.
    """

    plan: Plan
    data: Dataset
    links: Links
    sums: AllReduce
    mail: SecureChannel
    pair_keys: PairwiseKeys | None
    mechanism: Aggregator
    entropy: bytes = field(repr=False)
    report_progress: ProgressCallback
    check_owner_id_count: Callable[[Mapping[str, int]], None] = field(default=lambda _: None)
    needs_site_model: bool = True
    test_mask: np.ndarray | None = None

    @property
    def peer_count(self) -> int:
        """The number of peers."""
        return self.links.topology.peer_count


def public_rng(plan: Plan, purpose: str) -> np.random.Generator:
    """Return a generator seeded by `plan` and `purpose`, which is identical at every peer.

    Use it for random features, never for secrets.
    """
    return np.random.default_rng([plan.public_seed, *purpose.encode()])


@dataclass(frozen=True)
class Result(Serialisable, tag="result"):
    """One peer's result of a completed run. A run that does not complete raises `RunFailed`.

    Attributes:
        model: The trained model.
        outcome: Why training stopped.
        details: JSON-compatible values for `result.json`.
        notes: Messages for the user.
        residual_history: The solver's residuals.
        exchange_count: The number of message exchanges. The runtime sets it.
        bytes_sent_by_step: The bytes sent in each protocol step. The runtime sets it.
        dropped_peers: The step at which each lost peer dropped out, by peer name.
        site_model: The model fitted again with no noise on this peer's own contribution, from
            which personalisation starts. It is not differentially private, and must stay local.
    """

    model: Model
    outcome: Outcome = Outcome.CONVERGED
    details: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    residual_history: tuple[float, ...] = ()
    exchange_count: int = 0
    bytes_sent_by_step: dict[str, int] = field(default_factory=dict)
    dropped_peers: dict[str, str] = field(default_factory=dict)
    site_model: Model | None = None


@dataclass(frozen=True)
class Strategy:
    """A federated training algorithm.

    Attributes:
        settings_class: The class that validates the strategy's settings.
        train: Trains at one peer, given the `Peer` and an instance of `settings_class`.
        fit_centralised: Minimises the same objective on the pooled data, if that is possible.
    """

    settings_class: type[StrategySettings]
    train: Callable[[Peer, Any], Awaitable[Result]]
    fit_centralised: Callable[[Model, Sequence[Dataset], Plan], Predictor] | None = None
