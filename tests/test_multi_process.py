"""Two real JAX processes, on loopback, build one global batch."""

import os
import socket
import subprocess
import sys

SCRIPT = """
import sys
import jax
import numpy as np

host = int(sys.argv[1])
address = f"127.0.0.1:{sys.argv[2]}"
jax.distributed.initialize(address, 2, host, coordinator_bind_address=address)
import dlimp as dl

mesh = jax.sharding.Mesh(np.array(jax.devices()), ["data"])
sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
rows = dl.DLataset.range(10 * host, 10 * host + 3).map(lambda x: {"x": x})
for batch in rows.batch(2).iterator(sharding=sharding):
    (x,), (valid,) = batch["x"].addressable_shards, batch["_valid"].addressable_shards
    print("batch", batch["x"].shape, x.index[0].start, x.data.tolist(), valid.data.tolist())
"""


def test_each_process_supplies_its_part():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {"XLA_FLAGS": ""}
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT, str(host), str(port)],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for host in range(2)
    ]
    try:
        outputs = [host.communicate(timeout=240)[0].splitlines() for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [[line for line in lines if line.startswith("batch")] for lines in outputs] == [
        ["batch (4,) 0 [0, 1] [True, True]", "batch (4,) 0 [2, 0] [True, False]"],
        ["batch (4,) 2 [10, 11] [True, True]", "batch (4,) 2 [12, 0] [True, False]"],
    ]
