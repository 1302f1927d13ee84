"""Packages that only some kinds of input need, and systems that only some features need."""

import contextlib
import importlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from dlimp._base.autograph import never_converted


def require(module: str, *, extra: str, install: str = "") -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"This input needs {package}, from dlimp's extra [{extra}]. "
            f"Run: pip install {install or package}"
        ) from error


@contextlib.contextmanager
def needing_tensorflow(what: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ("tensorflow", "tensorflow_datasets", "tree"):
            raise
        raise ImportError(
            f"{what} needs TensorFlow. Run: pip install tensorflow tensorflow-datasets"
        ) from error


def on_first_use(names: dict[str, Any], homes: Mapping[str, str]) -> tuple[Any, Any]:
    """A package's `__getattr__` and `__dir__`, given its globals, and by module some of its names.

    The other names in its `__all__` are its modules.
    """
    package = names["__name__"]

    def load(name: str) -> Any:
        if name not in names["__all__"]:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = next((module for module, own in homes.items() if name in own.split()), None)
        with needing_tensorflow(f"{package}.{name}"):
            module = importlib.import_module(home or f".{name}", package)
        return getattr(module, name) if home else module

    return never_converted(load), lambda: sorted({*names, *names["__all__"]})


def is_unix() -> bool:
    return hasattr(os, "fork")


def require_unix(feature: str) -> None:
    if not is_unix():
        raise OSError(f"{feature} needs Linux or macOS. On Windows, run dlimp in WSL 2.")
