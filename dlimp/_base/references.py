"""Short strings that stand for images until they are fetched.

A reference holds no path, so it can only name a shard or a source that the caller already knows.
Its fields are hexadecimal, and the first is that one's id (16 digits).

- `@dlimp1:` is a range of a shard: the offset (12), the length (8) and the CRC-32C of the bytes
  (8). csrc/ranges.c reads the same fields.
- `@dlimp2:` is a frame of a source: the episode (8), the CRC-32C of the camera's key (8), and the
  frame's position in its file plus 2^63 (16). A frame of video adds its step (8) and the
  checksum of its packets, from the keyframe on (8).
"""

import binascii
import re
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from dlimp._base.keys import Key, joined

_RANGE = re.compile(rb"@dlimp1:([0-9a-f]{16})([0-9a-f]{12})([0-9a-f]{8})([0-9a-f]{8})")
_FRAME = re.compile(
    rb"@dlimp2:([0-9a-f]{16})([0-9a-f]{8})([0-9a-f]{8})([0-9a-f]{16})(?:([0-9a-f]{8})([0-9a-f]{8}))?"
)
# References of one camera in one episode differ only in so many digits at their end.
TAIL = 32
# An array of this dtype holds references to video, in their steps' order, with no object for each.
VIDEO = np.dtype("S72")
_VIDEO_PARTS = np.dtype([("head", f"S{VIDEO.itemsize - TAIL}"), ("tail", f"S{TAIL}")])


class Range(NamedTuple):
    target: str
    offset: int
    length: int
    checksum: int

    def to_string(self) -> bytes:
        return b"@dlimp1:%b%012x%08x%08x" % (self.target.encode(), *self[1:])


class Frame(NamedTuple):
    target: str
    episode: int
    camera: int
    position: int
    step: int | None = None
    checksum: int | None = None

    def to_string(self) -> bytes:
        place = (frame_start(self.target), self.episode, self.camera, self.position + 2**63)
        packets = b"" if self.checksum is None else b"%08x%08x" % (self.step or 0, self.checksum)
        return b"%b%08x%08x%016x" % place + packets


def frame_start(target: str) -> bytes:
    """What every reference to a frame of this source begins with."""
    return b"@dlimp2:" + target.encode()


def of_video(target: str, episode: int, camera: int, positions: Any, checksums: Any) -> np.ndarray:
    """As `Frame.to_string` for each step of an episode, but at once and as `VIDEO`."""
    tails = np.empty(len(positions), [("position", ">u8"), ("step", ">u4"), ("checksum", ">u4")])
    tails["position"] = np.asarray(positions, np.int64).view(np.uint64) ^ np.uint64(2**63)
    tails["step"], tails["checksum"] = np.arange(len(tails)), checksums
    return from_parts(b"%b%08x%08x" % (frame_start(target), episode, camera), tails)


def from_parts(heads: Any, tails: np.ndarray) -> np.ndarray:
    """As `VIDEO`, from one head or one for each, and tails that are still binary."""
    strings = np.empty(len(tails), _VIDEO_PARTS)
    strings["head"] = heads
    strings["tail"] = np.frombuffer(binascii.hexlify(tails.tobytes()), _VIDEO_PARTS["tail"])
    return strings.view(VIDEO)


def to_range(shard_id: str, offset: int, contents: bytes) -> bytes:
    return Range(shard_id, offset, len(contents), google_crc32c.value(contents)).to_string()


def camera_number(key: Key) -> int:
    return int(google_crc32c.value(joined(key).encode()))


def parse(string: bytes) -> Range | Frame | None:
    if match := _RANGE.fullmatch(string):
        return Range(match[1].decode(), int(match[2], 16), int(match[3], 16), int(match[4], 16))
    if match := _FRAME.fullmatch(string):
        episode, camera, position, *packets = (int(x, 16) for x in match.groups()[1:] if x)
        return Frame(match[1].decode(), episode, camera, position - 2**63, *packets)
    return None
