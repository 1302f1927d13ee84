"""The state of a pipeline that passes on every frame of its tables: one position."""

from typing import Any

import tensorflow as tf

from dlimp._core import lineage

# Stages whose count of elements tells how many frames they took.
_COUNTABLE = ("Batch", "Map", "Options", "Prefetch", "Take")


class Positions:
    """Converts between the steps of an iterator and positions in the sequence of `from_tables`."""

    def __init__(self, frames: Any, stages: list[tf.data.Dataset]) -> None:
        self._frames, self._stages = frames, stages
        self._seed, self._start, self._first_step = frames.sequence.seed, frames.start, 0
        # How many elements of the source one element of each stage is made of.
        self._sizes = [1]
        for stage in stages:
            is_batch = lineage.kind(stage) == "Batch"
            size = lineage.setting(stage, "batch_size") if is_batch else 1
            self._sizes.append(self._sizes[-1] * size)

    @staticmethod
    def of(dataset: tf.data.Dataset) -> "Positions | None":
        *later, source = lineage.stages(dataset)
        origin = lineage.origin_of(source)
        if not (origin and origin.frames) or dataset.options().deterministic is False:
            return None
        for stage in later:
            is_ordered = lineage.setting(stage, "deterministic") != "false"
            if lineage.kind(stage) not in _COUNTABLE or not is_ordered:
                return None
        return Positions(origin.frames, later[::-1])

    def identity(self) -> Any:
        return self._frames.identity()

    def state(self, step: int) -> dict[str, Any]:
        taken = (step - self._first_step) * self._sizes[-1] * self._frames.stride
        end = max(self._start, self._frames.sequence.end)
        # In hexadecimal, since some readers of JSON round large numbers.
        return {"position": min(self._start + taken, end), "seed": f"{self._seed:x}"}

    def resume(self, step: int, position: int, saved_seed: str) -> tf.data.Dataset:
        """The pipeline from the state's position on. Without a seed, it takes the state's."""
        seed = int(saved_seed, 16)
        if self._frames.is_seeded and seed != self._frames.sequence.seed:
            raise ValueError("This state was saved with another seed. Give from_tables that one.")
        dataset = self._frames.at(position, seed).dataset()
        for stage, size in zip(self._stages, self._sizes[1:], strict=True):
            if lineage.kind(stage) != "Take":
                dataset = lineage.repeated_on(stage, dataset)
            elif (count := lineage.setting(stage, "count")) >= 0:
                dataset = dataset.take(max(0, count - step * self._sizes[-1] // size))
        self._seed, self._start, self._first_step = seed, position, step
        return dataset
