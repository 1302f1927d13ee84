"""Finds the episodes of an append or a merge that the output has already, or has had."""

import collections
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from dlimp._base.names import TRAIN
from dlimp._base.notices import warn_once
from dlimp._base.sources import Options
from dlimp._formats.registry import FORMATS
from dlimp._write import scenes, survey, tags
from dlimp._write.edits import Editor, Edits
from dlimp._write.identity import recording_of
from dlimp._write.picks import Pick, Place

_VIDEOS = FORMATS["video"].suffixes


@dataclass(frozen=True)
class Sifted:
    picks: list[Pick]
    # Some repeat another under a second instruction, and so must share its split.
    follows: dict[Place, Place] = field(default_factory=dict)
    # All that the output will hold.
    identities: set[str] = field(default_factory=set)


def identities_of(picks: Sequence[Pick], editor: Editor, workers: int) -> list[list[str]]:
    """Each has the one that it was given, if any, and that of what it holds now."""
    found = survey.for_each(editor.identify, picks, workers)
    return [
        # Only its files tell a damaged episode from others.
        [*filter(None, [pick.identity, own])] or [tags.contents_of(pick.input.kind, pick.handle)]
        for pick, own in zip(picks, found, strict=True)
    ]


def sift(
    picks: Sequence[Pick],
    held: Collection[str],
    held_picks: Callable[[], Sequence[Pick]],
    taken_out: Collection[str],
    editor: Editor,
    workers: int,
    *,
    appends: bool,
) -> Sifted:
    """`held` are the identities of the dataset's episodes. A merge keeps one input's own copies."""
    known = dict(zip((p.place for p in picks), identities_of(picks, editor, workers), strict=True))
    in_input = collections.defaultdict(set)
    for (one, *_), identities in known.items():
        in_input[one].update(identities)
    look = _Looks(editor, picks, held_picks)
    # For each recording, its identities in the output, each with its place, or None if it is held.
    kept: dict[str, dict[str, Place | None]] = collections.defaultdict(dict)
    for identity in held:
        kept[recording_of(identity)][identity] = None
    # One that is among the picks has not been changed, so others with its motion are other takes.
    unseen_out = {*map(recording_of, {*taken_out}.difference(*in_input.values()))}
    new, follows, left_out = set(), {}, collections.defaultdict(list)

    # An episode that is held out anywhere stays held out.
    for pick in sorted(picks, key=lambda pick: pick.split == TRAIN):
        own = known[pick.place]
        others = {i: at for one in own for i, at in kept[recording_of(one)].items()}
        others = {i: at for i, at in others.items() if appends or not at or at[0] != pick.input}
        alike = (
            at or identity
            for identity, at in others.items()
            if identity not in in_input[pick.input] and look.is_same(pick.place, at or identity)
        )
        # Tools encode a dataset's video again, so there the motion alone counts, if it is unique.
        by_motion = not others and any(path.endswith(_VIDEOS) for path in pick.handle.files)
        is_out = any(i in taken_out or (by_motion and recording_of(i) in unseen_out) for i in own)
        if not others.keys().isdisjoint(own):
            left_out["" if appends else "repeated"].append(pick)
        elif is_out and not pick.is_named:
            left_out["taken out"].append(pick)
        elif (first := next(alike, None)) is None:
            new.add(pick.place)
            for identity in own:
                kept[recording_of(identity)][identity] = pick.place
        elif not (appends or isinstance(first, str) or look.is_told_alike(first, pick.place)):
            new.add(pick.place)
            follows[pick.place] = first
        else:
            left_out["changed" if appends else "repeated"].append(pick)
    for reason, words in _REASONS.items():
        if some := left_out[reason]:
            warn_once(f"Left out {len(some):,} episode(s) {words.format(survey.named(some))}")
    inside = {identity for own in kept.values() for identity in own}
    return Sifted([pick for pick in picks if pick.place in new], follows, inside)


_REASONS = {
    "repeated": "that another input holds too: {}. The first is kept, or one that is held out.",
    "changed": "whose recording the dataset holds with other labels, keys or encoding: {}. "
    "--append changes no episode. To change them, convert the dataset into a new folder.",
    "taken out": "that were taken out before: {}. To bring one back, name it with --episodes.",
}


class _Looks:
    """Reads some frames of an episode, which is a pick by its place, or held by its identity."""

    def __init__(
        self, editor: Editor, picks: Sequence[Pick], held: Callable[[], Sequence[Pick]]
    ) -> None:
        self._editor, self._picks, self._held = editor, {p.place: p for p in picks}, held
        self._seen = functools.cache(self._look)

    def is_same(self, one: Place, other: Place | str) -> bool:
        return scenes.is_same(self._seen(one)[0], self._seen(other)[0])

    def is_told_alike(self, one: Place, other: Place) -> bool:
        return self._seen(one)[1] == self._seen(other)[1]

    @functools.cached_property
    def _by_identity(self) -> Mapping[str, Pick]:
        return {pick.identity: pick for pick in self._held()}

    def _look(self, name: Place | str) -> tuple[scenes.Scene, str]:
        editor = self._editor
        if isinstance(name, str):
            as_stored = replace(editor.image_options, sizes={})
            editor = Editor(Options(), Edits(), as_stored, False, False)
        pick = self._by_identity[name] if isinstance(name, str) else self._picks[name]
        sample = editor.sample(pick)
        # With nothing to compare, its motion alone decides.
        if sample is None:
            return {}, ""
        return scenes.scene_of(sample.episode, editor.image_options), sample.instruction
