"""A small learnable dataset: a two-link arm, seen from above, reaches for a red ball."""

import os
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from dlimp._formats import rlds_writer

_SIDE = 96
_STEPS = 16
# Positions are (y, x), as shares of the image.
_SHOULDER = np.array([1.0, 0.5])
_LINK = 0.48
_REACH_PER_STEP = 0.15
_PIXELS = (np.moveaxis(np.indices((_SIDE, _SIDE)), 0, -1) + 0.5) / _SIDE


def ensure_dataset() -> str:
    """The dataset's folder in the user's cache, where it is generated on first use."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.path.join(cache, "dlimp", "reaching")
    if not tf.io.gfile.exists(os.path.join(folder, rlds_writer.VERSION)):
        print("Generating a reaching task ...", flush=True)
        rlds_writer.write_generated(folder, _features(), _episode, shards=4, episodes_per_shard=64)
    return folder


def _features() -> Any:
    vector = tfds.features.Tensor(shape=(2,), dtype=np.float32)
    image = tfds.features.Image(shape=(_SIDE, _SIDE, 3), encoding_format="jpeg")
    step = {
        "observation": {"image": image, "state": vector},
        "action": vector,
        "language_instruction": tfds.features.Text(),
        **dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_),
    }
    return tfds.features.FeaturesDict(
        {"steps": tfds.features.Dataset(step), "episode_metadata": {"ball": vector}}
    )


def _episode(number: int) -> dict[str, Any]:
    random = np.random.default_rng(number)
    hand, ball = random.uniform(0.15, 0.8, (2, 2)).astype(np.float32)
    table = random.uniform(170, 230, 3)
    steps = []
    for step in range(_STEPS):
        action = (ball - hand) * np.float32(_REACH_PER_STEP)
        image = tf.io.encode_jpeg(_render(hand, ball, table), quality=95).numpy()
        steps.append(
            {
                "observation": {"image": image, "state": hand},
                "action": action,
                "language_instruction": "reach the red ball",
                "is_first": step == 0,
                "is_last": step == _STEPS - 1,
                "is_terminal": step == _STEPS - 1,
            }
        )
        hand = hand + action
    return {"steps": steps, "episode_metadata": {"ball": ball}}


def _render(hand: np.ndarray, ball: np.ndarray, table: np.ndarray) -> np.ndarray:
    reach = hand - _SHOULDER
    distance = np.linalg.norm(reach)
    bend = np.sqrt(_LINK**2 - (distance / 2) ** 2) / distance
    elbow = _SHOULDER + reach / 2 + bend * np.array([reach[1], -reach[0]])

    image = np.broadcast_to(table, (_SIDE, _SIDE, 3))
    for start, end, radius, colour in [
        (_SHOULDER, elbow, 0.03, (110, 110, 120)),
        (elbow, hand, 0.025, (130, 130, 140)),
        (ball, ball, 0.07, (220, 40, 40)),
        (hand, hand, 0.05, (40, 70, 210)),
    ]:
        line = end - start
        along = np.clip((_PIXELS - start) @ line / max(line @ line, 1e-9), 0, 1)
        gap = np.linalg.norm(_PIXELS - start - along[..., None] * line, axis=-1)
        cover = np.clip((radius - gap) * _SIDE + 0.5, 0, 1)[..., None]
        image = image + cover * (np.array(colour) - image)
    return image.round().astype(np.uint8)
