"""Notices that a dataset's files have changed: while it is read, and after a table was built."""

import itertools
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dlimp._base import storage
from dlimp._base.faults import ChangedError
from dlimp._formats import fingerprints
from dlimp._formats.finding import files_of
from dlimp._formats.records import digests
from dlimp._formats.registry import FORMATS, reader_of

_FILES_AT_ONCE = 16
# A dataset's smallest files are read whole up to this total, so that an edit of one value shows.
_WHOLE_BYTES = 2**31
# Of a folder of chunks, so many files are looked at for every read.
_ALWAYS_WATCHED = 128
# The rest wait until looking at them takes no more than this share of the time.
_WATCHING_SHARE = 0.02
_RECORDS = ("tfrecord", "array_record")
_VIDEOS = FORMATS["video"].suffixes


class Mark(NamedTuple):
    """What a file holds, in a few bytes that a copy of it shares. Tables store these."""

    size: int
    # "whole", "version" for a URL, or the format whose files are sampled or scanned.
    method: str
    value: Any

    def fits(self, path: str) -> bool:
        if storage.stamp(path)[0] != self.size:
            return False
        return not self.is_comparable(path) or _value_of(path, self.method) == self.value

    def is_comparable(self, path: str) -> bool:
        """After a move to or from a bucket, only the size can be compared."""
        return (self.method == "version") == storage.is_remote(path)


@dataclass(frozen=True)
class DatasetFiles:
    """Those that a loader reads. `format` is that of a source, or of the files of records."""

    root: str
    format: str
    paths: Sequence[str]

    def marks(self) -> dict[str, Mark]:
        """By each file's path from `root` on."""
        paths = [path for path in self.paths if path.startswith(self.root) and storage.exists(path)]
        stamps = {path: storage.stamp(path) for path in paths}
        methods = dict.fromkeys(paths, "version" if storage.is_remote(self.root) else self.format)
        if self.format not in _RECORDS and not storage.is_remote(self.root):
            # Encoding a video again changes it throughout, so samples of it are enough.
            plain = [path for path in paths if not path.lower().endswith(_VIDEOS)]
            plain.sort(key=lambda path: stamps[path][0])
            totals = itertools.accumulate(stamps[path][0] for path in plain)
            methods |= {p: "whole" for p, n in zip(plain, totals, strict=True) if n <= _WHOLE_BYTES}

        found: dict[str, Any] = {}
        for method in set(methods.values()):
            own = [path for path in paths if methods[path] == method]
            found |= zip(own, _values_of(own, method), strict=True)
        return {
            path.removeprefix(self.root): Mark(stamps[path][0], methods[path], found[path])
            for path in paths
        }


def first_changed(marks: Mapping[str, Mark]) -> str | None:
    """The first of these paths that holds something else now.

    Deleting a whole dataset, or its videos, changes nothing that a table has copied from it.
    """
    stamps = {path: stamp for path in marks if (stamp := _stamp(path))}
    gone = [path for path in marks.keys() - stamps.keys() if not path.lower().endswith(_VIDEOS)]
    if gone and (stamps or _is_replaced(min(gone))):
        return min(gone)

    def misfits() -> list[str]:
        changed = [path for path in stamps if stamps[path][0] != marks[path].size]
        for method in () if changed else {mark.method for mark in marks.values()}:
            own = [p for p in stamps if marks[p].method == method and marks[p].is_comparable(p)]
            values = zip(own, _values_of(own, method), strict=True)
            changed += [path for path, value in values if value != marks[path].value]
        return changed[:1]

    found = fingerprints.remembered([*stamps], [*marks.values()], misfits, [*stamps.values()])
    return next(iter(found), None)


class Watch:
    """Remembers the sizes and times of some files, and of those in some folders."""

    def __init__(self, paths: Iterable[str], stamps: Mapping[str, Any] = {}) -> None:
        """`stamps` has those of any files that have just been looked at."""
        # The shallowest files of a folder come first, since any rewrite replaces those.
        self._inside = {
            path: [path]
            if path in stamps
            else sorted(files_of([path]), key=lambda f: f.count(os.sep))
            for path in dict.fromkeys(paths)
        }
        self._stamps = {f: stamps.get(f) or _stamp(f) for own in self._inside.values() for f in own}
        self._due: dict[str, float] = {}
        # By path, from a table. A mark shows a file that was only touched to be the same.
        self.marks: dict[str, Mark] = {}

    @property
    def paths(self) -> list[str]:
        return list(self._inside)

    @property
    def files(self) -> list[str]:
        """As `files_of` gave them for its paths."""
        is_file = [own == [path] for path, own in self._inside.items()]
        folders = [path for path, own in self._inside.items() if own and own != [path]]
        return [*itertools.compress(self._inside, is_file), *files_of(folders)]

    def stamps(self, files: Iterable[str]) -> list[Any]:
        return list(map(self._stamps.get, files))

    def sizes(self, files: Iterable[str]) -> dict[str, int]:
        """Of those that are there."""
        return {file: stamp[0] for file in files if (stamp := self._stamps.get(file))}

    def require_unchanged(self, paths: Iterable[str]) -> bool:
        """Returns whether a file may hold other bytes, though it has its size and time."""
        is_doubtful = False
        for path in paths:
            files, start = self._inside[path], time.time()
            is_due = start >= self._due.get(path, 0)
            for file in files if is_due else files[:_ALWAYS_WATCHED]:
                is_doubtful |= self._check(file)
            if is_due and len(files) > _ALWAYS_WATCHED:
                self._due[path] = start + (time.time() - start) / _WATCHING_SHARE
        return is_doubtful

    def _check(self, file: str) -> bool:
        then, now = self._stamps[file], _stamp(file)
        if now == then:
            return False
        mark = self.marks.get(file)
        # A new owner, mode or link changes only the last of a file's times.
        if not (now and mark.fits(file) if mark else now[:2] == then[:2]):
            raise ChangedError(
                f"{file} has {'changed' if now else 'gone'} since its dataset was opened. Load the "
                "dataset again, and build any table again."
            )
        self._stamps[file] = now
        return not mark


def _stamp(path: str) -> list[Any]:
    try:
        return storage.stamp(path) if not storage.is_remote(path) or storage.exists(path) else []
    except (FileNotFoundError, NotADirectoryError):
        return []


def _values_of(paths: Sequence[str], method: str) -> list[Any]:
    if method in FORMATS and method not in _RECORDS:
        # A source's id is made of the same samples.
        return fingerprints.sampled(paths, getattr(reader_of(method), "checksum", None))
    return fingerprints.each_remembered(paths, method, lambda path: _value_of(path, method))


def _value_of(path: str, method: str) -> Any:
    """Tables hold it, so what it returns must never change."""
    if method == "version":
        return storage.stamp(path)[1]
    if method == "whole":
        return fingerprints.of_whole_file(path)
    if method in _RECORDS:
        return digests.of_shards([path], method)[0]
    return fingerprints.of_file(path, getattr(reader_of(method), "checksum", None))


def _is_replaced(path: str) -> bool:
    """Whether a file with a like name lies in its place, as after a write with other shards."""
    folder, name = os.path.split(path)
    return re.sub(r"\d+", "", name) in {re.sub(r"\d+", "", n) for n in storage.names_in(folder)}
