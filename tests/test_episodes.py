import numpy as np
import pytest
from factories import assert_same, firsts

import dlimp as dl

from_episodes = dl.DLataset.from_episodes


def episode(length):
    return {
        "obs": {"x": np.arange(length * 2.0).reshape(length, 2)},
        "task": "größe",
        "success": True,
        "traj_metadata": {"matrix": np.eye(3) * length},
    }


def test_values_and_episode_fields():
    dataset = from_episodes(episode(length) for length in (3, 0, 1))
    assert len(dataset) == 3
    for index, (length, read) in enumerate(zip((3, 0, 1), dataset.iterator(), strict=True)):
        assert_same(read["obs"], episode(length)["obs"])
        assert read["task"].tolist() == ["größe".encode()] * length
        assert read["success"].tolist() == [True] * length
        assert read["traj_metadata"]["matrix"].tolist() == [(np.eye(3) * length).tolist()] * length
        assert read["_traj_index"].tolist() == [index] * length


def test_round_trip_and_seeds():
    first = list(from_episodes([episode(3), episode(2)], seed=0).iterator())
    again = from_episodes(first, seed=0)
    assert_same(list(again.iterator()), first)
    assert len({seed for seed, _ in firsts(again.repeat(3), "_seed")}) == 6


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"a": np.zeros(2), "b": np.zeros(1)}, "Episode 1: Key 'b' has 1 steps, but key 'a' has 2"),
        ({"a": np.zeros(2)}, "'b' is missing in episode 1"),
        ({"a": np.zeros(2), "b": np.zeros(2), "c": 1}, "'c' is int64 .. in episode 1"),
        ({"a": np.zeros(2), "b": np.zeros((2, 3))}, r"'b' is float64 \[3\] in episode 1"),
        ({"a": np.zeros(2), "b": [[1], [2, 3]]}, "Episode 1: Key 'b'"),
    ],
)
def test_drift_is_named(second, message):
    with pytest.raises(ValueError, match=message):
        from_episodes([{"a": np.zeros(2), "b": np.zeros(2)}, second])
