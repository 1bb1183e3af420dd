"""The tables and sentences that present a run's results, in the terminal and the HTML report.

A `summary` is the content of `result.json`. An `evaluation` is the result of `evaluate_model`.
All peers get the same shared model. A site model is that model adapted to one peer's rows.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ..core.errors import Outcome
from .result import RunSummary

# The header followed by the rows, or an empty list if there is nothing to show.
type TextTable = list[list[str]]
type Metrics = dict[str, Any]

SITE_MODEL_PRIVACY_NOTICE = (
    "site.safetensors is as private as the rows that it was trained on. "
    "Share only model.safetensors."
)
METRIC_LABELS = {
    "skill": "Skill",
    "error": "Error rate",
    "auc": "AUC",
    "average_precision": "Average precision",
    "log_loss": "Log loss",
    "calibration_slope": "Calibration slope",
    "rmse": "RMSE",
    "mae": "MAE",
    "flagged": "Flagged",
    "recall": "Sensitivity",
    "precision": "Precision",
    "specificity": "Specificity",
}
THRESHOLD_METRIC_NAMES = ("flagged", "recall", "precision", "specificity")
PERCENTAGE_METRIC_NAMES = ("skill", "error", *THRESHOLD_METRIC_NAMES)
THREE_DECIMAL_METRIC_NAMES = ("auc", "average_precision", "log_loss", "calibration_slope")
# Any other metric is shown as an integer in this range, and with four significant digits outside.
MIN_INTEGER_FORMAT_VALUE = 1000
MAX_INTEGER_FORMAT_VALUE = 1e15
BYTE_UNITS = ("bytes", "kB", "MB", "GB")

BASELINE_LABEL = "Constant baseline"
GAIN_LABEL = "Gain (95% CI)"
VERDICT_LABELS = {"helped": "helped", "hurt": "did harm", "unclear": "too close to tell"}
VERDICT_HEADLINES = {
    "helped": "Joining helped",
    "hurt": "Training alone did better",
    "unclear": "Too close to tell",
}
METHOD_LABELS_BY_SPLIT = {
    "rows": {
        "alone": "Alone",
        "shared": "Together: shared model",
        "site": "Together: site model",
        "pooled": "Pooled in one place",
    },
    "columns": {
        "alone": "Alone (the label owner)",
        "shared": "Together",
        "pooled": "Pooled in one place",
    },
}


def format_metric(value: float | None, metric_name: str = "") -> str:
    """Format `value` in the style of the metric `metric_name`, or as "n/a" if it is None."""
    if value is None:
        return "n/a"
    if metric_name in PERCENTAGE_METRIC_NAMES:
        return f"{value:z.1%}"
    if metric_name in THREE_DECIMAL_METRIC_NAMES:
        return f"{value:z.3f}"
    if MIN_INTEGER_FORMAT_VALUE <= abs(value) < MAX_INTEGER_FORMAT_VALUE:
        return f"{value:,.0f}"
    return f"{value:z.4g}"


def format_byte_count(byte_count: float) -> str:
    """Format `byte_count` with three significant digits and a decimal unit, such as "3.13 MB"."""
    digit_count = len(str(int(byte_count)))
    unit_index = min((digit_count - 1) // 3, len(BYTE_UNITS) - 1)
    return f"{byte_count / 1000**unit_index:.3g} {BYTE_UNITS[unit_index]}"


def format_headline(summary: RunSummary) -> str:
    """Return a sentence with the strategy, outcome, traffic and duration in `summary`."""
    if summary["outcome"] != Outcome.CONVERGED:
        outcome = "hit the round limit at"
    elif summary["history"]:
        outcome = "converged after"
    else:
        outcome = "finished after"
    return (
        f"{summary['strategy']} on {summary['peers']} peers {outcome} {summary['exchanges']:,} "
        f"exchanges ({format_byte_count(summary['bytes'])}, {summary['seconds']:.2f} s)."
    )


def build_summary_tables(summary: RunSummary) -> list[TextTable]:
    """Return the tables of `summary` by training method, by site and by privacy budget."""
    return [build_comparison_table(summary), build_site_table(summary), build_sweep_table(summary)]


def build_comparison_table(summary: RunSummary) -> TextTable:
    """Return each training method's test metrics from `summary`.

    With no test set, the table has the strategy's own estimate of its error, if there is one.
    """
    error_name = "error" if summary["task"] == "classification" else "rmse"
    error_label = "error" if error_name == "error" else "RMSE"
    test = summary.get("test")
    if not test:
        estimate = summary.get("estimate", {}).get("together")
        if estimate is None:
            return []
        return [
            ["Trained", f"Estimated {error_label}"],
            ["Together", format_metric(estimate, error_name)],
        ]

    def format_row(label: str, skill: float | None, auc: float | None, error: float) -> list[str]:
        auc_cells = [format_metric(auc, "auc")] if "auc" in test else []
        return [label, format_metric(skill, "skill"), *auc_cells, format_metric(error, error_name)]

    score_names = ["skill", "auc"] if "auc" in test else ["skill"]
    table = [
        ["Trained", *_get_labels(score_names), f"Test {error_label} ({test['rows']:,} rows)"],
        format_row(BASELINE_LABEL, skill=0, auc=0.5, error=test["constant"]),
    ]
    for method, label in METHOD_LABELS_BY_SPLIT[summary["split"]].items():
        if method in test["skill"]:
            auc = test.get("auc", {}).get(method)
            table.append(format_row(label, test["skill"][method], auc, test["loss"][method]))
    return table


def build_site_table(summary: RunSummary) -> TextTable:
    """Return each site's skill score alone and federated, if `summary` covers several sites."""
    rows = [
        [member["name"], f"{member['labelled']:,}", *_format_comparison(member["test"], "alone")]
        for member in summary.get("members", [])
        if "test" in member
    ]
    if len(rows) < 2:
        return []
    return [["Site", "Labels", "Skill alone", "Site model", GAIN_LABEL, "Joining"], *rows]


def build_sweep_table(summary: RunSummary) -> TextTable:
    """Return the shared and site models' skill scores at each budget of `summary`'s sweep."""
    rows = []
    for run in summary.get("sweep", []):
        budget = f"epsilon {run['epsilon']:g}" if run["epsilon"] else "open"
        rows.append([budget, *_format_comparison(run, "shared")])
    return _add_header(["Budget", "Shared skill", "Site skill", GAIN_LABEL, "Joining"], rows)


def build_contribution_table(summary: RunSummary) -> TextTable:
    """Return each peer's contribution to the skill score, if `summary` is of a column split."""
    rows = [[name, f"{gain:.1%}"] for name, gain in summary.get("contributions", {}).items()]
    return _add_header(["Peer", "Skill that its columns add, on the test rows"], rows)


def format_matched_id_count(summary: RunSummary) -> str:
    """Return a sentence with the number of matched IDs in `summary`, or "" for a row split."""
    return f"{summary['matched']:,} IDs are held by all peers." if "matched" in summary else ""


def format_comparison_result(summary: RunSummary) -> str:
    """Return the sentences that say whether the site models in `summary` beat training alone."""
    test = summary.get("test")
    if not test:
        return _format_result_without_test_set(summary)
    gain = test["gain"]
    if not gain:
        return "Too close to tell: there are too few test rows, or too few of the rarer outcomes."
    site_skill = format_metric(test["skill"]["site"], "skill")
    local_skill = format_metric(test["skill"]["alone"], "skill")
    result = (
        f"{VERDICT_HEADLINES[test['verdict']]}: the {_describe_skill(summary)} is {site_skill}, "
        f"against {local_skill} alone. The 95% confidence interval (CI) of the gain is "
        f"{100 * gain['low']:+.1f} to {100 * gain['high']:+.1f} percentage points."
    )
    verdict_counts = Counter(
        member["test"]["verdict"] for member in summary.get("members", []) if "test" in member
    )
    if verdict_counts["hurt"] and test["verdict"] != "hurt":
        result += (
            f" But {verdict_counts['hurt']} of {verdict_counts.total()} sites did better alone."
        )
    return result


def _format_result_without_test_set(summary: RunSummary) -> str:
    """Return the training skill score in `summary`, if any, and advice to hold out test rows."""
    advice = "To learn whether joining helped, hold out test rows with --test 0.25."
    evaluation = summary.get("evaluation")
    if not evaluation:
        is_simulation = "members" in summary
        return advice if is_simulation else ""
    skill = format_metric(evaluation["skill"], "skill")
    return (
        f"On the training rows, the {_describe_skill(summary)} is {skill}, which is an optimistic "
        f"estimate. {advice}"
    )


def _describe_skill(summary: RunSummary) -> str:
    return "skill (Brier skill score)" if summary["task"] == "classification" else "skill (R²)"


def build_evaluation_tables(evaluation: Metrics) -> list[TextTable]:
    """Return the tables of `evaluation` by metric, by threshold, by class and by subgroup."""
    return [
        build_metric_table(evaluation),
        build_threshold_table(evaluation),
        build_class_table(evaluation),
        build_subgroup_table(evaluation),
    ]


def build_metric_table(evaluation: Metrics) -> TextTable:
    """Return each metric in `evaluation`, with its confidence interval and the baseline's value."""
    skill_label = "Skill (R²)" if "rmse" in evaluation else "Skill (Brier skill score)"
    labels = METRIC_LABELS | {"skill": skill_label}
    rows = [
        [
            label,
            format_metric(evaluation[name], name),
            _format_confidence_interval(evaluation, name),
            format_metric(evaluation["baseline"][name], name),
        ]
        for name, label in labels.items()
        if name in evaluation["baseline"]
    ]
    return [["Metric", "Model", "95% confidence interval", BASELINE_LABEL], *rows]


def build_threshold_table(evaluation: Metrics) -> TextTable:
    """Return the metrics at each threshold in `evaluation` that flags some rows but not all.

    Of several thresholds that flag the same rows, only the highest is shown.
    """
    metrics_by_flagged_fraction = {
        metrics["flagged"]: metrics for metrics in evaluation.get("thresholds", [])
    }
    rows = [
        [f"{metrics['threshold']:g}", *_format_metrics(metrics, THRESHOLD_METRIC_NAMES)]
        for flagged_fraction, metrics in metrics_by_flagged_fraction.items()
        if 0 < flagged_fraction < 1
    ]
    if not rows:
        return []
    return [[f"Flag {evaluation['positive']} from", *_get_labels(THRESHOLD_METRIC_NAMES)], *rows]


def build_class_table(metrics: Metrics | RunSummary) -> TextTable:
    """Return each class's row count, sensitivity and precision, from `metrics["classes"]`."""
    metric_names = ("recall", "precision")
    rows = [
        [entry["name"], f"{entry['rows']:,}", *_format_metrics(entry, metric_names)]
        for entry in metrics.get("classes", [])
    ]
    return _add_header(["Class", "Rows", *_get_labels(metric_names)], rows)


def build_subgroup_table(evaluation: Metrics) -> TextTable:
    """Return the metrics of each subgroup in `evaluation`, and its constant baseline's error."""
    if not evaluation.get("groups"):
        return []
    if "rmse" in evaluation:
        metric_names = ["mae", "rmse"]
    else:
        metric_names = [
            name for name in ("auc", "recall", "precision", "error") if name in evaluation
        ]
    error_name = metric_names[-1]
    table = [[evaluation["by"], "Rows", "Skill (95% CI)", *_get_labels(metric_names), "Baseline"]]
    for subgroup_name, metrics in evaluation["groups"].items():
        skill = format_metric(metrics["skill"], "skill")
        table.append(
            [
                subgroup_name or "(blank)",
                f"{metrics['rows']:,}",
                f"{skill} ({_format_confidence_interval(metrics, 'skill')})",
                *_format_metrics(metrics, metric_names),
                format_metric(metrics["constant"], error_name),
            ]
        )
    return table


def format_centralised_gap(summary: RunSummary) -> str:
    """Return a sentence with the distance from the centralised solution in `summary`, or "".

    It is "" for `auto`: the distance is meaningful only if federated and centralised training
    solve the same objective.
    """
    gap = summary.get("gap_to_pooled")
    if gap is None or summary["strategy"] == "auto":
        return ""
    return f"The relative gap to the pooled solution is {gap:.1e}."


def format_privacy_notice(summary: RunSummary) -> str:
    """Return the privacy guarantee of the run in `summary`, or the reason why it has none."""
    if summary["disclosure"] == "open":
        notice = "Open: no noise was added, so another peer could rebuild rows from what it saw."
    elif summary["protected"] and "epsilon" in summary:
        notice = _format_privacy_total(summary["epsilon"], summary.get("officer"))
        if summary["split"] == "columns":
            notice += (
                " In addition, each guest sends the owner a score for each person, quantised to "
                "one of at most 16 bands."
            )
    else:
        notice = summary.get("unprotected_reason") or format_seeded_run_warning("--seed")
    if summary["encryption"] == "off":
        notice += " Encryption was off: anyone on the network could read the messages."
    return notice


def _format_privacy_total(run_epsilon: float, privacy_statement: dict[str, Any] | None) -> str:
    """Return a sentence that states the privacy guarantee of a run with budget `run_epsilon`.

    With a `privacy_statement`, which a simulation lacks, it covers all the runs in the ledger.
    """
    run_text = format_metric(float(f"{run_epsilon:.2g}"))
    sentence = f"Privacy: epsilon {run_text} for any one person, at delta 1e-5."
    if not privacy_statement:
        return sentence
    if privacy_statement["runs"] > 1:
        sentence = (
            f"Privacy: epsilon {privacy_statement['total']['epsilon']:.3g} for any one person, at "
            f"delta 1e-5, over this identity's {privacy_statement['runs']} runs. This run's budget "
            f"was epsilon {run_text}."
        )
    if open_run_count := privacy_statement["open_runs"]:
        sentence += f" No budget covers this identity's open or unencrypted runs: {open_run_count}."
    return sentence


def format_seeded_run_warning(option_name: str) -> str:
    """Return the warning that the seed option `option_name` voids the privacy guarantee."""
    return (
        f"A seeded run: {option_name} makes the noise reproducible, so this model is not "
        f"protected. Omit {option_name} to train a protected model."
    )


def _add_header(header: list[str], rows: list[list[str]]) -> TextTable:
    """Return `header` followed by `rows`, or an empty table if there are no rows."""
    return [header, *rows] if rows else []


def _get_labels(metric_names: Iterable[str]) -> list[str]:
    return [METRIC_LABELS[name] for name in metric_names]


def _format_metrics(metrics: Metrics, metric_names: Iterable[str]) -> list[str]:
    return [format_metric(metrics[name], name) for name in metric_names]


def _format_comparison(comparison: Metrics, other_method: str) -> list[str]:
    """Return 4 cells: the skill scores of `other_method` and the site model, gain and verdict."""
    return [
        format_metric(comparison["skill"][other_method], "skill"),
        format_metric(comparison["skill"]["site"], "skill"),
        _format_gain(comparison["gain"]),
        VERDICT_LABELS[comparison["verdict"]],
    ]


def _format_gain(gain: dict[str, float] | None) -> str:
    """Format a `gain` in skill score and its confidence interval in percentage points."""
    if not gain:
        return "too few rows"
    interval = f"{100 * gain['low']:+z.1f} to {100 * gain['high']:+z.1f}"
    return f"{100 * gain['value']:+z.1f} ({interval})"


def _format_confidence_interval(metrics: Metrics, metric_name: str) -> str:
    interval = metrics["intervals"][metric_name]
    if not interval:
        return "n/a"
    lower, upper = interval
    return f"{format_metric(lower, metric_name)} to {format_metric(upper, metric_name)}"
