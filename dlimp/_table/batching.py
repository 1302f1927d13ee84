"""Moves `batch` ahead of the maps on a table's frames, where every value stays the same.

tf.data takes 30 times as long to hand on one frame as a table takes to gather it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dlimp._base import trees
from dlimp._media.headers import is_raw
from dlimp._tf import encodings, lineage, row_wise, trajectories
from dlimp._tf.graph import without_autograph
from dlimp._tf.loaders.tables import CORES, Frames

# Ops whose rounding does not depend on the shape, unlike that of sums or of exp.
_EXACT = {"Abs", "AddV2", "Cast", "Floor", "FloorDiv", "FloorMod", "Maximum", "Minimum", "Mul"}
_EXACT |= {"Neg", "RealDiv", "Round", "Sign", "Square", "Sub", "SelectV2", "ZerosLike"}
_EXACT |= {"Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual"}
_EXACT |= {"All", "Any", "LogicalAnd", "LogicalNot", "LogicalOr"}
_EXACT |= {"ConcatV2", "ExpandDims", "Fill", "Pack", "Pad", "Reshape", "Squeeze", "StridedSlice"}
_EXACT |= {"SplitV", "Split", "Transpose", "Unpack"}
# Frames with images go a few at a time. A whole batch for each core would take gigabytes.
_FRAMES_WITH_IMAGES = 8


def batched_first(
    frames: Frames, stages: Sequence[tf.data.Dataset], batch: tf.data.Dataset
) -> tf.data.Dataset | None:
    """What `batch` gives after `frames` and the `stages`, or None if that needs single frames."""
    maps = [stage for stage in stages if lineage.kind(stage) == "Map"]
    functions = list(map(_on_batches, maps))
    decodes = any("DecodeImage" in lineage.op_types(stage) for stage in maps)
    if None in functions or ((decodes or frames.has_pixels) and not _has_raw_images(frames)):
        return None
    size, drops = (lineage.setting(batch, name) for name in ("batch_size", "drop_remainder"))
    if frames.has_pixels or decodes:
        result = dataclasses.replace(frames, batch_size=_FRAMES_WITH_IMAGES).dataset()
    else:
        result = dataclasses.replace(frames, batch_size=size, drop_remainder=drops).dataset()
    try:
        for function in functions:
            result = result.map(function, 2 * CORES if decodes else tf.data.AUTOTUNE)
    except (TypeError, ValueError, NotImplementedError):
        # TensorFlow has no batched form of an op with those arguments.
        return None
    if frames.has_pixels or decodes:
        result = result.rebatch(size, drops)
    for stage in stages:
        result = lineage.repeated_on(stage, result) if lineage.kind(stage) == "Options" else result
    return result if result.element_spec == batch.element_spec else None


def _has_raw_images(frames: Frames) -> bool:
    """Other images are decoded one by one, which single frames spread best over the cores."""
    for table in frames.spec.tables if not frames.has_sources else ():
        first = dict(trees.leaves(table[:1]))
        images = [s for c in table._columns if c.encoding for s in first[c.path].ravel()]
        if not all(is_raw(image) for image in images if image):
            return False
    return not frames.has_sources


def _on_batches(stage: tf.data.Dataset) -> Callable[..., Any] | None:
    """The function of a map for whole batches, if it is made of row-wise calls and exact ops."""
    (graph,) = lineage.function_graphs(stage)
    calls, ops = row_wise.calls_in(graph), graph.get_operations()
    specs = tf.nest.flatten(stage.element_spec)
    if calls is None or any(type(spec) is not tf.TensorSpec for spec in specs):
        return None
    if any(map(tf.is_tensor, tf.nest.flatten([call.settings for call in calls]))):
        return None
    count = len(graph.inputs) - len(graph.external_captures)
    # A call is noted when it ends, so one that holds others comes after them.
    by_start = {call.ops.start: call for call in calls if call.ops}
    steps, number = list[Any](), 0
    while number < len(ops):
        step = by_start.get(number, ops[number])
        number = step.ops.stop if isinstance(step, row_wise.Call) else number + 1
        steps.append(step)
    allowed = {*_EXACT, "Const", "Identity", "NoOp", "Placeholder"}
    if any(step.type not in allowed for step in steps if isinstance(step, tf.Operation)):
        return None

    @without_autograph
    def function(*batch: Any) -> Any:
        leaves = tf.nest.flatten(batch)
        values = _Values(trajectories.length_of(leaves[0]), leaves[0].shape[0])
        values.rows = dict(zip(map(id, graph.inputs[:count]), leaves, strict=True))
        values.shared = {id(inner): outer for outer, inner in graph.captures}
        for step in steps:
            values.add_op(step) if isinstance(step, tf.Operation) else values.add_call(step)
        return tf.nest.pack_sequence_as(stage.element_spec, list(map(values.of, graph.outputs)))

    return function


class _Values:
    """What stands for each tensor of a frame's graph, by its id, in the graph of a batch."""

    def __init__(self, length: tf.Tensor, known_length: int | None) -> None:
        self._length, self._known_length = length, known_length
        self.rows: dict[int, Any] = {}
        # Those that are the same for all frames, and have no batch axis.
        self.shared: dict[int, Any] = {}

    def of(self, tensor: Any) -> tf.Tensor:
        if id(tensor) in self.rows:
            rows = self.rows[id(tensor)]
        else:
            rows = trajectories.repeat_in_time(self.shared.get(id(tensor), tensor), self._length)
        shape = tf.convert_to_tensor(tensor).shape if not tf.is_tensor(tensor) else tensor.shape
        rows.set_shape(tf.TensorShape([self._known_length]).concatenate(shape))
        encodings.tag(rows, [encodings.encoding_of(tensor)])
        return rows

    def add_call(self, call: row_wise.Call) -> None:
        result = dict(trees.leaves(call.repeat(tf.nest.map_structure(self.of, call.given))))
        for path, tensor in trees.leaves(call.result):
            self.rows.setdefault(id(tensor), result[path])

    def add_op(self, op: tf.Operation) -> None:
        if op.type in ("NoOp", "Placeholder"):
            return
        varying = {id(t): self.rows[id(t)] for t in op.inputs if id(t) in self.rows}

        def copied(row: dict[int, Any]) -> list[tf.Tensor]:
            inputs = [tf.convert_to_tensor({**self.shared, **row}[id(t)]) for t in op.inputs]
            return lineage.copy_op(op, inputs)

        if not varying:
            self.shared.update(zip(map(id, op.outputs), copied({}), strict=True))
        elif op.type == "Identity":
            self.rows[id(op.outputs[0])] = varying[id(op.inputs[0])]
        else:
            rows = tf.vectorized_map(copied, varying, fallback_to_while_loop=False)
            self.rows.update(zip(map(id, op.outputs), rows, strict=True))
