"""Numbers the input, fingerprints it for resuming, and keeps it apart from the output."""

import contextlib
import io
import os
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from pathlib import Path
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


def read(episodes: Iterable[Any], has_load: bool, output: str) -> Inputs:
    if isinstance(episodes, Mapping | str | bytes | os.PathLike):
        raise TypeError(
            f"Pass a list or another iterable of episodes, not a {type(episodes).__name__}. "
            "Put a single one in a list."
        )
    # Without TensorFlow there can be no dataset, and no need to import it.
    tf = sys.modules.get("tensorflow")
    is_dataset = tf is not None and isinstance(episodes, tf.data.Dataset)
    is_loaded = hasattr(episodes, "is_flattened")
    is_copy = is_dataset and _is_from_files(episodes)
    if is_dataset:
        count = _check_dataset(tf, episodes, output)
        fetched = episodes.fetch() if hasattr(episodes, "fetch") else episodes
        episodes = _numpy_elements(tf, fetched)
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
            _require_apart(path, output)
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


def _require_apart(path: str, output: str) -> None:
    if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(output)):
        raise ValueError(f"The output {output} is or holds the input {path}. Write elsewhere.")


def _is_from_files(dataset: Any) -> bool:
    from dlimp._tf import lineage

    origin = lineage.origin_of(lineage.plain(dataset))
    return bool(origin and origin.build_for_service)


def _check_dataset(tf: Any, dataset: Any, output: str) -> int | None:
    """The number of episodes, if it is known."""
    from dlimp._tf import lineage

    if getattr(dataset, "is_flattened", False):
        raise ValueError("The writers take trajectories, not frames. Call unflatten() first.")
    count = int(dataset.cardinality())
    if lineage.is_endless(dataset):
        raise ValueError("The dataset repeats for ever. Write it before repeat(), or use take().")
    if storage.exists(output):
        # A dataset's files are named nowhere but in its graph, which some datasets cannot give.
        with contextlib.suppress(tf.errors.OpError):
            graph = tf.raw_ops.DatasetToGraphV2(
                input_dataset=tf.data.experimental.to_variant(dataset), external_state_policy=1
            ).numpy()
            if any(os.fsencode(f"{name}/") in graph for name in (output, os.path.realpath(output))):
                raise ValueError(f"The output {output} is or holds the input. Write elsewhere.")
    return count if count >= 0 else None


def _numpy_elements(tf: Any, dataset: Any) -> Iterator[Any]:
    def as_numpy(value: Any) -> Any:
        return value.numpy() if isinstance(value, tf.Tensor) else value

    return (tf.nest.map_structure(as_numpy, element) for element in dataset)
