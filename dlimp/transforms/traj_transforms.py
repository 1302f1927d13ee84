"""Transforms for `traj_map`."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dlimp._base import trees
from dlimp._tf import trajectories
from dlimp._tf.graph import without_autograph

__all__ = ["add_next_obs"]

# Only a warning, since clients of the earlier dlimp call it after they have dropped idle steps.
_GAP_WARNING = (
    "add_next_obs spans a gap in `_frame_index`, and so joins steps that were not neighbours. Call "
    "it before dropping frames, or use a window, which masks them. If closing gaps is what you "
    "want, renumber `_frame_index`."
)


@without_autograph
def add_next_obs(
    traj: Mapping[str, Any],
    pad: bool = True,
    *,
    key: str = "observations",
    next_key: str = "next_observations",
) -> dict[str, Any]:
    """Adds `next_key`: what `key` holds one step later.

    With `pad` the last step repeats its own observation. Without, it is dropped from every key.
    """
    length = trajectories.in_one_episode(trajectories.length_under(traj, key), traj, "add_next_obs")
    length = trajectories.warning_of_gaps(length, traj, _GAP_WARNING)
    if pad:
        following = tf.minimum(tf.range(length) + 1, length - 1)
        return trees.copy({**traj, next_key: trajectories.rows(traj[key], following)})
    trajectories.shared_length(traj, "add_next_obs")
    shortened = trees.map_leaves(traj, lambda _, value: value[:-1])
    # A graph keeps the warning only if the length is used. Arrays may refuse a tensor as a bound.
    stop = None if tf.executing_eagerly() else length
    shortened[next_key] = tf.nest.map_structure(lambda value: value[1:stop], traj[key])
    return trajectories.with_len(shortened)
