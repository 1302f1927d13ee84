"""build the index that lazy=True and frame tables use, ahead of a job"""

import argparse

from dlimp._cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser, "all")
    parser.add_argument("--index-dir", help="default: in ~/.cache/dlimp")


def run(arguments: argparse.Namespace) -> int:
    from dlimp._formats.opening import ALL

    stored = options.open_dataset(arguments, split := arguments.split or ALL)
    if not stored.stated_splits:
        source = stored.source(split)
        source.current_id()
        print(f"{len(source):,} episodes are ready. {stored.format} needs no index of records.")
        return 0
    from dlimp._formats.records.index import index_folder
    from dlimp._formats.records.spans import ReadOptions
    from dlimp._tf.pipeline.fetch import unfetched_shards
    from dlimp.dataset import _from_stored

    episodes = _from_stored(stored, split, None, ReadOptions(), True, arguments.index_dir)
    shards, where = unfetched_shards(episodes), index_folder(arguments.index_dir)
    print(f"{len(episodes):,} episodes in {len(shards):,} shards are indexed in {where}")
    return 0
