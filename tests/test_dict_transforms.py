import jax.numpy as jnp
import numpy as np
import pytest
from factories import assert_same
from forms import examples
from hypothesis import given
from hypothesis import strategies as st

import dlimp as dl
from dlimp import transforms as T

names = st.text("abc", min_size=1, max_size=2)
nodes = st.recursive(st.integers(), lambda node: st.dictionaries(names, node, min_size=1))


@examples(15)
@given(st.dictionaries(names, nodes), st.sampled_from(["/", "."]))
def test_unflatten_inverts_flatten(tree, sep):
    flat = T.flatten_dict(tree, sep)
    assert all(isinstance(value, int) for value in flat.values())
    assert T.unflatten_dict(flat, sep) == tree


def test_collisions_raise():
    assert T.flatten_dict({"a": {"b/c": 1}}) == {"a/b/c": 1}
    with pytest.raises(ValueError, match="'a/b' collides"):
        T.flatten_dict({"a/b": 1, "a": {"b": 2}})
    for flat in ({"a": 1, "a/b/c": 2}, {"a/b": 1, "a": 2}):
        with pytest.raises(ValueError, match="collides"):
            T.unflatten_dict(flat)


@pytest.mark.parametrize("match", ["obs/*", ["a/b", "none"], lambda path, value: value == 1])
def test_selective_tree_map(match):
    tree = {"obs": {"a/b": 1}, "action": 2, "empty": {}}
    assert T.selective_tree_map(tree, match, lambda v: -v) == tree | {"obs": {"a/b": -1}}
    assert tree["obs"] == {"a/b": 1}


@pytest.mark.parametrize("length", [0, 1, 4])
@pytest.mark.parametrize("pad", [False, True])
def test_add_next_obs(length, pad):
    x = np.arange(length, dtype=np.int32)
    kept = length if pad else max(length - 1, 0)
    following = np.append(x[1:], x[-1:])[:kept]
    episodes = dl.DLataset.from_episodes([{"observations": {"x": x}}])
    given = {"observations": {"x": jnp.asarray(x)}, "_len": np.full(length, length)}
    for result in (
        next(episodes.traj_map(lambda t: T.add_next_obs(t, pad)).iterator()),
        T.add_next_obs(given, pad),
    ):
        assert_same(result["next_observations"], {"x": following})
        assert_same(result["_len"], np.full(kept, kept))
        assert {len(value) for value in T.flatten_dict(result).values()} == {kept}
    assert set(given) == {"observations", "_len"}


def test_add_next_obs_with_other_keys():
    assert_same(T.add_next_obs({"o": np.arange(2)}, key="o", next_key="n")["n"], np.array([1, 1]))
    with pytest.raises(ValueError, match=r"No key 'observations' among \['o'\]"):
        T.add_next_obs({"o": np.arange(2)})
