"""Image transforms for `frame_map`. An image is `[..., H, W, C]`, or a string of any rank."""

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from dlimp._base import selection, trees
from dlimp._base.notices import warn_once
from dlimp._base.schema import Encoding
from dlimp._media.augmentation import read_steps
from dlimp._tf import seeds
from dlimp._tf.graph import without_autograph
from dlimp._tf.images import augment as augmenting
from dlimp._tf.images import decode
from dlimp._tf.images.resize import resize_depth_image, resize_image, resize_or_pad
from dlimp._tf.vectorize import map_leading_axes
from dlimp.transforms import _matching

__all__ = ["augment", "decode_images", "resize_depth_images", "resize_images"]

_PIXEL_DTYPES = (tf.uint8, tf.uint16, tf.float16, tf.bfloat16, tf.float32, tf.float64)


@without_autograph
def decode_images(
    x: Mapping[str, Any], match: selection.Match = "image", *, dtype: Any = None
) -> dict[str, Any]:
    """Decodes the strings whose path contains `match`. `""` is padding, and gives zeros.

    Depth keeps its 16-bit or float32 values. Pass `dtype` for depth that no loader has described.
    """
    found = _matching.find(x, selection.by_substring(match), {tf.string: 0})
    _matching.warn_if_none(found, x, "decode_images", match)
    decoded = {}
    for path, encoded in found.items():
        key = trees.join(path)
        encoding = decode.find_encoding(encoded, key, dtype)
        decoded[path] = decode.decode_each(encoded, key, encoding or Encoding(), encoding)
    return _matching.replaced(x, decoded)


@without_autograph
def resize_images(
    x: Mapping[str, Any], match: str | Iterable[str] = "image", size: Any = (128, 128)
) -> dict[str, Any]:
    """Applies `resize_image` to the uint8 images whose path contains `match`."""
    found = _matching.find(x, selection.by_substring(match), {tf.uint8: 3})
    _matching.warn_if_none(found, x, "resize_images", match)
    resized = {path: resize_or_pad(resize_image, image, size) for path, image in found.items()}
    return _matching.replaced(x, resized)


@without_autograph
def resize_depth_images(
    x: Mapping[str, Any], match: str | Iterable[str] = "depth", size: Any = (128, 128)
) -> dict[str, Any]:
    """Applies `resize_depth_image` to the float32 and uint16 images whose path contains `match`."""
    found = _matching.find(x, selection.by_substring(match), {tf.float32: 2, tf.uint16: 2})
    _matching.warn_if_none(found, x, "resize_depth_images", match)
    resized = {
        path: resize_or_pad(resize_depth_image, depth, size) for path, depth in found.items()
    }
    return _matching.replaced(x, resized)


def augment(
    x: Mapping[str, Any],
    match: selection.Match = "*image",
    traj_identical: bool = True,
    keys_identical: bool = True,
    augment_kwargs: Mapping[str, Any] = {},
) -> dict[str, Any]:
    """Applies `augment_image` to the decoded images that match, drawing from `_seed`.

    Args:
        x: A frame, a batch of frames or a trajectory.
        match: As for `selective_tree_map`.
        traj_identical: Give all frames of a trajectory the same draw, and another in each epoch.
        keys_identical: Give all keys the same draw.
        augment_kwargs: The keyword arguments of `augment_image`.
    """
    found = _matching.find(x, selection.by_glob(match), dict.fromkeys(_PIXEL_DTYPES, 3))
    _matching.warn_if_none(found, x, "augment", match)
    if not found:
        return trees.copy(x)
    steps = read_steps(augment_kwargs)
    frame_seeds = _frame_seeds(x, traj_identical)
    # With nothing to tell a window from a batch, leading axes are treated as augment_image does.
    as_whole = frame_seeds is None and not traj_identical
    if frame_seeds is None:
        frame_seeds = seeds.fresh()

    def augment_one(image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        return augmenting.augment(image, steps, seed)

    augmented = {}
    for path, images in found.items():
        salt = "augment" if keys_identical else f"augment {trees.join(path)}"
        axes = 0 if as_whole or images.shape.rank is None else images.shape.rank - 3
        key_seeds = seeds.spread(seeds.salted(frame_seeds, salt), images, axes)
        augmented[path] = map_leading_axes(augment_one, axes, images, key_seeds)
    return _matching.replaced(x, augmented)


@without_autograph
def _frame_seeds(x: Mapping[str, Any], traj_identical: bool) -> tf.Tensor | None:
    if "_seed" in x:
        frame_seeds = tf.cast(x["_seed"], tf.int32)
        return frame_seeds * [1, 0] if traj_identical else frame_seeds
    if not traj_identical:
        return None
    if "_traj_index" in x:
        warn_once("augment draws the same for a trajectory in every epoch. Keep the key `_seed`.")
        return tf.cast(x["_traj_index"], tf.int32)[..., None] * [1, 0]
    warn_once("augment cannot tell which frames share a trajectory. Keep the key `_seed`.")
    return None
