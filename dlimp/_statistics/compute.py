"""One pass over a dataset for its statistics."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tqdm.auto import tqdm

from dlimp._base.keys import MASK, PRESENT, RESERVED, VALID, read_globs
from dlimp._core import selection, trees
from dlimp._core.graph import without_autograph
from dlimp._core.trees import Path, Tree
from dlimp._statistics.scaling import require_finite
from dlimp._statistics.statistics import Statistics, from_summaries
from dlimp._statistics.summary import Summary
from dlimp._tf import lineage
from dlimp.dataset import DLataset

_MAX_VALUES = 4096
_FRAMES_AT_ONCE = 1024


def compute_statistics(
    dataset: tf.data.Dataset, keys: str | Iterable[str] = ("action",), *, progress: bool = True
) -> Statistics:
    """The statistics of each dimension of some keys, over all frames, from one pass.

    Args:
        dataset: Finite, and of trajectories, frames or batches. Padding is left out.
        keys: Globs on the paths of numeric keys.
        progress: Whether to show a progress bar.
    """
    dataset = dataset if isinstance(dataset, DLataset) else DLataset(dataset)
    if lineage.is_endless(dataset):
        raise ValueError(
            "compute_statistics needs a dataset that ends. Call it before repeat(), or give "
            "from_tables epochs=1."
        )
    spec, axes = dataset.element_spec, dataset._info.leading_axes
    paths = selection.matching_any(spec, read_globs(keys), "compute_statistics")
    summaries = {trees.join(path): Summary.empty(_frame_shape(spec, path, axes)) for path in paths}
    first_key = trees.join(paths[0])
    trajectories, axes = 0, max(axes, 1)
    with _elements(dataset, list(summaries)) as (elements, count):
        for number, element in enumerate(tqdm(elements, "Statistics", count, disable=not progress)):
            leading = element[first_key].shape[:axes]
            valid = _real_frames(element, leading)
            episodes = element.get("_traj_index", np.full(leading, number))
            for key, summary in summaries.items():
                if element[key].shape[:axes] != leading:
                    raise ValueError(f"Key {key!r} differs in length from {first_key!r}.")
                rows = element[key][valid].astype(np.float64)
                summary.add(require_finite(rows, key, episodes[valid]))
            trajectories += _count_trajectories(element, valid, dataset.is_flattened)

    if not summaries[first_key].count:
        raise ValueError("compute_statistics needs at least one frame, but the dataset has none.")
    is_countable = not dataset.is_flattened or "_frame_index" in spec
    return from_summaries(summaries, trajectories if is_countable else None)


@contextlib.contextmanager
def _elements(dataset: DLataset, keys: list[str]) -> Iterator[tuple[Iterable[Tree], int | None]]:
    """Flat dicts with a leading axis, of `keys` and what marks padding, and how many there are."""
    origin = lineage.origin_of(lineage.plain(dataset))
    if origin and origin.read_keys and not any(key in RESERVED for key in keys):
        yield origin.read_keys(keys), len(dataset)
        return
    wanted = {*keys, VALID, "_len", "_traj_index", "_frame_index"}

    @without_autograph
    def narrow(element: Tree) -> Tree:
        return {trees.join(p): v for p, v in trees.leaves(element) if trees.join(p) in wanted}

    narrowed = dataset.map(narrow)
    narrowed = narrowed if dataset._info.leading_axes else narrowed.batch(_FRAMES_AT_ONCE)
    with narrowed.iterator() as elements:
        yield elements, elements.length


def _frame_shape(spec: Mapping[str, Any], path: Path, axes: int) -> tuple[int, ...]:
    key, leaf = trees.join(path), dict(trees.leaves(spec))[path]
    if leaf.dtype == tf.string:
        raise ValueError(
            f"Key {key!r} holds strings. Leave it out, or if it is an encoded tensor, load the "
            "dataset with decode_tensors=True."
        )
    if key in spec.get(MASK, {}) or key in spec.get(PRESENT, {}):
        raise ValueError(f"Key {key!r} is windowed or aligned. Compute its statistics before that.")
    shape = leaf.shape[axes:]
    if isinstance(leaf, tf.RaggedTensorSpec):
        raise ValueError(f"Key {key!r} is ragged. Compute statistics before ragged_batch.")
    if not shape.is_fully_defined() or shape.num_elements() > _MAX_VALUES:
        raise ValueError(
            f"Key {key!r} has frames of shape {shape}. Statistics need a known shape of at most "
            f"{_MAX_VALUES} values. Set it with tf.ensure_shape, or leave the key out."
        )
    return tuple(shape)


def _real_frames(element: Tree, leading: tuple[int, ...]) -> np.ndarray:
    valid = element[VALID] if VALID in element else np.ones(leading, bool)
    # padded_batch adds no mask, but fills `_len` with zeros.
    return valid & (element["_len"] > 0) if np.shape(element.get("_len", 0)) == leading else valid


def _count_trajectories(element: Tree, valid: np.ndarray, is_flattened: bool) -> int:
    if is_flattened:
        return int(np.sum(valid & (element.get("_frame_index", -1) == 0)))
    # A row with no real step is padding.
    return 1 if valid.ndim == 1 and VALID not in element else int(valid.any(-1).sum())
