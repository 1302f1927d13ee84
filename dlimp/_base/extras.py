"""Packages that only some kinds of input need, and systems that only some features need."""

import importlib
import os
from typing import Any


def require(module: str, *, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"This input needs {package}, from dlimp's extra [{extra}]. Run: pip install {package}"
        ) from error


def is_unix() -> bool:
    return hasattr(os, "fork")


def require_unix(feature: str) -> None:
    if not is_unix():
        raise OSError(f"{feature} needs Linux or macOS. On Windows, run dlimp in WSL 2.")
