"""Paths as strings, which may be URLs of any file system that `tf.io.gfile` knows."""

import os
import re
from typing import Any

# The two files that describe a TFDS dataset.
INFO_FILE, FEATURES_FILE = "dataset_info.json", "features.json"


def is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def is_remote(path: str) -> bool:
    return "://" in path


def cache_folder() -> str:
    return as_path(os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dlimp"))


def as_path(path: Any) -> str:
    """Local paths are made absolute, since files are opened long after the dataset is built."""
    path = os.fsdecode(path)
    return path.rstrip("/") if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def natural_key(path: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path
