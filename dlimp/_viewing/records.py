"""The records of a split one at a time, with their places, whether or not they can be read."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import tensorflow as tf
from tqdm import tqdm

from dlimp._core.graph import without_autograph
from dlimp._formats import containers
from dlimp._formats.span import Span, as_columns

Item = TypeVar("Item")


@dataclass(frozen=True)
class Record:
    path: str
    # Its position in the file, and in the split, where the loaders call it `_traj_index`.
    number: int
    episode: int
    # Empty if it cannot be read.
    data: bytes

    @property
    def where(self) -> str:
        return f"Episode {self.episode} (record {self.number} of {self.path})"


def read(spans: Sequence[Span], file_format: str) -> Iterator[Record]:
    """Exactly one for each place in the numbered `spans`, going on past damage."""
    reader = containers.reader_for(file_format, salvage=True)

    @without_autograph
    def span_records(span: Span) -> tf.data.Dataset:
        return reader(span, span.stop - span.start)

    stored = tf.data.Dataset.from_tensor_slices(as_columns(spans)).flat_map(span_records)
    pairs = stored.prefetch(1).as_numpy_iterator()
    for span in spans:
        for number in range(span.start, span.stop):
            _, data = next(pairs)
            yield Record(span.path, number, span.traj_index + number - span.start, data)


def with_progress(items: Iterable[Item], label: str, total: int) -> Iterable[Item]:
    """Shows a bar on a terminal only, and clears it at the end."""
    return tqdm(items, label, total, leave=False, unit=" episodes", disable=None)
