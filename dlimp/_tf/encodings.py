"""Remembers what the images in a string tensor decode to.

A graph must fix a decoded image's dtype before it sees any bytes. Loaders know it, so `DLataset`
tags the strings that it hands to a function, and `encoding_of` follows a tensor back to its tag
through renames, gathers, padding and branches. A window's mask carries its `Offsets` in this way,
and `_dataset_index`, or else `_traj_index`, the `Mixture` that the frames come from.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dlimp._base.schema import TAG, Encoding, common
from dlimp._tf import lineage
from dlimp._tf.graph import without_autograph

# For each leaf of `tf.nest.flatten(element)`: its `Encoding` or `Offsets`, None, or if the leaf is
# a dataset, the `Encodings` of its elements. Empty when nothing is known.
Encodings = Sequence[Any]

# Ops that move strings about and change none.
_CARRIERS = re.compile(
    "BroadcastTo|ConcatV2|EnsureShape|ExpandDims|Fill|GatherNd|GatherV2|Identity|Pack|Pad|PadV2|"
    "Reshape|ReverseV2|Select|SelectV2|Slice|SplitV?|Squeeze|StridedSlice|Tile|Transpose|Unpack|"
    "MirrorPad|RandomShuffle|Roll|StatelessShuffle|StopGradient|TensorScatterUpdate"
)
# Stages whose elements have the leaves of their input's.
_CARRYING_STAGES = {"AssertCardinality", "Batch", "Cache", "Filter", "IgnoreErrors", "Options"}
_CARRYING_STAGES |= {"PaddedBatch", "Prefetch", "Rebatch", "Repeat", "Restructured", "Shard"}
_CARRYING_STAGES |= {"Shuffle", "ShuffleAndRepeat", "Skip", "Take", "TakeWhile", "Unbatch"}
# How many plain stages to look back through, which bounds the recursion.
_DEEPEST = 64


@without_autograph
def tag(structure: Any, encodings: Encodings) -> None:
    leaves = tf.nest.flatten(structure)
    if len(leaves) == len(encodings):
        for leaf, encoding in zip(leaves, encodings, strict=True):
            if encoding is not None:
                setattr(leaf, TAG, encoding)


@without_autograph
def encodings_of(structure: Any) -> Encodings:
    return [
        in_dataset(leaf) if isinstance(leaf, tf.data.Dataset) else encoding_of(leaf)
        for leaf in tf.nest.flatten(structure)
    ]


def tracking(
    fn: Callable[..., Any], given: Encodings, found: list[Any], first_argument: int = 0
) -> Callable[..., Any]:
    """Wraps `fn` to tag its arguments as `given`, and to put its result's encodings in `found`."""

    def tracked(*args: Any) -> Any:
        tag(args[first_argument:], given)
        result = fn(*args)
        found.clear()
        found.extend(encodings_of(result))
        return result

    return tracked


@without_autograph
def encoding_of(tensor: Any) -> Any:
    sources: list[Encoding | None] = []
    # Each tensor comes with the ops that called the functions that it lies in.
    pending: list[tuple[Any, tuple[tf.Operation, ...]]] = [(tensor, ())]
    seen = set()
    while pending:
        tensor, calls = pending.pop()
        if (id(tensor), calls) in seen:
            continue
        seen.add((id(tensor), calls))
        if hasattr(tensor, TAG):
            sources.append(getattr(tensor, TAG))
        elif not tf.is_symbolic_tensor(tensor) or tensor.dtype != tf.string:
            return None
        elif _CARRIERS.fullmatch(tensor.op.type):
            pending += [(given, calls) for given in tensor.op.inputs if given.dtype == tf.string]
        elif graphs := lineage.called_graphs(tensor.op):
            pending += [(g.outputs[tensor.value_index], (*calls, tensor.op)) for g in graphs]
        elif tensor.op.type == "Placeholder":
            pending.append((_argument(tensor, calls[-1] if calls else None), calls[:-1]))
        elif _is_padding(tensor):
            sources.append(Encoding(is_padding=True))
        else:
            return None
    return common(sources)


def _argument(placeholder: tf.Tensor, call: tf.Operation | None) -> Any:
    """The tensor outside its function that a placeholder stands for, if that is known."""
    graph = placeholder.graph
    pairs: Any = getattr(graph, "captures", ())
    if call is not None:
        # A branching op's first input chooses the branch, so the arguments line up from the end.
        pairs = zip(call.inputs[::-1], graph.inputs[::-1], strict=False)
    return next((outer for outer, inner in pairs if inner is placeholder), None)


@without_autograph
def in_dataset(dataset: tf.data.Dataset, depth: int = 0) -> Encodings:
    """An entry for each leaf. For a plain dataset, it looks back to tagged strings or datasets."""
    contents = getattr(dataset, "_info", None)
    known = getattr(dataset, TAG, None) if contents is None else contents.encodings
    if known is None and depth < _DEEPEST:
        known = _in_stage(dataset, depth + 1)
    count = len(tf.nest.flatten(dataset.element_spec))
    return tuple(known) if known and len(known) == count else (None,) * count


def _in_stage(stage: tf.data.Dataset, depth: int) -> Encodings:
    kind = lineage.kind(stage)
    if kind in ("Tensor", "TensorSlice"):
        return encodings_of(lineage.tensors_of(stage))
    given = [in_dataset(source, depth) for source in lineage.given_inputs(stage)]
    if not given:
        return ()
    if kind in _CARRYING_STAGES:
        return given[0]
    if kind == "Zip":
        return [entry for entries in given for entry in entries]
    if kind in ("Concatenate", "DirectedInterleave"):
        # The first input of the latter only chooses among the others.
        return common_to_all(given[kind == "DirectedInterleave" :])
    if kind == "Map":
        (graph,) = lineage.function_graphs(stage)
        tag(graph.inputs[: len(given[0])], given[0])
        return encodings_of(graph.outputs)
    return ()


def common_to_all(parts: Sequence[Encodings]) -> Encodings:
    is_one_structure = len({len(part) for part in parts}) == 1
    return tuple(map(common, zip(*parts, strict=True))) if is_one_structure else ()


def _is_padding(tensor: tf.Tensor) -> bool:
    op = tensor.op
    return op.type == "ZerosLike" or (
        op.type == "Const" and not any(op.get_attr("value").string_val)
    )
