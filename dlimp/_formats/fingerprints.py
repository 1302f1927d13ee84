"""Tells recordings from any that were changed, without reading all of them."""

import contextlib
import itertools
import json
import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import google_crc32c

from dlimp._base import storage

_FILES_AT_ONCE = 16
# Most formats end in an index with sizes or checksums, so a file's end tells the most.
_END_BYTES = 2**16
_SAMPLES, _SAMPLE_BYTES = 16, 2**12
_BLOCK_BYTES = 2**20
# Covers whatever else a format knows to be worth reading in a file.
Checksum = Callable[[str], int] | None


def of_files(paths: Sequence[str], settings: Any, checksum: Checksum) -> str:
    """From their contents alone. A table holds it, so what it returns must never change."""

    def digest() -> str:
        return storage.digest_of([settings, sampled(paths, checksum)])

    return str(remembered(paths, settings, digest))


def sampled(paths: Sequence[str], checksum: Checksum) -> list[list[int]]:
    kind = checksum and checksum.__module__
    return each_remembered(paths, ["sampled", kind], lambda path: of_file(path, checksum))


def each_remembered(
    paths: Sequence[str], settings: Any, compute: Callable[[str], Any]
) -> list[Any]:
    """As `remembered`, for each file by itself, so that a dataset that grows reads only the new."""
    stamps, known = dict(zip(paths, map(storage.stamp, paths), strict=True)), {}
    note = note_path([os.path.dirname(path) for path in paths[:1]], [settings, "each"], [0])
    with contextlib.suppress(LookupError, OSError, TypeError, ValueError):
        known = dict(storage.read_json(note)["id"])
    new = [path for path, stamp in stamps.items() if known.get(path, [0])[0] != stamp]
    settled = [path for path in new if storage.is_settled(stamps[path])]
    step = 1 if storage.is_remote("".join(new[:1])) else 1 + len(new) // (4 * _FILES_AT_ONCE)
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        parts = pool.map(lambda at: [*map(compute, new[at : at + step])], range(0, len(new), step))
        found = dict(zip(new, itertools.chain.from_iterable(parts), strict=True))
    if settled:
        _keep(note, known | {path: [stamps[path], found[path]] for path in settled})
    return [found[path] if path in found else known[path][1] for path in paths]


def of_file(path: str, checksum: Checksum) -> list[int]:
    size = storage.stamp(path)[0]
    rest = max(0, size - _END_BYTES)
    starts = range(0, rest, max(_SAMPLE_BYTES, rest // _SAMPLES))
    ranges = [*((start, start + _SAMPLE_BYTES) for start in starts), (rest, size)]
    sampled = zlib.crc32(b"".join(storage.read_ranges(path, ranges)))
    return [size, sampled, checksum(path) if checksum else 0]


def of_whole_file(path: str) -> int:
    total = 0
    with storage.open_binary(path) as file:
        while block := file.read(_BLOCK_BYTES):
            total = google_crc32c.extend(total, block)
    return total


def remembered(
    paths: Sequence[str], settings: Any, compute: Callable[[], Any], stamps: Any = None
) -> Any:
    """What `compute` gives for these files, which is kept until their times change."""
    stamps = stamps or [storage.stamp(path) for path in paths]
    note = note_path(paths, settings, stamps)
    with contextlib.suppress(LookupError, OSError, TypeError, ValueError):
        return storage.read_json(note)["id"]
    is_settled, result = all(map(storage.is_settled, stamps)), compute()
    if is_settled:
        _keep(note, result)
    return result


def _keep(note: str, value: Any) -> None:
    # The note only saves time.
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(note), exist_ok=True)
        with storage.creating(note) as file:
            file.write(json.dumps({"format_version": 1, "id": value}).encode())


def note_path(paths: Sequence[str], settings: Any, stamps: Any = None) -> str:
    """Where the result for the files as they are now is remembered."""
    name = storage.digest_of([paths, stamps or list(map(storage.stamp, paths)), settings])
    return os.path.join(storage.cache_folder(), "fingerprints", f"{name}.json")
