"""One pass over an image, for the native op or its fallback: resample once, then adjust colours."""

import enum
from dataclasses import dataclass
from typing import Any

import tensorflow as tf


# The values of both enums are repeated in csrc/render.h.
class Sampler(enum.IntEnum):
    NONE = 0
    BILINEAR = 1  # as tf.image.crop_and_resize
    LANCZOS3 = 2  # as tf.image.resize with antialiasing
    TRIANGLE = 3  # the same with its bilinear method, and as Pillow's


class Adjustment(enum.IntEnum):
    BRIGHTNESS = 0
    CONTRAST = 1
    SATURATION = 2
    HUE = 3


@dataclass(frozen=True, eq=False)
class Plan:
    sampler: Sampler = Sampler.NONE
    # Height and width, each an int or a scalar tensor. None keeps the size.
    size: tuple[Any, Any] | None = None
    # [images, 4], as in _numeric/boxes.py. None is the whole image.
    boxes: tf.Tensor | None = None
    adjustments: tuple[tuple[Adjustment, tf.Tensor], ...] = ()

    @property
    def is_empty(self) -> bool:
        return self.sampler == Sampler.NONE and not self.adjustments
