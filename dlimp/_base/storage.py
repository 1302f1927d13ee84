"""Files by path or URL. Only a URL brings in TensorFlow, for `tf.io.gfile`."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

# The two files that describe a TFDS dataset.
INFO_FILE, FEATURES_FILE = "dataset_info.json", "features.json"
TABLE_FILE = "frames.table"
# How the shards of prepared images end.
PREPARED_SUFFIX = ".images"


def is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def is_remote(path: str) -> bool:
    return "://" in path


def cache_folder() -> str:
    return as_path(os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dlimp"))


def as_path(path: Any) -> str:
    """Local paths are made absolute, since files are opened long after the dataset is built."""
    path = os.fsdecode(path)
    return path.rstrip("/") if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def natural_key(path: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path


# The coarsest tick of a file system's clock.
_TICK_SECONDS = 2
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
    """Deletes what `replacing` had begun when its process was killed."""
    remove_matches(folder, _PARTIAL_NAME)


def read_errors(path: str) -> tuple[type[Exception], ...]:
    """What a file at `path` raises when it is read past its end. A local one raises nothing."""
    if not is_remote(path):
        return ()
    import tensorflow as tf

    return (tf.errors.OutOfRangeError,)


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
def replacing(path: str) -> Iterator[str]:
    """A name to write under. The file then takes the place of `path`, unless it was removed."""
    folder, name = os.path.split(path)
    # Unique, since several hosts, or two tries of a Beam task, may write one file at once.
    partial = os.path.join(folder, f".{name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
        if exists(partial):
            move(partial, path)
    except OSError as error:
        # The error for a full disk names no file.
        if error.errno and not error.filename:
            error.filename = path
        raise
    finally:
        remove(partial)


@contextlib.contextmanager
def creating(path: str) -> Iterator[Any]:
    """A file to write, which appears under `path` only once it is whole."""
    with replacing(path) as partial, system(path).GFile(partial, "wb") as file:
        yield file


def sync(file: Any) -> None:
    file.flush()
    os.fsync(file.fileno())


def lock(path: str, timeout: float = -1) -> contextlib.AbstractContextManager[Any]:
    """Object stores have no locks."""
    # Not at the top, since a robot loads its recipe with NumPy and Pillow alone.
    import filelock

    return contextlib.nullcontext() if is_remote(path) else filelock.FileLock(path, timeout)


def remove_matches(folder: str, pattern: re.Pattern[str]) -> None:
    for name in filter(pattern.fullmatch, names_in(folder)):
        system(folder).remove(os.path.join(folder, name))


def stamp(path: str) -> list[int]:
    """A file's size and times, which change with its contents."""
    if is_remote(path):
        remote = system(path).stat(path)
        return [remote.length, remote.mtime_nsec]
    local = os.stat(path)
    # Copying tools set the time of modification back, but cannot set that of the last change.
    return [local.st_size, local.st_mtime_ns, local.st_ctime_ns]


def is_settled(file_stamp: list[int]) -> bool:
    """Whether a change from now on would give another stamp, however coarse the file's clock."""
    return max(file_stamp[1:]) / 1e9 + _TICK_SECONDS < time.time()


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def write_json(path: str, value: Any) -> None:
    with creating(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")
