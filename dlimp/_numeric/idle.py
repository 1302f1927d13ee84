"""Finds the steps at which a robot is being moved."""

import numbers
from typing import Any

import numpy as np

from dlimp._base.autograph import never_converted
from dlimp._numeric import arrays


@never_converted
def non_idle(
    values: Any, *, threshold: float = 1e-3, min_idle: int = 7, min_run: int = 16, trim: int = 10
) -> Any:
    """Bool `[T]`: the steps of one trajectory that DROID's filter keeps, for `from_tables(where=)`.

    Args:
        values: `[T, ...]`, such as the commands, in TensorFlow, NumPy or JAX.
        threshold: A step is idle if every value differs by less than this from the step before.
        min_idle: Runs of this many idle steps or more go.
        min_run: Of the runs that are left, those of this many steps or more stay.
        trim: How many steps each of those loses at its end, where a chunk would be mostly idle.
    """
    for name, count in {"min_idle": min_idle, "min_run": min_run, "trim": trim}.items():
        if not isinstance(count, numbers.Integral) or count < 0:
            raise ValueError(f"non_idle: {name} must be a whole number of steps. Got {count!r}.")
    if not isinstance(threshold, numbers.Real) or not float(threshold) >= 0:
        raise ValueError(f"non_idle: threshold must be a number of at least 0. Got {threshold!r}.")
    xp = arrays.library_of(values)
    values = xp.asarray(values)
    values = xp.astype(values, arrays.float_dtype(values, "values"))
    rank = len(arrays.shape_of(values, "values"))
    if not rank:
        raise ValueError("non_idle needs values with a time axis. Call it in traj_map.")

    def before(series: Any) -> Any:
        return xp.concatenate([series[:1], series[:-1]], 0)

    def runs(flags: Any) -> tuple[Any, Any]:
        """Where the run of equal flags around each step starts and stops."""
        ids = xp.cumsum(xp.astype(flags != before(flags), np.int32))
        return xp.searchsorted(ids, ids, side="left"), xp.searchsorted(ids, ids, side="right")

    is_still = xp.all(abs(values - before(values)) < float(threshold), tuple(range(1, rank)))
    steps = xp.cumsum(xp.astype(xp.ones_like(is_still), np.int32)) - 1
    is_idle = is_still & (steps > 0)
    start, stop = runs(is_idle)
    is_left = ~is_idle | (stop - start < min_idle)
    start, stop = runs(is_left)
    return is_left & (stop - start >= min_run) & (steps < stop - trim)
