"""Checks that datasets can be mixed, and pads those of different robots so that they can."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tree

from dlimp._base import trees
from dlimp._base.keys import PRESENT, is_bookkeeping
from dlimp._base.schema import Encoding
from dlimp._base.trees import Path, Tree
from dlimp._tf import encodings, epochs, seeds
from dlimp._tf.graph import without_autograph


def read_weights(weights: Any, count: int) -> Any:
    if not isinstance(weights, np.ndarray | list | tuple):
        return weights
    weights = [float(weight) for weight in weights]
    if len(weights) != count or not all(0 <= w < math.inf for w in weights) or not any(weights):
        raise ValueError(
            f"weights must be {count} finite numbers, none negative and not all 0. Got {weights}."
        )
    return weights


def require_alike(specs: Sequence[Any], *, shapes: bool) -> None:
    """Raises, naming the key, unless all have the same keys and dtypes, and if asked, shapes."""
    tables = [dict(tree.flatten_with_path(spec)) for spec in specs]
    for path in dict.fromkeys(path for table in tables for path in table):
        for number, table in enumerate(tables):
            ours, first = table.get(path), tables[0].get(path)
            if not _alike(ours, first, 0 if shapes else None) or not _same_level(path, ours, first):
                raise ValueError(
                    f"{_difference(path, ours, number, first, 0)} Make them equal, or pad keys and "
                    "widths with dlimp.align_datasets."
                )


def _same_level(path: Path, a: Any, b: Any) -> bool:
    """The axes of `_frame_index` tell frames from trajectories."""
    return path != ("_frame_index",) or a.shape.rank == b.shape.rank


def seed_axes(specs: Sequence[Any]) -> int | None:
    """How many leading axes `_seed` has in the first of `specs` that has it."""
    having = [spec["_seed"] for spec in specs if isinstance(spec, Mapping) and "_seed" in spec]
    return having[0].shape.rank - 1 if having and having[0].shape.rank else None


def with_seed(dataset: tf.data.Dataset, axes: int, number: int) -> tf.data.Dataset:
    """Gives hand-made elements a `_seed`, so that they can join loaded ones as the `number`-th."""

    @without_autograph
    def seeded(position: tf.Tensor, element: Tree) -> Tree:
        leading = tf.shape(tf.nest.flatten(element)[0], tf.int64)[:axes]
        count = tf.reduce_prod(leading)
        steps = tf.reshape(position * count + tf.range(count), leading)
        # The frames of an episode share the first column, and a trajectory is a visit of its own.
        visit = position if axes else tf.cast(element.get("_traj_index", position), tf.int64)
        first = seeds.for_episode(tf.constant(number, tf.int64), visit)
        seed = tf.stack([tf.fill(leading, first), tf.cast(steps % 2**31, tf.int32)], -1)
        seed.set_shape([*tf.nest.flatten(element)[0].shape[:axes], 2])
        return {**element, "_seed": seed}

    return epochs.with_new_seeds(dataset.enumerate().map(seeded))


def _alike(a: Any, b: Any, first_axis: int | None) -> bool:
    """Shapes are compared from `first_axis` on, or for None not at all."""
    if not (hasattr(a, "shape") and hasattr(b, "shape")):
        return type(a) is type(b)
    fits = first_axis is None or a.shape[first_axis:].is_compatible_with(b.shape[first_axis:])
    return a.dtype == b.dtype and fits


def _difference(path: Path, spec: Any, number: int, other: Any, other_number: int) -> str:
    def describe(spec: Any) -> str:
        return f"{spec.dtype.name} {spec.shape}" if hasattr(spec, "shape") else "missing"

    return (
        f"Key {trees.join(path)!r} is {describe(spec)} in dataset {number}, but {describe(other)} "
        f"in dataset {other_number}."
    )


class _Target(NamedTuple):
    """What a key that differs among the datasets is padded to."""

    path: Path
    dtype: tf.DType
    shape: list[int]
    widths_differ: bool
    encoding: Encoding | None


def aligner(
    specs: Sequence[Tree], known: Sequence[Mapping[str, Any]], leading_axes: int
) -> Callable[[Tree], Tree]:
    """A function that gives an element of any of the datasets the union of their keys."""
    tables = [dict(trees.leaves(spec)) for spec in specs]
    targets = []
    for path in dict.fromkeys(path for table in tables for path in table):
        differs = not all(_alike(t.get(path), tables[0].get(path), leading_axes) for t in tables)
        if path[0] == PRESENT or (differs and is_bookkeeping(path)):
            raise ValueError(
                f"align_datasets cannot fill in {trees.join(path)!r}. Align all datasets in one "
                "call, before padding or windowing, and keep dlimp's keys in all of them or none."
            )
        if differs:
            holders = {n: table[path] for n, table in enumerate(tables) if path in table}
            encoding = encodings.common(known[n][trees.join(path)] for n in holders)
            targets.append(_target(path, holders, leading_axes, encoding))

    @without_autograph
    def align(element: Tree) -> Tree:
        values = dict(trees.leaves(element))
        reference = next(value for value in values.values() if isinstance(value, tf.Tensor))
        leading = tf.shape(reference)[:leading_axes]
        for target in targets:
            stored = values.get(target.path)
            values[target.path] = _padded(stored, target, leading, leading_axes)
            flags = _presence(stored, target, leading, leading_axes)
            values[PRESENT, trees.join(target.path)] = flags
        return trees.nest(values.items())

    return align


def _target(path: Path, holders: Mapping[int, Any], leading_axes: int, encoding: Any) -> _Target:
    number, first = next(iter(holders.items()))
    for other_number, spec in holders.items():
        if spec.dtype != first.dtype or spec.shape.rank != first.shape.rank:
            difference = _difference(path, spec, other_number, first, number)
            raise ValueError(
                f"{difference} Cast or reshape it, drop it with select_keys, or if it is an "
                "encoded tensor, load with decode_tensors=True."
            )
        if not isinstance(spec, tf.TensorSpec) or not spec.shape[leading_axes:].is_fully_defined():
            raise ValueError(
                f"Key {trees.join(path)!r} has no fixed shape in dataset {other_number}, and "
                "cannot be padded. Set one with tf.ensure_shape, or drop it with select_keys."
            )
    shapes = {tuple(spec.shape[leading_axes:]) for spec in holders.values()}
    widest = [max(sides) for sides in zip(*shapes, strict=True)]
    return _Target(path, first.dtype, widest, len(shapes) > 1, encoding)


def _padded(value: tf.Tensor | None, target: _Target, leading: tf.Tensor, axes: int) -> tf.Tensor:
    if value is None:
        zeros = tf.zeros(tf.concat([leading, tf.constant(target.shape, tf.int32)], 0), target.dtype)
        zeros.set_shape([None] * axes + target.shape)
        encodings.tag(zeros, [target.encoding])
        return zeros
    if not target.widths_differ:
        return value
    extra = [[0, wide - side] for wide, side in zip(target.shape, value.shape[axes:], strict=True)]
    return tf.pad(value, [[0, 0]] * axes + extra, constant_values=tf.zeros([], value.dtype))


def _presence(value: tf.Tensor | None, target: _Target, leading: tf.Tensor, axes: int) -> tf.Tensor:
    """One flag for each value if widths differ, else one for each frame."""
    shape = target.shape if target.widths_differ else []
    flags = target._replace(dtype=tf.bool, shape=shape, encoding=None)
    if value is None:
        return _padded(None, flags, leading, axes)
    ones = tf.ones_like(value, tf.bool) if target.widths_differ else tf.ones(leading, tf.bool)
    return _padded(ones, flags, leading, axes)
