"""Resolves references inside a pipeline, with the native op or its twin."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp import _native
from dlimp._core import lineage
from dlimp._core.graph import without_autograph
from dlimp._formats.paths import is_remote
from dlimp._lazy import references
from dlimp._lazy.references import Shards

_FETCHED = "_dlimp_fetched"


def unfetched_shards(dataset: tf.data.Dataset) -> Shards:
    """The shards of the lazy loaders that feed `dataset` with no `fetch` on the way."""
    stages = lineage.stages(dataset, stop=lambda stage: hasattr(stage, _FETCHED))
    origins = filter(None, map(lineage.origin_of, stages))
    return {key: shard for origin in origins for key, shard in origin.shards.items()}


def fetched(dataset: tf.data.Dataset, num_parallel_calls: int) -> tf.data.Dataset:
    shards = unfetched_shards(dataset)
    if not shards:
        return dataset
    resolve = resolver(shards)

    @without_autograph
    def fetch_all(*parts: Any) -> Any:
        element = parts if type(dataset.element_spec) is tuple else parts[0]
        leaves = tf.nest.flatten(element, expand_composites=True)
        places = [i for i, leaf in enumerate(leaves) if getattr(leaf, "dtype", None) == tf.string]
        for place, strings in zip(places, resolve([leaves[i] for i in places]), strict=True):
            leaves[place] = strings
        return tf.nest.pack_sequence_as(element, leaves, expand_composites=True)

    result = dataset.map(fetch_all, num_parallel_calls)
    setattr(result, _FETCHED, True)
    return result


def resolver(shards: Shards) -> Callable[[list[tf.Tensor]], list[tf.Tensor]]:
    """A function from string tensors of any shapes to the same with references resolved."""
    ids = sorted(shards)
    op = _native.op("dlimp_fetch")
    if op is None or any(is_remote(shard.path) for shard in shards.values()):
        read = _twin(shards)
    else:
        paths, sizes = zip(*(shards[key] for key in ids), strict=True)
        known = (tf.constant(ids), tf.constant(paths), tf.constant(sizes, tf.int64))
        read = lambda strings: op(*known, strings)  # noqa: E731

    @without_autograph
    def resolve(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        results = list(read(tensors)) if tensors else []
        for result, given in zip(results, tensors, strict=True):
            result.set_shape(given.shape)
        return results

    return resolve


def _twin(shards: Shards) -> Callable[[list[tf.Tensor]], list[tf.Tensor]]:
    def read(*values: Any) -> list[np.ndarray]:
        return references.resolve([np.asarray(value, object) for value in values], shards)

    return lambda strings: tf.nest.flatten(
        tf.numpy_function(read, strings, [tf.string] * len(strings), stateful=False)
    )
