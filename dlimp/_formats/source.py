"""The `EpisodeSource` of every format, built on that format's `find` and `read`."""

import collections
import contextlib
import functools
import hashlib
import itertools
import json
import operator
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from dlimp._base import buckets, episodes, faults, notices, references, storage
from dlimp._base.corrections import Corrections, Turn
from dlimp._base.episodes import Column, Episode
from dlimp._base.keys import (
    FRAME_INDEX,
    METADATA,
    RECORDED_INDEX,
    RESERVED,
    Key,
    is_selected,
    joined,
    select,
)
from dlimp._base.names import TRAIN
from dlimp._base.schema import Fields, Schema
from dlimp._base.sources import Deferred, Frames, Handle, Options, Splits
from dlimp._formats import fingerprints
from dlimp._formats.arrays import TimeAxis
from dlimp._formats.changes import Watch
from dlimp._formats.finding import files_of, splits_by_path, stamps_under
from dlimp._formats.registry import FORMATS, IN_PLACE, RLDS, TFRECORD, reader_of
from dlimp._media import images
from dlimp._media.frame_edits import FrameEditor, require_effects

# How many episodes are tried for the schema, if the first are damaged or lack a camera.
_SAMPLED = 20
# Turns a value that a format gave into one to keep, by reading it or not.
Load = Callable[[Key, Any], Any]
Use = Callable[[bytes, Any], bytes]
# By root, how many episodes this process has read. A writer learns from it what a generator reads.
READS: collections.Counter[str] = collections.Counter()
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
    # The numbers of each split's episodes, if `handles` are those of all splits.
    splits: Mapping[str, Sequence[int]] = field(default_factory=dict)
    # None for records, each of which is whole and has a checksum.
    watch: Watch | None = None

    @staticmethod
    def open(format: str, root: str, options: Options) -> "Source":
        """All the episodes of a format other than RLDS and TFRecords."""
        reader, stamps = reader_of(format), dict[str, Any]()
        if hasattr(reader, "packed"):
            stamps = stamps_under(root)
            handles, splits, paths = _remembered(format, root, options, stamps)
        else:
            handles, splits = _listed(format, root, options)
            paths = _paths_of(handles)
        if not handles:
            raise ValueError(f"{root} has no episodes.")
        return Source(
            format, root, options, handles, range(len(handles)), splits, Watch(paths, stamps)
        )

    def __len__(self) -> int:
        return len(self.numbers)

    def locate(self, index: int) -> Handle:
        return self.handles[self.numbers[index]]

    def stated_length(self, index: int) -> int | None:
        """Only some formats tell it before the episode is read."""
        length_of = getattr(reader_of(self.format), "length_of", None)
        return length_of and length_of(self.locate(index))

    def paths_of(self, indices: Iterable[int]) -> list[str]:
        """The files and folders that these episodes are read from. Some may be missing."""
        if self.watch and indices == range(len(self.handles)) == range(len({*self.numbers})):
            return self.watch.paths
        return _paths_of(map(self.locate, indices))

    @functools.cached_property
    def files(self) -> list[str]:
        """Those that are there. A handle may name a folder of them."""
        paths = getattr(self.handles, "paths", None)
        if paths is not None:
            return list(paths)
        return self.watch.files if self.watch else files_of(_paths_of(self.handles))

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
        corrections = filter(None, [self.options.corrections.to_json()])
        return [self.format, len(self.handles), *self.options.alignment().values(), *corrections]

    @functools.cached_property
    def about(self) -> Schema:
        """What the format says without an episode being read. For most that is not the fields."""
        describe = getattr(reader_of(self.format), "describe", None)
        return describe(self.root, self.handles) if describe else Schema()

    @functools.cached_property
    def schema(self) -> Schema:
        if self.holds_records:
            return self.about
        fields = self._sampled[0]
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

        READS[self.root] += 1
        if self.holds_records:
            return self._read(index, keys, strings)
        with self._watching(self.paths_of([index])):
            episode = self._read(index, keys, strings)
        fields = {k: f for k, f in self.schema.fields.items() if is_selected(k, keys or ["*"])}
        with self._blaming(index):
            _require_fitting(episode, fields)
        return replace(
            episode, columns=[replace(c, encoding=fields[c.key].encoding) for c in episode.columns]
        )

    def read_many(self, indices: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """Each with its `EpisodeError`, or with what `read` gives it with `lazy`.

        A camera's rows may be `references.VIDEO`.
        """
        handles = list(map(self.locate, indices))
        plain = getattr(reader_of(self.format), "plain", None)
        found: Sequence[Any] = [None] * len(handles)
        if plain and not self.options.corrections.to_json():
            with self._watching(_paths_of(handles)):
                found = plain(handles, self.schema.fields)
        for index, values in zip(indices, found, strict=True):
            try:
                episode = self._of_plain(index, *values) if values else self.read(index, lazy=True)
                yield index, episode
            except EpisodeError as error:
                yield index, error

    @functools.cached_property
    def shared(self) -> dict[str, list[Any]]:
        """For each file that all episodes depend on, the entries that they take from it.

        An append only adds entries. It is empty if the format cannot tell.
        """
        with contextlib.suppress(ValueError):
            return dict(getattr(reader_of(self.format), "shared", lambda _: {})(self.root))
        return {}

    def signature(self, indices: Sequence[int]) -> str:
        """Covers all that these episodes are read from, apart from `shared`. `""` if unknown."""
        if not (self.watch and self.shared):
            return ""
        handles = list(map(self.locate, indices))
        paths = [path for path in _paths_of(handles) if path not in self.shared]
        with self._watching(paths):
            stamps = self.watch.stamps(paths)
        if not all(stamp and storage.is_settled(stamp) for stamp in stamps):
            return ""
        places = [(index, self.numbers[index]) for index in indices]
        settings = repr([self.schema.fields, readers_version(), stamps, places]).encode()
        return hashlib.sha256(settings + pickle.dumps(handles)).hexdigest()[:16]

    def _of_plain(self, index: int, length: int, values: Mapping[str, Any]) -> Episode:
        """A camera's values are the positions of its frames, and their checksums."""
        columns = []
        for key, one in self.schema.fields.items():
            if isinstance(rows := values[key], tuple):
                place = (self.id, self.numbers[index], references.camera_number(one.path))
                rows = references.of_video(*place, *rows)
            columns.append(Column(one.path, rows, one.path[0] == METADATA, encoding=one.encoding))
        return Episode(columns, length)

    def by_key(self, indices: Iterable[int], keys: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Some keys of these episodes, and `_traj_index`, each with a row for every step."""
        for index in indices:
            episode = self.read(index, keys)
            rows = {c.key: c.rows for c in episode.columns} | {"_traj_index": np.array([index])}
            yield {k: np.broadcast_to(v, (episode.length, *v.shape[1:])) for k, v in rows.items()}

    def fetch(self, strings: Iterable[bytes], use: Use | None = None) -> list[bytes]:
        """`use` gets each reference and its frame, once that is read, and gives the result."""
        strings = list(strings)
        parsed = {string: references.parse(string) for string in dict.fromkeys(strings)}
        wanted: dict[tuple[int, int], list[references.Frame]] = collections.defaultdict(list)
        for found in parsed.values():
            if isinstance(found, references.Frame) and found.target == self.id:
                wanted[found.episode, found.camera].append(found)
        for chosen in wanted.values():
            chosen.sort(key=lambda frame: frame.position)

        def of_camera(place: tuple[int, int]) -> dict[Any, bytes]:
            handle, chosen = self.handles[place[0]], wanted[place]
            # A frame with a checksum shows by itself whether it has changed.
            watching = self._watching([handle.path] if chosen[0].checksum is None else [])
            with watching, blaming(place[0], handle), contextlib.ExitStack() as opened:
                return _fetched(self._camera(handle, place[1], opened), chosen, use)

        def in_turn(place: tuple[int, int]) -> dict[Any, bytes]:
            with _fetching:
                return of_camera(place)

        if not storage.is_bucket(self.root):
            parts = list(map(of_camera, wanted))
        elif buckets.serves(self.root) and (ranges := self._ranges(wanted)):
            # A thread for each request would make decoding take half as long again.
            with buckets.fetching_ahead(ranges):
                parts = list(map(of_camera, wanted))
        else:
            parts = storage.each(in_turn, list(wanted), self.root)
        fetched = {frame: image for part in parts for frame, image in part.items()}
        return [fetched.get(parsed[string], string) for string in strings]

    def _camera(self, handle: Handle, number: int, opened: contextlib.ExitStack) -> Any:
        for key, value in reader_of(self.format).read(handle, opened):
            if references.camera_number(key) == number and isinstance(value, Frames):
                return corrected(key, value, self.options.corrections)[0]
        raise ValueError("It has lost a camera since it was loaded. Restore its files.")

    def _ranges(self, wanted: Mapping[tuple[int, int], list[references.Frame]]) -> list[Any]:
        """Those of all these frames, or none. Any fault is left for their reading to report."""
        found: list[Any] = []
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as opened:
            for (number, camera), chosen in wanted.items():
                frames = chosen[0].checksum is not None and self._camera(
                    self.handles[number], camera, opened
                )
                if not (own := frames and frames.ranges([frame.position for frame in chosen])):
                    return []
                found += own
            return found
        return []

    @property
    def holds_records(self) -> bool:
        """Their parser declares the fields, and checks each record against them."""
        return hasattr(self.handles, "paths")

    @contextlib.contextmanager
    def _watching(self, paths: Sequence[str]) -> Iterator[None]:
        """Raises unless the files are the same after a read, even in place of that read's error."""
        # Before it too, so that nothing is taken from what a reader has kept of other bytes.
        if self.watch and self.watch.require_unchanged(paths):
            getattr(reader_of(self.format), "forget", lambda: None)()
        try:
            yield
        finally:
            if self.watch:
                self.watch.require_unchanged(paths)

    def _blaming(self, index: int) -> contextlib.AbstractContextManager[None]:
        return blaming(index, self.locate(index))

    def _read(
        self,
        index: int,
        keys: Sequence[str] | None,
        strings: Callable[[Key, Frames], list[bytes]],
        seen: list[str] | None = None,
        editors: dict[Key, FrameEditor] | None = None,
    ) -> Episode:
        editors = {} if editors is None else editors

        def load(key: Key, value: Any) -> Any:
            if self.holds_records:
                return loaded(value)
            value, editors[key] = corrected(key, loaded(value), self.options.corrections)
            return strings(key, value) if isinstance(value, Frames) else value

        with self._blaming(index), notices.collecting() as said:
            episode = assemble(self.format, self.locate(index), self.options, load, keys, seen)
            if not self.holds_records:
                episodes.require_distinct(column.path for column in episode.columns)
                turns = [editor.turn for editor in editors.values() if editor.has_frames]
                columns = set_upright(self.format, episode.columns, turns, said)
                episode = replace(episode, columns=list(map(_as_tensors_take_it, columns)))
        for message in said:
            notices.notice(message)
        return episode

    @property
    def sample(self) -> list[Column]:
        """Those that gave the schema. Each camera repeats its first image."""
        return list(self._sampled[1].values())

    @functools.cached_property
    def _sampled(self) -> tuple[Fields, dict[str, Column]]:
        fields: Fields = {}
        columns: dict[str, Column] = {}
        errors, seen, editors = [], list[str](), dict[Key, FrameEditor]()
        # A download may have left out the first episodes.
        whole = (n for n in range(len(self)) if all(map(storage.exists, self.paths_of([n]))))
        for index in range(next(whole, 0), len(self))[:_SAMPLED]:
            blank = [key for key, one in fields.items() if one.kind == "blank"]
            if seen and not blank:
                break
            try:
                episode = self._read(index, blank or None, _first_of, keys := list[str](), editors)
                with self._blaming(index):
                    fields |= {column.key: images.describe(column) for column in episode.columns}
                columns |= {c.key: replace(c, rows=c.rows[:1]) for c in episode.columns}
                seen += keys
            except EpisodeError as error:
                errors.append(error)
        if not seen:
            raise errors[0]
        if self.options.keys is not None:
            select([*dict.fromkeys(seen), *RESERVED], self.options.keys)
        corrections = self.options.corrections
        require_matches(corrections, [*editors])
        require_effects(corrections, editors)
        for key, editor in editors.items():
            if editor.turn and editor.has_frames and (one := fields.get(joined(key))):
                encoding = one.encoding and replace(one.encoding, turn=editor.turn)
                fields[joined(key)] = replace(one, encoding=encoding)
        return dict(sorted(fields.items())), columns


def find(format: str, root: str, options: Options) -> Splits:
    """The episodes of each split."""
    if format in (RLDS, TFRECORD):
        return dict(reader_of(format).find(root, options))
    handles, splits = _listed(format, root, options)
    return {name: [handles[number] for number in numbers] for name, numbers in splits.items()}


def _paths_of(handles: Iterable[Handle]) -> list[str]:
    return list(dict.fromkeys(path for handle in handles for path in (handle.path, *handle.files)))


class _Packed(Sequence[Handle]):
    """Handles that are made only when they are asked for, since there may be a hundred thousand."""

    def __init__(self, format: str, root: str, texts: list[str], paths: list[str]) -> None:
        self._format, self._root, self._texts, self._paths = format, root, texts, paths

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, number: Any) -> Any:
        stored = json.loads(self._texts[operator.index(number)])
        return reader_of(self._format).unpacked(stored, self._root, self._paths)


def _remembered(format: str, root: str, options: Options, stamps: dict[str, Any]) -> Any:
    """What `_listed` and `_paths_of` give, which is kept until a file under the root changes."""
    reader = reader_of(format)

    def listed() -> Any:
        with notices.holding() as said:
            handles, splits = _listed(format, root, options)
        numbers = {path: number for number, path in enumerate(_paths_of(handles))}
        count = len(numbers)
        texts = [json.dumps(reader.packed(handle, numbers)) for handle in handles]
        return texts, list(numbers), count, splits, said

    reader.forget()
    settings = [
        "listing",
        format,
        root,
        json.dumps(asdict(options), default=repr),
        readers_version(),
    ]
    found = fingerprints.remembered([*stamps], settings, listed, [*stamps.values()])
    texts, paths, count, splits, said = found
    for message in said:
        notices.warn_once(*message)
    return _Packed(format, root, texts, paths), splits, paths[:count]


@functools.cache
def readers_version() -> list[int]:
    """Another release of dlimp may read the same files otherwise."""
    root = Path(__file__).parents[1]
    modules = (m for n in ("_formats", "_media", "_prepared") for m in (root / n).rglob("*.py"))
    return sorted(module.stat().st_size for module in modules)


def _listed(format: str, root: str, options: Options) -> tuple[list[Handle], dict[str, list[int]]]:
    """All episodes in the order that references count, and the numbers of those of each split."""
    found: Splits = reader_of(format).find(root, options)
    handles = [handle for own in found.values() for handle in own]
    names = [handle.split or name for name, own in found.items() for handle in own]
    if FORMATS[format].suffixes:
        by_path = zip(splits_by_path(root, handles), names, strict=True)
        names = [own if folder == TRAIN else folder for folder, own in by_path]
    # The formats that are only converted declare their splits, and one of those may be empty.
    splits: dict[str, list[int]] = {} if format in IN_PLACE else {name: [] for name in found}
    for number, name in enumerate(names):
        splits.setdefault(name, []).append(number)
    return handles, dict(sorted(splits.items(), key=lambda item: item[0] != TRAIN))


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
        given, numberings = {}, {}
        for key, value in reader_of(format).read(handle, opened):
            if key in ((FRAME_INDEX,), (RECORDED_INDEX,)):
                numberings[key] = value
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
                if axis and place in axis.empty:
                    continue
                path = axis.place(place) if axis else place
                if seen is not None:
                    seen.append(joined(path))
                if is_selected(path, options.keys or ["*"]) and is_selected(path, keys or ["*"]):
                    if axis and isinstance(value, Frames) and value.length == axis.length + 1:
                        value = replace(value, kept=axis.length)
                    value = load(key, value)
                    yield path, axis.fit(place, value) if axis else value

        episode = episodes.from_leaves(
            leaves(), lambda: axis.length if axis else _count_steps(values)
        )
        numbering = numberings.get((FRAME_INDEX,), numberings.get((RECORDED_INDEX,)))
        return replace(episode, steps=_steps(numbering, episode.length))


def corrected(key: Key, value: Any, corrections: Corrections) -> tuple[Any, FrameEditor]:
    """A value that a format gave, with no loss, and what has been found out about it."""
    is_camera = isinstance(value, Frames)
    editor = FrameEditor(corrections, key, key, key[0] == METADATA, is_camera and value.is_bgr)
    editor.has_frames = editor.keeps_pixels = is_camera
    if not (editor.swaps or editor.turn):
        return value, editor
    if is_camera:
        return replace(value, read=lambda positions: editor.each(value.read(positions))), editor
    return editor(value.rows if isinstance(value, Column) else value), editor


def require_matches(corrections: Corrections, keys: Sequence[Key], noun: str = "key") -> None:
    for argument, globs in corrections.globs().items():
        for glob in globs:
            if not any(is_selected(key, [glob]) for key in keys):
                raise ValueError(
                    f"{argument}={glob!r} matches no {noun}. The {noun}s are "
                    f"{sorted(map(joined, keys))}."
                )


def set_upright(
    format: str, columns: list[Column], turns: list[Turn], said: list[str]
) -> list[Column]:
    """Once LIBERO's frames are turned, the warning and the attribute behind it no longer hold."""
    if format != "hdf5":
        return columns
    hdf5 = reader_of(format)
    if hdf5.UPSIDE_DOWN not in said or not all(turn.is_upending for turn in turns):
        return columns
    said.remove(hdf5.UPSIDE_DOWN)
    upright = episodes.as_column(hdf5.CONVENTION, "opencv")
    return [upright if turns and c.path == hdf5.CONVENTION else c for c in columns]


def loaded(value: Any) -> Any:
    return value.load() if isinstance(value, Deferred) else value


def _first_of(key: Key, frames: Frames) -> list[bytes]:
    positions = frames.positions()
    first = next(filter(None, map(images.lossless, frames.read(positions))), b"")
    return [first] * len(positions)


def _fetched(
    frames: Frames, chosen: Sequence[references.Frame], use: Use | None
) -> dict[Any, bytes]:
    fetched, frame = {}, chosen[0]
    try:
        checked = [one for one in chosen if one.checksum is not None]
        now = frames.checksums([one.position for one in checked]) if checked else ()
        for frame, checksum in itertools.zip_longest(checked, now or ()):
            if frame.checksum != checksum:
                raise ValueError(
                    f"{frames.path} has changed since it was indexed. Restore the file, or load "
                    "the dataset and build any table again."
                )
        read = frames.read([frame.position for frame in chosen])
        for frame in chosen:
            image = next(read)
            fetched[frame] = use(frame.to_string(), image) if use else images.lossless(image)
    except ValueError as error:
        raise error if frame.step is None else ValueError(f"Frame {frame.step}: {error}") from None
    return fetched


def _steps(numbering: Any, length: int) -> np.ndarray | None:
    """None unless it holds a whole number for each step."""
    # A fault in it is reported only if its own key is wanted.
    with contextlib.suppress(ValueError):
        if not isinstance(numbering, Frames | None):
            steps = np.asarray(
                numbering.rows if isinstance(numbering, Column) else loaded(numbering)
            )
            if steps.dtype.kind in "iu" and steps.ndim and steps.size == len(steps) >= length:
                return steps.reshape(-1)[:length].astype(np.int64)
    return None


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
    except Exception as error:
        if isinstance(error, EpisodeError) or not faults.is_damage(error):
            raise
        cause = str(error) if isinstance(error, OSError | ValueError) else repr(error)
        try:
            for path in (handle.path, *handle.files):
                storage.refuse_pointer(path)
        except ValueError as pointer:
            cause = str(pointer)
        raise EpisodeError(index, handle, cause) from error
