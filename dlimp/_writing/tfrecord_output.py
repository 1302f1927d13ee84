"""The folder that `write_tfrecords` fills."""

import os
from dataclasses import replace

from dlimp._formats import manifest, storage
from dlimp._formats.manifest import SHARD_NAME, Manifest
from dlimp._formats.paths import INFO_FILE
from dlimp._writing.draft import Draft
from dlimp._writing.fields import Fields


class TfrecordOutput:
    is_rlds = False

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.draft_folder = os.path.join(folder, manifest.DRAFT)
        self.manifest_path = os.path.join(folder, manifest.NAME)

    def __str__(self) -> str:
        return self.folder

    def is_taken(self) -> bool:
        names = storage.names_in(self.folder)
        if manifest.NAME not in names:
            return any(not name.startswith(".") for name in names)
        try:
            return manifest.read(self.manifest_path).finished
        except ValueError:
            return True

    def expected_fields(self) -> Fields:
        if storage.exists(os.path.join(self.folder, INFO_FILE)):
            raise FileExistsError(f"{self.folder} is a TFDS dataset. Write to another folder.")
        return {}

    def shard_name(self, number: int, count: int) -> str:
        return f"{number}.tfrecord"

    def publish(self, draft: Draft, contents: Manifest) -> None:
        storage.remove_partials(self.folder)
        storage.write_json(self.manifest_path, replace(contents, finished=False).to_json())
        for name in filter(SHARD_NAME.fullmatch, storage.names_in(self.folder)):
            path = os.path.join(self.folder, name)
            storage.system(path).remove(path)
        draft.move_out(self.folder, contents.shards)
        storage.write_json(self.manifest_path, contents.to_json())
