"""Writes generated episodes as an RLDS dataset, for the demo and the benchmarks."""

import os
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
import tensorflow_datasets as tfds

VERSION = "1.0.0"


def write_generated(
    folder: str,
    features: Any,
    make_episode: Callable[[int], Mapping[str, Any]],
    *,
    shards: int,
    episodes_per_shard: int,
) -> None:
    """Writes the split `train` under the dataset folder `folder`, whole or not at all."""
    name, final = os.path.basename(folder), os.path.join(folder, VERSION)
    draft = f"{final}.incomplete{uuid.uuid4().hex}"
    tf.io.gfile.makedirs(draft)
    try:
        size = 0
        for shard in range(shards):
            path = os.path.join(draft, f"{name}-train.tfrecord-{shard:05}-of-{shards:05}")
            with tf.io.TFRecordWriter(path) as writer:
                for number in range(shard * episodes_per_shard, (shard + 1) * episodes_per_shard):
                    record = features.serialize_example(make_episode(number))
                    writer.write(record)
                    size += len(record)
        split = tfds.core.SplitInfo("train", [episodes_per_shard] * shards, num_bytes=size)
        tfds.folder_dataset.write_metadata(
            data_dir=draft,
            features=features,
            split_infos=[split],
            version=VERSION,
            check_data=False,
        )
        # Another process may have finished the same episodes first.
        if not tf.io.gfile.exists(final):
            tf.io.gfile.rename(draft, final)
    finally:
        if tf.io.gfile.exists(draft):
            tf.io.gfile.rmtree(draft)
