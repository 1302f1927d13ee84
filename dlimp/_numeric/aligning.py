"""Checks that datasets can be mixed, and works out the padding that lets different robots be."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dlimp._base import trees
from dlimp._base.keys import FRAME_INDEX, PRESENT, is_bookkeeping
from dlimp._base.schema import Encoding, Leaf, common
from dlimp._base.trees import Path

Leaves = Mapping[Path, Leaf]


class Target(NamedTuple):
    """What a key that differs among the datasets is padded to."""

    path: Path
    dtype: Any
    shape: list[int]
    widths_differ: bool
    encoding: Encoding | None


def read_weights(weights: Any, count: int) -> Any:
    if not isinstance(weights, np.ndarray | list | tuple):
        return weights
    weights = [float(weight) for weight in weights]
    if len(weights) != count or not all(0 <= w < math.inf for w in weights) or not any(weights):
        raise ValueError(
            f"weights must be {count} finite numbers, none negative and not all 0. Got {weights}."
        )
    return weights


def require_alike(datasets: Sequence[Leaves], *, shapes: bool) -> None:
    """Raises, naming the key, unless all have the same keys and dtypes, and if asked, shapes."""
    for path in dict.fromkeys(path for leaves in datasets for path in leaves):
        for number, leaves in enumerate(datasets):
            ours, first = leaves.get(path), datasets[0].get(path)
            # The axes of `_frame_index` tell frames from trajectories.
            is_level = path != (FRAME_INDEX,) or _rank(ours) == _rank(first)
            if not (is_level and _alike(ours, first, 0 if shapes else None)):
                raise ValueError(
                    f"{_difference(path, ours, number, first, 0)} Make them equal, or pad keys and "
                    "widths with dlimp.align_datasets."
                )


def targets(
    datasets: Sequence[Leaves], known: Sequence[Mapping[str, Any]], axes: int
) -> list[Target]:
    """`known` has each dataset's encodings, and `axes` counts those before a frame's own."""
    found = []
    for path in dict.fromkeys(path for leaves in datasets for path in leaves):
        differs = not all(_alike(own.get(path), datasets[0].get(path), axes) for own in datasets)
        if path[0] == PRESENT or (differs and is_bookkeeping(path)):
            raise ValueError(
                f"align_datasets cannot fill in {trees.join(path)!r}. Align all datasets in one "
                "call, before padding or windowing, and keep dlimp's keys in all of them or none."
            )
        if differs:
            holders = {n: leaves[path] for n, leaves in enumerate(datasets) if path in leaves}
            encoding = common(known[n].get(trees.join(path)) for n in holders)
            found.append(_target(path, holders, axes, encoding))
    return found


def _target(path: Path, holders: Mapping[int, Leaf], axes: int, encoding: Any) -> Target:
    number, first = next(iter(holders.items()))
    for other_number, leaf in holders.items():
        if leaf.dtype != first.dtype or _rank(leaf) != _rank(first):
            raise ValueError(
                f"{_difference(path, leaf, other_number, first, number)} Cast or reshape it, drop "
                "it with select_keys, or if it is an encoded tensor, load with decode_tensors=True."
            )
        if leaf.is_ragged or leaf.shape is None or None in leaf.shape[axes:]:
            raise ValueError(
                f"Key {trees.join(path)!r} has no fixed shape in dataset {other_number}, and "
                "cannot be padded. Set one with tf.ensure_shape, or drop it with select_keys."
            )
    shapes = {leaf.shape[axes:] for leaf in holders.values()}
    widest = [max(sides) for sides in zip(*shapes, strict=True)]
    return Target(path, first.dtype, widest, len(shapes) > 1, encoding)


def _rank(leaf: Leaf | None) -> int | None:
    return None if leaf is None or leaf.shape is None else len(leaf.shape)


def _alike(a: Leaf | None, b: Leaf | None, first_axis: int | None) -> bool:
    """Shapes are compared from `first_axis` on, or for None not at all."""
    if a is None or b is None:
        return a is b
    if first_axis is None or None in (a.shape, b.shape):
        return a.dtype == b.dtype
    sides = zip(a.shape[first_axis:], b.shape[first_axis:], strict=False)
    return (a.dtype, _rank(a)) == (b.dtype, _rank(b)) and all(
        x == y or None in (x, y) for x, y in sides
    )


def _difference(path: Path, leaf: Any, number: int, other: Any, other_number: int) -> str:
    return (
        f"Key {trees.join(path)!r} is {leaf or 'missing'} in dataset {number}, but "
        f"{other or 'missing'} in dataset {other_number}."
    )
