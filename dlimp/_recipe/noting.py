"""What a recipe learns from the pipeline that it is applied in, so that its robot does the same."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dlimp._base import trees
from dlimp._base.keys import DATASET_INDEX, MASK, is_bookkeeping
from dlimp._base.notices import warn_once
from dlimp._base.schema import Encoding, Member, Mixture, Offsets, common
from dlimp._recipe import cameras, datasets
from dlimp._recipe.layout import Label
from dlimp._recipe.numbers import Numbers

Cameras = dict[str, Encoding]
Settings = Mapping[str, Any] | None


def cameras_in(
    values: Mapping[str, Any], known: Mapping[str, Any], members: Sequence[Member], images: Settings
) -> Cameras:
    """By key, the images of one dataset. `values` are `Leaf`s."""
    matched = cameras.among(values, images)
    found = {}
    for key, value in values.items():
        # A table knows its own images, which a mixture loses where they differ.
        own = common(dict(member.cameras).get(key) for member in members)
        if isinstance(one := own or known.get(key), Encoding):
            found[key] = one
        elif key in matched and value.dtype.kind != "O" and value.shape:
            found[key] = Encoding(value.dtype.name, *value.shape[-3:])
    return found


def note(
    leaves: Mapping[trees.Path, Any],
    known: Mapping[str, Any],
    numbers: Numbers,
    images: Settings,
    which: datasets.Which,
    trains: bool,
    filed: str,
) -> list[int]:
    """Brings `numbers.layout` up to date, and returns the dataset of each `_dataset_index`.

    `known` has by key what the frames' loader knows. `filed` says whether the recipe has been
    "saved" or "loaded".
    """
    values = {trees.join(path): leaf for path, leaf in leaves.items() if not is_bookkeeping(path)}
    places = [] if which is None else [datasets.chosen(numbers, which)]
    mixture = known.get(DATASET_INDEX if (DATASET_INDEX,) in leaves else "_traj_index")
    members = mixture.members if isinstance(mixture, Mixture) else ((Member(None),),)
    seen = [cameras_in(values, known, own, images) for own in members]
    if which is None and isinstance(mixture, Mixture):
        if _needs_labels(numbers, seen) and trains and filed != "loaded":
            numbers.layout = replace(numbers.layout, labels=list(map(Label.of, members)))
        places = datasets.places_of(numbers, mixture, filed == "loaded")

    count = datasets.count_of(numbers)
    noted = [dict(numbers.layout.cameras_of(place)) for place in range(count)]
    # Without a tag, nothing says which of several datasets the images are of.
    for position, own in enumerate(seen if mixture or places or count == 1 else ()):
        place = places[min(position, len(places) - 1)] if places else position
        for key, now in own.items():
            cameras_then = noted[min(place, count - 1)]
            if trains or key not in cameras_then:
                _require_noted(key, cameras_then.get(key), now, images, filed, trains)
                cameras_then[key] = now
            else:
                _require_view(key, cameras_then[key], now, images)
    tags = {path[1]: known.get(trees.join(path)) for path in leaves if path[0] == MASK}
    windows = {key: tag for key, tag in tags.items() if isinstance(tag, Offsets)}
    offsets = dict(numbers.layout.offsets)
    _note_rate(checked_window(windows, numbers), numbers, trains and filed == "saved")
    if trains or not (offsets or numbers.layout.dtypes):
        # Statistics depend on the windows of the relative keys, so those stay as they were taken.
        relative = {rule.key for rules in numbers.rules for rule in rules}
        offsets |= {key: tag for key, tag in windows.items() if key not in relative}
    numbers.layout = replace(numbers.layout, cameras=noted, offsets=offsets)
    return places


def _note_rate(window: Offsets, numbers: Numbers, is_saved: bool) -> None:
    """Without `rate=` on either side, steps are just steps."""
    layout = numbers.layout
    if not window.steps or not (window.is_resampled or layout.is_resampled):
        return
    if not (layout.rate or is_saved):
        numbers.layout = replace(layout, rate=window.rate, is_resampled=True)
    elif not math.isclose(layout.rate or 0, window.rate or 0, rel_tol=0.01):
        raise ValueError(
            f"The recipe's windows have rate={layout.rate}, but these have rate={window.rate}. "
            "Load the frames at that rate, or call with_statistics on them and save the result."
        )


def checked_window(windows: Mapping[str, Offsets], numbers: Numbers) -> Offsets:
    """Any of them, for its rate. Raises if rotations were interpolated as positions."""
    posed = {key for number in range(len(numbers.rules)) for key in numbers.rotations(number)}
    for key in (key for key in posed & windows.keys() if windows[key].is_linear):
        raise ValueError(
            f"The rotations in {key!r} were interpolated before the recipe could name them. Give "
            "the recipe to a Loader, or map its train or eval itself straight after from_tables."
        )
    return next(iter(windows.values()), Offsets(()))


def _needs_labels(numbers: Numbers, seen: Sequence[Cameras]) -> bool:
    """Whether the robot must say which of these datasets it is, and the recipe has no names yet."""
    if numbers.layout.labels or len(seen) == 1:
        return False
    preparations = [{k: one.preparation() for k, one in own.items()} for own in seen]
    shared = [{k: one for k, one in own.items() if one} for own in preparations]
    differ = any(own != shared[0] for own in shared)
    return numbers.datasets == len(seen) or (numbers.datasets is None and differ)


def _require_noted(
    key: str, then: Encoding | None, now: Encoding, images: Settings, filed: str, trains: bool
) -> None:
    """A file that was written earlier would make the robot prepare its images otherwise."""
    then = then or Encoding()
    if not filed or _preparation(then) == _preparation(now):
        return
    _require_view(key, then, now, images)
    message = (
        f"Key {key!r} is {_preparation(now)} here, but the recipe's file has it "
        f"{_preparation(then)}. Save the recipe after mapping its train over these frames."
    )
    if trains and filed == "saved":
        raise ValueError(message)
    if trains:
        warn_once(message)


def _require_view(key: str, then: Encoding, now: Encoding, images: Settings) -> None:
    if cameras.view(then, key, images) != cameras.view(now, key, images):
        raise ValueError(
            f"Key {key!r} is {_preparation(now)} here, but the recipe has it {_preparation(then)}, "
            "so the robot would see another picture. Load these frames in that way, or call "
            "with_statistics on them, or map a new recipe's train over them before saving it."
        )


def _preparation(stored: Encoding) -> str:
    size = {"resize": (stored.height, stored.width)} if stored.fit else {}
    done = {**size, **stored.preparation()}
    return f"prepared with {done}" if done else "as it was recorded"
