"""Resolves references inside a pipeline, with the native op, or in Python."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp import _native
from dlimp._base import exiting
from dlimp._base.buckets import FILES_AT_ONCE
from dlimp._base.storage import is_remote
from dlimp._formats import fetching
from dlimp._formats.fetching import Shards
from dlimp._tf import lineage
from dlimp._tf.graph import waiting_options, without_autograph

_FETCHED = "_dlimp_fetched"


def unfetched_shards(dataset: tf.data.Dataset) -> Shards:
    """The shards of the lazy loaders that feed `dataset` with no `fetch` on the way."""
    shards: dict[str, Any] = {}
    for stage in lineage.stages(dataset, stop=lambda stage: hasattr(stage, _FETCHED)):
        if origin := lineage.origin_of(stage):
            shards.update(origin.shards)
        for variant in lineage.hidden_inputs(stage) if fetching.KNOWN else ():
            shards.update(_shards_in_graph(variant))
    return shards


def _shards_in_graph(variant: tf.Tensor) -> Shards:
    """Of a dataset inside another, only the graph is left. A lazy loader's names its files."""
    if tf.is_symbolic_tensor(variant):
        return {}
    try:
        nodes = lineage.nodes_in(lineage.graph_of(variant))
    except tf.errors.OpError:
        # A variant that is no dataset, such as a ragged tensor's.
        return {}
    strings = (s for n in nodes if n.op == "Const" for s in n.attr["value"].tensor.string_val)
    return {k: v for string in strings for k, v in fetching.KNOWN.get(string, {}).items()}


def fetched(
    dataset: tf.data.Dataset, num_parallel_calls: int, shards: Shards | None = None
) -> tf.data.Dataset:
    shards = unfetched_shards(dataset) if shards is None else shards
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

    if fetching.in_buckets(shards):
        # The autotuner goes by the time that calls compute, and these mostly wait.
        is_open = num_parallel_calls == tf.data.AUTOTUNE
        num_parallel_calls = FILES_AT_ONCE if is_open else num_parallel_calls
        dataset = dataset.with_options(waiting_options())
    result = dataset.map(fetch_all, num_parallel_calls)
    setattr(result, _FETCHED, True)
    return result


def resolver(shards: Shards) -> Callable[[list[tf.Tensor]], list[tf.Tensor]]:
    """A function from string tensors of any shapes to the same with references resolved."""
    files, sources = fetching.split(shards)
    op = _native.op("dlimp_fetch")
    if op is None or sources or any(is_remote(shard.path) for shard in files.values()):
        read = _tf_fallback(shards)
    else:
        ids = sorted(files)
        paths, sizes = zip(*(files[key] for key in ids), strict=True)
        known = (tf.constant(ids), tf.constant(paths), tf.constant(sizes, tf.int64))
        read = lambda strings: op(*known, strings)  # noqa: E731

    @without_autograph
    def resolve(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        results = list(read(tensors)) if tensors else []
        for result, given in zip(results, tensors, strict=True):
            result.set_shape(given.shape)
        return results

    return resolve


def _tf_fallback(shards: Shards) -> Callable[[list[tf.Tensor]], list[tf.Tensor]]:
    @exiting.awaited()
    def read(*values: Any) -> list[np.ndarray]:
        return fetching.resolve([np.asarray(value, object) for value in values], shards)

    return lambda strings: tf.nest.flatten(
        tf.numpy_function(read, strings, [tf.string] * len(strings), stateful=False)
    )
