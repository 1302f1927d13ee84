"""Runs a `Plan` on the native op or its fallback, and checks what both are given."""

import numbers
from typing import Any

import tensorflow as tf

from dlimp import _native
from dlimp._media.augmentation import as_pair
from dlimp._numeric.boxes import WHOLE_IMAGE
from dlimp._tf.graph import without_autograph
from dlimp._tf.images import tf_fallback
from dlimp._tf.images.tf_fallback import Plan

# The limits of csrc/render.c.
_MAX_SIDE = 2**16
_MAX_VALUES = 2**30
_RENDERED_DTYPES = (tf.uint8, tf.float32)


@without_autograph
def render(images: tf.Tensor, plan: Plan, dtype: tf.DType) -> tf.Tensor:
    """Images `[..., H, W, C]` of any dtype to `dtype`. Floats are on [0, 1]."""
    if plan.is_empty and images.dtype == dtype:
        return images
    shape = resized_shape(images.shape, plan.size)
    if images.dtype not in _RENDERED_DTYPES:
        images = tf.image.convert_image_dtype(images, tf.float32)
    run = _render_natively if _native.is_active() else tf_fallback.render
    rendered = run(images, plan, dtype if dtype in _RENDERED_DTYPES else tf.float32)
    if rendered.dtype != dtype:
        rendered = tf.image.convert_image_dtype(rendered, dtype, saturate=True)
    rendered.set_shape(shape)
    return rendered


def _render_natively(images: tf.Tensor, plan: Plan, dtype: tf.DType) -> tf.Tensor:
    return _native.op("dlimp_render")(
        images,
        size=tf.constant([], tf.int32) if plan.size is None else list(plan.size),
        sampler=int(plan.sampler),
        boxes=WHOLE_IMAGE if plan.boxes is None else plan.boxes,
        adjustments=tf.constant([int(kind) for kind, _ in plan.adjustments], tf.int32),
        amounts=[amount for _, amount in plan.adjustments],
        out_type=dtype,
    )


@without_autograph
def as_images(images: Any) -> tf.Tensor:
    images = tf.convert_to_tensor(images)
    rank = images.shape.rank
    if rank is not None and (rank < 3 or 0 in images.shape[-3:].as_list()):
        raise ValueError(
            f"Images must have shape [..., height, width, channels], none of them 0. Got "
            f"{images.shape}. Decode strings first, and give a grey image a channel axis."
        )
    return images


@without_autograph
def as_size(size: Any) -> tuple[Any, Any]:
    """Height and width, as ints where they are known and scalar tensors where not."""
    size = as_pair(size)
    sides = tf.unstack(size) if tf.is_symbolic_tensor(size) and size.shape.rank else size
    sides = list(sides) if hasattr(sides, "__len__") and not tf.is_symbolic_tensor(sides) else []
    static = [tf.get_static_value(side) for side in sides]
    known = [side for side in static if side is not None]
    if len(sides) != 2 or not all(_is_side(side) for side in known):
        raise ValueError(
            f"size must be a side or (height, width), each from 1 to {_MAX_SIDE}. Got {size}."
        )
    height, width = (
        tf.cast(side, tf.int32) if value is None else int(value)
        for side, value in zip(sides, static, strict=True)
    )
    return height, width


def resized_shape(shape: tf.TensorShape, size: tuple[Any, Any] | None) -> tf.TensorShape:
    if size is None or shape.rank is None:
        return shape
    resized = tf.TensorShape(
        [*(side if isinstance(side, int) else None for side in size), shape[-1]]
    )
    if (resized.num_elements() or 0) > _MAX_VALUES:
        raise ValueError(f"An image of shape {resized} is over the limit of 2^30 values.")
    return shape[:-3].concatenate(resized)


def _is_side(side: Any) -> bool:
    side = side.item() if getattr(side, "shape", None) == () else side
    return isinstance(side, numbers.Integral) and 1 <= int(side) <= _MAX_SIDE
