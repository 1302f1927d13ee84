"""build the index that lazy=True and frame tables use, ahead of a job"""

import argparse

from dlimp._cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser, "all")
    parser.add_argument("--index-dir", help="default: in ~/.cache/dlimp")


def run(arguments: argparse.Namespace) -> int:
    from dlimp._lazy.fetch import unfetched_shards
    from dlimp._lazy.index import index_folder
    from dlimp._viewing.opening import ALL, open_dataset

    split, folder = arguments.split or ALL, arguments.index_dir
    episodes = open_dataset(arguments.dataset).load(split, lazy=True, index_dir=folder)
    shards = len(unfetched_shards(episodes))
    print(f"{len(episodes):,} episodes in {shards:,} shards are indexed in {index_folder(folder)}")
    return 0
