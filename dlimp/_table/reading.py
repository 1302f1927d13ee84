"""Reads a source's episodes for a table, many at a time and on every core.

Those that have not changed since the last table of the source are copied from that.
"""

import contextlib
import functools
import io
import itertools
import json
import math
import pathlib
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dlimp._base import notices, references, storage
from dlimp._base.episodes import Episode
from dlimp._base.keys import FRAME_INDEX
from dlimp._base.trees import Path
from dlimp._formats.registry import FORMATS
from dlimp._formats.source import EpisodeError, Source
from dlimp._table.build import Leaves
from dlimp._table.columns import STARTS, STRINGS, Column
from dlimp._table.store import MISFITS, Store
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
        # This gives the native byte order, and objects where only some are `references.VIDEO`.
        values = {path: np.concatenate(own) for path, own in by_path.items()}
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


class _Earlier:
    """The table that was built before the source changed."""

    def __init__(self, store: Store, source: Source) -> None:
        about = store.description
        self._store, self._starts = store, store.whole(STARTS, np.int64)
        self._columns = [Column.from_json(one, about["forms"]) for one in about["columns"]]
        self._ids = [references.frame_start(one) for one in (about["parts"]["id"], source.id)]
        counts = {path: count for path, (count, _) in about["parts"]["shared"].items()}
        fits = counts.keys() == source.shared.keys()
        fits = fits and _summary(source.shared, counts) == about["parts"]["shared"]
        # By name, the first episode of each part and the one after its last.
        self.spans: dict[str, list[int]] = about["parts"]["spans"] if fits else {}

    def part(self, name: str) -> _Part:
        episodes = np.arange(*self.spans[name])
        lengths = self._starts[episodes + 1] - self._starts[episodes]
        values = {one.path: self._values(one, episodes, lengths) for one in self._columns}
        return _Part(lengths.tolist(), values, [], [])

    def _values(self, column: Column, episodes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """With the source's new id in its references."""
        store, (old, new) = self._store, self._ids
        rows = self._starts[episodes[0]] + np.arange(lengths.sum())
        if column.form.has_prefixes and not column.form.by_episode:
            places = store.rows(column.second_section, np.int64, (2,), episodes)
            if (places[:, 1] == references.VIDEO.itemsize - references.TAIL).all():
                heads = [head.replace(old, new) for head in store.strings(STRINGS, *places.T)]
                tails = store.rows(column.section, *column.cell, rows)
                return references.from_parts(np.repeat(heads, lengths), tails)
        if column.form.by_episode and not column.has_references:
            return column.take(store, self._starts[episodes], 0, episodes).repeat(lengths, 0)
        values = column.take(store, rows, 0, episodes.repeat(lengths))
        if not column.has_references:
            return values
        return np.array([one.replace(old, new) for one in values.flat], object).reshape(
            values.shape
        )


class Reading:
    def __init__(
        self, source: Source, indices: Sequence[int], prepared: Any, folder: str, stamp: str
    ) -> None:
        """`folder` is the table's. Ranks that give the same `stamp` share the work there."""
        self._source, self._indices, self._prepared = source, indices, prepared
        # Each worker would otherwise find it anew.
        _ = source.id
        self._shared = ranks.Shared(_Reader(source, prepared), f"{folder}/parts-{stamp}")
        self._earlier: Any = None
        with contextlib.suppress(OSError, *MISFITS):
            self._earlier = _Earlier(Store(pathlib.Path(folder, storage.TABLE_FILE)), source)
        self._length = source.stated_length(indices[0]) if indices else None
        self._spans: dict[str, list[int]] = {}
        self.skipped = 0

    def led(self, lock: str) -> contextlib.AbstractContextManager[None]:
        return self._shared.led(lock, self._items, in_processes=True)

    def episodes(self, skips: bool) -> Iterator[Leaves]:
        count = 0
        for name, part in self._read():
            for message in part.said:
                notices.warn_once(*message)
            for fault in part.faults:
                if not skips:
                    raise ValueError(f"{fault} Restore it, or pass on_error='skip'.")
                self.skipped += 1
                total = f"Skipped {self.skipped} of {len(self._source)} episodes."
                warnings.warn(f"dlimp: {fault} {total}", stacklevel=1)
            if name and not part.faults:
                self._spans[name] = [count, count + len(part.lengths)]
            count += len(part.lengths)
            for start, stop in itertools.pairwise(itertools.accumulate(part.lengths, initial=0)):
                yield Leaves({path: value[start:stop] for path, value in part.values.items()})

    def to_json(self) -> dict[str, Any]:
        """For the description, once the episodes have been read. `_Earlier` reads it."""
        counts = {path: len(entries) for path, entries in self._source.shared.items()}
        shared = _summary(self._source.shared, counts)
        return {"id": self._source.id, "shared": shared, "spans": self._spans}

    def _read(self) -> Iterator[tuple[str, _Part]]:
        items = self._items()
        results = local.results(self._shared.lead, items, ranks.own_cores())
        with contextlib.closing(results):
            pairs = zip(items, results, strict=True)
            fresh = (part for (_, item), part in pairs if not isinstance(item, str))
            for name, indices in self._parts:
                yield name, self._copied(name, indices) if self._is_kept(name) else next(fresh)

    def _copied(self, name: str, indices: Sequence[int]) -> Any:
        # The earlier table may be damaged.
        with contextlib.suppress(ValueError):
            return self._earlier.part(name)
        return self._shared.job(indices)

    def _is_kept(self, name: str) -> bool:
        return bool(self._earlier) and name in self._earlier.spans

    @functools.cached_property
    def _parts(self) -> list[tuple[str, Sequence[int]]]:
        """Each with a name that covers all it is made from, or with `""`."""
        source, indices, fields = self._source, self._indices, self._source.schema.fields.values()
        frame_bytes = sum(
            math.prod(n or 1 for n in f.shape) * (100 if f.dtype == "string" else 8) for f in fields
        )
        size = _PART_BYTES // max(1, (self._length or 1000) * frame_bytes)
        size = max(1, min(size, _PART_EPISODES if self._length else 8))

        def name(part: Sequence[int]) -> str:
            takes, signature = self._prepared and self._prepared.takes(part), source.signature(part)
            return signature and storage.digest_of([signature, takes])

        parts = (indices[start : start + size] for start in range(0, len(indices), size))
        return [(name(part), part) for part in parts]

    def _items(self) -> list[ranks.Item]:
        source = self._source
        parts = [part for name, part in self._parts if not self._is_kept(name)]
        indices = [index for part in parts for index in part]
        files = source.paths_of(range(len(source)) if len(indices) == len(source) else indices)
        videos = [file for file in files if file.lower().endswith(FORMATS["video"].suffixes)]
        # Two parts would otherwise scan one video at the same time.
        videos = videos if self._length and len(videos) < len(indices) else []
        return [(storage.digest_of(one), one) for one in (*videos, *parts)]


def _summary(shared: Mapping[str, list[Any]], counts: Mapping[str, int]) -> dict[str, Any]:
    """Of so many of the first entries of each file."""
    return {p: [n, storage.digest_of(ascii(shared[p][:n]))] for p, n in counts.items()}


def _frame_index(episode: Episode) -> np.ndarray:
    """The recorder's numbers counted from 0, if they rise unevenly."""
    if (steps := episode.steps) is not None and episode.length > 2:
        strides = np.diff(steps)
        if strides.min() > 0 and np.ptp(strides) and strides.sum() < 2**31:
            return (steps - steps[0]).astype(np.int32)
    return np.arange(episode.length, dtype=np.int32)
