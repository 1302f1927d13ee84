"""Makes messages of bytes, by the definition that the bag gives of their type."""

import functools
import re
import threading
from typing import Any

from dlimp._base import faults
from dlimp._base.extras import require
from dlimp._formats.rosbag.files import ZSTD, Channel, zstd

typesys = require("rosbags.typesys", extra="rosbag")

# Constants take no bytes in a message, and ROS 1 allows names for them that `rosbags` does not.
_CONSTANT = re.compile(r"^[ \t]*\w+[ \t]+\w+[ \t]*=.*$", re.MULTILINE)
_IDL_HEADING = re.compile(r"^={80}\nIDL: .*\n", re.MULTILINE)
_IDL_MODULE = re.compile(r"^\s*module\s+\w+\s*\{", re.MULTILINE)
# `rosbags` builds the classes of every store in one module.
_building = threading.Lock()


def deserialize(channel: Channel, data: bytes) -> Any:
    """Only now is the type looked up, so that those of other topics never matter."""
    what = f"{channel.topic} has the type {channel.type}"
    if channel.encoding not in ("cdr", "ros1"):
        raise ValueError(
            f"{what} in the encoding {channel.encoding!r}, and only those of ROS 1 and ROS 2 are "
            "read. Take it out of topics=."
        )
    is_ros1 = channel.encoding == "ros1"
    try:
        with _building:
            store = _store(channel.type, channel.definition, channel.digest, is_ros1)
    except KeyError as error:
        raise ValueError(
            f"{what}, but the bag has no definition of {error.args[0]}, which is no standard "
            "type. To store one, rewrite the bag as MCAP with `ros2 bag convert`, in a shell where "
            "that type's package is sourced. Or take the topic out of topics=."
        ) from None
    except (ValueError, typesys.TypesysError) as error:
        raise ValueError(
            f"{what}, whose definition in the bag is unusable: {str(error)[:200]} Record it "
            "again, or take it out of topics=."
        ) from None
    try:
        if is_ros1:
            return store.deserialize_ros1(data, channel.type)
        # CDR begins with a zero, so the message itself shows whether it is compressed.
        plain = zstd.decompress(data) if data.startswith(ZSTD) else data
        return store.deserialize_cdr(plain, channel.type)
    except Exception as error:
        if not faults.is_damage(error):
            raise
        other = "" if channel.definition else ", or of another version of that type than Humble's"
        raise ValueError(f"{what}, but one of its messages is damaged{other}: {error}") from None


@functools.lru_cache(maxsize=256)
def _store(kind: str, definition: str, digest: str, is_ros1: bool) -> Any:
    """Raises `KeyError` with the name of any type that is not defined."""
    given, pending = _parsed(kind, definition), [kind]
    needed: dict[str, Any] = {}
    while pending:
        if (name := pending.pop()) not in needed:
            _, fields = given.get(name) or _standard(name, is_ros1)
            # Constants are left out, since a message would not tell them from its fields.
            needed[name] = [], fields
            pending += filter(None, (_type_in(field) for _, field in fields))
    store = typesys.get_typestore(typesys.Stores.EMPTY)
    store.register(needed)
    if given and digest and store.hash_rihs01(kind) != digest:
        raise ValueError("its hash is not that of the type that was published.")
    return store


def _parsed(kind: str, definition: str) -> dict[str, Any]:
    if not definition.strip():
        return {}
    if not _IDL_MODULE.search(definition):
        return typesys.get_types_from_msg(_CONSTANT.sub("", definition), kind)
    texts = filter(str.strip, _IDL_HEADING.split(definition))
    return {name: one for text in texts for name, one in typesys.get_types_from_idl(text).items()}


def _type_in(field: Any) -> str | None:
    """The name of the message type that a field has, or that it is an array of."""
    node, details = field
    if node.name in ("ARRAY", "SEQUENCE"):
        return _type_in(details[0])
    return details if node.name == "NAME" else None


@functools.lru_cache(maxsize=256)
def _standard(name: str, is_ros1: bool) -> Any:
    """Bags from before ROS 2 Iron define no types, so those of Humble come first."""
    for release in ["ROS1_NOETIC"] if is_ros1 else ["ROS2_HUMBLE", "LATEST"]:
        if found := typesys.get_typestore(typesys.Stores[release]).fielddefs.get(name):
            return found
    raise KeyError(name)
