"""Rows of parquet files, and their columns as arrays."""

import re
from typing import Any

import numpy as np

from dlimp._convert.extras import require

pa = require("pyarrow", extra="lerobot")
pc = require("pyarrow.compute", extra="lerobot")
pq = require("pyarrow.parquet", extra="lerobot")


def read(
    path: str,
    *,
    where: tuple[str, int, int] | None = None,
    leave_out: re.Pattern[str] | None = None,
) -> Any:
    """A table. `where` is a column and the range of its values to keep."""
    try:
        with pq.ParquetFile(path) as file:
            if where is not None:
                return _rows_in_range(file, *where)
            names = [n for n in file.schema_arrow.names if not (leave_out and leave_out.match(n))]
            return file.read(names, use_threads=False)
    except (pa.ArrowException, KeyError) as error:
        raise ValueError(f"{path} cannot be read as parquet: {error}") from None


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


def _rows_in_range(file: Any, column: str, start: int, stop: int) -> Any:
    """Reads only the groups of rows that hold some, since a file may hold thousands of episodes."""
    numbers = file.read([column], use_threads=False)[column].to_numpy()
    is_wanted = (start <= numbers) & (numbers < stop)
    sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    group_of_row = np.repeat(np.arange(len(sizes)), sizes)
    groups = np.unique(group_of_row[is_wanted])
    table = file.read_row_groups(groups.tolist(), use_threads=False)
    return table.filter(is_wanted[np.isin(group_of_row, groups)]) if len(groups) else table
