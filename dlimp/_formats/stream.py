"""From records to trajectories: their identity, seeds and damage, for every format."""

import hashlib
import os
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._core import lineage, seeds
from dlimp._core.graph import checked, first_where, without_autograph
from dlimp._core.trajectories import with_reserved_keys
from dlimp._core.trees import Tree
from dlimp._core.vectorize import resolve_parallelism
from dlimp._formats import digests, entries, examples
from dlimp._formats.entries import Entry
from dlimp._formats.source import ReadOptions, Source, StandIns, own_spans
from dlimp._formats.span import Span, episode_count, read_shard
from dlimp._formats.storage import open_binary

_UNREADABLE = "cannot be read: the file is damaged, cut short or out of reach"


def trajectories(source: Source, options: ReadOptions) -> tf.data.Dataset:
    if options.prepare:
        source = options.prepare(source, options)
    spans, stand_ins = own_spans(source, options), source.stand_ins
    records = entries.in_order(source, spans, options)

    @without_autograph
    def parse(entry: Entry) -> Tree:
        record, where, index = entry.record, entry.where(), entry.traj_index()
        size = tf.cast(tf.strings.length(record), tf.int64)
        record = checked(record, size > 0, where, *_unreadable(entry.path, stand_ins))
        if stand_ins:
            record, size = stand_ins.unwrap(record)
        trajectory, length = source.parse(examples.require_example(record, where), where)
        # The size tells apart the episodes of datasets that are mixed with one seed.
        visit_seed = seeds.for_visit(entry.pass_key + size, index)
        return with_reserved_keys(trajectory, length, index, visit_seed)

    def divisible(count: int) -> tf.data.Dataset:
        return entries.divisible(source, spans, options, count).map(parse, tf.data.AUTOTUNE)

    if options.skips:
        dataset = _parse_or_skip(records, parse, episode_count(spans))
    else:
        # Asserted before parsing, where a lost record still counts. Asserted after, it would make
        # a caller's ignore_errors() spin for ever at the end.
        counted = records.apply(tf.data.experimental.assert_cardinality(episode_count(spans)))
        dataset = counted.map(parse, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
    return lineage.as_loaded(
        dataset.with_options(distribution_options(options)),
        lambda: [_identity(spans, options), bool(stand_ins)],
        is_shuffled=options.shuffle,
        shards=stand_ins.shards if stand_ins else {},
        shard=None if options.shard is None else read_shard(options.shard),
        divisible=divisible,
        python_use=_python_use(source, options),
        data_digest=lambda: _data_digest(spans, source.file_format),
    )


def _python_use(source: Source, options: ReadOptions) -> str | None:
    if options.skips:
        return 'on_error="skip". Leave that out, and find damaged files with `dlimp verify`'
    if source.file_format == "array_record":
        return "ArrayRecord files. Rewrite them as TFRecords with `dlimp convert`"
    return None


def _unreadable(path: tf.Tensor, stand_ins: StandIns | None) -> list[Any]:
    if not stand_ins or not stand_ins.paths:
        return [f" {_UNREADABLE}. Restore the file, or pass on_error=skip."]
    stand_in = first_where(tf.equal(list(stand_ins.paths), path), list(stand_ins.paths.values()))
    return [" cannot be read from its index, ", stand_in, ". Delete that, and load the data again."]


def _identity(spans: Sequence[Span], options: ReadOptions) -> Any:
    def ending(path: str) -> Any:
        """A file's size and last checksum, which stay the same when it is moved."""
        if not tf.io.gfile.exists(path):
            return None
        size = tf.io.gfile.stat(path).length
        with open_binary(path) as file:
            file.seek(max(0, size - 8))
            return [os.path.basename(path), size, file.read(8).hex()]

    files = [[ending(span.path), span.start, span.stop, span.traj_index] for span in spans]
    reads = resolve_parallelism(options.num_parallel_reads, entries.FILES_AT_ONCE)
    return [files, bool(options.shuffle), reads, options.vary_by_pass]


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


def distribution_options(options: ReadOptions) -> tf.data.Options:
    """Keeps tf.distribute from sharding by file, which would give one worker every pass key."""
    same_everywhere = options.shard is None and (options.seed is not None or not options.shuffle)
    policies = tf.data.experimental.AutoShardPolicy
    result = tf.data.Options()
    result.experimental_distribute.auto_shard_policy = (
        policies.DATA if same_everywhere else policies.OFF
    )
    return result
