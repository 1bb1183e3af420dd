"""Reconstruction and rendering of handwritten digits, for the wiretap and neighbour demos."""

import base64
import io
from dataclasses import dataclass
from typing import Self

import numpy as np
from matplotlib.image import imsave

from ...datasets.dataset import Dataset
from ...datasets.table import Table
from ..audit.admm_leakage import Eavesdropper
from ..audit.horizontal import AttackEvaluator

IMAGE_SHAPE = (8, 8)
MAX_PIXEL_VALUE = 16
DISPLAYED_DIGIT_COUNT = 16
# With more hidden nodes than pixels, the transmitted sums determine the pixel values.
HDSSL_OPTIONS = {"strategy": "hdssl", "settings": {"nodes": 150}}


@dataclass(frozen=True)
class DigitReconstruction:
    """The result of a reconstruction attack on a victim's digits.

    Attributes:
        recovered_mask: Shape `(victim_row_count,)`. True for each digit that was reconstructed.
        control_recovered_mask: The same for control digits, on which no peer trained.
        original_images: Data URLs of the victim's first `DISPLAYED_DIGIT_COUNT` digits.
        nearest_guess_images: Data URLs of the guess nearest to each of those digits, whether or
            not it counts as a reconstruction.
    """

    recovered_mask: np.ndarray
    control_recovered_mask: np.ndarray
    original_images: list[str]
    nearest_guess_images: list[str]

    @classmethod
    def from_guesses(cls, evaluator: AttackEvaluator, guesses: Table, victim_rows: Dataset) -> Self:
        """Score `guesses` against `victim_rows` and the control rows of `evaluator`."""
        metric = evaluator.distance_metric
        control_digits = evaluator.control_dataset.features
        displayed_digits = get_displayed_digits(victim_rows)
        return cls(
            recovered_mask=metric.compute_recovered_mask(victim_rows.features, guesses),
            control_recovered_mask=metric.compute_recovered_mask(control_digits, guesses),
            original_images=render_digit_images(displayed_digits),
            nearest_guess_images=render_nearest_images(evaluator, displayed_digits, guesses),
        )

    def format_recovered_count(self) -> str:
        """Return the reconstructed and total digit counts, as in `31 of 34`."""
        return f"{int(self.recovered_mask.sum())} of {len(self.recovered_mask)}"


def reconstruct_hdssl_digits(
    evaluator: AttackEvaluator,
) -> tuple[DigitReconstruction, tuple[int, ...]]:
    """Reconstruct a peer's labelled digits from the first Gram matrix that it sent in HDSSL.

    The attack uses only the adversary's view in `evaluator`. Returns the reconstruction, and the
    indices of the peers whose rows the matrix sums.
    """
    eavesdropper = Eavesdropper(evaluator.view)
    gram = eavesdropper.extract_gram()
    assert gram
    guesses = eavesdropper.invert_gram(gram, evaluator.rng)
    victim_rows = evaluator.sample_victim_rows(gram.victim_peers)
    return DigitReconstruction.from_guesses(evaluator, guesses, victim_rows), gram.victim_peers


def get_displayed_digits(dataset: Dataset) -> Table:
    """Return the features of the first `DISPLAYED_DIGIT_COUNT` rows of `dataset`."""
    return dataset.features.take_rows(slice(DISPLAYED_DIGIT_COUNT))


def render_nearest_images(
    evaluator: AttackEvaluator, digits: Table, candidates: Table
) -> list[str]:
    """Return, for each row of `digits`, a PNG data URL of the nearest row of `candidates`.

    Distance is measured by the metric of `evaluator`.
    """
    nearest_indices = evaluator.distance_metric.find_nearest_guesses(digits, candidates)[0]
    return render_digit_images(candidates.take_rows(nearest_indices))


def render_digit_images(digits: Table) -> list[str]:
    """Return a PNG data URL for each row of `digits`, whose 64 columns are 8 x 8 pixels."""
    pixel_names = sorted(column.name for column in digits.columns)
    data_urls = []
    for pixels in digits.to_numeric_matrix(pixel_names):
        png = io.BytesIO()
        imsave(png, pixels.reshape(IMAGE_SHAPE), vmin=0, vmax=MAX_PIXEL_VALUE, cmap="gray_r")
        data_urls.append("data:image/png;base64," + base64.b64encode(png.getvalue()).decode())
    return data_urls
