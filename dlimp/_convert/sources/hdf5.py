"""HDF5 files: robomimic's groups of demos, D4RL's flat arrays, or one episode each as in ALOHA."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dlimp._convert.extras import require
from dlimp._convert.source import (
    INSTRUCTION,
    ORIGIN,
    Fields,
    Handle,
    Key,
    Options,
    Splits,
    files_under,
    in_natural_order,
)
from dlimp._core.image_headers import format_of
from dlimp._core.key_names import METADATA

h5py = require("h5py", extra="hdf5")


def find(root: str, options: Options) -> Splits:
    paths = files_under(root, (".hdf5", ".h5", ".hdf"))
    return {"train": [replace(h, root=root) for path in paths for h in _episodes_in(str(path))]}


def read(handle: Handle) -> Fields:
    with _opened(handle.path) as file:
        if isinstance(handle.details, slice):
            yield from _read_rows(file, handle.details)
        elif handle.part:
            yield from _read_demo(file[handle.part])
        else:
            # The lengths of ALOHA's padded JPEGs mean nothing once the padding is gone.
            yield from (pair for pair in _read_group(file) if pair[0] != ("compress_len",))
            yield from _attributes(file)
    yield ORIGIN, handle.origin


def _episodes_in(path: str) -> list[Handle]:
    try:
        with _opened(path) as file:
            if demos := _demo_names(file):
                return [Handle(path, f"data/{name}") for name in demos]
            if isinstance(file.get("terminals"), h5py.Dataset):
                return [Handle(path, f"rows {r.start}-{r.stop - 1}", r) for r in _cuts(file)]
    except OSError:
        # Reading it fails in the same way, where --on-error decides what follows.
        pass
    return [Handle(path)]


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        # Network and read-only file systems often have no locks.
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except OSError as error:
        raise OSError(f"{path} cannot be read as HDF5: {error}") from None


def _demo_names(file: Any) -> list[str]:
    data = file.get("data")
    names = list(data) if isinstance(data, h5py.Group) else []
    if not any(re.fullmatch(r"(demo|episode|traj)_?\d+", name) for name in names):
        return []
    return in_natural_order(name for name in names if not isinstance(data.get(name), h5py.Dataset))


def _cuts(file: Any) -> list[slice]:
    is_end = file["terminals"][()].reshape(-1) != 0
    if "timeouts" in file:
        is_end |= file["timeouts"][()].reshape(-1) != 0
    # The rows after the last flag are an episode too.
    is_end[-1:] = True
    stops = (np.flatnonzero(is_end) + 1).tolist()
    return [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


def _read_rows(file: Any, rows: slice) -> Fields:
    total = len(file["terminals"])
    for key, dataset in _datasets(file):
        if key[0] == "metadata":
            yield (METADATA, *key[1:]), functools.partial(_values, dataset)
        elif dataset.shape[:1] == (total,):
            yield key, functools.partial(_values, dataset, rows)
        elif dataset.shape[:1] in ((), (1,)):
            yield key, functools.partial(_values, dataset)
        else:
            yield key, functools.partial(_whole_if_one_episode, dataset, rows, total)
    if "is_terminal" not in file:
        # A timeout ends an episode, but its last state is not terminal.
        yield ("is_terminal",), file["terminals"][rows].reshape(-1) != 0
    yield from _attributes(file)


def _whole_if_one_episode(dataset: Any, rows: slice, total: int) -> Any:
    if rows != slice(0, total):
        name = dataset.name.lstrip("/")
        raise ValueError(
            f"Key {name!r} has {len(dataset)} rows and 'terminals' has {total}, so it cannot be "
            f"cut into episodes. Pass --drop '{name}'."
        )
    return _values(dataset)


def _read_demo(demo: Any) -> Fields:
    for key, dataset in _datasets(demo):
        # Isaac Lab's, which a demo of one step would otherwise take for steps.
        if key[0] == "initial_state" and dataset.shape[:1] == (1,):
            yield (METADATA, *key), functools.partial(_values, dataset, 0)
        else:
            yield key, functools.partial(_values, dataset)
    attributes = dict([*_attributes(demo.file), *_attributes(demo.parent), *_attributes(demo)])
    yield from attributes.items()
    # LIBERO's
    with contextlib.suppress(KeyError, TypeError, ValueError):
        instruction = json.loads(attributes[METADATA, "problem_info"])[INSTRUCTION]
        if INSTRUCTION not in demo:
            yield (INSTRUCTION,), "".join(instruction).strip('"')


def _read_group(group: Any) -> Fields:
    for key, dataset in _datasets(group):
        yield key, functools.partial(_values, dataset)


def _datasets(group: Any, path: Key = ()) -> Fields:
    # Not `visititems`, which passes over links.
    for name, child in group.items():
        if child is None:
            raise ValueError(f"Key {'/'.join((*path, name))!r} links to something missing.")
        if isinstance(child, h5py.Group):
            yield from _datasets(child, (*path, name))
        elif isinstance(child, h5py.Dataset) and child.shape is not None:
            yield (*path, name), child


def _attributes(group: Any) -> Fields:
    for name, value in group.attrs.items():
        if not isinstance(value, h5py.Empty):
            yield (METADATA, name), value


def _values(dataset: Any, rows: Any = ()) -> Any:
    values = dataset[rows]
    if not isinstance(values, np.ndarray) or not values.size:
        return values
    is_padded = values.dtype == np.uint8 and values.ndim == 2
    is_ragged = h5py.check_vlen_dtype(dataset.dtype) == np.uint8 and values.ndim == 1
    if is_padded or is_ragged:
        first = next((row for row in values if row.any()), values[0])
        if format_of(first.tobytes()):
            # Neither a JPEG nor a PNG ends in a zero.
            return [row.tobytes().rstrip(b"\0") for row in values]
    return values
