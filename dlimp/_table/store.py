"""The file of a frame table: sections of bytes that are mapped into memory and checked as read.

It holds the sections, each padded to whole blocks of 4096 bytes; a CRC-32C of each block; a JSON
description; and last that description's length and CRC-32C, and `_MAGIC`.
"""

import hashlib
import json
import math
import operator
import os
import struct
from array import array
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, BinaryIO

import google_crc32c
import numpy as np

from dlimp._base import mapping

# Version 2 adds references into sources, and version 3 the compact forms of `columns.Form`.
_VERSIONS = (1, 2, 3)
_MAGIC = b"dlimp-table"
_ENDING = struct.Struct(f"<II{len(_MAGIC)}s")
_BLOCK = 4096
_PART = 64 * _BLOCK
# A section up to this size is checked whole on first use, which spares tracking its blocks.
_SMALL_SECTION = 8 * 2**20
_CHECKED_AT_ONCE = 64 * 2**20
# What a description can raise if it has the right checksum but the wrong contents.
MISFITS = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)


class Section:
    """A section while it is built. All share one scratch file, since open files are limited."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self.size = 0
        self._scratch = scratch
        # Where each part of `_PART` bytes starts in the scratch file, and what follows the last.
        self._starts = array("q")
        self._rest = bytearray()

    def write(self, contents: bytes) -> None:
        self.size += len(contents)
        self._rest += contents
        if whole := len(self._rest) // _PART * _PART:
            end = self._scratch.seek(0, os.SEEK_END)
            self._starts.extend(range(end, end + whole, _PART))
            self._scratch.write(self._rest[:whole])
            del self._rest[:whole]

    def parts(self) -> Iterator[bytes]:
        for start in self._starts:
            self._scratch.seek(start)
            yield self._scratch.read(_PART)
        yield bytes(self._rest)


class Checksums:
    """Those of the blocks of a section, whose bytes it does not keep."""

    def __init__(self) -> None:
        self.size, self._whole, self._rest = 0, array("I"), bytearray()

    def write(self, contents: bytes) -> None:
        self.size += len(contents)
        self._rest += contents
        if len(self._rest) >= _PART:
            part = bytes(self._rest[: len(self._rest) // _BLOCK * _BLOCK])
            self._whole.extend(map(google_crc32c.value, _blocks(part)))
            del self._rest[: len(part)]

    def values(self) -> array:
        return self._whole + array("I", map(google_crc32c.value, _blocks(bytes(self._rest))))


def digest_of(sections: Iterable[Checksums], columns: Any) -> str:
    """Of a table that has these sections. It covers no path."""
    return _digest(b"".join(section.values().tobytes() for section in sections), columns)


def write(file: BinaryIO, sections: Mapping[str, Section], description: Mapping[str, Any]) -> None:
    checksums, places = array("I"), {}
    for name, section in sections.items():
        places[name] = [file.tell(), section.size]
        for part in section.parts():
            checksums.extend(map(google_crc32c.value, _blocks(part)))
            file.write(part + bytes(-len(part) % _BLOCK))
    own = {"format_version": _VERSIONS[-1], "sections": places, "blocks": len(checksums)}
    own["stored_digest"] = _digest(checksums, description.get("columns"))
    text = json.dumps({**description, **own}).encode()
    file.write(checksums.tobytes() + text)
    file.write(_ENDING.pack(len(text), google_crc32c.value(text), _MAGIC))


def _blocks(contents: bytes) -> Iterator[bytes]:
    starts = range(0, len(contents), _BLOCK)
    return (contents[start : start + _BLOCK].ljust(_BLOCK, b"\0") for start in starts)


def _digest(checksums: Any, columns: Any) -> str:
    digest = hashlib.sha256(checksums)
    digest.update(json.dumps(columns).encode())
    return digest.hexdigest()[:16]


class Store:
    def __init__(self, path: Path, name: str | None = None) -> None:
        """`name` is for messages, if `path` is only a copy."""
        self.path, self.name = path, name or str(path)
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size < _ENDING.size:
                raise self.damaged()
            self._map = mapping.mapped(file)
        self._bytes = memoryview(self._map).toreadonly()
        self.description = self._read_description()
        blocks = self.description["blocks"]
        self._checksums = np.frombuffer(self._bytes, "<u4", blocks, blocks * _BLOCK)
        stored = self.description.get("stored_digest", self.description.get("digest"))
        if stored != _digest(self._checksums, self.description.get("columns")):
            raise self.damaged()
        self._is_checked = np.zeros(blocks, bool)
        self._checked_sections: set[str] = set()

    def size(self, section: str) -> int:
        return int(self.description["sections"][section][1])

    def whole(self, section: str, dtype: Any) -> np.ndarray:
        if section not in self._checked_sections:
            self.check(section)
        return self._view(section, dtype)

    def rows(
        self, section: str, dtype: Any, shape: tuple[int, ...], rows: np.ndarray, run: int = 0
    ) -> np.ndarray:
        """A copy of `rows`, in a section of values of `shape` that lie end to end.

        With `run`, each of `rows` stands for that many from it on, along a new axis.
        """
        size = math.prod(shape) * np.dtype(dtype).itemsize
        taken = (*rows.shape, run, *shape) if run else rows.shape + shape
        if not size:
            return np.zeros(taken, dtype)
        if not self._is_sound(section):
            self._check_ranges(section, rows.ravel() * size, size * (run or 1))
        view = self._view(section, dtype)
        if not run:
            return view.reshape(-1, *shape).take(rows, axis=0)
        # Overlapping items of raw bytes, which NumPy copies whole. `take` would copy them all.
        runs = np.ndarray(view.nbytes // size - run + 1, f"V{size * run}", view, strides=[size])
        return runs[rows].view(dtype).reshape(taken)

    def strings(self, section: str, starts: np.ndarray, sizes: np.ndarray) -> list[bytes]:
        if ((starts < 0) | (sizes < 0) | (sizes > self.size(section) - starts)).any():
            raise self.damaged()
        if not self._is_sound(section):
            self._check_ranges(section, starts, sizes)
        starts, data = starts + self.description["sections"][section][0], self._map
        return [data[a:b] for a, b in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]

    def check(self, section: str) -> None:
        size = self.size(section)
        for start in range(0, size, _CHECKED_AT_ONCE):
            self._check_ranges(section, np.array([start]), min(_CHECKED_AT_ONCE, size - start))
        self._checked_sections.add(section)

    def _view(self, section: str, dtype: Any) -> np.ndarray:
        start, size = self.description["sections"][section]
        return np.frombuffer(self._bytes, dtype, size // np.dtype(dtype).itemsize, start)

    def _is_sound(self, section: str) -> bool:
        if section not in self._checked_sections and self.size(section) <= _SMALL_SECTION:
            self.check(section)
        return section in self._checked_sections

    def _check_ranges(self, section: str, starts: np.ndarray, sizes: Any) -> None:
        origin, size = self.description["sections"][section]
        starts = starts + origin
        first = starts // _BLOCK
        counts = (starts + sizes + _BLOCK - 1) // _BLOCK - first
        blocks = np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        unchecked = np.unique(blocks[~self._is_checked[blocks]]).tolist()
        # Announcing the blocks lets a cold disk work on all of them at once.
        for block in unchecked:
            mapping.announce(self._map, block * _BLOCK, _BLOCK)
        found = [google_crc32c.value(self._map[b * _BLOCK : (b + 1) * _BLOCK]) for b in unchecked]
        if found != self._checksums[unchecked].tolist():
            raise self.damaged()
        self._is_checked[unchecked] = True
        if unchecked and self._is_checked[origin // _BLOCK : -(-(origin + size) // _BLOCK)].all():
            self._checked_sections.add(section)

    def _read_description(self) -> dict[str, Any]:
        length, checksum, magic = _ENDING.unpack(self._map[-_ENDING.size :])
        text = self._map[-_ENDING.size - length : -_ENDING.size]
        if magic != _MAGIC or not text or google_crc32c.value(text) != checksum:
            raise self.damaged()
        try:
            description: dict[str, Any] = json.loads(text)
            version = description["format_version"]
            fits = version in _VERSIONS and self._fits(description, length)
        except MISFITS:
            raise self.damaged() from None
        if version not in _VERSIONS:
            raise ValueError(
                f"{self.name} is a frame table of version {version}, and this dlimp reads "
                f"up to version {_VERSIONS[-1]}. Upgrade dlimp, or build the table again."
            )
        if not fits:
            raise self.damaged()
        return description

    def _fits(self, description: dict[str, Any], length: int) -> bool:
        """Whether the sections lie end to end, and with what follows them fill the file."""
        blocks = 0
        for start, size in description["sections"].values():
            if type(size) is not int or size < 0 or operator.index(start) != blocks * _BLOCK:
                return False
            blocks += -(-size // _BLOCK)
        fills_file = len(self._map) == blocks * (_BLOCK + 4) + length + _ENDING.size
        return fills_file and blocks == operator.index(description["blocks"])

    def damaged(self) -> ValueError:
        return ValueError(f"{self.name} is damaged, or no frame table. Build it again.")
