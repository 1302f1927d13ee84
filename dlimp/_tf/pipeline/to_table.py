"""A pipeline of trajectories as the contents of a frame table."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._base import trees
from dlimp._base.names import DatasetName
from dlimp._base.notices import warn_once
from dlimp._base.trees import Tree
from dlimp._table.build import Contents
from dlimp._table.targets import stored_marks
from dlimp._tf import lineage
from dlimp._tf.pipeline.fetch import unfetched_shards


def contents_of(dataset: tf.data.Dataset, known: Mapping[str, Any], name: Any) -> Contents:
    if lineage.is_endless(dataset):
        raise ValueError("to_table needs a dataset that ends. Call it before repeat().")
    if _is_random(dataset):
        warn_once(
            "to_table was given a pipeline that shuffles or draws with no seed, so each run and "
            "host may build another table. Give the loader shuffle=False and a seed."
        )
    if not isinstance(spec := dataset.element_spec, Mapping):
        raise ValueError(f"to_table needs trajectories that are dicts. Got {spec}.")
    for path, leaf in trees.leaves(spec):
        if not isinstance(leaf, tf.TensorSpec) or leaf.shape.rank == 0:
            raise ValueError(
                f"to_table needs dense values with a time axis, but key {trees.join(path)!r} is "
                f"{leaf}. Pad or repeat it, or drop it with select_keys."
            )
    origins, shards = lineage.origins(dataset), dict(unfetched_shards(dataset))
    # Episodes of several datasets have no name, and a rate only if they share it.
    names = {origin.name for origin in origins} if name is None else {DatasetName.of("", name)}
    rates = {getattr(origin.about(), "fps", None) for origin in origins}
    about = stored_marks((origin.files() for origin in origins), shards)
    about["fps"] = rates.pop() if len(rates) == 1 else None
    count, readings = int(dataset.cardinality()), [one.reading for one in origins if one.reading]
    episodes = _with_references(dataset, readings, shards)
    shared_name = names.pop() if len(names) == 1 else None
    return Contents(episodes, count if count >= 0 else None, known, shards, shared_name, about)


def _with_references(dataset: Any, readings: list[Any], shards: dict[str, Any]) -> Iterator[Tree]:
    """A decoded frame of video takes a hundred times the space, so it becomes a reference again."""

    def referred(string: bytes, episode: int) -> bytes:
        for reading in readings:
            if found := reading.references.get((episode, hash(string))):
                shards[reading.source.id] = reading.source
                return found
        return string

    try:
        for reading in readings:
            reading.references = {}
        for episode in dataset.prefetch(2).as_numpy_iterator():
            numbers = np.ravel(episode.get("_traj_index", ()))
            has_video = len(numbers) and any(reading.references for reading in readings)
            for _, value in trees.leaves(episode) if has_video else ():
                if value.dtype == object:
                    value.setflags(write=True)
                    strings = [referred(string, numbers[0]) for string in value.flat]
                    value.flat = np.array(strings, object)
            yield episode
    finally:
        for reading in readings:
            reading.references = None


def _is_random(dataset: tf.data.Dataset) -> bool:
    unseeded = [origin for origin in lineage.origins(dataset) if not origin.is_seeded]
    later = [stage for stage in lineage.stages(dataset) if not lineage.origin_of(stage)]
    draws = (op for stage in later for op in lineage.op_types(stage) if "Random" in op)
    return bool(unseeded) and (any(origin.is_shuffled for origin in unseeded) or any(draws))
