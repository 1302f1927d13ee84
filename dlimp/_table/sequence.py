"""The one global sequence of frames that hosts share, and that a position points into."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from dlimp._table import order

# Where an endless sequence stops being counted: after thousands of years of training.
HORIZON = 2**62
_ORDER, _VISIT, _GOAL, _HOSTS, _CLASSES = range(5)


class Draws(NamedTuple):
    """The frames that one table gives to a run of positions."""

    table: int
    # Where among those positions they go.
    places: np.ndarray
    rows: np.ndarray
    # A hash that all frames of an epoch, or of a class's pass, share: one for each, or one for all.
    epoch_keys: np.ndarray

    def episode_seeds(self, episodes: np.ndarray) -> np.ndarray:
        return order.below(order.hashed(self.epoch_keys, _VISIT, episodes), 2**31)

    def goal_distances(self, steps_left: np.ndarray) -> np.ndarray:
        """From 1 to `steps_left`, or 0 where there are none."""
        hashes = order.hashed(self.epoch_keys, _GOAL, self.rows)
        return np.minimum(1 + order.below(hashes, steps_left), steps_left)


@dataclass(frozen=True)
class FrameSequence:
    sizes: Sequence[int]
    weights: Sequence[Fraction]
    seed: int
    shuffle: bool
    # The first position that is no longer part of it.
    end: int
    host: int
    hosts: int
    # For each table, the `Weights` of its frames. Empty if all frames are drawn equally often.
    frame_weights: Sequence[Any] = ()

    def rounds_from(self, start: int) -> int:
        """How many frames each host gets. The last of some may be padding."""
        return max(0, -((start - self.end) // self.hosts))

    def own_positions(self, starts: Any, rounds: int) -> np.ndarray:
        """So many rounds from each start. In a round, each host takes one position."""
        firsts = np.add.outer(starts, self.hosts * np.arange(rounds)).ravel()
        firsts = firsts[firsts < self.end]
        takes_turns = len(self.sizes) > 1 or self.frame_weights
        if self.hosts == 1 or not (takes_turns and self.shuffle):
            return firsts + self.host
        # With a fixed place, a host could get only one of the tables that take turns.
        turns = order.below(order.hashed(self.seed, _HOSTS, firsts), self.hosts)
        return firsts + (self.host + turns) % self.hosts

    def draws(self, positions: np.ndarray) -> Iterator[Draws]:
        tables, turns = order.interleaved(positions, self.weights)
        for table in np.flatnonzero(np.bincount(tables)).tolist():
            places = np.flatnonzero(tables == table)
            if self.frame_weights:
                key = int(order.hashed(self.seed * self.shuffle, _CLASSES, table)[0])
                rows, keys = self.frame_weights[table].draws(turns[places], key, self.shuffle)
                yield Draws(table, places, rows, keys)
                continue
            epochs, rows = np.divmod(turns[places], self.sizes[table])
            is_one_epoch = epochs.min() == epochs.max()
            keys = order.hashed(self.seed, _ORDER, table, epochs[:1] if is_one_epoch else epochs)
            if self.shuffle:
                rows = order.permuted(rows, self.sizes[table], keys)
            yield Draws(table, places, rows, keys)


class EndToEnd(FrameSequence):
    """The tables one after the other, each in stored order."""

    def draws(self, positions: np.ndarray) -> Iterator[Draws]:
        starts = np.cumsum([0, *self.sizes])
        tables = np.searchsorted(starts, positions, "right") - 1
        for table in np.unique(tables).tolist():
            places = np.flatnonzero(tables == table)
            yield Draws(table, places, positions[places] - starts[table], order.hashed(self.seed))
