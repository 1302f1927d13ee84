"""Two real JAX processes, on loopback, train from one table. `hosts.py` is their program."""

import collections
import json
import os
import pickle
import socket
from types import SimpleNamespace

import forks
import hosts
import jax
import numpy as np
import pytest
from factories import assert_same
from hypothesis import given
from hypothesis import strategies as st

import dlimp as dl
from dlimp._jax.hosts import _share


@pytest.fixture(scope="module")
def folder(builder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    keys = ["observation/image", "action"]
    dl.DLataset.from_rlds(builder, shuffle=False, lazy=True, keys=keys).to_table(folder / "table")
    return folder


@pytest.fixture(scope="module")
def results(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    processes = [forks.start(hosts.__file__, folder, host, port, env=environment) for host in "01"]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [pickle.loads((folder / f"{host}.pickle").read_bytes()) for host in "01"]


def in_order(batch):
    """Rows are grouped by host, so only their order may differ."""
    order = np.lexsort(batch["_seed"].T)
    return jax.tree_util.tree_map(lambda value: value[order], batch)


def test_two_processes_train_and_resume_as_one(folder, results):
    sharding, start = hosts.sharding_over(("outer", "inner")), np.zeros((3, 2), np.float32)
    weights, expected = hosts.train(hosts.iterator(folder, sharding), start, 2 * hosts.STEPS)

    first, second = results
    assert first["state"] == second["state"]
    resumed = hosts.iterator(folder, sharding)
    resumed.load_state_dict(json.loads(first["state"]))
    resumed_weights, later = hosts.train(resumed, first["weights"], hosts.STEPS)

    seen = first["seen"] + later
    assert_same(list(map(in_order, seen)), list(map(in_order, expected)))
    np.testing.assert_allclose(resumed_weights, weights, rtol=1e-5)
    assert weights.all()
    # The action is the episode and the step. These 80 frames run past the end of an epoch of 68.
    frames = {tuple(action) for batch in seen for action in batch["action"].tolist()}
    assert frames == {(episode, step) for episode in range(23) for step in range(2 + episode % 3)}


def test_each_process_supplies_its_part(results):
    assert [result["short"] for result in results] == [
        [((4,), {0: [0, 1]}, {0: [True, True]}), ((4,), {0: [2, 0]}, {0: [True, False]})],
        [((4,), {2: [10, 11]}, {2: [True, True]}), ((4,), {2: [12, 0]}, {2: [True, False]})],
    ]


def test_replicas_get_the_same_pixels(results):
    assert [result["shards"] for result in results] == [[(0, 2), (0, 1)], [(1, 2), (0, 1)]]
    first, second = (result["replica"] for result in results)
    assert first == second and first[0] != first[4]


def test_a_shard_that_contradicts_the_sharding_is_not_accepted(results):
    for host, result in enumerate(results):
        assert result["by process"].startswith(
            f"ValueError: The loader has shard=({host}, 2), but the sharding needs (0, 1)."
        )
        assert result["no seed"].startswith("ValueError") and "no seed" in result["no seed"]
        assert result["other count"].startswith("ValueError")
        assert result["no shard"].startswith("UserWarning") and "2 copies" in result["no shard"]
        assert result["swapped"] is None


Device = collections.namedtuple("Device", ["id", "process_index"])


def grid_sharding(processes, splits_columns=False):
    """Stands in for a mesh whose device at `[row, column]` is in the given process."""
    devices = {place: Device(place, int(owner)) for place, owner in np.ndenumerate(processes)}
    indices = {
        device: (slice(row, row + 1), slice(column, column + 1) if splits_columns else slice(None))
        for (row, column), device in devices.items()
    }
    return SimpleNamespace(device_set=set(indices), devices_indices_map=lambda _: indices)


@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 2), st.randoms())
def test_processes_have_one_shard_exactly_if_they_hold_the_same_rows(
    groups, replicas, rows, random
):
    owners = np.reshape(random.sample(range(groups * replicas), groups * replicas), (groups, -1))
    sharding = grid_sharding(np.tile(owners, (rows, 1)))
    for (group, _), process in np.ndenumerate(owners):
        assert _share(sharding, process) == ((group, groups), replicas > 1)


def test_layouts_that_no_shard_fits():
    assert _share(grid_sharding([[0, 1], [1, 2], [2, 0]]), 0) is None
    assert _share(grid_sharding([[0], [0], [1]]), 0) is None
    assert _share(grid_sharding([[0, 1]], splits_columns=True), 0) is None
    with pytest.raises(TypeError, match="JAX sharding"):
        dl.shard_for((0, 1))
