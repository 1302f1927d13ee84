"""Keeps ranges of objects on the local disk, up to a size. The oldest make way for new ones.

They are rows of one SQLite database, which a host's processes share. Files would number millions.
"""

import collections
import contextlib
import numbers
import os
import re
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import filelock

from dlimp._base import buckets, clients, storage
from dlimp._base.notices import warn_once

DEFAULT_BYTES = 20 * 10**9
# A row is read whole, however little of it is wanted.
_ROW_BYTES = 2**18
_WAIT_SECONDS = 60
_SETUP = """
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS ranges (object TEXT, start INT, stop INT, checksum INT, contents BLOB);
CREATE UNIQUE INDEX IF NOT EXISTS places ON ranges (object, start, stop);
"""
_OVERLAPPING = """
SELECT start, checksum, contents FROM ranges
WHERE object = ? AND start > ? AND start < ? AND stop > ? ORDER BY start
"""
_USED_BYTES = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_DELETE_OLDEST = "DELETE FROM ranges WHERE rowid = (SELECT min(rowid) FROM ranges)"


def keep(paths: Any, cache_dir: Any, limit: Any) -> None:
    """From now on, this process keeps what it fetches from the objects at or under `paths`."""
    if not isinstance(limit, numbers.Real) or not float(limit) >= 2**20:
        raise ValueError(f"cache_bytes must be a number of at least 2**20. Got {limit!r}.")
    if remote := list(filter(storage.is_bucket, paths)):
        clients.require_packages(remote[0])
        cache = Cache(os.path.join(storage.cache_folder(cache_dir), "downloads"), float(limit))
        # A glob stands for its folder.
        buckets.caches.update({re.sub(r"/[^/]*[*?\[].*", "", path): cache for path in remote})


class Cache:
    """An object's `name` must change with its contents."""

    def __init__(self, folder: str, limit: float) -> None:
        self._folder, self._limit = folder, limit
        self._writing = threading.Lock()
        # A folder that cannot be made is the caller's mistake, and is best reported now.
        os.makedirs(folder, exist_ok=True)
        # By process, since a forked one cannot use its parent's connections.
        self._idle: dict[int, list[Any]] = collections.defaultdict(list)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self._folder, self._limit)

    def get(self, name: str, start: int, stop: int) -> bytes | None:
        """None unless all of the range is there, and sound."""
        parts, place = [], (storage.digest_of(name), start - _ROW_BYTES, stop, start)
        with self._opened() as database:
            for first, checksum, contents in database.execute(_OVERLAPPING, place).fetchall():
                if first <= start < first + len(contents) and zlib.crc32(contents) == checksum:
                    parts.append(contents[start - first : stop - first])
                    start += len(parts[-1])
        return b"".join(parts) if start == stop else None

    def put(self, name: str, start: int, contents: bytes) -> None:
        if len(contents) > self._limit / 2:
            return
        key = storage.digest_of(name)
        # SQLite itself would have the threads poll for their turn.
        with self._writing, self._opened() as database:
            for first in range(start, start + len(contents), _ROW_BYTES):
                part = contents[first - start : first - start + _ROW_BYTES]
                row = (key, first, first + len(part), zlib.crc32(part), part)
                database.execute("INSERT OR REPLACE INTO ranges VALUES (?, ?, ?, ?, ?)", row)
                while database.execute(_USED_BYTES).fetchone()[0] > self._limit:
                    if not database.execute(_DELETE_OLDEST).rowcount:
                        break

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        """A transaction. The cache only saves time, so a full or damaged one stops nothing."""
        # Not at the top, since some builds of Python lack it.
        import sqlite3

        idle = self._idle[os.getpid()]
        try:
            database = idle.pop()
        except IndexError:
            database = self._connect()
        try:
            with database:
                yield database
            idle.append(database)
        except sqlite3.Error as error:
            warn_once(
                f"The cache in {self._folder} cannot be used: {error}. Free some space or delete "
                "it. Until then the bucket is read.",
                topic=self._folder,
            )

    def _connect(self) -> Any:
        import sqlite3

        os.makedirs(self._folder, exist_ok=True)
        path = os.path.join(self._folder, "v1.sqlite")
        database = sqlite3.connect(path, _WAIT_SECONDS, check_same_thread=False)
        # If this fails, so does the next statement, which reports it.
        with filelock.FileLock(f"{path}.lock"), contextlib.suppress(sqlite3.Error):
            database.executescript(_SETUP)
        return database
