"""Tells recordings from any that were changed, without reading all of them."""

import contextlib
import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dlimp._base import storage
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
        name = storage.digest_of([paths, stamps, settings])
        note = os.path.join(storage.cache_folder(), "fingerprints", f"{name}.json")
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


def download_advice(handle: Handle) -> str:
    """What to add to an error if one of the episode's files is only a pointer to itself."""
    for path in (handle.path, *handle.files):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if file.read(len(_GIT_LFS)) == _GIT_LFS:
                return f" {path} is a Git LFS pointer, not the file. Run `git lfs pull`."
    return ""


def _sampled(path: str) -> tuple[int, int]:
    size, total = os.path.getsize(path), 0
    rest = max(0, size - _END_BYTES)
    with open(path, "rb", buffering=0) as file:
        for start in range(0, rest, max(_SAMPLE_BYTES, rest // _SAMPLES)):
            file.seek(start)
            total = zlib.crc32(file.read(_SAMPLE_BYTES), total)
        file.seek(rest)
        return size, zlib.crc32(file.readall(), total)
