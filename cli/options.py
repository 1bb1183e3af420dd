"""Shared Typer options, and conversion of the dataclasses in `core.options` to Typer parameters."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import MISSING
from typing import Annotated, Any

from typer import Argument, Option

from ..core.options import MIN_TIMEOUT_SECONDS, Flag, list_flags, parse_flag_values

type CommandFunction = Callable[..., None]

# Plain assignments, because Typer does not resolve `type` aliases.
TimeoutOption = Annotated[
    float,
    Option(
        "--timeout",
        metavar="SECONDS",
        min=MIN_TIMEOUT_SECONDS,
        help="Timeout for an unresponsive peer.",
    ),
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object instead of the table.")]


def add_options(options_class: type) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that adds a command line parameter for each field of `options_class`.

    The decorated function receives the values in its first parameter, as one validated instance
    of the dataclass `options_class`. Its other parameters are ordinary Typer parameters.
    """
    flags = list_flags(options_class)

    def decorate_command(command: CommandFunction) -> CommandFunction:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            from ..core.validation import validate_values

            raw_values = {flag.name: arguments.pop(_get_parameter_name(flag)) for flag in flags}
            field_values = parse_flag_values(options_class, raw_values)
            command(validate_values(options_class, field_values), **arguments)

        _, *command_parameters = inspect.signature(command).parameters.values()
        parameters = [_build_parameter(flag) for flag in flags]
        for parameter in command_parameters:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
        # Typer reads the signature and the annotations, and must not find those of `command`.
        run_command.__dict__["__signature__"] = inspect.Signature(parameters)
        run_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        del run_command.__wrapped__
        return run_command

    return decorate_command


def _get_parameter_name(flag: Flag) -> str:
    return flag.name.replace("-", "_")


def _build_parameter(flag: Flag) -> inspect.Parameter:
    """Return the keyword-only function parameter that declares `flag` to Typer."""
    metadata = flag.metadata
    if metadata.is_positional:
        declaration = Argument(metavar=metadata.metavar, help=metadata.help)
    else:
        help_text = f"{metadata.help} Repeatable." if flag.is_repeatable else metadata.help
        declaration = Option(f"--{flag.name}", metavar=metadata.metavar or None, help=help_text)
    value_type, default = _get_type_and_default(flag)
    return inspect.Parameter(
        _get_parameter_name(flag),
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[value_type, declaration],
    )


def _get_type_and_default(flag: Flag) -> tuple[Any, Any]:
    """Return the type annotation and the default value that Typer uses for `flag`.

    Values remain strings, so that `core.validation` rejects an invalid one with the same message
    in every interface.
    """
    if flag.value_type is bool:
        return bool, False
    if flag.is_repeatable:
        return list[str] | None, None
    if flag.default is MISSING:
        return str, inspect.Parameter.empty
    if flag.default in (None, ()):
        return str | None, None
    return str | None, str(flag.default)
