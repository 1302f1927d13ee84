"""The RLDS datasets that the benchmarks read. Their frames are real photographs."""

import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import dlimp as dl


class Shape(NamedTuple):
    cameras: tuple[str, ...]
    size: tuple[int, int]
    episodes: int
    steps: int = 40
    shards: int = 8


SHAPES = {
    "bridge": Shape(("image",), (256, 256), 256),
    "pair": Shape(("image", "wrist_image"), (256, 256), 1250, shards=25),
    "octo": Shape(("image", "wrist_image"), (480, 640), 64),
    "droid": Shape(("image", "wrist_image", "second_image"), (180, 320), 256),
    "state": Shape((), (0, 0), 1000, steps=200),
    "long": Shape(("image",), (8, 8), 30_000, steps=1000, shards=240),
}


class Datasets:
    """Each is written under `folder` when it is first asked for, unless it is there already."""

    def __init__(self, photos: Path, folder: Path) -> None:
        self.photos, self.folder = photos, folder
        files = sorted(f for f in photos.rglob("*") if f.suffix.lower() in (".jpg", ".jpeg"))
        if not files:
            raise SystemExit(f"There are no JPEG files under {photos}.")
        self._files = files[:1000]

    def __getitem__(self, name: str) -> Path:
        if not (self.folder / name / "1.0.0/dataset_info.json").exists():
            self._write(name, SHAPES[name])
        return self.folder / name / "1.0.0"

    def _write(self, name: str, shape: Shape) -> None:
        images = [_stored_image(file, shape.size) for file in self._files if shape.cameras]
        if images:
            kilobytes = np.mean([len(image) for image in images]) / 1000
            print(f"Writing {name}: {len(images)} photographs, {kilobytes:.1f} kB each", flush=True)
        episodes = map(functools.partial(_episode, shape, images), range(shape.episodes))
        limits: Any = {"shard_episodes": shape.episodes // shape.shards, "shard_bytes": 2**30}
        dl.write_rlds(episodes, self.folder, name=name, progress=False, **limits)


def warm(folder: Path) -> None:
    for file in filter(Path.is_file, folder.rglob("*")):
        file.read_bytes()


def evict(folder: Path) -> None:
    """Drops the files from the page cache. The disk's own cache is out of reach."""
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _episode(shape: Shape, images: list[bytes], number: int) -> dict[str, Any]:
    state, action = np.random.default_rng(number).normal(size=(2, shape.steps, 7)).astype("f")
    cameras = {
        camera: [
            images[(number * shape.steps + i + 35 * k) % len(images)] for i in range(shape.steps)
        ]
        for k, camera in enumerate(shape.cameras)
    }
    return {
        "observation": {**cameras, "state": state},
        "action": action,
        **({"language_instruction": "put the carrot on the plate"} if cameras else {}),
        "reward": (np.arange(shape.steps) == shape.steps - 1).astype(np.float32),
        "discount": np.float32(1),
        "traj_metadata": {"episode_metadata": {"episode_id": np.int32(number)}},
    }


def _stored_image(file: Path, size: tuple[int, int]) -> bytes:
    image = tf.io.decode_jpeg(file.read_bytes(), channels=3)
    resized = tf.image.resize(image, size, "lanczos3", antialias=True)
    return tf.io.encode_jpeg(tf.saturate_cast(tf.round(resized), tf.uint8), quality=95).numpy()
