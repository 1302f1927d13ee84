"""Holds a table's keys to the names that LeRobot's policies look for, and renames them."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from dlimp._base import trees
from dlimp._base.keys import INSTRUCTION, METADATA
from dlimp._base.trees import Tree
from dlimp._lerobot.views import instructions_of, is_camera, name_of
from dlimp._table.frame_table import FrameTable

_STATE, _ACTION = "observation.state", "action"
_LIKE_STATE = re.compile(r"state|proprio|qpos|joint|eef|ee_|gripper|agent_pos|^obs", re.IGNORECASE)
_LATER = re.compile(r"(^|\.)next[._]", re.IGNORECASE)
_LIKE_INSTRUCTION = re.compile(r"instruction|(^|\.)(lang|language|prompt)$", re.IGNORECASE)


def renamed(tables: Sequence[FrameTable], text: str | None) -> list[FrameTable]:
    """`text` is like `OLD=NEW,A+B=JOINED,DROPPED=`. A pair is for the tables that have its keys."""
    pairs = []
    for pair in text.replace("/", ".").split(",") if text else ():
        old, sign, new = (part.strip() for part in pair.partition("="))
        if not (old and sign):
            raise ValueError(f"--dlimp.rename takes pairs like OLD=NEW. Got {pair!r}.")
        pairs.append((old.split("+"), new))
    names = [{*map(name_of, table._columns)} for table in tables]
    own = [[(olds, new) for olds, new in pairs if {*olds} <= keys] for keys in names]
    for olds, _ in (pair for pair in pairs if not any(pair in some for some in own)):
        keys = sorted(key for key in set().union(*names) if key[0] != "_")
        raise ValueError(f"--dlimp.rename: no dataset has {'+'.join(olds)}. The keys are {keys}.")

    def rename(episode: Tree, pairs: list[tuple[list[str], str]]) -> Tree:
        given = {trees.join(path).replace("/", "."): one for path, one in trees.leaves(episode)}
        moved = {old for olds, _ in pairs for old in olds}
        result = {k: v for k, v in given.items() if k not in moved and not k.startswith(METADATA)}
        for olds, new in (pair for pair in pairs if pair[1]):
            if new in result and new != INSTRUCTION:
                raise ValueError(f"--dlimp.rename: there is a key {new} already. Drop it: {new}=")
            parts = [given[old].reshape(len(given[old]), -1) for old in olds]
            result[new] = np.hstack(parts, dtype=np.float32) if olds[1:] else given[olds[0]]
        return result

    return [
        table.map(lambda episode, some=some: rename(episode, some)) if some else table  # type: ignore[misc]
        for table, some in zip(tables, own, strict=True)
    ]


def require_fitting(table: FrameTable, later: Mapping[str, str]) -> None:
    """A policy would pass over other keys in silence. `later` is LeRobot's own `rename_map`."""
    columns = {later.get(name_of(c), name_of(c)): c for c in table._columns}
    columns = {k: c for k, c in columns.items() if not k.startswith(("_", METADATA))}
    cameras = [
        k for k, c in columns.items() if is_camera(c) and not (c.encoding and c.encoding.is_padding)
    ]
    texts = [
        key for key, column in columns.items() if column.holds_strings and not is_camera(column)
    ]
    floats = [
        key for key, column in columns.items() if column.dtype.kind == "f" and len(column.shape) < 2
    ]
    # What follows a step would show the policy the result of its own action.
    pairs = [f"{key}=" for key in cameras if _LATER.search(key)]
    cameras, floats = ([k for k in keys if not _LATER.search(k)] for keys in (cameras, floats))
    pairs += [
        f"{key}=observation.images.{key.rpartition('.')[2]}"
        for key in cameras
        if not (key.startswith("observation.") and "image" in key)
    ]
    actions = [key for key in floats if "action" in key.lower()]
    if _ACTION not in floats or not columns[_ACTION].shape:
        named = [key for key in actions if key.lower() in ("action", "actions")] or actions
        # Several may be the parts of one action, or as well its absolute and its delta form.
        pairs.append(f"{named[0] if len(named) == 1 else 'KEY'}={_ACTION}")
    states = [key for key in floats if _LIKE_STATE.search(key) and key not in actions]
    # Beside the observations there may be a simulator's state, which no robot has.
    states = [key for key in states if key.startswith("obs")] or states
    if not {_STATE, "observation.environment_state"} & {*columns} and (states or not cameras):
        pairs.append(f"{'+'.join(states) or 'KEY'}={_STATE}")
    if not instructions_of(table)[0]:
        pairs += [f"{key}={INSTRUCTION}" for key in texts if _LIKE_INSTRUCTION.search(key)][:1]
    if pairs:
        raise ValueError(
            f"The keys of {table.name} do not fit LeRobot's names. Say which are which, perhaps "
            f"with --dlimp.rename={','.join(pairs)} (A+B joins keys, and KEY= drops one). Its keys "
            f"are {', '.join(columns)}."
        )
