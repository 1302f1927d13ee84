"""The part of an image that is resampled: its top, left, bottom and right, where 0 to 1 is all.

What a box takes in beyond the image is black.
"""

import math
from typing import Any

import numpy as np

from dlimp._numeric import arrays

WHOLE_IMAGE = (0.0, 0.0, 1.0, 1.0)
# By the axis that they flip.
FLIPPED = ((1.0, 0.0, 0.0, 1.0), (0.0, 1.0, 1.0, 0.0))
FITS = ("stretch", "pad", "crop")


def read_fit(fit: Any) -> str:
    if not isinstance(fit, str) or fit not in FITS:
        raise ValueError(f"fit must be one of {FITS}. Got {fit!r}.")
    return fit


def fitted(source: Any, size: Any, fit: str) -> Any:
    """The box `[4]` that gives a `source` height and width the shape of `size`, in float64."""
    xp = arrays.library_of(source, size)
    source, size = (xp.astype(sides, np.float64) for sides in (source, size))
    if fit == "pad":
        inner, before = letterbox(source, size)
        return xp.concatenate([-before / inner, (size - before) / inner], 0)
    ratios = source / size
    share = (xp.minimum(ratios[0], ratios[1]) if fit == "crop" else ratios) / ratios
    return xp.concatenate([(1 - share) / 2, (1 + share) / 2], 0)


def letterbox(source: Any, size: Any) -> tuple[Any, Any]:
    """The sides of the picture, and of the bars above and left of it. It rounds as openpi does."""
    xp, ratios = arrays.library_of(source, size), source / size
    inner = xp.maximum(source / xp.maximum(ratios[0], ratios[1]) // 1, 1)
    return inner, (size - inner) // 2


def crop_at(quantiles: Any, scale: Any, ratio: Any) -> Any:
    """Boxes `[N, 4]`, from the quantiles `[N, 4]` of their area, aspect and position."""
    xp = arrays.library_of(quantiles)
    area, aspect, position = quantiles[:, :1], quantiles[:, 1:2], quantiles[:, 2:]
    area = area * (scale[1] - scale[0]) + scale[0]
    low, high = (math.log(bound) for bound in ratio)
    # Height is sqrt(area / ratio) and width is sqrt(area * ratio).
    slopes, lowest = np.array([[low - high, high - low], [-low, low]], np.float32)
    stretch = xp.exp(aspect * slopes + lowest)
    sides = xp.minimum(xp.sqrt(area * stretch), 1.0)
    starts = position * (1 - sides)
    return xp.concatenate([starts, xp.minimum(starts + sides, 1.0)], 1)


def within(outer: Any, inner: Any) -> Any:
    """Boxes `[N, 4]` that were drawn on the result of the box `outer`, as parts of its source."""
    xp = arrays.library_of(outer, inner)
    start, sides = (xp.concatenate([pair, pair], 0) for pair in (outer[:2], outer[2:] - outer[:2]))
    return start + inner * sides
