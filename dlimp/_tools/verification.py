"""Reads every episode of a dataset, and yields each fault with its place."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import loky
import numpy as np

from dlimp._base.episodes import Column, Episode
from dlimp._base.keys import is_selected
from dlimp._base.limits import MAX_PIXELS
from dlimp._base.notices import warn_once
from dlimp._base.schema import Encoding
from dlimp._base.sources import EpisodeSource, Handle
from dlimp._base.wording import counted
from dlimp._formats.opening import StoredDataset, end_to_end
from dlimp._formats.records.spans import episode_count
from dlimp._formats.registry import RLDS, TFRECORD, reader_of
from dlimp._formats.source import EpisodeError
from dlimp._media import decoding, images
from dlimp._tools import stored_images
from dlimp._tools.inventory import Fault, Inventory
from dlimp._tools.reading import first_string, split_names, with_progress
from dlimp._tools.suspects import Place, Suspects, thumbnail
from dlimp._write.tags import Tagger

# Bounds the memory that decoded video takes.
_IMAGES_AT_ONCE = 16
_NUMBERS_SHOWN = 5
_BLANK, _CUT_SHORT = "is blank throughout", "is never true, as if cut short,"


class Verification:
    """`faults` does the work. `checked` then holds how many episodes, frames and images it read,
    and `suspects` has seen every episode that has no fault.
    """

    def __init__(self, stored: StoredDataset, allow_nan: Sequence[str] = ()) -> None:
        self._stored, self._allow_nan = stored, allow_nan
        self._encodings: dict[str, Encoding | None] = {}
        # For each thing that is odd but no fault, the episodes of the split that have it.
        self._oddities: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
        self.checked = collections.Counter(episode=0, frame=0, image=0)
        self.suspects = Suspects()
        # Those of the episode that is being read, by camera.
        self._thumbnails: dict[str, list[np.ndarray | None]] = {}
        self._handles: dict[Place, tuple[str, Handle]] = {}
        self._tagger = Tagger(self._handles)
        self._numbering = functools.cache(functools.partial(_numbering, stored))

    def place(self, split: str, number: int) -> Place:
        """Where an episode of a slice or a union lies in its own whole split."""
        return (split, number) if split in self._stored.splits else self._numbering(split)(number)

    def tag(self, place: Place) -> str:
        """How the episode's line in a list ends. That of a lost shard has only its number."""
        return f" {self._tagger.tag(place)}" if place in self._handles else ""

    def faults(self, split: str | None) -> Iterator[Fault]:
        with ThreadPoolExecutor(loky.cpu_count()) as self._decoders:
            for name in split_names(self._stored, split):
                self._encodings = {}
                if self._stored.format in (RLDS, TFRECORD):
                    yield from self._in_records(Inventory(self._stored, name), name)
                else:
                    yield from self._in_source(
                        self._stored.source(name, defers_missing=True), name, collections.Counter()
                    )
                self._warn_of_oddities(name)

    def _warn_of_oddities(self, split: str) -> None:
        for (key, oddity), episodes in sorted(self._oddities.items()):
            # Empty strings are a missing camera only if other episodes show that it is one.
            if oddity != _BLANK or self._encodings[key]:
                where = f"{counted(len(episodes), 'episode')} of {split}: {_listed(episodes)}"
                warn_once(f"Key {key!r} {oddity} in {where}.")
        self._oddities.clear()

    def _in_source(
        self, source: EpisodeSource, split: str, frames_by_file: collections.Counter[str]
    ) -> Iterator[Fault]:
        for index in with_progress(range(len(source)), split, len(source)):
            handle = source.locate(index)
            # A record keeps the number that it was written with, even after a missing shard.
            number = getattr(handle.details, "episode", index)
            self._thumbnails = {}
            self._handles[self.place(split, number)] = self._stored.format, handle
            try:
                episode = source.read(index, lazy=True)
                length, problems = episode.length, list(self._in_episode(source, episode, number))
            except EpisodeError as error:
                length, problems = 0, [error.cause]
            if not problems:
                self.suspects.add(self.place(split, number), episode, self._thumbnails)
            self.checked.update(episode=1, frame=length)
            frames_by_file[handle.path] += length
            for problem in problems:
                yield Fault(handle.path, problem, split, range(number, number + 1), handle.part)

    def _in_records(self, inventory: Inventory, split: str) -> Iterator[Fault]:
        frames_by_file: collections.Counter[str] = collections.Counter()
        faulty_files = set()
        for fault in itertools.chain(
            inventory.faults, self._in_source(inventory.source, split, frames_by_file)
        ):
            faulty_files.add(fault.path)
            yield fault
        for span in inventory.present:
            shard, frames = inventory.listed.get(span.path), frames_by_file[span.path]
            is_whole = episode_count([span]) == span.records_in_file
            if shard and is_whole and span.path not in faulty_files and frames != shard.frames:
                held = f"the file holds {counted(frames, 'frame')}"
                yield Fault(span.path, f"{held}, but its manifest counts {shard.frames:,}.")

    def _in_episode(self, source: EpisodeSource, episode: Episode, number: int) -> Iterator[str]:
        for column in sorted(episode.columns, key=lambda column: column.key):
            has_steps = not column.is_ragged and len(column.rows) == episode.length
            for problem, rows in self._in_column(source, column, number, has_steps).items():
                steps = f" at step {_listed(sorted(set(rows)))}" if has_steps else ""
                yield f"key {column.key!r} {problem}{steps}."
        if self._stored.format == RLDS and episode.length:
            yield from self._in_flags(episode, number)

    def _in_flags(self, episode: Episode, number: int) -> Iterator[str]:
        columns = {column.key: column.rows for column in episode.columns}
        for key, step in (("is_first", 0), ("is_last", episode.length - 1)):
            values = columns.get(key)
            if values is None or values.dtype == object or values.size != episode.length:
                continue
            marked = np.flatnonzero(values).tolist()
            # Public datasets have such episodes.
            if key == "is_last" and not marked:
                self._oddities[key, _CUT_SHORT].append(number)
            elif marked != [step]:
                found = f"true at step {_listed(marked)}" if marked else "never true"
                yield (
                    f"key {key!r} is {found}, but must be true at step {step} alone. "
                    "`dlimp convert rlds --format rlds` sets it anew."
                )

    def _in_column(
        self, source: EpisodeSource, column: Column, episode: int, has_steps: bool
    ) -> dict[str, list[int]]:
        """The rows that have each problem."""
        key, values = column.key, column.rows
        if values.dtype != object:
            axis = -1 if images.holds_images(column) else images.colour_axis(values, key)
            if has_steps and values.ndim == 4 and axis:
                pixels = np.moveaxis(values, axis, -1)
                self._keep_thumbnails(key, [thumbnail(key, image) for image in pixels])
            rows = self._not_finite(key, values)
            return {"has NaN or infinity": rows} if rows else {}
        encoding = self._encodings[key] = (
            self._encodings.get(key)
            or column.encoding
            or stored_images.find_encoding(values, key)
            or stored_images.find_encoding(first_string(source, values), key)
        )
        # An empty string stands for a missing camera.
        strings = list(dict.fromkeys(filter(None, values.flat)))
        if strings and encoding is None:
            return {}

        thumbnails: dict[bytes, np.ndarray | None] = {}

        def check(start: int) -> list[str | None]:
            block, problems = strings[start : start + _IMAGES_AT_ONCE], list[str | None]()
            for string, stored in zip(block, source.fetch(block), strict=True):
                image = stored_images.pixels(stored, key, encoding) if stored and encoding else None
                thumbnails[string] = None if image is None else thumbnail(key, image)
                problems.append(self._in_image(key, stored, image, encoding) if stored else _BLANK)
            return problems

        found = self._decoders.map(check, range(0, len(strings), _IMAGES_AT_ONCE))
        by_string = dict(zip(strings, itertools.chain.from_iterable(found), strict=True))
        for view in np.ndindex(values.shape[1:]) if has_steps else ():
            frames = values[(slice(None), *view)]
            self._keep_thumbnails(f"{key}{list(view) or ''}", list(map(thumbnails.get, frames)))
        if values.size and all(problem == _BLANK for problem in by_string.values()):
            self._oddities[key, _BLANK].append(episode)
        problems = collections.defaultdict(list)
        for index, string in np.ndenumerate(values):
            self.checked["image"] += bool(string)
            if (problem := by_string.get(string)) and problem != _BLANK:
                problems[problem].append(index[0])
        return problems

    def _keep_thumbnails(self, camera: str, thumbnails: list[np.ndarray | None]) -> None:
        if any(one is not None for one in thumbnails):
            self._thumbnails[camera] = thumbnails

    def _in_image(
        self, key: str, string: bytes, image: np.ndarray | None, encoding: Any
    ) -> str | None:
        """Its problem, or `_BLANK` if it is all of one colour."""
        if image is None and stored_images.is_too_large(string):
            return f"has an image over the limit of {MAX_PIXELS:,} pixels"
        if image is None and decoding.sniff([string], key):
            return "has an image of another dtype or other channels than the rest"
        if image is None:
            return "has an image that does not decode"
        height, width = image.shape[:2]
        if encoding.height not in (None, height) or encoding.width not in (None, width):
            declared = f"{encoding.height}x{encoding.width}"
            return f"is declared as {declared} but has an image of {height}x{width}"
        if self._not_finite(key, image):
            return "has NaN or infinity"
        # The first row rules out nearly every real picture at little cost.
        return _BLANK if (image[0] == image[0, 0]).all() and (image == image[0]).all() else None

    def _not_finite(self, key: str, values: np.ndarray) -> list[int]:
        if values.dtype.kind in "biu" or is_selected(key, self._allow_nan):
            return []
        return np.flatnonzero(~np.isfinite(values).all(tuple(range(1, values.ndim)))).tolist()


def _numbering(stored: StoredDataset, split: str) -> Callable[[int], Place]:
    if stored.format == RLDS:
        handles_of = functools.partial(reader_of(RLDS).handles_of, stored.path)
        handles = handles_of(split)
        starts = {s.path: (n, s.traj_index) for n in stored.splits for s in handles_of(n).spans}

        def in_shard(number: int) -> Place:
            name, start = starts[handles[number].path]
            return name, start + handles[number].details.number

        return in_shard
    if stored.format == TFRECORD:
        # These are never sliced, and the episodes of a lost file still count.
        spans = {name: Inventory(stored, name).present for name in stored.splits}
        counts = {n: sum(max(s.stop, s.records_in_file) for s in spans[n]) for n in spans}
        splits = end_to_end(counts)
        numbers: Sequence[int] = range(sum(counts.values()))
    else:
        source = stored.source(split, defers_missing=True)
        splits, numbers = dict(source.splits), source.numbers
    places = {one: (name, place) for name in splits for place, one in enumerate(splits[name])}

    def in_split(number: int) -> Place:
        return places[numbers[number]]

    return in_split


def _listed(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - _NUMBERS_SHOWN:,} more" if len(numbers) > _NUMBERS_SHOWN else ""
    return f"{', '.join(map(str, numbers[:_NUMBERS_SHOWN]))}{more}"
