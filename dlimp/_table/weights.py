"""What `frame_weights=` and `balance=` make of one table: classes of frames of one weight.

The classes take turns, and each runs through its own permutations. A stored position means a place
in that order, so which frames form a class must never change.
"""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dlimp._base import storage, trees
from dlimp._base.keys import FRAME_INDEX
from dlimp._table import order, store
from dlimp._table.columns import Column, Runs, episodes_of, in_parts
from dlimp._table.frame_table import FrameTable
from dlimp._table.marks import Marks

FOLDER = "weights"
# With more distinct weights than this, those within 0.4% of each other count as equal.
_MOST_EXACT, _KEPT_BITS = 2**12, 20
# With more classes than this, the values of `balance` share theirs.
_MOST_CLASSES = 2**18
# A smaller index is made as quickly as it is read.
_FEWEST_CACHED = 2**18


class _Index(NamedTuple):
    # The frames of positive weight, class by class, each as its number among the marked frames.
    ranks: np.ndarray
    # For each class, how many those are, and the sum of their weights.
    sizes: np.ndarray
    masses: np.ndarray


class Weights:
    def __init__(
        self, table: FrameTable, number: int, marks: Marks | None, weights: Any, balance: Any
    ) -> None:
        self._table, self._number, self._marks = table, number, marks
        self.keys = {"frame_weights": weights, "balance": balance}
        numbers = [c for c in table._columns if c.dtype.kind in "biuf" and c.shape in ((), (1,))]
        labels = [column for column in table._columns if not column.has_references]
        self._weights = self._chosen("frame_weights", numbers, "one number for each frame")
        self._labels = self._chosen("balance", labels, "no images")
        if not len(self):
            raise ValueError(
                f"frame_weights: {weights!r} is 0 for every frame of table {number} that could be "
                f"drawn, from {self._named(self._rows(np.zeros(1, int))[0])} on."
            )

    def __len__(self) -> int:
        """How many frames can be drawn."""
        return len(self._index.ranks)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if not hasattr(type(self), k)}

    def draws(self, turns: np.ndarray, key: int, shuffles: bool) -> tuple[np.ndarray, np.ndarray]:
        """The rank of the frame of each turn, and a hash of its class and of that one's pass."""
        places, keys = self._tree.draws(turns, key, shuffles)
        return self._index.ranks.take(places).astype(np.int64), keys

    def of_ranks(self, ranks: np.ndarray) -> np.ndarray:
        """How often these frames come in an epoch."""
        return self._shares(ranks)[1] * (len(self) / self._index.masses.sum())

    def _chosen(self, argument: str, usable: list[Column], what: str) -> Column | None:
        by_key, key = {trees.join(column.path): column for column in usable}, self.keys[argument]
        if key is not None and not (isinstance(key, str) and key in by_key):
            raise ValueError(
                f"{argument} must name a key with {what}, and table {self._number} has "
                f"{list(by_key)}. Got {key!r:.100}. Add it with the table's join or map."
            )
        return None if key is None else by_key[key]

    def _rows(self, ranks: np.ndarray) -> np.ndarray:
        return self._marks.rows(ranks) if self._marks else ranks

    def _parts(self) -> Iterator[np.ndarray]:
        return in_parts(len(self._marks or self._table))

    def _named(self, row: int) -> str:
        table, rows = self._table, np.array([row])
        episode = int(episodes_of(table._store, rows)[0])
        frame = row - table._starts[episode]
        if column := table._column(FRAME_INDEX):
            frame = column.take(table._store, rows)[0]
        if column := table._column("_traj_index"):
            episode = column.take(table._store, rows)[0]
        return f"frame {frame} of episode {episode}"

    def _given(self, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each frame, the number of its value of `balance`, and its weight."""
        rows = self._rows(ranks)
        groups = self._runs.codes_of(rows) if self._labels else np.zeros(len(rows), np.int64)
        if not self._weights:
            return groups, np.ones(len(rows))
        weights = self._weights.take(self._table._store, rows).reshape(-1).astype(np.float64)
        for at in np.flatnonzero(~((weights >= 0) & (weights < np.inf)))[:1]:
            raise ValueError(
                f"frame_weights: {self.keys['frame_weights']!r} is {weights[at]} in "
                f"{self._named(rows[at])} of table {self._number}. Make it a number of at least 0, "
                "or leave the frame out with where=."
            )
        return groups, weights

    def _shares(self, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `_given`, with weights that sum to 1 for each value."""
        groups, weights = self._given(ranks)
        return groups, weights / np.where(self._totals > 0, self._totals, 1)[groups]

    @functools.cached_property
    def _runs(self) -> Runs:
        assert self._labels
        runs = self._labels.runs(self._table._store, len(self._table))
        for code in (code for code, value in enumerate(runs.values) if value != value):
            where = self._named(runs.starts[runs.codes == code][0])
            raise ValueError(
                f"balance: {self.keys['balance']!r} is NaN in {where}. Give it a value."
            )
        return runs

    @functools.cached_property
    def _totals(self) -> np.ndarray:
        count = len(self._runs.values) if self._labels else 1
        return np.sum([np.bincount(*self._given(ranks), count) for ranks in self._parts()], 0)

    @functools.cached_property
    def _tree(self) -> order.ClassTree:
        return order.ClassTree(self._index.sizes, self._index.masses)

    @functools.cached_property
    def _index(self) -> _Index:
        if len(self._table) < _FEWEST_CACHED:
            return self._built()
        name = storage.digest_of(
            [1, self._table._digest, self._marks and self._marks.key, self.keys]
        )
        path = os.path.join(storage.cache_folder(), FOLDER, name)
        with contextlib.suppress(OSError, ValueError):
            return _read(path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # Of the ranks that start at once, one builds.
        with storage.lock(f"{path}.lock"):
            with contextlib.suppress(OSError, ValueError):
                return _read(path)
            _write(path, self._built())
        return _read(path)

    def _built(self) -> _Index:
        """In a few passes, which take no memory for each frame beside the index itself."""
        distinct = np.zeros(0)
        for ranks in self._parts():
            if len(distinct) <= _MOST_EXACT:
                distinct = np.union1d(distinct, self._given(ranks)[1])

        def labelled(is_by_group: bool) -> Iterator[tuple[np.ndarray, ...]]:
            """The frames of positive weight, a label of the class of each, and their shares."""
            for ranks in self._parts():
                groups, shares = self._shares(ranks)
                labels = shares.view(np.int64) >> 64 - _KEPT_BITS
                if is_by_group and len(distinct) <= _MOST_EXACT:
                    labels = np.searchsorted(distinct, self._given(ranks)[1])
                labels |= groups << _KEPT_BITS if is_by_group else 0
                yield ranks[shares > 0], labels[shares > 0], shares[shares > 0]

        for is_by_group in (True, False):
            classes = np.zeros(0, np.int64)
            for _, labels, _ in labelled(is_by_group):
                classes = np.union1d(classes, labels)
                if is_by_group and len(classes) > _MOST_CLASSES:
                    break
            else:
                break
        sizes, masses = np.zeros(len(classes), np.int64), np.zeros(len(classes))
        for _, labels, shares in labelled(is_by_group):
            sizes += np.bincount(own := np.searchsorted(classes, labels), None, len(classes))
            masses += np.bincount(own, shares, len(classes))
        ordered, ends = np.empty(sizes.sum(), np.uint32), np.cumsum(sizes) - sizes
        for ranks, labels, _ in labelled(is_by_group):
            own = np.searchsorted(classes, labels).astype(np.min_scalar_type(len(classes)))
            by_class, counts = np.argsort(own, kind="stable"), np.bincount(own, None, len(classes))
            starts = np.repeat(ends - (np.cumsum(counts) - counts), counts)
            ordered[starts + np.arange(len(own))] = ranks[by_class]
            ends += counts
        return _Index(ordered, sizes, masses)


def _read(path: str) -> _Index:
    return _Index(*map(store.Store(Path(path)).whole, _Index._fields, ("u4", "i8", "f8")))


def _write(path: str, index: _Index) -> None:
    with tempfile.TemporaryFile(dir=os.path.dirname(path)) as scratch:
        sections = {name: store.Section(scratch) for name in _Index._fields}
        for section, values in zip(sections.values(), index, strict=True):
            for part in in_parts(len(values)):
                section.write(values[part].tobytes())
        with storage.creating(path) as file:
            store.write(file, sections, {})
