"""Padding of trajectories to a length, and its removal."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dlimp._base import selection, trees
from dlimp._base.keys import VALID
from dlimp._tf import trajectories
from dlimp._tf.graph import checked, without_autograph
from dlimp._tf.padding import pad_tree
from dlimp._tf.trajectories import first_step


@without_autograph
def pad(
    traj: Mapping[str, Any], length: Any, *, side: str = "right", value: Any = 0
) -> dict[str, Any]:
    """Pads every key to `length` steps, and adds `_valid`, which is true for the real ones.

    `value` is a constant or `{glob: constant}`. Strings take `""` for a number. `_len` and
    `_traj_index` keep their values throughout.
    """
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right'. Got {side!r}.")
    steps = trajectories.shared_length(traj, "pad")
    missing = tf.cast(length, tf.int32) - steps
    missing = checked(
        missing,
        missing >= 0,
        *("A trajectory of ", steps, " steps cannot be padded to ", length),
        ". Cut it first with segment().",
    )
    marked = {VALID: tf.ones([steps], tf.bool), **traj}
    before, after = (missing, 0) if side == "left" else (0, missing)
    fills = selection.one_or_per_leaf(traj, value, "pad's value")
    if "_len" in traj:
        fills["_len",] = first_step(traj["_len"])
    if "_traj_index" in traj:
        # An empty trajectory has no index to repeat, and gets -1.
        fills["_traj_index",] = first_step(traj["_traj_index"] + 1) - 1
    padded = pad_tree(marked, before, after, fills)
    static_length = tf.get_static_value(length)
    if static_length is not None:
        trajectories.with_static_length(padded, int(static_length))
    return padded


@without_autograph
def unpad(traj: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps the steps for which `_valid` is true, and drops that key."""
    valid = tf.convert_to_tensor(traj[VALID]) if VALID in traj else None
    if valid is None or valid.shape.rank != 1:
        raise ValueError(
            "unpad takes one trajectory with `_valid` of shape [T], as pad adds it. Call unbatch() "
            f"on a batch first. The keys are {trees.names(traj)}."
        )
    rest = {key: values for key, values in traj.items() if key != VALID}
    return trajectories.with_len(trajectories.rows(rest, tf.where(valid)[:, 0]))
