"""`FrameTable.from_path`: a source's table, which is kept until one of its files changes."""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from dlimp._base import buckets, downloads, storage
from dlimp._base.arguments import require_choice
from dlimp._base.corrections import Corrections
from dlimp._base.keys import read_globs
from dlimp._base.names import DatasetName
from dlimp._base.notices import warn_once
from dlimp._base.sources import Options
from dlimp._formats.changes import DatasetFiles
from dlimp._formats.finding import matching, stamps_under
from dlimp._formats.locating import located
from dlimp._formats.opening import StoredDataset, chosen, open_dataset
from dlimp._formats.records.spans import ReadOptions
from dlimp._formats.source import readers_version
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
    runner: Any = None
    pipeline_options: Any = None

    @property
    def beam(self) -> tuple[Any, Any] | None:
        if self.runner is None and self.pipeline_options:
            raise ValueError("pipeline_options are for Beam. Pass a runner too.")
        return None if self.runner is None else (self.runner, self.pipeline_options)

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
    stamp = storage.digest_of([stamps, readers_version()])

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

    # After one tick, any further change gives another stamp.
    young = [one for one in stamps.values() if not storage.is_settled(one)]
    time.sleep(max([0, *(_FINE_TICK if one[-1] % 10**9 else _COARSE_TICK for one in young)]))
    stored, about = options.open(path), dict[str, Any](stamp=stamp, source=path)
    os.makedirs(folder, exist_ok=True)
    lock, split = os.path.join(folder, ".lock"), split or stored.default_split
    about["is_part"] = options.episodes is not None or bool(re.search(r"[+\[]", str(split)))
    if stored.stated_splits:
        contents, turn = _of_records(stored, split, options, about), storage.lock(lock)
    else:
        contents, reading = _of_source(stored, split, options, about, folder)
        turn = reading.led(lock)
    # Of the ranks that start at once, one writes the table.
    with turn:
        return (stamps and kept()) or build(contents, folder)


def _stamps(path: str, cache_dir: Any) -> dict[str, Any]:
    """Of every file under `path`, so that no format need be loaded to tell which of them count."""
    buckets.forget()
    cache = os.path.join(storage.cache_folder(cache_dir), "")
    own = tuple(f"{cache}{name}/" for name in (FOLDER, "prepared", "index", "downloads"))
    own += tuple(f"{storage.cache_folder()}/{n}/" for n in ("fingerprints", "packets", "weights"))
    with contextlib.suppress(OSError, ImportError):
        found = (item for one in matching(path) for item in stamps_under(one).items())
        return {file: stamp for file, stamp in found if not file.startswith(own)}
    return {}


def _of_records(stored: StoredDataset, split: Any, options: SourceOptions, about: Any) -> Any:
    from dlimp import DLataset

    given = {one.name: getattr(options, one.name) for one in fields(options)}
    handles: Any = stored.source(split).handles
    # Compressed records have no ranges to refer to.
    is_lazy = bool(handles.is_plain or options.images(True))
    episodes = DLataset.from_path(stored.path, split, False, seed=0, lazy=is_lazy, **given)
    contents = episodes._table_contents(None)
    return replace(contents, about={**contents.about, **about})


def _of_source(
    stored: StoredDataset, split: Any, options: SourceOptions, about: Any, folder: str
) -> Any:
    """What `DLataset.from_path(shuffle=False, lazy=True)` gives, and its `Reading`."""
    from dlimp._prepared.exchange import Exchange
    from dlimp._table.build import Contents
    from dlimp._table.reading import Reading

    how = ReadOptions(on_error=options.on_error, episodes=options.episodes)
    source, indices = chosen(stored, split, options.keys, how)
    known = {key: one.encoding for key, one in source.schema.fields.items()}
    shards: Any = {source.id: source}
    prepared = None
    if images := options.images(False):
        strings = [key for key, one in source.schema.fields.items() if one.dtype == "string"]
        prepared = Exchange(
            source, indices, strings, images, options.cache_dir, how.skips, options.beam
        )
        indices = sorted({*indices} - {*prepared.skipped})
        shards, known = prepared.shards, known | prepared.encodings
    about |= stored_marks([DatasetFiles(source.root, source.format, source.files)], shards)
    about |= {"fps": source.about.fps, "skipped": len(source) - len(indices)}
    about |= {"names": dict(source.schema.names), "robot_type": source.about.robot_type}
    # The recorder's own numbers say nothing about the rate, however far apart they are.
    about["stride"] = 2**31

    reading = Reading(source, indices, prepared, folder, about["stamp"])

    def episodes() -> Iterator[Any]:
        yield from reading.episodes(how.skips)
        about["skipped"] += reading.skipped
        about["parts"] = reading.to_json()

    name = DatasetName.of(stored.path, options.name)
    return Contents(episodes(), len(indices), known, shards, name, about), reading
