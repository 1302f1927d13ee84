"""Decides which split each episode of a conversion goes to."""

import hashlib
import heapq
import math
import os
from collections.abc import Mapping, Sequence

from dlimp._base.notices import warn_once
from dlimp._write.picks import Pick, Place

Splits = dict[str, list[Pick]]


def assign(
    picks: Sequence[Pick],
    follows: Mapping[Place, Place],
    proportion: float | None,
    seed: int | None,
    held: Mapping[str, int],
) -> Splits:
    """`follows` has those that go wherever another does. `held` counts the dataset's episodes."""
    splits: Splits = {}
    for pick in (pick for pick in picks if pick.place not in follows):
        splits.setdefault(pick.split, []).append(pick)
    if proportion is not None and picks:
        splits = hold_out(splits, proportion, seed or 0, held.get("train", 0), held.get("val", 0))
    elif proportion is None and seed is not None:
        warn_once("--seed does nothing without --train-proportion.")
    for split, own in splits.items():
        if not own and split not in held and proportion not in (0, 1):
            warn_once(f"The split {split} has no episodes, and is left out.")
    split_of = {pick.place: split for split, own in splits.items() for pick in own}
    return {
        split: [pick for pick in picks if split_of[follows.get(pick.place, pick.place)] == split]
        for split, own in splits.items()
        if own
    }


def hold_out(
    splits: Splits, train_proportion: float, seed: int, train: int = 0, val: int = 0
) -> Splits:
    """Both parts keep their order. `train` and `val` episodes have their places already.

    It goes through the episodes as they were recorded, and holds one more out whenever the
    proportion calls for that. So later ones never bring an earlier one back from `val`.
    """
    if list(splits) != ["train"]:
        root = next(own[0].input.root for split, own in splits.items() if split != "train")
        raise ValueError(
            f"{root} has the splits {list(splits)} already. Leave out --train-proportion."
        )
    picks = splits["train"]

    def lot(pick: Pick) -> int:
        # The first input's episodes draw as they do alone.
        prefix = () if pick.input == picks[0].input else (pick.input.name,)
        name = (seed, *prefix, os.path.relpath(pick.handle.path, pick.input.root), pick.handle.part)
        return int.from_bytes(hashlib.sha256(ascii(name).encode()).digest(), "big")

    def for_training(count: int) -> int:
        """Only a proportion of 0 leaves none. Rounded first, since 100 * 0.29 is just under 29."""
        return max(math.floor(round(count * train_proportion, 6)), math.ceil(train_proportion))

    kept: list[tuple[int, int]] = []
    for number, pick in enumerate(picks):
        heapq.heappush(kept, (-lot(pick), number))
        if train + len(kept) > for_training(train + val + number + 1):
            heapq.heappop(kept)
    numbers = {number for _, number in kept}
    return {
        "train": [pick for number, pick in enumerate(picks) if number in numbers],
        "val": [pick for number, pick in enumerate(picks) if number not in numbers],
    }
