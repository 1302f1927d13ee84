"""One pass over the training frames, for each dataset's statistics and layout."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dlimp._base import selection, trees
from dlimp._base.keys import DATASET_INDEX, MASK, PRESENT, RELATIVE, VALID, read_globs
from dlimp._base.schema import Member, Mixture, Offsets
from dlimp._base.trees import Tree
from dlimp._numeric import arrays
from dlimp._numeric.relative import changed
from dlimp._recipe import noting
from dlimp._recipe.layout import Label, Layout, Shape, cut
from dlimp._recipe.numbers import Numbers
from dlimp._statistics import compute
from dlimp._statistics.files import COUNTS
from dlimp._statistics.statistics import Statistics


def learn(
    given: Any,
    keys: str | Iterable[str],
    numbers: Numbers,
    images: Mapping[str, Any] | None,
    progress: bool,
    *options: bool,
) -> tuple[list[Statistics], Layout]:
    frames = compute.Elements.of(given, "with_statistics")
    frames = frames.with_poses(numbers.rotations) if frames.with_poses else frames
    spec, axes, known = frames.spec, frames.axes, frames.known
    paths = selection.matching_any(spec, read_globs(keys), "with_statistics")
    leaves = {trees.join(path): (path, leaf) for path, leaf in trees.leaves(spec)}
    offsets = {
        k: o for k in spec.get(MASK, {}) if isinstance(o := known.get(f"{MASK}/{k}"), Offsets)
    }
    window = noting.checked_window(offsets, numbers)
    related = {
        key for rules in numbers.rules for rule in rules for key in (rule.key, rule.reference)
    }
    if missing := sorted(related - leaves.keys()):
        raise ValueError(f"relative: there is no key {missing[0]!r}. The keys are {list(leaves)}.")
    read = [*paths, *(leaves[key][0] for key in related)]
    read += [(kind, key) for kind in (PRESENT, RELATIVE) for key in spec.get(kind, {})]

    tallies: dict[int, compute.Tally] = {}
    present: dict[int, Tree] = {}
    for element in frames.flat(read, progress, each_once=True):
        for number, part in _by_dataset(element):
            if number not in tallies:
                tallies[number] = compute.Tally(frames, paths, *options)
                rules = numbers.rules[numbers.own(number)]
                tallies[number].relative |= {rule.key: True for rule in rules}
            _note_presence(present.setdefault(number, {}), part, max(axes, 1))
            part = changed(part, {numbers.rules[numbers.own(number)]: None}, offsets.get)
            tallies[number].add(part, max(axes, 1))
    mixture = known.get(DATASET_INDEX if DATASET_INDEX in spec else "_traj_index")
    members = mixture.members if isinstance(mixture, Mixture) else ()
    count = max(len(members), max(tallies, default=0) + 1) if DATASET_INDEX in spec else 1
    members = members or ((Member(None),),) * count
    for number in range(count):
        if number not in tallies or not tallies[number].frames:
            raise ValueError(f"with_statistics got no frame of dataset {number}. Give it some.")

    def step_shape(key: str) -> Shape:
        inside = spec.get(MASK, {}).get(key)
        return tuple(leaves[key][1].shape[axes if inside is None else len(inside.shape) :])

    noted = sorted({*map(trees.join, paths), *related, *spec.get(PRESENT, {})} & leaves.keys())
    shapes = [
        {key: _own_shape(present[number].get(key), step_shape(key)) for key in noted}
        for number in range(count)
    ]
    values = {key: leaf for key, (_, leaf) in leaves.items()}
    layout = Layout(
        {key: arrays.dtype_of(leaves[key][1]).name for key in noted},
        offsets,
        {key: step_shape(key) for key in noted if key in spec.get(PRESENT, {})},
        shapes,
        [noting.cameras_in(values, known, own, images) for own in members],
        list(map(Label.of, members)),
        rate=window.rate,
        is_resampled=window.is_resampled,
    )
    # The tables of one robot, such as its splits or tasks, share its statistics.
    robots = [
        (label[:2], numbers.rules[numbers.own(n)], shapes[n]) if label.name else n
        for n, label in enumerate(layout.labels)
    ]
    statistics = []
    for number, robot in enumerate(robots):
        first, *others = (tallies[n].result() for n, one in enumerate(robots) if one == robot)
        statistics.append(_cropped(first.merge(*others) if others else first, shapes[number]))
    return statistics, layout


def _by_dataset(element: Tree) -> Iterable[tuple[int, Tree]]:
    """Frames of padding belong to none."""
    index = element.get(DATASET_INDEX, np.zeros(1, int))
    real = index[element[VALID]] if VALID in element and DATASET_INDEX in element else index
    for number in np.unique(real).tolist():
        rows = index == number
        leaves = [
            (path, value if rows.all() else value[rows]) for path, value in trees.leaves(element)
        ]
        yield number, trees.nest(leaves)


def _note_presence(seen: Tree, part: Tree, axes: int) -> None:
    for key, flags in part.get(PRESENT, {}).items():
        rows = flags[part[VALID]] if VALID in part else flags.reshape(-1, *flags.shape[axes:])
        if len(rows) and (rows != seen.setdefault(key, rows[0])).any():
            raise ValueError(
                f"Key {key!r} is of several robots within one dataset. Mix with from_tables, "
                f"or give each robot's frames its number in {DATASET_INDEX!r}."
            )


def _own_shape(flags: np.ndarray | None, shape: Shape) -> Shape | None:
    if flags is None or flags.all():
        return shape
    return tuple((np.argwhere(flags).max(0) + 1).tolist()) if flags.any() else None


def _cropped(statistics: Statistics, shapes: Mapping[str, Shape | None]) -> Statistics:
    figures = {
        key: {name: cut(one, shape) for name, one in statistics[key].items()}
        for key in statistics._keys
        if (shape := shapes[key]) is not None
    }
    return Statistics(
        {**figures, **{name: statistics[name] for name in COUNTS}}, statistics._relative
    )
