"""Runs augmentation steps, fusing each run of built-in ones into a single pass."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from dlimp._numeric import boxes
from dlimp._tf import seeds
from dlimp._tf.graph import checked, without_autograph
from dlimp._tf.images import draws
from dlimp._tf.images.augment_ops import Step, random_rot90, random_rotation, read_steps
from dlimp._tf.images.native_augment import NativeAugment, is_available
from dlimp._tf.images.plan import Plan, Sampler
from dlimp._tf.images.render import as_images, render
from dlimp._tf.images.resize import resample, resize_image

_SAMPLERS = {"lanczos3": Sampler.LANCZOS3, "bilinear": Sampler.TRIANGLE}


@dataclasses.dataclass(frozen=True)
class Resize:
    size: Any
    fit: str
    method: str


def augment_image(image: Any, seed: Any = None, **augment_kwargs: Any) -> tf.Tensor:
    """Runs the ops named in `augment_order`, in float32 on [0, 1], clipping after each.

    Args:
        image: `[..., H, W, C]`. The result has its dtype.
        seed: A pair of integers. The same pair gives the same augmentation.
        **augment_kwargs: `augment_order`, a list of names from `AUGMENT_OPS`, and for each op that
            takes arguments, a list or a mapping of them under its name.
    """
    return augment(image, read_steps(augment_kwargs), seeds.fresh() if seed is None else seed)


def augment(image: Any, steps: Sequence[Step], seed: Any) -> tf.Tensor:
    image, seed = as_images(image), seeds.as_seed(seed)
    is_usual = image.shape.rank == 3 and image.dtype == tf.uint8 and seed.shape == [2]
    if steps and is_usual and NativeAugment.can_run(steps) and is_available():
        sampler = Sampler.BILINEAR if isinstance(steps[0].draw, draws.Crop) else Sampler.NONE
        return NativeAugment(steps, sampler).on_pixels(image, seed)
    return _run(_in_unit_range(image), steps, seeds.scrambled(seed), Plan())


@without_autograph
def in_order(steps: Sequence[Step], train: bool) -> tuple[Step | None, list[Step]]:
    """The crop that goes into the resize, and the steps after that.

    In training, an op that runs as written keeps its place before a crop.
    """
    leading = itertools.takewhile(lambda step: step.draw or not train, steps)
    crop = next((step for step in leading if isinstance(step.draw, draws.Crop)), None)
    return crop, [step for step in steps if train and step is not crop]


@without_autograph
def native_form(
    resize: Resize, steps: Sequence[Step], train: bool, salt: str
) -> NativeAugment | None:
    """What `crop_resize_augment` does to uint8 with a seed so salted, if one op can do that."""
    crop, remaining = in_order(steps, train)
    steps = [crop, *remaining] if crop else remaining
    is_known = resize.method in _SAMPLERS and not any(map(tf.is_tensor, resize.size or ()))
    if not (is_known and NativeAugment.can_run(steps)):
        return None
    sampler = _SAMPLERS[resize.method] if crop or resize.size else Sampler.NONE
    return NativeAugment(
        steps, sampler, resize.size, resize.fit if resize.size else "stretch", salt
    )


def crop_resize_augment(
    image: tf.Tensor, resize: Resize, steps: Sequence[Step], seed: tf.Tensor | None
) -> tf.Tensor:
    """One image, fitted, cropped and resized in one resampling. With no seed, the crop is central.

    Anything but uint8 is depth: it is moved as a colour image would be, and keeps its values.
    """
    crop, remaining = in_order(steps, train=seed is not None)
    seed = None if seed is None else seeds.scrambled(seed)
    box, size, method = _fitted(_box(crop, image, seed), image, resize), resize.size, resize.method
    if image.dtype != tf.uint8:
        depth = resample(image, size, box, "nearest" if method == "nearest" else "bilinear")
        return _move_depth(depth, remaining, seed)
    if size is None and box is None:
        return _run(image, remaining, seed, Plan())
    if method in _SAMPLERS:
        return _run(image, remaining, seed, Plan(_SAMPLERS[method], size, box))
    if box is None:
        return _run(resize_image(image, size, method=method), remaining, seed, Plan())
    return _run(resample(image, size, box, method), remaining, seed, Plan())


def _run(image: tf.Tensor, steps: Sequence[Step], seed: Any, plan: Plan) -> tf.Tensor:
    """`plan` is the work that `image` still awaits."""
    dtype = image.dtype
    for step in steps:
        step_seed = seeds.salted(seed, step.salt)
        if step.draw is None:
            image = step.run(render(image, plan, tf.float32), step_seed)
            image, plan = tf.clip_by_value(image, 0, 1), Plan()
        else:
            image, plan = _extend(image, plan, step.draw, step_seed)
    return render(image, plan, dtype)


@without_autograph
def _extend(image: tf.Tensor, plan: Plan, draw: Any, seed: tf.Tensor) -> tuple[tf.Tensor, Plan]:
    if isinstance(draw, draws.Jitter):
        adjustments = (*plan.adjustments, (draw.adjustment, draw.amount(seed)))
        return image, dataclasses.replace(plan, adjustments=adjustments)
    # A pass resamples first, so a crop or a flip begins a new one.
    if not plan.is_empty:
        image = render(image, plan, tf.float32)
    return image, Plan(Sampler.BILINEAR, boxes=draw.boxes(image, seed))


@without_autograph
def _in_unit_range(image: tf.Tensor) -> tf.Tensor:
    if not image.dtype.is_floating:
        return image
    # Wider than [0, 1], to let the overshoot of a float resize through.
    return checked(
        image,
        ~tf.reduce_any((image > 2) | (image < -0.75)),
        "A float image must be on [0, 1], but this one is far outside. Divide by 255, or pass "
        "uint8, and normalise only after augmenting.",
    )


@without_autograph
def _box(crop: Step | None, image: tf.Tensor, seed: tf.Tensor | None) -> tf.Tensor | None:
    if crop is None or not isinstance(crop.draw, draws.Crop):
        return None
    if seed is None:
        return crop.draw.central_box()
    return crop.draw.boxes(image, seeds.salted(seed, crop.salt))


@without_autograph
def _fitted(crop: tf.Tensor | None, image: tf.Tensor, resize: Resize) -> tf.Tensor | None:
    """A crop is drawn on the fitted image, bars and all, as it is on one that was prepared."""
    if resize.fit == "stretch" or resize.size is None:
        return crop
    is_known = image.shape[-3:-1].is_fully_defined()
    source = image.shape[-3:-1].as_list() if is_known else tf.shape(image)[-3:-1]
    size = tf.stack(resize.size) if any(map(tf.is_tensor, resize.size)) else resize.size
    fitted = tf.cast(boxes.fitted(source, size, resize.fit), tf.float32)
    return fitted[None] if crop is None else boxes.within(fitted, crop)


@without_autograph
def _move_depth(depth: tf.Tensor, steps: Sequence[Step], seed: Any) -> tf.Tensor:
    for step in steps:
        if isinstance(step.draw, draws.Crop):
            depth = resample(depth, None, _box(step, depth, seed))
        elif isinstance(step.draw, draws.Flip) or step.function in (random_rot90, random_rotation):
            depth = step.run(depth, seeds.salted(seed, step.salt))
    return depth
