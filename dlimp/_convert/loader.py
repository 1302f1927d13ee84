"""A worker's job: from a handle to an episode that the writers take."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from dlimp._convert import time_axis
from dlimp._convert.frames import FrameEditor
from dlimp._convert.kinds import KINDS, source_of
from dlimp._convert.source import Handle, Key, is_selected, say
from dlimp._core.key_names import METADATA
from dlimp._writing import images
from dlimp._writing.notices import notice

# How many episodes are searched for the keys that globs name.
_SEARCHED = 200


@dataclass(frozen=True)
class Edits:
    """The globs given to each flag of the same name."""

    drop: Sequence[str] = ()
    metadata: Sequence[str] = ()
    bgr: Sequence[str] = ()
    float32: Sequence[str] = ()


@dataclass(frozen=True)
class Loader:
    kind: str
    edits: Edits
    image_options: images.ImageOptions
    # Whether the user gave `--image-format`, and `--jpeg-quality`.
    forces_format: bool
    forces_quality: bool
    last_action: str | None

    def __call__(self, handle: Handle) -> dict[str, Any]:
        edits, fields = self.edits, {}
        # For each key, whether `--bgr` and `--float32` have anything to act on.
        has_colour, has_floats = {}, {}
        for key, value in source_of(self.kind).read(handle):
            if is_selected(key, edits.drop):
                continue
            swaps = is_selected(key, edits.bgr)
            editor = FrameEditor(
                key, self.image_options, swaps, self.forces_format, self.forces_quality
            )
            value = editor(value() if callable(value) else value)
            has_colour[key], has_floats[key] = editor.has_colour, _holds_floats(value)
            if has_floats[key] and is_selected(key, edits.float32):
                value = np.asarray(value, np.float32)
            is_moved = is_selected(key, edits.metadata) and key[0] != METADATA
            place = (METADATA, *key) if is_moved else key
            if place in fields:
                raise _collision(place)
            fields[place] = value
        for glob in _idle(edits.bgr, has_colour):
            raise ValueError(
                f"--bgr {glob!r} matches no colour frames: JPEGs, PNGs, or arrays of shape "
                "[T, H, W, 3] or [T, 3, H, W]. Name a camera, or leave the flag out."
            )
        for glob in _idle(edits.float32, has_floats):
            notice(f"--float32 {glob!r} does nothing, since it matches no floats.")
        kind = KINDS[self.kind]
        fields = time_axis.align(fields) if kind.is_loose else fields
        if kind.may_end_on_observation:
            fields = time_axis.even_out(fields, self.last_action)
        return _nested(fields)

    def require_matches(self, handles: Sequence[Handle]) -> None:
        """A misspelled glob would otherwise do nothing, in silence."""
        unmatched = [(flag, glob) for flag, globs in asdict(self.edits).items() for glob in globs]
        keys: set[Key] = set()
        for handle in handles[:_SEARCHED] if unmatched else ():
            # A bad episode is reported when it is converted.
            with contextlib.suppress(OSError, ValueError):
                keys.update(key for key, _ in source_of(self.kind).read(handle))
            unmatched = [(f, g) for f, g in unmatched if not any(is_selected(k, [g]) for k in keys)]
            if not unmatched:
                return
        for flag, glob in unmatched if keys else ():
            problem = f"--{flag} {glob!r} matches no key"
            if len(handles) <= _SEARCHED:
                raise ValueError(f"{problem}. The keys are {sorted(map('/'.join, keys))}.")
            say(f"{problem} in the first {_SEARCHED} episodes.")


def _holds_floats(value: Any) -> bool:
    is_frames = isinstance(value, list) and value and isinstance(value[0], bytes | str)
    return not is_frames and np.asarray(value).dtype.kind == "f"


def _idle(globs: Sequence[str], is_fitting: dict[Key, bool]) -> list[str]:
    """The globs that match some keys, but no fitting one."""
    matches = {
        g: [fits for key, fits in is_fitting.items() if is_selected(key, [g])] for g in globs
    }
    return [glob for glob, fits in matches.items() if fits and not any(fits)]


def _nested(fields: dict[Key, Any]) -> dict[str, Any]:
    if both := {key[:depth] for key in fields for depth in range(1, len(key))} & set(fields):
        raise _collision(min(both))
    episode: dict[str, Any] = {}
    for key, value in fields.items():
        node = episode
        for name in key[:-1]:
            node = node.setdefault(name, {})
        node[key[-1]] = value
    return episode


def _collision(key: Iterable[str]) -> ValueError:
    return ValueError(f"Two fields claim the key {'/'.join(key)!r}. Rename one of them.")
