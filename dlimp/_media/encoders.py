"""Makes clips, from pixels or from the packets of a file, and joins clips into mp4 files."""

import contextlib
import io
import os
import sys
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from dlimp._media import clips, decoding, images, packets, resizing
from dlimp._media.packets import PacketIndex, av

# LeRobot's defaults. A frame then takes at most two packets to decode.
KEYFRAME_INTERVAL, AV1_PRESET, PIXEL_FORMAT = 2, 12, "yuv420p"
# Each core already has a worker. x264's output would also depend on its number of threads.
CODECS = {
    "av1": ("libsvtav1", {"preset": str(AV1_PRESET), "svtav1-params": "lp=2"}),
    "h264": ("libx264", {"threads": "1"}),
}
# The types of the units at which a decoder forgets all earlier frames.
_FRESH_STARTS = {"h264": (5,), "hevc": (19, 20)}

# SVT-AV1 would print twenty lines for each clip.
os.environ.setdefault("SVT_LOG", "1")


@dataclass(frozen=True)
class Clip:
    """An mp4 file in memory, in which frame n is shown at n / fps."""

    contents: bytes
    # How many frames it has, and how many at its start are there only for decoding the rest.
    count: int
    lead: int
    codec: str
    pixel_format: str
    # Clips with the same number can share a decoder.
    decoder: int
    # By how many frames decoding must run ahead of showing.
    delay: int
    # Whether it can be decoded straight after another clip.
    starts_afresh: bool

    def can_follow(self, first: "Clip") -> bool:
        """Whether it can join the file that `first` begins."""
        return self.starts_afresh and self.decoder == first.decoder and self.delay <= first.delay


def rgb_pixels(frame: np.ndarray | bytes, key: str, options: images.ImageOptions) -> np.ndarray:
    """A colour frame, decoded and resized, as an encoder takes it."""
    pixels = frame if isinstance(frame, np.ndarray) else _decoded(frame)
    size = options.size_for(key)
    if size is None or size == pixels.shape[:2]:
        return pixels
    return resizing.for_storage(pixels, key, size, options.fit)


def encode(frames: Iterable[np.ndarray], size: images.Size, fps: int, codec: str, crf: int) -> Clip:
    """Takes uint8 `[H, W, 3]` frames one at a time."""
    name, options = CODECS[codec]
    file = io.BytesIO()
    try:
        with av.open(file, "w", format="mp4") as container:
            options = {"g": str(KEYFRAME_INTERVAL), "crf": str(crf), **options}
            stream = container.add_stream(name, fps, options=options)
            (stream.height, stream.width), stream.pix_fmt = size, PIXEL_FORMAT
            start_encoder(stream)
            for number, pixels in enumerate(frames):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
                frame = frame.reformat(format=PIXEL_FORMAT, **clips.ONE_THREAD)
                frame.pts = number
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise ValueError(
            f"{name} cannot encode {size[0]}x{size[1]} frames ({error.strerror}). Resize them to "
            "even sides of at least 64, or choose the image format png."
        ) from None
    return _described(file.getvalue(), 0, fps)


def start_encoder(stream: Any) -> None:
    """Opens it at the caller's priority.

    Run as root, as in a container, SVT-AV1 gives its threads and the calling one the highest
    real-time priority. They, and all that they start later, would starve every other process.
    """
    if sys.platform != "linux":
        return
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    others = set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}
    try:
        stream.container.start_encoding()
    finally:
        for thread in map(int, set(os.listdir("/proc/self/task")) - others):
            with contextlib.suppress(ProcessLookupError):
                if os.sched_getscheduler(thread) == os.SCHED_FIFO:
                    os.sched_setscheduler(thread, policy, priority)


def cut(index: PacketIndex, stamps: Sequence[int], fps: int) -> Clip | None:
    """The frames with these times, packet for packet. None unless they follow one another."""
    frames = index.frames
    start = int(np.searchsorted(frames["stamp"], stamps[0]))
    wanted = frames[start : start + len(stamps)]
    if not index.header.is_addressable or not np.array_equal(wanted["stamp"], stamps):
        return None
    first, stop = int(wanted["first"][0]), int(wanted["last"].max()) + 1
    times = index.packets["stamp"]
    # Later frames that these refer to bring along those in between, so that the rate is constant.
    while True:
        last_shown = np.searchsorted(frames["stamp"], times[first:stop].max(), "right")
        if (needed := int(frames["last"][start:last_shown].max()) + 1) <= stop:
            break
        stop = needed
    # What is shown before the keyframe cannot be decoded from it, and nothing wanted refers to it.
    numbers = first + np.flatnonzero(times[first:stop] >= times[first])
    shown = np.argsort(np.argsort(times[numbers]))
    delay = int((np.arange(len(shown)) - shown).max())
    keyframes, file = set(frames["first"][start:last_shown].tolist()), io.BytesIO()
    with (
        packets.opened(index.path) as template,
        index.file(first, stop - 1) as source,
        av.open(file, "w", format="mp4") as container,
    ):
        stream = _stream_like(template, container, fps)
        for place, (number, time) in enumerate(zip(numbers.tolist(), shown.tolist(), strict=True)):
            packet = index.read(source, number)
            packet.is_keyframe = number in keyframes
            _mux(packet, stream, time, place - delay, fps)
    return _described(file.getvalue(), int((times[numbers] < stamps[0]).sum()), fps)


class Joiner:
    """Writes clips into one file, one after another. Each must be able to follow the first."""

    def __init__(self, path: str, first: Clip, fps: int) -> None:
        self.first, self._fps = first, fps
        self.frames = self.bytes = 0
        self._decoded = -first.delay
        # With its index in front, a browser can play the file while it loads.
        self._container = av.open(path, "w", format="mp4", options={"movflags": "faststart"})
        with _opened(first.contents) as template:
            self._stream = _stream_like(template, self._container, fps)

    def add(self, clip: Clip) -> int:
        """The number in the file of the first frame after the clip's lead."""
        with _opened(clip.contents) as stream:
            for time, packet in _timed_packets(stream, self._fps):
                _mux(packet, self._stream, self.frames + time, self._decoded, self._fps)
                self._decoded += 1
        start = self.frames + clip.lead
        self.frames += clip.count
        self.bytes += len(clip.contents)
        return start

    def close(self) -> None:
        self._container.close()


def _decoded(frame: bytes) -> np.ndarray:
    image = decoding.opened(frame)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


@contextlib.contextmanager
def _opened(contents: bytes) -> Iterator[Any]:
    with av.open(io.BytesIO(contents), format="mp4") as container:
        yield container.streams.video[0]


def _timed_packets(stream: Any, fps: int) -> Iterator[tuple[int, Any]]:
    """In the order of decoding, each with the number of its frame."""
    for packet in stream.container.demux(stream):
        if packet.size:
            yield round(packet.pts * stream.time_base * fps), packet


def _described(contents: bytes, lead: int, fps: int) -> Clip:
    with _opened(contents) as stream:
        context, timed = stream.codec_context, list(_timed_packets(stream, fps))
        codec = context.codec.canonical_name
        kinds = {kind for kind, _ in packets.units(timed[0][1], codec)}
        return Clip(
            contents,
            len(timed),
            lead,
            codec,
            context.pix_fmt,
            zlib.crc32(packets.settings_of(context)),
            max(place - time for place, (time, _) in enumerate(timed)),
            codec not in _FRESH_STARTS or not kinds.isdisjoint(_FRESH_STARTS[codec]),
        )


def _stream_like(template: Any, container: Any, fps: int) -> Any:
    # Opaque, since PyAV would otherwise look for an encoder with the decoder's name.
    stream = container.add_stream_from_template(template, opaque=True)
    stream.time_base = Fraction(1, fps)
    return stream


def _mux(packet: Any, stream: Any, shown: int, decoded: int, fps: int) -> None:
    packet.stream, packet.time_base = stream, Fraction(1, fps)
    packet.pts, packet.dts, packet.duration = shown, decoded, 1
    stream.container.mux(packet)
