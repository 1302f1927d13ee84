"""The state of any other pipeline: tf.data's own, and the conditions under which it is exact."""

import base64
import re
import zlib
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dlimp._tf import lineage, subclass
from dlimp._tf.iteration import checkpoints

# Stages that hold on to their input after it has ended, and so keep its count of passes in a state.
_KEEPING = ("AssertCardinality", "Interleave", "Map", "Options", "Prefetch", "Repeat")
# Stages that tf.data can save by where they are, without the elements that they have buffered.
# Not Zip, which claims to, but loses its place when a resumed iterator is saved again.
_SYMBOLIC = {"Batch", "Filter", "Map", "Options", "Prefetch", "Restructured", "Scan", "Skip"}
_SYMBOLIC |= {"Take", "Unbatch"}
_UNSAVABLE = {"Snapshot": "snapshot()", "DataService": "distribute()"}
_LONGEST_NAME = 2**16
FINITE_MIXTURE = (
    "it mixes datasets that all end, and once one of them has, tf.data would resume and then hang "
    "at the end. Repeat them, or pass stop_on_empty_dataset=True"
)
_DTYPES = {"_STATE": tf.variant, checkpoints.NAME: tf.string}


def is_symbolic(dataset: tf.data.Dataset) -> bool:
    """Whether to ask for the small kind of state. With files as the source, that can hang."""

    def allows(stage: tf.data.Dataset) -> bool:
        if origin := lineage.origin_of(stage):
            return origin.frames is not None
        return lineage.kind(stage) in _SYMBOLIC

    return bool(lineage.origins(dataset)) and all(map(allows, lineage.stages(dataset)))


def obstacle(dataset: tf.data.Dataset) -> str | None:
    """Why tf.data's state would not resume this pipeline exactly, and what to change."""
    if dataset.options().experimental_symbolic_checkpoint and not is_symbolic(dataset):
        return "it has the option experimental_symbolic_checkpoint, which can hang. Unset that"
    for stage in lineage.stages(dataset):
        origin = lineage.origin_of(stage)
        if origin and not origin.is_seeded:
            return "its loader has no seed. Pass seed= to it"
        for kind, name in _UNSAVABLE.items():
            if lineage.kind(stage).startswith(kind):
                return f"tf.data cannot save the place in {name}"
        if lineage.kind(stage) == "Filter" and (op := stateful_draw(stage)):
            return f"its filter has a {op} op. Use subsample, or stateless ops seeded with `_seed`"
        if lineage.kind(stage) == "Random" and _is_unseeded(stage):
            return "it draws without a seed. Pass seed= to sample_from_datasets"
        if lineage.kind(stage) == "Repeat" and (reason := _obstacle_under_repeat(stage, None)):
            return reason
    return None


def _obstacle_under_repeat(stage: tf.data.Dataset, dropper: str | None) -> str | None:
    origin, kind = lineage.origin_of(stage), lineage.kind(stage)
    is_random = kind in ("Shuffle", "Random")
    if is_random and _is_unseeded(stage):
        return "it repeats a shuffle that has no seed. Pass seed= to shuffle"
    if dropper and (origin.varies if origin else is_random):
        return (
            f"it has a {dropper} stage before repeat(), behind which tf.data loses count of the "
            "passes. Call repeat() straight after the loader, before any filter, shuffle, batch, "
            "take or segment, and leave out cache()"
        )
    dropper = dropper or (None if kind in _KEEPING else kind.lower())
    reasons = (_obstacle_under_repeat(source, dropper) for source in lineage.inputs(stage))
    return next(filter(None, reasons), None)


def has_finite_mixture(dataset: tf.data.Dataset) -> bool:
    """Whether it has a mixture that ends only once tf.data has counted each input's end."""

    def is_finite(stage: tf.data.Dataset) -> bool:
        choices, *parts = lineage.inputs(stage)
        if lineage.setting(stage, "stop_on_empty_dataset") or any(map(lineage.is_endless, parts)):
            return False
        return bool(choices.cardinality() < 0)

    mixtures = (s for s in lineage.stages(dataset) if lineage.kind(s) == "DirectedInterleave")
    return any(map(is_finite, mixtures))


def has_ended_input(tensors: Mapping[str, tf.Tensor]) -> bool:
    """Whether a state has a mixture with an input that it no longer describes."""
    # Each part begins with the name of a stage, and its keys.
    parts = [tf.io.serialize_tensor(part).numpy() for part in tf.unstack(tensors["_STATE"])]
    names = [
        (re.findall(rb"(Iterator::[^@]+)@@", part[:_LONGEST_NAME]) or [b""])[0] for part in parts
    ]
    return any(
        not any(other.startswith(name + number) for other in names)
        for name, part in zip(names, parts, strict=True)
        if name.endswith(b"DirectedInterleave")
        for number in re.findall(rb"data_input_impl_empty(\[\d+\])", part)
    )


def stateful_draw(stage: tf.data.Dataset) -> str | None:
    ops = [] if lineage.origin_of(stage) else sorted(lineage.op_types(stage))
    return next((op for op in ops if op.startswith(("Random", "Multinomial", "Truncated"))), None)


def _is_unseeded(stage: tf.data.Dataset) -> bool:
    return not lineage.setting(stage, "seed") and not lineage.setting(stage, "seed2")


def identity(dataset: tf.data.Dataset) -> Any:
    """The data, the stages, and those of their arguments that decide what comes out."""

    def describe(stage: tf.data.Dataset) -> Any:
        if origin := lineage.origin_of(stage):
            return origin.identity()
        return [lineage.kind(stage), list(map(lineage.digest_of, lineage.constants(stage)))]

    stages = lineage.stages(dataset)
    described = [describe(stage) for stage in stages if not _is_tuning(stage)]
    specs = tf.nest.flatten(dataset.element_spec, expand_composites=True)
    kinds = [[spec.dtype.name, spec.shape.rank and spec.shape.as_list()] for spec in specs]
    return [described, subclass.keys_of(dataset), kinds]


def _is_tuning(stage: tf.data.Dataset) -> bool:
    return not lineage.origin_of(stage) and lineage.kind(stage) in ("Options", "Prefetch")


def to_text(tensors: Mapping[str, tf.Tensor]) -> dict[str, list[str]]:
    """Each part on its own, since a serialized tensor is limited to 2 GB."""

    def encode(part: tf.Tensor) -> str:
        return base64.b64encode(zlib.compress(tf.io.serialize_tensor(part).numpy(), 1)).decode()

    return {name: [encode(part) for part in tf.unstack(parts)] for name, parts in tensors.items()}


def from_text(texts: Mapping[str, list[str]]) -> dict[str, tf.Tensor]:
    def decode(text: str, dtype: tf.DType) -> tf.Tensor:
        return tf.io.parse_tensor(zlib.decompress(base64.b64decode(text)), dtype)

    return {
        name: tf.stack([decode(text, dtype) for text in texts[name]])
        for name, dtype in _DTYPES.items()
    }
