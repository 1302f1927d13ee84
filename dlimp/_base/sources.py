"""The protocols for reading and writing episodes, and the values that formats hand over."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from dlimp._base.corrections import Corrections
from dlimp._base.episodes import Column, Episode
from dlimp._base.keys import METADATA, Key, is_selected
from dlimp._base.schema import Field, Fields, Schema

ORIGIN = (METADATA, "converted_from")


@dataclass(frozen=True)
class Handle:
    """Where one episode lies. It is small enough to send to a worker."""

    path: str
    # Tells apart the episodes of one file.
    part: str = ""
    # Whatever else its format needs to read it.
    details: Any = None
    # The input in which it was found, for formats that record `origin`.
    root: str = ""
    # Any files besides `path` that it is read from.
    files: tuple[str, ...] = ()
    # Its split, if that is another than `find` lists it under. References count episodes in the
    # order of that listing, so it must never change.
    split: str = field(default="", repr=False)
    # Its number in the dataset's own files, if they give it one.
    number: int | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"{self.path} ({self.part})" if self.part else self.path

    @property
    def origin(self) -> str:
        """From the input folder on, so that the output does not depend on where that lay."""
        is_inside = self.root and self.root != self.path
        name = os.path.relpath(self.path, self.root) if is_inside else os.path.basename(self.path)
        return f"{name} {self.part}".strip()


@dataclass(frozen=True)
class Deferred:
    """A value that is read only if its key is wanted."""

    load: Callable[[], Any]
    # Its number of rows, for formats that leave open which arrays have a time axis.
    length: int | None = None

    @staticmethod
    def refusing(reason: str, length: int | None = None) -> "Deferred":
        """For a key that cannot be read, which is no fault of the episode unless it is wanted."""

        def refuse() -> None:
            raise ValueError(reason)

        return Deferred(refuse, length)


@dataclass(frozen=True)
class Frames:
    """A camera whose frames can be read one by one."""

    # For each step, a number by which `read` finds its frame, such as a row or a timestamp.
    positions: Callable[[], Sequence[int]]
    # Pixels or an encoded image for each of some positions. Ascending ones are the quickest.
    read: Callable[[Sequence[int]], Iterator[np.ndarray | bytes]]
    length: int | None = None
    # For video: its file, and for some positions, checksums of the packets that they need.
    path: str = ""
    checksums: Callable[[Sequence[int]], Sequence[int] | None] = lambda _: None
    # LeRobot's settings of video that may be copied, whose positions are its packets' times.
    video_settings: Mapping[str, Any] | None = None
    # Whether its layout is known to hold red and blue swapped.
    is_bgr: bool = False
    # How many of them the episode keeps, if its last observation is dropped.
    kept: int | None = None
    # For video, the ranges of its file that these positions need, or None if that is not known.
    ranges: Callable[[Sequence[int]], list[Any] | None] = lambda _: None

    def __iter__(self) -> Iterator[np.ndarray | bytes]:
        return self.read(self.positions())


Splits = dict[str, Sequence[Handle]]
Values = Iterator[tuple[Key, Any]]


@dataclass(frozen=True)
class Options:
    """What formats need to know in order to list and read episodes."""

    skip_missing: bool = False
    # Whether a missing file is an error only of the episodes that need it, when they are read.
    # Unlike `skip_missing`, it leaves every episode its number.
    defers_missing: bool = False
    # Globs on the keys that the user asks for, or None for whatever is there.
    keys: Sequence[str] | None = None
    drop: Sequence[str] = ()
    metadata: Sequence[str] = ()
    last_action: str | None = None
    captions: str | None = None
    depth: int = 5
    aspect_ratio: bool = False
    label_path: str | None = None
    topics: Mapping[str, str] = field(default_factory=dict)
    reference: str | None = None
    rate: float | None = None
    max_age: float | None = None
    # For a conversion, which leaves nothing out unless `skip_missing` is set.
    takes_all: bool = False
    # For reading in place. A conversion makes its own, since it knows keys by their new names too.
    corrections: Corrections = field(default_factory=Corrections)

    def alignment(self) -> dict[str, Any]:
        """Those that decide which steps a bag has, as JSON holds them."""
        rate, max_age = (None if x is None else float(x) for x in (self.rate, self.max_age))
        return {
            "topics": dict(self.topics),
            "reference": self.reference,
            "rate": rate,
            "max_age": max_age,
        }

    def wants(self, key: Key) -> bool:
        return is_selected(key, ["*"] if self.keys is None else self.keys) and not is_selected(
            key, self.drop
        )


class Reader(Protocol):
    """What a format's module offers.

    It may also have `describe(root, handles) -> Schema`, and `identities(root, handles)`, which
    gives the identity that a conversion stored for each handle, or `""`.
    """

    def find(self, root: str, options: Options) -> Splits:
        """Lists the episodes of each split, and reads little."""

    def read(self, handle: Handle, opened: contextlib.ExitStack) -> Values:
        """The episode's keys and values. Costly values are `Deferred` or `Frames`.

        Files that those need stay open in `opened`.
        """


class EpisodeSource(Protocol):
    """Random access to the episodes of one split. It can be pickled, and used by many threads."""

    @property
    def schema(self) -> Schema: ...

    @property
    def files(self) -> Sequence[str]: ...

    def __len__(self) -> int: ...

    def locate(self, index: int) -> Handle: ...

    def read(self, index: int, keys: Sequence[str] | None = None, lazy: bool = False) -> Episode:
        """With `lazy`, frames that would have to be decoded are references, for `fetch`."""

    def fetch(self, strings: Iterable[bytes]) -> list[bytes]:
        """The images of its own references. Other strings stay as they are."""


class Drafted(Protocol):
    """The finished shards of one split, which no reader sees yet."""

    def shard_path(self, number: int) -> str: ...

    def move_out(self, output: str, shards: Sequence[Any]) -> None: ...


class VideoMaker(Protocol):
    """Each method takes the `ImageOptions`, and gives a column that holds a whole camera."""

    def streamed(self, path: Key, frames: Iterable[Any], options: Any) -> Column:
        """Encodes a camera while it is read, since all its pixels may not fit in memory."""

    def copied(self, path: Key, frames: Frames, options: Any) -> Column | None:
        """The packets of the input's video. None if its frames must be encoded again."""


class RecordFormat(Protocol):
    """How a sink's episodes become bytes. Each worker gets a copy."""

    @property
    def video(self) -> VideoMaker | None:
        """None if it stores cameras as images."""

    @property
    def image_format(self) -> str:
        """That of colour images, unless the user chooses one."""

    def settings(self) -> Any:
        """Whatever shapes its records, as JSON."""

    def complete(self, episode: Episode) -> Episode:
        """Adds what the format requires of every episode."""

    def encode_images(self, column: Column, options: Any) -> tuple[Column, Field]:
        """A camera as the format holds it, given the `ImageOptions`, and what it decodes to."""

    def encode(self, episode: Episode) -> bytes:
        """The bytes that it adds to a shard, which end in a checksum. Its cameras are encoded."""

    def advice(self, fields: Fields, splits: Collection[str]) -> list[str]:
        """What those who read these fields back should know."""


@dataclass(frozen=True)
class OutputFlags:
    """Those of `dlimp convert` that a sink is made from. None stands for one that is not given."""

    appends: bool = False
    name: str | None = None
    lerobot_version: str | None = None
    video_codec: str | None = None
    crf: int | None = None
    image_format: str | None = None


class Output(Protocol):
    """The module of a format that can be written."""

    def for_conversion(
        self, folder: str, flags: OutputFlags, first_input: str
    ) -> "EpisodeSink": ...

    def files_in(self, folder: str) -> list[str]:
        """Those of its dataset in a conversion's output. What makes it a dataset comes first."""


class EpisodeSink(Protocol):
    """A dataset to write. Each split is drafted out of sight, and all are published together."""

    @property
    def root(self) -> str:
        """The folder that readers are given."""

    def record_format(
        self, about: Schema, videos: Callable[[], Mapping[Key, str]] = dict
    ) -> RecordFormat:
        """`videos` gives a file of each camera of the input that could be copied."""

    def label(self, split: str) -> str: ...

    def folder(self, split: str) -> str: ...

    def draft_folder(self, split: str) -> str: ...

    def manifest_path(self, split: str) -> str: ...

    def shard_name(self, split: str, number: int, count: int) -> str: ...

    def is_taken(self, split: str) -> bool: ...

    def expected_fields(self, splits: Iterable[str]) -> Fields:
        """Those that the splits which stay in the dataset impose."""

    def publish(self, manifests: Mapping[str, Any], drafts: Mapping[str, Drafted]) -> None:
        """Withdraws what these splits replace, brings their shards in, and lists them."""

    def held(self) -> dict[str, Any]:
        """The manifest of each split that it has. Raises for a dataset that it cannot extend."""

    def revise(self, about: Mapping[str, Any]) -> None:
        """Replaces what its manifests say of the whole dataset."""

    def extend(self, manifests: Mapping[str, Any], drafts: Mapping[str, Drafted]) -> None:
        """Adds the shards to those that it holds. A stop at any point leaves a whole dataset."""
