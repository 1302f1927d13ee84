"""The state of a pipeline that passes on every frame of its tables: one position."""

import itertools
import operator
from typing import Any

import tensorflow as tf

from dlimp._table.batching import batched_first
from dlimp._tf import lineage
from dlimp._tf.iteration import known

# Stages whose count of elements tells how many frames they took.
_COUNTABLE = ("Batch", "Map", "Options", "Prefetch", "Take")


class Positions:
    """Converts between the steps of an iterator and positions in the sequence of `from_tables`."""

    def __init__(self, frames: Any, stages: list[tf.data.Dataset]) -> None:
        self._frames, self._stages = frames, stages
        self._seed, self._start, self._first_step = frames.sequence.seed, frames.start, 0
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
        position = self._start + (step - self._first_step) * self._strides[-1]
        # In hexadecimal, since some readers of JSON round large numbers.
        return {"position": min(position, self._last_delivered()), "seed": f"{self._seed:x}"}

    def resume(self, step: int, position: int, saved_seed: str) -> tf.data.Dataset:
        """The pipeline from the state's position on. Without a seed, it takes the state's."""
        seed = int(saved_seed, 16)
        if self._frames.is_seeded and seed != self._frames.sequence.seed:
            raise ValueError("This state was saved with another seed. Give from_tables that one.")
        self._seed, self._start, self._first_step = seed, position, step
        return _with_stages(self._remaining().dataset(), self._stages)

    def batched_first(self) -> tf.data.Dataset | None:
        """The same elements with no step for each frame, if the stages before `batch` allow it."""
        at = next((n for n, stage in enumerate(self._stages) if _is(stage, "Batch")), None)
        if at is None or self._frames.batch_size:
            return None
        batches = batched_first(self._remaining(), self._stages[:at], self._stages[at])
        return None if batches is None else _with_stages(batches, self._stages[at + 1 :])

    def _remaining(self) -> Any:
        return self._frames.between(self._start, self._end(), self._seed)

    def _end(self) -> int:
        """Where the sequence ends, or a `take` ends it in a run that was never stopped."""
        end, hosts = self._frames.sequence.end, self._frames.sequence.hosts
        for stage, stride in zip(self._stages, self._strides[1:], strict=True):
            if _is(stage, "Take") and (count := lineage.setting(stage, "count")) >= 0:
                left = self._frames.start + count * stride - self._start
                # In whole rounds, so that all hosts take equally many frames.
                end = min(end, self._start + left + -left % hosts)
        return max(end, self._start)

    def _last_delivered(self) -> int:
        """The position after the last element, which leaves out any remainder that is dropped."""
        drops = [_is(s, "Batch") and lineage.setting(s, "drop_remainder") for s in self._stages]
        left, part = self._end() - self._start, self._frames.sequence.hosts
        for stride, is_dropped in zip(
            self._strides, [self._frames.drop_remainder, *drops], strict=True
        ):
            if is_dropped:
                left = min(left, (left + -left % part) // stride * stride)
            part = stride
        return self._start + left


def _with_stages(dataset: tf.data.Dataset, stages: list[tf.data.Dataset]) -> tf.data.Dataset:
    """A `take` is left out, since the frames end where it would."""
    for stage in stages:
        dataset = dataset if _is(stage, "Take") else lineage.repeated_on(stage, dataset)
    return dataset


def _is(stage: tf.data.Dataset, kind: str) -> bool:
    return lineage.kind(stage) == kind
