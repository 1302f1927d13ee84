"""build the index that lazy=True and frame tables use, ahead of a job"""

import argparse

from dlimp._cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser, "all")
    parser.add_argument("--index-dir", help="default: in ~/.cache/dlimp")


def run(arguments: argparse.Namespace) -> int:
    from dlimp._formats import fetching
    from dlimp._formats.opening import ALL
    from dlimp._formats.records.index import index_folder
    from dlimp._formats.records.spans import ReadOptions
    from dlimp._tf.pipeline.fetch import unfetched_shards
    from dlimp.dataset import _from_stored

    stored, folder = options.open_dataset(arguments), arguments.index_dir
    episodes = _from_stored(stored, arguments.split or ALL, None, ReadOptions(), True, folder)
    shards, sources = fetching.split(unfetched_shards(episodes))
    if sources:
        print(f"{len(episodes):,} episodes are ready. {stored.format} needs no index of records.")
    else:
        where = index_folder(folder)
        print(f"{len(episodes):,} episodes in {len(shards):,} shards are indexed in {where}")
    return 0
