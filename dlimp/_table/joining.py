"""`FrameTable.join`: columns from elsewhere, matched to a table's frames by some of its keys."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dlimp._base import annotations, storage, trees
from dlimp._base.keys import FRAME_INDEX, is_bookkeeping
from dlimp._base.trees import Tree
from dlimp._table.deriving import POOLED_BYTES, as_array, pooled_in, rebuilt
from dlimp._table.frame_table import FrameTable

_USUAL = (("index",), ("episode_index", "frame_index"), ("episode_index",))
# What stands for those in a table that is not from LeRobot.
_OWN = {"episode_index": "_traj_index", "frame_index": FRAME_INDEX}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity)", re.I)
_NO_VALUE = ("", "-", "na", "n/a", "#n/a", "null", "none")
Columns = dict[str, np.ndarray]


def joined(table: FrameTable, given: Any, on: Any) -> FrameTable:
    choices = _USUAL if on is None else [(on,) if isinstance(on, str) else tuple(on)]
    where = "The columns" if isinstance(given, Mapping) else storage.as_path(given)
    columns = _of_arrays(given) if isinstance(given, Mapping) else _of_file(where, choices, table)
    count = len(next(iter(columns.values()), ()))
    if odd := [key for key in columns if len(columns[key]) != count]:
        raise ValueError(
            f"Column {odd[0]!r} has {len(columns[odd[0]])} rows, and the first {count}."
        )
    fitting = [keys for keys in choices if columns.keys() >= {*keys}]
    keys = next((keys for keys in fitting if all(_column(table, key) for key in keys)), None)
    if keys and "episode_index" in keys and not table._column("episode_index"):
        _require_same_episodes(table, columns["episode_index"], where)
    elif keys is None and (fitting or on or not isinstance(given, Mapping)):
        raise ValueError(
            f"{where} and the table need the key {' or '.join(map(' with '.join, choices))}. The "
            f"columns are {list(columns)}, and the table has {trees.names(table._episode(0))}. "
            "Name a key that both have with on=, or join before a map drops it."
        )
    find = _Lookup(columns, keys, where, table).rows if keys else _in_order(table, columns, count)
    # Such files often repeat the numbers of episodes and frames.
    repeats = {*(keys or ()), *(key for keys in _USUAL for key in keys)}
    new = {key: values for key, values in columns.items() if key not in repeats}
    for key in new:
        if table._column(key) or is_bookkeeping(key.split("/")):
            raise ValueError(
                f"The table has the key {key!r} already. To match rows by it, pass on={key!r}. "
                "Otherwise rename the column, or drop the key with map."
            )
    if not new:
        raise ValueError(f"{where} must have a column to add, beside {list(columns)}.")
    # An `index` may be the number of a row in a file that was sorted.
    checked = [key for key in columns.keys() & repeats - {*(keys or ())} if not on]
    checked = [k for k in checked if table._column(k) or (k == "frame_index" and _column(table, k))]
    is_shared = count < len(table) or keys not in _USUAL[:2]
    pooled = {key for key, values in new.items() if is_shared and values[:1].nbytes >= POOLED_BYTES}

    def episodes() -> Iterator[Tree]:
        for number, episode in enumerate(table._episodes()):
            values = dict(trees.leaves(episode))
            rows = find(number, {trees.join(path): value for path, value in values.items()})
            for key in checked:
                _require_agreeing(
                    columns[key][rows], values[_column(table, key).path], key, where, number
                )
            for key, column in new.items():
                is_one = len(rows) and (rows == rows[0]).all()
                own = column[rows[:1] if is_one else rows]
                values[tuple(key.split("/"))] = np.broadcast_to(own, (len(rows), *own.shape[1:]))
            yield trees.nest(values.items())

    return rebuilt(table, episodes(), table._encodings, pooled=pooled | pooled_in(table))


def _column(table: FrameTable, key: str) -> Any:
    return table._column(key) or table._column(_OWN.get(key, key))


def _require_agreeing(given: Any, own: np.ndarray, key: str, where: str, episode: int) -> None:
    for step in np.flatnonzero(given.reshape(len(own), -1)[:, 0] != own.reshape(-1))[:1]:
        raise ValueError(
            f"{where}: the row for step {step} of the table's episode {episode} has the {key} "
            f"{given[step]}, and the table has {own[step]}. Say with on= which keys name a frame."
        )


class _Lookup:
    """Finds rows by the values of some keys."""

    def __init__(
        self, columns: Columns, keys: Sequence[str], where: str, table: FrameTable
    ) -> None:
        self._keys, self._where, self._distinct = keys, where, []
        for key in keys:
            column, own = columns[key], _column(table, key)
            if not own or column.size != len(column) or np.prod(own.shape) != 1:
                raise ValueError(f"To match rows by {key!r}, each side needs one value in a row.")
            if (column.dtype == object) != own.holds_strings:
                raise ValueError(
                    f"{where}: {key!r} is {column.dtype}, but {own.dtype} in the table."
                )
            columns[key] = column.astype(own.dtype) if own.dtype.kind == "f" else column
            self._distinct.append(np.unique(columns[key]))
        codes = self._codes([columns[key] for key in keys])
        self._rows = np.argsort(codes, kind="stable")
        self._sorted = codes[self._rows]
        for row in self._rows[1:][np.diff(self._sorted) == 0][:1]:
            raise ValueError(
                f"{where} must have one row for {self._named([columns[k][row] for k in keys])}, "
                "which comes more than once. Remove the others, or name more keys with on=."
            )

    def rows(self, number: int, episode: Columns) -> np.ndarray:
        values = [episode[key if key in episode else _OWN[key]] for key in self._keys]
        codes = self._codes(values)
        places = np.searchsorted(self._sorted, codes).clip(max=len(self._sorted) - 1)
        for step in np.flatnonzero((codes < 0) | (self._sorted[places] != codes))[:1]:
            raise ValueError(
                f"{self._where} must have a row for {self._named([v[step] for v in values])}, "
                f"which step {step} of the table's episode {number} has. Add it, or leave that one "
                "out."
            )
        return self._rows[places]

    def _codes(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """A number for each combination, which is -1 if no row has one of its values."""
        codes, is_known = np.zeros(len(values[0]), np.int64), True
        for own, distinct in zip(values, self._distinct, strict=True):
            places = np.searchsorted(distinct, own := own.reshape(-1)).clip(max=len(distinct) - 1)
            codes, is_known = codes * len(distinct) + places, is_known & (distinct[places] == own)
        return np.where(is_known, codes, -1)

    def _named(self, values: Sequence[Any]) -> str:
        plain = (v.decode(errors="replace") if isinstance(v, bytes) else v.item() for v in values)
        return " and ".join(f"{key} {one!r}" for key, one in zip(self._keys, plain, strict=True))


def _in_order(table: FrameTable, columns: Columns, count: int) -> Any:
    if count not in (len(table), table.num_episodes):
        shared = next((key for key in columns if table._column(key)), "language_instruction")
        raise ValueError(
            f"The columns have {count} rows, but the table has {len(table)} frames and "
            f"{table.num_episodes} episodes. Match the rows by a key, as with on={shared!r}."
        )

    def rows(number: int, _: Columns) -> np.ndarray:
        frames = np.arange(*table._starts[number : number + 2])
        return frames if count == len(table) else np.full(len(frames), number)

    return rows


def _require_same_episodes(table: FrameTable, numbers: np.ndarray, where: str) -> None:
    """`_traj_index` counts within a split, so a file of the whole dataset may count otherwise."""
    column = table._column("_traj_index")
    own = column.runs(table._store, len(table)).values if column else []
    if table._store.description.get("is_part") or {*own} != {*numbers.ravel().tolist()}:
        raise ValueError(
            f"The table has no episode_index, and {where} may count other episodes than its "
            f"{len(own)}. Join a whole split, with a row for each of its episodes. Then choose "
            "among them with a map that returns None for the others."
        )


def _of_arrays(given: Mapping[str, Any]) -> Columns:
    columns = {}
    for path, value in trees.leaves(given):
        if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
            value = list(map(_without_torch, value))
        key = trees.join(path)
        columns[key] = as_array(_without_torch(value), key)
        if not columns[key].shape[:1] or not len(columns[key]):
            raise ValueError(
                f"Column {key!r} needs rows. To add one value for all frames, use map."
            )
    return columns


def _without_torch(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return value
    # NumPy has no bfloat16, and float32 holds it exactly.
    return (value.float() if "bfloat" in str(value.dtype) else value).detach().cpu().numpy()


def _of_file(path: str, choices: Sequence[Sequence[str]], table: FrameTable) -> Columns:
    with storage.open_binary(path) as file:
        is_parquet = file.read(4) == b"PAR1" or path.lower().endswith(".parquet")
    if is_parquet:
        from dlimp._formats.lerobot import parquet

        # pandas may have saved its index as a column.
        stored = parquet.read(path, lambda name: not name.startswith("__index_level"))
        try:
            return _of_arrays({n: parquet.to_numpy(stored[n], n) for n in stored.column_names})
        except ValueError as error:
            raise ValueError(f"{path}: {error}".replace(" with keys=", "")) from None
    rows = annotations.read_csv(path, choices[0], instead=choices[1:])
    if not rows:
        raise ValueError(f"{path} has no rows below its header.")
    texts = {trees.join(column.path) for column in table._columns if column.holds_strings}
    names = [name for name in dict.fromkeys(n for row in rows for n in row.values) if name]
    floats = {trees.join(column.path) for column in table._columns if column.dtype.kind == "f"}
    keys = {key for keys in choices for key in keys} - texts - floats
    return {
        name: np.array([row.integer(name) for row in rows])
        if name in keys
        else _of_cells(rows, name, name in texts)
        for name in names
        if not re.fullmatch(r"unnamed:_\d+", name)
    }


def _of_cells(rows: Sequence[annotations.Row], name: str, is_text: bool) -> np.ndarray:
    """A column is of numbers if most of its cells are, so that a slip in one is an error."""
    cells = [row.values.get(name, "") for row in rows]
    filled = [cell for cell in cells if cell.lower() not in _NO_VALUE]
    if filled and {cell.lower() for cell in filled} <= {"true", "false"} and not is_text:
        for row in (
            row for row, cell in zip(rows, cells, strict=True) if cell.lower() in _NO_VALUE
        ):
            raise ValueError(f"{row.where}: {name!r} must be true or false.")
        return np.array([cell.lower() == "true" for cell in cells])
    fits = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
    numeric = sum(bool(_NUMBER.fullmatch(cell.rstrip("% "))) for cell in cells)
    # As numbers, two such labels could become one.
    is_text |= any(re.fullmatch(r"0\d+|\d{19,}", cell) for cell in cells)
    if is_text or not numeric or 2 * numeric < len(filled):
        return np.array([cell.encode() for cell in cells], object)
    has_points = any("." in cell for cell in cells)
    # A comma before three digits may be a decimal one, or mark thousands.
    is_decimal = not has_points and any(re.search(r"(^-?0,|,\d{1,2}$|,\d{4})", c) for c in cells)
    for row, cell, is_number in zip(rows, cells, fits, strict=True):
        if not is_number or ("," in cell and not is_decimal):
            raise ValueError(f"{row.where}: {name!r} must be a plain number. Got {cell!r}.")
    if all(re.fullmatch(r"[+-]?\d{1,18}", cell) for cell in cells):
        return np.array(list(map(int, cells)))
    return np.array([float(cell.replace(",", ".")) for cell in cells])
