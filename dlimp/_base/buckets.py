"""Objects at `gs://` and `s3://`, through the clients of `clients`, which retry.

`storage` is the way in. Every read is a range, and goes through `read_ranges`.
"""

import asyncio
import contextlib
import contextvars
import errno
import functools
import importlib.util
import io
import itertools
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dlimp._base import clients, exiting
from dlimp._base.wording import one_line

SCHEMES = tuple(f"{scheme}://" for scheme in clients.PACKAGES)
# Enough to hide the latency: for files that each take a thread, and for ranges, which take none.
FILES_AT_ONCE, RANGES_AT_ONCE = 16, 128
LARGEST_READ = 8 * 2**20
# One call of obstore requests this many ranges of an object at once.
_RANGES_IN_CALL = 10
# S3 copies no larger object in one request, and joins no more parts.
_LARGEST_COPY, _MOST_PARTS = 5 * 10**9, 10_000
# Ranges this close, such as neighbouring images in a record, are fetched as one.
_JOINED_GAP = 256
# A file's small reads fetch whole blocks, and a seek this short still counts as reading on.
_BLOCK, _SHORT_SEEK = 2**14, 2**16
# After this many questions about a folder's files, listing it is quicker.
_QUESTIONS = 2

# The `downloads.Cache` of each dataset that has one, by its URL.
caches: dict[str, Any] = {}
# Each raises if this process has lost one of its `leases`, and is called before every change.
guards: set[Callable[[], None]] = set()


class BucketError(RuntimeError):
    """Not an `OSError`, which readers take to mean that a file is damaged, and may pass over."""


class _DeniedError(BucketError):
    pass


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


_ahead: contextvars.ContextVar[dict[Range, bytes]] = contextvars.ContextVar("ahead")
_folders: dict[str, _Folder] = {}
forget = _folders.clear

if hasattr(os, "register_at_fork"):
    # Another thread may have held a folder's lock.
    os.register_at_fork(after_in_child=forget)
    os.register_at_fork(after_in_child=guards.clear)


def serves(path: str) -> bool:
    """Without the extra `gcs`, TensorFlow's own file system stands in for `gs://`."""
    return path.startswith(SCHEMES) and (not tensorflow_reaches(path) or _has_gcs_extra())


def tensorflow_reaches(path: str) -> bool:
    """It has no `s3://`, and cannot be sent to another server than Google's."""
    is_emulated = path.startswith("gs://") and os.environ.get("STORAGE_EMULATOR_HOST")
    return not (path.startswith("s3://") or is_emulated)


@functools.cache
def _has_gcs_extra() -> bool:
    try:
        return all(map(importlib.util.find_spec, clients.PACKAGES["gs"][1]))
    except ModuleNotFoundError:
        return False


@contextlib.contextmanager
def reaching(path: str, action: str) -> Iterator[tuple[clients.Client, str]]:
    """Gives `clients.of(path)`. The clients' errors are of many types, and few name the object."""
    try:
        yield clients.of(path)
    except (ImportError, BucketError):
        raise
    except Exception as error:
        if isinstance(error, FileNotFoundError) or "<Code>NoSuchBucket<" in str(error):
            raise FileNotFoundError(errno.ENOENT, "No such object or bucket", path) from None
        # obstore appends a dump of the error, and gives a listing's refusal no type of its own.
        reason = one_line(str(error).partition("Debug source")[0] or error).rstrip(".")
        is_denied = clients.is_error(error, "Permission", "PermissionDenied")
        raise (_DeniedError if is_denied or "403 Forbidden" in reason else BucketError)(
            f"{path} cannot be {action}: {reason}. Check the connection, and that your "
            "credentials allow this."
        ) from error


@contextlib.contextmanager
def _changing(path: str, action: str) -> Iterator[tuple[Any, str]]:
    for guard in list(guards):
        guard()
    try:
        with reaching(path, action) as (client, name):
            yield client.store, name
    finally:
        while "://" in path:
            path = path.rpartition("/")[0]
            _folders.pop(path, None)


def each(fn: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """For calls that each wait for a server."""
    pool = ThreadPoolExecutor(FILES_AT_ONCE)
    try:
        return list(pool.map(fn, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _inside(path: str, is_deep: bool) -> Iterator[tuple[str, Entry]]:
    """By their names below the folder. Those of folders end in a slash."""
    with contextlib.suppress(FileNotFoundError), reaching(path, "listed") as (client, folder):
        prefix = folder and f"{folder}/"
        for name, length, version in client.rows(folder, is_deep):
            # A console makes a folder by storing an empty object under the folder's own name.
            if name.rstrip("/").startswith(prefix):
                yield name[len(prefix) :], Entry(length, version)


def _listed(path: str) -> dict[str, Entry | None]:
    folder = _folders.setdefault(path, _Folder())
    with folder.lock:
        if not folder.is_listed:
            folder.entries = {name.rstrip("/"): entry for name, entry in _inside(path, False)}
            folder.is_listed = True
    return folder.entries


def list_all(path: str) -> None:
    """Learns all that lies under a folder from one listing, which takes few requests."""
    if _folders.get(path, _Folder()).is_listed_below:
        return
    tree: dict[str, dict[str, Entry | None]] = {path: {}}
    for name, entry in _inside(path, True):
        (*between, last), folder = name.split("/"), path
        for part in between:
            tree[folder][part] = Entry(0, None)
            tree.setdefault(folder := f"{folder}/{part}", {})
        tree[folder].update({last: entry} if last else {})
    _folders.update({folder: _Folder(entries, True, True) for folder, entries in tree.items()})


def _ask(path: str) -> Entry | None:
    parent, _, name = path.rpartition("/")
    is_denied = False
    try:
        with contextlib.suppress(FileNotFoundError), reaching(path, "found") as (client, key):
            if key:
                found = client.store.head(key)
                # Stamps hold these, so they must stay as they are.
                return Entry(found["size"], found["version" if path[0] == "g" else "e_tag"])
    except _DeniedError:
        # Rights to all that is in a folder do not cover its bare name.
        is_denied = True
    if any(_listed(path).values()):
        return Entry(0, None)
    # An object that may not be read must not pass for one that is not there.
    with contextlib.suppress(_DeniedError):
        return _listed(parent).get(name) if is_denied else None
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
            with contextlib.suppress(_DeniedError):
                return _listed(parent).get(name)
        folder.entries[name] = _ask(path)
    return folder.entries.get(name)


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
        part = max(LARGEST_READ, os.path.getsize(local) // _MOST_PARTS + 1)
        with _changing(path, "written") as (store, name):
            store.put(name, Path(local), chunk_size=part)

    def rename(self, old: str, new: str, overwrite: bool) -> None:
        # Not `stat`, which would list the folder again after each move.
        if (entry := _ask(old)) and entry.length > _LARGEST_COPY:
            with tempfile.NamedTemporaryFile(prefix="dlimp-") as copy:
                shutil.copyfileobj(File(old, entry), copy, LARGEST_READ)
                copy.flush()
                self.copy(copy.name, new, overwrite)
        else:
            with _changing(new, f"copied from {old}") as (store, name):
                store.copy(clients.of(old)[1], name)
        self.remove(old)

    def remove(self, path: str) -> None:
        # A retry may find that the first try has deleted it.
        with contextlib.suppress(FileNotFoundError), _changing(path, "deleted") as (store, name):
            store.delete(name)

    def rmtree(self, path: str) -> None:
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
        wanted = Range(self.name, start, stop)
        self._held = _ahead.get({}).get(wanted) or read_ranges([wanted])[0]
        self._began = self._start = start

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


@contextlib.contextmanager
def fetching_ahead(wanted: Iterable[Range]) -> Iterator[None]:
    """Requests at once what this thread's files will `hold` one by one."""
    ranges = [part for part in wanted if part.stop - part.start <= LARGEST_READ]
    token = _ahead.set(dict(zip(ranges, read_ranges(ranges), strict=True)))
    try:
        yield
    finally:
        _ahead.reset(token)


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
    calls = []
    for path, same in itertools.groupby(requests, lambda part: part.path):
        parts = list(same)
        with reaching(path, "read") as (client, name):
            for first in range(0, len(parts), _RANGES_IN_CALL):
                calls.append((client.store, name, parts[first : first + _RANGES_IN_CALL]))
    if not calls:
        return
    replies = asyncio.run_coroutine_threadsafe(_gathered(calls), _loop(os.getpid())).result()
    for (_, _, parts), reply in zip(calls, replies, strict=True):
        if isinstance(reply, BaseException):
            with reaching(parts[0].path, "read"):
                raise reply
        for part, contents in zip(parts, reply, strict=True):
            if len(contents) != part.stop - part.start:
                raise BucketError(
                    f"{part.path} gave {len(contents):,} bytes for the {part.stop - part.start:,} "
                    f"at {part.start:,}. If it has changed, load the dataset again."
                )
            yield part, contents.to_bytes()


async def _gathered(calls: list[tuple[Any, str, list[Range]]]) -> list[Any]:
    """Each call's reply or error. Those that had not begun by a failure share its error."""
    replies: list[Any] = [None] * len(calls)
    waiting = iter(enumerate(calls))

    async def work() -> None:
        for number, (store, name, parts) in waiting:
            _, starts, ends = zip(*parts, strict=True)
            try:
                replies[number] = await store.get_ranges_async(
                    name, starts=starts, ends=ends, coalesce=0
                )
            except Exception as error:
                replies[number] = error
                for later, _ in waiting:
                    replies[later] = error

    count = RANGES_AT_ONCE * len(calls) // sum(len(parts) for _, _, parts in calls)
    await asyncio.gather(*(work() for _ in range(min(count, len(calls)))))
    return replies


@functools.cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """The caller's thread may be running a loop of its own, as in a notebook."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="dlimp-buckets", daemon=True).start()
    return loop
