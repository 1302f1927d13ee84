"""Checks that a conversion's inputs come out like each other, and like the dataset they join."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dlimp._base.schema import Fields
from dlimp._write.edits import Sample
from dlimp._write.history import History, Made
from dlimp._write.picks import Input, Pick

_LISTED = 10


def require_names(fields: Fields, names: Mapping[str, list[str]]) -> None:
    for key, given in names.items():
        if key not in fields or fields[key].dtype == "string":
            raise ValueError(
                f"--names: {key!r} is no key with numbers. The keys are {_some({*fields})}."
            )
        if (size := math.prod(side or 1 for side in fields[key].shape)) != len(given):
            raise ValueError(f"--names: {key!r} has {size} dimensions, but got {len(given)} names.")


def require_alike(fields: Mapping[Input, Fields]) -> None:
    """In a merge, `--on-error skip` would otherwise leave out a whole input."""
    for (first, ours), (other, theirs) in itertools.pairwise(fields.items()):
        problem = f"The inputs {first.root} and {other.root} differ."
        if ours.keys() != theirs.keys():
            own = [(first, ours.keys() - theirs.keys()), (other, theirs.keys() - ours.keys())]
            listing = " ".join(f"Only {one.name} has {_some(keys)}." for one, keys in own if keys)
            raise ValueError(
                f"{problem} {listing} Give keys one name with --rename OLD=NEW, or leave them out "
                "with --drop."
            )
        for key in (key for key in ours if not ours[key].merged(theirs[key])):
            a, b = ours[key], theirs[key]
            fix = "Leave it out with --drop, or convert the inputs one by one."
            if a.encoding and b.encoding and a.encoding.shape[:2] != b.encoding.shape[:2]:
                fix = f"Pass --resize '{key}={a.encoding.height}x{a.encoding.width}'."
            elif a.shape == b.shape and "float" in a.dtype and "float" in b.dtype != a.dtype:
                fix = f"Pass --float32 '{key}'."
            raise ValueError(
                f"{problem} Key {key!r} is {a} in {first.name}, but {b} in {other.name}. {fix}"
            )


def require_as_lossless(fields: Fields, held: Fields) -> None:
    for key in fields.keys() & held.keys():
        if (held[key].image_format, fields[key].image_format) == ("png", "jpeg"):
            raise ValueError(
                f"The dataset holds {key!r} as PNG, but it would be added as JPEG. Pass "
                "--image-format png, or if that is meant, --allow-other-edits."
            )


def made_from_recordings(
    picks: Sequence[Pick], samples: Mapping[Input, Sample], histories: Mapping[Input, History]
) -> dict[Input, Made]:
    """Without the inputs that an earlier conversion made in a way that it did not note."""
    made = {}
    for one, sample in samples.items():
        own, before = [pick for pick in picks if pick.input == one], histories[one].made
        first, *others = {pick.instruction for pick in own}
        if before or not own[0].identity:
            now = replace(sample.made, instruction=None if others else first)
            made[one] = (before or Made()).then(now)
    return made


def require_same_edits(
    made: Mapping[Input, Made], histories: Mapping[Input, History], held: Made | None, root: str
) -> None:
    """Recordings alone are not compared, since one command's flags are meant as they stand."""
    noted = [(root, held)] if held else []
    noted += [(one.root, own) for one, own in made.items() if histories[one].made]
    for name, first in noted[:1]:
        for one, own in made.items():
            first.require_like(own, name, one.root)


def require_labels(
    made: Mapping[Input, Made], samples: Mapping[Input, Sample], label: str, root: str
) -> None:
    """For an append without `--instruction`, to a dataset whose last episodes got `label`."""
    if any(not own.instruction and samples[one].instruction != label for one, own in made.items()):
        raise ValueError(
            f"{root} was labelled with --instruction {label!r}. Give that, or the label of these, "
            "or to keep their own, --allow-other-edits."
        )


def _some(keys: set[str]) -> str:
    more = f" and {len(keys) - _LISTED} more" if len(keys) > _LISTED else ""
    return f"{sorted(keys)[:_LISTED]}{more}"
