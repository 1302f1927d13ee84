"""Frames from video files, one at a time, as arrays: RGB, or uint16 for deep grey video."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dlimp._base.extras import require
from dlimp._base.limits import require_pixels
from dlimp._base.sources import Frames

av = require("av", extra="video")

# A clip may end this many seconds before its header says, as trimmed ones do.
_SHORTFALL = 0.5
# Decoding on to a frame this near costs less than seeking to the keyframe before it.
_NEAR_FRAMES = 8


class _Packet(NamedTuple):
    pts: Any
    duration: int | None
    is_keyframe: bool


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
            yield _centre_4_3(_upright(last)) if crop_to_4_3 else _upright(last)
        if last is None:
            raise ValueError(f"{path} has no frames.")
        _require_whole(stream, last)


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
        return list(stamps[nearest].tolist())


def frames_at(
    path: str, stamps: Sequence[int], convert: Callable[[Any], np.ndarray] = as_pixels
) -> Iterator[np.ndarray]:
    """The frames with these times, as a decode of the whole clip would give them."""
    with _opened(path) as stream:
        frames: Iterator[Any] = iter(())
        frame = None
        for stamp in stamps:
            if frame is None or not 0 <= stamp - frame.pts <= _NEAR_FRAMES * (
                frame.duration or math.inf
            ):
                # A frame that is shown before its keyframe needs the frames before that too.
                for place in (stamp, min(stamp, stream.start_time or 0)):
                    stream.container.seek(place, stream=stream)
                    frames = _decode(stream)
                    frame = next(frames, None)
                    if frame is not None and frame.pts <= stamp:
                        break
            while frame is not None and frame.pts < stamp:
                frame = next(frames, None)
            if frame is None or frame.pts != stamp:
                seconds = float(stamp * stream.time_base)
                raise ValueError(f"{path}: the frame at {seconds:.3f} s is damaged or missing.")
            yield convert(frame)


def whole_clip(path: str) -> Frames:
    """Every frame. Only MP4 and Matroska files can be trusted to know each one's time."""

    @functools.cache
    def stamps() -> list[int] | None:
        with _opened(path) as stream:
            if not stream.container.format.name.startswith(("mov", "matroska")):
                return None
            packets = [
                _Packet(p.pts, p.duration, p.is_keyframe)
                for p in stream.container.demux(stream)
                if p.size and not p.is_discard
            ]
            found = sorted({packet.pts for packet in packets} - {None})
            if not packets or len(found) < len(packets) or not packets[0].is_keyframe:
                return None
            _require_whole(stream, max(packets, key=lambda packet: packet.pts))
            return found

    def positions() -> Sequence[int]:
        return range(len(stamps() or ()) or sum(1 for _ in all_frames(path)))

    def read(numbers: Sequence[int]) -> Iterator[np.ndarray]:
        if known := stamps():
            return frames_at(path, [known[number] for number in numbers], _upright)
        wanted, frames = set(numbers), itertools.islice(all_frames(path), numbers[-1] + 1)
        return (frame for number, frame in enumerate(frames) if number in wanted)

    return Frames(positions, read)


def frame_rate(path: str) -> float | None:
    with contextlib.suppress(ValueError), _opened(path) as stream:
        return float(stream.average_rate) if stream.average_rate else None
    return None


def _upright(frame: Any) -> np.ndarray:
    """Phones record upright clips sideways, and note the turn."""
    return np.rot90(as_pixels(frame), round(frame.rotation / 90))


def _require_whole(stream: Any, last: Any) -> None:
    """`last` is the last frame, or its packet."""
    if last.pts is not None:
        end = float((last.pts + (last.duration or 0)) * stream.time_base)
        if end < (declared := _declared_seconds(stream)) - _SHORTFALL:
            name = stream.container.name
            raise ValueError(f"{name} is cut short, at {end:.1f} of {declared:.1f} seconds.")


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
