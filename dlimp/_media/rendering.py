"""What `process_images` does to one camera, with the native kernels and NumPy."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dlimp._base import selection, trees
from dlimp._base.schema import Encoding, Leaf
from dlimp._base.trees import Path
from dlimp._media import augmentation, kernels, resizing
from dlimp._media.augmentation import Crop, Flip, Jitter, NativeForm, QuarterTurns, Sampler, Step
from dlimp._media.colours import adjusted
from dlimp._media.decoding import rgb_unless_known
from dlimp._numeric import arrays, boxes

_PIXELS = ("uint8", "uint16", "float32", "float64")
_WORD = 2**32 - 1


@dataclass(frozen=True, eq=False)
class Rendering:
    # What the camera's strings decode to, or what its pixels are.
    encoding: Encoding
    size: tuple[int, int] | None = None
    steps: Sequence[Step] = ()
    # If false, the crop is central, and no other step runs.
    trains: bool = False
    fit: str = "stretch"
    method: str = "lanczos3"
    salt: str = ""

    @functools.cached_property
    def native(self) -> kernels.Packed | None:
        form = NativeForm.of(self.steps, self.trains, self.size, self.fit, self.method, self.salt)
        if not form or self.encoding.dtype != "uint8":
            return None
        return kernels.Packed(b"".join(map(bytes, form.arrays().values())), len(form.steps))

    def apply(self, pixels: np.ndarray, seeds: Any = None, out: Any = None) -> np.ndarray:
        """From `[N, H, W, C]` to `out`, or to a new array. In training, each has an int64 seed."""
        shape = (len(pixels), *(self.size or pixels.shape[1:3]), pixels.shape[3])
        out = np.empty(shape, pixels.dtype) if out is None else out
        if out.shape != shape:
            raise ValueError(
                f"it is {shape[1]}x{shape[2]}, and the others are {out.shape[1]}x{out.shape[2]}. "
                "Give them one size, with resize= or with a recipe"
            )
        augmentation.require_fixed_size(shape[1:3], self.steps if self.trains else ())
        is_native = self.native and pixels.dtype == np.uint8
        if not (
            self.native and is_native and kernels.augment_pixels(self.native, seeds, out, pixels)
        ):
            for number, image in enumerate(pixels):
                out[number] = self._step_by_step(image, None if seeds is None else seeds[number])
        return out

    def _step_by_step(self, image: np.ndarray, seed: Any) -> np.ndarray:
        crop, steps = augmentation.in_order(self.steps, self.trains)
        seed = None if seed is None else [w % (2**31 - 1) for w in _bits(seed, self.salt)[:2]]
        size, box = self.size or image.shape[:2], _box(crop, seed)
        if self.fit != "stretch" and self.size:
            fitted = boxes.fitted(image.shape[:2], size, self.fit).astype(np.float32)
            inner = np.array([box], np.float32)
            box = tuple((boxes.within(fitted, inner)[0] if crop else fitted).tolist())
        if image.dtype != np.uint8:
            return _moved_depth(resizing.resampled(image, size, box, "bilinear"), steps, seed)
        work = _Pass(image, size)
        if self.method not in augmentation.SAMPLERS:
            work = _Pass(resizing.resampled(image, size, box, self.method), size)
        elif crop or self.size:
            work = _Pass(image, size, augmentation.SAMPLERS[self.method], box)
        for step in steps:
            if isinstance(draw := step.draw, Jitter):
                added = (draw.adjustment, draw.amount(_quantiles(seed, step)[0]))
                work = replace(work, adjustments=(*work.adjustments, added))
            elif step.is_fused:
                # A pass resamples first, so a crop or a flip begins a new one.
                image = (
                    work.rendered(np.float32) if work.sampler or work.adjustments else work.image
                )
                work = _Pass(image, size, Sampler.BILINEAR, _box(step, seed))
            else:
                work = _Pass(_turned(work.rendered(np.float32), step, seed).clip(0, 1), size)
        return work.rendered(np.uint8)


def cameras_among(leaves: Mapping[Path, Any], settings: Mapping[str, Any]) -> dict[Path, Any]:
    """The size and augmentation of each array or `Leaf` that `process_images(**settings)` takes."""
    match = selection.by_glob(settings.get("match", "*image*"))

    def may_be_images(leaf: Any) -> bool:
        dtype, rank = arrays.dtype_of(leaf), len(leaf.shape or ())
        return dtype.kind == "O" or (dtype.name in _PIXELS and rank > 2)

    paths = [p for p, leaf in leaves.items() if may_be_images(leaf) and match(trees.join(p), leaf)]
    return augmentation.by_camera(paths, settings.get("size"), settings.get("augment"))


def renderings(
    leaves: Mapping[Path, Any], known: Mapping[str, Any], settings: Mapping[str, Any]
) -> dict[Path, Rendering]:
    """For those of `cameras_among`. `known` has the `Encoding`s of strings, by key."""
    found, trains = {}, settings.get("train", True)
    for path, (size, config) in cameras_among(leaves, settings).items():
        key, leaf = trees.join(path), Leaf.of(leaves[path])
        encoding = rgb_unless_known(known.get(key))
        if leaf.dtype != object:
            encoding = Encoding(leaf.dtype.name, *leaf.shape[-3:])
        if config and not trains:
            # A robot need not know the other ops.
            has_crop = augmentation.CROP in augmentation.order_of(config)
            config = {augmentation.CROP: config[augmentation.CROP]} if has_crop else {}
        steps = augmentation.read_steps(config or {})
        augmentation.require_built_in(steps, "NumPy")
        how = {name: settings[name] for name in ("fit", "method") if name in settings}
        salt = augmentation.salt_of_image(None if settings.get("keys_identical") else path)
        size, is_random = size and tuple(size), bool(trains and steps)
        found[path] = Rendering(encoding, size, steps, is_random, **how, salt=salt)
    return found


@dataclass(frozen=True)
class _Pass:
    """The work that an image awaits: it is resampled once, and then its colours are adjusted."""

    image: np.ndarray
    size: tuple[int, int]
    sampler: Sampler = Sampler.NONE
    box: tuple[float, ...] = boxes.WHOLE_IMAGE
    adjustments: tuple[Any, ...] = ()

    def rendered(self, dtype: type) -> np.ndarray:
        image, box = self.image, self.box
        if image.dtype == dtype and not (self.sampler or self.adjustments):
            return image
        out: np.ndarray = np.empty((*self.size, image.shape[2]), dtype)
        if kernels.render(image, out, self.sampler, box, self.adjustments):
            return out
        image = image * np.float32(1 / 255 if image.dtype == np.uint8 else 1)
        if self.sampler == Sampler.BILINEAR:
            for side, start, end in zip(self.size, box[:2], box[2:], strict=True):
                above, share = np.divmod(np.linspace(start, end, side) * (side - 1), 1)
                rows = np.minimum([above, above + 1], side - 1).astype(int)
                image = resizing.blended(image, rows, np.array([1 - share, share], np.float32))
        elif self.sampler:
            method = "lanczos3" if self.sampler == Sampler.LANCZOS3 else "bilinear"
            image = resizing.resampled(image, self.size, box, method)
        for adjustment in self.adjustments:
            image = adjusted(np, image.clip(0, 1), *adjustment)
        return resizing.as_dtype(image.clip(0, 1) * (255 if dtype is np.uint8 else 1), out.dtype)


def _moved_depth(depth: np.ndarray, steps: Sequence[Step], seed: Any) -> np.ndarray:
    for step in steps:
        if isinstance(step.draw, Crop):
            depth = resizing.resampled(depth, depth.shape[:2], _box(step, seed), "bilinear")
        elif isinstance(step.draw, Flip):
            depth = (
                depth if _box(step, seed) == boxes.WHOLE_IMAGE else np.flip(depth, step.draw.axis)
            )
        elif not step.is_fused:
            depth = resizing.as_dtype(_turned(depth.astype(np.float32), step, seed), depth.dtype)
    return depth


def _box(step: Step | None, seed: Any) -> tuple[float, ...]:
    if step and isinstance(step.draw, Crop):
        box = boxes.crop_at(_quantiles(seed, step)[None], step.draw.scale, step.draw.ratio)
        return tuple(box[0].tolist())
    if step and isinstance(step.draw, Flip) and _quantiles(seed, step)[0] < 0.5:
        return boxes.FLIPPED[step.draw.axis]
    return boxes.WHOLE_IMAGE


def _turned(image: np.ndarray, step: Any, seed: Any) -> np.ndarray:
    """By quarter turns, or bilinearly and with black corners, rounded as TensorFlow rounds."""
    if isinstance(step.draw, QuarterTurns):
        return np.rot90(image, _bits(seed, step.salt)[0] % 4)
    f, (height, width, channels) = np.float32, image.shape
    angle = (_quantiles(seed, step)[:1] * 2 - 1) * f(step.draw.max_degrees) * f(math.pi / 180)
    cos, sin, y, x = arrays.NUMPY.cos(angle), arrays.NUMPY.sin(angle), height - 1, width - 1
    y, x, rows, columns = f(y / 2), f(x / 2), np.arange(height, dtype=f), np.arange(width, dtype=f)
    xs = cos * columns - sin * rows[:, None] + (x - cos * x + sin * y)
    ys = sin * columns + cos * rows[:, None] + (y - sin * x - cos * y)
    left, top = np.floor(xs), np.floor(ys)
    padded = np.pad(image, [(2, 2), (2, 2), (0, 0)]).reshape(-1, channels)
    at = (top.clip(-2, height).astype(int) + 2) * (width + 4) + left.clip(-2, width).astype(int) + 2
    before, after = (left + 1 - xs)[..., None], (xs - left)[..., None]
    upper, lower = (
        before * padded.take(row, 0) + after * padded.take(row + 1, 0)
        for row in (at, at + width + 4)
    )
    return (top + 1 - ys)[..., None] * upper + (ys - top)[..., None] * lower


def _quantiles(seed: Any, step: Step) -> np.ndarray:
    """Four uniform numbers, or without a seed the middle ones."""
    bits = [2**22] * 4 if seed is None else _bits(seed, step.salt)
    return np.array([word % 2**23 / 2**23 for word in bits], np.float32)


def _bits(seed: Any, salt: str) -> list[int]:
    """The first four words of TensorFlow's stateless generator, as in csrc/draws.c."""

    def philox(a: int, b: int, c: int, d: int, key: int, other_key: int) -> list[int]:
        for _ in range(10):
            first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
            a, c = second >> 32 ^ b ^ key & _WORD, first >> 32 ^ d ^ other_key & _WORD
            b, d = second & _WORD, first & _WORD
            key, other_key = key + 0x9E3779B9, other_key + 0xBB67AE85
        return [a, b, c, d]

    x, y = (int(half) ^ word for half, word in zip(seed, augmentation.words_of(salt), strict=True))
    mixed = philox(x & _WORD, x >> 32 & _WORD, y & _WORD, y >> 32 & _WORD, 0x3EC8F720, 0x02461E29)
    return philox(0, 0, *mixed[2:], *mixed[:2])
