"""The statistics of a stored dataset, and a table of them."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlimp._base import faults, storage, trees
from dlimp._base.keys import MASK, is_selected
from dlimp._base.schema import Leaf
from dlimp._base.storage import as_path
from dlimp._base.wording import counted, one_line, printable, table
from dlimp._formats.locating import holds_table
from dlimp._formats.opening import StoredDataset
from dlimp._formats.records.spans import ReadOptions
from dlimp._formats.source import EpisodeError, Source
from dlimp._numeric.relative import changed, read_rules
from dlimp._statistics.compute import Elements, Tally, compute_statistics
from dlimp._statistics.files import COUNTS
from dlimp._statistics.statistics import Statistics
from dlimp._table.frame_table import FrameTable
from dlimp._table.loader import Loader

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


def for_openpi(
    paths: Sequence[str],
    split: str,
    state: str,
    action: str,
    horizon: int,
    delta: Sequence[float] | None,
    weights: Any,
    rate: float | None,
) -> Statistics:
    """As its own script takes them: of whole chunks, even beyond an episode's end."""

    def table_of(path: str) -> FrameTable:
        globs = [key.replace(".", "[./]") for key in (state, action)]
        whole = (
            FrameTable.open(path)
            if holds_table(path)
            else FrameTable.from_path(path, split, keys=globs)
        )
        by_name = {trees.join(c.path).replace("/", "."): c for c in whole._columns}
        found = [by_name.get(key.replace("/", ".")) for key in (state, action)]
        if not all(one and not one.holds_strings and len(one.shape) == 1 for one in found):
            raise ValueError(
                f"{path} needs one vector each in --state and --action, of {[*by_name]}."
            )
        keys = dict(
            zip(("state", "actions"), (trees.join(c.path) for c in found if c), strict=True)
        )

        def narrowed(episode: Any) -> Any:
            values = {trees.join(path): value for path, value in trees.leaves(episode)}
            return {new: values[old].astype(np.float32) for new, old in keys.items()}

        return whole.map(narrowed)

    tables = list(map(table_of, paths))
    rate = rate or (tables[0].fps if len({table.fps for table in tables}) > 1 else None)
    loader = Loader(tables, 1, weights=weights, rate=rate, window={"actions": range(horizon)})
    frames, keys = Elements.of(loader, ""), [("state",), ("actions",)]
    mask = [count > 0 for count in delta or () for _ in range(int(abs(count)))]
    rules = read_rules({"actions": "state"}, mask) if any(mask) else ()
    tally = Tally(frames, keys, False, True)
    for element in frames.flat(keys, sys.stderr.isatty()):
        tally.add(changed(element, {rules: None}, lambda key: frames.known.get(f"{MASK}/{key}")), 1)
    return tally.result()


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
    counts = {"episode": statistics["num_trajectories"], "frame": statistics["num_transitions"]}
    heading = (
        f"{printable(split)}: {', '.join(counted(n, noun) for noun, n in counts.items() if n)}"
    )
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
