"""Augmentation on the accelerator, inside `jax.jit`. Needs the `jax` extra."""

from collections.abc import Mapping
from typing import Any

import jax

from dlimp._jax import augment as on_device
from dlimp._media.augmentation import read_steps, salt_of_image

__all__ = ["augment"]


def augment(
    images: Any, seeds: Any, config: Mapping[str, Any], *, key: str | None = None
) -> jax.Array:
    """What `process_images(augment=config)` gives for these pixels, within two grey levels.

    Each image is worked on where it lies, so a sharded batch needs no traffic between devices.

    Args:
        images: uint8 `[B, ..., H, W, C]`, at the model's size.
        seeds: The batch's `_seed`.
        config: The keyword arguments of `augment_image`, with built-in ops only.
        key: The images' key, such as `"observation/image"`, whose draws to make. None makes those
            of `keys_identical=True`.
    """
    if getattr(images, "dtype", None) != "uint8" or images.ndim < 3:
        given = [getattr(images, name, type(images)) for name in ("dtype", "shape")]
        raise ValueError(
            f"augment takes uint8 [B, ..., H, W, C]. Got {given[0]} {given[1]}. Decode the images "
            "with process_images, and normalise only after augmenting."
        )
    salt = salt_of_image(None if key is None else (key,))
    return on_device.augmented(images, seeds, read_steps(config), salt, "lanczos3")
