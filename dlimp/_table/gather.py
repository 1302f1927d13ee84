"""What a sampled frame consists of, and gathering many of them at once."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from dlimp._base import hub, selection, trees, windows
from dlimp._base.keys import DATASET_INDEX, MASK, NO_EPISODE, VALID, is_bookkeeping, read_globs
from dlimp._base.notices import warn_once
from dlimp._base.schema import LATEST_MIXTURE, MIXTURES, Leaf, Mixture, common
from dlimp._base.trees import Path
from dlimp._formats.fetching import Shards
from dlimp._numeric.aligning import require_alike
from dlimp._table.columns import STRINGS
from dlimp._table.frame_table import FrameTable
from dlimp._table.marks import Marks
from dlimp._table.sequence import Draws, FrameSequence
from dlimp._table.timing import Poses, Timing, blended
from dlimp._table.window import Window

GOAL = "goal"
_SEED, _DATASET_INDEX = ("_seed",), (DATASET_INDEX,)


@dataclass(frozen=True)
class FrameSpec:
    """The keys of a frame. `origins` gives the stored key that each is read from."""

    tables: Sequence[FrameTable]
    origins: Mapping[Path, Path]
    offsets: Mapping[Path, np.ndarray]
    fills: Mapping[Path, Any]
    goals: Sequence[Path]
    # What `gather` returns for each frame.
    specs: Mapping[Path, Leaf]
    timing: Timing
    interpolated: Sequence[Path]
    # For each table, the rotations in those keys, once a recipe has named them.
    poses: Sequence[Mapping[str, Any]] = ()
    # For each table, the frames that are drawn. Empty if all are.
    marks: Sequence[Marks] = ()

    @property
    def sizes(self) -> list[int]:
        return [len(drawn) for drawn in self.marks or self.tables]

    @functools.cached_property
    def mixture(self) -> Mixture:
        mixture = Mixture(tuple((table._member,) for table in self.tables))
        LATEST_MIXTURE[:] = [mixture]
        return MIXTURES.setdefault(id(mixture), mixture)

    @functools.cached_property
    def shards(self) -> Shards:
        return {key: shard for table in self.tables for key, shard in table._shards.items()}

    @functools.cached_property
    def paths_on_hub(self) -> list[str]:
        return [path for table in self.tables for path in table._paths if hub.Location.behind(path)]

    def with_poses(self, poses: Poses) -> "FrameSpec":
        found = [poses(number) for number in range(len(self.tables)) if self.interpolated]
        return replace(self, poses=found) if any(found) else self

    def only(self, wanted: Collection[Path]) -> "FrameSpec":
        """With these keys and dlimp's own, and the windows whose masks are among them."""
        offsets = {p: s for p, s in self.offsets.items() if p in wanted or _mask_of(p) in wanted}
        kept = {*wanted, *offsets, _DATASET_INDEX}
        kept |= {path for path in self.specs if is_bookkeeping(path) and path[0] != MASK}
        kept |= set(map(_mask_of, offsets))
        return replace(
            self,
            origins={path: origin for path, origin in self.origins.items() if path in kept},
            offsets=offsets,
            fills={path: self.fills[path] for path in offsets},
            goals=[path for path in self.goals if path in kept],
            specs={path: spec for path, spec in self.specs.items() if path in kept},
        )

    def encodings(self) -> dict[str, Any]:
        by_table = [{c.path: c.encoding for c in table._columns} for table in self.tables]
        return (
            {
                trees.join(path): common(known[origin] for known in by_table)
                for path, origin in self.origins.items()
            }
            | {
                trees.join(_mask_of(path)): replace(
                    windows.described(shifts),
                    rate=self.timing.of_windows,
                    is_resampled=bool(self.timing.rate),
                    is_linear=path in self.interpolated and not self.poses,
                )
                for path, shifts in self.offsets.items()
                if _mask_of(path) not in self.origins
            }
            | {DATASET_INDEX: self.mixture}
        )

    def lazy_paths(self) -> list[Path]:
        lazy = {c.path for table in self.tables for c in table._columns if c.has_references}
        return [path for path, origin in self.origins.items() if origin in lazy]

    def bytes_per_frame(self) -> int:
        """Before fetching. Stored states depend on this estimate, so it must never change."""
        leaves = (leaf for leaf in self.specs.values() if leaf.dtype != object)
        numbers = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
        numbers += sum(s.size for path, s in self.offsets.items() if _mask_of(path) in self.origins)
        strings = max(
            t._store.description.get("plain_string_bytes", t._store.size(STRINGS)) // len(t)
            for t in self.tables
        )
        return int(numbers + strings * max([1, *(shifts.size for shifts in self.offsets.values())]))

    def gather(self, sequence: FrameSequence, positions: np.ndarray) -> dict[Path, np.ndarray]:
        """A value for each of `specs`. Positions past the end give padding."""
        real = positions[positions < sequence.end]
        parts = [(draws.places, self.frames(draws)) for draws in sequence.draws(real)]
        if len(parts) == 1 and len(real) == len(positions):
            return {path: parts[0][1][path] for path in self.specs}
        values = {path: _blank(path, leaf, len(positions)) for path, leaf in self.specs.items()}
        for path, shifts in self.offsets.items():
            outside = np.zeros([len(positions), *shifts.shape], bool)
            values[path] = self._filled(path, values[path], outside)
        for places, frames in parts:
            for path, value in values.items():
                value[places] = frames[path]
        return values

    def _filled(self, path: Path, nearest: np.ndarray, inside: np.ndarray) -> np.ndarray:
        key, dtype = trees.join(path), nearest.dtype

        def constants(fills: list[Any]) -> np.ndarray:
            read = [windows.read_fill(one, dtype, key) for one in fills]
            # A second axis keeps a single string an array, which `where` would cut its zeros off.
            array = np.array(read, object if dtype.kind == "O" else None).astype(dtype)
            return array[:, None] if len(fills) == 1 else array

        return windows.filled(nearest, inside, self.fills[path], key, np.where, constants)

    def frames(self, draws: Draws) -> dict[Path, np.ndarray]:
        """Those of one table."""
        if self.marks:
            draws = draws._replace(rows=self.marks[draws.table].rows(draws.rows))
        table, rows = self.tables[draws.table], draws.rows
        episodes = np.searchsorted(table._starts, rows, "right") - 1
        first, last = table._starts[episodes], table._starts[episodes + 1] - 1
        sources = dict.fromkeys(self.origins, rows)
        if self.goals:
            sources.update(dict.fromkeys(self.goals, rows + draws.goal_distances(last - rows)))
        columns = {column.path: column for column in table._columns}
        values = {}
        bounds = first, last
        if self.offsets and (starts := table._stretch_starts) is not table._starts:
            stretches = np.searchsorted(starts, rows, "right")
            bounds = starts[stretches - 1], starts[stretches] - 1
        for path, offsets in self.offsets.items():
            shifts, shares = self.timing.steps(draws.table, offsets, path in self.interpolated)
            window = Window(rows, *bounds, shifts)
            for key in sources.keys() & {path, mask := _mask_of(path)}:
                values[key] = window.take(columns[self.origins[key]], table._store)
            inside = window.inside
            if shares is not None:
                window = Window(rows, *bounds, shifts + (shares > 0))
                later = window.take(columns[self.origins[path]], table._store)
                turns = self.poses[draws.table].get(trees.join(path), ()) if self.poses else ()
                values[path] = blended(values[path], later, shares, turns)
                inside = inside & window.inside
            values[path] = self._filled(path, values[path], inside)
            values[mask] = windows.masked(values.get(mask), inside)
        for path in sources.keys() - values.keys():
            values[path] = columns[self.origins[path]].take(
                table._store, sources[path], 0, episodes
            )
        return {
            (VALID,): np.ones(len(rows), bool),
            **values,
            _SEED: np.stack([draws.episode_seeds(episodes), rows - first], 1).astype(np.int32),
            _DATASET_INDEX: np.full(len(rows), draws.table, np.int32),
        }


def read_frame_spec(
    tables: Sequence[FrameTable], window: Any, fill: Any, goal: Any, pads: bool, timing: Timing
) -> FrameSpec:
    require_alike([table._leaves for table in tables], shapes=True)
    frame, specs = trees.nest(tables[0]._leaves.items()), tables[0]._leaves
    origins = {path: path for path in specs}
    if (window or goal) and VALID in frame:
        raise ValueError(
            "window and goal need a table without padding. Call unpad before to_table."
        )
    if goal and GOAL in frame:
        raise ValueError(f"goal= adds the key {GOAL!r}, which the table has. Rename that one.")

    for path in selection.matching_any(frame, read_globs(goal), "goal") if goal else ():
        origins[(GOAL, *path)], specs[(GOAL, *path)] = path, specs[path]
    offsets = windows.read_offsets(frame, window or {})
    if not offsets and not (isinstance(fill, str) and fill == "edge"):
        warn_once("fill does nothing without window=.")
    flag, int32 = Leaf((), np.dtype(bool)), np.dtype(np.int32)
    for path, shifts in offsets.items():
        specs.setdefault(_mask_of(path), flag)
        for key in (path, _mask_of(path)):
            specs[key] = replace(specs[key], shape=shifts.shape + specs[key].shape)

    specs[_SEED], specs[_DATASET_INDEX] = Leaf((2,), int32), Leaf((), int32)
    if pads:
        specs.setdefault((VALID,), flag)
    goals = [path for path, origin in origins.items() if path != origin]
    fills = windows.read_fills(frame, fill, offsets)
    interpolated = timing.interpolated(frame, offsets)
    spec = FrameSpec(tables, origins, offsets, fills, goals, specs, timing, interpolated)
    # Gathering no frames finds any fill that does not fit its key.
    spec.gather(FrameSequence([1], [Fraction(1)], 0, False, 0, 0, 1), np.zeros(0, np.int64))
    return spec


def _mask_of(path: Path) -> Path:
    return MASK, trees.join(path)


def _blank(path: Path, leaf: Leaf, count: int) -> np.ndarray:
    fill = b"" if leaf.dtype.kind == "O" else NO_EPISODE if path == ("_traj_index",) else 0
    return np.full([count, *leaf.shape], fill, leaf.dtype)
