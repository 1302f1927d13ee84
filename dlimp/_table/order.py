"""Random access into shuffled and mixed orders, in constant memory.

A stored position means a place in these orders, so what they return must never change.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

_ROUNDS = 8
# A Feistel network mixes poorly on fewer values than this on each side.
_SMALLEST_SIDE = 4
# The lists of one key take 200 bytes for each row of the grid: 2 MB for 10^8 frames.
_LONGEST_LIST, _KEYS_KEPT = 2**16, 64
_FEWEST_LISTED = 256
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def hashed(key: Any, *parts: Any) -> np.ndarray:
    """A uint64 for each element of the broadcast arguments, by the finaliser of SplitMix64."""
    value = np.array(key, np.uint64, ndmin=1)
    for part in parts:
        value = value + (np.array(part, np.uint64, ndmin=1) + np.uint64(1)) * _GOLDEN
        value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        value ^= value >> np.uint64(31)
    return value


def below(hashes: np.ndarray, limits: Any) -> np.ndarray:
    """Hashes as uniform int64 in `[0, limits)`, for limits of at most 2^32."""
    scaled = (hashes >> np.uint64(32)) * np.asarray(limits, np.uint64)
    return (scaled >> np.uint64(32)).view(np.int64)


def permuted(places: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """The value at each of `places` in the permutation of `range(size)` that its key names.

    One key may stand for all, which is several times quicker.
    """
    height = max(math.isqrt(size - 1) + 1, _SMALLEST_SIDE)
    width = max(-(-size // height), _SMALLEST_SIDE)
    # Few places mean a mixture of many tables, whose lists would crowd each other out.
    is_listed = len(keys) == 1 and len(places) >= _FEWEST_LISTED and height <= _LONGEST_LIST
    listed = _listed_shifts(int(keys[0]), height, width) if is_listed else []
    values = _scrambled(places, height, width, keys, listed)
    # The grid is a little larger than `size`. Following a cycle back inside keeps it one to one.
    while len(outside := np.flatnonzero(values >= size)):
        their_keys = keys if len(keys) == 1 else keys[outside]
        values[outside] = _scrambled(values[outside], height, width, their_keys, listed)
    return values


def _scrambled(
    values: np.ndarray, height: int, width: int, keys: np.ndarray, listed: list[np.ndarray]
) -> np.ndarray:
    left, right = np.divmod(values, width)
    for number in range(_ROUNDS):
        if listed:
            left += listed[number].take(right)
        else:
            left += _shifts(keys, number, right % width, height)
        left, right, height, width = right, left, width, height
    return left % height * width + right % width


def _shifts(keys: Any, number: int, right: np.ndarray, height: int) -> np.ndarray:
    return below(hashed(keys, right * _ROUNDS + number), height)


@functools.lru_cache(_KEYS_KEPT)
def _listed_shifts(key: int, height: int, width: int) -> list[np.ndarray]:
    """Every shift of each round. The lists repeat, so that sums need no wrapping until the end."""
    listed = []
    for number in range(_ROUNDS):
        listed.append(np.tile(_shifts(key, number, np.arange(width), height), (number + 3) // 2))
        height, width = width, height
    return listed


def interleaved(positions: np.ndarray, weights: Sequence[Fraction]) -> tuple[Any, Any]:
    """For each position, which source has its turn, and how many turns that has had before.

    The sources are halved again and again. Each half gets a turn whenever its due share, rounded,
    goes up by one, so that no count is ever off by more than half a turn for each halving.
    """
    sources = np.zeros(len(positions), np.int64)
    if len(weights) == 1 or not len(positions):
        return sources, positions
    middle = len(weights) // 2
    share = (sum(weights[:middle], Fraction()) / sum(weights)).limit_denominator(2**62)
    # Python's integers, since the products outgrow 64 bits.
    due = positions.astype(object) * (2 * share.numerator) + share.denominator
    before, after = (
        ((due + step) // (2 * share.denominator)).astype(np.int64)
        for step in (0, 2 * share.numerator)
    )
    is_first, turns = after > before, np.empty_like(positions)
    sources[is_first], turns[is_first] = interleaved(before[is_first], weights[:middle])
    later, turns[~is_first] = interleaved((positions - before)[~is_first], weights[middle:])
    sources[~is_first] = later + middle
    return sources, turns
