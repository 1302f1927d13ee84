"""Sorts loose arrays into those with a row per step and those that describe the episode."""

import re
from collections import Counter
from typing import Any

import numpy as np

from dlimp._convert.source import INSTRUCTION, Key
from dlimp._core.key_names import METADATA

_ACTION = re.compile(r"(^|[/_.])(act|action)s?($|[/_.])", re.IGNORECASE)
# What a step leads to. A recording that ends on an observation has one fewer of these.
_OUTCOME = re.compile(
    r"(^|[/_.])(rew|reward|done|terminal|terminated|termination|truncated|truncation|timeout"
    r"|discount|success)s?($|[/_.])",
    re.IGNORECASE,
)


def align(fields: dict[Key, Any]) -> dict[Key, Any]:
    """Gives every field outside the metadata the same length, or raises."""
    lengths = {
        key: len(value) for key, value in fields.items() if key[0] != METADATA and _has_rows(value)
    }
    steps = _count_steps(lengths)
    aligned = {}
    for key, value in fields.items():
        name, length = "/".join(key), lengths.get(key)
        if key[0] == METADATA or length == steps:
            aligned[key] = value
        elif length == steps - 1 and (_ACTION.search(name) or _OUTCOME.search(name)):
            aligned[key] = np.concatenate([value, np.zeros((1, *value.shape[1:]), value.dtype)])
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
