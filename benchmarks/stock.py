"""Each workload with TFDS and stock TensorFlow ops alone. All repeat for ever, and yield frames."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
import tensorflow_datasets as tfds

Frame = dict[str, Any]
AUTOTUNE = tf.data.AUTOTUNE


def trajectories(folder: Path) -> tf.data.Dataset:
    episodes = tfds.builder_from_directory(folder).as_dataset(
        split="train",
        shuffle_files=True,
        decoders={"steps": tfds.decode.SkipDecoding()},
        # A real dataset is too large for TFDS to keep in memory.
        read_config=tfds.ReadConfig(try_autocache=False),
    )
    return episodes.repeat().map(lambda episode: episode["steps"])


def frames(folder: Path, offsets: Mapping[str, list[int]] | None = None) -> tf.data.Dataset:
    def windowed(steps: Frame) -> Frame:
        length, result = tf.shape(steps["action"])[0], dict(steps)
        for key, shifts in (offsets or {}).items():
            wanted = tf.range(length)[:, None] + shifts
            nearest = tf.clip_by_value(wanted, 0, length - 1)
            result[key] = tf.nest.map_structure(lambda v, at=nearest: tf.gather(v, at), steps[key])
            result[f"{key}_mask"] = wanted == nearest
        return result

    episodes = trajectories(folder).map(windowed, AUTOTUNE) if offsets else trajectories(folder)
    return episodes.flat_map(tf.data.Dataset.from_tensor_slices)


def on_cameras(dataset: Any, fns: Mapping[str, Callable[[tf.Tensor], tf.Tensor]]) -> Any:
    """Other cameras are dropped."""

    def mapped(frame: Frame) -> Frame:
        observation = frame["observation"]
        images = {camera: fn(observation[camera]) for camera, fn in fns.items()}
        return {**frame, "observation": {"state": observation["state"], **images}}

    return dataset.map(mapped, num_parallel_calls=AUTOTUNE)


def decode(encoded: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_image(encoded, expand_animations=False, dtype=tf.uint8)


def fresh_seed() -> tf.Tensor:
    return tf.random.uniform([2], maxval=tf.int32.max, dtype=tf.int32)


def augmenter(side: int, config: Mapping[str, Any]) -> Callable[[tf.Tensor], tf.Tensor]:
    """For one encoded image, or a window of them that shares its draws."""

    def one(encoded: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        image = tf.image.resize(decode(encoded), (side, side), "lanczos3", antialias=True)
        image = tf.cast(tf.clip_by_value(tf.round(image), 0, 255), tf.uint8)
        image = tf.image.convert_image_dtype(image, tf.float32)
        for number, name in enumerate(config):
            if name == "random_resized_crop":
                box = _box(seed, **config[name])
                image = tf.image.crop_and_resize(image[None], box[None], [0], (side, side))[0]
            else:
                image = getattr(tf.image, f"stateless_{name}")(image, *config[name], seed + number)
            image = tf.clip_by_value(image, 0, 1)
        return tf.image.convert_image_dtype(image, tf.uint8, saturate=True)

    def augment(encoded: tf.Tensor) -> tf.Tensor:
        seed = fresh_seed()
        if encoded.shape.rank == 0:
            return one(encoded, seed)
        return tf.stack([one(string, seed) for string in tf.unstack(encoded)])

    return augment


def _box(seed: tf.Tensor, scale: list[float], ratio: list[float]) -> tf.Tensor:
    draws = tf.random.stateless_uniform([4], seed)
    area = scale[0] + draws[0] * (scale[1] - scale[0])
    aspect = ratio[0] * (ratio[1] / ratio[0]) ** draws[1]
    sides = tf.minimum(tf.sqrt([area / aspect, area * aspect]), 1)
    corner = draws[2:] * (1 - sides)
    return tf.concat([corner, corner + sides], 0)
