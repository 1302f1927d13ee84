import numpy as np
import pytest
import tensorflow as tf
from factories import assert_same, counting
from forms import examples
from hypothesis import given
from hypothesis import strategies as st

import dlimp as dl
from dlimp import transforms as T


def numpy_window(values, offsets, fill):
    wanted = np.arange(len(values))[:, None] + offsets
    inside = (wanted >= 0) & (wanted < len(values))
    result = values[np.clip(wanted, 0, len(values) - 1)]
    if fill != "edge":
        result[~inside] = b"" if values.dtype == object else fill
    return result, inside


@examples(8, 12)
@given(
    length=st.integers(0, 6),
    offsets=st.lists(st.integers(-8, 8), min_size=1, max_size=4),
    fill=st.sampled_from(["edge", 0, -1.5]),
)
def test_equals_numpy(length, offsets, fill):
    names = np.array([b"%d" % i for i in range(length)], object)
    x = np.arange(length * 2.0).reshape(length, 2) + 1
    episode = {"obs": {"x": x, "name": tf.constant(names, tf.string)}, "other": x}
    dataset = dl.DLataset.from_episodes([episode])
    dataset = dataset.traj_map(lambda t: T.window(t, {"obs": offsets}, fill=fill))
    assert dataset.element_spec["obs"]["x"].shape.as_list() == [None, len(offsets), 2]
    for result in (next(dataset.iterator()), T.window(episode, {"obs/*": offsets}, fill=fill)):
        assert_same(result["other"], x)
        for key, values in {"x": x, "name": names}.items():
            pair = result["obs"][key], result["_mask"][f"obs/{key}"]
            assert_same(pair, numpy_window(values, offsets, fill))


def test_fills_per_key_and_per_dimension():
    action = np.array([[1, 1], [2, 2]])
    traj = {"relative": action, "absolute": action, "mixed": action}
    result = T.window(traj, {"*": range(2)}, fill={"relative": 0, "mixed": [0, "edge"]})
    last = {key: result[key][-1, -1].numpy().tolist() for key in traj}
    assert last == {"relative": [0, 0], "absolute": [2, 2], "mixed": [0, 2]}


def test_shifts_and_wildcards_leave_reserved_keys_alone():
    result = next(counting(3).traj_map(lambda t: T.window(t, {"*": 1})).iterator())
    assert_same(result["x"], np.array([1, 2, 2]))
    assert_same(result["_mask"], {"x": np.array([True, True, False])})
    assert_same(result["_frame_index"], np.arange(3))


def test_a_history_of_chunks():
    result = T.window(T.window({"x": np.arange(3)}, {"x": [0, 1]}), {"x": [-1, 0]})
    assert result["x"][2].numpy().tolist() == [[1, 2], [2, 2]]
    assert result["_mask"]["x"][0].numpy().tolist() == [[False, False], [True, True]]
    assert result["_mask"]["x"][2].numpy().tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [0, 3])
def test_padding_is_outside_the_episode(side, length):
    traj, offsets = {"x": np.arange(length) + 1}, {"x": [-1, 0, 1]}
    padded = T.window(T.pad(traj, 5, side=side), offsets)
    assert_same(T.unpad(padded), T.window(traj, offsets))
    assert not padded["_mask"]["x"][~padded["_valid"]].numpy().any()


def test_windowed_images_decode(builder):
    frames = dl.DLataset.from_rlds(builder).traj_map(
        lambda t: T.window(t, {"observation": [-1, 0]}, fill=0)
    )
    decoded = frames.flatten().frame_map(lambda f: T.decode_images(f, "depth"))
    depth = next(decoded.iterator())["observation"]["depth"]
    assert depth.dtype == np.uint16 and not depth[0].any() and depth[1].any()


@pytest.mark.parametrize(
    ("offsets", "fill", "message"),
    [
        ({"y": [0]}, "edge", r"'y' matches nothing.*\['x'\]"),
        ({"x": []}, "edge", "one or more integers"),
        ({"x": [0.5]}, "edge", "one or more integers"),
        ({"x": [0]}, "zero", "cannot be filled with 'zero'"),
        ({"x": [0]}, {"y": 0}, "'y' matches nothing"),
        ({"x": [0]}, [0, 0, "edge"], "3 fills"),
    ],
)
def test_mistakes_raise(offsets, fill, message):
    with pytest.raises(ValueError, match=message):
        T.window({"x": np.zeros((3, 2))}, offsets, fill=fill)


def test_what_would_be_windowed_wrongly_raises():
    with pytest.raises(ValueError, match="before batching"):
        counting(3, 3).batch(2).traj_map(lambda t: T.window(t, {"x": [0]}))
    with pytest.raises(ValueError, match="no gaps"):
        T.window({"x": np.arange(3), "_valid": np.array([True, False, True])}, {"x": [0]})
    with pytest.raises(ValueError, match="no offsets"):
        T.window({"x": np.arange(3), "y": np.arange(3)}, {"x": [0]}, fill={"y": 0})
    with pytest.raises(ValueError, match="cannot be filled with nan"):
        T.window({"x": np.arange(3)}, {"x": [0]}, fill=np.nan)


@pytest.mark.parametrize(
    "transform",
    [
        lambda t: T.window(t, {"x": [0, 1]}),
        lambda t: T.add_next_obs(t, key="x"),
        lambda t: T.add_next_obs(t, pad=False, key="x"),
        lambda t: T.goal_relabeling.uniform(t, 0.5, key="x"),
    ],
)
def test_a_batch_of_frames_is_no_trajectory(transform):
    batches = counting(3, 3).flatten().batch(6)
    with pytest.raises(tf.errors.InvalidArgumentError, match="several episodes"):
        next(batches.map(transform).iterator())
    with pytest.raises(ValueError, match="several episodes"):
        transform(next(batches.iterator()))
    with_zeros = counting(2, 3, 4).padded_batch(3).unbatch()
    assert len(list(with_zeros.map(transform).iterator())) == 3


def kept(is_kept):
    frames = counting(10, 4).flatten(num_parallel_calls=1)
    return frames.filter(lambda frame: is_kept(frame["_frame_index"])).unflatten()


WINDOWS = {
    "table": lambda episodes, offsets: dl.DLataset.from_tables(
        episodes.to_table(), shuffle=False, epochs=1, window={"x": offsets}
    ).iterator(),
    "stream": lambda episodes, offsets: (
        episodes.traj_map(lambda t: T.window(T.pad(t, 12), {"x": offsets}))
        .flatten(num_parallel_calls=1)
        .iterator()
    ),
    "eager": lambda episodes, offsets: (
        {"x": row} for t in episodes.iterator() for row in T.window(t, {"x": offsets})["x"].numpy()
    ),
}


@pytest.mark.exhaustive_but("eager")
@pytest.mark.parametrize("way", WINDOWS)
def test_a_window_ends_at_a_gap_but_not_at_an_even_stride(way):
    def windows(episodes):
        return [frame["x"].tolist() for frame in WINDOWS[way](episodes, range(3))]

    assert windows(kept(lambda step: step % 3 == 1))[0] == [1, 4, 7]
    assert windows(kept(lambda step: (step < 3) | (step > 7)))[1] == [1, 2, 2]


def test_the_next_observation_over_a_gap_warns_and_resumes():
    gapped = counting(10).traj_map(lambda t: {k: tf.gather(v, [0, 1, 5]) for k, v in t.items()})
    iterator = gapped.traj_map(lambda t: T.add_next_obs(t, False, key="x")).iterator(prefetch=0)
    with pytest.warns(UserWarning, match="add_next_obs spans a gap"):
        assert next(iterator)["next_observations"].tolist() == [1, 5]
    assert iterator.state_dict()["step"] == 1


def test_the_gap_check_does_not_stand_in_the_way():
    traj = next(iter(counting(4)))
    following = lambda t: T.add_next_obs(t, key="x")["next_observations"]  # noqa: E731
    stacked = tf.nest.map_structure(lambda value: value[None], traj)
    for found in (
        tf.function(following, jit_compile=True)(traj),
        tf.vectorized_map(following, stacked)[0],
        following(traj | {"_frame_index": traj["_frame_index"][:-1]}),
    ):
        assert found.numpy().tolist() == [1, 2, 3, 3]
