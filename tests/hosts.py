"""A training job, for one JAX process or for each of two: `hosts.py FOLDER HOST PORT`."""

import functools
import json
import pickle
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import xla_client

import dlimp as dl

GLOBAL_BATCH, STEPS = 8, 5
JITTER = {"augment_order": ["random_brightness"], "random_brightness": [0.3]}


def sharding_over(*axes):
    """With two processes, `outer` runs across them and `inner` within each."""
    mesh = Mesh(np.array(jax.devices()).reshape(2, -1), ["outer", "inner"])
    return NamedSharding(mesh, PartitionSpec(*axes))


def iterator(folder, sharding, **changes):
    shard = dl.shard_for(sharding)
    table = dl.FrameTable.open(folder / "table")
    frames = dl.DLataset.from_tables(table, **{"seed": 0, "shard": shard, **changes})
    frames = frames.frame_map(lambda frame: dl.transforms.process_images(frame, augment=JITTER))
    return frames.batch(GLOBAL_BATCH // shard[1]).iterator(sharding=sharding)


def train(batches, weights, steps):
    """The new weights, and each whole global batch."""

    def step(weights, batch):
        def loss(weights):
            colours = batch["observation"]["image"].mean((1, 2)) / 255
            return ((colours @ weights - batch["action"]) ** 2).mean()

        return weights - 0.1 * jax.grad(loss)(weights), batch

    step, seen = jax.jit(step, out_shardings=sharding_over()), []
    for _ in range(steps):
        weights, batch = jax.device_get(step(weights, next(batches)))
        seen.append(batch)
    return weights, seen


def own_rows(array):
    return {part.index[0].start: part.data.tolist() for part in array.addressable_shards}


def complaint(folder, sharding, **changes):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "dlimp")
        try:
            iterator(folder, sharding, **changes).close()
        except (ValueError, UserWarning) as error:
            return f"{type(error).__name__}: {error}"


def main(folder, host):
    split, replicated = sharding_over(("outer", "inner")), sharding_over("inner")
    batches = iterator(folder, split)
    weights, seen = train(batches, np.zeros((3, 2), np.float32), STEPS)
    rows = dl.DLataset.range(10 * host, 10 * host + 3).map(lambda x: {"x": x})
    short = rows.batch(2).iterator(sharding=sharding_over("outer"))
    replicas = next(iterator(folder, replicated))
    result = {
        "weights": weights,
        "seen": seen,
        "state": json.dumps(batches.state_dict()),
        "short": [(b["x"].shape, own_rows(b["x"]), own_rows(b["_valid"])) for b in short],
        "shards": [dl.shard_for(split), dl.shard_for(replicated)],
        "replica": own_rows(replicas["observation"]["image"]),
        "by process": complaint(folder, replicated, shard=(host, 2)),
        "no seed": complaint(folder, replicated, shard=None, seed=None),
        "other count": complaint(folder, split, shard=(host, 3)),
        "no shard": complaint(folder, split, shard=None),
        "swapped": complaint(folder, split, shard=(1 - host, 2)),
    }
    (folder / f"{host}.pickle").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    address = f"127.0.0.1:{sys.argv[3]}"
    # The default only in later releases.
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    # Gloo would use the address of the host name, and JAX has no setting for that.
    gloo = functools.partial(xla_client._xla.make_gloo_tcp_collectives, hostname="127.0.0.1")
    xla_client._xla.make_gloo_tcp_collectives = gloo
    jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
    main(Path(sys.argv[1]), int(sys.argv[2]))
