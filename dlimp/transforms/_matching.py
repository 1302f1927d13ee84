"""Chooses the leaves that a transform acts on."""

from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from dlimp._base import trees
from dlimp._base.notices import warn_once
from dlimp._base.selection import Match, Predicate
from dlimp._base.trees import Path, Tree
from dlimp._tf.graph import without_autograph
from dlimp._tf.padding import as_tensor


@without_autograph
def find(
    x: Mapping[str, Any], predicate: Predicate, min_ranks: Mapping[tf.DType, int]
) -> dict[Path, tf.Tensor]:
    """The matching leaves, as tensors, that have one of these dtypes and at least its rank."""
    found = {}
    for path, value in trees.leaves(x):
        if value is None or not predicate(trees.join(path), value):
            continue
        tensor = as_tensor(value)
        rank = tensor.shape.rank
        if tensor.dtype in min_ranks and (rank is None or rank >= min_ranks[tensor.dtype]):
            if isinstance(tensor, tf.RaggedTensor):
                raise ValueError(f"Key {trees.join(path)!r} is ragged. Transform it in frame_map.")
            found[path] = tensor
    return found


@without_autograph
def warn_if_none(found: Collection[Path], x: Mapping[str, Any], name: str, match: Match) -> None:
    if not found:
        warn_once(f"{name} does nothing: {no_match(x, match)}")


def no_match(x: Mapping[str, Any], match: Match) -> str:
    shown = "the predicate" if callable(match) else repr(match)
    return f"{shown} matches no key of a kind that it takes. The keys are {trees.names(x)}."


@without_autograph
def replaced(x: Mapping[str, Any], values: Mapping[Path, Any]) -> Tree:
    return trees.map_leaves(x, lambda path, value: values.get(path, value))
