"""Transforms of any nested dict."""

from collections.abc import Callable, Mapping
from typing import Any

from dlimp._base import selection, trees
from dlimp._base.autograph import never_converted

__all__ = ["flatten_dict", "selective_tree_map", "unflatten_dict"]


def selective_tree_map(
    x: Mapping[str, Any], match: selection.Match, map_fn: Callable[[Any], Any]
) -> dict[str, Any]:
    """Applies `map_fn` to the leaves that match.

    `match` is a glob on the `/`-joined path, a predicate `(path, value)`, or a list of globs and
    substrings.
    """
    matches = selection.by_glob(match)
    return trees.map_leaves(
        x, lambda path, value: map_fn(value) if matches(trees.join(path), value) else value
    )


@never_converted
def flatten_dict(d: Mapping[str, Any], sep: str = "/") -> dict[str, Any]:
    """`{"a": {"b": 1}}` to `{"a/b": 1}`. Raises if two paths give the same key."""
    return trees.nest(((trees.join(path, sep),), value) for path, value in trees.leaves(d))


@never_converted
def unflatten_dict(d: Mapping[str, Any], sep: str = "/") -> dict[str, Any]:
    """`{"a/b": 1}` to `{"a": {"b": 1}}`, at any depth. Raises if two keys claim one place."""
    return trees.nest(((*path[0].split(sep), *path[1:]), value) for path, value in trees.leaves(d))
