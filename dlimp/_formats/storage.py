"""Files by path or URL. Only a URL brings in TensorFlow, for `tf.io.gfile`."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from dlimp._formats.paths import is_remote, natural_key

_PARTIAL_NAME = re.compile(r"\..+\.[0-9a-f]{32}\.partial")
# Also spares a local file the 512 kB that GFile reads ahead at every seek.
_LOCAL = SimpleNamespace(
    GFile=open,
    exists=os.path.exists,
    isdir=os.path.isdir,
    listdir=os.listdir,
    makedirs=lambda path: os.makedirs(path, exist_ok=True),
    remove=os.remove,
    rename=lambda old, new, overwrite: os.replace(old, new),
    rmtree=shutil.rmtree,
    stat=lambda path: SimpleNamespace(length=os.path.getsize(path)),
)


def system(path: str) -> Any:
    """The part of `tf.io.gfile` that this module uses."""
    if not is_remote(path):
        return _LOCAL
    import tensorflow as tf

    return tf.io.gfile


def exists(path: str) -> bool:
    return system(path).exists(path)


def size(path: str) -> int | None:
    return system(path).stat(path).length if exists(path) else None


def names_in(folder: str) -> list[str]:
    """In natural order. Object stores end the names of folders in a slash."""
    names = system(folder).listdir(folder) if exists(folder) else []
    return sorted((name.rstrip("/") for name in names), key=natural_key)


def move(old: str, new: str) -> None:
    system(old).rename(old, new, overwrite=True)


def remove(path: str) -> None:
    if exists(path):
        files = system(path)
        (files.rmtree if files.isdir(path) else files.remove)(path)


def remove_partials(folder: str) -> None:
    """Deletes what `creating` had begun when its process was killed."""
    for name in filter(_PARTIAL_NAME.fullmatch, names_in(folder)):
        remove(os.path.join(folder, name))


def open_binary(path: str) -> Any:
    return system(path).GFile(path, "rb")


def read(path: str) -> bytes:
    with open_binary(path) as file:
        return file.read()


def read_json(*path_parts: str) -> Any:
    path = os.path.join(*path_parts)
    if not exists(path):
        raise FileNotFoundError(f"{path} is missing.")
    try:
        return json.loads(read(path))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


@contextlib.contextmanager
def creating(path: str) -> Iterator[Any]:
    """A file to write, which appears under `path` only once it is whole."""
    folder, name = os.path.split(path)
    # Unique, since several hosts, or two tries of a Beam task, may write one file at once.
    partial = os.path.join(folder, f".{name}.{uuid.uuid4().hex}.partial")
    try:
        with system(path).GFile(partial, "wb") as file:
            yield file
        move(partial, path)
    except OSError as error:
        # The error for a full disk names no file.
        if error.errno and not error.filename:
            error.filename = path
        raise
    finally:
        remove(partial)


def write_json(path: str, value: Any) -> None:
    with creating(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")
