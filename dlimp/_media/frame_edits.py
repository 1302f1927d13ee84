"""Turns, recolours and recodes a camera's frames, be they video, arrays or encoded images."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dlimp._base.corrections import Corrections, Turn
from dlimp._base.episodes import Column
from dlimp._base.keys import Key, is_depth, joined
from dlimp._base.notices import notice
from dlimp._base.sources import Frames
from dlimp._media import decoding, images
from dlimp._media.headers import BIT_DEPTH, COLOUR_TYPE, format_of

# Floats are taken for pixels only under such a name, since grids of readings have the same shape.
_CAMERA_NAME = re.compile(
    "image|img|cam|rgb|bgr|colou?r|pixel|frame|video|view|wrist", re.IGNORECASE
)
_MAP_NAME = re.compile(r"depth|mask|segmentation|(?<![a-z])seg(?![a-z])", re.IGNORECASE)
# Under such a name, anything smaller is a pose or a camera's matrix.
_SHORTEST_SIDE = 8
# A depth camera's matrices have the name and the shape of small depth images.
_CALIBRATION_NAME = re.compile(r"trinsic|matrix|calib|pose|(?<![a-z])k$", re.IGNORECASE)
_PNG_GREY, _PNG_RGBA = 0, 6
_LOSSLESS = images.ImageOptions("raw", 100, {})


@dataclass
class FrameEditor:
    """For one key of one episode. A value that holds no frames comes back as it is."""

    corrections: Corrections
    # In the input, and in the output.
    old_key: Key
    key: Key
    is_metadata: bool
    # Whether the format says that red and blue are swapped.
    is_bgr: bool = False
    options: images.ImageOptions = _LOSSLESS
    # Whether the user gave `--image-format`, and `--jpeg-quality`.
    forces_format: bool = False
    forces_quality: bool = False
    # Whether colour frames stay pixels, for whatever encodes them later.
    keeps_pixels: bool = False
    # Whether it met frames with red and blue to swap, or a missing camera that might have had them.
    has_colour: bool = False
    # Likewise for frames of any kind.
    has_frames: bool = False

    def __post_init__(self) -> None:
        given, key = self.corrections, self.old_key
        self.swaps = given.selects(key, given.bgr) or (self.is_bgr and not given.no_bgr)
        turned = {glob for glob, _ in (*given.rotate, *given.flip)}
        # Whether the user gave this very key to be turned, and not a glob that matches it.
        self._is_named = bool(turned & {joined(key), self._name})
        is_matrix = is_depth(joined(key)) and _CALIBRATION_NAME.search(joined(key[-1:]))
        self.turn = Turn() if is_matrix and not self._is_named else given.turn_of(key)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Frames | Iterator):
            # One frame at a time, since a whole clip of pixels may not fit in memory.
            return list(self.each(value))
        if isinstance(value, bytes):
            self.keeps_pixels = False
            return self._recoded(value)
        if _is_sequence(value) and all(isinstance(item, bytes) for item in value):
            return [self._recoded(frame) for frame in value]
        if self.turn and _is_sequence(value) and any(np.ndim(item) > 1 for item in value):
            # The arrays of a camera, perhaps with "" where it lacks a frame.
            return [self(np.asarray(item)[None])[0] if len(item) else item for item in value]
        if not isinstance(value, np.ndarray):
            return value
        if value.dtype == object:
            # Several encoded images for each step.
            self.keeps_pixels = False
            return np.frompyfunc(self, 1, 1)(value) if self.turn else value
        return self._turned_array(self._edited_array(value))

    def each(self, frames: Iterable[Any]) -> Iterator[Any]:
        return (self._recoded(f) if isinstance(f, bytes) else self._frame(f) for f in frames)

    @property
    def _name(self) -> str:
        return joined(self.key)

    def _frame(self, pixels: np.ndarray) -> bytes | np.ndarray:
        self.has_frames = True
        if pixels.ndim == 2 or pixels.dtype.kind == "f":
            self._require_same_meaning()
        return self._encoded(pixels, self.options.format)

    def _require_same_meaning(self) -> None:
        if is_depth(joined(self.old_key)) != is_depth(self._name):
            raise ValueError(
                f"Key {joined(self.old_key)!r} cannot become {self._name!r}, since 'depth' in "
                "its name decides how its images are read. Choose a name that is alike in that."
            )

    def _turned_array(self, array: np.ndarray) -> np.ndarray:
        # A goal image, say, has no time axis.
        frames = array[None] if self.is_metadata else array
        axes = picture_axes(frames, self._name, self._is_named)
        axes = axes or picture_axes(frames, joined(self.old_key))
        self.has_frames |= bool(axes)
        if not (axes and self.turn):
            return array
        turned = self.turn(frames, axes)
        return turned[0] if self.is_metadata else turned

    def _edited_array(self, frames: np.ndarray) -> np.ndarray:
        is_uint8 = frames.dtype == np.uint8
        axis = images.colour_axis(frames, "" if is_uint8 else self._name)
        is_camera = is_uint8 or _CAMERA_NAME.search(self._name)
        if axis and frames.ndim == 4 and self.forces_format and is_camera:
            pixels = _as_uint8(frames)
            if pixels is not None:
                frames, axis = np.moveaxis(pixels, axis, -1), -1
        if self.swaps and not axis and images.colour_axis(frames, ""):
            notice(f"bgr= leaves key {self._name!r} alone, since by its name it holds no colour.")
        is_pixels = is_uint8 and frames.ndim >= 3 and frames.shape[-1] in (3, 4)
        return self._in_rgb(frames, axis or -1) if axis or is_pixels else frames

    def _in_rgb(self, pixels: np.ndarray, axis: int) -> np.ndarray:
        self.has_colour = True
        return pixels.take([2, 1, 0, 3][: pixels.shape[axis]], axis) if self.swaps else pixels

    def _recoded(self, frame: bytes) -> bytes | np.ndarray:
        stored = format_of(frame)
        self.has_colour |= not frame
        self.has_frames |= bool(stored) or not frame
        if stored == "png" and frame[COLOUR_TYPE : COLOUR_TYPE + 1] == bytes([_PNG_RGBA]):
            self._require_same_meaning()
        is_edited = self.swaps or bool(self.turn)
        if not stored or not (is_edited or self.forces_format or self.forces_quality):
            return frame
        image = decoding.opened(frame)
        is_deep = stored == "png" and frame[BIT_DEPTH] == 16
        if is_deep and frame[COLOUR_TYPE] != _PNG_GREY and is_edited:
            refusal = "bgr= cannot swap" if self.swaps else "rotate= and flip= cannot turn"
            raise ValueError(f"{refusal} the 16-bit colour of key {self._name!r}.")
        if is_edited and image.mode in ("P", "CMYK"):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        if image.mode not in ("RGB", "RGBA") or (image.mode == "RGBA" and is_depth(self._name)):
            if not self.turn:
                return frame
            # Grey or depth, which loses nothing as a PNG. The writer resizes it.
            pixels = np.asarray(image.convert("L") if image.mode == "1" else image)
            pixels = np.atleast_3d(self.turn(pixels))
            return images.png(np.ascontiguousarray(pixels, np.uint16 if is_deep else np.uint8))
        if is_deep:
            return frame
        is_forced = self.forces_format or self.options == _LOSSLESS
        wanted = self.options.format if is_forced and image.mode == "RGB" else stored
        if is_edited or wanted != stored:
            return self._encoded(np.asarray(image), wanted)
        size = self.options.size_for(self._name)
        if self.forces_quality and stored == "jpeg" and size in (None, image.size[::-1]):
            notice(f"--jpeg-quality leaves key {self._name!r} alone, since it holds JPEGs already.")
        return frame

    def _encoded(self, pixels: np.ndarray, image_format: str) -> bytes | np.ndarray:
        """It resizes too, so that the writer need not decode and encode the frame again."""
        pixels = self._in_rgb(pixels, -1) if pixels.shape[2:] in ((3,), (4,)) else pixels
        if self.keeps_pixels and pixels.dtype == np.uint8 and pixels.shape[2:] == (3,):
            return self.turn(pixels)
        column = Column(self.key, self.turn(pixels)[None], is_constant=False)
        return images.encode(column, replace(self.options, format=image_format))[0][0]


def require_effects(corrections: Corrections, editors: Mapping[Key, FrameEditor]) -> None:
    """Raises for a glob that matches some of the keys, but none that it could change."""
    pictures = "frames: video, JPEGs, PNGs, or arrays with a height and a width"
    colours = "colour frames: JPEGs, PNGs, or arrays of shape [T, H, W, 3] or [T, 3, H, W]"
    for argument, globs in Corrections.globs(corrections).items():
        for glob in globs:
            own = [one for key, one in editors.items() if corrections.selects(key, [glob])]
            if own and not any(e.has_colour if argument == "bgr" else e.has_frames for e in own):
                raise ValueError(
                    f"{argument}={glob!r} matches no {colours if argument == 'bgr' else pictures}. "
                    "Name a camera, or leave that out."
                )


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) or (np.ndim(value) == 1 and value.dtype.kind in "OS")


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


def picture_axes(frames: np.ndarray, name: str, is_named: bool = False) -> tuple[int, int] | None:
    """Those of the height and the width, if `frames` has a picture for each step.

    `is_named` says that the user gave this very key, so that its name need not suggest pictures.
    """
    if frames.dtype.kind not in "biuf" or frames.ndim < 3:
        return None
    is_likely = is_named or _CAMERA_NAME.search(name) or _MAP_NAME.search(name)
    is_colour = frames.dtype == np.uint8 and images.colour_axis(frames, name)
    # The channels come last, first, or not at all.
    layouts = [((-3, -2), -1), ((-2, -1), -3)] if frames.ndim > 3 else []
    for axes, channels in [*layouts, ((-2, -1), None)] if is_likely or is_colour else []:
        is_large = min(frames.shape[axis] for axis in axes) >= _SHORTEST_SIDE
        if is_large and (channels is None or frames.shape[channels] <= 4):
            return axes
    return (1, 2) if images.array_pixels(frames.dtype, frames.shape[1:], name) else None
