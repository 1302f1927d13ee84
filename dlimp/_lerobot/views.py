"""Tables under LeRobot's flat names and dtypes, with its own columns. Nothing is copied."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dlimp._base import storage, trees
from dlimp._base.keys import FRAME_INDEX, INSTRUCTION, METADATA, PRESENT
from dlimp._table.columns import Column, Form, Runs, episodes_of
from dlimp._table.frame_table import FrameTable
from dlimp._table.store import Store

TASK = "task"
NUMBERINGS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
# How the keys begin that a policy uses.
_USED = ("observation", "action")
Rows = Callable[[Store, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class _Made(Column):
    """A column that is worked out as it is read."""

    values: Any = None

    def take(
        self, store: Store, rows: np.ndarray, run: int = 0, episodes: Any = None
    ) -> np.ndarray:
        rows = rows[..., None] + np.arange(run) if run else rows
        return np.asarray(self.values(store, rows), self.dtype)

    def _cells(self, store: Store, rows: np.ndarray) -> np.ndarray:
        return self.take(store, rows)


class View(FrameTable):
    def __init__(self, table: FrameTable, columns: list[Column]) -> None:
        vars(self).update(vars(table), whole=table, _columns=columns)
        self._digest = storage.digest_of([table._digest, [column.path for column in columns]])

    @property
    def _stretch_starts(self) -> np.ndarray:
        return vars(self)["whole"]._stretch_starts

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (vars(self)["whole"], self._columns)


def name_of(column: Column) -> str:
    return trees.join(column.path).replace("/", ".")


def is_camera(column: Column) -> bool:
    if column.holds_strings:
        return bool(column.encoding or column.has_references)
    return column.dtype == np.uint8 and len(column.shape) == 3 and column.shape[2] in (1, 3)


def instructions_of(table: FrameTable) -> tuple[Column | None, Runs]:
    """Without any, every frame has an empty one."""
    columns = filter(None, map(table._column, (INSTRUCTION, TASK)))
    column = next((one for one in columns if one.holds_strings and not one.shape), None)
    none = Runs(np.zeros(1, int), np.zeros(1, int), [b""])
    return column, column.runs(table._store, len(table)) if column else none


def shown(tables: Sequence[FrameTable], kept: Collection[str]) -> tuple[list[View], dict[int, str]]:
    """The views, which also have the `kept` keys as they are, and the text of each `task_index`."""
    features = _shared([_features(table) for table in tables])
    instructions = list(map(instructions_of, tables))
    # One LeRobot dataset keeps its own numbers, by which side files name its frames.
    stored = [tables[0]._column(key) for key in NUMBERINGS]
    is_own = len(tables) == 1 and all(stored[2:]) and not any(one.shape for one in stored if one)
    tasks = _stored_tasks(tables[0], instructions[0][1]) if is_own else {}
    for text in (text for _, runs in instructions for text in runs.values):
        tasks.setdefault(text, len(tasks))

    views, frames, episodes = [], 0, 0
    for table, columns, (texts, runs) in zip(tables, features, instructions, strict=True):
        numbers = _numberings(table, frames, episodes)
        numbers |= {
            key: one.take for key, one in zip(NUMBERINGS, stored, strict=True) if one and is_own
        }
        codes = np.array([tasks[text] for text in runs.values])[runs.codes]
        numbers["task_index"] = functools.partial(_codes, runs._replace(codes=codes))
        # Errors name frames by these.
        numbers |= {"_traj_index": numbers["episode_index"], FRAME_INDEX: numbers["frame_index"]}
        for key, values in numbers.items():
            dtype = np.dtype(np.float32 if key == "timestamp" else np.int64)
            form = Form(by_episode=key in ("episode_index", "_traj_index"))
            columns[key] = _Made("", (key,), dtype, (), form=form, values=values)
        blank = _Made("", (TASK,), np.dtype(object), (), values=_empty_texts)
        columns[TASK] = replace(texts, path=(TASK,)) if texts else blank
        for key in {*kept} - columns.keys():
            column = table._column(key) or table._column(key.replace("/", "."))
            columns |= {key: _as_lerobot_has(column, key)} if column else {}
        views.append(View(table, list(columns.values())))
        frames, episodes = frames + len(table), episodes + table.num_episodes
    return views, {number: text.decode(errors="replace") for text, number in tasks.items()}


def _features(table: FrameTable) -> dict[str, Column]:
    def is_feature(column: Column) -> bool:
        is_own = str(column.path[0]).startswith("_") or column.path[0] == METADATA
        is_blank = column.encoding and column.encoding.is_padding
        return not (is_own or is_blank or name_of(column) in (*NUMBERINGS, INSTRUCTION, TASK))

    padded = [
        str(one.path[1]).replace("/", ".") for one in table._columns if one.path[0] == PRESENT
    ]
    for name in (name for name in padded if name.startswith(_USED)):
        raise ValueError(
            f"Key {name!r} of {table.name} is padded, and LeRobot has no mask for that. Mix only "
            f"tables that have it alike. If its zeros should count as data, drop {PRESENT} with "
            "map."
        )
    return {name_of(c): _as_lerobot_has(c, name_of(c)) for c in filter(is_feature, table._columns)}


def _as_lerobot_has(column: Column, name: str) -> Column:
    dtype = np.dtype({"i": np.int64, "u": np.int64, "b": bool}.get(column.dtype.kind, np.float32))
    if column.holds_strings or is_camera(column) or column.dtype == dtype:
        return replace(column, path=(name,))
    form = Form(by_episode=column.form.by_episode)
    return _Made("", (name,), dtype, column.shape, form=form, values=column.take)


def _shared(features: list[dict[str, Column]]) -> list[dict[str, Column]]:
    """Keys that not all tables have alike are left out, unless a policy would use them."""

    def kind(column: Column | None) -> str:
        if column is None or is_camera(column):
            return "missing" if column is None else "a camera"
        return f"{column.dtype.name.replace('object', 'text')} {list(column.shape)}"

    for name in sorted({name for own in features for name in own}):
        kinds = [kind(own.get(name)) for own in features]
        if len({*kinds}) > 1 and (name.startswith(_USED) or "a camera" in kinds):
            raise ValueError(
                f"Key {name!r} differs between the datasets: {'; '.join(kinds)}. Rename or drop "
                "it, or make it alike with map."
            )
        for own in features if len({*kinds}) > 1 else ():
            own.pop(name, None)
    return features


def _stored_tasks(table: FrameTable, texts: Runs) -> dict[bytes, int]:
    """The table's own number for each text. Empty if a map has changed one and not the other."""
    column: Any = table._column("task_index")
    numbers = column.runs(table._store, len(table))
    rows = np.union1d(numbers.starts, texts.starts)
    pairs = {*zip(texts.codes_of(rows).tolist(), numbers.codes_of(rows).tolist(), strict=True)}
    is_paired = len(pairs) == len(texts.values) == len(numbers.values)
    return {texts.values[t]: int(numbers.values[n]) for t, n in sorted(pairs) if is_paired}


def _numberings(table: FrameTable, frames: int, episodes: int) -> dict[str, Any]:
    """For a table that comes after so many frames and episodes."""
    steps = functools.partial(_steps, table._starts, table._column(FRAME_INDEX))
    # The steps of a table that has kept every n-th of them are numbered anew.
    steps = functools.partial(_divided, steps, table._store.description.get("stride") or 1)
    return {
        "timestamp": functools.partial(_scaled, steps, 1 / (table.fps or 1), 0),
        "frame_index": steps,
        "episode_index": functools.partial(_scaled, episodes_of, 1, episodes),
        "index": functools.partial(_scaled, None, 1, frames),
    }


def _steps(starts: np.ndarray, stored: Column | None, store: Store, rows: np.ndarray) -> np.ndarray:
    return stored.take(store, rows) if stored else rows - starts[episodes_of(store, rows)]


def _divided(values: Rows, stride: int, store: Store, rows: np.ndarray) -> np.ndarray:
    return values(store, rows) // stride


def _scaled(values: Rows | None, scale: float, shift: int, store: Store, rows: np.ndarray) -> Any:
    return (values(store, rows) if values else rows) * scale + shift


def _codes(runs: Runs, _: Store, rows: np.ndarray) -> np.ndarray:
    return runs.codes_of(rows)


def _empty_texts(_: Store, rows: np.ndarray) -> np.ndarray:
    return np.full(rows.shape, b"", object)
