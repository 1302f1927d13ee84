"""The statistics of a stored dataset, and a table of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dlimp._base import faults, storage
from dlimp._base.keys import is_selected
from dlimp._base.schema import Leaf
from dlimp._base.storage import as_path
from dlimp._base.wording import counted, one_line, printable, table
from dlimp._formats.opening import StoredDataset
from dlimp._formats.records.spans import ReadOptions
from dlimp._formats.source import EpisodeError, Source
from dlimp._statistics.compute import Elements, compute_statistics
from dlimp._statistics.files import COUNTS
from dlimp._statistics.statistics import Statistics

ACTION_GLOBS = ("action", "actions")
ANY_ACTIONS = ("action*",)
_FIGURES = ("mean", "std", "min", "q01", "q99", "max")


def compute(
    stored: StoredDataset, split: str, globs: Sequence[str] | None, *, progress: bool
) -> Statistics:
    """Of the numeric keys that `globs` select, by default the actions."""
    # Asking for the keys at once keeps videos closed. Only a mistake needs the whole list.
    for asked in (globs, None) if globs else (["action"], ["actions"], None):
        try:
            columns = stored.source(split, keys=asked).schema.fields
            break
        except ValueError:
            if asked is None:
                raise
    if not columns:
        raise ValueError(f"No episode of the split {split!r} can be read. Try `dlimp verify`.")
    numeric = [key for key, field in columns.items() if field.dtype != "string"]
    keys = [key for key in numeric if is_selected(key, globs or ACTION_GLOBS)]
    unmatched = [g for g in globs or () if not any(is_selected(key, [g]) for key in keys)]
    if unmatched or not keys:
        raise ValueError(
            f"No numeric key matches {(unmatched or ACTION_GLOBS)[0]!r}. "
            f"Pass --keys with some of {numeric}."
        )
    if stored.stated_splits:
        from dlimp.dataset import _from_stored

        episodes: Any = _from_stored(stored, split, keys, ReadOptions(shuffle=False), lazy=False)
    else:
        episodes = _elements_of(stored.source(split, keys=keys))
    try:
        return compute_statistics(episodes, keys, progress=progress)
    except faults.or_tensorflows(EpisodeError) as error:
        # The loader's advice is for Python.
        cause = one_line(error).replace(", or pass on_error=skip", "")
        raise ValueError(f"{cause} `dlimp verify` lists every fault.") from None


def _elements_of(source: Source) -> Elements:
    fields = source.schema.fields
    leaves = {f.path: Leaf((None, *f.shape), np.dtype(f.dtype)) for f in fields.values()}
    leaves["_traj_index",] = Leaf((None,), np.dtype(int))
    episodes = source.by_key(range(len(source)), list(fields))
    return Elements(leaves, {}, 1, False, False, lambda *_: (episodes, len(source)))


def require_replaceable(path: str) -> None:
    """Keeps a slip from replacing a dataset's own JSON files."""
    if storage.exists(as_path(path)):
        try:
            Statistics.load(path)
        except faults.or_tensorflows(ValueError):
            raise FileExistsError(
                f"{path} exists, and is not one dataset's statistics. Choose another --output."
            ) from None


def as_text(statistics: Statistics, split: str) -> str:
    episodes = counted(statistics["num_trajectories"], "episode")
    heading = f"{printable(split)}: {episodes}, {counted(statistics['num_transitions'], 'frame')}"
    rows = [["Key", *_FIGURES]]
    for key, figures in statistics.items():
        if key not in COUNTS:
            rows += _rows(key, figures)
    return f"{heading}\n\n{table(rows, '<' + '>' * len(_FIGURES))}"


def _rows(key: str, figures: dict[str, Any]) -> list[list[str]]:
    return [
        [f"{key}{list(index) or ''}", *(f"{figures[name][index]:.5g}" for name in _FIGURES)]
        for index in np.ndindex(np.shape(figures["mean"]))
    ]
