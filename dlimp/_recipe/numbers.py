"""A recipe's steps on numbers: relative actions, and normalisation with each dataset's figures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dlimp._base import trees
from dlimp._base.autograph import never_converted
from dlimp._base.keys import DATASET_INDEX, MASK, PRESENT, RELATIVE
from dlimp._base.notices import warn_once
from dlimp._base.trees import Tree
from dlimp._numeric import arrays, rotations
from dlimp._numeric.relative import OffsetsOf, Rule, changed, leading_axes, read_rules
from dlimp._recipe.layout import Layout
from dlimp._statistics.scaling import FARTHEST, Scaling, require_finite
from dlimp._statistics.statistics import Statistics, absolute_statistics

# Nearly all normalised values lie within this of 0.
USUAL = 4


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
        self.layout, self._statistics, self._steps = layout, statistics, normalize
        # The relative keys whose statistics may be of either kind of values.
        self._doubted: set[str] = set()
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

    def check_statistics(self) -> None:
        """For those that a user gives, which may have been taken before the relative step."""
        for statistics, rules, scalings in zip(
            self._statistics, self.rules, self._scalings, strict=True
        ):
            for rule in (rule for rule in rules if rule.key in scalings):
                is_relative = statistics._relative.get(rule.key)
                if is_relative is False or (not is_relative and _follows(statistics, rule)):
                    raise ValueError(absolute_statistics(rule.key))
                self._doubted |= set() if is_relative else {rule.key}

    def is_alike(self, one: int, other: int) -> bool:
        """Whether two datasets get the same steps on numbers."""
        parts = (self._statistics, self.rules, self._steps)
        return all(part[self.own(one)] == part[self.own(other)] for part in parts)

    def own(self, dataset: Any) -> int:
        """The place of that dataset's settings."""
        if not isinstance(dataset, int | np.integer) or not 0 <= dataset < (
            self.datasets or np.inf
        ):
            count = f"from 0 to {self.datasets - 1}" if self.datasets else "of at least 0"
            raise ValueError(f"dataset must be a whole number {count}. Got {dataset!r}.")
        return int(dataset) if self.datasets else 0

    def rotations(self, dataset: int) -> dict[str, list[tuple[int, str]]]:
        """By key, the first dimension of each rotation that `poses` names, and its form."""
        found: dict[str, dict[int, str]] = {}
        for rule in self.rules[self.own(dataset)]:
            for first, form in rule.poses:
                found.setdefault(rule.key, {})[first + 3] = form
                found.setdefault(rule.reference, {})[dict(rule.pairs).get(first, first) + 3] = form
        return {key: sorted(own.items()) for key, own in found.items()}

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
    def for_model(self, x: Mapping[str, Any], offsets_of: OffsetsOf, places: Sequence[int]) -> Tree:
        """Frames of any of the datasets, as `align_datasets` padded them.

        `places` has the recipe's dataset for each `_dataset_index`. If it is empty, they are equal.
        """
        is_single = len(set(places)) == 1
        used = [self.own(places[0])] if is_single else range(len(self.rules))
        datasets, recorded = (
            None if is_single else self._datasets_in(x, places),
            dict(trees.leaves(x)),
        )
        rows: dict[tuple[Rule, ...], Any] = dict.fromkeys(self.rules[number] for number in used)
        for number, rules in enumerate(self.rules if len(rows) > 1 else ()):
            own = datasets == number
            rows[rules] = own if rows[rules] is None else rows[rules] | own
        for rule in {rule for rules in rows for rule in rules}:
            self._require_window(x, rule.key, offsets_of)
        x = changed(x, rows, lambda key: offsets_of(key) or self.layout.offsets.get(key))

        keys = {key for number in used for key in self.scalings(number)}
        for key in keys - x.get(RELATIVE, {}).keys():
            if any(self._scalings[n] and self._statistics[n]._relative.get(key) for n in used):
                raise ValueError(
                    f"The statistics of {key!r} are of relative values, but these are absolute. "
                    "Give the recipe the same relative=, or compute them again."
                )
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
            scaling = self._for_all(key, shape, used, datasets, is_padded)
            if key in self._doubted:
                value = _unless_absolute(value, xp.asarray(recorded[path]), scaling)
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
                pairs = tuple(pair for pair in rule.pairs if pair[0] < own[-1])
                rule = replace(rule, mask=tuple(mask.tolist()), poses=tuple(poses), pairs=pairs)
            rules += [] if own is None else [rule]
        return rules

    def _datasets_in(self, x: Mapping[str, Any], places: Sequence[int]) -> Any:
        if self.datasets is None or (self.datasets == 1 and DATASET_INDEX not in x):
            return None
        if DATASET_INDEX not in x:
            raise ValueError(
                f"This recipe is for {self.datasets} datasets, so frames need {DATASET_INDEX!r}, "
                "as from_tables gives it. Or say which they are of with dataset=."
            )
        xp = arrays.library_of(x[DATASET_INDEX])
        datasets = xp.asarray(x[DATASET_INDEX])
        if list(places) != list(range(len(places))):
            datasets = xp.take(np.array(places, np.int32), datasets, axis=0)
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

    def _for_all(
        self, key: str, shape: tuple[Any, ...], used: Sequence[int], datasets: Any, is_padded: bool
    ) -> Scaling:
        own = [self._scalings[number].get(key) for number in used]
        own = [one and one.narrowed(shape[-1] if shape else None) for one in own]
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


def _follows(statistics: Statistics, rule: Rule) -> bool:
    """Whether the key has its reference's mean and spread, as absolute targets do."""
    figures = [statistics.get(key, {}) for key in (rule.key, rule.reference)]
    if not all(np.ndim(one.get(name)) == 1 for one in figures for name in ("mean", "std")):
        return False
    (mean, std), (other_mean, other_std) = ((one["mean"], one["std"]) for one in figures)
    partners = dict(rule.pairs)
    marked = partners or np.flatnonzero(np.ones(len(mean)) if rule.mask is None else rule.mask)
    pairs = [(n, partners.get(n, n)) for n in map(int, marked)]
    gaps = [
        max(abs(mean[a] - other_mean[b]), abs(std[a] - other_std[b])) / other_std[b]
        for a, b in pairs
        if a < len(mean) and b < len(other_mean) and other_std[b]
    ]
    return bool(gaps) and max(gaps) < 0.1


def _unless_absolute(relative: Any, absolute: Any, scaling: Scaling) -> Any:
    """Returns `relative`, unless the statistics are far from it and fit the absolute values."""
    xp = arrays.library_of(relative)
    after, before = (abs(scaling.forward(one, clip=False)) for one in (relative, absolute))
    after, before = (one if len(one.shape) else one[None] for one in (after, before))
    misfits = xp.any(after > FARTHEST, -1) & xp.all(before < USUAL, -1)
    return xp.checked(relative, ~misfits, absolute_statistics(scaling.key))
