"""The record that a writer leaves beside its shards. Reading it needs no TensorFlow."""

import contextlib
import fnmatch
import itertools
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from dlimp._base import schema, storage
from dlimp._base.limits import MAX_SHARD_EPISODES

VERSION = 1
NAME = "dlimp-manifest.json"
# The files of a folder that `from_tfrecords` reads, and so those that a writer replaces.
SHARD_NAME = re.compile(r"[^.].*\.tfrecords?(-\d+(-of-\d+)?)?(\.gz)?", re.IGNORECASE)
# The hidden folder that holds a write until it is complete.
DRAFT = ".dlimp-unfinished"


@dataclass(frozen=True)
class Shard:
    name: str
    episodes: int
    frames: int
    bytes: int


@dataclass(frozen=True)
class Manifest:
    shards: list[Shard] = field(default_factory=list)
    # By `/`-joined key: dtype, shape and so on.
    fields: dict[str, Any] = field(default_factory=dict)
    # For each: its `episode` number in the input, its `source` and the `reason`.
    skipped: list[dict[str, Any]] = field(default_factory=list)
    # False while shards are being moved into the folder.
    finished: bool = True
    # `Schema.about` of the source, if it was converted from one that knows any of that.
    about: dict[str, Any] = field(default_factory=dict)
    # One for each episode, if a conversion wrote them.
    identities: list[str] = field(default_factory=list)
    # The shards that an append is moving in. Readers pass over them.
    arriving: list[str] = field(default_factory=list)

    def extended(self, more: "Manifest") -> "Manifest":
        fields = [schema.from_json(one.fields) for one in (self, more)]
        return replace(
            self,
            shards=[*self.shards, *more.shards],
            fields=schema.to_json(schema.merge(fields[0], fields[1], "the dataset")),
            skipped=[*(skip for skip in self.skipped if skip not in more.skipped), *more.skipped],
            about=more.about or self.about,
            identities=[*self.identities, *more.identities],
            arriving=[],
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "shards": [
                {"name": s.name, "episodes": s.episodes, "frames": s.frames, "bytes": s.bytes}
                for s in self.shards
            ],
            "fields": self.fields,
            "skipped": self.skipped,
            "finished": self.finished,
            **({"about": self.about} if self.about else {}),
            **({"identities": self.identities} if self.identities else {}),
            **({"arriving": self.arriving} if self.arriving else {}),
        }


def cannot_extend(root: str, output_format: str, reason: str = "") -> ValueError:
    reason = reason or "it does not record which recordings all its episodes came from"
    return ValueError(
        f"Cannot append to {root}: {reason}. Make a copy that can be extended, with `dlimp convert "
        f"auto {root} NEW --format {output_format}`, and append to that."
    )


def name_for_split(split: str) -> str:
    """An RLDS folder has a manifest for each split."""
    return f"dlimp-manifest-{split}.json"


def paths_in(folder: str) -> list[str]:
    names = fnmatch.filter(storage.names_in(folder), NAME.replace(".", "*."))
    return [os.path.join(folder, name) for name in names]


def unfinished_splits(folder: str) -> list[str]:
    """A dataset with splits keeps a draft for each beside them."""
    names = storage.names_in(folder)
    return [name.removeprefix(f"{DRAFT}-") for name in names if name.startswith(f"{DRAFT}-")]


def read(path: str) -> Manifest:
    return parse(storage.read(path), path)


def arriving_in(folder: str) -> list[str]:
    """The shards of an append that has not finished. A damaged manifest is reported elsewhere."""
    path = os.path.join(folder, NAME)
    with contextlib.suppress(ValueError):
        return read(path).arriving if storage.exists(path) else []
    return []


def is_arriving(folder: str) -> bool:
    """Whether it is a new split of an append that has not finished."""
    return bool(arriving_in(folder)) and not read(os.path.join(folder, NAME)).shards


def read_about(paths: Iterable[str]) -> dict[str, Any]:
    """That of the first of these manifests that is there and sound."""
    for path in filter(storage.exists, paths):
        with contextlib.suppress(ValueError):
            return read(path).about
    return {}


def identities_of(handles: Iterable[Any], paths: Iterable[str]) -> list[str]:
    """For each handle of a record, the identity that one of these manifests holds, or `""`."""
    by_shard: dict[str, list[str]] = {}
    for path in filter(storage.exists, paths):
        with contextlib.suppress(ValueError):
            contents = read(path)
            identities = iter(contents.identities)
            for shard in contents.shards if contents.identities else ():
                own = list(itertools.islice(identities, shard.episodes))
                file = os.path.join(os.path.dirname(path), shard.name)
                if len(own) == shard.episodes and storage.size(file) == shard.bytes:
                    by_shard[file] = own
    return [by_shard[h.path][h.details.number] if h.path in by_shard else "" for h in handles]


def parse(contents: bytes, path: str) -> Manifest:
    try:
        stored = json.loads(contents)
        if stored["version"] == VERSION:
            shards = [
                Shard(str(s["name"]), int(s["episodes"]), int(s["frames"]), int(s["bytes"]))
                for s in stored["shards"]
            ]
            for shard in shards:
                # A file that is counted as empty would never be opened.
                if (
                    not min(shard.bytes, 1)
                    <= shard.episodes
                    <= min(shard.bytes, MAX_SHARD_EPISODES)
                ):
                    raise ValueError(f"{shard.episodes} episodes in {shard.bytes} bytes")
            return Manifest(
                shards,
                stored["fields"],
                stored["skipped"],
                stored["finished"],
                dict(stored.get("about", {})),
                list(map(str, stored.get("identities", []))),
                list(map(str, stored.get("arriving", []))),
            )
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        storage.refuse_pointer(path)
        raise ValueError(
            f"{path} is damaged ({error!r}). Copy it again, or delete it to go on without it."
        ) from None
    raise ValueError(
        f"{path} has version {stored['version']!r}, but this dlimp reads version {VERSION}. "
        "Upgrade dlimp."
    )
