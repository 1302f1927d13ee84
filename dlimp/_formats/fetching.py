"""Resolves references in Python: ranges of shards, and frames of sources."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from dlimp._base import buckets, clients, references, storage
from dlimp._base.notices import warn_once
from dlimp._base.storage import digest_of, is_remote

# Also the most files that one call has open.
_READS_AT_ONCE = 16


class Shard(NamedTuple):
    path: str
    size: int


# What references point into, by id: each a `Shard` or an `EpisodeSource`.
Shards = Mapping[str, Any]
# Those of this process's lazy loaders, by a string that the loader's graph holds.
KNOWN: dict[bytes, Shards] = {}


class _Range(NamedTuple):
    path: str
    offset: int
    length: int
    checksum: int


def remember(shards: Shards, folder: str) -> bytes:
    label = os.fsencode(f"{digest_of(sorted(shards))} {folder}")
    KNOWN[label] = shards
    return label


def split(shards: Shards) -> tuple[dict[str, Shard], dict[str, Any]]:
    """The shards, and the sources."""
    files = {key: shard for key, shard in shards.items() if isinstance(shard, Shard)}
    return files, {key: source for key, source in shards.items() if key not in files}


def resolve(arrays: Sequence[np.ndarray], shards: Shards, use: Any = None) -> list[np.ndarray]:
    """Replaces each reference into `shards` by its bytes, and keeps every other string.

    `use` is that of `Source.fetch`.
    """
    ranges: dict[bytes, _Range] = {}
    frames: dict[str, list[bytes]] = {}
    for string in dict.fromkeys(string for array in arrays for string in array.flat):
        found = references.parse(string)
        target = shards.get(found.target) if found else None
        if isinstance(found, references.Range) and isinstance(target, Shard):
            if found.offset + found.length <= target.size:
                ranges[string] = _Range(target.path, found.offset, found.length, found.checksum)
        elif found and target is not None and not isinstance(target, Shard):
            frames.setdefault(found.target, []).append(string)
    wanted = list(ranges.values())
    if all(buckets.serves(part.path) for part in wanted):
        contents = buckets.read_ranges([buckets.Range(p, at, at + n) for p, at, n, _ in wanted])
    elif any(is_remote(part.path) for part in wanted):
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            contents = list(pool.map(_read_remote, wanted))
    else:
        groups = (wanted[i : i + _READS_AT_ONCE] for i in range(0, len(wanted), _READS_AT_ONCE))
        contents = [read for group in groups for read in _read_local(group)]
    resolved = dict(zip(ranges, map(_verified, contents, wanted), strict=True))
    for source_id, strings in frames.items():
        resolved.update(zip(strings, shards[source_id].fetch(strings, use), strict=True))
    return [
        np.array([resolved.get(s, s) for s in array.flat], object).reshape(array.shape)
        for array in arrays
    ]


def in_buckets(shards: Shards) -> list[str]:
    """The paths of the shards, and the roots of the sources, that lie in one."""
    paths = (one.path if isinstance(one, Shard) else one.root for one in shards.values())
    return list(filter(storage.is_bucket, paths))


def _read_remote(part: _Range) -> bytes:
    if buckets.serves(part.path):
        return storage.read_ranges(part.path, [(part.offset, part.offset + part.length)])[0]
    if storage.is_bucket(part.path):
        warn_once(
            "Without dlimp's extra [gcs], each image from gs:// downloads 64 MiB. Run: "
            f"pip install {clients.to_install('gs')}"
        )
    from dlimp._tf.private import read_range

    return read_range(*part[:3])


def _read_local(ranges: list[_Range]) -> list[bytes]:
    files: dict[str, Any] = {}
    with contextlib.ExitStack() as opened:
        for path, offset, length, _ in ranges:
            if path not in files:
                files[path] = opened.enter_context(_opened(path))
            # Announcing every range first lets the disk work on all of them at once.
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(files[path].fileno(), offset, length, os.POSIX_FADV_WILLNEED)
        contents = []
        for path, offset, length, _ in ranges:
            files[path].seek(offset)
            contents.append(files[path].read(length))
        return contents


def _opened(path: str) -> Any:
    try:
        return open(path, "rb", buffering=0)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{path} is gone, as after `dlimp cache --clear` or a move. Load the dataset again, "
            "and build any table again."
        ) from None


def _verified(contents: bytes, part: _Range) -> bytes:
    if len(contents) != part.length or google_crc32c.value(contents) != part.checksum:
        raise OSError(
            f"{part.path} is damaged at byte {part.offset}, or has changed since it was indexed. "
            "Restore the file, or load the dataset and build any table again."
        )
    return contents
