"""Relative actions, as transforms."""

from collections.abc import Mapping
from typing import Any

from dlimp._base import windows
from dlimp._base.autograph import never_converted
from dlimp._numeric.relative import changed, read_rules


@never_converted
def relative(
    x: Mapping[str, Any],
    to: Mapping[str, str],
    *,
    mask: Any = None,
    poses: Any = None,
    pairs: Any = None,
) -> dict[str, Any]:
    """Takes keys relative to the frame's own value of others, and marks them in `_relative`.

    Args:
        x: TensorFlow, NumPy or JAX values with any leading axes. Window the actions first.
        to: `{key: reference key}`. Of a reference that is windowed, offset 0 counts.
        mask: Which dimensions are subtracted. It may stop short, and those after it stay as they
            are. By default all, or with `pairs` those, or with `poses` alone, none.
        poses: `{first dimension: rotation form}`, for a position of three and then a rotation. They
            are given in the frame of the reference's pose.
        pairs: `{dimension of the key: dimension of the reference}`, where the two are laid out
            differently. A pose is paired by its first dimension.

    `mask`, `poses` and `pairs` may also be given by key, as in `{key: mask}`.
    """
    return changed(x, {read_rules(to, mask, poses, pairs): None}, windows.offsets_in(x))


@never_converted
def absolute(
    x: Mapping[str, Any],
    to: Mapping[str, str],
    *,
    mask: Any = None,
    poses: Any = None,
    pairs: Any = None,
) -> dict[str, Any]:
    """The inverse of `relative` with the same arguments. It normalises predicted rotations."""
    return changed(x, {read_rules(to, mask, poses, pairs): None}, windows.offsets_in(x), undo=True)
