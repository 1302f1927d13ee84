"""A small learnable dataset: a two-link arm, seen from above, reaches for a red ball."""

import contextlib
import os
from typing import Any

import filelock
import numpy as np

from dlimp._base.storage import INFO_FILE, cache_folder
from dlimp._formats.rlds.sink import VERSION
from dlimp._write.writers import write_rlds

_EPISODES = 256
_SHARDS = 4
_SIDE = 96
_STEPS = 16
# Positions are (y, x), as shares of the image.
_SHOULDER = np.array([1.0, 0.5])
_LINK = 0.48
_REACH_PER_STEP = 0.15
_PIXELS = (np.moveaxis(np.indices((_SIDE, _SIDE)), 0, -1) + 0.5) / _SIDE


def ensure_dataset() -> str:
    """The dataset's folder in the user's cache, where it is generated on first use."""
    parent = cache_folder()
    folder = os.path.join(parent, "reaching")
    info = os.path.join(folder, VERSION, INFO_FILE)
    if not os.path.exists(info):
        print("Generating a reaching task ...", flush=True)
        # A second demo waits for the first one's dataset.
        with filelock.FileLock(f"{folder}.lock"), contextlib.suppress(FileExistsError):
            write_rlds(
                range(_EPISODES),
                parent,
                name="reaching",
                load=_episode,
                shard_episodes=_EPISODES // _SHARDS,
                progress=False,
            )
    return folder


def _episode(number: int) -> dict[str, Any]:
    random = np.random.default_rng(number)
    hand, ball = random.uniform(0.15, 0.8, (2, 2)).astype(np.float32)
    table = random.uniform(170, 230, 3)
    hands, actions = [], []
    for _ in range(_STEPS):
        hands.append(hand)
        actions.append((ball - hand) * np.float32(_REACH_PER_STEP))
        hand = hand + actions[-1]
    return {
        "observation": {"image": [_render(hand, ball, table) for hand in hands], "state": hands},
        "action": actions,
        "language_instruction": "reach the red ball",
        "traj_metadata": {"episode_metadata": {"ball": ball}},
    }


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
