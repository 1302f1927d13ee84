"""Rows of parquet files, and their columns as arrays."""

import contextlib
import functools
import json
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dlimp._base import storage
from dlimp._base.extras import require

pa = require("pyarrow", extra="lerobot")
pc = require("pyarrow.compute", extra="lerobot")
pq = require("pyarrow.parquet", extra="lerobot")

# A shuffled epoch takes turns among 8 files.
_MOST_BLOCKS, _MOST_BYTES = 16, 2**30
# LeRobot writes a group of rows for each episode, and each read costs as much as many groups do.
_AHEAD_BYTES = 2**21


def read(path: str, wanted: Callable[[str], bool] = lambda _: True) -> Any:
    """A table of the columns with `wanted` names."""
    with _opened(path) as file:
        return file.read(list(filter(wanted, file.schema_arrow.names)), use_threads=False)


def read_rows(path: str, names: Collection[str], rows: range | None) -> Any:
    """A table of those of these columns that it has. Without `rows`, of the whole file."""
    if rows is None:
        return read(path, names.__contains__)
    metadata, held, ends = _layout(path)
    first, last = np.searchsorted(ends, [rows.start, rows.stop - 1], "right").tolist()
    with _opened(path, metadata) as file:
        wanted = [name for name in held if name in names]
        table = file.read_row_groups(range(first, last + 1), wanted, use_threads=False)
    return table.slice(rows.start - (ends[first - 1] if first else 0), len(rows))


def column_names(path: str) -> list[str]:
    return _layout(path)[1]


def read_column(path: str, name: str, rows: range | None) -> Any:
    """Reading a file's rows a few at a time decodes each group of rows once."""
    _, names, ends = _layout(path)
    if name not in names:
        raise ValueError(f"The column {name!r} is missing, though meta/info.json declares it.")
    rows = range(ends[-1]) if rows is None else rows
    parts, start = [], int(rows.start)
    while start < min(rows.stop, ends[-1]):
        first, values = _blocks.column(path, start, name)
        parts.append(values.slice(start - first, rows.stop - start))
        start += len(parts[-1])
    if len(parts) == 1:
        return parts[0]
    return pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)


def forget() -> None:
    """Drops what `read_column` has kept, since the files may have changed."""
    global _blocks
    _layout.cache_clear()
    _blocks = _Blocks()


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_nested(column: Any) -> bool:
    """Whether it holds structs or maps, or lists of them."""
    kind = column.type
    while is_list(kind):
        kind = kind.value_type
    return bool(pa.types.is_struct(kind) or pa.types.is_map(kind))


def to_json(column: Any, name: str) -> list[str]:
    try:
        return [json.dumps(cell, ensure_ascii=False) for cell in column.to_pylist()]
    except TypeError as error:
        raise ValueError(
            f"The column {name!r} cannot be kept as JSON: {error}. Leave it out with keys=."
        ) from None


def to_numpy(column: Any, name: str) -> np.ndarray:
    """Nested lists become axes, and the stored dtype stays."""
    values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    shape = [len(column)]
    while True:
        if isinstance(values.type, pa.BaseExtensionType):
            values = values.storage
        if values.null_count:
            raise ValueError(
                f"The column {name!r} has empty cells. Fill them, or leave it out with keys=."
            )
        if not isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            return values.to_numpy(zero_copy_only=False).reshape(shape)
        if isinstance(values, pa.FixedSizeListArray):
            sizes = [values.type.list_size]
        else:
            sizes = pc.unique(pc.list_value_length(values)).to_pylist() or [0]
        if len(sizes) > 1:
            raise ValueError(
                f"The column {name!r} has lists of several lengths. Leave it out with keys=."
            )
        values, shape = values.flatten(), [*shape, sizes[0]]


@contextlib.contextmanager
def _opened(path: str, metadata: Any = None) -> Iterator[Any]:
    try:
        with storage.for_library(path) as opened, pq.ParquetFile(opened, metadata=metadata) as file:
            yield file
    except (pa.ArrowException, OSError, KeyError) as error:
        storage.refuse_pointer(path)
        raise ValueError(f"{path} cannot be read as parquet: {error}") from None


@functools.lru_cache(maxsize=4 * _MOST_BLOCKS)
def _layout(path: str) -> tuple[Any, list[str], np.ndarray]:
    """The file's metadata, its columns, and where each group of rows ends."""
    with _opened(path) as file:
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        metadata, names = file.metadata, file.schema_arrow.names
    if not sum(sizes):
        raise ValueError(f"{path} has no rows.")
    return metadata, names, np.cumsum(sizes)


@dataclass(eq=False)
class _Block:
    """Consecutive groups of rows, and the columns of them that have been read."""

    path: str
    groups: range
    rows: range
    columns: dict[str, Any] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


class _Blocks:
    """Keeps the latest blocks: two for reads in order, and more once a block returns."""

    def __init__(self) -> None:
        self._kept: list[_Block] = []
        self._seen: set[tuple[str, int]] = set()
        # The columns of numbers that were asked for, which are then read together.
        self._usual: set[str] = set()
        self._room, self._lock = 2, threading.Lock()

    def column(self, path: str, row: int, name: str) -> tuple[int, Any]:
        """The first row of a block with `row` in it, and its values."""
        metadata, names, _ = _layout(path)
        with self._lock:
            block = self._block(path, row)
        with block.lock:
            if name not in block.columns:
                wanted = {name, *self._usual.intersection(names)} - block.columns.keys()
                wanted = wanted if name in self._usual else {name}
                with _opened(path, metadata) as file:
                    table = file.read_row_groups(block.groups, list(wanted), use_threads=False)
                # A name also selects those that go on after a dot, so it is picked again.
                block.columns |= {one: table[one] for one in wanted}
                if not is_nested(table[name]):
                    self._usual = self._usual | {name}
        return block.rows.start, block.columns[name]

    def _block(self, path: str, row: int) -> _Block:
        block = next((b for b in self._kept if row in b.rows and b.path == path), None)
        if block:
            self._kept.remove(block)
        else:
            block = self._new_block(path, row)
            if (path, block.groups.start) in self._seen:
                self._room = _MOST_BLOCKS
            self._seen.add((path, block.groups.start))
            while len(self._kept) >= (2 if self._is_full() else self._room):
                del self._kept[0]
        self._kept.append(block)
        return block

    def _new_block(self, path: str, row: int) -> _Block:
        metadata, _, ends = _layout(path)
        first = last = int(np.searchsorted(ends, row, "right"))
        # Threads that read in order are a few groups apart.
        if any(b.path == path and 0 <= first - b.groups.stop < 4 for b in self._kept[-2:]):
            last += _AHEAD_BYTES // max(1, metadata.row_group(first).total_byte_size)
        groups = range(first, min(last + 1, len(ends)))
        return _Block(path, groups, range(ends[first - 1] if first else 0, ends[groups[-1]]))

    def _is_full(self) -> bool:
        held = (column for block in self._kept for column in list(block.columns.values()))
        return sum(column.get_total_buffer_size() for column in held) > _MOST_BYTES


_blocks = _Blocks()
