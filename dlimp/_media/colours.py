"""The colour adjustments of csrc/colour.h, for NumPy and JAX."""

from typing import Any

import numpy as np

from dlimp._media.augmentation import Adjustment


def adjusted(xp: Any, image: Any, adjustment: Adjustment, amount: Any) -> Any:
    """`xp` is the library of a float `[H, W, C]`. Alpha is left alone."""
    count = image.shape[2] - (image.shape[2] in (2, 4))
    colours = image[..., :count]
    high = colours.max(2, keepdims=True)
    spread = high - colours.min(2, keepdims=True)
    if adjustment == Adjustment.BRIGHTNESS:
        colours = colours + amount
    elif adjustment == Adjustment.CONTRAST:
        colours = colours * amount + colours.mean((0, 1)) * (1 - amount)
    elif adjustment == Adjustment.SATURATION:
        colours = high - (high - colours) * xp.minimum(amount, high / xp.maximum(spread, 1e-20))
    elif count == 3:
        r, g, b = xp.split(colours, 3, 2)
        # Never compared with `high`, which XLA may compute anew with other rounding.
        not_red = xp.where(g < b, 4 * spread + r - g, 2 * spread + b - r)
        hue = xp.where((r < g) | (r < b), not_red, g - b)
        sixths = hue / xp.maximum(spread, 1e-20) + 6 * amount
        # A channel is full within a sixth of a turn of its own hue, and fades over the next sixth.
        distance = xp.abs((sixths - np.array([0, 2, 4], np.float32) + 3) % 6 - 3)
        colours = high - spread * xp.clip(distance - 1, 0, 1)
    return xp.concatenate([colours, image[..., count:]], 2)
