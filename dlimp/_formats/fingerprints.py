"""Tells recordings from any that were changed, without reading all of them."""

import contextlib
import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dlimp._base import storage
from dlimp._base.buckets import BucketError
from dlimp._base.sources import Handle

_FILES_AT_ONCE = 16
# Most formats end in an index with sizes or checksums, so a file's end tells the most.
_END_BYTES = 2**16
_SAMPLES, _SAMPLE_BYTES = 16, 2**12
_GIT_LFS = b"version https://git-lfs"


def of_files(paths: Sequence[str], settings: Any, checksum: Callable[[str], int] | None) -> str:
    """From their contents alone. A table holds it, so what it returns must never change.

    `checksum` covers whatever else a format knows to be worth reading.
    """

    def of_file(path: str) -> list[int]:
        return [*_sampled(path), checksum(path) if checksum else 0]

    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        stamps = [storage.stamp(path) for path in paths]
        note = note_path(paths, settings, stamps)
        with contextlib.suppress(LookupError, OSError, TypeError, ValueError):
            return str(storage.read_json(note)["id"])
        is_settled = all(map(storage.is_settled, stamps))
        digest = storage.digest_of([settings, list(pool.map(of_file, paths))])
    if is_settled:
        # The note only saves time.
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(note), exist_ok=True)
            storage.write_json(note, {"format_version": 1, "id": digest})
    return digest


def note_path(paths: Sequence[str], settings: Any, stamps: Any = None) -> str:
    """Where the result for the files as they are now is remembered."""
    name = storage.digest_of([paths, stamps or list(map(storage.stamp, paths)), settings])
    return os.path.join(storage.cache_folder(), "fingerprints", f"{name}.json")


def download_advice(handle: Handle) -> str:
    """What to add to an error if one of the episode's files is only a pointer to itself."""
    for path in (handle.path, *handle.files):
        with contextlib.suppress(BucketError, OSError), storage.open_binary(path) as file:
            if file.read(len(_GIT_LFS)) == _GIT_LFS:
                return f" {path} is a Git LFS pointer, not the file. Run `git lfs pull`."
    return ""


def _sampled(path: str) -> tuple[int, int]:
    size = storage.stamp(path)[0]
    rest = max(0, size - _END_BYTES)
    starts = range(0, rest, max(_SAMPLE_BYTES, rest // _SAMPLES))
    ranges = [*((start, start + _SAMPLE_BYTES) for start in starts), (rest, size)]
    return size, zlib.crc32(b"".join(storage.read_ranges(path, ranges)))
