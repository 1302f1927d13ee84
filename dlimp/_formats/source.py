"""The `EpisodeSource` of every format, built on that format's `find` and `read`."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dlimp._base import episodes, references, storage
from dlimp._base.buckets import BucketError
from dlimp._base.episodes import Column, Episode
from dlimp._base.keys import METADATA, RESERVED, Key, is_selected, joined, select
from dlimp._base.schema import Fields, Schema
from dlimp._base.sources import Deferred, Frames, Handle, Options, Splits
from dlimp._formats import fingerprints
from dlimp._formats.arrays import TimeAxis
from dlimp._formats.finding import files_of, warn_of_joined_splits
from dlimp._formats.registry import FORMATS, TFRECORD, reader_of
from dlimp._media import images

# How many episodes are tried for the schema, if the first are damaged or lack a camera.
_SAMPLED = 20
# Turns a value that a format gave into one to keep, by reading it or not.
Load = Callable[[Key, Any], Any]
_fetching = threading.Semaphore(storage.FRAMES_AT_ONCE)


class EpisodeError(ValueError):
    def __init__(self, index: int, handle: Handle, cause: str) -> None:
        super().__init__(index, handle, cause)
        self.cause = cause

    def __str__(self) -> str:
        index, handle, cause = self.args
        place = f"{handle.part} of {handle.path}" if handle.part else handle.path
        return f"Episode {index} ({place}) cannot be read: {cause}"


@dataclass(frozen=True, eq=False)
class Source:
    format: str
    root: str
    options: Options
    # References count among all of `handles`. `numbers` are those of them that this source has.
    handles: Sequence[Handle]
    numbers: Sequence[int]
    # How many of `handles` each split has, if they are those of all splits.
    counts: Mapping[str, int] = field(default_factory=dict)

    @staticmethod
    def open(format: str, root: str, options: Options) -> "Source":
        """All the episodes of a format other than RLDS and TFRecords."""
        splits = find(format, root, options)
        handles = [handle for found in splits.values() for handle in found]
        if not handles:
            raise ValueError(f"{root} has no episodes.")
        counts = {name: len(found) for name, found in splits.items()}
        return Source(format, root, options, handles, range(len(handles)), counts)

    def __len__(self) -> int:
        return len(self.numbers)

    def locate(self, index: int) -> Handle:
        return self.handles[self.numbers[index]]

    @functools.cached_property
    def files(self) -> list[str]:
        """Those that are there. A handle may name a folder of them."""
        paths = getattr(self.handles, "paths", None)
        if paths is not None:
            return list(paths)
        return files_of(dict.fromkeys(path for h in self.handles for path in (h.path, *h.files)))

    @functools.cached_property
    def id(self) -> str:
        """Tells this data from any other. A copy has the same."""
        return self.current_id()

    def current_id(self) -> str:
        checksum = getattr(reader_of(self.format), "checksum", None)
        return fingerprints.of_files(self.files, self.settings, checksum)

    @property
    def settings(self) -> list[Any]:
        """What its id covers besides the files."""
        return [self.format, len(self.handles), *self.options.alignment().values()]

    @functools.cached_property
    def about(self) -> Schema:
        """What the format says without an episode being read. For most that is not the fields."""
        describe = getattr(reader_of(self.format), "describe", None)
        return describe(self.root, self.handles) if describe else Schema()

    @functools.cached_property
    def schema(self) -> Schema:
        if self.holds_records:
            return self.about
        fields = self._sample_fields()
        names = {key: names for key, names in self.about.names.items() if key in fields}
        return replace(self.about, fields=fields, names=names)

    def read(self, index: int, keys: Sequence[str] | None = None, lazy: bool = False) -> Episode:
        """Images are strings. Raises `EpisodeError` for one that is damaged or unlike the rest."""

        def strings(key: Key, frames: Frames) -> list[bytes]:
            if not lazy:
                return list(map(images.lossless, frames))
            place = (self.id, self.numbers[index], references.camera_number(key))
            positions = frames.positions()
            checksums: Sequence[Any] = frames.checksums(positions) or [None] * len(positions)
            return [
                references.Frame(*place, position, step, checksum).to_string()
                for step, (position, checksum) in enumerate(zip(positions, checksums, strict=True))
            ]

        if self.holds_records:
            return self._read(index, keys, strings)
        episode = self._read(index, keys, strings)
        fields = {k: f for k, f in self.schema.fields.items() if is_selected(k, keys or ["*"])}
        with self._blaming(index):
            _require_fitting(episode, fields)
        return replace(
            episode, columns=[replace(c, encoding=fields[c.key].encoding) for c in episode.columns]
        )

    def fetch(self, strings: Iterable[bytes]) -> list[bytes]:
        strings = list(strings)
        parsed = {string: references.parse(string) for string in dict.fromkeys(strings)}
        wanted: dict[tuple[int, int], list[references.Frame]] = collections.defaultdict(list)
        for found in parsed.values():
            if isinstance(found, references.Frame) and found.target == self.id:
                wanted[found.episode, found.camera].append(found)
        turn = _fetching if storage.is_bucket(self.root) else contextlib.nullcontext()

        def of_camera(place: tuple[int, int]) -> dict[Any, bytes]:
            (number, camera), handle = place, self.handles[place[0]]
            with turn, blaming(number, handle), contextlib.ExitStack() as opened:
                values = reader_of(self.format).read(handle, opened)
                frames = next((v for k, v in values if references.camera_number(k) == camera), None)
                if not isinstance(frames, Frames):
                    raise ValueError("It has lost a camera since it was loaded. Restore its files.")
                return _fetched(frames, sorted(wanted[place], key=lambda frame: frame.position))

        parts = storage.each(of_camera, list(wanted), self.root)
        fetched = {frame: image for part in parts for frame, image in part.items()}
        return [fetched.get(parsed[string], string) for string in strings]

    @property
    def holds_records(self) -> bool:
        """Their parser declares the fields, and checks each record against them."""
        return hasattr(self.handles, "paths")

    def _blaming(self, index: int) -> contextlib.AbstractContextManager[None]:
        return blaming(index, self.locate(index))

    def _read(
        self,
        index: int,
        keys: Sequence[str] | None,
        strings: Callable[[Key, Frames], list[bytes]],
        seen: list[str] | None = None,
    ) -> Episode:
        def load(key: Key, value: Any) -> Any:
            return strings(key, value) if isinstance(value, Frames) else loaded(value)

        with self._blaming(index):
            episode = assemble(self.format, self.locate(index), self.options, load, keys, seen)
            if self.holds_records:
                return episode
            episodes.require_distinct(column.path for column in episode.columns)
            return replace(episode, columns=list(map(_as_tensors_take_it, episode.columns)))

    def _sample_fields(self) -> Fields:
        def first_of(key: Key, frames: Frames) -> list[bytes]:
            positions = frames.positions()
            first = next(filter(None, map(images.lossless, frames.read(positions))), b"")
            return [first] * len(positions)

        fields: Fields = {}
        errors, seen = [], list[str]()
        for index in range(min(len(self), _SAMPLED)):
            blank = [key for key, one in fields.items() if one.kind == "blank"]
            if seen and not blank:
                break
            try:
                episode = self._read(index, blank or None, first_of, keys := list[str]())
                with self._blaming(index):
                    fields |= {column.key: images.describe(column) for column in episode.columns}
                seen += keys
            except EpisodeError as error:
                errors.append(error)
        if not seen:
            raise errors[0]
        if self.options.keys is not None:
            select([*dict.fromkeys(seen), *RESERVED], self.options.keys)
        return dict(sorted(fields.items()))


def find(format: str, root: str, options: Options) -> Splits:
    splits: Splits = reader_of(format).find(root, options)
    if FORMATS[format].suffixes and format != TFRECORD:
        warn_of_joined_splits(root, splits.get("train", ()))
    return splits


def assemble(
    format: str,
    handle: Handle,
    options: Options,
    load: Load,
    keys: Sequence[str] | None = None,
    seen: list[str] | None = None,
) -> Episode:
    """One episode, with `load` called only for the wanted keys. All keys are added to `seen`."""
    known = FORMATS[format]
    with contextlib.ExitStack() as opened:
        given = {}
        for key, value in reader_of(format).read(handle, opened):
            if key[0] not in RESERVED and not is_selected(key, options.drop):
                is_moved = is_selected(key, options.metadata) and key[0] != METADATA
                place = (METADATA, *key) if is_moved else key
                if place in given:
                    episodes.require_distinct([place, place])
                given[place] = key, value
        values = {place: value for place, (_, value) in given.items()}
        is_uneven = known.is_loose or known.may_end_on_observation
        axis = TimeAxis(values, known.is_loose, options.last_action) if is_uneven else None

        def leaves() -> Iterator[tuple[Key, Any]]:
            for place, (key, value) in given.items():
                path = axis.place(place) if axis else place
                if seen is not None:
                    seen.append(joined(path))
                if is_selected(path, options.keys or ["*"]) and is_selected(path, keys or ["*"]):
                    value = load(key, value)
                    yield path, axis.fit(place, value) if axis else value

        return episodes.from_leaves(leaves(), lambda: axis.length if axis else _count_steps(values))


def loaded(value: Any) -> Any:
    return value.load() if isinstance(value, Deferred) else value


def _fetched(frames: Frames, chosen: Sequence[references.Frame]) -> dict[Any, bytes]:
    fetched, frame = {}, chosen[0]
    try:
        for frame in chosen:
            if frame.checksum is not None and frames.checksums([frame.position]) != [
                frame.checksum
            ]:
                raise ValueError(
                    f"{frames.path} has changed since it was indexed. Restore the file, or load "
                    "the dataset and build any table again."
                )
        read = frames.read([frame.position for frame in chosen])
        for frame in chosen:
            fetched[frame] = images.lossless(next(read))
    except ValueError as error:
        raise error if frame.step is None else ValueError(f"Frame {frame.step}: {error}") from None
    return fetched


def _count_steps(values: dict[Key, Any]) -> int:
    """From any key with a time axis, and from a camera only if there is no other."""
    for key, value in sorted(values.items(), key=lambda item: isinstance(item[1], Frames)):
        if isinstance(value, Frames):
            return len(value.positions())
        value = loaded(value)
        column = value if isinstance(value, Column) else episodes.as_column(key, value)
        if not (column.is_constant or column.is_ragged):
            return len(column.rows)
    raise ValueError("It has no steps. At least one key needs an array with a time axis.")


def _as_tensors_take_it(column: Column) -> Column:
    rows = column.rows
    if rows.dtype.kind not in "biufO":
        raise ValueError(f"Key {column.key!r} is {rows.dtype}. Leave it out with keys=.")
    if not images.holds_images(column) or all(isinstance(row, bytes) for row in rows):
        return column
    return replace(column, rows=np.fromiter(map(images.lossless, rows), object, len(rows)))


def _require_fitting(episode: Episode, fields: Fields) -> None:
    found = {column.key: column.describe() for column in episode.columns}
    for key in sorted({*found, *fields}):
        ours, first = found.get(key), fields.get(key)
        if not (ours and first and (ours.dtype, ours.shape) == (first.dtype, first.shape)):
            here = "missing" if not ours else ours if first else "present"
            there = "missing" if not first else first if ours else "present"
            raise ValueError(
                f"Key {key!r} is {here}, but {there} in the first episode. Episodes need the same "
                "keys, dtypes and shapes. Leave it out with keys=, or that episode with episodes=."
            )


@contextlib.contextmanager
def blaming(index: int, handle: Handle) -> Iterator[None]:
    """Each format's libraries meet a damaged file with errors of their own types."""
    try:
        yield
    except (BucketError, EpisodeError, ImportError, MemoryError, Warning):
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, OSError | ValueError) else repr(error)
        raise EpisodeError(index, handle, cause + fingerprints.download_advice(handle)) from error
