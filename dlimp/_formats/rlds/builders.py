"""`from_rlds` for a builder whose `as_dataset` is not TFDS' own, such as a user's or a mock's."""

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from dlimp._base import trees
from dlimp._base.keys import RESERVED, read_globs, select
from dlimp._base.notices import warn_once
from dlimp._base.schema import Encoding
from dlimp._base.trees import Tree
from dlimp._formats.records import stream
from dlimp._formats.records.spans import ReadOptions, read_shard
from dlimp._formats.rlds.features import Feature, list_fields
from dlimp._formats.rlds.tfds import tfds
from dlimp._tf import epochs, lineage, seeds, trajectories
from dlimp._tf.graph import without_autograph

_SHUFFLE_EPISODES = 64
_INSTEAD = "Pass builder.data_dir to read its files directly"


def has_own_reading(builder: Any) -> bool:
    """By where the code was defined, since mocks replace the methods of TFDS' own classes."""
    methods = [getattr(builder, name, None) for name in ("as_dataset", "_as_dataset")]
    modules = [getattr(m, "__globals__", {}).get("__name__", "") for m in methods if m]
    return not all(module.startswith("tensorflow_datasets.core.") for module in modules)


def load(
    builder: Any, split: Any, keys: str | Iterable[str] | None, decode: bool, options: ReadOptions
) -> tuple[tf.data.Dataset, dict[str, Encoding | None]]:
    """The trajectories, and what the images under each key decode to."""
    if options.prepare or options.skips:
        option = "lazy=True" if options.prepare else "on_error='skip'"
        raise ValueError(f"{option} cannot go through this builder's own as_dataset. {_INSTEAD}.")
    # In stored order, so that `_traj_index` and `shard` mean the same under every seed.
    episodes = builder.as_dataset(
        split=split,
        shuffle_files=False,
        decoders={"steps": tfds.decode.SkipDecoding()},
        read_config=tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False),
    )
    spec = episodes.element_spec
    if not isinstance(spec, Mapping) or "steps" not in spec:
        raise ValueError(f"The builder's as_dataset gives no RLDS episodes, with `steps`: {spec}.")
    features = getattr(getattr(builder, "info", None), "features", None)
    fields = {f.path: f for f in list_fields(features) if f.is_step} if features else {}
    index, count = read_shard(options.shard)
    if count > 1 and any(
        lineage.kind(s) in ("Random", "Shuffle") for s in lineage.stages(episodes)
    ):
        raise ValueError(
            "shard= needs a fixed order, but this builder's as_dataset shuffles, so hosts would "
            f"lose some episodes and repeat others. Leave the shuffling to dlimp. Or: {_INSTEAD}."
        )
    numbered = lineage.plain(episodes).enumerate().shard(count, index)
    length = int(numbered.cardinality())
    if options.shuffle and (length if length >= 0 else _stored(builder, split)) > _SHUFFLE_EPISODES:
        warn_once(
            f"This builder has an as_dataset of its own, so only {_SHUFFLE_EPISODES} episodes at a "
            f"time are shuffled, and hosts without shard= read alike. {_INSTEAD}."
        )

    @without_autograph
    def one_epoch(key: tf.Tensor) -> tf.data.Dataset:
        ordered = numbered.map(without_autograph(lambda *pair: (key, *pair)))
        if not options.shuffle:
            return ordered
        return epochs.shuffled(ordered, _SHUFFLE_EPISODES, (key, 1), vary=False)

    @without_autograph
    def trajectory(key: tf.Tensor, number: tf.Tensor, episode: Tree) -> Tree:
        whole = trajectories.from_rlds_episode(episode, number, seeds.for_episode(key, number))
        whole = _decoded(whole, fields.values()) if decode else whole
        if keys is None:
            return whole
        chosen = select(trees.names(whole), read_globs(keys)) | set(RESERVED)
        return trees.nest((p, v) for p, v in trees.leaves(whole) if trees.join(p) in chosen)

    ordered = epochs.keyed(one_epoch, options.seed, vary=options.vary_by_epoch)
    if length >= 0:
        ordered = ordered.apply(tf.data.experimental.assert_cardinality(length))
    dataset = ordered.map(trajectory, tf.data.AUTOTUNE)
    dataset = lineage.as_loaded(
        dataset.with_options(stream.loader_options(options, waits=False)),
        lambda: None,
        is_shuffled=options.shuffle,
        shard=None if options.shard is None else (index, count),
        unknown_part=f"its builder has an as_dataset of its own. {_INSTEAD}",
    )
    return dataset, {trees.join(path): field.encoding for path, field in fields.items()}


def _stored(builder: Any, split: Any) -> int:
    """How many episodes the builder says that it has, or 0."""
    try:
        return int(builder.info.splits[split].num_examples)
    except (AssertionError, AttributeError, KeyError, ValueError):
        return 0


def _decoded(trajectory: Tree, fields: Iterable[Feature]) -> Tree:
    result = trees.copy(trajectory)
    for field in (field for field in fields if field.packing):
        parent = result
        for name in field.path[:-1]:
            parent = parent.get(name, {})
        value = parent.get(field.path[-1])
        if isinstance(value, dict) or getattr(value, "dtype", None) == tf.string:
            parent[field.path[-1]] = field.decode(value)
    return result
