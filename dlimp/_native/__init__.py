"""Loads the compiled ops. Each has a fallback that runs when they are missing or switched off."""

import importlib.util
from typing import Any

import tensorflow as tf

from dlimp._base.extras import is_unix
from dlimp._base.notices import warn_once
from dlimp._media.kernels import is_switched_off


def _load() -> tuple[Any, str | None]:
    """The ops, or else the reason that there is none."""
    if not is_unix():
        return None, "the kernels need Linux or macOS; on Windows, run dlimp in WSL 2"
    spec = importlib.util.find_spec("dlimp._native._kernels")
    if spec is None:
        return None, "the kernels were not built; install a C compiler and reinstall dlimp"
    try:
        library = tf.load_op_library(spec.origin)
    except tf.errors.OpError as error:
        return None, f"the kernels did not load: {error}"
    if not hasattr(library, "dlimp_render"):
        return None, "the kernels did not find TensorFlow's C API"
    return library, None


# At import, so that a saved graph which holds them can be loaded.
_library, _load_failure = _load()


def reason_unused() -> str | None:
    """Why the fallbacks run in place of the native ops. None if they do not."""
    return "DLIMP_NATIVE=0" if is_switched_off() else _load_failure


def op(name: str) -> Any:
    """The compiled op, or None if its fallback must run."""
    return None if reason_unused() else getattr(_library, name, None)


def is_active() -> bool:
    if _load_failure and not is_switched_off():
        warn_once(f"Image ops run several times slower, because {_load_failure}.")
    return reason_unused() is None
