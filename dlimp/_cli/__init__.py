"""The `dlimp` command. Nothing here imports TensorFlow before a command runs."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

import dlimp
from dlimp._cli import commands


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Loading data needs no GPU, and looking for one prints errors where there is none.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")

    import tensorflow as tf

    try:
        return int(arguments.run(arguments))
    except (OSError, ValueError, tf.errors.OpError) as error:
        print(f"dlimp: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("dlimp", description="Datasets of robot trajectories.")
    parser.add_argument("--version", action="version", version=f"dlimp {dlimp.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        summary = command.__doc__
        subparser = subparsers.add_parser(found.name, help=summary, description=summary)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser
