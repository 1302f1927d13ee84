"""The core: one pure function from positions to finished batches, which can be pickled."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dlimp._base import faults, trees
from dlimp._base.keys import DATASET_INDEX, FRAME_INDEX
from dlimp._base.storage import is_remote
from dlimp._base.trees import Path, Tree
from dlimp._formats import fetching
from dlimp._media import decoding, images, kernels
from dlimp._media.rendering import Rendering
from dlimp._table.gather import FrameSpec
from dlimp._table.sequence import FrameSequence


class _Camera:
    """The images of one key in many batches, along one axis."""

    def __init__(self, path: Path, rendering: Rendering, given: np.ndarray, seeds: Any) -> None:
        self.path, self.rendering, self.has_strings = path, rendering, given.dtype == object
        self.window = given.shape[1 : None if self.has_strings else -3]
        self.per_row = math.prod(self.window)
        self.given = given.reshape(len(given) * self.per_row, *given.shape[1 + len(self.window) :])
        self.seeds = seeds.astype(np.int64).repeat(self.per_row, 0) if rendering.trains else None
        self.is_left = np.full(len(self.given), self.has_strings)
        self.native = self.as_native(self.given, slice(None))

    def as_native(self, strings: np.ndarray, part: slice) -> kernels.Strings | None:
        how = self.rendering.native if self.rendering.encoding.channels == 3 else None
        if not (how and self.has_strings) or kernels.reason_unused():
            return None
        return kernels.Strings(how, strings.tolist(), self.seeds_of(part), self.is_left[part])

    def seeds_of(self, part: slice) -> Any:
        return None if self.seeds is None else self.seeds[part]


class Gathered(NamedTuple):
    """Many batches end to end, whose numbers are finished."""

    values: Tree
    cameras: list[_Camera]


class Draft(NamedTuple):
    """One of those batches, whose images are still to do."""

    gathered: Gathered
    rows: range
    # For each camera, its finished images along one axis.
    images: list[np.ndarray]


class _Part(NamedTuple):
    """Some of a camera's images, and where they go."""

    camera: _Camera
    numbers: slice
    out: np.ndarray


@dataclass(frozen=True)
class Batching:
    spec: FrameSpec
    size: int
    # A recipe's steps on numbers, for any number of frames.
    numbers: Callable[[Tree], Tree] | None
    renderings: Mapping[Path, Rendering]
    transform: Callable[[Tree], Any] | None = None

    @functools.cached_property
    def fetched(self) -> list[Path]:
        """The keys whose images are delivered encoded."""
        return [path for path in self.spec.lazy_paths() if path not in self.renderings]

    @functools.cached_property
    def _local(self) -> kernels.Packed:
        files = fetching.split(self.spec.shards)[0]
        return kernels.packed_shards({k: f for k, f in files.items() if not is_remote(f.path)})

    def gathered(self, sequence: FrameSequence, starts: range) -> Gathered:
        """The batches that begin at these positions."""
        return self._gathered_at(sequence, sequence.own_positions(np.array(starts), self.size))

    def at(self, sequence: FrameSequence, positions: np.ndarray) -> Any:
        """One finished batch of up to `size` frames, made in the caller's thread."""
        (draft,) = self.drafts(self._gathered_at(sequence, positions))
        self.fill(draft, draft.rows)
        return self.finished(draft)

    def _gathered_at(self, sequence: FrameSequence, positions: np.ndarray) -> Gathered:
        given = self.spec.gather(sequence, positions)
        cameras = [_Camera(p, one, given[p], given["_seed",]) for p, one in self.renderings.items()]
        values = trees.nest(given.items())
        return Gathered(self.numbers(values) if self.numbers else values, cameras)

    def drafts(self, gathered: Gathered, empty: Any = np.empty) -> Iterator[Draft]:
        count = len(gathered.values["_seed"])
        for first in range(0, count, self.size):
            rows = range(first, min(first + self.size, count))
            yield Draft(gathered, rows, [empty(*self._form(one, rows)) for one in gathered.cameras])

    def fill(self, draft: Draft, rows: range) -> None:
        """Makes the images of some of its rows. For prepared ones that is a single native call."""
        parts, jobs = [], []
        for camera, whole in zip(draft.gathered.cameras, draft.images, strict=True):
            first, count = rows.start * camera.per_row, len(rows) * camera.per_row
            out = whole[first - draft.rows.start * camera.per_row :][:count]
            parts.append(part := _Part(camera, slice(first, first + count), out))
            if camera.native:
                jobs.append(camera.native.job(first, out))
            elif not camera.has_strings:
                camera.rendering.apply(
                    camera.given[part.numbers], camera.seeds_of(part.numbers), out
                )
        if (jobs and not kernels.augment_strings(jobs, self._local)) or len(jobs) < len(parts):
            self._fetch_and_render(draft, [part for part in parts if part.camera.has_strings])
        if self.fetched:
            values = dict(trees.leaves(draft.gathered.values))
            strings = [values[path][rows.start : rows.stop] for path in self.fetched]
            for given, found in zip(strings, self._resolved(strings), strict=True):
                given[...] = found

    def finished(self, draft: Draft) -> Any:
        batch = _sliced(draft.gathered.values, slice(draft.rows.start, draft.rows.stop))
        for camera, done in zip(draft.gathered.cameras, draft.images, strict=True):
            shape = (len(draft.rows), *camera.window, *done.shape[1:])
            functools.reduce(dict.__getitem__, camera.path[:-1], batch)[camera.path[-1]] = (
                done.reshape(shape)
            )
        for path in self.fetched:
            # The other batches would otherwise keep these images alive.
            holder = functools.reduce(dict.__getitem__, path[:-1], batch)
            holder[path[-1]], given = holder[path[-1]].copy(), holder[path[-1]]
            given[...] = b""
        if self.transform is None:
            return batch
        with faults.noting(lambda: f"The transform was given {_named(draft, draft.rows)}."):
            return self.transform(batch)

    def _resolved(self, strings: list[np.ndarray], use: Any = None) -> list[np.ndarray]:
        return fetching.resolve(strings, self.spec.shards, use)

    def _fetch_and_render(self, draft: Draft, parts: list[_Part]) -> None:
        users = collections.defaultdict(list)
        lefts = [np.flatnonzero(part.camera.is_left[part.numbers]) for part in parts]
        wanted = [
            part.camera.given[part.numbers][left] for part, left in zip(parts, lefts, strict=True)
        ]
        for part, left, strings in zip(parts, lefts, wanted, strict=True):
            for number, string in zip(left.tolist(), strings, strict=True):
                users[string].append((part, number))

        def use(reference: bytes, frame: Any) -> bytes:
            """Pixels are rendered while they are in the processor's cache."""
            if isinstance(frame, bytes):
                return frame
            for part, number in users[reference]:
                _render(draft, part, number, frame)
            return b""

        for part, left, found in zip(parts, lefts, self._resolved(wanted, use), strict=True):
            strings = np.full(len(part.out), b"", object)
            strings[left] = found
            if native := part.camera.as_native(strings, part.numbers):
                kernels.augment_strings([native.job(0, part.out)], self._local)
            for number in np.flatnonzero(part.camera.is_left[part.numbers]).tolist():
                _render(draft, part, number, strings[number])

    def _form(self, camera: _Camera, rows: range) -> tuple[tuple[int, ...], str]:
        """The shape and the dtype of its images in a batch."""
        encoding = camera.rendering.encoding
        size: Any = camera.rendering.size or encoding.shape[:2]
        if None in size:
            strings = camera.given[rows.start * camera.per_row : rows.stop * camera.per_row]
            size, first = encoding.sample_shape[:2], next(filter(None, strings), b"")
            # A fault in it is reported when it is rendered.
            with contextlib.suppress(*decoding.FAULTS):
                size = decoding.opened(self._resolved([np.array([first], object)])[0][0]).size[::-1]
        return (len(rows) * camera.per_row, *size, encoding.channels or 3), encoding.dtype


def _render(draft: Draft, part: _Part, number: int, frame: Any) -> None:
    camera, at = part.camera, part.numbers.start + number
    key, encoding = trees.join(camera.path), camera.rendering.encoding
    camera.is_left[at] = False
    if not len(frame):
        part.out[number] = 0
        return
    try:
        is_pixels = not isinstance(frame, bytes) and frame.dtype == encoding.dtype
        if not (is_pixels and frame.shape[2:] == (encoding.channels,)):
            frame = decoding.decoded(images.lossless(frame), key, encoding)
        camera.rendering.apply(
            frame[None], camera.seeds_of(slice(at, at + 1)), part.out[number, None]
        )
    except decoding.FAULTS as error:
        raise ValueError(
            f"Key {key!r} has no usable image in {_named(draft, [at // camera.per_row])}: {error}. "
            "`dlimp verify` finds all that are damaged."
        ) from error


def _sliced(tree: Tree, rows: slice) -> Tree:
    return {
        key: _sliced(one, rows) if type(one) is dict else one[rows] for key, one in tree.items()
    }


def _named(draft: Draft, rows: Any) -> str:
    """Some of its frames, by the keys that the tables have kept."""
    names, values = (
        {FRAME_INDEX: "frame", "_traj_index": "episode", DATASET_INDEX: "table"},
        draft.gathered.values,
    )
    frames = (
        " of ".join(f"{names[k]} {values[k][row]}" for k in names if k in values) for row in rows
    )
    return ", ".join(itertools.islice(frames, 3)) + (" and more" if len(rows) > 3 else "")
