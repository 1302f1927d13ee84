"""Checks a split's files against what its metadata and manifest say of them."""

import functools
import os
from dataclasses import dataclass

import numpy as np

from dlimp._base import faults, storage
from dlimp._base.storage import names_in, natural_key
from dlimp._base.wording import counted, episode_range, one_line
from dlimp._formats.opening import ALL, StoredDataset
from dlimp._formats.records import framing, manifest
from dlimp._formats.records.manifest import SHARD_NAME, Shard
from dlimp._formats.records.spans import Span, episode_count, numbered
from dlimp._formats.registry import RLDS, TFRECORD, reader_of
from dlimp._formats.source import Source
from dlimp._formats.tfrecords.files import list_files


class Inventory:
    """Where a loader would refuse the whole split, this notes a fault and goes on."""

    def __init__(self, stored: StoredDataset, name: str) -> None:
        self.faults: list[Fault] = []
        # What the manifests say, by path.
        self.listed: dict[str, Shard] = {}
        self._survey = functools.cache(_survey)
        self._split, reader = name, reader_of(stored.format)
        if stored.format == RLDS:
            handles = reader.handles_of(stored.path, name)
            spans = handles.spans
            self._read_manifest(stored.path, manifest.name_for_split(name))
        else:
            paths, numbers = stored.records_of(name)
            if numbers is not None:
                raise ValueError(f"verify takes whole splits of TFRecords, not {name!r}.")
            found = [
                self._survey(file, TFRECORD)[0] for path in paths for file in self._files(path)
            ]
            handles = reader.handles_of(
                [span._replace(stop=span.records_in_file) for span in found]
            )
            spans = numbered(map(self._expected_span, found))
        self._file_format = handles.parser.file_format
        # The parts of the split that its files really hold.
        self.present = [self._check(span) for span in spans]
        handles = type(handles)(self.present, handles.parser)
        self.source = Source(
            stored.format, stored.path, stored.options, handles, range(len(handles))
        )
        if not episode_count(spans) and not self.faults:
            self.faults.append(Fault(stored.path, f"the split {name!r} has no episodes."))

    def _read_manifest(self, folder: str, name: str = manifest.NAME) -> list[str]:
        """Returns the paths that it lists."""
        path = os.path.join(folder, name)
        if not storage.exists(path):
            return []
        try:
            contents = manifest.parse(storage.read(path), "the manifest")
        except ValueError as error:
            self.faults.append(Fault(path, str(error)))
            return []
        if not contents.finished:
            self.faults.append(Fault(folder, "its write has not finished. Run that again."))
        listed = {os.path.join(folder, shard.name): shard for shard in contents.shards}
        self.listed.update(listed)
        return list(listed)

    def _files(self, path: str) -> list[str]:
        """With those that are missing, so that episodes keep the numbers they were written with."""
        if not storage.is_folder(path):
            files = list_files(path)
            for folder in sorted({os.path.dirname(file) for file in files}):
                self._read_manifest(folder)
            return files
        names = set(filter(SHARD_NAME.fullmatch, names_in(path))) - set(manifest.arriving_in(path))
        files = [os.path.join(path, name) for name in sorted(names, key=natural_key)]
        listed = set(self._read_manifest(path))
        if not storage.exists(os.path.join(path, manifest.NAME)):
            try:
                list_files(path)
            except FileNotFoundError as error:
                self.faults.append(Fault(path, str(error).removeprefix(f"{path} ")))
        for file in files if listed else []:
            if _as_written(file) not in listed:
                self.faults.append(Fault(file, "the file is not in the folder's manifest."))
        return sorted([*files, *listed - set(map(_as_written, files))], key=natural_key)

    def _expected_span(self, found: Span) -> Span:
        shard = self.listed.get(_as_written(found.path))
        count = shard.episodes if shard else found.stop
        return found._replace(stop=max(count, found.stop), records_in_file=count)

    def _check(self, span: Span) -> Span:
        found, problem = self._survey(span.path, self._file_format)
        count, shard = found.records_in_file, self.listed.get(span.path)
        if not problem and count != span.records_in_file:
            held = counted(count, "record")
            problem = f"the file holds {held}, but its metadata counts {span.records_in_file:,}."
        if not problem and shard and (size := storage.stamp(span.path)[0]) != shard.bytes:
            problem = f"the file has {size:,} bytes, but its manifest counts {shard.bytes:,}."
        part = span._replace(stop=int(np.clip(count, span.start, span.stop)))
        if problem:
            lost = range(*(span.traj_index + episode_count([each]) for each in (part, span)))
            self.faults.append(Fault(span.path, problem, self._split, lost, f"record {part.stop}"))
        return part


def _as_written(path: str) -> str:
    """A shard may have been compressed since."""
    return path.removesuffix(".gz")


def _survey(path: str, file_format: str) -> tuple[Span, str | None]:
    """Its span, with only whole records in `records_in_file`, and any fault that ends it."""
    try:
        storage.stamp(path)
        return _survey_array_record(path) if file_format == "array_record" else _survey_plain(path)
    except faults.or_tensorflows(FileNotFoundError, name="NotFoundError"):
        return Span(path, 0, 0, 0), "the file is missing."
    except faults.or_tensorflows() as error:
        return Span(path, 0, 0, 0), one_line(error)


def _survey_plain(path: str) -> tuple[Span, str | None]:
    found = framing.scan(path)
    span = Span(path, 0, found.record_count, found.whole_records, found.compression)
    problem = (
        f"nothing can be read from byte {found.boundaries[-1]:,} on: the file is cut short, a "
        "record's header fails its checksum (CRC), or this is no TFRecord file."
    )
    return span, problem if found.is_damaged else None


def _survey_array_record(path: str) -> tuple[Span, str | None]:
    from dlimp._formats.records import containers

    reader = containers.open_array_record(path)
    if not reader.ok():
        return Span(path, 0, 0, 0), "the file is cut short, or its index is damaged."
    return Span(path, 0, reader.num_records(), reader.num_records()), None


@dataclass(frozen=True)
class Fault:
    path: str
    problem: str
    # The episodes that it touches, if any, and the first one's place in the file.
    split: str = ""
    episodes: range = range(0)
    part: str = ""

    def __str__(self) -> str:
        split = "" if self.split == ALL else f"{self.split} "
        place = f"{split}{episode_range(self.episodes)}{f' ({self.part})' if self.part else ''}: "
        return one_line(f"{self.path}: {place if self.episodes else ''}{self.problem}")
