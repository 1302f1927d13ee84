"""Selecting, renaming and mapping keys. A window's or a robot's mask follows its key."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from dlimp._base import selection, trees
from dlimp._base.autograph import never_converted
from dlimp._base.keys import BY_KEY, is_bookkeeping, matches, read_globs
from dlimp._base.trees import Path


@never_converted
def select_keys(x: Mapping[str, Any], *globs: str) -> dict[str, Any]:
    """Keeps the paths that match a glob or lie under a match, and dlimp's own keys."""
    if not globs:
        raise ValueError(f"select_keys needs a glob. The keys are {trees.names(x)}.")
    kept = selection.matching_any(x, [g for one in globs for g in read_globs(one)], "select_keys")
    return _moved(x, [(path, path) for path in kept if not is_bookkeeping(path)])


@never_converted
def rename_keys(
    x: Mapping[str, Any], names: Mapping[str, str | Iterable[str]], *, keep: bool = True
) -> dict[str, Any]:
    """Moves values to new paths, given as `{new: old}` or `{new: [old, alternative, ...]}`.

    The first old path that exists is used. It may name a whole dict, or be a glob that matches one
    value. `keep=False` drops all data that was not named.
    """
    moves = [
        ((*new.split("/"), *rest), path)
        for new, olds in names.items()
        for path, rest in _first_present(x, [olds] if isinstance(olds, str) else list(olds))
    ]
    moved = {old for _, old in moves}
    others = [path for path, _ in trees.leaves(x) if path not in moved and not is_bookkeeping(path)]
    return _moved(x, [(path, path) for path in others if keep] + moves)


def map_keys(x: Mapping[str, Any], fns: Mapping[str, Callable[[Any], Any]]) -> dict[str, Any]:
    """Applies to each value the function of the first glob in `{glob: fn}` that matches it."""
    chosen = selection.per_leaf(x, fns, "map_keys")
    return trees.map_leaves(x, lambda path, value: chosen[path](value) if path in chosen else value)


def compose(*fns: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """One function that applies `fns` from first to last."""

    def composed(x: Any) -> Any:
        for fn in fns:
            x = fn(x)
        return x

    return composed


def _first_present(x: Mapping[str, Any], olds: list[str]) -> list[tuple[Path, Path]]:
    """The leaves of the first of `olds` that exists, each with its path below that one."""
    paths = {trees.join(path): path for path, _ in trees.leaves(x)}
    for old in olds:
        if old in paths:
            return [(paths[old], ())]
        below = [
            (path, _below(path, old)) for name, path in paths.items() if name.startswith(f"{old}/")
        ]
        if below:
            return below
        fitting = [n for n, path in paths.items() if matches(n, old) and not is_bookkeeping(path)]
        if len(fitting) > 1:
            raise ValueError(f"rename_keys: {old!r} matches several keys: {fitting}. Name one.")
        if fitting:
            return [(paths[fitting[0]], ())]
    raise ValueError(f"rename_keys: none of {olds} exists. The keys are {list(paths)}.")


def _below(path: Path, prefix: str) -> Path:
    """The rest of `path` after `prefix`, which may end inside a key that contains a slash."""
    depth = next(n for n in range(1, len(path) + 1) if len(trees.join(path[:n])) > len(prefix))
    return (trees.join(path[:depth])[len(prefix) + 1 :], *path[depth:])


def _moved(x: Mapping[str, Any], moves: list[tuple[Path, Path]]) -> dict[str, Any]:
    """The values at each (new, old) path, their masks, and the rest of dlimp's own keys."""
    values = dict(trees.leaves(x))
    items = [(new, values[old]) for new, old in moves]
    items += [(p, v) for p, v in values.items() if is_bookkeeping(p) and p[0] not in BY_KEY]
    items += [
        ((kind, trees.join(new)), x[kind][trees.join(old)])
        for kind in BY_KEY
        for new, old in moves
        if trees.join(old) in x.get(kind, {})
    ]
    try:
        result = trees.nest(items)
        # A flat key and a nested one can spell the same path.
        trees.nest(((trees.join(path),), value) for path, value in items)
    except ValueError as error:
        raise ValueError(f"rename_keys: {error} The keys are {trees.names(x)}.") from None
    return result
