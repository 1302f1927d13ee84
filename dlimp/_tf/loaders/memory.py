"""The loader behind `from_episodes`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._base import trees
from dlimp._base.episodes import as_column, from_leaves, leaves
from dlimp._base.schema import Encoding
from dlimp._base.trees import Path, Tree
from dlimp._media.decoding import sniff
from dlimp._tf import epochs, lineage, seeds, trajectories
from dlimp._tf.graph import without_autograph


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
    def trajectory(index: tf.Tensor, epoch_key: tf.Tensor) -> Tree:
        length = length_table[index]
        steps = tf.range(length, dtype=tf.int64)
        values = [
            (path, tf.gather(rows, starts[index] + steps % (starts[index + 1] - starts[index])))
            for path, (rows, starts) in columns.items()
        ]
        episode_seed = seeds.for_episode(epoch_key, index)
        return trajectories.with_reserved_keys(trees.nest(values), length, index, episode_seed)

    @without_autograph
    def one_epoch(key: tf.Tensor) -> tf.data.Dataset:
        keys = tf.data.Dataset.from_tensors(key).repeat()
        return tf.data.Dataset.zip((tf.data.Dataset.range(len(read)), keys))

    ordered = epochs.keyed(one_epoch, seed)
    dataset = ordered.apply(tf.data.experimental.assert_cardinality(len(read))).map(trajectory)
    encodings = {
        trees.join(path): sniff(rows.numpy().flat, trees.join(path))
        for path, (rows, _) in columns.items()
        if rows.dtype == tf.string
    }
    data = tf.nest.flatten([length_table, list(columns.values())])
    return lineage.as_loaded(dataset, lambda: list(map(lineage.digest_of, data))), encodings


def _read(episode: Mapping[str, Any], number: int) -> tuple[dict[Path, tf.Tensor], int]:
    """The episode's length, and its values with a first axis of that length or, if constant, 1."""
    try:
        read = from_leaves(
            (path, as_column(path, value, is_repeated="_len" in episode))
            for path, value in leaves(episode)
        )
        return {c.path: tf.convert_to_tensor(c.rows) for c in read.columns}, read.length
    except (TypeError, ValueError) as error:
        raise ValueError(f"Episode {number}: {error}") from None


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
