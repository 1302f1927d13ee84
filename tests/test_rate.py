"""`rate=` and `interpolate=`."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from scipy.spatial.transform import Rotation, Slerp
from test_loader import assert_equal
from test_weights import table_of

import dlimp as dl
from dlimp import transforms as T


def timed(fps, lengths, **columns):
    table = table_of(lengths, **columns)
    table.fps = fps
    return table


def everything(tables, **options):
    return next(iter(dl.Loader(tables, 999, shuffle=False, epochs=1, workers=0, **options)))


@hypothesis.given(
    st.sampled_from([10, 20, 30, 30000 / 1001, 50]),
    st.sampled_from([5, 15, 20, 30, 30000 / 1001]),
    st.lists(st.integers(-9, 9), min_size=1, max_size=5),
)
def test_windows_span_one_time(fps, rate, offsets):
    x = np.random.default_rng(0).normal(size=19)
    table, read = timed(fps, [12, 7], x=x), {"rate": rate, "window": {"row": offsets, "x": offsets}}
    batch = everything(table, interpolate="x", **read)
    first, last = np.repeat([[0, 11], [12, 18]], [12, 7], 0).T[..., None]
    exact = np.round(np.arange(19)[:, None] + np.multiply(offsets, fps / rate), 9)
    assert (abs(batch["row"] - exact.clip(first, last)) <= 0.5).all()
    assert (batch["_mask"]["row"] == ((exact > first - 0.5) & (exact <= last + 0.5))).all()
    assert (batch["_mask"]["x"] == ((exact >= first) & (exact <= last))).all()
    np.testing.assert_allclose(
        batch["x"], np.interp(exact.clip(first, last), range(19), x), atol=1e-7
    )


def test_rates_are_known_given_or_asked_for(tmp_path):
    slow, fast, unknown = timed(10, [8]), timed(20, [8]), table_of([8])
    read = {"window": {"row": range(3)}}
    with pytest.warns(UserWarning, match=r"\[10, 20\] steps a second.*rate=10"):
        everything([slow, fast], **read)
    with pytest.raises(ValueError, match=r"table 1 .*`table.fps = 10`"):
        everything([slow, unknown], rate=10, **read)
    for options in ({"interpolate": "row"}, {"interpolate": "row", "rate": 5}, {"rate": 0}):
        with pytest.raises(ValueError, match=r"interpolate|positive"):
            everything(slow, **read, **options)
    halved = fast.map(lambda e: {key: value[::2] for key, value in e.items()})
    renumbered = halved.map(lambda e: {**e, "_frame_index": np.arange(4)}).save(tmp_path)
    assert (halved.fps, renumbered.fps) == (10, 10)
    assert fast.map(lambda e: {"row": e["row"][::2]}).fps is None
    rows = everything([fast, halved], rate=10, weights=[1, 1], **read)["row"]
    assert rows[:2].tolist() == [[0, 2, 4]] * 2


def test_no_value_is_interpolated_across_a_gap():
    table = timed(10, [6], x=np.arange(6.0)).map(
        lambda e: {k: v[[0, 1, 4, 5]] for k, v in e.items()}
    )
    batch = everything(table, rate=20, interpolate="x", window={"x": [-1, 1]}, fill=-9)
    assert batch["x"].tolist() == [[-9, 0.5], [0.5, -9], [-9, 4.5], [4.5, -9]]


@pytest.mark.parametrize("form", ["quat_wxyz", "rotvec", "euler_xyz", "rot6d", "matrix"])
def test_a_recipes_rotations_take_the_shortest_arc(form, tmp_path):
    turns = Rotation.random(9, random_state=0)
    stored = T.convert_rotation(
        turns.as_quat() * np.resize([1, -1], (9, 1)), "quat_xyzw", form
    ).reshape(9, -1)
    poses = np.c_[np.arange(27).reshape(9, 3), stored]
    table = timed(10, [9], action=poses, state=poses)
    read = {"rate": 25, "interpolate": "action", "window": {"action": range(4)}, "shuffle": False}
    relative = {"to": {"action": "state"}, "poses": {0: form}}
    recipe = dl.Recipe(relative=relative, normalize={})
    recipe.with_statistics(dl.Loader(table, 1, **read), "action", progress=False).save(
        tmp_path / "r"
    )
    recipe = dl.Recipe.load(tmp_path / "r")
    batches = list(dl.Loader(table, 9, recipe=recipe, epochs=1, **read))
    chunk = recipe.action(batches[0]["action"][2], {"state": poses[2]})
    found = T.convert_rotation(
        chunk[:, 3:].reshape(4, 3, 3) if form == "matrix" else chunk[:, 3:], form, "quat_xyzw"
    )
    times = 2 + np.arange(4) * 0.4
    assert (
        Rotation.from_quat(found).inv() * Slerp(range(9), turns)(times)
    ).magnitude().max() < 1e-6
    np.testing.assert_allclose(chunk[:, 0], 3 * times)
    real = batches[0]["action"][batches[0]["_mask"]["action"]]
    assert recipe.rate == 25 and abs(real.mean(0)).max() < 1e-6
    if form == "rotvec":
        frames = dl.DLataset.from_tables(table, epochs=1, seed=0, **read)
        expected = dl.Loader(table, 9, recipe=recipe, epochs=1, seed=0, **read)
        assert_equal(frames.frame_map(recipe.train).batch(9).iterator(), expected)
        with pytest.raises(ValueError, match="before the recipe could name them"):
            frames.frame_map(lambda frame: recipe.train(frame))
        with pytest.raises(ValueError, match="rate=25, but these have rate=10"):
            dl.Loader(table, 1, recipe=recipe, window=read["window"])
