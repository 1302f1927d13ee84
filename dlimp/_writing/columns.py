"""Turns an episode as the user gave it into NumPy arrays of one length."""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlimp._core.key_names import METADATA, RESERVED
from dlimp._core.limits import require_nesting
from dlimp._lazy import REFERENCE
from dlimp._writing.wire import DTYPE_NUMBERS


@dataclass(frozen=True)
class Column:
    path: tuple[str, ...]
    # One row for each step, or a single row if constant. Objects are bytes, or the arrays of a
    # camera that lacks some frames.
    rows: np.ndarray
    is_constant: bool

    @property
    def key(self) -> str:
        return "/".join(self.path)


@dataclass(frozen=True)
class Episode:
    columns: list[Column]
    length: int
    # Whether it comes straight from a stored dataset, so that nothing can have trimmed it.
    is_copy: bool = False


def _refuse_references(rows: np.ndarray) -> None:
    strings = (
        (row for row in rows.flat if isinstance(row, bytes) and row) if rows.dtype == object else ()
    )
    if REFERENCE.fullmatch(next(iter(strings), b"")):
        raise ValueError("it holds the references of lazy=True, not images. Call fetch() first.")


def read(episode: Any, *, copy: bool = False, is_loaded: bool = False) -> Episode:
    """`is_loaded` says that it came from a loader, which repeats its metadata for each step."""
    if not isinstance(episode, Mapping):
        raise ValueError(
            f"An episode is a dict of arrays, not a {type(episode).__name__}. "
            "To write from paths or other handles, pass load=, and return the dict from it."
        )
    if np.ndim(episode.get("_len", [])) != 1:
        raise ValueError("This is a frame or a batch. Write before flatten and batch.")
    is_loaded = is_loaded or any(key in episode for key in RESERVED)
    columns: dict[str, Column] = {}
    for path, value in _leaves(episode, ()):
        if path[0] in RESERVED:
            continue
        key = "/".join(path)
        if key in columns:
            raise ValueError(f"Key {key!r} collides with another key. Rename one of them.")
        try:
            columns[key] = _column(path, _as_array(value, copy), is_loaded)
            _refuse_references(columns[key].rows)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Key {key!r} cannot be stored: {error}") from None
    ordered = [columns[key] for key in sorted(columns)]
    return Episode(ordered, _common_length(ordered))


def _leaves(node: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    require_nesting(path)
    if isinstance(node, Mapping):
        for key, child in node.items():
            yield from _leaves(child, (*path, str(key)))
    elif path[0].startswith(f"{METADATA}/"):
        # from_tfrecords leaves keys flat.
        yield (*path[0].split("/"), *path[1:]), node
    else:
        yield path, node


def _column(path: tuple[str, ...], values: np.ndarray, is_loaded: bool) -> Column:
    if path == (METADATA,):
        raise ValueError("it must be a dict.")
    if path[0] == METADATA and is_loaded and values.ndim:
        contents = [
            row.tolist() if row.dtype == object else row.tobytes() for row in values[:, None]
        ]
        if any(row != contents[0] for row in contents):
            raise ValueError(f"it changes from step to step. Move it out of {METADATA!r}.")
        return Column(path, values[:1], True)
    if path[0] == METADATA or values.ndim == 0:
        return Column(path, values[None], True)
    is_missing_camera = values.dtype == object and values.shape == (1,) and not len(values[0])
    return Column(path, values, is_missing_camera)


def _as_array(value: Any, copy: bool) -> np.ndarray:
    if isinstance(value, list | tuple) and any(isinstance(item, str | bytes) for item in value):
        array = np.fromiter(value, object, len(value))
    else:
        array = np.asarray(value)
        if array.dtype.kind in "STU":
            # NumPy's own string types drop trailing zero bytes.
            array = np.array(value, object)
    if array.dtype != object:
        if array.dtype.name not in DTYPE_NUMBERS:
            raise ValueError(f"it is {array.dtype}. Convert it to real numbers or text.")
        return array.copy() if copy else array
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


def _common_length(columns: list[Column]) -> int:
    lengths = {column.key: len(column.rows) for column in columns if not column.is_constant}
    if not any(lengths.values()):
        raise ValueError("It has no steps. At least one key needs an array with a time axis.")
    [(usual, _)] = collections.Counter(lengths.values()).most_common(1)
    witness = next(key for key in lengths if lengths[key] == usual)
    for key, length in lengths.items():
        if length != usual:
            raise ValueError(
                f"Key {key!r} has {length} steps, but key {witness!r} has {usual}. Cut or pad "
                f"them alike, and put values of the whole episode under {METADATA!r}."
            )
    return usual
