"""Candidate values of ambiguous cells, and voting rules that select a column's format.

A *convention* is a rule for parsing ambiguous text: a decimal mark, or a day and month order.

A *vote margin* is a statistic that adding or removing one row changes by at most 1. A decision is
true for a margin above 1 and false for a margin of 0 or less. A margin in between raises
`AmbiguousFormatError`. One row can therefore cause an error, but cannot reverse a decision and so
change how the other rows are parsed.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from ...core.errors import InputError

# The number of cells of a column that are examined where inference uses a sample.
INFERENCE_SAMPLE_SIZE = 500
# A convention needs a margin of one vote per this many ambiguous cells. Fewer votes are treated
# as typing errors.
_AMBIGUOUS_CELLS_PER_VOTE = 50


class AmbiguousFormatError(InputError):
    """A column has more than one valid interpretation.

    Args:
        description: The ambiguity, without a final full stop.
        advice: How to resolve the ambiguity in a file, without a final full stop.
    """

    def __init__(self, description: str, advice: str) -> None:
        super().__init__(f"{description}. {advice}.")
        self.description = description


def exceeds_margin(vote_margin: float, ambiguity_error: AmbiguousFormatError) -> bool:
    """Return True if `vote_margin` is above 1, and False if it is 0 or less.

    In between, one row could reverse the result, so `ambiguity_error` is raised.
    """
    if 0 < vote_margin <= 1:
        raise ambiguity_error
    return vote_margin > 1


def select_convention(
    votes: Counter[str], default_convention: str | None, ambiguous_count: int, min_margin: int = 1
) -> str | None:
    """Return the parsing convention that `votes` support, or None if they are inconclusive.

    Args:
        votes: For each convention, the number of cells that no other convention can parse.
        default_convention: If not None, it is returned unless the other conventions together have
            more than half as many votes as it has.
        ambiguous_count: The number of cells whose value depends on the convention.
        min_margin: If the default is not returned, the winner must exceed the runner-up by more
            than this many votes, and have more than twice the runner-up's votes.
    """
    if default_convention:
        default_votes = votes[default_convention]
        if votes.total() - default_votes <= default_votes / 2:
            return default_convention
    ranking = votes.most_common(2)
    if not ranking:
        return None
    winner, winner_votes = ranking[0]
    runner_up_votes = ranking[1][1] if len(ranking) > 1 else 0
    required_margin = max(min_margin, runner_up_votes, ambiguous_count / _AMBIGUOUS_CELLS_PER_VOTE)
    return winner if winner_votes - runner_up_votes > required_margin else None


@dataclass(frozen=True)
class ParseCandidates:
    """The numeric value of each of `text_count` strings under each parsing convention.

    Attributes:
        conventions: The names of the conventions, such as `decimal-point` and `decimal-comma`.
        values: Shape `(convention_count, text_count)`. NaN where a convention cannot parse a text.
        inexact_mask: Shape `(text_count,)`. True for a text such as `>90`, which has a value in a
            numeric column but is no evidence that the column is numeric.
        indices_by_unit: For each unit or currency, the indices of the texts that have it.
    """

    conventions: tuple[str, ...]
    values: np.ndarray
    inexact_mask: np.ndarray
    indices_by_unit: dict[str, list[int]]

    @property
    def ambiguous_mask(self) -> np.ndarray:
        """True for each text that has different values under two conventions."""
        return np.fmin.reduce(self.values) < np.fmax.reduce(self.values)

    @property
    def parseable_mask(self) -> np.ndarray:
        """True for each text that at least one convention can parse."""
        return ~np.isnan(self.values).all(axis=0)

    def count_votes(self, text_counts: np.ndarray) -> Counter[str]:
        """Count, for each number or date convention, the cells that only it can parse.

        `text_counts` is the number of cells that contain each text, with shape `(text_count,)`.
        """
        is_parsed = ~np.isnan(self.values)
        is_only_parse = is_parsed & (is_parsed.sum(axis=0) == 1)
        vote_counts = is_only_parse @ text_counts
        return Counter(dict(zip(self.conventions, vote_counts.tolist(), strict=True)))

    def count_units(self, text_counts: np.ndarray) -> Counter[str]:
        """Count the cells in each unit that occurs. The key for numbers without a unit is `""`.

        `text_counts` is the number of cells that contain each text, with shape `(text_count,)`.
        """
        unit_counts = Counter[str]()
        for unit, indices in self.indices_by_unit.items():
            unit_counts[unit] = int(text_counts[indices].sum())
        unit_counts[""] = int(text_counts[self.parseable_mask].sum()) - unit_counts.total()
        return +unit_counts

    def select_values(self, convention: str | None, unit: str) -> np.ndarray:
        """Return the parsed value of each cell text, with shape `(text_count,)`.

        `convention` is the column's decimal mark or day and month order, and `unit` is its unit.
        A text that only another convention can parse keeps that value. A text in another unit is
        NaN, except that currencies (upper-case units) are accepted if `unit` is empty.
        """
        values = np.fmax.reduce(self.values)
        if convention in self.conventions:
            convention_values = self.values[self.conventions.index(convention)]
            values = np.where(np.isnan(convention_values), values, convention_values)
        for text_unit, indices in self.indices_by_unit.items():
            is_accepted_currency = not unit and text_unit.isupper()
            if text_unit != unit and not is_accepted_currency:
                values[indices] = np.nan
        return values
