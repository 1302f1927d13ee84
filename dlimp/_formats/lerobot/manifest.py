"""What dlimp keeps in a LeRobot dataset's `meta` folder, because the format has no place for it.

LeRobot ignores both files, and the dataset reads without them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dlimp._base import annotations, storage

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

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, **{key: getattr(self, key) for key in _KEYS}}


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
    if not all(isinstance(stored.get(key), type(getattr(Manifest(), key))) for key in _KEYS):
        raise ValueError(f"{path} is damaged. Copy it again, or delete it to go on without it.")
    return Manifest(**{key: stored[key] for key in _KEYS})


def split_ranges(root: str, info: Mapping[str, Any]) -> dict[str, list[range]]:
    """The episodes of each split. Only dlimp's are trusted, since LeRobot never reads its own."""
    splits = info.get("splits")
    if not (storage.exists(storage.under(root, NAME)) and isinstance(splits, dict)):
        return {}
    return {
        name: [range(int(a), int(b)) for a, b in re.findall(r"(\d+):(\d+)", str(text))]
        for name, text in splits.items()
    }
