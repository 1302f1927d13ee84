"""Finds bags, and gives the messages of one, whichever files they lie in."""

import collections
import contextlib
import heapq
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from dlimp._base import faults
from dlimp._base.extras import require
from dlimp._formats.finding import in_natural_order, walk
from dlimp._formats.registry import FORMATS
from dlimp._formats.rosbag.definitions import deserialize
from dlimp._formats.rosbag.files import Channel, File, open_file

yaml = require("ruamel.yaml", extra="rosbag")

_METADATA = "metadata.yaml"
_PACKED = (".zstd", ".zst")
_END_OF_TIME = 2**63 - 1


def bags_in(root: str) -> list[str]:
    found = [root] if os.path.isfile(root) else []
    for folder, _, names in () if found else walk(root):
        files = {n for n in names if n.lower().endswith(FORMATS["rosbag"].suffixes) and n[0] != "."}
        # Playing a compressed bag leaves an unpacked copy beside it.
        files -= {name + ending for name in files for ending in _PACKED}
        # A ROS 2 bag is a folder, which may hold several files, or by now none.
        is_bag = _METADATA in names and b"rosbag2" in Path(folder, _METADATA).read_bytes()
        found += [folder] if is_bag else [os.path.join(folder, name) for name in files]
    if not found:
        raise FileNotFoundError(f"{root} holds no ROS bags.")
    return in_natural_order(found)


def absolute(topic: str) -> str:
    return f"/{topic.removeprefix('/')}"


@contextlib.contextmanager
def open_bag(path: str) -> Iterator["Bag"]:
    with ExitStack() as opened:
        try:
            bag = Bag(path, opened)
        except Exception as error:
            if not faults.is_damage(error):
                raise
            raise ValueError(f"{path} cannot be read as a bag: {error}") from None
        yield bag


class Bag:
    def __init__(self, path: str, opened: ExitStack) -> None:
        self.path = path
        paths, listed = _read_metadata(path) if os.path.isdir(path) else ([_lone(path)], [])
        self._files = [open_file(file, opened) for file in paths]
        self._promised: collections.Counter[str] = collections.Counter()
        for channel in listed:
            self._promised[absolute(channel.topic)] += channel.size
        known = [*listed, *(channel for file in self._files for channel in file.channels)]
        # Of the files of a bag that was split, only some may define a type.
        texts = {c.type: c.definition for c in known if c.definition}
        digests = {c.type: c.digest for c in known if c.digest}
        self._channels: dict[str, list[tuple[File, Channel]]] = collections.defaultdict(list)
        for file in self._files:
            for one in file.channels:
                channel = one._replace(
                    topic=absolute(one.topic),
                    definition=one.definition or texts.get(one.type, ""),
                    digest=digests.get(one.type, ""),
                )
                self._channels[channel.topic].append((file, channel))

    def listing(self) -> str:
        spans = [(f.start, f.stop) for f in self._files if any(c.size for c in f.channels)]
        seconds = (max(s for _, s in spans) - min(s for s, _ in spans)) / 1e9 if spans else 1
        rows = (
            f"{topic} ({found[0][1].type}, {sum(c.size for _, c in found) / seconds:.3g} Hz)"
            for topic, found in sorted(self._channels.items())
        )
        return f"The topics of {self.path} are: {', '.join(rows)}."

    def type_of(self, topic: str) -> str:
        return self._channels_of(topic)[0][1].type

    def times(self, topics: Sequence[str]) -> dict[str, np.ndarray]:
        times: dict[str, list[int]] = {topic: [] for topic in topics}
        for channel, time, _ in self._records(topics):
            times[channel.topic].append(time)
        for topic, found in times.items():
            count = max(self._promised[topic], sum(c.size for _, c in self._channels_of(topic)))
            if len(found) < count:
                raise ValueError(f"It has only {len(found)} of its {count} messages on {topic}.")
        return {topic: np.sort(np.array(found, np.int64)) for topic, found in times.items()}

    def first_message(self, topic: str) -> Any:
        for channel, _, data in self._records([topic]):
            return deserialize(channel, data)
        raise ValueError(f"It has lost its messages on {topic}.")

    def messages_at(self, topic: str, times: Sequence[int]) -> Iterator[Any]:
        """For ascending times. Of several messages with one time, the last is taken."""
        first = 0
        # Far apart, they are looked up one by one, which reads only their own chunks.
        for last in [*np.flatnonzero(np.diff(times) > 1e9).tolist(), len(times) - 1]:
            stored = self._records([topic], int(times[first]), int(times[last]) + 1)
            latest, following = None, next(stored, None)
            for time in times[first : last + 1]:
                while following and following[1] <= time:
                    latest, following = following, next(stored, None)
                if not latest or latest[1] != time:
                    raise ValueError(
                        f"The message on {topic} at {time} ns is missing or out of order."
                    )
                yield deserialize(latest[0], latest[2])
            first = last + 1

    def _channels_of(self, topic: str) -> list[tuple[File, Channel]]:
        found = [(file, channel) for file, channel in self._channels.get(topic, ()) if channel.size]
        if not found:
            raise ValueError(f"It has no message on {topic}. {self.listing()}")
        return found

    def _records(
        self, topics: Sequence[str], start: int = 0, stop: int = _END_OF_TIME
    ) -> Iterator[tuple[Channel, int, bytes]]:
        wanted = [pair for topic in topics for pair in self._channels_of(topic)]

        def of_file(file: File) -> Iterator[tuple[Channel, int, bytes]]:
            by_id = {channel.id: channel for owner, channel in wanted if owner is file}
            for number, time, data in file.records(list(by_id), start, stop) if by_id else ():
                yield by_id[number], time, data

        return heapq.merge(*map(of_file, self._files), key=lambda record: record[1])


def _lone(path: str) -> str:
    """A file with no metadata, whose counts would show that messages are lacking."""
    if os.path.isfile(log := f"{path}-wal") and os.path.getsize(log):
        raise ValueError(
            f"Its recorder did not close it, so its last messages lie in {log}. To bring them "
            f"in, run: sqlite3 {path} 'PRAGMA wal_checkpoint(TRUNCATE)'"
        )
    return path


def _read_metadata(folder: str) -> tuple[list[str], list[Channel]]:
    """The files of a ROS 2 bag, and what its topics should hold."""
    try:
        text = Path(folder, _METADATA).read_text("utf-8")
        about = yaml.YAML(typ="safe").load(text)["rosbag2_bagfile_information"]
        names = [PurePosixPath(name).name for name in about["relative_file_paths"]]
        channels = []
        for entry in about["topics_with_message_count"]:
            topic, size = entry["topic_metadata"], int(entry["message_count"])
            digest = topic.get("type_description_hash") or ""
            channels.append(Channel(0, topic["name"], topic["type"], "", size, "", digest))
    except (KeyError, TypeError, ValueError, yaml.YAMLError) as error:
        raise ValueError(
            f"Its {_METADATA} is damaged ({error!r}). Write it anew with `ros2 bag reindex`."
        ) from None
    return [_stored_file(folder, name) for name in names], channels


def _stored_file(folder: str, name: str) -> str:
    """It may have been compressed or unpacked since it was listed."""
    plain = os.path.splitext(name)[0] if name.endswith(_PACKED) else name
    for stored in (name, plain, *(plain + ending for ending in _PACKED)):
        if os.path.isfile(path := os.path.join(folder, stored)):
            return path
    raise ValueError(f"Its file {name} is missing. Finish its download.")
