"""The framing of a TFRecord file: where its records lie, and their checksums."""

import functools
import gzip
import hashlib
import itertools
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from dlimp._core.limits import MAX_RECORD_BYTES
from dlimp._formats.record_bytes import FOOTER, HEADER, checksum
from dlimp._formats.storage import open_binary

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

    @property
    def digest(self) -> str:
        """From the contents alone. It is a shard's id in references, so it must never change."""
        text = json.dumps([self.boundaries, self.checksums])
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def scan(path: str) -> Framing:
    """Reads only what lies between the records."""
    with open_binary(path) as file:
        header = file.read(HEADER.size)
        file.seek(0)
        # A record's length can begin with the same bytes as a gzip file.
        if header.startswith(_GZIP_MAGIC) and _length(header) is None:
            return _walk(gzip.GzipFile(fileobj=file, mode="rb"), "GZIP")
        return _walk(file, "")


def contents(file: Any, found: Framing) -> Iterator[tuple[int, bytes]]:
    """Where each record of a plain file starts, and its bytes, or none if they are damaged."""
    for (start, stop), expected in zip(
        itertools.pairwise(found.boundaries), found.checksums, strict=True
    ):
        file.seek(start + HEADER.size)
        record = file.read(stop - start - HEADER.size - FOOTER.size)
        yield start + HEADER.size, record if checksum([record]) == expected else b""


def _walk(file: Any, compression: str) -> Framing:
    boundaries, checksums = [0], list[int]()
    found = functools.partial(Framing, compression, boundaries, checksums)
    try:
        while header := file.read(HEADER.size):
            length = _length(header)
            if length is None or length > MAX_RECORD_BYTES:
                return found(is_damaged=True, is_oversized=length is not None)
            end = boundaries[-1] + HEADER.size + length + FOOTER.size
            file.seek(end - FOOTER.size)
            footer = file.read(FOOTER.size)
            if len(footer) < FOOTER.size:
                return found(is_damaged=True)
            boundaries.append(end)
            checksums.extend(FOOTER.unpack(footer))
    except (tf.errors.OutOfRangeError, EOFError, gzip.BadGzipFile, zlib.error):
        return found(is_damaged=True)
    return found(is_damaged=False)


def _length(header: bytes) -> int | None:
    if len(header) < HEADER.size:
        return None
    length, expected = HEADER.unpack(header)
    return length if checksum([header[:8]]) == expected else None
