"""Regroups consecutive frames into trajectories."""

from typing import Any, NamedTuple

import tensorflow as tf

from dlimp._base.keys import VALID
from dlimp._base.trees import Tree
from dlimp._tf import trajectories
from dlimp._tf.graph import checked, without_autograph

# A run of frames that ends early was filtered or interleaved. This many such runs are remembered,
# and if one of them goes on later, it was interleaved.
_REMEMBERED_RUNS = 1024
# Frames are checked this far ahead, so that the usual mistakes raise before any wrong output.
_LOOKAHEAD = 64


class _Run(NamedTuple):
    """The run of frames in progress, and the short ones before it."""

    identity: tf.Tensor
    first_frame: tf.Tensor
    last_frame: tf.Tensor
    # The trajectory's `_len`, and how many frames that still leaves room for.
    size: tf.Tensor
    room: tf.Tensor
    # Rows of identity and first frame.
    short_runs: tf.Tensor


def unflatten(frames: tf.data.Dataset) -> tf.data.Dataset:
    spec = frames.element_spec
    needed = ["_traj_index", "_frame_index", "_len"]
    if not isinstance(spec, dict) or not all(
        key in spec and spec[key].shape == () for key in needed
    ):
        raise ValueError(f"unflatten needs single frames that still have the keys {needed}.")
    if VALID in spec:
        frames = frames.filter(without_autograph(lambda frame: frame[VALID]))

    zero = tf.constant(0, tf.int64)
    start = _Run(tf.fill([2], zero - 1), zero, zero, zero, zero, tf.zeros([0, 3], tf.int64))
    marked = frames.scan(start, _advance)
    marked = marked.window(_LOOKAHEAD).flat_map(
        without_autograph(lambda *w: tf.data.Dataset.zip(w))
    )
    # group_by_window needs a group's size in advance, so short runs are filled up with blanks.
    return marked.flat_map(_after_blanks).group_by_window(
        key_func=without_autograph(lambda size, *_: size),
        reduce_func=_as_trajectory,
        window_size_func=without_autograph(lambda size: size),
    )


@without_autograph
def _advance(run: _Run, frame: Tree) -> tuple[_Run, tuple[Any, ...]]:
    visit = frame["_seed"][0] if "_seed" in frame else 0
    identity = tf.stack([tf.cast(part, tf.int64) for part in (frame["_traj_index"], visit)])
    index, size = tf.cast(frame["_frame_index"], tf.int64), tf.cast(frame["_len"], tf.int64)
    goes_on = tf.reduce_all(identity == run.identity) & (index > run.last_frame) & (run.room > 0)

    def begin() -> _Run:
        ended = tf.concat([run.identity, [run.first_frame]], 0)[None]
        ended = ended[: tf.minimum(run.room, 1)]
        short_runs = tf.concat([run.short_runs, ended], 0)[-_REMEMBERED_RUNS:]
        # Starting again at the same frame is another pass over the episode.
        resumes = tf.reduce_all(short_runs[:, :2] == identity, 1) & (short_runs[:, 2] != index)
        first = checked(
            index,
            ~tf.reduce_any(resumes),
            *("unflatten: the frames of episode ", identity[0], " are interleaved or shuffled."),
            " Use flatten(num_parallel_calls=1), and shuffle only afterwards.",
        )
        return _Run(identity, first, index, size, size - 1, short_runs)

    following = tf.cond(goes_on, lambda: run._replace(last_frame=index, room=run.room - 1), begin)
    blanks = tf.where(goes_on, tf.zeros_like(run.room), run.room)
    return following, (blanks, run.size, following.size, frame)


@without_autograph
def _after_blanks(
    blanks: tf.Tensor, previous_size: tf.Tensor, size: tf.Tensor, frame: Tree
) -> tf.data.Dataset:
    filling = tf.data.Dataset.from_tensors((previous_size, False, frame)).repeat(blanks)
    return filling.concatenate(tf.data.Dataset.from_tensors((size, True, frame)))


@without_autograph
def _as_trajectory(size: tf.Tensor, group: tf.data.Dataset) -> tf.data.Dataset:
    real = group.filter(without_autograph(lambda _, is_real, __: is_real))
    frames = real.map(without_autograph(lambda _, __, frame: frame))
    return frames.batch(size).map(without_autograph(trajectories.with_len))
