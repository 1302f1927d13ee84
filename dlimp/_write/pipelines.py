"""A tf.data pipeline as the input of a write: what it reads, and what is known of that.

Importing this imports TensorFlow, which a caller who holds a pipeline has done already.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from dlimp._base import storage, trees
from dlimp._base.schema import Schema
from dlimp._tf import lineage


def is_from_files(dataset: Any) -> bool:
    origin = lineage.origin_of(lineage.plain(dataset))
    return bool(origin and origin.build_for_service)


def count_of(dataset: Any) -> int | None:
    """The number of episodes, if it is known. Raises for a dataset that cannot be written."""
    if getattr(dataset, "is_flattened", False):
        raise ValueError("The writers take trajectories, not frames. Call unflatten() first.")
    if lineage.is_endless(dataset):
        raise ValueError("The dataset repeats for ever. Write it before repeat(), or use take().")
    count = int(dataset.cardinality())
    return count if count >= 0 else None


def require_apart(dataset: Any, output: str) -> None:
    if not storage.exists(output):
        return
    for path in (path for origin in lineage.origins(dataset) for path in origin.paths):
        storage.require_outside(path, output)
    # Other datasets name their files nowhere but in their graph, which some cannot give.
    with contextlib.suppress(tf.errors.OpError):
        graph = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset), external_state_policy=1
        ).numpy()
        if any(os.fsencode(f"{name}/") in graph for name in (output, os.path.realpath(output))):
            raise ValueError(f"The output {output} is or holds the input. Write elsewhere.")


def texts_and_groups(dataset: Any) -> Schema:
    """Those of the datasets that it reads, for the keys that it still has."""
    keys = set(trees.names(dataset.element_spec))
    abouts = filter(None, (origin.about() for origin in lineage.origins(dataset)))
    first, *others = [one.with_keys(lambda k: k if k in keys else None) for one in abouts] or [
        Schema()
    ]
    for other in others:
        if other.texts != first.texts:
            raise ValueError(
                f"The numbers of {sorted({*first.pointers, *other.pointers})} stand for other "
                "texts in each dataset. Merge them with `dlimp convert`, or leave those keys out."
            )
    groups = first.groups if all(other.groups == first.groups for other in others) else {}
    return Schema(pointers=first.pointers, texts=first.texts, groups=groups)


def elements(dataset: Any) -> Iterator[Any]:
    def as_numpy(value: Any) -> Any:
        return value.numpy() if isinstance(value, tf.Tensor) else value

    fetched = dataset.fetch() if hasattr(dataset, "fetch") else dataset
    return (tf.nest.map_structure(as_numpy, element) for element in fetched)
