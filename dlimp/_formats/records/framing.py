"""The framing of a TFRecord file: where its records lie, and their checksums."""

import functools
import gzip
import itertools
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import google_crc32c

from dlimp._base import storage
from dlimp._base.buckets import LARGEST_READ
from dlimp._base.limits import MAX_RECORD_BYTES
from dlimp._base.storage import open_binary

HEADER = struct.Struct("<QI")  # the contents' length, and a checksum of that length
FOOTER = struct.Struct("<I")  # a checksum of the contents
FRAME_BYTES = HEADER.size + FOOTER.size
# Small, since the first record is often wanted alone, for its fields.
_FIRST_READ = 2**16
_GZIP_MAGIC = b"\x1f\x8b"
_DAMAGE: tuple[type[Exception], ...] = (EOFError, gzip.BadGzipFile, zlib.error)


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
        return storage.digest_of([self.boundaries, self.checksums])


def scan(path: str) -> Framing:
    """Reads only what lies between the records."""
    with open_binary(path) as file:
        unpacked = _unpacked(file)
        return _walk(
            unpacked, "" if unpacked is file else "GZIP", _DAMAGE + storage.read_errors(path)
        )


class RecordReader:
    """Reads the records of one file by number. In order, it passes over no byte twice."""

    def __init__(self, path: str) -> None:
        self._errors = _DAMAGE + storage.read_errors(path)
        self._file, self._starts = _unpacked(open_binary(path)), [0]

    def read(self, number: int) -> bytes:
        """Empty if the record is damaged, or a header before it is."""
        try:
            for place in range(min(number, len(self._starts) - 1), number + 1):
                self._file.seek(self._starts[place])
                length = _length(self._file.read(HEADER.size))
                if length is None or length > MAX_RECORD_BYTES:
                    return b""
                if place + 1 == len(self._starts):
                    self._starts.append(self._starts[place] + length + FRAME_BYTES)
            record = self._file.read(length)
            return (
                record if self._file.read(FOOTER.size) == FOOTER.pack(checksum([record])) else b""
            )
        except self._errors:
            return b""


def records_from(path: str, offset: int) -> tuple[int, list[bytes]]:
    """The offset to go on from, and some megabytes of records, which are empty if damaged.

    There are none at the end, or at a damaged header. A gzip file gives all of its own at once.
    """
    size = storage.size(path) or 0

    def read(start: int, stop: int) -> bytes:
        stop = min(stop, size)
        return storage.read_ranges(path, [(start, stop)])[0] if start < stop else b""

    run = read(offset, offset + (LARGEST_READ if offset else _FIRST_READ))
    if not offset and _is_gzip(run[: HEADER.size]):
        with storage.local_copy(path) as copy, gzip.open(copy) as file:
            return size, [record for _, record in contents(file, scan(copy))]
    records, start = [], 0
    while (length := _length(run[start : start + HEADER.size])) is not None:
        stop = start + length + FRAME_BYTES
        if length > MAX_RECORD_BYTES or offset + stop > size:
            break
        rest = run[start + HEADER.size : stop] + read(offset + len(run), offset + stop)
        record = rest[:length]
        records.append(record if rest[length:] == FOOTER.pack(checksum([record])) else b"")
        start = stop
    return offset + start, records


def _unpacked(file: Any) -> Any:
    header = file.read(HEADER.size)
    file.seek(0)
    return gzip.GzipFile(fileobj=file, mode="rb") if _is_gzip(header) else file


def _is_gzip(header: bytes) -> bool:
    # A record's length can begin with the same bytes as a gzip file.
    return header.startswith(_GZIP_MAGIC) and _length(header) is None


def contents(file: Any, found: Framing) -> Iterator[tuple[int, bytes]]:
    """Where each record of a plain file starts, and its bytes, or none if they are damaged."""
    for (start, stop), expected in zip(
        itertools.pairwise(found.boundaries), found.checksums, strict=True
    ):
        file.seek(start + HEADER.size)
        record = file.read(stop - start - HEADER.size - FOOTER.size)
        yield start + HEADER.size, record if checksum([record]) == expected else b""


def _walk(file: Any, compression: str, errors: tuple[type[Exception], ...]) -> Framing:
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
    except errors:
        return found(is_damaged=True)
    return found(is_damaged=False)


def _length(header: bytes) -> int | None:
    if len(header) < HEADER.size:
        return None
    length, expected = HEADER.unpack(header)
    return length if checksum([header[:8]]) == expected else None


def varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def framed(pieces: Sequence[bytes]) -> bytes:
    """The record that `pieces` make up, as it lies in a file."""
    length = sum(map(len, pieces))
    header = HEADER.pack(length, checksum([length.to_bytes(8, "little")]))
    return b"".join([header, *pieces, FOOTER.pack(checksum(pieces))])


def checksum(pieces: Sequence[bytes]) -> int:
    """CRC-32C, masked as TFRecord files have it."""
    crc = functools.reduce(google_crc32c.extend, pieces, 0)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
