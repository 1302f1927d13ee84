"""Packs episodes into the sections of a table, each column in the most compact form that fits.

A table's digest is that of version 2, which had a cell for every frame. So the states that hold it
still resume, and it does not depend on these forms.
"""

import binascii
import dataclasses
import hashlib
from array import array
from collections.abc import Collection, Mapping
from typing import IO, Any

import numpy as np

from dlimp._base import references, trees
from dlimp._base.keys import FRAME_INDEX
from dlimp._base.references import TAIL, VIDEO
from dlimp._base.schema import Leaf
from dlimp._base.trees import Path
from dlimp._formats.fetching import Shards
from dlimp._table.columns import STARTS, STRINGS, Column, Form
from dlimp._table.store import Checksums, Section, digest_of

_NO_PREFIX = bytes(16)


class _Strings:
    """A string is stored once in each episode, as its instruction is."""

    def __init__(self, section: Section | Checksums) -> None:
        self.section = section
        self.places: dict[bytes, int] = {}

    def cells(self, strings: list[bytes]) -> bytes:
        places, size, new, found = self.places, self.section.size, [], array("q")
        if strings[1:] and strings.count(strings[0]) == len(strings):
            return self.cells(strings[:1]) * len(strings)
        if len(sizes := {*map(len, strings)}) == 1 and (each := min(sizes)):
            own = dict(zip(strings, range(size, 2**63 - 1, each), strict=False))
            # References are all new and of one size, which needs no step for each.
            if len(own) == len(strings) and places.keys().isdisjoint(own):
                places |= own
                self.section.write(b"".join(strings))
                found = array("q", [each]) * (2 * len(own))
                found[::2] = array("q", own.values())
                return found.tobytes()
        for string in strings:
            if (start := places.get(string)) is None:
                start = places[string] = size
                size += len(string)
                new.append(string)
            found.extend((start, len(string)))
        self.section.write(b"".join(new))
        return found.tobytes()


class _Packed:
    """One column. It has a cell for each episode until the values of some episode differ."""

    def __init__(self, column: Column, scratch: IO[bytes]) -> None:
        self.column, self._scratch, self._size = column, scratch, column.cell_bytes
        self.cells, self.second, self.plain = Section(scratch), Section(scratch), Checksums()
        self.is_by_episode, self.has_prefixes, self.has_references = True, False, False
        self._pool: dict[bytes, int] = {}

    def add(self, cells: bytes, starts: array, prefix: bytes = _NO_PREFIX) -> None:
        """`starts` ends with where this episode does."""
        first, length = cells[: self._size], starts[-1] - starts[-2]
        if self.is_by_episode and cells != first * length:
            earlier, self.cells, self.is_by_episode = self.cells, Section(self._scratch), False
            lengths, rest = iter(np.diff(starts).tolist()), b""
            for part in earlier.parts():
                rest += part
                for start in range(0, whole := len(rest) - len(rest) % self._size, self._size):
                    self.cells.write(rest[start : start + self._size] * next(lengths))
                rest = rest[whole:]
        self.cells.write(first.ljust(self._size, b"\0") if self.is_by_episode else cells)
        if self.column.holds_strings:
            self.second.write(prefix)

    def pooled(self, value: np.ndarray) -> bytes:
        """The numbers of its rows in the pool, which takes in those that are new."""
        numbers, last, number = array("q"), None, 0
        for row in value[: 1 if value.strides[0] == 0 else None]:
            if (contents := row.tobytes()) != last:
                name, last = hashlib.sha256(contents).digest(), contents
                if name not in self._pool:
                    self.second.write(contents)
                    self.plain.write(name)
                number = self._pool.setdefault(name, len(self._pool))
            numbers.append(number)
        return numbers.tobytes() * (len(value) // len(numbers))


class Packing:
    def __init__(self, scratch: IO[bytes], shards: Shards, pooled: Collection[str]) -> None:
        """`shards` and `pooled` are looked at only as the episodes come."""
        self._scratch, self._shards, self._pooled = scratch, shards, pooled
        self.starts = array("q", [0])
        # The least distance between the `_frame_index` of two steps, or 0 while none is known.
        self.stride = 0
        self._columns: dict[Path, _Packed] = {}
        self._strings, self._plain_strings = _Strings(Section(scratch)), _Strings(Checksums())

    def add(self, values: Mapping[Path, np.ndarray]) -> None:
        number, columns = len(self.starts) - 1, self._columns
        first: Any = next(iter(columns), None)
        length = (
            len(values[first if first in values else min(values, key=trees.join)]) if values else 0
        )
        if length and not columns:
            self._begin(values)
        if length and values.keys() != columns.keys():
            odd = values.keys() ^ columns.keys()
            raise ValueError(
                f"Only one of episode {number} and the first has key {trees.join(min(odd))!r}. In "
                "a table all have the same keys."
            )
        self.starts.append(self.starts[-1] + length)
        self._strings.places.clear()
        self._plain_strings.places.clear()
        for path, packed in columns.items():
            if not length:
                packed.add(b"", self.starts)
                continue
            column, value = packed.column, values[path]
            if value.shape != (length, *column.shape) or _dtype_of(value) != column.dtype:
                raise _misfit(column, value, length, number)
            if value.dtype == VIDEO:
                self._add_video(packed, value)
            elif column.holds_strings:
                self._add_strings(packed, value.ravel().tolist())
            else:
                cells = packed.pooled(value) if column.form.is_pooled else value.tobytes()
                packed.plain.write(cells)
                packed.add(cells, self.starts)
        index = values.get((FRAME_INDEX,)) if self.stride != 1 and length > 1 else None
        if index is not None and index.ndim == 1 and index.dtype.kind in "iu":
            strides = {self.stride, *np.abs(np.diff(index.astype(np.int64))).tolist()} - {0}
            self.stride = min(strides, default=0)

    def finished(self, encodings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The sections, and what the description says of them."""
        if not self.starts[-1]:
            raise ValueError(
                "The table would have no frames. Check the split, and any filter or map."
            )
        starts, plain_starts = Section(self._scratch), Checksums()
        for section in (starts, plain_starts):
            section.write(self.starts.tobytes())
        sections, columns = {STARTS: starts, STRINGS: self._strings.section}, []
        for path, packed in self._columns.items():
            form = Form(packed.is_by_episode, packed.has_prefixes, packed.column.form.is_pooled)
            known = encodings.get(trees.join(path)) if packed.column.holds_strings else None
            column = dataclasses.replace(
                packed.column, encoding=known, has_references=packed.has_references, form=form
            )
            columns.append(column)
            sections[column.section] = packed.cells
            if form.has_prefixes or form.is_pooled:
                sections[column.second_section] = packed.second
        listed, strings = [column.to_json() for column in columns], self._plain_strings.section
        plain: Any = [plain_starts, strings, *(packed.plain for packed in self._columns.values())]
        return sections, {
            "columns": listed,
            "forms": {column.section: column.form_to_json() for column in columns},
            "digest": digest_of(plain, listed),
            "plain_string_bytes": strings.size,
        }

    def _begin(self, values: Mapping[Path, np.ndarray]) -> None:
        for number, path in enumerate(sorted(values, key=trees.join)):
            dtype, shape = _dtype_of(values[path]), values[path].shape[1:]
            form = Form(is_pooled=trees.join(path) in self._pooled and dtype.kind != "O")
            packed = _Packed(Column(str(number), path, dtype, shape, form=form), self._scratch)
            self._columns[path] = packed
            for _ in self.starts[1:]:
                packed.add(b"", self.starts)

    def _add_video(self, packed: _Packed, strings: np.ndarray) -> None:
        """As `_add_strings`, but these are known to be new, and alike up to their tails."""
        plain, contents, size = self._plain_strings.section, strings.tobytes(), VIDEO.itemsize
        cells = np.full((len(strings), 2), size, np.int64)
        cells[:, 0] = np.arange(plain.size, plain.size + len(contents), size)
        packed.plain.write(cells.tobytes())
        plain.write(contents)
        digits = np.ndarray(len(strings), f"V{TAIL}", contents, size - TAIL, [size]).tobytes()
        packed.has_prefixes = packed.has_references = True
        prefix = self._strings.cells([contents[: size - TAIL]])
        packed.add(binascii.unhexlify(digits), self.starts, prefix)

    def _add_strings(self, packed: _Packed, strings: list[bytes]) -> None:
        packed.plain.write(self._plain_strings.cells(strings))
        tails = None if packed.column.shape else _tails(strings)
        ids = {r.target for r in map(references.parse, strings[:1] if tails else {*strings}) if r}
        if not ids <= self._shards.keys():
            raise ValueError(
                f"Key {trees.join(packed.column.path)!r} holds references that no lazy loader of "
                "this pipeline made. If they are stored text, load with lazy=True."
            )
        packed.has_references |= bool(ids)
        if tails:
            packed.has_prefixes = True
            packed.add(tails, self.starts, self._strings.cells([strings[0][:-TAIL]]))
        else:
            packed.add(self._strings.cells(strings), self.starts)


def _dtype_of(value: np.ndarray) -> np.dtype:
    return np.dtype(object) if value.dtype == VIDEO else value.dtype


def _tails(strings: list[bytes]) -> bytes | None:
    """As binary, if they are references that differ in nothing else."""
    if not references.parse(first := strings[0]) or {*map(len, strings)} != {len(first)}:
        return None
    grid = np.frombuffer(b"".join(strings), np.uint8).reshape(len(strings), -1)
    digits = grid[:, -TAIL:].tobytes()
    is_alike = grid[:, :-TAIL].tobytes() == first[:-TAIL] * len(strings)
    is_hex = not digits.translate(None, b"0123456789abcdef")
    return binascii.unhexlify(digits) if is_alike and is_hex else None


def _misfit(column: Column, value: np.ndarray, length: int, number: int) -> ValueError:
    return ValueError(
        f"In episode {number}, key {trees.join(column.path)!r} is {Leaf.of(value)} where "
        f"{Leaf((length, *column.shape), column.dtype)} is needed. In a table each key has one "
        "dtype, one shape per step, and the episode's length. Pad, repeat or cast it, or drop it "
        "with select_keys."
    )
