"""Statistics as JSON: dlimp's own files, and those of OpenVLA, Octo and openpi."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from dlimp._base import storage
from dlimp._base.storage import as_path, read_json

COUNTS = ("num_transitions", "num_trajectories")
# Version 2 adds `low` and `high`, without which a reader of version 1 would give other numbers.
_VERSION_KEY, _VERSIONS = "format_version", (1, 2)
_FIGURES = ("mean", "std", "min", "max", "q01", "q99", "low", "high", "mask")
_OCTO_NAMES = {"p01": "q01", "p99": "q99"}
# For each of openpi's keys, the last words of those that can stand for it, the likeliest first.
_OPENPI_KEYS = {
    "actions": (r"actions?", r".*_actions?"),
    "state": (r"state", r".*states?", r"proprio.*|qpos|joint_pos(itions?)?"),
}
# Among a key's figures, it says that they are of relative values.
RELATIVE_MARK = "relative"
# The entries, and the keys that have that mark.
Parsed = tuple[dict[str, Any], dict[str, bool]]


def stamped(entries: Mapping[str, Any]) -> dict[str, Any]:
    is_widened = any("low" in entries[key] for key in entries if key not in COUNTS)
    return {**entries, _VERSION_KEY: _VERSIONS[is_widened]}


def for_openpi(entries: Mapping[str, Any]) -> dict[str, Any]:
    """It calls the keys `state` and `actions`, and has four figures of each."""
    names = {key: key for key in entries if key not in COUNTS}
    for name, patterns in _OPENPI_KEYS.items():
        by_pattern = (
            [key for key in names if re.fullmatch(pattern, re.split("[/.]", key)[-1].lower())]
            for pattern in patterns
        )
        keys = next(filter(None, by_pattern), [])
        if keys[1:]:
            raise ValueError(f"The keys {keys} would both be {name!r} in openpi. Drop one.")
        names |= dict.fromkeys(keys, name)
    stored: dict[str, Any] = {}
    for key, name in names.items():
        figures = entries[key]
        if not {"mean", "std"} <= figures.keys() or not np.all(figures.get("mask", True)):
            raise ValueError(f"openpi's files need a mean and std of {key!r}, and hold no mask.")
        stored[name] = {figure: figures.get(figure) for figure in ("mean", "std", "q01", "q99")}
    return {"norm_stats": stored}


def write(path: Any, content: Mapping[str, Any]) -> None:
    path = as_path(path)
    text = json.dumps(content, indent=2, default=np.ndarray.tolist)
    storage.system(path).makedirs(os.path.dirname(path))
    with storage.creating(path) as file:
        file.write(f"{text}\n".encode())


def read(path: Any, dataset: str | None) -> Parsed:
    return parse(read_json(as_path(path)), as_path(path), dataset)


def parse(content: Any, path: str, dataset: str | None = None) -> Parsed:
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds no statistics: it is not a JSON object.")
    version = content.pop(_VERSION_KEY, 1)
    if version not in _VERSIONS:
        raise ValueError(
            f"{path} has {_VERSION_KEY} {version!r}, but this dlimp reads only the numbers "
            f"{_VERSIONS}. Upgrade dlimp, or correct the file."
        )
    content = _one_dataset(content, dataset, path)
    entries: dict[str, Any] = {name: _count(content.get(name), name, path) for name in COUNTS}
    relative: dict[str, bool] = {}
    for key, value in content.items():
        if key not in COUNTS:
            entries[key] = _figures(value, key, path)
            relative |= {key: True} if value.get(RELATIVE_MARK) is True else {}
    if len(entries) == len(COUNTS):
        raise ValueError(f"{path} holds no statistics. Expected {{key: {{mean, std, ...}}}}.")
    return entries, relative


def _one_dataset(content: dict[str, Any], dataset: str | None, path: str) -> dict[str, Any]:
    """A model's checkpoint has one more level, by dataset name."""
    names = [
        name
        for name, value in content.items()
        if isinstance(value, dict) and any(isinstance(inner, dict) for inner in value.values())
    ]
    if dataset is None and not names:
        return content
    if dataset is None and len(content) == 1:
        return content[names[0]]
    if dataset not in names:
        raise ValueError(f"{path} holds the datasets {names}. Choose one with `dataset=`.")
    return content[dataset]


def _count(value: Any, name: str, path: str) -> int | None:
    if value is not None and not (isinstance(value, int | float) and value >= 0 and value % 1 == 0):
        raise ValueError(f"{name} in {path} must be a whole number. Got {value!r}.")
    return None if value is None else int(value)


def _figures(value: Any, key: str, path: str) -> dict[str, np.ndarray]:
    given = {_OCTO_NAMES.get(n, n): v for n, v in value.items()} if isinstance(value, dict) else {}
    try:
        figures = {n: np.array(given[n], np.float64) for n in _FIGURES if given.get(n) is not None}
    except (TypeError, ValueError):
        figures = {}
    shapes = {figure.shape for figure in figures.values()}
    if len(shapes) != 1 or not all(np.isfinite(figure).all() for figure in figures.values()):
        raise ValueError(
            f"Key {key!r} in {path} must map some of {_FIGURES} to finite numbers of one shape."
        )
    if np.any(figures.get("std", 0) < 0):
        raise ValueError(f"Key {key!r} in {path} has a negative std. Compute it again.")
    return {name: figure != 0 if name == "mask" else figure for name, figure in figures.items()}
