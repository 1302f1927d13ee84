"""`from_path` with `resize` or `image_format`: the usual loader, with its images exchanged."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._base import trees
from dlimp._base.corrections import Corrections
from dlimp._base.keys import RESERVED
from dlimp._base.trees import Tree
from dlimp._formats import fetching
from dlimp._formats.changes import Watch
from dlimp._formats.opening import StoredDataset, chosen
from dlimp._formats.records.spans import ReadOptions
from dlimp._formats.source import require_matches
from dlimp._media.frame_edits import picture_axes
from dlimp._media.images import ImageOptions
from dlimp._prepared.exchange import Exchange
from dlimp._tf import lineage
from dlimp._tf.graph import without_autograph
from dlimp._tf.loaders import sources as loader
from dlimp._tf.pipeline.fetch import fetched
from dlimp._tf.trajectories import first_step


def load(
    stored: StoredDataset,
    split: Any,
    keys: str | Iterable[str] | None,
    options: ReadOptions,
    images: ImageOptions,
    cache_dir: Any,
    lazy: bool,
    beam: Any,
) -> loader.Loaded:
    """`options` are those of a lazy load. Order, seeds and all but images stay the source's."""
    source, indices = chosen(stored, split, keys, options)
    corrections = stored.options.corrections
    if not source.holds_records:
        dataset, known = loader.from_source(source, options)
    else:
        is_plain = source.handles.is_plain  # type: ignore[attr-defined]
        options = options if is_plain else replace(options, prepare=None)
        dataset, known = loader.load(stored, split, keys, options)
    origin = lineage.origin_of(dataset)
    assert origin is not None
    strings = [
        trees.join(path)
        for path, spec in trees.leaves(dataset.element_spec)
        if isinstance(spec, tf.TensorSpec) and spec.dtype == tf.string and path[0] not in RESERVED
    ]
    # Records are paired with their prepared images by number, so their files must stay the same.
    watch = Watch(source.files if source.holds_records else [])
    prepared = Exchange(source, indices, strings, images, cache_dir, options.skips, beam)
    cameras, skipped = list(prepared.encodings), prepared.skipped
    if source.holds_records:
        _require_cameras(corrections, dataset.element_spec, cameras)
    # Records may hold images that are no camera's, such as ragged ones.
    shards = prepared.shards | fetching.split(origin.shards)[0]
    label = fetching.remember(shards, prepared.cache.folder)

    def exchange(index: np.ndarray, _: bytes, *given: np.ndarray) -> list[np.ndarray]:
        watch.require_unchanged([source.locate(int(index)).path] if source.holds_records else [])
        return [prepared.rows(int(index), *pair) for pair in zip(cameras, given, strict=True)]

    @without_autograph
    def with_prepared(trajectory: Tree) -> Tree:
        values = {trees.join(path): value for path, value in trees.leaves(trajectory)}
        given = [first_step(trajectory["_traj_index"]), label, *(values[key] for key in cameras)]
        results = tf.numpy_function(exchange, given, [tf.string] * len(cameras), stateful=False)
        for key, rows in zip(cameras, tf.nest.flatten(results), strict=True):
            values[key] = tf.ensure_shape(rows, values[key].shape)
        return trees.map_leaves(trajectory, lambda path, _: values[trees.join(path)])

    if skipped:
        is_kept = lambda t: tf.reduce_all(t["_traj_index"][:1, None] != skipped)  # noqa: E731
        dataset = loader.keeping(dataset, is_kept)
    if cameras:
        dataset = dataset.map(with_prepared, tf.data.AUTOTUNE, deterministic=True)
    if not lazy:
        dataset = fetched(dataset, loader.EPISODES_AT_ONCE, shards)
    settings = images.to_json() | corrections.to_json()
    changed = replace(
        origin,
        identity=lambda: [origin.identity(), settings, lazy, skipped],
        shards=shards if lazy else {},
        build_for_service=None,
        reading=None,
        python_use="prepared images. Store them with `dlimp convert --resize`",
    )
    return lineage.with_origin(
        dataset.with_options(tf.data.Options()), changed
    ), known | prepared.encodings


def _require_cameras(corrections: Corrections, spec: Tree, cameras: list[str]) -> None:
    """Of records, only the images are prepared, and so only those can be corrected."""
    require_matches(corrections, [(key,) for key in cameras], "camera")
    for path, leaf in trees.leaves(spec):
        key = trees.join(path)
        if corrections.changes(path) and leaf.dtype != tf.string and leaf.shape.rank:
            shape = [side or 1 for side in leaf.shape]
            if picture_axes(np.broadcast_to(leaf.dtype.as_numpy_dtype(0), shape), key):
                raise ValueError(
                    f"Key {key!r} is stored as a tensor, which from_path cannot turn or recolour. "
                    "Name the cameras with globs, leave it out with keys=, or convert the dataset."
                )
