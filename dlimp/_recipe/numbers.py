"""A recipe's steps on numbers: relative actions, and normalisation with each dataset's figures."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dlimp._base.keys import DATASET_INDEX, MASK, PRESENT
from dlimp._base.notices import warn_once
from dlimp._core import trees
from dlimp._core.row_wise import row_wise
from dlimp._core.trees import Tree
from dlimp._numeric import arrays, rotations
from dlimp._numeric.relative import OffsetsOf, Rule, changed, leading_axes, read_rules
from dlimp._recipe.layout import Layout
from dlimp._statistics.scaling import Scaling, require_finite
from dlimp._statistics.statistics import Statistics
from dlimp._tf.autograph import never_converted


class Numbers:
    """Each argument but the layout is one for all datasets, or a list with one for each."""

    def __init__(self, relative: Any, normalize: Any, statistics: Any, layout: Layout) -> None:
        given = {"relative": relative, "normalize": normalize, "statistics": statistics}
        counts = {name: len(one) for name, one in given.items() if isinstance(one, list)}
        if len(set(counts.values())) > 1 or 0 in counts.values():
            raise ValueError(f"A recipe's lists need one entry for each dataset. Got {counts}.")
        # None if all datasets are treated alike.
        self.datasets = next(iter(counts.values()), None)
        relative, normalize, statistics = (
            one if isinstance(one, list) else [one] * (self.datasets or 1) for one in given.values()
        )
        self.layout = layout
        self.rules = [() if one is None else read_rules(**one) for one in relative]
        self._lacks_statistics = statistics[0] is None and any(n is not None for n in normalize)
        self._lacks_step = statistics[0] is not None and all(n is None for n in normalize)
        self._scalings = [
            {} if None in pair else self._scalings_of(*pair)
            for pair in zip(statistics, normalize, strict=True)
        ]

    def _scalings_of(self, statistics: Statistics, step: Any) -> dict[str, Scaling]:
        given, keys = step.get("mask"), statistics._keys
        masks = dict(given) if isinstance(given, Mapping) else dict.fromkeys(keys, given)
        # A mask for all robots has the padded width, and may name keys that one of them lacks.
        for key in masks.keys() & self.layout.padded.keys():
            mask = masks.pop(key)
            if key in keys:
                own = np.shape(next(iter(statistics[key].values())))[-1:]
                is_padded = np.shape(mask) == self.layout.padded[key][-1:] != ()
                masks[key] = mask[: own[0]] if is_padded else mask
        found = statistics._scalings(keys, step.get("mode", "normal"), masks, step.get("eps"))
        if step.get("clip"):
            return found
        return {key: replace(one, limit=one.limit * np.inf) for key, one in found.items()}

    def own(self, dataset: Any) -> int:
        """The place of that dataset's settings."""
        if not isinstance(dataset, int | np.integer) or not 0 <= dataset < (
            self.datasets or np.inf
        ):
            count = f"from 0 to {self.datasets - 1}" if self.datasets else "of at least 0"
            raise ValueError(f"dataset must be a whole number {count}. Got {dataset!r}.")
        return int(dataset) if self.datasets else 0

    def scalings(self, dataset: int) -> dict[str, Scaling]:
        if self._lacks_statistics:
            raise ValueError(
                "This recipe normalises, but has no statistics. Use the one that with_statistics "
                "returns, or pass statistics=."
            )
        if self._lacks_step:
            warn_once("This recipe's statistics go unused. To apply them, give it normalize={}.")
        return self._scalings[self.own(dataset)]

    @never_converted
    @row_wise(1)
    def for_model(self, x: Mapping[str, Any], offsets_of: OffsetsOf) -> Tree:
        """Frames of any of the datasets, as `align_datasets` padded them."""
        datasets = self._datasets_in(x)
        rows: dict[tuple[Rule, ...], Any] = dict.fromkeys(self.rules)
        for number, rules in enumerate(self.rules if len(rows) > 1 else ()):
            own = datasets == number
            rows[rules] = own if rows[rules] is None else rows[rules] | own
        for rule in {rule for rules in rows for rule in rules}:
            self._require_window(x, rule.key, offsets_of)
        x = changed(x, rows, lambda key: offsets_of(key) or self.layout.offsets.get(key))

        keys = {key for number in range(len(self.rules)) for key in self.scalings(number)}
        if absent := sorted(keys - set(trees.names(x))):
            raise ValueError(f"The recipe normalises {absent}, but the keys are {trees.names(x)}.")
        episodes = x.get("_traj_index")

        def normalized(path: trees.Path, value: Any) -> Any:
            if (key := trees.join(path)) not in keys:
                return value
            xp, present = arrays.library_of(value), x.get(PRESENT, {}).get(key)
            value = require_finite(xp.asarray(value), key, episodes)
            shape = arrays.shape_of(value, key)
            is_padded = present is not None and tuple(present.shape[-1:]) == shape[-1:]
            scaling = self._for_all(key, shape, datasets, is_padded)
            value = scaling.forward(value, clip=bool(np.isfinite(scaling.limit).any()))
            if present is None or self.datasets:
                return value
            # Figures that all robots share would shift the padding of the narrower ones.
            flags = len(present.shape) - (leading_axes(x) or 0)
            present = arrays.with_axes(present, len(value.shape), flags)
            return xp.where(present, value, arrays.dtype_of(value).type(0))

        return trees.map_leaves(x, normalized)

    def own_rules(self, dataset: int) -> list[Rule]:
        """For values without padding."""
        shapes, rules = self.layout.shapes_of(dataset), []
        for rule in self.rules[self.own(dataset)]:
            own, keys = shapes.get(rule.key, ()), (rule.key, rule.reference)
            widths = [self.layout.padded.get(key) or shapes.get(key) for key in keys]
            if own and widths[0] and widths[1] and self.layout.padded.keys() & keys:
                mask = rule.joints(widths[0][-1], widths[1][-1])[: own[-1]]
                poses = [(at, f) for at, f in rule.poses if at + 3 + rotations.WIDTHS[f] <= own[-1]]
                rule = replace(rule, mask=tuple(mask.tolist()), poses=tuple(poses))
            rules += [] if own is None else [rule]
        return rules

    def _datasets_in(self, x: Mapping[str, Any]) -> Any:
        if self.datasets is None or (self.datasets == 1 and DATASET_INDEX not in x):
            return None
        if DATASET_INDEX not in x:
            raise ValueError(
                f"This recipe is for {self.datasets} datasets, so frames need {DATASET_INDEX!r}, "
                "as from_tables gives it."
            )
        xp = arrays.library_of(x[DATASET_INDEX])
        datasets = xp.asarray(x[DATASET_INDEX])
        return xp.checked(
            datasets,
            (datasets >= 0) & (datasets < self.datasets),
            f"{DATASET_INDEX} names a dataset that the recipe lacks: it has {self.datasets}. "
            "Call with_statistics on this mixture.",
        )

    def _require_window(self, x: Mapping[str, Any], key: str, offsets_of: OffsetsOf) -> None:
        """The longer a chunk, the further it leads from the state."""
        then, now = self.layout.offsets.get(key), offsets_of(key)
        inside = x.get(MASK, {}).get(key)
        if then is None or not then.has_axis:
            is_same = then == now or not self.layout.dtypes or now is None
        else:
            is_same = then == now if now else inside is None or inside.shape[-1] == len(then.steps)
        if not is_same:
            steps = f"the offsets {list(then.steps)}" if then else "no window"
            raise ValueError(
                f"The recipe's statistics of {key!r} are of another horizon, with {steps}. Use "
                "that window, or call with_statistics on these frames."
            )

    def _for_all(self, key: str, shape: tuple[Any, ...], datasets: Any, is_padded: bool) -> Scaling:
        own = [scalings.get(key) for scalings in self._scalings]
        rank = next(one.origin.ndim for one in own if one)
        shape, parts = shape[len(shape) - rank :], []
        for one in own:
            sides = one.origin.shape if one else shape
            # A window is never padded, so a longer one is another horizon.
            first = max(rank - len(self.layout.padded.get(key, (0,))), 0)
            fits = len(shape) == rank and None not in shape and sides[:first] == shape[:first]
            if (
                one
                and sides != shape
                and not (is_padded and fits and np.all(np.less_equal(sides, shape)))
            ):
                # Its error says what does not fit.
                return one
            parts.append(one.widened(shape) if one else Scaling.neutral(key, shape))
        return parts[0] if len(parts) == 1 else Scaling.by_dataset(parts, datasets)
