"""The offsets and fills of windows in time, for trajectories and tables alike."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from dlimp._base import selection, trees
from dlimp._base.keys import MASK
from dlimp._base.schema import TAG, Offsets
from dlimp._base.trees import Path


def read_fills(x: Mapping[str, Any], fill: Any, windowed: Collection[Path]) -> dict[Path, Any]:
    fills = selection.one_or_per_leaf(x, fill, "window's fill")
    for glob in fill if isinstance(fill, Mapping) else ():
        if set(windowed).isdisjoint(selection.matching(x, glob, "window's fill")):
            raise ValueError(f"window has a fill for {glob!r}, but no offsets for it.")
    return {path: fills.get(path, "edge") for path in windowed}


def read_offsets(x: Mapping[str, Any], offsets: Mapping[str, Any]) -> dict[Path, np.ndarray]:
    if not isinstance(offsets, Mapping):
        raise TypeError(
            f"window takes offsets by key, as {{'action': range(16)}}. Got {offsets!r}."
        )
    chosen = selection.per_leaf(x, offsets, "window")
    return {path: _as_offsets(one, trees.join(path)) for path, one in chosen.items()}


def _as_offsets(offsets: Any, key: str) -> np.ndarray:
    array = np.asarray(offsets)
    if array.ndim > 1 or array.size == 0 or array.dtype.kind not in "iu":
        raise ValueError(f"The offsets of {key!r} must be one or more integers. Got {offsets!r}.")
    # Any offset this far is outside every episode, and adding a step to it cannot overflow.
    return np.clip(array.astype(np.int64), -(2**30), 2**30).astype(np.int32)


def described(shifts: np.ndarray) -> Offsets:
    return Offsets(tuple(shifts.ravel().tolist()), shifts.ndim == 1)


def offsets_in(x: Mapping[str, Any]) -> Callable[[str], Offsets | None]:
    """Looks up the offsets of a key's window, if its mask still carries them."""
    return lambda key: getattr(x.get(MASK, {}).get(key), TAG, None)


def read_fill(fill: Any, dtype: np.dtype, key: str) -> Any:
    """Strings take `""` in place of a number."""
    is_text = isinstance(fill, str | bytes)
    if dtype.kind == "O":
        return (fill.encode() if isinstance(fill, str) else fill) if is_text else b""
    if is_text:
        raise ValueError(f"Key {key!r} holds numbers, and cannot be filled with {fill!r}.")
    if dtype.kind in "biu" and isinstance(fill, float | np.floating) and fill % 1 != 0:
        raise ValueError(f"Key {key!r} is {dtype.name}, and cannot be filled with {fill}.")
    return fill


def filled(nearest: Any, inside: Any, fill: Any, key: str, where: Any, filler: Any) -> Any:
    """`where` is the values' library's, and `filler` makes one array of a list of fills."""
    fills = list(fill) if isinstance(fill, list | tuple | np.ndarray) else [fill]
    repeats = [isinstance(one, str) and one == "edge" for one in fills]
    if all(repeats):
        return nearest
    if hasattr(nearest, "ragged_rank"):
        raise ValueError(f"Key {key!r} is ragged, and takes only fill='edge'.")
    constants = filler([0 if edge else one for one, edge in zip(fills, repeats, strict=True)])
    inside = _broadcastable(inside, nearest)
    if len(fills) == 1:
        return where(inside, nearest, constants[0])
    if inside.shape[-1] != 1 or nearest.shape[-1] not in (None, len(fills)):
        raise ValueError(f"Key {key!r} has {len(fills)} fills, but windows of {nearest.shape[1:]}.")
    return where(inside | np.array(repeats), nearest, constants)


def masked(earlier: Any, inside: Any) -> Any:
    """The mask of a window, over values that may be windows with a mask already."""
    return inside if earlier is None else earlier & _broadcastable(inside, earlier)


def _broadcastable(mask: Any, values: Any) -> Any:
    return mask[(..., *[None] * (len(values.shape) - len(mask.shape)))]
