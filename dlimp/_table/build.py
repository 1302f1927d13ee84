"""Writes episodes of NumPy values as a frame table."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
import weakref
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from dlimp._base import storage, trees
from dlimp._base.extras import require_unix
from dlimp._base.names import DatasetName
from dlimp._base.schema import Encoding
from dlimp._base.storage import TABLE_FILE
from dlimp._base.trees import Tree
from dlimp._formats.fetching import Shards
from dlimp._table import sharing, store
from dlimp._table.frame_table import FrameTable
from dlimp._table.packing import Packing
from dlimp._table.targets import stored_targets

_COMPARED_BYTES = 2**20


class Leaves(dict[trees.Path, Any]):
    """An episode by the paths of its values, which spares nesting them."""


@dataclasses.dataclass(frozen=True)
class Contents:
    episodes: Iterable[Tree | Leaves]
    count: int | None
    # These two are looked at only as the episodes come, which may add to them.
    encodings: Mapping[str, Encoding | None]
    shards: Shards
    name: DatasetName | None
    # More for the description, such as `fps` and `read_from`.
    about: Mapping[str, Any]
    # The keys whose values are wide and few, and so are stored once each.
    pooled: Collection[str] = ()


def build(contents: Contents, path: Any = None) -> FrameTable:
    """Without a path, the table is a temporary file."""
    require_unix("A frame table")
    if path is not None and storage.is_remote(url := storage.as_path(path)):
        # Better refused now than after the whole dataset has been read.
        storage.exists(url)
        with tempfile.TemporaryDirectory(prefix="dlimp-table-") as scratch:
            built = _build_in(Path(scratch), contents, url)
            storage.copy(str(built._store.path), f"{url}/{TABLE_FILE}")
        return FrameTable.open(url)
    if path is not None:
        return _build_in(Path(storage.as_path(path)), contents)
    folder = Path(tempfile.mkdtemp(prefix="dlimp-table-"))
    try:
        table = _build_in(folder, contents)
    except BaseException:
        _remove(folder, os.getpid())
        raise
    weakref.finalize(table, _remove, folder, os.getpid())
    return table


def _remove(folder: Path, owner: int) -> None:
    # A forked worker has a copy of the table, and must leave its file alone.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _build_in(folder: Path, contents: Contents, url: str | None = None) -> FrameTable:
    """`url` is the folder that it will be copied to."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        # It has no name, so that not even a kill leaves it behind.
        scratch = stack.enter_context(tempfile.TemporaryFile(dir=folder))
        sections, description = _packed(contents, scratch)
        shards, shared = (
            sharing.upload_needs(contents.shards, url) if url else (contents.shards, {})
        )
        description |= stored_targets(shards) | shared
        with storage.lock(str(folder / f".{TABLE_FILE}.lock")):
            storage.remove_partials(str(folder))
            with storage.replacing(str(folder / TABLE_FILE)) as draft:
                with open(draft, "wb") as file:
                    store.write(file, sections, description)
                    storage.sync(file)
                # Ranks that build the same table must not replace the file that others are reading.
                if _is_same(Path(draft), folder / TABLE_FILE):
                    os.remove(draft)
            stack.close()
            return FrameTable.open(folder)


def _is_same(draft: Path, existing: Path) -> bool:
    """Not filecmp, which remembers its answer for files of the same size and time."""
    if not existing.exists():
        return False
    with draft.open("rb") as new, existing.open("rb") as old:
        while block := new.read(_COMPARED_BYTES):
            if block != old.read(_COMPARED_BYTES):
                return False
        return not old.read(1)


def _packed(contents: Contents, scratch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The sections and the description, but for what the table refers to."""
    packing = Packing(scratch, contents.shards, contents.pooled)
    for episode in tqdm(contents.episodes, "Building", contents.count, unit="episode", delay=2):
        # `_seed` is drawn for each visit.
        leaves = episode.items() if isinstance(episode, Leaves) else trees.leaves(episode)
        packing.add({path: value for path, value in leaves if path != ("_seed",)})
    sections, description = packing.finished(contents.encodings)
    about = {**contents.about, "stride": packing.stride}
    if about.get("fps") and packing.stride > (given := contents.about.get("stride") or 1):
        # Keeping every n-th step divides the rate.
        about["fps"] *= given / packing.stride
    name = {"name": [contents.name.text, contents.name.folder]} if contents.name else {}
    return sections, description | name | {key: value for key, value in about.items() if value}
