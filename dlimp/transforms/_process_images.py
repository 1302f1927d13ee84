"""Decoding, cropping, resizing and colour jitter as one transform."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from dlimp._base import selection, trees
from dlimp._base.trees import Path
from dlimp._media import augmentation
from dlimp._media.augmentation import NativeForm, Step
from dlimp._media.decoding import rgb_unless_known
from dlimp._numeric.boxes import read_fit
from dlimp._tf import seeds
from dlimp._tf.graph import without_autograph
from dlimp._tf.images import decode
from dlimp._tf.images.augment import Resize, crop_resize_augment, has_native_op, natively
from dlimp._tf.images.render import as_size, resized_shape
from dlimp._tf.images.resize import KERNELS
from dlimp._tf.vectorize import map_leading_axes
from dlimp.transforms import _matching


def process_images(
    x: Mapping[str, Any],
    match: selection.Match = "*image*",
    *,
    size: Any = None,
    augment: Mapping[str, Any] | None = None,
    train: bool = True,
    keys_identical: bool = False,
    fit: str = "stretch",
    method: str = "lanczos3",
) -> dict[str, Any]:
    """Decodes, crops, resizes and jitters the images that match, resampling each only once.

    There is one draw for each row of `_seed`, which the images of a window share. `""` is padding,
    and gives zeros. Depth is cropped, flipped and resized, and keeps its values.

    Args:
        x: A frame, a batch of frames or a trajectory, with encoded or uint8 images.
        match: As for `selective_tree_map`.
        size: A side, (height, width), or `{glob: size}`. None keeps the stored size.
        augment: The keyword arguments of `augment_image`, or `{glob: arguments}`.
        train: If false, take the central crop of middle scale and ratio, and run no other op.
        keys_identical: Give all keys the same draw. Otherwise only keys with the same last name
            share one, such as `observation/image` and `goal/image`.
        fit: For an image of another shape than `size`: `"stretch"` it, `"pad"` it with black, or
            `"crop"` its middle.
        method: As in `resize_image`. The default and `"bilinear"` run on the native kernel.
    """
    if not isinstance(method, str) or method not in KERNELS:
        raise ValueError(f"method must be one of {list(KERNELS)}. Got {method!r}.")
    if read_fit(fit) != "stretch" and size is None:
        raise ValueError(f"fit {fit!r} needs a size to fit images to. Give size too.")
    found = _find_images(x, match)
    augmentation.require_cameras(found, size, augment)
    sizes, steps = {}, {}
    for path, (sides, config) in augmentation.by_camera(found, size, augment).items():
        sizes[path] = None if sides is None else as_size(sides)
        steps[path] = augmentation.read_steps(config or {})
    frame_seeds = None
    if train and any(steps.values()):
        frame_seeds = tf.cast(x["_seed"], tf.int32) if "_seed" in x else seeds.fresh()

    processed = {}
    for path, images in found.items():
        augmentation.require_fixed_size(sizes[path], steps[path] if train else [])
        salt = augmentation.salt_of_image(None if keys_identical else path)
        resize = Resize(sizes[path], fit, method)
        processed[path] = _process(images, trees.join(path), resize, steps[path], frame_seeds, salt)
    return _matching.replaced(x, processed)


def _process(
    images: tf.Tensor, key: str, resize: Resize, steps: Sequence[Step], seed: Any, salt: str
) -> tf.Tensor:
    native = NativeForm.of(steps, seed is not None, resize.size, resize.fit, resize.method, salt)
    native = native if has_native_op() else None

    def process_one(image: tf.Tensor, seed: tf.Tensor | None = None) -> tf.Tensor:
        if native and native.steps and image.dtype == tf.uint8:
            return natively(native, image, seed)
        key_seed = None if seed is None else seeds.salted(seed, salt)
        return crop_resize_augment(image, resize, steps, key_seed)

    is_encoded = images.dtype == tf.string
    axes = images.shape.rank - (0 if is_encoded else 3)
    extras = () if seed is None else (seeds.spread(seed, images, axes),)
    if native and native.steps and images.dtype == tf.uint8:
        return natively(native, images, *extras)
    if not is_encoded:
        return map_leading_axes(process_one, axes, images, *extras)
    known = decode.find_encoding(images, key)
    encoding = rgb_unless_known(known)

    def decoded() -> tf.Tensor:
        return decode.decode_each(images, key, encoding, known, resize.size, process_one, extras)

    if not (native and resize.size and (encoding.dtype, encoding.channels) == ("uint8", 3)):
        return decoded()
    shape, from_raw = (
        resized_shape(images.shape.concatenate([None, None, 3]), resize.size),
        natively(native, images, *extras),
    )
    result = tf.cond(tf.size(from_raw, tf.int64) > 0, lambda: from_raw, decoded)
    result.set_shape(shape)
    return result


@without_autograph
def _find_images(x: Mapping[str, Any], match: selection.Match) -> dict[Path, tf.Tensor]:
    ranks = {tf.string: 0, tf.uint8: 3, tf.uint16: 3, tf.float32: 3}
    found = _matching.find(x, selection.by_glob(match), ranks)
    if not found:
        raise ValueError(f"process_images: {_matching.no_match(x, match)}")
    for path, images in found.items():
        key = trees.join(path)
        if images.shape.rank is None:
            raise ValueError(f"Key {key!r} has an unknown rank. Set it with tf.ensure_shape.")
        if images.dtype in (tf.uint16, tf.float32) and images.shape[-1] not in (1, None):
            raise ValueError(
                f"Key {key!r} is {images.dtype.name} {images.shape}, but only depth, with one "
                "channel, may be. Convert it to uint8, or narrow `match` to leave it out."
            )
    return found
