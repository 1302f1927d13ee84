"""Chooses a trajectory's data by globs, leaving dlimp's own keys out of wildcards."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from dlimp._base import trees
from dlimp._base.autograph import never_converted
from dlimp._base.keys import is_bookkeeping, is_selected, matches
from dlimp._base.trees import Path

Predicate = Callable[[str, Any], bool]
Match = str | Predicate | Iterable[str]


@never_converted
def by_glob(match: Match) -> Predicate:
    """A string is a glob on the path, and a list holds globs on it or substrings of it."""
    if isinstance(match, str):
        return lambda path, _: matches(path, match)
    return by_substring(match)


@never_converted
def by_substring(match: Match) -> Predicate:
    if callable(match):
        return match
    substrings = [match] if isinstance(match, str) else list(match)
    return lambda path, _: any(one in path or matches(path, one) for one in substrings)


@never_converted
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


@never_converted
def matching_any(x: Mapping[str, Any], globs: Iterable[str], caller: str) -> list[Path]:
    return list(per_leaf(x, dict.fromkeys(globs), caller))


@never_converted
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


def is_mapping(value: Any) -> bool:
    # ml_collections' ConfigDict is not a collections.abc.Mapping.
    return hasattr(value, "keys")


def fitting(glob: str, paths: Collection[Path]) -> list[Path]:
    """The cameras that a glob on a setting is for: it matches their path or their last name."""
    return [path for path in paths if matches(path, glob) or matches(last_name(path), glob)]


@never_converted
def last_name(path: Path) -> str:
    return trees.join(path).rpartition("/")[2]
