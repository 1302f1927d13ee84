"""Chooses a trajectory's data by globs, leaving dlimp's own keys out of wildcards."""

from collections.abc import Iterable, Mapping
from typing import Any

from dlimp._base.keys import is_bookkeeping, is_selected
from dlimp._core import trees
from dlimp._core.graph import without_autograph
from dlimp._core.trees import Path


@without_autograph
def matching(x: Mapping[str, Any], glob: str, caller: str) -> list[Path]:
    """The leaves that match `glob` or lie under a match. There must be one."""
    paths = [
        path
        for path, _ in trees.leaves(x)
        if is_selected(trees.join(path), [glob])
        and (not is_bookkeeping(path) or glob.startswith(path[0]))
    ]
    if not paths:
        raise ValueError(f"{caller}: {glob!r} matches nothing. The keys are {trees.names(x)}.")
    return paths


@without_autograph
def matching_any(x: Mapping[str, Any], globs: Iterable[str], caller: str) -> list[Path]:
    return list(per_leaf(x, dict.fromkeys(globs), caller))


@without_autograph
def per_leaf(x: Mapping[str, Any], settings: Mapping[str, Any], caller: str) -> dict[Path, Any]:
    """For each leaf that some glob matches, the setting of the first such glob."""
    chosen: dict[Path, Any] = {}
    for glob, setting in settings.items():
        for path in matching(x, glob, caller):
            chosen.setdefault(path, setting)
    return chosen


def one_or_per_leaf(x: Mapping[str, Any], setting: Any, caller: str) -> dict[Path, Any]:
    """Reads an argument that is either one setting for all data, or `{glob: setting}`."""
    return per_leaf(x, setting if isinstance(setting, Mapping) else {"*": setting}, caller)
