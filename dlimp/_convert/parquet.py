"""Rows of parquet files, and their columns as arrays."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dlimp._convert.extras import require

pa = require("pyarrow", extra="lerobot")
pc = require("pyarrow.compute", extra="lerobot")
pq = require("pyarrow.parquet", extra="lerobot")


def read(path: str, wanted: Callable[[str], bool] = lambda _: True) -> Any:
    """A table of the columns with `wanted` names."""
    with _opened(path) as file:
        return file.read(list(filter(wanted, file.schema_arrow.names)), use_threads=False)


def read_rows(path: str, rows: range) -> Any:
    """Reading a file's rows in order, a few at a time, decodes each group of rows once."""
    _, ends = _layout(path)
    first, last = np.searchsorted(ends, [rows.start, rows.stop - 1], "right")
    table = pa.concat_tables([_row_group(path, group) for group in range(first, last + 1)])
    return table.slice(rows.start - (ends[first - 1] if first else 0), len(rows))


def forget() -> None:
    """Drops what `read_rows` has kept, since the files may have changed."""
    _layout.cache_clear()
    _row_group.cache_clear()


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


@functools.lru_cache(maxsize=1)
def _layout(path: str) -> tuple[Any, np.ndarray]:
    """The file's metadata, and where each group of rows ends."""
    with _opened(path) as file:
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        return file.metadata, np.cumsum(sizes)


@functools.lru_cache(maxsize=1)
def _row_group(path: str, group: int) -> Any:
    with _opened(path, _layout(path)[0]) as file:
        return file.read_row_group(group, use_threads=False)
