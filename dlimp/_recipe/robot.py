"""A recipe on one robot, with NumPy values: from its readings to the model, and back."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dlimp._base.keys import MASK, PRESENT, is_bookkeeping
from dlimp._base.notices import warn_once
from dlimp._core import trees
from dlimp._core.trees import Path, Tree
from dlimp._numeric.relative import changed
from dlimp._recipe import cameras
from dlimp._recipe.numbers import Numbers
from dlimp._statistics.scaling import require_finite

# The arrays that `observation` has normalised, by id. They look just like readings.
_normalised: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


class Robot:
    """It works in the dataset's own widths, under flat keys, and pads last."""

    def __init__(self, numbers: Numbers, dataset: int | None) -> None:
        count = max(numbers.datasets or 1, len(numbers.layout.shapes))
        if dataset is None and count > 1:
            raise ValueError(f"This recipe is for {count} robots. Say which this is with dataset=.")
        dataset = 0 if dataset is None else dataset
        self._scalings, self._rules = numbers.scalings(dataset), numbers.own_rules(dataset)
        self._layout, self._dataset = numbers.layout, dataset
        self._shapes = numbers.layout.shapes_of(dataset)

    def observation(self, raw: Mapping[str, Any], images: Mapping[str, Any] | None) -> Tree:
        layout, (values, rest) = self._layout, self._readings(raw)
        self._warn_of_missing(values)
        rules = tuple(rule for rule in self._rules if rule.key in values)
        rest = changed({**values, **rest}, {rules: None}, layout.offsets.get)
        values = {key: rest.pop(key) for key in values}
        for key in self._scalings.keys() & values.keys():
            value = require_finite(values[key], key, None)
            values[key] = self._scalings[key].forward(value, clip=True)

        lacking = [key for key, shape in self._shapes.items() if shape is None]
        blanks = {key: layout.blank(key) for key in lacking if key not in values}
        if images is not None:
            stored = layout.cameras[self._dataset] if layout.cameras else {}
            if not (seen := cameras.processed(values, images, stored)):
                raise ValueError(
                    f"raw has {list(values)}, but none of the recipe's images: {list(stored)}."
                )
            values, blanks = values | seen, blanks | cameras.processed(blanks, images, stored)
        padded = [key for key in layout.padded if key in values or key in blanks]
        values |= {
            key: layout.widened(values[key], key) for key in padded if key in values
        } | blanks
        rest = {key: value for key, value in rest.items() if key != MASK}
        if padded:
            rest[PRESENT] = {key: layout.presence(key, self._dataset) for key in padded}
        scaled = [values[key] for key in self._scalings.keys() & values.keys()]
        _normalised.update({id(one): one for one in scaled if isinstance(one, np.ndarray)})
        return _nested_like(raw, values) | rest | {k: raw[k] for k in (MASK, PRESENT) if k in raw}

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
        for key, value in _data_of(predicted).items():
            if self._shapes.get(key, ()) is not None:
                value = self._layout.cropped(value, key, self._dataset, is_predicted=True)
                require_finite(value, key, None)
                values[key] = (
                    self._scalings[key].backward(value) if key in self._scalings else value
                )
        if known and not values.keys() & known:
            raise ValueError(f"The recipe is for {known}, but got {trees.names(predicted)}.")
        readings, rest = self._readings(raw)
        for rule in (rule for rule in self._rules if rule.key in values):
            if rule.reference not in readings:
                raise ValueError(
                    f"Key {rule.key!r} is relative to {rule.reference!r}. Add that to raw, which "
                    f"has {list(readings)}."
                )
            if id(_data_of(raw)[rule.reference]) in _normalised:
                raise ValueError(
                    f"Key {rule.reference!r} of raw is normalised. Give action the readings that "
                    "observation was given, not its result."
                )
            # Under a name of its own, since a key may be relative to its own present value.
            name = f"predicted {rule.key}"
            given = {**readings, **rest, name: values[rule.key]}
            rules: Any = {(replace(rule, key=name),): None}
            values[rule.key] = changed(given, rules, self._layout.offsets.get, undo=True)[name]
        return _nested_like(predicted, values)

    def _readings(self, raw: Mapping[str, Any]) -> tuple[Tree, Tree]:
        """The data as the dataset stored it, and dlimp's own keys, with a mask for each window."""
        layout, values = self._layout, _data_of(raw)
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
                if outer[-1] != len(window.steps):
                    raise ValueError(
                        f"Key {key!r} has shape {value.shape}, but training had a window with the "
                        f"offsets {list(window.steps)}. Give one row for each."
                    )
                masks[key] = np.ones(outer, bool)
        return values, {**rest, MASK: masks}

    def _warn_of_missing(self, values: Mapping[str, Any]) -> None:
        """A reading under another name would reach the model as it is."""
        targets = {rule.key for rule in self._rules}
        windows = self._layout.offsets
        targets |= {
            key for key in windows if 0 <= min(windows[key].steps) < max(windows[key].steps)
        }
        missing = self._scalings.keys() - values.keys() - targets
        if readings := sorted(key for key in missing if "action" not in key):
            warn_once(f"The recipe normalises {readings}, but raw has only {list(values)}.")


def _data_of(x: Mapping[str, Any]) -> dict[str, np.ndarray]:
    def as_array(value: Any) -> np.ndarray:
        # NumPy's own strings would drop the zeros at the end of an image.
        return np.asarray(value, object if np.asarray(value).dtype.kind in "SU" else None)

    return {trees.join(p): as_array(v) for p, v in trees.leaves(x) if not is_bookkeeping(p)}


def _nested_like(x: Mapping[str, Any], values: Mapping[str, np.ndarray]) -> Tree:
    paths = {trees.join(path): path for path, _ in trees.leaves(x)}
    is_flat = any("/" in str(key) for key in x)

    def path_of(key: str) -> Path:
        return paths.get(key) or ((key,) if is_flat else tuple(key.split("/")))

    return trees.nest((path_of(k), v[()] if v.dtype == object else v) for k, v in values.items())
