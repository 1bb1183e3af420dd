"""The data for the privacy statement in a real peer's report, for data-protection officers."""

import math
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from ..peers.consent import describe_disclosure
from ..peers.site import Site
from ..privacy.dp.accountant import compute_max_membership_accuracy
from ..privacy.dp.ledger import read_ledger
from ..strategies.peer import Result


def build_privacy_statement(site: Site, result: Result) -> dict[str, Any]:
    """Return the privacy statement (the summary's `officer` key) for `result`, trained at `site`.

    The key `run` is this run's privacy budget, and `total` is that of all runs in the site's
    ledger. Both are None for a run that is not differentially private.
    """
    plan = site.federation.plan
    ledger = read_ledger(site.identity_directory)
    releases = result.details.get("releases", ())
    run_budget = None
    total_budget = None
    if plan.is_private:
        run_budget = _summarise_budget(
            result.details.get("mu", 0), result.details.get("epsilon", 0)
        )
        total_budget = _summarise_budget(ledger.spent_budget.mu, ledger.spent_budget.epsilon)
    return {
        "site": site.name,
        "peers": list(site.federation.topology.peer_names),
        "federation": site.federation.fingerprint,
        "date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "version": version("peerfit"),
        "split": plan.split,
        "disclosure": describe_disclosure(plan),
        "released": list(dict.fromkeys(release["what"] for release in releases)),
        "id": plan.id,
        "colluders": plan.colluders,
        "encrypted": plan.encryption == "on",
        "run": run_budget,
        "total": total_budget,
        "runs": len(ledger.spent_budget.mu_per_run),
        "open_runs": ledger.non_private_run_count,
        "cap": ledger.cap,
    }


def _summarise_budget(mu: float, epsilon: float) -> dict[str, float]:
    """Return `mu` and `epsilon`, with the maximum accuracy of membership inference in percent."""
    # Rounded up to one decimal, because the report states it as an upper bound.
    membership_percent = math.ceil(1000 * compute_max_membership_accuracy(mu)) / 10
    return {"mu": mu, "epsilon": epsilon, "membership_percent": membership_percent}
