"""How an episode's keys become LeRobot's features, and their values its parquet columns."""

import base64
import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dlimp._base import episodes
from dlimp._base.episodes import Column, Episode
from dlimp._base.keys import INSTRUCTION, METADATA, joined
from dlimp._base.notices import notice
from dlimp._base.schema import Field, Schema
from dlimp._formats.lerobot import depth, meta
from dlimp._formats.lerobot.cameras import Camera
from dlimp._formats.lerobot.parquet import pa
from dlimp._media import images

# The columns that every dataset has, which depend on an episode's place in it.
BOOKKEEPING = {
    "timestamp": "float32",
    **dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), "int64"),
}
# In seconds: how far LeRobot lets a row lie from its frame.
_TOLERANCE = 1e-4
_MOST_AXES = 5
_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_MESSAGE = [(name, pa.string()) for name in ("role", "content", "style")]
_ADDRESS = [("camera", pa.string()), ("tool_calls", pa.list_(pa.string()))]
# LeRobot knows these by their names.
LANGUAGE = {
    "language_persistent": pa.list_(pa.struct([*_MESSAGE, ("timestamp", pa.float32()), *_ADDRESS])),
    "language_events": pa.list_(pa.struct([*_MESSAGE, *_ADDRESS])),
}
Feature = dict[str, Any]


def name_of(key: str) -> str:
    return key.replace("/", ".")


def is_feature(field: Field | Column) -> bool:
    """The others are kept in meta/."""
    return field.path[0] != METADATA and field.path != (INSTRUCTION,)


def complete(episode: Episode, about: Schema) -> Episode:
    """With an instruction, without LeRobot's own columns, and with every key at every step."""
    given = {column.key: column for column in episode.columns}
    _require_texts(given.values(), about)
    if "episode_index" in given and given.keys() & {"frame_index", "task_index"}:
        _say_if_retimed(given.get("timestamp"), int(about.fps or 0))
        given = {key: column for key, column in given.items() if key not in BOOKKEEPING}
    if INSTRUCTION not in given:
        task = given.get("task")
        if not (task and task.rows.dtype == object and task.rows.ndim == 1):
            notice(f"It has no {INSTRUCTION}, so its task is empty.")
            task = episodes.as_column((INSTRUCTION,), "")
        given[INSTRUCTION] = replace(task, path=(INSTRUCTION,))
    columns = [_fitted(column, episode.length) for column in given.values()]
    episodes.require_distinct((name_of(column.key),) for column in columns)
    return replace(episode, columns=columns)


def _require_texts(columns: Iterable[Column], about: Schema) -> None:
    """GR00T reads these as the numbers of tasks, which are given out anew here."""
    known = set(map(name_of, about.pointers))
    for column in columns:
        name = name_of(column.key)
        if (
            name.startswith(meta.ANNOTATION)
            and column.rows.dtype.kind in "iu"
            and name not in known
        ):
            raise ValueError(
                f"Key {column.key!r} holds the numbers of tasks whose texts are not known here. "
                "Give `dlimp convert` their dataset, or rename the key, or leave it out with keys=."
            )


def _say_if_retimed(column: Column | None, fps: int) -> None:
    if column and column.rows.dtype.kind in "iuf":
        times = column.rows.ravel()
        if not np.allclose(times, np.arange(len(times)) / fps, rtol=1e-6, atol=_TOLERANCE):
            notice(
                f"Its timestamps become steps of 1/{fps} s from 0, as LeRobot requires. To keep "
                "the old ones too, rename that key."
            )


def _fitted(column: Column, length: int) -> Column:
    key, rows = column.key, column.rows
    if not rows.size:
        raise ValueError(f"Key {key!r} is empty, which parquet cannot hold. Leave it out.")
    if column.path[0] == METADATA:
        return column
    if key in BOOKKEEPING:
        notice(f"LeRobot has its own {key!r}, so that key is stored as 'source_{key}'.")
        column = replace(column, path=(f"source_{key}",))
    if column.is_constant:
        rows = np.repeat(rows, length, 0)
    if key == INSTRUCTION:
        if rows.dtype != object or rows.size != length or not is_text(rows):
            raise ValueError(f"Key {key!r} must be one UTF-8 text for each step, or be renamed.")
        rows = rows.reshape(length)
    elif rows.dtype == object and rows.ndim > 1:
        if not is_text(rows):
            raise ValueError(f"Key {key!r} has several binary values in a step. Leave it out.")
        notice(f"LeRobot holds one text in a step, so those of {key!r} are stored as a JSON list.")
        lists = np.vectorize(bytes.decode, [object])(rows).tolist()
        rows = episodes.as_column((key,), [json.dumps(one) for one in lists]).rows
    elif key in LANGUAGE:
        try:
            to_column(to_arrow(rows), key, {"dtype": "language"})
        except (TypeError, ValueError, pa.ArrowException):
            raise ValueError(
                f"LeRobot keeps {key!r} for lists of messages, given as JSON text. Rename it."
            ) from None
    elif rows.ndim > 1 + _MOST_AXES:
        raise ValueError(f"Key {key!r} has more than LeRobot's {_MOST_AXES} axes. Reshape it.")
    return replace(column, rows=rows, is_constant=False)


def is_text(strings: np.ndarray) -> bool:
    try:
        pa.array(strings.ravel(), pa.binary()).cast(pa.string())
    except pa.ArrowException:
        return False
    return True


def require_names(columns: list[Column], names: Mapping[str, list[str]]) -> None:
    shapes = {
        name_of(column.key): column.rows.shape[1:] or (1,)
        for column in columns
        if is_feature(column) and column.rows.dtype != object and not images.holds_images(column)
    }
    for key, given in names.items():
        if (shape := shapes.get(name_of(key))) is None:
            raise ValueError(f"names: {key!r} is no key with numbers. Those are {sorted(shapes)}.")
        if len(given) not in (*shape, np.prod(shape), len(shape) if shape[1:] else None):
            raise ValueError(f"names: {key!r} has the shape {list(shape)}, but {len(given)} names.")


def of_values(field: Field, names: list[str] | None, is_binary: bool, version: str) -> Feature:
    # The readers of version 2.1 take only numbers, images and text.
    if joined(field.path) in LANGUAGE and version == "3.0":
        return {"dtype": "language", "shape": [1], "names": None}
    feature = {"dtype": field.dtype, "shape": list(field.shape or [1]), "names": names}
    # LeRobot fails on every row of a dataset with a column of bytes.
    return feature | {"info": {"encoding": "base64"}} if is_binary else feature


def of_camera(camera: Camera, fps: int, version: str) -> Feature:
    """With LeRobot's own entries, since its merge tool compares them."""
    height, width, channels = camera.encoding.shape
    settings = dict(camera.settings)
    flag = "is_depth_map" if version == "3.0" else "video.is_depth_map"
    info: dict[str, Any] = {flag: bool(settings.pop("is_depth_map", False))}
    info |= {name: settings.pop(name) for name in ("depth_unit", depth.NARROW) if name in settings}
    if clip := camera.clip:
        stream = {"height": height, "width": width, "codec": clip.codec}
        stream |= {"pix_fmt": clip.pixel_format, "fps": fps, "channels": channels}
        info = (
            {f"video.{k}": v for k, v in (stream | settings).items()} | {"has_audio": False} | info
        )
    return {
        "dtype": "video" if clip else "image",
        "shape": [height, width, channels],
        "names": ["height", "width", "channels"],
        **({"info": info} if clip or any(info.values()) else {}),
    }


def has_statistics(name: str, feature: Feature) -> bool:
    """Under a name with `image` in it, LeRobot's tools take only those of a camera."""
    if feature["dtype"] in ("image", "video"):
        return "image" not in name or not {1, 3}.isdisjoint(feature["shape"])
    return feature["dtype"] not in ("string", "binary", "language") and "image" not in name


def to_arrow(rows: np.ndarray) -> Any:
    """Axes become nested lists, and strings stay bytes."""
    flat = np.ascontiguousarray(rows).ravel()
    values = pa.array(flat, pa.large_binary() if rows.dtype == object else None)
    for size in reversed(rows.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


def to_column(values: Any, name: str, feature: Feature) -> Any:
    """What `to_arrow` gave, as the feature is stored."""
    kind = feature["dtype"]
    if kind == "image":
        paths = pa.nulls(len(values), pa.string())
        return pa.StructArray.from_arrays([values.cast(pa.binary()), paths], fields=list(_IMAGE))
    if kind == "language":
        return pa.array([json.loads(text or "null") for text in values.to_pylist()], LANGUAGE[name])
    if meta.is_base64(feature):
        return pa.array([base64.b64encode(one).decode() for one in values.to_pylist()])
    if kind in ("string", "binary"):
        return values.cast(pa.type_for_alias(kind))
    is_single = pa.types.is_fixed_size_list(values.type) and list(feature["shape"]) == [1]
    return values.flatten() if is_single else values


def as_text(column: Any) -> Any:
    """Single strings as text, if they all are that."""
    with contextlib.suppress(pa.ArrowException):
        return column.cast(pa.string()) if pa.types.is_large_binary(column.type) else column
    return column


def schema_metadata(features: Mapping[str, Feature]) -> dict[str, str]:
    """Hugging Face's `datasets` decodes only the columns that the schema calls images."""
    marks = {name: {"_type": "Image"} for name, f in features.items() if f["dtype"] == "image"}
    return {"huggingface": json.dumps({"info": {"features": marks}})}
