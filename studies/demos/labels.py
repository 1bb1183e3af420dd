"""Label inference on a column split: VDSSL broadcasts the labels, and `auto` does not."""

from dataclasses import dataclass

from ...datasets.builtin import load_wdbc
from ...datasets.labels import encode_labels
from ...reporting.html import render_template
from ..audit.metrics import Finding
from ..audit.vertical import (
    evaluate_label_inference,
    get_labelled_rows,
    infer_labels,
    list_peers_without_labels,
)
from .common import TEMPLATE_DIRECTORY, DemoResult, compute_test_error, record_experiment

LABELLED_FRACTION = 0.4


@dataclass(frozen=True)
class LabelInferenceResult:
    """The result of the label inference attack on one training run.

    Attributes:
        finding: The attack's success rate and chance rate.
        test_error: The trained model's error rate on the test set.
        classes: The class names.
        patients: The ID, true class index and inferred class index of each labelled row.
    """

    finding: Finding
    test_error: float
    classes: tuple[str, ...]
    patients: list[tuple[str, int, int]]


def run_demo(seed: int) -> DemoResult:
    """Compare label inference against `vdssl` and `auto` on WDBC, partitioned with `seed`."""
    vdssl = _run_label_inference("vdssl", seed)
    auto = _run_label_inference("auto", seed)
    summary_lines = [
        "Four peers hold different measurements of the same tumours. Only one has the diagnoses.",
        f"Under the papers' protocol (vdssl), another peer reads {vdssl.finding.success:.0%} of "
        f"the {vdssl.finding.targets} diagnoses from the first sum.",
        f"Under the default (auto), the same attack gets {auto.finding.success:.0%} right, "
        f"where chance is {auto.finding.chance:.0%}.",
        f"The test errors are {vdssl.test_error:.1%} for vdssl and {auto.test_error:.1%} for the "
        "default.",
    ]
    html = render_template(TEMPLATE_DIRECTORY / "labels.html", vdssl=vdssl, auto=auto)
    return DemoResult(summary_lines, html)


def _run_label_inference(strategy: str, seed: int) -> LabelInferenceResult:
    """Train with `strategy`, and infer the labels from the view of one peer that has none."""
    setup, transcript = record_experiment(
        load_wdbc(), seed=seed, split="columns", strategy=strategy, labelled=LABELLED_FRACTION
    )
    adversary_view = transcript.build_peer_view(list_peers_without_labels(setup)[:1])
    labelled_rows = get_labelled_rows(setup)
    y_true = encode_labels(labelled_rows, setup.plan.classes).astype(int)
    y_inferred = infer_labels(adversary_view, labelled_rows.row_count)
    assert y_inferred is not None and labelled_rows.ids is not None
    return LabelInferenceResult(
        finding=evaluate_label_inference(setup, adversary_view),
        test_error=compute_test_error(setup, transcript),
        classes=setup.plan.classes,
        patients=list(zip(labelled_rows.ids, y_true, y_inferred, strict=True)),
    )
