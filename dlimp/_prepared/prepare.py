"""Brings a cache up to date with a source, on the writers' workers."""

import collections
import contextlib
import functools
import hashlib
import itertools
import json
import os
import pickle
import shutil
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from dlimp._base import notices, storage
from dlimp._base.episodes import Column
from dlimp._base.keys import Key, joined
from dlimp._base.sources import Frames, Handle, Options
from dlimp._base.wording import in_bytes
from dlimp._formats.finding import files_of
from dlimp._formats.source import EpisodeError, Source, assemble, blaming, corrected, loaded
from dlimp._media import images
from dlimp._media.headers import JPEG
from dlimp._media.images import ImageOptions
from dlimp._prepared.cache import SHARED, Cache, Entry, Take
from dlimp._write import local, ranks, worker
from dlimp._write.tasks import Task

# How many episodes the size of the rest is judged by.
_SAMPLED = 8
# Goes up when a reader comes to give other pixels, so that each episode is looked at again.
_READING = 2
Takes = dict[str, Take | None]


@dataclass(frozen=True)
class Preparer:
    """A worker's job. It writes the images itself, since an episode's may not fit in memory."""

    format: str
    options: Options
    # The keys that hold strings, and so may be cameras.
    keys: Sequence[str]
    images: ImageOptions
    cache: Cache

    def __call__(self, episode: tuple[int, Handle]) -> tuple[Takes | EpisodeError, list[str]]:
        """Its takes or its fault, and any notices."""
        with notices.collecting() as said:
            try:
                with blaming(*episode):
                    return self._each_camera(episode[1], self._take), said
            except EpisodeError as error:
                return error, said
            except _CacheError as error:
                raise error.args[0] from None

    def packed(self, result: tuple[Takes | EpisodeError, list[str]]) -> bytes | None:
        return None if isinstance(result[0], EpisodeError) else json.dumps(result).encode()

    def unpacked(self, contents: bytes) -> tuple[Takes, list[str]]:
        stored, said = json.loads(contents)
        takes = {key: take and Take(*take) for key, take in stored.items()}
        if not all(map(self.cache.holds, filter(None, takes.values()))):
            raise ValueError("Its images are gone.")
        return takes, said

    def estimate(self, episode: tuple[int, Handle]) -> dict[str, int | None]:
        """The bytes that each camera will take, from its first image."""

        def size(key: str, frames: Frames, positions: Sequence[int]) -> int:
            encoded = (string for string, _ in self._encoded(key, frames.read(positions)))
            return len(next(filter(None, encoded), b"")) * len(positions)

        with blaming(*episode):
            return self._each_camera(episode[1], size)

    def _each_camera(self, handle: Handle, fn: Any) -> dict[str, Any]:
        results = []

        def load(key: Key, value: Any) -> Any:
            if not isinstance(value, Frames):
                return loaded(value)
            value, _ = corrected(key, value, self.options.corrections)
            # Now, while its file is open. The rows tell which key it ends up under.
            positions = value.positions()
            results.append(fn(joined(key), value, positions))
            return np.full(len(positions), len(results) - 1)

        found: dict[str, Any] = dict.fromkeys(self.keys)
        for column in assemble(self.format, handle, self.options, load, self.keys).columns:
            if column.key not in found or column.is_ragged:
                continue
            if column.rows.dtype.kind == "i":
                found[column.key] = results[column.rows.item(0)]
            elif (frames := _frames_in(column)) is not None:
                frames, _ = corrected(column.path, frames, self.options.corrections)
                found[column.key] = fn(column.key, frames, frames.positions())
        return found

    def _take(self, key: str, frames: Frames, positions: Sequence[int]) -> Take:
        name = _content_key(key, frames, positions)
        encoded = _blamed_on_source(self._encoded(key, frames.read(positions)))
        try:
            return self.cache.find(name) or self.cache.write(name, encoded)
        except OSError as error:
            raise _CacheError(error) from None

    def _encoded(self, key: str, frames: Iterator[Any]) -> Iterator[tuple[bytes, Any]]:
        latest = collections.deque[Any](maxlen=1)

        def noted(frame: Any) -> Any:
            latest.append(frame)
            return frame

        for string, pixels in images.encoded(map(noted, frames), key, self.images, recodes=True):
            # A JPEG that has its size already stays as it is.
            is_lossy = string is not latest[0] and string.startswith(JPEG)
            yield string, pixels and [pixels[0], *pixels[1], *[self.images.jpeg_quality] * is_lossy]


class _CacheError(BaseException):
    """A fault such as a full disk, for which no episode may be blamed or skipped."""


def _blamed_on_source(encoded: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from encoded
    except OSError as error:
        raise ValueError(str(error)) from error


def _frames_in(column: Column) -> Frames | None:
    rows = column.rows.reshape(-1) if column.rows.dtype == object else column.rows
    if not images.holds_images(Column(column.path, rows, column.is_constant)):
        return None
    return Frames(lambda: range(len(rows)), lambda positions: (rows[n] for n in positions))


def _content_key(key: str, frames: Frames, positions: Sequence[int]) -> str:
    """The same wherever the frames lie, since appending an episode rewrites shared files."""
    checksums = frames.checksums(positions)
    digest = hashlib.sha256(ascii([key, checksums]).encode())
    # Of video, one frame shows any change to how its packets are decoded.
    for frame in frames.read(positions[:1] if checksums else positions):
        if isinstance(frame, bytes):
            digest.update(b"%d " % len(frame) + frame)
        else:
            digest.update(f"{frame.dtype.str} {frame.shape}".encode())
            digest.update(np.ascontiguousarray(frame).data)
    return digest.hexdigest()[:32]


def prepare(
    source: Source,
    indices: Sequence[int],
    keys: Sequence[str],
    options: ImageOptions,
    cache_dir: Any,
    skips: bool,
    beam: Any,
) -> tuple[Cache, dict[int, Takes]]:
    """The takes of each of these episodes, apart from those that were skipped.

    `beam` is None, or a runner and its options.
    """
    corrections = filter(None, [source.options.corrections.to_json()])
    settings = [source.format, source.options.alignment(), *corrections]
    cache = Cache.of(source.root, settings, options, cache_dir)
    preparer = Preparer(source.format, source.options, keys, options, cache)
    handles = {index: source.locate(index) for index in indices}
    names = {n: f"{os.path.relpath(h.path, source.root)} {h.part}" for n, h in handles.items()}
    stamps = _stamps(handles, source.holds_records)

    def known(entries: dict[str, Entry]) -> dict[int, Takes]:
        current = {
            n: e.takes for n in handles if (e := entries.get(names[n])) and e[0] == stamps[n]
        }
        return {
            index: {key: takes[key] for key in keys}
            for index, takes in current.items()
            if stamps[index]
            and all(key in takes and (not (t := takes[key]) or cache.holds(t)) for key in keys)
        }

    found = known(cache.read_catalog()[1])
    if len(found) == len(handles):
        return cache, found
    shared = ranks.Shared(preparer, os.path.join(cache.folder, SHARED))

    def items() -> list[ranks.Item]:
        own = (n for n in handles if n not in found)
        return [
            (stamps[n] and storage.digest_of([names[n], stamps[n], keys]), (n, handles[n]))
            for n in own
        ]

    # Each process would import TensorFlow to parse records.
    with shared.led(cache.lock, items, in_processes=not source.holds_records):
        storage.remove_partials(cache.folder)
        entries = cache.read_catalog()[1]
        found = known(entries)
        pending = [(index, handle) for index, handle in handles.items() if index not in found]
        # Files of the episodes that changed, or that a killed run left, may well be used again.
        others = entries.keys() - {names[index] for index, _ in pending}
        in_use = {t.key for name in others for t in entries[name].takes.values() if t}
        spare = sum(size for key, size in cache.sizes().items() if key not in in_use)
        _require_room(preparer, pending, spare, source.root)
        about = {"source": source.root, "images": options.to_json()}
        cache.write_catalog(about, entries)
        if beam and pending:
            _run_on_beam(shared, items(), *beam)
        try:
            for index, takes in _run(shared, items(), source.holds_records, skips):
                found[index], earlier = takes, entries.get(names[index])
                is_same = earlier and stamps[index] and earlier.stamp == stamps[index]
                kept = earlier.takes if earlier and is_same else {}
                entries[names[index]] = Entry(stamps[index], kept | takes)
        finally:
            cache.write_catalog(about, entries)
    return cache, found


def _stamps(handles: dict[int, Handle], holds_records: bool) -> dict[int, str]:
    """For each episode, a digest of its files' sizes and times, or "" if they cannot be trusted."""

    @functools.cache
    def of_path(path: str) -> str:
        files = [path] if holds_records else files_of([path])
        stamps = [storage.stamp(file) for file in files if storage.exists(file)]
        return storage.digest_of([files, stamps]) if all(map(storage.is_settled, stamps)) else ""

    def of_episode(handle: Handle) -> str:
        parts = [of_path(path) for path in (handle.path, *handle.files)]
        details = "" if holds_records else ascii(handle.details)
        return storage.digest_of([parts, details, _READING]) if all(parts) else ""

    return {index: of_episode(handle) for index, handle in handles.items()}


def _require_room(
    preparer: Preparer, pending: list[tuple[int, Handle]], spare: int, root: str
) -> None:
    samples = []
    for episode in pending[:: -(-len(pending) // _SAMPLED) or 1]:
        # Its fault is reported when it is prepared.
        with contextlib.suppress(EpisodeError), notices.collecting():
            samples.append(preparer.estimate(episode))
    if not samples:
        return
    folder = preparer.cache.folder
    sizes = [sum(filter(None, sample.values())) for sample in samples]
    needed, free = np.mean(sizes) * len(pending) - spare, shutil.disk_usage(folder).free
    if needed > free:
        raise OSError(
            f"The prepared images of {root} need about {in_bytes(needed)} in {folder}, where "
            f"{in_bytes(free)} is free. Pass another cache_dir=, a smaller resize= or fewer keys=, "
            "or free some with `dlimp cache --clear`."
        )


def _run_on_beam(shared: ranks.Shared, items: list[ranks.Item], runner: Any, options: Any) -> None:
    from dlimp._write import beam

    beam.require_beam()
    named = [worker.packed(item) for item in items if item[0]]
    with beam.mapper(runner, options, ranks.own_cores()) as beam_map:
        beam_map(_keep, named, worker.packed(shared))
    if named and not os.listdir(shared.folder):
        raise FileNotFoundError(
            f"Beam finished without writing to {shared.folder}. Pass a cache_dir that this machine "
            "and every worker have mounted at one path."
        )


def _keep(item: bytes, shared: bytes) -> None:
    worker.unpacked(shared).keep(pickle.loads(item))


def _run(
    shared: ranks.Shared, pending: list[ranks.Item], holds_records: bool, skips: bool
) -> Iterator[tuple[int, Takes]]:
    tasks = (Task(item[1][0], item, 0, str(item[1][1])) for item in pending)
    workers, faults = min(ranks.own_cores(), len(pending)), itertools.count(1)
    outcomes = local.outcomes(
        shared.lead, tasks, workers if workers > 1 else 0, in_processes=not holds_records
    )
    bar = tqdm(outcomes, "Preparing images", len(pending), unit=" episodes", delay=1)
    with contextlib.closing(outcomes), bar:
        for task, (outcome, said) in bar:
            for message in said:
                notices.warn_once(message)
            if not isinstance(outcome, EpisodeError):
                yield task.number, outcome
            elif skips:
                warnings.warn(f"dlimp: {outcome} Skipped {next(faults)} episode(s).", stacklevel=1)
            else:
                raise ValueError(f"{outcome} Restore it, or pass on_error='skip'.")
