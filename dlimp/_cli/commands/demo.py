"""stream augmented batches and print frames per second"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dataset",
        nargs="?",
        metavar="DATASET",
        help="an RLDS folder (default: generate a small reaching task)",
    )
    parser.add_argument("--split", default="train", help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=3, help="time to measure (default: 3)")


def run(arguments: argparse.Namespace) -> int:
    from dlimp._cli import streaming_demo

    streaming_demo.run(arguments.dataset, arguments.split, arguments.seconds)
    return 0
