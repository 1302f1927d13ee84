"""Which cameras were recorded turned, or with red and blue swapped, and how to set them right."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlimp._base.keys import Key, is_selected

_WAYS = ("vertical", "horizontal")


@dataclass(frozen=True)
class Turn:
    """A clockwise rotation, and then flips."""

    degrees: int = 0
    vertical: bool = False
    horizontal: bool = False

    def __bool__(self) -> bool:
        return self != Turn()

    def __call__(self, pixels: np.ndarray, axes: tuple[int, int] = (0, 1)) -> np.ndarray:
        """`axes` are those of the height and the width."""
        flipped = [
            a for a, flips in zip(axes, (self.vertical, self.horizontal), strict=True) if flips
        ]
        return np.flip(np.rot90(pixels, -self.degrees // 90, axes), tuple(flipped))

    @property
    def is_upending(self) -> bool:
        return self.degrees == (0 if self.vertical else 180)

    def then(self, other: "Turn") -> "Turn":
        """The plainest turn that does what the two do in a row."""
        probe = np.arange(6).reshape(2, 3)
        plain = [Turn(degrees) for degrees in (0, 90, 180, 270)]
        flipped = [Turn(degrees, way, not way) for degrees in (0, 90) for way in (True, False)]
        return next(t for t in plain + flipped if np.array_equal(t(probe), other(self(probe))))

    def to_json(self) -> list[Any]:
        return [self.degrees, self.vertical, self.horizontal]

    @staticmethod
    def from_json(stored: Any) -> "Turn":
        degrees, *flips = stored or Turn().to_json()
        if degrees not in (0, 90, 180, 270) or [type(flip) for flip in flips] != [bool, bool]:
            raise ValueError(f"a turn is like [180, false, false]. Got {stored!r}.")
        return Turn(int(degrees), *flips)


@dataclass(frozen=True)
class Corrections:
    """`bgr`, `rotate` and `flip`, of `from_path` and of `dlimp convert`."""

    bgr: Sequence[str] = ()
    # Globs, with degrees clockwise, and with "vertical" or "horizontal".
    rotate: Sequence[tuple[str, int]] = ()
    flip: Sequence[tuple[str, str]] = ()
    # Whether to leave the colours alone even in the layouts that are known to swap them.
    no_bgr: bool = False

    @staticmethod
    def read(bgr: Any, rotate: Any, flip: Any) -> "Corrections":
        """From the arguments of `from_path`."""
        globs = ["*"] if bgr is True else [bgr] if isinstance(bgr, str) else bgr or []
        if not isinstance(globs, list | tuple | set) or not all(isinstance(g, str) for g in globs):
            raise ValueError(f"bgr takes True, False, a glob or a list of globs. Got {bgr!r}.")
        rotations, flips = _by_glob(rotate), _by_glob(flip)
        if any(degrees not in range(-270, 271, 90) for _, degrees in rotations):
            raise ValueError(f"rotate takes 90, 180 or 270, or {{glob: degrees}}. Got {rotate!r}.")
        if any(way not in _WAYS for _, way in flips):
            raise ValueError(f"flip takes one of {_WAYS}, or {{glob: way}}. Got {flip!r}.")
        rotations = [(glob, int(degrees) % 360) for glob, degrees in rotations]
        return Corrections(sorted(globs), rotations, flips, bgr is False)

    def to_json(self) -> dict[str, Any]:
        """Only what was given, since the id of a source covers this."""
        given = {"bgr": self.bgr, "rotate": self.rotate, "flip": self.flip, "no_bgr": self.no_bgr}
        return {name: value for name, value in given.items() if value}

    def globs(self) -> dict[str, Sequence[str]]:
        """By argument."""
        return {
            "bgr": self.bgr,
            "rotate": [glob for glob, _ in self.rotate],
            "flip": [glob for glob, _ in self.flip],
        }

    def selects(self, key: Key, globs: Sequence[str]) -> bool:
        return is_selected(key, globs)

    def changes(self, key: Key) -> bool:
        return any(self.selects(key, globs) for globs in self.globs().values())

    def turn_of(self, key: Key) -> Turn:
        # The first glob that matches decides, so the one for all images goes last.
        rotations = sorted(self.rotate, key=lambda pair: pair[0] == "*")
        degrees = next((degrees for glob, degrees in rotations if self.selects(key, [glob])), 0)
        flips = {way for glob, way in self.flip if self.selects(key, [glob])}
        return Turn(degrees, *(way in flips for way in _WAYS))


def _by_glob(given: Any) -> list[tuple[str, Any]]:
    by_glob = given if isinstance(given, Mapping) else {"*": given} if given else {}
    return [
        (str(glob), value)
        for glob, values in by_glob.items()
        for value in (values if isinstance(values, list | tuple) else [values])
    ]
