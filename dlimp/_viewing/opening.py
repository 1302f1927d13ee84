"""Opens a dataset of either format, given only its path.

stored = open_dataset("out")                   # holds train/ and val/
stored.format, stored.splits                   # "tfrecord", ("train", "val")
stored.load("val", shuffle=False, keys=["actions"])
"""

import os
import re
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from dlimp._core.notices import warn_once
from dlimp._formats import manifest
from dlimp._formats.paths import FEATURES_FILE, INFO_FILE, as_path
from dlimp._formats.rlds_folders import find_version_folder
from dlimp._formats.storage import names_in
from dlimp._table.frame_table import FILE_NAME
from dlimp.dataset import DLataset

RLDS, TFRECORD = "rlds", "tfrecord"
# Every split together, as in TFDS. Also the name of the one split of undivided records.
ALL = "all"

# Looser than the loader's rule, so that the loader gets to explain a near miss.
_RECORD_FILE = re.compile(r"[^.].*\.tfrec.*", re.IGNORECASE)
_WRITERS_FILES = (manifest.NAME, manifest.DRAFT)
# Hidden folders, a disk's own folder, and the versions and drafts of TFDS.
_NO_SPLIT = re.compile(r"\..*|lost\+found|\d+\.\d+\.\d+.*|incomplete\..*")


@dataclass(frozen=True)
class StoredDataset:
    format: str
    # For RLDS, the version folder.
    path: str
    splits: tuple[str, ...]

    @property
    def default_split(self) -> str:
        return "train" if "train" in self.splits else self.splits[0]

    def load(self, split: str | None = None, **keywords: Any) -> DLataset:
        """The episodes of a split. `keywords` go to the format's loader."""
        split = split or self.default_split
        if self.format == RLDS:
            return DLataset.from_rlds(self.path, split, **keywords)
        # Plain records have no packed tensors.
        keywords.pop("decode_tensors", None)
        return DLataset.from_tfrecords(self.record_paths(split), **keywords)

    def record_paths(self, split: str) -> list[str]:
        """What `from_tfrecords` takes to read a split."""
        if split not in (ALL, *self.splits):
            raise ValueError(
                f"{self.path} has no split {split!r}. The splits are {list(self.splits)}."
            )
        if self.splits == (ALL,):
            return [self.path]
        return [os.path.join(self.path, name) for name in self.splits if split in (ALL, name)]


def open_dataset(path: Any) -> StoredDataset:
    """Takes what either loader does, or a folder with a subfolder of records for each split."""
    path = as_path(path)
    if not tf.io.gfile.isdir(path):
        return _open_files(path)
    if _is_rlds_version(path):
        return _open_rlds(path)
    splits = tuple(name for name in names_in(path) if _is_split(path, name))
    if _holds_records(path):
        if splits:
            warn_once(f"Only the files in {path} itself are read, not those in {list(splits)}.")
        return StoredDataset(TFRECORD, path, (ALL,))
    return StoredDataset(TFRECORD, path, splits) if splits else _open_rlds(path)


def _open_files(path: str) -> StoredDataset:
    if not tf.io.gfile.exists(path) and not re.search(r"[*?\[]", path):
        raise FileNotFoundError(f"There is no file or folder {path}.")
    folder = os.path.dirname(path)
    if _is_rlds_version(folder):
        raise ValueError(f"{path} is part of an RLDS dataset. Pass its folder, {folder}.")
    return StoredDataset(TFRECORD, path, (ALL,))


def _open_rlds(path: str) -> StoredDataset:
    try:
        folder = find_version_folder(path)
    except FileNotFoundError:
        if _unfinished_splits(path):
            raise
        if FILE_NAME in names_in(path):
            raise ValueError(
                f"{path} is a frame table. Pass the dataset that it is from."
            ) from None
        raise FileNotFoundError(
            f"There is no dataset in {path}, which holds {names_in(path)[:10]}. Pass a folder of "
            f".tfrecord files or one with {INFO_FILE}, or make one with `dlimp convert`."
        ) from None
    # Importing TFDS takes seconds.
    from dlimp._formats.rlds_metadata import read_metadata

    splits = tuple(read_metadata(folder).splits)
    if not splits:
        raise ValueError(f"{INFO_FILE} in {folder} lists no splits. Write the dataset again.")
    for name in _unfinished_splits(os.path.dirname(folder)):
        if name not in splits:
            warn_once(f"The split {name!r} of {folder} is left out: its write has not finished.")
    return StoredDataset(RLDS, folder, splits)


def _unfinished_splits(folder: str) -> list[str]:
    """`write_rlds` keeps each draft beside the version folder."""
    prefix = f"{manifest.DRAFT}-"
    return [name.removeprefix(prefix) for name in names_in(folder) if name.startswith(prefix)]


def _is_rlds_version(folder: str) -> bool:
    found = [tf.io.gfile.exists(os.path.join(folder, n)) for n in (INFO_FILE, FEATURES_FILE)]
    # With one of the two lost, the shards' names still tell.
    return all(found) or (any(found) and any("-of-" in name for name in names_in(folder)))


def _holds_records(folder: str) -> bool:
    # An unfinished write counts, so that its split is refused and not overlooked.
    return any(_RECORD_FILE.fullmatch(name) or name in _WRITERS_FILES for name in names_in(folder))


def _is_split(parent: str, name: str) -> bool:
    if _NO_SPLIT.fullmatch(name) or _RECORD_FILE.fullmatch(name):
        return False
    folder = os.path.join(parent, name)
    return tf.io.gfile.isdir(folder) and _holds_records(folder) and not _is_rlds_version(folder)
