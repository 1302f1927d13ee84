"""A recipe's images as NumPy values: on a robot, and where TensorFlow is not in use."""

import functools
import io
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image

from dlimp._base import selection
from dlimp._base.notices import warn_once
from dlimp._base.schema import Encoding
from dlimp._media import augmentation, decoding, resizing
from dlimp._media.augmentation import CROP, ORDER
from dlimp._media.rendering import Rendering, cameras_among, renderings


def explicit(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With sizes as pairs and with each order of ops, since JSON need not keep that of a dict."""

    def size_of(size: Any) -> Any:
        is_pair = isinstance(size := augmentation.as_pair(size), list) and len(size) == 2
        if size is not None and not (is_pair and all(type(s) is int and s > 0 for s in size)):
            raise ValueError(f"size is a side or (height, width), in whole numbers. Got {size!r}.")
        return size

    def config_of(config: Any) -> Any:
        if config and not isinstance(config, Mapping):
            raise ValueError(
                f"augment takes the arguments of ops by name. Got {settings['augment']!r}."
            )
        if (
            CROP in (order := augmentation.order_of(config or {}))
            and len(config.get(CROP) or ()) != 2
        ):
            raise ValueError(f"{CROP} needs a scale and a ratio.")
        return config and {**config, ORDER: order}

    result = dict(settings)
    for (name, given), read in zip(_by_glob(settings).items(), (size_of, config_of), strict=True):
        if name in settings:
            own = {glob: read(one) for glob, one in given.items()}
            result[name] = own if given is settings[name] else own["*"]
    return result


def _by_glob(settings: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    return augmentation.by_glob(settings.get("size"), settings.get("augment"))


def is_matched(key: str, settings: Mapping[str, Any]) -> bool:
    return bool(selection.by_glob(settings.get("match", "*image*"))(key, None))


def among(values: Mapping[str, Any], settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """By key, the size and the augmentation of each image."""
    leaves = {(key,): value for key, value in values.items()}
    return {} if settings is None else {p[0]: v for p, v in cameras_among(leaves, settings).items()}


def unmatched(keys: Iterable[str], settings: Mapping[str, Any]) -> list[str]:
    """The globs in `size` and `augment` that are for none of these cameras."""
    paths = [(key,) for key in keys]
    globs = dict.fromkeys(glob for given in _by_glob(settings).values() for glob in given)
    return [glob for glob in globs if not selection.fitting(glob, paths)]


def has_dotted_globs(settings: Mapping[str, Any]) -> bool:
    """Whether it names cameras with dots, so that the frames' own keys must have had them."""
    globs = [
        settings.get("match"),
        *(glob for given in _by_glob(settings).values() for glob in given),
    ]
    return any("." in str(glob) for glob in globs if not callable(glob))


def view(stored: Encoding, key: str, settings: Mapping[str, Any] | None) -> tuple[Any, ...]:
    """What decides which part of a camera's picture lies where for the model."""
    size = among({key: np.array(b"", object)}, settings).get(key, [None])[0]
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
    leaves, how = {(key,): value for key, value in values.items()}, settings or {}
    chosen = {} if settings is None else renderings(leaves, stored, {**how, "train": False})
    results = {}
    for key, value in values.items():
        own = stored.get(key, Encoding())
        if (key,) in chosen or own.preparation():
            rendering = chosen.get((key,)) or Rendering(decoding.rgb_unless_known(own))
            prepare = functools.partial(_as_stored, key=key, stored=own, settings=how)
            results[key] = stacked(value, key, rendering, None, prepare)
    return results


def stacked(
    value: Any, key: str, rendering: Rendering, seeds: Any, prepare: Callable[..., Any]
) -> np.ndarray:
    """Strings or pixels with any leading axes, the first of which are those of `seeds`."""
    leading, encoding = (
        value.shape if value.dtype == object else value.shape[:-3],
        rendering.encoding,
    )
    images = {}
    for place in np.ndindex(leading):
        if len(image := value[place]):
            try:
                pixels = decoding.decoded(image, key, encoding) if value.dtype == object else image
            except (*decoding.FAULTS, TypeError) as error:
                raise ValueError(
                    f"Key {key!r} holds no image: {error}. Give uint8 [H, W, 3]."
                ) from None
            seed = (
                np.int64(seeds[place[: seeds.ndim - 1]]).reshape(-1, 2)[-1:]
                if rendering.trains
                else None
            )
            images[place] = rendering.apply(prepare(pixels)[None], seed)[0]
    sides = rendering.size or (encoding.height or 0, encoding.width or 0)
    first = next(iter(images.values()), np.zeros((*sides, encoding.channels or 3), encoding.dtype))
    result = np.zeros((*leading, *first.shape), first.dtype)
    for place, image in images.items():
        result[place] = image
    return result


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
        pixels = resizing.for_storage(pixels, key, size, stored.fit, stored.method or "lanczos3")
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
    return decoding.stored_pixels(file.getvalue())
