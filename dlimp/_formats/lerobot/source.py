"""LeRobot datasets: rows in parquet files, and cameras in video files or in the rows."""

import base64
import contextlib
import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from dlimp._base import storage
from dlimp._base.keys import FRAME_INDEX, INSTRUCTION, RECORDED_INDEX, TASKS, Key, joined
from dlimp._base.names import TRAIN
from dlimp._base.notices import notice, warn_once
from dlimp._base.schema import Fields, Schema
from dlimp._base.sources import Deferred, Frames, Handle, Options, Splits, Values
from dlimp._formats.finding import SKIP_EPISODES, present, report_missing, walk
from dlimp._formats.lerobot import depth, manifest, meta, modality, parquet
from dlimp._formats.lerobot.meta import EPISODE_INDEX, Episode
from dlimp._formats.lerobot.plain import PlainReader
from dlimp._media import clips, decoding, images, packets
from dlimp._media.headers import format_of

_LANGUAGE = ("language_persistent", "language_events")
# A step that takes more than this many times the usual is a gap, and not a late row.
_LONGEST_STEP = 2.5


def find(root: str, options: Options) -> Splits:
    skip = options.skip_missing
    forget()
    listed = meta.list_episodes(root, options)
    handles = [Handle(episode.table, f"episode {episode.number}", episode) for episode in listed]
    if not options.defers_missing:
        handles = present(handles, "parquet files of episodes", skip=skip)
    features, _, _ = _described(root)

    # For each camera that is read, two of its files.
    cameras, left_out, blank = dict[str, list[str]](), set(), set[str]()
    for camera in handles[0].details.videos if handles else ():
        if not options.wants(_key(camera, features)):
            continue
        paths = list(dict.fromkeys(handle.details.videos[camera].path for handle in handles))
        absent = [path for path in paths if not storage.exists(path)]
        if len(absent) < len(paths):
            cameras[camera] = list(itertools.islice(filter(storage.exists, paths), 2))
            if not options.defers_missing:
                what, remedy = f"videos of {camera}", 'give "" for their frames'
                report_missing(what, absent, remedy, skip=skip, instead=SKIP_EPISODES)
                blank.update(absent)
        else:
            left_out.add(camera)
            _require_nowhere_else(root, camera, paths[0])
            report_missing(
                f"videos of {camera}",
                absent,
                "leave out that camera",
                skip=skip or not (options.keys or options.takes_all),
                instead="leave that camera out of keys=",
            )
    # Listed among each episode's files, so that a change to one of them is noticed.
    shared = (storage.under(root, "meta/info.json"), *meta.text_files(root).values())
    if _additions(root).metadata:
        shared += (storage.under(root, manifest.METADATA_NAME),)

    def completed(handle: Handle, split: str) -> Handle:
        episode = handle.details
        videos = {name: v for name, v in episode.videos.items() if name not in left_out}
        files = (*shared, *(videos[camera].path for camera in cameras))
        for name, some in cameras.items():
            sibling = next((path for path in some if path != videos[name].path), "")
            videos[name] = meta.Video._make([*videos[name][:-1], sibling])
        videos = {n: v._replace(path="") if v.path in blank else v for n, v in videos.items()}
        details = episode._replace(videos=videos)
        return Handle(handle.path, handle.part, details, "", files, split, episode.number)

    ranges = manifest.split_ranges(root, info := meta.read_info(root).values)
    # References count the episodes of dlimp's own datasets split by split.
    is_own = storage.exists(storage.under(root, manifest.NAME))
    splits = {name: list[Handle]() for name in (info.get("splits") or () if is_own else ())}
    for handle in handles:
        split = manifest.split_of(handle.details.number, ranges)
        splits.setdefault(split if split in splits else TRAIN, []).append(completed(handle, split))
    return dict(splits)


def packed(handle: Handle, numbers: dict[str, int]) -> list[Any]:
    """As JSON, with the numbers of paths, to which it may add."""

    def number(path: str) -> int:
        return numbers.setdefault(path, len(numbers))

    episode: Episode = handle.details
    videos = {n: [number(v.path), *v[1:-1], number(v.sibling)] for n, v in episode.videos.items()}
    rows = episode.rows and [episode.rows.start, episode.rows.stop]
    files = list(map(number, (handle.path, *handle.files)))
    return [episode.length, episode.number, episode.tasks, videos, rows, files, handle.split]


def unpacked(stored: list[Any], root: str, paths: Sequence[str]) -> Handle:
    length, number, tasks, videos, rows, files, split = stored
    table, *files = (paths[file] for file in files)
    videos = {n: meta.Video._make([paths[v[0]], *v[1:-1], paths[v[-1]]]) for n, v in videos.items()}
    episode = Episode(root, number, length, tuple(tasks), table, videos, rows and range(*rows))
    return Handle(table, f"episode {number}", episode, "", tuple(files), split, number)


def length_of(handle: Handle) -> int:
    return int(handle.details.length)


def plain(handles: Sequence[Handle], fields: Fields) -> list[Any]:
    """For `Source.read_many`: the length and the values of each episode that has no oddity."""
    root = handles[0].details.root
    features, fps, texts = _described(root)
    reader = PlainReader(fields, features, fps, texts("task") or {}, _additions(root).metadata)
    return [
        one
        for _, own in itertools.groupby(handles, lambda h: h.path)
        for one in reader.read([h.details for h in own])
    ]


def shared(root: str) -> dict[str, list[Any]]:
    """For `Source.shared`."""
    (features, fps, texts), additions = _described(root), _additions(root)
    found = {path: sorted((texts(k) or {}).items()) for k, path in meta.text_files(root).items()}
    rows = zip(*(column.tolist() for column in additions.metadata.values()), strict=True)
    return found | {
        storage.under(root, "meta/info.json"): [features, fps, sorted(additions.singles)],
        storage.under(root, manifest.METADATA_NAME): [list(additions.metadata), *rows],
    }


def forget() -> None:
    """Drops what has been kept of any dataset's files, since they may have changed."""
    parquet.forget()
    _described.cache_clear()
    _additions.cache_clear()


def describe(root: str, handles: Sequence[Handle]) -> Schema:
    features, fps, _ = _described(root)
    names = {
        joined(_key(name, features)): found
        for name, feature in features.items()
        if feature.get("dtype") not in ("image", "video")
        and (found := _names(feature.get("names")))
    }
    robot_type = meta.read_info(root).values.get("robot_type")
    about = dataclasses.replace(_additions(root).about, fps=fps, robot_type=robot_type, names=names)
    try:
        groups = modality.read(root, lambda name: joined(_key(name, features)))
    except ValueError as error:
        groups = {}
        warn_once(f"GR00T's groups are left out: {error}")
    return _with_texts(root, dataclasses.replace(about, groups=groups))


def identities(root: str, handles: Sequence[Handle]) -> list[str]:
    """They hold for the first episodes after LeRobot has added others, but not after a deletion."""
    kept = (manifest.read(root) or manifest.Manifest()).identities
    total = meta.read_info(root).values.get("total_episodes", 0)
    by_number = dict(enumerate(kept if len(kept) <= total else ()))
    return [by_number.get(handle.details.number, "") for handle in handles]


def _with_texts(root: str, about: Schema) -> Schema:
    """`task_index` counts only beside other pointers, since each step has its text as well."""
    features, _, texts = _described(root)
    labels = {entry["key"] for entry in about.groups.get("annotation", {}).values()}
    pointers = dict(about.pointers)
    for name, feature in features.items():
        key = joined(_key(name, features))
        if "int" in str(feature.get("dtype")) and (
            name.startswith(meta.ANNOTATION) or key in labels
        ):
            pointers[key] = TASKS
    pointers |= {"task_index": TASKS} if TASKS in pointers.values() else {}
    pointers |= {"subtask_index": "subtask"} if "subtask_index" in features else {}
    tables = {}
    for kind in sorted(set(pointers.values())):
        # Reading an episode reports a table that is damaged.
        with contextlib.suppress(ValueError):
            if known := texts(kind):
                tables[kind] = {str(number): known[number] for number in sorted(known)}
    pointers = {key: kind for key, kind in pointers.items() if kind in tables}
    return dataclasses.replace(about, pointers=pointers, texts=tables)


def read(handle: Handle, opened: ExitStack) -> Values:
    episode: Episode = handle.details
    features, fps, texts = _described(episode.root)
    own_rows = functools.cache(lambda: _own_rows(episode))

    def column(name: str) -> Any:
        rows = own_rows()
        first, stop = int(rows.min()), int(rows.max()) + 1
        values = parquet.read_column(episode.table, name, range(first, stop))
        values = (
            values if np.array_equal(rows, np.arange(first, stop)) else values.take(rows - first)
        )
        kind = features.get(name, {}).get("dtype")
        is_language = kind == "language" or (name in _LANGUAGE and kind != "string")
        if is_language or parquet.is_nested(values):
            return parquet.to_json(values, name)
        if meta.is_base64(features.get(name, {})):
            return list(map(base64.b64decode, values.to_pylist()))
        array = parquet.to_numpy(values, name)
        return array.reshape(-1, 1) if name in _additions(episode.root).singles else array

    def cells(name: str, rows: Sequence[int]) -> Iterator[bytes]:
        for row in rows:
            (cell,) = parquet.read_column(episode.table, name, range(row, row + 1)).to_pylist()
            yield _image(cell, episode.root, name, features[name])

    def stamps(name: str) -> list[int]:
        path, start, stop, limit, shared_with, _ = episode.videos[name]
        if shared_with is not None:
            raise ValueError(
                f"meta/episodes gives it frames of {path} that it gives episode {shared_with} too. "
                f"Correct videos/{name}/from_timestamp."
            )
        _require_size(episode.videos[name], features[name].get("shape"))
        times = column("timestamp").reshape(-1).astype(np.float64)
        return clips.stamps_for_rows(path, times, fps, start, stop, limit)

    def instructions() -> list[str]:
        found = _texts(column("task_index"), texts("task") or {}, "task")
        if episode.tasks and not set(found) <= set(episode.tasks):
            notice("Its rows have other tasks than meta/episodes lists for it. The rows' are kept.")
        return found

    # Videos come first, so that fetching a frame opens no parquet file.
    for name, video in episode.videos.items():
        settings = depth.settings_of(features[name])
        reader = depth.frame_reader(name, settings)
        frames = clips.part_of_clip(video.path, functools.partial(stamps, name), reader)
        frames = dataclasses.replace(frames, video_settings=settings)
        yield _key(name, features), frames if video.path else [b""] * episode.length
    names = dict.fromkeys([*features, *parquet.column_names(episode.table)])
    for name in names:
        kind = features.get(name, {}).get("dtype")
        if kind == "image":
            yield (
                _key(name, names),
                Frames(lambda: own_rows().tolist(), functools.partial(cells, name)),
            )
        # pandas may have saved its index as a column.
        elif kind != "video" and not name.startswith("__index_level"):
            yield _key(name, names), Deferred(functools.partial(column, name))
    yield (FRAME_INDEX,), Deferred(functools.partial(_recorded_steps, column, names))
    if INSTRUCTION not in names:
        yield (INSTRUCTION,), Deferred(instructions)
    for key, rows in _additions(episode.root).metadata.items():
        yield tuple(key.split("/")), rows[episode.number]
    if "subtask_index" in names and "subtask" not in names:
        try:
            known = texts("subtask")
        except ValueError as error:
            known = None
            notice(f"Subtasks keep only their numbers: {error}")
        if known is not None:
            # -1 marks the steps that belong to no subtask.
            subtasks = {-1: ""} | known
            yield (
                ("subtask",),
                Deferred(lambda: _texts(column("subtask_index"), subtasks, "subtask")),
            )
            return
    if _LANGUAGE[0] in names and "subtask" not in names:
        yield ("subtask",), Deferred(lambda: _subtasks(column(_LANGUAGE[0]), column("timestamp")))


def _subtasks(cells: Sequence[str], times: np.ndarray) -> list[str]:
    """For each step, the subtask that began last by then, or `""` before the first."""

    @functools.cache
    def listed(cell: str) -> tuple[np.ndarray, list[str]]:
        rows = [row for row in json.loads(cell or "null") or () if row.get("style") == "subtask"]
        rows.sort(key=lambda row: row["timestamp"])
        if len({row["timestamp"] for row in rows}) < len(rows):
            notice("Two of its subtasks begin at one time, so the later in the list counts.")
        # LeRobot compares the times as float32.
        starts = np.array([row["timestamp"] for row in rows], np.float32)
        return starts, ["", *(row.get("content") or "" for row in rows)]

    pairs = zip(map(listed, cells), times.astype(np.float32).reshape(-1), strict=True)
    return [texts[np.searchsorted(starts, time, "right")] for (starts, texts), time in pairs]


def _require_nowhere_else(root: str, camera: str, expected: str) -> None:
    """A camera whose files lie in another folder is misplaced, and not absent."""
    name = os.path.basename(expected).lower()
    for folder, _, names in walk(root, skips_errors=True):
        for path in (os.path.join(folder, one) for one in names if one.lower() == name):
            parts = folder.removeprefix(root).lower().split(os.sep)
            if camera.lower() in parts:
                raise FileNotFoundError(
                    f"The videos of {camera} lie at paths such as {path}, but meta/info.json "
                    f"expects {expected}. Rename the folder, or correct video_path in that file."
                )


def _recorded_steps(column: Callable[[str], Any], names: Collection[str]) -> np.ndarray:
    """Some recorders number the rows without gaps, so that only the times show a lost stretch."""
    steps = column(RECORDED_INDEX).reshape(-1)
    if "timestamp" not in names or len(steps) < 3 or np.ptp(np.diff(steps)):
        return steps
    seconds = np.diff(column("timestamp").reshape(-1).astype(np.float64))
    usual = np.sort(seconds)[(len(seconds) - 1) // 2]
    if not (usual > 0 and np.isfinite(seconds).all()):
        return steps
    strides = np.where(seconds > _LONGEST_STEP * usual, np.rint(seconds / usual), 1)
    return np.cumsum([0, *strides.clip(1, 2**20).astype(np.int64)])


def _require_size(video: meta.Video, declared: Any) -> None:
    """People resize all videos and leave meta/info.json, but one odd file is the wrong one."""
    ours = packets.index_of(video.path).header
    if isinstance(declared, list) and not (ours.height in declared and ours.width in declared):
        other = packets.index_of(video.sibling or video.path).header
        if (ours.height, ours.width) != (other.height, other.width):
            raise ValueError(
                f"{video.path} is {ours.height}x{ours.width} from frame 0 on, but meta/info.json "
                f"gives {declared}, and {video.sibling} is {other.height}x{other.width}."
            )


def _own_rows(episode: Episode) -> np.ndarray:
    """The numbers of the table's rows that name the episode as theirs, in order of time."""
    names = parquet.column_names(episode.table)

    def numbers(name: str) -> np.ndarray:
        values = parquet.read_column(episode.table, name, episode.rows)
        return parquet.to_numpy(values, name).reshape(-1)

    if EPISODE_INDEX in names:
        owners = numbers(EPISODE_INDEX)
    else:
        owners = np.full(len(parquet.read_column(episode.table, names[0], None)), episode.number)
    rows, others = np.flatnonzero(owners == episode.number), owners[owners != episode.number]
    if len(rows) != episode.length or not len(rows):
        hint = f" Other rows have the {EPISODE_INDEX} {others[0]}." if len(others) else ""
        raise ValueError(
            f"It has {len(rows)} rows, but meta/episodes gives {episode.length}.{hint}"
        )
    if "frame_index" in names:
        steps = numbers("frame_index")[rows]
        strides = np.diff(np.sort(steps))
        if not strides.all():
            notice("Several of its rows have one frame_index, so they keep their stored order.")
        else:
            rows = rows[np.argsort(steps)]
    return rows + (episode.rows.start if episode.rows else 0)


def _names(stored: Any) -> list[str]:
    """They come as a list, as lists by group such as `motors`, or as `{name: dimension}`."""
    if isinstance(stored, dict) and all(isinstance(value, int) for value in stored.values()):
        return sorted(stored, key=stored.__getitem__)
    if isinstance(stored, dict | list):
        parts = stored.values() if isinstance(stored, dict) else stored
        return [name for part in parts for name in _names(part)]
    return [stored] if isinstance(stored, str) else []


@functools.lru_cache(maxsize=64)
def _described(root: str) -> tuple[dict[str, Any], float, Callable[[str], dict[int, str] | None]]:
    """The features, the rate, and the texts of a kind. There may be as many tasks as episodes."""
    info, files = meta.read_info(root), meta.text_files(root)
    texts = functools.cache(
        lambda kind: meta.read_texts(files[kind], kind) if kind in files else None
    )
    texts("task")
    return info.get("features"), info.get("fps"), texts


class _Additions(NamedTuple):
    """What dlimp's writer has kept beside the dataset."""

    about: Schema
    # The features with steps of shape [1], which LeRobot does not tell from scalars.
    singles: set[str]
    # By key, a row for each episode.
    metadata: dict[str, np.ndarray]


@functools.lru_cache(maxsize=64)
def _additions(root: str) -> _Additions:
    kept = manifest.read(root) or manifest.Manifest()
    singles = {key.replace("/", ".") for key, field in kept.fields.items() if field["shape"] == [1]}
    metadata = {}
    if storage.exists(path := storage.under(root, manifest.METADATA_NAME)):
        table = parquet.read(path)
        if len(table) >= meta.read_info(root).integer("total_episodes"):
            metadata = {key: parquet.to_numpy(table[key], key) for key in table.column_names}
        else:
            warn_once(f"{path} lacks the episodes that were added later, so it is not read.")
    return _Additions(Schema.from_about(kept.about), singles, metadata)


def _key(name: str, names: Collection[str]) -> Key:
    """Nests at dots, except under another name: `action.joint` stays whole beside `action`."""
    parts = name.split(".")
    for count in range(1, len(parts)):
        if ".".join(parts[:count]) in names:
            return (*parts[: count - 1], ".".join(parts[count - 1 :]))
    return tuple(parts)


def _image(cell: dict[str, Any] | None, root: str, name: str, feature: dict[str, Any]) -> bytes:
    """JPEGs and PNGs stay as they are, and other formats become PNGs."""
    if not cell or not (cell.get("bytes") or cell.get("path")):
        return b""
    stored = cell.get("bytes") or storage.read(storage.under(root, cell["path"]))
    if format_of(stored):
        return stored
    try:
        image = decoding.opened(stored)
        if not image.mode.startswith(("I", "F")):
            mode = image.mode if image.mode in ("L", "RGBA") else "RGB"
            return images.png(np.atleast_3d(np.asarray(image.convert(mode))))
        values = np.asarray(image)
    except (OSError, SyntaxError) as error:
        raise ValueError(
            f"The column {name!r} holds an image that does not decode: {error}"
        ) from None
    millimetres = depth.from_image(values, name, depth.settings_of(feature))
    return stored if millimetres is None else images.png(millimetres)


def _texts(indices: np.ndarray, texts: dict[int, str], kind: str) -> list[str]:
    numbers = indices.reshape(-1).tolist()
    if unknown := set(numbers) - texts.keys():
        raise ValueError(f"Its {kind}_index {min(unknown)} is not among the {kind}s in meta/.")
    return [texts[number] for number in numbers]
