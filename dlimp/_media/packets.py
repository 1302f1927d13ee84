"""Where the packets of a video file lie, and which of them each frame needs. Nothing is decoded.

A file's index is kept in the cache folder for as long as the file stays as it is.
"""

import contextlib
import io
import json
import os
import threading
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import cachetools
import numpy as np

from dlimp._base import storage
from dlimp._base.extras import require
from dlimp._base.limits import require_pixels

av = require("av", extra="video")
AV_VERSION = int(av.__version__.split(".")[0])

_VERSION = 2
_KEPT_BYTES = 2**26
_PACKET = [("offset", "<i8"), ("stamp", "<i8"), ("size", "<u4"), ("checksum", "<u4")]
# The packets of a frame run from that of its keyframe to its own.
_FRAME = [("stamp", "<i8"), ("first", "<i4"), ("last", "<i4")]
# What a decoder takes from the container, besides its extra data.
_SETTINGS = (
    *("name", "width", "height", "pix_fmt"),
    *("colorspace", "color_range", "color_primaries", "color_trc"),
)
# For each codec, how to get a unit's type from its first byte, and the types of parameter sets.
_PARAMETER_SETS = {"h264": (0, 0x1F, (7, 8)), "hevc": (1, 0x3F, (32, 33, 34))}


@dataclass(frozen=True)
class Header:
    # Files with the same number can share a decoder.
    decoder: int
    height: int
    width: int
    # In seconds: the unit of stamps, where the last frame ends, and where the container says so.
    tick: float
    end: float
    declared_end: float
    # Whether the packets' bytes are all that a decoder needs. Otherwise it needs the container.
    is_addressable: bool
    # Whether every frame has a time of its own, and the first can be decoded.
    is_timed: bool


@dataclass(frozen=True, eq=False)
class PacketIndex:
    path: str
    header: Header
    # In the order of decoding, and in the order of showing.
    packets: np.ndarray
    frames: np.ndarray

    def find(self, stamp: int) -> tuple[int, int]:
        """The numbers of the first and last packet of the frame with this time."""
        place = np.searchsorted(self.frames["stamp"], stamp)
        if place == len(self.frames) or self.frames["stamp"][place] != stamp:
            raise self.fault(stamp, "is missing")
        return self.frames[place].item()[1:]

    def checksums(self, stamps: Sequence[int]) -> list[int]:
        """Of each frame's packets, wherever in a file they lie. Tables hold them."""
        packets, spans = self.packets["checksum"], map(self.find, stamps)
        return [zlib.crc32(packets[first : last + 1].tobytes()) for first, last in spans]

    def file(self, first: int, last: int) -> Any:
        """Opened to read these packets. A bucket sends them all in one reply."""
        if not storage.is_bucket(self.path):
            return open(self.path, "rb", buffering=0)
        file, (start, end) = storage.open_binary(self.path), self.packets[[first, last]]
        file.hold(int(start["offset"]), int(end["offset"]) + int(end["size"]))
        return file

    def read(self, file: io.FileIO, number: int) -> Any:
        """A packet, with its time, from the open file."""
        offset, stamp, size, checksum = self.packets[number].item()
        packet = av.Packet(size)
        file.seek(offset)
        if file.readinto(packet) != size or zlib.crc32(packet) != checksum:
            raise self.fault(stamp, "has changed since it was indexed")
        packet.pts = stamp
        return packet

    def fault(self, stamp: int, problem: str) -> ValueError:
        seconds = stamp * self.header.tick
        return ValueError(f"{self.path}: the frame at {seconds:.3f} s {problem}. Restore the file.")


def index_of(path: str) -> PacketIndex:
    if not storage.exists(path):
        raise ValueError(f"{path} is missing.")
    return _index_at(path, tuple(storage.stamp(path)))


@cachetools.cached(
    cachetools.LRUCache(_KEPT_BYTES, lambda i: 2048 + i.packets.nbytes + i.frames.nbytes),
    lock=threading.Lock(),
)
def _index_at(path: str, stamp: tuple[Any, ...]) -> PacketIndex:
    file = storage.packets_path(path)
    # Another FFmpeg may give the same packets other times.
    state = [_VERSION, av.__version__, *stamp]
    unusable = (EOFError, LookupError, OSError, RuntimeError, ValueError, zipfile.BadZipFile)
    # Not `np.load`, whose parser on Python 3.11 fails if two threads run it at once.
    with contextlib.suppress(*unusable), zipfile.ZipFile(file) as stored:
        note = json.loads(stored.read("note"))
        if note["state"] == state:
            packets = np.frombuffer(stored.read("packets"), _PACKET)
            frames = np.frombuffer(stored.read("frames"), _FRAME)
            return PacketIndex(path, Header(**note["header"]), packets, frames)
    is_settled, index = storage.is_settled(list(stamp)), _scan(path)
    if is_settled:
        # The file only saves time.
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(file), exist_ok=True)
            with storage.creating(file) as output, zipfile.ZipFile(output, "w") as stored:
                stored.writestr(
                    "note", json.dumps({"state": state, "header": asdict(index.header)})
                )
                stored.writestr("packets", index.packets.tobytes())
                stored.writestr("frames", index.frames.tobytes())
    return index


def _scan(path: str) -> PacketIndex:
    packets, frames, keyframes = list[Any](), list[Any](), list[tuple[int, int]]()
    with opened(path) as stream:
        codec, container = stream.codec_context, stream.container.format.name
        extra, end = bytes(codec.extradata or b""), 0
        is_addressable = container.startswith("mov")
        is_timed = container.startswith(("mov", "matroska"))
        for packet in stream.container.demux(stream):
            if not packet.size or packet.is_corrupt:
                continue
            if packet.pts is None:
                is_timed = is_addressable = False
                continue
            if packet.is_keyframe:
                keyframes.append((len(packets), packet.pts))
                is_addressable &= not _changes_settings(packet, codec.name, extra)
            if not packet.is_discard:
                # A frame that is shown before its keyframe needs the keyframe before that.
                first = next((n for n, stamp in reversed(keyframes) if stamp <= packet.pts), 0)
                frames.append((packet.pts, first, len(packets)))
                end = max(end, packet.pts + (packet.duration or 0))
                is_timed &= bool(keyframes)
            packets.append((packet.pos or 0, packet.pts, packet.size, zlib.crc32(packet)))
        tick = float(stream.time_base)
        header = Header(
            zlib.crc32(settings_of(codec)),
            *(codec.height, codec.width, tick, end * tick, declared_seconds(stream)),
            is_addressable,
            is_timed and 0 < len(frames) == len({frame[0] for frame in frames}),
        )
    return PacketIndex(path, header, np.array(packets, _PACKET), np.array(sorted(frames), _FRAME))


def _changes_settings(packet: Any, codec: str, extra: bytes) -> bool:
    """Joined clips can bring their own, which a decoder would keep for the next file."""
    if getattr(packet, "has_sidedata", lambda _: False)("new_extradata"):
        return True
    return any(
        kind in _PARAMETER_SETS[codec][2] and bytes(unit).rstrip(b"\0") not in extra
        for kind, unit in units(packet, codec)
    )


def units(packet: Any, codec: str) -> Iterator[tuple[int, memoryview]]:
    """The type and bytes of each unit in a packet of H.264 or HEVC. Other codecs give none."""
    shift, mask, kinds = _PARAMETER_SETS.get(codec, (0, 0, ()))
    contents, start = memoryview(packet), 4
    while kinds and start < len(contents):
        stop = start + int.from_bytes(contents[start - 4 : start], "big")
        yield contents[start] >> shift & mask, contents[start:stop]
        start = stop + 4


def settings_of(codec: Any) -> bytes:
    """All that a decoder takes from the container."""
    settings = str([getattr(codec, name, None) for name in _SETTINGS])
    return settings.encode() + bytes(codec.extradata or b"")


@contextlib.contextmanager
def opened(path: str) -> Iterator[Any]:
    """The file's video stream."""
    try:
        # A playlist under a clip's name must not reach the network.
        options = {"protocol_whitelist": "none" if storage.is_remote(path) else "file"}
        # Before version 19, PyAV refuses a clip whose tags are not UTF-8.
        lenient: Any = {"metadata_errors": "ignore"} if AV_VERSION < 19 else {}
        with (
            storage.for_library(path) as file,
            av.open(file, container_options=options, **lenient) as container,
        ):
            if not container.streams.video:
                raise ValueError(f"{path} has no video stream.")
            stream = container.streams.video[0]
            require_pixels(stream.codec_context.height, stream.codec_context.width)
            # Each core already has a worker.
            stream.codec_context.thread_count = 1
            yield stream
    except av.FFmpegError as error:
        raise ValueError(f"{path} cannot be decoded: {error.strerror}.") from None


def declared_seconds(stream: Any) -> float:
    if stream.duration:
        return float(stream.duration * stream.time_base)
    # The container's length is that of its longest stream, which may be the sound.
    is_alone = len(stream.container.streams) == 1
    return (stream.container.duration or 0) / av.time_base if is_alone else 0
