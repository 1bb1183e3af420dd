"""What a run discloses, and the data owner's limits on it: consent, budget cap and `max_ids`.

A guarded run is differentially private, and an open run sends exact values. On a column split, the
label owner has the target column, and each other peer with data is a guest.

Each check raises InputError before the peer sends anything that the check covers.
"""

from collections.abc import Callable, Collection, Mapping

from ..core.errors import InputError
from ..privacy.dp.accountant import compute_mu
from ..privacy.dp.ledger import Ledger
from ..strategies.plan import Plan

# The valid values of the `allow` option.
CONSENT_NAMES = ("open", "rerun")

# The notice that is shown to the data's owner, by (split, disclosure level).
DISCLOSURE_NOTICES = {
    ("rows", "guarded"): (
        "The other peers learn this table's column names and types, sums over all peers' rows "
        "with noise added, and the model. The noise limits what they can learn about any one "
        "person, down to whether that person took part."
    ),
    ("rows", "open"): (
        "The other peers learn this table's column names and types, and exact values computed "
        "from its rows, with no noise. A curious peer can rebuild rows and labels from those."
    ),
    ("columns", "guarded"): (
        "The label owner and each guest learn which IDs they share, and which of those are "
        "labelled. No guest learns that of another. Training adds noise, which limits what any "
        "peer learns of one person's label or values to mu {mu:.3g}, if no two peers collude. "
        "Beyond that, for each labelled person and each one that it asks about later, the owner "
        "learns in which of at most 16 bands each guest's score lies. That is up to four bits of "
        "the person's values, which no noise hides, and the owner's labels decide what the score "
        "measures."
    ),
    ("columns", "open"): (
        "The peers learn which IDs they share, and exact values computed from this table, with no "
        "noise. The label owner gets exact scores for each person. A curious peer may rebuild "
        "columns or labels from those."
    ),
}
COMMON_IDS_NOTICE = (
    "Every peer also learns how many IDs each has, and which of its own IDs all peers have. So a "
    "guest can test whether the other guests have a person whom the label owner has."
)
DEALER_NOTICE = (
    "The dealer holds no data. It deals the others random numbers and noise, and is needed in "
    "training only."
)
UNENCRYPTED_NOTICE = (
    "Encryption is off: no sum is masked, no peer proves who it is, and anyone on the network "
    "can read all that this peer sends."
)
EXACT_SCORES_WARNING = (
    "this part of the model gives exact scores, which can reveal this peer's rows"
)


def describe_disclosure(plan: Plan, is_dealer: bool = False) -> str:
    """Return a notice of what a run of `plan` discloses about a peer's data.

    If `is_dealer`, the notice is for the dealer: a peer without data that supplies masks and noise.
    """
    level = "guarded" if plan.is_private else "open"
    sentences = [f"This run is {level} ({plan.strategy})."]
    if is_dealer:
        sentences.append(DEALER_NOTICE)
    else:
        sentences.append(DISCLOSURE_NOTICES[plan.split, level].format(mu=compute_mu(plan.epsilon)))
        if plan.split == "columns" and plan.strategy != "auto":
            sentences.append(COMMON_IDS_NOTICE)
    if plan.encryption != "on":
        sentences.append(UNENCRYPTED_NOTICE)
    return " ".join(sentences)


def needs_consent(plan: Plan) -> bool:
    """Return whether `plan` is non-private or unencrypted, so that no privacy budget covers it."""
    return not plan.is_private or plan.encryption == "off"


def require_consent(plan: Plan, consents: Collection[str]) -> None:
    """Raise InputError if `consents` has an unknown name, or lacks "open" and `plan` needs it.

    The consent "open" is the site's permission to train without differential privacy or
    without encryption.
    """
    for name in consents:
        if name not in CONSENT_NAMES:
            raise InputError(f"`allow` takes {' or '.join(CONSENT_NAMES)}, not {name!r}.")
    if needs_consent(plan) and "open" not in consents:
        reason = "is unencrypted" if plan.is_private else "is open, and can reveal this peer's rows"
        raise InputError(
            f"Refused: this run {reason}. Nothing was sent. If the data's owner agrees, "
            "add `allow=open`."
        )


def check_training_cap(plan: Plan, ledger: Ledger) -> None:
    """Raise InputError if `ledger` has an epsilon cap and no privacy budget covers `plan`."""
    if needs_consent(plan):
        _require_no_cap(ledger, "a run that is open or unencrypted")


def require_score_consent(consents: Collection[str]) -> None:
    """Raise InputError unless `consents` lets a guest send exact or unencrypted scores.

    A guest is a peer of a column split that has features but no labels. Such scores need the
    consent "open", whatever disclosure level the federation file states.
    """
    if "open" not in consents:
        raise InputError(
            f"Refused: {EXACT_SCORES_WARNING}. Nothing was sent. Train again or, if the data's "
            "owner agrees, add `allow=open`."
        )


def check_score_cap(ledger: Ledger) -> None:
    """Raise InputError if `ledger` has an epsilon cap, which rules out non-private scores."""
    _require_no_cap(ledger, "answers that are exact or unencrypted")


def _require_no_cap(ledger: Ledger, uncovered_disclosure: str) -> None:
    if ledger.cap:
        raise InputError(
            f"Refused: the ledger's cap is epsilon {ledger.cap:g}, and no budget covers "
            f"{uncovered_disclosure}. Nothing was sent. `peerfit ledger` shows and sets the cap."
        )


def resolve_max_ids(max_ids: int | None, row_count: int, min_default: int = 0) -> int:
    """Return the maximum number of IDs that another peer may submit to ID matching.

    Args:
        max_ids: The value of the `max_ids` option, which takes precedence.
        row_count: The size of this peer's table, which determines the default.
        min_default: A lower bound on the default.
    """
    from ..strategies.columns.alignment import get_default_id_limit

    return max_ids or max(get_default_id_limit(row_count), min_default)


def make_id_limit_check(max_ids: int, ledger: Ledger) -> Callable[[Mapping[str, int]], None]:
    """Return the callback that ID matching calls with the other peers' ID counts, by peer name.

    The callback raises InputError if a count exceeds `max_ids`. Otherwise it adds the counts to
    `ledger.queried_id_count`, and saves the ledger.
    """

    def check_id_counts(id_counts: Mapping[str, int]) -> None:
        for name, id_count in id_counts.items():
            if id_count > max_ids:
                raise InputError(
                    f"Refused: {name} asks about {id_count:,} IDs, and would learn which of them "
                    f"this peer has. The limit is {max_ids:,}. No ID was matched. If the data's "
                    "owner agrees, raise `max_ids`."
                )
        ledger.queried_id_count += sum(id_counts.values())
        ledger.save()

    return check_id_counts
