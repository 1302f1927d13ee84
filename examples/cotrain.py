"""Trains one small policy on two robots, and saves its recipe beside the checkpoint.

python examples/cotrain.py FIRST_DATASET SECOND_DATASET [--scores FIRST.csv SECOND.csv]

The policy sees a camera and the joints, and predicts a chunk of actions relative to them, at one
rate for both robots. Each robot's tasks come equally often, and its episodes by their scores. The
last episode of each is held out. `on_the_robot.py` then uses the recipe as a robot would.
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
KEYS: dict[str, Any] = {
    "image": ["video/ego_view", "observation/images/ego_view", "observation/images/wrist"],
    "state": ["state/joints", "observation/state"],
    "action": ["action/joints", "action"],
    "task": "language_instruction",
    "score": "score",
}
SIDE, HORIZON, RATE = 64, 16, 20
IMAGES = {
    "size": SIDE,
    "fit": "pad",
    "augment": {"random_rotation": [5], "random_brightness": [0.3]},
}
Tree = dict[str, Any]


def load(paths: list[str], scores: list[Path]) -> tuple[dl.Recipe, dl.Loader, dl.Loader]:
    def standardize(episode: Tree) -> Tree:
        episode = T.rename_keys(episode, KEYS, keep=False)
        return T.map_keys(episode, dict.fromkeys(["state", "action", "score"], np.float32))

    def tables(split: str) -> list[dl.FrameTable]:
        robots = [dl.FrameTable.from_path(path, split, resize=SIDE, fit="pad") for path in paths]
        return dl.align_datasets([r.join(scores[n]).map(standardize) for n, r in enumerate(robots)])

    read: Tree = {"seed": 0, "window": {"action": range(HORIZON)}, "rate": RATE}
    draw: Tree = read | {"weights": [1] * len(paths), "balance": "task", "frame_weights": "score"}
    relative = {"to": {"action": "state"}, "mask": [True] * 6}
    recipe = dl.Recipe(images=IMAGES, relative=relative, normalize={"mode": "quantile"})
    train, held_out = tables("train[:-1]"), tables("train[-1:]")
    recipe = recipe.with_statistics(dl.Loader(train, 64, **draw), ["action", "state"])
    return recipe, dl.Loader(train, 64, recipe=recipe, **draw), dl.Loader(held_out, 64, **read)


def scored_by_speed(path: str, file: Path) -> Path:
    """In place of a reward model: the shorter an episode, the higher its score."""
    table = dl.FrameTable.from_path(path, keys="episode_index")
    numbers, lengths = np.unique(table[:]["episode_index"], return_counts=True)
    rows = [f"{n},{lengths.min() / length}\n" for n, length in zip(numbers, lengths, strict=True)]
    file.write_text("".join(["episode_index,score\n", *rows]))
    return file


def without_text(batch: Tree) -> Tree:
    return {key: value for key, value in batch.items() if key != "task"}


def features(batch: Tree) -> jax.Array:
    images = jnp.asarray(batch["image"]) / 255
    thumbnails = jax.image.resize(images, (len(images), 8, 8, 3), "linear")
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
    parser.add_argument("--scores", type=Path, nargs="+", help="with episode_index and score")
    parser.add_argument("--output", type=Path, default=Path("checkpoint"))
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    args.output.mkdir(parents=True, exist_ok=True)
    made = (scored_by_speed(p, args.output / f"scores{n}.csv") for n, p in enumerate(args.datasets))
    recipe, loader, held_out = load(args.datasets, args.scores or list(made))
    recipe.save(args.output / "recipe.json")
    batches = map(without_text, loader)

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

    # Held-out frames as recorded, and their targets, for the other script to check itself against.
    recorded = next(iter(held_out))
    print(f"held out    loss {loss(layers, without_text(seen := recipe.eval(recorded))):.4f}")
    np.savez(
        args.output / "samples.npz",
        target=seen["action"][:8],
        **{key: recorded[key][:8] for key in ("state", "action", "_dataset_index")},
    )


if __name__ == "__main__":
    main()
