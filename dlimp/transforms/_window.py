"""Observation history, action chunks and shifted targets, as offsets in time."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dlimp._base import trees, windows
from dlimp._base.keys import MASK, VALID
from dlimp._tf import encodings, trajectories
from dlimp._tf.graph import checked, without_autograph
from dlimp._tf.padding import as_tensor, filler
from dlimp.transforms import _matching


@without_autograph
def window(
    traj: Mapping[str, Any], offsets: Mapping[str, Any], *, fill: Any = "edge"
) -> dict[str, Any]:
    """Replaces the value at step `t` by those at `t + offset`, on a new second axis.

    Adds `traj["_mask"][path]`, bool `[T, len(offsets)]`, which is false outside the episode, and
    beyond a gap in `_frame_index`.

    Args:
        traj: A trajectory.
        offsets: `{glob: offsets}`. A single integer shifts a key without adding an axis.
        fill: What lies outside the episode: `"edge"` for the nearest step, a constant, or a list of
            these for the last axis. `{glob: fill}` sets it per key. Strings take `""` for a number.
    """
    length = trajectories.shared_length(traj, "window")
    length = trajectories.in_one_episode(length, traj, "window")
    chosen, windowed = windows.read_offsets(traj, offsets), {}
    firsts, lasts = _stretches(traj, length)
    values, masks = dict(trees.leaves(traj)), dict(traj.get(MASK, {}))
    fills = windows.read_fills(traj, fill, chosen)
    for path, shifts in chosen.items():
        key, value = trees.join(path), as_tensor(values[path])
        column = [-1] + [1] * shifts.ndim
        now, first, last = (tf.reshape(one, column) for one in (tf.range(length), firsts, lasts))
        wanted = now + shifts
        inside = (wanted >= first) & (wanted <= last) & (now >= first) & (now <= last)
        steps = tf.maximum(tf.minimum(wanted, last), first)
        windowed[path] = _filled(tf.gather(value, steps), inside, fills[path], key)
        earlier = tf.gather(masks[key], steps) if key in masks else None
        masks[key] = windows.masked(earlier, inside)
        encodings.tag(masks[key], [windows.described(shifts) if earlier is None else None])
    return {**_matching.replaced(traj, windowed), MASK: masks}


def _filled(nearest: Any, inside: tf.Tensor, fill: Any, key: str) -> Any:
    def constants(fills: list[Any]) -> tf.Tensor:
        return tf.stack([filler(one, nearest.dtype, key) for one in fills])

    return windows.filled(nearest, inside, fill, key, tf.where, constants)


def _stretches(traj: Mapping[str, Any], length: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """For each step, the first and the last of the real steps that it reaches without a gap."""
    first, last = _real_steps(traj, length)
    gaps = trajectories.gaps_in(traj, length)
    if gaps is None:
        return tf.fill([length], first), tf.fill([length], last)
    starts = tf.cast(tf.where(gaps)[:, 0], tf.int32) + 1
    stretch = tf.cumsum(tf.cast(tf.concat([[False], gaps], 0), tf.int32))[:length]
    firsts, lasts = tf.concat([[first], starts], 0), tf.concat([starts - 1, [last]], 0)
    return tf.gather(firsts, stretch), tf.gather(lasts, stretch)


def _real_steps(traj: Mapping[str, Any], length: tf.Tensor) -> tuple[Any, Any]:
    if VALID not in traj:
        return 0, length - 1
    valid = tf.cast(traj[VALID], tf.int32)
    first = tf.argmax(tf.concat([valid, [0]], 0), output_type=tf.int32)
    stop = first + tf.reduce_sum(valid)
    message = "window needs `_valid` to have no gaps. Call unpad first."
    return first, checked(stop - 1, tf.reduce_all(valid[first:stop] == 1), message)
