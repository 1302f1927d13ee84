"""One split of the TFDS version folder that `write_rlds` fills."""

import json
import os
import re
from typing import Any

from dlimp._formats import manifest, storage
from dlimp._formats.manifest import Manifest
from dlimp._formats.paths import FEATURES_FILE, INFO_FILE
from dlimp._formats.record_bytes import FRAME_BYTES
from dlimp._writing import fields, rlds_features
from dlimp._writing.draft import Draft, lock
from dlimp._writing.fields import Fields

VERSION = "1.0.0"


class RldsOutput:
    is_rlds = True

    def __init__(self, data_dir: str, name: str, split: str) -> None:
        # TFDS lowers the case of a name before it looks for the folder.
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise ValueError(
                f"TFDS cannot open a dataset named {name!r}. Use lower-case letters, digits and "
                "underscores, and start with a letter."
            )
        if not re.fullmatch(r"[A-Za-z0-9_]+", split) or split.lower() == "all":
            raise ValueError(
                f"TFDS cannot open a split named {split!r}. Use letters, digits and underscores, "
                "and not 'all'."
            )
        self._name, self._split = name, split
        self.folder = os.path.join(data_dir, name, VERSION)
        self.draft_folder = os.path.join(data_dir, name, f"{manifest.DRAFT}-{split}")
        self.manifest_path = self._path(manifest.name_for_split(split))
        self._info_path = self._path(INFO_FILE)

    def __str__(self) -> str:
        return f"Split {self._split!r} of {self.folder}"

    def is_taken(self) -> bool:
        return any(split["name"] == self._split for split in self._info()["splits"])

    def expected_fields(self) -> Fields:
        """Those of the other splits, since one features.json describes them all."""
        expected: Fields = {}
        for split in self._other_splits():
            path = self._path(manifest.name_for_split(split["name"]))
            if not storage.exists(path):
                raise FileExistsError(
                    f"{self.folder} has a split {split['name']!r} that write_rlds did not write, "
                    "so none can be added. Choose another name or folder."
                )
            stored = fields.from_json(manifest.read(path).fields)
            expected = fields.merge(expected, stored, "the dataset's other splits")
        return expected

    def shard_name(self, number: int, count: int) -> str:
        digits = max(5, len(str(count)))
        return f"{self._shard_prefix()}{number:0{digits}}-of-{count:0{digits}}"

    def publish(self, draft: Draft, contents: Manifest) -> None:
        """A split exists only while dataset_info.json lists it, so that goes first and last."""
        storage.system(self.folder).makedirs(self.folder)
        # Another process may be adding another split.
        with lock(os.path.join(os.path.dirname(self.folder), ".dlimp-lock")):
            own = fields.from_json(contents.fields)
            merged = fields.merge(self.expected_fields(), own, "the dataset's other splits")
            features = rlds_features.describe(merged)
            info, others = self._info(), self._other_splits()
            storage.remove_partials(self.folder)
            if others:
                storage.write_json(self._info_path, {**info, "splits": others})
            else:
                storage.remove(self._info_path)
            for name in storage.names_in(self.folder):
                if name.startswith(self._shard_prefix()):
                    storage.remove(self._path(name))
            draft.move_out(self.folder, contents.shards)
            storage.write_json(self.manifest_path, contents.to_json())
            storage.write_json(self._path(FEATURES_FILE), features)
            splits = sorted([*others, self._split_info(contents)], key=lambda split: split["name"])
            identity = {"name": self._name, "version": VERSION, "fileFormat": "tfrecord"}
            storage.write_json(self._info_path, {**info, **identity, "splits": splits})

    def _split_info(self, contents: Manifest) -> dict[str, Any]:
        shards = contents.shards
        return {
            "name": self._split,
            "filepathTemplate": "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}",
            "numBytes": str(sum(s.bytes - s.episodes * FRAME_BYTES for s in shards)),
            "shardLengths": [str(shard.episodes) for shard in shards],
        }

    def _info(self) -> dict[str, Any]:
        if not storage.exists(self._info_path):
            return {"splits": []}
        try:
            return {"splits": [], **json.loads(storage.read(self._info_path))}
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self._info_path} is damaged: {error}") from None

    def _other_splits(self) -> list[dict[str, Any]]:
        return [split for split in self._info()["splits"] if split["name"] != self._split]

    def _shard_prefix(self) -> str:
        return f"{self._name}-{self._split}.tfrecord-"

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name)
