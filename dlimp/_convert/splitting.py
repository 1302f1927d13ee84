"""Holds out a seeded part of the training episodes."""

import hashlib
import math
import os

from dlimp._convert.source import Splits


def hold_out(splits: Splits, root: str, train_proportion: float, seed: int) -> Splits:
    """Both parts keep their order. Only a proportion of 0 leaves nothing to train on."""
    if list(splits) != ["train"]:
        raise ValueError(
            f"{root} has the splits {list(splits)} already. Leave out --train-proportion."
        )
    handles = splits["train"]

    # By name, not by place, so that adding recordings moves few of the others across.
    def lot(number: int) -> bytes:
        handle = handles[number]
        name = (seed, os.path.relpath(handle.path, root), handle.part)
        return hashlib.sha256(ascii(name).encode()).digest()

    # Rounded first, since 100 * 0.29 is just under 29.
    count = max(math.floor(round(len(handles) * train_proportion, 6)), math.ceil(train_proportion))
    ranked = sorted(range(len(handles)), key=lot)
    return {
        "train": [handles[number] for number in sorted(ranked[:count])],
        "val": [handles[number] for number in sorted(ranked[count:])],
    }
