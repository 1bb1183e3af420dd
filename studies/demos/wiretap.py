"""A passive eavesdropper captures the traffic of every link, with encryption off and then on."""

from dataclasses import dataclass

import numpy as np

from ...communication.messages import Envelope
from ...datasets.builtin import load_digits_dataset
from ...reporting.html import render_template
from ..audit.horizontal import AttackEvaluator
from ..audit.traffic_capture import parse_captured_messages
from ..audit.transcript import Transcript
from .common import TEMPLATE_DIRECTORY, DemoResult, record_experiment
from .digits import HDSSL_OPTIONS, reconstruct_hdssl_digits

DISPLAYED_STEPS = ("columns", "means", "spreads", "curvature", "weights")
MAX_PREVIEW_LENGTH = 150
# A byte takes two hexadecimal digits and a space.
MAX_PREVIEW_BYTES = MAX_PREVIEW_LENGTH // 3


@dataclass(frozen=True)
class CapturedMessage:
    """One message on the wire. `preview` is its parsed content, or hexadecimal if encrypted."""

    link_name: str
    byte_count: int
    preview: str


def run_demo(seed: int) -> DemoResult:
    """Capture an `hdssl` run with encryption off and one with it on, partitioned with `seed`."""
    dataset = load_digits_dataset()
    setup, plaintext_transcript = record_experiment(
        dataset, seed=seed, encryption="off", **HDSSL_OPTIONS
    )
    _, encrypted_transcript = record_experiment(dataset, seed=seed, **HDSSL_OPTIONS)

    # Half of the test rows are the eavesdropper's auxiliary data, and the rest are controls.
    assert setup.test_dataset
    auxiliary_mask = np.arange(setup.test_dataset.row_count) % 2 == 0
    auxiliary_dataset = setup.test_dataset.take_rows(auxiliary_mask)
    control_dataset = setup.test_dataset.take_rows(~auxiliary_mask)
    plaintext_view = plaintext_transcript.build_wiretap_view(auxiliary_dataset)
    encrypted_view = encrypted_transcript.build_wiretap_view(auxiliary_dataset)
    evaluator = AttackEvaluator(setup, plaintext_view, control_dataset, None)
    reconstruction, (victim_index,) = reconstruct_hdssl_digits(evaluator)

    victim_name = setup.topology.peer_names[victim_index]
    plaintext_count = f"{len(plaintext_view.messages):,} of {len(plaintext_transcript.messages):,}"
    encrypted_count = f"{len(encrypted_view.messages):,} of {len(encrypted_transcript.messages):,}"
    summary_lines = [
        "Four peers train on handwritten digits with the papers' protocol. An eavesdropper "
        "records every link.",
        f"With encryption off, the wiretap reads {plaintext_count} messages, and reconstructs "
        f"{reconstruction.format_recovered_count()} of {victim_name}'s labelled digits.",
        f"With encryption on, the default, it reads {encrypted_count}. It still observes senders, "
        "receivers and message sizes.",
        "Encryption does not stop a curious peer: see `peerfit demo neighbour`.",
    ]
    html = render_template(
        TEMPLATE_DIRECTORY / "wiretap.html",
        plaintext_count=plaintext_count,
        encrypted_count=encrypted_count,
        plaintext_messages=_select_displayed_messages(plaintext_transcript),
        encrypted_messages=_select_displayed_messages(encrypted_transcript),
        reconstruction=reconstruction,
        victim_name=victim_name,
    )
    return DemoResult(summary_lines, html)


def _select_displayed_messages(transcript: Transcript) -> list[CapturedMessage]:
    """Return the first message of each of `DISPLAYED_STEPS`, as an eavesdropper observes it."""
    peer_names = transcript.jobs[0].topology.peer_names
    parsed_envelopes = parse_captured_messages(transcript.wire_bytes)
    messages_by_step: dict[str, CapturedMessage] = {}
    for index, (sender, receiver, envelope) in enumerate(transcript.messages):
        if envelope.step not in DISPLAYED_STEPS or envelope.step in messages_by_step:
            continue
        wire_bytes = transcript.wire_bytes[index]
        if index < len(parsed_envelopes):
            preview = _format_envelope(parsed_envelopes[index])[:MAX_PREVIEW_LENGTH]
        else:
            preview = wire_bytes[:MAX_PREVIEW_BYTES].hex(" ")
        messages_by_step[envelope.step] = CapturedMessage(
            link_name=f"{peer_names[sender]} to {peer_names[receiver]}",
            byte_count=len(wire_bytes),
            preview=f"{preview} …",
        )
    return list(messages_by_step.values())


def _format_envelope(envelope: Envelope) -> str:
    """Return the step name and fields of `envelope`, with long arrays abbreviated."""
    with np.printoptions(precision=2, suppress=True, threshold=6, linewidth=MAX_PREVIEW_LENGTH):
        fields = "; ".join(f"{name} = {value}" for name, value in envelope.message.items())
    return f"{envelope.step}: {fields}"
