"""Resizing of colour and depth images."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dlimp._media.augmentation import Sampler
from dlimp._tf.graph import without_autograph
from dlimp._tf.images import tf_fallback
from dlimp._tf.images.render import as_images, as_size, render, resized_shape
from dlimp._tf.images.tf_fallback import Plan

# The kernel behind each method of tf.image.resize.
KERNELS = {
    **{name: name for name in ("lanczos3", "lanczos5", "gaussian", "mitchellcubic", "nearest")},
    **{"bilinear": "triangle", "bicubic": "keyscubic", "area": "box"},
}


@without_autograph
def resize_image(image: Any, size: Any, *, method: str = "lanczos3") -> tf.Tensor:
    """Resizes uint8 `[..., H, W, C]` to `size`, (height, width), with antialiasing.

    `method` is any that `tf.image.resize` takes. The default runs on the native kernel.
    """
    image, size = as_images(image), as_size(size)
    if image.dtype != tf.uint8:
        raise ValueError(
            f"resize_image takes uint8, got {image.dtype.name}. For depth use resize_depth_image."
        )
    if method == "lanczos3":
        return render(image, Plan(Sampler.LANCZOS3, size), tf.uint8)
    resized = tf_fallback.as_batch(
        lambda batch: tf.image.resize(batch, size, method, antialias=True), image
    )
    return restored(resized, image, size)


@without_autograph
def resize_depth_image(depth_image: Any, size: Any) -> tf.Tensor:
    """Resizes float32 or uint16 depth, `[H, W]` or `[..., H, W, C]`, bilinearly."""
    depth = tf.convert_to_tensor(depth_image)
    if depth.dtype not in (tf.float32, tf.uint16):
        raise ValueError(f"resize_depth_image takes float32 or uint16, got {depth.dtype.name}.")
    if depth.shape.rank is None:
        is_plane = tf.cast(tf.rank(depth) == 2, tf.int32)
        stacked = tf.reshape(depth, tf.concat([tf.shape(depth), tf.ones([is_plane], tf.int32)], 0))
        resized = resample(stacked, as_size(size), None)
        return tf.reshape(resized, tf.shape(resized)[: tf.rank(depth)])
    if depth.shape.rank == 2:
        return resize_depth_image(depth[..., None], size)[..., 0]
    return resample(as_images(depth), as_size(size), None)


@without_autograph
def resample(
    image: tf.Tensor, size: Any, boxes: tf.Tensor | None, method: str = "bilinear"
) -> tf.Tensor:
    """With stock ops, which keep the dtype and range of depth."""
    resized = tf_fallback.as_batch(
        lambda batch: tf_fallback.resample(batch, size, boxes, KERNELS[method]), image
    )
    return restored(resized, image, size)


def restored(resized: tf.Tensor, original: tf.Tensor, size: Any) -> tf.Tensor:
    if resized.dtype != original.dtype:
        resized = tf.saturate_cast(tf.round(resized), original.dtype)
    resized.set_shape(resized_shape(original.shape, size))
    return resized


def resize_or_pad(resize: Callable[..., tf.Tensor], images: tf.Tensor, size: Any) -> tf.Tensor:
    """`resize(images, size)`, or zeros for padding, which has no pixels if its size was unknown."""
    if images.shape.rank == 2 or (images.shape[-3:].num_elements() or 0) > 0:
        return resize(images, size)
    size, shape = as_size(size), tf.shape(images)

    def blank() -> tf.Tensor:
        zeros = tf.zeros(tf.concat([shape[:-3], size, shape[-1:]], 0), images.dtype)
        zeros.set_shape(resized_shape(images.shape, size))
        return zeros

    if images.shape.rank and images.shape[-2] == 0:
        return blank()
    return tf.cond(shape[-2] > 0, lambda: resize(images, size), blank)
