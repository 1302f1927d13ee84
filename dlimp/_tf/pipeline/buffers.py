"""Refuses a buffer of a source's decoded images that would not fit in memory."""

import contextlib
import math
import numbers
import os
from pathlib import Path
from typing import Any

import tensorflow as tf

from dlimp._base.extras import is_unix
from dlimp._base.schema import Encoding
from dlimp._base.wording import in_bytes
from dlimp._tf import lineage, subclass

# The loader and `flatten` hold so many whole episodes.
EPISODES_HELD = 12
_SAMPLED = 4
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require_room(dataset: tf.data.Dataset, method: str, count: Any = 0) -> None:
    """For a method that keeps `count` elements, or all if that is negative."""
    sources = [one.reading.source for one in lineage.origins(dataset) if one.reading]
    info, leaves = subclass.info_of(dataset), subclass.leaves_of(dataset.element_spec).values()
    frame = sum(
        known.string_bytes * math.prod(filter(None, (leaf.shape or ())[info.leading_axes :]))
        for known, leaf in zip(info.encodings, leaves, strict=False)
        if isinstance(known, Encoding)
    )
    if not (sources and frame and is_unix() and isinstance(count, numbers.Integral)):
        return
    lengths = []
    for source in sources:
        for index in range(0, len(source), -(-len(source) // _SAMPLED)):
            # A damaged episode is reported when its turn comes.
            with contextlib.suppress(ValueError):
                lengths.append(source.read(index, lazy=True).length)
    length, episodes = sum(lengths) / max(len(lengths), 1), sum(map(len, sources))
    frames = int(count) * (1 if info.is_flattened else length) * (info.batch_size or 1)
    # A `take` or a filter may leave any number of them.
    is_cut = any(
        lineage.kind(s) in ("Take", "TakeWhile", "Filter") for s in lineage.stages(dataset)
    )
    most = math.inf if lineage.is_endless(dataset) else episodes * length
    frames = (most if frames < 0 else min(frames, most)) + min(episodes, EPISODES_HELD) * length
    if not is_cut and frames * frame > (memory := _memory()) / 2:
        raise ValueError(
            f"{method} would hold about {in_bytes(frames * frame)} of images, and this process has "
            f"{in_bytes(memory)} of memory. Train on FrameTable.from_path(path) with a Loader or "
            "from_tables, or load with lazy=True, and call fetch() after the shuffle."
        )


def _memory() -> float:
    """The ranks that torchrun starts on one host share it."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _LIMITS:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes) / int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
