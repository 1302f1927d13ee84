"""Finds the episodes of an append or a merge that the output has already, or has had."""

import collections
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from dlimp._base.keys import joined
from dlimp._base.names import TRAIN
from dlimp._base.notices import warn_once
from dlimp._base.sources import ORIGIN, Options
from dlimp._write import scenes, survey, tags
from dlimp._write.edits import Editor, Edits
from dlimp._write.history import History
from dlimp._write.identity import recording_of
from dlimp._write.picks import Pick, Place

# If more are taken out at once, no frames are read, and their motion alone stands for them.
_MOST_SKETCHED = 1000
# A scene takes a few megabytes.
_KEPT_SCENES = 64
_REASONS = {
    "repeated": "that another input holds too: {}. The first is kept, or one that is held out.",
    "changed": "whose recording the dataset holds with other labels, keys or encoding: {}. "
    "--append changes no episode. To change them, convert the dataset into a new folder.",
    "taken out": "that were taken out before: {}. To bring one back, name it with --episodes.",
}


@dataclass(frozen=True)
class Sifted:
    picks: list[Pick]
    # Some may repeat another, as under a second instruction, and so must share its split.
    follows: dict[Place, Place] = field(default_factory=dict)
    # All that the output will hold.
    identities: set[str] = field(default_factory=set)


def _identities(picks: Sequence[Pick], editors: Sequence[Editor], workers: int) -> list[list[str]]:
    """Each has the one that it was given, if any, and that of what it holds for each editor."""
    found = [survey.for_each(editor.identify, picks, workers) for editor in editors]
    return [
        # Only its files tell a damaged episode from others.
        [*filter(None, [pick.identity, *own])] or [tags.contents_of(pick.input.kind, pick.handle)]
        for pick, *own in zip(picks, *found, strict=True)
    ]


def to_keep_out(
    taken_out: Sequence[Pick], held: Collection[str], editor: Editor, workers: int
) -> dict[str, scenes.Sketch]:
    """What a dataset remembers of these, by identity."""
    found = iter(_identities([pick for pick in taken_out if not pick.identity], [editor], workers))
    identities = [pick.identity or next(found)[0] for pick in taken_out]
    if stay := [pick for pick, own in zip(taken_out, identities, strict=True) if own in held]:
        warn_once(
            f"The dataset holds {survey.named(stay)} already, or a copy, and --append takes "
            "nothing out. To do that, convert the dataset into a new folder with --exclude."
        )
    if len(taken_out) > _MOST_SKETCHED:
        return {identity: {} for identity in identities}
    sketches = survey.for_each(functools.partial(_sketch, editor), taken_out, workers)
    return dict(zip(identities, sketches, strict=True))


def _sketch(editor: Editor, pick: Pick) -> scenes.Sketch:
    return scenes.sketch_of(_seen_by(editor, pick)[0])


def _seen_by(editor: Editor, pick: Pick) -> tuple[scenes.Scene, str]:
    """Its scene and instruction. Those of a damaged episode are empty, and so like any other."""
    if (sample := editor.sample(pick)) is None:
        return {}, ""
    return scenes.scene_of(sample.episode, editor.image_options), sample.instruction


def sift(
    picks: Sequence[Pick],
    held: Collection[str],
    held_picks: Callable[[], Sequence[Pick]],
    history: History,
    editor: Editor,
    workers: int,
    *,
    appends: bool,
) -> Sifted:
    """`held` are the identities of the dataset's episodes. A merge keeps one input's own copies."""
    own_drop = tuple(sorted({*editor.options.drop} - {joined(ORIGIN)}))
    drops = dict.fromkeys([own_drop, *sorted(history.drops or [()])])
    editors = [replace(editor, options=replace(editor.options, drop=drop)) for drop in drops]
    known = dict(zip((p.place for p in picks), _identities(picks, editors, workers), strict=True))
    in_input = collections.defaultdict(set)
    for (one, *_), identities in known.items():
        in_input[one].update(identities)
    look = _Looks(editor, picks, held_picks)
    # For each recording, its identities in the output, each with its place, or None if it is held.
    kept: dict[str, dict[str, Place | None]] = collections.defaultdict(dict)
    for identity in held:
        kept[recording_of(identity)][identity] = None
    # One that is among the picks has not been changed, so others with its motion are other takes.
    unseen_out = collections.defaultdict(list)
    for identity in {*history.taken_out}.difference(*in_input.values()):
        unseen_out[recording_of(identity)].append(scenes.from_sketch(history.taken_out[identity]))
    new, follows, left_out = set(), dict[Place, Place](), collections.defaultdict(list)

    # An episode that is held out anywhere stays held out.
    for pick in sorted(picks, key=lambda pick: pick.split == TRAIN):
        own = known[pick.place]
        others = {i: at for one in own for i, at in kept[recording_of(one)].items()}
        others = {i: at for i, at in others.items() if appends or not at or at[0] != pick.input}
        suspects = {i: at for i, at in others.items() if i not in in_input[pick.input]}
        alike = (at or i for i, at in suspects.items() if look.is_same(pick.place, at or i))
        is_out = not history.taken_out.keys().isdisjoint(own) or any(
            scenes.is_same(look.scene(pick.place), sketched)
            for identity in own
            for sketched in unseen_out[recording_of(identity)]
        )
        if not others.keys().isdisjoint(own):
            left_out["" if appends else "repeated"].append(pick)
        elif is_out and not pick.is_named:
            left_out["taken out"].append(pick)
        elif (first := next(alike, None)) is None:
            new.add(pick.place)
            # A copy that lost much in its encoding passes for another scene.
            for at in (at for at in suspects.values() if at and in_input[at[0]].isdisjoint(own)):
                follows.setdefault(pick.place, follows.get(at, at))
            for identity in own:
                kept[recording_of(identity)][identity] = pick.place
        elif not (appends or isinstance(first, str) or look.is_told_alike(first, pick.place)):
            new.add(pick.place)
            follows[pick.place] = follows.get(first, first)
        else:
            left_out["changed" if appends else "repeated"].append(pick)
    for reason, words in _REASONS.items():
        if some := left_out[reason]:
            warn_once(f"Left out {len(some):,} episode(s) {words.format(survey.named(some))}")
    inside = {identity for own in kept.values() for identity in own}
    return Sifted([pick for pick in picks if pick.place in new], follows, inside)


class _Looks:
    """Reads some frames of an episode, which is a pick by its place, or held by its identity."""

    def __init__(
        self, editor: Editor, picks: Sequence[Pick], held: Callable[[], Sequence[Pick]]
    ) -> None:
        self._editor, self._picks, self._held = editor, {p.place: p for p in picks}, held
        self._seen = functools.lru_cache(_KEPT_SCENES)(self._look)

    def scene(self, name: Place | str) -> scenes.Scene:
        return self._seen(name)[0]

    def is_same(self, one: Place, other: Place | str) -> bool:
        return scenes.is_same(self.scene(one), self.scene(other))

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
        return _seen_by(editor, pick)
