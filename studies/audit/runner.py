"""Runs every applicable attack on a simulated federation, and formats the results."""

from dataclasses import asdict
from importlib import import_module
from typing import Any

from ...core.errors import InputError
from ...core.threads import limit_blas_threads
from ...peers.job import ignore_event
from ...strategies.peer import ProgressCallback
from ...workflows.experiment import ExperimentSetup
from .horizontal import audit_row_split
from .metrics import AuditResult, Finding
from .vertical import audit_column_split


def run_audit(
    experiment: ExperimentSetup, colluder_count: int = 1, progress: ProgressCallback = ignore_event
) -> AuditResult:
    """Train `experiment` in this process, and return the results of all attacks on it.

    Args:
        experiment: The federation to audit. Its test rows are the control.
        colluder_count: The number of semi-honest peers that combine their views.
        progress: Receives a status message and the completed fraction.
    """
    data_peer_count = sum(
        partition.row_count > 0 or partition.ids is not None for partition in experiment.partitions
    )
    if experiment.topology.peer_count < 2:
        raise InputError("An audit needs two peers or more: one to attack, and one with rows.")
    if not 1 <= colluder_count < max(data_peer_count, 2):
        raise InputError(
            f"Of {data_peer_count} peers, 1 to {data_peer_count - 1} can collude, "
            f"not {colluder_count}. Change `colluders`."
        )
    if experiment.test_dataset is None or experiment.test_dataset.row_count < 2:
        raise InputError(
            "An audit needs at least two labelled test rows as its control. Raise `test`."
        )
    import_module("scipy.optimize")  # The thread limit applies only to libraries already loaded.
    with limit_blas_threads():
        if experiment.plan.split == "rows":
            return audit_row_split(experiment, colluder_count, progress)
        return audit_column_split(experiment, colluder_count, progress)


def build_audit_json(experiment: ExperimentSetup, audit_result: AuditResult) -> dict[str, Any]:
    """Return the output of `peerfit audit --json` for the `audit_result` of `experiment`."""
    return {
        "strategy": experiment.plan.strategy,
        "disclosure": experiment.plan.disclosure,
        "encryption": experiment.plan.encryption,
        "peers": experiment.topology.peer_count,
        "measured_mu": audit_result.measured_mu,
        "attacks": [
            asdict(finding) | {"beats_chance": finding.beats_chance}
            for finding in audit_result.findings
        ],
    }


def summarise_findings(experiment: ExperimentSetup, audit_result: AuditResult) -> list[str]:
    """Return lines for the terminal that summarise the `audit_result` of `experiment`."""
    is_private = experiment.plan.is_private
    significant_findings = [finding for finding in audit_result.findings if finding.beats_chance]
    lines = _summarise_recovery(significant_findings, is_private)
    if any(finding.goal == "membership" for finding in significant_findings):
        line = "Someone who already has a row can infer, better than chance, whether it was used."
        if is_private:
            line += " A smaller `epsilon` makes that harder."
        lines.append(line)
    measured_mu = audit_result.measured_mu
    if measured_mu is not None:
        line = f"Canary rows show that mu is at least {measured_mu:.2f}, at 95% confidence."
        if audit_result.mu:
            relation = "more than" if measured_mu > audit_result.mu else "within"
            line += f" That is {relation} the budget of mu {audit_result.mu:.3g}."
        lines.append(line)
    return lines


def _summarise_recovery(significant_findings: list[Finding], is_private: bool) -> list[str]:
    """Return summary lines that name the strongest of `significant_findings` for each attack goal.

    The goals are rows, columns and labels. `is_private`, whether the run added noise, selects the
    caveats that follow.
    """
    lines = []
    for goal in ("rows", "columns", "labels"):
        findings = [finding for finding in significant_findings if finding.goal == goal]
        if findings:
            strongest = max(findings, key=_count_hits_above_chance)
            lines.append(
                f"{goal.capitalize()} leak: as {strongest.adversary}, {strongest.name} recovered "
                f"{round(strongest.success * strongest.targets):,} of {strongest.targets:,}."
            )
    if is_private and any(finding.goal == "columns" for finding in significant_findings):
        lines.append(
            "That came from bands (quantised scores), which by design disclose up to four bits "
            "about each person to the owner."
        )
    if not lines:
        lines.append("No attack recovered significantly more rows or labels than chance.")
        if not is_private:
            lines.append("But this run adds no noise, so a stronger attack may well succeed.")
    return lines


def _count_hits_above_chance(finding: Finding) -> float:
    return (finding.success - finding.chance) * finding.targets
