"""Goes through the episodes of a source, for tools that stop at the first fault."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from dlimp._base.episodes import Episode
from dlimp._base.sources import EpisodeSource
from dlimp._formats.opening import StoredDataset
from dlimp._formats.source import EpisodeError

Item = TypeVar("Item")


def split_names(stored: StoredDataset, asked: str | None) -> Sequence[str]:
    return stored.splits if asked is None else [asked]


def episodes_of(
    source: EpisodeSource, numbers: Sequence[int], label: str
) -> Iterator[tuple[int, Episode]]:
    """Frames that need decoding come as references, since a whole episode's may not fit."""
    for number in with_progress(numbers, label, len(numbers)):
        try:
            episode = source.read(number, lazy=True)
        except EpisodeError as error:
            raise ValueError(f"{error} `dlimp verify` lists every fault.") from None
        yield number, episode


def first_string(source: EpisodeSource, values: np.ndarray) -> np.ndarray:
    """An array of one string: the first that is not `""`, fetched, if there is one."""
    strings = filter(None, values.flat) if values.dtype == object else ()
    fetched = filter(None, (source.fetch([string])[0] for string in strings))
    return np.array([next(fetched, b"")], object)


def with_progress(items: Iterable[Item], label: str, total: int) -> Iterable[Item]:
    """Shows a bar on a terminal only, and clears it at the end."""
    return tqdm(items, label, total, leave=False, unit=" episodes", disable=None)
