"""The loader behind `from_episodes`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._core import lineage, passes, seeds, trajectories, trees
from dlimp._core.encodings import Encoding
from dlimp._core.graph import without_autograph
from dlimp._core.key_names import METADATA, RESERVED
from dlimp._core.trees import Path, Tree
from dlimp._images.decode import sniff


def load(
    episodes: Iterable[Mapping[str, Any]], seed: int | None
) -> tuple[tf.data.Dataset, dict[str, Encoding | None]]:
    """The trajectories, and what the images under each key decode to."""
    if isinstance(episodes, Mapping):
        raise TypeError("from_episodes takes a list of episodes. Put a single one in a list.")
    read = [_read(episode, number) for number, episode in enumerate(episodes)]
    if not read:
        raise ValueError("from_episodes needs at least one episode.")
    lengths = [length for _, length in read]
    paths = dict.fromkeys(path for values, _ in read for path in values)
    # Each key is one tensor of all episodes, which keeps the dataset a plain, checkpointable graph.
    columns = {path: _column(path, [values.get(path) for values, _ in read]) for path in paths}
    length_table = tf.constant(lengths, tf.int32)

    @without_autograph
    def trajectory(index: tf.Tensor, pass_key: tf.Tensor) -> Tree:
        length = length_table[index]
        steps = tf.range(length, dtype=tf.int64)
        values = [
            (path, tf.gather(rows, starts[index] + steps % (starts[index + 1] - starts[index])))
            for path, (rows, starts) in columns.items()
        ]
        visit_seed = seeds.for_visit(pass_key, index)
        return trajectories.with_reserved_keys(trees.nest(values), length, index, visit_seed)

    @without_autograph
    def one_pass(key: tf.Tensor) -> tf.data.Dataset:
        keys = tf.data.Dataset.from_tensors(key).repeat()
        return tf.data.Dataset.zip((tf.data.Dataset.range(len(read)), keys))

    visits = passes.keyed(one_pass, seed)
    dataset = visits.apply(tf.data.experimental.assert_cardinality(len(read))).map(trajectory)
    encodings = {
        trees.join(path): sniff(rows.numpy().flat, trees.join(path))
        for path, (rows, _) in columns.items()
        if rows.dtype == tf.string
    }
    data = tf.nest.flatten([length_table, list(columns.values())])
    return lineage.as_loaded(dataset, lambda: list(map(lineage.digest_of, data))), encodings


def _read(episode: Mapping[str, Any], number: int) -> tuple[dict[Path, tf.Tensor], int]:
    """The episode's length, and its values with a first axis of that length or, if constant, 1."""
    values, lengths = {}, {}
    for path, value in trees.leaves(episode):
        if path[0] in RESERVED:
            continue
        try:
            tensor = tf.convert_to_tensor(value)
            if tensor.dtype != tf.string:
                # TensorFlow would narrow Python's numbers to 32 bits.
                tensor = tf.convert_to_tensor(np.asarray(value))
        except (TypeError, ValueError) as error:
            raise ValueError(f"Episode {number}, key {trees.join(path)!r}: {error}") from None
        # An episode that came from a DLataset has its metadata repeated already.
        if tensor.shape.rank == 0 or (path[0] == METADATA and "_len" not in episode):
            tensor = tensor[None]
        else:
            lengths[trees.join(path)] = tensor.shape[0]
        values[path] = tensor
    if len(set(lengths.values())) != 1:
        raise ValueError(
            f"Episode {number} needs arrays with one common length, but has {lengths}. "
            f"Put values that belong to the whole episode under {METADATA!r}."
        )
    return values, next(iter(lengths.values()))


def _column(path: Path, values: list[Any]) -> tuple[tf.Tensor, tf.Tensor]:
    """The values end to end, and where each starts."""

    def kind(value: tf.Tensor | None) -> str:
        return "missing" if value is None else f"{value.dtype.name} {value.shape[1:].as_list()}"

    for number, value in enumerate(values):
        if kind(value) != kind(values[0]):
            raise ValueError(
                f"Key {trees.join(path)!r} is {kind(value)} in episode {number}, but "
                f"{kind(values[0])} in episode 0. Episodes need the same keys, dtypes and shapes."
            )
    starts = np.cumsum([0] + [value.shape[0] for value in values])
    return tf.concat(values, 0), tf.constant(starts, tf.int64)
