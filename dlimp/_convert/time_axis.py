"""Sorts loose arrays into those with a row per step and those that describe the episode."""

import re
from collections import Counter
from typing import Any

import numpy as np

from dlimp._convert.source import INSTRUCTION, Key
from dlimp._core.key_names import METADATA
from dlimp._writing.notices import notice

_ACTION = re.compile(r"(^|[/_.])(act|action)s?($|[/_.])", re.IGNORECASE)
# What a step leads to. A recording that ends on an observation has one fewer of these.
_OUTCOME = re.compile(
    r"(^|[/_.])(rew|reward|done|terminal|terminated|termination|truncated|truncation|timeout"
    r"|discount|success)s?($|[/_.])",
    re.IGNORECASE,
)


def align(fields: dict[Key, Any]) -> dict[Key, Any]:
    """Leaves outside the metadata only fields of one length, or those that lack the last step."""
    lengths = _lengths(fields)
    steps = _count_steps(lengths)
    aligned = {}
    for key, value in fields.items():
        name, length = "/".join(key), lengths.get(key)
        lacks_last = length == steps - 1 and (_ACTION.search(name) or _OUTCOME.search(name))
        if key[0] == METADATA or length == steps or lacks_last:
            aligned[key] = value
        elif length in (None, 1):
            value = value[0] if length else value
            if key == (INSTRUCTION,):
                aligned[key] = np.repeat(np.asarray(value)[None], steps, axis=0)
            else:
                aligned[(METADATA, *key)] = value
        else:
            witness = next("/".join(other) for other in lengths if lengths[other] == steps)
            raise ValueError(
                f"Key {name!r} has {length} rows, but key {witness!r} has {steps}. If one "
                "describes the whole episode, name it with --metadata. Or --drop it."
            )
    return aligned


def even_out(fields: dict[Key, Any], last_action: str | None) -> dict[Key, Any]:
    """Gives the last observation an action, as `--last-action` says, or drops it."""
    lengths = _lengths(fields)
    steps = max(lengths.values(), default=0)
    short = [key for key in lengths if lengths[key] < steps]
    if last_action and not short:
        notice("--last-action does nothing, since every observation has an action.")
    if not short:
        return fields
    if last_action == "drop":
        return {key: v[: steps - 1] if key in lengths else v for key, v in fields.items()}
    if last_action is None:
        notice(
            f"The last observation has no row in {['/'.join(key) for key in short]}, and gets "
            "zeros. Where actions are absolute, that is a command, such as to close the gripper. "
            "Choose with --last-action zero, repeat or drop."
        )
    # A reward or a flag that is repeated would count twice.
    repeated = [key for key in short if last_action == "repeat" and _ACTION.search("/".join(key))]
    return {**fields, **{key: _one_longer(fields[key], key in repeated) for key in short}}


def _one_longer(rows: Any, repeats: bool) -> Any:
    if repeats and not len(rows):
        raise ValueError("It has no action to repeat. Pass --last-action zero, or leave it out.")
    if isinstance(rows, list):
        return [*rows, rows[-1] if repeats else b""]
    return np.concatenate(
        [rows, rows[-1:] if repeats else np.zeros((1, *rows.shape[1:]), rows.dtype)]
    )


def _lengths(fields: dict[Key, Any]) -> dict[Key, int]:
    return {key: len(v) for key, v in fields.items() if key[0] != METADATA and _has_rows(v)}


def _count_steps(lengths: dict[Key, int]) -> int:
    if not lengths:
        raise ValueError("No array has a time axis.")
    actions = [length for key, length in lengths.items() if _ACTION.search("/".join(key))]
    if actions:
        return max(actions) + (max(actions) + 1 in lengths.values())
    counts = Counter(length for length in lengths.values() if length != 1)
    return max(counts, key=lambda length: (counts[length], length), default=1)


def _has_rows(value: Any) -> bool:
    return isinstance(value, list) or np.ndim(value) > 0
