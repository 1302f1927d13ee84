"""Mixes two robots as Octo does, and trains a linear policy on batches sharded over 4 devices.

python examples/octo_style.py BRIDGE_FOLDER ROBOMIMIC_IMAGE_FOLDER
"""

import argparse
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

import dlimp as dl
from dlimp import transforms as T

NAMES = {
    "obs/image_primary": ["observation/image_0", "observation/agentview_image"],
    "obs/proprio": ["observation/state", "observation/robot0_eef_pos"],
    "action": "action",
}
JITTER = {
    "random_resized_crop": {"scale": [0.8, 1.0], "ratio": [0.9, 1.1]},
    "random_brightness": [0.1],
    "augment_order": ["random_resized_crop", "random_brightness"],
}
# The gripper is last. It is absolute, so it is not normalised, and repeats past the episode's end.
IS_RELATIVE = [True] * 6 + [False]
ACTION_FILL = [0] * 6 + ["edge"]


def load(path: str, names: dict[str, Any]) -> tuple[dl.DLataset, int]:
    standardize = T.compose(
        lambda t: T.rename_keys(t, names, keep=False),
        lambda t: T.map_keys(
            t, dict.fromkeys(["action", "*proprio"], lambda x: tf.cast(x, "float32"))
        ),
    )
    episodes = dl.DLataset.from_rlds(path, seed=0, decode_tensors=True).traj_map(standardize)
    stats = dl.compute_statistics(episodes, ["action", "obs/proprio"])
    episodes = episodes.traj_map(lambda t: stats.normalize(t, mask={"action": IS_RELATIVE}))
    return episodes.repeat(), stats["num_transitions"]


def pipeline(bridge: str, robomimic: str) -> dl.DLataset:
    with_wrist = {**NAMES, "obs/image_wrist": "observation/robot0_eye_in_hand_image"}
    robots = [load(bridge, NAMES), load(robomimic, with_wrist)]
    offsets = {"obs": [-1, 0], "action": range(4)}
    frames = [
        robot.traj_map(lambda t: T.window(t, offsets, fill={"action": ACTION_FILL})).flatten()
        for robot in dl.align_datasets([episodes for episodes, _ in robots])
    ]
    frame_counts = [count for _, count in robots]
    mixed = dl.DLataset.sample_from_datasets(frames, frame_counts, seed=0).shuffle(1000, seed=0)
    sizes = {"image_primary": (128, 128), "image_wrist": (64, 64)}
    return mixed.frame_map(lambda f: T.process_images(f, size=sizes, augment=JITTER)).batch(32)


@jax.jit
def train_step(weights: jax.Array, batch: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
    colours = [batch["obs"][key].mean((2, 3)) / 255 for key in ("image_primary", "image_wrist")]
    features = jnp.concatenate([*colours, batch["obs"]["proprio"]], -1).reshape(32, -1)
    counts = batch["_mask"]["action"] & batch["_valid"][:, None]

    def loss(weights: jax.Array) -> jax.Array:
        errors = jnp.einsum("bf,fta->bta", features, weights) - batch["action"]
        return jnp.mean(jnp.square(errors).mean(-1), where=counts)

    value, gradient = jax.value_and_grad(loss)(weights)
    return weights - 0.3 * gradient, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bridge")
    parser.add_argument("robomimic")
    args = parser.parse_args()
    os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=4")
    tf.config.set_visible_devices([], "GPU")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))

    weights, losses = jnp.zeros((2 * (3 + 3 + 7), 4, 7)), []
    with pipeline(args.bridge, args.robomimic).take(100).iterator(sharding=sharding) as batches:
        for batch in batches:
            weights, loss = train_step(weights, batch)
            losses.append(loss)
            if batches.step % 25 == 0:
                print(f"step {batches.step:3}  loss {np.mean(losses[-25:]):.3f}")
    for key, value in batch["obs"].items():
        print(f"{key} {value.shape} on {len(value.devices())} devices")


if __name__ == "__main__":
    main()
