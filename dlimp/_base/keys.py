"""What the names of keys mean, and the one way to match them."""

import functools
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

# A key as its parts, because real keys contain "/" and a joined path cannot be split again.
Key = tuple[Any, ...]

METADATA = "traj_metadata"
INSTRUCTION = "language_instruction"
FRAME_INDEX = "_frame_index"
RESERVED = ("_len", "_traj_index", FRAME_INDEX, "_seed")
# The recorder's own number for each step, as LeRobot and what is converted from it hold it.
RECORDED_INDEX = "frame_index"
# The table of `Schema.texts` that holds the instructions.
TASKS = "task"
# Which of the tables of `from_tables` a frame is from.
DATASET_INDEX = "_dataset_index"
# Which steps are real, which places of a window are, and which values a robot really has.
VALID, MASK, PRESENT = "_valid", "_mask", "_present"
# The `_traj_index` of padding. No episode has it, so padding is never taken for episode 0.
NO_EPISODE = -1
# For statistics: how much each frame counts.
WEIGHT = "_weight"
# Which keys are offsets from another.
RELATIVE = "_relative"
# These hold an entry for each of some other keys, under its joined path.
BY_KEY = (MASK, PRESENT, RELATIVE)


def joined(key: Key | str) -> str:
    return key if isinstance(key, str) else "/".join(map(str, key))


def is_bookkeeping(path: Sequence[Any]) -> bool:
    return path[0] in (*RESERVED, VALID, *BY_KEY)


def is_depth(key: str) -> bool:
    """A float32 image is stored as the RGBA of its bytes, and only its key tells the two apart."""
    return "depth" in key.lower()


def read_globs(keys: str | Iterable[str] | None) -> list[str]:
    return ["*"] if keys is None else [keys] if isinstance(keys, str) else list(keys)


def matches(key: Key | str, glob: str) -> bool:
    """Whether the whole key fits `glob`. A key with brackets in it always fits its own name."""
    return joined(key) == glob or fnmatchcase(joined(key), glob)


def is_selected(key: Key | str, globs: Iterable[str]) -> bool:
    """Whether the key matches one of `globs`, or lies under a match."""
    return _is_selected(key, tuple(globs))


# Readers ask this of the same few keys for every episode.
@functools.lru_cache(maxsize=2**12)
def _is_selected(key: Key | str, globs: tuple[str, ...]) -> bool:
    return any(matches(key, glob) or matches(key, f"{glob}/*") for glob in globs)


def select(available: Sequence[str], globs: Sequence[str]) -> set[str]:
    """The selected paths. There must be a glob, and each must select something."""
    for glob in globs or [""]:
        if not any(is_selected(path, [glob]) for path in available):
            raise ValueError(f"keys: {glob!r} matches nothing. The keys are {sorted(available)}.")
    return {path for path in available if is_selected(path, globs)}
