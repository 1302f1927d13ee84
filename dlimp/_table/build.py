"""Writes episodes of NumPy values as a frame table."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from dlimp._base import references, storage, trees
from dlimp._base.extras import require_unix
from dlimp._base.names import DatasetName
from dlimp._base.schema import Encoding, Leaf
from dlimp._base.storage import TABLE_FILE
from dlimp._base.trees import Tree
from dlimp._formats.fetching import Shards
from dlimp._table import sharing, store
from dlimp._table.columns import STARTS, STRINGS, Column
from dlimp._table.frame_table import FrameTable
from dlimp._table.targets import stored_targets

_COMPARED_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class Contents:
    episodes: Iterable[Tree]
    count: int | None
    # These two are looked at only as the episodes come, which may add to them.
    encodings: Mapping[str, Encoding | None]
    shards: Shards
    name: DatasetName | None
    # More for the description, such as `fps` and `read_from`.
    about: Mapping[str, Any]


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
        columns, sections = _written(contents, scratch)
        shards, shared = (
            sharing.upload_needs(contents.shards, url) if url else (contents.shards, {})
        )
        description = {
            "columns": [column.to_json() for column in columns],
            **stored_targets(shards),
            **shared,
            **({"name": [contents.name.text, contents.name.folder]} if contents.name else {}),
            **{key: value for key, value in contents.about.items() if value},
        }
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


def _written(contents: Contents, scratch: Any) -> tuple[list[Column], dict[str, store.Section]]:
    starts, columns, with_references = array("q", [0]), list[Column](), set()
    sections = {name: store.Section(scratch) for name in (STARTS, STRINGS)}
    progress = tqdm(contents.episodes, "Building", contents.count, unit="episode", delay=2)
    for number, episode in enumerate(progress):
        # `_seed` is drawn for each visit.
        paths = sorted((p for p, _ in trees.leaves(episode) if p != ("_seed",)), key=trees.join)
        values, places = dict(trees.leaves(episode)), dict[bytes, tuple[int, int]]()
        if (length := len(values[paths[0]]) if paths else 0) and not columns:
            leaves = (values[path] for path in paths)
            columns = [Column(str(n), paths[n], v.dtype, v.shape[1:]) for n, v in enumerate(leaves)]
            sections |= {column.section: store.Section(scratch) for column in columns}
        if length and (odd := {*paths} ^ {column.path for column in columns}):
            raise ValueError(
                f"Only one of episode {number} and the first has key {trees.join(min(odd))!r}. In "
                "a table all have the same keys."
            )
        for column in columns if length else ():
            value = values[column.path]
            _require_fitting(column, value, length, number)
            if column.holds_strings:
                strings = value.ravel().tolist()
                if _has_references(strings, contents.shards, column):
                    with_references.add(column.section)
                value = _stored_strings(strings, places, sections[STRINGS])
            sections[column.section].write(value.tobytes())
        starts.append(starts[-1] + length)
    if not starts[-1]:
        raise ValueError("The table would have no frames. Check the split, and any filter or map.")
    sections[STARTS].write(starts.tobytes())
    return [
        dataclasses.replace(
            column,
            encoding=contents.encodings.get(trees.join(column.path))
            if column.holds_strings
            else None,
            has_references=column.section in with_references,
        )
        for column in columns
    ], sections


def _has_references(strings: list[bytes], shards: Shards, column: Column) -> bool:
    ids = {found.target for found in map(references.parse, strings) if found}
    if not ids <= shards.keys():
        raise ValueError(
            f"Key {trees.join(column.path)!r} holds references that no lazy loader of this "
            "pipeline made. If they are stored text, load with lazy=True."
        )
    return bool(ids)


def _require_fitting(column: Column, value: np.ndarray, length: int, number: int) -> None:
    if Leaf.of(value) != (needed := Leaf((length, *column.shape), column.dtype)):
        raise ValueError(
            f"In episode {number}, key {trees.join(column.path)!r} is {Leaf.of(value)} where "
            f"{needed} is needed. In a table each key has one dtype, one shape per step, and the "
            "episode's length. Pad, repeat or cast it, or drop it with select_keys."
        )


def _stored_strings(
    strings: list[bytes], places: dict[bytes, tuple[int, int]], section: store.Section
) -> np.ndarray:
    """`places` holds those that the episode has stored already, such as its instruction."""
    for string in strings:
        if string not in places:
            places[string] = (section.size, len(string))
            section.write(string)
    return np.array([places[string] for string in strings], np.int64)
