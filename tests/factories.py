"""Datasets written by TFDS and stock TensorFlow, and ways to look at what dlimp reads back."""

import io
import itertools
import shutil
import struct
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

import dlimp as dl

F = tfds.features

OPENVLA = {
    "random_resized_crop": {"scale": [0.9, 0.9], "ratio": [1.0, 1.0]},
    "random_brightness": [0.2],
    "random_contrast": [0.8, 1.2],
    "random_saturation": [0.8, 1.2],
    "random_hue": [0.05],
}
OPENVLA["augment_order"] = list(OPENVLA)

FEATURES = F.FeaturesDict(
    {
        "steps": F.Dataset(
            {
                "observation": {
                    "image": F.Image(shape=(12, 16, 3), encoding_format="png"),
                    "depth": F.Image(shape=(12, 16, 1), dtype=np.uint16, encoding_format="png"),
                    "range": F.Image(shape=(12, 16, 1), dtype=np.float32),
                    "state": F.Tensor(shape=(2,), dtype=np.float64, encoding="zlib"),
                },
                "action": F.Tensor(shape=(2,), dtype=np.float32),
                "is_first": np.bool_,
            }
        ),
        "id": np.int64,
        "camera": {"matrix": F.Tensor(shape=(3, 3), dtype=np.float32)},
    }
)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def encode(image, kind="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, kind)
    return buffer.getvalue()


def numbered_episode(number):
    random = np.random.default_rng(number)
    steps = [
        {
            "observation": {
                "image": noise(12, 16, 3, seed=number),
                "depth": random.integers(0, 2**16, (12, 16, 1), dtype=np.uint16),
                "range": random.normal(size=(12, 16, 1)).astype(np.float32),
                "state": random.normal(size=2),
            },
            "action": np.float32([number, step]),
            "is_first": step == 0,
        }
        for step in range(2 + number % 3)
    ]
    matrix = random.normal(size=(3, 3)).astype(np.float32)
    return {"steps": steps, "id": number, "camera": {"matrix": matrix}}


def numbered_episodes(count, first=0):
    return [numbered_episode(number) for number in range(first, first + count)]


def write_with_tfds(folder, splits, features=FEATURES, shards=1, file_format="tfrecord"):
    class Robot(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name = "robot"
        VERSION = tfds.core.Version("1.0.0")
        pkg_dir_path = tfds.core.Path(folder)

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, dl_manager):
            return {name: self._generate_examples(episodes) for name, episodes in splits.items()}

        def _generate_examples(self, episodes):
            yield from enumerate(episodes)

    builder = Robot(data_dir=str(folder), file_format=file_format)
    config = tfds.download.DownloadConfig(num_shards=shards, try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
    return builder


def tfds_episodes(builder, split="train", **kwargs):
    in_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    return builder.as_dataset(split=split, read_config=in_order, **kwargs)


def stored_ids(builder, split="train"):
    return [int(episode["id"]) for episode in tfds_episodes(builder, split)]


def copy_of(builder, folder):
    """A copy of the version folder, and its training shards."""
    shutil.copytree(builder.data_dir, folder)
    return folder, sorted(Path(folder).glob("*-train.*"))


def feature(value):
    if isinstance(value, tf.train.Feature):
        return value
    return raw(tf.io.serialize_tensor(value).numpy())


def raw(*strings):
    return tf.train.Feature(bytes_list=tf.train.BytesList(value=strings))


def write_records(path, records, compression=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            if isinstance(record, dict):
                features = tf.train.Features(feature={k: feature(v) for k, v in record.items()})
                record = tf.train.Example(features=features).SerializeToString()
            writer.write(record)
    return path


def numbered_records(numbers):
    return [{"id": np.int64(n), "obs/x": np.full((3, 2), n, np.float32)} for n in numbers]


def record_starts(path):
    data, starts = Path(path).read_bytes(), [0]
    while starts[-1] < len(data):
        starts.append(starts[-1] + 16 + struct.unpack_from("<Q", data, starts[-1])[0])
    return starts


def flip_byte(path, position):
    data = bytearray(Path(path).read_bytes())
    data[position] ^= 0xFF
    Path(path).write_bytes(data)


def firsts(dataset, key="_traj_index"):
    """The first step's value in each trajectory."""
    values = []
    for trajectory in dataset.as_numpy_iterator():
        for part in [key] if key in trajectory else key.split("/"):
            trajectory = trajectory[part]
        values.append(trajectory[0].tolist())
    return values


def counting(*lengths, seed=0):
    """Trajectories in which `x` is 10 times the episode plus the step."""
    episodes = [{"x": np.arange(length) + 10 * n} for n, length in enumerate(lengths)]
    return dl.DLataset.from_episodes(episodes, seed=seed)


def xs(dataset):
    return [element["x"].tolist() for element in dataset.iterator()]


def gap(a, b):
    a, b = np.asarray(a), np.asarray(b)
    assert a.shape == b.shape
    return np.abs(a.astype(np.float64) - b).max(initial=0)


def assert_same(a, b):
    tf.nest.assert_same_structure(a, b, check_types=False)
    for left, right in zip(tf.nest.flatten(a), tf.nest.flatten(b), strict=True):
        np.testing.assert_array_equal(left, right)


def in_graph(fn, *values, shapes=None):
    """Calls `fn` in a graph that knows only the ranks of its arguments, or else `shapes`."""
    values = [tf.convert_to_tensor(value) for value in values]
    shapes = shapes or [[None] * value.shape.rank for value in values]
    specs = [tf.TensorSpec(s, v.dtype) for s, v in zip(shapes, values, strict=True)]
    return tf.function(fn, input_signature=specs)(*values)


def table_of(*lengths, first=0, path=None):
    """A table in which `x` counts the frames from `first`."""
    starts = first + np.cumsum([0, *lengths])
    episodes = [{"x": np.arange(a, b)} for a, b in itertools.pairwise(starts)]
    return dl.DLataset.from_episodes(episodes, seed=0).to_table(path)


def without(element, *keys):
    return {key: value for key, value in element.items() if key not in keys}
