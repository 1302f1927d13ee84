"""The affine map between a key's values and their normalised form, for any kind of array."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._core.graph import checked

_MODES = {"normal": ("mean", "std"), "bounds": ("min", "max"), "quantile": ("q01", "q99")}


@dataclass(frozen=True)
class Scaling:
    key: str
    centre: np.ndarray
    scale: np.ndarray
    mask: np.ndarray

    @classmethod
    def of(cls, key: str, figures: Mapping[str, np.ndarray], mode: str, mask: Any) -> "Scaling":
        if mode not in _MODES:
            raise ValueError(f"mode must be one of {list(_MODES)}. Got {mode!r}.")
        if not all(name in figures for name in _MODES[mode]):
            raise ValueError(
                f"Mode {mode!r} needs {_MODES[mode]}, but {key!r} has only {list(figures)}. "
                "Use another mode, or run compute_statistics."
            )
        a, b = (figures[name] for name in _MODES[mode])
        centre, scale = (a, b) if mode == "normal" else ((a + b) / 2, (b - a) / 2)
        mask = figures.get("mask", np.ones(centre.shape)) if mask is None else mask
        mask = np.asarray(mask).astype(bool)
        if mask.shape not in (centre.shape, centre.shape[-1:]):
            raise ValueError(
                f"The mask has shape {mask.shape}, but {key!r} has {centre.shape}. "
                "Give one flag for each dimension, as {key: mask} if there are several keys."
            )
        # A constant column is only shifted, so that it maps to 0 and back.
        return cls(key, np.where(mask, centre, 0), np.where(mask & (scale > 0), scale, 1), mask)

    def forward(self, value: Any, *, clip: bool) -> Any:
        value, dtype = self._as_float(value)
        value = (value - self.centre.astype(dtype)) / self.scale.astype(dtype)
        if not clip:
            return value
        limit: np.ndarray = np.where(self.mask, 1, np.inf).astype(dtype)
        if tf.is_tensor(value):
            return tf.maximum(tf.minimum(value, limit), -limit)
        return value.clip(-limit, limit)

    def backward(self, value: Any) -> Any:
        value, dtype = self._as_float(value)
        return value * self.scale.astype(dtype) + self.centre.astype(dtype)

    def _as_float(self, value: Any) -> tuple[Any, type]:
        """float64 stays, and everything else becomes float32."""
        is_text = value.dtype == tf.string if tf.is_tensor(value) else value.dtype.kind in "OSU"
        if is_text:
            raise ValueError(
                f"Key {self.key!r} holds strings. If it is an encoded tensor, load the dataset "
                "with decode_tensors=True."
            )
        shape, expected = tf.TensorShape(value.shape), self.centre.shape
        if expected and not shape[-len(expected) :].is_compatible_with(expected):
            raise ValueError(
                f"Key {self.key!r} has shape {shape}, which does not end in {expected} as its "
                "statistics do. Normalise before padding or slicing its dimensions, and cut "
                "padding off before unnormalising."
            )
        dtype = np.float64 if value.dtype == np.float64 else np.float32
        return (tf.cast(value, dtype) if tf.is_tensor(value) else value.astype(dtype)), dtype


def require_finite(value: Any, key: str, episodes: Any) -> Any:
    """Checks NumPy and TensorFlow values. Doing so for JAX's would stall its device."""
    advice = "Repair it, or drop it with filter()."
    is_numpy = isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSU"
    if is_numpy and not np.isfinite(value).all():
        place = np.argwhere(~np.isfinite(np.atleast_1d(value)))[0]
        episode = (
            None if episodes is None else np.asarray(episodes)[tuple(place[: np.ndim(episodes)])]
        )
        where = "" if episode is None else f" in episode {episode}"
        raise ValueError(f"Key {key!r} holds NaN or infinity{where}. {advice}")
    if not isinstance(value, tf.Tensor) or not value.dtype.is_floating:
        return value
    is_bad = ~tf.math.is_finite(value)
    culprit: list[Any] = []
    if episodes is not None:
        episodes = tf.cast(episodes, tf.int64)
        bad_frames = tf.reduce_any(is_bad, tf.range(tf.rank(episodes), tf.rank(is_bad)))
        culprit = [" in episode ", tf.reduce_max(tf.where(bad_frames, episodes, -1))]
    message = (f"Key {key} holds NaN or infinity", *culprit, f". {advice}")
    return checked(value, ~tf.reduce_any(is_bad), *message)
