"""An RLDS dataset, with its splits. Colour images stay encoded."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._convert.source import Fields, Handle, Options, Splits, report_missing
from dlimp._core import trees
from dlimp._core.key_names import RESERVED
from dlimp._formats import containers, examples, framing
from dlimp._formats.rlds_fields import Field, list_fields
from dlimp._formats.rlds_metadata import Metadata, read_metadata
from dlimp._formats.span import Span
from dlimp._writing import images


def find(root: str, options: Options) -> Splits:
    metadata = read_metadata(root)
    if not any(field.is_step for field in list_fields(metadata.features)):
        raise ValueError(f"{metadata.folder} is not an RLDS dataset: it has no `steps` feature.")
    _described.cache_clear()
    splits = {}
    for split in [name for name, info in metadata.splits.items() if info.num_examples]:
        spans = metadata.spans(split)
        containers.require_credible(spans, metadata.file_format)
        absent = [span.path for span in spans if not tf.io.gfile.exists(span.path)]
        report_missing("shards", absent, "leave out their episodes", skip=options.skip_missing)
        splits[split] = [h for s in spans if s.path not in absent for h in _records(s, metadata)]
    return splits


def read(handle: Handle) -> Fields:
    folder, number, offset = handle.details
    file_format, fields = _described(folder)

    @functools.cache
    def parsed() -> dict[str, tf.Tensor]:
        record = containers.read_record(handle.path, file_format, number, offset)
        if not tf.strings.length(record):
            raise ValueError("The record is damaged or cut off. Copy the shard again.")
        specs = {key: spec for field in fields for key, spec in _specs(field).items()}
        return examples.parse(record, specs, tf.constant(str(handle)))

    for field in fields:
        if field.path[0] not in RESERVED:
            yield field.path, functools.partial(_value, field, parsed)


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


def _specs(field: Field) -> dict[str, Any]:
    """Empty for a field that cannot be parsed, which is no error if it is dropped."""
    try:
        return field.parse_specs()
    except ValueError:
        return {}


def _value(field: Field, parsed: Callable[[], dict[str, tf.Tensor]]) -> Any:
    name = trees.join(field.path)
    if not _specs(field):
        raise ValueError(f"Key {name!r} is stored without its lengths. Pass --drop '{name}'.")
    try:
        value = field.read(parsed(), decode_tensors=True)
        if field.encoding and field.encoding.dtype == tf.float32:
            # As PNGs these would pass for RGBA.
            pngs = tf.reshape(value, [-1]).numpy()
            pixels = np.stack([np.asarray(images.opened(png)) for png in pngs])
            return pixels.view("<f4").reshape(*value.shape, *pixels.shape[1:3], 1)
    except tf.errors.OpError as error:
        raise ValueError(f"The record does not fit features.json: {error.message}") from None
    if isinstance(value, tf.RaggedTensor):
        dense = value.to_tensor()
        if tf.size(dense) != tf.size(value):
            raise ValueError(f"Key {name!r} changes shape from step to step. Pass --drop '{name}'.")
        value = dense
    return tf.nest.map_structure(_to_numpy, value)


def _to_numpy(tensor: tf.Tensor) -> Any:
    value = tensor.numpy()
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value
