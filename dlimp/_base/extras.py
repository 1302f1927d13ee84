"""Packages that only some kinds of input need."""

import importlib
from typing import Any


def require(module: str, *, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"This input needs {package}, from dlimp's extra [{extra}]. Run: pip install {package}"
        ) from error
