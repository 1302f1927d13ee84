"""Gives each epoch of a dataset its own key, from which its order and its `_seed`s follow."""

import operator
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from dlimp._tf import lineage, seeds
from dlimp._tf.graph import without_autograph

# A key is the hash of a shuffle of this many numbers, which has about 2^61 outcomes.
_DIGITS = 20
# A prime that keeps the hash from overflowing.
_MODULUS = 2**58 - 27
# What TensorFlow reports in place of a global seed that was never set.
_NO_GLOBAL_SEED = 87654321
# The name of the constants in a loader's graph that `in_epoch` sets to the epoch's number.
NUMBER = "dlimp_epoch"
# For each random stage, which inputs are its two seeds, and the generator that counts passes.
_RANDOM_INPUTS = {"ShuffleDatasetV3": (2, 3, 4), "RandomDatasetV2": (0, 1, 2)}


def in_epoch(dataset: tf.data.Dataset, number: int) -> tf.data.Dataset:
    """A copy whose first pass depends on `number`, and not on the passes that were made before."""
    try:
        graph = lineage.graph_of(tf.data.experimental.to_variant(dataset), keeps_devices=True)
    except tf.errors.OpError:
        return dataset
    for node in (node for node in lineage.nodes_in(graph) if node.name == NUMBER):
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(number, tf.int64))
    nodes = {node.name: node for node in graph.node}
    for node in (node for node in nodes.values() if node.op in _RANDOM_INPUTS):
        *places, generator = _RANDOM_INPUTS[node.op]
        pair = [nodes[node.input[place]].attr["value"].tensor for place in places]
        first, second = (int(tf.make_ndarray(one)) for one in pair)
        varies = any(
            node.attr[name].b for name in list(node.attr) if name.endswith("each_iteration")
        )
        # Two zeros ask for entropy.
        if varies and (first or second):
            pair[1].CopyFrom(tf.make_tensor_proto((second + number) % 2**63, tf.int64))
        node.input[generator] = graph.node.add(
            name=f"{node.name}/new", op="DummySeedGenerator"
        ).name
    return lineage.keep_alive(lineage.dataset_from(graph, dataset), dataset)


def keyed(
    one_epoch: Callable[[tf.Tensor], tf.data.Dataset], seed: int | None, *, vary: bool = True
) -> tf.data.Dataset:
    """`one_epoch(key)`, for an int64 key that is another on each iteration if `vary`.

    The count of passes is saved in a checkpoint only while the op that keeps it is alive. `take`,
    `batch` and `flat_map` drop their input as it ends, before a pass's last elements are delivered.
    Hence the detour through `shuffle`, `scan` and `interleave`, which do not.
    """

    @without_autograph
    def mix(state: tuple[tf.Tensor, tf.Tensor], digit: tf.Tensor) -> tuple[Any, Any]:
        count, key = state[0] + 1, (state[1] * _DIGITS + digit) % _MODULUS
        return (count, key), (count == _DIGITS, key)

    @without_autograph
    def pass_if_last(is_last: tf.Tensor, key: tf.Tensor) -> tf.data.Dataset:
        return (
            tf.data.Dataset.from_tensors(key).take(tf.cast(is_last, tf.int64)).flat_map(one_epoch)
        )

    pair = seed_pair(seed)
    digits = shuffled(tf.data.Dataset.range(_DIGITS), _DIGITS, pair, vary=vary)
    keys = digits.scan((tf.constant(0), tf.constant(0, tf.int64)), mix)
    origin = lineage.Origin(lambda: pair, is_seeded(seed), varies=vary)
    return lineage.with_origin(keys.interleave(pass_if_last, cycle_length=1), origin)


def shuffled(
    dataset: tf.data.Dataset, buffer_size: int, pair: tuple[Any, Any], *, vary: bool
) -> tf.data.Dataset:
    """As `Dataset.shuffle`, which would mix the global seed into an explicit one."""
    arguments = {
        "input_dataset": tf.data.experimental.to_variant(dataset),
        "buffer_size": buffer_size,
        "seed": pair[0],
        "seed2": pair[1],
        "reshuffle_each_iteration": vary,
        **lineage.flat_structure(dataset),
    }
    if vary:
        generator = tf.raw_ops.DummySeedGenerator()
        variant = tf.raw_ops.ShuffleDatasetV3(seed_generator=generator, **arguments)
    else:
        # No generator, since inside a function it would count as state that cannot be saved.
        variant = tf.raw_ops.ShuffleDataset(**arguments)
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def with_new_seeds(replayed: tf.data.Dataset) -> tf.data.Dataset:
    """Changes `_seed` on each pass over a cache, whose augmentations would otherwise repeat."""
    if not isinstance(replayed.element_spec, Mapping) or "_seed" not in replayed.element_spec:
        return replayed

    @without_autograph
    def revisit(element: Mapping[str, Any], key: tf.Tensor) -> dict[str, Any]:
        change = tf.cast(seeds.scrambled([key, 0]) * [1, 0], element["_seed"].dtype)
        return {**element, "_seed": tf.bitwise.bitwise_xor(element["_seed"], change)}

    keys = keyed(without_autograph(lambda key: tf.data.Dataset.from_tensors(key).repeat()), seed=0)
    # Repeated only to show that it is endless, so that the length stays known.
    return tf.data.Dataset.zip((replayed, keys.repeat())).map(revisit)


def first_key(seed: int | None) -> tf.Tensor:
    """A key that leaves room to count passes from it."""
    return tf.constant(hash(tuple(map(int, seed_pair(seed)))) % _MODULUS, tf.int64)


@without_autograph
def entropy() -> tf.Tensor:
    """A new key at each call and in each process, whatever the global seed."""
    low, high = tf.constant(0, tf.int64), tf.constant(_MODULUS, tf.int64)
    scalar = tf.constant([], tf.int32)
    return tf.raw_ops.RandomUniformInt(shape=scalar, minval=low, maxval=high, seed=0, seed2=0)


def is_seeded(seed: int | None) -> bool:
    """Whether another process would get the same `seed_pair`."""
    return seed is not None or tf.compat.v1.random.get_seed(0)[0] != _NO_GLOBAL_SEED


def seed_pair(seed: int | None) -> tuple[int, int]:
    """Never (0, 0), which asks the op for entropy."""
    if seed is not None:
        return operator.index(seed) % 2**63, 1
    pair = tf.compat.v1.random.get_seed(None)
    return (secrets.randbits(63), 1) if pair[0] is None else pair
