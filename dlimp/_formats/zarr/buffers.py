"""Finds buffers, and opens the arrays of one that lies in a folder, a zip or a bucket."""

import asyncio
import collections
import contextlib
import functools
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dlimp._base import faults, storage
from dlimp._base.extras import require
from dlimp._formats.finding import in_natural_order, walk
from dlimp._formats.zarr import codecs
from dlimp._formats.zarr.chunks import Grid

zarr = require("zarr", extra="zarr")

ENDS = "meta/episode_ends"
IS_ZARR_2 = zarr.__version__.startswith("2.")
_DESCRIPTIONS = (".zarray", "zarr.json")
_CHUNK = re.compile(r"(data|meta)/.+/(c|(c\.)?\d+(\.\d+)*)|data/\d+(\.\d+)*")


def buffers_in(root: str) -> list[str]:
    if storage.is_file(root):
        return [root]
    found = []
    for folder, subfolders, names in walk(root):
        if {".zgroup", "zarr.json"} & set(names) or storage.is_folder(os.path.join(folder, ENDS)):
            found.append(folder)
            subfolders.clear()
        found += [
            os.path.join(folder, n)
            for n in names
            if n.lower().endswith(".zarr.zip") and n[0] != "."
        ]
    if not found:
        raise FileNotFoundError(f"{root} holds no Zarr folder and no .zarr.zip file.")
    return in_natural_order(found)


class Buffer:
    """Reads the arrays' descriptions itself, since opening one can already unpickle."""

    def __init__(self, path: str) -> None:
        self.path, is_remote = path, storage.is_remote(path)
        is_folder = storage.is_folder(path)
        with contextlib.ExitStack() as opened:
            if is_folder:
                files = [
                    Path(f, n).relative_to(path).as_posix() for f, _, ns in walk(path) for n in ns
                ]
                open_file: Any = lambda name: storage.open_binary(f"{path}/{name}")  # noqa: E731
                self._size: Any = lambda name: storage.size(f"{path}/{name}")
            elif zipfile.is_zipfile(zipped := storage.open_binary(path) if is_remote else path):
                archive = zipfile.ZipFile(zipped)
                # In a bucket it stays open, to serve the chunks.
                if not is_remote:
                    opened.enter_context(archive)
                files, open_file = archive.namelist(), archive.open
                self._size = lambda name: archive.getinfo(name).file_size
            else:
                storage.refuse_pointer(path)
                raise ValueError(f"{path} is not a whole zip file. Finish its download.")
            self._contents = _Files(set(files), open_file)
            # A zip may hold the buffer's folder, and not only what is in it.
            ends = [n for n in files if n.endswith(tuple(f"{ENDS}/{d}" for d in _DESCRIPTIONS))]
            if len(set(ends)) != 1:
                raise FileNotFoundError(
                    f"{path} is no replay buffer, or not all of one: it needs one array {ENDS}."
                )
            self._prefix = ends[0].rpartition(ENDS)[0]
            inside = {n.removeprefix(self._prefix) for n in files if n.startswith(self._prefix)}
            self.descriptions: dict[str, Any] = {}
            # An array may have a description in each version, and Zarr may choose either.
            self._all_descriptions: dict[str, list[Any]] = collections.defaultdict(list)
            for name, _, last in sorted(file.rpartition("/") for file in inside):
                if last in _DESCRIPTIONS and name.startswith(("data/", "meta/")):
                    self._describe(name, last)
        self._files = self._by_array(inside)
        if is_remote:
            self._store = _store_of(self._contents)
        else:
            self._store = path if is_folder else zarr.storage.ZipStore(path, mode="r")
        self.array = functools.cache(self._open)

    def grid(self, name: str) -> Grid:
        return Grid.of(self.descriptions[name], self._files[name])

    def empty_shards(self, name: str, grid: Grid) -> list[tuple[int, ...]]:
        """Zarr takes a shard of no bytes for one of fill values, though no writer makes one."""
        if "sharding_indexed" not in codecs.names_in(self.descriptions[name]):
            return []
        files = [f"{self._prefix}{name}/{file}" for file in grid.stored.values()]
        sizes = storage.each(self._size, files, self.path)
        return [place for place, size in zip(grid.stored, sizes, strict=True) if not size]

    def _describe(self, name: str, file: str) -> None:
        try:
            description = json.loads(self._contents[f"{self._prefix}{name}/{file}"])
        except ValueError as error:
            storage.refuse_pointer(f"{self.path}/{name}/{file}")
            raise ValueError(f"{self.path}: {name}/{file} is not valid JSON: {error}") from None
        self._all_descriptions[name].append(description)
        if "shape" in description:
            self.descriptions[name] = description

    def _by_array(self, files: set[str]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {name: [] for name in self.descriptions}
        for file in sorted(files):
            name = file
            while name and name not in found:
                name = name.rpartition("/")[0]
            if name:
                found[name].append(file[len(name) + 1 :])
            elif _CHUNK.fullmatch(file):
                raise FileNotFoundError(
                    f"{self.path} has {file}, but no .zarray or zarr.json for it. Finish its "
                    "download."
                )
        return found

    def _open(self, name: str) -> Any:
        description = self.descriptions[name]
        if objection := codecs.objection(self._all_descriptions[name]):
            raise ValueError(
                f"{name} in {self.path} is stored with {objection}. Leave it out with keys=."
            )
        if IS_ZARR_2 and "node_type" in description:
            raise ValueError(f"{self.path} is of Zarr version 3. Run: pip install 'zarr>=3'")
        # A clone without Git LFS has a pointer for every chunk, so one of them shows it.
        if (stored := self.grid(name).stored) and storage.is_folder(self.path):
            storage.refuse_pointer(f"{self.path}/{name}/{next(iter(stored.values()))}")
        codecs.register(description)
        try:
            return zarr.open_array(store=self._store, path=self._prefix + name, mode="r")
        except (KeyError, TypeError, ValueError) as error:
            if not faults.is_damage(error):
                raise
            raise ValueError(
                f"{name} in {self.path} cannot be opened: {error}. Install the package of any "
                "codec that this names, or leave it out with keys=."
            ) from None


class _Files(Mapping[str, bytes]):
    """Those of a buffer, by name."""

    def __init__(self, names: set[str], open_file: Callable[[str], Any]) -> None:
        self._names, self._open_file = names, open_file

    def __getitem__(self, name: str) -> bytes:
        return self.read(name, 0, -1)

    def read(self, name: str, start: int, size: int) -> bytes:
        if name not in self._names:
            raise KeyError(name)
        with self._open_file(name) as file:
            file.seek(start, os.SEEK_END if start < 0 else os.SEEK_SET)
            return file.read(size)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _store_of(files: _Files) -> Any:
    """For a bucket. Zarr's own stores for those would pass by the cache."""
    if IS_ZARR_2:
        return zarr.storage.KVStore(files)
    base: Any = zarr.storage.MemoryStore

    class Store(base):
        async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
            if key not in files:
                return None
            # It has a start and an end, or an offset, or the length of a suffix.
            start = getattr(byte_range, "start", getattr(byte_range, "offset", 0))
            start -= getattr(byte_range, "suffix", 0)
            size = byte_range.end - start if hasattr(byte_range, "end") else -1
            contents = await asyncio.to_thread(files.read, key, start, size)
            return prototype.buffer.from_bytes(contents)

    return Store(read_only=True)
