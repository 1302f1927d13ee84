"""The operations that the formulas use, under NumPy's names, for each of the three libraries."""

import functools
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

_SHARED = (
    *("all", "any", "arctan2", "concatenate", "cos", "cumsum", "exp"),
    *("maximum", "minimum", "ones_like", "searchsorted", "sin", "sqrt", "stack", "take"),
    "where",
)


def is_tensorflow(value: Any) -> bool:
    """Whoever holds a value of a library has imported it."""
    tf = sys.modules.get("tensorflow")
    return bool(tf and tf.is_tensor(value))


def library_of(*values: Any) -> Any:
    if any(map(is_tensorflow, values)):
        return _tensorflow()
    jax = sys.modules.get("jax")
    return _jax() if jax and any(isinstance(value, jax.Array) for value in values) else NUMPY


def dtype_of(value: Any) -> np.dtype:
    return np.dtype(getattr(value.dtype, "as_numpy_dtype", value.dtype))


def float_dtype(value: Any, key: str) -> type:
    """float64 stays, and every other number becomes float32."""
    if dtype_of(value).kind in "OSU":
        raise ValueError(
            f"Key {key!r} holds strings. If it is an encoded tensor, load the dataset with "
            "decode_tensors=True."
        )
    return np.float64 if dtype_of(value) == np.float64 else np.float32


def working_dtype(xp: Any, dtype: type) -> type:
    """float64 where the library has it, so that long formulas round to the same float32."""
    return np.float64 if dtype is np.float64 else xp.widest


def shape_of(value: Any, key: str) -> tuple[Any, ...]:
    """None stands for a side that a graph does not know."""
    if getattr(value.shape, "rank", 0) is None:
        raise ValueError(f"Key {key!r} has an unknown rank. Set it with tf.ensure_shape.")
    return tuple(value.shape)


def with_axes(value: Any, rank: int, before: int = 0) -> Any:
    """Adds axes up to `rank`, in front of the last `before`, so that leading axes line up."""
    added = rank - len(value.shape)
    return value[(..., *[None] * added, *[slice(None)] * before)] if added > 0 else value


def _like_numpy(module: Any, **others: Any) -> Any:
    return SimpleNamespace(
        **{name: getattr(module, name) for name in _SHARED},
        asarray=module.asarray,
        astype=lambda value, dtype: module.asarray(value, dtype),
        unstack=lambda value: list(module.moveaxis(value, -1, 0)),
        **others,
    )


def _checked(value: Any, holds: Any, message: str) -> Any:
    if not holds.all():
        raise ValueError(message)
    return value


def _rounded_once(function: Any) -> Any:
    """NumPy's float32 loops are a little off, and differ from one processor to the next."""
    return lambda value: function(value, dtype=np.float64).astype(np.result_type(value, np.float32))


NUMPY = _like_numpy(np, widest=np.float64, checked=_checked)
NUMPY.cos, NUMPY.exp, NUMPY.sin = map(_rounded_once, (np.cos, np.exp, np.sin))


@functools.cache
def _jax() -> Any:
    import jax

    def checked(value: Any, holds: Any, message: str) -> Any:
        # Traced values are not known yet.
        return value if isinstance(holds, jax.core.Tracer) else _checked(value, holds, message)

    return _like_numpy(jax.numpy, widest=np.float32, checked=checked)


@functools.cache
def _tensorflow() -> Any:
    import tensorflow as tf

    from dlimp._tf import graph

    same = ("cos", "cumsum", "exp", "maximum", "minimum", "ones_like")
    return SimpleNamespace(
        **{name: getattr(tf, name) for name in (*same, "sin", "sqrt", "stack", "where")},
        all=tf.reduce_all,
        any=tf.reduce_any,
        arctan2=tf.atan2,
        asarray=tf.convert_to_tensor,
        astype=lambda value, dtype: tf.cast(tf.convert_to_tensor(value), dtype),
        concatenate=tf.concat,
        searchsorted=tf.searchsorted,
        take=tf.gather,
        unstack=lambda value: tf.unstack(value, axis=-1),
        widest=np.float64,
        checked=lambda value, holds, message: graph.checked(value, tf.reduce_all(holds), message),
    )
