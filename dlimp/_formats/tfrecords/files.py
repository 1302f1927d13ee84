"""Turns what a user passes to `from_tfrecords` into a list of files."""

import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dlimp._base import buckets, clients, storage
from dlimp._base.notices import warn_once
from dlimp._base.storage import FEATURES_FILE, INFO_FILE, as_path, is_path, names_in
from dlimp._formats.finding import matching
from dlimp._formats.records import framing, manifest
from dlimp._formats.records.manifest import SHARD_NAME, Shard
from dlimp._formats.records.spans import Span
from dlimp._formats.rlds.folders import is_version_folder

# Enough to hide the latency of an object store.
_CONCURRENT_FILES = 16

# Looser than `SHARD_NAME`, so that the loader gets to explain a near miss.
RECORD_FILE = re.compile(r"[^.].*\.tfrec.*", re.IGNORECASE)
_WRITERS_FILES = (manifest.NAME, manifest.DRAFT)
# Hidden folders, a disk's own folder, and the versions and drafts of TFDS.
_NO_SPLIT = re.compile(r"\..*|lost\+found|\d+\.\d+\.\d+.*|incomplete\..*")
_ALMOST_SHARD_NAME = re.compile(r"[^.].*\.tfrec(ords?)?[-_.\d]*", re.IGNORECASE)
_SHARD_OF = re.compile(r"(.*)-\d+-of-(\d+)(\.gz)?")


def holds_records(folder: str) -> bool:
    # An unfinished write counts, so that its split is refused and not overlooked.
    return any(RECORD_FILE.fullmatch(name) or name in _WRITERS_FILES for name in names_in(folder))


def split_folders(root: str) -> list[str]:
    """The names of the subfolders that hold records, unless `root` holds some itself."""

    def is_split(name: str) -> bool:
        folder = os.path.join(root, name)
        if _NO_SPLIT.fullmatch(name) or RECORD_FILE.fullmatch(name):
            return False
        return holds_records(folder) and not (
            is_version_folder(folder) or manifest.is_arriving(folder)
        )

    names = list(filter(is_split, storage.listing(root)[0]))
    if names and any(map(RECORD_FILE.fullmatch, names_in(root))):
        warn_once(f"Only the files in {root} itself are read, not those in {names}.")
        return []
    return names


def list_spans(dir_or_paths: Any) -> tuple[list[Span], int]:
    """A span for each whole file, and the size of them all in bytes."""
    paths = list_files(dir_or_paths)
    with ThreadPoolExecutor(_CONCURRENT_FILES) as pool:
        folders = sorted({os.path.dirname(path) for path in paths})
        listed = dict(zip(folders, pool.map(_listed_shards, folders), strict=True))
        shards = [listed[folder].get(name) for folder, name in map(os.path.split, paths)]
        sizes = [stamp[0] for stamp in pool.map(storage.stamp, paths)]
        return list(pool.map(_whole_file, paths, sizes, shards)), sum(sizes)


def _whole_file(path: str, size: int, listed: Shard | None) -> Span:
    if listed and listed.bytes == size:
        return Span(path, 0, listed.episodes, listed.episodes)
    if storage.is_bucket(path) and not buckets.serves(path):
        warn_once(
            "Counting the records of shards that no manifest lists downloads them, unless dlimp's "
            f"extra [gcs] is installed. Run: pip install {clients.to_install('gs')}"
        )
    found = framing.scan(path)
    if found.is_oversized:
        raise ValueError(
            f"Record {found.whole_records} of {path} claims more than the 2 GiB that a record can "
            "hold. Restore the file, or leave it out."
        )
    count = found.record_count
    if not found.whole_records:
        storage.refuse_pointer(path)
    if listed:
        warn_once(f"{path} has {size} bytes, but was written with {listed.bytes}. Copy it again.")
        # Reading then reaches the lost records and reports them, even after a cut between two.
        count = max(count, listed.episodes)
    return Span(path, 0, count, count, found.compression)


def _listed_shards(folder: str) -> dict[str, Shard]:
    """The shards in the folder's manifest by name, or none if it has no manifest."""
    path = os.path.join(folder, manifest.NAME)
    if not storage.exists(path):
        return {}
    contents = manifest.read(path)
    if not contents.finished:
        raise _unfinished(folder)
    return {shard.name: shard for shard in contents.shards}


def _unfinished(folder: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"The write to {folder} has not finished. If it was stopped, run it again to resume it."
    )


def list_files(dir_or_paths: Any) -> list[str]:
    """Folders and globs expand in natural order. A list keeps its own."""
    paths = [as_path(path) for path in ([dir_or_paths] if is_path(dir_or_paths) else dir_or_paths)]
    if not paths:
        raise ValueError("from_tfrecords was given an empty list of paths.")
    return [file for path in paths for file in _expand(path)]


def _expand(path: str) -> list[str]:
    matches = matching(path)
    if not matches:
        raise FileNotFoundError(f"No file or folder matches {path}.")
    return [f for m in matches for f in (_files_in(m) if storage.is_folder(m) else [m])]


def _files_in(folder: str) -> list[str]:
    names = names_in(folder)
    if INFO_FILE in names and FEATURES_FILE in names:
        raise ValueError(f"{folder} is a TFDS dataset. Read it with from_rlds.")
    arriving = set(manifest.arriving_in(folder))
    shards = [name for name in names if SHARD_NAME.fullmatch(name) and name not in arriving]
    _require_listed(folder, shards)
    if not shards and (arriving or manifest.DRAFT in names):
        raise _unfinished(folder)
    if not shards:
        raise FileNotFoundError(
            f"{folder} has no .tfrecord files. It holds {names[:20]}. Pass a subfolder or a glob."
        )
    _require_whole_sets(folder, shards)
    odd = sorted(
        {name for name in names if _ALMOST_SHARD_NAME.fullmatch(name)} - {*shards, *arriving}
    )
    if odd:
        warn_once(f"Files in {folder} such as {odd[0]} are not read. Pass a glob to include them.")
    return [os.path.join(folder, name) for name in shards]


def _require_listed(folder: str, names: list[str]) -> None:
    listed = _listed_shards(folder)
    # A shard that was compressed afterwards is still there.
    present = {name.removesuffix(".gz") for name in names}
    if missing := [name for name in listed if name not in present]:
        raise FileNotFoundError(
            f"{folder} lacks {len(missing)} of the shards in its manifest: "
            f"{', '.join(missing[:5])}. Copy the rest, or pass a glob to read these alone."
        )
    if listed and (extra := sorted(present - set(listed))):
        warn_once(f"Files in {folder} such as {extra[0]} are not in its manifest, but are read.")


def _require_whole_sets(folder: str, names: Iterable[str]) -> None:
    sets = [match.group(1, 2) for match in map(_SHARD_OF.fullmatch, names) if match]
    for stem, total in sorted(set(sets)):
        present = sets.count((stem, total))
        if present < int(total):
            raise FileNotFoundError(
                f"{folder} has only {present} of the shards {stem}-*-of-{total}. "
                "Copy the rest, or pass a glob to read these alone."
            )
