"""What `process_images(train=False)` gives, with NumPy and Pillow."""

import contextlib
import io
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image

from dlimp._base import selection
from dlimp._base.limits import require_pixels
from dlimp._base.notices import warn_once
from dlimp._base.schema import Encoding
from dlimp._media import resizing
from dlimp._media.headers import JPEG
from dlimp._numeric import arrays, boxes

_CROP = "random_resized_crop"


def check(settings: Mapping[str, Any]) -> None:
    """A robot never runs `process_images`, which would refuse these."""
    sizes, configs = _by_glob(settings)
    for size in sizes.values():
        is_pair = isinstance(size, list) and len(size) == 2
        if size is not None and not (is_pair and all(type(s) is int and s > 0 for s in size)):
            raise ValueError(f"A recipe's size is (height, width), in whole numbers. Got {size!r}.")
    for config in filter(None, configs.values()):
        order = config.get("augment_order") if isinstance(config, Mapping) else None
        if not isinstance(order, list):
            raise ValueError(
                f"augment needs augment_order, a list of its ops. Got {settings['augment']!r}."
            )
        if _CROP in order and len(config.get(_CROP) or ()) != 2:
            raise ValueError(f"{_CROP} is in augment_order, so give it a scale and a ratio.")


def _by_glob(settings: Mapping[str, Any]) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    size, augment = settings.get("size"), settings.get("augment") or {}
    sizes = size if isinstance(size, Mapping) else {"*": size}
    return sizes, {"*": augment} if "augment_order" in augment else augment


def is_matched(key: str, settings: Mapping[str, Any]) -> bool:
    return bool(selection.by_glob(settings.get("match", "*image*"))(key, None))


def among(values: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The size and the augmentation of each image. `settings` are those of `process_images`."""
    match = selection.by_glob(settings.get("match", "*image*"))
    return {
        key: _settings_of(key, settings)
        for key, value in values.items()
        if _may_be_images(value) and match(key, value)
    }


def _may_be_images(value: Any) -> bool:
    dtype, rank = arrays.dtype_of(value), len(value.shape or ())
    return dtype.kind == "O" or (
        dtype.name in ("uint8", "uint16", "float32", "float64") and rank > 2
    )


def _settings_of(key: str, settings: Mapping[str, Any]) -> tuple[Any, Any]:
    size, config = (
        next((one for glob, one in given.items() if selection.fitting(glob, [(key,)])), None)
        for given in _by_glob(settings)
    )
    return size and tuple(size), config or {}


def unmatched(keys: Iterable[str], settings: Mapping[str, Any]) -> list[str]:
    """The globs in `size` and `augment` that are for none of these cameras."""
    paths = [(key,) for key in keys]
    globs = dict.fromkeys(glob for given in _by_glob(settings) for glob in given)
    return [glob for glob in globs if not selection.fitting(glob, paths)]


def has_dotted_globs(settings: Mapping[str, Any]) -> bool:
    """Whether it names cameras with dots, so that the frames' own keys must have had them."""
    globs = [settings.get("match"), *(glob for given in _by_glob(settings) for glob in given)]
    return any("." in str(glob) for glob in globs if not callable(glob))


def view(stored: Encoding, key: str, settings: Mapping[str, Any] | None) -> tuple[Any, ...]:
    """What decides which part of a camera's picture lies where for the model."""
    size = settings and is_matched(key, settings) and _settings_of(key, settings)[0]
    if not (stored.fit and stored.height and stored.width):
        return (stored.turn,)
    if size and settings and stored.fit == settings.get("fit", "stretch"):
        is_alike = stored.fit == "stretch" or stored.height * size[1] == stored.width * size[0]
        if is_alike:
            # The recipe's own step would do the same.
            return (stored.turn,)
    return stored.turn, stored.fit, Fraction(stored.height, stored.width)


def processed(
    values: Mapping[str, np.ndarray],
    settings: Mapping[str, Any] | None,
    stored: Mapping[str, Encoding],
) -> dict[str, np.ndarray]:
    """A camera that the recipe leaves alone is still prepared as it was for training."""
    chosen: dict[str, Any] = {
        key: (None, {}) for key in values if key in stored and stored[key].preparation()
    }
    return {
        key: _stack(values[key], key, stored.get(key, Encoding()), size, config, settings or {})
        for key, (size, config) in (
            chosen | (among(values, settings) if settings is not None else {})
        ).items()
    }


def _stack(
    value: np.ndarray, key: str, stored: Encoding, size: Any, config: Any, settings: Any
) -> np.ndarray:
    leading = value.shape if value.dtype == object else value.shape[:-3]
    images = {}
    for place in np.ndindex(leading):
        if len(image := value[place]):
            pixels = _decoded(image, key, stored) if value.dtype == object else image
            images[place] = _one(_as_stored(pixels, key, stored, settings), size, config, settings)
    sides = size or (stored.height or 0, stored.width or 0)
    first = next(iter(images.values()), np.zeros((*sides, stored.channels or 3), stored.dtype))
    result = np.zeros((*leading, *first.shape), first.dtype)
    for place, image in images.items():
        result[place] = image
    return result


def _decoded(string: Any, key: str, stored: Encoding) -> np.ndarray:
    try:
        image = Image.open(io.BytesIO(string))
        require_pixels(image.height, image.width)
        if image.mode.startswith("I"):
            return np.asarray(image, np.uint16)[..., None]
        if stored.dtype == "float32":
            return np.asarray(image).view("<f4")
        if string.startswith(JPEG) and stored.channels in (3, None):
            # It has TensorFlow's quick transform, from which Pillow's is a few levels off.
            with contextlib.suppress(ImportError):
                import simplejpeg

                return simplejpeg.decode_jpeg(string, fastdct=True, strict=False)
        mode = ("L", "LA", "RGB", "RGBA")[(stored.channels or 3) - 1]
        return np.atleast_3d(np.asarray(image.convert(mode)))
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"Key {key!r} holds no image: {error}. Give uint8 [H, W, 3].") from None


def _as_stored(pixels: np.ndarray, key: str, stored: Encoding, settings: Any) -> np.ndarray:
    """Training may have seen it only after it was prepared."""
    is_depth = pixels.dtype in ("uint16", "float32") and pixels.shape[2] == 1
    is_like = not stored.channels or (pixels.dtype, pixels.shape[2]) == (
        stored.dtype,
        stored.channels,
    )
    if not (is_like and (is_depth or (pixels.dtype == "uint8" and pixels.shape[2] <= 4))):
        raise ValueError(
            f"Key {key!r} is {pixels.dtype} {list(pixels.shape)}. Give it as in training: "
            f"{stored.dtype} [H, W, {stored.channels or 3}], with colours as RGB."
        )
    pixels = np.ascontiguousarray(stored.turn(pixels))
    (height, width), size = pixels.shape[:2], (stored.height or 0, stored.width or 0)
    if stored.fit and all(size) and size != (height, width):
        pixels = resizing.for_storage(pixels, key, size, stored.fit)
    elif abs(height * size[1] - width * size[0]) > 0.02 * height * size[1]:
        warn_once(
            f"Key {key!r} is {height}x{width}, but its training images were {size[0]}x{size[1]}. "
            f"Unless they got that shape by fit={settings.get('fit', 'stretch')!r}, give it to "
            "the camera's images in the way that they did."
        )
    return _through_jpeg(pixels, stored.jpeg_quality) if stored.jpeg_quality else pixels


def _through_jpeg(pixels: np.ndarray, quality: int) -> np.ndarray:
    """With the loss that the prepared images had."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality, subsampling="4:4:4")
    image: Any = Image.open(file)
    # At full scale, and with the quick transform that TensorFlow decodes with.
    image.decoderconfig = (1, True)
    return np.asarray(image)


def _one(pixels: np.ndarray, size: Any, config: Any, settings: Any) -> np.ndarray:
    size = size or pixels.shape[:2]
    box = boxes.fitted(pixels.shape[:2], size, settings.get("fit", "stretch")).astype(np.float32)
    if _CROP in config.get("augment_order", ()):
        crop = config[_CROP]
        scale, ratio = (crop["scale"], crop["ratio"]) if isinstance(crop, Mapping) else crop
        box = boxes.within(box, boxes.crop_at(np.full((1, 4), 0.5, np.float32), scale, ratio))[0]
    method = settings.get("method", "lanczos3") if pixels.dtype == "uint8" else "bilinear"
    return resizing.resampled(pixels, size, tuple(box.tolist()), method)
