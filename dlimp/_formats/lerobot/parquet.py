"""Rows of parquet files, and their columns as arrays."""

import contextlib
import functools
import json
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dlimp._base.extras import require

pa = require("pyarrow", extra="lerobot")
pc = require("pyarrow.compute", extra="lerobot")
pq = require("pyarrow.parquet", extra="lerobot")

# A shuffled epoch takes turns among 8 files.
_MOST_GROUPS, _MOST_BYTES = 16, 2**30


def read(path: str, wanted: Callable[[str], bool] = lambda _: True) -> Any:
    """A table of the columns with `wanted` names."""
    with _opened(path) as file:
        return file.read(list(filter(wanted, file.schema_arrow.names)), use_threads=False)


def column_names(path: str) -> list[str]:
    return _layout(path)[1]


def read_column(path: str, name: str, rows: range | None) -> Any:
    """Reading a file's rows a few at a time decodes each group of rows once."""
    _, names, ends = _layout(path)
    if name not in names:
        raise ValueError(f"The column {name!r} is missing, though meta/info.json declares it.")
    rows = range(ends[-1]) if rows is None else rows
    first, last = np.searchsorted(ends, [rows.start, rows.stop - 1], "right")
    parts = [_groups.column(path, group, name) for group in range(first, last + 1)]
    whole = pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)
    return whole.slice(rows.start - (ends[first - 1] if first else 0), len(rows))


def forget() -> None:
    """Drops what `read_column` has kept, since the files may have changed."""
    global _groups
    _layout.cache_clear()
    _groups = _RowGroups()


def is_nested(column: Any) -> bool:
    """Whether it holds structs or maps, or lists of them."""
    kind = column.type
    while (
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    ):
        kind = kind.value_type
    return bool(pa.types.is_struct(kind) or pa.types.is_map(kind))


def to_json(column: Any, name: str) -> list[str]:
    try:
        return [json.dumps(cell, ensure_ascii=False) for cell in column.to_pylist()]
    except TypeError as error:
        raise ValueError(
            f"The column {name!r} cannot be kept as JSON: {error}. --drop it."
        ) from None


def to_numpy(column: Any, name: str) -> np.ndarray:
    """Nested lists become axes, and the stored dtype stays."""
    values, shape = column.combine_chunks(), [len(column)]
    while True:
        if isinstance(values.type, pa.BaseExtensionType):
            values = values.storage
        if values.null_count:
            raise ValueError(f"The column {name!r} has empty cells. Fill them, or --drop it.")
        if not isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            return values.to_numpy(zero_copy_only=False).reshape(shape)
        sizes = pc.unique(pc.list_value_length(values)).to_pylist() or [0]
        if len(sizes) > 1:
            raise ValueError(f"The column {name!r} has lists of several lengths. --drop it.")
        values, shape = values.flatten(), [*shape, sizes[0]]


@contextlib.contextmanager
def _opened(path: str, metadata: Any = None) -> Iterator[Any]:
    try:
        with pq.ParquetFile(path, metadata=metadata) as file:
            yield file
    except (pa.ArrowException, OSError, KeyError) as error:
        raise ValueError(f"{path} cannot be read as parquet: {error}") from None


@functools.lru_cache(maxsize=4 * _MOST_GROUPS)
def _layout(path: str) -> tuple[Any, list[str], np.ndarray]:
    """The file's metadata, its columns, and where each group of rows ends."""
    with _opened(path) as file:
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        metadata, names = file.metadata, file.schema_arrow.names
    if not sum(sizes):
        raise ValueError(f"{path} has no rows.")
    return metadata, names, np.cumsum(sizes)


class _RowGroups:
    """Keeps the latest groups of rows: two for reads in order, and more once a group returns."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, int], dict[str, Any]] = {}
        self._seen: set[tuple[str, int]] = set()
        self._room, self._lock = 2, threading.Lock()

    def column(self, path: str, group: int, name: str) -> Any:
        place = path, group
        with self._lock:
            is_new = place not in self._kept
            if is_new and place in self._seen:
                self._room = _MOST_GROUPS
            self._seen.add(place)
            columns = self._kept[place] = self._kept.pop(place, {})
            while is_new and len(self._kept) > (2 if self._is_full() else self._room):
                del self._kept[next(iter(self._kept))]
        if name not in columns:
            with _opened(path, _layout(path)[0]) as file:
                # A name also selects those that go on after a dot, so it is picked again.
                columns[name] = file.read_row_group(group, [name], use_threads=False)[name]
        return columns[name]

    def _is_full(self) -> bool:
        held = (c for columns in self._kept.values() for c in list(columns.values()))
        return sum(column.get_total_buffer_size() for column in held) > _MOST_BYTES


_groups = _RowGroups()
