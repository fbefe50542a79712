"""The `typedtd` command."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Sequence

from .._version import __version__
from . import check, convert, diff, generate, infer, inspect, lock, migrate, stubs, validate
from .outcome import CannotRun, Exit, complain, failure

__all__ = ["main"]

_COMMANDS = (validate, inspect, convert, migrate, lock, check, diff, generate, infer, stubs)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and give its exit status."""
    parser = argparse.ArgumentParser(
        prog="typedtd",
        description="Check and look into typed records.",
        epilog="Exit status: 0 if all is well, 1 if it found a problem, 2 if it could not run.",
    )
    parser.add_argument("--version", action="version", version=f"typedtd {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in _COMMANDS:
        name, summary = module.__name__.rpartition(".")[2], module.__doc__
        command = commands.add_parser(name, help=summary, description=summary)
        module.configure(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: Exit = arguments.run(arguments)
        sys.stdout.flush()
    except CannotRun as error:
        return complain(str(error))
    except KeyboardInterrupt:
        return complain("interrupted")
    except BrokenPipeError:  # `| head`
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.COULD_NOT_RUN
    except Exception as error:
        return failure(error)
    return status
