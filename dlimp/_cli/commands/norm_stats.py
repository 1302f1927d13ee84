"""write openpi's norm_stats.json for one dataset or a mixture, without opening a video"""

import argparse

from dlimp._cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("datasets", nargs="+", metavar="DATASET", help="or a saved table")
    add("-o", "--output", default="norm_stats.json", metavar="FILE", help="default: %(default)s")
    add("--horizon", type=options.whole_number(1, 4096), required=True, help="the action_horizon")
    add("--delta", type=options.numbers, metavar="6,-1", help="as DeltaActions' make_bool_mask")
    add("--state", default="observation.state", metavar="KEY", help="default: %(default)s")
    add("--action", default="action", metavar="KEY", help="default: %(default)s")
    add("--weights", type=options.numbers, metavar="1,3", help="default: the datasets' sizes")
    add("--rate", type=float, metavar="HZ", help="of the chunks (default: the first dataset's)")
    add("--split", default="train", help="default: %(default)s")


def run(arguments: argparse.Namespace) -> int:
    from dlimp._tools import figures

    figures.require_replaceable(arguments.output)
    names = ("datasets", "split", "state", "action", "horizon", "delta", "weights", "rate")
    statistics = figures.for_openpi(*(getattr(arguments, name) for name in names))
    statistics.save(arguments.output, layout="openpi")
    print(figures.as_text(statistics, arguments.output))
    return 0
