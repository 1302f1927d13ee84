"""The built-in augmentations in JAX, with the draws that `process_images` makes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dlimp._media import augmentation as draws
from dlimp._media.augmentation import Step, in_order, read_steps, salt_of_image, words_of
from dlimp._media.colours import adjusted
from dlimp._numeric import boxes

# The methods of `process_images` whose filters JAX has too.
_METHODS = ("lanczos3", "lanczos5", "bilinear", "bicubic")


def augmented_keys(
    values: Mapping[str, Any], configs: Mapping[str, Any], settings: Mapping[str, Any]
) -> dict[str, jax.Array]:
    """`settings` are those of `process_images`, which also leaves padding black."""
    results, method = {}, settings.get("method", "lanczos3")
    for key in (key for key in configs if configs[key]):
        images, salt = (
            values[key],
            salt_of_image(None if settings.get("keys_identical") else (key,)),
        )
        if images.dtype != "uint8" and images.shape[-1:] != (1,):
            raise ValueError(f"Key {key!r} is {images.dtype}. Augment it as uint8 pixels.")
        result = augmented(images, values["_seed"], read_steps(configs[key]), salt, method)
        results[key] = jnp.where(images.any((-3, -2, -1), keepdims=True), result, 0)
    return results


def augmented(images: Any, seeds: Any, steps: Sequence[Step], salt: str, method: str) -> jax.Array:
    """Images `[..., H, W, C]`, whose first axes are those of `seeds`. All but uint8 is depth."""
    images, seeds = jnp.asarray(images), jnp.asarray(seeds)
    _require_fitting(images, seeds, steps, method)
    axes = images.ndim - 3
    seeds = seeds[(..., *[-1] * (seeds.ndim - 1 - axes), slice(None))].astype(jnp.int32)

    def function(image: jax.Array, seed: jax.Array) -> jax.Array:
        seed = (_bits(_salted(seed, salt))[:2] % (2**31 - 1)).astype(jnp.int32)
        return _one(image, seed, steps, method)

    # Each image by itself, so that no axis of the batch is reshaped, and no device needs another's.
    for axis in reversed(range(axes)):
        function = jax.vmap(function, (0, 0 if axis < seeds.ndim - 1 else None))
    return function(images, seeds)


def _require_fitting(images: Any, seeds: Any, steps: Sequence[Step], method: str) -> None:
    leading = zip(seeds.shape[:-1], images.shape[:-3], strict=False)
    if seeds.shape[-1:] != (2,) or seeds.dtype.kind not in "iu" or any(a != b for a, b in leading):
        raise ValueError(
            f"Images of shape {images.shape} need integer seeds with the same first axes and then "
            f"2, such as the batch's `_seed`. Got {seeds.dtype} {seeds.shape}."
        )
    if method not in _METHODS:
        raise ValueError(f"On a device, method must be one of {_METHODS}. Got {method!r}.")
    draws.require_built_in(steps, "JAX")
    draws.require_fixed_size(images.shape[-3:-1], steps)


def _one(image: jax.Array, seed: jax.Array, steps: Sequence[Step], method: str) -> jax.Array:
    dtype, is_depth = image.dtype, image.dtype != jnp.uint8
    image = image.astype(jnp.float32) / (1 if is_depth else 255)
    first, remaining = in_order(steps, train=True)
    for step in [first, *remaining] if first else remaining:
        bits, draw = _bits(_salted(seed, step.salt)), step.draw
        uniform = (bits & 0x7FFFFF).astype(jnp.float32) * 2.0**-23
        if isinstance(draw, draws.Crop):
            box = boxes.crop_at(uniform[None], draw.scale, draw.ratio)[0]
            own = "bilinear" if is_depth else method if step is first else None
            image = _cropped(image, box, own)
        elif isinstance(draw, draws.Flip):
            image = jnp.where(uniform[0] < 0.5, jnp.flip(image, draw.axis), image)
        elif isinstance(draw, draws.Jitter):
            amount = draw.amount(uniform[0])
            image = image if is_depth else adjusted(jnp, image, draw.adjustment, amount)
        elif isinstance(draw, draws.QuarterTurns):
            image = jax.lax.select_n(
                jnp.int32(bits[0] % 4), *(jnp.rot90(image, n) for n in range(4))
            )
        elif draw:
            image = _rotated(image, (uniform[0] * 2 - 1) * math.radians(draw.max_degrees))
        image = image if is_depth else jnp.clip(image, 0, 1)
    image = image * (1 if is_depth else 255)
    return (image if dtype.kind == "f" else jnp.round(image)).astype(dtype)


def _cropped(image: jax.Array, box: jax.Array, method: str | None) -> jax.Array:
    """With no method as `crop_and_resize`, which puts the box's edges on the centres of pixels."""
    sides, scale = np.array(image.shape[:2], np.float32), 1 / (box[2:] - box[:2])
    start = box[:2] * sides if method else box[:2] * (sides - 1) + 0.5 - 0.5 / scale
    return jax.image.scale_and_translate(
        image, image.shape, (0, 1), scale, -start * scale, method or "linear"
    )


def _rotated(image: jax.Array, angle: jax.Array) -> jax.Array:
    centre = (np.array(image.shape[:2], np.float32) - 1) / 2
    y, x = jnp.indices(image.shape[:2]) - centre[:, None, None]
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    places = [sin * x + cos * y + centre[0], cos * x - sin * y + centre[1]]
    sample = jax.vmap(lambda plane: jax.scipy.ndimage.map_coordinates(plane, places, 1), 2, 2)
    return sample(image)


def _salted(seed: jax.Array, salt: str) -> jax.Array:
    return seed ^ np.array(words_of(salt), np.int32)


def _bits(seed: jax.Array) -> jax.Array:
    """The first four words of TensorFlow's stateless generator, as in csrc/draws.c."""
    low, high = seed.astype(jnp.uint32), (seed >> 31).astype(jnp.uint32)
    key = np.array([0x3EC8F720, 0x02461E29], np.uint32)
    mixed = _philox(jnp.stack([low, high], 1).ravel(), key)
    return _philox(mixed.at[:2].set(0), mixed[:2])


def _philox(block: jax.Array, key: Any) -> jax.Array:
    factors, increments = np.array([[0xD2511F53, 0xCD9E8D57], [0x9E3779B9, 0xBB67AE85]], np.uint32)

    def mix(number: Any, block: jax.Array) -> jax.Array:
        high, low = _high_word(block[::2], factors), block[::2] * factors
        own_key = key + increments * jnp.uint32(number)
        return jnp.stack([high[::-1] ^ block[1::2] ^ own_key, low[::-1]], 1).ravel()

    # As a loop, since XLA is slow to compile so long a chain of small ops.
    return jax.lax.fori_loop(0, 10, mix, block)


def _high_word(a: jax.Array, b: np.ndarray) -> jax.Array:
    """Of the 64-bit product, from halves, since JAX has no 64-bit integers by default."""
    (a_high, a_low), (b_high, b_low) = ((word >> 16, word & 0xFFFF) for word in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 16)
    return a_high * b_high + (middle >> 16) + (a_low * b_high + (middle & 0xFFFF) >> 16)
