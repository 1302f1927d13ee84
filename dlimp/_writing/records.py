"""A worker's job: from one episode, or its handle, to one record."""

import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dlimp._core.image_headers import TIFF
from dlimp._core.key_names import METADATA, is_selected
from dlimp._core.limits import MAX_RECORD_BYTES
from dlimp._formats.record_bytes import framed
from dlimp._writing import columns, images, notices, wire
from dlimp._writing.columns import Column, Episode
from dlimp._writing.fields import Field, Fields


@dataclass(frozen=True)
class Record:
    # With its TFRecord frame. Beam leaves this in a file, and passes on the rest.
    contents: bytes
    size: int
    checksum: str
    frames: int
    fields: Fields
    notices: tuple[str, ...] = ()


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
    is_rlds: bool

    def __call__(self, item: Any) -> Outcome:
        try:
            with notices.collecting() as said:
                if self.load is not None:
                    item = columns.read(self.load(item))
                if isinstance(item, Failure):
                    return item
                return replace(self._record(item), notices=tuple(said))
        except (ImportError, MemoryError):
            # These are faults of the machine, for which no episode should be skipped.
            raise
        except Exception as error:
            return Failure.of(error)

    def _record(self, episode: Episode) -> Record:
        to_feature = _rlds_feature if self.is_rlds else _tensor_feature
        features, fields = {}, {}
        for column in _with_flags(episode) if self.is_rlds else episode.columns:
            if images.holds_images(column):
                rows, field = images.encode(column, self.image_options)
                column = Column(column.path, rows, column.is_constant)
            else:
                field = _describe(column)
                if advice := _missed_images(column):
                    notices.notice(advice)
            fields[column.key] = field
            features[column.key] = to_feature(column, episode.length)
        _require_matches(self.image_options.sizes, fields, episode.columns)
        names = {key: _rlds_name(fields[key]) if self.is_rlds else key for key in fields}
        example = wire.example({names[key]: feature for key, feature in features.items()})
        if wire.size(example) > MAX_RECORD_BYTES:
            largest = max(features, key=lambda key: wire.size(features[key]))
            raise _too_large(largest, wire.size(features[largest]))
        contents = framed(example)
        return Record(contents, len(contents), contents[-4:].hex(), episode.length, fields)


def _describe(column: Column) -> Field:
    rows = column.rows
    if rows.dtype == object:
        return Field(column.path, "string", rows.shape[1:], "text" if any(rows.flat) else "blank")
    if rows.nbytes > MAX_RECORD_BYTES:
        raise _too_large(column.key, rows.nbytes)
    kind = "constant" if column.is_constant else "steps"
    return Field(column.path, rows.dtype.name, rows.shape[1:], kind)


def _missed_images(column: Column) -> str:
    """What to say of a column that looks like a camera, but is not stored as one."""
    rows, key = column.rows, column.key
    if rows.dtype == object and any(string.startswith(TIFF) for string in rows.flat):
        return f"Key {key!r} holds TIFF files, which TensorFlow cannot decode. Give their pixels."
    if rows.ndim == 4 and images.colour_axis(rows, key):
        return (
            f"Key {key!r} looks like a camera, but as {rows.dtype.name} {list(rows.shape[1:])} it "
            "is stored as raw numbers, at many times the size, and never resized. Give uint8 "
            "[H, W, 3]. `dlimp convert --image-format` does that where no value changes."
        )
    return ""


def _too_large(key: str, size: int) -> ValueError:
    return ValueError(
        f"It is over the 2 GB that a record can hold, and key {key!r} takes {size / 1e9:.2f} GB. "
        "Split the episode, or resize its images."
    )


def _require_matches(globs: Iterable[str], fields: Fields, given: list[Column]) -> None:
    cameras = [key for key, field in fields.items() if field.kind in ("image", "blank")]
    for glob in globs:
        if not any(is_selected(key, [glob]) for key in cameras):
            missed = "".join(f" {advice}" for advice in map(_missed_images, given) if advice)
            raise ValueError(
                f"resize: {glob!r} matches no image. The images are {cameras}.{missed}"
            )


def _tensor_feature(column: Column, length: int) -> wire.Message:
    # The reader repeats a scalar or a single row.
    is_scalar = column.is_constant and column.rows.ndim == 1
    return wire.tensor_feature(column.rows.reshape(()) if is_scalar else column.rows)


def _with_flags(episode: Episode) -> list[Column]:
    """RLDS defines `is_first` and `is_last` by position, which trimming an episode changes."""
    steps = np.arange(episode.length)
    flags = {"is_first": steps == 0, "is_last": steps == steps[-1]}

    def corrected(column: Column) -> Column:
        rows, right = column.rows, flags.get(column.key)
        if right is None or rows.dtype == object or rows.size != len(rows):
            return column
        if np.array_equal(rows.ravel() != 0, right):
            return column
        if column.key == "is_last" and episode.is_copy and not rows.any():
            notices.notice("It has no step with is_last, and is copied as it is.")
            return column
        notices.notice("is_first and is_last are set anew, to mark the first and the last step.")
        return Column(column.path, right.astype(rows.dtype).reshape(-1, *rows.shape[1:]), False)

    given = {column.path[0] for column in episode.columns}
    added = {**flags, "is_terminal": flags["is_last"]}
    return [
        *map(corrected, episode.columns),
        *(Column((key,), rows, False) for key, rows in added.items() if key not in given),
    ]


def _rlds_name(field: Field) -> str:
    if field.path[0] != METADATA:
        return "/".join(("steps", *field.path))
    if field.path[1].split("/")[0] == "steps":
        raise ValueError(f"RLDS has its own use for the key '{METADATA}/steps'. Rename it.")
    return "/".join(field.path[1:])


def _rlds_feature(column: Column, length: int) -> wire.Message:
    rows = column.rows
    if not rows.size:
        raise ValueError(f"Key {column.key!r} is empty, which TFDS cannot read. Leave it out.")
    # Octo and OpenVLA look for the instruction in the steps, and this keeps every key in its place.
    if column.is_constant and column.path[0] != METADATA:
        rows = np.repeat(rows, length, 0)
    if rows.dtype == object:
        return wire.bytes_feature(rows.flat)
    if rows.dtype.name == "float64":
        # A float list has 32 bits.
        return wire.bytes_feature(map(wire.raw, rows[:, None]))
    return wire.float_feature(rows) if rows.dtype.kind == "f" else wire.int_feature(rows)
