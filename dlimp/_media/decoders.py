"""Decodes chosen frames of a video file from their packets, on decoders that serve any file."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dlimp._base import storage
from dlimp._base.notices import warn_once
from dlimp._media.packets import PacketIndex, av, opened

# Decoding this many packets for each frame that is used calls for a warning.
_WASTEFUL = 10
_RETRIES = 8
_MOST_IDLE = storage.FRAMES_AT_ONCE

_idle: collections.deque[tuple[Any, Any]] = collections.deque(maxlen=_MOST_IDLE)
_lock = threading.Lock()


def decoded(index: PacketIndex, stamps: Sequence[int], *, shares: bool = True) -> Iterator[Any]:
    """The frames with these times, as a decode of the whole file would give them.

    Ascending times decode each packet once. A decoder also gives frames its file's rotation, so
    whoever reads that must not share one.
    """
    kind = index.header.decoder if shares else index
    for first, last, wanted in _runs(index, stamps):
        done, start = 0, time.perf_counter()
        for begin in _starts(index, first):
            with contextlib.closing(_run(index, kind, begin, last)) as frames:
                for frame in frames:
                    while done < len(wanted) and frame.pts == wanted[done] and not frame.is_corrupt:
                        done += 1
                        if done == len(wanted):
                            _warn_if_wasteful(index, last + 1 - first, done, start)
                        yield frame
                    if done == len(wanted):
                        break
            if done == len(wanted):
                break
        else:
            raise index.fault(wanted[done], "is damaged")


def ranges(index: PacketIndex | None, stamps: Sequence[int]) -> list[Any] | None:
    """The bytes that `decoded` will read, if that is known."""
    if not (index and index.header.is_addressable and index.header.is_timed):
        return None
    return [index.range_of(first, last) for first, last, _ in _runs(index, stamps)]


def in_sequence(stream: Any) -> Iterator[Any]:
    for packet in stream.container.demux(stream):
        frames = packet.decode()
        if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
            raise ValueError(f"{stream.container.name} is damaged or cut short.")
        yield from frames


def _runs(index: PacketIndex, stamps: Sequence[int]) -> list[tuple[int, int, list[int]]]:
    """The first and last packet of each stretch that is decoded in one go, and its frames."""
    runs: list[tuple[int, int, list[int]]] = []
    for stamp in stamps:
        first, last = index.find(stamp)
        wanted: list[int] = []
        if runs and runs[-1][2][-1] <= stamp and runs[-1][0] <= first <= runs[-1][1] + 1:
            first, stop, wanted = runs.pop()
            last = max(last, stop)
        wanted.append(stamp)
        runs.append((first, last, wanted))
    return runs


def _starts(index: PacketIndex, first: int) -> Iterator[int]:
    """Ever earlier keyframes: with intra refresh, a picture is whole only some way after one."""
    yield first
    keyframes = np.unique(index.frames["first"])
    yield from keyframes[keyframes < first][: -_RETRIES - 1 : -1].tolist()


def _run(index: PacketIndex, kind: Any, first: int, last: int) -> Any:
    if not index.header.is_addressable:
        with opened(index.path) as stream:
            stream.container.seek(int(index.packets["stamp"][first]), stream=stream)
            yield from in_sequence(stream)
        return
    with index.file(first, last) as file, _decoder(index.path, kind) as decoder:
        try:
            for number in range(first, last + 1):
                packet = index.read(file, number)
                yield from decoder.decode(packet)
            yield from decoder.decode(None)
        except av.FFmpegError:
            raise index.fault(packet.pts, "is damaged") from None


@contextlib.contextmanager
def _decoder(path: str, kind: Any) -> Iterator[Any]:
    """It holds no file. One that has failed is not used again."""
    with _lock:
        entry = next((entry for entry in _idle if entry[0] == kind), None)
        if entry:
            _idle.remove(entry)
    if entry is None:
        with opened(path) as stream:
            entry = kind, stream.codec_context
            stream.codec_context.open()
    with contextlib.suppress(GeneratorExit):
        yield entry[1]
    entry[1].flush_buffers()
    with _lock:
        _idle.append(entry)


def _warn_if_wasteful(index: PacketIndex, packets: int, frames: int, start: float) -> None:
    if packets > _WASTEFUL * frames:
        usual = (index.frames["last"] - index.frames["first"]).mean() + 1
        each = 1000 * (time.perf_counter() - start) / packets
        if usual > _WASTEFUL:
            warn_once(
                f"The keyframes of {index.path} lie far apart, so a random frame takes "
                f"{usual * each:.1f} ms to decode, {usual:.0f} times as long as one in sequence. "
                "Pass resize= or image_format= to from_path, which decodes each frame once.",
                topic="keyframes",
            )
