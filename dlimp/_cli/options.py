"""Arguments that several commands take."""

import argparse
from collections.abc import Callable


def add_dataset(parser: argparse.ArgumentParser, default_split: str) -> None:
    parser.add_argument(
        "dataset",
        metavar="DATASET",
        help="an RLDS folder; a folder, file or glob of TFRecords; or a folder of such splits",
    )
    parser.add_argument("--split", help=f"default: {default_split}")


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return whole_number
