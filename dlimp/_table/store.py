"""The file of a frame table: sections of bytes that are mapped into memory and checked as read.

It holds the sections, each padded to whole blocks of 4096 bytes; a CRC-32C of each block; a JSON
description; and last that description's length and CRC-32C, and `_MAGIC`.
"""

import hashlib
import json
import mmap
import os
import struct
from array import array
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
import numpy as np

VERSION = 1
_MAGIC = b"dlimp-table"
_ENDING = struct.Struct(f"<II{len(_MAGIC)}s")
_BLOCK = 4096
# A section up to this size is checked whole on first use, which spares tracking its blocks.
_SMALL_SECTION = 8 * 2**20


def write(file: BinaryIO, sections: Mapping[str, BinaryIO], description: Mapping[str, Any]) -> None:
    """Adds `digest` to the description. It covers the sections and `columns`, and no path."""
    checksums, places = array("I"), {}
    for name, section in sections.items():
        places[name] = [file.tell(), section.seek(0, os.SEEK_END)]
        section.seek(0)
        while block := section.read(_BLOCK):
            block = block.ljust(_BLOCK, b"\0")
            checksums.append(google_crc32c.value(block))
            file.write(block)
    digest = hashlib.sha256(checksums.tobytes() + json.dumps(description["columns"]).encode())
    own = {"format_version": VERSION, "sections": places, "blocks": len(checksums)}
    text = json.dumps({**description, **own, "digest": digest.hexdigest()[:16]}).encode()
    file.write(checksums.tobytes() + text)
    file.write(_ENDING.pack(len(text), google_crc32c.value(text), _MAGIC))


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size < _ENDING.size:
                raise self._damaged()
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.description = self._read_description()
        blocks = self.description["blocks"]
        self._checksums = np.frombuffer(self._map, "<u4", blocks, blocks * _BLOCK)
        self._is_checked = np.zeros(blocks, bool)
        self._checked_sections: set[str] = set()

    def size(self, section: str) -> int:
        return int(self.description["sections"][section][1])

    def whole(self, section: str, dtype: Any) -> np.ndarray:
        self.check(section)
        return self._view(section, dtype)

    def rows(self, section: str, dtype: Any, shape: tuple[int, ...], rows: np.ndarray) -> Any:
        """A copy of `rows`, in a section of values of `shape` that lie end to end."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if not size:
            return np.zeros(rows.shape + shape, dtype)
        if not self._is_sound(section):
            self._check_ranges(section, rows.ravel() * size, size)
        return self._view(section, dtype).reshape(-1, *shape).take(rows, axis=0)

    def strings(self, section: str, starts: np.ndarray, sizes: np.ndarray) -> list[bytes]:
        if not self._is_sound(section):
            self._check_ranges(section, starts, sizes)
        starts, data = starts + self.description["sections"][section][0], self._map
        return [data[a:b] for a, b in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]

    def check(self, section: str) -> None:
        self._check_ranges(section, np.zeros(1, np.int64), self.size(section))
        self._checked_sections.add(section)

    def _view(self, section: str, dtype: Any) -> np.ndarray:
        start, size = self.description["sections"][section]
        return np.frombuffer(self._map, dtype, size // np.dtype(dtype).itemsize, start)

    def _is_sound(self, section: str) -> bool:
        if section not in self._checked_sections and self.size(section) <= _SMALL_SECTION:
            self.check(section)
        return section in self._checked_sections

    def _check_ranges(self, section: str, starts: np.ndarray, sizes: Any) -> None:
        starts = starts + self.description["sections"][section][0]
        first = starts // _BLOCK
        counts = (starts + sizes + _BLOCK - 1) // _BLOCK - first
        blocks = np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        unchecked = np.unique(blocks[~self._is_checked[blocks]]).tolist()
        # Announcing the blocks lets a cold disk work on all of them at once.
        for block in unchecked:
            start = block * _BLOCK
            self._map.madvise(mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, _BLOCK)
        found = [google_crc32c.value(self._map[b * _BLOCK : (b + 1) * _BLOCK]) for b in unchecked]
        if found != self._checksums[unchecked].tolist():
            raise self._damaged()
        self._is_checked[unchecked] = True

    def _read_description(self) -> dict[str, Any]:
        length, checksum, magic = _ENDING.unpack(self._map[-_ENDING.size :])
        text = self._map[-_ENDING.size - length : -_ENDING.size]
        if magic != _MAGIC or not text or google_crc32c.value(text) != checksum:
            raise self._damaged()
        description: dict[str, Any] = json.loads(text)
        if description["format_version"] != VERSION:
            raise ValueError(
                f"{self.path} is a frame table of version {description['format_version']}, and "
                f"this dlimp reads version {VERSION}. Upgrade dlimp, or build the table again."
            )
        if len(self._map) != description["blocks"] * (_BLOCK + 4) + length + _ENDING.size:
            raise self._damaged()
        return description

    def _damaged(self) -> ValueError:
        return ValueError(f"{self.path} is damaged, or no frame table. Build it with to_table.")
