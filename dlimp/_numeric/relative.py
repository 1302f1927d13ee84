"""Actions as offsets from the robot's state, and back."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dlimp._base import trees
from dlimp._base.autograph import never_converted
from dlimp._base.keys import DATASET_INDEX, MASK, PRESENT, RELATIVE, VALID, is_bookkeeping
from dlimp._base.notices import warn_once
from dlimp._base.schema import Offsets
from dlimp._base.trees import Tree
from dlimp._numeric import arrays, rotations

# The offsets of a key's window, if they are known.
OffsetsOf = Callable[[str], Offsets | None]


@dataclass(frozen=True)
class Rule:
    """How one key is taken relative to another."""

    key: str
    reference: str
    mask: tuple[bool, ...] | None
    # The first dimension of each pose, and the form of its rotation, in order.
    poses: tuple[tuple[int, str], ...]
    # Dimensions of the key, each with that of the reference which it goes with.
    pairs: tuple[tuple[int, int], ...] = ()

    def partners(self, width: int, reference_width: int) -> list[int]:
        """For each dimension of the key, that of the reference. A pose goes by its first."""
        pairs = dict(self.pairs)
        for first, form in self.poses:
            start = pairs.get(first, first)
            pairs = {first + n: start + n for n in range(3 + rotations.WIDTHS[form])} | pairs
        used = {*pairs, *np.flatnonzero(self.mask or ()).tolist()}
        if max(used) >= width or max(pairs.get(n, n) for n in used) >= reference_width:
            raise ValueError(
                f"relative: the pairs {dict(self.pairs)} do not fit, since {self.key!r} has "
                f"{width} dimensions and {self.reference!r} has {reference_width}. Count from 0."
            )
        return [pairs.get(n, min(n, reference_width - 1)) for n in range(width)]

    def joints(self, width: int, reference_width: int) -> np.ndarray:
        """The dimensions that are subtracted. Raises if the rule does not fit these widths."""
        if self.pairs:
            self.partners(width, reference_width)
            posed = {n for at, f in self.poses for n in range(at, at + 3 + rotations.WIDTHS[f])}
            paired = tuple(n in dict(self.pairs).keys() - posed for n in range(width))
            return replace(self, mask=self.mask or paired, pairs=()).joints(width, width)
        key, reference = repr(self.key), repr(self.reference)
        widths = f"{key} has {width} dimensions and {reference} has {reference_width}"
        if self.mask is None and not self.poses and width != reference_width:
            raise ValueError(
                f"relative: {widths}. Say with mask= which of the first are relative, or with "
                "pairs= which go together."
            )
        flags = np.array([not self.poses] * width if self.mask is None else self.mask, bool)
        if len(flags) > width or flags[reference_width:].any():
            raise ValueError(
                f"relative: the mask {flags.tolist()} does not fit, since {widths}. Shorten it."
            )
        flags, end = np.pad(flags, (0, width - len(flags))), 0
        for first, form in self.poses:
            stop, pose = first + 3 + rotations.WIDTHS[form], f"the {form} pose at {first}"
            if stop > min(width, reference_width):
                raise ValueError(
                    f"relative: {pose} needs {stop} dimensions, but {widths}. Correct its place "
                    "or form. Both keys need the same form: see convert_rotation."
                )
            if first < end:
                raise ValueError(f"relative: {pose} of {key} overlaps the one before. Move it.")
            if flags[first:stop].any() and not flags[first:stop].all():
                raise ValueError(f"relative: the mask of {key} splits {pose}. Cover all or none.")
            flags[first:stop], end = False, stop
        return flags


@never_converted
def read_rules(to: Any, mask: Any = None, poses: Any = None, pairs: Any = None) -> tuple[Rule, ...]:
    is_named = isinstance(to, Mapping) and all(isinstance(k, str) for k in (*to, *to.values()))
    if not is_named or not to:
        raise ValueError(f"`to` must be like {{'action': 'observation/state'}}. Got {to!r}.")
    is_by_key = isinstance(poses, Mapping) and any(isinstance(v, Mapping) for v in poses.values())
    masks = mask if isinstance(mask, Mapping) else dict.fromkeys(to, mask)
    poses = poses if is_by_key else dict.fromkeys(to, poses)
    is_by_key = isinstance(pairs, Mapping) and not all(str(at).isdecimal() for at in pairs)
    pairs = pairs if is_by_key else dict.fromkeys(to, pairs)
    if unknown := (masks.keys() | poses.keys() | pairs.keys()) - to.keys():
        raise ValueError(
            f"relative: pairs, mask or poses name {list(unknown)}, but `to` has {list(to)}."
        )
    return tuple(
        Rule(
            key,
            reference,
            _read_mask(masks.get(key), key),
            _read_poses(poses.get(key), key),
            _read_pairs(pairs.get(key), key),
        )
        for key, reference in to.items()
    )


def _read_pairs(pairs: Any, key: str) -> tuple[tuple[int, int], ...]:
    if pairs is None:
        return ()
    listed = enumerate(pairs) if isinstance(pairs, list | tuple | range | np.ndarray) else ()
    given = dict(pairs if isinstance(pairs, Mapping) else listed)
    given = {at: partner for at, partner in given.items() if partner is not None}
    if not given or not all(str(n).isdecimal() for n in (*given, *given.values())):
        raise ValueError(
            f"relative: the pairs of {key!r} must be {{its dimension: the reference's}}, as in "
            f"{{0: 0, 1: 2}}. Got {pairs!r}."
        )
    return tuple(sorted((int(at), int(partner)) for at, partner in given.items()))


def _read_mask(mask: Any, key: str) -> tuple[bool, ...] | None:
    if mask is None:
        return None
    flags = np.asarray(mask)
    if flags.ndim != 1 or not np.isin(flags, (0, 1)).all():
        raise ValueError(f"relative: the mask of {key!r} needs a flag per dimension. Got {mask!r}.")
    return tuple(flags.astype(bool).tolist())


def _read_poses(poses: Any, key: str) -> tuple[tuple[int, str], ...]:
    # JSON turns the numbers into text.
    if not isinstance(poses or {}, Mapping) or not all(str(at).isdecimal() for at in poses or {}):
        raise ValueError(
            f"relative: the poses of {key!r} must be {{first dimension: form}}, as in "
            f"{{0: 'rotvec'}}. Got {poses!r}."
        )
    return tuple(
        sorted((int(at), form) for at, form in (poses or {}).items() if rotations.width_of(form))
    )


@never_converted
def changed(
    x: Mapping[str, Any],
    rules: Mapping[tuple[Rule, ...], Any],
    offsets_of: OffsetsOf,
    *,
    undo: bool = False,
) -> Tree:
    """`x` made relative, or absolute again. `rules` gives the rows that each holds for, or None."""
    values = {trees.join(p): value for p, value in trees.leaves(x) if not is_bookkeeping(p)}
    results, marks = dict[str, Any](), dict(x.get(RELATIVE, {}))
    for rule, rows in ((rule, rows) for some, rows in rules.items() for rule in some):
        _require_keys(x, values, rule, undo)
        xp = arrays.library_of(values[rule.key], values[rule.reference])
        value, reference = (xp.asarray(values[key]) for key in (rule.key, rule.reference))
        reference = _current(xp, x, reference, rule.reference, offsets_of(rule.reference))
        # A key with one number for each frame has no axis of dimensions.
        is_scalar = len(reference.shape) == (leading_axes(x) or 0)
        value, reference = (v[..., None] if is_scalar else v for v in (value, reference))
        result = _apply(xp, x, rule, value, reference, rows, undo)
        result = result[..., 0] if is_scalar else result
        if rows is not None:
            others = xp.astype(results.get(rule.key, values[rule.key]), arrays.dtype_of(result))
            result = xp.where(arrays.with_axes(rows, len(result.shape)), result, others)
        results[rule.key], marks[rule.key] = result, xp.ones_like(reference[..., 0], bool)
    marks = {key: mark for key, mark in marks.items() if not (undo and key in results)}
    rest = {key: value for key, value in x.items() if key != RELATIVE}
    result = trees.map_leaves(rest, lambda path, value: results.get(trees.join(path), value))
    return {**result, RELATIVE: marks} if marks else result


def _require_keys(x: Mapping[str, Any], values: Mapping[str, Any], rule: Rule, undo: bool) -> None:
    for key in (rule.key, rule.reference):
        if key not in values:
            raise ValueError(f"relative: there is no key {key!r}. The keys are {list(values)}.")
    if not undo and rule.key in x.get(RELATIVE, {}):
        raise ValueError(
            f"Key {rule.key!r} is relative already. Take that step once: a recipe's train, eval "
            "and with_statistics do it themselves."
        )
    if rule.reference in x.get(RELATIVE, {}):
        raise ValueError(
            f"Key {rule.reference!r} is relative itself, and cannot be the reference of "
            f"{rule.key!r}. Keep its recorded values under another key, and refer to that."
        )


def leading_axes(x: Mapping[str, Any]) -> int | None:
    """How many axes come before those of one frame, if dlimp's own keys tell."""
    indices = [x[key] for key in ("_frame_index", "_traj_index", DATASET_INDEX) if key in x]
    return len(getattr(indices[0], "shape", ())) if indices else None


def _current(xp: Any, x: Mapping[str, Any], reference: Any, key: str, known: Offsets | None) -> Any:
    """The frame's own value, out of its window if it has one."""
    rank, inside = len(arrays.shape_of(reference, key)), x.get(MASK, {}).get(key)
    leading = leading_axes(x)
    if known is not None and 0 not in known.steps:
        raise ValueError(
            f"The window of {key!r} has the offsets {list(known.steps)}, and so lacks the frame's "
            "own value. Add 0, or window a copy of the key."
        )
    if inside is None or len(inside.shape) == leading or (known and not known.has_axis):
        return reference
    axis = len(inside.shape) - 1
    if axis >= rank or leading not in (None, axis):
        raise ValueError(f"Key {key!r} must have one window to be a reference. Refer to a copy.")
    place = known.steps.index(0) if known else -1
    current = reference[(*[slice(None)] * axis, place)]
    if known or inside.shape[-1] == 1:
        return current
    warn_once(
        f"The offsets of the window of {key!r} are not known here, so its last step is taken for "
        "the frame's own. If it is not, refer to a copy of the key that has no window."
    )
    holds = xp.asarray(inside)[..., -1] | ~xp.any(inside, -1)
    message = f"The window of {key} does not end at offset 0. Refer to a copy that has no window."
    return xp.checked(current, holds, message)


def _apply(
    xp: Any, x: Mapping[str, Any], rule: Rule, value: Any, reference: Any, rows: Any, undo: bool
) -> Any:
    shape, given = arrays.shape_of(value, rule.key), arrays.shape_of(reference, rule.reference)
    sides = zip(shape, given[:-1], strict=False)
    if (
        None in (shape[-1], given[-1])
        or len(given) > len(shape)
        or any(None not in pair and pair[0] != pair[1] for pair in sides)
    ):
        raise ValueError(
            f"relative: {rule.key!r} has shape {shape} and {rule.reference!r} has {given}. They "
            "need known widths, and one reference for each frame."
        )
    dtype, width, rank = arrays.float_dtype(value, rule.key), shape[-1], len(shape)
    arrays.float_dtype(reference, rule.reference)
    joints, has_reference = (
        rule.joints(width, given[-1]),
        _present(xp, x, rule.reference, len(given)),
    )
    if rule.pairs:
        partners = np.array(rule.partners(width, given[-1]))
        reference, given = xp.take(reference, partners, axis=-1), (*given[:-1], width)
        if has_reference is not None and has_reference.shape[-1] != 1:
            has_reference = xp.take(has_reference, partners, axis=-1)
    value, shift = xp.astype(value, dtype), xp.astype(reference, dtype)[..., :width]
    if given[-1] < width:
        shift = xp.concatenate([shift, *[shift[..., :1]] * (width - given[-1])], -1)

    # Dimensions that a robot lacks stay zero.
    is_moved = joints
    if (has_value := _present(xp, x, rule.key, len(given))) is not None:
        is_moved = has_value & joints
    if has_reference is not None:
        used = joints.copy()
        for first, form in rule.poses:
            used[first : first + 3 + rotations.WIDTHS[form]] = True
        needed = (used if has_value is None else has_value & used)[..., : given[-1]]
        holds = xp.all(has_reference[..., :width] | ~needed, -1)
        message = f"A robot has relative dimensions of {rule.key} that its {rule.reference} lacks."
        holds = holds if rows is None else holds | ~rows
        shift = xp.checked(shift, holds, f"{message} Give each dataset its own mask.")
    shift = arrays.with_axes(xp.where(is_moved, shift, dtype(0)), rank, 1)
    result = value + shift if undo else value - shift

    pieces, end = list[Any](), 0
    for first, form in rule.poses:
        span = slice(first, first + 3 + rotations.WIDTHS[form])
        flags = [rows, x.get(VALID), x.get(MASK, {}).get(rule.key)]
        flags.append(None if has_value is None else xp.all(_at(has_value, span), -1))
        real = [arrays.with_axes(xp.asarray(f), rank - 1) for f in flags if f is not None]
        own = arrays.with_axes(reference[..., span], rank, 1)
        pose = _moved_pose(xp, rule, value[..., span], own, form, real, undo)
        if has_value is not None:
            pose = xp.where(real[-1][..., None], pose, result[..., span])
        pieces, end = [*pieces, result[..., end:first], pose], span.stop
    return xp.concatenate([*pieces, result[..., end:]], -1) if pieces else result


def _present(xp: Any, x: Mapping[str, Any], key: str, rank: int) -> Any:
    """Which dimensions each frame really has, as one flag or one for each. None if all."""
    flags = x.get(PRESENT, {}).get(key)
    return None if flags is None else arrays.with_axes(xp.asarray(flags), rank)


def _at(flags: Any, span: slice) -> Any:
    return flags if flags.shape[-1] == 1 else flags[..., span]


def _moved_pose(
    xp: Any, rule: Rule, pose: Any, own: Any, form: str, real: list[Any], undo: bool
) -> Any:
    """`inverse(own) @ pose`, or `own @ pose` to undo that."""
    dtype = arrays.dtype_of(pose).type
    parts, own_parts = (
        xp.unstack(xp.astype(values, arrays.working_dtype(xp, dtype))) for values in (pose, own)
    )
    turn, own_turn = (rotations.to_quaternion(xp, p[3:], form) for p in (parts, own_parts))
    if undo:
        position: Any = map(operator.add, rotations.rotated(own_turn, parts[:3]), own_parts)
        # On the side of the state's quaternion, as the recorded one most likely was.
        moved = rotations.product(own_turn, rotations.shortest(xp, turn))
    else:
        back = rotations.inverse(own_turn)
        position = rotations.rotated(back, list(map(operator.sub, parts[:3], own_parts)))
        moved = rotations.shortest(xp, rotations.product(back, turn))
    result = xp.stack([*position, *rotations.from_quaternion(xp, moved, form)], -1)

    # A model's predictions are only near to rotations.
    checks = [(rule.reference, own_parts, own_turn), (rule.key, parts, turn)]
    for key, given, quaternion in checks[: 1 if undo else 2]:
        if (fits := rotations.is_rotation(xp, given[3:], quaternion, form)) is not None:
            holds = functools.reduce(operator.or_, (~flags for flags in real), fits)
            result = xp.checked(result, holds, f"Key {key} holds {rotations.misfit(form)}")
    return xp.astype(result, dtype)
