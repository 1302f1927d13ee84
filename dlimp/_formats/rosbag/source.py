"""Reads bags, one episode each. Steps go by the times at which messages were logged."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from dlimp._base import faults
from dlimp._base.notices import notice
from dlimp._base.schema import Schema
from dlimp._base.sources import ORIGIN, Deferred, Frames, Handle, Options, Splits, Values
from dlimp._formats.rosbag import images
from dlimp._formats.rosbag.bags import Bag, absolute, bags_in, open_bag
from dlimp._formats.rosbag.messages import as_value

_MAX_AGE = 0.1
# Recorders stop one topic after another, so this many seconds at the end may lack some.
_LONGEST_TAIL = 1.0
_HIGHEST_RATE = 10_000
_TEXT = "std_msgs/msg/String"


class _Mapping(NamedTuple):
    # By key, the topic and the path of a field in its messages, which may be empty.
    topics: dict[str, tuple[str, str]]
    reference: str | None
    rate: float | None
    max_age: float
    # By key, the names of its dimensions in the first bag.
    names: dict[str, list[str]]


def find(root: str, options: Options) -> Splits:
    paths = bags_in(root)
    topics = {key: _read_topic(topic) for key, topic in options.topics.items()}
    reference = options.reference and _read_topic(options.reference)[0]
    if not topics or (reference is None) == (options.rate is None):
        with open_bag(paths[0]) as bag:
            raise ValueError(
                "Bags need topics={key: topic}, and either reference=topic or rate=. "
                + bag.listing()
            )
    max_age = _MAX_AGE if options.max_age is None else options.max_age
    if not max_age >= 0 or not (options.rate is None or 0 < options.rate <= _HIGHEST_RATE):
        raise ValueError(
            f"rate= must be above 0 and at most {_HIGHEST_RATE:,}, and max_age= at least 0."
        )
    mapping = _Mapping(topics, reference, options.rate, max_age, {})
    for path in paths:
        with _past_damage(), open_bag(path) as bag:
            _note_names(bag, mapping)
        if all(key in mapping.names for key in topics if options.wants(tuple(key.split("/")))):
            break
    return {"train": [Handle(path, details=mapping, root=root) for path in paths]}


def describe(root: str, handles: Sequence[Handle]) -> Schema:
    mapping, fps = handles[0].details, handles[0].details.rate
    with _past_damage(), ExitStack() as opened:
        if mapping.reference:
            times = opened.enter_context(open_bag(handles[0].path)).times([mapping.reference])
            gaps = np.diff(np.unique(times[mapping.reference]))
            fps = round(1e9 / float(np.median(gaps)), 1) if len(gaps) else None
    return Schema(fps=fps, names={key: names for key, names in mapping.names.items() if names})


def read(handle: Handle, opened: ExitStack) -> Values:
    bag, mapping = opened.enter_context(open_bag(handle.path)), handle.details
    aligned = functools.cache(lambda: _aligned(bag, mapping))

    def values(key: str, topic: str, field: str) -> Any:
        messages = bag.messages_at(topic, aligned()[topic])
        return _rows(messages, topic, field, mapping.names.get(key))

    def frames(key: str, topic: str, times: Sequence[int]) -> Iterator[Any]:
        return (images.as_frame(message, topic, key) for message in bag.messages_at(topic, times))

    for key, (topic, field) in mapping.topics.items():
        if bag.type_of(topic) in images.TYPES and not field:
            positions = functools.partial(lambda topic: aligned()[topic], topic)
            value: Any = Frames(positions, functools.partial(frames, key, topic))
        else:
            value = Deferred(functools.partial(values, key, topic, field))
        yield tuple(key.split("/")), value
    yield ORIGIN, handle.origin


def _read_topic(text: str) -> tuple[str, str]:
    topic, _, field = text.partition(":")
    return absolute(topic), field


@contextlib.contextmanager
def _past_damage() -> Iterator[None]:
    """A bad bag is reported when it is read, where `on_error` decides what follows."""
    try:
        yield
    except Exception as error:
        if not faults.is_damage(error):
            raise


def _note_names(bag: Bag, mapping: _Mapping) -> None:
    """Adds to `mapping` for the keys that no earlier bag has settled."""
    for key, (topic, field) in mapping.topics.items():
        with _past_damage():
            if bag.type_of(topic) in images.TYPES and not field:
                mapping.names[key] = []
            elif key not in mapping.names:
                mapping.names[key] = as_value(bag.first_message(topic), topic, field)[1]


def _rows(messages: Iterator[Any], topic: str, field: str, first: list[str] | None) -> list[Any]:
    rows: list[Any] = []
    for message in messages:
        value, names = as_value(message, topic, field)
        first = names if first is None else first
        if names != first:
            raise ValueError(
                f"{topic} has {names or 'no names'} in one message, but {first or 'no names'} in "
                "the first. Each message of a topic needs the same joints or frames."
            )
        if rows and np.shape(value) != np.shape(rows[0]):
            raise ValueError(
                f"{topic} has {np.size(value)} values at step {len(rows)}, but {np.size(rows[0])} "
                "before. Each message of a topic needs the same number."
            )
        rows.append(value)
    return rows


def _aligned(bag: Bag, mapping: _Mapping) -> dict[str, list[int]]:
    """For each topic, the time of the message that each step takes: the latest by then."""
    topics = list(dict.fromkeys(topic for topic, _ in mapping.topics.values()))
    times = bag.times(list(dict.fromkeys([*topics, *filter(None, [mapping.reference])])))
    # A text is sent once, and holds until the next.
    texts = [topic for topic in topics if bag.type_of(topic) == _TEXT]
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
            f"The first {head:.1f} s of {bag.path} are left out, since {last_to_begin} begins "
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
                f"over the limit of {mapping.max_age} s. To accept that, raise max_age=."
            )
        chosen[topic] = latest.tolist()
    return chosen
