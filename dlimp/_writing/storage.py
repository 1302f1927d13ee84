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

_PARTIAL_NAME = re.compile(r"\..+\.[0-9a-f]{32}\.partial")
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


def is_url(path: str) -> bool:
    return "://" in path


def absolute(path: Any) -> str:
    path = os.fsdecode(path)
    if not path:
        raise ValueError("The output path is empty. Name a folder.")
    return path.rstrip("/") if is_url(path) else os.path.abspath(os.path.expanduser(path))


def system(path: str) -> Any:
    """The part of `tf.io.gfile` that the writers use."""
    if not is_url(path):
        return _LOCAL
    import tensorflow as tf

    return tf.io.gfile


def exists(path: str) -> bool:
    return system(path).exists(path)


def size(path: str) -> int | None:
    return system(path).stat(path).length if exists(path) else None


def names_in(folder: str) -> list[str]:
    names = system(folder).listdir(folder) if exists(folder) else []
    return sorted(name.rstrip("/") for name in names)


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


def read(path: str) -> bytes:
    with system(path).GFile(path, "rb") as file:
        return file.read()


@contextlib.contextmanager
def creating(path: str) -> Iterator[Any]:
    """A file to write, which appears under `path` only once it is whole."""
    folder, name = os.path.split(path)
    # Beam may run one task twice at once.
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
