"""Image augmentation. Add your own op to `AUGMENT_OPS`, and name it in `augment_order`."""

from dlimp._tf.images.augment import augment_image
from dlimp._tf.images.augment_ops import (
    AUGMENT_OPS,
    random_resized_crop,
    random_rot90,
    random_rotation,
)

__all__ = ["AUGMENT_OPS", "augment_image", "random_resized_crop", "random_rot90", "random_rotation"]
