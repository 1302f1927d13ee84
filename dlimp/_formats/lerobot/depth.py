"""LeRobot's depth, in video and in TIFF files, as uint16 millimetres."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dlimp._base.keys import is_depth
from dlimp._base.notices import notice
from dlimp._media import clips

_CODE_BITS = 12
# In metres.
# Among the settings of an image, it says that its 32-bit integers hold uint16.
NARROW = "is_uint16"
_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
# All that says how a camera's values are to be read.
SETTINGS = ("is_depth_map", "depth_unit", *_DEFAULTS)
_FARTHEST = np.iinfo(np.uint16).max


def settings_of(feature: Mapping[str, Any]) -> dict[str, Any]:
    """Older datasets keep them under `video_info`, and put `video.` before more of them."""
    stored = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
    return {name.removeprefix("video."): value for name, value in stored.items()}


def scale_of(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """What gives depth video's stored values their meaning. None if it is not depth."""
    declared = {key: settings[key] for key in _DEFAULTS if settings.get(key) is not None}
    return _DEFAULTS | declared if settings.get("is_depth_map") else None


def frame_reader(name: str, settings: Mapping[str, Any]) -> Callable[[Any], np.ndarray]:
    """A function from a frame of the camera's video to its pixels."""
    scale = scale_of(settings)

    def read(frame: Any) -> np.ndarray:
        bits = frame.format.components[0].bits
        if scale and bits == _CODE_BITS:
            return _rounded(_millimetres_by_code(**scale)[clips.deep_luma(frame)])
        pixels = clips.as_pixels(frame)
        if scale or pixels.dtype != np.uint8:
            notice(
                f"{name!r} keeps the values that its video stores. Only 12-bit video with "
                "is_depth_map in meta/info.json is turned into millimetres."
            )
        return pixels

    return read


def from_image(values: np.ndarray, name: str, settings: Mapping[str, Any]) -> np.ndarray | None:
    """`[H, W, 1]`, or None if `values` are floats or wide integers that are not known as depth."""
    is_known = settings.get("is_depth_map") or settings.get(NARROW) or is_depth(name)
    if values.dtype.itemsize > 2 and not is_known:
        return None
    is_float = values.dtype.kind == "f"
    if is_float:
        notice(f"{name!r} is rounded to whole millimetres, with 0 where it is not a number.")
    unit = settings.get("depth_unit") or ("m" if is_float else "mm")
    return _rounded(values.astype(np.float64) * (1000 if unit == "m" else 1))[..., None]


@functools.cache
def _millimetres_by_code(depth_min: float, depth_max: float, shift: float, use_log: bool) -> Any:
    if not 0 <= depth_min < depth_max or (use_log and depth_min + shift <= 0):
        raise ValueError(
            f"meta/info.json gives depth from {depth_min} to {depth_max} m, shifted by {shift}. "
            "Correct it."
        )
    if use_log:
        metres = np.geomspace(depth_min + shift, depth_max + shift, 2**_CODE_BITS) - shift
    else:
        metres = np.linspace(depth_min, depth_max, 2**_CODE_BITS)
    return 1000 * metres


def _rounded(millimetres: np.ndarray) -> np.ndarray:
    finite = np.rint(np.nan_to_num(millimetres, posinf=0, neginf=0))
    if finite.min() < 0 or finite.max() > _FARTHEST:
        notice(f"Depth outside 0 to {_FARTHEST:,} mm is stored as the nearer of the two.")
    return finite.clip(0, _FARTHEST).astype(np.uint16)
