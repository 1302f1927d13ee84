"""Brings a camera's frames, in whatever form a source has them, into one that the writers take."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dlimp._convert.source import Key
from dlimp._core.image_headers import BIT_DEPTH, format_of
from dlimp._core.key_names import is_depth
from dlimp._writing import images
from dlimp._writing.columns import Column
from dlimp._writing.notices import notice


@dataclass
class FrameEditor:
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
        if isinstance(value, Iterator):
            # One frame at a time, since a whole clip of pixels may not fit in memory.
            return [self._encoded(frame, self.options.format) for frame in value]
        if isinstance(value, bytes):
            return self._recoded(value)
        if _is_byte_strings(value):
            return [self._recoded(frame) for frame in value]
        return self._edited_array(value) if isinstance(value, np.ndarray) else value

    @property
    def _name(self) -> str:
        return "/".join(self.key)

    def _edited_array(self, frames: np.ndarray) -> np.ndarray:
        axis = images.colour_axis(frames, self._name)
        if axis and frames.ndim == 4 and self.forces_format:
            pixels = _as_uint8(frames)
            if pixels is not None:
                frames, axis = np.moveaxis(pixels, axis, -1), -1
        is_pixels = frames.dtype == np.uint8 and frames.ndim >= 3 and frames.shape[-1] in (3, 4)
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
        pixels = self._in_rgb(pixels, -1) if pixels.shape[-1] >= 3 else pixels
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
