"""Reads a source's episodes for a table, many at a time and on every core."""

import contextlib
import io
import itertools
import json
import math
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dlimp._base import notices
from dlimp._base.episodes import Episode
from dlimp._base.keys import FRAME_INDEX
from dlimp._base.trees import Path
from dlimp._formats.registry import FORMATS
from dlimp._formats.source import EpisodeError, Source
from dlimp._table.build import Leaves
from dlimp._write import local, ranks

# A part has at most so many episodes, and about so many bytes.
_PART_EPISODES, _PART_BYTES = 128, 2**24


class _Part(NamedTuple):
    """Some episodes end to end."""

    lengths: list[int]
    values: dict[Path, np.ndarray]
    faults: list[str]
    # The arguments of `warn_once`.
    said: list[Any]


@dataclass(frozen=True)
class _Reader:
    """A worker's job: the numbers of some episodes, or a video that many of them share."""

    source: Source
    # The `Exchange`, if images are prepared.
    prepared: Any

    def __call__(self, item: str | Sequence[int]) -> _Part:
        if isinstance(item, str):
            from dlimp._media import packets

            # Its episodes report any fault.
            with contextlib.suppress(ValueError):
                packets.index_of(item)
            return _Part([], {}, [], [])
        with notices.holding() as said:
            found = list(self.source.read_many(item))
        faults = [str(one) for _, one in found if isinstance(one, EpisodeError)]
        episodes = [(index, one) for index, one in found if isinstance(one, Episode)]
        lengths, by_path = [one.length for _, one in episodes], dict[Path, list[np.ndarray]]()
        for index, episode in episodes:
            for column in episode.columns:
                rows = column.rows
                if len(rows) != episode.length:
                    rows = np.broadcast_to(rows, (episode.length, *rows.shape[1:]))
                if self.prepared and column.key in self.prepared.encodings:
                    rows = self.prepared.rows(index, column.key, rows)
                by_path.setdefault(column.path, []).append(rows)
            by_path.setdefault((FRAME_INDEX,), []).append(_frame_index(episode))
        values = {
            path: np.concatenate(own, dtype=own[0].dtype.newbyteorder("="))
            for path, own in by_path.items()
        }
        values["_len",] = np.repeat(np.array(lengths, np.int32), lengths)
        values["_traj_index",] = np.repeat(np.array([n for n, _ in episodes], np.int64), lengths)
        return _Part(lengths, values, faults, said)

    def packed(self, part: _Part) -> bytes:
        file, arrays = io.BytesIO(), []
        for value in part.values.values():
            if value.dtype == object:
                sizes = np.reshape(list(map(len, value.flat)), value.shape)
                arrays += [sizes, np.frombuffer(b"".join(value.flat), np.uint8)]
            else:
                arrays.append(value)
        kinds = [[path, value.dtype == object] for path, value in part.values.items()]
        np.savez(file, json.dumps(part._replace(values=kinds)), *arrays)  # type: ignore[arg-type]
        return file.getvalue()

    def unpacked(self, contents: bytes) -> _Part:
        try:
            note, *arrays = np.load(io.BytesIO(contents)).values()
        except (EOFError, zipfile.BadZipFile):
            raise ValueError("The part is damaged.") from None
        part, values, rest = _Part(*json.loads(str(note))), {}, iter(arrays)
        for path, holds_strings in part.values:
            value = next(rest)
            if holds_strings:
                text, bounds = (
                    next(rest).tobytes(),
                    itertools.pairwise([0, *value.cumsum().tolist()]),
                )
                value = np.array([text[a:b] for a, b in bounds], object).reshape(value.shape)
            values[tuple(path)] = value
        return part._replace(values=values)


class Reading:
    def __init__(self, source: Source, indices: Sequence[int], prepared: Any, folder: str) -> None:
        """Ranks that read the same episodes share the work through `folder`."""
        self._source, self._indices = source, indices
        # Each worker would otherwise find it anew.
        _ = source.id
        self._shared = ranks.Shared(_Reader(source, prepared), folder)
        fields = source.schema.fields.values()
        self._frame_bytes = sum(
            math.prod(n or 1 for n in f.shape) * (100 if f.dtype == "string" else 8) for f in fields
        )
        self.skipped = 0

    def led(self, lock: str) -> contextlib.AbstractContextManager[None]:
        return self._shared.led(lock, self._items, in_processes=True)

    def episodes(self, skips: bool) -> Iterator[Leaves]:
        for part in local.results(self._shared.lead, self._items(), ranks.own_cores()):
            for message in part.said:
                notices.warn_once(*message)
            for fault in part.faults:
                if not skips:
                    raise ValueError(f"{fault} Restore it, or pass on_error='skip'.")
                self.skipped += 1
                count = f"Skipped {self.skipped} of {len(self._source)} episodes."
                warnings.warn(f"dlimp: {fault} {count}", stacklevel=1)
            for start, stop in itertools.pairwise(itertools.accumulate(part.lengths, initial=0)):
                yield Leaves({path: value[start:stop] for path, value in part.values.items()})

    def _items(self) -> list[ranks.Item]:
        source, indices = self._source, self._indices
        length = source.stated_length(indices[0]) if indices else None
        size = _PART_BYTES // max(1, (length or 1000) * self._frame_bytes)
        size = max(1, min(size, _PART_EPISODES if length else 8))
        parts = [indices[start : start + size] for start in range(0, len(indices), size)]
        files = source.paths_of(range(len(source)) if len(indices) == len(source) else indices)
        videos = [file for file in files if file.lower().endswith(FORMATS["video"].suffixes)]
        # Two parts would otherwise scan one video at the same time.
        videos = videos if length and len(videos) < len(indices) else []
        return [(str(number), one) for number, one in enumerate([*videos, *parts])]


def _frame_index(episode: Episode) -> np.ndarray:
    """The recorder's numbers counted from 0, if they rise unevenly."""
    if (steps := episode.steps) is not None and episode.length > 2:
        strides = np.diff(steps)
        if strides.min() > 0 and np.ptp(strides) and strides.sum() < 2**31:
            return (steps - steps[0]).astype(np.int32)
    return np.arange(episode.length, dtype=np.int32)
