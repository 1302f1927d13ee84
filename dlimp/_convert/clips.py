"""Frames from video files, one at a time, as arrays: RGB, or uint16 for deep grey video."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dlimp._convert.extras import require
from dlimp._core.limits import require_pixels

av = require("av", extra="video")

# A clip may end this many seconds before its header says, as trimmed ones do.
_SHORTFALL = 0.5


def as_pixels(frame: Any) -> np.ndarray:
    """Grey video of more than 8 bits holds measurements, which RGB would round."""
    components = frame.format.components
    if len(components) == 1 and 8 < components[0].bits <= 16:
        return deep_luma(frame)
    return frame.to_ndarray(format="rgb24")


def deep_luma(frame: Any) -> np.ndarray:
    """The stored values, as uint16 `[H, W, 1]`. FFmpeg's conversions would scale them."""
    plane, dtype = frame.planes[0], ">u2" if frame.format.is_big_endian else "<u2"
    rows = np.frombuffer(plane, dtype).reshape(frame.height, -1)
    return rows[:, : frame.width, None].astype(np.uint16)


def all_frames(path: str, *, crop_to_4_3: bool = False) -> Iterator[np.ndarray]:
    with _opened(path) as stream:
        last = None
        for last in _decode(stream):
            # Phones record upright clips sideways, and note the turn.
            upright = np.rot90(as_pixels(last), round(last.rotation / 90))
            yield _centre_4_3(upright) if crop_to_4_3 else upright
        if last is None:
            raise ValueError(f"{path} has no frames.")
        if last.time is not None:
            end = last.time + float((last.duration or 0) * stream.time_base)
            if end < (declared := _declared_seconds(stream)) - _SHORTFALL:
                raise ValueError(f"{path} is cut short, at {end:.1f} of {declared:.1f} seconds.")


def frames_for_rows(
    path: str,
    timestamps: np.ndarray,
    fps: float,
    start: float,
    stop: float,
    limit: float = math.inf,
    convert: Callable[[Any], np.ndarray] = as_pixels,
) -> Iterator[np.ndarray]:
    """A frame for each row, from the part of the clip between `start` and `stop` seconds.

    Some writers give the last frame's own time as `stop`, so a row may take the frame there, unless
    that is at `limit`, where another episode begins.
    """
    half_frame = 0.5 / fps
    with _opened(path) as stream:
        end = min(stop + 1 / fps, limit)
        stamps = _stamps_between(stream, start - half_frame, end - half_frame)
        if not len(stamps):
            raise ValueError(f"{path} has no frames after {start:.3f} seconds.")
        times = stamps * float(stream.time_base) - start
        nearest = np.searchsorted((times[1:] + times[:-1]) / 2, timestamps)
        is_near = np.abs(times[nearest] - timestamps) <= half_frame
        is_exact = timestamps[0] < half_frame and is_near.all() and (np.diff(nearest) > 0).all()
        # Equal counts pair off in order, since some recorders stamp a row with its step's end.
        if not is_exact and len(timestamps) in (
            len(stamps),
            sum(times < stop - start - half_frame),
        ):
            nearest = np.arange(len(timestamps))
        elif not is_near.all():
            row = int(np.argmin(is_near))
            raise ValueError(
                f"{path} has {len(stamps)} frames for {len(timestamps)} rows, "
                f"and none for row {row} at {timestamps[row]:.3f} seconds."
            )
        stamps = stamps[nearest]

        stream.container.seek(int(stamps[0]), stream=stream)
        frames = _decode(stream)
        frame = next(frames, None)
        for row, stamp in enumerate(stamps):
            while frame is not None and frame.pts < stamp:
                frame = next(frames, None)
            if frame is None or frame.pts != stamp:
                raise ValueError(f"{path}: the frame for row {row} is damaged or out of order.")
            yield convert(frame)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        # A playlist under a clip's name must not reach the network.
        options = {"protocol_whitelist": "file"}
        # Before version 19, PyAV refuses a clip whose tags are not UTF-8.
        lenient: Any = (
            {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
        )
        with av.open(path, container_options=options, **lenient) as container:
            if not container.streams.video:
                raise ValueError(f"{path} has no video stream.")
            stream = container.streams.video[0]
            require_pixels(stream.codec_context.height, stream.codec_context.width)
            # Each core already has a worker.
            stream.codec_context.thread_count = 1
            yield stream
    except av.FFmpegError as error:
        raise ValueError(f"{path} cannot be decoded: {error.strerror}.") from None


def _decode(stream: Any) -> Iterator[Any]:
    for packet in stream.container.demux(stream):
        frames = packet.decode()
        if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
            raise ValueError(f"{stream.container.name} is damaged or cut short.")
        yield from frames


def _stamps_between(stream: Any, start: float, stop: float) -> np.ndarray:
    """The presentation times of frames, in the stream's units. Nothing is decoded."""
    low, high = start / stream.time_base, stop / stream.time_base
    stream.container.seek(max(0, int(low)), stream=stream)
    stamps = []
    for packet in stream.container.demux(stream):
        # Frames are stored in the order of decoding, and none is shown before it is decoded.
        if packet.dts is not None and packet.dts >= high:
            break
        if packet.pts is not None and low <= packet.pts < high and not packet.is_discard:
            stamps.append(packet.pts)
    return np.sort(stamps)


def _declared_seconds(stream: Any) -> float:
    if stream.duration:
        return float(stream.duration * stream.time_base)
    # The container's length is that of its longest stream, which may be the sound.
    is_alone = len(stream.container.streams) == 1
    return (stream.container.duration or 0) / av.time_base if is_alone else 0


def _centre_4_3(pixels: np.ndarray) -> np.ndarray:
    height, width = pixels.shape[:2]
    rows, columns = min(height, round(width * 3 / 4)), min(width, round(height * 4 / 3))
    top, left = (height - rows) // 2, (width - columns) // 2
    return pixels[top : top + rows, left : left + columns]
