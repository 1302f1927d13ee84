"""The usual augmentation, one crop and then colours, as one native op that makes its own draws."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp import _native
from dlimp._numeric.boxes import FITS
from dlimp._tf import seeds
from dlimp._tf.graph import without_autograph
from dlimp._tf.images import draws
from dlimp._tf.images.augment_ops import Step
from dlimp._tf.images.plan import Sampler
from dlimp._tf.images.render import resized_shape

# These are repeated in csrc/augment_op.c.
_MAX_STEPS, _CROP_STEP = 16, -1


def is_available() -> bool:
    return _native.op("dlimp_augment") is not None


@dataclasses.dataclass(frozen=True)
class NativeAugment:
    """`steps` are colour ops, after at most one crop. No `size` keeps that of pixels."""

    steps: Sequence[Step]
    sampler: Sampler
    size: tuple[int, int] | None = None
    fit: str = "stretch"
    # Applied to each seed first.
    salt: str | None = None

    @staticmethod
    @without_autograph
    def can_run(steps: Sequence[Step]) -> bool:
        colours = steps[1:] if steps and isinstance(steps[0].draw, draws.Crop) else steps
        is_usual = all(isinstance(step.draw, draws.Jitter) for step in colours)
        return is_usual and len(steps) <= _MAX_STEPS

    @without_autograph
    def __call__(self, images: tf.Tensor, seed: Any = None) -> tf.Tensor:
        """uint8 pixels or raw strings, whose first axes are those of `seed`. None is central.

        If a string is neither raw nor padding, the result has no values.
        """
        salt = seeds.words_of(self.salt) if self.salt else (0, 0)
        kinds = [getattr(step.draw, "adjustment", _CROP_STEP) for step in self.steps]
        salts = [seeds.words_of(step.salt) for step in self.steps]
        return _native.op("dlimp_augment")(
            images,
            seeds=np.zeros(0, np.int64) if seed is None else tf.cast(seed, tf.int64),
            settings=np.array(
                [*(self.size or (0, 0)), self.sampler, FITS.index(self.fit), *salt], np.int32
            ),
            steps=np.array(
                [[kind, *own] for kind, own in zip(kinds, salts, strict=True)], np.int32
            ),
            ranges=np.array([_ranges(step.draw) for step in self.steps], np.float32),
        )

    @without_autograph
    def on_pixels(self, images: tf.Tensor, seed: Any = None) -> tf.Tensor:
        shape = resized_shape(images.shape, self.size)
        result = self(images, seed)
        result.set_shape(shape)
        return result


def _ranges(draw: Any) -> list[float]:
    if isinstance(draw, draws.Jitter):
        return [draw.high - draw.low, draw.low, 0, 0]
    low, high = map(math.log, draw.ratio)
    return [draw.scale[1] - draw.scale[0], draw.scale[0], high - low, low]
