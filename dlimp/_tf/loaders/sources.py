"""The loader behind `from_path`: any stored dataset, as a plain dataset of trajectories."""

import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._base import exiting, references, storage, trees
from dlimp._base.keys import FRAME_INDEX, METADATA
from dlimp._base.names import DatasetName
from dlimp._base.notices import warn_once
from dlimp._base.schema import Encoding
from dlimp._base.trees import Tree
from dlimp._formats import fetching
from dlimp._formats.changes import DatasetFiles
from dlimp._formats.opening import StoredDataset, chosen, own_indices
from dlimp._formats.records import stream
from dlimp._formats.records.entries import FILES_AT_ONCE
from dlimp._formats.records.spans import ReadOptions, read_shard, require_episodes
from dlimp._formats.registry import RLDS, TFRECORD
from dlimp._formats.source import EpisodeError, Source
from dlimp._formats.tfrecords import loader as tfrecords
from dlimp._tf import epochs, lineage, seeds, trajectories
from dlimp._tf.graph import checked, without_autograph
from dlimp._tf.vectorize import resolve_parallelism

# Not left to the autotuner, which does not know that an episode of decoded video takes gigabytes.
EPISODES_AT_ONCE = 4
_LARGE_EPISODE_BYTES = 2**30

Loaded = tuple[tf.data.Dataset, dict[str, Encoding | None]]


def load(
    stored: StoredDataset, split: Any, keys: str | Iterable[str] | None, options: ReadOptions
) -> Loaded:
    """The trajectories, and what the images under each key decode to."""
    if stored.format == RLDS:
        # Importing TFDS takes seconds.
        from dlimp._formats.rlds import loader as rlds

        return rlds.load(stored.path, split, keys, True, options, None)
    if stored.format == TFRECORD:
        paths, numbers = stored.records_of(split)
        if numbers is not None:
            if options.episodes is not None:
                numbers = [numbers[n] for n in require_episodes(options.episodes, len(numbers))]
            options = replace(options, episodes=numbers)
        return tfrecords.load(paths, keys, options, nests=True)
    return from_source(chosen(stored, split, keys, options)[0], options)


def keeping(dataset: tf.data.Dataset, is_kept: Callable[..., tf.Tensor]) -> tf.data.Dataset:
    """Unlike a filter, this keeps its input once it has ended, and so the count of epochs."""

    @without_autograph
    def unless_dropped(*parts: Any) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensors(parts[-1]).take(tf.cast(is_kept(*parts), tf.int64))

    return dataset.interleave(unless_dropped, cycle_length=1)


def from_source(source: Source, options: ReadOptions) -> Loaded:
    fields, is_lazy = source.schema.fields, options.prepare is not None
    indices = own_indices(source, options)
    read = _Reading(source, is_lazy, len(indices) if options.skips else None)
    shards = {source.id: source} if is_lazy else {}
    label = fetching.remember(shards, source.root) if is_lazy else b""
    # Tells apart the episodes of datasets that are mixed with one seed.
    salt = int(storage.digest_of([[source.locate(0).origin, len(source)], list(fields)])[:8], 16)

    @without_autograph
    def one_epoch(key: tf.Tensor) -> tf.data.Dataset:
        order = (
            _shuffled(source, indices, key) if options.shuffle else tf.constant(indices, tf.int64)
        )
        return tf.data.Dataset.from_tensor_slices((order, tf.fill([len(indices)], key)))

    @without_autograph
    def trajectory(index: tf.Tensor, key: tf.Tensor) -> tuple[tf.Tensor, Tree]:
        dtypes = [tf.string, tf.int32, tf.int64, *(field.dtype for field in fields.values())]
        results = tf.numpy_function(read, [index, label], dtypes, stateful=False)
        fault, length, steps, *columns = results
        fault, length = tf.reshape(fault, []), tf.reshape(length, [])
        length = length if options.skips else checked(length, fault == "", fault)
        values = []
        for field, rows in zip(fields.values(), columns, strict=True):
            rows.set_shape([None, *field.shape])
            values.append((field.path, trajectories.stretched(rows, length)))
        tree = trees.nest(values)
        tree = {METADATA: {}, **tree} if source.options.keys is None else tree
        seed = seeds.for_episode(key + salt, index)
        return fault, trajectories.with_reserved_keys(
            {**tree, FRAME_INDEX: steps}, length, index, seed
        )

    ordered = epochs.keyed(one_epoch, options.seed)
    ordered = ordered.apply(tf.data.experimental.assert_cardinality(len(indices)))
    calls = resolve_parallelism(options.num_parallel_reads, EPISODES_AT_ONCE)
    pairs = ordered.map(trajectory, calls, deterministic=True)
    if options.skips:
        dataset = keeping(pairs, lambda fault, _: fault == "")
    else:
        dataset = pairs.map(without_autograph(lambda _, tree: tree))
    numbers = [source.numbers[index] for index in indices]
    identity = [
        source.format,
        storage.digest_of([indices, numbers]),
        bool(options.shuffle),
        is_lazy,
    ]
    dataset = lineage.as_loaded(
        dataset.with_options(stream.loader_options(options, storage.is_bucket(source.root))),
        lambda: identity,
        is_shuffled=options.shuffle,
        shards=shards,
        shard=None if options.shard is None else read_shard(options.shard),
        python_use=f"the format {source.format}. Convert it with `dlimp convert`, or give "
        "each host a shard=",
        data_digest=source.current_id,
        name=options.name or DatasetName.of(source.root),
        files=lambda: DatasetFiles(source.root, source.format, source.files),
        paths=[source.root],
        about=lambda: source.about,
        reading=None if is_lazy else read,
        # With skipping, other keys decide which episodes there are.
        read_keys=None if options.skips else functools.partial(source.by_key, indices),
    )
    return dataset, {key: field.encoding for key, field in fields.items()}


@without_autograph
def _shuffled(source: Source, indices: list[int], key: tf.Tensor) -> tf.Tensor:
    """Files in a random order, a few at a time: each costs time to open and memory to keep."""
    paths = [source.locate(index).path for index in indices]
    files = {path: number for number, path in enumerate(dict.fromkeys(paths))}
    groups = (
        tf.argsort(seeds.uniform([len(files)], [key, -1], tf.float64), stable=True) // FILES_AT_ONCE
    )
    group = tf.gather(groups, tf.constant([files[path] for path in paths], tf.int32))
    lots = tf.cast(group, tf.float64) + seeds.uniform([len(paths)], [key, -2], tf.float64)
    return tf.gather(tf.constant(indices, tf.int64), tf.argsort(lots, stable=True))


class _Reading:
    """Gives a fault or `""`, the length, the recorder's numbers of the steps, and the columns.

    `total` is set if faults are skipped.
    """

    def __init__(self, source: Source, is_lazy: bool, total: int | None) -> None:
        self.source, self._is_lazy, self._total = source, is_lazy, total
        # While a table is built: the reference of each frame of video, by its episode and hash.
        self.references: dict[tuple[int, int], bytes] | None = None
        self._skipped: set[int] = set()
        self._lock = threading.Lock()

    @exiting.awaited()
    def __call__(self, index: np.ndarray, label: bytes) -> list[Any]:
        fields = self.source.schema.fields
        try:
            episode = self.source.read(int(index), lazy=self._is_lazy)
        except EpisodeError as error:
            self._report(int(index), error)
            kinds = [([0, *f.shape], tf.as_dtype(f.dtype).as_numpy_dtype) for f in fields.values()]
            empty = list(itertools.starmap(np.zeros, kinds))
            # TensorFlow would print quotation marks with backslashes.
            fault = f"{error} Restore it, or pass on_error=skip."
            return [fault.encode(errors="replace"), np.int32(0), np.zeros(0, np.int64), *empty]
        rows = {column.key: column.rows for column in episode.columns}
        cameras = [rows[key] for key, field in fields.items() if field.encoding]
        if (noted := self.references) is not None:
            for column in self.source.read(int(index), lazy=True).columns:
                for image, string in zip(rows[column.key], column.rows) if column.encoding else ():  # noqa: B905
                    if getattr(references.parse(string), "checksum", None) is not None:
                        noted[int(index), hash(image)] = string
        elif sum(len(string) for camera in cameras for string in camera) > _LARGE_EPISODE_BYTES:
            warn_once(
                f"The frames of one episode of {self.source.root} take over 1 GB of memory. "
                "Train with FrameTable.from_path, or load it with lazy=True, and call fetch()."
            )
        steps = np.arange(episode.length) if episode.steps is None else episode.steps
        return [b"", np.int32(episode.length), steps, *(rows[key] for key in fields)]

    def _report(self, index: int, error: EpisodeError) -> None:
        with self._lock:
            if self._total is not None and index not in self._skipped:
                self._skipped.add(index)
                count = f"Skipped {len(self._skipped)} of {self._total} episodes."
                warnings.warn(f"dlimp: {error} {count}", stacklevel=1)
