"""Gives encoded episodes their places in a dataset, and writes LeRobot's files for them."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from dlimp._base import storage
from dlimp._base.keys import INSTRUCTION, RECORDED_INDEX, TASKS
from dlimp._base.schema import Encoding, Schema
from dlimp._base.sources import Options
from dlimp._formats.lerobot import (
    cameras,
    depth,
    features,
    manifest,
    meta,
    modality,
    parquet,
    statistics,
)
from dlimp._formats.lerobot.cameras import Style
from dlimp._formats.lerobot.features import Feature
from dlimp._formats.lerobot.manifest import Manifest
from dlimp._formats.lerobot.output import INFO
from dlimp._formats.lerobot.parquet import pa, pq
from dlimp._formats.lerobot.records import Record
from dlimp._media.encoders import Clip, Joiner

_EPISODES = "meta/episodes"
_PLACE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_CHUNK, _EPISODE = "chunk-{episode_chunk:03d}", "episode_{episode_index:06d}"
_LAYOUTS: dict[str, dict[str, Any]] = {
    "3.0": {
        "data_files_size_in_mb": 100,
        "video_files_size_in_mb": 200,
        "data_path": f"data/{_PLACE}.parquet",
        "video_path": f"videos/{{video_key}}/{_PLACE}.mp4",
    },
    "2.1": {
        "data_path": f"data/{_CHUNK}/{_EPISODE}.parquet",
        "video_path": f"videos/{_CHUNK}/{{video_key}}/{_EPISODE}.mp4",
    },
}
# LeRobot compares times as float32, to within 1e-4 s, which fails in a longer video.
_LONGEST_SECONDS = 1000
_ROWS_IN_A_GROUP = 1000


@dataclass(frozen=True)
class Start:
    """The dataset that episodes are added to. A new one has only its `info`."""

    info: dict[str, Any]
    manifest: Manifest = field(default_factory=Manifest)
    root: str = ""
    tasks: tuple[str, ...] = ()
    # Its parquet files of rows.
    tables: tuple[str, ...] = ()
    # For `data`, `meta/episodes` and each `videos/NAME`, the number of the next file.
    file_numbers: Mapping[str, int] = field(default_factory=dict)

    @property
    def version(self) -> str:
        return str(self.info["codebase_version"][1:])

    @staticmethod
    def read(root: str) -> "Start":
        """Of a dataset that dlimp wrote."""
        info = dict(meta.read_info(root).values)
        tasks = meta.read_texts(meta.text_files(root)["task"], "task")
        numbers: dict[str, int] = {}
        for prefix in ("data", _EPISODES, *(f"videos/{name}" for name in info["features"])):
            for path in Path(root, prefix).glob("chunk-*/file-*"):
                chunk, file = map(int, re.findall(r"\d+", f"{path.parent.name} {path.stem}")[:2])
                following = chunk * info["chunks_size"] + file + 1
                numbers[prefix] = max(numbers.get(prefix, 0), following)
        listed = meta.list_episodes(root, Options())
        return Start(
            info,
            manifest.read(root) or Manifest(),
            root,
            tuple(tasks[number] for number in sorted(tasks)),
            tuple(dict.fromkeys(episode.table for episode in listed)),
            numbers,
        )


def empty_info(
    version: str, fps: int, robot_type: str | None, declared: dict[str, Feature]
) -> dict[str, Any]:
    own = {n: {"dtype": d, "shape": [1], "names": None} for n, d in features.BOOKKEEPING.items()}
    has_video = any(feature["dtype"] == "video" for feature in declared.values())
    return {
        "codebase_version": f"v{version}",
        "robot_type": robot_type,
        "fps": fps,
        **dict.fromkeys(("total_episodes", "total_frames", "total_tasks"), 0),
        "chunks_size": 1000,
        **_LAYOUTS[version],
        **({} if has_video else {"video_path": None}),
        "splits": {},
        "features": declared | own,
    }


class Assembly:
    """Writes in `folder` the files that are new or changed, and leaves `start.root` as it is."""

    def __init__(
        self,
        folder: str,
        start: Start,
        about: Schema,
        encodings: Mapping[str, Encoding],
        style: Style,
    ) -> None:
        """`encodings` are those of the cameras, and `style` is for any that an episode lacks."""
        self._folder, self._start, self._about = folder, start, about
        self._encodings, self._style = encodings, style
        self._features: dict[str, Feature] = start.info["features"]
        self._is_packed = start.info["codebase_version"].startswith("v3")
        self._episodes, self._frames = start.info["total_episodes"], start.info["total_frames"]
        self._splits = dict(start.info.get("splits") or {})
        # The tasks that other columns point at have their numbers already.
        tasks = dict.fromkeys([*start.tasks, *about.texts.get(TASKS, {}).values()])
        self._tasks = {task: number for number, task in enumerate(tasks)}
        self._histograms = {n: np.array(h, float) for n, h in start.manifest.histograms.items()}
        self._numbers = {prefix: number - 1 for prefix, number in start.file_numbers.items()}
        self._tables, self._metadata = list(start.tables), list[Any]()
        self._listed: list[dict[str, Any]] = []
        # The open parquet and video files, by their prefix.
        self._open: dict[str, Any] = {}
        # In the order in which they are to appear. Each refers only to those before it.
        self.names: list[str] = []
        self._listing = ""

    def add_split(self, split: str, shards: Iterator[Iterator[Record]]) -> None:
        first = self._episodes
        for records in shards:
            for record in records:
                self._add(record)
            for prefix in self._open.keys() - {_EPISODES}:
                self._open.pop(prefix).close()
        earlier, _, last = str(self._splits.get(split, "")).rpartition(",")
        if last.endswith(f":{first}"):
            last, first = "", int(last.partition(":")[0])
        self._splits[split] = ",".join(filter(None, [earlier, last, f"{first}:{self._episodes}"]))

    def finish(self, contents: Manifest) -> None:
        self._list_episodes()
        self.close()
        self._write_texts(TASKS, list(self._tasks), as_lines=not self._is_packed)
        for kind in self._about.texts.keys() - {TASKS}:
            self._write_texts(kind, list(self._about.texts[kind].values()), as_lines=False)
        is_there = self._start.root and Path(self._start.root, modality.NAME).exists()
        if self._about.groups and not is_there:
            stored = modality.to_json(self._about.groups, self._features)
            storage.write_json(self._new(modality.NAME), stored)
        self._write_metadata()
        histograms = {n: np.ceil(h).astype(int).tolist() for n, h in self._histograms.items()}
        contents = replace(contents, histograms=histograms, splits=self._splits)
        Path(self._new(manifest.NAME)).write_text(contents.to_text())
        self.names.sort(key=lambda name: name == self._listing)
        storage.write_json(self._new("meta/stats.json"), self._statistics())
        totals = {"episodes": self._episodes, "frames": self._frames, "tasks": len(self._tasks)}
        if not self._is_packed:
            videos = sum(feature["dtype"] == "video" for feature in self._features.values())
            chunks = -(-self._episodes // self._start.info["chunks_size"])
            totals |= {"videos": videos * self._episodes, "chunks": chunks}
        info = self._start.info | {f"total_{name}": total for name, total in totals.items()}
        storage.write_json(self._new(INFO), info | {"splits": self._splits})

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            while self._open:
                stack.callback(self._open.popitem()[1].close)

    def _add(self, record: Record) -> None:
        length, steps = record.length, record.steps
        values = {features.name_of(key): steps[key].chunk(0) for key in steps.column_names}
        tasks = [task.decode() for task in values.pop(INSTRUCTION).to_pylist()]
        own = {
            "timestamp": (np.arange(length) / self._start.info["fps"]).astype(np.float32),
            # A record has these only if steps were lost.
            RECORDED_INDEX: np.asarray(values.get(RECORDED_INDEX, range(length))),
            "episode_index": np.full(length, self._episodes),
            "index": np.arange(self._frames, self._frames + length),
            "task_index": np.array([self._tasks.setdefault(t, len(self._tasks)) for t in tasks]),
        }
        values |= {name: pa.array(rows) for name, rows in own.items()}
        listed = dict.fromkeys([*tasks, *self._annotations(values)])
        row = {"episode_index": self._episodes, "tasks": [*listed], "length": length}
        summaries, places = {}, dict[str, Any]()
        for key, encoding in self._encodings.items():
            name, camera = features.name_of(key), record.cameras.get(key)
            if camera is None:
                is_video = self._features[name]["dtype"] == "video"
                style = self._style if is_video else replace(self._style, video=None)
                column = cameras.black(key, encoding, length, style)
                camera, values[name] = column.camera, features.to_arrow(column.rows)
            if camera.clip:
                places |= self._add_clip(name, camera.clip, length)
            self._histograms[name] = self._histograms.get(name, 0) + camera.histogram
            summaries[name] = self._of_histogram(name, camera.histogram, length)
        table = self._table(values)
        row |= self._add_rows(table) | places
        summaries |= {
            name: statistics.of_numbers(parquet.to_numpy(table[name], name))
            for name in self._summarised()
            if name not in summaries
        }
        self._listed.append(row | {"stats": {name: summaries[name] for name in self._summarised()}})
        if len(self._listed) == _ROWS_IN_A_GROUP:
            self._list_episodes()
        if record.metadata.num_columns:
            self._metadata.append(record.metadata)
        self._episodes, self._frames = self._episodes + 1, self._frames + length

    def _annotations(self, values: Mapping[str, Any]) -> Iterator[str]:
        """GR00T lists their texts among the tasks of an episode."""
        texts = self._about.texts.get(TASKS, {})
        for key, kind in self._about.pointers.items():
            name = features.name_of(key)
            if kind == TASKS and name in values and name not in features.BOOKKEEPING:
                numbers = np.unique(parquet.to_numpy(pa.chunked_array([values[name]]), name))
                yield from (texts[number] for number in map(str, numbers) if number in texts)

    def _table(self, values: dict[str, Any]) -> Any:
        columns = {
            name: features.to_column(values[name], name, feature)
            for name, feature in self._features.items()
            if feature["dtype"] != "video"
        }
        table = pa.table(columns)
        return table.replace_schema_metadata(features.schema_metadata(self._features))

    def _add_rows(self, table: Any) -> dict[str, Any]:
        if "data" not in self._open:
            path = self._next_file("data", self._start.info["data_path"])
            self._open["data"] = pq.ParquetWriter(path, table.schema)
            self._tables.append(path)
        # A group of rows for each episode, so that one can be read alone.
        self._open["data"].write_table(table, row_group_size=len(table))
        if not self._is_packed:
            self._open.pop("data").close()
            return {}
        span = {"dataset_from_index": self._frames, "dataset_to_index": self._frames + len(table)}
        return self._place("data") | span

    def _add_clip(self, name: str, clip: Clip, length: int) -> dict[str, Any]:
        prefix, fps = f"videos/{name}", self._start.info["fps"]
        file: Joiner | None = self._open.get(prefix)
        if file and not (
            clip.can_follow(file.first) and file.frames + clip.count <= _LONGEST_SECONDS * fps
        ):
            self._open.pop(prefix).close()
        if prefix not in self._open:
            path = self._next_file(prefix, self._start.info["video_path"], video_key=name)
            self._open[prefix] = Joiner(path, clip, fps)
        start = self._open[prefix].add(clip)
        if not self._is_packed:
            self._open.pop(prefix).close()
            return {}
        times = {"from_timestamp": start / fps, "to_timestamp": (start + length) / fps}
        return self._place(prefix) | {f"{prefix}/{end}": time for end, time in times.items()}

    def _list_episodes(self) -> None:
        listed, self._listed = self._listed, []
        if not self._is_packed:
            stats = [{"episode_index": r["episode_index"], "stats": r.pop("stats")} for r in listed]
            self._add_lines("meta/episodes_stats.jsonl", stats)
            self._listing = "meta/episodes.jsonl"
            return self._add_lines(self._listing, listed)
        if not listed:
            return
        path = _EPISODES not in self._open and self._next_file(
            _EPISODES, f"{_EPISODES}/{_PLACE}.parquet"
        )
        for row in listed:
            for name, summary in row.pop("stats").items():
                row |= {f"stats/{name}/{figure}": value for figure, value in summary.items()}
            row |= self._place(_EPISODES)
        table = pa.Table.from_pylist(listed)
        if path:
            self._open[_EPISODES] = pq.ParquetWriter(path, table.schema)
            self._listing = self.names[-1]
        self._open[_EPISODES].write_table(table)

    def _write_texts(self, kind: str, texts: list[str], *, as_lines: bool) -> None:
        rows = [{f"{kind}_index": number, kind: text} for number, text in enumerate(texts)]
        if as_lines:
            Path(self._new(f"meta/{kind}s.jsonl")).write_text(_lines(rows), "utf-8")
            return
        table = pa.Table.from_pylist(rows, metadata={"pandas": json.dumps(_pandas_frame(kind))})
        pq.write_table(table, self._new(f"meta/{kind}s.parquet"))

    def _write_metadata(self) -> None:
        if not self._metadata:
            return
        earlier = os.path.join(self._start.root, manifest.METADATA_NAME)
        tables = [parquet.read(earlier)] if self._start.root else []
        schema = self._metadata[0].schema
        table = pa.concat_tables([*(t.cast(schema) for t in tables), *self._metadata])
        columns = {key: features.as_text(table[key]) for key in table.column_names}
        pq.write_table(pa.table(columns), self._new(manifest.METADATA_NAME))

    def _statistics(self) -> dict[str, statistics.Summary]:
        def of_column(name: str) -> statistics.Summary:
            tables = (parquet.read(path, name.__eq__) for path in self._tables)
            return statistics.of_numbers(
                np.concatenate([parquet.to_numpy(t[name], name) for t in tables])
            )

        summaries = {
            name: self._of_histogram(name, self._histograms[name], self._frames)
            if name in self._histograms
            else of_column(name)
            for name in self._summarised()
        }
        # In version 2.1 only GR00T reads this file, and it takes every figure by dimension.
        for summary in () if self._is_packed else summaries.values():
            del summary["count"]
        return summaries

    def _summarised(self) -> list[str]:
        return [n for n, feature in self._features.items() if features.has_statistics(n, feature)]

    def _of_histogram(self, name: str, counts: np.ndarray, frames: int) -> statistics.Summary:
        unit = depth.settings_of(self._features[name]).get("depth_unit")
        if not self._is_packed and "image" in name and len(counts) == 1:
            # The LeRobot of version 2.1 demands three channels under such a name.
            counts = np.repeat(counts, 3, 0)
        return statistics.of_histogram(counts, frames, in_metres=unit == "m")

    def _next_file(self, prefix: str, template: str, **values: str) -> str:
        self._numbers[prefix] = self._numbers.get(prefix, -1) + 1
        size = self._start.info["chunks_size"]
        chunk, file = divmod(self._numbers[prefix], size)
        episode = {"episode_chunk": self._episodes // size, "episode_index": self._episodes}
        return self._new(template.format(chunk_index=chunk, file_index=file, **episode, **values))

    def _place(self, prefix: str) -> dict[str, int]:
        chunk, file = divmod(self._numbers[prefix], self._start.info["chunks_size"])
        return {f"{prefix}/chunk_index": chunk, f"{prefix}/file_index": file}

    def _add_lines(self, name: str, rows: list[dict[str, Any]]) -> None:
        earlier = Path(self._start.root, name)
        if name not in self.names and self._start.root and earlier.exists():
            Path(self._new(name)).write_bytes(earlier.read_bytes().rstrip() + b"\n")
        path = os.path.join(self._folder, name) if name in self.names else self._new(name)
        with open(path, "a", encoding="utf-8") as file:
            file.write(_lines(rows))

    def _new(self, name: str) -> str:
        """The path for a file that is about to be written."""
        if not {"", ".", ".."}.isdisjoint(name.split("/")):
            raise ValueError(f"{name!r} is no plain path inside the dataset. Rename its key.")
        self.names.append(name)
        path = os.path.join(self._folder, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return path


def _pandas_frame(kind: str) -> dict[str, Any]:
    """LeRobot expects the texts to be the index of a pandas frame."""
    columns = ((f"{kind}_index", "int64", "int64"), (kind, "unicode", "object"))
    return {
        "index_columns": [kind],
        "column_indexes": [],
        "columns": [
            {"name": name, "field_name": name, "pandas_type": a, "numpy_type": b, "metadata": None}
            for name, a, b in columns
        ],
    }


def _lines(rows: list[dict[str, Any]]) -> str:
    return "".join(f"{json.dumps(row)}\n" for row in rows)
