"""Runs a `Plan` with the compiled op."""

import tensorflow as tf

from dlimp import _native
from dlimp._images.plan import WHOLE_IMAGE, Plan


def render(images: tf.Tensor, plan: Plan, dtype: tf.DType) -> tf.Tensor:
    return _native.op("dlimp_render")(
        images,
        size=tf.constant([], tf.int32) if plan.size is None else list(plan.size),
        sampler=int(plan.sampler),
        boxes=WHOLE_IMAGE if plan.boxes is None else plan.boxes,
        adjustments=tf.constant([int(kind) for kind, _ in plan.adjustments], tf.int32),
        amounts=[amount for _, amount in plan.adjustments],
        out_type=dtype,
    )
