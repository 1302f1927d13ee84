"""Looks for faults in the values and images of episodes."""

import collections
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import loky
import numpy as np

from dlimp._base import notices, references
from dlimp._base.episodes import Column, Episode
from dlimp._base.keys import is_selected
from dlimp._base.limits import MAX_PIXELS
from dlimp._base.schema import Encoding
from dlimp._formats.registry import RLDS
from dlimp._formats.source import EpisodeError, Source
from dlimp._media import decoding, images
from dlimp._tools import stored_images
from dlimp._tools.reading import first_string
from dlimp._tools.suspects import Summary, summarised, thumbnail

# A thread's share. Video takes more, since each share is decoded from a keyframe.
_IMAGES_AT_ONCE, _FRAMES_AT_ONCE = 16, 128
_NUMBERS_SHOWN = 5
BLANK, _CUT_SHORT = "is blank throughout", "is never true, as if cut short,"


@dataclass
class Finding:
    """What one episode shows."""

    length: int = 0
    images: int = 0
    problems: list[str] = field(default_factory=list)
    # Each key that is odd but has no fault, with what is odd.
    oddities: list[tuple[str, str]] = field(default_factory=list)
    # The keys that are known to hold images.
    cameras: list[str] = field(default_factory=list)
    summary: Summary | None = None
    # The arguments of `warn_once`.
    said: list[Any] = field(default_factory=list)


class Checker:
    """A worker's job."""

    def __init__(self, source: Source, allow_nan: Sequence[str]) -> None:
        self._source, self._allow_nan = source, allow_nan
        self._encodings: dict[str, Encoding | None] = {}
        self._threads = loky.cpu_count()
        # Those of the episode that is being read.
        self._finding, self._thumbnails = Finding(), dict[str, list[np.ndarray | None]]()

    def __getstate__(self) -> dict[str, Any]:
        # Each core has a copy of its own.
        return vars(self) | {"_threads": 1}

    def __call__(self, indices: Sequence[int]) -> list[Finding]:
        with notices.holding() as said, ThreadPoolExecutor(self._threads) as pool:
            each = pool.map if self._threads > 1 else map
            found = [self._checked(one, each) for _, one in self._source.read_many(indices)]
        found[0].said = said
        return found

    def _checked(self, episode: Episode | EpisodeError, each: Any) -> Finding:
        if isinstance(episode, EpisodeError):
            return Finding(problems=[episode.cause])
        columns = [
            replace(one, rows=one.rows.astype(object))
            if one.rows.dtype == references.VIDEO
            else one
            for one in episode.columns
        ]
        episode = replace(episode, columns=columns)
        finding = self._finding = Finding(episode.length)
        self._thumbnails = {}
        try:
            finding.problems = list(self._in_episode(episode, each))
        except EpisodeError as error:
            finding.length, finding.problems = 0, [error.cause]
        finding.cameras = [key for key, encoding in self._encodings.items() if encoding]
        finding.summary = None if finding.problems else summarised(episode, self._thumbnails)
        return finding

    def _in_episode(self, episode: Episode, each: Any) -> Iterator[str]:
        for column in sorted(episode.columns, key=lambda column: column.key):
            has_steps = not column.is_ragged and len(column.rows) == episode.length
            for problem, rows in self._in_column(column, has_steps, each).items():
                steps = f" at step {listed(sorted(set(rows)))}" if has_steps else ""
                yield f"key {column.key!r} {problem}{steps}."
        if self._source.format == RLDS and episode.length:
            yield from self._in_flags(episode)

    def _in_flags(self, episode: Episode) -> Iterator[str]:
        columns = {column.key: column.rows for column in episode.columns}
        for key, step in (("is_first", 0), ("is_last", episode.length - 1)):
            values = columns.get(key)
            if values is None or values.dtype == object or values.size != episode.length:
                continue
            marked = np.flatnonzero(values).tolist()
            # Public datasets have such episodes.
            if key == "is_last" and not marked:
                self._finding.oddities.append((key, _CUT_SHORT))
            elif marked != [step]:
                found = f"true at step {listed(marked)}" if marked else "never true"
                yield (
                    f"key {key!r} is {found}, but must be true at step {step} alone. "
                    "`dlimp convert rlds --format rlds` sets it anew."
                )

    def _in_column(self, column: Column, has_steps: bool, each: Any) -> dict[str, list[int]]:
        """The rows that have each problem."""
        key, values = column.key, column.rows
        if values.dtype != object:
            axis = -1 if images.holds_images(column) else images.colour_axis(values, key)
            if has_steps and values.ndim == 4 and axis:
                pixels = np.moveaxis(values, axis, -1)
                self._keep_thumbnails(key, [thumbnail(key, image) for image in pixels])
            rows = self._not_finite(key, values)
            return {"has NaN or infinity": rows} if rows else {}
        encoding = self._encodings[key] = (
            self._encodings.get(key)
            or column.encoding
            or stored_images.find_encoding(values, key)
            or stored_images.find_encoding(first_string(self._source, values), key)
        )
        # An empty string stands for a missing camera.
        strings = list(dict.fromkeys(filter(None, values.flat)))
        if strings and encoding is None:
            return {}

        thumbnails: dict[bytes, np.ndarray | None] = {}
        by_string: dict[bytes, str | None] = {}

        def check(string: bytes, frame: Any) -> bytes:
            image = frame
            if not _needs_no_decoding(frame, encoding):
                frame = images.lossless(frame)
                image = stored_images.pixels(frame, key, encoding) if frame and encoding else None
            thumbnails[string] = None if image is None else thumbnail(key, image)
            by_string[string] = self._in_image(key, frame, image, encoding) if len(frame) else BLANK
            return b""

        def check_all(block: list[bytes]) -> None:
            # What is no reference comes back as it is.
            for string in filter(None, self._source.fetch(block, check)):
                check(string, string)

        count = _FRAMES_AT_ONCE if strings and references.parse(strings[0]) else _IMAGES_AT_ONCE
        list(each(check_all, (strings[n : n + count] for n in range(0, len(strings), count))))
        for view in np.ndindex(values.shape[1:]) if has_steps else ():
            frames = values[(slice(None), *view)]
            self._keep_thumbnails(f"{key}{list(view) or ''}", list(map(thumbnails.get, frames)))
        if values.size and all(problem == BLANK for problem in by_string.values()):
            self._finding.oddities.append((key, BLANK))
        self._finding.images += sum(map(bool, values.flat))
        problems = collections.defaultdict(list)
        for index, string in (
            np.ndenumerate(values) if {*by_string.values()} - {None, BLANK} else ()
        ):
            if (problem := by_string.get(string)) and problem != BLANK:
                problems[problem].append(index[0])
        return problems

    def _keep_thumbnails(self, camera: str, thumbnails: list[np.ndarray | None]) -> None:
        if any(one is not None for one in thumbnails):
            self._thumbnails[camera] = thumbnails

    def _in_image(
        self, key: str, string: bytes, image: np.ndarray | None, encoding: Any
    ) -> str | None:
        """Its problem, or `BLANK` if it is all of one colour."""
        if image is None and stored_images.is_too_large(string):
            return f"has an image over the limit of {MAX_PIXELS:,} pixels"
        if image is None and decoding.sniff([string], key):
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
        return BLANK if (image[0] == image[0, 0]).all() and (image == image[0]).all() else None

    def _not_finite(self, key: str, values: np.ndarray) -> list[int]:
        if values.dtype.kind in "biu" or is_selected(key, self._allow_nan):
            return []
        return np.flatnonzero(~np.isfinite(values).all(tuple(range(1, values.ndim)))).tolist()


def _needs_no_decoding(frame: Any, encoding: Encoding | None) -> bool:
    is_rgb = isinstance(frame, np.ndarray) and (frame.dtype, frame.shape[2:]) == (np.uint8, (3,))
    return is_rgb and bool(encoding and (encoding.dtype, encoding.channels) == ("uint8", 3))


def listed(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - _NUMBERS_SHOWN:,} more" if len(numbers) > _NUMBERS_SHOWN else ""
    return f"{', '.join(map(str, numbers[:_NUMBERS_SHOWN]))}{more}"
