import struct

import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from factories import (
    OPENVLA,
    assert_same,
    encode,
    gap,
    in_graph,
    noise,
    numbered_episode,
    write_records,
)

import dlimp as dl
from dlimp import transforms as T

IMAGE = noise(6, 8, 3)
PNG = encode(IMAGE)
DEPTH = np.arange(0, 48_000, 1000, dtype=np.uint16).reshape(6, 8, 1)
DEPTH_PNG = encode(DEPTH[..., 0])


def undescribed(frame):
    """A dataset of one frame that no loader has seen."""
    return dl.DLataset(tf.data.Dataset.from_tensors(frame), is_flattened=True)


def test_decoding_eagerly_is_lossless():
    floats = np.random.default_rng(0).normal(size=(6, 8, 1)).astype(np.float32)
    frame = {
        "image": PNG,
        "rgba_image": encode(noise(6, 8, 4)),
        "wrist": {"depth": DEPTH_PNG},
        "float_depth": encode(floats.view(np.uint8)),
        "has_image": True,
        "text": b"hello",
    }
    decoded = T.decode_images(frame, {"image", "depth"})
    expected = {"image": IMAGE, "rgba_image": noise(6, 8, 4), "float_depth": floats}
    assert_same(decoded, frame | expected | {"wrist": {"depth": DEPTH}})
    assert frame["image"] == PNG


@pytest.mark.exhaustive_but("True")
@pytest.mark.parametrize("flatten", [False, True])
def test_dtypes_and_shapes_survive_renames_windows_and_mixing(builder, flatten):
    def restructure(traj):
        window = tf.maximum(traj["_frame_index"][:, None] + [-1, 0], 0)
        seen = {f"cam_{key}": tf.gather(traj["observation"][key], window) for key in KEYS}
        seen["cam_depth"] = tf.where(window > 0, seen["cam_depth"], "")
        return {**seen, "action": traj["action"]}

    KEYS = ("image", "depth", "range")
    parts = [dl.DLataset.from_rlds(builder, s).traj_map(restructure) for s in ("train", "val")]
    dataset = dl.DLataset.sample_from_datasets(parts).frame_map(lambda frame: frame).shuffle(2)
    dataset = (dataset.flatten() if flatten else dataset).frame_map(
        lambda frame: T.decode_images(frame, "cam_")
    )
    frames = dataset if flatten else dataset.flatten()
    assert frames.element_spec["cam_image"] == tf.TensorSpec([2, 12, 16, 3], tf.uint8)
    assert frames.element_spec["cam_depth"] == tf.TensorSpec([2, 12, 16, 1], tf.uint16)
    for frame in frames.take(30).iterator():
        number, step = frame["action"].astype(int)
        stored = numbered_episode(number)["steps"][step]["observation"]
        stored["depth"] *= step > 0
        assert_same([frame[f"cam_{key}"][1] for key in KEYS], [stored[key] for key in KEYS])


def test_images_that_a_user_encodes_again_lose_their_description(builder):
    def shrink(frame):
        return {"image": tf.io.encode_png(tf.io.decode_png(frame["observation"]["image"])[:5])}

    frames = dl.DLataset.from_rlds(builder).flatten().frame_map(shrink).frame_map(T.decode_images)
    assert next(frames.iterator())["image"].shape == (5, 16, 3)


def test_depth_from_tfrecords_and_from_nowhere(tmp_path):
    write_records(tmp_path / "0.tfrecord", [{"depth": [b""]}])
    write_records(tmp_path / "1.tfrecord", [{"depth": [DEPTH_PNG]}])

    def last_depth(dataset, **kwargs):
        decoded = dataset.frame_map(lambda frame: T.decode_images(frame, "depth", **kwargs))
        return list(decoded.iterator())[-1]["depth"]

    assert_same(last_depth(dl.DLataset.from_tfrecords(tmp_path, shuffle=False))[0], DEPTH)
    assert_same(last_depth(undescribed({"depth": DEPTH_PNG}), dtype=tf.uint16), DEPTH)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Key depth .*dtype=tf\.uint16"):
        last_depth(undescribed({"depth": DEPTH_PNG}))


@pytest.mark.parametrize("traced", [False, True])
def test_padding_and_leading_axes(traced):
    def transform(frame):
        return T.resize_images(T.decode_images(frame), size=(6, 8))

    frame = {"image": [[b"", PNG]], "one_image": [PNG], "no_image": b"", "no_images": [b"", b""]}
    result = next(undescribed(frame).map(transform).iterator()) if traced else transform(frame)
    zeros = np.zeros_like(IMAGE)
    expected = {"image": [[zeros, IMAGE]], "one_image": [IMAGE], "no_images": [zeros, zeros]}
    assert_same(result, {k: np.array(v) for k, v in (expected | {"no_image": zeros}).items()})


def test_a_string_that_is_no_image_is_named():
    frame = {"obs": {"image_path": b"/data/0.jpg"}}
    with pytest.raises(ValueError, match="Key obs/image_path"):
        T.decode_images(frame)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Key obs/image_path"):
        list(undescribed(frame).map(T.decode_images))
    with pytest.raises(tf.errors.InvalidArgumentError, match="obs_image"):
        list(undescribed({"obs": {"image": PNG[:40]}}).map(T.decode_images))


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_resizing_chooses_by_dtype(array):
    frame = {"image": IMAGE, "depth_image": DEPTH.astype(np.float32), "depth_scale": np.float32(2)}
    frame = {key: array(value) for key, value in frame.items()}
    shapes = {key: value.shape for key, value in T.resize_images(frame).items()}
    assert shapes == {"image": (128, 128, 3), "depth_image": (6, 8, 1), "depth_scale": ()}
    shapes = {key: value.shape for key, value in T.resize_depth_images(frame, size=(3, 4)).items()}
    assert shapes == {"image": (6, 8, 3), "depth_image": (3, 4, 1), "depth_scale": ()}


@pytest.mark.exhaustive_but("False-True", "True-False")
@pytest.mark.parametrize("traj_identical", [False, True])
@pytest.mark.parametrize("keys_identical", [False, True])
def test_augment_shares_draws_as_asked(traj_identical, keys_identical):
    episode = {"image": np.stack([IMAGE] * 3), "window_image": np.stack([[IMAGE] * 2] * 3)}

    def augment(x):
        return T.augment(x, "*image", traj_identical, keys_identical, OPENVLA)

    def source():
        return dl.DLataset.from_episodes([episode] * 2, seed=0).repeat(2)

    results = list(source().frame_map(augment).iterator())
    assert_same(list(source().traj_map(augment).iterator()), results)
    distinct = {image.tobytes() for result in results for image in result["image"]}
    assert len(distinct) == (4 if traj_identical else 12)
    for result in results:
        assert_same(result["window_image"][:, 0], result["window_image"][:, 1])
        assert (gap(result["window_image"][:, 0], result["image"]) == 0) == keys_identical


def test_augment_without_seeds():
    def run(frame, traj_identical):
        return T.augment(frame, traj_identical=traj_identical, augment_kwargs=OPENVLA)["image"]

    frame = {"image": jnp.asarray(IMAGE), "_traj_index": 3}
    assert gap(run(frame, False), run(frame, False)) > 0
    with pytest.warns(UserWarning, match="in every epoch"):
        assert gap(run(frame, True), run(frame, True)) == 0


@pytest.mark.parametrize("transform", [T.augment, T.resize_images, T.resize_depth_images])
def test_matching_nothing_warns(transform):
    with pytest.warns(UserWarning, match=r"does nothing.*\['image'\]"):
        assert transform({"image": PNG}) == {"image": PNG}


def test_mixing_with_a_dataset_that_only_pads(builder):
    real = dl.DLataset.from_rlds(builder, "val").traj_map(
        lambda t: {"depth": t["observation"]["depth"]}
    )
    padded = real.traj_map(lambda t: {"depth": tf.repeat("", tf.size(t["depth"]))})
    frames = dl.DLataset.sample_from_datasets([padded, real]).flatten()
    batch = next(frames.frame_map(lambda f: T.decode_images(f, "depth")).batch(99).iterator())
    assert batch["depth"].dtype == np.uint16 and batch["depth"].any((1, 2, 3)).mean() == 0.5


@pytest.mark.parametrize("image", [IMAGE, IMAGE[..., 0]])
def test_padding_takes_the_size_of_the_datasets_first_image(image):
    episodes = dl.DLataset.from_episodes([{"image": [b"", encode(image)]}])
    decoded = next(episodes.frame_map(T.decode_images).iterator())["image"]
    assert_same(decoded, np.stack([0 * image, image]).reshape(2, 6, 8, -1))


@pytest.mark.parametrize(
    ("kind", "message"), [("PNG", "over 2.27 pixels"), ("JPEG", "decode_image")]
)
def test_an_image_of_absurd_size_is_refused_before_decoding(kind, message):
    image = bytearray(encode(noise(8, 8, 3), kind))
    if kind == "PNG":
        image[16:24] = struct.pack(">II", 20_000, 20_000)
    else:
        struct.pack_into(">HH", image, image.index(b"\xff\xc0") + 5, 20_000, 20_000)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        in_graph(lambda string: T.decode_images({"image": string}), bytes(image))
