"""Finds the chunks that an array has lost, among those that have no file.

A writer may leave out a chunk that is blank, meaning that it holds only the fill value. No file
tells that from a loss, so the stored chunks must show whether a blank one is plausible.
"""

import collections
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dlimp._base import faults

Place = tuple[int, ...]
# In up to 8 columns, a sample has 8 chunks that are evenly spread, and those beside the first gaps.
_MOST_COLUMNS, _SPREAD, _GAPS = 8, 8, 4
# Of a larger chunk, only the rows at its two ends are kept.
_MOST_BYTES = 2**22
# A flag or a reward has up to this many numbers in a row, as for two grippers.
_NARROW = 2
# A mask has up to this many values, and a measurement has more.
_MOST_LABELS = 16
# By chance, hardly any pause begins and ends at the very edges of chunks with this many rows.
_LONG = 100


class Grid(NamedTuple):
    """An array's chunks. A shard counts as one, since its index says what it leaves out."""

    shape: list[int]
    sides: list[int]
    # This has the name of each chunk's file, by the chunk's place.
    stored: dict[Place, str]

    @staticmethod
    def of(description: Any, files: Iterable[str]) -> "Grid":
        """`files` are named from the array's folder on, and need not all be chunks."""
        configured = description.get("chunk_grid", {}).get("configuration", {})
        sides = description.get("chunks") or configured.get("chunk_shape", [])
        naming = description.get("chunk_key_encoding", {"name": "v2"})
        naming = {"name": naming} if isinstance(naming, str) else naming
        prefix = ["c"] if naming["name"] == "default" else []
        separator = (
            description.get("dimension_separator")
            or naming.get("configuration", {}).get("separator")
            or ("/" if prefix else ".")
        )
        numbers = [r"(0|[1-9]\d*)"] * len(sides)
        pattern = re.compile(re.escape(separator).join([*prefix, *numbers]) or "0")
        # An array without axes is taken as one row.
        grid = Grid(description["shape"] or [1], [max(1, side) for side in sides] or [1], {})
        counts = grid.counts
        for match in filter(None, map(pattern.fullmatch, files)):
            place = tuple(map(int, match.groups())) or (0,)
            # An array that has shrunk may have left chunks behind.
            if all(n < count for n, count in zip(place, counts, strict=True)):
                grid.stored[place] = match[0]
        return grid

    @property
    def counts(self) -> list[int]:
        return [-(-size // side) for size, side in zip(self.shape, self.sides, strict=True)]

    @property
    def absent(self) -> int:
        return math.prod(self.counts) - len(self.stored)

    def absent_rows(self) -> list[range]:
        found = collections.Counter(place[0] for place in self.stored)
        whole = sorted(n for n, count in found.items() if count == math.prod(self.counts[1:]))
        return [self.rows_of(gap) for gap in _gaps(whole, self.counts[0])]

    def rows_of(self, numbers: range) -> range:
        side = self.sides[0]
        return range(numbers.start * side, min(numbers.stop * side, self.shape[0]))


def lost_rows(array: Any, grid: Grid, ends: Sequence[int]) -> list[range]:
    """For an array with some chunks stored. Those at one place of its other axes are a column."""
    columns: dict[Place, list[int]] = collections.defaultdict(list)
    for place in sorted(grid.stored):
        columns[place[1:]].append(place[0])
    count = grid.counts[0]
    # A column without any chunk is unused, as a joint or a black border may be. If it would have
    # only one, that is as likely a loss, so the other columns must show that the array is sparse.
    if count == 1:
        others = (_Column(array, grid, at, [0], ends) for at in list(columns)[:_MOST_COLUMNS])
        return [] if any(other.is_mostly_blank() for other in others) else grid.absent_rows()
    # Those that lack the fewest chunks are the likeliest to have lost them.
    gapped = sorted(
        (at for at in columns if len(columns[at]) < count), key=lambda at: -len(columns[at])
    )
    sampled = (_Column(array, grid, at, columns[at], ends) for at in gapped[:_MOST_COLUMNS])
    lost = [gap for column in sampled for gap in column.lost_gaps()]
    # After one loss, the gaps of the columns that were not sampled are not trusted either.
    unsampled = gapped[_MOST_COLUMNS:] if lost else []
    return lost + [grid.rows_of(gap) for at in unsampled for gap in _gaps(columns[at], count)]


def _gaps(numbers: Sequence[int], count: int) -> list[range]:
    pairs = itertools.pairwise([-1, *numbers, count])
    return [range(before + 1, after) for before, after in pairs if after > before + 1]


class _Column:
    """A sample of a column's stored rows, and the gaps between its chunks."""

    def __init__(
        self, array: Any, grid: Grid, at: Place, numbers: Sequence[int], ends: Sequence[int]
    ) -> None:
        self._side, self._ends, self._bounds = grid.sides[0], ends, {0, *ends}
        self._shape = grid.shape
        gaps = _gaps(numbers, grid.counts[0])
        self._gaps = [grid.rows_of(gap) for gap in gaps]
        beside = {n for gap in gaps[:_GAPS] for n in (gap.start - 1, gap.stop)}
        spread = [*numbers[:2], *numbers[:: -(-len(numbers) // _SPREAD)]]
        self._pieces = _sample(array, grid, at, {*beside.intersection(numbers), *spread})
        self._fill = 0 if array.fill_value is None else array.fill_value
        # For each sampled row, this says whether it is blank.
        self._blank: dict[range, Any] = {
            rows: _is_fill(v, self._fill).all(1) for rows, v in self._pieces.items()
        }
        self._blank_at = {
            row: bool(blank[row - rows.start])
            for rows, blank in self._blank.items()
            for row in (*rows[:2], *rows[-2:])
        }

    def is_mostly_blank(self) -> bool:
        blank = self._blank.values()
        return 2 * sum(rows.sum() for rows in blank) >= sum(map(len, blank)) > 0

    def lost_gaps(self) -> list[range]:
        # A writer that stored a blank chunk leaves none out.
        if not self._blank or any(len(b) == self._side and b.all() for b in self._blank.values()):
            return self._gaps
        values = np.concatenate(list(self._pieces.values()))
        if self.is_mostly_blank() or self._is_sparse(values) or self._is_blank_at_resets():
            return []
        if self._pauses():
            return [gap for gap in self._gaps if self._cuts_into_motion(gap)]
        is_label = self._is_constant_in_episodes(values)
        return [gap for gap in self._gaps if not (is_label and self._is_episodes(gap))]

    def _is_sparse(self, values: np.ndarray) -> bool:
        """Whether its kind of values can be blank, though its stored rows seldom are."""
        if values.dtype.kind not in "biuf":
            return values.dtype.kind in "TU" and self._side == 1
        is_fill = _is_fill(values, self._fill)
        levels, is_narrow = len(np.unique(values[~is_fill])), math.prod(self._shape[1:]) <= _NARROW
        is_picture = len(self._shape) == 4 and self._shape[-1] in (3, 4)
        is_flag = values.dtype.kind == "b" or (is_narrow and levels <= 1)
        is_mask = len(self._shape) > 2 and levels <= _MOST_LABELS and is_fill.mean() >= 0.5
        # A stored chunk of one row is never blank, but each of its numbers may be at some time.
        is_idle_at_times = self._side == 1 and (is_narrow or is_fill.any(0).all())
        return is_flag or (not is_picture and bool(is_mask or is_idle_at_times))

    def _is_blank_at_resets(self) -> bool:
        """Whether it lacks just the first row of every episode, or the last, or both."""
        if self._side > 1 or len(self._ends) < 2:
            return False
        firsts, lasts = {0, *self._ends[:-1]}, {end - 1 for end in self._ends}
        return set(itertools.chain(*self._gaps)) in (firsts, lasts, firsts | lasts)

    def _pauses(self) -> bool:
        """Whether it has long stretches of blank rows, or one that runs into a gap."""
        longest = max(
            np.diff([-1, *np.flatnonzero(~blank), len(blank)]).max() - 1
            for blank in self._blank.values()
        )
        if 4 * longest >= min(self._side, max(map(len, self._gaps))):
            return True
        edges = [edge for gap in self._gaps for edge in [(gap.start - 1, -1), (gap.stop, 1)]]
        # One blank row at the start or end of an episode does not explain a hundred.
        return any(
            self._blank_at.get(row)
            and (self._blank_at.get(row + outward) or self._bounds.isdisjoint((row, row + 1)))
            for row, outward in edges
        )

    def _cuts_into_motion(self, gap: range) -> bool:
        beside = [self._blank_at.get(row) for row in (gap.start - 1, gap.stop)]
        return self._side >= _LONG and beside == [False, False] and not self._is_episodes(gap)

    def _is_constant_in_episodes(self, values: np.ndarray) -> bool:
        episodes = np.searchsorted(self._ends, list(itertools.chain(*self._pieces)), "right")
        is_same_episode = np.diff(episodes) == 0
        return bool(is_same_episode.any() and (values[1:] == values[:-1])[is_same_episode].all())

    def _is_episodes(self, gap: range) -> bool:
        """Whether it may be whole episodes, together with the blank rows beside it."""
        edges = ((gap.start, gap.start - 1), (gap.stop, gap.stop))
        return all(edge in self._bounds or self._blank_at.get(row) for edge, row in edges)


def _sample(array: Any, grid: Grid, at: Place, numbers: set[int]) -> dict[range, np.ndarray]:
    """The values of these chunks of a column by their rows, with each row made flat."""
    cells = [slice(n * side, (n + 1) * side) for n, side in zip(at, grid.sides[1:], strict=True)]
    most = max(1, _MOST_BYTES // max(1, 2 * array.dtype.itemsize * math.prod(grid.sides[1:])))
    pieces = {}
    for number in sorted(numbers):
        rows = grid.rows_of(range(number, number + 1))
        for part in [rows] if len(rows) <= 2 * most else [rows[:most], rows[-most:]]:
            try:
                values = array[(slice(part.start, part.stop), *cells)]
            except Exception as error:
                # A chunk that cannot be decoded is an error only of the episodes in it.
                if not faults.is_damage(error):
                    raise
            else:
                pieces[part] = np.reshape(values, (len(part), -1))
    return pieces


def _is_fill(values: np.ndarray, fill: Any) -> np.ndarray:
    if values.dtype.kind == "f":
        # Zarr stores a chunk of -0.0, which it tells from 0.0.
        is_same = (values == fill) & (np.signbit(values) == np.signbit(fill))
        return np.isnan(values) if np.isnan(fill) else is_same
    if values.dtype.kind in "biu":
        return values == fill
    blanks = (fill, "", b"")
    found = [isinstance(v, str | bytes | int) and v in blanks for v in values.ravel().tolist()]
    return np.reshape(found, values.shape)
