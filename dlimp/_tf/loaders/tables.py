"""The loader behind `from_tables`."""

import dataclasses
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import loky
import numpy as np
import tensorflow as tf

from dlimp._base import trees
from dlimp._base.buckets import FILES_AT_ONCE
from dlimp._base.storage import PREPARED_SUFFIX
from dlimp._base.trees import Tree
from dlimp._formats import fetching
from dlimp._formats.records.spans import read_shard
from dlimp._table import order
from dlimp._table.frame_table import FrameTable
from dlimp._table.gather import FrameSpec, read_frame_spec
from dlimp._table.sequence import HORIZON, FrameSequence
from dlimp._tf import lineage
from dlimp._tf.epochs import is_seeded, seed_pair
from dlimp._tf.graph import positive, waiting_options, without_autograph
from dlimp._tf.pipeline.fetch import resolver
from dlimp._tf.pipeline.mixing import read_weights
from dlimp._tf.row_wise import row_wise

# Python gathers many frames in one call, since each call competes for its lock with the training
# loop. Their images are then fetched a few at a time, to keep memory small.
_GATHER_BYTES, _GATHER_FRAMES = 8 * 2**20, 4096
_FETCH_FRAMES = 32
# Batches with no images cost so little that the calls dominate. A stored offset into a gather
# holds in a longer one too, so this may grow, but never shrink.
_STATE_GATHER_FACTOR = 4
_GATHERS_AT_ONCE = 2
# From a bucket, so many are under way that its latency is hidden.
_REQUESTED_FRAMES = 256
# The autotuner would take many seconds to spread the fetching of pixels over the cores. Prepared
# frames are small and quick, so more of them are under way.
CORES = loky.cpu_count()
_DECODED_AT_ONCE, _PREPARED_AT_ONCE = 4 * CORES, max(64, 4 * CORES)


@dataclasses.dataclass(frozen=True)
class Frames:
    """All that decides a pipeline of table frames. It can be made anew at any position."""

    spec: FrameSpec
    sequence: FrameSequence
    start: int
    is_seeded: bool
    shards_itself: bool
    batch_size: int | None = None
    drop_remainder: bool = False
    # False if the map that follows fetches each frame's images.
    fetches: bool = True

    @property
    def stride(self) -> int:
        """How far each element moves the position."""
        return (self.batch_size or 1) * self.sequence.hosts

    @property
    def shards(self) -> fetching.Shards:
        return {key: shard for table in self.spec.tables for key, shard in table._shards.items()}

    @property
    def has_sources(self) -> bool:
        """Whether fetching decodes images, such as the frames of a video."""
        return bool(fetching.split(self.shards)[1])

    @property
    def has_pixels(self) -> bool:
        """Whether its images are decoded from a source or prepared, and so may be large."""
        files = fetching.split(self.shards)[0].values()
        return self.has_sources or any(file.path.endswith(PREPARED_SUFFIX) for file in files)

    def identity(self) -> Any:
        """What gives a position its meaning. The hosts, batches and epochs may change."""
        sequence = self.sequence
        weights = [str(weight / sum(sequence.weights)) for weight in sequence.weights]
        where = [marks.key for marks in self.spec.marks[:1]]
        return [[table._digest for table in self.spec.tables], weights, sequence.shuffle, *where]

    def between(self, start: int, end: int, seed: int) -> "Frames":
        sequence = dataclasses.replace(self.sequence, seed=seed, end=end)
        return dataclasses.replace(self, start=start, sequence=sequence)

    def each_once(self) -> "Frames":
        """All frames of all tables in stored order, whatever the weights and the host's share."""
        sizes = self.spec.sizes
        whole = FrameSequence(
            sizes, _read_shares(None, sizes), self.sequence.seed, False, sum(sizes), 0, 1
        )
        return dataclasses.replace(self, start=0, sequence=whole)

    def dataset(self) -> tf.data.Dataset:
        lazy = self.spec.lazy_paths() if self.fetches else []
        fitting = max(1, _GATHER_BYTES // self.spec.bytes_per_frame())
        limit = min(_GATHER_FRAMES, fitting)
        size = self.batch_size or (min(_FETCH_FRAMES, limit) if lazy else limit)
        factor = _STATE_GATHER_FACTOR if self.batch_size and not lazy else 1
        dataset = self._gathered(max(1, min(factor * limit, fitting) // size) * size)
        if lazy or self.batch_size:
            dataset = dataset.flat_map(without_autograph(lambda many: self._split(many, size)))
        if lazy and fetching.in_buckets(self.shards):
            calls = max(2, min(FILES_AT_ONCE, _REQUESTED_FRAMES // size))
            dataset = dataset.map(self.fetcher(), calls).with_options(waiting_options())
        elif lazy:
            dataset = dataset.map(self.fetcher(), CORES if self.has_pixels else tf.data.AUTOTUNE)
        if not self.batch_size:
            # In TensorFlow 2.19, unbatch crashes on a value with no elements.
            is_hollow = any(0 in spec.shape for spec in self.spec.specs.values())
            slices = tf.data.Dataset.from_tensor_slices
            dataset = dataset.flat_map(slices) if is_hollow else dataset.unbatch()
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(self._cardinality()))

        options, policies = tf.data.Options(), tf.data.experimental.AutoShardPolicy
        is_same = not self.shards_itself and (self.is_seeded or not self.sequence.shuffle)
        options.experimental_distribute.auto_shard_policy = (
            policies.DATA if is_same else policies.OFF
        )
        # A state of tf.data's own holds offsets into gathers and batches, so their sizes count too.
        sequence, sizes = self.sequence, (limit, size, self.batch_size, self.drop_remainder)
        where = (sequence.seed, self.start, sequence.end, sequence.host, sequence.hosts, *sizes)
        paths = [path for table in self.spec.tables for path in table._paths]
        origin = lineage.Origin(
            lambda: [self.identity(), *where], self.is_seeded, frames=self, paths=paths
        )
        return lineage.with_origin(dataset.with_options(options), origin)

    def _cardinality(self) -> int:
        if self.sequence.end == HORIZON:
            return int(tf.data.INFINITE_CARDINALITY)
        rounds, size = self.sequence.rounds_from(self.start), self.batch_size or 1
        return rounds // size if self.drop_remainder else -(-rounds // size)

    def _gathered(self, rounds: int) -> tf.data.Dataset:
        sequence, specs = self.sequence, self.spec.specs

        def gather(start: np.ndarray) -> list[np.ndarray]:
            return self.spec.gather(sequence, sequence.own_positions(int(start), rounds))

        @without_autograph
        def frames_from(start: tf.Tensor) -> Tree:
            dtypes = [spec.dtype for spec in specs.values()]
            return self.spec.finish(tf.numpy_function(gather, [start], dtypes, stateful=False))

        starts = tf.data.Dataset.range(self.start, sequence.end, rounds * sequence.hosts)
        return starts.map(frames_from, _GATHERS_AT_ONCE)

    def _split(self, many: Tree, size: int) -> tf.data.Dataset:
        count = tf.shape(many["_seed"], tf.int64)[0]

        @without_autograph
        def part(first: tf.Tensor) -> Tree:
            batch = tf.nest.map_structure(lambda value: value[first : first + size], many)
            for value in tf.nest.flatten(batch) if self.drop_remainder else ():
                value.set_shape([size, *value.shape[1:]])
            return batch

        stop = count - count % size if self.drop_remainder else count
        return tf.data.Dataset.range(0, stop, size).map(part)

    def fetcher(self) -> Callable[[Tree], Tree]:
        lazy, resolve = self.spec.lazy_paths(), resolver(self.shards)

        @without_autograph
        @row_wise()
        def fetch(frames: Tree) -> Tree:
            values = dict(trees.leaves(frames))
            values.update(zip(lazy, resolve([values[path] for path in lazy]), strict=True))
            return trees.nest(values.items())

        return fetch


def load(
    tables: Any,
    weights: Any,
    seed: int | None,
    shuffle: bool,
    window: Mapping[str, Any] | None,
    shard: tuple[int, int] | None,
    start: int,
    epochs: int | None,
    fill: Any,
    goal: Any,
    where: Any,
) -> tuple[tf.data.Dataset, dict[str, Any]]:
    """The frames, and what the images under each key decode to."""
    tables = list(tables) if isinstance(tables, list | tuple) else [tables]
    if not tables or not all(isinstance(table, FrameTable) for table in tables):
        raise TypeError(
            f"from_tables takes tables from to_table or FrameTable.open. Got {tables!r:.200}."
        )
    if shard is not None and shuffle and seed is None:
        raise ValueError("With shard=, pass the same seed= on every host, or their shares overlap.")
    if not isinstance(start, numbers.Integral) or not 0 <= int(start) < HORIZON:
        raise ValueError(f"start must be a whole number of frames from 0 to 2^62. Got {start!r}.")

    pads = shard is not None and epochs is not None
    spec = read_frame_spec(tables, window, fill, goal, where, pads)
    sizes = spec.sizes
    shares = _read_shares(weights, sizes)
    epoch = sum(size for size, share in zip(sizes, shares, strict=True) if share)
    end = HORIZON if epochs is None else min(HORIZON, positive("epochs", epochs) * epoch)
    key = int(order.hashed(0, *(part % 2**64 for part in seed_pair(seed)))[0])
    sequence = FrameSequence(sizes, shares, key, bool(shuffle), end, *read_shard(shard))
    frames = Frames(spec, sequence, operator.index(start), is_seeded(seed), shard is not None)
    return frames.dataset(), spec.encodings()


def batched(dataset: tf.data.Dataset, size: Any, drop_remainder: Any) -> tf.data.Dataset | None:
    """Batches gathered whole, if `dataset` is the frames of `load` as they are."""
    origin = lineage.origin_of(dataset)
    is_plain = isinstance(size, numbers.Integral) and int(size) > 0 and type(drop_remainder) is bool
    if not (origin and origin.frames and not origin.frames.batch_size and is_plain):
        return None
    frames = dataclasses.replace(origin.frames, batch_size=int(size), drop_remainder=drop_remainder)
    return frames.dataset()


def mapped(
    dataset: tf.data.Dataset, fn: Callable[..., Any], calls: Any
) -> tuple[tf.data.Dataset, Callable[..., Any], Any]:
    """The arguments for a map. After `load`, it also fetches, so pixels are used while in cache.

    Tables of records keep their stages, which stored iterators name. Frames in order keep theirs,
    since neighbours share packets.
    """
    frames = (origin := lineage.origin_of(dataset)) and origin.frames
    if not (frames and frames.fetches and frames.has_pixels and frames.spec.lazy_paths()):
        return dataset, fn, calls
    if frames.batch_size or not frames.sequence.shuffle or calls != tf.data.AUTOTUNE:
        return dataset, fn, calls
    if fetching.in_buckets(frames.shards):
        return dataset, fn, calls
    fetch, decodes = frames.fetcher(), frames.has_sources
    unfetched = dataclasses.replace(frames, fetches=False).dataset()
    return unfetched, lambda x: fn(fetch(x)), _DECODED_AT_ONCE if decodes else _PREPARED_AT_ONCE


def _read_shares(weights: Any, sizes: Sequence[int]) -> list[Fraction]:
    if weights is None:
        return [Fraction(size) for size in sizes]
    # By the digits that were written, so that 0.1 to 0.9 is exactly 1 to 9.
    return [Fraction(str(weight)) for weight in read_weights(list(weights), len(sizes))]
