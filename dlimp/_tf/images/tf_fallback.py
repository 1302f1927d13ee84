"""A `Plan`, and how stock TensorFlow ops run it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from dlimp._media.augmentation import Adjustment, Sampler

_STOCK_ADJUSTMENTS = {
    Adjustment.BRIGHTNESS: tf.image.adjust_brightness,
    Adjustment.CONTRAST: tf.image.adjust_contrast,
    Adjustment.SATURATION: tf.image.adjust_saturation,
    Adjustment.HUE: tf.image.adjust_hue,
}


@dataclass(frozen=True, eq=False)
class Plan:
    """One pass over an image: it is resampled once, and then its colours are adjusted."""

    sampler: Sampler = Sampler.NONE
    # Height and width, each an int or a scalar tensor. None keeps the size.
    size: tuple[Any, Any] | None = None
    # [images, 4], as in _numeric/boxes.py. None is the whole image.
    boxes: tf.Tensor | None = None
    adjustments: tuple[tuple[Adjustment, tf.Tensor], ...] = ()

    @property
    def is_empty(self) -> bool:
        return self.sampler == Sampler.NONE and not self.adjustments


def render(images: tf.Tensor, plan: Plan, dtype: tf.DType) -> tf.Tensor:
    def render_batch(batch: tf.Tensor) -> tf.Tensor:
        batch = tf.image.convert_image_dtype(batch, tf.float32)
        if plan.sampler == Sampler.BILINEAR:
            batch = _clip(crop(batch, plan.boxes))
        elif plan.sampler != Sampler.NONE:
            batch = _clip(resample(batch, plan.size, plan.boxes, plan.sampler.name.lower()))
        if plan.adjustments:
            batch = _adjust(batch, plan)
        return batch if dtype == tf.float32 else tf.saturate_cast(tf.round(batch * 255), dtype)

    return as_batch(render_batch, images)


def as_batch(fn: Callable[[tf.Tensor], tf.Tensor], images: tf.Tensor) -> tf.Tensor:
    """Applies `fn`, which takes `[N, H, W, C]`, to images with any leading axes."""
    if images.shape.rank == 3:
        return tf.squeeze(fn(tf.expand_dims(images, 0)), 0)
    if images.shape.rank == 4:
        return fn(images)
    shape = tf.shape(images)
    batch = tf.reshape(images, [tf.reduce_prod(shape[:-3]), shape[-3], shape[-2], shape[-1]])
    result = fn(batch)
    return tf.reshape(result, tf.concat([shape[:-3], tf.shape(result)[1:]], 0))


def crop(batch: tf.Tensor, boxes: tf.Tensor) -> tf.Tensor:
    """Samples each image's box back to the image's size."""
    starts, ends = boxes[:, :2], boxes[:, 2:]
    # Rounding can carry the last sample past the border, where the op would paint it black.
    ends = tf.where(starts > 0, tf.minimum(ends, 1 - 1e-6), ends)
    shape = tf.shape(batch)
    return tf.image.crop_and_resize(
        batch, tf.concat([starts, ends], 1), tf.range(shape[0]), shape[1:3]
    )


def resample(batch: tf.Tensor, size: Any, boxes: tf.Tensor | None, kernel: str) -> tf.Tensor:
    """Resizes with antialiasing. A box, one for the whole batch, selects what is resized."""
    source = tf.shape(batch)[1:3]
    size = source if size is None else tf.stack(size)
    start, end = (0.0, 1.0) if boxes is None else (boxes[0, :2], boxes[0, 2:])
    extent = tf.cast(size, tf.float32) / (end - start)
    scale = extent / tf.cast(source, tf.float32)
    # Halfway between two pixels, the box kernel would blend them.
    nudge = scale * 1e-3 if kernel == "nearest" else 0.0
    return tf.raw_ops.ScaleAndTranslate(
        images=batch,
        size=size,
        scale=scale,
        translation=-start * extent - nudge,
        kernel_type="box" if kernel == "nearest" else kernel,
        antialias=kernel != "nearest",
    )


def rotate(batch: tf.Tensor, angles: tf.Tensor) -> tf.Tensor:
    """Each image anticlockwise by its angle in radians, as float32."""
    sides, cos, sin = tf.shape(batch)[1:3], tf.cos(angles), tf.sin(angles)
    y, x = tf.unstack((tf.cast(sides, tf.float32) - 1) / 2)
    # Where in the source each pixel of the result lies.
    rows = [cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y, 0 * cos, 0 * cos]
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=tf.cast(batch, tf.float32),
        transforms=tf.stack(rows, 1),
        output_shape=sides,
        fill_value=0.0,
        interpolation="BILINEAR",
    )


def _adjust(batch: tf.Tensor, plan: Plan) -> tf.Tensor:
    if batch.shape[-1] == 3:
        return _adjust_colours(batch, plan, tuple(Adjustment))
    channels = tf.shape(batch)[-1]
    colours = tf.where((channels == 2) | (channels == 4), channels - 1, channels)
    colour, alpha = batch[..., :colours], batch[..., colours:]
    colour = tf.cond(
        colours == 1,
        lambda: _adjust_colours(colour, plan, (Adjustment.BRIGHTNESS, Adjustment.CONTRAST)),
        lambda: _adjust_colours(colour, plan, tuple(Adjustment)),
    )
    return tf.concat([colour, alpha], -1)


def _adjust_colours(batch: tf.Tensor, plan: Plan, kinds: tuple[Adjustment, ...]) -> tf.Tensor:
    for kind, amount in plan.adjustments:
        if kind in kinds:
            batch = _clip(_STOCK_ADJUSTMENTS[kind](batch, amount))
    return batch


def _clip(batch: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(batch, 0.0, 1.0)
