"""A worker's job: from a handle to an episode that the writers take."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from dlimp._convert import time_axis
from dlimp._convert.kinds import KINDS, source_of
from dlimp._convert.source import Handle, Key, is_selected, say
from dlimp._core.image_headers import BIT_DEPTH, format_of
from dlimp._core.key_names import METADATA
from dlimp._writing import images
from dlimp._writing.columns import Column

# How many episodes are searched for the keys that globs name.
_SEARCHED = 200


@dataclass(frozen=True)
class Edits:
    """The globs given to each flag of the same name."""

    drop: Sequence[str] = ()
    metadata: Sequence[str] = ()
    bgr: Sequence[str] = ()
    float32: Sequence[str] = ()


@dataclass(frozen=True)
class Loader:
    kind: str
    edits: Edits
    image_options: images.ImageOptions
    # Whether colour images in the other format are encoded again.
    forces_format: bool

    def __call__(self, handle: Handle) -> dict[str, Any]:
        fields = {}
        for key, value in source_of(self.kind).read(handle):
            if not is_selected(key, self.edits.drop):
                value = self._edited(key, value() if callable(value) else value)
                is_moved = is_selected(key, self.edits.metadata) and key[0] != METADATA
                place = (METADATA, *key) if is_moved else key
                if place in fields:
                    raise _collision(place)
                fields[place] = value
        return _nested(time_axis.align(fields) if KINDS[self.kind].is_loose else fields)

    def require_matches(self, handles: Sequence[Handle]) -> None:
        """A misspelled glob would otherwise do nothing, in silence."""
        unmatched = [(flag, glob) for flag, globs in asdict(self.edits).items() for glob in globs]
        keys: set[Key] = set()
        for handle in handles[:_SEARCHED] if unmatched else ():
            # A bad episode is reported when it is converted.
            with contextlib.suppress(OSError, ValueError):
                keys.update(key for key, _ in source_of(self.kind).read(handle))
            unmatched = [(f, g) for f, g in unmatched if not any(is_selected(k, [g]) for k in keys)]
            if not unmatched:
                return
        for flag, glob in unmatched if keys else ():
            problem = f"--{flag} {glob!r} matches no key"
            if len(handles) <= _SEARCHED:
                raise ValueError(f"{problem}. The keys are {sorted(map('/'.join, keys))}.")
            say(f"{problem} in the first {_SEARCHED} episodes.")

    def _edited(self, key: Key, value: Any) -> Any:
        swaps = is_selected(key, self.edits.bgr)
        if isinstance(value, Iterator):
            # One frame at a time, since a whole clip of pixels may not fit in memory.
            return [self._encode(key, frame, swaps, self.image_options.format) for frame in value]
        if isinstance(value, bytes):
            return self._recode(key, value, swaps)
        if _is_byte_strings(value):
            return [self._recode(key, frame, swaps) for frame in value]
        if swaps and _is_colour(value):
            return _swapped(value)
        if is_selected(key, self.edits.float32) and np.asarray(value).dtype.kind == "f":
            return np.asarray(value, np.float32)
        return value

    def _recode(self, key: Key, frame: bytes, swaps: bool) -> bytes:
        stored = format_of(frame)
        if not stored or not (swaps or self.forces_format):
            return frame
        image = images.opened(frame)
        wanted = self.image_options.format if self.forces_format else stored
        is_colour = image.mode == "RGB" and (stored == "jpeg" or frame[BIT_DEPTH] == 8)
        if is_colour and (swaps or wanted != stored):
            return self._encode(key, np.asarray(image), swaps, wanted)
        return frame

    def _encode(self, key: Key, pixels: np.ndarray, swaps: bool, image_format: str) -> bytes:
        column = Column(key, (_swapped(pixels) if swaps else pixels)[None], is_constant=False)
        return images.encode(column, replace(self.image_options, format=image_format))[0][0]


def _is_byte_strings(value: Any) -> bool:
    is_list = isinstance(value, list) or (np.ndim(value) == 1 and value.dtype.kind in "OS")
    return is_list and all(isinstance(item, bytes) for item in value)


def _is_colour(value: Any) -> bool:
    is_pixels = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim >= 3
    return is_pixels and value.shape[-1] in (3, 4)


def _swapped(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., [2, 1, 0, 3][: pixels.shape[-1]]]


def _nested(fields: dict[Key, Any]) -> dict[str, Any]:
    if both := {key[:depth] for key in fields for depth in range(1, len(key))} & set(fields):
        raise _collision(min(both))
    episode: dict[str, Any] = {}
    for key, value in fields.items():
        node = episode
        for name in key[:-1]:
            node = node.setdefault(name, {})
        node[key[-1]] = value
    return episode


def _collision(key: Iterable[str]) -> ValueError:
    return ValueError(f"Two fields claim the key {'/'.join(key)!r}. Rename one of them.")
