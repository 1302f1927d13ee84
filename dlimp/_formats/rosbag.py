"""ROS 1 and ROS 2 bags, one episode each. Steps go by the times at which messages were logged."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dlimp._base.extras import require
from dlimp._base.notices import notice
from dlimp._base.schema import Schema
from dlimp._base.sources import ORIGIN, Deferred, Frames, Handle, Options, Splits, Values
from dlimp._base.storage import natural_key
from dlimp._formats.finding import in_natural_order, walk
from dlimp._formats.registry import FORMATS
from dlimp._media.headers import PNG, format_of

highlevel = require("rosbags.highlevel", extra="rosbag")
typesys = require("rosbags.typesys", extra="rosbag")

_MAX_AGE = 0.1
# Recorders stop one topic after another, so this many seconds at the end may lack some.
_LONGEST_TAIL = 1.0
_HIGHEST_RATE = 10_000
_IMAGES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
_TEXT = "std_msgs/msg/String"
# For each encoding of an `Image`: the dtype, and the channels in RGB order.
_PIXELS = {
    **{"rgb8": ("u1", [0, 1, 2]), "bgr8": ("u1", [2, 1, 0]), "mono8": ("u1", [0])},
    **{"rgba8": ("u1", [0, 1, 2, 3]), "bgra8": ("u1", [2, 1, 0, 3]), "8uc1": ("u1", [0])},
    **{"16uc1": ("u2", [0]), "mono16": ("u2", [0]), "32fc1": ("f4", [0])},
}


class _Mapping(NamedTuple):
    # By key, the topic and the path of a field in its messages, which may be empty.
    topics: dict[str, tuple[str, str]]
    reference: str | None
    rate: float | None
    max_age: float
    # By key, the names of its dimensions in the first bag.
    names: dict[str, list[str]]


def find(root: str, options: Options) -> Splits:
    paths = _bags_in(root)
    topics = {key: _read_topic(topic) for key, topic in options.topics.items()}
    reference = options.reference and _read_topic(options.reference)[0]
    if not topics or (reference is None) == (options.rate is None):
        with _opened(paths[0]) as bag:
            raise ValueError(
                "Bags need topics={key: topic}, and either reference=topic or rate=. As flags "
                f"these are --topic KEY=TOPIC, --reference and --rate. {_listing(bag, paths[0])}"
            )
    max_age = _MAX_AGE if options.max_age is None else options.max_age
    if not max_age >= 0 or not (options.rate is None or 0 < options.rate <= _HIGHEST_RATE):
        raise ValueError(
            f"rate must be above 0 and at most {_HIGHEST_RATE:,}, and max_age at least 0."
        )
    mapping = _Mapping(topics, reference, options.rate, max_age, {})
    for path in paths:
        # A bad bag is reported when it is read, where --on-error decides what follows.
        with contextlib.suppress(ValueError), _opened(path) as bag:
            mapping = mapping._replace(
                names={key: _first_names(bag, *topics[key]) for key in topics}
            )
            break
    return {"train": [Handle(path, details=mapping, root=root) for path in paths]}


def describe(root: str, handles: Sequence[Handle]) -> Schema:
    mapping, fps = handles[0].details, handles[0].details.rate
    with contextlib.suppress(ValueError), ExitStack() as opened:
        if mapping.reference:
            times = _times(opened.enter_context(_opened(handles[0].path)), [mapping.reference])
            gaps = np.diff(np.unique(times[mapping.reference]))
            fps = round(1e9 / float(np.median(gaps)), 1) if len(gaps) else None
    return Schema(fps=fps, names={key: names for key, names in mapping.names.items() if names})


def read(handle: Handle, opened: ExitStack) -> Values:
    bag, mapping = opened.enter_context(_opened(handle.path)), handle.details
    aligned = functools.cache(lambda: _aligned(bag, mapping))

    def values(key: str, topic: str, field: str) -> Any:
        rows = []
        for message in _messages_at(bag, topic, aligned()[topic]):
            value, names = _as_value(message, field)
            if names != mapping.names.get(key, names):
                raise ValueError(
                    f"{topic} has {names} in one message, but {mapping.names[key]} in the first. "
                    "Each message of a topic needs the same joints or frames."
                )
            rows.append(value)
        return rows

    for key, (topic, field) in mapping.topics.items():
        if _connections(bag, topic)[0].msgtype in _IMAGES and not field:
            positions = functools.partial(lambda topic: aligned()[topic], topic)
            value: Any = Frames(positions, functools.partial(_images_at, bag, key, topic))
        else:
            value = Deferred(functools.partial(values, key, topic, field))
        yield tuple(key.split("/")), value
    yield ORIGIN, handle.origin


def _read_topic(text: str) -> tuple[str, str]:
    topic, _, field = text.partition(":")
    return f"/{topic.removeprefix('/')}", field


def _bags_in(root: str) -> list[str]:
    found = [root] if os.path.isfile(root) else []
    for folder, _, names in () if found else walk(root):
        files = [n for n in names if n.lower().endswith(FORMATS["rosbag"].suffixes) and n[0] != "."]
        # A ROS 2 bag is a folder, which may hold several files, or by now none.
        is_bag = (
            "metadata.yaml" in names and b"rosbag2" in Path(folder, "metadata.yaml").read_bytes()
        )
        found += [folder] if is_bag else [os.path.join(folder, name) for name in files]
    if not found:
        raise FileNotFoundError(f"{root} holds no ROS bags.")
    return in_natural_order(found)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    with ExitStack() as opened:
        try:
            # Bags from before ROS 2 Iron do not define their message types.
            bag = opened.enter_context(
                highlevel.AnyReader([Path(path)], default_typestore=_standard_types())
            )
        except Exception as error:
            raise ValueError(f"{path} cannot be read as a bag: {error}") from None
        yield bag


@functools.cache
def _standard_types() -> Any:
    return typesys.get_typestore(typesys.Stores.ROS2_HUMBLE)


def _listing(bag: Any, path: str) -> str:
    seconds = max(bag.duration, 1) / 1e9
    rows = (
        f"{name} ({t.msgtype}, {t.msgcount / seconds:.3g} Hz)" for name, t in bag.topics.items()
    )
    return f"The topics of {path} are: {', '.join(rows)}."


def _connections(bag: Any, topic: str) -> list[Any]:
    found = [c for c in bag.connections if _read_topic(c.topic)[0] == topic and c.msgcount]
    if not found:
        raise ValueError(f"It has no message on {topic}. {_listing(bag, str(bag.paths[0]))}")
    return found


def _times(bag: Any, topics: Sequence[str]) -> dict[str, np.ndarray]:
    connections = [c for topic in topics for c in _connections(bag, topic)]
    times: dict[str, list[int]] = {topic: [] for topic in topics}
    for connection, time, _ in bag.messages(connections):
        times[_read_topic(connection.topic)[0]].append(time)
    for topic in topics:
        if len(times[topic]) < (count := sum(c.msgcount for c in _connections(bag, topic))):
            raise ValueError(f"It has only {len(times[topic])} of its {count} messages on {topic}.")
    return {topic: np.sort(np.array(found, np.int64)) for topic, found in times.items()}


def _aligned(bag: Any, mapping: _Mapping) -> dict[str, list[int]]:
    """For each topic, the time of the message that each step takes: the latest by then."""
    topics = list(dict.fromkeys(topic for topic, _ in mapping.topics.values()))
    times = _times(bag, list(dict.fromkeys([*topics, *filter(None, [mapping.reference])])))
    # A text is sent once, and holds until the next.
    texts = [topic for topic in topics if _connections(bag, topic)[0].msgtype == _TEXT]
    last_to_begin = max(times, key=lambda topic: times[topic][0])
    start = times[last_to_begin][0]
    ends = [times[topic][-1] for topic in times if topic not in texts] or [start]
    if mapping.reference:
        offered = np.unique(times[mapping.reference])
    else:
        rate = mapping.rate or 1
        ticks = np.arange(math.floor((max(ends) - start) * rate / 1e9 + 1e-6) + 1)
        offered = start + np.rint(ticks * 1e9 / rate).astype(np.int64)
    end = min(ends) + mapping.max_age * 1e9
    is_short_tail = len(offered) and offered[-1] - end <= _LONGEST_TAIL * 1e9
    steps = offered[
        (offered >= start) & ~(is_short_tail & (offered - min(ends) > mapping.max_age * 1e9))
    ]
    if not len(steps):
        raise ValueError("It has no step at which every topic has a message.")
    first = offered[0] if mapping.reference else min(found[0] for found in times.values())
    if (head := (start - first) / 1e9) > _LONGEST_TAIL:
        notice(
            f"The first {head:.1f} s of {bag.paths[0]} are left out, since {last_to_begin} begins "
            "only then."
        )
    elif len(steps) < len(offered) or head * (mapping.rate or 0) >= 1:
        notice("Steps at a bag's start or end are left out where some topic has no message.")

    chosen = {}
    for topic in topics:
        latest = times[topic][np.searchsorted(times[topic], steps, "right") - 1]
        ages = (steps - latest) / 1e9
        if topic not in texts and ages.max() > mapping.max_age:
            raise ValueError(
                f"At step {ages.argmax()} the latest message on {topic} is {ages.max():.3f} s old, "
                f"over the limit of {mapping.max_age} s. To accept that, raise max_age "
                "or --max-age."
            )
        chosen[topic] = latest.tolist()
    return chosen


def _messages_at(bag: Any, topic: str, times: Sequence[int]) -> Iterator[Any]:
    """For ascending times. Of several messages with one time, the last is taken."""
    connections, first = _connections(bag, topic), 0
    # Far apart, they are looked up one by one, which reads only their own chunks.
    for last in [*np.flatnonzero(np.diff(times) > 1e9).tolist(), len(times) - 1]:
        stored = bag.messages(connections, times[first], times[last] + 1)
        latest, following = None, next(stored, None)
        for time in times[first : last + 1]:
            while following and following[1] <= time:
                latest, following = following, next(stored, None)
            if not latest or latest[1] != time:
                raise ValueError(f"The message on {topic} at {time} ns is missing or out of order.")
            yield bag.deserialize(latest[2], latest[0].msgtype)
        first = last + 1


def _images_at(bag: Any, key: str, topic: str, times: Sequence[int]) -> Iterator[Any]:
    for message in _messages_at(bag, topic, times):
        if hasattr(message, "format"):
            yield _compressed(message.data.tobytes(), message.format, topic)
            continue
        if message.encoding.lower() not in _PIXELS:
            raise ValueError(
                f"{topic} has the encoding {message.encoding!r}, and not one of {list(_PIXELS)}."
            )
        code, channels = _PIXELS[message.encoding.lower()]
        if code == "f4" and "depth" not in key.lower():
            raise ValueError(f"{topic} holds float depth, so its key {key!r} must contain 'depth'.")
        dtype = np.dtype((">" if message.is_bigendian else "<") + code)
        shape, strides = (
            (message.height, message.width, len(channels)),
            (message.step, len(channels) * dtype.itemsize, dtype.itemsize),
        )
        yield np.ndarray(shape, dtype, message.data, strides=strides)[..., channels].astype(code)


def _compressed(data: bytes, described: str, topic: str) -> bytes:
    # compressedDepth puts 12 bytes of its own before the PNG.
    if (
        "compressedDepth" in described
        and data[12:].startswith(PNG)
        and not described.startswith("32F")
    ):
        return data[12:]
    if not format_of(data):
        raise ValueError(f"{topic} holds {described!r}. Only JPEG, PNG and 16-bit depth are read.")
    return data


def _first_names(bag: Any, topic: str, field: str) -> list[str]:
    connection, _, data = next(bag.messages(_connections(bag, topic)))
    if connection.msgtype in _IMAGES and not field:
        return []
    return _as_value(bag.deserialize(data, connection.msgtype), field)[1]


def _as_value(message: Any, field: str) -> tuple[Any, list[str]]:
    """The message's numbers or its text, and names for the numbers if it has any."""
    joints = getattr(message, "joint_names", None) or getattr(message, "name", None)
    if isinstance(joints, list) and not field.startswith("header"):
        is_plan = hasattr(message, "points")
        if is_plan and not message.points:
            raise ValueError("A JointTrajectory has no points.")
        source = message.points[0] if is_plan else message
        field = field or ("positions" if is_plan else "position")
        values = _field(source, field)
        if np.size(values) != len(joints):
            raise ValueError(
                f"A message has {np.size(values)} values of {field!r} for {len(joints)} joints."
            )
        order = sorted(range(len(joints)), key=lambda number: natural_key(joints[number]))
        return np.asarray(values)[order], [joints[number] for number in order]
    parts = dict(_numbers(_field(message, field) if field else message, ""))
    if len(parts) == 1:
        return next(iter(parts.values())), []
    if not parts or any(isinstance(value, str) for value in parts.values()):
        raise ValueError(
            f"Name one field of {message.__msgtype__}, as in '/topic:field'. It has {list(parts)}."
        )
    names = [
        n if np.ndim(v) == 0 else f"{n}[{i}]" for n, v in parts.items() for i in range(np.size(v))
    ]
    return np.concatenate([np.ravel(value) for value in parts.values()]), names


def _field(message: Any, path: str) -> Any:
    for name in path.split("."):
        known = (
            [f.name for f in fields(message) if f.name[0] != "_"] if is_dataclass(message) else []
        )
        if name not in known:
            raise ValueError(f"A message has no field {name!r}. Its fields are {known}.")
        message = getattr(message, name)
    return message


def _numbers(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Every value in a message, without its headers, constants and covariances."""
    if is_dataclass(value):
        for part in (f.name for f in fields(value)):
            is_noise = part in ("header", "layout", "child_frame_id") or part.endswith("covariance")
            if not (is_noise or part.isupper() or part[0] == "_"):
                yield from _numbers(getattr(value, part), f"{name}.{part}".lstrip("."))
    elif isinstance(value, list):
        # Transforms go by their frames, so that one is never taken for another.
        labels = [getattr(item, "child_frame_id", number) for number, item in enumerate(value)]
        for label, item in sorted(zip(labels, value, strict=True), key=lambda pair: pair[0]):
            yield from _numbers(item, f"{name}[{label}]")
    else:
        yield name, value
