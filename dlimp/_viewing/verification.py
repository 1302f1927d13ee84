"""Reads every record of a dataset, and yields each fault with its place."""

import collections
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from dlimp._core import trees
from dlimp._core.encodings import Encoding
from dlimp._formats import framing
from dlimp._formats.span import Span, episode_count
from dlimp._formats.tfrecord_files import list_spans
from dlimp._viewing import records, stored_images
from dlimp._viewing.opening import RLDS, StoredDataset, record_files
from dlimp._viewing.records import Record
from dlimp._viewing.splits import Episode, Split, open_split, split_names, tfrecord_split
from dlimp._viewing.wording import counted, one_line

_STEPS_SHOWN = 5


@dataclass(frozen=True)
class Fault:
    split: str
    path: str
    problem: str
    # The episodes of the split that it touches, and the first one's place in the file.
    episodes: range = range(0)
    record: int = 0

    def __str__(self) -> str:
        if not self.episodes:
            return one_line(f"{self.path}: {self.problem}")
        first, last = self.episodes[0], self.episodes[-1]
        which = f"episode {first}" if first == last else f"episodes {first}-{last}"
        return one_line(f"{self.path}: {self.split} {which} (record {self.record}): {self.problem}")


class Verification:
    """`faults` does the work. `checked` then holds how many episodes, frames and images it read."""

    def __init__(self, stored: StoredDataset, allow_nan: Sequence[str] = ()) -> None:
        self._stored, self._allow_nan = stored, allow_nan
        self._encodings: dict[str, Encoding | None] = {}
        self.checked = collections.Counter(episode=0, frame=0, image=0)

    def faults(self, split: str | None) -> Iterator[Fault]:
        with ThreadPoolExecutor(os.cpu_count()) as self._decoders:
            for name in split_names(self._stored, split):
                if self._stored.format == RLDS:
                    yield from self._in_split(open_split(self._stored, name))
                else:
                    spans, faults = _list_records(name, self._stored.record_paths(name))
                    yield from faults
                    yield from self._in_split(tfrecord_split(name, spans))

    def _in_split(self, split: Split) -> Iterator[Fault]:
        self._encodings = {column.key: column.encoding for column in split.columns}
        present = []
        for span in split.spans:
            part, fault = _check_file(split, span)
            present.append(part)
            yield from filter(None, [fault])
        found = records.read(present, split.file_format)
        for record in records.with_progress(found, split.name, episode_count(present)):
            for problem in self._in_record(split, record):
                episodes = range(record.episode, record.episode + 1)
                yield Fault(split.name, record.path, problem, episodes, record.number)

    def _in_record(self, split: Split, record: Record) -> Iterator[str]:
        self.checked["episode"] += 1
        if not record.data:
            yield "the record fails its checksum (CRC), or is empty."
            return
        try:
            episode = split.parse(record)
        except ValueError as error:
            yield str(error)
            return
        self.checked["frame"] += episode.length
        for key, values in episode.values.items():
            for problem, rows in self._in_values(key, values).items():
                yield f"key {key!r} {problem}{_steps(episode, key, rows)}."

    def _in_values(self, key: str, values: np.ndarray) -> dict[str, list[int]]:
        """The rows that have each problem."""
        if values.dtype != object:
            rows = self._not_finite(key, values)
            return {"has NaN or infinity": rows} if rows else {}
        encoding = self._encodings[key] or stored_images.find_encoding(values, key)
        self._encodings[key] = encoding
        if encoding is None:
            return {}
        # An empty string stands for a missing camera.
        strings = set(filter(None, values.flat))
        found = self._decoders.map(lambda string: self._in_image(key, string, encoding), strings)
        by_string = dict(zip(strings, found, strict=True))
        problems = collections.defaultdict(list)
        for index, string in np.ndenumerate(values):
            self.checked["image"] += bool(string)
            if problem := by_string.get(string):
                problems[problem].append(index[0])
        return problems

    def _in_image(self, key: str, string: bytes, encoding: Encoding) -> str | None:
        image = stored_images.pixels(string, key, encoding)
        if image is None:
            return "has an image that does not decode"
        height, width = image.shape[:2]
        if encoding.height not in (None, height) or encoding.width not in (None, width):
            declared = f"{encoding.height}x{encoding.width}"
            return f"is declared as {declared} but has an image of {height}x{width}"
        return "has NaN or infinity" if self._not_finite(key, image) else None

    def _not_finite(self, key: str, values: np.ndarray) -> list[int]:
        if values.dtype.kind in "biu" or trees.is_selected(key, self._allow_nan):
            return []
        return np.flatnonzero(~np.isfinite(values).all(tuple(range(1, values.ndim)))).tolist()


def _steps(episode: Episode, key: str, rows: Sequence[int]) -> str:
    if key in episode.ragged_keys or len(episode.values[key]) != episode.length:
        return ""
    steps = sorted(set(rows))
    more = f" and {len(steps) - _STEPS_SHOWN:,} more" if len(steps) > _STEPS_SHOWN else ""
    return f" at step {', '.join(map(str, steps[:_STEPS_SHOWN]))}{more}"


def _list_records(split: str, paths: Sequence[str]) -> tuple[list[Span], list[Fault]]:
    """If the loader refuses a folder as a whole, that is a fault, and its files are read alone."""
    spans, faults = [], []
    for path in paths:
        try:
            spans += list_spans(path)[0]
        except (OSError, ValueError) as error:
            if not tf.io.gfile.isdir(path):
                raise
            faults.append(Fault(split, path, str(error)))
            spans += list_spans(record_files(path))[0]
    return spans, faults


def _check_file(split: Split, span: Span) -> tuple[Span, Fault | None]:
    """The part of `span` that its file holds, and what is wrong with the file as a whole."""
    try:
        count, problem = _count_records(span, split.file_format)
    except tf.errors.OpError as error:
        is_missing = isinstance(error, tf.errors.NotFoundError)
        count, problem = 0, "the file is missing." if is_missing else one_line(error)
    if problem is None and count != span.records_in_file:
        problem = (
            f"the file holds {counted(count, 'record')}, but its metadata counts "
            f"{span.records_in_file:,}."
        )
    part = span._replace(stop=int(np.clip(count, span.start, span.stop)))
    lost = range(span.traj_index + episode_count([part]), span.traj_index + episode_count([span]))
    return part, Fault(split.name, span.path, problem, lost, part.stop) if problem else None


def _count_records(span: Span, file_format: str) -> tuple[int, str | None]:
    """How many whole records a file holds, and why there are no more, if that is a fault."""
    tf.io.gfile.stat(span.path)
    if file_format == "array_record":
        from array_record.python.array_record_module import ArrayRecordReader

        reader = ArrayRecordReader(span.path)
        return (reader.num_records(), None) if reader.ok() else (0, "the file's index is damaged.")
    found = framing.scan(span.path)
    problem = (
        f"nothing can be read from byte {found.boundaries[-1]:,} on: the file is cut short, a "
        "record's header fails its checksum (CRC), or this is no TFRecord file."
    )
    return len(found.boundaries) - 1, problem if found.is_damaged else None
