"""Tables that are made from tables, one episode at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dlimp._base import faults, trees
from dlimp._base.keys import FRAME_INDEX, PRESENT
from dlimp._base.schema import Encoding, common
from dlimp._base.trees import Tree
from dlimp._media.decoding import sniff
from dlimp._numeric import aligning
from dlimp._table.build import Contents, build
from dlimp._table.frame_table import FrameTable

# A value that many frames share is stored once if it is this wide.
POOLED_BYTES = 64


def rebuilt(
    table: FrameTable,
    episodes: Iterable[Tree],
    encodings: Mapping[str, Any],
    path: Any = None,
    about: Any = None,
    pooled: Any = None,
) -> FrameTable:
    """By default with the table's own `about` and `pooled`."""
    about, pooled = about or about_of(table), pooled_in(table) if pooled is None else pooled
    parts = (table.num_episodes, encodings, table._shards, table._name, about, pooled)
    return build(Contents(episodes, *parts), path)


def about_of(table: FrameTable) -> dict[str, Any]:
    kept = ("names", "read_from", "robot_type", "stride", "is_part")
    return {key: table._store.description.get(key) for key in kept} | {"fps": table.fps}


def pooled_in(table: FrameTable) -> set[str]:
    return {trees.join(column.path) for column in table._columns if column.form.is_pooled}


def mapped(table: FrameTable, fn: Callable[[Tree], Tree | None]) -> FrameTable:
    cameras, found = table._encodings, dict[str, Encoding | None]()
    about, pooled = about_of(table), pooled_in(table)
    names, about["names"] = dict(about["names"] or {}), {}
    has_gaps = table._stretch_starts is not table._starts

    def episodes() -> Iterator[Tree]:
        for number, episode in enumerate(table._episodes()):
            given = {trees.join(path): value for path, value in trees.leaves(episode)}
            # An image is known by its string, wherever `fn` moves it.
            known = {string: one for key, one in cameras.items() for string in given[key].flat}
            length = len(next(iter(given.values())))
            with faults.noting(lambda: f"It was raised for episode {number}."):  # noqa: B023
                if (result := fn(episode)) is None:
                    continue
                values, new_length = _with_time_axis(result, length)
                _require_one_direction(result, known)
            if has_gaps and (FRAME_INDEX,) not in values and new_length == length:
                # Windows would otherwise reach across the gaps.
                values[FRAME_INDEX,] = given[FRAME_INDEX]
            if (FRAME_INDEX,) not in values and new_length != length:
                about["fps"] = None
            for path, value in values.items():
                if value.strides[0] == 0 and value[:1].nbytes >= POOLED_BYTES:
                    pooled.add(trees.join(path))
                for old in names.keys() & given.keys():
                    # A key keeps the names of its dimensions if it is only renamed or cast.
                    if value.shape == given[old].shape and _is_cast(given[old], value):
                        about["names"][trees.join(path)] = names[old]
                if value.dtype == object and (strings := {*value.flat} - {b""}):
                    key, own = trees.join(path), {*map(known.get, strings)}
                    own = {sniff([min(strings)], key)} if own == {None} else own
                    found[key] = common([*own, *([found[key]] if key in found else [])])
            names.clear()
            yield trees.nest(values.items())

    return rebuilt(table, episodes(), found, about=about, pooled=pooled)


def _is_cast(old: np.ndarray, new: np.ndarray) -> bool:
    return old.dtype.kind == new.dtype.kind == "f" and bool((old.astype(new.dtype) == new).all())


def _with_time_axis(result: Any, length: int) -> tuple[dict[trees.Path, np.ndarray], int]:
    if not isinstance(result, Mapping):
        raise TypeError(f"map needs a function that returns a dict or None. Got {result!r:.100}.")
    values = {path: as_array(value, trees.join(path)) for path, value in trees.leaves(result)}
    length = next((len(value) for value in values.values() if value.ndim), length)
    return {p: v if v.ndim else np.broadcast_to(v, [length]) for p, v in values.items()}, length


def _require_one_direction(result: Tree, images: Mapping[bytes, Any]) -> None:
    """`image[..., ::-1]` is meant for the colours, but the only axis of references is time."""
    arrays = {p: v for p, v in trees.leaves(result) if isinstance(v, np.ndarray) and v.size > 1}
    backwards = {path: value for path, value in arrays.items() if value.strides[0] < 0}
    for path, value in backwards.items():
        if all(one.dtype == object for one in backwards.values()) and images.keys() & {*value.flat}:
            raise ValueError(
                f"Key {trees.join(path)!r} would run backwards in time, since it holds references "
                "and not pixels. Give from_path bgr=, flip= or rotate=, or the Loader a transform=."
            )


def as_array(value: Any, key: str) -> np.ndarray:
    if (array := np.asarray(value)).dtype.kind not in "OSUT":
        if array.dtype.kind in "mM":
            raise ValueError(f"Key {key!r} is {array.dtype}. Give it as numbers.")
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    # NumPy's own strings would drop the zeros at the end of an image.
    array = np.array(value, object)
    strings = [one.encode() if isinstance(one, str) else one for one in array.flat]
    if not all(isinstance(one, bytes) for one in strings):
        raise ValueError(f"Key {key!r} must hold numbers of one shape, or strings. Pad or drop it.")
    return np.array(strings, object).reshape(array.shape)


def align_datasets(datasets: Sequence[Any]) -> list[Any]:
    """Gives tables, or `DLataset`s, of different robots the same keys and shapes, for mixing them.

    A missing key is filled with zeros or `""`, and a narrow one is padded at the end of each axis.
    For each such key, `_present[path]` marks real values if widths differ, else real frames.
    """
    datasets = list(datasets)
    are_tables = [isinstance(one, FrameTable) for one in datasets]
    if not any(are_tables):
        from dlimp.dataset import _aligned

        return _aligned(datasets)
    if not all(are_tables):
        raise TypeError("align_datasets takes only tables, or only pipelines. Call to_table first.")
    known = [table._encodings for table in datasets]
    targets = aligning.targets([table._leaves for table in datasets], known, 0)

    def align(episode: Tree) -> Tree:
        values = dict(trees.leaves(episode))
        length = len(next(iter(values.values())))
        for path, dtype, shape, widths_differ, _ in targets:
            padded = np.full([length, *shape], b"" if dtype.kind == "O" else 0, dtype)
            flags = np.zeros(padded.shape if widths_differ else length, bool)
            if path in values:
                own = tuple(map(slice, values[path].shape))
                padded[own], flags[own[: flags.ndim]] = values[path], True
            values[path], values[PRESENT, trees.join(path)] = padded, flags
        return trees.nest(values.items())

    filled = {trees.join(target.path): target.encoding for target in targets}
    return [
        rebuilt(table, map(align, table._episodes()), filled | own) if targets else table
        for table, own in zip(datasets, known, strict=True)
    ]
