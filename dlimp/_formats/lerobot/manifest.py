"""What dlimp keeps in a LeRobot dataset's `meta` folder, because the format has no place for it.

LeRobot ignores both files, and the dataset reads without them.
"""

import json
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dlimp._base import annotations, storage
from dlimp._base.names import TRAIN, split_called

VERSION = 1
NAME = "meta/dlimp.json"
# A row for each episode, and a column for each key under `traj_metadata`.
METADATA_NAME = "meta/traj_metadata.parquet"
# Holds a write's files until all are complete.
STAGE = ".dlimp-publishing"
# Lists those of an append while they are moved in. Until then meta/info.json has the old count.
ARRIVING = f"{STAGE}/arriving.json"


@dataclass(frozen=True)
class Manifest:
    # As `schema.to_json` and `Schema.about` give them.
    fields: dict[str, Any] = field(default_factory=dict)
    about: dict[str, Any] = field(default_factory=dict)
    # For each: its `split`, its `episode` number in the input, its `source` and the `reason`.
    skipped: list[dict[str, Any]] = field(default_factory=list)
    # One for each episode, if a conversion wrote them.
    identities: list[str] = field(default_factory=list)
    # For each camera, `statistics.histogram` of all episodes.
    histograms: dict[str, list[list[int]]] = field(default_factory=dict)
    # Those of meta/info.json, which LeRobot resets to one `train` whenever it records an episode.
    splits: dict[str, str] = field(default_factory=dict)

    def to_text(self) -> str:
        held_out = {"splits": self.splits} if self.splits.keys() - {TRAIN} else {}
        stored = {"version": VERSION, **{key: getattr(self, key) for key in _KEYS}, **held_out}
        return json.dumps(stored) + "\n"


_KEYS = ("fields", "about", "skipped", "identities", "histograms")


def read(root: str) -> Manifest | None:
    if not storage.exists(path := storage.under(root, NAME)):
        return None
    stored = annotations.read_json(path, dict)
    if stored.get("version") != VERSION:
        raise ValueError(
            f"{path} has version {stored.get('version')!r}, but this dlimp reads version "
            f"{VERSION}. Upgrade dlimp, or delete the file to go on without it."
        )
    stored, keys = {"splits": {}, **stored}, (*_KEYS, "splits")
    if not all(isinstance(stored.get(key), type(getattr(Manifest(), key))) for key in keys):
        raise ValueError(f"{path} is damaged. Copy it again, or delete it to go on without it.")
    return Manifest(**{key: stored[key] for key in keys})


def split_ranges(root: str, info: Mapping[str, Any]) -> dict[str, list[range]]:
    """The episodes of each split. Those that none of them has belong to `train`."""
    where, stated = storage.under(root, "meta/info.json"), info.get("splits")
    named = {n: one for n, one in stated.items() if n != "all"} if isinstance(stated, dict) else {}
    kept = (read(root) or Manifest()).splits
    if is_reset := bool(kept and not named.keys() - {TRAIN}):
        where, named = storage.under(root, NAME), kept
    elif len(named) == 1 and not any(map(split_called, named)):
        return {}
    ranges = {
        split_called(name) or name: _ranges(episodes, name, where)
        for name, episodes in named.items()
    }
    count = max((one.stop for some in ranges.values() for one in some), default=0)
    # An append brings this file in before it counts its episodes in meta/info.json.
    is_ahead = is_reset and count > info.get("total_episodes", count)
    if is_ahead and not storage.exists(storage.under(root, ARRIVING)):
        raise ValueError(
            f"{where} holds the splits {named}, but episodes have been deleted since. List the "
            "held-out ones under splits in meta/info.json, or take splits out of this file."
        )
    return ranges


def split_of(number: int, ranges: Mapping[str, list[range]]) -> str:
    """An episode that is listed both for training and as held out is held out."""
    owners = (name for name in ranges if any(number in one for one in ranges[name]))
    return next((name for name in owners if name != TRAIN), TRAIN)


def _ranges(episodes: Any, name: str, where: str) -> list[range]:
    ranges = []
    for part in episodes if isinstance(episodes, list) else str(episodes).split(","):
        if match := re.fullmatch(r"(\d*):(\d*)|(\d+)", text := str(part).replace(" ", "")):
            start = int(match[1] or match[3] or 0)
            ranges.append(range(start, start + 1 if match[3] else int(match[2] or sys.maxsize)))
        elif text and split_called(name) != TRAIN:
            raise ValueError(
                f"{where} gives the split {name!r} as {episodes!r}. Write its episodes as in "
                '"80:100", which stops before 100.'
            )
    return ranges
