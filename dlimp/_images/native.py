"""Loads the compiled op, and runs a `Plan` with it."""

import importlib.util
import os
from typing import Any

import tensorflow as tf

from dlimp._core.notices import warn_once
from dlimp._images.plan import WHOLE_IMAGE, Plan


def _load() -> tuple[Any, str | None]:
    """The ops, or else the reason that there is none."""
    spec = importlib.util.find_spec("dlimp._images._kernels")
    if spec is None:
        return None, "the kernels were not built; install a C compiler and reinstall dlimp"
    try:
        library = tf.load_op_library(spec.origin)
    except tf.errors.OpError as error:
        return None, f"the kernels did not load: {error}"
    if not hasattr(library, "dlimp_render"):
        return None, "the kernels did not find TensorFlow's C API"
    return library, None


# At import, so that a saved graph which holds the op can be loaded.
_library, _load_failure = _load()


def reason_unused() -> str | None:
    """Why the twin runs in place of the native op. None if it does not."""
    return "DLIMP_NATIVE=0" if _switched_off() else _load_failure


def op(name: str) -> Any:
    """The compiled op, or None if its twin must run."""
    return None if reason_unused() else getattr(_library, name, None)


def is_active() -> bool:
    if _load_failure and not _switched_off():
        warn_once(f"Image ops run several times slower, because {_load_failure}.")
    return reason_unused() is None


def render(images: tf.Tensor, plan: Plan, dtype: tf.DType) -> tf.Tensor:
    return _library.dlimp_render(
        images,
        size=tf.constant([], tf.int32) if plan.size is None else list(plan.size),
        sampler=int(plan.sampler),
        boxes=WHOLE_IMAGE if plan.boxes is None else plan.boxes,
        adjustments=tf.constant([int(kind) for kind, _ in plan.adjustments], tf.int32),
        amounts=[amount for _, amount in plan.adjustments],
        out_type=dtype,
    )


def _switched_off() -> bool:
    return os.environ.get("DLIMP_NATIVE") == "0"
