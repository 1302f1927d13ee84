"""One pass over a dataset for its statistics."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlimp._base import selection, trees
from dlimp._base.keys import (
    BY_KEY,
    DATASET_INDEX,
    MASK,
    PRESENT,
    RELATIVE,
    VALID,
    WEIGHT,
    read_globs,
)
from dlimp._base.schema import Leaf
from dlimp._base.trees import Path, Tree
from dlimp._numeric.arrays import with_axes
from dlimp._statistics.scaling import require_finite
from dlimp._statistics.sketch import EXACT_ROWS
from dlimp._statistics.statistics import Statistics, from_summaries
from dlimp._statistics.summary import Summary

MAX_VALUES, _MAX_CHUNK_VALUES = 2**12, 2**14
# What one level of the sketches of a key's chunks may hold, over all its columns.
_CHUNK_LEVEL_VALUES, _SMALLEST_LEVEL = 2**23, 2**11
_MARKS = (VALID, "_len", "_traj_index", "_frame_index", DATASET_INDEX)


@dataclass(frozen=True)
class Elements:
    """A table, a loader or a pipeline, as statistics see it."""

    leaves: Mapping[Path, Leaf]
    # By key, what is known of images, windows and datasets.
    known: Mapping[str, Any]
    # How many axes come before those of one frame.
    axes: int
    is_flattened: bool
    # Whether `where=` passes over some frames.
    is_marked: bool
    # Gives NumPy trees that have a leading axis and at least some keys `with_marks`, and how many
    # there are. If asked, each table gives one epoch, whatever its share and the shard.
    read: Callable[[Sequence[Path], bool], tuple[Iterator[Tree], int | None]]
    # For tables: the same frames, with the rotations that a recipe names interpolated as such.
    with_poses: Callable[[Any], "Elements"] | None = None

    @staticmethod
    def of(given: Any, caller: str) -> "Elements":
        import dlimp

        if isinstance(given, Elements):
            return given
        if isinstance(given, dlimp.FrameTable | list | tuple):
            given = dlimp.Loader(given, 1, shuffle=False)
        return (given if hasattr(given, "_elements") else dlimp.DLataset(given))._elements(caller)

    @property
    def spec(self) -> Tree:
        return trees.nest(self.leaves.items())

    def flat(
        self, paths: Sequence[Path], progress: bool, each_once: bool = False
    ) -> Iterator[Tree]:
        """With `paths` under flat keys, and what says which of their values count."""
        from tqdm.auto import tqdm

        found, count = self.read(paths, each_once)
        wanted = {WEIGHT, *map(trees.join, with_marks(paths, self.leaves))}
        for element in tqdm(found, "Statistics", count, disable=not progress):
            leaves = ((p, v) for p, v in trees.leaves(element) if trees.join(p) in wanted)
            yield trees.nest((p if p[0] in BY_KEY else (trees.join(p),), v) for p, v in leaves)


def with_marks(paths: Collection[Path], among: Collection[Path]) -> list[Path]:
    marks = [(kind, trees.join(path)) for kind in (MASK, PRESENT) for path in paths]
    return [path for path in among if path in paths or path in marks or path[0] in _MARKS]


def compute_statistics(
    dataset: Any,
    keys: str | Iterable[str] = ("action",),
    *,
    progress: bool = True,
    per_offset: bool = False,
    count_fill: bool = False,
) -> Statistics:
    """The statistics of each dimension of some keys, over all frames, from one pass.

    Args:
        dataset: A table, a `Loader`, or a finite pipeline of trajectories, frames or batches.
            Padded frames are left out. Of an endless loader, each frame counts by how often it is
            drawn.
        keys: Globs on the paths of numeric keys.
        progress: Whether to show a progress bar.
        per_offset: Whether a windowed key gets figures for each offset. Otherwise they are pooled.
        count_fill: Whether a window's filled steps count, and the dimensions that a robot lacks.
    """
    elements = Elements.of(dataset, "compute_statistics")
    paths = selection.matching_any(elements.spec, read_globs(keys), "compute_statistics")
    tally = Tally(elements, paths, per_offset, count_fill)
    for element in elements.flat(paths, progress):
        tally.add(element, max(elements.axes, 1))
    if not tally.frames:
        raise ValueError("compute_statistics needs at least one frame, but the dataset has none.")
    return tally.result()


class Tally:
    """Takes a dataset's elements as `Elements.flat` gives them, and sums up some of their keys."""

    def __init__(
        self, dataset: Elements, paths: Sequence[Path], per_offset: bool, count_fill: bool
    ) -> None:
        spec, axes = dataset.spec, dataset.axes
        self.summaries = {trees.join(p): _summary(spec, p, axes, per_offset) for p in paths}
        self._count_fill, self._is_flattened = count_fill, dataset.is_flattened
        self.frames = self._elements = 0
        # Frames that have lost dlimp's own keys may have lost their marks too.
        self.relative = dict.fromkeys(self.summaries if "_traj_index" in spec else (), False)
        self.relative |= dict.fromkeys(spec.get(RELATIVE, ()), True)
        is_countable = not dataset.is_flattened or "_frame_index" in spec
        self._trajectories = 0 if is_countable else None
        # With where=, an episode's first frame need not come.
        self._seen = set[int]() if dataset.is_marked and "_traj_index" in spec else None

    def add(self, element: Tree, axes: int) -> None:
        first_key = next(iter(self.summaries))
        leading = element[first_key].shape[:axes]
        valid = _real_frames(element, leading)
        weights = element.get(WEIGHT)
        valid = valid if weights is None else valid & (weights > 0)
        episodes = element.get("_traj_index", np.full(leading, self._elements))
        for key, summary in self.summaries.items():
            if element[key].shape[:axes] != leading:
                raise ValueError(f"Key {key!r} differs in length from {first_key!r}.")
            values, counts = element[key], self._counted(element, key, valid)
            if not np.isfinite(values).all():
                require_finite(np.where(counts, values, 0), key, episodes)
            outer = values.ndim - len(summary.shape)
            rows, columns = math.prod(values.shape[:outer]), math.prod(summary.shape)
            is_by_row = math.prod(counts.shape[outer:]) == 1
            shape = (*values.shape[:outer], *counts.shape[outer:]) if is_by_row else values.shape
            counts = np.broadcast_to(counts, shape).reshape(rows, 1 if is_by_row else columns)
            each = None if weights is None else np.repeat(weights, rows // max(1, len(weights)))
            summary.add(values.reshape(rows, columns), counts, each)
        self.frames, self._elements = self.frames + int(valid.sum()), self._elements + 1
        if self._seen is not None:
            tables = np.int64(element.get(DATASET_INDEX, 0))
            self._seen.update(np.unique((tables * 2**40 + episodes)[valid]).tolist())
            self._trajectories = len(self._seen)
        elif self._trajectories is not None:
            self._trajectories += _count_trajectories(element, valid, self._is_flattened)

    def result(self) -> Statistics:
        return from_summaries(self.summaries, self.frames, self._trajectories, self.relative)

    def _counted(self, element: Tree, key: str, valid: np.ndarray) -> np.ndarray:
        """Which of the key's values count, in a shape that broadcasts to theirs."""
        rank = element[key].ndim
        counts = with_axes(valid, rank)
        inside, present = (element.get(kind, {}).get(key) for kind in (MASK, PRESENT))
        if inside is not None and not self._count_fill:
            counts = counts & with_axes(inside, rank)
        if present is not None and not self._count_fill and not present.all():
            counts = counts & with_axes(present, rank, present.ndim - valid.ndim)
        return counts


def _summary(spec: Mapping[str, Any], path: Path, axes: int, per_offset: bool) -> Summary:
    key, leaf = trees.join(path), dict(trees.leaves(spec))[path]
    if leaf.dtype.kind == "O":
        raise ValueError(
            f"Key {key!r} holds strings. Leave it out, or if it is an encoded tensor, load the "
            "dataset with decode_tensors=True."
        )
    if leaf.is_ragged:
        raise ValueError(f"Key {key!r} is ragged. Compute statistics before ragged_batch.")
    inside = spec.get(MASK, {}).get(key)
    windows = 0 if inside is None else len(inside.shape) - axes
    shape = leaf.shape and leaf.shape[axes if per_offset else axes + windows :]
    limit = _MAX_CHUNK_VALUES if windows and per_offset else MAX_VALUES
    if shape is None or None in shape or math.prod(shape) > limit:
        raise ValueError(
            f"Key {key!r} has frames of shape {shape}. Statistics need a known shape of at most "
            f"{limit} values. Set it with tf.ensure_shape, or leave the key out."
        )
    capacity = max(_CHUNK_LEVEL_VALUES // max(1, math.prod(shape)), _SMALLEST_LEVEL)
    return Summary(tuple(shape), min(capacity, 4 * EXACT_ROWS) if windows else EXACT_ROWS)


def _real_frames(element: Tree, leading: tuple[int, ...]) -> np.ndarray:
    valid = element[VALID] if VALID in element else np.ones(leading, bool)
    # padded_batch adds no mask, but fills `_len` with zeros.
    return valid & (element["_len"] > 0) if np.shape(element.get("_len", 0)) == leading else valid


def _count_trajectories(element: Tree, valid: np.ndarray, is_flattened: bool) -> int:
    if is_flattened:
        return int(np.sum(valid & (element["_frame_index"] == 0)))
    # A row with no real step is padding.
    return 1 if valid.ndim == 1 and VALID not in element else int(valid.any(-1).sum())
