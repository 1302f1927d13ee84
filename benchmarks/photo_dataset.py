"""An RLDS dataset, shaped like BridgeData V2, whose frames are real photographs."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from dlimp._formats.rlds_writer import VERSION, write_generated

SIDE = 256
STEPS = 40
SHARDS = 8
EPISODES_PER_SHARD = 32


def build(photos: Path, parent: Path) -> Path:
    """Writes the dataset from the JPEG files under `photos`, and returns its version folder."""
    files = sorted(file for file in photos.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        raise SystemExit(f"There are no JPEG files under {photos}.")
    images = [_stored_image(file) for file in files[:1000]]
    print(f"{len(images)} photographs, {np.mean([len(i) for i in images]) / 1000:.0f} kB each")

    def episode(number: int) -> dict[str, Any]:
        vectors = np.random.default_rng(number).normal(size=(STEPS, 2, 7)).astype(np.float32)
        steps = [
            {
                "observation": {
                    "image": images[(number * STEPS + i) % len(images)],
                    "state": state,
                },
                "action": action,
                "language_instruction": "put the carrot on the plate",
                "reward": float(i == STEPS - 1),
                "discount": 1.0,
                "is_first": i == 0,
                "is_last": i == STEPS - 1,
                "is_terminal": i == STEPS - 1,
            }
            for i, (state, action) in enumerate(vectors)
        ]
        return {"steps": steps, "episode_metadata": {"episode_id": number}}

    folder = parent / "photos"
    write_generated(
        str(folder), _features(), episode, shards=SHARDS, episodes_per_shard=EPISODES_PER_SHARD
    )
    return folder / VERSION


def _stored_image(file: Path) -> bytes:
    image = tf.io.decode_jpeg(file.read_bytes(), channels=3)
    resized = tf.image.resize(image, (SIDE, SIDE), "lanczos3", antialias=True)
    return tf.io.encode_jpeg(tf.saturate_cast(tf.round(resized), tf.uint8), quality=95).numpy()


def _features() -> Any:
    vector = tfds.features.Tensor(shape=(7,), dtype=np.float32)
    image = tfds.features.Image(shape=(SIDE, SIDE, 3), encoding_format="jpeg")
    step = {
        "observation": {"image": image, "state": vector},
        "action": vector,
        "language_instruction": tfds.features.Text(),
        **dict.fromkeys(["reward", "discount"], np.float32),
        **dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_),
    }
    return tfds.features.FeaturesDict(
        {"steps": tfds.features.Dataset(step), "episode_metadata": {"episode_id": np.int32}}
    )
