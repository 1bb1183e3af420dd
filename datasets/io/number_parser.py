"""Parsing of formatted numbers: 1,234.5 and 1.234,5, $12, (3), 45%, 70 kg, >90, 2 days 03:00."""

import math
import re
import unicodedata
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from .arrow import (
    CellArray,
    is_in_set,
    is_text,
    match_pattern,
    pc,
    take_cells,
    to_floats,
    to_numpy,
    trim_whitespace,
)
from .date_parser import SECONDS_PER_DAY
from .format_inference import ParseCandidates
from .missing_values import MissingValues

DECIMAL_POINT = "decimal-point"
DECIMAL_COMMA = "decimal-comma"
DECIMAL_MARKS = DECIMAL_POINT, DECIMAL_COMMA
# 1.234 and 1,234 are the only forms whose value depends on the file's decimal mark.
AMBIGUOUS_NUMBER_PATTERN = r"[1-9]\d{0,2}[.,]\d{3}"

_CURRENCY_CODE_BY_SYMBOL = {
    "$": "USD", "US$": "USD", "€": "EUR", "£": "GBP", "¥": "JPY", "₹": "INR", "₩": "KRW",
    "₽": "RUB", "₺": "TRY", "₪": "ILS", "R$": "BRL", "A$": "AUD", "C$": "CAD", "zł": "PLN",
    "Kč": "CZK", "Fr.": "CHF", "kr": "KR", "kr.": "KR", "Rs": "RS", "Rs.": "RS",
}  # fmt: skip
_OTHER_CURRENCY_CODES = (
    "AED", "CNY", "DKK", "EGP", "HKD", "HUF", "IDR", "KES", "MXN", "MYR", "NGN", "NOK", "NZD",
    "PHP", "RON", "SAR", "SEK", "SGD", "THB", "UAH", "ZAR",
)  # fmt: skip
_CURRENCIES = *_CURRENCY_CODE_BY_SYMBOL, *_CURRENCY_CODE_BY_SYMBOL.values(), *_OTHER_CURRENCY_CODES
_CURRENCY_PATTERN = "|".join(map(re.escape, _CURRENCIES))
_FORMATTED_NUMBER_PATTERN = re.compile(
    r"(?P<inequality>[<>]=?|[≤≥])? ?"
    rf"(?P<prefix>[-+(]? ?(?P<leading_currency>{_CURRENCY_PATTERN})? ?[-+(]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?(?:[eE][-+]?\d+)?)"
    rf" ?(?:(?P<trailing_currency>{_CURRENCY_PATTERN})"
    r"|(?P<unit>%|(?:[^\W\d]|°)(?:[^\W\d]|[/.]){0,9}[23]?))?"
    r"(?P<suffix>[-+)]?)"
)
# Valid digit groupings for each decimal mark. With a point, Indian grouping (12,34,567) is valid.
_DIGITS_PATTERN_BY_MARK = {
    ".": re.compile(
        r"(\d*|[1-9]\d{0,2}([,' ]\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?([eE][-+]?\d+)?"
    ),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d*)?([eE][-+]?\d+)?"),
}
# Numbers with at most one point or comma and no unit, which are parsed in bulk by Arrow.
_SIMPLE_NUMBER_PATTERN = r"-?\d+([.,]\d+)?(e[-+]\d\d)?"
_DURATION_PATTERN = re.compile(
    r"(?:(?P<days>-?\d+) days?,? \+?)?(\d+):(\d\d)(?::(\d\d(?:\.\d+)?))?"
)
# Maps the minus sign, the en dash and the right single quotation mark to ASCII.
_ASCII_PUNCTUATION = str.maketrans("\u2212\u2013\u2019", "--'")
_MAX_NUMBER_LENGTH = 60
# Arrow is slow to report a failed cast of many cells, so this many are cast first.
_TRIAL_CAST_SIZE = 50


class _ParsedNumber(NamedTuple):
    """A text's value under each decimal mark, or NaN. `is_inexact` is true for `>90` or `3+`."""

    decimal_point_value: float
    decimal_comma_value: float
    is_inexact: bool
    unit: str


_NOT_A_NUMBER = _ParsedNumber(np.nan, np.nan, is_inexact=False, unit="")


def is_number(text: str) -> bool:
    """Return whether `text` is an exact number, percentage or amount of money.

    The result is false for a bound such as `>90`, and for a quantity such as `70 kg`.
    """
    number = _parse_number(text.strip())
    if math.isnan(number.decimal_point_value) and math.isnan(number.decimal_comma_value):
        return False
    return not number.is_inexact and not number.unit.islower()


def has_digit(texts: CellArray) -> np.ndarray:
    """Return a boolean mask of the `texts` that contain an ASCII or full-width digit."""
    return to_numpy(pc.match_substring_regex(texts, "[0-9\uff10-\uff19]"))


def parse_numbers(texts: CellArray) -> ParseCandidates:
    """Parse the trimmed strings `texts` under each of `DECIMAL_MARKS`."""
    values = np.full((len(DECIMAL_MARKS), len(texts)), np.nan)
    simple_mask = match_pattern(texts, _SIMPLE_NUMBER_PATTERN)
    values[:, simple_mask] = _parse_simple_numbers(take_cells(texts, np.flatnonzero(simple_mask)))

    inexact_mask = np.zeros(len(texts), bool)
    indices_by_unit = defaultdict(list)
    formatted_indices = np.flatnonzero(has_digit(texts) & ~simple_mask)
    formatted_texts = take_cells(texts, formatted_indices).to_pylist()
    for index, text in zip(formatted_indices.tolist(), formatted_texts, strict=True):
        number = _parse_number(text)
        values[0, index] = number.decimal_point_value
        values[1, index] = number.decimal_comma_value
        inexact_mask[index] = number.is_inexact
        if number.unit:
            indices_by_unit[number.unit].append(index)
    values[np.isinf(values)] = np.nan
    return ParseCandidates(DECIMAL_MARKS, values, inexact_mask, dict(indices_by_unit))


def try_parse_plain_numbers(
    cells: CellArray, decimal_mark: str | None, missing_values: MissingValues
) -> np.ndarray | None:
    """Return `cells` as floats if each is a float literal or missing, and otherwise None.

    This is the fast path for columns that do not need `parse_numbers`.

    Args:
        cells: The cells of one column.
        decimal_mark: One of `DECIMAL_MARKS`. If None, no cell may contain a point or a comma.
        missing_values: The markers that become NaN.
    """
    if is_text(cells) and decimal_mark != DECIMAL_POINT:
        ambiguous_mark_pattern = r"\." if decimal_mark else "[.,]"
        if pc.any(pc.match_substring_regex(cells, ambiguous_mark_pattern)).as_py():
            return None
        cells = pc.replace_substring(cells, ",", ".")
    values = _try_cast_to_floats(cells)
    if values is None:
        cells = trim_whitespace(cells)
        present_indices = np.flatnonzero(~is_in_set(cells, missing_values.marker_cells))
        present_values = _try_cast_to_floats(take_cells(cells, present_indices))
        if present_values is None:
            return None
        values = np.full(len(cells), np.nan)
        values[present_indices] = present_values
    if is_text(cells) and np.isinf(values).any():
        return None
    return missing_values.replace_markers_with_nan(values)


def _try_cast_to_floats(cells: CellArray) -> np.ndarray | None:
    try:
        to_floats(cells[:_TRIAL_CAST_SIZE])
        return to_floats(cells)
    except ValueError:
        return None


def _parse_simple_numbers(texts: CellArray) -> list[np.ndarray]:
    """Return two arrays of the values of `texts`: under a decimal point, and a decimal comma.

    `texts` must match `_SIMPLE_NUMBER_PATTERN`. A value is NaN if it is invalid under that mark.
    """
    values_if_decimal_mark = to_floats(pc.replace_substring(texts, ",", "."))
    # A thousands separator is followed by exactly three digits, so `1,234` is 1.234 * 1000.
    values_if_thousands_separator = np.where(
        match_pattern(texts, f"-?{AMBIGUOUS_NUMBER_PATTERN}"),
        np.round(values_if_decimal_mark * 1000),
        np.nan,
    )
    return [
        np.where(
            to_numpy(pc.match_substring(texts, thousands_separator)),
            values_if_thousands_separator,
            values_if_decimal_mark,
        )
        for thousands_separator in (",", ".")
    ]


def _parse_number(text: str) -> _ParsedNumber:
    """Parse one formatted number. Durations are converted to days, and percentages to fractions."""
    if len(text) > _MAX_NUMBER_LENGTH:
        return _NOT_A_NUMBER
    text = unicodedata.normalize("NFKC", text).translate(_ASCII_PUNCTUATION)
    if ":" in text and (duration := _DURATION_PATTERN.fullmatch(text)):
        components = [float(group) for group in duration.groups("0")]
        days = float(np.dot(components, [SECONDS_PER_DAY, 3600, 60, 1])) / SECONDS_PER_DAY
        # Without a number of days, the text may be a time of day.
        return _ParsedNumber(days, days, is_inexact=not duration["days"], unit="day")

    match = _FORMATTED_NUMBER_PATTERN.fullmatch(text)
    if not match:
        return _NOT_A_NUMBER
    affixes = match["prefix"] + match["suffix"]
    if ("(" in affixes) != (")" in affixes):
        return _NOT_A_NUMBER
    sign = -1 if "-" in affixes or "(" in affixes else 1
    divisor = 100 if match["unit"] == "%" else 1
    return _ParsedNumber(
        _parse_digits(match["digits"], ".") / divisor * sign,
        _parse_digits(match["digits"], ",") / divisor * sign,
        is_inexact=bool(match["inequality"]) or match["suffix"] == "+",
        unit=_extract_unit(match),
    )


def _parse_digits(digits: str, decimal_character: str) -> float:
    """Return the value of `digits`, or NaN if their grouping is invalid for that decimal mark."""
    if not _DIGITS_PATTERN_BY_MARK[decimal_character].fullmatch(digits):
        return np.nan
    ungrouped_digits = re.sub(rf"[^-+\deE{decimal_character}]", "", digits)
    return float(ungrouped_digits.replace(",", "."))


def _extract_unit(match: re.Match[str]) -> str:
    """Return a singular lower-case unit, an upper-case currency code, or `""` for neither."""
    if match["unit"] == "%":
        return ""
    if match["unit"]:
        return re.sub(r"(?<=\w\w)s$", "", match["unit"].casefold().rstrip("."))
    currency = match["leading_currency"] or match["trailing_currency"] or ""
    return _CURRENCY_CODE_BY_SYMBOL.get(currency, currency)
