"""Uses the recipe of `cotrain.py` as a robot would, with only NumPy and Pillow installed.

python examples/on_the_robot.py FOLDER

Training targets stand in for a policy's output, so the commands must be the recorded actions.
"""

import sys
from pathlib import Path

import numpy as np

import dlimp as dl

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoint")
recipe, samples = dl.Recipe.load(folder / "recipe.json"), np.load(folder / "samples.npz")

for number, robot in enumerate(samples["_dataset_index"]):
    raw = {"image": np.zeros((480, 640, 3), np.uint8), "state": samples["state"][number]}
    seen = recipe.observation(raw, dataset=robot)
    commands = recipe.action(samples["target"][number], raw, dataset=robot)
    error = np.abs(commands - samples["action"][number][:, : commands.shape[1]]).max()
    chunk = f"commands {commands.shape} at {recipe.rate} Hz"
    print(f"robot {robot}: sees {seen['image'].shape}, {chunk}, error {error:.1e}")
