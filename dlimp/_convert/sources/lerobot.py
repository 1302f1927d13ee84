"""LeRobot datasets: rows in parquet files, and cameras in video files or in the rows."""

import dataclasses
import functools
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dlimp._convert import clips, lerobot_meta, parquet
from dlimp._convert.lerobot_meta import Episode
from dlimp._convert.source import (
    INSTRUCTION,
    Fields,
    Handle,
    Key,
    Options,
    Splits,
    is_selected,
    present,
    report_missing,
)


def find(root: str, options: Options) -> Splits:
    skip = options.skip_missing
    listed = lerobot_meta.list_episodes(Path(root), skip_missing=skip)
    handles = [Handle(episode.table, f"episode {episode.number}", episode) for episode in listed]
    handles = present(handles, "parquet files of episodes", skip=skip)
    features = lerobot_meta.read_info(Path(root)).get("features")

    left_out = set()
    for camera in handles[0].details.videos if handles else ():
        paths = list(dict.fromkeys(handle.details.videos[camera].path for handle in handles))
        absent = [path for path in paths if not os.path.exists(path)]
        if is_selected(_key(camera, features), options.drop):
            continue
        if len(absent) == len(paths):
            left_out.add(camera)
        remedy = "leave out that camera" if camera in left_out else 'store "" for their frames'
        report_missing(f"videos of {camera}", absent, remedy, skip=skip)

    def without_left_out(handle: Handle) -> Handle:
        videos = {name: v for name, v in handle.details.videos.items() if name not in left_out}
        return dataclasses.replace(handle, details=handle.details._replace(videos=videos))

    return {"train": list(map(without_left_out, handles))}


def read(handle: Handle) -> Fields:
    episode: Episode = handle.details
    features, fps, tasks = _shared(episode.root)
    rows = parquet.read(episode.table, where=episode.rows)
    if len(rows) != episode.length:
        raise ValueError(f"It has {len(rows)} rows, but meta/episodes gives {episode.length}.")
    names = dict.fromkeys([*features, *rows.column_names])

    def column(name: str) -> Any:
        if name not in rows.column_names:
            raise ValueError(f"The column {name!r} is missing, though meta/info.json declares it.")
        if features.get(name, {}).get("dtype") == "image":
            return [_image(cell, episode.root) for cell in rows[name].to_pylist()]
        return parquet.to_numpy(rows[name], name)

    for name in names:
        # pandas may have saved its index as a column.
        if features.get(name, {}).get("dtype") != "video" and not name.startswith("__index_level"):
            yield _key(name, names), functools.partial(column, name)
    for name, (path, start, stop) in episode.videos.items():
        if os.path.exists(path):
            times = column("timestamp").reshape(-1).astype(np.float64)
            yield _key(name, names), clips.frames_for_rows(path, times, fps, start, stop)
        else:
            yield _key(name, names), [b""] * len(rows)
    if INSTRUCTION not in names:
        yield (INSTRUCTION,), lambda: _texts(column("task_index").reshape(-1).tolist(), tasks)


@functools.lru_cache(maxsize=1)
def _read_shared(root: str, modified: float) -> tuple[dict[str, Any], float, dict[int, str]]:
    info = lerobot_meta.read_info(Path(root))
    return info.get("features"), info.get("fps"), lerobot_meta.read_tasks(Path(root))


def _shared(root: str) -> tuple[dict[str, Any], float, dict[int, str]]:
    """Read once in each worker, since there may be as many tasks as episodes."""
    return _read_shared(root, max(path.stat().st_mtime for path in Path(root, "meta").iterdir()))


def _key(name: str, names: Collection[str]) -> Key:
    """Nests at dots, except under another name: `action.joint` stays whole beside `action`."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        if ".".join(parts[:depth]) in names:
            return (*parts[: depth - 1], ".".join(parts[depth - 1 :]))
    return tuple(parts)


def _image(cell: dict[str, Any] | None, root: str) -> bytes:
    if not cell or not (cell.get("bytes") or cell.get("path")):
        return b""
    return cell.get("bytes") or Path(root, cell["path"]).read_bytes()


def _texts(indices: Sequence[int], tasks: dict[int, str]) -> list[str]:
    if unknown := set(indices) - set(tasks):
        raise ValueError(f"Its task_index {min(unknown)} is not among the tasks in meta/.")
    return [tasks[index] for index in indices]
