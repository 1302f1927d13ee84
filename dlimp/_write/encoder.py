"""A worker's job: from one episode, or its handle, to one record."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dlimp._base import episodes, faults, notices, references
from dlimp._base.episodes import Column, Episode
from dlimp._base.keys import FRAME_INDEX, METADATA, RECORDED_INDEX, RESERVED, Key, is_selected
from dlimp._base.limits import MAX_RECORD_BYTES
from dlimp._base.schema import Fields
from dlimp._base.sources import RecordFormat
from dlimp._formats.records import wire
from dlimp._media import images
from dlimp._media.headers import TIFF


@dataclass(frozen=True)
class Record:
    # As it goes into a shard. Beam leaves this in a file, and passes on the rest.
    contents: bytes
    size: int
    checksum: str
    frames: int
    fields: Fields
    notices: tuple[str, ...] = ()
    identity: str = ""


@dataclass(frozen=True)
class Failure:
    """An exception as text, since not all of them can leave a process."""

    reason: str
    trace: str = ""

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
        return cls(f"{kind}{error}", "".join(traceback.format_exception(error)))


Outcome = Record | Failure


@dataclass(frozen=True)
class Encoder:
    """The record depends on the episode alone, so any worker may make any record."""

    load: Callable[[Any], Any] | None
    image_options: images.ImageOptions
    format: RecordFormat

    def __call__(self, item: Any) -> Outcome:
        try:
            with notices.collecting() as said:
                if self.load is not None:
                    item = storable(self.load(item))
                if isinstance(item, Failure):
                    return item
                return replace(self._record(item), notices=tuple(said), identity=item.identity)
        except Exception as error:
            if not faults.is_damage(error):
                raise
            return Failure.of(error)

    def _record(self, episode: Episode) -> Record:
        columns, fields, advice = [], {}, list[str]()
        for column in self.format.complete(episode).columns:
            if column.camera or images.holds_images(column):
                column, fields[column.key] = self.format.encode_images(column, self.image_options)
            else:
                fields[column.key] = column.describe()
                advice += filter(None, [_missed_images(column)])
            columns.append(column)
        cameras = [key for key, field in fields.items() if field.kind in ("image", "blank")]
        for glob in self.image_options.sizes:
            if not any(is_selected(key, [glob]) for key in cameras):
                raise ValueError(
                    " ".join(
                        [f"resize: {glob!r} matches no image. The images are {cameras}.", *advice]
                    )
                )
        for message in advice:
            notices.notice(message)
        contents = self.format.encode(replace(episode, columns=columns))
        return Record(contents, len(contents), contents[-4:].hex(), episode.length, fields)


def storable(episode: Any, *, copy: bool = False, is_loaded: bool = False) -> Episode:
    """`is_loaded` says that it came from a loader, which repeats its metadata for each step."""
    if not isinstance(episode, Mapping | Episode):
        raise ValueError(
            f"An episode is a dict of arrays, not a {type(episode).__name__}. "
            "To write from paths or other handles, pass load=, and return the dict from it."
        )
    if isinstance(episode, Mapping):
        if np.ndim(episode.get("_len", [])) != 1:
            raise ValueError("This is a frame or a batch. Write before flatten and batch.")
        is_loaded = is_loaded or any(key in episode for key in RESERVED)
        given = sorted(
            ((_stored_path(p), v) for p, v in episodes.leaves(episode)),
            key=lambda pair: "/".join(pair[0]),
        )
        steps = _steps(episode.get(FRAME_INDEX, episode.get(RECORDED_INDEX)))
        episode = episodes.from_leaves((p, _stored_column(p, v, copy, is_loaded)) for p, v in given)
        episode = replace(episode, steps=steps)
    if not episode.length:
        raise ValueError("It has no steps. At least one key needs an array with a time axis.")
    episodes.require_distinct((column.key,) for column in episode.columns)
    for column in episode.columns:
        if problem := _obstacle(column):
            raise ValueError(f"Key {column.key!r} cannot be stored: {problem}")
        if column.rows.dtype != object and column.rows.nbytes > MAX_RECORD_BYTES:
            raise wire.too_large(column.key, column.rows.nbytes)
    return episode


def _steps(numbering: Any) -> np.ndarray | None:
    steps = np.array(numbering if isinstance(numbering, np.ndarray | list) else ())
    return steps.astype(np.int64).ravel() if steps.dtype.kind in "iu" else None


def _stored_path(path: Key) -> Key:
    first, *rest = map(str, path)
    # from_tfrecords leaves keys flat.
    return (*(first.split("/") if first.startswith(f"{METADATA}/") else [first]), *rest)


def _stored_column(path: Key, value: Any, copy: bool, is_loaded: bool) -> Column:
    column = episodes.as_column(path, value, is_repeated=is_loaded, copy=copy)
    return episodes.as_constant(column) if path[0] == METADATA else column


def _obstacle(column: Column) -> str | None:
    rows = column.rows
    if column.path == (METADATA,):
        return "it must be a dict."
    if rows.dtype.name not in wire.DTYPE_NUMBERS:
        return f"it is {rows.dtype}. Convert it to real numbers or text."
    strings = (row for row in rows.flat if isinstance(row, bytes) and row)
    if rows.dtype == object and references.parse(next(strings, b"")):
        return "it holds the references of lazy=True, not images. Call fetch() first."
    return None


def _missed_images(column: Column) -> str:
    """What to say of a column that looks like a camera, but is not stored as one."""
    rows, key = column.rows, column.key
    if rows.dtype == object and any(string.startswith(TIFF) for string in rows.flat):
        return f"Key {key!r} holds TIFF files, which TensorFlow cannot decode. Give their pixels."
    if rows.ndim == 4 and images.colour_axis(rows, key):
        return (
            f"Key {key!r} looks like a camera, but as {rows.dtype.name} {list(rows.shape[1:])} it "
            "is stored as raw numbers, at many times the size, and never resized. Give uint8 "
            "[H, W, 3]. `dlimp convert --image-format` does that for a key named like a camera."
        )
    return ""
