"""Which share of the data a JAX sharding expects from this process."""

import collections
from typing import Any, NamedTuple

from dlimp._base.notices import warn_once

_FIX = "Load with shard=dlimp.shard_for(sharding), and the same seed= in every process."


class _Share(NamedTuple):
    shard: tuple[int, int]
    # Whether other processes hold the same rows.
    is_replicated: bool


def shard_for(sharding: Any) -> tuple[int, int]:
    """This process's `shard=`, for batches that go to `iterator(sharding=sharding)`.

    Processes that hold the same rows of a batch get the same one. Each batches by the global batch
    size divided by the count.
    """
    import jax

    if not isinstance(sharding, jax.sharding.Sharding):
        raise TypeError(f"shard_for takes a JAX sharding. Got {sharding!r}.")
    share = _share(sharding, jax.process_index())
    if share is None:
        raise ValueError(
            f"No shard= fits {sharding}. Every process needs equally many whole rows, which are "
            "either the same as another's or apart from them. Split only the first axis among "
            "processes, and reshard inside the jitted step."
        )
    return share.shard


def require_fitting_tables(sampling: Any, sharding: Any) -> None:
    sequence = sampling.sequence
    if share := needed_share(sharding):
        require_fitting(
            share, (sequence.host, sequence.hosts), sequence.shuffle, sampling.is_seeded
        )


def needed_share(sharding: Any) -> _Share | None:
    """None if there is nothing to check."""
    if getattr(sharding, "is_fully_addressable", True):
        return None
    import jax

    return _share(sharding, jax.process_index())


def require_fitting(
    share: _Share, shard: tuple[int, int], is_shuffled: bool, is_seeded: bool
) -> None:
    """JAX takes on trust that replicas were given the same rows, and trains on if they were not.

    This uses only what one process knows, since a collective would hang if any did not join it.
    """
    count = share.shard[1]
    # Without replicas, it does not matter which process takes which share.
    fits = shard == share.shard if share.is_replicated else shard[1] == count
    if not fits and shard[1] > 1:
        raise ValueError(
            f"The loader has shard={shard}, but the sharding needs {share.shard}. {_FIX}"
        )
    if share.is_replicated and not is_seeded:
        problem = "This sharding gives several processes the same rows, but the loader has no seed"
        if is_shuffled:
            raise ValueError(f"{problem}. {_FIX}")
        warn_once(f"{problem}, so random transforms differ among them. {_FIX}")
    # Only a warning, since processes may have seeds or data of their own.
    if not fits and (is_seeded or not is_shuffled):
        warn_once(
            f"The loader has no shard=, so with one seed a batch holds {count} copies of each "
            f"frame. {_FIX}"
        )


def _share(sharding: Any, process: int) -> _Share | None:
    """None unless processes hold equal sets of whole rows, which are the same or disjoint."""
    side, rank = len(sharding.device_set), max(1, len(getattr(sharding, "spec", ())))
    starts: dict[int, set[tuple[int, ...]]] = collections.defaultdict(set)
    for device, index in sharding.devices_indices_map((side,) * rank).items():
        starts[device.process_index].add(tuple(part.start or 0 for part in index))
    parts = sorted({tuple(sorted(blocks)) for blocks in starts.values()})
    rows = [{block[0] for block in part} for part in parts]
    is_disjoint = sum(map(len, rows)) == len(set().union(*rows))
    if process not in starts or not is_disjoint or len(set(map(len, parts))) > 1:
        return None
    index = parts.index(tuple(sorted(starts[process])))
    return _Share((index, len(parts)), len(parts) < len(starts))
