"""Warnings that are attributed to the user's code."""

import re
import sys
import warnings
from traceback import walk_stack


def emit_warning(message: str) -> None:
    """Issue `message` as a UserWarning, attributed to the nearest caller outside peerfit."""
    stack_level = 1
    for frame, _ in walk_stack(sys._getframe()):
        if not frame.f_globals.get("__name__", "").startswith("peerfit."):
            break
        stack_level += 1
    warnings.warn(message, stacklevel=stack_level)


def emit_parser_warning(message: str) -> None:
    """Issue a file parser's `message` as a warning about `X`.

    The parser recommends command options, which the estimators lack, so those remedies are
    replaced by their equivalents for a data frame.
    """
    message = re.sub(r"add `type=[^`]*`", "give it a category dtype", message)
    message = message.replace(
        "Declare any missing value marker with `missing`", "Use NaN for missing values"
    )
    emit_warning(f"X: {message}")
