"""One file for each episode: arrays in an `.npz`, or a pickled list of steps in an `.npy`."""

import functools
import math
import threading
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from dlimp._base import episodes, pickles, storage
from dlimp._base.keys import joined
from dlimp._base.notices import warn_once
from dlimp._base.sources import ORIGIN, Deferred, Handle, Options, Splits, Values
from dlimp._formats import arrays
from dlimp._formats.finding import files_under, suffix_of
from dlimp._formats.registry import FORMATS

_parsing = threading.Lock()


def find(root: str, options: Options) -> Splits:
    paths = files_under(root, FORMATS["numpy"].suffixes)
    archives = [path for path in paths if suffix_of(path) == ".npz"]
    others = [path for path in paths if suffix_of(path) == ".npy"]
    if archives and others:
        # The fewer hold something else, such as statistics.
        paths = max(archives, list(filter(_is_pickled, others)), key=len)
        rest = others if paths is archives else archives
        warn_once(
            f"{len(rest)} file(s) such as {rest[0]} are not read, "
            f"beside {suffix_of(paths[0])} episodes."
        )
    return {"train": [Handle(path, root=root) for path in paths]}


def _is_pickled(path: str) -> bool:
    with suppress(OSError, ValueError), storage.open_binary(path) as file:
        return bool(_header(file)[2].hasobject)
    return False


def read(handle: Handle, opened: ExitStack) -> Values:
    if handle.path.lower().endswith(".npy"):
        yield from _read_steps(handle.path)
    elif not zipfile.is_zipfile(file := opened.enter_context(storage.for_library(handle.path))):
        raise ValueError(f"{handle.path} is not a whole .npz file. Save it with numpy.savez.")
    else:
        archive = opened.enter_context(zipfile.ZipFile(file))
        for name in archive.namelist():
            key = tuple(name.removesuffix(".npy").split("/"))
            if not name.endswith(".npy"):
                yield key, Deferred(functools.partial(archive.read, name))
            elif (member := _Member(archive, name)).dtype.hasobject:
                yield key, Deferred.refusing(_pickled(joined(key)))
            else:
                yield key, arrays.deferred(key, member)
    yield ORIGIN, handle.origin


class _Member:
    """An array in an `.npz` file. Unlike `numpy.load`, it gives its shape without being read."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._archive, self._name = archive, name
        with archive.open(name) as file:
            self.shape, self._is_by_column, self.dtype = _header(file)
            self._start = file.tell()

    def __getitem__(self, rows: Any) -> Any:
        with self._archive.open(self._name) as file:
            if not self.shape or self._is_by_column:
                file.seek(self._start)
                return np.ndarray(self.shape, self.dtype, file.read(), order="F")[rows]
            size = self.dtype.itemsize * math.prod(self.shape[1:])
            file.seek(self._start + rows.start * size)
            shape = (rows.stop - rows.start, *self.shape[1:])
            return np.ndarray(shape, self.dtype, file.read(shape[0] * size))


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    read = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    start = file.tell()
    # NumPy parses it with `ast`, which on Python 3.11 fails if another thread does so meanwhile.
    with _parsing:
        with suppress(SystemError):
            return read(file)
        file.seek(start)
        return read(file)


def _pickled(name: str) -> str:
    return (
        f"Key {name!r} holds pickled objects, and loading those could run code. Save plain arrays, "
        f"under names such as '{name}/state', or leave it out with keys=."
    )


def _read_steps(path: str) -> Values:
    """What `numpy.save` makes of a list of dicts, one for each step, or of a dict of arrays."""
    with storage.open_binary(path) as file:
        stored = pickles.read(file).tolist() if _header(file)[2].hasobject else None
    if isinstance(stored, Mapping):
        values = dict(episodes.leaves(stored))
    elif isinstance(stored, list) and stored and all(isinstance(s, Mapping) for s in stored):
        steps = [dict(episodes.leaves(step)) for step in stored]
        for number, step in enumerate(steps):
            if odd := step.keys() ^ steps[0].keys():
                raise ValueError(f"Only one of steps 0 and {number} has key {joined(min(odd))!r}.")
        values = {key: [step[key] for step in steps] for key in steps[0]}
    else:
        raise ValueError(f"{path} holds no episode: a list with a dict for each step, or a dict.")
    for key, value in values.items():
        key = tuple(map(str, key))
        try:
            column = episodes.as_column(key, value)
        except ValueError as error:
            yield key, Deferred.refusing(str(error))
        else:
            yield key, column.rows[0] if column.is_constant else arrays.deferred(key, column.rows)
