"""All that decides which frames come at which positions, and a place among those."""

import numbers
import operator
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np

from dlimp._base import trees
from dlimp._base.arguments import positive, require_whole
from dlimp._base.keys import WEIGHT
from dlimp._base.schema import Leaf
from dlimp._base.trees import Path, Tree
from dlimp._formats import fetching
from dlimp._formats.records.spans import read_shard
from dlimp._numeric.aligning import read_weights
from dlimp._statistics.compute import Elements, with_marks
from dlimp._table import order
from dlimp._table.frame_table import FrameTable
from dlimp._table.gather import FrameSpec, read_frame_spec
from dlimp._table.marks import Marks
from dlimp._table.sequence import HORIZON, Draws, FrameSequence
from dlimp._table.timing import Poses, Timing
from dlimp._table.weights import Weights

# Many frames are gathered in one call, since each call competes for Python's lock with the training
# loop. The states of some pipelines hold an offset into a gather, so these must never change.
GATHER_BYTES, GATHER_FRAMES = 8 * 2**20, 4096
Own = TypeVar("Own", bound="Sampling")


@dataclass
class Place:
    """How far a run has come. A run is one pass over as many epochs as were asked for."""

    seed: int
    # Where the run began, and where it goes on.
    first: int
    position: int
    step: int = 0

    def or_later(self, other: "Place") -> "Place":
        """The other place with this one's seed, if it is in a later run."""
        return replace(other, seed=self.seed) if other.first > self.first else self

    def to_json(self) -> dict[str, Any]:
        # In hexadecimal, since some readers of JSON round large numbers.
        later = {"first": self.first} if self.first else {}
        return {"step": self.step, "position": self.position, "seed": f"{self.seed:x}", **later}


@dataclass(frozen=True)
class Sampling:
    spec: FrameSpec
    sequence: FrameSequence
    start: int
    is_seeded: bool
    shards_itself: bool

    @property
    def is_endless(self) -> bool:
        return self.sequence.end == HORIZON

    @property
    def has_sources(self) -> bool:
        """Whether fetching decodes images, such as the frames of a video."""
        return bool(fetching.split(self.spec.shards)[1])

    def identity(self) -> Any:
        """What gives a position its meaning. The hosts, batches and epochs may change."""
        sequence = self.sequence
        weights = [str(weight / sum(sequence.weights)) for weight in sequence.weights]
        where = [marks.key for marks in self.spec.marks[:1]]
        where += [one.keys for one in sequence.frame_weights[:1]]
        return [[table._digest for table in self.spec.tables], weights, sequence.shuffle, *where]

    def place_in(self, state: Mapping[str, Any]) -> Place:
        """Without a seed of its own, it takes the state's."""
        seed = int(state["seed"], 16)
        if self.is_seeded and seed != self.sequence.seed:
            raise ValueError(
                "This state was saved with another seed. Load the tables with that one."
            )
        return Place(seed, *(int(state.get(name, 0)) for name in ("first", "position", "step")))

    def from_place(self: Own, place: Place, end: int = HORIZON) -> Own:
        """What is left of its run, up to `end`."""
        end = min(place.first + self.sequence.end, end)
        sequence = replace(self.sequence, seed=place.seed, end=end)
        return replace(self, start=place.position, sequence=sequence)

    def each_once(self: Own) -> Own:
        """One epoch of each table, whatever the tables' weights and the host's share."""
        sizes, seed, weights = self.sequence.sizes, self.sequence.seed, self.sequence.frame_weights
        shares = _read_shares(None, sizes)
        whole = FrameSequence(
            sizes, shares, seed * (not weights), bool(weights), sum(sizes), 0, 1, weights
        )
        return replace(self, start=0, sequence=whole)

    def starts(self, size: int, drop_remainder: bool = False) -> range:
        """The first position of each batch of `size`."""
        rounds, stride = self.sequence.rounds_from(self.start), size * self.sequence.hosts
        count = rounds // size if drop_remainder else -(-rounds // size)
        return range(self.start, self.start + count * stride, stride)

    def elements(self) -> Elements:
        """For statistics, which read only some keys."""
        leaves = {p: Leaf((None, *leaf.shape), leaf.dtype) for p, leaf in self.spec.specs.items()}

        def read(paths: Sequence[Path], each_once: bool) -> tuple[Iterator[Tree], int]:
            spec = self.spec.only(with_marks(paths, leaves))
            size = int(np.clip(GATHER_BYTES // spec.bytes_per_frame(), 1, GATHER_FRAMES))
            if each_once or self.is_endless:
                count = sum(-(-frames // size) for frames in spec.sizes)
                return self._weighted_frames(spec, size, not each_once), count
            places = (self.sequence.own_positions(start, size) for start in self.starts(size))
            gathered = (spec.gather(self.sequence, positions) for positions in places)
            return (trees.nest(values.items()) for values in gathered), len(self.starts(size))

        def with_poses(poses: Poses) -> Elements:
            return replace(self, spec=self.spec.with_poses(poses)).elements()

        is_marked = bool(self.spec.marks or self.sequence.frame_weights)
        return Elements(leaves, self.spec.encodings(), 1, True, is_marked, read, with_poses)

    def _weighted_frames(self, spec: FrameSpec, size: int, by_share: bool) -> Iterator[Tree]:
        """Every frame once, with how often it comes in an epoch unless all come equally often."""
        sequence, total = self.sequence, sum(self.sequence.sizes)
        for number, frames in enumerate(spec.sizes):
            share = (
                sequence.weights[number] / sum(sequence.weights) * total / sequence.sizes[number]
            )
            for first in range(0, frames, size):
                ranks = np.arange(first, min(first + size, frames))
                values = spec.frames(Draws(number, ranks, ranks, np.zeros(1, np.uint64)))
                weights = np.full(len(ranks), float(share) if by_share else 1.0)
                if sequence.frame_weights:
                    weights *= sequence.frame_weights[number].of_ranks(ranks)
                own = {} if (weights == 1).all() else {WEIGHT: weights}
                yield trees.nest((path, values[path]) for path in spec.specs) | own


def read_sampling(
    tables: Any,
    weights: Any = None,
    *,
    seed: int | None = None,
    shuffle: bool = True,
    window: Mapping[str, Any] | None = None,
    shard: tuple[int, int] | None = None,
    start: int = 0,
    epochs: int | None = None,
    fill: Any = "edge",
    goal: Any = None,
    where: str | None = None,
    rate: float | None = None,
    interpolate: Any = None,
    frame_weights: str | None = None,
    balance: str | None = None,
    drop_last_frames: int = 0,
) -> Sampling:
    """From the arguments of `DLataset.from_tables`."""
    tables = read_tables(tables)
    if shard is not None and shuffle and seed is None:
        raise ValueError("With shard=, pass the same seed= on every host, or their shares overlap.")
    if not isinstance(start, numbers.Integral) or not 0 <= int(start) < HORIZON:
        raise ValueError(f"start must be a whole number of frames from 0 to 2^62. Got {start!r}.")

    pads = shard is not None and epochs is not None
    require_whole("drop_last_frames", drop_last_frames, 0)
    spec = read_frame_spec(tables, window, fill, goal, pads, Timing.read(tables, rate, interpolate))
    if where is not None or drop_last_frames:
        marks = [Marks(one, where, n, int(drop_last_frames)) for n, one in enumerate(tables)]
        spec = replace(spec, marks=marks)
    by_frame = [
        Weights(table, n, spec.marks[n] if spec.marks else None, frame_weights, balance)
        for n, table in enumerate(tables)
        if frame_weights is not None or balance is not None
    ]
    sizes = list(map(len, by_frame)) or spec.sizes
    shares = _read_shares(weights, sizes)
    epoch = sum(size for size, share in zip(sizes, shares, strict=True) if share)
    end = HORIZON if epochs is None else min(HORIZON, positive("epochs", epochs) * epoch)
    key = key_of((secrets.randbits(63) if seed is None else operator.index(seed) % 2**63, 1))
    sequence = FrameSequence(sizes, shares, key, bool(shuffle), end, *read_shard(shard), by_frame)
    return Sampling(spec, sequence, operator.index(start), seed is not None, shard is not None)


def read_tables(tables: Any) -> list[FrameTable]:
    tables = list(tables) if isinstance(tables, list | tuple) else [tables]
    if not tables or not all(isinstance(table, FrameTable) for table in tables):
        raise TypeError(
            f"Give tables, as from FrameTable.from_path or FrameTable.open. Got {tables!r:.200}."
        )
    return tables


def key_of(seeds: tuple[int, int]) -> int:
    return int(order.hashed(0, *(part % 2**64 for part in seeds))[0])


def _read_shares(weights: Any, sizes: Sequence[int]) -> list[Fraction]:
    if weights is None:
        return [Fraction(size) for size in sizes]
    weights = list(weights) if isinstance(weights, Iterable) else [weights]
    # By the digits that were written, so that 0.1 to 0.9 is exactly 1 to 9.
    return [Fraction(str(weight)) for weight in read_weights(weights, len(sizes))]
