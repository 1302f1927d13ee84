"""Finds the version folder of an RLDS dataset from a path at or above it."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

from dlimp._base import storage
from dlimp._base.buckets import BucketError
from dlimp._base.storage import FEATURES_FILE, INFO_FILE, names_in, natural_key, read_json
from dlimp._formats.records.manifest import DRAFT

# Dataset, config, version.
_DEPTH = 3


def find_version_folder(path: str) -> str:
    """The newest version of the only config, or of the one that TFDS recorded as the default."""
    folders = [folder for folder in _search(path, _DEPTH - 1) if folder]
    if not folders and (draft := _draft_near(path)):
        raise FileNotFoundError(
            f"There is no RLDS dataset at {path}, but {draft} holds a write that has not "
            "finished. If it was stopped, run it again to resume it."
        )
    if not folders:
        raise FileNotFoundError(f"There is no RLDS dataset at {path}. {_nearby(path)}")
    infos = {folder: read_info(folder) for folder in folders}
    default = _default_config(path)
    folders = [f for f in folders if infos[f].get("configName", "") == default] or folders
    versions = {folder: natural_key(infos[folder].get("version", "")) for folder in folders}
    newest = [folder for folder in folders if versions[folder] == max(versions.values())]
    identities = {(infos[f].get("name"), infos[f].get("configName")) for f in folders}
    if len(identities) > 1 or len(newest) > 1:
        raise ValueError(f"{path} holds several datasets. Pass one of:{_listing(list(infos))}")
    return newest[0]


def is_version_folder(folder: str) -> bool:
    found = [storage.exists(os.path.join(folder, n)) for n in (INFO_FILE, FEATURES_FILE)]
    # With one of the two lost, the shards' names still tell.
    return all(found) or (any(found) and any("-of-" in name for name in names_in(folder)))


def read_info(folder: str) -> dict[str, Any]:
    """The folder's `INFO_FILE`, in which whatever names the dataset or a split is text."""
    info = read_json(folder, INFO_FILE)
    try:
        names = [info.get(key) or "" for key in ("name", "configName")] + [info.get("version", "")]
        names += [split["name"] for split in info.get("splits", [])]
        if all(isinstance(name, str) for name in names):
            return info
    except (AttributeError, KeyError, TypeError):
        pass
    raise ValueError(
        f"{os.path.join(folder, INFO_FILE)} does not describe a TFDS dataset. Copy it again."
    )


def _search(folder: str, depth: int) -> Iterator[str | None]:
    """Yields once for each place looked at: the folder if it is a dataset version, else None."""
    if storage.exists(os.path.join(folder, INFO_FILE)):
        yield folder
        return
    yield None
    for name in _subfolders(folder) if depth else []:
        # TFDS prepares a version in a folder with one of these names, and then renames it.
        if not re.search(r"^\.|\.incomplete|^incomplete\.", name):
            yield from _search(os.path.join(folder, name), depth - 1)


def _past_refusals() -> contextlib.suppress:
    """A search that serves an error message looks above the path, where access may be denied."""
    import tensorflow as tf

    return contextlib.suppress(BucketError, tf.errors.PermissionDeniedError)


def _most_places(path: str) -> int:
    """Bounds a search that only serves an error message."""
    return 30 if storage.is_bucket(path) else 2000


def _draft_near(path: str) -> str | None:
    """`write_rlds` keeps its draft beside the version folder."""
    below = [os.path.join(path, name) for name in _subfolders(path)[: _most_places(path)]]
    for folder in (path, os.path.dirname(path), *below):
        with _past_refusals():
            for name in _subfolders(folder):
                if name.startswith(f"{DRAFT}-"):
                    return os.path.join(folder, name)
    return None


def _subfolders(folder: str) -> list[str]:
    """A local folder such as `lost+found` may be closed to the user, and is passed over."""
    try:
        return storage.listing(folder)[0]
    except PermissionError:
        return []


def _default_config(folder: str) -> str | None:
    name = os.path.join(".config", "metadata.json")
    if not storage.exists(os.path.join(folder, name)):
        return None
    stored = read_json(folder, name)
    return stored.get("default_config_name") if isinstance(stored, dict) else None


def _nearby(path: str) -> str:
    folder = path
    with _past_refusals():
        while folder != os.path.dirname(folder) and not storage.is_folder(folder):
            folder = os.path.dirname(folder)
        if found := [f for f in itertools.islice(_search(folder, _DEPTH), _most_places(path)) if f]:
            return f"These are under {folder}:{_listing(found)}"
    return f"Pass a folder that holds {INFO_FILE}, or read plain records with from_tfrecords."


def _listing(folders: list[str]) -> str:
    def splits(folder: str) -> str:
        return ", ".join(split["name"] for split in read_info(folder).get("splits", []))

    return "".join(f"\n  {folder} (splits: {splits(folder)})" for folder in folders)
