"""What a dataset remembers of its conversions: the edits that no schema shows, and what is out.

Edits are kept by their effect on each key, from the recording on. So flags that are spelled
otherwise, or spread over several conversions, still compare equal.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dlimp._base.corrections import Turn
from dlimp._write.scenes import Sketch

VERSION = 1
_ANYWAY = "If that is meant, as for a camera that was mounted anew, pass --allow-other-edits."


@dataclass(frozen=True)
class KeyEdit:
    # Its name in the recording.
    source: str
    turn: Turn = field(default_factory=Turn)
    # Whether red and blue are the other way round from how its format is read by default.
    swaps: bool = False
    # None unless it was resized.
    fit: str | None = None

    def then(self, later: "KeyEdit") -> "KeyEdit":
        fit = self.fit if later.fit in (None, "stretch") and self.fit else later.fit
        return KeyEdit(self.source, self.turn.then(later.turn), self.swaps != later.swaps, fit)

    def flags(self) -> str:
        turn = self.turn
        given = {
            f"--rotate {turn.degrees}": turn.degrees,
            "--flip vertical": turn.vertical,
            "--flip horizontal": turn.horizontal,
            "--bgr": self.swaps,
            f"--fit {self.fit}": self.fit,
        }
        return " ".join(flag for flag, is_set in given.items() if is_set) or "no flag"


@dataclass(frozen=True)
class Made:
    """How episodes were made from their recordings. None stands for what does not apply."""

    # By key in the output. One that is absent is as it was recorded.
    keys: Mapping[str, KeyEdit] = field(default_factory=dict)
    last_action: str | None = None
    # The one text that `--instruction` gave them all.
    instruction: str | None = None

    def edit_of(self, key: str) -> KeyEdit:
        return self.keys.get(key, KeyEdit(key))

    def then(self, later: "Made") -> "Made":
        """`later` has every key."""
        keys = {key: self.edit_of(one.source).then(one) for key, one in later.keys.items()}
        return Made(
            {key: one for key, one in keys.items() if one != KeyEdit(key)},
            later.last_action or self.last_action,
            later.instruction or self.instruction,
        )

    def require_like(self, other: "Made", ours: str, theirs: str) -> None:
        """`ours` and `theirs` name the two sets of episodes."""

        def differing(what: str, then: str, now: str) -> ValueError:
            return ValueError(
                f"In {ours}, {what} is made with {then}, but from {theirs} it would be made with "
                f"{now}. Give the flags that make them alike. {_ANYWAY}"
            )

        keys = sorted({*self.keys, *other.keys})
        for key in keys:
            then, now = self.edit_of(key), other.edit_of(key)
            if not (then.fit and now.fit):
                then, now = replace(then, fit=None), replace(now, fit=None)
            if replace(then, source=now.source) != now:
                raise differing(repr(key), then.flags(), now.flags())
            # Another name is harmless, unless the dataset gave that one to another key.
            if then.source != now.source and now.source in (self.edit_of(k).source for k in keys):
                raise differing(repr(key), f"--rename {then.source}={key}", f"{now.source!r}")
        if len({self.last_action, other.last_action} - {None}) > 1:
            flags = (f"--last-action {one.last_action}" for one in (self, other))
            raise differing("the last step", *flags)


@dataclass(frozen=True)
class History:
    # None for a dataset whose conversion noted nothing.
    made: Made | None = None
    # By identity, the episodes that were taken out. A sketch may be empty.
    taken_out: Mapping[str, Sketch] = field(default_factory=dict)
    # Each `--drop` with which recordings were converted, since identities leave those keys out.
    drops: frozenset[tuple[str, ...]] = frozenset()

    def to_json(self) -> dict[str, Any]:
        made = self.made and {
            "keys": {
                key: [one.source, one.turn.to_json(), one.swaps, one.fit]
                for key, one in sorted(self.made.keys.items())
            },
            "last_action": self.made.last_action,
            "instruction": self.made.instruction,
        }
        return {
            "version": VERSION,
            "made": made,
            "taken_out": sorted(self.taken_out),
            "sketches": {name: one for name, one in sorted(self.taken_out.items()) if one},
            "drops": sorted(self.drops),
        }

    def joined(self, others: Iterable["History"]) -> "History":
        """With what those know of their episodes."""
        taken_out, drops = dict(self.taken_out), self.drops
        for other in others:
            taken_out, drops = {**other.taken_out, **taken_out}, drops | other.drops
        return replace(self, taken_out=taken_out, drops=drops)

    @staticmethod
    def from_json(stored: Mapping[str, Any], root: str) -> "History":
        if not stored:
            return History()
        try:
            if stored["version"] != VERSION:
                raise ValueError(f"version {stored['version']!r}, where {VERSION} is known")
            made = stored["made"] and Made(
                {
                    key: KeyEdit(source, Turn.from_json(turn), *rest)
                    for key, (source, turn, *rest) in stored["made"]["keys"].items()
                },
                stored["made"]["last_action"],
                stored["made"]["instruction"],
            )
            sketches = stored.get("sketches", {})
            taken_out = {
                str(name): {key: tuple(one) for key, one in sketches.get(name, {}).items()}
                for name in stored["taken_out"]
            }
            return History(made, taken_out, frozenset(map(tuple, stored.get("drops", ()))))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"The history in the manifest of {root} cannot be read ({error}). Upgrade dlimp, "
                "or copy the dataset again."
            ) from None
