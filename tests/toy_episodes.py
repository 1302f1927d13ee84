"""Episodes for the writers' tests. Worker processes import this, so it has no TensorFlow."""

import json
import os
from pathlib import Path

import numpy as np


def picture(height=24, width=32, seed=0):
    """Smooth, so that JPEG stays close to it, and different in each channel."""
    y, x = np.mgrid[:height, :width]
    waves = [np.sin((y + 3 * seed) / 7 + k) * np.cos(x / 9 + 2 * k) for k in range(3)]
    return (127 + 110 * np.stack(waves, -1)).astype(np.uint8)


def recording(number):
    random, length = np.random.default_rng(number), 2 + number % 3
    return {
        "observation": {
            "image": np.stack([picture(seed=number + step) for step in range(length)]),
            "state": random.normal(size=(length, 3)).astype(np.float32),
        },
        "action": np.full((length, 2), number, np.float32),
        "language_instruction": f"größe {number}",
        "traj_metadata": {"id": number},
    }


def logged(log, number):
    """`recording`, noting the call in the folder `log`."""
    Path(log).mkdir(exist_ok=True)
    Path(log, f"{number}-{os.getpid()}").touch()
    return recording(number)


def calls(log):
    """The episodes that were loaded and the processes that did it, since the last time."""
    pairs = [tuple(map(int, path.name.split("-"))) for path in Path(log).iterdir()]
    for path in Path(log).iterdir():
        path.unlink()
    return sorted({number for number, _ in pairs}), {pid for _, pid in pairs}


def files_in(folder):
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): p.read_bytes() for p in paths if p.name != ".dlimp-lock"}


def manifest_in(folder):
    [path] = Path(folder).glob("dlimp-manifest*.json")
    return json.loads(path.read_text())
