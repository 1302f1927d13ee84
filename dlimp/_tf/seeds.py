"""Where randomness comes from. A seed is a pair of integers, as stateless TensorFlow ops take."""

from typing import Any

import tensorflow as tf

from dlimp._media.augmentation import words_of
from dlimp._tf.graph import without_autograph

_LIMIT = 2**31 - 1


@without_autograph
def fresh() -> tf.Tensor:
    return tf.random.uniform([2], maxval=_LIMIT, dtype=tf.int32)


@without_autograph
def as_seed(seed: Any) -> tf.Tensor:
    seed = tf.convert_to_tensor(seed, dtype_hint=tf.int64)
    if not seed.dtype.is_integer or not seed.shape.is_compatible_with([2]):
        raise ValueError(
            f"seed must be a pair of integers, such as (0, 1). "
            f"Got {seed.dtype.name} of shape {seed.shape}."
        )
    return tf.cast(seed, tf.int64)


@without_autograph
def scrambled(seed: Any) -> tf.Tensor:
    """A non-negative int32 pair that is unrelated to those of neighbouring seeds."""
    return tf.raw_ops.StatelessRandomUniformInt(
        shape=[2], seed=as_seed(seed), minval=0, maxval=_LIMIT
    )


@without_autograph
def salted(seeds: tf.Tensor, salt: str) -> tf.Tensor:
    """Seeds `[..., 2]` for the use that `salt` names, whose draws no other use shares."""
    return tf.bitwise.bitwise_xor(seeds, tf.constant(words_of(salt), seeds.dtype))


def uniform(shape: Any, seed: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """The numbers of `tf.random.stateless_uniform`, from one op rather than five."""
    return tf.raw_ops.StatelessRandomUniform(shape=shape, seed=seed, dtype=dtype)


def for_episode(epoch_key: tf.Tensor, traj_index: tf.Tensor) -> tf.Tensor:
    """Column 0 of `_seed`: one int32 for this trajectory in this pass."""
    return scrambled(tf.stack([epoch_key, traj_index]))[0]


@without_autograph
def spread(seeds: tf.Tensor, values: tf.Tensor, axes: int) -> tf.Tensor:
    """A seed for each position of the first `axes` axes of `values`.

    The leading axes of `seeds` line up with the first of those, and the rest share a seed.
    """
    while seeds.shape.rank - 1 > axes:
        seeds = seeds[..., -1, :]
    while seeds.shape.rank - 1 < axes:
        seeds = seeds[..., None, :]
    if axes == 0:
        return seeds
    return tf.broadcast_to(seeds, tf.concat([tf.shape(values)[:axes], [2]], 0))
