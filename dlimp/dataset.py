"""`DLataset`, a `tf.data.Dataset` that knows trajectories from frames."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._base import downloads
from dlimp._base.arguments import positive
from dlimp._base.names import DatasetName
from dlimp._base.notices import warn_once
from dlimp._base.schema import Member, Mixture
from dlimp._base.storage import cache_folder, is_bucket, is_path
from dlimp._formats.locating import located
from dlimp._formats.opening import StoredDataset
from dlimp._formats.records.index import indexed
from dlimp._formats.records.spans import ReadOptions
from dlimp._formats.tfrecords import loader as _tfrecords
from dlimp._numeric import aligning
from dlimp._recipe.recipe import call_of
from dlimp._statistics.compute import Elements
from dlimp._table.build import Contents, build
from dlimp._table.cache import SourceOptions
from dlimp._table.deriving import align_datasets
from dlimp._table.frame_table import FrameTable
from dlimp._table.sampling import read_sampling
from dlimp._tf import element_info, encodings, lineage, seeds, subclass, trajectories
from dlimp._tf.element_info import ElementInfo
from dlimp._tf.graph import without_autograph
from dlimp._tf.iteration.iterator import Iterator
from dlimp._tf.lineage import plain
from dlimp._tf.loaders import memory as _episodes
from dlimp._tf.loaders import prepared as _prepared
from dlimp._tf.loaders import sources as _any_format
from dlimp._tf.loaders import tables as _tables
from dlimp._tf.pipeline import buffers, elements, frame_batches, lengths, mixing, to_table
from dlimp._tf.pipeline.fetch import fetched
from dlimp._tf.pipeline.subsample import subsample
from dlimp._tf.pipeline.tap import tap
from dlimp._tf.pipeline.unflatten import unflatten
from dlimp._tf.service.client import distributed
from dlimp._tf.vectorize import parallel_vmap, resolve_parallelism

__all__ = ["DLataset", "align_datasets"]

# A constant rather than the core count, since it shapes the order.
_TRAJECTORIES_AT_ONCE = 8


class DLataset(tf.data.Dataset):
    """A dataset of trajectories, whose values all have a time axis, or of their frames.

    Every method and constructor of `tf.data.Dataset` works, and returns a `DLataset`.
    """

    # Defaults for a plain dataset whose `__class__` is reassigned, which skips `__init__`.
    _wrapped: tf.data.Dataset | None = None
    _info = ElementInfo()

    def __init__(self, dataset: tf.data.Dataset, is_flattened: bool = False) -> None:
        """Wraps any dataset. `is_flattened` says whether its elements are frames."""
        if not isinstance(dataset, tf.data.Dataset):
            raise TypeError(f"DLataset wraps a tf.data.Dataset, not {type(dataset).__name__}.")
        self._hold(dataset, subclass.info_of(dataset))
        self.is_flattened = is_flattened

    def _hold(self, dataset: tf.data.Dataset, held: ElementInfo) -> None:
        self._wrapped, self._info = plain(dataset), held
        tf.data.Dataset.__init__(self, tf.data.experimental.to_variant(dataset))

    @property
    def is_flattened(self) -> bool:
        """Whether the elements are frames, or batches of them, rather than trajectories.

        Assign it after flattening in your own way. `unbatch` of trajectories sets it, though
        `flatten` and `traj_map` then still take any leading axis for time.
        """
        return self._info.is_flattened

    @is_flattened.setter
    def is_flattened(self, value: bool) -> None:
        self._info = replace(self._info, is_flattened=value, is_inferred=False)

    @property
    def element_spec(self) -> Any:
        return super().element_spec if self._wrapped is None else self._wrapped.element_spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return super()._inputs() if self._wrapped is None else [self._wrapped]

    @staticmethod
    def from_path(
        path: Any,
        split: Any = "train",
        shuffle: bool = True,
        num_parallel_reads: int = tf.data.AUTOTUNE,
        *,
        format: str | None = None,
        episodes: Iterable[int] | None = None,
        seed: int | None = None,
        keys: str | Iterable[str] | None = None,
        shard: tuple[int, int] | None = None,
        on_error: str = "raise",
        lazy: bool = False,
        resize: Any = None,
        fit: str = "stretch",
        method: str = "lanczos3",
        image_format: str | None = None,
        jpeg_quality: int = 95,
        cache_dir: Any = None,
        cache_bytes: float = downloads.DEFAULT_BYTES,
        topics: Mapping[str, str] | None = None,
        reference: str | None = None,
        rate: float | None = None,
        max_age: float | None = None,
        name: str | None = None,
        bgr: bool | str | Iterable[str] | None = None,
        rotate: int | Mapping[str, int] | None = None,
        flip: str | Mapping[str, str] | None = None,
        last_action: str | None = None,
        runner: Any = None,
        pipeline_options: Any = None,
    ) -> DLataset:
        """Reads a dataset of any format where it lies, with nested keys. Images are strings.

        Args:
            path: RLDS, TFRecords, LeRobot, HDF5, NumPy, Zarr, ROS bags or a folder of clips.
            split: A dataset without splits is all `train`, and `all` is every episode. It can be
                sliced, as in `train[:95%]`.
            format: The format's name, if the files leave it open.
            episodes: The numbers in the split of the episodes to read. By default all.
            resize: A side, `(height, width)` or `{glob: size}`. Each image is then prepared once.
            fit: For an image of another shape: `"stretch"`, `"pad"` with black, or `"crop"`.
            method: The filter of `resize`: `"lanczos3"` or `"bilinear"`.
            image_format: How prepared images are stored: `"jpeg"`, which `resize` alone means,
                `"png"`, or `"raw"`, which is lossless and needs no decoding.
            jpeg_quality: From 1 to 100.
            cache_dir: Where prepared images are kept. By default in `~/.cache/dlimp`. If it is
                given, what is fetched from a bucket is kept there too.
            cache_bytes: The most that is kept of what is fetched.
            topics: For bags, `{key: topic}`.
            reference: For bags, the topic whose messages each make a step.
            rate: For bags, steps per second, in place of `reference`.
            max_age: For bags, how many seconds old a message may be. By default 0.1.
            name: Which robot or dataset this is, for a recipe. By default the folder's name.
            bgr: Globs on the cameras that were stored with red and blue swapped, or True for all.
                False swaps none, not even those of compressed ALOHA and RoboTwin.
            rotate: 90, 180 or 270 degrees clockwise for every camera, or `{glob: degrees}`.
            flip: `"vertical"` or `"horizontal"` for every camera, or `{glob: way}`.
            last_action: For a last observation without an action: `"drop"` it, which is the
                default, give it `"zero"`, or `"repeat"` the action before.
            runner: An Apache Beam runner to prepare the images on, as for the writers.
            pipeline_options: Its options.

        The other arguments are those of `from_rlds`.
        """
        given = locals()
        source = SourceOptions(
            **{one.name: given[one.name] for one in fields(SourceOptions)}
        ).listed()
        options = ReadOptions(
            shuffle, num_parallel_reads, seed, shard, on_error, episodes=source.episodes
        )
        index_dir = None if cache_dir is None else os.path.join(cache_folder(cache_dir), "index")
        stored = source.open(source.locate(path, split))
        options = replace(options, name=DatasetName.of(stored.path, name))
        if (images := source.images(bool(stored.stated_splits))) is None:
            if cache_dir is not None and not (lazy or is_bucket(stored.path)):
                warn_once("cache_dir does nothing without resize= or lazy=True.")
            return _from_stored(
                stored, split, source.keys, options, lazy, index_dir if lazy else None
            )
        options = replace(options, prepare=_indexing(True, index_dir))
        split = split or stored.default_split
        return _loaded(
            *_prepared.load(
                stored, split, source.keys, options, images, cache_dir, lazy, source.beam
            )
        )

    @staticmethod
    def from_rlds(
        builder: Any,
        split: Any = "train",
        shuffle: bool = True,
        num_parallel_reads: int = tf.data.AUTOTUNE,
        *,
        seed: int | None = None,
        keys: str | Iterable[str] | None = None,
        shard: tuple[int, int] | None = None,
        decode_tensors: bool = False,
        on_error: str = "raise",
        shuffle_seed: int | None = None,
        read_config: Any = None,
        lazy: bool = False,
        index_dir: Any = None,
    ) -> DLataset:
        """Reads an RLDS dataset, one element per episode. Images stay encoded.

        Step fields are at the top level. Other fields are under `traj_metadata`, repeated in time.

        Args:
            builder: A TFDS builder, or the path of a dataset, config or version folder.
            split: Any TFDS split, such as `"all"` or `"train[:95%]"`.
            shuffle: Whether to read episodes in a new order in each epoch, or in stored order.
            num_parallel_reads: How many files to take turns among when shuffling.
            seed: Fixes the order and `_seed`. If None, they follow `tf.random.set_seed`.
            keys: Globs on the output paths to keep. Other fields are never parsed.
            shard: `(index, count)`, to read one of `count` disjoint parts.
            decode_tensors: Whether to decode tensors that are stored as zlib or raw bytes.
            on_error: `"raise"` on a damaged episode, or `"skip"` it with a warning and a count.
            shuffle_seed: Another name for `seed`.
            read_config: A `tfds.ReadConfig`. Its `shuffle_seed`, `input_context`, `options`,
                `shuffle_reshuffle_each_iteration`, `interleave_cycle_length` and `repeat_filenames`
                apply. `add_tfds_id` and `experimental_interleave_sort_fn` are refused, and the
                rest is ignored.
            lazy: Whether to give short references in place of images, for `fetch` or `to_table`.
            index_dir: Where `lazy` keeps its index. By default in `~/.cache/dlimp`.
        """
        # Importing TFDS takes seconds.
        from dlimp._formats.rlds import loader as rlds

        if None not in (seed, shuffle_seed) and seed != shuffle_seed:
            raise ValueError(f"seed is {seed} but shuffle_seed is {shuffle_seed}. Pass only one.")
        seed = shuffle_seed if seed is None else seed
        prepare = _indexing(lazy, index_dir)
        options = ReadOptions(shuffle, num_parallel_reads, seed, shard, on_error, prepare=prepare)
        builder = located(builder, split, format="rlds") if is_path(builder) else builder
        return _loaded(*rlds.load(builder, split, keys, decode_tensors, options, read_config))

    @staticmethod
    def from_tfrecords(
        dir_or_paths: Any,
        shuffle: bool = True,
        num_parallel_reads: int = tf.data.AUTOTUNE,
        *,
        seed: int | None = None,
        keys: str | Iterable[str] | None = None,
        shard: tuple[int, int] | None = None,
        on_error: str = "raise",
        lazy: bool = False,
        index_dir: Any = None,
    ) -> DLataset:
        """Reads files of one `tf.train.Example` per trajectory. Keys stay flat.

        `dir_or_paths` is a folder, a file, a glob or a list of them. Scalars and fields of length 1
        are repeated in time. The other arguments are those of `from_rlds`.
        """
        prepare = _indexing(lazy, index_dir)
        options = ReadOptions(shuffle, num_parallel_reads, seed, shard, on_error, prepare=prepare)
        given = [dir_or_paths] if is_path(dir_or_paths) else dir_or_paths
        paths = [located(path, format="tfrecord") for path in given]
        return _loaded(*_tfrecords.load(paths, keys, options))

    @staticmethod
    def from_episodes(
        episodes: Iterable[Mapping[str, Any]], *, seed: int | None = None
    ) -> DLataset:
        """Yields nested dicts of arrays from memory, in order. `seed` fixes `_seed`.

        Scalars, strings and all under `traj_metadata` belong to the episode, and are repeated.
        """
        return _loaded(*_episodes.load(episodes, seed))

    @staticmethod
    def from_tables(
        tables: FrameTable | Sequence[FrameTable],
        weights: Any = None,
        *,
        seed: int | None = None,
        shuffle: bool = True,
        window: Mapping[str, Any] | None = None,
        shard: tuple[int, int] | None = None,
        start: int = 0,
        epochs: int | None = None,
        fill: Any = "edge",
        goal: str | Iterable[str] | None = None,
        where: str | None = None,
        rate: float | None = None,
        interpolate: str | Iterable[str] | None = None,
        frame_weights: str | None = None,
        balance: str | None = None,
        drop_last_frames: int = 0,
    ) -> DLataset:
        """Yields the frames of tables with their images fetched, in an exact shuffle.

        Args:
            tables: One table, or several with the same keys. `_dataset_index` tells them apart.
            weights: Each table's share of the frames. By default in proportion to their sizes.
            seed: Fixes the sequence, `_seed` and goals. Every host needs the same one.
            shuffle: Whether each epoch of a table is a new permutation, or in stored order.
            window: The offsets of `transforms.window`.
            shard: `(index, count)`, to take one of `count` disjoint shares of equal length. With
                `epochs` too, a share may end in one frame of padding, where `_valid` is false.
            start: How many frames of the sequence to pass over, counting those of all hosts.
            epochs: After how many times the tables' total size the sequence ends. None is never.
            fill: The fill of `transforms.window`.
            goal: Globs on keys to copy, from a random later frame of the episode, under `goal`.
            where: A boolean key. Only the frames that it marks are drawn, and count as a table's
                size. Windows and goals still reach the others.
            rate: Makes a window's offsets steps of `1 / rate` seconds on every table. Each takes
                the nearest recorded step.
            interpolate: Globs on the keys whose windows are interpolated to that rate instead.
            frame_weights: A key of numbers, in proportion to which a table's frames are drawn.
            balance: A key whose values are drawn equally often within each table.
            drop_last_frames: How many frames at the end of each episode are not drawn.
        """
        sampling = read_sampling(**locals())
        frames = _tables.TableLoader.of(sampling).dataset()
        return _by_key(frames, ElementInfo(is_flattened=True), sampling.spec.encodings())

    def to_table(self, path: Any = None, *, name: str | None = None) -> FrameTable:
        """Runs the pipeline once, and stores its frames in the folder `path` for `from_tables`.

        A table that is there already is replaced. Without a path, the table is a temporary file.
        A folder in a bucket also gets the table's prepared images, so that any host can open it.
        `name` takes the place of the loader's. Frames of video are stored as references.
        """
        return build(self._table_contents(name), path)

    def fetch(self, *, num_parallel_calls: int = tf.data.AUTOTUNE) -> DLataset:
        """Replaces the references of `lazy=True` by encoded images, and keeps all other strings."""
        return _holding(fetched(plain(self), num_parallel_calls), self._info)

    def batch(
        self, batch_size: Any, drop_remainder: Any = False, *args: Any, **kwargs: Any
    ) -> DLataset:
        """As in tf.data. Batches from `from_tables` are gathered in one step where possible."""
        batches = _tables.batched(plain(self), batch_size, drop_remainder)
        if batches is None:
            batches = tf.data.Dataset.batch(
                plain(self), batch_size, drop_remainder, *args, **kwargs
            )
        return _holding(batches, self._info.after("batch", batch_size))

    def map(
        self,
        fn: Callable[..., Any] | None = None,
        num_parallel_calls: int | None = tf.data.AUTOTUNE,
        *args: Any,
        **kwargs: Any,
    ) -> DLataset:
        """As `tf.data.Dataset.map`, but parallel by default."""
        fn = kwargs.pop("map_func", fn)
        if fn is None:
            raise TypeError("map needs a function.")
        if isinstance(num_parallel_calls, np.integer):
            num_parallel_calls = int(num_parallel_calls)
        if kwargs.get("synchronous"):
            num_parallel_calls = None
        call, origin = call_of(fn), lineage.origin_of(plain(self))
        if call and origin and (frames := origin.frames) and frames.spec.interpolated:
            spec = call.func.__self__._fitted(frames.spec, call.keywords["dataset"])
            self = _by_key(replace(frames, spec=spec).dataset(), self._info, spec.encodings())
        seen: list[ElementInfo] = []
        observed = element_info.observing(fn, self._info, seen)
        fused = _tables.mapped(plain(self), observed, num_parallel_calls)
        mapped = lineage.with_recipe(tf.data.Dataset.map(*fused, *args, **kwargs), call)
        return _holding(mapped, seen[-1].after_map(mapped.element_spec))

    def traj_map(
        self, fn: Callable[..., Any], num_parallel_calls: int = tf.data.AUTOTUNE, **kwargs: Any
    ) -> DLataset:
        """Applies `fn` to each trajectory, in parallel and in order."""
        episodes = self._as_trajectories()
        if episodes.is_flattened:
            raise ValueError("traj_map needs trajectories. Call it before flatten() or to_table().")
        return episodes.map(fn, num_parallel_calls, **kwargs)

    def frame_map(
        self,
        fn: Callable[..., Any],
        num_parallel_calls: int = tf.data.AUTOTUNE,
        *,
        batch_size: int | None = None,
        **kwargs: Any,
    ) -> DLataset:
        """Applies `fn` to each frame, in parallel and in order, before or after `flatten`.

        With `batch_size`, `fn` gets up to that many frames at once, and returns a row for each.
        After `batch`, it gets the whole batch.
        """
        if batch_size is None:
            for _ in range(0 if self.is_flattened else self._info.leading_axes):
                fn = parallel_vmap(fn, num_parallel_calls)
            return self.map(fn, num_parallel_calls, **kwargs)
        size = positive("batch_size", batch_size)
        if self._info.batch_axes:
            raise ValueError("This dataset is batched already. Call frame_map before batching.")
        if self.is_flattened:
            counted = frame_batches.keeping_count(fn)
            return self.batch(size).map(counted, num_parallel_calls, **kwargs).unbatch()
        in_parts = frame_batches.along_time(fn, size, num_parallel_calls)
        return self.map(in_parts, num_parallel_calls, **kwargs)

    def flatten(self, *, num_parallel_calls: int = tf.data.AUTOTUNE) -> DLataset:
        """Turns trajectories into frames, taking turns among `num_parallel_calls` of them.

        1 keeps the order. The default is 8 on every machine.
        """
        held = self._as_trajectories()._info
        if held.is_flattened:
            raise ValueError("This dataset is already flattened.")
        if held.batch_axes:
            return self.unbatch().flatten(num_parallel_calls=num_parallel_calls)

        for key, spec in zip(
            subclass.keys_of(self), tf.nest.flatten(self.element_spec), strict=True
        ):
            if spec.shape.rank == 0:
                raise ValueError(f"flatten needs a time axis, but key {key!r} has none. Repeat it.")
        buffers.require_room(self, "flatten")
        is_tuple = type(self.element_spec) is tuple

        @without_autograph
        def frames_of(*parts: Any) -> tf.data.Dataset:
            return tf.data.Dataset.from_tensor_slices(parts if is_tuple else parts[0])

        # On one thread: slicing a frame costs less than handing it from one thread to another.
        cycle = resolve_parallelism(num_parallel_calls, _TRAJECTORIES_AT_ONCE)
        frames = tf.data.Dataset.interleave(plain(self), frames_of, cycle_length=cycle)
        return _holding(frames, replace(held, is_flattened=True, is_inferred=False))

    def shuffle(self, buffer_size: Any, *args: Any, **kwargs: Any) -> DLataset:
        """As in tf.data. It refuses a buffer of decoded images that would not fit in memory."""
        buffers.require_room(self, "shuffle", buffer_size)
        return _holding(
            tf.data.Dataset.shuffle(plain(self), buffer_size, *args, **kwargs), self._info
        )

    def unflatten(self) -> DLataset:
        """Regroups consecutive frames into trajectories. Raises if they are interleaved."""
        if not self.is_flattened:
            raise ValueError("unflatten needs frames, but this dataset holds trajectories.")
        return _holding(unflatten(plain(self)), replace(self._info, is_flattened=False))

    def segment(
        self, length: int, *, stride: int | None = None, drop_remainder: bool = False
    ) -> DLataset:
        """Cuts each trajectory into ones of `length` steps that start `stride` apart.

        `stride` defaults to `length`. A shorter one covers the last steps, unless `drop_remainder`.
        """
        episodes = self._single_trajectories("segment")
        return self._rekeyed(
            lengths.segment(plain(episodes), length, stride, drop_remainder), episodes._info
        )

    def batch_by_length(
        self,
        max_frames: int,
        *,
        max_trajs: int | None = None,
        multiple_of: int = 1,
        boundaries: Iterable[int] | None = None,
        side: str = "right",
    ) -> DLataset:
        """Batches trajectories of similar length, padded to `[B, T]`, with `_valid` of that shape.

        Each bucket has one shape, so its last batch is filled up with invalid rows.

        Args:
            max_frames: The most that `B * T` may be.
            max_trajs: The most that `B` may be.
            multiple_of: A number that must divide `B`, such as the device count.
            boundaries: The values of `T`. By default 8, 12, 16, 24 and so on.
            side: Where in time the padding goes, `"left"` or `"right"`.
        """
        episodes = self._single_trajectories("batch_by_length")
        batches = lengths.batch_by_length(
            plain(episodes), max_frames, max_trajs, multiple_of, boundaries, side
        )
        return self._rekeyed(batches, episodes._info.after("batch_by_length"))

    def subsample(self, fraction: float, *, seed: int | None = None) -> DLataset:
        """Keeps each element with probability `fraction`.

        With a seed, the same ones in every epoch. Without, the draw comes from `_seed`, and varies.
        """
        earlier = self._info.subsamples
        kept = subsample(plain(self), fraction, seed, earlier)
        return _holding(kept, replace(self._info, subsamples=earlier + 1))

    def tap(
        self,
        keys: str | Iterable[str] = "*",
        *,
        first: int = 3,
        every: int | None = None,
        file: Any = None,
    ) -> DLataset:
        """Prints the dtype, shape and range of `keys` as elements pass, and changes nothing.

        It does so for the `first` few of each epoch, and for every `every`-th. `file` is a stream
        or a path, and defaults to standard output.
        """
        return _holding(tap(plain(self), keys, first, every, file), self._info)

    def distribute(self, address: str, *, timeout: float = 60) -> DLataset:
        """Runs the pipeline so far on the workers of a tf.data service, which share out its files.

        Each episode arrives once per epoch, in no fixed order. Raises `ValueError`, with the
        reason, for a pipeline that the service cannot run.

        Args:
            address: `HOST:PORT` of a `dlimp serve dispatcher`.
            timeout: How many seconds to wait for the dispatcher to come up.
        """
        return _holding(distributed(plain(self), address, timeout), self._info)

    def iterator(self, *, prefetch: int = tf.data.AUTOTUNE, sharding: Any = None) -> Iterator:
        """Iterates over NumPy elements, preparing `prefetch` ahead: 4 for AUTOTUNE, or none for 0.

        With a JAX sharding or device, batches are copied there in the background. Strings stay on
        the host, a short batch is padded to full size, and `_valid` marks the real rows.
        """
        return Iterator(plain(self), prefetch, sharding, self._info.batch_size)

    def with_ram_budget(self, gb: float) -> DLataset:
        """Limits the memory that the autotuner spends on buffers to `gb` GiB."""
        options = tf.data.Options()
        options.autotune.ram_budget = int(gb * 2**30)
        return self.with_options(options)

    def apply(self, transformation_func: Callable[[DLataset], tf.data.Dataset]) -> DLataset:
        """Returns `transformation_func(self)`. A plain result is taken to be at the same level."""
        result = transformation_func(self)
        if isinstance(result, DLataset):
            return _holding(result, result._info)
        if not isinstance(result, tf.data.Dataset):
            raise TypeError(f"apply needs a function that returns a dataset. Got {result!r}.")
        return _holding(result, replace(self._info, encodings=encodings.in_dataset(result)))

    def concatenate(self, dataset: tf.data.Dataset, *args: Any, **kwargs: Any) -> DLataset:
        """As in tf.data, for two of trajectories or two of frames. Both get `_seed` if one has."""
        first, second = _mixable([self, dataset])
        held = subclass.mixed([first, second], "concatenate")
        joined = tf.data.Dataset.concatenate(plain(first), plain(second), *args, **kwargs)
        return _holding(joined, held)

    @staticmethod
    def sample_from_datasets(
        datasets: Sequence[tf.data.Dataset], weights: Any = None, *args: Any, **kwargs: Any
    ) -> DLataset:
        """As in tf.data. All must hold trajectories, or all frames. All get `_seed` if any has."""
        datasets = _mixable(datasets)
        held = subclass.mixed(datasets, "sample_from_datasets")
        aligning.require_alike(
            [subclass.leaves_of(one.element_spec) for one in datasets], shapes=False
        )
        weights = aligning.read_weights(weights, len(datasets))
        parts = [plain(dataset) for dataset in datasets]
        mixture = tf.data.Dataset.sample_from_datasets(parts, weights, *args, **kwargs)
        if isinstance(weights, list) and mixture not in parts:
            lineage.with_constant(mixture, str(weights))
        return _holding(mixture, held)

    @staticmethod
    def choose_from_datasets(
        datasets: Sequence[tf.data.Dataset], choice_dataset: Any, *args: Any, **kwargs: Any
    ) -> DLataset:
        """As in tf.data. All must hold trajectories, or all frames. All get `_seed` if any has."""
        datasets = _mixable(datasets)
        held = subclass.mixed(datasets, "choose_from_datasets")
        parts = [plain(dataset) for dataset in datasets]
        chosen = tf.data.Dataset.choose_from_datasets(parts, choice_dataset, *args, **kwargs)
        return _holding(lineage.with_choices(chosen, choice_dataset), held)

    @staticmethod
    def zip(*args: Any, **kwargs: Any) -> DLataset:
        """As in tf.data. All must hold trajectories, or all frames."""
        zipped = tf.data.Dataset.zip(*args, **kwargs)
        datasets = tf.nest.flatten(args or kwargs["datasets"])
        known = tuple(entry for dataset in datasets for entry in encodings.in_dataset(dataset))
        return _holding(zipped, replace(subclass.shared_level(datasets, "zip"), encodings=known))

    def _table_contents(self, name: str | None) -> Contents:
        episodes = plain(self._single_trajectories("to_table"))
        return to_table.contents_of(episodes, subclass.encodings_by_key(self), name)

    def _elements(self, caller: str) -> Elements:
        return elements.elements_of(self, caller)

    def _as_trajectories(self) -> DLataset:
        return _holding(self, self._info.as_trajectories(self.element_spec))

    def _single_trajectories(self, method: str) -> DLataset:
        episodes = self._as_trajectories()
        if episodes.is_flattened or episodes._info.batch_axes:
            raise ValueError(f"{method} needs trajectories. Call it before flatten() and batch().")
        return episodes

    def _rekeyed(self, dataset: tf.data.Dataset, held: ElementInfo) -> DLataset:
        """Wraps a dataset whose keys hold what they do here, though some were added or dropped."""
        return _by_key(dataset, held, subclass.encodings_by_key(self))

    def _apply_options(self) -> DLataset:
        """Kept for older callers. The loaders need no further options."""
        return self

    # `subclass.inherit` fills these in. They are declared for editors and type checkers.
    bucket_by_sequence_length: Callable[..., DLataset]
    cache: Callable[..., DLataset]
    enumerate: Callable[..., DLataset]
    filter: Callable[..., DLataset]
    flat_map: Callable[..., DLataset]
    group_by_window: Callable[..., DLataset]
    ignore_errors: Callable[..., DLataset]
    interleave: Callable[..., DLataset]
    padded_batch: Callable[..., DLataset]
    prefetch: Callable[..., DLataset]
    ragged_batch: Callable[..., DLataset]
    rebatch: Callable[..., DLataset]
    rejection_resample: Callable[..., DLataset]
    repeat: Callable[..., DLataset]
    scan: Callable[..., DLataset]
    shard: Callable[..., DLataset]
    skip: Callable[..., DLataset]
    snapshot: Callable[..., DLataset]
    sparse_batch: Callable[..., DLataset]
    take: Callable[..., DLataset]
    take_while: Callable[..., DLataset]
    unbatch: Callable[..., DLataset]
    unique: Callable[..., DLataset]
    window: Callable[..., DLataset]
    with_options: Callable[..., DLataset]
    counter: Callable[..., DLataset]
    from_generator: Callable[..., DLataset]
    from_tensor_slices: Callable[..., DLataset]
    from_tensors: Callable[..., DLataset]
    list_files: Callable[..., DLataset]
    load: Callable[..., DLataset]
    random: Callable[..., DLataset]
    range: Callable[..., DLataset]


def _aligned(datasets: Sequence[DLataset]) -> list[DLataset]:
    datasets = _mixable(datasets)
    axes = subclass.shared_level(datasets, "align_datasets").leading_axes
    leaves = [subclass.leaves_of(dataset.element_spec) for dataset in datasets]
    targets = aligning.targets(leaves, list(map(subclass.encodings_by_key, datasets)), axes)
    return [dataset.map(mixing.aligner(targets, axes)) for dataset in datasets]


def _holding(dataset: tf.data.Dataset, held: ElementInfo) -> DLataset:
    result = DLataset.__new__(DLataset)
    result._hold(dataset, held)
    return result


def _mixable(datasets: Iterable[tf.data.Dataset]) -> list[tf.data.Dataset]:
    """If any has `_seed`, all get it. Code for the earlier dlimp knows nothing of that key."""
    datasets = list(datasets)
    axes = mixing.seed_axes([dataset.element_spec for dataset in datasets])
    for number, dataset in enumerate(datasets):
        spec = dataset.element_spec
        if axes is not None and isinstance(spec, Mapping) and "_seed" not in spec:
            seeded, known = (
                mixing.with_seed(plain(dataset), axes, number),
                subclass.encodings_by_key(dataset),
            )
            datasets[number] = _by_key(seeded, subclass.info_of(dataset), known)
    return datasets


def _from_stored(
    stored: StoredDataset,
    split: Any,
    keys: Any,
    options: ReadOptions,
    lazy: bool,
    index_dir: Any = None,
) -> DLataset:
    options = replace(options, prepare=_indexing(lazy, index_dir))
    return _loaded(*_any_format.load(stored, split or stored.default_split, keys, options))


def _indexing(lazy: bool, index_dir: Any) -> Callable[..., Any] | None:
    if index_dir is not None and not lazy:
        warn_once("index_dir does nothing without lazy=True.")
    return functools.partial(indexed, folder=index_dir) if lazy else None


def _loaded(dataset: tf.data.Dataset, by_key: Mapping[str, Any]) -> DLataset:
    names = dict.fromkeys(origin.name for origin in lineage.origins(dataset))
    mixture = Mixture((tuple(map(Member, names)),))
    return _by_key(dataset, ElementInfo(), {**by_key, "_traj_index": mixture})


def _by_key(dataset: tf.data.Dataset, held: ElementInfo, by_key: Mapping[str, Any]) -> DLataset:
    return _holding(
        dataset, replace(held, encodings=tuple(map(by_key.get, subclass.keys_of(dataset))))
    )


def _wrap(f: Callable[..., Any], is_flattened: bool) -> Callable[..., Any]:
    """Makes `f` return a `DLataset` where it returned a dataset."""

    @functools.wraps(f)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        result = f(*args, **kwargs)
        return DLataset(result, is_flattened) if isinstance(result, tf.data.Dataset) else result

    return wrapped


def _broadcast_metadata_rlds(i: tf.Tensor, episode: Mapping[str, Any]) -> dict[str, Any]:
    """Kept for older callers: a TFDS episode with undecoded steps, in the form of `from_rlds`."""
    return trajectories.from_rlds_episode(episode, i, seeds.fresh()[0])


subclass.inherit(DLataset, _holding)
