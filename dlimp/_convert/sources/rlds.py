"""An RLDS dataset, with its splits. Colour images stay encoded."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._convert.source import Fields, Handle, Options, Splits, report_missing
from dlimp._core import trees
from dlimp._core.trajectories import RESERVED
from dlimp._formats import containers, examples, framing
from dlimp._formats.rlds_fields import Field, list_fields
from dlimp._formats.rlds_metadata import Metadata, read_metadata
from dlimp._formats.span import Span


def find(root: str, options: Options) -> Splits:
    metadata = read_metadata(root)
    if not any(field.is_step for field in list_fields(metadata.features)):
        raise ValueError(f"{metadata.folder} is not an RLDS dataset: it has no `steps` feature.")
    _described.cache_clear()
    splits = {}
    for split in [name for name, info in metadata.splits.items() if info.num_examples]:
        spans = metadata.spans(split)
        absent = [span.path for span in spans if not tf.io.gfile.exists(span.path)]
        report_missing("shards", absent, "leave out their episodes", skip=options.skip_missing)
        splits[split] = [h for s in spans if s.path not in absent for h in _records(s, metadata)]
    return splits


def read(handle: Handle) -> Fields:
    folder, number, offset = handle.details
    file_format, fields = _described(folder)
    record = _record(handle.path, file_format, number, offset)
    for field in fields:
        if field.path[0] not in RESERVED:
            yield field.path, functools.partial(_value, field, record, str(handle))


def _records(span: Span, metadata: Metadata) -> list[Handle]:
    is_tfrecord = metadata.file_format == "tfrecord"
    offsets = dict(enumerate(framing.scan(span.path).boundaries[:-1] if is_tfrecord else []))
    return [
        Handle(span.path, f"record {number}", (metadata.folder, number, offsets.get(number)))
        for number in range(span.start, span.stop)
    ]


@functools.cache
def _described(folder: str) -> tuple[str, list[Field]]:
    metadata = read_metadata(folder)
    return metadata.file_format, list_fields(metadata.features)


def _record(path: str, file_format: str, number: int, offset: int | None) -> tf.Tensor:
    span, one = Span(path, number, number + 1, number + 1), tf.constant(1, tf.int64)
    if offset is None:
        pairs = containers.reader_for(file_format, salvage=False)(span, one)
    else:
        pairs = containers._padded(containers._open(span, offset), one)
    _, record = pairs.get_single_element()
    if not tf.strings.length(record):
        raise ValueError("The record is damaged or cut off. Copy the shard again.")
    return record


def _value(field: Field, record: tf.Tensor, where: str) -> Any:
    name = trees.join(field.path)
    try:
        parsed = examples.parse(record, field.parse_specs(), tf.constant(where))
        value = field.read(parsed, decode_tensors=True)
        if field.encoding and field.encoding.dtype == tf.float32:
            # As PNGs these would pass for RGBA.
            decoded = [field.feature.decode_example(png) for png in tf.reshape(value, [-1])]
            value = tf.stack(decoded) if value.shape.rank else decoded[0]
    except tf.errors.OpError as error:
        raise ValueError(f"Key {name!r} does not fit features.json: {error.message}") from None
    if isinstance(value, tf.RaggedTensor):
        dense = value.to_tensor()
        if tf.size(dense) != tf.size(value):
            raise ValueError(f"Key {name!r} changes shape from step to step. Pass --drop '{name}'.")
        value = dense
    return tf.nest.map_structure(_to_numpy, value)


def _to_numpy(tensor: tf.Tensor) -> Any:
    value = tensor.numpy()
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value
