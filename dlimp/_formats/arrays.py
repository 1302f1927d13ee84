"""For formats of plain arrays: reading them late, and telling which have a row for each step."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dlimp._base.episodes import Column
from dlimp._base.keys import INSTRUCTION, METADATA, Key, joined
from dlimp._base.notices import notice
from dlimp._base.sources import Deferred, Frames
from dlimp._media import images

_ACTION = re.compile(r"(^|[/_.])(act|action)s?($|[/_.])", re.IGNORECASE)
# What a step leads to. A recording that ends on an observation has one fewer of these.
_OUTCOME = re.compile(
    r"(^|[/_.])(rew|reward|done|terminal|terminated|termination|truncated|truncation|timeout"
    r"|discount|success)s?($|[/_.])",
    re.IGNORECASE,
)
# A compressed chunk can span many frames, so neighbours are read together, up to this size.
_BLOCK_BYTES = 2**26


def deferred(key: Key, array: Any, rows: range | None = None) -> Deferred | Frames:
    """Some rows of anything with `shape`, `dtype` and slicing, which is not read before need."""
    if not array.shape:
        return Deferred(lambda: array[()])
    rows = range(array.shape[0]) if rows is None else rows
    if (
        rows
        and key[0] != METADATA
        and images.array_pixels(array.dtype, array.shape[1:], joined(key))
    ):
        return frames_in(array, rows)
    return Deferred(lambda: array[rows.start : rows.stop], len(rows))


def frames_in(array: Any, rows: range, convert: Callable[[Any], Any] = np.asarray) -> Frames:
    most = max(1, _BLOCK_BYTES // max(1, array.dtype.itemsize * math.prod(array.shape[1:])))

    def read(positions: Sequence[int]) -> Iterator[Any]:
        runs = itertools.groupby(enumerate(positions), lambda p: (p[1] - p[0], p[0] // most))
        for _, run in runs:
            numbers = [position for _, position in run]
            yield from map(convert, array[numbers[0] : numbers[-1] + 1])

    return Frames(lambda: rows, read, len(rows))


class TimeAxis:
    """Decides from lengths alone, so that a key comes out the same whichever others are read."""

    def __init__(self, values: Mapping[Key, Any], is_loose: bool, last_action: str | None) -> None:
        lengths = {key: _length(value) for key, value in values.items() if key[0] != METADATA}
        self._lengths = {key: length for key, length in lengths.items() if length is not None}
        self._is_loose, self._last_action = is_loose, last_action
        self._steps = _count_steps(self._lengths)
        self._short = [
            key
            for key, length in self._lengths.items()
            if length == self._steps - 1 and _is_per_action(key)
        ]
        # An array without rows, such as that of a sensor which was off, holds nothing to read.
        self.empty = {k for k, n in self._lengths.items() if self._steps and not n} - {*self._short}
        self.length = self._steps - bool(self._short and last_action in (None, "drop"))
        if last_action and not self._short:
            notice("last_action= does nothing, since every observation has an action.")

    def place(self, key: Key) -> Key:
        return (METADATA, *key) if self._is_constant(key) and key != (INSTRUCTION,) else key

    def fit(self, key: Key, value: Any) -> Any:
        """The loaded value with a row for each step, or with none if it is constant."""
        length = self._lengths.get(key)
        if self._is_constant(key):
            value = value[0] if length else value
            return (
                np.repeat(np.asarray(value)[None], self.length, 0)
                if key == (INSTRUCTION,)
                else value
            )
        if length is None:
            return value
        if length != self._steps and key not in self._short:
            witness = next(joined(k) for k in self._lengths if self._lengths[k] == self._steps)
            raise ValueError(
                f"Key {joined(key)!r} has {length} rows, but key {witness!r} has {self._steps}. "
                "If one describes the whole episode, store it under traj_metadata. Or leave it "
                "out with keys=."
            )
        if length > self.length and _OUTCOME.search(joined(key)) and _is_set(value, -1):
            if self._last_action is None and not _is_set(value, slice(-1)):
                # The episode's only reward or flag is what its last action led to.
                return value[1:]
            notice(
                f"Dropping the last observation loses the last value of {joined(key)!r}, which is "
                "not 0. To keep both, pass last_action='zero' or last_action='repeat'."
            )
        # A column is a camera that was encoded as it was read, up to `Frames.kept`.
        if length == self.length or isinstance(value, Column):
            return value
        return value[: self.length] if length > self.length else self._one_longer(key, value)

    def _is_constant(self, key: Key) -> bool:
        length = self._lengths.get(key)
        has_steps = length == self._steps or key in self._short
        return self._is_loose and key[0] != METADATA and length in (None, 1) and not has_steps

    def _one_longer(self, key: Key, rows: Any) -> Any:
        # A reward or a flag that is repeated would count twice.
        repeats = self._last_action == "repeat" and _ACTION.search(joined(key))
        if repeats and not len(rows):
            raise ValueError("It has no action to repeat. Pass last_action='zero', or skip it.")
        if isinstance(rows, list) or rows.dtype == object:
            return [*rows, rows[-1] if repeats else b""]
        return np.concatenate(
            [rows, rows[-1:] if repeats else np.zeros((1, *rows.shape[1:]), rows.dtype)]
        )


def may_be_fitted(key: Key, frames: Frames) -> bool:
    """Whether `TimeAxis.fit` might add a frame to them or take them for a constant."""
    return frames.length is not None and (frames.length == 1 or _is_per_action(key))


def _is_per_action(key: Key) -> bool:
    return bool(_ACTION.search(joined(key)) or _OUTCOME.search(joined(key)))


def _is_set(value: Any, rows: int | slice) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and bool(value[rows].any())


def _length(value: Any) -> int | None:
    if isinstance(value, Deferred | Frames):
        return value.length
    return len(value) if isinstance(value, list) or np.ndim(value) else None


def _count_steps(lengths: dict[Key, int]) -> int:
    if not lengths:
        raise ValueError("No array has a time axis.")
    actions = [length for key, length in lengths.items() if _ACTION.search(joined(key))]
    if actions:
        return max(actions) + (max(actions) + 1 in lengths.values())
    counts = Counter(length for length in lengths.values() if length > 1)
    return max(counts, key=lambda length: (counts[length], length), default=max(lengths.values()))
