"""An RLDS dataset, shaped like BridgeData V2, whose frames are real photographs."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import dlimp as dl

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
        return {
            "observation": {
                "image": [images[(number * STEPS + i) % len(images)] for i in range(STEPS)],
                "state": vectors[:, 0],
            },
            "action": vectors[:, 1],
            "language_instruction": "put the carrot on the plate",
            "reward": (np.arange(STEPS) == STEPS - 1).astype(np.float32),
            "discount": np.float32(1),
            "traj_metadata": {"episode_metadata": {"episode_id": np.int32(number)}},
        }

    episodes = map(episode, range(SHARDS * EPISODES_PER_SHARD))
    return Path(
        dl.write_rlds(
            episodes, parent, name="photos", shard_episodes=EPISODES_PER_SHARD, progress=False
        )
    )


def _stored_image(file: Path) -> bytes:
    image = tf.io.decode_jpeg(file.read_bytes(), channels=3)
    resized = tf.image.resize(image, (SIDE, SIDE), "lanczos3", antialias=True)
    return tf.io.encode_jpeg(tf.saturate_cast(tf.round(resized), tf.uint8), quality=95).numpy()
