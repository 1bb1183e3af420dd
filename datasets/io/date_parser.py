"""Parsing of dates and times into days since 1970-01-01. A time alone is a fraction of a day."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache

import numpy as np

from .arrow import CellArray, match_pattern, take_cells
from .format_inference import ParseCandidates

EPOCH = datetime(1970, 1, 1)
DAY = timedelta(days=1)
SECONDS_PER_DAY = 86400

_DAY_FIRST = "day-first"
_MONTH_FIRST = "month-first"
# The convention under which `18.00.00` is a time of day.
_CLOCK = "clock"
_CONVENTIONS = _DAY_FIRST, _MONTH_FIRST, _CLOCK
# The key of a value that is the same under every convention.
_ANY_CONVENTION = ""

# A vectorised filter: texts that do not match it are not passed to the slower Python parser.
_POSSIBLE_DATE_PATTERN = r"(?i).{0,20}(\d[-/.:]\d|\d[-/. ]*[a-z]{3}|[a-z]{3}[-/. ]+\d).{0,30}|\d{8}"
# `20240131` and `3 days` are valid in a date column, but are no evidence that it is one.
_INEXACT_DATE_PATTERN = r"\d{8}|\d+ day.*"
# Groups: hour, minute, second, AM or PM, and the hours and minutes of the UTC offset.
_TIME_PATTERN = re.compile(
    r"(?i)(\d+):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?([AP]M)? ?(?:Z|UTC|([-+]\d\d):?(\d\d)?)?"
)
# Captures a trailing time, after a space, a `T`, or the colon in `01Feb2024:18:00`.
_TIME_SUFFIX_PATTERN = re.compile(
    r"(?:^|,? |(?<=\d)T|(?<=[A-Za-z]\d{4}):|(?<=[A-Za-z]\d\d):)(\d+:\d\d.*)"
)
_YEAR_FIRST_OR_MONTH_NAME_PATTERN = re.compile(
    r"\d{4} \d|.*\b(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)"
)
# These `strptime` formats apply after punctuation has been replaced with single spaces.
_UNAMBIGUOUS_FORMATS = (
    "%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%Y %b %d",
    "%a %d %b %Y", "%A %d %B %Y", "%A %B %d %Y", "%b %Y", "%B %Y",
)  # fmt: skip
_FORMATS_BY_CONVENTION = {
    _DAY_FIRST: ("%d %m %Y", "%d %m %y"),
    _MONTH_FIRST: ("%m %d %Y", "%m %d %y"),
}
_DATE_CACHE_SIZE = 2**16
_TIME_CACHE_SIZE = 2**17


def parse_dates(texts: CellArray) -> ParseCandidates:
    """Parse the trimmed strings `texts` into days since 1970, under each date convention."""
    values = np.full((len(_CONVENTIONS), len(texts)), np.nan)
    text_indices = np.flatnonzero(match_pattern(texts, _POSSIBLE_DATE_PATTERN))
    parsed_texts = [_parse_datetime(text) for text in take_cells(texts, text_indices).to_pylist()]
    for convention_index, convention in enumerate(_CONVENTIONS):
        values[convention_index, text_indices] = [
            days_by_convention.get(convention, days_by_convention.get(_ANY_CONVENTION, np.nan))
            for days_by_convention in parsed_texts
        ]
    return ParseCandidates(_CONVENTIONS, values, match_pattern(texts, _INEXACT_DATE_PATTERN), {})


def infer_default_date_order(texts: CellArray, candidates: ParseCandidates) -> str | None:
    """Return `day-first` if all ambiguous dates in `texts` are dot-separated, and otherwise None.

    Such a text is a day-first date or a time of day, since no locale writes month-first dates
    with dots. `candidates` are the parsed `texts`. The result is None if they are numbers.
    """
    if _CLOCK not in candidates.conventions:
        return None
    ambiguous_texts = take_cells(texts, np.flatnonzero(candidates.ambiguous_mask))
    dotted_mask = match_pattern(ambiguous_texts, r"\d\d?\..*")
    return _DAY_FIRST if dotted_mask.any() and dotted_mask.all() else None


def format_date(days: float) -> str:
    """Format `days` since 1970 as an ISO 8601 date, followed by the time unless it is midnight."""
    timestamp = EPOCH + days * DAY
    return timestamp.isoformat(" ") if days % 1 else timestamp.date().isoformat()


def _parse_datetime(text: str) -> dict[str, float]:
    """Return a date, a time or both as days since 1970, under each convention that is valid."""
    has_iso_separators = text[4:5] == "-" and text[7:8] == "-"
    if has_iso_separators or (len(text) == len("YYYYMMDD") and text.isdecimal()):
        with suppress(ValueError):
            timestamp = datetime.fromisoformat(text)
            epoch = EPOCH.replace(tzinfo=UTC) if timestamp.tzinfo else EPOCH
            return {_ANY_CONVENTION: (timestamp - epoch) / DAY}
    time_match = _TIME_SUFFIX_PATTERN.search(text)
    if not time_match:
        return _parse_date(text)
    seconds = _parse_time(time_match[1])
    if seconds is None:
        return {}
    date_text = text[: time_match.start()]
    days_by_convention = _parse_date(date_text) if date_text else {_ANY_CONVENTION: 0.0}
    return {
        convention: (days * SECONDS_PER_DAY + seconds) / SECONDS_PER_DAY
        for convention, days in days_by_convention.items()
    }


@lru_cache(_DATE_CACHE_SIZE)
def _parse_date(text: str) -> dict[str, float]:
    """Return a date without a time as days since 1970, keyed by each valid convention.

    A convention is one reading of ambiguous text, such as day first or month first.
    """
    if re.fullmatch(r"\d\d?([-/.]) ?\d\d?\1 ?(\d\d|\d{4})", text):
        return _parse_numeric_date(text)
    if re.fullmatch(r"\d+ days?", text):
        return {_ANY_CONVENTION: float(text.split()[0])}
    normalised_text = _normalise_date(text)
    if not _YEAR_FIRST_OR_MONTH_NAME_PATTERN.match(normalised_text):
        return {}
    is_year_and_month = re.fullmatch(r"(19|20)\d\d[-/]\d\d", text)
    formats = ("%Y %m",) if is_year_and_month else _UNAMBIGUOUS_FORMATS
    days = _parse_with_formats(normalised_text, formats)
    return {} if days is None else {_ANY_CONVENTION: days}


def _parse_numeric_date(text: str) -> dict[str, float]:
    """Parse a `text` such as `01/02/2024` into days since 1970, keyed by date convention.

    The conventions are day first, month first and time of day (`18.00.00`). Those under which
    `text` is invalid are omitted. With dots as separators, day first excludes month first.
    """
    normalised_text = _normalise_date(text)
    days_by_convention = {}
    for convention, formats in _FORMATS_BY_CONVENTION.items():
        days = _parse_with_formats(normalised_text, formats)
        if days is not None:
            days_by_convention[convention] = days
    if "." in text and _DAY_FIRST in days_by_convention:
        days_by_convention.pop(_MONTH_FIRST, None)
    if re.fullmatch(r"[012]?\d\.[0-5]\d\.[0-5]\d", text):
        hours, minutes, seconds = map(int, text.split("."))
        days_by_convention[_CLOCK] = (3600 * hours + 60 * minutes + seconds) / SECONDS_PER_DAY
    return days_by_convention


def _normalise_date(text: str) -> str:
    """Return the numbers and lower-case words of `text`, space-separated, without `st` or `th`."""
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text.lower()).replace("sept ", "sep ")
    return " ".join(re.findall(r"\d+|[a-z]+", text))


def _parse_with_formats(text: str, formats: Iterable[str]) -> float | None:
    """Return days since 1970 under the first of the `strptime` `formats` that matches, or None."""
    for date_format in formats:
        with suppress(ValueError):
            return (datetime.strptime(text, date_format) - EPOCH) / DAY
    return None


@lru_cache(_TIME_CACHE_SIZE)
def _parse_time(text: str) -> float | None:
    """Return the seconds since midnight, converted to UTC if `text` has an offset, or None."""
    match = _TIME_PATTERN.fullmatch(text)
    if not match:
        return None
    hour_text, minute_text, second_text, meridiem, offset_hours, offset_minutes = match.groups("")
    hours = int(hour_text)
    if meridiem:
        hours = hours % 12 + (12 if meridiem.upper() == "PM" else 0)
    minutes = 60 * hours + int(minute_text)
    if offset_hours:
        offset_sign = offset_hours[0]
        minutes -= 60 * int(offset_hours) + int(offset_sign + (offset_minutes or "0"))
    return 60 * minutes + float(second_text.replace(",", ".") or 0)
