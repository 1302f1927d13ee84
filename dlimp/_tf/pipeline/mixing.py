"""Gives pipelines the keys and widths that they need to be mixed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from dlimp._base import trees
from dlimp._base.keys import PRESENT
from dlimp._base.trees import Tree
from dlimp._numeric.aligning import Target
from dlimp._tf import encodings, epochs, seeds
from dlimp._tf.graph import without_autograph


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


def aligner(targets: Sequence[Target], leading_axes: int) -> Callable[[Tree], Tree]:
    """A function that gives an element of any of the datasets the union of their keys."""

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


def _padded(value: tf.Tensor | None, target: Target, leading: tf.Tensor, axes: int) -> tf.Tensor:
    if value is None:
        zeros = tf.zeros(tf.concat([leading, tf.constant(target.shape, tf.int32)], 0), target.dtype)
        zeros.set_shape([None] * axes + target.shape)
        encodings.tag(zeros, [target.encoding])
        return zeros
    if not target.widths_differ:
        return value
    extra = [[0, wide - side] for wide, side in zip(target.shape, value.shape[axes:], strict=True)]
    return tf.pad(value, [[0, 0]] * axes + extra, constant_values=tf.zeros([], value.dtype))


def _presence(value: tf.Tensor | None, target: Target, leading: tf.Tensor, axes: int) -> tf.Tensor:
    """One flag for each value if widths differ, else one for each frame."""
    shape = target.shape if target.widths_differ else []
    flags = target._replace(dtype=tf.bool, shape=shape, encoding=None)
    if value is None:
        return _padded(None, flags, leading, axes)
    ones = tf.ones_like(value, tf.bool) if target.widths_differ else tf.ones(leading, tf.bool)
    return _padded(ones, flags, leading, axes)
