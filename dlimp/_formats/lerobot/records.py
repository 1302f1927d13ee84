"""An encoded episode in an unfinished write, which does not know its place in the dataset yet.

A record is the length of a JSON header, the header, the parts whose sizes it lists, and a checksum.
"""

import json
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np

from dlimp._base import storage
from dlimp._base.episodes import Episode
from dlimp._base.keys import METADATA, RECORDED_INDEX
from dlimp._base.schema import Encoding
from dlimp._formats.lerobot import features
from dlimp._formats.lerobot.cameras import Camera
from dlimp._formats.lerobot.parquet import pa
from dlimp._media.encoders import Clip

VERSION = 1
_NUMBER = struct.Struct("<I")
# What version 1 stores of a `Clip`.
_CLIP_KEYS = ("count", "lead", "codec", "pixel_format", "decoder", "delay", "starts_afresh")


@dataclass(frozen=True)
class Record:
    """Its dicts and columns go by `/`-joined key."""

    length: int
    # The keys whose strings are not UTF-8.
    binary: list[str]
    cameras: dict[str, Camera]
    # A row for each step, and one for the whole episode.
    steps: Any = None
    metadata: Any = None


def encode(episode: Episode) -> bytes:
    steps, metadata, cameras, parts = dict[str, Any](), dict[str, Any](), {}, list[bytes]()
    for column in episode.columns:
        camera: Camera | None = column.camera
        if not (camera and camera.clip):
            table = metadata if column.path[0] == METADATA else steps
            table[column.key] = features.to_arrow(column.rows)
        if camera:
            clip = camera.clip
            cameras[column.key] = {
                "pixels": [camera.encoding.dtype, *camera.encoding.shape],
                "clip": clip and {key: getattr(clip, key) for key in _CLIP_KEYS},
                "settings": dict(camera.settings),
                "channels": len(camera.histogram),
            }
            histogram = zlib.compress(camera.histogram.astype("<f8").tobytes(), 1)
            parts += [histogram, clip.contents if clip else b""]
    if (recorded := episode.gapped_steps) is not None:
        steps[RECORDED_INDEX] = features.to_arrow(recorded)
    parts += map(_serialized, (steps, metadata))
    strings = (c for c in episode.columns if c.rows.dtype == object and not c.camera)
    header = {
        "length": episode.length,
        "binary": [column.key for column in strings if not features.is_text(column.rows)],
        "cameras": cameras,
        "sizes": list(map(len, parts)),
    }
    text = json.dumps(header).encode()
    body = b"".join([_NUMBER.pack(len(text)), text, *parts])
    return body + _NUMBER.pack(google_crc32c.value(body))


def read(path: str, count: int, *, headers_only: bool = False) -> Iterator[Record]:
    """The `count` records of a shard. With `headers_only` they lack rows, packets and pixels."""
    with storage.open_binary(path) as file:
        for _ in range(count):
            try:
                yield _next(file, headers_only)
            except (KeyError, TypeError, ValueError, struct.error):
                raise ValueError(f"{path} is damaged. Delete it, and write again.") from None


def _next(file: Any, headers_only: bool) -> Record:
    start = file.read(_NUMBER.size)
    text = file.read(_NUMBER.unpack(start)[0])
    header = json.loads(text)
    if headers_only:
        file.seek(file.tell() + sum(header["sizes"]) + _NUMBER.size)
        cameras = {key: _camera(stored, b"", b"") for key, stored in header["cameras"].items()}
        return Record(header["length"], header["binary"], cameras)
    parts = [file.read(size) if size else b"" for size in header["sizes"]]
    if _NUMBER.unpack(file.read(_NUMBER.size))[0] != _checksum([start, text, *parts]):
        raise ValueError
    cameras = {
        key: _camera(stored, *parts[2 * number : 2 * number + 2])
        for number, (key, stored) in enumerate(header["cameras"].items())
    }
    tables = (pa.ipc.open_stream(part).read_all() for part in parts[-2:])
    return Record(header["length"], header["binary"], cameras, *tables)


def _camera(stored: dict[str, Any], histogram: bytes, contents: bytes) -> Camera:
    counts = np.frombuffer(histogram and zlib.decompress(histogram), "<f8")
    return Camera(
        Encoding(*stored["pixels"]),
        stored["clip"] and Clip(contents, **stored["clip"]),
        stored["settings"],
        counts.reshape(stored["channels"], len(counts) // stored["channels"]),
    )


def _serialized(columns: dict[str, Any]) -> bytes:
    table, output = pa.table(columns), pa.BufferOutputStream()
    with pa.ipc.new_stream(output, table.schema) as stream:
        stream.write_table(table)
    return bytes(output.getvalue())


def _checksum(parts: Iterable[bytes]) -> int:
    crc = 0
    for part in parts:
        crc = google_crc32c.extend(crc, part)
    return crc
