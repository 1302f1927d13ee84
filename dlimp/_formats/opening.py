"""Opens a dataset of any format, given only its path.

stored = open_dataset("out")                   # holds train/ and val/
stored.format, stored.splits                   # "tfrecord", ("train", "val")
stored.source("val").read(0)
"""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from dlimp._base import buckets, clients, storage
from dlimp._base.extras import needing_tensorflow
from dlimp._base.keys import read_globs
from dlimp._base.names import TRAIN, stored_name
from dlimp._base.notices import warn_once
from dlimp._base.sources import Options
from dlimp._base.storage import INFO_FILE, as_path, is_remote
from dlimp._formats.detection import detect, warn_if_unfinished
from dlimp._formats.finding import SKIP_EPISODES, report_missing
from dlimp._formats.records import manifest
from dlimp._formats.records.spans import ReadOptions, Span, episode_count, require_episodes, share
from dlimp._formats.registry import FORMATS, IN_BUCKETS, IN_PLACE, RLDS, TFRECORD, reader_of
from dlimp._formats.rlds.folders import find_version_folder, is_version_folder, read_info
from dlimp._formats.source import Source, find
from dlimp._formats.tfrecords.files import list_spans, split_folders

# Every split together, as in TFDS. Also the name of the one split of undivided TFRecords.
ALL = "all"
_LAST_ACTIONS = ("drop", "zero", "repeat")
_SLICE = re.compile(r"(\w[\w.-]*)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")


@dataclass(frozen=True)
class StoredDataset:
    format: str
    # For RLDS, the version folder.
    path: str
    options: Options = field(default_factory=Options)
    # Those of RLDS and TFRecords. For the others, it takes a listing of the episodes to tell.
    stated_splits: tuple[str, ...] = ()

    @functools.cached_property
    def splits(self) -> tuple[str, ...]:
        options = replace(self.options, defers_missing=True)
        if hasattr(reader_of(self.format), "packed"):
            return tuple(Source.open(self.format, self.path, options).splits)
        return self.stated_splits or tuple(find(self.format, self.path, options)) or (TRAIN,)

    @property
    def default_split(self) -> str:
        return TRAIN if TRAIN in self.splits else self.splits[0]

    def source(self, split: str | None = None, **changes: Any) -> Source:
        """The episodes of a split. `changes` are to `options`."""
        split, options = split or self.default_split, replace(self.options, **changes)
        if self.format == RLDS:
            handles = reader_of(RLDS).handles_of(self.path, split)
            return Source(RLDS, self.path, options, handles, range(len(handles)))
        if self.format == TFRECORD:
            paths, numbers = self.records_of(split)
            handles = reader_of(TFRECORD).handles_of(list_spans(paths)[0])
            return Source(TFRECORD, self.path, options, handles, numbers or range(len(handles)))
        if self.format == "lerobot":
            # It lists the files of every episode, but a caller may need those of only some.
            options = replace(options, defers_missing=True)
        whole = Source.open(self.format, self.path, options)
        return replace(whole, numbers=self._numbers(split, whole.splits))

    def records_of(self, split: str) -> tuple[list[str], Sequence[int] | None]:
        """The folders or files of a split of TFRecords, and which episodes, if not all of them."""
        paths = {name: os.path.join(self.path, name) for name in self.splits}
        if self.splits == (ALL,):
            paths = {TRAIN: self.path}
        if split == ALL or split in paths:
            return [path for name, path in paths.items() if split in (ALL, name)], None
        counts = {name: episode_count(list_spans(path)[0]) for name, path in paths.items()}
        return list(paths.values()), self._numbers(split, end_to_end(counts))

    def _numbers(self, split: str, splits: Mapping[str, Sequence[int]]) -> Sequence[int]:
        """Reads a split as TFDS does, such as `train[:95%]+val`, given each one's episodes."""
        whole = {ALL: range(sum(map(len, splits.values()))), **splits}
        numbers: list[int] = []
        for part in str(split).replace(" ", "").split("+"):
            match = _SLICE.fullmatch(part)
            if not match or (own := whole.get(stored_name(match[1], splits))) is None:
                raise ValueError(
                    f"{self.path} has no split {split!r}. The splits are "
                    f"{list(self.stated_splits or splits)}, and can be sliced as in 'train[:95%]' "
                    f"or 'train[10:20]'. {ALL!r} gives every episode."
                )
            numbers += own[_bound(match[2], len(own)) : _bound(match[3], len(own))]
        if not numbers:
            raise ValueError(f"Split {split!r} of {self.path} has no episodes.")
        return numbers


def chosen(
    stored: StoredDataset, split: Any, keys: str | Iterable[str] | None, options: ReadOptions
) -> tuple[Source, list[int]]:
    """The episodes that were asked for, and the `_traj_index` of those that this host reads."""
    globs = None if keys is None else read_globs(keys)
    source = stored.source(split, keys=globs, defers_missing=options.skips)
    if options.episodes is not None:
        numbers = require_episodes(options.episodes, len(source))
        source = replace(source, numbers=[source.numbers[n] for n in numbers])
    if source.options.defers_missing and not options.skips:
        absent = [path for path in source.paths_of(range(len(source))) if not storage.exists(path)]
        report_missing("files of episodes", absent, "", skip=False, instead=SKIP_EPISODES)
    return source, own_indices(source, options)


def own_indices(source: Source, options: ReadOptions) -> list[int]:
    parts = share([Span("", 0, len(source), len(source))], options.shard)
    return [index for part in parts for index in range(part.start, part.stop)]


def end_to_end(counts: Mapping[str, int]) -> dict[str, Sequence[int]]:
    """The numbers of each split's episodes, if the splits follow one another."""
    stops = itertools.accumulate(counts.values())
    return {n: range(stop - counts[n], stop) for n, stop in zip(counts, stops, strict=True)}


def open_dataset(
    path: Any, format: str | None = None, options: Options | None = None, **detecting: bool
) -> StoredDataset:
    path, options = as_path(path), options or Options()
    if format is not None and format not in IN_PLACE:
        raise ValueError(f"format must be one of {IN_PLACE}. Got {format!r}.")
    is_named, format = format is not None, format or detect(path, **detecting)
    require_own_options(format, options)
    require_last_action([format], options.last_action)
    if format in (RLDS, TFRECORD):
        with needing_tensorflow(f"{path} is {format}, which"):
            reader_of(format)
    if format == RLDS:
        return _open_rlds(path, options)
    if format == TFRECORD:
        return StoredDataset(format, path, options, tuple(split_folders(path)) or (ALL,))
    require_readable(format, path)
    if is_named:
        warn_if_unfinished(format, path)
    return StoredDataset(format, path, options)


def require_last_action(formats: Sequence[str], choice: Any) -> None:
    if choice not in (None, *_LAST_ACTIONS):
        raise ValueError(f"last_action must be one of {_LAST_ACTIONS}. Got {choice!r}.")
    fitting = [name for name, known in FORMATS.items() if known.may_end_on_observation]
    if choice and set(formats).isdisjoint(fitting):
        raise ValueError(f"last_action= is only for {', '.join(fitting)}.")


def require_own_options(format: str, options: Options) -> None:
    defaults = Options()
    for option in fields(options):
        owners = [name for name, known in FORMATS.items() if option.name in known.options]
        if (
            owners
            and format not in owners
            and getattr(options, option.name) != getattr(defaults, option.name)
        ):
            raise ValueError(f"{option.name}= is only for {owners[0]}, and this is {format}.")


def require_readable(format: str, path: str) -> None:
    if is_remote(path) and format not in (RLDS, TFRECORD):
        if not (storage.is_bucket(path) and format in IN_BUCKETS):
            raise ValueError(
                f"{format} cannot be read from {path}. Copy or mount it first. From gs:// and "
                f"s3://, dlimp reads {', '.join(IN_BUCKETS)}."
            )
        clients.require_packages(path)
    if not storage.exists(path):
        raise FileNotFoundError(f"There is no file or folder {path}.")


def _bound(text: str | None, count: int) -> int | None:
    if not text or not text.endswith("%"):
        return int(text) if text else None
    if abs(percent := int(text[:-1])) > 100:
        raise ValueError(f"A split cannot be sliced at {text}.")
    return round((percent % 100 if percent < 0 else percent) * count / 100)


def _open_rlds(path: str, options: Options) -> StoredDataset:
    if is_version_folder(path):
        # Names whichever of its two files is lost.
        read_info(path)
    folder = find_version_folder(path)
    # Importing TFDS takes seconds.
    from dlimp._formats.rlds.metadata import read_metadata

    splits = tuple(read_metadata(folder).splits)
    if not splits:
        raise ValueError(f"{INFO_FILE} in {folder} lists no splits. Write the dataset again.")
    # Credentials may not reach above the folder.
    with contextlib.suppress(buckets.BucketError):
        for name in sorted(set(manifest.unfinished_splits(os.path.dirname(folder))) - {*splits}):
            warn_once(f"The split {name!r} of {folder} is left out: its write has not finished.")
    return StoredDataset(RLDS, folder, options, splits)
