"""Reads every record of a dataset, and yields each fault with its place."""

import collections
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import loky
import numpy as np

from dlimp._core import key_names
from dlimp._core.encodings import Encoding
from dlimp._core.limits import MAX_PIXELS
from dlimp._formats.span import episode_count
from dlimp._viewing import records, stored_images
from dlimp._viewing.faults import Fault
from dlimp._viewing.inventory import Inventory
from dlimp._viewing.opening import StoredDataset
from dlimp._viewing.records import Record
from dlimp._viewing.splits import Episode, Split, split_names
from dlimp._viewing.wording import counted

_STEPS_SHOWN = 5


class Verification:
    """`faults` does the work. `checked` then holds how many episodes, frames and images it read."""

    def __init__(self, stored: StoredDataset, allow_nan: Sequence[str] = ()) -> None:
        self._stored, self._allow_nan = stored, allow_nan
        self._encodings: dict[str, Encoding | None] = {}
        self.checked = collections.Counter(episode=0, frame=0, image=0)

    def faults(self, split: str | None) -> Iterator[Fault]:
        with ThreadPoolExecutor(loky.cpu_count()) as self._decoders:
            for name in split_names(self._stored, split):
                yield from self._in_split(Inventory(self._stored, name))

    def _in_split(self, inventory: Inventory) -> Iterator[Fault]:
        yield from inventory.faults
        split, spans = inventory.split, inventory.present
        self._encodings = {column.key: column.encoding for column in split.columns}
        faulty_files = {fault.path for fault in inventory.faults}
        frames_by_file: collections.Counter[str] = collections.Counter()
        found = records.read(spans, split.file_format)
        for record in records.with_progress(found, split.name, episode_count(spans)):
            length, problems = self._in_record(split, record)
            self.checked.update(episode=1, frame=length)
            frames_by_file[record.path] += length
            for problem in problems:
                faulty_files.add(record.path)
                episodes = range(record.episode, record.episode + 1)
                yield Fault(record.path, problem, split.name, episodes, record.number)

        for span in spans:
            shard, frames = inventory.listed.get(span.path), frames_by_file[span.path]
            is_whole = episode_count([span]) == span.records_in_file
            if shard and is_whole and span.path not in faulty_files and frames != shard.frames:
                held = f"the file holds {counted(frames, 'frame')}"
                yield Fault(span.path, f"{held}, but its manifest counts {shard.frames:,}.")

    def _in_record(self, split: Split, record: Record) -> tuple[int, list[str]]:
        """Its length, or 0 if it cannot be parsed, and its problems."""
        if not record.data:
            return 0, ["the record fails its checksum (CRC), or is empty."]
        try:
            episode = split.parse(record)
        except ValueError as error:
            return 0, [str(error)]
        return episode.length, [
            f"key {key!r} {problem}{_steps(episode, key, rows)}."
            for key, values in episode.values.items()
            for problem, rows in self._in_values(key, values).items()
        ]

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
        if image is None and stored_images.is_too_large(string):
            return f"has an image over the limit of {MAX_PIXELS:,} pixels"
        if image is None:
            return "has an image that does not decode"
        height, width = image.shape[:2]
        if encoding.height not in (None, height) or encoding.width not in (None, width):
            declared = f"{encoding.height}x{encoding.width}"
            return f"is declared as {declared} but has an image of {height}x{width}"
        return "has NaN or infinity" if self._not_finite(key, image) else None

    def _not_finite(self, key: str, values: np.ndarray) -> list[int]:
        if values.dtype.kind in "biu" or key_names.is_selected(key, self._allow_nan):
            return []
        return np.flatnonzero(~np.isfinite(values).all(tuple(range(1, values.ndim)))).tolist()


def _steps(episode: Episode, key: str, rows: Sequence[int]) -> str:
    if key in episode.ragged_keys or len(episode.values[key]) != episode.length:
        return ""
    steps = sorted(set(rows))
    more = f" and {len(steps) - _STEPS_SHOWN:,} more" if len(steps) > _STEPS_SHOWN else ""
    return f" at step {', '.join(map(str, steps[:_STEPS_SHOWN]))}{more}"
