"""The `dlimp` command. It imports TensorFlow only for records and for the data service."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

import dlimp
from dlimp._base import faults, notices
from dlimp._base.buckets import BucketError
from dlimp._cli import commands, messages

# As a shell reports them.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    arguments, others = (parser := _parser()).parse_known_args(argv)
    if others and not arguments.wraps_a_trainer:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    arguments.others = others
    try:
        return _run(arguments)
    except KeyboardInterrupt:
        return _INTERRUPTED


def _run(arguments: argparse.Namespace) -> int:
    if not arguments.wraps_a_trainer:
        messages.quieten()
    notices.forget()
    messages.own_flags = arguments.flags
    try:
        with messages.one_line_warnings():
            status = int(arguments.run(arguments))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # As in `dlimp verify | head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except faults.or_tensorflows(OSError, ValueError, ImportError, BucketError) as error:
        messages.say(error)
        return 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"dlimp: {message}. See `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("dlimp", description="Datasets of robot trajectories.")
    parser.add_argument("--version", action="version", version=f"dlimp {dlimp.__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        summary = command.__doc__
        wraps = getattr(command, "WRAPS_A_TRAINER", False)
        subparser = subparsers.add_parser(
            found.name.replace("_", "-"), help=summary, description=summary, allow_abbrev=not wraps
        )
        subparser.set_defaults(wraps_a_trainer=wraps)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run, flags={*subparser._option_string_actions})
    return parser
