"""Files by path or URL. Buckets go through `buckets`, and other URLs through `tf.io.gfile`."""

import contextlib
import hashlib
import itertools
import json
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any

from dlimp._base import buckets

# The two files that describe a TFDS dataset.
INFO_FILE, FEATURES_FILE = "dataset_info.json", "features.json"
TABLE_FILE = "frames.table"
HUB = "hf://"
# How the shards of prepared images end.
PREPARED_SUFFIX = ".images"
# How a file begins that a clone without Git LFS has in place of the real one.
GIT_LFS = b"version https://git-lfs"
# How many frames of sources are fetched at once. Each may hold a decoder, which is then kept.
FRAMES_AT_ONCE = max(32, 4 * (os.cpu_count() or 1))


def is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def is_remote(path: str) -> bool:
    return "://" in path


def is_bucket(path: str) -> bool:
    return path.startswith(buckets.SCHEMES)


def cache_folder(given: Any = None) -> str:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dlimp")
    if is_remote(folder := as_path(default if given is None else given)):
        raise ValueError(f"cache_dir must be a local or mounted folder. Got {folder}.")
    return folder


def packets_path(video: str) -> str:
    """Where the index of a video's packets is kept."""
    return os.path.join(cache_folder(), "packets", f"{digest_of(video)}.index")


def as_path(path: Any) -> str:
    """For a path that a user gives.

    A local one is made absolute, since files are opened long after the dataset is built. For a
    bucket, earlier listings are forgotten, since others may have written to it.
    """
    if not is_path(path):
        raise TypeError(f"Give one path, as text or a Path. Got {path!r:.200}.")
    if is_bucket(path := os.fsdecode(path)):
        buckets.forget()
    if path.startswith(HUB):
        raise ValueError(
            f"{path} is on the Hub, from which only datasets are read. Use a local path, and "
            "`hf download` or `hf upload`."
        )
    return path.rstrip("/") if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def under(root: Any, name: str) -> str:
    """As `Path(root, name)`, which would take a slash out of a URL."""
    return f"{root}/{PurePosixPath(name)}" if is_remote(str(root)) else str(Path(root, name))


def common_folder(paths: Sequence[str]) -> str:
    """The deepest that holds these files. `os.path.commonpath` would take a slash from a URL."""
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    return "/".join(names[0] for names in itertools.takewhile(lambda n: len({*n}) == 1, levels))


def require_outside(path: str, output: str) -> None:
    """A write deletes what it replaces, so no input may lie in its folder."""
    pairs = ((path, output), (resolved(path), resolved(output)))
    if any(PurePosixPath(inner).is_relative_to(outer) for inner, outer in pairs):
        raise ValueError(f"The output {output} is or holds the input {path}. Write elsewhere.")


def resolved(path: str) -> str:
    return path if is_remote(path) else os.path.realpath(path)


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
    if buckets.serves(path):
        return buckets.SYSTEM
    import tensorflow as tf

    return tf.io.gfile


def exists(path: str) -> bool:
    return system(path).exists(path)


def is_folder(path: str) -> bool:
    if is_bucket(path) and not buckets.serves(path):
        # TensorFlow's `isdir` is also false where access is denied.
        return exists(path) and system(path).stat(path).is_directory
    return system(path).isdir(path)


def is_file(path: str) -> bool:
    return exists(path) and not is_folder(path) if is_remote(path) else os.path.isfile(path)


def size(path: str) -> int | None:
    return system(path).stat(path).length if exists(path) else None


def names_in(folder: str) -> list[str]:
    """In natural order. Object stores end the names of folders in a slash."""
    names = system(folder).listdir(folder) if exists(folder) else []
    return sorted((name.rstrip("/") for name in names), key=natural_key)


def listing(folder: str) -> tuple[list[str], list[str]]:
    """The names of its subfolders, and of its files. Both are empty if it is no folder."""
    names = names_in(folder) if is_folder(folder) else []
    if names and is_bucket(folder) and not buckets.serves(folder):
        # TensorFlow would send several requests for each name.
        subfolders = {name[:-1] for name in system(folder).listdir(folder) if name.endswith("/")}
    else:
        subfolders = {name for name in names if is_folder(os.path.join(folder, name))}
    return [n for n in names if n in subfolders], [n for n in names if n not in subfolders]


def walk(root: str, on_error: Any = None) -> Iterator[tuple[str, list[str], list[str]]]:
    """As `os.walk`, through links."""
    if not is_remote(root):
        yield from os.walk(root, onerror=on_error, followlinks=True)
    elif is_folder(root):
        if buckets.serves(root):
            buckets.list_all(root)
        subfolders, names = listing(root)
        yield root, subfolders, names
        for name in subfolders:
            yield from walk(f"{root}/{name}")


def move(old: str, new: str) -> None:
    system(old).rename(old, new, overwrite=True)


def remove(path: str) -> None:
    if exists(path):
        remove_all([path])


def remove_all(paths: Sequence[str]) -> None:
    """For those that are there."""
    # All are looked up first, since each removal outdates its folder's listing.
    removals = [(system(p).rmtree if is_folder(p) else system(p).remove, p) for p in paths]
    each(lambda removal: removal[0](removal[1]), removals, "".join(paths[:1]))


def remove_under(root: str, paths: Sequence[str]) -> None:
    """Deletes the first file before the others, and then the folders that this leaves empty."""
    remove_all(paths[:1])
    remove_all(paths[1:])
    for folder in {os.path.dirname(path) for path in paths}:
        while folder != root and not names_in(folder):
            remove(folder)
            folder = os.path.dirname(folder)


def remove_partials(folder: str) -> None:
    """Deletes what `replacing` had begun when its process was killed."""
    remove_matches(folder, _PARTIAL_NAME)


def read_errors(path: str) -> tuple[type[Exception], ...]:
    """What a file at `path` raises when it is read past its end. Only TensorFlow's do."""
    if not is_remote(path) or buckets.serves(path):
        return ()
    import tensorflow as tf

    return (tf.errors.OutOfRangeError,)


def open_binary(path: str) -> Any:
    return system(path).GFile(path, "rb")


@contextlib.contextmanager
def for_library(path: str) -> Iterator[Any]:
    """A path for a library to open itself, which is quickest, or for a URL an open file."""
    with open_binary(path) if is_remote(path) else contextlib.nullcontext(path) as opened:
        yield opened


def read(path: str) -> bytes:
    with open_binary(path) as file:
        return file.read()


def read_ranges(path: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """From each start to its stop, which lie within the file."""
    if buckets.serves(path):
        return buckets.read_ranges([buckets.Range(path, *one) for one in ranges])
    found = []
    with open_binary(path) as file:
        for start, stop in ranges:
            file.seek(start)
            found.append(file.read(stop - start))
    return found


@contextlib.contextmanager
def local_copy(path: str) -> Iterator[str]:
    """For reading all of a file more than once."""
    if not is_remote(path):
        yield path
        return
    with tempfile.NamedTemporaryFile(prefix="dlimp-") as copy:
        with open_binary(path) as file:
            shutil.copyfileobj(file, copy, buckets.LARGEST_READ)
        copy.flush()
        yield copy.name


def copy(old: str, new: str) -> None:
    with open_binary(old) as source, creating(new) as file:
        shutil.copyfileobj(source, file, buckets.LARGEST_READ)


def each(fn: Callable[[Any], Any], items: Sequence[Any], path: str) -> list[Any]:
    """`fn` of each item, and of several at once if they lie under a `path` in a bucket."""
    return buckets.each(fn, items) if is_bucket(path) and items[1:] else list(map(fn, items))


def read_json(*path_parts: str) -> Any:
    path = os.path.join(*path_parts)
    if not exists(path):
        raise FileNotFoundError(f"{path} is missing.")
    try:
        return json.loads(read(path))
    except (ValueError, RecursionError) as error:
        refuse_pointer(path)
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def refuse_pointer(path: str) -> None:
    """For a file that does not read: raises if that is because it was never downloaded."""
    start = b""
    with contextlib.suppress(buckets.BucketError, OSError), open_binary(path) as file:
        start = file.read(len(GIT_LFS))
    if start == GIT_LFS:
        raise ValueError(
            f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`."
        ) from None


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
    if is_bucket(path):
        # An upload appears whole or not at all, and a rename would copy it.
        with tempfile.NamedTemporaryFile(prefix="dlimp-") as file:
            yield file
            file.flush()
            system(path).copy(file.name, path, overwrite=True)
    else:
        with replacing(path) as partial, system(path).GFile(partial, "wb") as file:
            yield file


def sync(file: Any) -> None:
    file.flush()
    os.fsync(file.fileno())


def lock(path: str, timeout: float = -1) -> contextlib.AbstractContextManager[Any]:
    """With a `timeout` of 0, raises `filelock.Timeout` if another process holds it."""
    # Not at the top, since a robot loads its recipe with NumPy and Pillow alone.
    import filelock

    from dlimp._base import leases

    if is_bucket(path):
        return leases.holding(path, waits=timeout != 0)
    return contextlib.nullcontext() if is_remote(path) else filelock.FileLock(path, timeout)


def remove_matches(folder: str, pattern: re.Pattern[str]) -> None:
    paths = [os.path.join(folder, name) for name in names_in(folder) if pattern.fullmatch(name)]
    each(system(folder).remove, paths, folder)


def stamp(path: str) -> list[Any]:
    """A file's size and its times or version, which change with its contents."""
    if buckets.serves(path):
        return list(system(path).stat(path))
    if is_remote(path):
        remote = system(path).stat(path)
        return [remote.length, remote.mtime_nsec]
    local = os.stat(path)
    # Copying tools set the time of modification back, but cannot set that of the last change.
    return [local.st_size, local.st_mtime_ns, local.st_ctime_ns]


def is_settled(file_stamp: list[Any]) -> bool:
    """Whether a change from now on would give another stamp, however coarse the file's clock."""
    is_version = isinstance(file_stamp[1], str)
    return is_version or max(file_stamp[1:]) / 1e9 + _TICK_SECONDS < time.time()


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def write_json(path: str, value: Any) -> None:
    with creating(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")
