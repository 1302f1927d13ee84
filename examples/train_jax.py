"""Trains a small policy by behaviour cloning, on the demo's reaching task or any dataset.

python examples/train_jax.py [DATASET] [--checkpoints FOLDER]

The policy sees the first colour camera, or the numeric observations if there is none. With
checkpoints, a run that was killed goes on with the same losses when it is started again.
"""

import argparse
import itertools
import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tensorflow as tf

import dlimp as dl
from dlimp import transforms as T

DEMO_DATASET = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dlimp", "reaching")
KEYS = {
    "observation": ["observation", "observations", "obs", "state"],
    "action": ["action", "actions"],
}
# JPEG, PNG, and BMP, which holds decoded video and arrays of pixels.
IMAGE_STARTS = (b"\xff\xd8", b"\x89PNG", b"BM")
IMAGE_SIZE = (48, 48)
AUGMENTATION = {
    "random_resized_crop": {"scale": [0.9, 1.0], "ratio": [0.95, 1.05]},
    "random_brightness": [0.1],
    "random_contrast": [0.9, 1.1],
    "augment_order": ["random_resized_crop", "random_brightness", "random_contrast"],
}
Tree = dict[str, Any]


def as_vectors(values: Any) -> tf.Tensor:
    """All the numbers in `values`, as one float32 vector for each step."""
    leaves = [
        v for v in tf.nest.flatten(values) if isinstance(v, tf.Tensor) and v.dtype != tf.string
    ]
    rows = [tf.reshape(v, [-1, v.shape[1:].num_elements()]) for v in leaves]
    return tf.concat([tf.cast(row, tf.float32) for row in rows], axis=1)


def first_of(traj: Tree, names: list[str]) -> Any:
    for name in names:
        if name in traj:
            return traj[name]
    raise SystemExit(f"The dataset has none of the keys {names}, but {list(traj)}.")


def find_camera(episodes: dl.DLataset) -> str | None:
    first = T.flatten_dict(next(episodes.take(1).flatten().batch(1).fetch().iterator()))
    for key, value in sorted(first.items()):
        is_image = value.dtype == object and value.ndim == 1 and isinstance(value[0], bytes)
        if is_image and value[0].startswith(IMAGE_STARTS) and "depth" not in key:
            return key
    return None


def load_batches(path: str, split: str, batch_size: int, seed: int, folder: Path | None) -> Any:
    episodes = dl.DLataset.from_path(path, split, shuffle=False, lazy=True)
    camera = find_camera(episodes)
    print(f"{len(episodes)} episodes; the policy sees {camera or 'the numeric observations'}")

    def standardize(traj: Tree) -> Tree:
        if camera is None:
            seen = {"state": as_vectors(first_of(traj, KEYS["observation"]))}
        else:
            seen = {"image": T.flatten_dict(traj)[camera]}
        return {**seen, "action": as_vectors(first_of(traj, KEYS["action"]))}

    episodes = episodes.traj_map(standardize)
    numeric = ["action"] if camera else ["action", "state"]
    statistics = dl.compute_statistics(episodes.take(1000), numeric, progress=False)
    table = episodes.traj_map(statistics.normalize).to_table(folder)
    frames = dl.DLataset.from_tables(table, seed=seed)
    if camera is not None:
        frames = frames.frame_map(
            lambda frame: T.process_images(frame, size=IMAGE_SIZE, augment=AUGMENTATION)
        )
    return frames.batch(batch_size).iterator(sharding=jax.devices()[0])


def encode(convolutions: list[jax.Array], batch: Tree) -> jax.Array:
    if "image" not in batch:
        return batch["state"]
    x = batch["image"] / 127.5 - 1
    for kernel in convolutions:
        x = jax.lax.conv_general_dilated(
            x, kernel, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(x)
    return x.reshape(len(x), -1)


def initialize(seed: int, batch: Tree) -> Tree:
    keys = iter(jax.random.split(jax.random.PRNGKey(seed), 4))
    draw = jax.nn.initializers.he_normal()
    widths = [batch["image"].shape[-1], 16, 16, 16] if "image" in batch else []
    convolutions = [draw(next(keys), (3, 3, *pair)) for pair in itertools.pairwise(widths)]
    return {
        "convolutions": convolutions,
        "hidden": draw(next(keys), (encode(convolutions, batch).shape[1], 128)),
        "bias": jnp.zeros(128),
        "output": jnp.zeros((128, batch["action"].shape[1])),
    }


def loss(params: Tree, batch: Tree) -> jax.Array:
    hidden = jax.nn.relu(encode(params["convolutions"], batch) @ params["hidden"] + params["bias"])
    return jnp.mean((hidden @ params["output"] - batch["action"]) ** 2)


def save(file: Path, model: Any, batches: Any) -> None:
    """One file, replaced in one step, so that the model and the data's position always agree."""
    draft = file.with_suffix(".draft.npz")
    np.savez(draft, *jax.tree_util.tree_leaves(model), data=json.dumps(batches.state_dict()))
    draft.replace(file)


def restore(file: Path, like: Any, batches: Any) -> Any:
    stored = np.load(file)
    leaves, structure = jax.tree_util.tree_flatten(like)
    batches.load_state_dict(json.loads(str(stored["data"])))
    return jax.tree_util.tree_unflatten(structure, [stored[f"arr_{i}"] for i in range(len(leaves))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", nargs="?", help="default: the one that `dlimp demo` generates")
    parser.add_argument("--split", default="train")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoints", type=Path, help="a folder to save in and resume from")
    args = parser.parse_args()
    if args.dataset is None and not os.path.isdir(os.path.expanduser(DEMO_DATASET)):
        parser.error("give a dataset, or run `dlimp demo` first to generate one")

    # Leaves the accelerator's memory to JAX.
    tf.config.set_visible_devices([], "GPU")
    dataset = args.dataset or DEMO_DATASET
    batches = load_batches(dataset, args.split, args.batch_size, args.seed, args.checkpoints)
    params = initialize(args.seed, next(batches))
    optimizer = optax.adam(2e-3)
    state = optimizer.init(params)
    checkpoint = args.checkpoints and args.checkpoints / "checkpoint.npz"
    if checkpoint and checkpoint.exists():
        params, state = restore(checkpoint, (params, state), batches)

    @jax.jit
    def update(params: Tree, state: Any, batch: Tree) -> tuple[Any, Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(params, batch)
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, changes), state, value

    losses = []
    # The first batch only gave the model its shapes, so batch n is that of step n.
    for step in range(batches.step, args.steps + 1):
        params, state, value = update(params, state, next(batches))
        losses.append(value)
        if step % max(1, args.steps // 10) == 0:
            print(f"step {step:5}  loss {np.mean(losses):.4f}", flush=True)
            losses.clear()
            if checkpoint:
                save(checkpoint, (params, state), batches)


if __name__ == "__main__":
    main()
