"""Files that others made, against recorded digests and against TFDS."""

import hashlib
import json

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from factories import tfds_episodes, write_records

import dlimp as dl
from dlimp import transforms as T

pytestmark = pytest.mark.filterwarnings("ignore:dlimp. decode_images does nothing")

F = tfds.features
SAMPLED_SCHEMAS = [
    "bc_z",  # keys with slashes
    "berkeley_autolab_ur5",  # float32 depth
    "d4rl_adroit_door--v1-cloned",  # matrices as metadata
    "eth_agent_affordances",  # float16
    "kuka",  # zlib
    "maniskill_dataset_converted_externally_to_rlds",  # 16-bit depth
    "rlu_atari--Pong_run_1",  # the older layout of features.json
    "robosuite_panda_pick_place_can--human_dc29b40a",  # images of unknown size
    "stanford_kuka_multimodal_dataset_converted_externally_to_rlds",  # empty metadata
    "tidybot",  # ragged
]


def test_digests_equal_those_of_the_earlier_library(real_data):
    expected = json.loads((real_data / "expected.json").read_text())
    assert len(expected) == 4
    for name, keys in expected.items():
        load = dl.DLataset.from_rlds if name.startswith("rlds") else dl.DLataset.from_tfrecords
        episodes = [T.flatten_dict(e) for e in load(real_data / name, shuffle=False).iterator()]
        assert set(episodes[0]) == {*keys, "_seed"}
        for key, description in keys.items():
            values = np.concatenate([episode[key] for episode in episodes])
            is_text = values.dtype == object
            assert description == {
                "dtype": "string" if is_text else values.dtype.name,
                "shape": list(values.shape),
                "sha256": hashlib.sha256(b"".join(values) if is_text else values).hexdigest(),
            }, (name, key)


def assert_equals_tfds(folder):
    builder = tfds.builder_from_directory(folder)
    step_features = builder.info.features["steps"].feature

    def is_image(key, _):
        return key in {k for k, f in flat_features(step_features) if isinstance(f, F.Image)}

    ours = dl.DLataset.from_rlds(folder, shuffle=False, decode_tensors=True)
    frames = iter(ours.flatten(num_parallel_calls=1).map(lambda f: T.decode_images(f, is_image)))
    for episode in tfds_episodes(builder):
        steps = episode.pop("steps")
        for step in steps:
            expected = T.flatten_dict({**step, "traj_metadata": episode})
            frame = T.flatten_dict(next(frames))
            assert set(frame) - set(expected) == {"_len", "_traj_index", "_frame_index", "_seed"}
            for key, value in expected.items():
                assert frame[key].dtype == value.dtype, key
                np.testing.assert_array_equal(frame[key].numpy(), value.numpy(), key, strict=False)
                assert frame[key].shape == value.shape, key
    assert next(frames, None) is None


def flat_features(features, prefix=""):
    for key, feature in features.items():
        if isinstance(feature, F.FeaturesDict):
            yield from flat_features(feature, f"{prefix}{key}/")
        else:
            yield prefix + key, feature


@pytest.mark.exhaustive_but("bridge_dataset", "robomimic_mh")
@pytest.mark.parametrize(
    "name", ["bridge_dataset", "mt_opt_rlds", "robomimic_mh", "d4rl_mujoco_hopper"]
)
def test_real_datasets_equal_tfds(real_data, name):
    assert_equals_tfds(next((real_data / "rlds" / name).rglob("features.json")).parent)


def filled(feature, random):
    if isinstance(feature, F.FeaturesDict):
        return {key: filled(child, random) for key, child in feature.items()}
    if isinstance(feature, F.Sequence):
        return [filled(feature.feature, random) for _ in range(random.integers(1, 4))]
    shape = [5 if side is None else side for side in feature.shape]
    if feature.tf_dtype == tf.string:
        return np.full(shape, f"größe {random.integers(99)}", object)[()]
    values = random.uniform(0, 2 if feature.tf_dtype == tf.bool else 100, shape)
    return (values if feature.tf_dtype.is_floating else values // 1).astype(feature.np_dtype)


def check_schema(path, folder):
    features = F.FeatureConnector.from_json(json.loads(path.read_text()))
    # Only TFDS writes every feature of these schemas, such as ragged and zlib tensors.
    records = [
        features.serialize_example(filled(features, np.random.default_rng(n))) for n in (0, 1)
    ]
    write_records(folder / "1.0.0" / f"{folder.name}-train.tfrecord-00000-of-00001", records)
    split = tfds.core.SplitInfo("train", [2], num_bytes=sum(map(len, records)))
    tfds.folder_dataset.write_metadata(
        data_dir=folder / "1.0.0", features=features, split_infos=[split], check_data=False
    )
    assert_equals_tfds(folder / "1.0.0")
    encoded = dl.DLataset.from_rlds(folder)
    assert len(list(encoded.flatten().iterator())) == sum(t["_len"][0] for t in encoded.iterator())


@pytest.mark.exhaustive_but("bc_z", "rlu_atari*")
@pytest.mark.parametrize("name", SAMPLED_SCHEMAS)
def test_sampled_public_schemas(real_data, name, tmp_path):
    check_schema(real_data / "schemas" / f"{name}.json", tmp_path / "filled")


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", range(8))
def test_all_public_schemas(real_data, part, tmp_path):
    paths = sorted((real_data / "schemas").glob("*.json"))[part::8]
    assert paths
    for number, path in enumerate(paths):
        print(path.name)
        check_schema(path, tmp_path / f"filled{number}")


def test_real_16_bit_depth_is_lossless(real_data):
    from PIL import Image

    path = real_data / "raw/bridge_trajectory/depth_images0/im_0.png"
    episodes = dl.DLataset.from_episodes([{"depth": [path.read_bytes(), b""]}])
    depth = next(episodes.traj_map(lambda t: T.decode_images(t, "depth")).iterator())["depth"]
    assert depth.dtype == np.uint16
    np.testing.assert_array_equal(depth[0, ..., 0], np.asarray(Image.open(path)))
    assert not depth[1].any()
