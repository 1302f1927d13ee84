"""What a format gives the loader, and what the user asks of it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from dlimp._core.trees import Tree
from dlimp._formats.span import Span, numbered, share


@dataclass(frozen=True)
class ReadOptions:
    shuffle: bool = True
    num_parallel_reads: int | None = tf.data.AUTOTUNE
    seed: int | None = None
    shard: tuple[int, int] | None = None
    on_error: str = "raise"
    vary_by_pass: bool = True
    # For `lazy=True`: gives a source its stand-ins.
    prepare: "Callable[[Source, ReadOptions], Source] | None" = None

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip'. Got {self.on_error!r}.")

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"


@dataclass(frozen=True)
class StandIns:
    """Files that are read in place of the shards, record for record."""

    paths: Mapping[str, str]
    # What the references in them point into.
    shards: Mapping[str, Any]
    # From one of their records to the one to parse, and the size of the original.
    unwrap: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


@dataclass(frozen=True)
class Source:
    spans: Sequence[Span]
    file_format: str
    bytes_per_episode: int
    # From a record, and the words that name it in errors, to a trajectory and its length.
    parse: Callable[[tf.Tensor, tf.Tensor], tuple[Tree, tf.Tensor]]
    # Stored keys whose strings are numbers in bytes, and whether strings can be whole tensors.
    opaque_keys: Collection[str] = ()
    holds_tensors: bool = False
    stand_ins: StandIns | None = None


def own_spans(source: Source, options: ReadOptions) -> list[Span]:
    return share(numbered(source.spans), options.shard)
