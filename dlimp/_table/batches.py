"""The core: one pure function from positions to finished batches, which can be pickled."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True)
class Draft:
    """A batch whose numbers are finished. Each of its parts of rows still has its images to do."""

    values: dict[Path, Any]
    # For the keys with images, the arrays that take the place of those in `values`.
    results: dict[Path, np.ndarray]

    def __len__(self) -> int:
        return len(self.values["_seed",])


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

    def gathered(self, sequence: FrameSequence, starts: range) -> dict[Path, Any]:
        """The numbers of the batches that begin at these positions, end to end."""
        values = self.spec.gather(sequence, sequence.own_positions(np.array(starts), self.size))
        return (
            dict(trees.leaves(self.numbers(trees.nest(values.items())))) if self.numbers else values
        )

    def drafts(self, gathered: Mapping[Path, Any]) -> Iterator[Draft]:
        for first in range(0, len(gathered["_seed",]), self.size):
            values = {path: value[first : first + self.size] for path, value in gathered.items()}
            results = {path: self._blank(path, values[path]) for path in self.renderings}
            yield Draft(values, results | {path: values[path].copy() for path in self.fetched})

    def fill(self, draft: Draft, rows: slice) -> None:
        """Nearly all of its time is spent outside Python's lock."""
        waiting = []
        for path, rendering in self.renderings.items():
            camera = _Camera(draft, path, rendering, rows)
            if camera.given.dtype != object:
                rendering.apply(camera.given, camera.seeds, camera.out)
            elif camera.natively(self._local):
                waiting.append(camera)
        if waiting:
            self._fetch_and_render(waiting)
        if self.fetched:
            strings = [draft.values[path][rows] for path in self.fetched]
            for path, found in zip(self.fetched, self._resolved(strings), strict=True):
                draft.results[path][rows] = found

    def finished(self, draft: Draft) -> Any:
        batch = trees.nest((draft.values | draft.results).items())
        if self.transform is None:
            return batch
        with faults.noting(lambda: f"The transform was given {_named(draft, range(len(draft)))}."):
            return self.transform(batch)

    def _resolved(self, strings: list[np.ndarray], use: Any = None) -> list[np.ndarray]:
        return fetching.resolve(strings, self.spec.shards, use)

    def _fetch_and_render(self, cameras: list["_Camera"]) -> None:
        users = collections.defaultdict(list)
        for camera in cameras:
            for number in np.flatnonzero(camera.is_left).tolist():
                users[camera.given[number]].append((camera, number))

        def use(reference: bytes, frame: Any) -> bytes:
            """Pixels are rendered while they are in the processor's cache."""
            if isinstance(frame, bytes):
                return frame
            for camera, number in users[reference]:
                camera.render(number, frame)
            return b""

        fetched = self._resolved([camera.given[camera.is_left] for camera in cameras], use)
        for camera, strings, places in zip(
            cameras, fetched, [c.places for c in cameras], strict=True
        ):
            camera.given = camera.given.copy()
            camera.given[places] = strings
            camera.natively(self._local)
            for number in np.flatnonzero(camera.is_left).tolist():
                camera.render(number, camera.given[number])

    def _blank(self, path: Path, given: np.ndarray) -> np.ndarray:
        rendering, has_strings = self.renderings[path], given.dtype == object
        encoding = rendering.encoding
        size: Any = rendering.size or encoding.shape[:2]
        if None in size:
            size, first = encoding.sample_shape[:2], next(filter(None, given.flat), b"")
            # A fault in it is reported when it is rendered.
            with contextlib.suppress(*decoding.FAULTS):
                size = decoding.opened(self._resolved([np.array([first], object)])[0][0]).size[::-1]
        leading = given.shape if has_strings else given.shape[:-3]
        return np.empty((*leading, *size, encoding.channels or 3), encoding.dtype)


class _Camera:
    """The images of one key in some rows of a batch, along one axis."""

    def __init__(self, draft: Draft, path: Path, rendering: Rendering, rows: slice) -> None:
        self._draft, self._path, self._rendering, self._first = draft, path, rendering, rows.start
        given, out = draft.values[path][rows], draft.results[path][rows]
        count, self._in_window = math.prod(out.shape[:-3]), math.prod(out.shape[1:-3])
        self.given = given.reshape(count, *given.shape[out.ndim - 3 :])
        self.out = out.reshape(count, *out.shape[-3:])
        self.seeds = None
        if rendering.trains:
            self.seeds = draft.values["_seed",][rows].astype(np.int64).repeat(self._in_window, 0)
        self.is_left = np.ones(count, bool)
        # Those that were left after the first native call.
        self.places = self.is_left

    def natively(self, shards: kernels.Packed) -> bool:
        """Returns whether any are left."""
        if (how := self._rendering.native) and self.out.shape[-1] == 3 and self.out.size:
            kernels.augment_strings(how, self.seeds, self.out, self.given, self.is_left, shards)
        self.places = self.is_left.copy()
        return bool(self.places.any())

    def render(self, number: int, frame: Any) -> None:
        encoding, place = self._rendering.encoding, slice(number, number + 1)
        self.is_left[number] = False
        if not len(frame):
            self.out[place] = 0
            return
        try:
            is_pixels = not isinstance(frame, bytes) and frame.dtype == encoding.dtype
            if not (is_pixels and frame.shape[2:] == (encoding.channels,)):
                frame = decoding.decoded(images.lossless(frame), encoding)
            seeds = None if self.seeds is None else self.seeds[place]
            self._rendering.apply(frame[None], seeds, self.out[place])
        except decoding.FAULTS as error:
            where = _named(self._draft, [self._first + number // self._in_window])
            raise ValueError(
                f"Key {trees.join(self._path)!r} has no usable image in {where}: {error}. "
                "`dlimp verify` finds all that are damaged."
            ) from error


def _named(draft: Draft, rows: Any) -> str:
    """Some of its frames, by the keys that the tables have kept."""
    names = {FRAME_INDEX: "frame", "_traj_index": "episode", DATASET_INDEX: "table"}
    known = {name: draft.values[key,] for key, name in names.items() if (key,) in draft.values}
    frames = (" of ".join(f"{name} {v[row]}" for name, v in known.items()) for row in rows)
    return ", ".join(itertools.islice(frames, 3)) + (" and more" if len(rows) > 3 else "")
