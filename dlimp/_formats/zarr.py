"""Zarr replay buffers: `data/` has all episodes end to end, and `meta/episode_ends` their ends."""

import asyncio
import contextlib
import functools
import json
import math
import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from dlimp._base import storage
from dlimp._base.extras import require
from dlimp._base.keys import METADATA, Key, joined
from dlimp._base.notices import warn_once
from dlimp._base.sources import ORIGIN, Deferred, Handle, Options, Splits, Values
from dlimp._formats import arrays
from dlimp._formats.finding import in_natural_order, stop_or_warn, walk
from dlimp._media import images

zarr = require("zarr", extra="zarr")

_ENDS = "meta/episode_ends"
_DESCRIPTIONS = (".zarray", "zarr.json")
# Codecs that only turn bytes into numbers or text. Others, such as `pickle`, can run code.
_SAFE_CODEC = re.compile(
    r"(numcodecs\.)?(blosc|bytes|bz2|crc32c?|delta|gzip|lz4|lzma|shuffle|transpose|vlen-utf8|zlib"
    r"|zstd|sharding_indexed)|imagecodecs_(avif|blosc2?|jpeg(2k|ls|xl)?|lz4|png|qoi|webp|zlib|zstd)"
)


def find(root: str, options: Options) -> Splits:
    _buffer.cache_clear()
    handles = []
    for path in _buffers_in(root):
        buffer = _buffer(path)
        wanted = [n for n in buffer.descriptions if n == _ENDS or options.wants(_key(n))]
        lost = {name: buffer.lost_rows(name, options) for name in wanted}
        ends = np.asarray(buffer.array(_ENDS)[:]).astype(np.int64).tolist()
        for number, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)):
            if stop <= start:
                raise ValueError(f"{path}: {_ENDS} must go up, but has {stop} after {start}.")
            lacking = [n for n in lost if any(r.start < stop and start < r.stop for r in lost[n])]
            details = (number, start, stop, ends[-1], lacking)
            handles.append(Handle(path, f"episode {number}", details, root))
    return {"train": handles}


def read(handle: Handle, opened: ExitStack) -> Values:
    buffer, (number, start, stop, total, lacking) = _buffer(handle.path), handle.details
    count = buffer.descriptions[_ENDS]["shape"][0]
    for name, description in buffer.descriptions.items():
        key, length = _key(name), (description["shape"] or [None])[0]
        if name == _ENDS:
            continue
        if reason := buffer.refusal(name):
            yield key, Deferred.refusing(reason)
        elif name in lacking:
            yield key, Deferred.refusing(f"A chunk of {name} is missing. Finish its download.")
        elif key[0] == METADATA:
            # Some have a row for each episode, and others describe the whole buffer.
            rows = number if length == count else ...
            yield key, Deferred(functools.partial(buffer.array(name).__getitem__, rows))
        elif length != total:
            yield (
                key,
                Deferred.refusing(
                    f"Key {joined(key)!r} has {length} rows, but the episodes end at row {total}. "
                    "Leave it out, with --drop or keys=."
                ),
            )
        else:
            yield key, _steps(key, buffer.array(name), range(start, stop))
    yield ORIGIN, handle.origin


def _steps(key: Key, array: Any, rows: range) -> Any:
    def as_pixels(frame: np.ndarray) -> np.ndarray:
        pixels = frame.astype(np.uint8)
        if (pixels != frame).any():
            raise ValueError(f"Key {joined(key)!r} begins as pixels of 0 to 255, but has others.")
        return pixels

    if array.dtype.kind == "f" and images.colour_axis(array, joined(key)) == -1 and array.ndim == 4:
        # PushT keeps whole levels as floats. The buffer's first frame decides for all episodes.
        first = array[0]
        if first.max() > 1 and (first == np.rint(first).clip(0, 255)).all():
            return arrays.frames_in(array, rows, as_pixels)
    return arrays.deferred(key, array, rows)


def _key(name: str) -> Key:
    group, *rest = name.split("/")
    return tuple(rest) if group == "data" else (METADATA, *rest)


def _buffers_in(root: str) -> list[str]:
    if storage.is_file(root):
        return [root]
    found = []
    for folder, subfolders, names in walk(root):
        if {".zgroup", "zarr.json"} & set(names) or storage.is_folder(os.path.join(folder, _ENDS)):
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


class _Buffer:
    """Reads the arrays' descriptions itself, since opening one can already unpickle."""

    def __init__(self, path: str) -> None:
        self.path, is_remote = path, storage.is_remote(path)
        with contextlib.ExitStack() as opened:
            if storage.is_folder(path):
                files = [
                    Path(f, n).relative_to(path).as_posix() for f, _, ns in walk(path) for n in ns
                ]
                open_file: Any = lambda name: storage.open_binary(f"{path}/{name}")  # noqa: E731
            elif zipfile.is_zipfile(zipped := storage.open_binary(path) if is_remote else path):
                archive = zipfile.ZipFile(zipped)
                # In a bucket it stays open, to serve the chunks.
                if not is_remote:
                    opened.enter_context(archive)
                files, open_file = archive.namelist(), archive.open
            else:
                raise ValueError(f"{path} is not a whole zip file. Finish its download.")
            contents = _Files(set(files), open_file)
            # A zip may hold the buffer's folder, and not only what is in it.
            ends = [n for n in files if n.endswith(tuple(f"{_ENDS}/{d}" for d in _DESCRIPTIONS))]
            if len(set(ends)) != 1:
                raise FileNotFoundError(
                    f"{path} is no replay buffer, or not all of one: it needs one array {_ENDS}."
                )
            self._prefix = ends[0].rpartition(_ENDS)[0]
            self._files = {
                n.removeprefix(self._prefix) for n in files if n.startswith(self._prefix)
            }
            self.descriptions: dict[str, Any] = {}
            for name, _, last in sorted(file.rpartition("/") for file in self._files):
                if last in _DESCRIPTIONS and name.startswith(("data/", "meta/")):
                    try:
                        description = json.loads(contents[f"{self._prefix}{name}/{last}"])
                    except ValueError as error:
                        raise ValueError(
                            f"{path}: {name}/{last} is not valid JSON: {error}"
                        ) from None
                    if "shape" in description:
                        self.descriptions[name] = description
        if lost := [file for file in self._files if self._is_orphan(file)]:
            raise FileNotFoundError(
                f"{path} has {min(lost)}, but no .zarray for it. Finish its download."
            )
        if is_remote:
            self._store = _store_of(contents)
        else:
            self._store = path if os.path.isdir(path) else zarr.storage.ZipStore(path, mode="r")
        self.array = functools.cache(self._open)

    def refusal(self, name: str) -> str | None:
        """Why the array must not be opened."""
        unsafe = [c for c in _codecs(self.descriptions[name]) if not _SAFE_CODEC.fullmatch(c)]
        if not unsafe:
            return None
        return (
            f"{name} in {self.path} is stored with the codec {unsafe[0]!r}, which could run code. "
            "Leave it out, with --drop or keys=."
        )

    def lost_rows(self, name: str, options: Options) -> list[range]:
        """Zarr gives zeros for a chunk that is not there. Unless deferred, that is reported now."""
        description = self.descriptions[name]
        grid = description.get("chunk_grid", {}).get("configuration", {})
        chunks = description.get("chunks") or grid.get("chunk_shape", [])
        counts = [-(-side // n) for side, n in zip(description["shape"], chunks, strict=False)]
        pattern = re.compile(rf"{re.escape(name)}/(?:c[./]?)?(\d*)[\d./]*")
        found = Counter(int(m[1] or 0) for m in map(pattern.fullmatch, self._files) if m)
        if (absent := math.prod(counts) - found.total()) <= 0:
            return []
        problem = f"{name} in {self.path} lacks {absent} of its {math.prod(counts)} chunks."
        # Zarr 3 leaves out chunks that hold only the fill value, and always notes one of these.
        if "dimension_separator" in description or "node_type" in description:
            warn_once(f"{problem} They read as zeros, which is wrong if they were lost.")
        elif options.defers_missing and name.startswith("data/") and counts:
            short = [n for n in range(counts[0]) if found[n] < math.prod(counts[1:])]
            return [range(n * chunks[0], (n + 1) * chunks[0]) for n in short]
        else:
            skips = options.skip_missing and name != _ENDS
            stop_or_warn(f"{problem} Finish its download.", "read them as zeros", skip=skips)
        return []

    def _is_orphan(self, file: str) -> bool:
        folder, _, last = file.rpartition("/")
        is_chunk = file.startswith("data/") and re.fullmatch(r"\d+(\.\d+)*", last)
        return bool(is_chunk) and not any(
            f"{folder}/".startswith(f"{n}/") for n in self.descriptions
        )

    def _open(self, name: str) -> Any:
        if reason := self.refusal(name):
            raise ValueError(reason)
        if any(codec.startswith("imagecodecs") for codec in _codecs(self.descriptions[name])):
            require("imagecodecs.numcodecs", extra="zarr").register_codecs(verbose=False)
        return zarr.open_array(store=self._store, path=self._prefix + name, mode="r")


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
    """For a bucket. Zarr's own store for fsspec would pass by the cache."""
    if zarr.__version__.startswith("2."):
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


def _codecs(node: Any, is_codec: bool = False) -> Iterator[str]:
    """The names of all in an array's description, in either version of Zarr."""
    if isinstance(node, list):
        for item in node:
            yield from _codecs(item, is_codec)
    elif isinstance(node, dict):
        if is_codec:
            yield str(node.get("id") or node.get("name"))
        for name in ("compressor", "filters", "codecs", "index_codecs", "configuration"):
            yield from _codecs(node.get(name), name != "configuration")


_buffer = functools.lru_cache(maxsize=16)(_Buffer)
