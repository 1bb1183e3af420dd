"""Row reconstruction by an honest-but-curious peer: it succeeds on HDSSL and fails on `auto`."""

from ...datasets.builtin import load_digits_dataset
from ...reporting.html import render_template
from ...workflows.experiment import ExperimentSetup
from ..audit.horizontal import AttackEvaluator, reconstruct_from_releases
from ..audit.transcript import Transcript
from .common import TEMPLATE_DIRECTORY, DemoResult, compute_test_error, record_experiment
from .digits import (
    HDSSL_OPTIONS,
    DigitReconstruction,
    get_displayed_digits,
    reconstruct_hdssl_digits,
    render_nearest_images,
)


def run_demo(seed: int) -> DemoResult:
    """Compare digit reconstruction against `hdssl` and `auto`, on rows partitioned with `seed`.

    The adversary is the peer at the root of the aggregation tree.
    """
    dataset = load_digits_dataset()
    hdssl_setup, hdssl_transcript = record_experiment(dataset, seed=seed, **HDSSL_OPTIONS)
    adversary_index = hdssl_setup.topology.spanning_tree.root
    hdssl_evaluator = _build_evaluator(hdssl_setup, hdssl_transcript, adversary_index)
    hdssl_reconstruction, (victim_index,) = reconstruct_hdssl_digits(hdssl_evaluator)

    # The same seed gives the same partitions and test set, so both attacks target the same rows.
    auto_setup, auto_transcript = record_experiment(dataset, seed=seed)
    auto_evaluator = _build_evaluator(auto_setup, auto_transcript, adversary_index)
    guesses = reconstruct_from_releases(auto_evaluator)
    victim_rows = auto_evaluator.sample_victim_rows([victim_index])
    auto_reconstruction = DigitReconstruction.from_guesses(auto_evaluator, guesses, victim_rows)

    # The baseline with no attack: the adversary's local digits that are nearest to the victim's.
    adversary_digits = auto_evaluator.view.auxiliary_datasets[0].features
    baseline_images = render_nearest_images(
        auto_evaluator, get_displayed_digits(victim_rows), adversary_digits
    )

    adversary_name = hdssl_setup.topology.peer_names[adversary_index]
    victim_name = hdssl_setup.topology.peer_names[victim_index]
    hdssl_error = compute_test_error(hdssl_setup, hdssl_transcript)
    auto_error = compute_test_error(auto_setup, auto_transcript)
    summary_lines = [
        f"Four peers train on handwritten digits. {adversary_name} follows the protocol, but "
        "analyses what it receives.",
        "Under the papers' protocol (hdssl), it reconstructs "
        f"{hdssl_reconstruction.format_recovered_count()} of {victim_name}'s labelled digits, "
        "with encryption on.",
        "Under the default (auto, guarded), a similar attack reconstructs "
        f"{auto_reconstruction.format_recovered_count()}.",
        f"The test errors are {hdssl_error:.1%} for hdssl and {auto_error:.1%} for the default.",
    ]
    html = render_template(
        TEMPLATE_DIRECTORY / "neighbour.html",
        adversary_name=adversary_name,
        victim_name=victim_name,
        hdssl_reconstruction=hdssl_reconstruction,
        auto_reconstruction=auto_reconstruction,
        baseline_images=baseline_images,
        hdssl_error=hdssl_error,
        auto_error=auto_error,
        mu=auto_transcript.results[0].details["mu"],
    )
    return DemoResult(summary_lines, html)


def _build_evaluator(
    setup: ExperimentSetup, transcript: Transcript, adversary_index: int
) -> AttackEvaluator:
    """Return an evaluator for the view of peer `adversary_index`, with test rows as controls."""
    assert setup.test_dataset
    adversary_view = transcript.build_peer_view([adversary_index])
    return AttackEvaluator(setup, adversary_view, setup.test_dataset, None)
