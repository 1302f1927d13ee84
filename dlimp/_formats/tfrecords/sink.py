"""A folder of TFRecords to write, or one with such a folder for each split."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from dlimp._base import storage
from dlimp._base.episodes import Episode
from dlimp._base.names import split_called
from dlimp._base.schema import Fields
from dlimp._base.sources import Drafted, OutputFlags
from dlimp._formats.records import manifest, wire
from dlimp._formats.records.manifest import SHARD_NAME, Manifest
from dlimp._formats.records.writing import RecordSink


def for_conversion(folder: str, flags: OutputFlags, first_input: str) -> "TfrecordSink":
    names = storage.names_in(folder)
    if not flags.appends and manifest.NAME not in names and any(map(SHARD_NAME.fullmatch, names)):
        raise FileExistsError(
            f"{folder} holds TFRecords that dlimp did not write, which readers would take in "
            "place of the new ones. Move them, or write elsewhere."
        )
    return TfrecordSink(folder, has_splits=True)


def files_in(folder: str) -> list[str]:
    """A folder with another name is taken for a split only if a conversion wrote it."""

    def is_split(name: str) -> bool:
        path = os.path.join(folder, name, manifest.NAME)
        return bool(split_called(name)) or "history" in manifest.read_about([path])

    names = storage.listing(folder)[0] if storage.is_folder(folder) else []
    places = [folder, *(os.path.join(folder, name) for name in filter(is_split, names))]
    return [
        os.path.join(place, name)
        # The shards of RLDS have such names too.
        for place in places
        if not storage.exists(os.path.join(place, storage.INFO_FILE))
        for name in sorted(storage.names_in(place), key=manifest.NAME.__eq__)
        if name == manifest.NAME or SHARD_NAME.fullmatch(name)
    ]


@dataclass(frozen=True)
class TfrecordSink(RecordSink):
    root: str
    has_splits: bool = False

    def encode(self, episode: Episode) -> bytes:
        # The reader repeats a scalar or a single row.
        values = {
            c.key: c.rows.reshape(()) if c.is_constant and c.rows.ndim == 1 else c.rows
            for c in episode.columns
        }
        return wire.record({key: wire.tensor_feature(rows) for key, rows in values.items()})

    def label(self, split: str) -> str:
        return self.folder(split)

    def folder(self, split: str) -> str:
        return os.path.join(self.root, split) if self.has_splits else self.root

    def draft_folder(self, split: str) -> str:
        return os.path.join(self.root, manifest.DRAFT + (f"-{split}" if self.has_splits else ""))

    def manifest_path(self, split: str) -> str:
        return os.path.join(self.folder(split), manifest.NAME)

    def shard_name(self, split: str, number: int, count: int) -> str:
        return f"{number}.tfrecord"

    def is_taken(self, split: str) -> bool:
        names = storage.names_in(self.folder(split))
        if manifest.NAME not in names:
            return any(not name.startswith(".") for name in names)
        try:
            return manifest.read(self.manifest_path(split)).finished
        except ValueError:
            return True

    def expected_fields(self, splits: Iterable[str]) -> Fields:
        if storage.exists(os.path.join(self.root, storage.INFO_FILE)):
            raise FileExistsError(f"{self.root} is a TFDS dataset. Write to another folder.")
        return {}

    def publish(self, manifests: Mapping[str, Manifest], drafts: Mapping[str, Drafted]) -> None:
        """Readers go by the manifests. That of `train` is the first to go and the last to come."""
        splits = sorted(manifests, key=lambda split: split != "train")
        for split in splits:
            storage.system(self.root).makedirs(self.folder(split))
            storage.remove_partials(self.folder(split))
            unfinished = replace(manifests[split], finished=False)
            storage.write_json(self.manifest_path(split), unfinished.to_json())
            storage.remove_matches(self.folder(split), SHARD_NAME)
        # An earlier val would hold episodes of the new train.
        if self.has_splits:
            own = set(map(self.manifest_path, splits))
            storage.remove_under(
                self.root, [path for path in files_in(self.root) if path not in own]
            )
        for split, draft in drafts.items():
            draft.move_out(self.folder(split), manifests[split].shards)
        for split in reversed(splits):
            storage.write_json(self.manifest_path(split), manifests[split].to_json())

    def held(self) -> dict[str, Manifest]:
        held = {}
        if any(map(SHARD_NAME.fullmatch, names := storage.names_in(self.root))):
            raise manifest.cannot_extend(self.root, "tfrecord", "it has no folder for each split")
        for split in names:
            if split.startswith(".") or not storage.system(self.root).isdir(self.folder(split)):
                continue
            present = set(filter(SHARD_NAME.fullmatch, storage.names_in(self.folder(split))))
            contents = self._manifest(split)
            if not contents.finished:
                # The first write is still to be resumed.
                return {}
            if present - set(contents.arriving) != {shard.name for shard in contents.shards}:
                reason = f"the files in {split} are not those that dlimp wrote"
                raise manifest.cannot_extend(self.root, "tfrecord", reason)
            if len(contents.identities) != sum(shard.episodes for shard in contents.shards):
                raise manifest.cannot_extend(self.root, "tfrecord")
            if contents.shards:
                held[split] = contents
        return held

    def revise(self, about: Mapping[str, Any]) -> None:
        for split, contents in self.held().items():
            storage.remove_partials(self.folder(split))
            storage.write_json(
                self.manifest_path(split), replace(contents, about={**about}).to_json()
            )

    def extend(self, manifests: Mapping[str, Manifest], drafts: Mapping[str, Drafted]) -> None:
        """A split's new shards count once its manifest lists them, which it does all at once."""
        for split, more in manifests.items():
            folder, path, earlier = (
                self.folder(split),
                self.manifest_path(split),
                self._manifest(split),
            )
            storage.system(folder).makedirs(folder)
            storage.remove_partials(folder)
            for name in filter(SHARD_NAME.fullmatch, earlier.arriving):
                storage.remove(os.path.join(folder, os.path.basename(name)))
            numbered = enumerate(more.shards, len(earlier.shards))
            shards = [replace(shard, name=self.shard_name(split, n, 0)) for n, shard in numbered]
            storage.write_json(path, replace(earlier, arriving=[s.name for s in shards]).to_json())
            drafts[split].move_out(folder, shards)
            storage.write_json(path, earlier.extended(replace(more, shards=shards)).to_json())

    def _manifest(self, split: str) -> Manifest:
        path = self.manifest_path(split)
        return manifest.read(path) if storage.exists(path) else Manifest()
