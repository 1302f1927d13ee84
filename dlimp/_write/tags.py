"""Tags name the episodes of a list by what they hold, since their numbers shift as others come.

Lists store them, so what they are made of must never change.
"""

import collections
import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

from dlimp._base import faults, notices, storage
from dlimp._base.episode_lists import Line, Tag
from dlimp._base.notices import warn_once
from dlimp._base.sources import Handle
from dlimp._formats import fingerprints
from dlimp._formats.finding import files_of
from dlimp._formats.registry import reader_of
from dlimp._write import identity

_Name = TypeVar("_Name")


def contents_of(format: str, handle: Handle) -> str:
    """It decodes no video, depends on no flag, and is also there for a damaged episode."""
    reader = reader_of(format)

    def of_values() -> Any:
        with contextlib.ExitStack() as opened:
            return identity.of_values(reader.read(handle, opened)) if handle.part else None

    def of_files(checksum: fingerprints.Checksum) -> Any:
        found = [fingerprints.of_file(path, checksum) for path in files_of([handle.path])]
        return found and [found, handle.part]

    ways = (of_values, lambda: of_files(getattr(reader, "checksum", None)), lambda: of_files(None))
    for way in ways:
        try:
            with notices.collecting():
                if found := way():
                    return storage.digest_of(found)[:12]
        except Exception as error:
            if not faults.is_damage(error):
                raise
    return _place_of(handle)


def _place_of(handle: Handle) -> str:
    return storage.digest_of([storage.resolved(handle.path), handle.part])[:12]


class Tagger(Generic[_Name]):
    """For some episodes, each under a name of the caller's, with its format and its handle."""

    def __init__(self, episodes: Mapping[_Name, tuple[str, Handle]]) -> None:
        self._episodes = episodes
        self.contents = functools.cache(lambda name: contents_of(*episodes[name]))

    def tag(self, name: _Name) -> Tag:
        is_twin = len(self._by_contents[self.contents(name)]) > 1
        return Tag(self.contents(name), _place_of(self._episodes[name][1]), is_twin)

    def find(self, line: Line) -> _Name | None:
        """The episode that the line was written for. Only if it has moved are the others read."""
        assert line.tag
        there = self._by_place.get(line.tag.place, [])
        if still := [name for name in there if self.contents(name) == line.tag.contents]:
            return still[0]
        alike = self._by_contents.get(line.tag.contents, [])
        if len(alike) == 1 and not line.tag.is_twin:
            return alike[0]
        if alike or there:
            problem = "moved, and cannot be told from a copy of it" if alike else "changed or gone"
            raise ValueError(
                f"{line.where}: that episode has {problem}. Make the list again, or delete the "
                "line, or to go by its number, delete its text from the @."
            )
        warn_once(
            f"{line.where} names an episode that is not among these, and so does nothing.",
            topic=f"absent {line.where.rpartition(',')[0]}",
        )
        return None

    @functools.cached_property
    def _by_place(self) -> dict[str, list[_Name]]:
        return _grouped((_place_of(one[1]), name) for name, one in self._episodes.items())

    @functools.cached_property
    def _by_contents(self) -> dict[str, list[_Name]]:
        return _grouped((self.contents(name), name) for name in self._episodes)


def _grouped(pairs: Iterable[tuple[str, _Name]]) -> dict[str, list[_Name]]:
    groups = collections.defaultdict(list)
    for digest, name in pairs:
        groups[digest].append(name)
    return dict(groups)
