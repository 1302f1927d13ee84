"""Functions from one nested dict to another, for `frame_map` and `traj_map`.

None changes its input, and all run eagerly on NumPy and JAX arrays too.
"""

from dlimp._numeric.idle import non_idle
from dlimp._numeric.rotations import convert_rotation
from dlimp.augmentations import augment_image
from dlimp.transforms import common, frame_transforms, goal_relabeling, traj_transforms
from dlimp.transforms._attach import attach
from dlimp.transforms._keys import compose, map_keys, rename_keys, select_keys
from dlimp.transforms._pad import pad, unpad
from dlimp.transforms._process_images import process_images
from dlimp.transforms._relative import absolute, relative
from dlimp.transforms._window import window
from dlimp.transforms.common import flatten_dict, selective_tree_map, unflatten_dict
from dlimp.transforms.frame_transforms import (
    augment,
    decode_images,
    resize_depth_images,
    resize_images,
)
from dlimp.transforms.traj_transforms import add_next_obs
from dlimp.utils import resize_depth_image, resize_image

__all__ = [
    "absolute",
    "add_next_obs",
    "attach",
    "augment",
    "augment_image",
    "common",
    "compose",
    "convert_rotation",
    "decode_images",
    "flatten_dict",
    "frame_transforms",
    "goal_relabeling",
    "map_keys",
    "non_idle",
    "pad",
    "process_images",
    "relative",
    "rename_keys",
    "resize_depth_image",
    "resize_depth_images",
    "resize_image",
    "resize_images",
    "select_keys",
    "selective_tree_map",
    "traj_transforms",
    "unflatten_dict",
    "unpad",
    "window",
]
