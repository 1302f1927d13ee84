"""Functions from one nested dict to another, for `frame_map` and `traj_map`.

None changes its input, and all run eagerly on NumPy and JAX arrays too. Those of keys, relative
actions, rotations and `non_idle` need no TensorFlow.
"""

import typing as _typing

from dlimp._base.extras import on_first_use as _on_first_use
from dlimp._numeric.idle import non_idle
from dlimp._numeric.rotations import convert_rotation
from dlimp.transforms import common
from dlimp.transforms._keys import compose, map_keys, rename_keys, select_keys
from dlimp.transforms._relative import absolute, relative
from dlimp.transforms.common import flatten_dict, selective_tree_map, unflatten_dict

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

if _typing.TYPE_CHECKING:
    from dlimp.augmentations import augment_image
    from dlimp.transforms import frame_transforms, goal_relabeling, traj_transforms
    from dlimp.transforms._attach import attach
    from dlimp.transforms._pad import pad, unpad
    from dlimp.transforms._process_images import process_images
    from dlimp.transforms._window import window
    from dlimp.transforms.frame_transforms import (
        augment,
        decode_images,
        resize_depth_images,
        resize_images,
    )
    from dlimp.transforms.traj_transforms import add_next_obs
    from dlimp.utils import resize_depth_image, resize_image
else:
    __getattr__, __dir__ = _on_first_use(
        globals(),
        {
            "..augmentations": "augment_image",
            "..utils": "resize_depth_image resize_image",
            "._attach": "attach",
            "._pad": "pad unpad",
            "._process_images": "process_images",
            "._window": "window",
            ".frame_transforms": "augment decode_images resize_depth_images resize_images",
            ".traj_transforms": "add_next_obs",
        },
    )
