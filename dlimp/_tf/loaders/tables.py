"""`from_tables`: the core's frames as a plain dataset."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import loky
import numpy as np
import tensorflow as tf

from dlimp._base import trees
from dlimp._base.buckets import FILES_AT_ONCE
from dlimp._base.storage import PREPARED_SUFFIX
from dlimp._base.trees import Tree
from dlimp._formats import fetching
from dlimp._table.sampling import GATHER_BYTES, GATHER_FRAMES, Place, Sampling, key_of
from dlimp._tf import epochs, lineage
from dlimp._tf.graph import waiting_options, without_autograph
from dlimp._tf.pipeline.fetch import resolver

# The images of a gather are fetched a few at a time, to keep memory small.
_FETCH_FRAMES = 32
# Batches with no images cost so little that the calls dominate. A stored offset into a gather
# holds in a longer one too, so this may grow, but never shrink.
_STATE_GATHER_FACTOR = 4
_GATHERS_AT_ONCE = 2
# From a bucket, so many are under way that its latency is hidden.
_REQUESTED_FRAMES = 256
# The autotuner would take many seconds to spread the fetching of pixels over the cores. Prepared
# frames are small and quick, so more of them are under way.
_CORES = loky.cpu_count()
_DECODED_AT_ONCE, _PREPARED_AT_ONCE = 4 * _CORES, max(64, 4 * _CORES)


@dataclasses.dataclass(frozen=True)
class TableLoader(Sampling):
    """It can make its dataset anew at any position."""

    batch_size: int | None = None
    drop_remainder: bool = False
    # False if the map that follows fetches each frame's images.
    fetches: bool = True

    @staticmethod
    def of(sampling: Sampling) -> "TableLoader":
        """Without a seed of its own, it follows `tf.random.set_seed`."""
        loader = TableLoader(**vars(sampling))
        if loader.is_seeded:
            return loader
        loader = loader.from_place(Place(key_of(epochs.seed_pair(None)), 0, loader.start))
        return dataclasses.replace(loader, is_seeded=epochs.is_seeded(None))

    @property
    def stride(self) -> int:
        """How far each element moves the position."""
        return (self.batch_size or 1) * self.sequence.hosts

    @property
    def has_pixels(self) -> bool:
        """Whether its images are decoded from a source or prepared, and so may be large."""
        files = fetching.split(self.spec.shards)[0].values()
        return self.has_sources or any(file.path.endswith(PREPARED_SUFFIX) for file in files)

    def dataset(self) -> tf.data.Dataset:
        lazy = self.spec.lazy_paths() if self.fetches else []
        fitting = max(1, GATHER_BYTES // self.spec.bytes_per_frame())
        limit = min(GATHER_FRAMES, fitting)
        size = self.batch_size or (min(_FETCH_FRAMES, limit) if lazy else limit)
        factor = _STATE_GATHER_FACTOR if self.batch_size and not lazy else 1
        dataset = self._gathered(max(1, min(factor * limit, fitting) // size) * size)
        if lazy or self.batch_size:
            dataset = dataset.flat_map(without_autograph(lambda many: self._split(many, size)))
        if lazy and fetching.in_buckets(self.spec.shards):
            calls = max(2, min(FILES_AT_ONCE, _REQUESTED_FRAMES // size))
            dataset = dataset.map(self.fetcher(), calls).with_options(waiting_options())
        elif lazy:
            dataset = dataset.map(self.fetcher(), _CORES if self.has_pixels else tf.data.AUTOTUNE)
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
        if self.is_endless:
            return int(tf.data.INFINITE_CARDINALITY)
        return len(self.starts(self.batch_size or 1, self.drop_remainder))

    def _gathered(self, rounds: int) -> tf.data.Dataset:
        sequence, specs = self.sequence, self.spec.specs

        def gather(start: np.ndarray, epoch: np.ndarray) -> list[np.ndarray]:
            first = 0 if self.is_endless else int(epoch) * sequence.end
            own = dataclasses.replace(sequence, end=first + sequence.end)
            return [*self.spec.gather(own, own.own_positions(first + int(start), rounds)).values()]

        @without_autograph
        def frames_from(start: tf.Tensor) -> Tree:
            given = [start, tf.constant(0, tf.int64, name=epochs.NUMBER)]
            dtypes = [tf.as_dtype(leaf.dtype) for leaf in specs.values()]
            values = tf.numpy_function(gather, given, dtypes, stateful=False)
            for value, leaf in zip(values, specs.values(), strict=True):
                value.set_shape([None, *leaf.shape])
            return trees.nest(zip(specs, values, strict=True))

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
        lazy, resolve = self.spec.lazy_paths(), resolver(self.spec.shards)

        @without_autograph
        def fetch(frames: Tree) -> Tree:
            values = dict(trees.leaves(frames))
            values.update(zip(lazy, resolve([values[path] for path in lazy]), strict=True))
            return trees.nest(values.items())

        return fetch


def batched(dataset: tf.data.Dataset, size: Any, drop_remainder: Any) -> tf.data.Dataset | None:
    """Batches gathered whole, if `dataset` is the frames of tables as they are."""
    origin = lineage.origin_of(dataset)
    is_plain = isinstance(size, numbers.Integral) and int(size) > 0 and type(drop_remainder) is bool
    if not (origin and origin.frames and not origin.frames.batch_size and is_plain):
        return None
    frames = dataclasses.replace(origin.frames, batch_size=int(size), drop_remainder=drop_remainder)
    return frames.dataset()


def mapped(
    dataset: tf.data.Dataset, fn: Callable[..., Any], calls: Any
) -> tuple[tf.data.Dataset, Callable[..., Any], Any]:
    """The arguments for a map. Right after `from_tables`, it also fetches the frame's images.

    Those are then used while they are in the processor's cache. Tables of records keep their
    stages, which stored states name. Frames in order keep theirs, since neighbours share packets.
    """
    frames = (origin := lineage.origin_of(dataset)) and origin.frames
    if not (frames and frames.fetches and frames.has_pixels and frames.spec.lazy_paths()):
        return dataset, fn, calls
    if frames.batch_size or not frames.sequence.shuffle or calls != tf.data.AUTOTUNE:
        return dataset, fn, calls
    if fetching.in_buckets(frames.spec.shards):
        return dataset, fn, calls
    fetch, decodes = frames.fetcher(), frames.has_sources
    unfetched = dataclasses.replace(frames, fetches=False).dataset()
    return unfetched, lambda x: fn(fetch(x)), _DECODED_AT_ONCE if decodes else _PREPARED_AT_ONCE
