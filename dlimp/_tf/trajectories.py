"""The time axis, and the keys that every loader adds along it."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dlimp._base import trees
from dlimp._base.keys import FRAME_INDEX, METADATA, RECORDED_INDEX, VALID
from dlimp._base.trees import Tree
from dlimp._tf import private
from dlimp._tf.graph import checked, warn_once_if, without_autograph

_TOO_LATE = "Call it before flatten() and to_table(), or give from_tables a window= or a goal=."


@without_autograph
def length_of(value: Any) -> tf.Tensor:
    if isinstance(value, tf.RaggedTensor):
        return value.nrows(out_type=tf.int32)
    return tf.shape(value)[0]


def length_under(trajectory: Mapping[str, Any], key: str) -> tf.Tensor:
    if key not in trajectory:
        raise ValueError(
            f"No key {key!r} among {list(trajectory)}. Name another with `key=`, or nest flat "
            "keys with unflatten_dict."
        )
    return length_of(tf.nest.flatten(trajectory[key])[0])


def rows(values: Any, steps: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda value: tf.gather(value, steps), values)


def common_length(lengths: Mapping[str, tf.Tensor], where: Any, advice: str) -> tf.Tensor:
    """The one value of `lengths`. If they differ, the error names two keys and `where`."""
    keys, stacked = list(lengths), tf.stack(list(lengths.values()))
    shortest, longest = tf.reduce_min(stacked), tf.reduce_max(stacked)
    return checked(
        longest,
        shortest == longest,
        *(where, ": key ", tf.gather(keys, tf.argmin(stacked)), " has ", shortest),
        *(" steps but key ", tf.gather(keys, tf.argmax(stacked)), " has ", longest, f". {advice}"),
    )


def shared_length(trajectory: Mapping[str, Any], caller: str) -> tf.Tensor:
    """The length of the first axis, which every leaf must have."""
    for key in ("_len", VALID):
        if key in trajectory and (tf.convert_to_tensor(trajectory[key]).shape.rank or 0) > 1:
            raise ValueError(f"{caller} takes one trajectory. Call it before batching.")
    lengths = {}
    for path, value in trees.leaves(trajectory):
        if not isinstance(value, tf.RaggedTensor) and tf.convert_to_tensor(value).shape.rank == 0:
            raise ValueError(
                f"{caller} needs a time axis, but key {trees.join(path)!r} has none. {_TOO_LATE}"
            )
        lengths[trees.join(path)] = length_of(value)
    return common_length(lengths, caller, "Cut or pad every key alike.")


def in_one_episode(length: tf.Tensor, trajectory: Mapping[str, Any], caller: str) -> tf.Tensor:
    """Returns `length` once the rows are of one episode. A batch of frames has the same shapes."""
    if "_traj_index" not in trajectory or "_len" not in trajectory:
        return length
    # Padding that the caller added has no length.
    is_real = tf.reshape(trajectory["_len"], [-1]) > 0
    episodes = tf.gather(tf.reshape(trajectory["_traj_index"], [-1]), tf.where(is_real))
    return checked(
        length,
        tf.reduce_all(episodes == episodes[:1]),
        f"{caller} takes one trajectory, but was given frames of several episodes. {_TOO_LATE}",
    )


def gaps_in(trajectory: Mapping[str, Any], length: tf.Tensor) -> tf.Tensor | None:
    """For each step but the first, whether steps are missing before it. None if nothing tells.

    The shortest stride of `_frame_index` is a step, so an evenly thinned episode has no gaps.
    """
    index = tf.convert_to_tensor(trajectory.get(FRAME_INDEX, 0))
    if index.shape.rank != 1 or not index.dtype.is_integer:
        return None
    is_real = tf.ones_like(index[:length], tf.bool)
    for key in ("_len", VALID):
        if key in trajectory and tf.convert_to_tensor(trajectory[key]).shape.rank == 1:
            flags = tf.cast(trajectory[key], tf.bool)[: tf.size(is_real)]
            is_real = is_real[: tf.size(flags)] & flags
    steps = tf.cast(index[: tf.size(is_real)], tf.int64)
    strides = tf.abs(steps[1:] - steps[:-1]) * tf.cast(is_real[1:] & is_real[:-1], tf.int64)
    return strides > tf.reduce_min(tf.where(strides > 0, strides, tf.int64.max))


def warning_of_gaps(length: tf.Tensor, trajectory: Mapping[str, Any], message: str) -> tf.Tensor:
    """Returns `length`, and warns once if steps are missing."""
    gaps = gaps_in(trajectory, length) if private.can_call_python() else None
    if gaps is None:
        return length
    return checked(length, warn_once_if(tf.reduce_any(gaps), message), "")


def with_len(trajectory: Tree) -> Tree:
    """Brings `_len`, if there is one, up to date."""
    if "_len" not in trajectory:
        return trajectory
    stale = tf.convert_to_tensor(trajectory["_len"])
    return {**trajectory, "_len": tf.zeros_like(stale) + tf.cast(length_of(stale), stale.dtype)}


def with_static_length(values: Any, length: int) -> Any:
    for value in tf.nest.flatten(values):
        if not isinstance(value, tf.RaggedTensor):
            value.set_shape(tf.TensorShape([length]).concatenate(value.shape[1:]))
    return values


def first_step(value: tf.Tensor) -> tf.Tensor:
    """`value[0]`, or zeros if the trajectory is empty."""
    return tf.reduce_sum(value[:1], 0)


def repeat_in_time(values: Any, length: tf.Tensor) -> Any:
    # Unlike tile and broadcast_to, gather takes every dtype, and ragged tensors.
    single = tf.nest.map_structure(lambda value: tf.expand_dims(value, 0), values)
    return rows(single, tf.zeros([length], tf.int32))


def stretched(value: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """`value` with `length` rows. It has that many already, or only one."""
    return tf.cond(
        tf.shape(value)[0] == length, lambda: value, lambda: repeat_in_time(value[0], length)
    )


def with_reserved_keys(
    trajectory: Tree, length: tf.Tensor, traj_index: tf.Tensor, episode_seed: tf.Tensor
) -> Tree:
    """`trajectory` may hold the recorder's numbers of the steps as `_frame_index`."""
    frames = tf.range(length)
    recorded = trajectory.get(FRAME_INDEX, trajectory.get(RECORDED_INDEX))
    return {
        **trajectory,
        "_len": tf.fill([length], length),
        "_traj_index": tf.fill([length], tf.cast(traj_index, tf.int64)),
        FRAME_INDEX: _with_recorded_gaps(frames, recorded),
        "_seed": tf.stack([tf.fill([length], episode_seed), frames], axis=1),
    }


def _with_recorded_gaps(frames: tf.Tensor, recorded: Any) -> tf.Tensor:
    """`frames`, unless the recorder's numbers rise unevenly. Then those, counted from 0."""
    if not isinstance(recorded, tf.Tensor) or not recorded.dtype.is_integer:
        return frames
    if recorded.shape.rank is not None and recorded.shape[1:].num_elements() != 1:
        return frames
    steps = tf.cast(tf.reshape(recorded, [-1]), tf.int64)
    steps, strides = steps - first_step(steps), steps[1:] - steps[:-1]
    has_gaps = tf.reduce_all(strides > 0) & tf.reduce_any(strides != strides[:1])
    is_usable = has_gaps & tf.reduce_all(steps <= tf.int32.max)
    return tf.reshape(tf.where(is_usable, tf.cast(steps, tf.int32), frames), tf.shape(frames))


def from_rlds_episode(
    episode: Mapping[str, Any], index: tf.Tensor, episode_seed: tf.Tensor
) -> Tree:
    """An episode as TFDS gives it, in the form of `from_rlds`."""
    steps = episode["steps"]
    if isinstance(steps, tf.data.Dataset):
        steps = steps.batch(tf.int32.max).get_single_element()
    length = length_of(tf.nest.flatten(steps)[0])
    metadata = {key: value for key, value in episode.items() if key != "steps"}
    trajectory = {**steps, METADATA: repeat_in_time(metadata, length)}
    return with_reserved_keys(trajectory, length, index, episode_seed)
