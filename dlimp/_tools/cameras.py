"""Turns the images of an episode, encoded or raw, colour or depth, into pictures to look at."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from dlimp._base.episodes import Column
from dlimp._base.keys import is_depth
from dlimp._base.notices import warn_once
from dlimp._base.schema import Encoding
from dlimp._base.sources import EpisodeSource
from dlimp._base.wording import one_line
from dlimp._formats.source import EpisodeError
from dlimp._tools import stored_images
from dlimp._tools.reading import first_string

# A smaller array is a matrix.
_LEAST_SIDE = 16
_DEPTH_SAMPLES = 8
# Each block of video is decoded from a keyframe, so blocks are as long as memory allows.
_FIRST_BLOCK_STEPS, _BLOCK_BYTES = 16, 2**26
# From near to far. Black is kept for pixels with no reading.
_DEPTH_COLOURS = np.array([(250, 235, 80), (90, 200, 110), (35, 140, 150), (60, 70, 150)])


@dataclass
class Camera:
    name: str
    # Names the episode in warnings.
    where: str
    source: EpisodeSource
    # A string or an array for each step.
    frames: np.ndarray
    encoding: Encoding | None
    # The first that `pictures` has met.
    fault: str | None = None

    def pictures(self, steps: Sequence[int], longest_side: int) -> Iterator[np.ndarray | None]:
        """RGB in uint8, shrunk to fit. None where a step has no image, or a damaged one."""
        for image in self._images(steps):
            yield None if image is None else self._picture(image, longest_side)

    def _picture(self, image: np.ndarray, longest_side: int) -> np.ndarray:
        if _holds_depth(image):
            image = self._coloured(image[..., 0])
        elif image.dtype != np.uint8:
            is_unit = image.dtype.kind == "f" and np.nanmax(image) <= 1
            scale = 255 if is_unit else 1 / 257 if image.dtype == np.uint16 else 1
            image = np.nan_to_num(image * scale).clip(0, 255)
        image = image[..., :3] if image.shape[-1] >= 3 else image[..., [0, 0, 0]]
        picture = Image.fromarray(
            image if image.dtype == np.uint8 else image.round().astype(np.uint8)
        )
        shrink = min(1, longest_side / max(picture.size))
        width, height = (max(1, round(side * shrink)) for side in picture.size)
        return np.asarray(picture.resize((width, height), Image.Resampling.BOX))

    def _images(self, steps: Sequence[int]) -> Iterator[np.ndarray | None]:
        if self.encoding is None:
            yield from (np.atleast_3d(self.frames[step]) for step in steps)
            return
        count = _FIRST_BLOCK_STEPS
        while steps:
            part, steps = list(steps[:count]), steps[count:]
            try:
                block = self.source.fetch(self.frames[part])
            except EpisodeError as error:
                self._report(f"key {self.name!r}: {one_line(error.cause)}")
                block = [b""] * len(part)
            if largest := max(map(len, block)):
                count = max(_FIRST_BLOCK_STEPS, _BLOCK_BYTES // largest)
            for step, frame in zip(part, block, strict=True):
                image = stored_images.pixels(frame, self.name, self.encoding) if frame else None
                if frame and image is None:
                    self._report(f"the image of {self.name!r} at step {step} does not decode.")
                yield image

    def _report(self, fault: str) -> None:
        self.fault = self.fault or fault
        warn_once(f"{self.where}: images of {self.name!r} that do not decode are left blank.")

    def _coloured(self, depth: np.ndarray) -> np.ndarray:
        stops = np.linspace(*self._depth_range, len(_DEPTH_COLOURS))
        channels = [np.interp(depth, stops, levels) for levels in _DEPTH_COLOURS.T]
        return np.where(_is_reading(depth)[..., None], np.stack(channels, -1), 0)

    @functools.cached_property
    def _depth_range(self) -> tuple[float, float]:
        """One for the whole episode, so that a colour keeps its meaning as it plays."""
        images = self._images(spread(len(self.frames), _DEPTH_SAMPLES))
        readings = np.concatenate([[], *(i[_is_reading(i)] for i in images if i is not None)])
        near, far = np.percentile(readings, [1, 99]) if readings.size else (0, 1)
        return near, far if far > near else near + 1


def find_cameras(source: EpisodeSource, column: Column, length: int, where: str) -> list[Camera]:
    """None if the column holds no images, and several if it holds several at each step."""
    key, values = column.key, column.rows
    if column.is_ragged or not values.size or not length:
        return []
    values = np.broadcast_to(values, (length, *values.shape[1:]))
    encoding = column.encoding or stored_images.find_encoding(values, key)
    if encoding := encoding or stored_images.find_encoding(first_string(source, values), key):
        return [
            Camera(f"{key}{list(i) or ''}", where, source, values[(slice(None), *i)], encoding)
            for i in np.ndindex(values.shape[1:])
        ]
    # PyTorch's users store channels first.
    layouts = [values, np.moveaxis(values, 1, -1)] if values.ndim == 4 else [values]
    return [Camera(key, where, source, one, None) for one in layouts if _holds_pixels(key, one)]


def spread(length: int, most: int) -> list[int]:
    """Up to `most` evenly spaced steps, from the first to the last."""
    return np.linspace(0, length - 1, min(length, most)).round().astype(int).tolist()


def _holds_pixels(key: str, values: np.ndarray) -> bool:
    shape = values.shape[1:]
    if values.dtype.kind not in "biuf" or len(shape) < 2 or min(shape[:2]) < _LEAST_SIDE:
        return False
    if len(shape) == 2:
        return values.dtype in (np.uint8, np.uint16) or is_depth(key)
    return shape[2:] in [(1,), (3,), (4,)]


def _holds_depth(image: np.ndarray) -> bool:
    return image.shape[-1] == 1 and image.dtype != np.uint8


def _is_reading(depth: np.ndarray) -> np.ndarray:
    return np.isfinite(depth) & (depth != 0)
