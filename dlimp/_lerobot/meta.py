"""What LeRobot's trainer and policies ask of a dataset's `meta`, made from its tables."""

import contextlib
import functools
import importlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dlimp._base.keys import is_depth
from dlimp._formats import fingerprints
from dlimp._formats.lerobot import statistics
from dlimp._lerobot.views import TASK, View, is_camera, name_of
from dlimp._statistics.compute import MAX_VALUES, Tally
from dlimp._table.columns import Column, episodes_of
from dlimp._table.loader import Loader

LANGUAGE = ("language_persistent", "language_events")
_SAMPLED_FRAMES, _AT_ONCE = 128, 16
# Fewer frames are summed up as quickly as their statistics are read.
_FEWEST_CACHED = 2**14


class Episodes:
    """As a Hugging Face dataset: a name gives a column, and a number a row."""

    def __init__(self, columns: dict[str, list[Any]]) -> None:
        self._columns, self.column_names = columns, list(columns)

    def __len__(self) -> int:
        return len(self._columns["length"])

    def __getitem__(self, key: Any) -> Any:
        columns = self._columns
        return columns[key] if isinstance(key, str) else {n: columns[n][key] for n in columns}


class Meta:
    root = revision = None
    # Where each episode begins among the indices of the dataset, and where the last one ends.
    bounds: np.ndarray

    def __init__(
        self,
        views: Sequence[View],
        tasks: dict[int, str],
        fps: float,
        shapes: Mapping[str, tuple[int, ...]],
        loader: Callable[[int], Loader],
    ) -> None:
        """`shapes` has the features, and `loader` draws their frames without any window."""
        self._views, self._tasks, self._loader, self.fps = views, tasks, loader, fps
        described = views[0]._store.description
        names = {key.replace("/", "."): own for key, own in described.get("names", {}).items()}
        columns = (column for column in views[0]._columns if name_of(column) in shapes)
        self.features = {name_of(c): _feature(c, shapes[name_of(c)], names) for c in columns}
        self.shapes = {key: one["shape"] for key, one in self.features.items()}
        self.names = {key: one["names"] for key, one in self.features.items()}
        self.camera_keys = [key for key, one in self.features.items() if one["dtype"] == "video"]
        self.depth_keys = [k for k in self.camera_keys if self.features[k]["info"]["is_depth_map"]]
        self.video_keys, self.image_keys = list(self.camera_keys), list[str]()
        self.has_language_columns = any(key in self.features for key in LANGUAGE)
        self.total_frames, self.total_tasks = sum(map(len, views)), len(tasks)
        self.total_episodes = sum(view.num_episodes for view in views)
        self.repo_id = "+".join(dict.fromkeys(view.name or "table" for view in views))
        self.robot_type = described.get("robot_type")

    @functools.cached_property
    def tasks(self) -> Any:
        """A pandas frame, which LeRobot brings."""
        frame = importlib.import_module("pandas").DataFrame
        return frame({"task_index": list(self._tasks)}, index=list(self._tasks.values()))

    @functools.cached_property
    def episodes(self) -> Episodes:
        lengths = np.concatenate([np.diff(view._starts) for view in self._views])
        numbers, tasks = list[int](), list[list[str]]()
        for view in self._views:
            episode, task = (view._column(key) for key in ("episode_index", TASK))
            assert episode and task
            numbers += episode.take(view._store, view._starts[:-1].clip(max=len(view) - 1)).tolist()
            runs = task.runs(view._store, len(view))
            own = [dict[str, None]() for _ in range(view.num_episodes)]
            for number, code in zip(episodes_of(view._store, runs.starts), runs.codes, strict=True):
                own[number][runs.values[code].decode(errors="replace")] = None
            tasks += map(list, own)
        ranges = {"dataset_from_index": self.bounds[:-1], "dataset_to_index": self.bounds[1:]}
        ranges["length"] = lengths
        lists = {name: column.tolist() for name, column in ranges.items()}
        return Episodes({"episode_index": numbers, "tasks": tasks, **lists})

    @functools.cached_property
    def stats(self) -> dict[str, dict[str, np.ndarray]]:
        """Of the frames as they are drawn: of all for numbers, and of a sample for images."""

        def compute() -> dict[str, Any]:
            return self._of_numbers() | self._of_images()

        settings = ["lerobot", 1, self._loader(1)._sampling.identity(), self.shapes]
        is_cached = self.total_frames >= _FEWEST_CACHED
        found = fingerprints.remembered([], settings, compute) if is_cached else compute()
        return {key: {name: np.array(v) for name, v in own.items()} for key, own in found.items()}

    def _of_numbers(self) -> dict[str, Any]:
        frames = self._loader(1)._sampling.elements()

        def summed(keys: list[str]) -> dict[str, Any]:
            tally = Tally(frames, paths := [(key,) for key in keys], False, False)
            for element in frames.flat(paths, self.total_frames >= 2**20):
                tally.add(element, 1)
            return {k: statistics.of_summary(s, tally.frames) for k, s in tally.summaries.items()}

        kinds = {key: one["dtype"] for key, one in self.features.items()}
        keys = [key for key, kind in kinds.items() if kind not in ("video", "string", "language")]
        keys = [key for key in keys if math.prod(self.shapes[key]) <= MAX_VALUES]
        # A NaN is an error only in a key that a policy normalises.
        with contextlib.suppress(ValueError):
            return summed(keys)
        found = summed([key for key in keys if key.startswith(("observation", "action", "index"))])
        for key in sorted({*keys} - found.keys()):
            with contextlib.suppress(ValueError):
                found |= summed([key])
        return found

    def _of_images(self) -> dict[str, Any]:
        counts, in_metres = dict[str, Any](), dict[str, bool]()
        with self._loader(_AT_ONCE) as loader:
            for batch in itertools.islice(
                loader, _SAMPLED_FRAMES // _AT_ONCE * bool(self.camera_keys)
            ):
                for key in self.camera_keys:
                    counts[key] = counts.get(key, 0) + statistics.histogram(batch[key], _AT_ONCE)
                    in_metres[key] = batch[key].dtype.kind == "f"
        return {
            key: statistics.of_histogram(own, _SAMPLED_FRAMES, in_metres=in_metres[key])
            for key, own in counts.items()
        }


def _feature(column: Column, shape: tuple[int, ...], names: Mapping[str, Any]) -> dict[str, Any]:
    name = name_of(column)
    if is_camera(column):
        dtype = column.encoding.dtype if column.encoding else "uint8"
        info = {"is_depth_map": dtype != "uint8" or (is_depth(name) and shape[2] == 1)}
        axes = ["height", "width", "channels"]
        return {"dtype": "video", "shape": shape, "names": axes, "info": info}
    text = "language" if name in LANGUAGE else "string"
    own = names.get(name) if len(names.get(name, ())) == math.prod(shape) else None
    dtype = text if column.holds_strings else column.dtype.name
    return {"dtype": dtype, "shape": shape or (1,), "names": own}
