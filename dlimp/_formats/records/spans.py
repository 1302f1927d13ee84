"""Runs of consecutive records, the unit that is shuffled and shared among hosts."""

import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from dlimp._base.names import DatasetName
from dlimp._base.notices import warn_once

if TYPE_CHECKING:
    import tensorflow as tf

    from dlimp._base.trees import Tree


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

    # Only now, since a conversion counts records without TensorFlow.
    import tensorflow as tf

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


@dataclass(frozen=True)
class ReadOptions:
    shuffle: bool = True
    # This is tf.data.AUTOTUNE.
    num_parallel_reads: int | None = -1
    seed: int | None = None
    shard: tuple[int, int] | None = None
    on_error: str = "raise"
    vary_by_epoch: bool = True
    # Positions in the split of the episodes to read, or None for all.
    episodes: Sequence[int] | None = None
    # For `lazy=True`: gives a source its index files.
    prepare: "Callable[[RecordFiles, ReadOptions], RecordFiles] | None" = None
    # By default that of the folder which holds the files.
    name: DatasetName | None = None

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip'. Got {self.on_error!r}.")

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"


@dataclass(frozen=True)
class IndexFiles:
    """Files that are read in place of the shards, record for record."""

    paths: Mapping[str, str]
    # What the references in them point into.
    shards: Mapping[str, Any]
    # From one of their records to the one to parse, and the size of the original.
    unwrap: "Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]"


@dataclass(frozen=True)
class RecordFiles:
    spans: Sequence[Span]
    file_format: str
    bytes_per_episode: int
    # From a record, and the words that name it in errors, to a trajectory and its length.
    parse: "Callable[[tf.Tensor, tf.Tensor], tuple[Tree, tf.Tensor]]"
    # Stored keys whose strings are numbers in bytes, and whether strings can be whole tensors.
    opaque_keys: Collection[str] = ()
    holds_tensors: bool = False
    index_files: IndexFiles | None = None


def own_spans(source: RecordFiles, options: ReadOptions) -> list[Span]:
    spans = numbered(source.spans)
    if options.episodes is not None:
        chosen = require_episodes(options.episodes, episode_count(spans))
        runs = [list(run) for _, run in itertools.groupby(enumerate(chosen), lambda p: p[1] - p[0])]
        spans = numbered(s for run in runs for s in between(spans, run[0][1], run[-1][1] + 1))
    return share(spans, options.shard)


def require_episodes(episodes: Iterable[Any], count: int) -> list[int]:
    numbers = list(episodes) if isinstance(episodes, Iterable) else []
    for number in numbers or [episodes]:
        if (
            isinstance(number, bool)
            or not isinstance(number, Integral)
            or not numbers
            or not 0 <= int(number) < count
        ):
            raise ValueError(f"episodes must list numbers from 0 to {count - 1}. Got {number!r}.")
    return list(map(int, numbers))
