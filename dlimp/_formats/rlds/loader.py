"""The loader behind `from_rlds`."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from dlimp._base import trees
from dlimp._base.keys import FRAME_INDEX, METADATA, RECORDED_INDEX, RESERVED, read_globs, select
from dlimp._base.schema import Encoding
from dlimp._base.trees import Tree
from dlimp._formats.records import containers, stream
from dlimp._formats.records.spans import ReadOptions, RecordFiles
from dlimp._formats.rlds import builders
from dlimp._formats.rlds.features import parse_fields
from dlimp._formats.rlds.metadata import read_metadata, require_shards
from dlimp._tf import trajectories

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
    read = builders.load if builders.has_own_reading(builder_or_path) else _load_files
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

    fields = metadata.fields()
    names = {trees.join(field.path): field for field in fields}
    chosen = select([*names, *RESERVED], read_globs(keys))
    selected = [
        field for name, field in names.items() if name in chosen and field.path[0] not in RESERVED
    ]
    length_field = min((field for field in fields if field.is_step), key=lambda field: field.cost)
    # Windows need its gaps, whichever keys are chosen.
    numbering = [
        f for f in fields if f.path == (RECORDED_INDEX,) and f.is_step and f not in selected
    ]

    def parse(record: tf.Tensor, where: tf.Tensor) -> tuple[Tree, tf.Tensor]:
        parsed = [length_field, *selected, *numbering]
        values, length = parse_fields(record, where, parsed, decode_tensors)
        trajectory = trees.nest(
            (
                f.path,
                values[f.path]
                if f.is_step
                else trajectories.repeat_in_time(values[f.path], length),
            )
            for f in selected
        )
        if numbering:
            trajectory[FRAME_INDEX] = values[numbering[0].path]
        return ({METADATA: {}, **trajectory} if keys is None else trajectory), length

    packed = [key for field in fields if field.packing for key in field.parse_specs()]
    source = RecordFiles(spans, metadata.file_format, metadata.bytes_per_episode(), parse, packed)
    dataset = stream.trajectories(source, options)
    return dataset, {name: field.encoding for name, field in names.items()}


def _configured(options: ReadOptions, config: Any) -> ReadOptions:
    for name, alternative in _UNSUPPORTED_READ_CONFIG.items():
        if getattr(config, name):
            raise ValueError(f"read_config.{name} is not supported: {alternative}.")
    changes: dict[str, Any] = {
        "vary_by_epoch": config.shuffle_reshuffle_each_iteration is not False
    }
    if options.seed is None:
        changes["seed"] = config.shuffle_seed
    if options.shard is None and config.input_context:
        context = config.input_context
        changes["shard"] = (context.input_pipeline_id, context.num_input_pipelines)
    if isinstance(config.interleave_cycle_length, int):
        changes["num_parallel_reads"] = config.interleave_cycle_length
    return dataclasses.replace(options, **changes)
