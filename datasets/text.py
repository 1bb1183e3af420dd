"""Normalisation of names, categories and numbers.

Each function depends only on its argument, so a value has the same key in every file.
"""

import re
import unicodedata

_TRUE_WORDS = ("yes", "y", "true", "ja", "wahr", "oui", "vrai", "sí")
_FALSE_WORDS = ("no", "n", "false", "nein", "falsch", "non", "faux")
_BOOLEAN_LETTER_KEYS = {"t": "1", "f": "0"}

# A number with an optional decimal point and exponent, or with a decimal comma and 1 or 2 decimals.
_PLAIN_NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?|[+-]?\d+,\d{1,2}")
# From this absolute value, a float64 cannot distinguish consecutive integers.
_FLOAT_INTEGER_LIMIT = 2**53


def normalise_name(name: str) -> str:
    """Return the comparison key of `name`: NFKC-normalised, case-folded, with single spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def normalise_category(level: str) -> str:
    """Return `normalise_name(level)`, but "1" for words for yes and "0" for words for no.

    T and F are not converted, because they may be ordinary categories.
    """
    key = normalise_name(level)
    if key in _TRUE_WORDS:
        return "1"
    if key in _FALSE_WORDS:
        return "0"
    return key


def normalise_boolean(level: str) -> str:
    """Return `normalise_category(level)` for a boolean column, where T is "1" and F is "0"."""
    key = normalise_category(level)
    return _BOOLEAN_LETTER_KEYS.get(key, key)


def parse_plain_number(text: str) -> float | None:
    """Return the value of `text` if it is a number with no unit or digit grouping, else None."""
    if not _PLAIN_NUMBER_PATTERN.fullmatch(text.strip()):
        return None
    return float(text.replace(",", "."))


def format_number(number: float) -> str:
    """Return the shortest text that round-trips `number`, with no trailing `.0` and no `-0`."""
    return repr(number + 0.0).removesuffix(".0")


def canonicalise_level(text: str) -> str:
    """Return the canonical spelling of the category `text`, preserving its case.

    `7`, `07` and `7.0` all become `7`, and `Inc.` becomes `Inc`.
    """
    number = parse_plain_number(text)
    if number is None:
        is_abbreviation = text.endswith(".") and text[-2:-1].isalpha()
        return text[:-1] if is_abbreviation else text
    return format_number(number) if abs(number) < _FLOAT_INTEGER_LIMIT else text


def normalise_level(text: str) -> str:
    """Return the comparison key of the category `text`: its normalised, canonical spelling."""
    return canonicalise_level(normalise_name(text))
