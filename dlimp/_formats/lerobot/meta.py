"""What the `meta` folder of a LeRobot dataset says about its episodes and tasks."""

import collections
import functools
import glob
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dlimp._base import annotations, faults, storage
from dlimp._base.annotations import Row
from dlimp._base.notices import warn_once
from dlimp._base.sources import Options
from dlimp._formats.finding import in_natural_order, matching, stop_or_warn
from dlimp._formats.lerobot import manifest, parquet

_VERSIONS = ("v2.0", "v2.1", "v3.0")
EPISODE_INDEX = "episode_index"
# How the names of GR00T's columns begin, whose numbers are those of tasks.
ANNOTATION = "annotation."


class Video(NamedTuple):
    path: str
    # In seconds, where the file holds other episodes too. The next one's frames begin at `limit`.
    start: float = 0
    stop: float = math.inf
    limit: float = math.inf
    # Another episode that the metadata gives some of the same frames.
    shared_with: int | None = None
    # Another file of the same camera, if there is one.
    sibling: str = ""


class Episode(NamedTuple):
    root: str
    number: int
    length: int
    tasks: tuple[str, ...]
    table: str
    videos: dict[str, Video]
    # The table's rows from its first to its last, or None to read all.
    rows: range | None = None


def read_info(root: Path | str) -> Row:
    path = storage.under(root, "meta/info.json")
    if not storage.exists(path):
        raise FileNotFoundError(f"{path} is missing. Pass the folder that holds meta/ and data/.")
    info = Row(path, annotations.read_json(path, dict))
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


def list_episodes(root: Path | str, options: Options) -> list[Episode]:
    info = read_info(root)
    cameras = [name for name, f in info.get("features").items() if f.get("dtype") == "video"]
    listing = _packed_episodes if _is_packed(info) else _single_episodes
    episodes: dict[int, Episode] = {}
    is_growing = storage.exists(storage.under(root, manifest.ARRIVING))
    for episode in listing(root, info, cameras):
        if is_growing and episode.number >= info.integer("total_episodes"):
            continue
        if episodes.setdefault(episode.number, episode) != episode:
            raise ValueError(f"{root}/meta has two entries for episode {episode.number}.")
    totals = {n: info.integer(n) for n in ("total_episodes", "total_frames") if n in info.values}
    frames = sum(episode.length for episode in episodes.values())
    if len(episodes) < (total := totals.get("total_episodes", 0)):
        problem = f"{root}/meta lists only {len(episodes)} of the {total} episodes."
        stop_or_warn(problem, "convert those", skip=options.skip_missing)
    elif totals.get("total_frames", frames) != frames:
        warn_once(
            f"{info.where} counts {totals['total_frames']} frames, but its episodes have {frames}."
        )

    listed = [episodes[number] for number in sorted(episodes)]
    pattern = re.sub(r"{.*?}", "*", glob.escape(info.text("data_path")))
    tables = matching(storage.under(root, pattern))
    if is_growing:
        tables = list(dict.fromkeys(episode.table for episode in listed))
    if _is_packed(info):
        return _with_video_limits(_with_rows(listed, tables, options), info.get("fps"))
    _say_unlisted(sorted(set(tables) - {episode.table for episode in listed}), options)
    return listed


def text_files(root: Path | str) -> dict[str, str]:
    """The files that give a text to each task and, if there is one, to each subtask."""
    suffix = ".parquet" if _is_packed(read_info(root)) else ".jsonl"
    files = {"task": storage.under(root, f"meta/tasks{suffix}")}
    for name in ("meta/subtasks.jsonl", "meta/subtasks.parquet"):
        if storage.exists(path := storage.under(root, name)):
            files["subtask"] = path
    return files


def read_texts(path: str, kind: str) -> dict[int, str]:
    """`kind` is `task` or `subtask`."""
    rows: Iterable[Row]
    if path.endswith(".jsonl"):
        rows, column = annotations.read_json_lines(path), kind
    else:
        table = parquet.read(path)
        # The text is the index of a pandas frame, which has a name in some releases only.
        column = kind if kind in table.column_names else "__index_level_0__"
        rows = _rows(path, table)
    texts: dict[int, str] = {}
    for row in rows:
        number, text = row.integer(f"{kind}_index"), row.text(column)
        if texts.setdefault(number, text) != text:
            raise ValueError(
                f"{row.where} gives {kind}_index {number} the text {text!r}, but it has "
                f"{texts[number]!r} already. Remove the wrong one."
            )
    return texts


def is_base64(feature: Mapping[str, Any]) -> bool:
    """Whether its texts stand for bytes."""
    return isinstance(info := feature.get("info"), dict) and info.get("encoding") == "base64"


def _is_packed(info: Row) -> bool:
    return info.text("codebase_version").startswith("v3")


def _single_episodes(root: Path | str, info: Row, cameras: list[str]) -> Iterator[Episode]:
    for row in annotations.read_json_lines(storage.under(root, "meta/episodes.jsonl")):
        number = row.integer(EPISODE_INDEX)
        chunk = number // max(1, info.integer("chunks_size"))
        place = {"episode_chunk": chunk, EPISODE_INDEX: number}
        videos = {
            name: Video(_fill(root, info, "video_path", video_key=name, **place))
            for name in cameras
        }
        yield _episode(root, row, _fill(root, info, "data_path", **place), videos)


def _packed_episodes(root: Path | str, info: Row, cameras: list[str]) -> Iterator[Episode]:
    @functools.cache
    def path_at(template: str, chunk: int, file: int, **others: str) -> str:
        return _fill(root, info, template, **others, chunk_index=chunk, file_index=file)

    def place(row: Row, prefix: str) -> tuple[int, int]:
        return row.integer(f"{prefix}/chunk_index"), row.integer(f"{prefix}/file_index")

    def video(row: Row, name: str) -> Video:
        path = path_at("video_path", *place(row, prefix := f"videos/{name}"), video_key=name)
        return Video(path, row.get(f"{prefix}/from_timestamp"), row.get(f"{prefix}/to_timestamp"))

    needed = ["data/file_index", *(f"videos/{name}/from_timestamp" for name in cameras)]
    for path in in_natural_order(matching(storage.under(root, "meta/episodes/*/*.parquet"))):
        table = parquet.read(path, lambda name: not name.startswith("stats/"))
        if absent := [name for name in needed if name not in table.column_names]:
            raise ValueError(
                f"{path} does not follow LeRobot v3.0: it lacks the columns {absent}, which say "
                "where each episode's rows and frames lie. Export the dataset again with LeRobot."
            )
        for row in _rows(path, table):
            videos = {name: video(row, name) for name in cameras}
            yield _episode(root, row, path_at("data_path", *place(row, "data")), videos)


def _episode(root: Path | str, row: Row, table: str, videos: dict[str, Video]) -> Episode:
    tasks = row.values.get("tasks")
    tasks = tuple(tasks) if isinstance(tasks, list) else ()
    return Episode(
        str(root), row.integer(EPISODE_INDEX), row.integer("length"), tasks, table, videos
    )


def _with_rows(episodes: list[Episode], tables: list[str], options: Options) -> list[Episode]:
    """Goes by each row's own episode, since merging datasets leaves the metadata's ranges wrong."""
    found: dict[int, dict[str, range]] = collections.defaultdict(dict)
    for path in tables:
        try:
            table = parquet.read(path, lambda name: name == EPISODE_INDEX)
        except ValueError as error:
            # For damage, reading its episodes fails in the same way, where on_error decides.
            if faults.is_damage(error):
                continue
            raise
        if not table.column_names:
            raise ValueError(f"{path} lacks the column {EPISODE_INDEX!r}. Export it again.")
        numbers = parquet.to_numpy(table[EPISODE_INDEX], EPISODE_INDEX).reshape(-1)
        distinct, starts = np.unique(numbers, return_index=True)
        stops = len(numbers) - np.unique(numbers[::-1], return_index=True)[1]
        for number, start, stop in zip(
            distinct.tolist(), starts.tolist(), stops.tolist(), strict=True
        ):
            found[number][path] = range(start, stop)
    _say_unlisted(
        [f"episode {n}" for n in sorted(found.keys() - {e.number for e in episodes})], options
    )

    def located(episode: Episode) -> Episode:
        places = found[episode.number]
        table = next(iter(places)) if len(places) == 1 else episode.table
        return Episode._make([*episode[:4], table, episode.videos, places.get(table)])

    return list(map(located, episodes))


def _with_video_limits(episodes: list[Episode], fps: float) -> list[Episode]:
    by_file = collections.defaultdict(list)
    for episode in episodes:
        for name, video in episode.videos.items():
            by_file[name, video.path].append(episode)
    for (name, _), sharing in by_file.items():
        in_order = sorted(sharing, key=lambda episode: episode.videos[name].start)
        for one, following in itertools.pairwise(in_order):
            video, later = one.videos[name], following.videos[name]
            one.videos[name] = Video(*video[:3], later.start, video.shared_with)
            if video.start + (one.length - 0.5) / fps > later.start:
                one.videos[name] = video._replace(shared_with=following.number)
                following.videos[name] = later._replace(shared_with=one.number)
    return episodes


def _say_unlisted(names: list[str], options: Options) -> None:
    """A conversion's output may take the place of its input, and so must lose none of them."""
    if names:
        problem = f"meta/ does not list {len(names)} episode(s) with rows, such as {names[0]}."
        stop_or_warn(problem, "leave them out", skip=options.skip_missing or not options.takes_all)


def _rows(path: str, table: Any) -> list[Row]:
    return [Row(f"{path}, row {number}", row) for number, row in enumerate(table.to_pylist())]


def _under(root: Path | str, name: str) -> str:
    """Joining paths is slow, and a plain name needs no care."""
    is_plain = name[:1].isalnum() and not re.search(r"//|/\.|/$", name)
    return f"{root}/{name}" if is_plain else storage.under(root, name)


def _fill(root: Path | str, info: Row, template: str, **values: Any) -> str:
    text = info.text(template)
    try:
        return _under(root, text.format(**values))
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ValueError(
            f"{info.where}: {template} is {text!r}, but may only use {', '.join(values)}."
        ) from None
