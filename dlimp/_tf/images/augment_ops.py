"""The augmentations by name, as TensorFlow ops."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dlimp._media import augmentation
from dlimp._media.augmentation import Crop, Flip
from dlimp._numeric.boxes import FLIPPED, WHOLE_IMAGE, crop_at
from dlimp._tf import seeds
from dlimp._tf.graph import without_autograph
from dlimp._tf.images import tf_fallback
from dlimp._tf.images.render import as_images
from dlimp._tf.images.resize import restored


@without_autograph
def drawn_boxes(draw: Crop | Flip, images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Those that its op in `AUGMENT_OPS` would draw, so that it can be part of a `Plan`."""
    if isinstance(draw, Crop):
        return crop_at(seeds.uniform([_count_of(images), 4], seed), draw.scale, draw.ratio)
    draws = seeds.uniform([_count_of(images), 1], seed)
    # The stock ops flip one image on a low draw, and those of a batch on a high one.
    flipped = tf.where(tf.rank(images) == 3, draws < 0.5, draws > 0.5)
    return tf.where(flipped, FLIPPED[draw.axis], WHOLE_IMAGE)


def _count_of(images: tf.Tensor) -> Any:
    return 1 if images.shape.rank == 3 else tf.reduce_prod(tf.shape(images)[:-3])


@without_autograph
def random_resized_crop(image: Any, scale: Any, ratio: Any, seed: Any) -> tf.Tensor:
    """Crops a random box and samples it back to the image's size, as float32.

    The box's share of the area is uniform in `scale`, and its aspect, relative to the image's, is
    log-uniform in `ratio`. Each image of a batch gets its own box.
    """
    image = as_images(image)
    boxes = drawn_boxes(augmentation.crop(scale, ratio), image, tf.convert_to_tensor(seed))
    cropped = tf_fallback.as_batch(lambda batch: tf_fallback.crop(batch, boxes), image)
    cropped.set_shape(image.shape)
    return cropped


@without_autograph
def random_rot90(image: Any, seed: Any) -> tf.Tensor:
    """Rotates by 0 to 3 quarter turns."""
    image = as_images(image)
    turns = tf.random.stateless_uniform([], seed, 0, 4, tf.int32)
    rotated = tf_fallback.as_batch(lambda batch: tf.image.rot90(batch, turns), image)
    if image.shape.rank is not None:
        side = image.shape[-2] if image.shape[-3] == image.shape[-2] else None
        rotated.set_shape([*image.shape[:-3], side, side, image.shape[-1]])
    return rotated


@without_autograph
def random_rotation(image: Any, max_degrees: Any, seed: Any) -> tf.Tensor:
    """Turns each image about its centre, by an angle that is uniform within `max_degrees`.

    It samples bilinearly, keeps the size and dtype, and leaves the corners black.
    """
    image = as_images(image)
    if not augmentation.is_dynamic(max_degrees):
        augmentation.rotation(max_degrees)
    shares = seeds.uniform([_count_of(image)], tf.convert_to_tensor(seed)) * 2 - 1
    angles = shares * tf.cast(max_degrees, tf.float32) * (math.pi / 180)
    turned = tf_fallback.as_batch(lambda batch: tf_fallback.rotate(batch, angles), image)
    return restored(turned, image, None)


augmentation.BUILT_IN |= {
    "random_resized_crop": random_resized_crop,
    "random_brightness": tf.image.stateless_random_brightness,
    "random_contrast": tf.image.stateless_random_contrast,
    "random_saturation": tf.image.stateless_random_saturation,
    "random_hue": tf.image.stateless_random_hue,
    "random_flip_left_right": tf.image.stateless_random_flip_left_right,
    "random_flip_up_down": tf.image.stateless_random_flip_up_down,
    "random_rot90": random_rot90,
    "random_rotation": random_rotation,
}
augmentation.OPS |= augmentation.BUILT_IN
AUGMENT_OPS: dict[str, Callable[..., tf.Tensor]] = augmentation.OPS
"""The ops by name. Each is called as `op(image, *args, seed=seed, **kwargs)`."""
