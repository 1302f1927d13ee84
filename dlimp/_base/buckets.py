"""Objects at `gs://` and `s3://`, through fsspec, which finds the credentials and retries.

`storage` is the way in. Every read is a range, and goes through `read_ranges`.
"""

import contextlib
import errno
import functools
import importlib.util
import io
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dlimp._base import exiting
from dlimp._base.extras import require
from dlimp._base.wording import one_line

# For each scheme, its package and the extra that installs it.
_PACKAGES = {"gs": ("gcsfs", "gcs"), "s3": ("s3fs", "s3")}
SCHEMES = tuple(f"{scheme}://" for scheme in _PACKAGES)
# Enough to hide the latency: for files that each take a thread, and for ranges, which take none.
FILES_AT_ONCE, RANGES_AT_ONCE = 16, 128
LARGEST_READ = 8 * 2**20
# Ranges this close, such as neighbouring images in a record, are fetched as one.
_JOINED_GAP = 256
# A file's small reads fetch whole blocks, and a seek this short still counts as reading on.
_BLOCK, _SHORT_SEEK = 2**14, 2**16
# After this many questions about a folder's files, listing it is quicker.
_QUESTIONS = 2

# The `downloads.Cache` of each dataset that has one, by its URL.
caches: dict[str, Any] = {}
_client_lock = threading.Lock()


class BucketError(RuntimeError):
    """Not an `OSError`, which readers take to mean that a file is damaged, and may pass over."""


class Range(NamedTuple):
    path: str
    start: int
    stop: int


class Entry(NamedTuple):
    length: int
    # It changes with the contents. None for a folder.
    version: str | None


@dataclass
class _Folder:
    """What has been learned of it. None stands for a name that is not there."""

    entries: dict[str, Entry | None] = field(default_factory=dict)
    is_listed: bool = False
    is_listed_below: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


_folders: dict[str, _Folder] = {}
forget = _folders.clear


def serves(path: str) -> bool:
    """Without gcsfs, TensorFlow's own file system stands in for `gs://`."""
    return path.startswith(SCHEMES) and (not tensorflow_reaches(path) or _has_gcsfs())


def tensorflow_reaches(path: str) -> bool:
    """It has no `s3://`, and cannot be sent to another server than Google's."""
    is_emulated = path.startswith("gs://") and os.environ.get("STORAGE_EMULATOR_HOST")
    return not (path.startswith("s3://") or is_emulated)


@functools.cache
def _has_gcsfs() -> bool:
    return importlib.util.find_spec("gcsfs") is not None


def require_package(path: str) -> None:
    package, extra = _PACKAGES[path.partition(":")[0]]
    require(package, extra=extra)


def _client(path: str) -> Any:
    with _client_lock:
        # A forked process cannot use its parent's connections.
        return _connect(path.partition(":")[0], os.getpid())


@functools.cache
def _connect(scheme: str, process: int) -> Any:
    require_package(scheme)
    import fsspec

    # fsspec's own memory of listings is searched from end to end for each file.
    options: dict[str, Any] = {"use_listings_cache": False}
    if scheme == "s3":
        given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": RANGES_AT_ONCE, **given}
    return fsspec.filesystem(scheme, **options)


@contextlib.contextmanager
def _naming(path: str, action: str) -> Iterator[None]:
    """The clients' errors are of many types, and few name the object."""
    try:
        yield
    except ImportError:
        raise
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No such object or bucket", path) from None
    except Exception as error:
        raise BucketError(
            f"{path} cannot be {action}: {one_line(error).rstrip('.')}. Check the connection, and "
            "that your credentials allow this."
        ) from error


def each(fn: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """For calls that each wait for a server."""
    pool = ThreadPoolExecutor(FILES_AT_ONCE)
    try:
        return list(pool.map(fn, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _as_entry(info: dict[str, Any]) -> Entry:
    is_file = info["type"] == "file"
    return Entry(info["size"], str(info.get("generation") or info["ETag"]) if is_file else None)


def _listed(path: str) -> dict[str, Entry | None]:
    folder = _folders.setdefault(path, _Folder())
    with folder.lock:
        if not folder.is_listed:
            found, prefix = [], f"{path.partition('://')[2]}/"
            with contextlib.suppress(FileNotFoundError), _naming(path, "listed"):
                found = _client(path).ls(path, detail=True)
            # A console makes a folder by storing an empty object under the folder's own name.
            inside = (info for info in found if info["name"].rstrip("/").startswith(prefix))
            folder.entries = {i["name"][len(prefix) :].rstrip("/"): _as_entry(i) for i in inside}
            folder.is_listed = True
    return folder.entries


def list_all(path: str) -> None:
    """Learns all that lies under a folder from one listing, which takes few requests."""
    if _folders.get(path, _Folder()).is_listed_below:
        return
    with _naming(path, "listed"):
        found = _client(path).find(path, detail=True)
    tree: dict[str, dict[str, Entry | None]] = {path: {}}
    prefix = f"{path.partition('://')[2]}/"
    for name, info in found.items():
        if name.startswith(prefix):
            (*between, last), folder = name[len(prefix) :].split("/"), path
            for part in between:
                tree[folder][part] = Entry(0, None)
                tree.setdefault(folder := f"{folder}/{part}", {})
            tree[folder].update({last: _as_entry(info)} if last else {})
    _folders.update({folder: _Folder(entries, True, True) for folder, entries in tree.items()})


def _ask(path: str) -> Entry | None:
    with contextlib.suppress(FileNotFoundError), _naming(path, "found"):
        return _as_entry(_client(path).info(path))
    return None


def _find(path: str) -> Entry | None:
    parent, _, name = path.rpartition("/")
    if "://" not in path:
        return None
    folder = _folders.setdefault(parent, _Folder())
    if name not in folder.entries and not folder.is_listed:
        # Credentials for one dataset often may not list what lies above it.
        is_busy = sum(not e or bool(e.version) for e in list(folder.entries.values())) >= _QUESTIONS
        if is_busy and "://" in parent:
            return _listed(parent).get(name)
        folder.entries[name] = _ask(path)
    return folder.entries.get(name)


def _changed(path: str) -> None:
    while "://" in path:
        path = path.rpartition("/")[0]
        _folders.pop(path, None)


class System:
    """The part of `tf.io.gfile` that `storage` uses."""

    def stat(self, path: str) -> Entry:
        # Another process may have written it since its folder was listed.
        if (entry := _find(path) or _ask(path)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such object", path)
        return entry

    def exists(self, path: str) -> bool:
        return _find(path) is not None

    def isdir(self, path: str) -> bool:
        return (entry := _find(path)) is not None and entry.version is None

    def listdir(self, path: str) -> list[str]:
        return list(_listed(path))

    def makedirs(self, path: str) -> None:
        """A folder is only the start of its objects' names."""

    def copy(self, local: str, path: str, overwrite: bool) -> None:
        with _naming(path, "written"):
            _client(path).put_file(local, path)
        _changed(path)

    def rename(self, old: str, new: str, overwrite: bool) -> None:
        with _naming(old, f"moved to {new}"):
            _client(old).cp_file(old, new)
        _changed(new)
        self.remove(old)

    def remove(self, path: str) -> None:
        # A retry may find that the first try has deleted it.
        with contextlib.suppress(FileNotFoundError), _naming(path, "deleted"):
            _client(path).rm_file(path)
        _changed(path)

    def rmtree(self, path: str) -> None:
        """Not fsspec's `rm`, which takes a name with brackets for a glob."""
        inside = {f"{path}/{name}": entry for name, entry in _listed(path).items() if entry}
        each(lambda one: (self.remove if inside[one].version else self.rmtree)(one), inside)

    def GFile(self, path: str, mode: str) -> "File":
        return File(path, self.stat(path))


SYSTEM = System()


class File(io.RawIOBase):
    """An object to read. It reads ahead by as much as has been read in sequence."""

    def __init__(self, path: str, entry: Entry) -> None:
        self.name, self._entry, self._position = path, entry, 0
        # The bytes in hand, where they start, and where the reading in sequence began.
        self._held, self._start, self._began = b"", 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._entry.length)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self.name)
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start, length = self._position, self._entry.length
        stop = length if size is None or size < 0 else min(start + size, length)
        if start >= stop:
            return b""
        if not self._start <= start <= stop <= self._start + len(self._held):
            self._read_ahead(start, stop)
        self._position = stop
        return self._held[start - self._start : stop - self._start]

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        contents = self.read(len(view))
        view[: len(contents)] = contents
        return len(contents)

    def hold(self, start: int, stop: int) -> None:
        """Fetches the bytes that will be read next, or the first megabytes of them."""
        stop = max(start, min(stop, start + LARGEST_READ, self._entry.length))
        self._held, self._start = read_ranges([Range(self.name, start, stop)])[0], start
        self._began = start

    def _read_ahead(self, start: int, stop: int) -> None:
        end = self._start + len(self._held)
        if not (self._held and self._start <= start <= end + _SHORT_SEEK):
            self._began = start
        stop = min(stop + min(max(0, start - self._began), LARGEST_READ), self._entry.length)
        if stop - start <= _BLOCK:
            start, stop = start - start % _BLOCK, min(stop + -stop % _BLOCK, self._entry.length)
            self._held = _blocks(Range(self.name, start, stop), self._entry.version)
        else:
            kept = self._held[start - self._start :] if self._start <= start else b""
            self._held = kept + read_ranges([Range(self.name, start + len(kept), stop)])[0]
        self._start = start


@functools.lru_cache(maxsize=2048)
def _blocks(wanted: Range, version: str | None) -> bytes:
    """Formats such as HDF5 read the same headers each time that a file is opened."""
    return read_ranges([wanted])[0]


def cache_for(path: str) -> Any:
    while caches and "://" in path:
        if path in caches:
            return caches[path]
        path = path.rpartition("/")[0]
    return None


@exiting.awaited()
def read_ranges(wanted: Sequence[Range]) -> list[bytes]:
    """The bytes of each, from the cache, or else all requested at once."""
    paths = {part.path for part in wanted}
    cached = {p: (one, f"{p} {SYSTEM.stat(p)}") for p in paths if (one := cache_for(p))}
    found = {part: b"" for part in wanted if part.start == part.stop}
    for part in wanted:
        if part.path in cached:
            cache, name = cached[part.path]
            if (contents := cache.get(name, part.start, part.stop)) is not None:
                found[part] = contents
    groups = _joined(sorted(set(wanted) - found.keys()))
    for (path, start, _), contents in _download(list(groups)):
        for part in groups[Range(path, start, start + len(contents))]:
            found[part] = contents[part.start - start : part.stop - start]
        if path in cached:
            cache, name = cached[path]
            cache.put(name, start, contents)
    return [found[part] for part in wanted]


def _joined(parts: list[Range]) -> dict[Range, list[Range]]:
    """The requests for sorted ranges, each with those that it covers."""
    groups: list[tuple[Range, list[Range]]] = []
    for part in parts:
        whole, members = groups[-1] if groups else (Range("", 0, 0), [])
        is_next = part.path == whole.path and part.start <= whole.stop + _JOINED_GAP
        if is_next and part.stop - whole.start <= LARGEST_READ:
            members.append(part)
            groups[-1] = whole._replace(stop=max(whole.stop, part.stop)), members
        else:
            groups.append((part, [part]))
    return dict(groups)


def _download(requests: list[Range]) -> Iterator[tuple[Range, bytes]]:
    for scheme in SCHEMES:
        if not (own := [part for part in requests if part.path.startswith(scheme)]):
            continue
        with _naming(own[0].path, "read"):
            columns = map(list, zip(*own, strict=True))
            replies = _client(scheme).cat_ranges(*columns, batch_size=RANGES_AT_ONCE)
        for part, reply in zip(own, replies, strict=True):
            if isinstance(reply, Exception):
                with _naming(part.path, "read"):
                    raise reply
            if len(reply) != part.stop - part.start:
                raise BucketError(
                    f"{part.path} gave {len(reply):,} bytes for the {part.stop - part.start:,} at "
                    f"{part.start:,}. If it has changed, load the dataset again."
                )
            yield part, reply
