"""An image keeps its dtype and shape through a pipeline, and its values through decoding."""

import numpy as np
import pytest
import tensorflow as tf
from factories import assert_same, encode, noise, numbered_episode, write_records

import dlimp as dl
from dlimp import transforms as T
from dlimp._cli import main

GREY, RGB, RGBA = np.full((8, 8, 1), 100, np.uint8), noise(8, 8, 3), noise(8, 8, 4)
DEEP = np.full((8, 8, 1), 1000, np.uint16)
OPAQUE = np.dstack([RGB, np.full((8, 8), 255, np.uint8)])


def png(pixels):
    return tf.io.encode_png(pixels).numpy()


def decoders(tmp_path, key, first, second):
    """Each way to decode the second of two images of one key."""
    records = write_records(tmp_path / "0.tfrecord", [{key: [first, second]}])
    frames = dl.DLataset.from_tfrecords(records).flatten().skip(1)
    return [
        lambda: T.decode_images({key: [first, second]}, key)[key][1].numpy(),
        lambda: next(frames.map(lambda f: T.decode_images(f, key)).iterator())[key],
        lambda: next(frames.map(lambda f: T.process_images(f, key)).iterator())[key],
    ]


@pytest.mark.exhaustive_but("0", "4")
@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (DEEP, png(GREY), GREY.astype(np.uint16)),
        (DEEP, encode(GREY[..., 0], "JPEG"), GREY.astype(np.uint16)),
        (DEEP, png(GREY.repeat(3, 2)), GREY.astype(np.uint16)),
        (RGB, png(GREY), GREY.repeat(3, 2)),
        (RGB, png(OPAQUE), RGB),
        (RGBA, png(RGB), OPAQUE),
    ],
    ids=range(6),
)
def test_another_encoding_is_converted_exactly(tmp_path, first, second, expected):
    for decode in decoders(tmp_path, "camera", png(first), second):
        np.testing.assert_array_equal(decode(), expected, strict=True)


@pytest.mark.exhaustive_but("0", "3")
@pytest.mark.parametrize(
    ("key", "first", "second"),
    [
        ("depth", DEEP, png(RGB)),
        ("depth", DEEP, png(RGBA)),
        ("depth", GREY, png(DEEP)),
        ("depth", GREY, png(RGBA)),
        # RGBA under this key is float32.
        ("depth", RGBA, png(GREY)),
        ("depth", RGBA, png(DEEP)),
        ("depth", RGBA, encode(RGB, "JPEG")),
        ("camera", RGB, png(RGBA)),
        ("camera", RGB, png(DEEP)),
    ],
    ids=range(9),
)
def test_one_that_cannot_be_is_an_error(tmp_path, capsys, key, first, second):
    for decode in decoders(tmp_path, key, png(first), second):
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=f"Key {key} holds"):
            decode()
    assert main(["verify", str(tmp_path), "--allow-nan", "*"]) == 1
    assert "another dtype or other channels than the rest at step 1" in capsys.readouterr().out


def python_if(t):
    if t["_len"][0] > 1:
        t = {**t, "observation": tf.nest.map_structure(lambda v: v[:], t["observation"])}
    return t


def blank(t):
    return tf.nest.map_structure(tf.zeros_like, t)


Plain = tf.data.Dataset
STAGES = {
    "if": lambda d: d.traj_map(python_if),
    "cond": lambda d: d.traj_map(lambda t: tf.cond(t["_len"][0] > 1, lambda: t, lambda: blank(t))),
    "case": lambda d: d.traj_map(
        lambda t: tf.switch_case(t["_len"][0], [lambda: blank(t), lambda: t])
    ),
    "function": lambda d: d.traj_map(tf.function(python_if)),
    "flat_map": lambda d: d.flat_map(lambda t: Plain.from_tensor_slices(t).map(dict).batch(9)),
    "interleave": lambda d: d.interleave(map_func=lambda t: dl.DLataset.from_tensors(t).repeat(2)),
    "apply": lambda d: d.apply(tf.data.experimental.assert_cardinality(5)),
    "wrapping": lambda d: dl.DLataset(Plain.sample_from_datasets([d, d], [1.0, 0.0]).take(2)),
    "datasets": lambda d: dl.DLataset.from_tensor_slices([d, d]).interleave(lambda d: d.take(1)),
    "scan": lambda d: d.scan("state", lambda state, t: (state, t)),
    "group_by_window": lambda d: d.group_by_window(lambda _: np.int64(0), lambda _, g: g, 2),
    "window": lambda d: d.window(2).flat_map(Plain.zip),
}


@pytest.mark.exhaustive_but("if", "interleave", "window")
@pytest.mark.parametrize("name", STAGES)
def test_the_type_is_known_after(builder, name):
    keys = [f"observation/{name}" for name in ("image", "depth", "range")]
    episodes = dl.DLataset.from_rlds(builder, "val", False, keys=[*keys, "action"])
    decoded = STAGES[name](episodes).flatten().map(lambda frame: T.decode_images(frame, keys))
    assert decoded.element_spec["observation"]["image"].shape == (12, 16, 3)
    frame = next(decoded.iterator())
    expected = numbered_episode(int(frame["action"][0]))["steps"][0]["observation"]
    for key, value in frame["observation"].items():
        np.testing.assert_array_equal(value, expected[key], strict=True)


def test_a_branch_that_swaps_or_encodes_again_is_not_taken_for_the_original(builder):
    @tf.function
    def second(_, other):
        return other

    def changed(frame):
        image, depth = (frame["observation"][key] for key in ("image", "depth"))
        small = tf.io.encode_png(tf.io.decode_png(image, 3)[:2])
        either = tf.cond(frame["_frame_index"] == 0, lambda: small, lambda: image)
        return T.decode_images(
            {"a": second(image, depth), "b": second(depth, image), "c": either}, ""
        )

    frame = next(dl.DLataset.from_rlds(builder).flatten().map(changed).iterator())
    assert_same([frame[key].shape for key in "abc"], [(12, 16, 1), (12, 16, 3), (2, 16, 3)])
    assert frame["a"].dtype == np.uint16


def test_rolling_keeps_the_type():
    episodes = dl.DLataset.from_episodes([{"depth": [png(DEEP)] * 2}])
    frames = episodes.traj_map(lambda t: {"depth": tf.roll(t["depth"], 1, 0)}).flatten()
    decoded = frames.map(lambda frame: T.decode_images(frame, "depth"))
    assert_same(next(decoded.iterator())["depth"], DEEP)
