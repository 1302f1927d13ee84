"""What a table refers to or was built from: how that is stored, and found again unchanged."""

import contextlib
import json
import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

from dlimp._base import buckets, hub, storage
from dlimp._base.corrections import Corrections
from dlimp._base.sources import Options
from dlimp._base.storage import PREPARED_SUFFIX
from dlimp._formats import fetching, fingerprints
from dlimp._formats.changes import DatasetFiles, Mark, first_changed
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
            **source.options.corrections.to_json(),
        }
        for key, source in sorted(sources.items())
    }
    remote = sorted(shard.path for shard in files.values() if buckets.serves(shard.path))
    views = hub.views_of([*(s.path for s in files.values()), *(s.root for s in sources.values())])
    return {
        **({"hub": views} if views else {}),
        **({"stamps": {path: storage.stamp(path) for path in remote}} if remote else {}),
        "shards": {key: [files[key].path, files[key].size] for key in sorted(files)},
        **({"sources": listed} if listed else {}),
    }


def stored_marks(datasets: Iterable[DatasetFiles | None], shards: Shards) -> dict[str, Any]:
    """For the table's description: the files that its values were read from.

    Left out are those that the ids of its shards, or of a source in a bucket, cover already.
    """
    files, sources = fetching.split(shards)
    covered = {shard.path for shard in files.values()}
    covered.update(f for one in sources.values() if storage.is_remote(one.root) for f in one.files)
    marks: dict[str, dict[str, Mark]] = {}
    for one in filter(None, datasets):
        if paths := [path for path in one.paths if path not in covered]:
            marks.setdefault(one.root, {}).update(replace(one, paths=paths).marks())
    return {"read_from": dict(sorted(marks.items()))} if marks else {}


def open_targets(store: Store, root: str | None) -> Shards:
    """`root` is the dataset's new folder, or one that holds all of several datasets."""
    try:
        _fetch_again(store.description)
        listed = store.description["shards"].items()
        shards = {key: Shard(os.fspath(path), operator.index(size)) for key, (path, size) in listed}
        sources = {
            key: _read_source(one) for key, one in store.description.get("sources", {}).items()
        }
        stamps = dict(store.description.get("stamps", {}))
        read_from = {
            os.fspath(folder): {str(name): Mark(*mark) for name, mark in marks.items()}
            for folder, marks in store.description.get("read_from", {}).items()
        }
    except MISFITS:
        raise store.damaged() from None
    shards = _moved(shards, root) if root is not None and shards else shards
    _require_unchanged(shards, stamps, store.name)
    marks: dict[str, Mark] = {}
    for folder, own in read_from.items():
        marks |= _unchanged_marks(folder, own, root, store.name)
    reopened = {key: _reopened(key, *one, root, store.name) for key, one in sources.items()}
    for source in reopened.values():
        assert source.watch
        source.watch.marks = marks
    return {**shards, **reopened}


def _fetch_again(description: dict[str, Any]) -> None:
    """Points the description at this host's views of the same commits, and makes those."""
    for folder, contents in description.get("hub", {}).items():
        place: Any = hub.Location.behind(folder)
        old, new = (json.dumps(path)[:-1] for path in (folder, place.view(*contents)))
        for name in {"shards", "sources", "read_from"} & description.keys() if old != new else ():
            description[name] = json.loads(json.dumps(description[name]).replace(old, new))


def _unchanged_marks(
    folder: str, marks: Mapping[str, Mark], root: str | None, file: str
) -> dict[str, Mark]:
    """By their paths now. `root` may be the new folder of the prepared images alone."""
    places = [] if root is None else [os.path.join(root, os.path.basename(folder)), root]
    # A host that has the table's prepared images needs no right to the dataset.
    with contextlib.suppress(buckets.BucketError, ImportError, PermissionError):
        first = next(iter(marks), "")
        folder = next((place for place in places if storage.exists(place + first)), folder)
        by_path = {folder + name: mark for name, mark in marks.items()}
        if changed := first_changed(by_path):
            raise _changed(changed, file)
        return by_path
    return {}


def _read_source(stored: Mapping[str, Any]) -> tuple[str, str, Options]:
    alignment = {name: stored["alignment"][name] for name in Options().alignment()}
    corrections = Corrections(
        **{f.name: stored[f.name] for f in fields(Corrections) if f.name in stored}
    )
    options = Options(
        defers_missing=stored["defers_missing"],
        keys=stored["keys"],
        corrections=corrections,
        **alignment,
    )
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

    shared = storage.common_folder([shard.path for shard in shards.values()]).count("/") + 1
    options = [
        {
            key: shard._replace(path=os.path.join(root, *parts(shard)[shared - depth :]))
            for key, shard in shards.items()
        }
        for depth in range(min(shared, _ROOT_DEPTH) + 1)
    ]
    first = next(iter(shards))
    # Prepared images stay in the cache when their dataset moves.
    options += [shards] if shards[first].path.endswith(PREPARED_SUFFIX) else []
    return next((one for one in options if storage.exists(one[first].path)), options[0])


def _require_unchanged(shards: Mapping[str, Shard], stamps: Mapping[str, Any], file: str) -> None:
    """A shard's id is the digest of its checksums."""

    def stamp_of(shard: Shard) -> list[Any]:
        try:
            if not storage.is_remote(shard.path) or storage.exists(shard.path):
                return storage.stamp(shard.path)
        except FileNotFoundError:
            pass
        advice = _IF_CLEARED if shard.path.endswith(PREPARED_SUFFIX) else _IF_MOVED
        raise FileNotFoundError(f"{file} needs the shard {shard.path}, which is missing. {advice}")

    def rescanned(shard: Shard) -> str | None:
        """In a bucket a scan is slow, so it is kept for a shard that has been written again."""
        is_rewritten = shard.path in stamps and stamps[shard.path] != storage.stamp(shard.path)
        return framing.scan(shard.path).digest if is_rewritten else None

    def misfits() -> list[str]:
        remote, local = storage.each(rescanned, listed, first), digests.of_shards(paths)
        found = zip(shards.items(), now, local, remote, strict=True)
        return [
            shard.path
            for (shard_id, shard), stamp, one, other in found
            if stamp[0] != shard.size or (one or other) not in (None, shard_id)
        ][:1]

    listed, paths = list(shards.values()), [shard.path for shard in shards.values()]
    now = storage.each(stamp_of, listed, first := "".join(paths[:1]))
    for path in fingerprints.remembered(paths, [list(shards), stamps], misfits, now) if now else ():
        raise _changed(path, file)
