"""measure a dataset's frames per second and memory, and name what limits them"""

import argparse

from dlimp._cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser, "train")
    parser.add_argument("--keys", nargs="+", metavar="GLOB", help="the keys to load (default: all)")
    parser.add_argument("--table", action="store_true", help="read from a frame table")
    parser.add_argument(
        "--size",
        type=options.whole_number(1, 4096),
        default=224,
        help="side to resize to (default: 224)",
    )
    parser.add_argument(
        "--workers",
        nargs="*",
        type=options.whole_number(0, 1024),
        metavar="N",
        help="time a Loader with each number of workers (default: 0, 1, 2, 4, past the cores)",
    )
    parser.add_argument(
        "--prepare",
        choices=("jpeg", "png", "raw"),
        help="first prepare the images at --size in this format, and read those from a table",
    )
    parser.add_argument("--seconds", type=float, default=5, help="for each stage (default: 5)")


def run(arguments: argparse.Namespace) -> int:
    from dlimp._cli import measuring

    split, keys = arguments.split, arguments.keys
    stored = options.open_dataset(arguments, keys=keys)
    size, format, workers = arguments.size, arguments.prepare, arguments.workers
    table = {"resize": size, "image_format": format} if format else {}
    use_table = arguments.table or format or workers is not None
    measuring.bench(
        stored, split, keys, table if use_table else None, size, arguments.seconds, workers
    )
    return 0
