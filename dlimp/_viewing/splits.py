"""One split of either format: where its records are, and the arrays that each holds.

The loaders stop at a fault or skip it unexplained. This parses one record at a time with their
parsers, so that a caller has the cause, and can go on.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._core import trajectories, trees
from dlimp._core.encodings import Encoding
from dlimp._formats import examples, tfrecord_schema
from dlimp._formats.span import Span, between, episode_count, numbered
from dlimp._formats.tfrecord_files import list_spans
from dlimp._viewing import records
from dlimp._viewing.opening import RLDS, StoredDataset
from dlimp._viewing.records import Record
from dlimp._viewing.wording import one_line

# How the parsers' messages begin.
_WHERE = "the record"


@dataclass(frozen=True)
class Column:
    # The `/`-joined path in the loader's output.
    key: str
    dtype: tf.DType
    # Of one step.
    shape: tuple[int | None, ...]
    stored_keys: tuple[str, ...]
    # If the dataset declares that it holds images.
    encoding: Encoding | None = None


@dataclass(frozen=True)
class Episode:
    record: Record
    length: int
    # Each has a first axis of `length`, or of 1 if it belongs to the episode, or if it is ragged
    # and so comes as its flat values, of any size.
    values: dict[str, np.ndarray]
    ragged_keys: frozenset[str]


@dataclass(frozen=True)
class Split:
    name: str
    file_format: str
    spans: Sequence[Span]
    columns: Sequence[Column]
    parser: Callable[[tf.Tensor], tuple[dict[str, Any], tf.Tensor]]

    @property
    def episode_count(self) -> int:
        return episode_count(self.spans)

    def parse(self, record: Record) -> Episode:
        """Raises a `ValueError` with the cause alone."""
        try:
            values, length = self.parser(tf.constant(record.data))
        except tf.errors.OpError as error:
            cause = one_line(error).removeprefix("Name: ")
            raise ValueError(re.sub(f"^{_WHERE}[:,] ", "", cause)) from None
        ragged = frozenset(key for key in values if isinstance(values[key], tf.RaggedTensor))
        arrays = {k: (v.flat_values if k in ragged else v).numpy() for k, v in values.items()}
        return Episode(record, int(length), arrays, ragged)

    def episodes(self, start: int, count: int) -> Iterator[Episode]:
        """Up to `count` from `start` on. A fault is an error."""
        spans = between(self.spans, start, start + count)
        found = records.read(spans, self.file_format)
        for record in records.with_progress(found, self.name, episode_count(spans)):
            try:
                if not record.data:
                    raise ValueError("the file is damaged, missing or not of this format.")
                episode = self.parse(record)
            except ValueError as error:
                raise ValueError(
                    f"{record.where} cannot be read: {error} `dlimp verify` lists every fault."
                ) from None
            yield episode


def split_names(stored: StoredDataset, asked: str | None) -> Sequence[str]:
    return stored.splits if asked is None else [asked]


def open_split(stored: StoredDataset, name: str) -> Split:
    if stored.format == RLDS:
        return _rlds_split(stored.path, name)
    return tfrecord_split(name, list_spans(stored.record_paths(name))[0])


def tfrecord_split(name: str, spans: Iterable[Span]) -> Split:
    """As in the loader, the first readable record sets the fields."""
    spans = numbered(spans)
    fields: dict[str, tfrecord_schema.Field] = {}
    for record in records.read(spans, "tfrecord"):
        try:
            fields = tfrecord_schema.describe(record.data, record.path)
        except ValueError:
            continue
        if fields:
            break

    def parse(record: tf.Tensor, where: tf.Tensor) -> tuple[dict[str, Any], tf.Tensor]:
        if not fields:
            raise ValueError("the record is not a tf.train.Example with fields.")
        return tfrecord_schema.parse(record, where, fields, refuse_others=True)

    columns = [Column(key, field.dtype, field.step_shape, (key,)) for key, field in fields.items()]
    return Split(name, "tfrecord", spans, columns, _compiled(parse))


def _rlds_split(folder: str, name: str) -> Split:
    # Importing TFDS takes seconds.
    from dlimp._formats.rlds_fields import list_fields
    from dlimp._formats.rlds_metadata import read_metadata

    metadata = read_metadata(folder)
    fields = {trees.join(field.path): field for field in list_fields(metadata.features)}
    if not any(field.is_step for field in fields.values()):
        raise ValueError(f"{folder} is a TFDS dataset with no `steps`, so it is not RLDS.")
    specs = {key: spec for field in fields.values() for key, spec in field.parse_specs().items()}

    def parse(record: tf.Tensor, where: tf.Tensor) -> tuple[dict[str, Any], tf.Tensor]:
        parsed = examples.parse(record, specs, where)
        values, lengths = {}, {}
        for key, field in fields.items():
            for path, value in trees.leaves({key: field.read(parsed, decode_tensors=True)}):
                values[trees.join(path)] = value if field.is_step else tf.expand_dims(value, 0)
                if field.is_step:
                    lengths[key] = trajectories.length_of(value)
        return values, trajectories.common_length(lengths, where, "They must be equal.")

    is_empty = name in metadata.splits and not metadata.splits[name].num_examples
    spans = [] if is_empty else numbered(metadata.spans(name))
    parser = _compiled(parse)
    outputs = parser.get_concrete_function().structured_outputs[0]
    columns = [
        Column(key, value.dtype, tuple(value.shape[1:]), tuple(field.parse_specs()), field.encoding)
        for field_key, field in fields.items()
        for key, value in outputs.items()
        if key == field_key or (key not in fields and key.rpartition("/")[0] == field_key)
    ]
    return Split(name, metadata.file_format, spans, columns, parser)


def _compiled(parse: Callable[[tf.Tensor, tf.Tensor], Any]) -> Any:
    @tf.function(input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
    def parser(record: tf.Tensor) -> Any:
        where = tf.constant(_WHERE)
        return parse(examples.require_example(record, where), where)

    return parser
