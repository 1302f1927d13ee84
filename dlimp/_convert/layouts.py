"""Where each format's splits are drafted and where they end up, and how they get there.

Readers go by one file of each folder, so that one is withdrawn first and arrives last.
"""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from dlimp._formats import manifest, storage
from dlimp._formats.manifest import Manifest
from dlimp._formats.paths import INFO_FILE
from dlimp._writing.rlds_output import RldsOutput
from dlimp._writing.writers import write_rlds, write_tfrecords


class TfrecordLayout:
    def __init__(self, output: str) -> None:
        self.folder = output
        self.draft_folder = os.path.join(output, manifest.DRAFT)

    def write(self, split: str, handles: Sequence[Any], **keywords: Any) -> None:
        write_tfrecords(handles, os.path.join(self.draft_folder, split), **keywords)

    def manifest_path(self, split: str, *, is_draft: bool) -> str:
        return os.path.join(self.draft_folder if is_draft else self.folder, split, manifest.NAME)

    def withdraw(self, splits: Iterable[str]) -> None:
        """Deletes the earlier dataset, and no other file."""
        for split in splits:
            path = self.manifest_path(split, is_draft=False)
            storage.system(path).makedirs(os.path.dirname(path))
            storage.write_json(path, Manifest(finished=False).to_json())
            _remove_matches(os.path.dirname(path), manifest.SHARD_NAME)
        # An earlier val would hold episodes of the new train.
        for split in {"train", "val"} - set(splits):
            folder = os.path.join(self.folder, split)
            _remove_matches(folder, manifest.SHARD_NAME)
            storage.remove(os.path.join(folder, manifest.NAME))
            if not storage.names_in(folder):
                storage.remove(folder)

    def publish(self, splits: Iterable[str]) -> None:
        in_order = sorted(splits, key=lambda split: split == "train")
        folders = [
            (os.path.join(self.draft_folder, s), os.path.join(self.folder, s)) for s in in_order
        ]
        _move_files(folders, last=manifest.NAME)


class RldsLayout:
    def __init__(self, output: str, name: str) -> None:
        self._output, self._name = output, name
        self.folder = RldsOutput(output, name, "train").folder
        self.draft_folder = os.path.join(output, name, manifest.DRAFT)

    def write(self, split: str, handles: Sequence[Any], **keywords: Any) -> None:
        write_rlds(handles, self.draft_folder, name=self._name, split=split, **keywords)

    def manifest_path(self, split: str, *, is_draft: bool) -> str:
        data_dir = self.draft_folder if is_draft else self._output
        return RldsOutput(data_dir, self._name, split).manifest_path

    def withdraw(self, splits: Iterable[str]) -> None:
        storage.remove(os.path.join(self.folder, INFO_FILE))
        shard = rf"{self._name}-.*-\d+-of-\d+"
        _remove_matches(self.folder, re.compile(f"{shard}|{manifest.name_for_split('.*')}"))

    def publish(self, splits: Iterable[str]) -> None:
        storage.system(self.folder).makedirs(self.folder)
        drafted = RldsOutput(self.draft_folder, self._name, "train").folder
        _move_files([(drafted, self.folder)], last=INFO_FILE)


Layout = TfrecordLayout | RldsLayout


def visible_names(folder: str) -> list[str]:
    return [name for name in storage.names_in(folder) if not name.startswith(".")]


def _remove_matches(folder: str, pattern: re.Pattern[str]) -> None:
    for name in filter(pattern.fullmatch, storage.names_in(folder)):
        path = os.path.join(folder, name)
        storage.system(path).remove(path)


def _move_files(folders: Sequence[tuple[str, str]], *, last: str) -> None:
    moves = [(name, old, new) for old, new in folders for name in visible_names(old)]
    for name, old, new in sorted(moves, key=lambda move: move[0] == last):
        storage.move(os.path.join(old, name), os.path.join(new, name))
