"""Paths as strings, which may be URLs of any file system that `tf.io.gfile` knows."""

import json
import os
import re
from typing import Any

import tensorflow as tf


def is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def is_remote(path: str) -> bool:
    return "://" in path


def cache_folder() -> str:
    return as_path(os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dlimp"))


def open_binary(path: str) -> Any:
    """GFile reads 512 kB ahead at every seek, which a local file can be spared."""
    return tf.io.gfile.GFile(path, "rb") if is_remote(path) else open(path, "rb")


def as_path(path: Any) -> str:
    """Local paths are made absolute, since files are opened long after the dataset is built."""
    path = os.fsdecode(path)
    return path.rstrip("/") if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def entries(folder: str) -> list[str]:
    """The names in a folder, in natural order. Object stores end those of folders in a slash."""
    return sorted((name.rstrip("/") for name in tf.io.gfile.listdir(folder)), key=natural_key)


def read_json(*path_parts: str) -> Any:
    path = os.path.join(*path_parts)
    if not tf.io.gfile.exists(path):
        raise FileNotFoundError(f"{path} is missing.")
    with tf.io.gfile.GFile(path, "rb") as file:
        try:
            return json.loads(file.read())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None


def natural_key(path: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path
