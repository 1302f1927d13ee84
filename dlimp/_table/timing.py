"""`rate=` and `interpolate=`: windows whose steps take one length of time on every table."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlimp._base import selection, trees
from dlimp._base.arguments import positive_number
from dlimp._base.keys import read_globs
from dlimp._base.notices import warn_once
from dlimp._base.trees import Path, Tree
from dlimp._numeric import arrays, rotations
from dlimp._table.frame_table import FrameTable

# Gives for a table's number, by key, the first dimension of each rotation and its form.
Poses = Callable[[int], dict[str, Sequence[tuple[int, str]]]]
# In steps. A rate such as 30000 / 1001 is not exact as a float.
_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Timing:
    rate: float | None
    # That of each table.
    fps: Sequence[float | None]
    interpolate: Sequence[str]

    @staticmethod
    def read(tables: Sequence[FrameTable], rate: Any, interpolate: Any) -> "Timing":
        fps = [table.fps for table in tables]
        if rate is None and interpolate:
            raise ValueError("interpolate= needs rate=, the steps a second to interpolate to.")
        if rate is not None and None in fps:
            number = fps.index(None)
            raise ValueError(
                f"rate= needs the frame rate of table {number} ({tables[number].name}), which is "
                "not known. Set it, as in `table.fps = 10`."
            )
        globs = read_globs(None if interpolate is True else interpolate or [])
        return Timing(None if rate is None else positive_number("rate", rate), fps, globs)

    @property
    def of_windows(self) -> float | None:
        """Their steps a second, if that is known and the same for all tables."""
        return self.rate or (self.fps[0] if len({*self.fps}) == 1 else None)

    def interpolated(self, frame: Tree, windowed: Collection[Path]) -> list[Path]:
        """Also says what a user should know of these windows."""
        known = sorted(set(filter(None, self.fps)))
        if self.rate and not windowed:
            warn_once("rate does nothing without window=.")
        elif windowed and not self.rate and known and known[-1] > 1.01 * known[0]:
            warn_once(
                f"These tables have {list(self.fps)} steps a second, so a window spans another "
                f"time on each. Pass rate=, such as rate={known[0]:g}."
            )
        leaves, found = dict(trees.leaves(frame)), []
        for glob in self.interpolate:
            matched = selection.matching(frame, glob, "interpolate")
            if not (own := [p for p in matched if p in windowed and leaves[p].dtype.kind == "f"]):
                raise ValueError(
                    f"interpolate: {glob!r} matches no key of floats that has a window."
                )
            found += own
        return found

    def steps(self, table: int, offsets: np.ndarray, blends: bool) -> tuple[np.ndarray, Any]:
        """The table's own steps, and if any lies between two, each one's share of the next."""
        if self.rate is None or self.rate == self.fps[table]:
            return offsets, None
        exact = (offsets * (float(self.fps[table] or 0) / self.rate)).clip(-(2**30), 2**30)
        if not blends:
            # Of two steps that are equally near, it takes the earlier.
            return np.ceil(exact - 0.5 - _TOLERANCE).astype(np.int32), None
        shares = exact - (earlier := np.floor(exact + _TOLERANCE))
        shares = np.where(shares > _TOLERANCE, shares, 0)
        return earlier.astype(np.int32), shares if shares.any() else None


def blended(a: np.ndarray, b: np.ndarray, shares: Any, turns: Sequence[tuple[int, str]]) -> Any:
    """For windows `[N, *shares.shape, ...]`: linearly, and along the shortest arc for `turns`."""
    wide, shares = (
        a.astype(np.float64),
        shares.reshape(*shares.shape, *[1] * (a.ndim - 1 - shares.ndim)),
    )
    result = wide + (b - wide) * shares
    for first, form in turns:
        own = slice(first, first + rotations.WIDTHS[form])
        if own.stop <= a.shape[-1]:
            ends = [np.moveaxis(one[..., own], -1, 0).astype(np.float64) for one in (a, b)]
            result[..., own] = np.stack(_slerp(ends[0], ends[1], shares[..., 0], form), -1)
    # A recorded step stays as it was recorded, whatever its neighbour holds.
    is_recorded = (shares == 0) | ((a == b).all(-1, keepdims=True) if turns else a == b)
    return np.where(is_recorded, a, result.astype(a.dtype))


def _slerp(a: np.ndarray, b: np.ndarray, shares: np.ndarray, form: str) -> Any:
    xp = arrays.NUMPY
    start, end = (rotations.to_quaternion(xp, list(one), form) for one in (a, b))
    whole = rotations.from_quaternion(
        xp, rotations.product(rotations.inverse(start), end), "rotvec"
    )
    part = rotations.to_quaternion(xp, [one * shares for one in whole], "rotvec")
    return rotations.from_quaternion(xp, rotations.product(start, part), form)
