"""Runs of consecutive records, the unit that is shuffled and shared among hosts."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from dlimp._core.notices import warn_once


class Span(NamedTuple):
    """Records `start` to `stop` of a file. Inside a pipeline the fields are scalar tensors."""

    path: Any
    start: Any
    stop: Any
    records_in_file: Any
    compression: Any = ""
    # The `_traj_index` of record `start`.
    traj_index: Any = 0


def numbered(spans: Iterable[Span]) -> list[Span]:
    result, traj_index = [], 0
    for span in spans:
        result.append(span._replace(traj_index=traj_index))
        traj_index += span.stop - span.start
    return result


def as_columns(spans: Sequence[Span]) -> Span:
    """One `Span` whose fields are vectors."""

    def column(field: str) -> tf.Tensor:
        dtype = tf.string if field in ("path", "compression") else tf.int64
        return tf.constant([getattr(span, field) for span in spans], dtype)

    return Span(*map(column, Span._fields))


def episode_count(spans: Iterable[Span]) -> int:
    return sum(span.stop - span.start for span in spans)


def share(spans: Sequence[Span], shard: tuple[int, int] | None) -> list[Span]:
    """One host's consecutive part of numbered spans. Parts differ by at most one episode.

    It depends on no seed, since hosts often have different ones.
    """
    index, count = read_shard(shard)
    total = episode_count(spans)
    low, high = total * index // count, total * (index + 1) // count
    if low == high:
        warn_once(f"Shard {index} of {count} is empty, since there are only {total} episodes.")
    return between(spans, low, high)


def between(spans: Iterable[Span], low: int, high: int) -> list[Span]:
    """The parts of numbered spans that hold episodes `low` to `high`."""
    parts = []
    for span in spans:
        offset = span.start - span.traj_index
        start, stop = max(span.start, low + offset), min(span.stop, high + offset)
        if start < stop:
            parts.append(span._replace(start=start, stop=stop, traj_index=start - offset))
    return parts


def read_shard(shard: Any) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    pair = [operator.index(number) for number in shard] if hasattr(shard, "__len__") else []
    if len(pair) != 2 or not 0 <= pair[0] < pair[1]:
        raise ValueError(f"shard must be (index, count) with 0 <= index < count. Got {shard}.")
    return pair[0], pair[1]
