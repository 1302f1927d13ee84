"""Finds a dataset's format from its files, or says what stands in the way."""

import collections
import glob
import itertools
import os
import re

from dlimp._base import buckets, storage
from dlimp._base.notices import warn_once
from dlimp._base.storage import TABLE_FILE, is_remote, names_in
from dlimp._formats.finding import walk
from dlimp._formats.records import framing, manifest
from dlimp._formats.registry import FORMATS, IN_PLACE, RLDS, TFRECORD
from dlimp._formats.rlds.folders import is_version_folder
from dlimp._formats.tfrecords.files import RECORD_FILE, holds_records, split_folders

# Bounds the search in a folder such as a home folder.
_MOST_FOLDERS = 20_000
_PARTLY_DOWNLOADED = re.compile(
    r".*\.(crdownload|download|part|partial|incomplete|aria2|gstmp|bag\.active)"
)
# What is found that belongs to no format.
_PARTS, _TABLES, _ARRAYS = "unfinished files", "parquet files", ".npy files"
_FINISH = "Finish the download, repair a stopped recording, or delete them."
_NAME_IT = "Pass a folder with only one of them, or name it with format=."


def detect(path: str, *, prefers_records: bool = False) -> str:
    """With `prefers_records`, RLDS and TFRecords are taken even beside another format."""
    if not storage.is_folder(path):
        return _of_file(path)
    if is_version_folder(path):
        return RLDS
    if is_remote(path) and not buckets.serves(path):
        if storage.exists(f"{path}/meta/info.json"):
            return "lerobot"
        return TFRECORD if holds_records(path) or split_folders(path) else RLDS
    found = _survey(path)
    kinds = [kind for kind in found if kind in FORMATS] or (["numpy"] if _ARRAYS in found else [])
    records = [kind for kind in (TFRECORD, RLDS) if kind in kinds]
    if records and not (holds_records(path) or split_folders(path)):
        records = [kind for kind in records if kind == RLDS]
    # A preview may have been saved beside them.
    others = [kind for kind in kinds if kind not in (TFRECORD, RLDS, "video")]
    if records and (prefers_records or not others):
        if others:
            warn_once(f"{path} is read as {records[0]}, but also holds {_listing(found, others)}.")
        return records[0]
    if _PARTS in found and kinds != ["lerobot"]:
        raise FileNotFoundError(f"{path} holds {_listing(found, [_PARTS])}. {_FINISH}")
    if _TABLES in found and set(kinds) <= {"video"}:
        raise FileNotFoundError(
            f"{path} holds {_listing(found, [_TABLES, *kinds])}, as a LeRobot dataset does, but no "
            "meta/info.json. Finish the download, or pass the folder that holds meta/."
        )
    if len(kinds) > 1:
        raise ValueError(f"{path} holds several formats: {_listing(found, kinds)}. {_NAME_IT}")
    if not kinds:
        raise _nothing_in(path)
    if kinds[0] in (TFRECORD, "lerobot") and found[kinds[0]] != [path]:
        folders = dict.fromkeys(
            os.path.dirname(p) if storage.is_file(p) else p for p in found[kinds[0]]
        )
        raise ValueError(
            f"{path} is no dataset itself. Pass one of these: {', '.join(list(folders)[:10])}."
        )
    return kinds[0]


def warn_if_unfinished(format: str, path: str) -> None:
    """For a format that the user has named. `detect` refuses such a folder itself."""
    if not FORMATS[format].suffixes or format == TFRECORD or not storage.is_folder(path):
        return
    if _PARTS in (found := _survey(path)):
        warn_once(f"{path} holds {_listing(found, [_PARTS])}, which are left out. {_FINISH}")


def _of_file(path: str) -> str:
    if not storage.exists(path) and not re.search(r"[*?\[]", path):
        raise FileNotFoundError(f"There is no file or folder {path}.")
    if is_version_folder(folder := os.path.dirname(path)):
        raise ValueError(f"{path} is part of an RLDS dataset. Pass its folder, {folder}.")
    kind = _by_name(os.path.basename(path)) or ("zarr" if path.lower().endswith(".zip") else None)
    if not storage.exists(path):
        if kind not in (None, TFRECORD):
            raise FileNotFoundError(
                f"There is no file {path}. Only TFRecords take a glob: pass their folder."
            )
        return TFRECORD
    if kind in FORMATS or kind == _ARRAYS:
        return "numpy" if kind == _ARRAYS else str(kind)
    if framing.scan(path).whole_records:
        return TFRECORD
    raise ValueError(
        f"{path} is of no format that dlimp knows by its name. Pass the dataset's folder, or name "
        f"one of {', '.join(IN_PLACE)} with format=."
    )


def _survey(root: str) -> dict[str, list[str]]:
    """By kind, the files and folders below `root`."""
    found: dict[str, list[str]] = collections.defaultdict(list)
    for folder, subfolders, names in itertools.islice(walk(root, skips_errors=True), _MOST_FOLDERS):
        # Hugging Face's client keeps them out of sight.
        hidden = glob.escape(os.path.join(folder, ".cache", "huggingface", "download"))
        if parts := glob.glob(f"{hidden}/**/*.incomplete", recursive=True):
            found[_PARTS] += parts
        if kind := _by_marker(folder, {*subfolders, *names}):
            found[kind].append(folder)
            subfolders.clear()
            continue
        # A write that has not finished counts, so that its loader gets to say so.
        if manifest.NAME in names or storage.is_folder(os.path.join(folder, manifest.DRAFT)):
            found[TFRECORD].append(folder)
        for name in sorted(names):
            if not name.startswith(".") and (kind := _by_name(name)):
                found[kind].append(os.path.join(folder, name))
    return dict(found)


def _by_marker(folder: str, names: set[str]) -> str | None:
    for kind, known in FORMATS.items():
        for marker in known.markers:
            is_there = marker.partition("/")[0] in names and storage.exists(
                os.path.join(folder, marker)
            )
            if is_there and (kind != RLDS or is_version_folder(folder)):
                return kind
    return None


def _by_name(name: str) -> str | None:
    name = name.lower()
    if _PARTLY_DOWNLOADED.fullmatch(name):
        return _PARTS
    if name.endswith((".parquet", ".npy")):
        return _TABLES if name.endswith(".parquet") else _ARRAYS
    if RECORD_FILE.fullmatch(name):
        return TFRECORD
    return next((kind for kind, known in FORMATS.items() if name.endswith(known.suffixes)), None)


def _listing(found: dict[str, list[str]], kinds: list[str]) -> str:
    return ", ".join(f"{kind} ({len(found[kind])}, such as {found[kind][0]})" for kind in kinds)


def _nothing_in(path: str) -> Exception:
    names = names_in(path)
    if TABLE_FILE in names:
        return ValueError(f"{path} is a frame table. Pass the dataset that it is from.")
    for folder in (
        path,
        # Credentials may not reach above the path.
        path if storage.is_bucket(path) else os.path.dirname(path),
        *(os.path.join(path, name) for name in names[:100]),
    ):
        if storage.is_folder(folder) and (drafts := manifest.unfinished_splits(folder)):
            return FileNotFoundError(
                f"There is no dataset in {path}: the write of {drafts[0]!r} in {folder} has not "
                "finished. If it was stopped, run it again to resume it."
            )
    return FileNotFoundError(
        f"There is no dataset in {path}, which holds {names[:10]}. dlimp reads "
        f"{', '.join(IN_PLACE)}. If it is one of those, finish its download. `dlimp convert` also "
        f"takes {', '.join(name for name in FORMATS if name not in IN_PLACE)}, by name."
    )
