"""LeRobot datasets: rows in parquet files, and cameras in video files or in the rows."""

import dataclasses
import functools
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from dlimp._convert import clips, lerobot_depth, lerobot_meta, parquet
from dlimp._convert.lerobot_meta import EPISODE_INDEX, Episode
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
from dlimp._core.image_headers import format_of
from dlimp._writing import images
from dlimp._writing.notices import notice

_LANGUAGE = ("language_persistent", "language_events")


def find(root: str, options: Options) -> Splits:
    skip = options.skip_missing
    parquet.forget()
    _described.cache_clear()
    listed = lerobot_meta.list_episodes(Path(root), skip_missing=skip)
    # A stopped conversion notices a change to any file that its handles name.
    meta = (Path(root, "meta", "info.json"), *lerobot_meta.text_files(Path(root)).values())
    handles = [Handle(e.table, f"episode {e.number}", e._replace(meta=meta)) for e in listed]
    handles = present(handles, "parquet files of episodes", skip=skip)
    features, _, _ = _described(root)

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
    features, fps, texts = _described(episode.root)
    rows = _own_rows(episode)
    names = dict.fromkeys([*features, *rows.column_names])

    def column(name: str) -> Any:
        if name not in rows.column_names:
            raise ValueError(f"The column {name!r} is missing, though meta/info.json declares it.")
        feature = features.get(name, {})
        if feature.get("dtype") == "image":
            return [_image(cell, episode.root, name, feature) for cell in rows[name].to_pylist()]
        if feature.get("dtype") == "language" or name in _LANGUAGE or parquet.is_nested(rows[name]):
            return parquet.to_json(rows[name], name)
        return parquet.to_numpy(rows[name], name)

    def frames(name: str) -> Any:
        path, start, stop, limit, shared_with = episode.videos[name]
        if not os.path.exists(path):
            return [b""] * len(rows)
        if shared_with is not None:
            raise ValueError(
                f"meta/episodes gives it frames of {path} that it gives episode {shared_with} too. "
                f"Correct videos/{name}/from_timestamp."
            )
        times = column("timestamp").reshape(-1).astype(np.float64)
        reader = lerobot_depth.frame_reader(name, lerobot_depth.settings_of(features[name]))
        return clips.frames_for_rows(path, times, fps, start, stop, limit, reader)

    def instructions() -> list[str]:
        found = _texts(column("task_index"), texts["task"], "task")
        if episode.tasks and not set(found) <= set(episode.tasks):
            notice("Its rows have other tasks than meta/episodes lists for it. The rows' are kept.")
        return found

    for name in names:
        # pandas may have saved its index as a column.
        if features.get(name, {}).get("dtype") != "video" and not name.startswith("__index_level"):
            yield _key(name, names), functools.partial(column, name)
    for name in episode.videos:
        yield _key(name, names), functools.partial(frames, name)
    if INSTRUCTION not in names:
        yield (INSTRUCTION,), instructions
    if "subtask" in texts and "subtask_index" in names and "subtask" not in names:
        # -1 marks the steps that belong to no subtask.
        subtasks = {-1: ""} | texts["subtask"]
        yield ("subtask",), lambda: _texts(column("subtask_index"), subtasks, "subtask")


def _own_rows(episode: Episode) -> Any:
    """The rows that name the episode as theirs, in order of time."""
    path = episode.table
    rows = parquet.read(path) if episode.rows is None else parquet.read_rows(path, episode.rows)
    others = ""
    if EPISODE_INDEX in rows.column_names:
        numbers = parquet.to_numpy(rows[EPISODE_INDEX], EPISODE_INDEX).reshape(-1)
        if not (is_own := numbers == episode.number).all():
            rows, others = (
                rows.filter(is_own),
                f" Other rows have the {EPISODE_INDEX} {numbers[~is_own][0]}.",
            )
    if len(rows) != episode.length:
        raise ValueError(
            f"It has {len(rows)} rows, but meta/episodes gives {episode.length}.{others}"
        )
    if "frame_index" in rows.column_names:
        steps = parquet.to_numpy(rows["frame_index"], "frame_index").reshape(-1)
        strides = np.diff(np.sort(steps))
        if not strides.all():
            notice("Several of its rows have one frame_index, so they keep their stored order.")
        elif (np.diff(steps) < 0).any():
            rows = rows.take(np.argsort(steps))
        if strides.all() and (strides != strides[:1]).any():
            notice("Its frame_index has gaps, so windows will join steps that were not neighbours.")
    return rows


@functools.lru_cache(maxsize=1)
def _described(root: str) -> tuple[dict[str, Any], float, dict[str, dict[int, str]]]:
    """Read once in each worker, since there may be as many tasks as episodes."""
    info, files = lerobot_meta.read_info(Path(root)), lerobot_meta.text_files(Path(root))
    texts = {kind: lerobot_meta.read_texts(path, kind) for kind, path in files.items()}
    return info.get("features"), info.get("fps"), texts


def _key(name: str, names: Collection[str]) -> Key:
    """Nests at dots, except under another name: `action.joint` stays whole beside `action`."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        if ".".join(parts[:depth]) in names:
            return (*parts[: depth - 1], ".".join(parts[depth - 1 :]))
    return tuple(parts)


def _image(cell: dict[str, Any] | None, root: str, name: str, feature: dict[str, Any]) -> bytes:
    """JPEGs and PNGs stay as they are, and other formats become PNGs."""
    if not cell or not (cell.get("bytes") or cell.get("path")):
        return b""
    stored = cell.get("bytes") or Path(root, cell["path"]).read_bytes()
    if format_of(stored):
        return stored
    try:
        image = images.opened(stored)
        if not image.mode.startswith(("I", "F")):
            mode = image.mode if image.mode in ("L", "RGBA") else "RGB"
            return images.png(np.atleast_3d(np.asarray(image.convert(mode))))
        values = np.asarray(image)
    except (OSError, SyntaxError) as error:
        raise ValueError(
            f"The column {name!r} holds an image that does not decode: {error}"
        ) from None
    depth = lerobot_depth.from_image(values, name, lerobot_depth.settings_of(feature))
    return stored if depth is None else images.png(depth)


def _texts(indices: np.ndarray, texts: dict[int, str], kind: str) -> list[str]:
    numbers = indices.reshape(-1).tolist()
    if unknown := set(numbers) - texts.keys():
        raise ValueError(f"Its {kind}_index {min(unknown)} is not among the {kind}s in meta/.")
    return [texts[number] for number in numbers]
