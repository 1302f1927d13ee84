"""The `dlimp` command. Nothing here imports TensorFlow before a command runs."""

import argparse
import os
import sys
from collections.abc import Sequence

import dlimp


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Loading data needs no GPU, and looking for one prints errors where there is none.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")

    import tensorflow as tf

    from dlimp._cli import demo

    try:
        demo.run(arguments.dataset, arguments.split, arguments.seconds)
    except (OSError, ValueError, tf.errors.OpError) as error:
        print(f"dlimp: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("dlimp", description="Datasets of robot trajectories.")
    parser.add_argument("--version", action="version", version=f"dlimp {dlimp.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "stream augmented batches and print frames per second"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument(
        "dataset",
        nargs="?",
        metavar="DATASET",
        help="an RLDS folder (default: generate a small reaching task)",
    )
    demo.add_argument("--split", default="train", help="default: %(default)s")
    demo.add_argument("--seconds", type=float, default=3, help="time to measure (default: 3)")
    return parser
