"""What the `meta` folder of a LeRobot dataset says about its episodes and tasks."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dlimp._convert import annotations, parquet
from dlimp._convert.annotations import Row
from dlimp._convert.source import in_natural_order, stop_or_say

_VERSIONS = ("v2.0", "v2.1", "v3.0")


class Video(NamedTuple):
    path: str
    # In seconds, where the file holds other episodes too.
    start: float = 0
    stop: float = math.inf


class Episode(NamedTuple):
    root: str
    number: int
    length: int
    table: str
    # Its range in the column `index`, where the table holds other episodes too.
    rows: tuple[str, int, int] | None
    videos: dict[str, Video]


def read_info(root: Path) -> Row:
    path = root / "meta" / "info.json"
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. Pass the folder that holds meta/ and data/.")
    info = Row(str(path), annotations.read_json(path, dict))
    if (version := info.text("codebase_version")) not in _VERSIONS:
        raise ValueError(
            f"{path} has the version {version!r}. These can be read: {', '.join(_VERSIONS)}."
        )
    features, fps = info.get("features"), info.get("fps")
    if not isinstance(features, dict) or not all(isinstance(f, dict) for f in features.values()):
        raise ValueError(f"{path}: 'features' must hold an object for each name.")
    if not isinstance(fps, int | float) or not fps > 0:
        raise ValueError(f"{path}: 'fps' must be a positive number. Got {fps!r}.")
    return info


def list_episodes(root: Path, *, skip_missing: bool) -> list[Episode]:
    info = read_info(root)
    cameras = [name for name, f in info.get("features").items() if f.get("dtype") == "video"]
    listing = _packed_episodes if _is_packed(info) else _single_episodes
    episodes: dict[int, Episode] = {}
    for episode in listing(root, info, cameras):
        if episodes.setdefault(episode.number, episode) != episode:
            raise ValueError(f"{root / 'meta'} has two entries for episode {episode.number}.")
    total = info.integer("total_episodes") if "total_episodes" in info.values else 0
    if len(episodes) < total:
        problem = f"{root / 'meta'} lists only {len(episodes)} of the {total} episodes."
        stop_or_say(problem, "convert those", skip=skip_missing)
    return [episodes[number] for number in sorted(episodes)]


def read_tasks(root: Path) -> dict[int, str]:
    if not _is_packed(read_info(root)):
        rows = annotations.read_json_lines(root / "meta" / "tasks.jsonl")
        return {row.integer("task_index"): row.text("task") for row in rows}
    path = root / "meta" / "tasks.parquet"
    table = parquet.read(str(path))
    # The text is the index of a pandas frame, which has a name in some releases only.
    column = "task" if "task" in table.column_names else "__index_level_0__"
    return {row.integer("task_index"): row.text(column) for row in _rows(path, table)}


def _is_packed(info: Row) -> bool:
    return info.text("codebase_version").startswith("v3")


def _single_episodes(root: Path, info: Row, cameras: list[str]) -> Iterator[Episode]:
    for row in annotations.read_json_lines(root / "meta" / "episodes.jsonl"):
        number = row.integer("episode_index")
        chunk = number // max(1, info.integer("chunks_size"))
        place = {"episode_chunk": chunk, "episode_index": number}
        videos = {
            name: Video(_fill(root, info, "video_path", video_key=name, **place))
            for name in cameras
        }
        table = _fill(root, info, "data_path", **place)
        yield Episode(str(root), number, row.integer("length"), table, None, videos)


def _packed_episodes(root: Path, info: Row, cameras: list[str]) -> Iterator[Episode]:
    def place(row: Row, prefix: str) -> dict[str, int]:
        return {name: row.integer(f"{prefix}/{name}") for name in ("chunk_index", "file_index")}

    def video(row: Row, name: str) -> Video:
        path = _fill(root, info, "video_path", video_key=name, **place(row, f"videos/{name}"))
        return Video(path, *(row.get(f"videos/{name}/{end}_timestamp") for end in ("from", "to")))

    for path in in_natural_order(root.glob("meta/episodes/*/[!.]*.parquet")):
        for row in _rows(path, parquet.read(str(path), leave_out=re.compile("stats/.*"))):
            number, length = row.integer("episode_index"), row.integer("length")
            table = _fill(root, info, "data_path", **place(row, "data"))
            rows = ("index", row.integer("dataset_from_index"), row.integer("dataset_to_index"))
            videos = {name: video(row, name) for name in cameras}
            yield Episode(str(root), number, length, table, rows, videos)


def _rows(path: Path, table: Any) -> list[Row]:
    return [Row(f"{path}, row {number}", row) for number, row in enumerate(table.to_pylist())]


def _fill(root: Path, info: Row, template: str, **values: Any) -> str:
    text = info.text(template)
    try:
        return str(root / text.format(**values))
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ValueError(
            f"{info.where}: {template} is {text!r}, but may only use {', '.join(values)}."
        ) from None
