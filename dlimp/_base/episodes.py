"""An episode as NumPy arrays of one length, and the one way to make it of a dict."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dlimp._base.keys import METADATA, RESERVED, Key, joined
from dlimp._base.limits import require_nesting
from dlimp._base.schema import Encoding, Field


@dataclass(frozen=True)
class Column:
    path: Key
    # One row for each step, or a single row if constant. Objects are bytes, or the arrays of a
    # camera that lacks some frames.
    rows: np.ndarray
    is_constant: bool
    # The rest is known only of stored records. Steps of differing shapes come as flat values.
    is_ragged: bool = False
    encoding: Encoding | None = None
    stored_bytes: int | None = None
    # What a sink has made of a camera, such as its video. `rows` then only counts the steps.
    camera: Any = None

    @property
    def key(self) -> str:
        return joined(self.path)

    def describe(self) -> Field:
        """Takes strings for text. `_media.images` tells images from that."""
        rows = self.rows
        if rows.dtype == object:
            return Field(self.path, "string", rows.shape[1:], "text" if any(rows.flat) else "blank")
        kind = "constant" if self.is_constant else "steps"
        return Field(self.path, rows.dtype.name, rows.shape[1:], kind)


@dataclass(frozen=True)
class Episode:
    columns: list[Column]
    length: int
    # Whether it comes straight from a stored dataset, so that nothing can have trimmed it.
    is_copy: bool = False
    # In a conversion, what tells its recording from any other.
    identity: str = ""
    # The number that the recorder gave each step, if it is known. Lost steps leave gaps in these.
    steps: np.ndarray | None = None

    @property
    def gapped_steps(self) -> np.ndarray | None:
        """`steps` counted from 0, if they rise unevenly."""
        if self.steps is None or len(self.steps) != self.length:
            return None
        strides = np.diff(self.steps)
        return self.steps - self.steps[0] if (strides > 0).all() and len({*strides}) > 1 else None


def leaves(node: Any, path: Key = ()) -> Iterator[tuple[Key, Any]]:
    """The values of a nested dict, without the keys that loaders add."""
    require_nesting(path)
    if not path and not isinstance(node, Mapping):
        raise ValueError(f"An episode is a dict of arrays, not a {type(node).__name__}.")
    if isinstance(node, Mapping):
        for key, child in node.items():
            yield from leaves(child, (*path, key))
    elif path[0] not in RESERVED:
        yield path, node


def from_leaves(
    values: Iterable[tuple[Key, Any]], count_steps: Callable[[], int] | None = None
) -> Episode:
    """Scalars and all under `traj_metadata` belong to the whole episode.

    A value may be a `Column` already. `count_steps` gives the length if no value has a time axis.
    """
    columns = [v if isinstance(v, Column) else as_column(path, v) for path, v in values]
    lengths = {c.key: len(c.rows) for c in columns if not (c.is_constant or c.is_ragged)}
    if not lengths:
        if count_steps is None:
            raise ValueError("It has no steps. At least one key needs an array with a time axis.")
        return Episode(columns, count_steps())
    [(usual, _)] = collections.Counter(lengths.values()).most_common(1)
    witness = next(key for key in lengths if lengths[key] == usual)
    for key, length in lengths.items():
        if length != usual:
            raise ValueError(
                f"Key {key!r} has {length} steps, but key {witness!r} has {usual}. Cut or pad "
                f"them alike, and put values of the whole episode under {METADATA!r}."
            )
    return Episode(columns, usual)


def as_column(path: Key, value: Any, *, is_repeated: bool = False, copy: bool = False) -> Column:
    """`is_repeated` says that metadata has a row for each step, as it has after a loader."""
    try:
        values = _as_array(value, copy)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Key {joined(path)!r} cannot be stored: {error}") from None
    if values.ndim == 0 or (path[0] == METADATA and not is_repeated):
        return Column(path, values[None], True)
    is_missing_camera = values.dtype == object and values.shape == (1,) and not len(values[0])
    return Column(path, values, is_missing_camera)


def as_constant(column: Column) -> Column:
    """Metadata that a loader has repeated for each step, as a single row again."""
    rows = [r.tolist() if r.dtype == object else r.tobytes() for r in column.rows[:, None]]
    if any(row != rows[0] for row in rows[1:]):
        raise ValueError(
            f"Key {column.key!r} cannot be stored: it changes from step to step. Move it out of "
            f"{METADATA!r}."
        )
    return replace(column, rows=column.rows[:1], is_constant=True)


def require_distinct(paths: Iterable[Key]) -> None:
    """Raises unless the paths can be nested in one dict."""
    counts = collections.Counter(paths)
    parents = {path[:depth] for path in counts for depth in range(1, len(path))}
    for path, count in counts.items():
        if count > 1 or path in parents:
            raise ValueError(f"Key {joined(path)!r} collides with another key. Rename one of them.")


def _as_array(value: Any, copy: bool) -> np.ndarray:
    if isinstance(value, list | tuple) and any(isinstance(item, str | bytes) for item in value):
        array = np.fromiter(value, object, len(value))
    else:
        array = np.asarray(value)
        if array.dtype.kind in "STU":
            # NumPy's own string types drop trailing zero bytes.
            array = np.array(value, object)
    if array.dtype != object:
        return array.astype(array.dtype.newbyteorder("="), copy=copy)
    items = [_as_item(item, array.ndim) for item in array.flat]
    if items and not any(isinstance(item, bytes) for item in items):
        return _as_array(items, copy=False)
    return np.fromiter(items, object, len(items)).reshape(array.shape)


def _as_item(item: Any, rank: int) -> bytes | np.ndarray:
    if isinstance(item, str):
        # File names that are not UTF-8 get their own bytes back.
        return item.encode(errors="surrogateescape")
    if isinstance(item, bytes):
        return bytes(item)
    if isinstance(item, np.ndarray) and rank == 1:
        return item.copy()
    if isinstance(item, Mapping):
        raise ValueError("it is a list of dicts. Give a dict of arrays, each with a time axis.")
    raise ValueError(f"it holds a {type(item).__name__}. Give an array of numbers, or of strings.")
