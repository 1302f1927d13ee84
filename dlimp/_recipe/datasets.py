"""Which of a recipe's datasets some frames, or a robot, belong to."""

import contextlib
import gc
from collections.abc import Sequence

from dlimp._base.schema import MIXTURES, Mixture
from dlimp._recipe.layout import Label
from dlimp._recipe.numbers import Numbers

# A dataset's name, or its position in the mixture that the recipe was made on.
Which = int | str | None


def count_of(numbers: Numbers) -> int:
    return max(numbers.datasets or 1, len(numbers.layout.shapes), len(numbers.layout.labels))


def chosen(numbers: Numbers, which: Which) -> int:
    """The position that `dataset=` stands for."""
    count, names = count_of(numbers), [label.name for label in numbers.layout.labels]
    if which is not None and not isinstance(which, str):
        numbers.own(which)
        return int(which)
    places = [place for place, name in enumerate(names) if name == which]
    if which is None and (count == 1 or _is_one_robot(numbers, range(count))):
        return 0
    if which is not None and places and _is_one_robot(numbers, places):
        return places[0]
    robots = f"{count} robots: {names}" if any(names) else f"{count} robots, by their positions"
    raise ValueError(
        f"This recipe is for {robots}. Say which this is with dataset="
        + ("." if which is None else f", by position if {which!r} is not one alone.")
    )


def places_of(numbers: Numbers, mixture: Mixture, is_loaded: bool) -> list[int]:
    """For each `_dataset_index`, the recipe's dataset. Empty if they go by position."""
    count, own = count_of(numbers), len(mixture.members)
    if not numbers.layout.labels:
        if own < count and not is_loaded:
            raise ValueError(
                f"This recipe is for {count} datasets without names, and these frames are of "
                f"{own}. Give statistics as a dict by name, or say which they are with dataset=."
            )
        return []
    places = []
    for position, members in enumerate(mixture.members):
        first, *others = {_place(numbers, Label.of([one]), position, own) for one in members}
        if not all(numbers.is_alike(first, other) for other in others):
            raise ValueError(
                "These frames are of several of the recipe's datasets, with nothing to tell them "
                "apart. Apply it before mixing them, or mix them with one from_tables."
            )
        places.append(first)
    return places


def require_positions(numbers: Numbers, indices: set[int]) -> None:
    """Frames outside their pipeline tell no names, so none may number the tables otherwise."""

    def is_ambiguous() -> bool:
        for mixture in list(MIXTURES.values()):
            with contextlib.suppress(ValueError):
                places = places_of(numbers, mixture, True)
                could_be_its = max(indices, default=0) < len(places)
                if could_be_its and not all(numbers.is_alike(places[n], n) for n in indices):
                    return True
        return False

    # A pipeline that is no longer in use lives on until its cycles are collected.
    if count_of(numbers) > 1 and is_ambiguous() and (gc.collect(), is_ambiguous())[1]:
        raise ValueError(
            "These frames may be from a pipeline that has the recipe's tables in other positions. "
            "Apply the recipe in that pipeline, or say which dataset they are of with dataset=."
        )


def _place(numbers: Numbers, label: Label, position: int, among: int) -> int:
    labels = numbers.layout.labels
    names = [one.name for one in labels]
    places = [place for place, name in enumerate(names) if label.name and name == label.name]
    if not places and among > len(labels) and not (label.name and all(names)):
        return position
    places = places or [n for n, name in enumerate(names) if not (name and label.name)]
    if not places:
        raise ValueError(
            f"The recipe was made for {list(dict.fromkeys(names))}, but these frames are of "
            f"{label.name!r}. If that is one of those robots, give its name with name= to "
            "from_path or to_table. Otherwise call with_statistics on these frames."
        )
    for part in ("folder", "table"):
        own = getattr(label, part)
        places = [n for n in places if own and getattr(labels[n], part) == own] or places
    if among == len(labels) and position in places:
        return position
    if all(numbers.is_alike(places[0], other) for other in places):
        return places[0]
    raise ValueError(
        f"The recipe cannot tell which of its datasets {names} table {position} is. Give each "
        "robot its own name= in from_path or to_table, or say which it is with dataset=."
    )


def _is_one_robot(numbers: Numbers, places: Sequence[int]) -> bool:
    layout, first = numbers.layout, places[0]
    names = {layout.labels[place].name for place in places} if layout.labels else {None}
    return len(places) == 1 or (
        len(names - {None}) == len(names) == 1
        and all(numbers.is_alike(first, place) for place in places)
        and all(layout.cameras_of(first) == layout.cameras_of(place) for place in places)
    )
