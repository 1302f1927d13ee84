"""Sorts the fields of an episode by how they are shown: as pictures, text or curves."""

import itertools
import math
import re
from dataclasses import dataclass, field

import numpy as np

from dlimp._base.episodes import Episode
from dlimp._base.keys import METADATA, is_depth
from dlimp._base.sources import EpisodeSource
from dlimp._tools.cameras import Camera, find_cameras

# Enough for a humanoid's joints. A wider field is an embedding or a point cloud.
_MOST_CURVES = 64
_LONGEST_TEXT = 2000
_INSTRUCTION = re.compile(r"lang|instruction|task|label|caption|(?<!con)text", re.IGNORECASE)

# Each text, and the step from which it holds.
Runs = list[tuple[int, str]]


@dataclass
class Scene:
    number: int
    length: int
    cameras: list[Camera]
    instructions: dict[str, Runs] = field(default_factory=dict)
    # `[length, dimensions]`.
    curves: dict[str, np.ndarray] = field(default_factory=dict)
    # The remaining fields, in words.
    notes: dict[str, Runs] = field(default_factory=dict)


def arrange(source: EpisodeSource, number: int, episode: Episode) -> Scene:
    scene, where = Scene(number, episode.length, []), f"Episode {number} ({source.locate(number)})"
    for column in sorted(episode.columns, key=lambda column: column.key):
        key, values, declared = column.key, column.rows, source.schema.fields[column.key]
        width = math.prod(values.shape[1:])
        is_per_step = not key.startswith(f"{METADATA}/") and not column.is_constant
        if cameras := find_cameras(source, column, episode.length, where):
            scene.cameras += cameras
        elif column.is_ragged or not values.size or width > _MOST_CURVES:
            scene.notes[key] = [(0, f"{declared.dtype} {list(declared.shape)}, not shown")]
        elif values.dtype == object:
            is_instruction = _INSTRUCTION.search(key.removeprefix(METADATA)) is not None
            (scene.instructions if is_instruction else scene.notes)[key] = _runs(values)
        elif is_per_step and values.dtype.kind != "c":
            scene.curves[key] = values.reshape(len(values), width).astype(np.float64)
        else:
            scene.notes[key] = [(0, np.array2string(values[0], precision=5))]
    # Colour first, since the first camera stands for the episode.
    scene.cameras.sort(key=lambda camera: is_depth(camera.name))
    return scene


def text_at(runs: Runs, step: int) -> str:
    return [text for start, text in runs if start <= step][-1]


def _runs(values: np.ndarray) -> Runs:
    texts = (b" | ".join(filter(None, row)) for row in values.reshape(len(values), -1))
    return [
        (next(steps)[0], _shortened(text.decode(errors="replace")))
        for text, steps in itertools.groupby(enumerate(texts), key=lambda pair: pair[1])
    ]


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"
