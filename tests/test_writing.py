"""What the writers store, read back by TFDS, stock TensorFlow and dlimp."""

import io
from pathlib import Path

import hypothesis.extra.numpy as hnp
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from factories import assert_same, encode, firsts, gap, noise, tfds_episodes
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from toy_episodes import files_in, manifest_in, picture, recording

import dlimp as dl
from dlimp import transforms as T
from dlimp._formats.records import wire

pytestmark = pytest.mark.filterwarnings("ignore:dlimp. RLDS holds float64")

NUMBER_DTYPES = [name for name in wire.DTYPE_NUMBERS if name != "object"]


def stock_records(folder):
    """Each record's tensors, through nothing of dlimp's."""
    paths = sorted(Path(folder).glob("*.tfrecord"), key=lambda path: int(path.stem))
    for record in tf.data.TFRecordDataset(list(map(str, paths))).as_numpy_iterator():
        parsed = {}
        for key, feature in tf.train.Example.FromString(record).features.feature.items():
            [value] = feature.bytes_list.value
            parsed[key] = tf.io.parse_tensor(value, tf.as_dtype(value[1])).numpy()
        yield parsed


def stored(tmp_path, episode, **options):
    folder = dl.write_tfrecords([episode], tmp_path / "out", overwrite=True, **options)
    return next(stock_records(folder))


def tfds_read(folder, split="train"):
    """Episodes with their steps stacked."""
    for episode in tfds_episodes(tfds.builder_from_directory(folder), split):
        steps = next(iter(episode.pop("steps").batch(1000)))
        yield tf.nest.map_structure(lambda x: x.numpy(), {**steps, "traj_metadata": episode})


def decoded(strings, dtype=tf.uint8):
    return np.stack([tf.io.decode_image(string, dtype=dtype) for string in strings])


def psnr(a, b):
    return float(np.min(tf.image.psnr(a, b, 255)))


def test_tfrecords_are_the_inherited_format(tmp_path):
    folder = dl.write_tfrecords(map(recording, range(5)), tmp_path / "out", shard_episodes=2)
    assert sorted(files_in(folder)) == [f"{n}.tfrecord" for n in range(3)] + ["dlimp-manifest.json"]
    found = list(stock_records(folder))
    assert [record["traj_metadata/id"] for record in found] == list(range(5))
    for number, record in enumerate(found):
        source = recording(number)
        assert record["language_instruction"].decode() == source["language_instruction"]
        assert_same(record["observation/state"], source["observation"]["state"])
        assert psnr(decoded(record["observation/image"]), source["observation"]["image"]) > 35
    assert firsts(dl.DLataset.from_tfrecords(folder, shuffle=False), "_len") == [2, 3, 4, 2, 3]


def test_rlds_opens_in_tfds_by_name_and_takes_a_second_split(tmp_path):
    folder = dl.write_rlds(map(recording, range(5)), tmp_path, name="arm", shard_episodes=2)
    assert folder == str(tmp_path / "arm" / "1.0.0")
    dl.write_rlds([recording(7)], tmp_path, name="arm", split="val")
    info = tfds.builder("arm", data_dir=tmp_path).info
    assert {name: s.shard_lengths for name, s in info.splits.items()} == {
        "train": [2, 2, 1],
        "val": [1],
    }
    camera = info.features["steps"]["observation"]["image"]
    assert (camera.shape, camera.encoding_format) == ((24, 32, 3), "jpeg")
    [episode], source = tfds_read(folder, "val"), recording(7)
    assert episode["traj_metadata"] == {"id": 7}
    assert episode["language_instruction"].tolist() == ["größe 7".encode()] * 3
    assert episode["is_first"].tolist() == [True, False, False]
    assert episode["is_last"].tolist() == episode["is_terminal"].tolist() == [False, False, True]
    assert_same(episode["action"], source["action"])
    assert psnr(episode["observation"]["image"], source["observation"]["image"]) > 35
    part = dl.DLataset.from_rlds(tmp_path, "train[1:4]", shuffle=False)
    assert firsts(part, "traj_metadata/id") == [1, 2, 3]


def test_every_dtype_is_lossless_in_rlds(tmp_path):
    def extremes(name):
        dtype = np.dtype(name)
        if dtype.kind == "f":
            return np.array([[np.nan, np.finfo(dtype).max], [1 / 3, -np.inf]], dtype)
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.array([[low, high], [0, 1]], dtype)

    episode = {name: extremes(name) for name in NUMBER_DTYPES} | {
        "time": np.array([1.7e9 + 1e-6, 1.7e9 + 2e-6]),
        "swapped": np.array([1.5, 2.5], ">f8"),
        "a/b": np.array([[b"x\0", b""], [b"\xff", "語".encode()]], object),
        "is_terminal": np.array([False, False]),
        "traj_metadata": {"camera": {"matrix": np.arange(6.0).reshape(2, 3)}, "note": b"n"},
    }
    folder = dl.write_rlds([episode], tmp_path, name="kinds")
    [found] = tfds_read(folder)
    assert_same({key: found[key] for key in episode}, episode)
    assert all(found[name].dtype == name for name in NUMBER_DTYPES)
    [ours] = dl.DLataset.from_rlds(folder, decode_tensors=True).iterator()
    assert_same(ours["time"], episode["time"])


def test_float64_in_rlds_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match=r"\['action'\] with decode_tensors=True"):
        dl.write_rlds([{"action": np.zeros((2, 2))}], tmp_path, name="wide")


@given(
    st.sampled_from(NUMBER_DTYPES).flatmap(
        lambda d: hnp.arrays(d, hnp.array_shapes(min_dims=0, min_side=0))
    )
)
def test_tensors_are_serialized_as_tensorflow_does(values):
    feature = tf.train.Feature.FromString(b"".join(wire.tensor_feature(values)))
    parsed = tf.io.parse_tensor(feature.bytes_list.value[0], tf.as_dtype(values.dtype)).numpy()
    assert (parsed.shape, parsed.tobytes()) == (values.shape, values.tobytes())


@given(hnp.arrays(np.int64, st.integers(1, 30)), st.lists(st.binary(max_size=300)), st.text())
def test_examples_are_serialized_as_protobuf_does(numbers, strings, key):
    ours = {"n": wire.int_feature(numbers), f"s{key}": wire.bytes_feature(strings)}
    parsed = tf.train.Example.FromString(b"".join(wire.example(ours))).features.feature
    assert list(parsed["n"].int64_list.value) == numbers.tolist()
    assert list(parsed[f"s{key}"].bytes_list.value) == strings


def test_long_integer_lists():
    numbers = np.arange(-70_000, 70_000) ** 3
    feature = tf.train.Feature.FromString(b"".join(wire.int_feature(numbers)))
    assert list(feature.int64_list.value) == numbers.tolist()


@settings(max_examples=15)
@given(texts=st.lists(st.text() | st.just("trailing\0"), min_size=2, max_size=4))
def test_any_text_is_kept(texts, tmp_path_factory):
    record = stored(tmp_path_factory.mktemp("text"), {"steps": texts, "whole": texts[0]})
    assert [text.decode() for text in record["steps"]] == texts
    assert record["whole"].decode() == texts[0]


def test_depth_and_masks_are_lossless(tmp_path):
    random = np.random.default_rng(0)
    episode = {
        "depth": random.integers(0, 2**16, (2, 9, 10, 1), np.uint16),
        "depth_metres": np.where(noise(2, 9, 10) < 9, np.nan, random.random((2, 9, 10), "f4")),
        "seg": noise(2, 9, 10, 3),
        "grid": noise(2, 5, 5, 3),
        "grey": noise(2, 9, 10, 1),
        "rgba": noise(2, 9, 10, 4),
    }
    expected = episode | {"depth_metres": episode["depth_metres"][..., None]}
    [found] = tfds_read(dl.write_rlds([episode], tmp_path, name="depth"))
    assert_same({key: found[key] for key in episode}, expected)
    loaded = dl.DLataset.from_tfrecords(dl.write_tfrecords([episode], tmp_path / "out"))
    [found] = loaded.map(lambda t: T.decode_images(t, list(episode))).iterator()
    assert_same({key: found[key] for key in episode}, expected)


@pytest.mark.parametrize("quality", [60, 95])
def test_jpeg_quality_is_tensorflows(tmp_path, quality):
    [ours] = stored(tmp_path, {"image": picture()[None]}, jpeg_quality=quality)["image"]
    theirs = tf.io.encode_jpeg(picture(), quality=quality).numpy()
    ours, theirs = (Image.open(io.BytesIO(string)) for string in (ours, theirs))
    assert (ours.quantization, ours.layer) == (theirs.quantization, theirs.layer)


def test_png_is_exact_even_for_a_strided_view(tmp_path):
    images = noise(2, 9, 20, 3)[:, :, ::2, ::-1]
    assert_same(decoded(stored(tmp_path, {"image": images}, image_format="png")["image"]), images)


def test_encoded_images_pass_through_unless_resized(tmp_path):
    strings = [encode(picture(), "JPEG"), encode(picture(seed=1), "PNG")]
    assert stored(tmp_path, {"image": strings})["image"].tolist() == strings
    assert stored(tmp_path, {"image": strings}, resize=(24, 32))["image"].tolist() == strings
    small = stored(tmp_path, {"image": strings}, resize=(12, 10), image_format="png")["image"]
    expected = tf.image.resize(decoded(strings), (12, 10), "lanczos3", antialias=True)
    assert gap(decoded(small), expected) < 3


def test_resize_by_glob_blends_no_depth(tmp_path):
    depth = np.random.default_rng(0).integers(0, 2**16, (2, 24, 32, 1), np.uint16)
    images = np.stack([picture()] * 2)
    episode = {"obs": {"depth": depth, "wrist": images}, "top": images}
    episode["obs"]["stored_depth"] = [tf.io.encode_png(frame).numpy() for frame in depth]
    record = stored(tmp_path, episode, resize={"*wrist": (16, 8), "obs": (7, 9)})
    assert decoded(record["obs/wrist"]).shape == (2, 16, 8, 3)
    assert decoded(record["top"]).shape == (2, 24, 32, 3)
    for key in ("obs/depth", "obs/stored_depth"):
        assert_same(decoded(record[key], tf.uint16), tf.image.resize(depth, (7, 9), "nearest"))


def test_a_camera_may_be_missing(tmp_path):
    frame = encode(picture(), "JPEG")
    cameras = ["", [frame, frame], ["", picture()], [b"", b""], [""]]
    episodes = [{"wrist": camera, "never": "", "x": [1, 2]} for camera in cameras]
    present = [[False, False], [True, True], [False, True], [False, False], [False, False]]
    loaded = dl.DLataset.from_tfrecords(dl.write_tfrecords(episodes, tmp_path / "out"), False)
    assert [list(map(bool, t["wrist"])) for t in loaded.iterator()] == present
    # The first split alone would make it an Image, in which TFDS cannot decode "".
    dl.write_rlds(episodes[1:2], tmp_path, name="gaps", split="val")
    folder = dl.write_rlds(episodes, tmp_path, name="gaps")
    assert [list(map(bool, episode["wrist"])) for episode in tfds_read(folder)] == present
    assert next(tfds_read(folder, "val"))["wrist"].tolist() == [frame, frame]


def test_a_generator_may_reuse_its_arrays(tmp_path):
    def episodes():
        episode = {"x": np.zeros(1000, int)}
        for number in range(30):
            episode["x"][:] = number
            yield episode

    folder = dl.write_tfrecords(episodes(), tmp_path / "out", workers=4)
    assert [set(record["x"]) for record in stock_records(folder)] == [{n} for n in range(30)]


def test_a_dlataset_is_written_back_unchanged(tmp_path):
    episodes = [
        recording(n) | {"traj_metadata": {"goal": picture(), "m": np.eye(2)}} for n in (0, 1)
    ]
    rlds = dl.write_rlds(episodes, tmp_path / "a", name="arm")
    loaded = dl.DLataset.from_rlds(rlds, shuffle=False, decode_tensors=True)
    flat = dl.DLataset.from_tfrecords(dl.write_tfrecords(loaded, tmp_path / "flat"), False)
    assert not any(key.startswith("_") for key in next(stock_records(tmp_path / "flat")))
    bare = flat.map(lambda t: T.unflatten_dict({k: v for k, v in t.items() if k[0] != "_"}))
    assert files_in(dl.write_rlds(bare, tmp_path / "b", name="arm")) == files_in(rlds)


@pytest.mark.exhaustive_but("bridge_dataset", "mt_opt_rlds")
@pytest.mark.parametrize("name", ["bridge_dataset", "mt_opt_rlds", "robomimic_mh"])
def test_real_datasets_are_written_back_equal(real_data, name, tmp_path):
    source = next((real_data / "rlds" / name).rglob("features.json")).parent
    loaded = dl.DLataset.from_rlds(source, "train[:1]", shuffle=False, decode_tensors=True)
    copy = dl.write_rlds(loaded, tmp_path, name="copy")
    for ours, theirs in zip(tfds_read(copy), tfds_read(source, "train[:1]"), strict=True):
        assert_same({key: ours[key] for key in theirs}, theirs)


def test_shards_are_sized_in_bytes(tmp_path):
    episodes = [{"x": np.zeros(n, np.uint8)} for n in (400, 400, 400, 5000, 100)]
    shards = manifest_in(dl.write_tfrecords(episodes, tmp_path, shard_bytes=800))["shards"]
    assert [(s["episodes"], s["frames"]) for s in shards] == [(2, 800), (2, 5400), (1, 100)]
    assert [s["bytes"] for s in shards] == [(tmp_path / s["name"]).stat().st_size for s in shards]


def test_a_url_is_written_through_gfile(tmp_path):
    for root in (f"file://{tmp_path}/url", tmp_path / "plain"):
        dl.write_rlds(map(recording, range(3)), root, name="arm", shard_episodes=2)
    assert files_in(tmp_path / "url") == files_in(tmp_path / "plain")


GOOD = {"image": np.stack([picture()] * 3), "x": np.zeros((3, 2), np.float32), "y": [1, 2, 3]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros((3, 2))}, "Key 'x' is float64 .* but float32"),
        ({"x": np.zeros((3, 4), np.float32)}, r"Key 'x' is .*\[4\], but .*\[2\]"),
        ({"y": 1}, "Key 'y' is int64 .* without a time axis"),
        ({"z": "new"}, "Key 'z' is text .* but missing"),
        ({"x": np.zeros((2, 2), np.float32)}, "Key 'x' has 2 steps, but key 'image' has 3"),
        ({"x": np.zeros((1, 2), np.float32)}, "Key 'x' has 1 steps"),
        ({"x": [[1], [1, 2], [3]]}, "Key 'x' cannot be stored"),
        ({"x": None}, "Key 'x' cannot be stored: it holds a NoneType"),
        ({"x": np.zeros(3, complex)}, "Key 'x' cannot be stored: it is complex128"),
        ({"x": [{"a": 1}] * 3}, "Key 'x' .* list of dicts"),
        ({"a/b": 1, "a": {"b": 2}}, "Key 'a/b' collides"),
        ({"image": noise(3, 8, 8, 3)}, r"Key 'image' .*\[8, 8, 3\].* Resize"),
        ({"image": "none"}, "Key 'image' is text"),
        ({"image": [encode(picture()), b"junk", b""]}, "Key 'image' has no usable image at step 1"),
        ({"image": [b"\xff\xd8\xff cut"] * 3}, "Key 'image' has no usable image at step 0"),
        ({"image": [encode(picture()), "", picture(9, 9)]}, r"Key 'image' .* at step 2"),
        ({"image": GOOD["image"][:0], "x": [], "y": []}, "It has no steps"),
        ({"x": np.broadcast_to(np.float32(0), (3, 2**28))}, "It is over the 2 GB .* key 'x'"),
        ({"_len": [3] * 3, "traj_metadata": {"m": [1, 1, 2]}}, "Key 'traj_metadata/m' .* changes"),
    ],
)
def test_a_bad_episode_is_named_with_its_key(tmp_path, change, message):
    with pytest.raises(ValueError, match=rf"Episode 1 \(bad\): {message}"):
        episodes = {"good": GOOD, "bad": GOOD | change}
        dl.write_tfrecords(list(episodes), tmp_path, load=episodes.get, workers=0)
    assert not files_in(tmp_path)


def test_a_record_of_many_images_over_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(wire, "MAX_RECORD_BYTES", 1000)
    with pytest.raises(ValueError, match=r"Episode 0: It is over the 2 GB .* key 'image'"):
        dl.write_rlds([GOOD], tmp_path, name="big")


def test_skipped_episodes_are_listed_and_recorded(tmp_path):
    def load(number):
        if number == 0:
            raise OSError("unreadable")
        return recording(number) | ({"extra": 1} if number in (2, 5) else {})

    with pytest.warns(UserWarning, match=r"(?s)Skipped 3 .*0 \(0\): OSError: unreadable.*'extra'"):
        dl.write_tfrecords(
            range(6), tmp_path, load=load, workers=0, on_error="skip", shard_episodes=1
        )
    assert [skip["episode"] for skip in manifest_in(tmp_path)["skipped"]] == [0, 2, 5]
    assert [record["traj_metadata/id"] for record in stock_records(tmp_path)] == [1, 3, 4]
    with pytest.raises(ValueError, match=r"(?s)no episodes .* All 1 were skipped.*unreadable"):
        dl.write_tfrecords([0], tmp_path / "none", load=load, workers=0, on_error="skip")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episodes": []}, "no episodes"),
        ({"episodes": GOOD}, "Put a single one in a list"),
        ({"episodes": ["a.npz"]}, "pass load="),
        ({"episodes": [{"x": np.zeros((2, 0))}]}, "Key 'x' is empty"),
        ({"episodes": [{"x": [1], "traj_metadata": {"steps": 1}}]}, "traj_metadata/steps"),
        ({"name": "My-Robot"}, "lower-case"),
        ({"split": "../up"}, "split named"),
        ({"split": "all"}, "split named"),
        ({"on_error": "ignore"}, "on_error must be"),
        ({"image_format": "webp"}, "image_format must be"),
        ({"jpeg_quality": 0.9}, "jpeg_quality must be"),
        ({"workers": -1}, "workers must be"),
        ({"shard_episodes": 0}, "shard_episodes must be"),
        ({"resize": (224, 224, 3)}, r"resize takes a side, \(height, width\)"),
        ({"resize": {"imgae": (8, 8)}}, r"'imgae' matches no image. The images are \['image'\]"),
        ({"runner": "DirectRunner"}, "Pass handles and load="),
        ({"pipeline_options": ["--x"]}, "Pass a runner"),
    ],
)
def test_mistaken_arguments(tmp_path, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dl.write_rlds(**{"episodes": [GOOD], "path": tmp_path, "name": "arm"} | arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ds: ds.flatten(), "not frames"),
        (lambda ds: ds.batch(1), "a frame or a batch"),
        (lambda ds: ds.repeat().filter(lambda _: True), "repeats for ever"),
        (lambda ds: ds.map(lambda _: {"r": tf.ragged.constant([[1], [2, 3]])}), "Key 'r'"),
    ],
)
def test_datasets_that_are_not_episodes(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        dl.write_tfrecords(change(dl.DLataset.from_episodes([{"x": [1, 2]}])), tmp_path)


def test_depth_with_missing_frames_keeps_its_dtype_in_rlds(tmp_path):
    depth = np.full((8, 8, 1), 40_000, np.uint16)
    episodes = [{"depth": [depth, b""], "action": np.zeros(2, np.float32)}]
    folder = dl.write_rlds(episodes, tmp_path, name="gaps", workers=0)
    decoded = dl.DLataset.from_rlds(folder).map(lambda t: dl.transforms.decode_images(t, "depth"))
    np.testing.assert_array_equal(next(decoded.iterator())["depth"], [depth, 0 * depth])


@pytest.mark.parametrize("part", [slice(2, -2), slice(None, -1), slice(None, None, -1)])
@pytest.mark.parametrize("dtype", [bool, np.int32])
def test_trimmed_episodes_get_their_first_and_last_step(tmp_path, part, dtype):
    steps = np.arange(8)
    whole = {"x": steps, "is_first": steps == 0, "is_last": steps == 7, "is_terminal": steps == 7}
    trimmed = {key: value[part].astype(dtype) for key, value in whole.items()}
    with pytest.warns(UserWarning, match="is_first and is_last are set anew") as said:
        folder = dl.write_rlds([trimmed] * 2, tmp_path, name="arm")
    assert len(said) == 1
    for episode in tfds_read(folder):
        places = np.arange(len(trimmed["x"]))
        for key, right in (("is_first", places == 0), ("is_last", places == places[-1])):
            np.testing.assert_array_equal(episode[key], right.astype(dtype), strict=True)
        assert_same(episode["is_terminal"], trimmed["is_terminal"])


@pytest.mark.parametrize(
    "frames",
    [noise(2, 3, 16, 16), np.float32(noise(2, 16, 16, 3)), [encode(noise(4, 4), "TIFF")] * 2],
)
def test_frames_that_are_not_stored_as_images_are_pointed_out(tmp_path, frames):
    with pytest.warns(UserWarning, match="Key 'camera' (looks like a camera|holds TIFF)"):
        assert_same(
            stored(tmp_path, {"camera": frames})["camera"].tolist(),
            np.array(frames, object).tolist(),
        )
