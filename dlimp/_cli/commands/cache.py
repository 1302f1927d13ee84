"""list the tables, prepared images, downloads and indexes that are kept on disk, or clear them"""

import argparse
import contextlib
import os
from pathlib import Path
from typing import Any

# Those that only save time, beside the prepared images.
_INDEXES = {
    "index": "indexes of records",
    "packets": "indexes of video",
    "fingerprints": "fingerprints of files",
    "weights": "indexes of weighted frames",
    "hub": "links into the Hub's own cache",
}
# Each of these folders is dlimp's only if it holds a file that fits the glob.
_FETCHED = {
    "downloads": ("v1.sqlite", "ranges fetched from buckets"),
    "downloaded-tables": ("*/*.table", "tables fetched from buckets"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="a name from the list, or the path of a dataset (default: all)",
    )
    parser.add_argument("--clear", action="store_true", help="delete them")
    parser.add_argument("--cache-dir", help="as given to from_path (default: ~/.cache/dlimp)")


def run(arguments: argparse.Namespace) -> int:
    from dlimp._base import storage
    from dlimp._base.wording import in_bytes, table
    from dlimp._prepared import cache
    from dlimp._table.store import Store

    root = os.path.dirname(cache.root_folder(arguments.cache_dir))
    # For each folder: what it holds, its dataset, and how to delete it.
    held: dict[str, tuple[str, str, Any]] = {}
    for one in cache.held(arguments.cache_dir):
        about, episodes = one.read_catalog()
        held[one.folder] = _summary(about, len(episodes)), about.get("source", ""), one.clear
    for file in Path(root).glob(f"tables/*/{storage.TABLE_FILE}"):
        folder, source = str(file.parent), ""
        with contextlib.suppress(OSError, ValueError):
            source = Store(file).description.get("source", "")
        held[folder] = "a frame table", source, lambda folder=folder: storage.remove(folder)
    # Another folder may be the user's own, with anything under these names.
    for name, summary in _INDEXES.items() if root == storage.cache_folder() else ():
        if os.path.isdir(folder := os.path.join(root, name)):
            held[folder] = summary, "", lambda folder=folder: storage.remove(folder)
    for name, (marker, summary) in _FETCHED.items():
        if any(Path(folder := os.path.join(root, name)).glob(marker)):
            held[folder] = summary, "", lambda folder=folder: storage.remove(folder)

    def is_named(folder: str, name: str) -> bool:
        source = held[folder][1] and Path(held[folder][1]).resolve()
        is_inside = bool(name and source and source.is_relative_to(Path(name).resolve()))
        return is_inside or name == os.path.basename(folder)

    for name in arguments.names:
        if not any(is_named(folder, name) for folder in held):
            raise ValueError(f"{root} holds nothing for {name!r}. `dlimp cache` lists the names.")
    sizes = {
        folder: sum(file.lstat().st_size for file in Path(folder).rglob("*") if file.is_file())
        for folder in held
        if not arguments.names or any(is_named(folder, name) for name in arguments.names)
    }
    if sizes:
        rows = [[os.path.basename(f), in_bytes(size), *held[f][:2]] for f, size in sizes.items()]
        print(table([["Name", "Size", "Holds", "Dataset"], *rows], "<><<"))
    for folder in sizes if arguments.clear else ():
        held[folder][2]()
    print(f"{'Cleared ' if arguments.clear else ''}{in_bytes(sum(sizes.values()))} in {root}")
    return 0


def _summary(about: dict[str, Any], episodes: int) -> str:
    images = about.get("images", {})
    sizes = [
        f"{height}x{width}" if glob == "*" else f"{glob}={height}x{width}"
        for glob, (height, width) in images.get("sizes", [])
    ]
    quality = [f"quality {images['jpeg_quality']}"] if images.get("jpeg_quality") else []
    fit = [images["fit"]] if "fit" in images else []
    return ", ".join(
        [f"{episodes:,} episode(s)", images.get("format", "?"), *quality, *sizes, *fit]
    )
