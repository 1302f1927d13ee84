"""The inputs of a conversion: lists their episodes, and merges what is known of them."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dlimp._base import hub, storage
from dlimp._base.limits import RATE_TOLERANCE
from dlimp._base.names import TRAIN, split_called
from dlimp._base.notices import warn_once
from dlimp._base.schema import Schema
from dlimp._base.sources import Options
from dlimp._base.storage import is_remote
from dlimp._formats.detection import detect, warn_if_unfinished
from dlimp._formats.locating import located
from dlimp._formats.opening import (
    require_last_action,
    require_own_options,
    require_readable,
)
from dlimp._formats.registry import FORMATS, RLDS, TFRECORD, reader_of
from dlimp._formats.source import find
from dlimp._write.picks import Input, Pick

Names = Mapping[str, list[str]]


@dataclass(frozen=True)
class Contents:
    picks: list[Pick]
    # How many numbers each split has, with those of the episodes that `--skip-missing` leaves out.
    counts: dict[str, int]
    about: Schema


def named(kind: str, paths: Sequence[str], options: Options) -> list[Input]:
    """Each path with its format. An option of one format needs an input of it."""
    if not all(paths):
        raise ValueError("The input path is empty.")
    roots = [located(p, format=None if kind == "auto" else kind, options=options) for p in paths]
    kinds = [detect(root) if kind == "auto" else kind for root in roots]
    others = {name for other in kinds if other != kinds[0] for name in FORMATS[other].options}
    require_own_options(kinds[0], replace(options, **{n: getattr(Options(), n) for n in others}))
    require_last_action(kinds, options.last_action)
    seen: dict[str, str] = {}
    for one, root in zip(kinds, roots, strict=True):
        require_readable(one, root)
        warn_if_unfinished(one, root)
        if (real := storage.resolved(root)) in seen:
            raise ValueError(f"The inputs {seen[real]} and {root} are the same. Name it once.")
        seen[real] = root
    if len(roots) == 1:
        return [Input(kinds[0], roots[0])]
    parents = list(map(os.path.dirname, roots))
    # URLs and local paths have no folder in common.
    folder = "" if any(map(is_remote, roots)) else os.path.commonpath(parents)
    names = [os.path.relpath(root, folder) if folder else root for root in roots]
    names = [path if hub.is_url(path) else name for path, name in zip(paths, names, strict=True)]
    return list(map(Input, kinds, roots, names))


def contents(one: Input, options: Options, *, is_chosen_from: bool = False) -> Contents:
    """`is_chosen_from` says that flags may leave out the episodes that lack a file."""
    options, reader = replace(options, takes_all=True), reader_of(one.kind)
    defers = FORMATS[one.kind].lists_missing and is_chosen_from and not options.skip_missing
    splits = whole = find(one.kind, one.root, replace(options, defers_missing=defers))
    if not any(splits.values()):
        raise ValueError(f"{one.root} has no episodes to convert.")
    # An episode keeps its number when `--skip-missing` leaves out one before it.
    if FORMATS[one.kind].lists_missing and options.skip_missing:
        whole = find(one.kind, one.root, replace(options, defers_missing=True))
    elif one.kind == RLDS and options.skip_missing:
        whole = {split: reader.handles_of(one.root, split) for split in splits}
    picks = []
    for split, handles in splits.items():
        numbers: Sequence[int] = range(len(handles))
        if one.kind in (RLDS, TFRECORD):
            numbers = [handle.details.episode for handle in handles]
        elif whole is not splits:
            places = {handle.part: number for number, handle in enumerate(whole[split])}
            numbers = [places[handle.part] for handle in handles]
        stored = getattr(reader, "identities", lambda *_: itertools.repeat(""))(one.root, handles)
        triples = zip(numbers, handles, stored, strict=False)
        picks += [Pick(one, split, n, handle, identity=known) for n, handle, known in triples]
    describe = getattr(reader, "describe", lambda *_: Schema())
    about = describe(one.root, next(filter(None, splits.values())))
    counts = {split: len(handles) for split, handles in whole.items()}
    return Contents(picks, counts, about)


def in_named_split(one: Input, own: Contents, inputs: Sequence[Input]) -> Contents:
    """An input such as `val/` stays held out, if a `train/` lies beside it or is an input too."""
    parent, name = os.path.split(one.root)
    split = split_called(name.partition(".")[0], beside_train=True)
    if split is None or split == TRAIN or {*own.counts} - {TRAIN, "all"}:
        return own
    others = [os.path.basename(other.root) for other in inputs]
    with contextlib.suppress(OSError):
        others += storage.names_in(parent)
    if TRAIN not in (split_called(other.partition(".")[0]) for other in others):
        return own
    picks = [replace(pick, split=split) for pick in own.picks]
    return Contents(picks, {split: sum(own.counts.values())}, own.about)


def require_apart(picks: Sequence[Pick]) -> None:
    """One input may lie inside another, or link to its files."""
    resolved, owners = functools.cache(storage.resolved), dict[tuple[str, str], Input]()
    for pick in picks:
        owner = owners.setdefault((resolved(pick.handle.path), pick.handle.part), pick.input)
        if owner != pick.input:
            raise ValueError(
                f"The inputs {owner.root} and {pick.input.root} both hold {pick}. Name only one."
            )


def merged(abouts: Mapping[Input, Schema], fps: float | None, names: Names) -> Schema:
    """What is known of all inputs together. `fps` and `names` are those of the flags."""

    def each(name: str, separator: str) -> str | None:
        texts = filter(None, (getattr(about, name) for about in abouts.values()))
        return separator.join(dict.fromkeys(map(str, texts))) or None

    return Schema(
        fps=fps or _common_rate(abouts),
        robot_type=each("robot_type", ", "),
        names=_common_names(abouts, names),
        groups=_common_groups(abouts),
        description=each("description", "\n\n"),
        citation=each("citation", "\n\n"),
    )


def following(
    held: Schema, root: str, abouts: Mapping[Input, Schema], fps: float | None, names: Names
) -> Schema:
    """What is known of the dataset at `root`, if the inputs that are added to it agree."""
    everything = {Input("", root): held, **abouts}
    _common_names(everything, names)
    for key in (key for key in names if held.names.get(key) != names[key]):
        raise ValueError(
            f"--names: {root} has {held.names.get(key, 'none')} for {key!r}, and --append changes "
            "none. Convert the dataset to name them anew."
        )
    rates = {"--fps": fps} if fps else {one.root: about.fps for one, about in abouts.items()}
    for name, rate in rates.items():
        if rate and held.fps and not math.isclose(rate, held.fps, rel_tol=RATE_TOLERANCE):
            raise ValueError(
                f"{root} has {held.fps:g} frames a second, but {name} has {rate:g}. Write "
                f"elsewhere, or pass --fps {held.fps:g}, which adds no frame and leaves none out."
            )
    return replace(held, groups=_common_groups(everything))


def _common_rate(abouts: Mapping[Input, Schema]) -> float | None:
    rates = {one: about.fps for one, about in abouts.items() if about.fps}
    if not rates:
        return None
    first, rate = next(iter(rates.items()))
    for other, own in rates.items():
        if not math.isclose(rate, own, rel_tol=RATE_TOLERANCE):
            raise ValueError(
                f"The inputs differ in their frame rates: {first.root} has {rate:g} and "
                f"{other.root} has {own:g}. Convert them one by one, or pass --fps to record one "
                "rate for all, with no frame added or left out."
            )
    for other in (one for one in abouts if one not in rates):
        warn_once(
            f"{first.root} has {rate:g} frames a second, but {other.root} gives no rate, so the "
            "output has none. Pass --fps to record one."
        )
        return None
    return rate


def _common_names(abouts: Mapping[Input, Schema], given: Names) -> dict[str, list[str]]:
    """Lists of two lengths say nothing of each other, since one of them names only the axis."""
    known: dict[str, tuple[Input, list[str]]] = {}
    for other, about in abouts.items():
        for key, names in about.names.items():
            first, kept = known.setdefault(key, (other, names))
            ours, theirs = ([name.casefold() for name in some] for some in (kept, names))
            if key not in given and len(ours) == len(theirs) and ours != theirs:
                same = f", or if they mean the same, pass --names '{key}={','.join(kept)}'"
                raise ValueError(
                    f"Key {key!r} holds {kept} in {first.root}, but {names} in {other.root}. Leave "
                    "it out with --drop, or convert the inputs one by one"
                    f"{same if sorted(ours) != sorted(theirs) else ''}."
                )
    return {key: names for key, (_, names) in known.items()} | dict(given)


def _common_groups(abouts: Mapping[Input, Schema]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for other, about in abouts.items():
        for section, entries in about.groups.items():
            for name, entry in entries.items():
                kept = groups.setdefault(section, {}).setdefault(name, entry)
                if {**kept, "original_key": ""} != {**entry, "original_key": ""}:
                    raise ValueError(
                        f"The {section} {name!r} of meta/modality.json is {entry} in {other.root}, "
                        f"but {kept} before. Correct one, or convert the inputs one by one."
                    )
            groups.setdefault(section, {})
    return groups
