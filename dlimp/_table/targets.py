"""What a table's references point into: how it is stored, and found again unchanged."""

import itertools
import operator
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dlimp._base import buckets, storage
from dlimp._base.sources import Options
from dlimp._base.storage import PREPARED_SUFFIX
from dlimp._formats import fetching
from dlimp._formats.fetching import Shard, Shards
from dlimp._formats.records import digests, framing
from dlimp._formats.registry import IN_PLACE
from dlimp._formats.source import Source
from dlimp._table.store import MISFITS, Store

# Dataset, config, version and split: how far above the shards a new root may be.
_ROOT_DEPTH = 4
_IF_MOVED = "If the dataset has moved, give its new folder: FrameTable.open(path, root=...)."
_IF_CLEARED = "Call from_path as before to prepare it again, or give its new folder as root=."


def stored_targets(shards: Shards) -> dict[str, Any]:
    """For the table's description. `sources` came with version 2, and is left out if empty."""
    files, sources = fetching.split(shards)
    listed = {
        key: {
            "format": source.format,
            "root": source.root,
            "defers_missing": source.options.defers_missing,
            "keys": source.options.keys,
            "alignment": source.options.alignment(),
        }
        for key, source in sorted(sources.items())
    }
    remote = sorted(shard.path for shard in files.values() if buckets.serves(shard.path))
    return {
        **({"stamps": {path: storage.stamp(path) for path in remote}} if remote else {}),
        "shards": {key: [files[key].path, files[key].size] for key in sorted(files)},
        **({"sources": listed} if listed else {}),
    }


def open_targets(store: Store, root: str | None) -> Shards:
    """`root` is the dataset's new folder, or one that holds all of several datasets."""
    try:
        listed = store.description["shards"].items()
        shards = {key: Shard(os.fspath(path), operator.index(size)) for key, (path, size) in listed}
        sources = {
            key: _read_source(one) for key, one in store.description.get("sources", {}).items()
        }
        stamps = dict(store.description.get("stamps", {}))
    except MISFITS:
        raise store.damaged() from None
    shards = _moved(shards, root) if root is not None and shards else shards
    _require_unchanged(shards, stamps, store.name)
    return {
        **shards,
        **{key: _reopened(key, *one, root, store.name) for key, one in sources.items()},
    }


def _read_source(stored: Mapping[str, Any]) -> tuple[str, str, Options]:
    alignment = {name: stored["alignment"][name] for name in Options().alignment()}
    options = Options(defers_missing=stored["defers_missing"], keys=stored["keys"], **alignment)
    return IN_PLACE[IN_PLACE.index(stored["format"])], os.fspath(stored["root"]), options


def _reopened(
    source_id: str, format: str, path: str, options: Options, root: str | None, file: str
) -> Source:
    if root is not None:
        inside = os.path.join(root, os.path.basename(path))
        path = inside if storage.exists(inside) else root
    if not storage.exists(path):
        raise FileNotFoundError(f"{file} needs the dataset {path}, which is missing. {_IF_MOVED}")
    source = Source.open(format, path, options)
    if source.id != source_id:
        raise _changed(path, file)
    return source


def _changed(path: str, file: str) -> ValueError:
    return ValueError(f"{path} has changed since {file} was built. Build it again.")


def _moved(shards: dict[str, Shard], root: str) -> dict[str, Shard]:
    def parts(shard: Shard) -> list[str]:
        return shard.path.split("/")

    levels = zip(*(parts(shard)[:-1] for shard in shards.values()), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    options = [
        {
            key: shard._replace(path=os.path.join(root, *parts(shard)[shared - depth :]))
            for key, shard in shards.items()
        }
        for depth in range(min(shared, _ROOT_DEPTH) + 1)
    ]
    first = next(iter(shards))
    return next((one for one in options if storage.exists(one[first].path)), options[0])


def _require_unchanged(shards: Mapping[str, Shard], stamps: Mapping[str, Any], file: str) -> None:
    """A shard's id is the digest of its checksums."""

    def size_of(shard: Shard) -> int:
        if not storage.exists(shard.path):
            advice = _IF_CLEARED if shard.path.endswith(PREPARED_SUFFIX) else _IF_MOVED
            raise FileNotFoundError(
                f"{file} needs the shard {shard.path}, which is missing. {advice}"
            )
        return int(storage.stamp(shard.path)[0])

    def rescanned(shard: Shard) -> str | None:
        """In a bucket a scan is slow, so it is kept for a shard that has been written again."""
        is_rewritten = shard.path in stamps and stamps[shard.path] != storage.stamp(shard.path)
        return framing.scan(shard.path).digest if is_rewritten else None

    with ThreadPoolExecutor(16) as pool:
        sizes = list(pool.map(size_of, shards.values()))
        remote = list(pool.map(rescanned, shards.values()))
    local = digests.of_shards([shard.path for shard in shards.values()])
    found = [one or other for one, other in zip(local, remote, strict=True)]
    for (shard_id, shard), size, digest in zip(shards.items(), sizes, found, strict=True):
        if size != shard.size or digest not in (None, shard_id):
            raise _changed(shard.path, file)
