"""The `sweeps` program. Each subcommand is a module whose docstring is its help."""

__lazy_modules__ = ["sweeps.api.console"]

import _thread
import atexit
import errno
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from importlib import import_module

from sweeps import __version__
from sweeps.api.console import print_message
from sweeps.core.errors import InputError, suggest_nearest
from sweeps.core.process import hide_credentials

COMMANDS = {
    "train": "Cross-validate one configuration, a grid or a search",
    "check": "Audit a cohort without training",
    "simulate": "Write a simulated cohort as NIfTI files and a table",
    "prepare": "Turn raw T1 scans into T1, GMD and LVC maps",
    "ui": "Serve the MLflow UI and the Optuna dashboard",
    "runs": "List the experiments, or rank one's configurations",
    "stop": "End one run of a command that is training",
    "report": "Write an experiment's report: a page, tables, figures and brain maps",
    "export": "Refit a run on all its subjects, and save it as a bundle",
    "predict": "Score new subjects with a bundle",
    "remove": "Remove a run or an experiment",
    "clean": "Show what takes the space in mlruns/, and free it",
}
_HELP = """Which features and which model tell patients from controls, and how well?
A research tool, not a diagnostic device.

Usage: sweeps COMMAND [key=value …]

{}

`sweeps COMMAND --help` has examples."""


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print_message(f"Note: {record.getMessage()}", "yellow")
        else:
            print_message(record.getMessage())


_CONSOLE_HANDLER = _ConsoleHandler()


def run_program(arguments: Sequence[str] | None = None) -> None:
    """Run `main` as this process's program. It exits without finalising modules, which takes seconds for torch."""

    def exit_process() -> None:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    sys.unraisablehook = _repeat_discarded_interrupt
    atexit.register(exit_process)  # first, so that it runs after the libraries' exit handlers
    try:
        main(arguments)
    except BaseException:
        atexit.unregister(exit_process)
        raise


def _repeat_discarded_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Raise a `KeyboardInterrupt` again if it occurred in a finaliser, whose exceptions Python discards."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.05, _thread.interrupt_main).start()  # delayed, or this hook would discard it again
    else:
        sys.__unraisablehook__(unraisable)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the subcommand in `arguments` (default: `sys.argv`), and exit with a message on an expected error."""
    command, *command_arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # a job started in the background inherits an ignored SIGINT
        signal.signal(signal_number, signal.default_int_handler)
    if not sys.warnoptions:  # libraries' warnings are not for users; PYTHONWARNINGS=default shows them
        warnings.simplefilter(os.environ.setdefault("PYTHONWARNINGS", "ignore"))  # type: ignore[arg-type]
    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", lambda errors: None)(errors="replace")
    logger = logging.getLogger("sweeps")
    logger.addHandler(_CONSOLE_HANDLER)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        _dispatch_command(command, command_arguments)
    except InputError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("\nStopped. Completed work is stored; rerun the same command to resume.", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            sys.exit(
                "Error: the disk is full. Completed work is stored. Free some space (see `sweeps clean`), and rerun."
            )
        if not error.filename:
            raise
        sys.exit(f"Error: {error.filename2 or error.filename}: {error.strerror}.")


def _dispatch_command(command: str, arguments: list[str]) -> None:
    if command in ("-h", "--help", "help"):
        print(_HELP.format("\n".join(f"  {name:9} {summary}" for name, summary in COMMANDS.items())))
    elif command == "--version":
        print(__version__)
    elif command in ("-sc", "--shell-completion"):
        import_module("sweeps.cli.train").run_command([command, *arguments])
    elif command not in COMMANDS:
        raise InputError(f'There is no command "{command}". {suggest_nearest(command, COMMANDS)}')
    else:
        module = import_module(f"sweeps.cli.{command}")
        if {"-h", "--help"} & set(arguments):
            print(module.__doc__)
        else:
            with hide_credentials() if command == "prepare" else nullcontext():
                module.run_command(arguments)
