"""Frames in batches through a model, and back into trajectories."""

import numpy as np
import pytest
import tensorflow as tf
from factories import assert_same, counting, xs
from forms import examples
from hypothesis import given
from hypothesis import strategies as st

import dlimp as dl
from dlimp import transforms as T


def label(batch):
    return {
        **batch,
        "y": batch["x"] * 2,
        "size": tf.zeros_like(batch["x"]) + tf.size(batch["x"], tf.int64),
    }


@examples(3, 15)
@given(st.lists(st.integers(0, 7), min_size=1, max_size=5), st.integers(1, 4))
def test_batches_before_and_after_flatten(lengths, size):
    def sizes(count):
        return [min(size, count - step // size * size) for step in range(count)]

    expected = [t | {"y": t["x"] * 2} for t in counting(*lengths).iterator()]
    before = list(counting(*lengths).frame_map(label, batch_size=size).iterator())
    assert [t.pop("size").tolist() for t in before] == [sizes(length) for length in lengths]
    assert_same(before, expected)

    frames = counting(*lengths).flatten(num_parallel_calls=1).frame_map(label, batch_size=size)
    after = list(frames.unflatten().iterator())
    assert [n for t in after for n in t.pop("size")] == sizes(sum(lengths))
    assert_same(after, [t for t in expected if len(t["x"])])


@pytest.mark.exhaustive_but("True")
@pytest.mark.parametrize("flatten", [False, True])
def test_a_numpy_model_on_images(builder, flatten):
    def model(batch):
        images = T.decode_images(batch)["observation"]["image"]
        means = tf.numpy_function(lambda x: x.mean((1, 2, 3)), [images], tf.float64)
        return {**batch, "mean": tf.ensure_shape(means, [None])}

    dataset = dl.DLataset.from_rlds(builder, "val")
    dataset = (dataset.flatten() if flatten else dataset).frame_map(model, batch_size=3)
    decoded = dataset.frame_map(lambda frame: T.decode_images(frame, ["image", "depth"]))
    for x in decoded.iterator():
        np.testing.assert_allclose(x["mean"], x["observation"]["image"].mean((-1, -2, -3)))
        assert x["observation"]["depth"].dtype == np.uint16


def test_a_function_that_loses_rows_raises():
    for dataset in (counting(4), counting(4).flatten()):
        with pytest.raises(tf.errors.InvalidArgumentError, match="1 rows for a batch of 2"):
            xs(dataset.frame_map(lambda b: {"x": b["x"][:1]}, batch_size=2))


@pytest.mark.exhaustive_but("True")
@pytest.mark.parametrize("with_seeds", [False, True])
def test_unflatten_after_filters_repeats_and_segments(with_seeds):
    def regrouped(episodes, keep=lambda frame: True):
        frames = episodes.flatten(num_parallel_calls=1).filter(keep)
        if not with_seeds:
            frames = frames.map(lambda f: {k: v for k, v in f.items() if k != "_seed"})
        result = list(frames.unflatten().iterator())
        assert all((t["_len"] == len(t["x"])).all() for t in result)
        return [t["x"].tolist() for t in result]

    assert regrouped(counting(2).repeat(3)) == [[0, 1]] * 3
    assert regrouped(counting(4, 4).repeat(2), lambda f: f["x"] % 2 == 1) == [[1, 3], [11, 13]] * 2
    assert regrouped(counting(5).segment(2)) == [[0, 1], [2, 3], [4]]
    assert regrouped(counting(4).segment(3, stride=1)) == [[0, 1, 2], [1, 2, 3]]
    assert regrouped(counting(2, 3).traj_map(lambda t: T.pad(t, 4))) == [[0, 1], [10, 11, 12]]


def test_unflatten_refuses_interleaved_frames():
    for frames in (counting(3, 3).flatten(), counting(9).flatten().shuffle(9, seed=0)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="episode 0 are interleaved"):
            next(frames.unflatten().iterator())
    with pytest.raises(ValueError, match="_traj_index"):
        counting(3).flatten().map(lambda f: {"x": f["x"]}).unflatten()
    with pytest.raises(ValueError, match="needs frames"):
        counting(3).unflatten()
