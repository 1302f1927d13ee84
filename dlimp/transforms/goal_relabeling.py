"""Hindsight goals for `traj_map`.

Each relabeler adds `goals`, rows of the next observations, and int32 `rewards`. With probability
`reached_proportion`, and always at the last step, a step's goal is its own row and its reward is 0.
Otherwise the goal is a later row and the reward is -1.

`key` names the next observations: by default `next_obs`, or `next_observations` if that is absent.
`goal_key` and `reward_key` name the results.
"""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from dlimp._base import trees
from dlimp._tf import seeds, trajectories
from dlimp._tf.graph import without_autograph

__all__ = ["geometric", "last_state_upweighted", "uniform"]

# From a quantile on [0, 1) and the number of later rows, for each step, to a distance in rows.
_Distances = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def uniform(
    traj: Mapping[str, Any],
    reached_proportion: float,
    *,
    key: str | None = None,
    goal_key: str = "goals",
    reward_key: str = "rewards",
) -> dict[str, Any]:
    """Every later row is equally likely."""
    return _relabel(traj, reached_proportion, _uniform_distances, key, goal_key, reward_key)


def last_state_upweighted(
    traj: Mapping[str, Any],
    reached_proportion: float,
    *,
    key: str | None = None,
    goal_key: str = "goals",
    reward_key: str = "rewards",
) -> dict[str, Any]:
    """The distance is uniform in [1, T), and a goal past the end is the last row."""

    def distances(quantiles: tf.Tensor, remaining: tf.Tensor) -> tf.Tensor:
        return _uniform_distances(quantiles, remaining[:1])

    return _relabel(traj, reached_proportion, distances, key, goal_key, reward_key)


def geometric(
    traj: Mapping[str, Any],
    reached_proportion: float,
    discount: float,
    *,
    key: str | None = None,
    goal_key: str = "goals",
    reward_key: str = "rewards",
) -> dict[str, Any]:
    """Later rows are weighted by `discount ** distance`."""
    _require_proportion("discount", discount)

    def distances(quantiles: tf.Tensor, remaining: tf.Tensor) -> tf.Tensor:
        # The inverse CDF of a truncated geometric distribution, so no [T, T] table is needed. The
        # clipping keeps it finite, and gives the right limits at 0 and 1.
        rate = tf.math.log(tf.clip_by_value(_as_float64(discount), 1e-300, 1 - 1e-15))
        return 1 + tf.floor(tf.math.log1p(quantiles * tf.math.expm1(remaining * rate)) / rate)

    return _relabel(traj, reached_proportion, distances, key, goal_key, reward_key)


def _as_float64(value: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)


def _uniform_distances(quantiles: tf.Tensor, limit: tf.Tensor) -> tf.Tensor:
    return 1 + tf.floor(quantiles * limit)


@without_autograph
def _relabel(
    traj: Mapping[str, Any],
    reached_proportion: float,
    distances: _Distances,
    key: str | None,
    goal_key: str,
    reward_key: str,
) -> dict[str, Any]:
    _require_proportion("reached_proportion", reached_proportion)
    key = key or ("next_obs" if "next_obs" in traj else "next_observations")
    length = trajectories.in_one_episode(trajectories.length_under(traj, key), traj, "Relabeling")
    seed = trajectories.first_step(traj["_seed"]) if "_seed" in traj else seeds.fresh()
    draws = seeds.uniform([2, length], seeds.salted(seed, f"relabel {goal_key}"), tf.float64)

    steps = tf.range(length)
    remaining = length - 1 - steps
    ahead = tf.cast(distances(draws[0], tf.cast(remaining, tf.float64)), tf.int32)
    reached = (draws[1] < _as_float64(reached_proportion)) | (remaining == 0)
    goal_steps = tf.where(reached, steps, steps + tf.minimum(ahead, remaining))
    goals = trajectories.rows(traj[key], goal_steps)
    return trees.copy({**traj, goal_key: goals, reward_key: tf.where(reached, 0, -1)})


@without_autograph
def _require_proportion(name: str, value: float) -> None:
    if not tf.is_symbolic_tensor(value) and not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1. Got {value}.")
