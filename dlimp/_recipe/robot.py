"""A recipe on one robot, with NumPy values: from its readings to the model, and back."""

import collections
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dlimp._base import trees
from dlimp._base.keys import MASK, PRESENT, is_bookkeeping
from dlimp._base.trees import Path, Tree
from dlimp._numeric.relative import Rule, changed
from dlimp._recipe import cameras, datasets
from dlimp._recipe.numbers import USUAL, Numbers
from dlimp._statistics.scaling import FARTHEST, Scaling, require_finite

# What a model may be trained on, but no robot can measure at present.
_TARGET_NAME = re.compile(
    r"action|(?<![a-z])(next|rewards?|returns?|discounts?|done|success|targets?)(?![a-z])"
)
# The latest rows that `observation` was given as references, and those that it made of them. They
# go by value, so that a copy in any library or precision is known too.
_given: collections.deque[int] = collections.deque(maxlen=2**10)
_normalised: collections.deque[int] = collections.deque(maxlen=2**12)


class Robot:
    """It works in the dataset's own widths, under flat keys, and pads last."""

    def __init__(
        self, numbers: Numbers, images: Mapping[str, Any] | None, which: datasets.Which
    ) -> None:
        dataset = datasets.chosen(numbers, which)
        self._scalings, self._rules = numbers.scalings(dataset), numbers.own_rules(dataset)
        self._layout, self._dataset, self._images = numbers.layout, dataset, images
        self._shapes, self._cameras = (
            numbers.layout.shapes_of(dataset),
            numbers.layout.cameras_of(dataset),
        )
        related = (key for rule in self._rules for key in (rule.key, rule.reference))
        self._keys = {*self._shapes, *self._cameras, *self._layout.offsets, *related}

    def observation(self, raw: Mapping[str, Any]) -> Tree:
        layout, (values, rest) = self._layout, self._readings(raw)
        for key in self._scalings.keys() & values.keys():
            require_finite(values[key], key, None)
        seen = cameras.processed(values, self._images, self._cameras)
        self._require_all(values, seen)
        readings, rules = values, tuple(rule for rule in self._rules if rule.key in values)
        rest = changed({**values, **rest}, {rules: None}, layout.offsets.get)
        values = {key: rest.pop(key) for key in values}
        for key in self._scalings.keys() & values.keys():
            values[key] = self._scalings[key].forward(values[key], clip=True)
        for key in {rule.reference for rule in self._rules} & self._scalings.keys() & values.keys():
            _given.extend(_rows(readings[key], self._scalings[key]))
            _normalised.extend(_rows(_in_each_precision(values[key]), self._scalings[key]))

        lacking = [key for key, shape in self._shapes.items() if shape is None]
        blanks = {key: layout.blank(key) for key in lacking if key not in values}
        if self._images is not None:
            blanks |= cameras.processed(blanks, self._images, self._cameras)
        values |= seen
        padded = [key for key in layout.padded if key in values or key in blanks]
        values |= {
            key: layout.widened(values[key], key) for key in padded if key in values
        } | blanks
        rest = {key: value for key, value in rest.items() if key != MASK}
        if padded:
            rest[PRESENT] = {key: layout.presence(key, self._dataset) for key in padded}
        return self._like(raw, values) | rest | {k: raw[k] for k in (MASK, PRESENT) if k in raw}

    def action(self, predicted: Any, raw: Mapping[str, Any]) -> Any:
        relative = [rule.key for rule in self._rules]
        known = [*dict.fromkeys([*relative, *self._scalings])]
        if not isinstance(predicted, Mapping):
            keys = (
                [k for k in known if k in ("action", "actions")] or relative or known or ["action"]
            )
            if len(keys) > 1:
                raise ValueError(f"Say which of {keys} this array is, as in {{{keys[0]!r}: x}}.")
            return self.action({keys[0]: predicted}, raw)[keys[0]]

        values = {}
        for key, value in self._data_of(predicted).items():
            if self._shapes.get(key, ()) is not None:
                value = self._layout.cropped(value, key, self._dataset, is_predicted=True)
                require_finite(value, key, None)
                values[key] = (
                    self._scalings[key].backward(value) if key in self._scalings else value
                )
        if known and not values.keys() & known:
            raise ValueError(f"The recipe is for {known}, but got {trees.names(predicted)}.")
        readings, rest = self._readings(raw)
        values = {key: self._unpadded(key, value, readings) for key, value in values.items()}
        for rule in (rule for rule in self._rules if rule.key in values):
            if rule.reference not in readings:
                raise ValueError(
                    f"Key {rule.key!r} is relative to {rule.reference!r}. Add that to raw, which "
                    f"has {list(readings)}."
                )
            if _is_normalised(readings[rule.reference], self._scalings.get(rule.reference)):
                raise ValueError(
                    f"Key {rule.reference!r} of raw is normalised. Give action the readings that "
                    "observation was given, not its result."
                )
            # Under a name of its own, since a key may be relative to its own present value.
            name = f"predicted {rule.key}"
            given = {**readings, **rest, name: values[rule.key]}
            rules: Any = {(replace(rule, key=name),): None}
            values[rule.key] = changed(given, rules, self._layout.offsets.get, undo=True)[name]
        return self._like(predicted, values)

    def _readings(self, raw: Mapping[str, Any]) -> tuple[Tree, Tree]:
        """The data as the dataset stored it, and dlimp's own keys, with a mask for each window."""
        layout, values = self._layout, self._data_of(raw)
        rest = {key: raw[key] for key in raw if is_bookkeeping([key]) and key != PRESENT}
        masks = dict(rest.get(MASK, {}))
        for key, shape in self._shapes.items():
            dtype = layout.dtypes.get(key, "")
            if key not in values or shape is None or dtype == "object":
                continue
            value = layout.cropped(values[key], key, self._dataset, is_predicted=False)
            values[key] = value.astype(dtype) if dtype.startswith("float") else value
            window, outer = layout.offsets.get(key), value.shape[: value.ndim - len(shape)]
            if window and window.has_axis and outer and key not in masks:
                self._require_window(key, value, outer)
                masks[key] = np.ones(outer, bool)
        return values, {**rest, MASK: masks}

    def _require_all(self, values: Mapping[str, np.ndarray], seen: Collection[str]) -> None:
        """A reading under another name would reach the model as it is, or not at all."""
        images, windows = self._images, self._layout.offsets
        own = [key for key in self._cameras if self._shapes.get(key, ()) is not None]
        own = [key for key in own if images is not None and cameras.is_matched(key, images)]
        targets = {rule.key for rule in self._rules}
        targets |= {key for key in windows if min(steps := windows[key].steps) >= 0 and max(steps)}

        def missing(keys: Collection[str]) -> list[str]:
            absent = set(keys) - values.keys() - targets
            return sorted(key for key in absent if not _TARGET_NAME.search(key.lower()))

        lost = missing(own)
        if images is not None and not (lost or (seen and self._cameras)):
            lost = cameras.unmatched(seen, images)
        if lost:
            raise ValueError(
                f"raw has {list(values)}, but the recipe's images include {lost}. Give each under "
                'its name in training, or "" for one that the model does not use.'
            )
        if lost := missing(self._scalings):
            raise ValueError(
                f"The recipe normalises {lost}, but raw has only {list(values)}. Give each under "
                "its name in training."
            )
        for key, value in values.items():
            if key in seen or key in self._cameras:
                self._require_window(
                    key, value, value.shape[: None if value.dtype == object else -3]
                )
            elif (shape := self._shapes.get(key)) is not None:
                self._require_window(key, value, value.shape[: value.ndim - len(shape)])

    def _require_window(self, key: str, value: np.ndarray, outer: tuple[int, ...]) -> None:
        window = self._layout.offsets.get(key)
        if window and window.has_axis and outer[-1:] != (len(window.steps),):
            raise ValueError(
                f"Key {key!r} has shape {value.shape}, but training had a window with the "
                f"offsets {list(window.steps)}. Give one row for each."
            )

    def _unpadded(self, key: str, value: np.ndarray, readings: Mapping[str, Any]) -> np.ndarray:
        """If the readings are narrower than their statistics, so are the robot's commands."""
        shapes = {name: shape for name in readings if (shape := self._shapes.get(name))}
        is_padded = any(readings[name].shape[-1] < shape[-1] for name, shape in shapes.items())
        if not (is_padded and (width := self._layout.used_width(key, self._dataset))):
            return value
        for rule in (r for r in self._rules if r.key == key and r.reference in readings):
            width = max(width, _least_width(rule, readings[rule.reference].shape[-1]))
        return value[..., :width]

    def _key_of(self, path: Path) -> str:
        """LeRobot joins the parts of a key by dots."""
        name = trees.join(path)
        known = {key.replace("/", "."): key for key in self._keys}
        if name in self._keys or name.replace("/", ".") in known:
            return name if name in self._keys else known[name.replace("/", ".")]
        is_dotted = cameras.has_dotted_globs(self._images or {})
        return name if is_dotted else name.replace(".", "/")

    def _data_of(self, x: Mapping[str, Any]) -> dict[str, np.ndarray]:
        leaves = [(self._key_of(p), v) for p, v in trees.leaves(x) if not is_bookkeeping(p)]
        return trees.nest(((key,), _as_array(value)) for key, value in leaves)

    def _like(self, x: Mapping[str, Any], values: Mapping[str, np.ndarray]) -> Tree:
        """Under the keys as `x` spells and nests them."""
        paths = {self._key_of(path): path for path, _ in trees.leaves(x)}
        joint = next((sign for sign in "/." if any(sign in str(key) for key in x)), None)

        def path_of(key: str) -> Path:
            return paths.get(key) or (
                (key.replace("/", joint),) if joint else tuple(key.split("/"))
            )

        return trees.nest(
            (path_of(k), v[()] if v.dtype == object else v) for k, v in values.items()
        )


def _least_width(rule: Rule, reference_width: int) -> int:
    return len(rule.mask or ()) if rule.mask or rule.poses or rule.pairs else reference_width


def _as_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        # A PyTorch tensor may be on a device, track gradients, or have a dtype that NumPy lacks.
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    array = np.asarray(value)
    if array.dtype.kind in "SU":
        # NumPy's own strings would drop the zeros at the end of an image.
        return np.asarray(value, object)
    return array.astype(np.float32) if array.dtype.name in ("bfloat16", "float16") else array


def _in_each_precision(value: np.ndarray) -> np.ndarray:
    """As it is, and after a cast to float16 or bfloat16."""
    value = np.array(value, np.float32, ndmin=1)
    bits = value.view(np.uint32)
    brain = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    with np.errstate(over="ignore"):
        return np.stack([value, value.astype(np.float16), brain.view(np.float32)])


def _rows(value: np.ndarray, scaling: Scaling) -> Iterator[int]:
    width = np.shape(value)[-1] if scaling.origin.ndim else 1
    scope = scaling.key, scaling.origin.tobytes(), scaling.scale.tobytes()
    return (
        hash((scope, row.tobytes())) for row in np.asarray(value, np.float32).reshape(-1, width)
    )


def _is_normalised(value: np.ndarray, scaling: Scaling | None) -> bool:
    """Whether `observation` made it, or in another process, whether only that would explain it."""
    if scaling is None or not (rows := [row for row in _rows(value, scaling) if row not in _given]):
        return False
    is_far = np.abs(scaling.forward(value, clip=False)) > 2 * FARTHEST
    is_scaled = scaling.narrowed(value.shape[-1] if value.ndim else None).scale != 1
    return all(row in _normalised for row in rows) or bool(
        is_far.any() and (np.abs(value * is_scaled) < USUAL).all() and is_far.mean() >= 0.5
    )
