"""Finds the records of a TFRecord file from their headers, without reading their contents."""

import gzip
import struct
import zlib
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

_HEADER = struct.Struct("<QI")  # the contents' length, and a checksum of that length
_FOOTER_SIZE = 4
_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class Framing:
    compression: str
    # Where each whole record starts, and last, where the final one ends.
    boundaries: list[int]
    # Whether something follows that is not a whole record.
    is_damaged: bool

    @property
    def record_count(self) -> int:
        """Damage counts as one record, so that reading reaches it and reports it."""
        return len(self.boundaries) - 1 + self.is_damaged


def scan(path: str) -> Framing:
    with tf.io.gfile.GFile(path, "rb") as file:
        header = file.read(_HEADER.size)
        file.seek(0)
        # A record's length can begin with the same bytes as a gzip file.
        if header.startswith(_GZIP_MAGIC) and _length(header) is None:
            return Framing("GZIP", *_walk(gzip.GzipFile(fileobj=file, mode="rb")))
        return Framing("", *_walk(file))


def _walk(file: Any) -> tuple[list[int], bool]:
    boundaries = [0]
    try:
        while header := file.read(_HEADER.size):
            length = _length(header)
            if length is None:
                return boundaries, True
            end = boundaries[-1] + _HEADER.size + length + _FOOTER_SIZE
            file.seek(end - 1)
            if not file.read(1):
                return boundaries, True
            boundaries.append(end)
    except (tf.errors.OutOfRangeError, EOFError, gzip.BadGzipFile, zlib.error):
        return boundaries, True
    return boundaries, False


def _length(header: bytes) -> int | None:
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    # A protocol buffer cannot reach 2 GiB.
    return length if checksum == _masked_crc32c(header[:8]) and length < 2**31 else None


def _masked_crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
