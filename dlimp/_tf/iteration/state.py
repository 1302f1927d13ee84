"""What ties a pipeline's state to its data, and the warnings of what a state cannot hold."""

import weakref
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dlimp._base import states
from dlimp._base.notices import warn_once
from dlimp._tf import lineage
from dlimp._tf.iteration.known import unknown_part
from dlimp._tf.iteration.snapshots import stateful_draw

_iterated: weakref.WeakSet[lineage.Origin] = weakref.WeakSet()


def data_digests(dataset: tf.data.Dataset) -> list[str | None]:
    """One for each loader. Raises for a pipeline with parts that could hide more."""
    if reason := unknown_part(dataset):
        raise refusal(reason)
    return [origin.data_digest() for origin in lineage.origins(dataset)]


def require_same_data(state: Mapping[str, Any], dataset: tf.data.Dataset) -> None:
    """`data` is optional in version 1. A state without it opens, whatever the pipeline's parts."""
    if "data" not in state:
        if reason := unknown_part(dataset):
            warn_once(f"This pipeline may not resume exactly: {reason}.")
        return
    for saved, found in zip(state["data"], data_digests(dataset), strict=True):
        if saved and found and saved != found:
            raise ValueError(
                "This state is from other data: the dataset's files have changed since it was "
                f"saved. Restore them, or start without the state.{states.commits_in(state)}"
            )


def refusal(reason: str) -> ValueError:
    return ValueError(f"This pipeline cannot be resumed exactly: {reason}.")


def warn_of_own_draws(dataset: tf.data.Dataset) -> None:
    for stage in lineage.stages(dataset):
        if op := stateful_draw(stage):
            warn_once(
                f"This pipeline has a {op} op, whose draws no state holds. It resumes "
                "with other random numbers. To keep them, use stateless ops seeded with `_seed`."
            )


def is_later_epoch(dataset: tf.data.Dataset) -> bool:
    """Notes a new iterator, and tells whether an earlier one took a pass of a loader's."""
    varying = {origin for origin in lineage.origins(dataset) if origin.varies}
    is_later = any(origin in _iterated for origin in varying)
    _iterated.update(varying)
    return is_later


def warn_of_later_epochs() -> None:
    warn_once(
        "A state resumes one iterator. In a loop that makes one for each epoch, the epochs after "
        "a resume may repeat earlier orders. Use one iterator, over a loader with repeat()."
    )
