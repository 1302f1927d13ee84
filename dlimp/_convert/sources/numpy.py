"""One `.npz` file per episode."""

import functools
import zipfile
from typing import Any

import numpy as np

from dlimp._convert.source import ORIGIN, Fields, Handle, Options, Splits, files_under


def find(root: str, options: Options) -> Splits:
    return {"train": [Handle(str(path), root=root) for path in files_under(root, (".npz",))]}


def read(handle: Handle) -> Fields:
    if not zipfile.is_zipfile(handle.path):
        raise ValueError(f"{handle.path} is not a whole .npz file. Save it with numpy.savez.")
    with np.load(handle.path, allow_pickle=False) as file:
        for name in file:
            yield tuple(name.split("/")), functools.partial(_array, file, name)
    yield ORIGIN, handle.origin


def _array(file: Any, name: str) -> np.ndarray:
    try:
        return file[name]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise ValueError(
            f"Key {name!r} holds pickled objects, and loading those could run code. Save plain "
            f"arrays, under names such as '{name}/state', or pass --drop '{name}'."
        ) from None
