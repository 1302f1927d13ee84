"""`FrameTable.from_path`: a source's table, which is kept until one of its files changes."""

import contextlib
import os
import re
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from dlimp import _formats
from dlimp._base import buckets, downloads, storage, trees
from dlimp._base.arguments import require_choice
from dlimp._base.corrections import Corrections
from dlimp._base.keys import FRAME_INDEX, read_globs
from dlimp._base.names import DatasetName
from dlimp._base.notices import warn_once
from dlimp._base.sources import Options
from dlimp._base.trees import Tree
from dlimp._formats.changes import DatasetFiles
from dlimp._formats.finding import files_of, matching
from dlimp._formats.locating import located
from dlimp._formats.opening import StoredDataset, chosen, open_dataset
from dlimp._formats.records.spans import ReadOptions
from dlimp._formats.source import EpisodeError
from dlimp._media.images import ImageOptions
from dlimp._table.frame_table import FrameTable
from dlimp._table.store import Store
from dlimp._table.targets import stored_marks
from dlimp._write.options import image_options

FOLDER = "tables"
# The longest tick of a file system's clock, if its times have fractions of a second and if not.
_FINE_TICK, _COARSE_TICK = 0.02, 2


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """The arguments of `DLataset.from_path` that describe the source."""

    format: str | None = None
    episodes: Any = None
    keys: str | Iterable[str] | None = None
    on_error: str = "raise"
    resize: Any = None
    fit: str = "stretch"
    method: str = "lanczos3"
    image_format: str | None = None
    jpeg_quality: int = 95
    cache_dir: Any = None
    cache_bytes: float = downloads.DEFAULT_BYTES
    topics: Mapping[str, str] | None = None
    reference: str | None = None
    rate: float | None = None
    max_age: float | None = None
    name: str | None = None
    bgr: Any = None
    rotate: Any = None
    flip: Any = None
    last_action: str | None = None

    def listed(self) -> "SourceOptions":
        """With lists in the place of iterables, which may be used up."""
        given = {name: getattr(self, name) for name in ("episodes", "keys", "bgr")}
        lists: Any = {
            n: list(v)
            for n, v in given.items()
            if isinstance(v, Iterable) and not isinstance(v, str)
        }
        return replace(self, **lists)

    def reading(self) -> Options:
        timing = {name: getattr(self, name) for name in ("reference", "rate", "max_age")}
        corrections = Corrections.read(self.bgr, self.rotate, self.flip)
        topics = dict(self.topics or {})
        return Options(
            topics=topics, last_action=self.last_action, corrections=corrections, **timing
        )

    def locate(self, path: Any, split: Any) -> str:
        chosen = {name: getattr(self, name) for name in ("format", "episodes", "keys")}
        return located(path, split, options=self.reading(), **chosen)

    def open(self, path: str) -> StoredDataset:
        if self.cache_dir is not None and storage.is_bucket(path):
            downloads.keep([path], self.cache_dir, self.cache_bytes)
        return open_dataset(path, self.format, self.reading())

    def images(self, holds_records: bool) -> ImageOptions | None:
        """How they are prepared, if they are."""
        if self.resize is not None or self.image_format is not None:
            format = "jpeg" if self.image_format is None else self.image_format
            require_choice("method", self.method, ("lanczos3", "bilinear"))
            images = image_options(format, self.jpeg_quality, self.resize, self.fit)
            return replace(images, method=self.method)
        if holds_records and any(self.reading().corrections.globs().values()):
            # References into records name their bytes, so corrected images need files of their own.
            return image_options("png", self.jpeg_quality, None, self.fit)
        if (self.jpeg_quality, self.fit, self.method) != (95, "stretch", "lanczos3"):
            warn_once("method, fit and jpeg_quality do nothing without resize=.")
        return None


def cached_table(path: Any, split: Any, given: Mapping[str, Any]) -> FrameTable:
    known = [one.name for one in fields(SourceOptions)]
    if unknown := sorted(given.keys() - {*known}):
        raise TypeError(
            f"FrameTable.from_path has no {unknown[0]}=. A table is in stored order, and its "
            f"Loader takes seed=, shuffle= and shard=. The options are {known}."
        )
    options = SourceOptions(**given).listed()
    path = options.locate(path, split)
    images, keys = options.images(False), options.keys and read_globs(options.keys)
    settings = [path, storage.resolved(path), split, asdict(options.reading()), keys]
    settings += [options.format, options.episodes, options.on_error, options.name]
    key = storage.digest_of(ascii([settings, images and images.to_json()]))
    name = re.sub(r"\W+", "_", os.path.basename(path), flags=re.ASCII)[:64]
    folder = os.path.join(storage.cache_folder(options.cache_dir), FOLDER, f"{name}-{key}")
    stamps = _stamps(path, options.cache_dir)
    stamp = storage.digest_of([stamps, _readers()])

    def kept() -> FrameTable | None:
        # Its prepared images may have been cleared, or it may be damaged.
        with contextlib.suppress(OSError, ValueError):
            if Store(Path(folder, storage.TABLE_FILE)).description.get("stamp") == stamp:
                table = opened()
                if skipped := table._store.description.get("skipped"):
                    warn_once(f"The table of {path} leaves out {skipped} damaged episode(s).")
                return table
        return None

    def opened() -> FrameTable:
        return FrameTable.open(folder, cache_dir=options.cache_dir, cache_bytes=options.cache_bytes)

    if stamps and (table := kept()):
        return table
    from dlimp._table.build import build

    stored = options.open(path)
    os.makedirs(folder, exist_ok=True)
    # Of the ranks that start at once, one builds.
    with storage.lock(os.path.join(folder, ".lock")):
        if stamps and (table := kept()):
            return table
        # After one tick, any further change gives another stamp.
        young = [one for one in stamps.values() if not storage.is_settled(one)]
        time.sleep(max([0, *(_FINE_TICK if one[-1] % 10**9 else _COARSE_TICK for one in young)]))
        about: dict[str, Any] = {"stamp": stamp, "source": path}
        read = _of_records if stored.stated_splits else _of_source
        return build(read(stored, split or stored.default_split, options, about), folder)


def _stamps(path: str, cache_dir: Any) -> dict[str, Any]:
    """Of every file under `path`, so that no format need be loaded to tell which of them count."""
    buckets.forget()
    cache = os.path.join(storage.cache_folder(cache_dir), "")
    own = tuple(f"{cache}{name}/" for name in (FOLDER, "prepared", "index", "downloads"))
    own += tuple(f"{storage.cache_folder()}/{name}/" for name in ("fingerprints", "packets"))
    with contextlib.suppress(OSError, ImportError):
        files = (file for file in files_of(matching(path)) if not file.startswith(own))
        return {file: storage.stamp(file) for file in files if storage.exists(file)}
    return {}


def _readers() -> list[int]:
    """Another release of dlimp may read the same files otherwise."""
    root = Path(_formats.__file__).parents[1]
    modules = (m for n in ("_formats", "_media", "_prepared") for m in (root / n).rglob("*.py"))
    return sorted(module.stat().st_size for module in modules)


def _of_records(stored: StoredDataset, split: Any, options: SourceOptions, about: Any) -> Any:
    from dlimp import DLataset

    given = {one.name: getattr(options, one.name) for one in fields(options)}
    handles: Any = stored.source(split).handles
    # Compressed records have no ranges to refer to.
    is_lazy = bool(handles.is_plain or options.images(True))
    episodes = DLataset.from_path(stored.path, split, False, seed=0, lazy=is_lazy, **given)
    contents = episodes._table_contents(None)
    return replace(contents, about={**contents.about, **about})


def _of_source(stored: StoredDataset, split: Any, options: SourceOptions, about: Any) -> Any:
    """What `DLataset.from_path(shuffle=False, lazy=True)` gives."""
    from dlimp._prepared.exchange import Exchange
    from dlimp._table.build import Contents

    how = ReadOptions(on_error=options.on_error, episodes=options.episodes)
    source, indices = chosen(stored, split, options.keys, how)
    known = {key: one.encoding for key, one in source.schema.fields.items()}
    shards: Any = {source.id: source}
    prepared = None
    if images := options.images(False):
        strings = [key for key, one in source.schema.fields.items() if one.dtype == "string"]
        prepared = Exchange(source, indices, strings, images, options.cache_dir, how.skips)
        indices = sorted({*indices} - {*prepared.skipped})
        shards, known = prepared.shards, known | prepared.encodings
    about |= stored_marks([DatasetFiles(source.root, source.format, source.files)], shards)
    about |= {"fps": source.about.fps, "skipped": len(source) - len(indices)}
    about |= {"names": dict(source.schema.names), "robot_type": source.about.robot_type}
    # The recorder's own numbers say nothing about the rate, however far apart they are.
    about["stride"] = 2**31

    def episodes() -> Iterator[Tree]:
        for index in indices:
            try:
                episode = source.read(index, lazy=True)
            except EpisodeError as error:
                if not how.skips:
                    raise ValueError(f"{error} Restore it, or pass on_error='skip'.") from None
                about["skipped"] += 1
                count = f"Skipped {about['skipped']} of {len(source)} episodes."
                warnings.warn(f"dlimp: {error} {count}", stacklevel=1)
                continue
            length, values = episode.length, {}
            for column in episode.columns:
                rows = column.rows.astype(column.rows.dtype.newbyteorder("="), copy=False)
                rows = np.broadcast_to(rows, (length, *rows.shape[1:]))
                if prepared and column.key in prepared.encodings:
                    rows = prepared.rows(index, column.key, rows)
                values[column.path] = rows
            yield trees.nest(values.items()) | {
                "_len": np.full(length, length, np.int32),
                "_traj_index": np.full(length, index, np.int64),
                FRAME_INDEX: _frame_index(episode.steps, length),
            }

    name = DatasetName.of(stored.path, options.name)
    return Contents(episodes(), len(indices), known, shards, name, about)


def _frame_index(steps: np.ndarray | None, length: int) -> np.ndarray:
    """The recorder's numbers counted from 0, if they rise unevenly."""
    if steps is not None and length > 2:
        strides = np.diff(steps)
        if strides.min() > 0 and np.ptp(strides) and strides.sum() < 2**31:
            return (steps - steps[0]).astype(np.int32)
    return np.arange(length, dtype=np.int32)
