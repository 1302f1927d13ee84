"""The framing of a TFRecord file: where its records lie, and their checksums."""

import functools
import gzip
import itertools
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import google_crc32c
import tensorflow as tf

from dlimp._core.limits import MAX_RECORD_BYTES
from dlimp._formats.paths import open_binary

_HEADER = struct.Struct("<QI")  # the contents' length, and a checksum of that length
_FOOTER = struct.Struct("<I")  # a checksum of the contents
_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class Framing:
    compression: str
    # Where each whole record starts, and last, where the final one ends.
    boundaries: list[int]
    checksums: list[int]
    # Whether something follows that is not a whole record.
    is_damaged: bool
    # Whether that is a sound header with a length over the limit. TensorFlow's reader must not
    # reach one, since it crashes if it cannot allocate that much.
    is_oversized: bool = False

    @property
    def record_count(self) -> int:
        """Damage counts as one record, so that reading reaches it and reports it."""
        return self.whole_records + self.is_damaged

    @property
    def whole_records(self) -> int:
        return len(self.checksums)


def scan(path: str) -> Framing:
    """Reads only what lies between the records."""
    with open_binary(path) as file:
        header = file.read(_HEADER.size)
        file.seek(0)
        # A record's length can begin with the same bytes as a gzip file.
        if header.startswith(_GZIP_MAGIC) and _length(header) is None:
            return _walk(gzip.GzipFile(fileobj=file, mode="rb"), "GZIP")
        return _walk(file, "")


def contents(file: Any, found: Framing) -> Iterator[tuple[int, bytes]]:
    """Where each record of a plain file starts, and its bytes, or none if they are damaged."""
    for (start, stop), checksum in zip(
        itertools.pairwise(found.boundaries), found.checksums, strict=True
    ):
        file.seek(start + _HEADER.size)
        record = file.read(stop - start - _HEADER.size - _FOOTER.size)
        yield start + _HEADER.size, record if _masked_crc32c(record) == checksum else b""


def framed(record: bytes) -> bytes:
    header = _HEADER.pack(len(record), _masked_crc32c(len(record).to_bytes(8, "little")))
    return b"".join([header, record, _FOOTER.pack(_masked_crc32c(record))])


def _walk(file: Any, compression: str) -> Framing:
    boundaries, checksums = [0], list[int]()
    found = functools.partial(Framing, compression, boundaries, checksums)
    try:
        while header := file.read(_HEADER.size):
            length = _length(header)
            if length is None or length > MAX_RECORD_BYTES:
                return found(is_damaged=True, is_oversized=length is not None)
            end = boundaries[-1] + _HEADER.size + length + _FOOTER.size
            file.seek(end - _FOOTER.size)
            footer = file.read(_FOOTER.size)
            if len(footer) < _FOOTER.size:
                return found(is_damaged=True)
            boundaries.append(end)
            checksums.extend(_FOOTER.unpack(footer))
    except (tf.errors.OutOfRangeError, EOFError, gzip.BadGzipFile, zlib.error):
        return found(is_damaged=True)
    return found(is_damaged=False)


def _length(header: bytes) -> int | None:
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if checksum == _masked_crc32c(header[:8]) else None


def _masked_crc32c(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
