"""Tells one motion in another scene from the same recording in another encoding."""

import re
from collections.abc import Mapping

import numpy as np
from PIL import Image

from dlimp._base.episodes import Column, Episode
from dlimp._media import images
from dlimp._media.images import ImageOptions

# For each view of a picture: its mode, the most cells on a side, the least pixels on a cell's side,
# and by how many levels a codec may move a cell. Codecs lose most in small cells, and in colour.
_VIEWS = (("RGB", 1, 1, 5), ("RGB", 16, 8, 16), ("L", 32, 4, 24))
_NO_SCENE = re.compile("reward|return|discount|done|success|time", re.IGNORECASE)
# By key and step, some values, and how far another's may be from them.
Scene = Mapping[tuple[str, int, int], tuple[np.ndarray, float]]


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
            elif row.rows.dtype.kind == "f" and not _NO_SCENE.search(column.key):
                values = np.nan_to_num(row.rows.astype(np.float64)).ravel()
                # A conversion may have cast them.
                scene[column.key, step, -1] = values, 1e-6 * abs(values).max(initial=0)
    return scene


def is_same(one: Scene, other: Scene) -> bool:
    return all(
        one[name][0].shape != other[name][0].shape
        or abs(one[name][0] - other[name][0]).max(initial=0) <= one[name][1]
        for name in one.keys() & other.keys()
    )


def _views(string: bytes) -> list[tuple[np.ndarray, float]]:
    if not string or (image := images.opened(string)).mode not in ("RGB", "L"):
        return []
    views = []
    for mode, most, least, tolerance in _VIEWS:
        width, height = (max(1, min(most, side // least)) for side in image.size)
        cells = image.convert(mode).resize((width, height), Image.Resampling.BOX)
        views.append((np.asarray(cells, np.int16), float(tolerance)))
    return views
