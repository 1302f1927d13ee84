"""Short strings that stand for byte ranges of shards, and reading those ranges without TensorFlow.

A reference is `@dlimp1:` and four hexadecimal fields: the shard's id (16 digits), the offset (12),
the length (8) and the CRC-32C of the bytes (8). It holds no path, so it can only name a shard that
the caller already knows. csrc/ranges.c reads the same layout.
"""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from tensorflow.python.lib.io._pywrap_file_io import BufferedInputStream

from dlimp._formats.paths import is_remote
from dlimp._lazy import PREFIX, REFERENCE

# Also the most files that one call has open.
_READS_AT_ONCE = 16


class Shard(NamedTuple):
    path: str
    size: int


Shards = Mapping[str, Shard]


class _Range(NamedTuple):
    path: str
    offset: int
    length: int
    checksum: int


def make(shard_id: bytes, offset: int, contents: bytes) -> bytes:
    fields = (PREFIX, shard_id, offset, len(contents), google_crc32c.value(contents))
    return b"%b%b%012x%08x%08x" % fields


def is_reference(string: bytes) -> bool:
    return REFERENCE.fullmatch(string) is not None


def resolve(arrays: Sequence[np.ndarray], shards: Shards) -> list[np.ndarray]:
    """Replaces each reference into `shards` by its bytes, and keeps every other string."""
    strings = (string for array in arrays for string in array.flat)
    ranges = {string: found for string in strings if (found := _locate(string, shards))}
    wanted = list(ranges.values())
    if any(is_remote(part.path) for part in wanted):
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            contents = list(pool.map(_read_remote, wanted))
    else:
        groups = (wanted[i : i + _READS_AT_ONCE] for i in range(0, len(wanted), _READS_AT_ONCE))
        contents = [read for group in groups for read in _read_local(group)]
    resolved = dict(zip(ranges, map(_verified, contents, wanted), strict=True))
    return [
        np.array([resolved.get(s, s) for s in array.flat], object).reshape(array.shape)
        for array in arrays
    ]


def _locate(string: bytes, shards: Shards) -> _Range | None:
    match = REFERENCE.fullmatch(string)
    if match is None or (shard := shards.get(match[1].decode())) is None:
        return None
    offset, length, checksum = (int(match[group], 16) for group in (2, 3, 4))
    return _Range(shard.path, offset, length, checksum) if offset + length <= shard.size else None


def _read_local(ranges: list[_Range]) -> list[bytes]:
    files: dict[str, Any] = {}
    try:
        for path, offset, length, _ in ranges:
            if path not in files:
                files[path] = os.open(path, os.O_RDONLY)
            # Announcing every range first lets the disk work on all of them at once.
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(files[path], offset, length, os.POSIX_FADV_WILLNEED)
        return [os.pread(files[path], length, offset) for path, offset, length, _ in ranges]
    finally:
        for file in files.values():
            os.close(file)


def _read_remote(part: _Range) -> bytes:
    # What GFile wraps. GFile itself would read 512 kB for an image of any size.
    stream = BufferedInputStream(part.path, part.length)
    stream.seek(part.offset)
    return bytes(stream.read(part.length))


def _verified(contents: bytes, part: _Range) -> bytes:
    if len(contents) != part.length or google_crc32c.value(contents) != part.checksum:
        raise OSError(
            f"{part.path} is damaged at byte {part.offset}, or has changed since it was indexed. "
            "Restore the file, or load the dataset and build any table again."
        )
    return contents
