"""Tells recordings from any that were changed, without reading all of them."""

import contextlib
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
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            found = list(pool.map(lambda path: of_file(path, checksum), paths))
        return storage.digest_of([settings, found])

    return str(remembered(paths, settings, digest))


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


def remembered(paths: Sequence[str], settings: Any, compute: Callable[[], Any]) -> Any:
    """What `compute` gives for these files, which is kept until their times change."""
    stamps = [storage.stamp(path) for path in paths]
    note = note_path(paths, settings, stamps)
    with contextlib.suppress(LookupError, OSError, TypeError, ValueError):
        return storage.read_json(note)["id"]
    is_settled, result = all(map(storage.is_settled, stamps)), compute()
    if is_settled:
        # The note only saves time.
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(note), exist_ok=True)
            storage.write_json(note, {"format_version": 1, "id": result})
    return result


def note_path(paths: Sequence[str], settings: Any, stamps: Any = None) -> str:
    """Where the result for the files as they are now is remembered."""
    name = storage.digest_of([paths, stamps or list(map(storage.stamp, paths)), settings])
    return os.path.join(storage.cache_folder(), "fingerprints", f"{name}.json")
