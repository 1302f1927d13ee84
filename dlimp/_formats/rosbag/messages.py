"""Turns a message into a vector of numbers, or a text."""

import keyword
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from dlimp._base.storage import natural_key

# These describe a message's numbers, and are none of them.
_WRAPPING = ("std_msgs/msg/Header", "roslib/msg/Header", "std_msgs/msg/MultiArrayLayout")


def as_value(message: Any, topic: str, field: str) -> tuple[Any, list[str]]:
    """The message's numbers or its text, and names for the numbers if it has any."""
    lists = (getattr(message, name, None) for name in ("joint_names", "name"))
    joints = next((names for names in lists if isinstance(names, list)), None)
    if joints is None or field.partition(".")[0] == "header":
        return _vector(_field(message, topic, field), topic, field)
    source, default = message, "position"
    if hasattr(message, "points") and field.partition(".")[0] not in _names_in(message):
        if not message.points:
            raise ValueError(f"A trajectory on {topic} has no points.")
        source, default = message.points[0], "positions"
    values = _field(source, topic, field := field or default)
    order = sorted(range(len(joints)), key=lambda number: natural_key(joints[number]))
    if isinstance(values, list) and joints and len(values) == len(joints):
        values = {joints[number]: values[number] for number in order}
    if not isinstance(values, np.ndarray):
        return _vector(values, topic, field)
    if not len(values) or (joints and len(values) != len(joints)):
        filled = [name for name in _names_in(source) if _has_numbers(getattr(source, name))]
        others = [name for name in filled if name != field]
        raise ValueError(
            f"A message on {topic} has {len(values)} values of {field!r} for {len(joints)} joints."
            + (f" To take another field, name it, as in '{topic}:{others[0]}'." if others else "")
        )
    if not joints:
        return values, []
    return values[order], [joints[number] for number in order]


def _has_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and len(value) > 0


def _vector(value: Any, topic: str, field: str) -> tuple[Any, list[str]]:
    parts = list(_numbers(value, ""))
    if len(parts) == 1:
        return parts[0][1], []
    place = f"{topic}:{field}" if field else topic
    if not parts:
        raise ValueError(f"A message has no values in {place}.")
    if any(isinstance(part, str) for _, part in parts):
        known = list(dict.fromkeys(name.partition("[")[0] or name for name, _ in parts))
        raise ValueError(
            f"{place} holds text, which fits in no vector. Name one field, as in "
            f"'{place}{'.' if field else ':'}FIELD'. It has {known}."
        )
    names = [n if np.ndim(v) == 0 else f"{n}[{i}]" for n, v in parts for i in range(np.size(v))]
    return np.concatenate([np.ravel(part) for _, part in parts]), names


def _field(message: Any, topic: str, path: str) -> Any:
    for name in path.split(".") if path else ():
        known = _names_in(message)
        # `rosbags` adds an underscore to a name such as `lambda`.
        stored = f"{name}_" if keyword.iskeyword(name) else name
        if stored not in known:
            raise ValueError(f"A message on {topic} has no field {name!r}. Its fields are {known}.")
        message = getattr(message, stored)
    return message


def _names_in(message: Any) -> list[str]:
    found = fields(message) if is_dataclass(message) else ()
    return [field.name for field in found if field.name != "__msgtype__"]


def _numbers(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Every value in a message, without its headers and covariances."""
    if is_dataclass(value):
        for part in _names_in(value):
            if not _is_left_out(part, inner := getattr(value, part)):
                yield from _numbers(inner, f"{name}.{part}".lstrip("."))
    elif isinstance(value, dict):
        for label, item in value.items():
            yield from _numbers(item, f"{name}[{label}]")
    elif isinstance(value, list):
        # Transforms go by their frames, so that one is never taken for another.
        labels = [getattr(item, "child_frame_id", number) for number, item in enumerate(value)]
        for label, item in sorted(zip(labels, value, strict=True), key=lambda pair: pair[0]):
            yield from _numbers(item, f"{name}[{label}]")
    else:
        yield name, value


def _is_left_out(name: str, value: Any) -> bool:
    """A name alone does not decide, since `pose_with_covariance` holds a pose."""
    return (
        getattr(value, "__msgtype__", None) in _WRAPPING
        or (name == "child_frame_id" and isinstance(value, str))
        or (name.endswith("covariance") and isinstance(value, np.ndarray))
    )
