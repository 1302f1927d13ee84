"""Reads the records of a span from TFRecord and ArrayRecord files.

A reader yields exactly `count` pairs `(since_fault, record)` from the span's start on. The record
is `""` if it is lost, to a fault `since_fault` records before it. TensorFlow's own errors name no
file, and a file that is cut short raises none, so this is how the caller learns of damage.
"""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._base import buckets, exiting, storage
from dlimp._formats.records import framing
from dlimp._formats.records.spans import Span
from dlimp._tf.graph import without_autograph

Reader = Callable[[Span, tf.Tensor], tf.data.Dataset]

FORMATS = ("tfrecord", "array_record")
_ARRAY_RECORDS_PER_READ = 4
_MOST_LOST = 2**16


def reader_for(file_format: str, paths: Sequence[str], *, salvage: bool) -> Reader:
    """With `salvage`, reading goes on past a damaged record where it can."""
    require_format(file_format)
    if file_format == "array_record":
        list(map(_require_reach, paths))
        return _array_record_reader()
    if is_fetched(paths):
        return _fetch_tfrecord
    # On a disk, episodes are so large that a buffer would only copy them once more.
    buffer_size = buckets.LARGEST_READ if any(map(storage.is_remote, paths)) else 0
    return _salvaging_tfrecord_reader(buffer_size) if salvage else _tfrecord_reader(buffer_size)


def is_fetched(paths: Iterable[str]) -> bool:
    """Whether Python reads these shards. Where it can, TensorFlow does, as its service needs."""
    return any(not buckets.tensorflow_reaches(path) or buckets.cache_for(path) for path in paths)


def require_format(file_format: str) -> None:
    if file_format not in FORMATS:
        raise ValueError(
            f"Shards in the format {file_format!r} cannot be read. "
            "Prepare the dataset with file_format='tfrecord' or 'array_record'."
        )


def _tfrecord_reader(buffer_size: int) -> Reader:
    return lambda span, count: _padded(_open(span, 0, buffer_size).skip(span.start), count)


def _fetch_tfrecord(span: Span, count: tf.Tensor) -> tf.data.Dataset:
    """The only state is a byte offset in the graph, so that an iterator can be saved."""

    @exiting.awaited()
    def fetch(path: bytes, offset: np.ndarray) -> tuple[np.int64, np.ndarray]:
        following, records = framing.records_from(path.decode(), int(offset))
        return np.int64(following), np.array(records, object)

    @without_autograph
    def step(offset: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        dtypes = [tf.int64, tf.string]
        following, records = tf.numpy_function(fetch, [span.path, offset], dtypes, False)
        return tf.reshape(following, []), tf.ensure_shape(records, [None])

    runs = tf.data.Dataset.range(span.start + count).scan(np.int64(0), step)
    records = runs.take_while(without_autograph(lambda run: tf.size(run) > 0)).unbatch()
    # Errors are not ignored here, since those of a bucket name the object, and are no damage.
    return _then_lost(_independent(records.skip(span.start), count), count)


def open_records(path: str, file_format: str) -> Callable[[int], bytes]:
    """A function from a record's number to its bytes, which are empty if it is lost."""
    if not storage.exists(path):
        return lambda _: b""
    if file_format == "tfrecord":
        return framing.RecordReader(path).read
    return lambda number: _read_array_records(os.fsencode(path), np.array([number]))[0]


def count_records(path: str, file_format: str) -> int:
    """How many whole records the file itself shows. A missing file has none."""
    if not storage.exists(path):
        return 0
    if file_format == "tfrecord":
        return framing.scan(path).whole_records
    reader = open_array_record(path)
    return reader.num_records() if reader.ok() else 0


def require_credible(spans: Iterable[Span], file_format: str) -> None:
    """Skipping takes time for each lost record, so an absurd count would take for ever."""
    for span in spans:
        if (
            span.stop > _MOST_LOST
            and span.stop - count_records(span.path, file_format) > _MOST_LOST
        ):
            raise ValueError(
                f"{span.path} lacks more than {_MOST_LOST:,} of the {span.records_in_file:,} "
                "records that its metadata counts, which is too many to skip. Restore both."
            )


def _at(span: Span, offset: tf.Tensor) -> tf.data.Dataset:
    return _padded(_open(span, offset, 0), tf.constant(1, tf.int64))


def _open(span: Span, offset: tf.Tensor, buffer_size: int) -> tf.data.Dataset:
    variant = tf.raw_ops.TFRecordDatasetV2(
        filenames=span.path,
        compression_type=span.compression,
        buffer_size=buffer_size,
        byte_offsets=offset,
    )
    return tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))


def _padded(records: tf.data.Dataset, count: tf.Tensor) -> tf.data.Dataset:
    # Damage ends the stock reader, but one that cannot open its file fails for ever. Zipping with
    # a finite dataset bounds the attempts.
    return _then_lost(_independent(records, count).ignore_errors(log_warning=True), count)


def _then_lost(readable: tf.data.Dataset, count: tf.Tensor) -> tf.data.Dataset:
    lost = tf.data.Dataset.from_tensors("").repeat().enumerate()
    return readable.concatenate(lost).take(count)


def _independent(records: tf.data.Dataset, count: tf.Tensor) -> tf.data.Dataset:
    """Pairs for records that no earlier fault has touched."""
    zeros = tf.data.Dataset.from_tensors(np.int64(0)).repeat(count)
    return tf.data.Dataset.zip((zeros, records))


def _salvaging_tfrecord_reader(buffer_size: int) -> Reader:
    read_tfrecord = _tfrecord_reader(buffer_size)
    scan = functools.lru_cache(maxsize=16)(framing.scan)

    def find_offset(path: bytes, number: int) -> np.int64:
        try:
            found = scan(path.decode())
        except (OSError, tf.errors.OpError):
            return np.int64(-1)
        is_whole = not found.compression and number < found.whole_records
        return np.int64(found.boundaries[number] if is_whole else -1)

    def read(span: Span, count: tf.Tensor) -> tf.data.Dataset:
        @without_autograph
        def try_alone(number: tf.Tensor, pair: tuple[tf.Tensor, tf.Tensor]) -> tf.data.Dataset:
            record = pair[1]
            offset = tf.cond(
                (tf.strings.length(record) == 0) & (number < span.stop),
                lambda: tf.numpy_function(find_offset, [span.path, number], tf.int64, False),
                lambda: tf.constant(-1, tf.int64),
            )
            return tf.cond(
                offset < 0,
                lambda: tf.data.Dataset.from_tensors((np.int64(0), record)),
                lambda: _at(span, offset),
            )

        return read_tfrecord(span, count).enumerate(span.start).flat_map(try_alone)

    return read


def _array_record_class() -> Any:
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError as error:
        raise ImportError("ArrayRecord shards need the package array-record.") from error
    return ArrayRecordReader


def open_array_record(path: str, *options: str) -> Any:
    _require_reach(path)
    return _array_record_class()(path, *options)


def _require_reach(path: str) -> None:
    if is_fetched([path]):
        raise ValueError(
            f"{path} is an ArrayRecord file, which only its own library can open. Copy or mount "
            "the dataset, or rewrite it as TFRecords with `dlimp convert`."
        )


def _read_array_records(path: bytes, numbers: np.ndarray) -> np.ndarray:
    reader = open_array_record(path.decode(), "readahead_buffer_size:0")
    try:
        stored = [number for number in numbers.tolist() if number < reader.num_records()]
        records = reader.read(stored) if stored else []
        reader.close()
    except RuntimeError as error:
        if len(numbers) > 1:
            return np.concatenate([_read_array_records(path, one) for one in numbers[:, None]])
        logging.getLogger("dlimp").warning("%s", error)
        records = []
    return np.array(records + [b""] * (len(numbers) - len(records)), object)


def _array_record_reader() -> Reader:
    _array_record_class()

    def read(span: Span, count: tf.Tensor) -> tf.data.Dataset:
        @without_autograph
        def records_at(numbers: tf.Tensor) -> tf.Tensor:
            records = tf.numpy_function(_read_array_records, [span.path, numbers], tf.string, False)
            return tf.ensure_shape(records, [None])

        numbers = tf.data.Dataset.range(span.start, span.start + count)
        return _independent(numbers.batch(_ARRAY_RECORDS_PER_READ).map(records_at).unbatch(), count)

    return read
