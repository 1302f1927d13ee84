"""From records to trajectories: their identity, seeds and damage, for every format."""

import hashlib
import os
import threading
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._base import storage
from dlimp._base.names import DatasetName
from dlimp._base.schema import Schema
from dlimp._base.storage import open_binary
from dlimp._base.trees import Tree
from dlimp._formats.changes import DatasetFiles
from dlimp._formats.records import containers, digests, entries, examples, manifest
from dlimp._formats.records.entries import Entry
from dlimp._formats.records.spans import (
    IndexFiles,
    ReadOptions,
    RecordFiles,
    Span,
    episode_count,
    own_spans,
    read_shard,
)
from dlimp._tf import lineage, seeds
from dlimp._tf.graph import checked, first_where, waiting_options, without_autograph
from dlimp._tf.trajectories import with_reserved_keys
from dlimp._tf.vectorize import resolve_parallelism

# No pointer of Git LFS is larger.
_POINTER_BYTES = 1024
_UNREADABLE = "cannot be read: the file is damaged, cut short or out of reach"


def trajectories(source: RecordFiles, options: ReadOptions) -> tf.data.Dataset:
    if not options.skips:
        _refuse_pointers(span.path for span in own_spans(source, options))
    if options.prepare:
        source = options.prepare(source, options)
    spans, index_files = own_spans(source, options), source.index_files
    is_fetched = not index_files and containers.is_fetched(span.path for span in spans)
    records = entries.in_order(source, spans, options)

    @without_autograph
    def parse(entry: Entry) -> Tree:
        record, where, index = entry.record, entry.where(), entry.traj_index()
        size = tf.cast(tf.strings.length(record), tf.int64)
        record = checked(record, size > 0, where, *_unreadable(entry.path, index_files))
        if index_files:
            record, size = index_files.unwrap(record)
        trajectory, length = source.parse(examples.require_example(record, where), where)
        # The size tells apart the episodes of datasets that are mixed with one seed.
        episode_seed = seeds.for_episode(entry.epoch_key + size, index)
        return with_reserved_keys(trajectory, length, index, episode_seed)

    def build_for_service(count: int) -> tf.data.Dataset:
        return entries.build_for_service(source, spans, options, count).map(parse, tf.data.AUTOTUNE)

    if options.skips:
        dataset = _parse_or_skip(records, parse, episode_count(spans))
    else:
        # Asserted before parsing, where a lost record still counts. Asserted after, it would make
        # a caller's ignore_errors() spin for ever at the end.
        counted = records.apply(tf.data.experimental.assert_cardinality(episode_count(spans)))
        dataset = counted.map(parse, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
    paths = list(dict.fromkeys(span.path for span in source.spans))
    folder = storage.common_folder(paths)
    return lineage.as_loaded(
        dataset.with_options(loader_options(options, is_fetched)),
        lambda: [_identity(spans, options), bool(index_files)],
        is_shuffled=options.shuffle,
        shards=index_files.shards if index_files else {},
        shard=None if options.shard is None else read_shard(options.shard),
        build_for_service=build_for_service,
        python_use=_python_use(source, options, is_fetched),
        data_digest=lambda: _data_digest(spans, source.file_format),
        name=options.name or DatasetName.of(folder),
        files=lambda: DatasetFiles(folder, source.file_format, paths),
        paths=paths,
        about=lambda: Schema.from_about(manifest.read_about(manifest.paths_in(folder))),
    )


def _python_use(source: RecordFiles, options: ReadOptions, is_fetched: bool) -> str | None:
    if options.skips:
        return 'on_error="skip". Leave that out, and find damaged files with `dlimp verify`'
    if source.file_format == "array_record":
        return "ArrayRecord files. Rewrite them as TFRecords with `dlimp convert`"
    if is_fetched:
        return "shards at s3:// or with cache_dir=. Copy or mount them, or give each host a shard="
    return None


def _refuse_pointers(paths: Iterable[str]) -> None:
    """A graph could only say that such a shard is damaged."""
    for path in dict.fromkeys(paths):
        if os.path.isfile(path) and os.path.getsize(path) <= _POINTER_BYTES:
            storage.refuse_pointer(path)


def _unreadable(path: tf.Tensor, index_files: IndexFiles | None) -> list[Any]:
    if not index_files or not index_files.paths:
        return [f" {_UNREADABLE}. Restore the file, or pass on_error=skip."]
    index_file = first_where(
        tf.equal(list(index_files.paths), path), list(index_files.paths.values())
    )
    return [
        " cannot be read from its index, ",
        index_file,
        ". Delete that, and load the data again.",
    ]


def _identity(spans: Sequence[Span], options: ReadOptions) -> Any:
    def ending(path: str) -> Any:
        """A file's size and last checksum, which stay the same when it is moved."""
        if not storage.exists(path):
            return None
        size = storage.stamp(path)[0]
        with open_binary(path) as file:
            file.seek(max(0, size - 8))
            return [os.path.basename(path), size, file.read(8).hex()]

    paths = [span.path for span in spans]
    endings = zip(storage.each(ending, paths, "".join(paths[:1])), spans, strict=True)
    files = [[end, span.start, span.stop, span.traj_index] for end, span in endings]
    reads = resolve_parallelism(options.num_parallel_reads, entries.FILES_AT_ONCE)
    return [files, bool(options.shuffle), reads, options.vary_by_epoch]


def _data_digest(spans: Sequence[Span], file_format: str) -> str | None:
    # A gzip file could only be scanned by unpacking it, and `_identity` has its own checksum.
    paths = list(dict.fromkeys(span.path for span in spans if not span.compression))
    found = digests.of_shards(paths, file_format)
    return hashlib.sha256(str(found).encode()).hexdigest()[:16] if any(found) else None


def _parse_or_skip(records: tf.data.Dataset, parse: Any, total: int) -> tf.data.Dataset:
    skipped: set[int] = set()
    lock = threading.Lock()

    def report(where: bytes, index: np.ndarray, was_read: np.ndarray) -> bool:
        with lock:
            if int(index) not in skipped:
                skipped.add(int(index))
                fault = (
                    "does not parse (TensorFlow's log has the cause)" if was_read else _UNREADABLE
                )
                warnings.warn(
                    f"dlimp: {where.decode()} {fault}. Skipped {len(skipped)} of {total} episodes.",
                    stacklevel=1,
                )
        return False

    @without_autograph
    def reported(entry: Entry) -> tf.Tensor:
        arguments = [entry.where(), entry.traj_index(), tf.strings.length(entry.record) > 0]
        return tf.reshape(tf.numpy_function(report, arguments, tf.bool, False), [])

    @without_autograph
    def attempt(entry: Entry) -> tf.data.Dataset:
        one = tf.data.Dataset.from_tensors(entry)
        # The second half is reached only if the first fails. It reports, and yields nothing.
        parsed = one.map(parse).ignore_errors(log_warning=True)
        return parsed.concatenate(one.filter(reported).map(parse)).take(1)

    return records.interleave(attempt, cycle_length=1)


def loader_options(options: ReadOptions, waits: bool) -> tf.data.Options:
    """Keeps tf.distribute from sharding by file, which would give one worker every epoch key."""
    same_everywhere = options.shard is None and (options.seed is not None or not options.shuffle)
    policies = tf.data.experimental.AutoShardPolicy
    result = waiting_options() if waits else tf.data.Options()
    result.experimental_distribute.auto_shard_policy = (
        policies.DATA if same_everywhere else policies.OFF
    )
    return result
