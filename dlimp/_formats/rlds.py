"""The loader behind `from_rlds`."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from dlimp._core import key_names, trajectories, trees
from dlimp._core.encodings import Encoding
from dlimp._core.key_names import METADATA, RESERVED
from dlimp._core.trees import Tree
from dlimp._formats import containers, examples, rlds_builders, stream
from dlimp._formats.rlds_fields import Field, list_fields
from dlimp._formats.rlds_metadata import read_metadata, require_shards
from dlimp._formats.source import ReadOptions, Source

# Fields of tfds.ReadConfig that would change the data, and that have no counterpart here.
_UNSUPPORTED_READ_CONFIG = {
    "add_tfds_id": "`_traj_index` identifies an episode",
    "experimental_interleave_sort_fn": "slice the split to choose episodes",
}


def load(
    builder_or_path: Any,
    split: Any,
    keys: str | Iterable[str] | None,
    decode_tensors: bool,
    options: ReadOptions,
    read_config: Any,
) -> tuple[tf.data.Dataset, dict[str, Encoding | None]]:
    """The trajectories, and what the images under each key decode to."""
    options = options if read_config is None else _configured(options, read_config)
    read = rlds_builders.load if rlds_builders.has_own_reading(builder_or_path) else _load_files
    dataset, encodings = read(builder_or_path, split, keys, decode_tensors, options)
    if read_config is not None:
        dataset = dataset.repeat() if read_config.repeat_filenames else dataset
        dataset = dataset.with_options(read_config.options or tf.data.Options())
    return dataset, encodings


def _load_files(
    builder_or_path: Any,
    split: Any,
    keys: str | Iterable[str] | None,
    decode_tensors: bool,
    options: ReadOptions,
) -> tuple[tf.data.Dataset, dict[str, Encoding | None]]:
    metadata = read_metadata(builder_or_path)
    spans = metadata.spans(split)
    if options.skips:
        containers.require_credible(spans, metadata.file_format)
    else:
        require_shards(spans)

    fields = list_fields(metadata.features)
    steps = [field for field in fields if field.is_step]
    if not steps:
        raise ValueError(f"{metadata.folder} is not an RLDS dataset: it has no `steps` feature.")
    names = {trees.join(field.path): field for field in fields}
    chosen = key_names.select([*names, *RESERVED], key_names.read_globs(keys))
    selected = [
        field for name, field in names.items() if name in chosen and field.path[0] not in RESERVED
    ]
    # Parsed whatever is selected, since it shows the length.
    clock = min(steps, key=lambda field: field.cost)

    def parse(record: tf.Tensor, where: tf.Tensor) -> tuple[Tree, tf.Tensor]:
        trajectory, length = _parse(record, where, selected, clock, decode_tensors)
        return ({METADATA: {}, **trajectory} if keys is None else trajectory), length

    packed = [key for field in fields if field.packing for key in field.parse_specs()]
    source = Source(spans, metadata.file_format, metadata.bytes_per_episode(), parse, packed)
    dataset = stream.trajectories(source, options)
    return dataset, {name: field.encoding for name, field in names.items()}


def _parse(
    record: tf.Tensor, where: tf.Tensor, fields: Sequence[Field], clock: Field, decode: bool
) -> tuple[Tree, tf.Tensor]:
    needed = [clock, *fields]
    specs = {key: spec for field in needed for key, spec in field.parse_specs().items()}
    parsed = examples.parse(record, specs, where)
    values = {field.path: field.read(parsed, decode_tensors=decode) for field in needed}
    lengths = {
        trees.join(field.path): trajectories.length_of(tf.nest.flatten(values[field.path])[0])
        for field in needed
        if field.is_step
    }
    length = trajectories.common_length(lengths, where, "The record does not fit features.json.")

    def over_time(field: Field) -> Any:
        value = values[field.path]
        return value if field.is_step else trajectories.repeat_in_time(value, length)

    return trees.nest((field.path, over_time(field)) for field in fields), length


def _configured(options: ReadOptions, config: Any) -> ReadOptions:
    for name, alternative in _UNSUPPORTED_READ_CONFIG.items():
        if getattr(config, name):
            raise ValueError(f"read_config.{name} is not supported: {alternative}.")
    changes: dict[str, Any] = {"vary_by_pass": config.shuffle_reshuffle_each_iteration is not False}
    if options.seed is None:
        changes["seed"] = config.shuffle_seed
    if options.shard is None and config.input_context:
        context = config.input_context
        changes["shard"] = (context.input_pipeline_id, context.num_input_pipelines)
    if isinstance(config.interleave_cycle_length, int):
        changes["num_parallel_reads"] = config.interleave_cycle_length
    return dataclasses.replace(options, **changes)
