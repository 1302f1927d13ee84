"""Runs augmentation steps, fusing each run of built-in ones into a single pass."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp import _native
from dlimp._media.augmentation import (
    SAMPLERS,
    Crop,
    Jitter,
    NativeForm,
    Sampler,
    Step,
    in_order,
    read_steps,
)
from dlimp._numeric import boxes
from dlimp._tf import seeds
from dlimp._tf.graph import checked, without_autograph
from dlimp._tf.images.augment_ops import AUGMENT_OPS, drawn_boxes, random_rotation
from dlimp._tf.images.render import as_images, render, resized_shape
from dlimp._tf.images.resize import resample, resize_image
from dlimp._tf.images.tf_fallback import Plan


@dataclasses.dataclass(frozen=True)
class Resize:
    size: Any
    fit: str
    method: str


def augment_image(image: Any, seed: Any = None, **augment_kwargs: Any) -> tf.Tensor:
    """Runs some ops in float32 on [0, 1], clipping after each.

    Args:
        image: `[..., H, W, C]`. The result has its dtype.
        seed: A pair of integers. The same pair gives the same augmentation.
        **augment_kwargs: Under the name of each op from `AUGMENT_OPS`, a list or a mapping of its
            arguments. `augment_order` lists the ops to run, by default in the order given.
    """
    return augment(image, read_steps(augment_kwargs), seeds.fresh() if seed is None else seed)


def augment(image: Any, steps: Sequence[Step], seed: Any) -> tf.Tensor:
    image, seed = as_images(image), seeds.as_seed(seed)
    is_usual = image.shape.rank == 3 and image.dtype == tf.uint8 and seed.shape == [2]
    if steps and is_usual and NativeForm.can_run(steps) and has_native_op():
        sampler = Sampler.BILINEAR if isinstance(steps[0].draw, Crop) else Sampler.NONE
        return natively(NativeForm(steps, sampler), image, seed)
    return _run(_in_unit_range(image), steps, seeds.scrambled(seed), Plan())


def has_native_op() -> bool:
    return _native.op("dlimp_augment") is not None


@without_autograph
def natively(form: NativeForm, images: tf.Tensor, seed: Any = None) -> tf.Tensor:
    """uint8 pixels or raw strings, whose first axes are those of `seed`. None is central.

    If a string is neither raw nor padding, the result has no values.
    """
    pairs = np.zeros(0, np.int64) if seed is None else tf.cast(seed, tf.int64)
    shape = None if images.dtype == tf.string else resized_shape(images.shape, form.size)
    result = _native.op("dlimp_augment")(images, seeds=pairs, **form.arrays())
    result.set_shape(shape)
    return result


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
    if method in SAMPLERS:
        return _run(image, remaining, seed, Plan(SAMPLERS[method], size, box))
    if box is None:
        return _run(resize_image(image, size, method=method), remaining, seed, Plan())
    return _run(resample(image, size, box, method), remaining, seed, Plan())


def _run(image: tf.Tensor, steps: Sequence[Step], seed: Any, plan: Plan) -> tf.Tensor:
    """`plan` is the work that `image` still awaits."""
    dtype = image.dtype
    for step in steps:
        step_seed = seeds.salted(seed, step.salt)
        if not step.is_fused:
            image = _as_written(step, render(image, plan, tf.float32), step_seed)
            image, plan = tf.clip_by_value(image, 0, 1), Plan()
        else:
            image, plan = _extend(image, plan, step.draw, step_seed)
    return render(image, plan, dtype)


def _as_written(step: Step, image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    return AUGMENT_OPS[step.name](image, *step.args, seed=seed, **step.kwargs)


def _moves(step: Step) -> bool:
    return AUGMENT_OPS[step.name] is random_rotation or not isinstance(step.draw, Jitter | None)


@without_autograph
def _extend(image: tf.Tensor, plan: Plan, draw: Any, seed: tf.Tensor) -> tuple[tf.Tensor, Plan]:
    if isinstance(draw, Jitter):
        adjustments = (*plan.adjustments, (draw.adjustment, draw.amount(seeds.uniform([], seed))))
        return image, dataclasses.replace(plan, adjustments=adjustments)
    # A pass resamples first, so a crop or a flip begins a new one.
    if not plan.is_empty:
        image = render(image, plan, tf.float32)
    return image, Plan(Sampler.BILINEAR, boxes=drawn_boxes(draw, image, seed))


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
    if crop is None or not isinstance(crop.draw, Crop):
        return None
    if seed is None:
        return boxes.crop_at(tf.fill([1, 4], 0.5), crop.draw.scale, crop.draw.ratio)
    return drawn_boxes(crop.draw, image, seeds.salted(seed, crop.salt))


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
        if isinstance(step.draw, Crop):
            depth = resample(depth, None, _box(step, depth, seed))
        elif _moves(step):
            depth = _as_written(step, depth, seeds.salted(seed, step.salt))
    return depth
