"""The random parameters of the built-in augmentations.

Given a seed, each draws the numbers that its entry in `AUGMENT_OPS` would, so that neighbouring
ops can run as one `Plan`.
"""

import math
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from dlimp._numeric.boxes import WHOLE_IMAGE, crop_at
from dlimp._tf import seeds
from dlimp._tf.graph import without_autograph
from dlimp._tf.images.plan import Adjustment

_FLIPPED_BOXES = ((1.0, 0.0, 0.0, 1.0), (0.0, 1.0, 1.0, 0.0))


@dataclass(frozen=True)
class Jitter:
    adjustment: Adjustment
    low: float
    high: float

    @without_autograph
    def amount(self, seed: tf.Tensor) -> tf.Tensor:
        return seeds.uniform([], seed) * (self.high - self.low) + self.low


@dataclass(frozen=True)
class Crop:
    scale: tuple[float, float]
    ratio: tuple[float, float]

    @without_autograph
    def boxes(self, images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        return crop_at(seeds.uniform([count_of(images), 4], seed), self.scale, self.ratio)

    @without_autograph
    def central_box(self) -> tf.Tensor:
        """The box of middle scale and ratio, at the centre."""
        return crop_at(tf.fill([1, 4], 0.5), self.scale, self.ratio)


@dataclass(frozen=True)
class Flip:
    # 0 is the height.
    axis: int

    @without_autograph
    def boxes(self, images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        draws = seeds.uniform([count_of(images), 1], seed)
        # The stock ops flip one image on a low draw, and those of a batch on a high one.
        flipped = tf.where(tf.rank(images) == 3, draws < 0.5, draws > 0.5)
        return tf.where(flipped, _FLIPPED_BOXES[self.axis], WHOLE_IMAGE)


def brightness(max_delta: float) -> Jitter:
    return _shift(Adjustment.BRIGHTNESS, max_delta, math.inf)


def hue(max_delta: float) -> Jitter:
    return _shift(Adjustment.HUE, max_delta, 0.5)


def contrast(lower: float, upper: float) -> Jitter:
    return Jitter(Adjustment.CONTRAST, *_interval("lower and upper", (lower, upper)))


def saturation(lower: float, upper: float) -> Jitter:
    return Jitter(Adjustment.SATURATION, *_interval("lower and upper", (lower, upper)))


def flip_left_right() -> Flip:
    return Flip(1)


def flip_up_down() -> Flip:
    return Flip(0)


def crop(scale: Any, ratio: Any) -> Crop:
    drawn = Crop(_interval("scale", scale), _interval("ratio", ratio))
    if min(drawn.scale + drawn.ratio) == 0:
        raise ValueError(f"scale and ratio must be above 0, got {scale} and {ratio}")
    return drawn


def _shift(adjustment: Adjustment, max_delta: float, limit: float) -> Jitter:
    max_delta = float(max_delta)
    if not (math.isfinite(max_delta) and 0 <= max_delta <= limit):
        raise ValueError(f"max_delta must be finite and from 0 to {limit}, got {max_delta}")
    return Jitter(adjustment, -max_delta, max_delta)


def _interval(name: str, bounds: Any) -> tuple[float, float]:
    values = [float(bound) for bound in bounds] if hasattr(bounds, "__len__") else []
    if len(values) != 2 or not 0 <= values[0] <= values[1] < math.inf:
        raise ValueError(f"{name} must be two numbers with 0 <= low <= high, got {bounds}")
    return values[0], values[1]


def count_of(images: tf.Tensor) -> Any:
    return 1 if images.shape.rank == 3 else tf.reduce_prod(tf.shape(images)[:-3])
