"""Sorts the fields of an episode by how they are shown: as pictures, text or curves."""

import itertools
import math
import re
from dataclasses import dataclass, field

import numpy as np

from dlimp._base.episodes import Column, Episode
from dlimp._base.keys import METADATA, is_depth
from dlimp._base.sources import EpisodeSource
from dlimp._media.headers import format_of, is_raw
from dlimp._tools.cameras import Camera, find_cameras
from dlimp._tools.reading import first_string

# Enough for a humanoid's joints. A wider field without names is an embedding or a point cloud.
_MOST_CURVES = 64
_LONGEST_NOTE = 2000
# Short words must stand alone, or `flange` and `texture` would count.
_INSTRUCTION_WORD = re.compile(
    r".*(language|instruction|caption).*|(lang|(sub)?task|label|text|prompt)s?"
)
# As a key's last word, these make it a fact about an instruction, as in `task_id`.
_REFERRING_WORD = re.compile(r"(u*id|code|file|filename|frame|index|path|split|type|version)s?")

# Each text, and the step from which it holds.
Runs = list[tuple[int, str]]


@dataclass
class Curves:
    # `[length, dimensions]`.
    rows: np.ndarray
    # A label for each dimension: the dataset's name for it, or else its index.
    labels: list[str]


@dataclass
class Scene:
    number: int
    length: int
    cameras: list[Camera]
    instructions: dict[str, Runs] = field(default_factory=dict)
    curves: dict[str, Curves] = field(default_factory=dict)
    # The remaining fields, in words.
    notes: dict[str, Runs] = field(default_factory=dict)
    # The keys among `notes` that hold any string besides `""`.
    strings: list[str] = field(default_factory=list)


def arrange(source: EpisodeSource, number: int, episode: Episode) -> Scene:
    scene, where = Scene(number, episode.length, []), f"Episode {number} ({source.locate(number)})"
    for column in sorted(episode.columns, key=lambda column: column.key):
        key, values, declared = column.key, column.rows, source.schema.fields[column.key]
        width = math.prod(values.shape[1:])
        names = source.schema.names.get(key, [])
        is_too_wide = width > _MOST_CURVES and len(names) != width
        is_per_step = not key.startswith(f"{METADATA}/") and not column.is_constant
        if cameras := find_cameras(source, column, episode.length, where):
            scene.cameras += cameras
        elif column.is_ragged or not values.size or is_too_wide:
            scene.notes[key] = [(0, f"{declared.dtype} {list(declared.shape)}, not shown")]
        elif holds_instructions(column):
            scene.instructions[key] = _runs(values)
        elif values.dtype == object:
            scene.notes[key] = [(step, _shortened(text)) for step, text in _runs(values)]
            if first_string(source, values)[0]:
                scene.strings.append(key)
        elif is_per_step and values.dtype.kind != "c":
            scene.curves[key] = Curves(values.reshape(len(values), width), _labels(column, names))
        else:
            scene.notes[key] = [(0, np.array2string(values[0], formatter={"float_kind": str}))]
    # Colour first, since the first camera stands for the episode.
    scene.cameras.sort(key=lambda camera: is_depth(camera.name))
    return scene


def words_of(key: str) -> list[str]:
    """In lower case and without numbers at their ends: `obs/taskName2` is obs, task and name."""
    parts = re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", key)
    return [word for part in parts if (word := part.lower().rstrip("0123456789"))]


def names_instruction(key: str) -> bool:
    words = words_of(key)
    return any(map(_INSTRUCTION_WORD.fullmatch, words)) and not _REFERRING_WORD.fullmatch(words[-1])


def holds_instructions(column: Column) -> bool:
    if column.rows.dtype != object or column.encoding or not names_instruction(column.key):
        return False
    # TFRecords do not declare their images, and `task/goal` may be one.
    first = next(filter(None, column.rows.flat), b"")
    return not (format_of(first) or is_raw(first))


def text_at(runs: Runs, step: int) -> str:
    return [text for start, text in runs if start <= step][-1]


def _labels(column: Column, names: list[str]) -> list[str]:
    """Names of another count than the dimensions' are those of axes, such as `["motors"]`."""
    indices = list(np.ndindex(column.rows.shape[1:]))
    if len(names) == len(indices):
        return list(names)
    return [str(list(index)) for index in indices] if len(indices) > 1 else [""]


def _runs(values: np.ndarray) -> Runs:
    texts = (b" | ".join(filter(None, row)) for row in values.reshape(len(values), -1))
    return [
        (next(steps)[0], text.decode(errors="replace"))
        for text, steps in itertools.groupby(enumerate(texts), key=lambda pair: pair[1])
    ]


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_NOTE else text[:_LONGEST_NOTE] + "…"
