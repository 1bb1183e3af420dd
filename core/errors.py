"""Run outcomes, the two exception types that peerfit raises, and message formatting.

Messages are user-facing. They name an option by its Python name in backticks, such as
`max_colluders` or `split=columns`. The command line interface converts those to flags.
"""

import re
import shlex
from enum import StrEnum

# Matches `name` or `name=value` at the start, after whitespace or after an opening parenthesis.
_SETTING_PATTERN = re.compile(r"(?<![^\s(])`([a-z_]+)(?:=([^`]+))?`")
# A name in a message is truncated to this many characters, including the ellipsis.
_MAX_NAME_LENGTH = 60
_ELLIPSIS = "..."


class Outcome(StrEnum):
    """How a run ended. The values are part of `result.json` and of the wire protocol."""

    CONVERGED = "converged"
    ROUND_LIMIT = "round-limit"  # A solver stopped before convergence, but produced a model.
    DIVERGED = "diverged"
    NO_LABELS = "no-labels"
    NO_MATCH = "no-match"
    MISMATCH = "mismatch"
    BAD_MESSAGE = "bad-message"
    PEER_LOST = "peer-lost"
    STOPPED = "stopped"  # A peer stopped for a private or unknown reason.
    FAILED = "failed"


class InputError(ValueError):
    """An invalid file or option (exit status 2).

    The message may quote private data, so it is never sent to other peers.
    """


class RunFailed(RuntimeError):
    """A run that could not finish (exit status 1), with its `outcome`.

    `message` may be sent to other peers, so it must not contain values derived from rows.
    """

    def __init__(self, message: str, outcome: Outcome = Outcome.FAILED) -> None:
        super().__init__(message)
        self.outcome = outcome


def format_settings_as_flags(message: str) -> str:
    """Return `message` with each backquoted option, such as `min_peers=2`, as `--min-peers 2`."""
    return _SETTING_PATTERN.sub(_format_flag, message)


def _format_flag(setting: re.Match[str]) -> str:
    name, value = setting.groups()
    flag = "--set" if name == "settings" else f"--{name.replace('_', '-')}"
    if value is None:
        return flag
    if " " in value:
        value = shlex.quote(value)
    return f"{flag} {value}"


def format_names(names: list[str] | tuple[str, ...], max_count: int = 8) -> str:
    """Return the first `max_count` of `names`, quoted and truncated, and how many are omitted."""
    text = ", ".join(repr(_truncate_name(name)) for name in names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count:,} more"
    return text


def _truncate_name(name: str) -> str:
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    return name[: _MAX_NAME_LENGTH - len(_ELLIPSIS)] + _ELLIPSIS
