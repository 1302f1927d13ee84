"""compute the mean, deviation, range and quantiles of the actions, or of other keys"""

import argparse
import json
import sys

from dlimp._cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser, "train, or else the first")
    parser.add_argument(
        "--keys", nargs="+", action="extend", metavar="GLOB", help="default: action or actions"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="save them for Statistics.load")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    from dlimp._tools import figures

    stored = options.open_dataset(arguments, keys=arguments.keys or figures.ANY_ACTIONS)
    split = arguments.split or stored.default_split
    if arguments.output:
        figures.require_replaceable(arguments.output)
    statistics = figures.compute(stored, split, arguments.keys, progress=sys.stderr.isatty())
    if arguments.json:
        print(json.dumps(dict(statistics), indent=2, default=lambda array: array.tolist()))
    else:
        print(figures.as_text(statistics, split))
    if arguments.output:
        statistics.save(arguments.output)
    return 0
