"""Tells a shard from a rewritten one by the checksums in it, without reading its data."""

import hashlib
import os
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from dlimp._base import storage
from dlimp._formats.records import framing

_FILES_AT_ONCE = 16
# ArrayRecord files are Riegeli files: chunks, interrupted by a header at the start of each block.
_BLOCK, _BLOCK_HEADER = 2**16, 24
# A hash of the rest, the size and hash of the data, its type and record count, and its full size.
_CHUNK_HEADER = struct.Struct("<5Q")


def of_shards(paths: Sequence[str], file_format: str = "tfrecord") -> list[str | None]:
    """A digest of each file, which a copy shares. None for one that is missing or in a bucket."""

    def digest(path: str) -> str | None:
        # There a scan takes a request for each record.
        if storage.is_bucket(path) or not storage.exists(path):
            return None
        return framing.scan(path).digest if file_format == "tfrecord" else _of_array_record(path)

    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        return list(pool.map(digest, paths))


def _of_array_record(path: str) -> str:
    digest, start, size = hashlib.sha256(), 0, os.path.getsize(path)
    with open(path, "rb") as file:
        while (header_end := _end_of(start, _CHUNK_HEADER.size)) <= size:
            file.seek(start)
            read = file.read(header_end - start)
            boundary = -start % _BLOCK
            header = read[:boundary] + read[boundary + _BLOCK_HEADER :]
            digest.update(header)
            _, data_size, _, type_and_count, _ = _CHUNK_HEADER.unpack(header)
            # A chunk is padded to at least a byte for each record.
            least_end = start + (type_and_count >> 8)
            if 0 < least_end % _BLOCK <= _BLOCK_HEADER:
                least_end += _BLOCK_HEADER + 1 - least_end % _BLOCK
            start = max(_end_of(start, _CHUNK_HEADER.size + data_size), least_end)
    return digest.hexdigest()[:16]


def _end_of(start: int, size: int) -> int:
    """Where `size` bytes from `start` end, given the block headers that interrupt them."""
    usable = _BLOCK - _BLOCK_HEADER
    return start + size + _BLOCK_HEADER * ((size + (start + usable - 1) % _BLOCK) // usable)
