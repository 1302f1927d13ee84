"""Keeps a random share of a dataset's elements."""

import operator
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dlimp._tf import lineage, seeds
from dlimp._tf.graph import without_autograph
from dlimp._tf.trajectories import first_step


def subsample(
    dataset: tf.data.Dataset, fraction: float, seed: int | None, earlier: int
) -> tf.data.Dataset:
    if not 0 <= fraction <= 1:
        raise ValueError(f"fraction must be from 0 to 1. Got {fraction}.")
    keys = dataset.element_spec if isinstance(dataset.element_spec, Mapping) else {}
    # Counting the `earlier` subsamples of a pipeline keeps this one from repeating their draws.
    salt = f"subsample {earlier} {seed if seed is None else operator.index(seed)}"

    @without_autograph
    def is_kept(position: tf.Tensor, element: Any) -> tf.Tensor:
        if seed is None and "_seed" in keys:
            pair = first_step(tf.reshape(element["_seed"], [-1, 2]))
        elif seed is None:
            pair = seeds.fresh()
        elif "_traj_index" in keys and "_frame_index" in keys:
            parts = [tf.cast(element[key], tf.int64) for key in ("_traj_index", "_frame_index")]
            pair = tf.stack([first_step(tf.reshape(part, [-1])) for part in parts])
        else:
            pair = tf.stack([position, 0])
        return seeds.uniform([], seeds.salted(pair, salt), tf.float64) < fraction

    kept = lineage.with_constant(dataset.enumerate().filter(is_kept), f"{salt} {fraction}")
    return kept.map(without_autograph(lambda _, element: element))
