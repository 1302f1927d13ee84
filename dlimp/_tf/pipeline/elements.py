"""A pipeline as statistics read it."""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from dlimp._base import trees
from dlimp._base.keys import RESERVED
from dlimp._base.trees import Path, Tree
from dlimp._statistics.compute import Elements, with_marks
from dlimp._tf import lineage, subclass
from dlimp._tf.graph import without_autograph

_FRAMES_AT_ONCE = 1024
# These change no frame, and at most their order or grouping.
_KEEPING = {"Options", "Prefetch", "Shuffle"}
_REPEATABLE = {*_KEEPING, "Batch", "Filter", "Map", "Restructured", "Unbatch"}


def elements_of(given: tf.data.Dataset, caller: str) -> Elements:
    dataset, info = lineage.plain(given), subclass.info_of(given)
    if lineage.is_endless(dataset):
        raise ValueError(
            f"{caller} needs a dataset that ends. Call it before repeat(), or give from_tables "
            "epochs=1."
        )
    *stages, source = lineage.stages(dataset)
    origin, kinds = lineage.origin_of(source), set(map(lineage.kind, stages))
    frames = origin and origin.frames
    drops = any(lineage.setting(stage, "drop_remainder") for stage in stages)
    if frames and kinds <= _KEEPING and not (drops or frames.drop_remainder):
        return frames.elements()
    found = subclass.leaves_of(dataset.element_spec)
    leaves = {path: found[path] for path, _ in trees.leaves(dataset.element_spec) if path in found}

    def read(paths: Sequence[Path], each_once: bool) -> tuple[Iterator[Tree], int | None]:
        keys, wanted, data = list(map(trees.join, paths)), with_marks(paths, leaves), dataset
        if origin and origin.read_keys and not stages and {*keys}.isdisjoint(RESERVED):
            return origin.read_keys(keys), len(dataset)
        if frames and each_once and kinds <= _REPEATABLE and all(map(lineage.is_known, stages)):
            data = frames.each_once().dataset()
            for stage in (stage for stage in stages[::-1] if lineage.kind(stage) not in _KEEPING):
                data = lineage.repeated_on(stage, data)

        @without_autograph
        def narrow(element: Tree) -> Any:
            return trees.nest(item for item in trees.leaves(element) if item[0] in wanted)

        data = data.map(narrow) if info.leading_axes else data.map(narrow).batch(_FRAMES_AT_ONCE)
        count = int(data.cardinality())
        return data.prefetch(2).as_numpy_iterator(), count if count >= 0 else None

    is_marked = any(one.frames and one.frames.spec.marks for one in lineage.origins(dataset))
    known = subclass.encodings_by_key(given)
    return Elements(leaves, known, info.leading_axes, info.is_flattened, is_marked, read)
