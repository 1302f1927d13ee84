"""Reads every record of a dataset, and yields each fault with its place."""

import collections
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import loky
import numpy as np

from dlimp._core import key_names
from dlimp._core.encodings import Encoding
from dlimp._core.limits import MAX_PIXELS
from dlimp._core.notices import warn_once
from dlimp._formats.span import episode_count
from dlimp._images import decode
from dlimp._viewing import records, stored_images
from dlimp._viewing.faults import Fault
from dlimp._viewing.inventory import Inventory
from dlimp._viewing.opening import RLDS, StoredDataset
from dlimp._viewing.records import Record
from dlimp._viewing.splits import Episode, Split, split_names
from dlimp._viewing.wording import counted

_NUMBERS_SHOWN = 5
_BLANK, _CUT_SHORT = "is blank throughout", "is never true, as if cut short,"


class Verification:
    """`faults` does the work. `checked` then holds how many episodes, frames and images it read."""

    def __init__(self, stored: StoredDataset, allow_nan: Sequence[str] = ()) -> None:
        self._stored, self._allow_nan = stored, allow_nan
        self._encodings: dict[str, Encoding | None] = {}
        # For each thing that is odd but no fault, the episodes of the split that have it.
        self._oddities: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
        self.checked = collections.Counter(episode=0, frame=0, image=0)

    def faults(self, split: str | None) -> Iterator[Fault]:
        with ThreadPoolExecutor(loky.cpu_count()) as self._decoders:
            for name in split_names(self._stored, split):
                yield from self._in_split(Inventory(self._stored, name))
                self._warn_of_oddities(name)

    def _warn_of_oddities(self, split: str) -> None:
        for (key, oddity), episodes in sorted(self._oddities.items()):
            # Empty strings are a missing camera only if other episodes show that it is one.
            if oddity != _BLANK or self._encodings[key]:
                where = f"{counted(len(episodes), 'episode')} of {split}: {_listed(episodes)}"
                warn_once(f"Key {key!r} {oddity} in {where}.")
        self._oddities.clear()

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
        problems = [
            f"key {key!r} {problem}{_steps(episode, key, rows)}."
            for key, values in episode.values.items()
            for problem, rows in self._in_values(key, values, record.episode).items()
        ]
        if self._stored.format == RLDS and episode.length:
            problems += self._in_flags(episode)
        return episode.length, problems

    def _in_flags(self, episode: Episode) -> Iterator[str]:
        for key, step in (("is_first", 0), ("is_last", episode.length - 1)):
            values = episode.values.get(key)
            if values is None or values.dtype == object or values.size != episode.length:
                continue
            marked = np.flatnonzero(values).tolist()
            # Public datasets have such episodes.
            if key == "is_last" and not marked:
                self._oddities[key, _CUT_SHORT].append(episode.record.episode)
            elif marked != [step]:
                found = f"true at step {_listed(marked)}" if marked else "never true"
                yield (
                    f"key {key!r} is {found}, but must be true at step {step} alone. "
                    "`dlimp convert rlds --format rlds` sets it anew."
                )

    def _in_values(self, key: str, values: np.ndarray, episode: int) -> dict[str, list[int]]:
        """The rows that have each problem."""
        if values.dtype != object:
            rows = self._not_finite(key, values)
            return {"has NaN or infinity": rows} if rows else {}
        encoding = self._encodings[key] or stored_images.find_encoding(values, key)
        self._encodings[key] = encoding
        # An empty string stands for a missing camera.
        strings = set(filter(None, values.flat))
        if strings and encoding is None:
            return {}
        found = self._decoders.map(lambda string: self._in_image(key, string, encoding), strings)
        by_string = dict(zip(strings, found, strict=True))
        if values.size and all(problem == _BLANK for problem in by_string.values()):
            self._oddities[key, _BLANK].append(episode)
        problems = collections.defaultdict(list)
        for index, string in np.ndenumerate(values):
            self.checked["image"] += bool(string)
            if (problem := by_string.get(string)) and problem != _BLANK:
                problems[problem].append(index[0])
        return problems

    def _in_image(self, key: str, string: bytes, encoding: Any) -> str | None:
        """Its problem, or `_BLANK` if it is all of one colour."""
        image = stored_images.pixels(string, key, encoding)
        if image is None and stored_images.is_too_large(string):
            return f"has an image over the limit of {MAX_PIXELS:,} pixels"
        if image is None and decode.sniff([string], key):
            return "has an image of another dtype or other channels than the rest"
        if image is None:
            return "has an image that does not decode"
        height, width = image.shape[:2]
        if encoding.height not in (None, height) or encoding.width not in (None, width):
            declared = f"{encoding.height}x{encoding.width}"
            return f"is declared as {declared} but has an image of {height}x{width}"
        if self._not_finite(key, image):
            return "has NaN or infinity"
        # The first row rules out nearly every real picture at little cost.
        return _BLANK if (image[0] == image[0, 0]).all() and (image == image[0]).all() else None

    def _not_finite(self, key: str, values: np.ndarray) -> list[int]:
        if values.dtype.kind in "biu" or key_names.is_selected(key, self._allow_nan):
            return []
        return np.flatnonzero(~np.isfinite(values).all(tuple(range(1, values.ndim)))).tolist()


def _steps(episode: Episode, key: str, rows: Sequence[int]) -> str:
    if key in episode.ragged_keys or len(episode.values[key]) != episode.length:
        return ""
    return f" at step {_listed(sorted(set(rows)))}"


def _listed(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - _NUMBERS_SHOWN:,} more" if len(numbers) > _NUMBERS_SHOWN else ""
    return f"{', '.join(map(str, numbers[:_NUMBERS_SHOWN]))}{more}"
