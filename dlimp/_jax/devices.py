"""Puts NumPy batches on JAX devices."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from dlimp._base import trees
from dlimp._base.keys import NO_EPISODE, VALID
from dlimp._base.trees import Path, Tree


class Placement:
    """Pads each batch to the full size, adds `_valid`, and copies its numbers to the devices."""

    def __init__(self, sharding: Any, batch_size: int | None, is_fixed: bool = False) -> None:
        """`is_fixed` says that no batch can be short."""
        if isinstance(sharding, jax.Device):
            sharding = jax.sharding.SingleDeviceSharding(sharding)
        if not isinstance(sharding, jax.sharding.Sharding):
            raise TypeError(f"sharding must be a JAX sharding or device. Got {sharding!r}.")
        self._sharding = sharding
        self._declared_size = 1 if is_fixed else batch_size
        # Only a size that nobody asked for is rounded up to what the devices divide.
        self._multiple = self._local_parts() if not is_fixed and batch_size in (None, 1) else 1
        self.largest_size = 0

    def __call__(self, batch: Tree) -> Tree:
        require_batch(batch)
        sizes = {trees.join(path): len(value) for path, value in trees.leaves(batch)}
        if len(set(sizes.values())) > 1:
            raise ValueError(
                f"With `sharding`, all keys need one batch size, but they have {sizes}."
            )
        size = next(iter(sizes.values()))
        self.largest_size = max(self.largest_size, size)
        full_size = max(size, self._declared_size or self.largest_size)
        missing = full_size + -full_size % self._multiple - size

        def place(path: Path, value: np.ndarray) -> Any:
            value = _padded(value, missing, path)
            return value if value.dtype == object else self._put(_narrowed(value, path))

        # Waiting here keeps the copy off the training loop's thread.
        placed = trees.map_leaves({VALID: np.ones(size, bool), **batch}, place)
        return jax.block_until_ready(placed)

    def _local_parts(self) -> int:
        """Into how many parts this process's devices split the batch axis."""
        sharding = self._sharding
        if not isinstance(sharding, jax.sharding.NamedSharding) or not len(sharding.spec):
            return 1
        names = jax.tree_util.tree_leaves(sharding.spec[0])
        return math.prod(sharding.mesh.local_mesh.shape[name] for name in names)

    def _put(self, value: np.ndarray) -> jax.Array:
        sharding = self._sharding
        if isinstance(sharding, jax.sharding.NamedSharding) and len(sharding.spec) > value.ndim:
            spec = jax.sharding.PartitionSpec(*tuple(sharding.spec)[: value.ndim])
            sharding = jax.sharding.NamedSharding(
                sharding.mesh, spec, memory_kind=sharding.memory_kind
            )
        if sharding.is_fully_addressable:
            return jax.device_put(value, sharding)
        return jax.make_array_from_process_local_data(sharding, value)


def require_batch(batch: Any) -> None:
    """For arrays, or their specs."""
    if not isinstance(batch, Mapping):
        raise ValueError("With `sharding`, elements must be dicts, so that they can hold `_valid`.")
    for path, value in trees.leaves(batch):
        if getattr(value, "shape", ()) == ():
            raise ValueError(
                f"With `sharding`, call batch() first: {trees.join(path)!r} has no batch axis."
            )


def _padded(value: np.ndarray, rows: int, path: Path) -> np.ndarray:
    if not rows:
        return value
    number = NO_EPISODE if path == ("_traj_index",) else 0
    fill = b"" if value.dtype == object else number
    return np.concatenate([value, np.full((rows, *value.shape[1:]), fill, value.dtype)])


def _narrowed(value: np.ndarray, path: Path) -> np.ndarray:
    """The value in the dtype that JAX will give it, where JAX itself would wrap integers around."""
    narrow = value.astype(jax.dtypes.canonicalize_dtype(value.dtype), copy=False)
    if value.dtype.kind in "iu" and narrow is not value and (narrow != value).any():
        raise ValueError(
            f"Key {trees.join(path)!r} holds {value[narrow != value][0]}, which does not fit JAX's "
            f"{narrow.dtype}. Drop the key, or enable jax_enable_x64."
        )
    return narrow
