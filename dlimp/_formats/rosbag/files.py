"""The three kinds of file that hold messages, told apart by their first bytes."""

import collections
import contextlib
import os
import shutil
import sqlite3
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import cachetools

from dlimp._base import faults, storage
from dlimp._base.extras import require

rosbag1 = require("rosbags.rosbag1", extra="rosbag")
mcap = require("mcap.reader", extra="rosbag")
zstd = require(
    "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", extra="rosbag"
)

ZSTD = b"\x28\xb5\x2f\xfd"
# Unpacked files are kept up to this size in all, since a bag is opened again for each fetch.
_KEPT_BYTES = 2**32
_ROS_SCHEMAS = ("ros1msg", "ros2msg", "ros2idl", "omgidl")


class Channel(NamedTuple):
    """The messages of one type on one topic of a file."""

    id: int
    topic: str
    type: str
    # It is "cdr" in ROS 2, and "ros1" in ROS 1.
    encoding: str
    size: int
    # The type's text and its hash. Either is empty where the file lacks it.
    definition: str
    digest: str = ""


# A channel's id, the time of logging in nanoseconds, and the serialized message.
Record = tuple[int, int, bytes]


class File(NamedTuple):
    channels: list[Channel]
    start: int
    stop: int
    # It takes channels' ids, a start and an exclusive stop, and gives messages in order of time.
    records: Callable[[Sequence[int], int, int], Iterator[Record]]


def open_file(path: str, opened: ExitStack) -> File:
    name = os.path.basename(path)
    if (first := _first_bytes(path)).startswith(ZSTD):
        copy = _unpacked(path)
        # The stack holds on to the copy, which is deleted once nothing refers to it.
        opened.callback(lambda: copy)
        path, first = copy.file, _first_bytes(copy.file)
    if first.startswith(b"#ROSBAG"):
        return _open_ros1(path, opened)
    if first.startswith(b"\x89MCAP"):
        return _open_mcap(path, opened)
    if first.startswith(b"SQLite"):
        return _open_sqlite(path, opened)
    storage.refuse_pointer(path)
    raise ValueError(
        f"{name} does not begin as a ROS 1 bag, an MCAP file or an SQLite file does. Copy it again."
    )


def _first_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(8)


def _open_ros1(path: str, opened: ExitStack) -> File:
    reader = opened.enter_context(rosbag1.Reader(Path(path)))
    by_id = {c.id: c for c in reader.connections}

    def records(ids: Sequence[int], start: int, stop: int) -> Iterator[Record]:
        for connection, time, data in reader.messages([by_id[n] for n in ids], start, stop):
            yield connection.id, time, data

    channels = [
        Channel(c.id, c.topic, c.msgtype, "ros1", c.msgcount, c.msgdef.data) for c in by_id.values()
    ]
    return File(channels, reader.start_time, reader.end_time, records)


def _open_mcap(path: str, opened: ExitStack) -> File:
    """`rosbags` takes only MCAP files of the profile `ros2`."""
    reader = mcap.SeekingReader(opened.enter_context(storage.open_binary(path)), validate_crcs=True)
    try:
        summary = reader.get_summary()
    except Exception as error:
        if not faults.is_damage(error):
            raise
        raise ValueError(
            f"The end of {os.path.basename(path)} is missing or damaged. Finish its download, or "
            "if its recorder was killed, repair it with `mcap recover`."
        ) from error
    is_indexed = bool(summary and summary.chunk_indexes and summary.channels)

    def messages(**chosen: Any) -> Iterator[Any]:
        if is_indexed:
            yield from reader.iter_messages(**chosen)
            return
        # Sorting a file that has no index would load all of it into memory.
        with open(path, "rb") as file:
            stream = mcap.NonSeekingReader(file, validate_crcs=True)
            yield from stream.iter_messages(**chosen, log_time_order=False)

    if is_indexed and (counted := summary.statistics) and counted.channel_message_counts:
        known = {n: (summary.schemas.get(c.schema_id), c) for n, c in summary.channels.items()}
        sizes = collections.Counter(counted.channel_message_counts)
        times = [counted.message_start_time, counted.message_end_time]
    else:
        known, sizes, times = {}, collections.Counter(), []
        for schema, channel, message in messages():
            known[channel.id] = schema, channel
            sizes[channel.id] += 1
            times.append(message.log_time)

    def records(ids: Sequence[int], start: int, stop: int) -> Iterator[Record]:
        topics = {known[n][1].topic for n in ids}
        for _, channel, message in messages(topics=topics, starting_at=start, ending_before=stop):
            if channel.id in ids:
                yield channel.id, message.log_time, message.data

    channels = [_of_mcap(schema, channel, sizes[n]) for n, (schema, channel) in known.items()]
    return File(channels, min(times, default=0), max(times, default=0) + 1, records)


def _of_mcap(schema: Any, channel: Any, size: int) -> Channel:
    name = schema.name if schema else ""
    # ROS 1 leaves out the middle of a name such as `std_msgs/msg/String`.
    kind = name.replace("/", "/msg/") if name.count("/") == 1 else name
    text = (
        schema.data.decode(errors="replace") if schema and schema.encoding in _ROS_SCHEMAS else ""
    )
    return Channel(channel.id, channel.topic, kind, channel.message_encoding, size, text)


def _open_sqlite(path: str, opened: ExitStack) -> File:
    """`rosbags` refuses the whole file if the recorder could not define one of its types."""
    address = f"{Path(path).absolute().as_uri()}?immutable=1"
    database = sqlite3.connect(address, uri=True, check_same_thread=False)
    query = opened.enter_context(contextlib.closing(database)).execute
    defined = {}
    if query("SELECT 1 FROM sqlite_master WHERE name = 'message_definitions'").fetchall():
        rows = query(
            "SELECT topic_type, encoded_message_definition, type_description_hash "
            "FROM message_definitions WHERE encoding IN ('ros2msg', 'ros2idl')"
        )
        defined = {kind: (text, digest) for kind, text, digest in rows}
    sizes = dict(query("SELECT topic_id, count(*) FROM messages GROUP BY topic_id"))
    channels = [
        Channel(number, topic, kind, encoding, sizes.get(number, 0), *defined.get(kind, [""]))
        for number, topic, kind, encoding in query(
            "SELECT id, name, type, serialization_format FROM topics"
        )
    ]

    def records(ids: Sequence[int], start: int, stop: int) -> Iterator[Record]:
        return query(
            "SELECT topic_id, timestamp, data FROM messages WHERE timestamp >= ? AND timestamp < ? "
            f"AND topic_id IN ({','.join('?' * len(ids))}) ORDER BY timestamp, id",
            [start, stop, *ids],
        )

    start, stop = (
        query(f"SELECT {end}(timestamp) FROM messages").fetchone()[0] or 0 for end in ("min", "max")
    )
    return File(channels, start, stop + 1, records)


class _Unpacked:
    """A temporary copy of a file that zstd compressed whole, and in which no reader can seek."""

    def __init__(self, path: str) -> None:
        folder = tempfile.mkdtemp(prefix="dlimp-")
        self.file = os.path.join(folder, "bag")
        weakref.finalize(self, self._remove, folder, os.getpid())
        with zstd.open(path) as packed, open(self.file, "wb") as file:
            shutil.copyfileobj(packed, file)
            self.size = file.tell()

    @staticmethod
    def _remove(folder: str, owner: int) -> None:
        # A forked process must leave its parent's copies alone.
        if owner == os.getpid():
            shutil.rmtree(folder, ignore_errors=True)


_kept: Any = cachetools.LRUCache(_KEPT_BYTES, lambda copy: min(copy.size, _KEPT_BYTES))
_keeping = threading.Lock()


def _unpacked(path: str) -> _Unpacked:
    key = (storage.resolved(path), *storage.stamp(path))
    with _keeping:
        copy = _kept.get(key)
    if copy is None or not os.path.exists(copy.file):
        copy = _Unpacked(path)
        with _keeping:
            _kept[key] = copy
    return copy
