import functools

import numpy as np
import pytest
from factories import assert_same, gap

import dlimp as dl
from dlimp import transforms as T
from dlimp.transforms import goal_relabeling

LENGTH = 6


def weights_of_geometric(discount):
    return lambda step, goal: discount ** (goal - step - 1)


# Each relabeler, and the weight that it gives a later row.
RELABELERS = {
    "uniform": (goal_relabeling.uniform, lambda step, goal: 1),
    "last": (
        goal_relabeling.last_state_upweighted,
        lambda step, goal: sum(min(step + d, LENGTH - 1) == goal for d in range(1, LENGTH)),
    ),
    **{
        f"geometric {discount}": (
            functools.partial(goal_relabeling.geometric, discount=discount),
            weights_of_geometric(discount),
        )
        for discount in (0, 0.6, 1)
    },
}


@pytest.mark.exhaustive_but("uniform", "last", "geometric 0.6")
@pytest.mark.parametrize("name", RELABELERS)
def test_goals_follow_the_stated_distribution(name):
    relabel, weight = RELABELERS[name]
    episodes = dl.DLataset.from_episodes([{"next_obs": {"row": np.arange(LENGTH)}}] * 100, seed=0)
    batch = next(episodes.repeat().traj_map(lambda t: relabel(t, 0.25)).batch(4000).iterator())
    goals = batch["goals"]["row"]
    assert batch["rewards"].dtype == np.int32
    assert_same(batch["rewards"], np.where(goals == np.arange(LENGTH), 0, -1))
    assert (goals[:, -1] == LENGTH - 1).all()
    for step in range(LENGTH - 1):
        later = np.array([weight(step, goal) if goal > step else 0 for goal in range(LENGTH)])
        expected = 0.75 * later / later.sum() + 0.25 * (np.arange(LENGTH) == step)
        assert gap(np.bincount(goals[:, step], minlength=LENGTH) / 4000, expected) < 0.03


@pytest.mark.exhaustive_but("0-uniform", "1-last", "1-geometric 0.6", "200000-uniform")
@pytest.mark.parametrize("name", RELABELERS)
@pytest.mark.parametrize("length", [0, 1, 200_000])
def test_any_length_after_add_next_obs(name, length):
    episodes = dl.DLataset.from_episodes([{"observations": np.arange(length)}])
    result = next(episodes.traj_map(lambda t: RELABELERS[name][0](T.add_next_obs(t), 0)).iterator())
    assert result["goals"].shape == result["rewards"].shape == (length,)
    assert (result["goals"] >= result["next_observations"]).all()


def test_keys_seeds_and_mistakes():
    traj = {"x": np.arange(50), "_seed": np.int32([[7, i] for i in range(50)])}
    relabel = functools.partial(goal_relabeling.uniform, key="x", goal_key="g", reward_key="r")
    assert_same(relabel(traj, 0.1), relabel(traj, 0.1))
    assert set(relabel(traj, 0.1)) - set(traj) == {"g", "r"}
    assert gap(relabel({"x": traj["x"]}, 0.1)["g"], relabel({"x": traj["x"]}, 0.1)["g"]) > 0
    with pytest.raises(ValueError, match="reached_proportion"):
        relabel(traj, 10)
    with pytest.raises(ValueError, match="key="):
        goal_relabeling.uniform(traj, 0.1)
