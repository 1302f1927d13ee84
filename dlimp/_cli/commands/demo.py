"""stream augmented batches and print frames per second"""

import argparse

from dlimp._cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dataset",
        nargs="?",
        metavar="DATASET",
        help="a folder or file of any known format (default: generate a small reaching task)",
    )
    options.add_reading(parser, "train, or else the first")
    parser.add_argument("--seconds", type=float, default=3, help="time to measure (default: 3)")


def run(arguments: argparse.Namespace) -> int:
    from dlimp._cli import measuring, messages

    if arguments.dataset is None:
        messages.import_tensorflow_quietly("Without a DATASET, the demo reads RLDS, which")
        from dlimp._cli import reaching

        arguments.dataset = reaching.ensure_dataset()
    measuring.demo(options.open_dataset(arguments), arguments.split, arguments.seconds)
    return 0
