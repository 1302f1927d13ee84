"""Tells an episode from any other by what was recorded, wherever it lies and however it is edited.

An identity is `RECORDING-DETAILS`, two digests. Datasets store them, so they must never change.
The first is of the numbers that move, which outlast new labels, new names for keys, and video that
is encoded again. If none move, it is of all but the instruction.
"""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import google_crc32c
import numpy as np

from dlimp._base import episodes
from dlimp._base.episodes import Column
from dlimp._base.keys import INSTRUCTION, METADATA, Key, joined
from dlimp._base.sources import ORIGIN, Deferred, Frames
from dlimp._media import images

# These change when LeRobot deletes an earlier episode, or when a file is moved.
_PLACES = {ORIGIN, ("index",), ("episode_index",), ("task_index",)}
# Anything that changes less often, such as a reward, is shared by many episodes.
_FEWEST_CHANGES = 8
# How many of a step's values are looked at for that.
_SAMPLED = 256
_END_BYTES = 2**10


class Identity:
    def __init__(self) -> None:
        # The rows and the digest of each key that moves.
        self._motion: list[tuple[int, bytes]] = []
        self._labels: list[bytes] = []
        self._values: list[bytes] = []

    def watched(self, key: Key, value: Any) -> Any:
        """Notes a value of the input. An iterator is noted while the one returned is consumed."""
        if isinstance(value, Iterator):
            return self._passing(value)
        if isinstance(value, Frames):
            self._values.append(_digest(_of_camera(value)))
        elif key not in _PLACES:
            rows = (value if isinstance(value, Column) else episodes.as_column(key, value)).rows
            parts = rows.flat if rows.dtype == object else [rows]
            own = self._labels if key == (INSTRUCTION,) else self._values
            own.append(_digest(map(_checksum, parts)))
            if _moves(key, rows):
                # A conversion may cast them.
                with np.errstate(over="ignore"):
                    self._motion.append((len(rows), _checksum(rows.astype("<f4", copy=False))))
        return value

    def of(self, length: int) -> str:
        """For an episode with so many steps. Its last one may lack an action."""
        motion = [digest for rows, digest in self._motion if abs(rows - length) <= 1]
        recording = _digest(sorted(motion or self._values))
        details = _digest(sorted([*self._values, *self._labels]))
        return f"{recording.hex()[:16]}-{details.hex()[:8]}"

    def _passing(self, frames: Iterator[Any]) -> Iterator[Any]:
        checksums = []
        for frame in frames:
            checksums.append(_checksum(frame))
            yield frame
        self._values.append(_digest(checksums))


def of_values(values: Iterable[tuple[Key, Any]]) -> str:
    """A quicker digest of what a format gives: no labels, no video, and one frame of a camera."""
    identity = Identity()
    for key, value in values:
        if isinstance(value, Frames):
            if not value.path:
                identity._values += map(_checksum, value.read(value.positions()[:1]))
        elif not isinstance(value, Iterator):
            # A key that cannot be read may well be left out later.
            with contextlib.suppress(ValueError):
                identity.watched(key, value.load() if isinstance(value, Deferred) else value)
    return _digest(sorted(identity._values)).hex() if identity._values else ""


def recording_of(identity: str) -> str:
    return identity.partition("-")[0]


def _moves(key: Key, rows: np.ndarray) -> bool:
    """Whether they are numbers that keep changing, and not evenly as a clock does."""
    if key[0] == METADATA or rows.dtype.kind != "f" or len(rows) <= _FEWEST_CHANGES:
        return False
    if images.array_pixels(rows.dtype, rows.shape[1:], joined(key)):
        return False
    steps = rows.reshape(len(rows), rows[0].size)[:, :: rows[0].size // _SAMPLED + 1]
    with np.errstate(all="ignore"):
        steps = np.nan_to_num(steps.astype("<f4"))
        is_even = np.allclose(steps, np.linspace(steps[0], steps[-1], len(steps)), atol=1e-4)
    return not is_even and (steps[1:] != steps[:-1]).any(1).sum() >= _FEWEST_CHANGES


def _of_camera(frames: Frames) -> Iterator[bytes]:
    """The packets of a video, which need no decoding, or the first, middle and last frame."""
    positions = frames.positions()
    yield len(positions).to_bytes(8, "little")
    if not len(positions):
        return
    if checksums := frames.checksums(positions):
        yield np.array(checksums, "<u4").tobytes()
    else:
        steps = sorted({0, len(positions) // 2, len(positions) - 1})
        yield from map(_checksum, frames.read([positions[step] for step in steps]))


def _checksum(value: bytes | np.ndarray) -> bytes:
    """Only the ends of a large value are hashed, since its CRC-32C is many times quicker."""
    data = value if isinstance(value, bytes) else np.ascontiguousarray(value).reshape(-1).view("u1")
    ends = bytes(data[:_END_BYTES]) + bytes(data[-_END_BYTES:])
    return _digest([b"%d %d " % (len(data), google_crc32c.extend(0, data)), ends])


def _digest(parts: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()
