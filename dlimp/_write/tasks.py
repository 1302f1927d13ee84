"""Numbers the input, fingerprints it for resuming, and keeps it apart from the output."""

import contextlib
import io
import os
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import google_crc32c
import numpy as np

from dlimp._base import buckets, storage
from dlimp._base.buckets import BucketError
from dlimp._base.episodes import Episode
from dlimp._base.sources import Handle
from dlimp._base.storage import is_remote
from dlimp._write.encoder import Failure, storable
from dlimp._write.picks import Pick

_LABEL_LENGTH = 200


@dataclass(frozen=True)
class Task:
    number: int
    # A handle, an `Episode`, or the `Failure` to read one.
    item: Any
    fingerprint: int
    source: str = ""

    @property
    def episode(self) -> int:
        """The number that a user knows it by. In a conversion, that is the one in its input."""
        return self.item.number if isinstance(self.item, Pick) else self.number

    def __str__(self) -> str:
        return label(self.episode, self.source)


def label(number: int, source: str) -> str:
    return f"Episode {number} ({source})" if source else f"Episode {number}"


@dataclass(frozen=True)
class Inputs:
    tasks: Iterator[Task]
    count: int | None
    # Whether any number of tasks can be kept at no cost in memory.
    is_light: bool


def pipeline_of(episodes: Any) -> Any:
    """The dataset, if they are a tf.data dataset or dlimp's iterator of one."""
    # Without TensorFlow there can be no dataset, and no need to import it.
    tf, dataset = sys.modules.get("tensorflow"), getattr(episodes, "_pipeline", episodes)
    return dataset if tf is not None and isinstance(dataset, tf.data.Dataset) else None


def read(episodes: Iterable[Any], has_load: bool, output: str) -> Inputs:
    if isinstance(episodes, Mapping | str | bytes | os.PathLike):
        raise TypeError(
            f"Pass a list or another iterable of episodes, not a {type(episodes).__name__}. "
            "Put a single one in a list."
        )
    pipeline, is_loaded = pipeline_of(episodes), hasattr(episodes, "is_flattened")
    is_dataset, is_copy = pipeline is episodes, False
    if pipeline is not None:
        from dlimp._write import pipelines

        pipelines.require_apart(pipeline, output)
    if is_dataset:
        count, is_copy = pipelines.count_of(pipeline), pipelines.is_from_files(pipeline)
        episodes = pipelines.elements(pipeline)
    else:
        count = len(episodes) if isinstance(episodes, Sized) else None
    if not has_load:
        is_held = isinstance(episodes, list | tuple)
        # A generator may reuse its arrays while workers still read them.
        copy = not is_held and not is_dataset
        return Inputs(_episode_tasks(episodes, copy, is_loaded, is_copy), count, is_held)
    # A new folder holds no input, and checking each path is slow on a network.
    guarded = output if storage.exists(output) else None
    tasks = (_handle_task(number, handle, guarded) for number, handle in enumerate(episodes))
    if is_dataset:
        return Inputs(tasks, count, False)
    # All at once, to refuse an input that the output holds before any work is done.
    listed = list(tasks)
    return Inputs(iter(listed), len(listed), True)


def _episode_tasks(
    episodes: Iterable[Any], copy: bool, is_loaded: bool, is_copy: bool
) -> Iterator[Task]:
    for number, episode in enumerate(episodes):
        try:
            item = replace(storable(episode, copy=copy, is_loaded=is_loaded), is_copy=is_copy)
        except (OSError, ValueError) as error:
            yield Task(number, Failure.of(error), 0)
            continue
        yield Task(number, item, _fingerprint(item))


def _fingerprint(episode: Episode) -> int:
    crc = 0
    for column in episode.columns:
        rows = column.rows
        crc = google_crc32c.extend(crc, f"{column.path}{rows.dtype}{rows.shape}".encode())
        for part in rows.flat if rows.dtype == object else [rows]:
            if not isinstance(part, bytes):
                part = np.ascontiguousarray(part).reshape(-1).view(np.uint8)
            crc = google_crc32c.extend(crc, part)
    return crc


def _handle_task(number: int, item: Any, output: str | None) -> Task:
    # The rest of a pick follows from the settings of its conversion.
    handle = item.handle if isinstance(item, Pick) else item
    stream = io.BytesIO()
    pickler = _Fingerprinter(stream, handle)
    try:
        pickler.dump(handle)
    except (pickle.PicklingError, TypeError):
        # Such as an open file, which workers=0 allows.
        stream.write(ascii(handle).encode())
    if output is not None:
        for path in pickler.paths:
            storage.require_outside(path, output)
    text = " ".join(str(handle).split())
    if len(text) > _LABEL_LENGTH:
        text = f"{text[: _LABEL_LENGTH // 2]}...{text[-_LABEL_LENGTH // 2 :]}"
    return Task(number, item, google_crc32c.value(stream.getvalue()), text)


class _Fingerprinter(cloudpickle.Pickler):
    """Pickles a handle to the same bytes in each run, until it or a file that it names changes."""

    def __init__(self, stream: io.BytesIO, handle: Any) -> None:
        super().__init__(stream, pickle.DEFAULT_PROTOCOL)
        self._handle = handle
        self._read = (handle.path, *handle.files) if isinstance(handle, Handle) else ()
        self.paths: list[str] = []

    def persistent_id(self, value: Any) -> bytes | None:
        description = self._describe(value)
        return None if description is None else ascii(description).encode()

    def _describe(self, value: Any) -> Any:
        if isinstance(value, type):
            return value.__qualname__
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        is_path = isinstance(value, str) and (value is self._handle or os.sep in value)
        if is_path or isinstance(value, os.PathLike):
            path = os.fsdecode(value)
            if is_remote(path) or os.path.exists(path):
                self.paths.append(path)
            if os.path.isfile(path):
                return path, os.path.getsize(path), os.path.getmtime(path)
            if path in self._read and is_remote(path):
                return (path, *storage.stamp(path)) if storage.is_file(path) else None
            if storage.is_bucket(path):
                # A user's `load` may have a client and credentials of its own.
                with contextlib.suppress(BucketError, ImportError):
                    if buckets.serves(path) and storage.is_file(path):
                        return path, *storage.stamp(path)
        return None
