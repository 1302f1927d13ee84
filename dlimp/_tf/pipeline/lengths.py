"""Cutting trajectories to a length, and batching them by it."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from dlimp._base.arguments import positive
from dlimp._base.keys import VALID
from dlimp._base.trees import Tree
from dlimp._tf import trajectories
from dlimp._tf.graph import checked, without_autograph
from dlimp._tf.padding import pad_tree
from dlimp.transforms import pad, unpad

_SHORTEST_BOUND = 8


def segment(
    dataset: tf.data.Dataset, length: int, stride: int | None, drop_remainder: bool
) -> tf.data.Dataset:
    length = positive("length", length)
    step = length if stride is None else positive("stride", stride)

    @without_autograph
    def segments(traj: Tree) -> tf.data.Dataset:
        traj = _without_padding(traj)
        steps = trajectories.shared_length(traj, "segment")
        # A short segment is kept only if it holds steps that no full one does.
        stop = steps - length + 1
        if not drop_remainder:
            stop = tf.minimum(tf.maximum(steps - length + step, 1), steps)

        @without_autograph
        def cut(start: tf.Tensor) -> Tree:
            indices = tf.range(start, tf.minimum(start + length, steps))
            part = trajectories.with_len(trajectories.rows(traj, indices))
            return trajectories.with_static_length(part, length) if drop_remainder else part

        return tf.data.Dataset.from_tensor_slices(tf.range(0, tf.maximum(stop, 0), step)).map(cut)

    return dataset.flat_map(segments)


def batch_by_length(
    dataset: tf.data.Dataset,
    max_frames: int,
    max_trajs: int | None,
    multiple_of: int,
    boundaries: Iterable[int] | None,
    side: str,
) -> tf.data.Dataset:
    bounds, sizes = _buckets(
        positive("max_frames", max_frames),
        positive("max_trajs", max_frames if max_trajs is None else max_trajs),
        positive("multiple_of", multiple_of),
        boundaries,
    )

    @without_autograph
    def padded_to_bound(traj: Tree) -> tuple[tf.Tensor, Tree]:
        traj = _without_padding(traj)
        steps = trajectories.shared_length(traj, "batch_by_length")
        name = ["A trajectory"]
        if "_traj_index" in traj:
            name = ["Episode ", trajectories.first_step(traj["_traj_index"])]
        steps = checked(
            steps,
            steps <= bounds[-1],
            *(*name, " has ", steps, f" steps, but a batch has room for {bounds[-1]}."),
            f" Call segment({bounds[-1]}) first.",
        )
        bucket = tf.searchsorted(bounds, [steps], out_type=tf.int64)[0]
        return bucket, pad(traj, tf.gather(bounds, bucket), side=side)

    @without_autograph
    def size_of(bucket: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.constant(sizes, tf.int64), bucket)

    @without_autograph
    def full_batch(buckets: tf.Tensor, batch: Tree) -> Tree:
        return pad_tree(batch, 0, tf.cast(size_of(buckets[0]), tf.int32) - tf.size(buckets), {})

    grouped = dataset.map(padded_to_bound, tf.data.AUTOTUNE).group_by_window(
        key_func=without_autograph(lambda bucket, _: bucket),
        reduce_func=without_autograph(lambda bucket, group: group.batch(size_of(bucket))),
        window_size_func=size_of,
    )
    return grouped.map(full_batch)


def _without_padding(traj: Any) -> Tree:
    return unpad(traj) if VALID in traj else traj


def _buckets(
    max_frames: int, max_trajs: int, multiple_of: int, boundaries: Iterable[int] | None
) -> tuple[list[int], list[int]]:
    """Each bucket's length, and its batch size."""
    longest = max_frames // multiple_of
    if boundaries is None:
        # 8, 12, 16, 24, ...: above the first, padding is under a third of a trajectory.
        steps = [_SHORTEST_BOUND * k * 2**n // 2 for n in range(32) for k in (2, 3)]
        boundaries = [*(bound for bound in steps if bound < longest), max(longest, 1)]
    bounds = sorted({positive("Each of boundaries", bound) for bound in boundaries})
    sizes = [min(max_frames // bound, max_trajs) // multiple_of * multiple_of for bound in bounds]
    if not sizes or 0 in sizes:
        raise ValueError(
            f"max_frames={max_frames} and max_trajs={max_trajs} leave no room for {multiple_of} "
            f"trajectories at the lengths {bounds}. Raise them, or lower multiple_of or boundaries."
        )
    return bounds, sizes
