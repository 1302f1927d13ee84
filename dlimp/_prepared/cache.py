"""The cache on disk: a folder for each dataset and set of options, and in it a file for each take.

A take is one camera of one episode. `KEY.images` is named by what the source holds for it, and
depends on nothing else, so every host makes the same references. It is a TFRecord file: records of
images end to end, and last a listing of them. `catalog.json` says which takes each episode has.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import filelock
import google_crc32c

from dlimp._base import references, storage
from dlimp._base.schema import Encoding
from dlimp._base.storage import PREPARED_SUFFIX
from dlimp._formats.records import framing
from dlimp._media.images import ImageOptions

VERSION = 1
_CATALOG, _LOCK = "catalog.json", ".lock"
_FOLDER_NAME = re.compile(r".*-[0-9a-f]{16}", re.DOTALL)
_RECORD_BYTES = 2**23
# Where ranks leave what they have done for each other.
SHARED = ".shared"


class Take(NamedTuple):
    key: str
    # Of its file, as references name it.
    shard_id: str
    size: int
    # The dtype, height, width and channels of its images, or None if it has only `""`. If they were
    # encoded as 4:4:4 JPEGs, their quality follows.
    pixels: list[Any] | None

    @property
    def encoding(self) -> Encoding:
        if self.pixels is None:
            return Encoding(is_padding=True)
        dtype, height, width, channels, *quality = self.pixels
        shape = (height, width, channels)
        return Encoding(dtype, *shape, shape, jpeg_quality=next(iter(quality), None))


class Entry(NamedTuple):
    """An episode. `stamp` changes with its files."""

    stamp: str
    # For each key that was looked at, its take, or None if it holds no images.
    takes: dict[str, Take | None]


@dataclass(frozen=True)
class Cache:
    folder: str

    @staticmethod
    def of(source: str, settings: Any, images: ImageOptions, cache_dir: Any) -> "Cache":
        """`settings` are those that decide which steps the source has."""
        source = storage.resolved(source)
        name = re.sub(r"\W+", "_", os.path.basename(source), flags=re.ASCII)[:64]
        digest = storage.digest_of([VERSION, source, settings, images.to_json()])
        return Cache(os.path.join(root_folder(cache_dir), f"{name}-{digest}"))

    def path_of(self, key: str) -> str:
        return os.path.join(self.folder, key + PREPARED_SUFFIX)

    def holds(self, take: Take) -> bool:
        return storage.size(self.path_of(take.key)) == take.size

    def sizes(self) -> dict[str, int]:
        """The bytes of each take's file, by its key."""
        return {
            file.name.removesuffix(PREPARED_SUFFIX): file.stat().st_size
            for file in os.scandir(self.folder)
            if file.name.endswith(PREPARED_SUFFIX)
        }

    @property
    def lock(self) -> str:
        """Whoever holds it may write the catalog, or clear the folder."""
        return os.path.join(self.folder, _LOCK)

    def read_catalog(self) -> tuple[dict[str, Any], dict[str, Entry]]:
        """What it was prepared from and how, and its episodes. A damaged one counts as empty."""
        with contextlib.suppress(AttributeError, LookupError, OSError, TypeError, ValueError):
            stored = storage.read_json(self.folder, _CATALOG)
            if stored["digest"] == storage.digest_of(stored["episodes"]):
                return stored["about"], {
                    name: Entry(stamp, {key: take and Take(*take) for key, take in takes.items()})
                    for name, (stamp, takes) in stored["episodes"].items()
                }
        return {}, {}

    def write_catalog(self, about: dict[str, Any], entries: dict[str, Entry]) -> None:
        stored = {"version": VERSION, "about": about, "digest": storage.digest_of(entries)}
        with storage.creating(os.path.join(self.folder, _CATALOG)) as file:
            file.write(json.dumps({**stored, "episodes": entries}).encode())

    def find(self, key: str) -> Take | None:
        """The take, if its file is there and whole."""
        with contextlib.suppress(LookupError, OSError, ValueError):
            found, listing = self._listing(key)
            return Take(key, found.digest, found.boundaries[-1], listing["pixels"])
        return None

    def write(self, key: str, images: Iterable[tuple[bytes, list[Any] | None]]) -> Take:
        """Stores each image as it comes, with its `pixels`."""
        ranges, pending, pixels = [], list[bytes](), None
        with storage.creating(self.path_of(key)) as file:
            offset = framing.HEADER.size
            for image, its_pixels in images:
                pixels = pixels or its_pixels
                ranges.append([offset, len(image), google_crc32c.value(image)])
                pending.append(image)
                offset += len(image)
                if offset - file.tell() > _RECORD_BYTES:
                    file.write(framing.framed(pending))
                    pending, offset = [], file.tell() + framing.HEADER.size
            listing = json.dumps({"version": VERSION, "pixels": pixels, "ranges": ranges})
            file.writelines([framing.framed(pending), framing.framed([listing.encode()])])
        take = self.find(key)
        if take is None:
            raise OSError(f"{self.path_of(key)} was removed while it was prepared.")
        return take

    def references(self, take: Take) -> list[bytes]:
        try:
            found, listing = self._listing(take.key)
            if found.digest != take.shard_id:
                raise ValueError
        except (LookupError, OSError, ValueError):
            raise OSError(
                f"{self.path_of(take.key)} is damaged, or gone as after `dlimp cache --clear`. "
                "Delete what is left of it, and load the dataset again to prepare it."
            ) from None
        return [
            references.Range(take.shard_id, *place).to_string() if place[1] else b""
            for place in listing["ranges"]
        ]

    def clear(self) -> None:
        """Raises if it is being prepared."""
        try:
            with filelock.FileLock(os.path.join(self.folder, _LOCK), timeout=0):
                for name in set(os.listdir(self.folder)) - {_LOCK}:
                    storage.remove(os.path.join(self.folder, name))
        except filelock.Timeout:
            raise OSError(f"Another process is preparing images in {self.folder}.") from None
        storage.remove(self.folder)

    def _listing(self, key: str) -> tuple[framing.Framing, dict[str, Any]]:
        found = framing.scan(self.path_of(key))
        start, stop = found.boundaries[-2:]
        with open(self.path_of(key), "rb") as file:
            file.seek(start + framing.HEADER.size)
            record = file.read(stop - start - framing.FRAME_BYTES)
        if found.is_damaged or framing.checksum([record]) != found.checksums[-1]:
            raise ValueError
        return found, json.loads(record)


def root_folder(cache_dir: Any) -> str:
    return os.path.join(storage.cache_folder(cache_dir), "prepared")


def held(cache_dir: Any) -> list[Cache]:
    root = root_folder(cache_dir)
    folders = (os.path.join(root, n) for n in storage.names_in(root) if _FOLDER_NAME.fullmatch(n))
    return [Cache(folder) for folder in folders if os.path.isfile(os.path.join(folder, _CATALOG))]
