"""The state of a pipeline that passes on every frame of its tables: one position."""

import contextlib
import functools
import itertools
import operator
from typing import Any

import tensorflow as tf

from dlimp._base import exiting
from dlimp._media import kernels
from dlimp._table import prefetch
from dlimp._table.batches import Batching
from dlimp._table.sampling import Place
from dlimp._table.sequence import HORIZON
from dlimp._tf import lineage
from dlimp._tf.iteration import known

# Stages whose count of elements tells how many frames they took.
_COUNTABLE = ("Batch", "Map", "Options", "Prefetch", "Take")


class Positions:
    """Converts between the steps of an iterator and positions in the sequence of `from_tables`."""

    def __init__(self, frames: Any, stages: list[tf.data.Dataset]) -> None:
        self._frames, self._stages = frames, stages
        # Where the iterator was last started.
        self._place = Place(frames.sequence.seed, 0, frames.start)
        sizes = [lineage.setting(s, "batch_size") if _is(s, "Batch") else 1 for s in stages]
        # How far one element moves the position: of the source, and then of each stage.
        self._strides = list(itertools.accumulate(sizes, operator.mul, initial=frames.stride))

    @staticmethod
    def of(dataset: tf.data.Dataset) -> "Positions | None":
        *later, source = lineage.stages(dataset)
        origin = lineage.origin_of(source)
        if not (origin and origin.frames) or known.unknown_option(dataset):
            return None
        for stage in later:
            if lineage.kind(stage) not in _COUNTABLE or known.unknown_stage(stage):
                return None
        return Positions(origin.frames, later[::-1])

    def identity(self) -> Any:
        return self._frames.identity()

    def state(self, step: int) -> dict[str, Any]:
        place = self._place
        position = place.position + (step - place.step) * self._strides[-1]
        return Place(place.seed, place.first, min(position, self._last_delivered()), step).to_json()

    def start_of(self, epoch: int) -> dict[str, Any]:
        """The state before that pass, if each goes on in the sequence where the last has ended."""
        first = epoch * self._span()
        return Place(self._place.seed, first, first or self._frames.start).to_json()

    @property
    def epoch(self) -> int:
        return self._place.first // (self._span() or HORIZON)

    def resume(self, state: Any) -> tf.data.Dataset:
        """The pipeline from the state's position on."""
        self._place = self._frames.place_in(state)
        return _with_stages(self._remaining().dataset(), self._stages)

    def from_core(self) -> tuple[prefetch.Tasks, Any] | None:
        """The core's batches, if a recipe is all that comes before `batch`, and is quicker there.

        The second value turns a dataset of those into the rest of the pipeline, if there is any.
        """
        at = next((n for n, stage in enumerate(self._stages) if _is(stage, "Batch")), 0)
        maps = [stage for stage in self._stages[:at] if _is(stage, "Map")]
        if self._frames.batch_size or len(maps) != 1 or not (call := lineage.recipe_of(maps[0])):
            return None
        frames, batch, later = self._remaining(), self._stages[at], self._stages[at + 1 :]
        # It refuses a user's own augmentation, which only TensorFlow can run.
        with contextlib.suppress(ValueError):
            size, drops = (
                lineage.setting(batch, name) for name in ("batch_size", "drop_remainder")
            )
            batching = Batching(
                frames.spec, size, *call(frames.spec.specs, frames.spec.encodings())
            )
            if (
                all(one.native for one in batching.renderings.values())
                and not kernels.reason_unused()
            ):
                workers = prefetch.default_workers(frames)
                tasks = prefetch.batches(batching, frames, frames.starts(size, drops), workers)
                has_more = any(_is(stage, "Map") or _is(stage, "Batch") for stage in later)
                rest = functools.partial(_after_core, batch.element_spec, later)
                return tasks, rest if has_more else None
        return None

    def _remaining(self) -> Any:
        return self._frames.from_place(self._place, self._end(self._place))

    def _span(self) -> int:
        """How far each pass lies from the last. A `take` of unshuffled frames stays in place."""
        if not self._frames.is_endless:
            return int(self._frames.sequence.end)
        end = self._end(Place(0, 0, self._frames.start))
        return end if self._frames.sequence.shuffle and end < HORIZON else 0

    def _end(self, place: Place) -> int:
        """Where the sequence ends, or a `take` ends it in a run that was never stopped."""
        end, hosts = (
            min(place.first + self._frames.sequence.end, HORIZON),
            self._frames.sequence.hosts,
        )
        for stage, stride in zip(self._stages, self._strides[1:], strict=True):
            if _is(stage, "Take") and (count := lineage.setting(stage, "count")) >= 0:
                left = (place.first or self._frames.start) + count * stride - place.position
                # In whole rounds, so that all hosts take equally many frames.
                end = min(end, place.position + left + -left % hosts)
        return max(end, place.position)

    def _last_delivered(self) -> int:
        """The position after the last element, which leaves out any remainder that is dropped."""
        drops = [_is(s, "Batch") and lineage.setting(s, "drop_remainder") for s in self._stages]
        left, part = self._end(self._place) - self._place.position, self._frames.sequence.hosts
        for stride, is_dropped in zip(
            self._strides, [self._frames.drop_remainder, *drops], strict=True
        ):
            if is_dropped:
                left = min(left, (left + -left % part) // stride * stride)
            part = stride
        return self._place.position + left


def _after_core(spec: Any, stages: list[tf.data.Dataset], take: Any) -> tf.data.Dataset:
    def batches() -> Any:
        with contextlib.suppress(StopIteration):
            while True:
                with exiting.awaited():
                    batch = take()
                yield batch

    return _with_stages(tf.data.Dataset.from_generator(batches, output_signature=spec), stages)


def _with_stages(dataset: tf.data.Dataset, stages: list[tf.data.Dataset]) -> tf.data.Dataset:
    """A `take` is left out, since the frames end where it would."""
    for stage in stages:
        dataset = dataset if _is(stage, "Take") else lineage.repeated_on(stage, dataset)
    return dataset


def _is(stage: tf.data.Dataset, kind: str) -> bool:
    return lineage.kind(stage) == kind
