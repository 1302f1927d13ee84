"""list a dataset's splits, episode lengths and fields"""

import argparse
import json

from dlimp._cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser, "each one")
    parser.add_argument(
        "--sample",
        type=options.whole_number(1),
        metavar="N",
        help="read only the first N episodes of each split, and estimate the frames",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    from dlimp._tools import inspection

    stored = options.open_dataset(arguments, arguments.split or "all", is_described=True)
    report = inspection.inspect(stored, arguments.split, arguments.sample)
    print(json.dumps(report, indent=2) if arguments.json else inspection.as_text(report))
    return 0
