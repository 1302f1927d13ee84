"""Frames from video files, one at a time, as arrays: RGB, or uint16 for deep grey video."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dlimp._base.notices import warn_once
from dlimp._base.sources import Frames
from dlimp._media import decoders
from dlimp._media.packets import (
    AV_VERSION,
    PacketIndex,
    declared_seconds,
    index_at_hand,
    index_of,
    opened,
)

# A clip may end this many seconds before its header says, as trimmed ones do.
_SHORTFALL = 0.5
# Video is unevenly timed once its longest frame lasts this many times as long as its shortest.
_UNEVEN = 1.5
# FFmpeg's numbers for colour spaces and ranges.
_BT709, _BT601, _BT601_OR_UNTAGGED = 1, 5, (2, 5, 6)
_LIMITED_RANGE, _FULL_RANGE = 1, 2
# PyAV would start a thread for each core, for each frame.
ONE_THREAD = {"threads": 1} if AV_VERSION >= 17 else {}


def as_pixels(frame: Any) -> np.ndarray:
    """Grey video of more than 8 bits holds measurements, which RGB would round."""
    components = frame.format.components
    if len(components) == 1 and 8 < components[0].bits <= 16:
        return deep_luma(frame)
    return frame.to_ndarray(format="rgb24", **ONE_THREAD, **_colour_tags(frame))


def _colour_tags(frame: Any) -> dict[str, int]:
    """Before version 17, PyAV takes all video for limited BT.601, unless asked for another."""
    is_usual = frame.colorspace in _BT601_OR_UNTAGGED and frame.color_range != _FULL_RANGE
    if AV_VERSION >= 17 or is_usual or frame.format.is_rgb or len(frame.format.components) < 3:
        return {}
    is_full = frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj")
    return {
        "src_colorspace": frame.colorspace,
        # It heeds the source's tags only if these differ from them.
        "dst_colorspace": _BT709 if frame.colorspace == _BT601 else _BT601,
        "src_color_range": _FULL_RANGE if is_full else _LIMITED_RANGE,
        "dst_color_range": _FULL_RANGE,
    }


def deep_luma(frame: Any) -> np.ndarray:
    """The stored values, as uint16 `[H, W, 1]`. FFmpeg's conversions would scale them."""
    plane, dtype = frame.planes[0], ">u2" if frame.format.is_big_endian else "<u2"
    rows = np.frombuffer(plane, dtype).reshape(frame.height, -1)
    return rows[:, : frame.width, None].astype(np.uint16)


def all_frames(path: str, *, crop_to_4_3: bool = False) -> Iterator[np.ndarray]:
    with opened(path) as stream:
        last = None
        for last in decoders.in_sequence(stream):
            yield _centre_4_3(_upright(last)) if crop_to_4_3 else _upright(last)
        if last is None:
            raise ValueError(f"{path} has no frames.")
        if last.pts is not None:
            end = float((last.pts + (last.duration or 0)) * stream.time_base)
            _require_whole(path, end, declared_seconds(stream))


def frames_between(index: PacketIndex, start: float, stop: float) -> list[int]:
    """The first frame from each of two times on. A float would make NumPy convert every stamp."""
    ticks = [math.ceil(min(time / index.header.tick, 2.0**62)) for time in (start, stop)]
    return list(index.stamps.searchsorted(ticks).tolist())


def stamps_for_rows(
    path: str,
    timestamps: np.ndarray,
    fps: float,
    start: float,
    stop: float,
    limit: float = math.inf,
) -> list[int]:
    """The time of each row's frame, among those between `start` and `stop` seconds of the clip.

    Some writers give the last frame's own time as `stop`, so a row may take the frame there, unless
    that is at `limit`, where another episode begins.
    """
    half_frame, index = 0.5 / fps, index_of(path)
    bounds = np.array([start, min(stop + 1 / fps, limit)]) - half_frame
    low, high = frames_between(index, *bounds)
    stamps = index.stamps[low:high]
    if not len(stamps):
        raise ValueError(f"{path} has no frames after {start:.3f} seconds, and so none for row 0.")
    times = stamps * index.header.tick - start
    nearest = np.searchsorted((times[1:] + times[:-1]) / 2, timestamps)
    is_near = np.abs(times[nearest] - timestamps) <= half_frame
    is_exact = timestamps[0] < half_frame and is_near.all() and (np.diff(nearest) > 0).all()
    # Equal counts pair off in order, since some recorders stamp a row with its step's end. After
    # a camera has stalled, that would give each row a later frame than its own.
    steps = np.diff(times[: len(timestamps)])
    is_even = not len(steps) or steps.max() < _UNEVEN * steps.min()
    is_counted = len(timestamps) in (len(stamps), sum(times < stop - start - half_frame))
    if not is_exact and is_counted and is_even:
        nearest = np.arange(len(timestamps))
    elif not is_near.all():
        row = int(np.argmin(is_near))
        stall = "" if is_even else f" Its camera stalled for up to {steps.max():.3f} seconds."
        raise ValueError(
            f"{path} has {len(stamps)} frames for {len(timestamps)} rows, "
            f"and none for row {row} at {timestamps[row]:.3f} seconds.{stall}"
        )
    if times[-1] - times[nearest[-1]] > 2.5 / fps:
        warn_once(
            f"{path} has {len(stamps)} frames for {len(timestamps)} rows, and those after the last "
            "row are left out. Check that it is the episode's video. Others may be alike.",
            topic=f"spare frames {Path(path).parent}",
        )
    return list(stamps[nearest].tolist())


def part_of_clip(
    path: str, stamps: Callable[[], list[int]], convert: Callable[[Any], np.ndarray] = as_pixels
) -> Frames:
    """Some frames, by their times."""
    return Frames(
        stamps,
        lambda chosen: map(convert, decoders.decoded(index_of(path), chosen)),
        path=path,
        checksums=lambda chosen: index_of(path).checksums(chosen),
        ranges=lambda chosen: decoders.ranges(index_at_hand(path), chosen),
    )


def whole_clip(path: str) -> Frames:
    """Every frame, by its number."""

    def stamps(numbers: Sequence[int]) -> list[int]:
        known = index_of(path).stamps
        if max(numbers) >= len(known):
            raise ValueError(f"{path} has no frame {max(numbers)}. Restore the file.")
        return list(known[list(numbers)].tolist())

    def positions() -> Sequence[int]:
        index = index_of(path)
        if not index.header.is_timed:
            return range(sum(1 for _ in all_frames(path)))
        _require_whole(path, index.header.end, index.header.declared_end)
        return range(len(index.frames))

    def read(numbers: Sequence[int]) -> Iterator[np.ndarray]:
        if (index := index_of(path)).header.is_timed:
            return map(_upright, decoders.decoded(index, stamps(numbers), shares=False))
        wanted, frames = set(numbers), itertools.islice(all_frames(path), numbers[-1] + 1)
        return (frame for number, frame in enumerate(frames) if number in wanted)

    def checksums(numbers: Sequence[int]) -> Sequence[int] | None:
        index = index_of(path)
        return index.checksums(stamps(numbers)) if index.header.is_timed else None

    def ranges(numbers: Sequence[int]) -> list[Any] | None:
        index = index_at_hand(path)
        return decoders.ranges(index, stamps(numbers)) if index else None

    return Frames(positions, read, checksums=checksums, path=path, ranges=ranges)


def frame_rate(path: str) -> float | None:
    with contextlib.suppress(ValueError), opened(path) as stream:
        return float(stream.average_rate) if stream.average_rate else None
    return None


def _upright(frame: Any) -> np.ndarray:
    """Phones record clips sideways or mirrored, and note how to show them in a matrix."""
    pixels, stored = as_pixels(frame), frame.side_data.get("DISPLAYMATRIX")
    if stored is None:
        return pixels
    # The pixel at (x, y) is shown at (a * x + c * y, b * x + d * y).
    a, b, _, c, d = np.frombuffer(stored, np.int32, 5).tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _require_whole(path: str, end: float, declared: float) -> None:
    if end < declared - _SHORTFALL:
        raise ValueError(f"{path} is cut short, at {end:.1f} of {declared:.1f} seconds.")


def _centre_4_3(pixels: np.ndarray) -> np.ndarray:
    height, width = pixels.shape[:2]
    rows, columns = min(height, round(width * 3 / 4)), min(width, round(height * 4 / 3))
    top, left = (height - rows) // 2, (width - columns) // 2
    return pixels[top : top + rows, left : left + columns]
