"""From spans of records to trajectories: order, identity, seeds and damage, for every format."""

import os
import threading
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dlimp._core import lineage, passes, seeds
from dlimp._core.graph import checked, first_where, text, without_autograph
from dlimp._core.trajectories import with_reserved_keys
from dlimp._core.trees import Tree
from dlimp._core.vectorize import resolve_parallelism
from dlimp._formats import containers, examples
from dlimp._formats.paths import open_binary
from dlimp._formats.span import Span, as_columns, episode_count, numbered, read_shard, share

# Constants rather than functions of the machine, since they shape the order.
_FILES_AT_ONCE = 8
_SHUFFLE_BYTES = 64 * 2**20
_SHUFFLE_EPISODES = (4, 4096)

_UNREADABLE = "cannot be read: the file is damaged, cut short or out of reach"


@dataclass(frozen=True)
class ReadOptions:
    shuffle: bool = True
    num_parallel_reads: int | None = tf.data.AUTOTUNE
    seed: int | None = None
    shard: tuple[int, int] | None = None
    on_error: str = "raise"
    vary_by_pass: bool = True
    # For `lazy=True`: gives a source its stand-ins.
    prepare: "Callable[[Source, ReadOptions], Source] | None" = None

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip'. Got {self.on_error!r}.")

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"


@dataclass(frozen=True)
class StandIns:
    """Files that are read in place of the shards, record for record."""

    paths: Mapping[str, str]
    # What the references in them point into.
    shards: Mapping[str, Any]
    # From one of their records to the one to parse, and the size of the original.
    unwrap: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


@dataclass(frozen=True)
class Source:
    spans: Sequence[Span]
    file_format: str
    bytes_per_episode: int
    # From a record, and the words that name it in errors, to a trajectory and its length.
    parse: Callable[[tf.Tensor, tf.Tensor], tuple[Tree, tf.Tensor]]
    # Stored keys whose strings are numbers in bytes, and whether strings can be whole tensors.
    opaque_keys: Collection[str] = ()
    holds_tensors: bool = False
    stand_ins: StandIns | None = None


class _Entry(NamedTuple):
    """A record and its place, as scalar tensors. The record is `""` if it could not be read."""

    number: tf.Tensor
    since_fault: tf.Tensor
    record: tf.Tensor
    path: tf.Tensor
    index_of_file: tf.Tensor
    pass_key: tf.Tensor

    def where(self) -> tf.Tensor:
        """Names the record, or if it is lost, the one at fault."""
        return text("record ", self.number - self.since_fault, " of ", self.path)

    def traj_index(self) -> tf.Tensor:
        return self.index_of_file + self.number


def own_spans(source: Source, options: ReadOptions) -> list[Span]:
    return share(numbered(source.spans), options.shard)


def trajectories(source: Source, options: ReadOptions) -> tf.data.Dataset:
    if options.prepare:
        source = options.prepare(source, options)
    spans, stand_ins = own_spans(source, options), source.stand_ins
    records = _records(source, spans, options)

    @without_autograph
    def parse(entry: _Entry) -> Tree:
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
        return _divisible_records(source, spans, options, count).map(parse, tf.data.AUTOTUNE)

    if options.skips:
        dataset = _parse_or_skip(records, parse, episode_count(spans))
    else:
        # Asserted before parsing, where a lost record still counts. Asserted after, it would make
        # a caller's ignore_errors() spin for ever at the end.
        counted = records.apply(tf.data.experimental.assert_cardinality(episode_count(spans)))
        dataset = counted.map(parse, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
    return lineage.as_loaded(
        dataset.with_options(_distribution_options(options)),
        lambda: [_identity(spans, options), bool(stand_ins)],
        is_shuffled=options.shuffle,
        shards=stand_ins.shards if stand_ins else {},
        shard=None if options.shard is None else read_shard(options.shard),
        divisible=divisible,
        python_use=_python_use(source, options),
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
    reads = resolve_parallelism(options.num_parallel_reads, _FILES_AT_ONCE)
    return [files, bool(options.shuffle), reads, options.vary_by_pass]


def _records(source: Source, spans: Sequence[Span], options: ReadOptions) -> tf.data.Dataset:
    """An `_Entry` for each record, in the order of the pass."""
    span_records, cycle = _span_reader(source, spans, options), _cycle_length(spans, options)

    @without_autograph
    def one_pass(key: tf.Tensor) -> tf.data.Dataset:
        records = tf.data.Dataset.from_tensor_slices(_span_order(spans, options, key)).interleave(
            without_autograph(lambda position: span_records(position, key)),
            cycle_length=cycle,
            num_parallel_calls=tf.data.AUTOTUNE,
            deterministic=True,
        )
        if options.shuffle:
            records = passes.shuffled(records, _shuffle_buffer(source, cycle), (key, 1), vary=False)
        return records

    return passes.keyed(one_pass, options.seed, vary=options.vary_by_pass)


def _divisible_records(
    source: Source, spans: Sequence[Span], options: ReadOptions, count: int
) -> tf.data.Dataset:
    """`count` passes, from a range with one number for each visit of a span.

    The data service hands those numbers out, so a worker must need nothing else to read a span.
    """
    span_records = _span_reader(source, spans, options)
    cycle, first_key = _cycle_length(spans, options), passes.first_key(options.seed)

    @without_autograph
    def visit(number: tf.Tensor) -> tf.data.Dataset:
        key = first_key + number // len(spans) * int(options.vary_by_pass)
        position = _span_order(spans, options, key)[number % len(spans)]
        # Workers cannot tell one iteration from the next, so only entropy keeps `_seed` changing.
        return span_records(position, passes.entropy() if options.vary_by_pass else key).prefetch(1)

    visits = tf.data.Dataset.range(len(spans) * count if count >= 0 or not spans else 2**62)
    # A parallel interleave would claim three times the files, and keep them from other workers.
    records = visits.interleave(visit, cycle_length=cycle)
    if not options.shuffle:
        return records
    # No more than the open files hold, or it would claim further files, and mix many passes.
    in_open_files = 1 + episode_count(spans) * cycle // max(1, len(spans))
    buffer_size = min(_shuffle_buffer(source, cycle), in_open_files)
    return passes.shuffled(records, buffer_size, (0, 0), vary=False)


def _cycle_length(spans: Sequence[Span], options: ReadOptions) -> int:
    files_at_once = resolve_parallelism(options.num_parallel_reads, _FILES_AT_ONCE)
    return max(1, min(files_at_once, len(spans))) if options.shuffle else 1


@without_autograph
def _span_order(spans: Sequence[Span], options: ReadOptions, key: tf.Tensor) -> tf.Tensor:
    if not options.shuffle:
        return tf.range(len(spans))
    return tf.argsort(seeds.uniform([len(spans)], [key, -1], tf.float64), stable=True)


def _span_reader(
    source: Source, spans: Sequence[Span], options: ReadOptions
) -> Callable[[tf.Tensor, tf.Tensor], tf.data.Dataset]:
    """A function from a position among `spans`, and a pass key, to that span's entries."""
    read = containers.reader_for(source.file_format, salvage=options.skips)
    table = as_columns(spans)
    stand_ins = source.stand_ins.paths if source.stand_ins else {}
    paths = tf.constant([stand_ins.get(span.path, span.path) for span in spans], tf.string)

    @without_autograph
    def span_records(position: tf.Tensor, key: tf.Tensor) -> tf.data.Dataset:
        span = Span(*(tf.gather(column, position) for column in table))
        path = tf.gather(paths, position)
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
    return zipped.map(without_autograph(lambda *parts: _Entry(*tf.nest.flatten(parts))))


def _shuffle_buffer(source: Source, open_files: int) -> int:
    """The more files take turns, the less is left for the buffer to do."""
    episodes = _SHUFFLE_BYTES // open_files // max(1, source.bytes_per_episode)
    return int(np.clip(episodes, *_SHUFFLE_EPISODES))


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
    def reported(entry: _Entry) -> tf.Tensor:
        arguments = [entry.where(), entry.traj_index(), tf.strings.length(entry.record) > 0]
        return tf.reshape(tf.numpy_function(report, arguments, tf.bool, False), [])

    @without_autograph
    def attempt(entry: _Entry) -> tf.data.Dataset:
        one = tf.data.Dataset.from_tensors(entry)
        # The second half is reached only if the first fails. It reports, and yields nothing.
        parsed = one.map(parse).ignore_errors(log_warning=True)
        return parsed.concatenate(one.filter(reported).map(parse)).take(1)

    return records.interleave(attempt, cycle_length=1)


def _distribution_options(options: ReadOptions) -> tf.data.Options:
    """Keeps tf.distribute from sharding by file, which would give one worker every pass key."""
    same_everywhere = options.shard is None and (options.seed is not None or not options.shuffle)
    policies = tf.data.experimental.AutoShardPolicy
    result = tf.data.Options()
    result.experimental_distribute.auto_shard_policy = (
        policies.DATA if same_everywhere else policies.OFF
    )
    return result
