"""Rotations in their usual forms. Each is converted through a unit quaternion.

Vectors and quaternions are lists of arrays, one for each component, and quaternions are xyzw.
"""

import math
from collections.abc import Sequence
from typing import Any

from dlimp._base.autograph import never_converted
from dlimp._numeric import arrays

Parts = Sequence[Any]

# How many values each form has. A matrix is row by row.
WIDTHS = {"matrix": 9, "quat_xyzw": 4, "quat_wxyz": 4, "rotvec": 3, "euler_xyz": 3, "rot6d": 6}
# Wide enough for values that were logged with three decimals, or stored as float16.
_TOLERANCE = 1e-2
# Within this many radians of gimbal lock, float32 input no longer tells roll from yaw.
_LOCKED = 5e-7
# Keeps a length off zero, where dividing by it and its gradient would give NaN.
_TINY = 1e-30


@never_converted
def convert_rotation(r: Any, source: str, target: str) -> Any:
    """Converts rotations with any leading axes, as TensorFlow, NumPy or JAX values.

    The forms are `matrix` (`[..., 3, 3]`), `quat_xyzw`, `quat_wxyz`, `rotvec`, `euler_xyz` (about
    fixed axes, in radians) and `rot6d` (the matrix's first two rows). A quaternion keeps its sign,
    and one that is computed has w >= 0.
    """
    xp = arrays.library_of(r)
    r, width = xp.asarray(r), width_of(source)
    width_of(target)
    shape, dtype = arrays.shape_of(r, "r"), arrays.float_dtype(r, "r")
    expected = (3, 3) if source == "matrix" else (width,)
    if shape[-len(expected) :] != expected:
        raise ValueError(f"A rotation as {source} needs a shape ending in {expected}. Got {shape}.")
    r = xp.astype(r, arrays.working_dtype(xp, dtype))
    rows = [r[..., row, :] for row in range(3)] if source == "matrix" else [r]
    parts = [part for row in rows for part in xp.unstack(row)]
    quaternion = to_quaternion(xp, parts, source)
    converted = from_quaternion(
        xp, quaternion if source.startswith("quat") else shortest(xp, quaternion), target
    )
    if target == "matrix":
        result = xp.stack([xp.stack(converted[at : at + 3], -1) for at in (0, 3, 6)], -2)
    else:
        result = xp.stack(converted, -1)
    if (fits := is_rotation(xp, parts, quaternion, source)) is not None:
        result = xp.checked(result, fits, f"convert_rotation was given {misfit(source)}")
    return xp.astype(result, dtype)


def width_of(form: Any) -> int:
    if not isinstance(form, str) or form not in WIDTHS:
        raise ValueError(f"A rotation's form must be one of {list(WIDTHS)}. Got {form!r}.")
    return WIDTHS[form]


def is_rotation(xp: Any, parts: Parts, quaternion: Parts, form: str) -> Any:
    """Whether each really is one, or None for a form in which any values are."""
    if form == "matrix":
        errors = [a - b for a, b in zip(parts, _matrix(quaternion), strict=True)]
        return _length(xp, errors) < 3 * _TOLERANCE
    return abs(_length(xp, parts) - 1) < _TOLERANCE if form.startswith("quat") else None


def misfit(form: str) -> str:
    if form == "matrix":
        return "a matrix that is no rotation. Check its place, or take its first rows as rot6d."
    return (
        "a quaternion whose length is not 1. Check its place and form, and take it before "
        "normalising. If it has only drifted, divide it by its length."
    )


def to_quaternion(xp: Any, parts: Parts, form: str) -> Parts:
    if form.startswith("quat"):
        return _unit(xp, parts if form == "quat_xyzw" else [*parts[1:], parts[0]])
    if form == "rotvec":
        angle = _length(xp, parts)
        scale = xp.sin(angle / 2) / angle
        return [*(part * scale for part in parts), xp.cos(angle / 2)]
    if form == "euler_xyz":
        (sx, cx), (sy, cy), (sz, cz) = ((xp.sin(a / 2), xp.cos(a / 2)) for a in parts)
        return [
            sx * cy * cz - cx * sy * sz,
            cx * sy * cz + sx * cy * sz,
            cx * cy * sz - sx * sy * cz,
            cx * cy * cz + sx * sy * sz,
        ]
    if form == "rot6d":
        first = _unit(xp, parts[:3])
        along = _dot(first, parts[3:])
        second = _unit(xp, [b - along * a for a, b in zip(first, parts[3:], strict=True)])
        parts = [*first, *second, *_cross(first, second)]
    return _from_matrix(xp, parts)


def from_quaternion(xp: Any, quaternion: Parts, form: str) -> Parts:
    if form.startswith("quat"):
        return quaternion if form == "quat_xyzw" else [quaternion[3], *quaternion[:3]]
    if form == "rotvec":
        *axis, w = shortest(xp, quaternion)
        sine = _length(xp, axis)
        scale = 2 * xp.arctan2(sine, w) / sine
        return [part * scale for part in axis]
    return _euler(xp, quaternion) if form == "euler_xyz" else _matrix(quaternion)[: WIDTHS[form]]


def shortest(xp: Any, quaternion: Parts) -> Parts:
    """Of the two quaternions of a rotation, the one that turns by at most 180 degrees."""
    is_long = quaternion[3] < 0
    return [xp.where(is_long, -part, part) for part in quaternion]


def inverse(quaternion: Parts) -> Parts:
    return [*(-part for part in quaternion[:3]), quaternion[3]]


def product(a: Parts, b: Parts) -> Parts:
    crossed = _cross(a, b)
    vector = [a[3] * b[i] + b[3] * a[i] + crossed[i] for i in range(3)]
    return [*vector, a[3] * b[3] - _dot(a[:3], b[:3])]


def rotated(quaternion: Parts, vector: Parts) -> Parts:
    matrix = _matrix(quaternion)
    return [_dot(matrix[at : at + 3], vector) for at in (0, 3, 6)]


def _matrix(quaternion: Parts) -> Parts:
    x, y, z, w = quaternion
    return [
        *(1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)),
        *(2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)),
        *(2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)),
    ]


def _from_matrix(xp: Any, matrix: Parts) -> Parts:
    """Candidate i is the quaternion times 4 times its own part i. The longest is most accurate."""
    xx, xy, xz, yx, yy, yz, zx, zy, zz = matrix
    candidates = [
        [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
        [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
        [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
        [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
    ]
    best, largest = candidates[3], candidates[3][3]
    for number, candidate in enumerate(candidates[:3]):
        is_better = candidate[number] > largest
        best = [xp.where(is_better, new, old) for new, old in zip(candidate, best, strict=True)]
        largest = xp.maximum(largest, candidate[number])
    return _unit(xp, best)


def _euler(xp: Any, quaternion: Parts) -> Parts:
    """From the half sum and half difference of roll and yaw, which stay accurate near the lock."""
    x, y, z, w = quaternion
    tilt = 2 * xp.arctan2(_length(xp, [w + y, z - x]), _length(xp, [w - y, z + x]))
    half_sum, half_difference = xp.arctan2(z + x, w - y), xp.arctan2(z - x, w + y)
    # At the lock only one of the two is defined. As in SciPy, the yaw is then 0.
    half_difference = xp.where(tilt < _LOCKED, -half_sum, half_difference)
    half_sum = xp.where(tilt > math.pi - _LOCKED, -half_difference, half_sum)

    def wrapped(angle: Any) -> Any:
        angle = xp.where(angle > math.pi, angle - 2 * math.pi, angle)
        return xp.where(angle < -math.pi, angle + 2 * math.pi, angle)

    roll, yaw = wrapped(half_sum - half_difference), wrapped(half_sum + half_difference)
    return [roll, tilt - math.pi / 2, yaw]


def _dot(a: Parts, b: Parts) -> Any:
    first, *others = (p * q for p, q in zip(a, b, strict=True))
    return sum(others, first)


def _cross(a: Parts, b: Parts) -> Parts:
    return [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))]


def _length(xp: Any, parts: Parts) -> Any:
    return xp.sqrt(_dot(parts, parts) + _TINY)


def _unit(xp: Any, parts: Parts) -> Parts:
    length = _length(xp, parts)
    return [part / length for part in parts]
