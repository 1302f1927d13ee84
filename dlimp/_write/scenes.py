"""Tells one motion in another scene from the same recording in another encoding."""

import base64
import re
from collections.abc import Mapping

import numpy as np
from PIL import Image

from dlimp._base.episodes import Column, Episode
from dlimp._base.keys import METADATA
from dlimp._media import decoding, images
from dlimp._media.images import ImageOptions

# For each view of a picture: its mode, the most cells on a side, the least pixels on a cell's side,
# and by how many levels a codec may move a cell. Codecs lose most in small cells, and in colour.
# Histories store the first view, so it must never change.
_VIEWS = (
    ("RGB", 6, 8, 12),
    ("RGB", 1, 1, 5),
    ("RGB", 16, 8, 16),
    ("L", 32, 4, 24),
    ("RGB", 160, 5, 56),
)
# As a share of the greatest depth. Video stores depth in fewer bits.
_DEPTH_TOLERANCE = 0.02
_MEASURED = -1
_MOST_SKETCHED_VALUES = 128
_NO_SCENE = re.compile(
    "reward|return|discount|done|success|time|index|label|annotation|task|valid|score|quality",
    re.IGNORECASE,
)
# By key, step and view, some values, and how far another's may be from them.
Scene = Mapping[tuple[str, int, int], tuple[np.ndarray, float]]
# The little of a scene that a dataset keeps of an episode that was taken out, by key.
Sketch = Mapping[str, tuple[int, float, str]]


def sampled_steps(length: int) -> list[int]:
    """They are the same for two lengths, since one episode may have lost its last step."""
    return [0, *(2**power for power in range((length - 1).bit_length()))]


def scene_of(episode: Episode, options: ImageOptions) -> Scene:
    """Its pictures as they would be stored, and its measurements."""
    scene = {}
    for column in episode.columns:
        for step in sampled_steps(len(column.rows)):
            row = Column(column.path, column.rows[step : step + 1], False)
            if images.holds_images(row):
                for number, view in enumerate(_views(images.encode(row, options)[0][0])):
                    scene[column.key, step, number] = view
            elif _is_measured(column):
                values = np.nan_to_num(row.rows.astype(np.float64)).ravel()
                # A conversion may have cast them.
                scene[column.key, step, _MEASURED] = (
                    values,
                    1e-6 * float(abs(values).max(initial=0)),
                )
    return scene


def is_same(one: Scene, other: Scene) -> bool:
    return all(
        one[name][0].size != other[name][0].size
        or abs(one[name][0] - other[name][0]).max(initial=0) <= one[name][1]
        for name in one.keys() & other.keys()
    )


def sketch_of(scene: Scene) -> Sketch:
    return {
        key: (view, tolerance, base64.b64encode(values.astype("<f4").tobytes()).decode())
        for (key, step, view), (values, tolerance) in scene.items()
        if step == 0 and view in (0, _MEASURED) and values.size <= _MOST_SKETCHED_VALUES
    }


def from_sketch(sketch: Sketch) -> Scene:
    return {
        (key, 0, view): (np.frombuffer(base64.b64decode(text), "<f4"), tolerance)
        for key, (view, tolerance, text) in sketch.items()
    }


def _is_measured(column: Column) -> bool:
    """Whole numbers about a whole episode are its labels."""
    kinds = "f" if column.path[0] == METADATA else "fiu"
    return column.rows.dtype.kind in kinds and not _NO_SCENE.search(column.key)


def _views(string: bytes) -> list[tuple[np.ndarray, float]]:
    if not string:
        return []
    image = decoding.opened(string)
    is_depth = image.mode.startswith("I")
    if not is_depth and image.mode not in ("RGB", "L"):
        return []
    views = []
    for mode, most, least, levels in _VIEWS:
        width, height = (max(1, min(most, side // least)) for side in image.size)
        cells = image.convert("F" if is_depth else mode)
        values = np.asarray(cells.resize((width, height), Image.Resampling.BOX), np.float32).ravel()
        views.append((values, _DEPTH_TOLERANCE * float(values.max()) if is_depth else levels))
    return views
