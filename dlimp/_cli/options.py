"""Arguments that several commands take."""

import argparse
import math
from collections.abc import Callable


def add_dataset(parser: argparse.ArgumentParser, default_split: str) -> None:
    parser.add_argument(
        "dataset",
        metavar="DATASET",
        help="an RLDS folder; a folder, file or glob of TFRecords; or a folder of such splits",
    )
    parser.add_argument("--split", help=f"default: {default_split}")


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"

    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {limits}")
        return int(text)

    return parse
