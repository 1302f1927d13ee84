"""Observation history, action chunks and shifted targets, as offsets in time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._core import selection, trajectories, trees
from dlimp._core.graph import checked, without_autograph
from dlimp._core.padding import as_tensor, filler
from dlimp._core.trajectories import MASK, VALID
from dlimp.transforms import _matching


@without_autograph
def window(
    traj: Mapping[str, Any], offsets: Mapping[str, Any], *, fill: Any = "edge"
) -> dict[str, Any]:
    """Replaces the value at step `t` by those at `t + offset`, on a new second axis.

    Adds `traj["_mask"][path]`, bool `[T, len(offsets)]`, which is false outside the episode.

    Args:
        traj: A trajectory.
        offsets: `{glob: offsets}`. A single integer shifts a key without adding an axis.
        fill: What lies outside the episode: `"edge"` for the nearest step, a constant, or a list of
            these for the last axis. `{glob: fill}` sets it per key. Strings take `""` for a number.
    """
    length = trajectories.shared_length(traj, "window")
    first, last = _real_steps(traj, length)
    values, masks = dict(trees.leaves(traj)), dict(traj.get(MASK, {}))
    fills = selection.one_or_per_leaf(traj, fill, "window's fill")
    chosen, windowed = selection.per_leaf(traj, offsets, "window"), {}
    for glob in fill if isinstance(fill, Mapping) else ():
        if chosen.keys().isdisjoint(selection.matching(traj, glob, "window's fill")):
            raise ValueError(f"window has a fill for {glob!r}, but no offsets for it.")
    for path, shifts in chosen.items():
        key, value = trees.join(path), as_tensor(values[path])
        shifts = _read_offsets(shifts, key)
        now = tf.reshape(tf.range(length), [-1] + [1] * shifts.ndim)
        wanted = now + shifts
        inside = (wanted >= first) & (wanted <= last) & (now >= first) & (now <= last)
        steps = tf.maximum(tf.minimum(wanted, last), first)
        windowed[path] = _filled(tf.gather(value, steps), inside, fills.get(path, "edge"), key)
        if key in masks:
            earlier = tf.gather(masks[key], steps)
            inside = earlier & _broadcastable(inside, earlier)
        masks[key] = inside
    return {**_matching.replaced(traj, windowed), MASK: masks}


def _real_steps(traj: Mapping[str, Any], length: tf.Tensor) -> tuple[Any, Any]:
    if VALID not in traj:
        return 0, length - 1
    valid = tf.cast(traj[VALID], tf.int32)
    first = tf.argmax(tf.concat([valid, [0]], 0), output_type=tf.int32)
    stop = first + tf.reduce_sum(valid)
    message = "window needs `_valid` to have no gaps. Call unpad first."
    return first, checked(stop - 1, tf.reduce_all(valid[first:stop] == 1), message)


def _read_offsets(offsets: Any, key: str) -> np.ndarray:
    array = np.asarray(offsets)
    if array.ndim > 1 or array.size == 0 or array.dtype.kind not in "iu":
        raise ValueError(f"The offsets of {key!r} must be one or more integers. Got {offsets!r}.")
    # Any offset this far is outside every episode, and adding a step to it cannot overflow.
    return np.clip(array.astype(np.int64), -(2**30), 2**30).astype(np.int32)


def _filled(nearest: Any, inside: tf.Tensor, fill: Any, key: str) -> Any:
    fills = list(fill) if isinstance(fill, list | tuple | np.ndarray) else [fill]
    repeats = [isinstance(one, str) and one == "edge" for one in fills]
    if all(repeats):
        return nearest
    if isinstance(nearest, tf.RaggedTensor):
        raise ValueError(f"Key {key!r} is ragged, and takes only fill='edge'.")
    constants = [
        filler(0 if edge else one, nearest.dtype, key)
        for one, edge in zip(fills, repeats, strict=True)
    ]
    inside = _broadcastable(inside, nearest)
    if len(fills) == 1:
        return tf.where(inside, nearest, constants[0])
    if inside.shape[-1] != 1 or nearest.shape[-1] not in (None, len(fills)):
        raise ValueError(f"Key {key!r} has {len(fills)} fills, but windows of {nearest.shape[1:]}.")
    return tf.where(inside | repeats, nearest, tf.stack(constants))


def _broadcastable(mask: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return mask[(..., *[None] * (values.shape.rank - mask.shape.rank))]
