"""Reads buffers, in which `data/` has all episodes end to end, and `meta/episode_ends` the ends."""

import functools
import math
import re
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from dlimp._base.keys import METADATA, Key, joined
from dlimp._base.notices import warn_once
from dlimp._base.sources import ORIGIN, Deferred, Handle, Options, Splits, Values
from dlimp._formats import arrays
from dlimp._formats.finding import stop_or_warn
from dlimp._formats.zarr import chunks
from dlimp._formats.zarr.buffers import ENDS, IS_ZARR_2, Buffer, buffers_in
from dlimp._media import images

# Arrays with such names are never blank throughout a healthy recording.
_NEVER_BLANK = re.compile(
    r"/(actions?|obs|timestamps?|(?!\w*grip)\w*(state|pos|pose|position|cloud|depth)s?)$"
)
_buffer = functools.lru_cache(maxsize=16)(Buffer)
forget = _buffer.cache_clear


def find(root: str, options: Options) -> Splits:
    forget()
    handles = []
    for path in buffers_in(root):
        buffer = _buffer(path)
        ends = _ends_of(buffer)
        wanted = [n for n in buffer.descriptions if n != ENDS and options.wants(_key(n))]
        lost = {name: _reported(buffer, name, ends, options) for name in wanted}
        lacking: list[list[str]] = [[] for _ in ends]
        for name, gaps in lost.items():
            for gap in gaps:
                first, last = np.searchsorted(ends, [gap.start, gap.stop - 1], "right")
                for names in lacking[first : last + 1]:
                    names += [] if name in names else [name]
        for number, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)):
            details = (number, start, stop, ends[-1], lacking[number])
            handles.append(Handle(path, f"episode {number}", details, root))
    return {"train": handles}


def read(handle: Handle, opened: ExitStack) -> Values:
    buffer, (number, start, stop, total, lacking) = _buffer(handle.path), handle.details
    count = buffer.descriptions[ENDS]["shape"][0]
    for name, description in buffer.descriptions.items():
        key, length = _key(name), (description["shape"] or [None])[0]
        # An array without rows, such as that of a sensor which was off, holds nothing to read.
        if name == ENDS or length == 0:
            continue
        try:
            array = buffer.array(name)
        except ValueError as error:
            yield key, Deferred.refusing(str(error))
            continue
        if name in lacking:
            yield key, Deferred.refusing(f"A chunk of {name} is missing. Finish its download.")
        elif key[0] == METADATA:
            # Some have a row for each episode, and others describe the whole buffer.
            rows = number if length == count else ...
            yield key, Deferred(functools.partial(array.__getitem__, rows))
        elif length != total:
            yield (
                key,
                Deferred.refusing(
                    f"Key {joined(key)!r} has {length} rows, but the episodes end at row {total}. "
                    "Leave it out with keys=."
                ),
            )
        else:
            yield key, _steps(key, array, range(start, stop))
    yield ORIGIN, handle.origin


def _ends_of(buffer: Buffer) -> list[int]:
    if (grid := buffer.grid(ENDS)).absent:
        raise FileNotFoundError(f"{_lack(buffer, ENDS, grid.absent, grid)}. Finish its download.")
    ends = np.asarray(buffer.array(ENDS)[:]).astype(np.int64).tolist()
    for start, stop in zip([0, *ends], ends, strict=False):
        if stop <= start:
            raise ValueError(f"{buffer.path}: {ENDS} must go up, but has {stop} after {start}.")
    return ends


def _reported(buffer: Buffer, name: str, ends: Sequence[int], options: Options) -> list[range]:
    """The rows of lost chunks, if reporting them is deferred. Otherwise that is done now."""
    is_data = name.startswith("data/")
    # `read` refuses an array of another length, for that reason.
    if not ends or (is_data and buffer.descriptions[name]["shape"][:1] != [ends[-1]]):
        return []
    grid = buffer.grid(name)
    empty = buffer.empty_shards(name, grid)
    lost = [grid.rows_of(range(place[0], place[0] + 1)) for place in empty]
    lost += _lost_rows(buffer, name, grid, ends) if grid.absent else []
    if not lost or (options.defers_missing and is_data):
        return lost
    problem = f"{_lack(buffer, name, grid.absent + len(empty), grid)}, as at row {lost[0].start}."
    stop_or_warn(
        f"{problem} Nothing suggests that they held only its fill value. If they did, write it "
        "again with write_empty_chunks=True, or leave it out with keys=.",
        "read them as that value",
        skip=options.skip_missing,
    )
    return []


def _lost_rows(buffer: Buffer, name: str, grid: chunks.Grid, ends: Sequence[int]) -> list[range]:
    description = buffer.descriptions[name]
    # Zarr 3 leaves out blank chunks, and always notes one of these. Zarr 2 stores all by default.
    may_omit = "dimension_separator" in description or "node_type" in description
    # Zarr 2 gives whatever was in memory for an absent chunk that has no fill value.
    if not may_omit or (IS_ZARR_2 and description.get("fill_value") is None):
        return grid.absent_rows()
    try:
        array = buffer.array(name)
    except ValueError:
        # `read` refuses it.
        return []
    if grid.stored:
        return chunks.lost_rows(array, grid, ends)
    if _NEVER_BLANK.search(name) or images.colour_axis(array, name) is not None:
        return grid.absent_rows()
    warn_once(
        f"{name} in {buffer.path} has no chunks, and so holds {array.fill_value} throughout. If it "
        "should not, finish its download."
    )
    return []


def _lack(buffer: Buffer, name: str, count: int, grid: chunks.Grid) -> str:
    return f"{name} in {buffer.path} lacks {count} of its {math.prod(grid.counts)} chunks"


def _steps(key: Key, array: Any, rows: range) -> Any:
    def as_pixels(frame: np.ndarray) -> np.ndarray:
        pixels = frame.astype(np.uint8)
        if (pixels != frame).any():
            raise ValueError(f"Key {joined(key)!r} begins as pixels of 0 to 255, but has others.")
        return pixels

    if array.dtype.kind == "f" and images.colour_axis(array, joined(key)) == -1 and array.ndim == 4:
        # PushT keeps whole levels as floats. The buffer's first frame decides for all episodes.
        first = array[0]
        if first.max() > 1 and (first == np.rint(first).clip(0, 255)).all():
            return arrays.frames_in(array, rows, as_pixels)
    return arrays.deferred(key, array, rows)


def _key(name: str) -> Key:
    group, *rest = name.split("/")
    return tuple(rest) if group == "data" else (METADATA, *rest)
