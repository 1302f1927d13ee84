"""Where the packets of a video file lie, and which of them each frame needs. Nothing is decoded.

A file's index is kept in the cache folder for as long as the file stays as it is.
"""

import contextlib
import io
import json
import os
import struct
import threading
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cachetools
import numpy as np

from dlimp._base import mapping, storage
from dlimp._base.buckets import Range
from dlimp._base.extras import is_unix, require
from dlimp._base.limits import require_pixels

av = require("av", extra="video")
AV_VERSION = int(av.__version__.split(".")[0])

_VERSION = 3
_KEPT_BYTES = 2**26
# A larger index is mapped, and so takes none of the process's own memory.
_MOST_READ = 2**16
# The counts of packets and of frames, and the checksum of all before it.
_ENDING = struct.Struct("<QQI")
_PACKET = np.dtype([("offset", "<i8"), ("stamp", "<i8"), ("size", "<u4"), ("checksum", "<u4")])
# The packets of a frame run from that of its keyframe to its own.
_FRAME = np.dtype([("stamp", "<i8"), ("first", "<i4"), ("last", "<i4")])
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
    # Those of `frames` end to end, which a search would otherwise copy.
    stamps: np.ndarray

    def find(self, stamp: int) -> tuple[int, int]:
        """The numbers of the first and last packet of the frame with this time."""
        place = self.stamps.searchsorted(stamp)
        if place == len(self.stamps) or self.stamps[place] != stamp:
            raise self.fault(stamp, "is missing")
        return self.frames[place].item()[1:]

    def checksums(self, stamps: Sequence[int]) -> list[int]:
        """Of each frame's packets, wherever in a file they lie. Tables hold them."""
        places = self.stamps.searchsorted(stamps).clip(max=len(self.stamps) - 1)
        if not len(self.stamps) or self.stamps[places].tolist() != list(stamps):
            list(map(self.find, stamps))
        return self.checksums_at(places)

    def checksums_at(self, places: np.ndarray | slice) -> list[int]:
        """For these of `frames`."""
        firsts, lasts = (self.frames[name][places].tolist() for name in ("first", "last"))
        low = min(firsts, default=0)
        own = self.packets["checksum"][low : max(lasts, default=0) + 1].tobytes()
        spans = zip(firsts, lasts, strict=True)
        return [zlib.crc32(own[4 * (first - low) : 4 * (last + 1 - low)]) for first, last in spans]

    def file(self, first: int, last: int) -> Any:
        """Opened to read these packets. A bucket sends them all in one reply."""
        if not storage.is_bucket(self.path):
            return open(self.path, "rb", buffering=0)
        file = storage.open_binary(self.path)
        file.hold(*self.range_of(first, last)[1:])
        return file

    def range_of(self, first: int, last: int) -> Range:
        start, end = self.packets[[first, last]]
        return Range(self.path, int(start["offset"]), int(end["offset"]) + int(end["size"]))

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
    try:
        stamp = storage.stamp(path)
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(f"{path} is missing.") from None
    return _index_at(path, tuple(stamp))


def index_at_hand(path: str) -> PacketIndex | None:
    """None if it would first have to be read."""
    # A stamp can take a request, for which other threads need not wait.
    key = (path, tuple(storage.stamp(path)))
    with _lock:
        return _indexes.get(key)


def _weight(index: PacketIndex) -> int:
    size = index.packets.nbytes + index.frames.nbytes + index.stamps.nbytes
    return 2048 + (size if size <= _MOST_READ or index.packets.flags.owndata else 2048)


_indexes = cachetools.LRUCache[Any, PacketIndex](_KEPT_BYTES, _weight)
_lock = threading.Lock()


@cachetools.cached(_indexes, lock=_lock)
def _index_at(path: str, stamp: tuple[Any, ...]) -> PacketIndex:
    file = storage.packets_path(path)
    # Another FFmpeg may give the same packets other times.
    state = [_VERSION, av.__version__, *stamp]
    with contextlib.suppress(OSError, ValueError, struct.error):
        return _stored(file, path, state)
    is_settled, index = storage.is_settled(list(stamp)), _scan(path)
    if is_settled:
        note = json.dumps({"state": state, "header": vars(index.header)}).encode()
        parts = [index.packets.tobytes(), index.frames.tobytes(), index.stamps.tobytes(), note]
        contents = b"".join(parts)
        ending = _ENDING.pack(len(index.packets), len(index.frames), zlib.crc32(contents))
        # The file only saves time.
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(file), exist_ok=True)
            with storage.creating(file) as output:
                output.writelines([contents, ending])
    return index


def _stored(file: str, path: str, state: list[Any]) -> PacketIndex:
    """It holds the three arrays, a note in JSON, and `_ENDING`."""
    with open(file, "rb") as opened:
        is_large = is_unix() and os.fstat(opened.fileno()).st_size > _MOST_READ
        contents = memoryview(mapping.mapped(opened) if is_large else opened.read()).cast("B")
    packets, frames, checksum = _ENDING.unpack(contents[-_ENDING.size :])
    contents, arrays = contents[: -_ENDING.size].toreadonly(), []
    if zlib.crc32(contents) != checksum:
        raise ValueError(file)
    for dtype, count in ((_PACKET, packets), (_FRAME, frames), (np.dtype("<i8"), frames)):
        arrays.append(np.frombuffer(contents, dtype, count))
        contents = contents[arrays[-1].nbytes :]
    if (note := json.loads(bytes(contents)))["state"] != state:
        raise ValueError(file)
    return PacketIndex(path, Header(**note["header"]), *arrays)


def _scan(path: str) -> PacketIndex:
    packets, frames, keyframes = list[Any](), list[Any](), list[tuple[int, int]]()
    with opened(path) as stream:
        codec, container = stream.codec_context, stream.container.format.name
        extra, end = bytes(codec.extradata or b""), 0
        is_addressable = container.startswith("mov")
        is_timed = container.startswith(("mov", "matroska"))
        name = codec.name
        for packet in stream.container.demux(stream):
            size, time = packet.size, packet.pts
            if not size or packet.is_corrupt:
                continue
            if time is None:
                is_timed = is_addressable = False
                continue
            if packet.is_keyframe:
                keyframes.append((len(packets), time))
                is_addressable = is_addressable and not _changes_settings(packet, name, extra)
            if not packet.is_discard:
                # A frame that is shown before its keyframe needs the keyframe before that.
                if keyframes and keyframes[-1][1] <= time:
                    first = keyframes[-1][0]
                else:
                    first = next((n for n, stamp in reversed(keyframes) if stamp <= time), 0)
                    is_timed &= bool(keyframes)
                frames.append((time, first, len(packets)))
                end = max(end, time + (packet.duration or 0))
            packets.append((packet.pos or 0, time, size, zlib.crc32(packet)))
        tick = float(stream.time_base)
        header = Header(
            zlib.crc32(settings_of(codec)),
            *(codec.height, codec.width, tick, end * tick, declared_seconds(stream)),
            is_addressable,
            is_timed and 0 < len(frames) == len({frame[0] for frame in frames}),
        )
    shown = np.array(sorted(frames), _FRAME)
    return PacketIndex(path, header, np.array(packets, _PACKET), shown, shown["stamp"].copy())


def _changes_settings(packet: Any, codec: str, extra: bytes) -> bool:
    """Joined clips can bring their own, which a decoder would keep for the next file."""
    if getattr(packet, "has_sidedata", lambda _: False)("new_extradata"):
        return True
    for kind, unit in units(packet, codec) if codec in _PARAMETER_SETS else ():
        if kind in _PARAMETER_SETS[codec][2] and bytes(unit).rstrip(b"\0") not in extra:
            return True
    return False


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
