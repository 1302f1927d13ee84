"""Nested dicts, addressed by their `/`-joined paths."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from dlimp._base.autograph import never_converted

Tree = dict[str, Any]
# A tuple of keys, because real keys contain "/" and a joined path cannot be split again.
Path = tuple[Any, ...]


@never_converted
def join(path: Path, sep: str = "/") -> str:
    return sep.join(map(str, path))


@never_converted
def leaves(tree: Mapping[str, Any]) -> list[tuple[Path, Any]]:
    def walk(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        if isinstance(node, Mapping):
            for key, child in node.items():
                yield from walk(child, (*path, key))
        else:
            yield path, node

    if not isinstance(tree, Mapping):
        raise TypeError(f"Expected a dict, got {type(tree).__name__}.")
    return list(walk(tree, ()))


@never_converted
def names(tree: Mapping[str, Any]) -> list[str]:
    return [join(path) for path, _ in leaves(tree)]


@never_converted
def nest(items: Iterable[tuple[Path, Any]]) -> Tree:
    """The inverse of `leaves`. Raises if two items claim one place."""
    tree: Tree = {}
    for path, value in items:
        node = tree
        for key in path[:-1]:
            node = node.setdefault(key, {})
            if not isinstance(node, dict):
                break
        if not isinstance(node, dict) or path[-1] in node:
            raise ValueError(f"Key {join(path)!r} collides with another key. Rename one of them.")
        node[path[-1]] = value
    return tree


def map_leaves(tree: Mapping[str, Any], fn: Callable[[Path, Any], Any], prefix: Path = ()) -> Tree:
    """A copy of `tree` with each leaf replaced by `fn(path, leaf)`."""
    mapped = {}
    for key, value in tree.items():
        path = (*prefix, key)
        mapped[key] = map_leaves(value, fn, path) if isinstance(value, Mapping) else fn(path, value)
    return mapped


def copy(tree: Mapping[str, Any]) -> Tree:
    return map_leaves(tree, lambda _, value: value)
