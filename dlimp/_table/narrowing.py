"""Rebuilds a pipeline on `from_tables` for a few of its keys, so that no other is read."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tree

from dlimp._base import trees
from dlimp._base.trees import Path, Tree
from dlimp._tf import lineage
from dlimp._tf.graph import without_autograph
from dlimp._tf.pruning import pruned

_CUTTING = ("Skip", "Take")
# These change no element, and at most their order.
_LEFT_OUT = ("Options", "Prefetch", "Restructured", "Shuffle")
_REBUILT = (*_CUTTING, *_LEFT_OUT, "Batch", "Filter", "Map", "Unbatch")


def narrowed(
    dataset: tf.data.Dataset, wanted: Sequence[Path], batch_size: int | None, each_once: bool
) -> tf.data.Dataset:
    """Elements with at least `wanted`, in batches if asked. Other pipelines run as they are."""
    *stages, source = lineage.stages(dataset)
    # Drops the map that `unbatch` puts two stages before itself, which only repacks the elements.
    names = ["", "", *map(lineage.kind, stages)]
    repacking = ["Unbatch", "Restructured", "Map"]
    stages = [stage for n, stage in enumerate(stages) if names[n : n + 3] != repacking]
    origin, kinds = lineage.origin_of(source), set(map(lineage.kind, stages))
    is_cut = not kinds.isdisjoint(_CUTTING)
    is_plain = all(map(_is_plain, stages)) and kinds <= set(_REBUILT)
    if not (origin and origin.frames and is_plain) or (is_cut and "Shuffle" in kinds):
        dataset = lineage.plain(dataset).map(_selecting(wanted))
        return dataset.batch(batch_size) if batch_size else dataset

    needed, steps = list(wanted), []
    for stage in stages:
        needed, step = _rebuilt(stage, needed)
        steps += [step] if step else []
    frames = origin.frames.each_once() if each_once and not is_cut else origin.frames
    frames = dataclasses.replace(frames, spec=frames.spec.only(needed))
    if batch_size and not steps and not frames.batch_size:
        frames, batch_size = dataclasses.replace(frames, batch_size=batch_size), None
    result = frames.dataset()
    for step in reversed(steps):
        result = step(result)
    return lineage.keep_alive(result.batch(batch_size) if batch_size else result, source, *stages)


def _is_plain(stage: tf.data.Dataset) -> bool:
    leaves = tf.nest.flatten(spec := stage.element_spec)
    is_nested = isinstance(spec, dict) and len(trees.leaves(spec)) == len(leaves)
    return is_nested and lineage.is_known(stage) and all(type(s) is tf.TensorSpec for s in leaves)


def _selecting(paths: Sequence[Path]) -> Callable[[Tree], Tree]:
    return without_autograph(lambda x: trees.nest(i for i in trees.leaves(x) if i[0] in paths))


def _rebuilt(stage: tf.data.Dataset, wanted: list[Path]) -> tuple[list[Path], Any]:
    """The keys that the stage needs for `wanted`, and a function that adds it to a dataset."""
    kind = lineage.kind(stage)
    if kind in _CUTTING:
        return wanted, lambda data: getattr(data, kind.lower())(lineage.setting(stage, "count"))
    if kind in ("Batch", "Unbatch"):
        return wanted, lambda d: lineage.repeated_on(stage, d) if kind == "Batch" else d.unbatch()
    if kind in _LEFT_OUT:
        return wanted, None

    given = tree.flatten_with_path(lineage.inputs(stage)[0].element_spec)
    made = [path for path, _ in tree.flatten_with_path(stage.element_spec)]
    images = [n for n, (_, spec) in enumerate(given) if spec.dtype in (tf.string, tf.uint8)]
    results = [0] if kind == "Filter" else list(map(made.index, wanted))
    inputs, function = pruned(stage, results, images)
    needed = [given[number][0] for number in inputs]

    @without_autograph
    def call(element: Tree) -> Any:
        values = dict(trees.leaves(element))
        found = function({number: values[given[number][0]] for number in inputs})
        return found[0] if kind == "Filter" else trees.nest(zip(wanted, found, strict=True))

    if kind == "Filter":
        return list(dict.fromkeys([*wanted, *needed])), lambda data: data.filter(call)
    return needed, lambda data: data.map(call, tf.data.AUTOTUNE)
