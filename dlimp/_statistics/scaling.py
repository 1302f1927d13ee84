"""The affine map between a key's values and their normalised form, for any kind of array."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dlimp._base.notices import warn_once
from dlimp._numeric import arrays

MODES = {"normal": ("mean", "std"), "bounds": ("min", "max"), "quantile": ("q01", "q99")}
# A column that moves in 1% of the frames lies this many deviations out, and a rarer one no further.
FARTHEST = 10
# The parts of a map, and the values that they have where it changes nothing.
_NEUTRAL = {"origin": 0.0, "scale": 1.0, "shift": 0.0, "limit": np.inf}


@dataclass(frozen=True)
class Scaling:
    """`(value - origin) / scale + shift`, which clipping keeps within `limit` of 0."""

    key: str
    origin: np.ndarray
    scale: np.ndarray
    shift: np.ndarray
    limit: np.ndarray
    # If the parts have a first axis of datasets: the dataset of each frame.
    datasets: Any = None
    # How many dimensions come before those that are only zeros, which openpi pads statistics with.
    used: int | None = None

    @classmethod
    def of(
        cls, key: str, figures: Mapping[str, np.ndarray], mode: str, mask: Any, eps: Any
    ) -> "Scaling":
        if mode not in MODES:
            raise ValueError(f"mode must be one of {list(MODES)}. Got {mode!r}.")
        is_number = isinstance(eps, numbers.Real)
        if eps is not None and not (is_number and 0 <= eps < math.inf):
            raise ValueError(f"eps must be a number of at least 0, such as 1e-6. Got {eps!r}.")
        if not all(name in figures for name in MODES[mode]):
            raise ValueError(
                f"Mode {mode!r} needs {MODES[mode]}, but {key!r} has only {list(figures)}. "
                "Use another mode, or run compute_statistics."
            )
        a, b = (np.asarray(figures[name], np.float64) for name in MODES[mode])
        # With eps, the formula is another tool's, and so keeps that tool's figures.
        if is_settled := eps is None and {"low", "high"} <= figures.keys():
            a, b = _usable(figures, mode, a, b)
        used = used_width(figures)
        mask = figures.get("mask", np.ones(a.shape)) if mask is None else mask
        if np.asarray(mask).dtype.kind in "SU":
            raise ValueError(f"The mask of {key!r} needs true or false, not text. Got {mask!r}.")
        mask = np.asarray(mask).astype(bool)
        if used and mask.ndim == 1 and used <= len(mask) < a.shape[-1]:
            mask = np.pad(mask, (0, a.shape[-1] - len(mask)))
        if mask.shape not in (a.shape, a.shape[-1:]):
            raise ValueError(
                f"The mask has shape {mask.shape}, but {key!r} has {a.shape}. "
                "Give one flag for each dimension, as {key: mask} if there are several keys."
            )
        if mode == "normal":
            origin, scale, shift = a, b + (eps or 0), 0
        elif eps:
            # From the lower end, since float32 would round a tiny spread out of the middle.
            origin, scale, shift = a, (b - a + eps) / 2, -1
        else:
            origin, scale, shift = (a + b) / 2, (b - a) / 2, 0
        if mode == "quantile" and not is_settled:
            _warn_of_rare_motion(key, mask & (a == b) & (figures.get("std", 0) > 0), eps)
        # Without eps a constant column is only shifted, so that it maps to 0 and back.
        parts = (origin, np.where(scale > 0, scale, 1), np.full(a.shape, shift), np.ones(a.shape))
        pairs = zip(parts, _NEUTRAL.items(), strict=True)
        masked: dict[str, Any] = {name: np.where(mask, one, rest) for one, (name, rest) in pairs}
        return cls(key, **masked, used=used)

    @classmethod
    def neutral(cls, key: str, shape: tuple[int, ...]) -> "Scaling":
        parts: dict[str, Any] = {name: np.full(shape, value) for name, value in _NEUTRAL.items()}
        return cls(key, **parts)

    @classmethod
    def by_dataset(cls, scalings: Sequence["Scaling"], datasets: Any) -> "Scaling":
        parts: dict[str, Any] = {n: np.stack([getattr(s, n) for s in scalings]) for n in _NEUTRAL}
        return cls(scalings[0].key, **parts, datasets=datasets)

    def widened(self, shape: tuple[int, ...]) -> "Scaling":
        """For values that were padded at the end of each axis, which stay as they are there."""
        added = [(0, wide - side) for side, wide in zip(self.origin.shape, shape, strict=True)]
        parts: dict[str, Any] = {
            name: np.pad(getattr(self, name), added, constant_values=neutral)
            for name, neutral in _NEUTRAL.items()
            if added
        }
        return replace(self, **parts)

    def narrowed(self, width: int | None) -> "Scaling":
        """For values that lack the dimensions which its statistics were padded with."""
        if not (self.used and width and self.used <= width < self.origin.shape[-1]):
            return self
        parts: dict[str, Any] = {name: getattr(self, name)[..., :width] for name in _NEUTRAL}
        return replace(self, **parts)

    def forward(self, value: Any, *, clip: bool) -> Any:
        xp, value, part = self._prepared(value)
        value = (value - part("origin")) / part("scale")
        value = value + part("shift") if self.shift.any() else value
        return xp.maximum(xp.minimum(value, part("limit")), -part("limit")) if clip else value

    def backward(self, value: Any) -> Any:
        _, value, part = self._prepared(value)
        value = value - part("shift") if self.shift.any() else value
        return value * part("scale") + part("origin")

    def _prepared(self, value: Any) -> tuple[Any, Any, Any]:
        """Its library, the value as floats, and a function that gives a part to go with that."""
        xp, dtype = arrays.library_of(value), arrays.float_dtype(value, self.key)
        is_known = getattr(value.shape, "rank", 0) is not None
        own = self.narrowed(value.shape[-1]) if is_known and len(value.shape) else self
        expected = own.origin.shape[self.datasets is not None :]
        shape = tuple(value.shape) if is_known else expected
        ends = shape[max(0, len(shape) - len(expected)) :]
        if len(ends) < len(expected) or any(
            side not in (None, wanted) for side, wanted in zip(ends, expected, strict=True)
        ):
            raise ValueError(
                f"Key {self.key!r} has shape {shape}, which does not end in {expected} as its "
                "statistics do. They may be of another robot or horizon. Normalise before padding "
                "or slicing its dimensions, and cut padding off before unnormalising."
            )

        frame_axes = 1 if self.datasets is None else len(self.datasets.shape)
        is_chunk = len(shape) == max(frame_axes, 1) + 2 and shape[-2] in range(2, 1025)

        def part(name: str) -> Any:
            values = getattr(own, name).astype(dtype)
            if arrays.is_tensorflow(value) and len(expected) == 1 and is_chunk:
                # TensorFlow broadcasts a row of a few values several times slower than a chunk.
                values = np.repeat(values[..., None, :], shape[-2], -2)
            if self.datasets is None:
                return values
            chosen = xp.take(values, self.datasets, axis=0)
            return arrays.with_axes(chosen, len(shape), values.ndim - 1)

        return xp, xp.astype(value, dtype), part


def used_width(figures: Mapping[str, np.ndarray]) -> int | None:
    """How many dimensions are left without the last ones whose figures are all 0."""
    numbers = [np.asarray(one) for name, one in figures.items() if name != "mask"]
    if not numbers[0].ndim or not numbers[0].size:
        return None
    is_used = np.reshape(numbers, (-1, numbers[0].shape[-1])).any(0)
    return int(np.flatnonzero(is_used).max(initial=0)) + 1


def _usable(figures: Mapping[str, np.ndarray], mode: str, a: Any, b: Any) -> tuple[Any, Any]:
    """The mode's two figures, widened for the columns that move in few frames."""
    low, high = figures["low"], figures["high"]
    if mode == "quantile":
        return low, high
    if mode == "normal" and {"q01", "q99"} <= figures.keys():
        is_rare = (low != figures["q01"]) | (high != figures["q99"])
        return a, np.maximum(b, is_rare * np.maximum(high - a, a - low) / FARTHEST)
    return a, b


def _warn_of_rare_motion(key: str, is_rare: np.ndarray, eps: float | None) -> None:
    if np.any(is_rare):
        dimensions = sorted(set(np.nonzero(np.atleast_1d(is_rare))[-1].tolist()))
        effect = f"multiplied by {2 / eps:g}" if eps else "shifted, and not scaled"
        warn_once(
            f"The dimensions {dimensions} of {key!r} move, but in so few frames that q01 equals "
            f"q99. Their motion is {effect}. Compute the statistics again and leave out eps, or "
            "use mode='bounds'.",
            topic=f"rare motion {key}",
        )


def require_finite(value: Any, key: str, episodes: Any) -> Any:
    """Checks NumPy and TensorFlow values. Doing so for JAX's would stall its device."""
    advice = "Repair it, or drop it with filter()."
    if arrays.dtype_of(value).kind != "f":
        return value
    if isinstance(value, np.ndarray | np.generic) and not np.isfinite(value).all():
        place = np.argwhere(~np.isfinite(np.atleast_1d(value)))[0]
        episode = (
            None if episodes is None else np.asarray(episodes)[tuple(place[: np.ndim(episodes)])]
        )
        where = "" if episode is None else f" in episode {episode}"
        raise ValueError(f"Key {key!r} holds NaN or infinity{where}. {advice}")
    if not arrays.is_tensorflow(value):
        return value
    from dlimp._tf.graph import all_finite

    return all_finite(value, episodes, f"Key {key} holds NaN or infinity", f". {advice}")
