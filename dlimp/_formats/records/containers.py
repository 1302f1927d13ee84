"""Reads the records of a span from TFRecord and ArrayRecord files.

A reader yields exactly `count` pairs `(since_fault, record)` from the span's start on. The record
is `""` if it is lost, to a fault `since_fault` records before it. TensorFlow's own errors name no
file, and a file that is cut short raises none, so this is how the caller learns of damage.
"""

import functools
import logging
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._core.graph import without_autograph
from dlimp._formats.records import framing
from dlimp._formats.records.spans import Span

Reader = Callable[[Span, tf.Tensor], tf.data.Dataset]

FORMATS = ("tfrecord", "array_record")
_ARRAY_RECORDS_PER_READ = 4
_MOST_LOST = 2**16


def reader_for(file_format: str, *, salvage: bool) -> Reader:
    """With `salvage`, reading goes on past a damaged record where it can."""
    require_format(file_format)
    if file_format == "array_record":
        return _array_record_reader()
    return _salvaging_tfrecord_reader() if salvage else read_tfrecord


def require_format(file_format: str) -> None:
    if file_format not in FORMATS:
        raise ValueError(
            f"Shards in the format {file_format!r} cannot be read. "
            "Prepare the dataset with file_format='tfrecord' or 'array_record'."
        )


def read_tfrecord(span: Span, count: tf.Tensor) -> tf.data.Dataset:
    return _padded(_open(span, 0).skip(span.start), count)


def open_records(path: str, file_format: str) -> Callable[[int], bytes]:
    """A function from a record's number to its bytes, which are empty if it is lost."""
    if not tf.io.gfile.exists(path):
        return lambda _: b""
    if file_format == "tfrecord":
        return framing.RecordReader(path).read
    return lambda number: _read_array_records(os.fsencode(path), np.array([number]))[0]


def count_records(path: str, file_format: str) -> int:
    """How many whole records the file itself shows. A missing file has none."""
    if not tf.io.gfile.exists(path):
        return 0
    if file_format == "tfrecord":
        return framing.scan(path).whole_records
    reader = _array_record_class()(path)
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
    return _padded(_open(span, offset), tf.constant(1, tf.int64))


def _open(span: Span, offset: tf.Tensor) -> tf.data.Dataset:
    variant = tf.raw_ops.TFRecordDatasetV2(
        filenames=span.path,
        compression_type=span.compression,
        # Episodes are large, so a buffer would only copy them once more.
        buffer_size=0,
        byte_offsets=offset,
    )
    return tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))


def _padded(records: tf.data.Dataset, count: tf.Tensor) -> tf.data.Dataset:
    # Damage ends the stock reader, but one that cannot open its file fails for ever. Zipping with
    # a finite dataset bounds the attempts.
    readable = _independent(records, count).ignore_errors(log_warning=True)
    lost = tf.data.Dataset.from_tensors("").repeat().enumerate()
    return readable.concatenate(lost).take(count)


def _independent(records: tf.data.Dataset, count: tf.Tensor) -> tf.data.Dataset:
    """Pairs for records that no earlier fault has touched."""
    zeros = tf.data.Dataset.from_tensors(np.int64(0)).repeat(count)
    return tf.data.Dataset.zip((zeros, records))


def _salvaging_tfrecord_reader() -> Reader:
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


def _read_array_records(path: bytes, numbers: np.ndarray) -> np.ndarray:
    reader = _array_record_class()(path.decode(), "readahead_buffer_size:0")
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
