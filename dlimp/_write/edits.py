"""A worker's job in a conversion: reads an episode, and applies the flags that change it."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dlimp._base import episodes
from dlimp._base.episodes import Column, Episode
from dlimp._base.keys import METADATA, Key, is_depth, is_selected, joined
from dlimp._base.notices import notice, warn_once
from dlimp._base.sources import Frames, Handle, Options, Splits
from dlimp._formats.registry import reader_of
from dlimp._formats.source import assemble, loaded
from dlimp._media import images
from dlimp._media.headers import BIT_DEPTH, format_of

# How many episodes are searched for the keys that globs name.
_SEARCHED = 200
# Floats are taken for pixels only under such a name, since grids of readings have the same shape.
_CAMERA_NAME = re.compile(
    "image|img|cam|rgb|bgr|colou?r|pixel|frame|video|view|wrist", re.IGNORECASE
)


@dataclass(frozen=True)
class Editor:
    kind: str
    options: Options
    # The globs of `--bgr` and `--float32`.
    bgr: Sequence[str]
    float32: Sequence[str]
    image_options: images.ImageOptions
    # Whether the user gave `--image-format`, and `--jpeg-quality`.
    forces_format: bool
    forces_quality: bool

    def __call__(self, handle: Handle) -> Episode:
        # For each key, whether `--bgr` and `--float32` have anything to act on.
        has_colour, has_floats = {}, {}

        def edited(key: Key, value: Any) -> Any:
            value = _unpacked(value) if isinstance(value, Column) else loaded(value)
            if isinstance(value, Frames) and is_selected(key, self.options.metadata):
                value = list(value)
                value = value if isinstance(value[0], bytes) else np.stack(value)
            forces = (self.forces_format, self.forces_quality)
            editor = _FrameEditor(key, self.image_options, is_selected(key, self.bgr), *forces)
            value = editor(value)
            has_colour[key], has_floats[key] = editor.has_colour, _holds_floats(value)
            is_cast = has_floats[key] and is_selected(key, self.float32)
            return np.asarray(value, np.float32) if is_cast else value

        episode = assemble(self.kind, handle, self.options, edited)
        episodes.require_distinct(column.path for column in episode.columns)
        for glob in _idle(self.bgr, has_colour):
            raise ValueError(
                f"--bgr {glob!r} matches no colour frames: JPEGs, PNGs, or arrays of shape "
                "[T, H, W, 3] or [T, 3, H, W]. Name a camera, or leave the flag out."
            )
        for glob in _idle(self.float32, has_floats):
            notice(f"--float32 {glob!r} does nothing, since it matches no floats.")
        return episode

    def require_matches(self, splits: Splits) -> None:
        """A misspelled glob would otherwise do nothing, in silence."""
        flags = {
            "drop": self.options.drop,
            "metadata": self.options.metadata,
            "bgr": self.bgr,
            "float32": self.float32,
        }
        unmatched = [(flag, glob) for flag, globs in flags.items() for glob in globs]
        keys: set[Key] = set()
        for handle in itertools.islice(
            itertools.chain(*splits.values()), _SEARCHED if unmatched else 0
        ):
            # A bad episode is reported when it is converted.
            with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as opened:
                keys.update(key for key, _ in reader_of(self.kind).read(handle, opened))
            unmatched = [(f, g) for f, g in unmatched if not any(is_selected(k, [g]) for k in keys)]
            if not unmatched:
                return
        for flag, glob in unmatched if keys else ():
            problem = f"--{flag} {glob!r} matches no key"
            if sum(map(len, splits.values())) <= _SEARCHED:
                raise ValueError(f"{problem}. The keys are {sorted(map(joined, keys))}.")
            warn_once(f"{problem} in the first {_SEARCHED} episodes.")


def _unpacked(column: Column) -> Any:
    """A column of a stored record, as the value that a recording would have."""
    if column.is_ragged:
        raise ValueError(
            f"Key {column.key!r} changes shape from step to step. Pass --drop '{column.key}'."
        )
    rows = episodes.as_constant(column).rows if column.path[0] == METADATA else column.rows
    if column.encoding and column.encoding.dtype == "float32" and all(rows.flat):
        # As PNGs these would pass for RGBA.
        pixels = np.stack([np.asarray(images.opened(png)) for png in rows.flat])
        rows = pixels.view("<f4").reshape(*rows.shape, *pixels.shape[1:3], 1)
    return rows[0] if column.path[0] == METADATA else rows


def _holds_floats(value: Any) -> bool:
    is_frames = isinstance(value, list) and value and isinstance(value[0], bytes | str)
    return not is_frames and np.asarray(value).dtype.kind == "f"


def _idle(globs: Sequence[str], is_fitting: dict[Key, bool]) -> list[str]:
    """The globs that match some keys, but no fitting one."""
    matches = {
        g: [fits for key, fits in is_fitting.items() if is_selected(key, [g])] for g in globs
    }
    return [glob for glob, fits in matches.items() if fits and not any(fits)]


@dataclass
class _FrameEditor:
    """For one key of one episode. A value that holds no frames comes back as it is."""

    key: Key
    options: images.ImageOptions
    # Whether the user gave `--bgr` for this key, `--image-format` and `--jpeg-quality`.
    swaps: bool
    forces_format: bool
    forces_quality: bool
    # Whether it met frames with red and blue to swap, or a missing camera that might have had them.
    has_colour: bool = False

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Frames | Iterator):
            # One frame at a time, since a whole clip of pixels may not fit in memory.
            encoded = functools.partial(self._encoded, image_format=self.options.format)
            return [self._recoded(f) if isinstance(f, bytes) else encoded(f) for f in value]
        if isinstance(value, bytes):
            return self._recoded(value)
        if _is_byte_strings(value):
            return [self._recoded(frame) for frame in value]
        return self._edited_array(value) if isinstance(value, np.ndarray) else value

    @property
    def _name(self) -> str:
        return joined(self.key)

    def _edited_array(self, frames: np.ndarray) -> np.ndarray:
        is_uint8 = frames.dtype == np.uint8
        axis = images.colour_axis(frames, "" if is_uint8 else self._name)
        is_camera = is_uint8 or _CAMERA_NAME.search(self._name)
        if axis and frames.ndim == 4 and self.forces_format and is_camera:
            pixels = _as_uint8(frames)
            if pixels is not None:
                frames, axis = np.moveaxis(pixels, axis, -1), -1
        if self.swaps and not axis and images.colour_axis(frames, ""):
            notice(f"--bgr leaves key {self._name!r} alone, since by its name it holds no colour.")
        is_pixels = is_uint8 and frames.ndim >= 3 and frames.shape[-1] in (3, 4)
        return self._in_rgb(frames, axis or -1) if axis or is_pixels else frames

    def _in_rgb(self, pixels: np.ndarray, axis: int) -> np.ndarray:
        self.has_colour = True
        return pixels.take([2, 1, 0, 3][: pixels.shape[axis]], axis) if self.swaps else pixels

    def _recoded(self, frame: bytes) -> bytes:
        stored = format_of(frame)
        self.has_colour |= not frame
        if not stored or not (self.swaps or self.forces_format or self.forces_quality):
            return frame
        image = images.opened(frame)
        if self.swaps and image.mode in ("P", "CMYK"):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        if image.mode not in ("RGB", "RGBA") or (image.mode == "RGBA" and is_depth(self._name)):
            return frame
        if stored == "png" and frame[BIT_DEPTH] == 16:
            if self.swaps:
                raise ValueError(f"--bgr cannot swap the 16-bit colour of key {self._name!r}.")
            return frame
        wanted = self.options.format if self.forces_format and image.mode == "RGB" else stored
        if self.swaps or wanted != stored:
            return self._encoded(np.asarray(image), wanted)
        size = self.options.size_for(self._name)
        if self.forces_quality and stored == "jpeg" and size in (None, image.size[::-1]):
            notice(f"--jpeg-quality leaves key {self._name!r} alone, since it holds JPEGs already.")
        return frame

    def _encoded(self, pixels: np.ndarray, image_format: str) -> bytes:
        pixels = self._in_rgb(pixels, -1) if pixels.shape[2:] in ((3,), (4,)) else pixels
        column = Column(self.key, pixels[None], is_constant=False)
        return images.encode(column, replace(self.options, format=image_format))[0][0]


def _is_byte_strings(value: Any) -> bool:
    is_list = isinstance(value, list) or (np.ndim(value) == 1 and value.dtype.kind in "OS")
    return is_list and all(isinstance(item, bytes) for item in value)


def _as_uint8(frames: np.ndarray) -> np.ndarray | None:
    """None unless the values are the levels 0 to 255, as they are or divided by 255."""
    if frames.dtype == np.uint8:
        return frames
    is_scaled = frames.dtype.kind == "f" and frames.max(initial=0) <= 1
    pixels = np.empty(frames.shape, np.uint8)
    for step, frame in enumerate(frames):
        levels = frame.astype(np.float32) * (255 if is_scaled else 1)
        nearest = np.rint(levels).clip(0, 255)
        # Enough for the rounding of float16.
        if not (np.abs(levels - nearest) < 0.1).all():
            return None
        pixels[step] = nearest
    return pixels
