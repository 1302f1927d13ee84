"""The pipelines under comparison. Each repeats the same shards for ever, and yields frames."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf
import tensorflow_datasets as tfds

import dlimp as dl
from dlimp._cli.streaming_demo import OPENVLA_AUGMENTATION

SIZE = (224, 224)
Frame = dict[str, Any]


def tfds_frames(folder: Path) -> tf.data.Dataset:
    episodes = tfds.builder_from_directory(folder).as_dataset(
        split="train",
        shuffle_files=True,
        decoders={"steps": tfds.decode.SkipDecoding()},
        # A real dataset is too large for TFDS to keep in memory.
        read_config=tfds.ReadConfig(try_autocache=False),
    )
    return episodes.repeat().flat_map(lambda e: tf.data.Dataset.from_tensor_slices(e["steps"]))


def dlimp_frames(folder: Path) -> dl.DLataset:
    return dl.DLataset.from_rlds(folder).repeat().flatten()


def stock_images(folder: Path) -> tf.data.Dataset:
    return tfds_frames(folder).map(_on_image(_stock_ops), num_parallel_calls=tf.data.AUTOTUNE)


def client_images(folder: Path) -> dl.DLataset:
    return dlimp_frames(folder).frame_map(_on_image(_client_calls))


def processed_images(folder: Path) -> dl.DLataset:
    return dlimp_frames(folder).frame_map(
        lambda frame: dl.transforms.process_images(frame, size=SIZE, augment=OPENVLA_AUGMENTATION)
    )


def decoded_images(folder: Path) -> dl.DLataset:
    return dlimp_frames(folder).frame_map(_on_image(_decode))


def _on_image(fn: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[Frame], Frame]:
    def mapped(frame: Frame) -> Frame:
        observation = frame["observation"]
        return {**frame, "observation": {**observation, "image": fn(observation["image"])}}

    return mapped


def _decode(encoded: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_image(encoded, expand_animations=False, dtype=tf.uint8)


def _fresh_seed() -> tf.Tensor:
    return tf.random.uniform([2], maxval=tf.int32.max, dtype=tf.int32)


def _client_calls(encoded: tf.Tensor) -> tf.Tensor:
    image = dl.transforms.resize_image(_decode(encoded), size=SIZE)
    return dl.transforms.augment_image(image, seed=_fresh_seed(), **OPENVLA_AUGMENTATION)


def _stock_ops(encoded: tf.Tensor) -> tf.Tensor:
    image = tf.image.resize(_decode(encoded), SIZE, "lanczos3", antialias=True)
    image = tf.cast(tf.clip_by_value(tf.round(image), 0, 255), tf.uint8)
    image = tf.image.convert_image_dtype(image, tf.float32)
    seed, side = _fresh_seed(), 0.9**0.5
    corner = tf.random.stateless_uniform([1, 2], seed, maxval=1 - side)
    box = tf.concat([corner, corner + side], axis=1)
    image = tf.clip_by_value(tf.image.crop_and_resize(image[None], box, [0], SIZE)[0], 0, 1)
    for number, name in enumerate(OPENVLA_AUGMENTATION["augment_order"][1:], start=1):
        op = getattr(tf.image, f"stateless_{name}")
        image = tf.clip_by_value(op(image, *OPENVLA_AUGMENTATION[name], seed + number), 0, 1)
    return tf.image.convert_image_dtype(image, tf.uint8, saturate=True)
