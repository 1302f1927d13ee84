"""Random access to the records of shards, one at a time, whether or not they can be read.

The loaders stop at a fault or skip it unexplained. This uses their parsers, and gives the cause.
"""

import bisect
import functools
import itertools
import re
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import tensorflow as tf

from dlimp._base.episodes import Column
from dlimp._base.keys import METADATA, Key, joined
from dlimp._base.schema import Encoding, Field, Fields
from dlimp._base.sources import Deferred, Handle, Values
from dlimp._base.wording import one_line
from dlimp._formats.records import containers, examples
from dlimp._formats.records.spans import Span

# How the parsers' messages begin.
_WHERE = "the record"


class Parser:
    """Reads and parses the records of one dataset. A format gives it `parse` and `stored_keys`."""

    # Keys that are declared in a way that cannot be parsed, and why.
    unreadable: dict[Key, str]

    def __init__(self, file_format: str) -> None:
        self.file_format, self.unreadable = file_format, {}
        self._open = functools.lru_cache(maxsize=1)(containers.open_records)
        self._lock = threading.Lock()

    def parse(self, record: tf.Tensor, where: tf.Tensor) -> dict[Key, Any]:
        """Each value with a first axis, which may have length 1 under `traj_metadata`."""
        raise NotImplementedError

    def stored_keys(self, path: Key) -> Sequence[str]:
        raise NotImplementedError

    def encoding(self, path: Key) -> Encoding | None:
        return None

    @functools.cached_property
    def fields(self) -> Fields:
        def field(path: Key, value: Any) -> Field:
            is_text, encoding = value.dtype == tf.string, self.encoding(path)
            numbers = "constant" if path[0] == METADATA else "steps"
            kind = "image" if encoding else "text" if is_text else numbers
            return Field(path, value.dtype.name, tuple(value.shape[1:]), kind, encoding)

        return {joined(p): field(p, v) for p, v in self._compiled.structured_outputs.items()}

    def columns(self, path: str, number: int) -> list[Column]:
        with self._lock:
            record, parse = self._open(path, self.file_format)(number), self._compiled
        if not record:
            raise ValueError(
                "the record fails its checksum (CRC), or is empty, cut off or missing."
            )
        try:
            values = parse(tf.constant(record))
        except tf.errors.OpError as error:
            cause = one_line(error).removeprefix("Name: ")
            raise ValueError(re.sub(f"^{_WHERE}[:,] ", "", cause)) from None
        stored = tf.train.Example.FromString(record).features.feature
        return [
            self._column(key, value, sum(stored[name].ByteSize() for name in self.stored_keys(key)))
            for key, value in values.items()
        ]

    def _column(self, path: Key, value: Any, size: int) -> Column:
        is_ragged = isinstance(value, tf.RaggedTensor)
        if is_ragged:
            is_ragged = bool(tf.reduce_prod(value.bounding_shape()) != tf.size(value, tf.int64))
            value = value.flat_values if is_ragged else value.to_tensor()
        is_constant = path[0] == METADATA and len(value) == 1
        return Column(path, value.numpy(), is_constant, is_ragged, self.encoding(path), size)

    @functools.cached_property
    def _compiled(self) -> Any:
        def parse(record: tf.Tensor) -> Any:
            where = tf.constant(_WHERE)
            return self.parse(examples.require_example(record, where), where)

        return tf.function(parse, autograph=False).get_concrete_function(
            tf.TensorSpec([], tf.string)
        )


class Record(NamedTuple):
    parser: Parser
    # Its position in the file, and in the split, where the loaders call it `_traj_index`.
    number: int
    episode: int


class Handles(Sequence[Handle]):
    """One for each record of numbered spans. They are made on demand, as there may be billions."""

    def __init__(self, spans: Sequence[Span], parser: Parser) -> None:
        self.spans, self.parser = spans, parser
        self.paths = list(dict.fromkeys(span.path for span in spans))
        self._starts = [0, *itertools.accumulate(span.stop - span.start for span in spans)]

    @property
    def is_plain(self) -> bool:
        """Whether their images are ranges of the files."""
        return self.parser.file_format == "tfrecord" and not any(s.compression for s in self.spans)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        if isinstance(index, range):
            return [self[one] for one in index]
        place = bisect.bisect_right(self._starts, index) - 1
        span, offset = self.spans[place], index - self._starts[place]
        record = Record(self.parser, span.start + offset, span.traj_index + offset)
        return Handle(span.path, f"record {record.number}", record)


def read(handle: Handle, opened: ExitStack) -> Values:
    parser, number, _ = handle.details
    yield from ((column.path, column) for column in parser.columns(handle.path, number))
    yield from ((key, Deferred.refusing(reason)) for key, reason in parser.unreadable.items())
