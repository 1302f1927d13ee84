"""Trains one small policy on two robots, and saves its recipe beside the checkpoint.

python examples/cotrain.py FIRST_DATASET SECOND_DATASET --output FOLDER

The policy sees a camera and the joints, and predicts a chunk of actions relative to them.
`on_the_robot.py` then uses the recipe as a robot would.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dlimp as dl
from dlimp import transforms as T

# For each key, its names in the datasets. The first that a dataset has is used.
KEYS = {
    "image": ["video/ego_view", "observation/images/wrist", "observation/image"],
    "state": ["state/joints", "observation/state"],
    "action": ["action/joints", "action"],
}
JITTER = {"random_rotation": [5], "random_brightness": [0.3]}
SIDE, HORIZON = 64, 16
Tree = dict[str, Any]
READ: Tree = {"seed": 0, "window": {"action": range(HORIZON)}, "where": "moving"}


def standardize(traj: Tree) -> Tree:
    traj = T.rename_keys(traj, KEYS, keep=False)
    traj = T.map_keys(traj, dict.fromkeys(["state", "action"], np.float32))
    return {**traj, "moving": T.non_idle(traj["action"])}


def load(paths: list[str]) -> tuple[dl.Recipe, list[dl.FrameTable]]:
    robots = [dl.FrameTable.from_path(path, resize=SIDE, fit="pad") for path in paths]
    tables = dl.align_datasets([robot.map(standardize) for robot in robots])
    recipe = dl.Recipe(
        images={"size": SIDE, "fit": "pad", "augment": JITTER},
        relative={"to": {"action": "state"}, "mask": [True] * 6},
        normalize={"mode": "quantile"},
    )
    return recipe.with_statistics(dl.Loader(tables, 64, **READ), ["action", "state"]), tables


def features(batch: Tree) -> jax.Array:
    thumbnails = jax.image.resize(batch["image"] / 255, (len(batch["image"]), 8, 8, 3), "linear")
    robots = batch["_dataset_index"][:, None]
    return jnp.concatenate([thumbnails.reshape(len(robots), -1) - 0.5, batch["state"], robots], 1)


def loss(layers: list[jax.Array], batch: Tree) -> jax.Array:
    predicted = (jax.nn.gelu(features(batch) @ layers[0]) @ layers[1]).reshape(
        batch["action"].shape
    )
    return jnp.mean((predicted - batch["action"]) ** 2, where=batch["_mask"]["action"][..., None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--output", type=Path, default=Path("checkpoint"))
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    recipe, tables = load(args.datasets)
    read = {**READ, "weights": [1] * len(tables)}
    recipe.save(args.output / "recipe.json")
    batches = iter(dl.Loader(tables, 64, recipe=recipe, sharding=jax.devices()[0], **read))

    first, optimizer = next(batches), optax.adam(3e-3)
    hidden = jax.nn.initializers.he_normal()(jax.random.PRNGKey(0), (features(first).shape[1], 256))
    layers = [hidden, jnp.zeros((256, first["action"][0].size))]
    state, losses = optimizer.init(layers), []

    @jax.jit
    def update(layers: list[jax.Array], state: Any, batch: Tree) -> tuple[Any, Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(layers, batch)
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(layers, changes), state, value

    for step in range(1, args.steps + 1):
        layers, state, value = update(layers, state, next(batches))
        losses.append(value)
        if step % max(1, args.steps // 10) == 0:
            print(f"step {step:5}  loss {np.mean(losses):.4f}", flush=True)
            losses.clear()
    np.savez(args.output / "policy.npz", *layers)

    # A few frames as recorded, and their targets, for the other script to check itself against.
    recorded = next(iter(dl.Loader(tables, 8, **read)))
    np.savez(
        args.output / "samples.npz",
        target=recipe.eval(recorded)["action"],
        **{key: recorded[key] for key in ("state", "action", "_dataset_index")},
    )


if __name__ == "__main__":
    main()
