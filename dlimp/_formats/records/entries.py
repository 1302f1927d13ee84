"""Reads the records of spans in the order of a pass, each with its place."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dlimp._formats.records import containers
from dlimp._formats.records.spans import ReadOptions, RecordFiles, Span, as_columns, episode_count
from dlimp._tf import epochs, seeds
from dlimp._tf.graph import checked, text, without_autograph
from dlimp._tf.vectorize import resolve_parallelism

# Constants rather than functions of the machine, since they shape the order.
FILES_AT_ONCE = 8
_SHUFFLE_BYTES = 64 * 2**20
_SHUFFLE_EPISODES = (4, 4096)
_INDEX_GONE = " is gone, as after `dlimp cache --clear`. Load the dataset again to index it anew."


class Entry(NamedTuple):
    """A record and its place, as scalar tensors. The record is `""` if it could not be read."""

    number: tf.Tensor
    since_fault: tf.Tensor
    record: tf.Tensor
    path: tf.Tensor
    index_of_file: tf.Tensor
    epoch_key: tf.Tensor

    def where(self) -> tf.Tensor:
        """Names the record, or if it is lost, the one at fault."""
        return text("record ", self.number - self.since_fault, " of ", self.path)

    def traj_index(self) -> tf.Tensor:
        return self.index_of_file + self.number


def in_order(source: RecordFiles, spans: Sequence[Span], options: ReadOptions) -> tf.data.Dataset:
    """An `Entry` for each record, in the order of the pass."""
    span_records, cycle = _span_reader(source, spans, options), _cycle_length(spans, options)

    @without_autograph
    def one_epoch(key: tf.Tensor) -> tf.data.Dataset:
        records = tf.data.Dataset.from_tensor_slices(_span_order(spans, options, key)).interleave(
            without_autograph(lambda position: span_records(position, key)),
            cycle_length=cycle,
            num_parallel_calls=tf.data.AUTOTUNE,
            deterministic=True,
        )
        if options.shuffle:
            records = epochs.shuffled(records, _shuffle_buffer(source, cycle), (key, 1), vary=False)
        return records

    return epochs.keyed(one_epoch, options.seed, vary=options.vary_by_epoch)


def build_for_service(
    source: RecordFiles, spans: Sequence[Span], options: ReadOptions, count: int
) -> tf.data.Dataset:
    """`count` passes, from a range with one number for each visit of a span.

    The data service hands those numbers out, so a worker must need nothing else to read a span.
    """
    span_records = _span_reader(source, spans, options)
    cycle, first_key = _cycle_length(spans, options), epochs.first_key(options.seed)

    @without_autograph
    def visit(number: tf.Tensor) -> tf.data.Dataset:
        key = first_key + number // len(spans) * int(options.vary_by_epoch)
        position = _span_order(spans, options, key)[number % len(spans)]
        # Workers cannot tell one iteration from the next, so only entropy keeps `_seed` changing.
        return span_records(position, epochs.entropy() if options.vary_by_epoch else key).prefetch(
            1
        )

    visits = tf.data.Dataset.range(len(spans) * count if count >= 0 or not spans else 2**62)
    # A parallel interleave would claim three times the files, and keep them from other workers.
    records = visits.interleave(visit, cycle_length=cycle)
    if not options.shuffle:
        return records
    # No more than the open files hold, or it would claim further files, and mix many passes.
    in_open_files = 1 + episode_count(spans) * cycle // max(1, len(spans))
    buffer_size = min(_shuffle_buffer(source, cycle), in_open_files)
    return epochs.shuffled(records, buffer_size, (0, 0), vary=False)


def _cycle_length(spans: Sequence[Span], options: ReadOptions) -> int:
    files_at_once = resolve_parallelism(options.num_parallel_reads, FILES_AT_ONCE)
    return max(1, min(files_at_once, len(spans))) if options.shuffle else 1


@without_autograph
def _span_order(spans: Sequence[Span], options: ReadOptions, key: tf.Tensor) -> tf.Tensor:
    if not options.shuffle:
        return tf.range(len(spans))
    return tf.argsort(seeds.uniform([len(spans)], [key, -1], tf.float64), stable=True)


def _span_reader(
    source: RecordFiles, spans: Sequence[Span], options: ReadOptions
) -> Callable[[tf.Tensor, tf.Tensor], tf.data.Dataset]:
    """A function from a position among `spans`, and an epoch key, to that span's entries."""
    table = as_columns(spans)
    index_files = source.index_files.paths if source.index_files else {}
    names = [index_files.get(span.path, span.path) for span in spans]
    read = containers.reader_for(source.file_format, names, salvage=options.skips)
    paths = tf.constant(names, tf.string)
    patterns = [re.sub(r"([*?\[\\])", r"\\\1", name) for name in names]

    @without_autograph
    def span_records(position: tf.Tensor, key: tf.Tensor) -> tf.data.Dataset:
        span = Span(*(tf.gather(column, position) for column in table))
        path = tf.gather(paths, position)
        if index_files:
            is_there = tf.size(tf.io.matching_files(tf.gather(patterns, position))) > 0
            path = checked(path, is_there | (path == span.path), path, _INDEX_GONE)
        return _span_records(span, lambda _, n: read(span._replace(path=path), n), key)

    return span_records


def _span_records(span: Span, read: containers.Reader, key: tf.Tensor) -> tf.data.Dataset:
    @without_autograph
    def is_in_span(number: tf.Tensor, pair: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        _, record = pair
        return checked(
            number < span.stop,
            (number < span.stop) | (tf.strings.length(record) == 0),
            *(span.path, " holds more than the ", span.stop, " records that were counted for it."),
            " Its metadata is out of date, or it is still being written.",
        )

    # One more than the file should hold, to notice records that would never be read.
    count = span.stop - span.start + tf.cast(span.stop == span.records_in_file, tf.int64)
    records = read(span, count).enumerate(span.start).filter(is_in_span)
    constants = (span.path, span.traj_index - span.start, key)
    zipped = tf.data.Dataset.zip((records, tf.data.Dataset.from_tensors(constants).repeat()))
    # tf.data makes no call for a function that only rearranges its arguments.
    return zipped.map(without_autograph(lambda *parts: Entry(*tf.nest.flatten(parts))))


def _shuffle_buffer(source: RecordFiles, open_files: int) -> int:
    """The more files take turns, the less is left for the buffer to do."""
    episodes = _SHUFFLE_BYTES // open_files // max(1, source.bytes_per_episode)
    return int(np.clip(episodes, *_SHUFFLE_EPISODES))
