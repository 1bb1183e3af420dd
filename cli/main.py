"""The `peerfit` command: subcommand registration, signal handling and exit statuses.

The command modules import slow dependencies inside their functions, so that `--help` starts fast.
"""

import atexit
import gc
import signal
import sys
from types import FrameType
from typing import Annotated, NoReturn

import typer

from ..core.errors import InputError, RunFailed
from ..core.files import DISK_FULL_ERRNOS
from . import federation_commands, model_commands, study_commands, training_commands
from .argument_help import CommandWithArgumentHelp
from .terminal import configure_stream_encoding, log_message, print_result

# Object allocations between garbage collections. At Python's default threshold, collections take
# a fifth of the import time and free nothing.
GC_ALLOCATION_THRESHOLD = 50_000
EXIT_STATUS_RUN_FAILED = 1
EXIT_STATUS_INVALID_INPUT = 2
# By shell convention, a process that a signal terminates exits with this plus the signal's number.
EXIT_STATUS_SIGNAL_OFFSET = 128

# In the order of `--help`. Each function's docstring is its command's help text.
COMMANDS = {
    "simulate": training_commands.simulate_training,
    "predict": model_commands.predict_rows,
    "evaluate": model_commands.evaluate_model,
    "explain": model_commands.explain_predictions,
    "adapt": model_commands.adapt_model,
    "suggest": model_commands.suggest_rows,
    "keygen": federation_commands.generate_identity,
    "init": federation_commands.initialise_federation,
    "split": federation_commands.split_data,
    "peer": training_commands.run_peer,
    "ledger": federation_commands.show_ledger,
    "audit": study_commands.audit_federation,
    "demo": study_commands.run_demos,
    "reproduce": study_commands.reproduce_experiments,
}

app = typer.Typer(
    help="Train one model across organisations that cannot pool their tables.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command_name, command_function in COMMANDS.items():
    app.command(command_name, cls=CommandWithArgumentHelp)(command_function)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_result(f"peerfit {version('peerfit')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Declare the options that precede the subcommand. Their callbacks do the work."""


def main() -> None:
    """Run the command in `sys.argv`, and convert expected errors to a message and exit status."""
    _install_termination_handlers()
    configure_stream_encoding()
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    # Otherwise the collections at shutdown traverse the objects of every imported module.
    atexit.register(gc.freeze)
    try:
        app(prog_name="peerfit")
    except InputError as error:
        _exit_with_error(str(error), EXIT_STATUS_INVALID_INPUT)
    except RunFailed as error:
        _exit_with_error(str(error), EXIT_STATUS_RUN_FAILED)
    except MemoryError:
        _exit_with_error(
            "This machine ran out of memory. Close other programs, or use a smaller table.",
            EXIT_STATUS_RUN_FAILED,
        )
    except OSError as error:
        if not error.filename:
            _exit_with_error(str(error), EXIT_STATUS_RUN_FAILED)
        is_disk_full = error.errno in DISK_FULL_ERRNOS
        exit_status = EXIT_STATUS_RUN_FAILED if is_disk_full else EXIT_STATUS_INVALID_INPUT
        _exit_with_error(f"{error.filename}: {error.strerror}.", exit_status)


def _install_termination_handlers() -> None:
    """Raise SystemExit on SIGTERM and SIGHUP, so that runtimes terminate their child processes.

    A signal that is already ignored, as under `nohup`, stays ignored.
    """
    for candidate in signal.Signals:  # Compared by name, because Windows has no SIGHUP.
        is_termination = candidate.name in ("SIGTERM", "SIGHUP")
        if is_termination and signal.getsignal(candidate) != signal.SIG_IGN:
            signal.signal(candidate, _exit_on_signal)


def _exit_on_signal(signal_number: int, _frame: FrameType | None) -> NoReturn:
    sys.exit(EXIT_STATUS_SIGNAL_OFFSET + signal_number)


def _exit_with_error(message: str, exit_status: int) -> NoReturn:
    log_message(f"Error: {message}")
    sys.exit(exit_status)
