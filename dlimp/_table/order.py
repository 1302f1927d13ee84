"""Random access into shuffled and mixed orders, in constant memory.

A stored position means a place in these orders, so what they return must never change.
"""

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from dlimp._media import kernels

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


def permuted(places: np.ndarray, size: Any, keys: np.ndarray) -> np.ndarray:
    """The value at each of `places` in the permutation of `range(size)` that its key names.

    One key and one size may stand for all, which is several times quicker.
    """
    height, width = _grid(size)
    # Few places mean a mixture of many tables, whose lists would crowd each other out.
    is_listed = len(keys) == 1 and len(places) >= _FEWEST_LISTED and height <= _LONGEST_LIST
    listed = _listed_shifts(int(keys[0]), int(height), int(width)) if is_listed else []
    values = _scrambled(places, height, width, keys, listed)
    # The grid is a little larger than `size`. Following a cycle back inside keeps it one to one.
    while len(outside := np.flatnonzero(values >= size)):
        their_keys = keys if len(keys) == 1 else keys[outside]
        sides = (side[outside] if np.ndim(side) else side for side in (height, width))
        values[outside] = _scrambled(values[outside], next(sides), next(sides), their_keys, listed)
    return values


def _grid(size: Any) -> tuple[Any, Any]:
    height = np.maximum(np.sqrt(size - 1).astype(np.int64) + 1, _SMALLEST_SIDE)
    return height, np.maximum(-(-size // height), _SMALLEST_SIDE)


def _scrambled(
    values: np.ndarray, height: Any, width: Any, keys: np.ndarray, listed: list[np.ndarray]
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


class ClassTree:
    """As `interleaved`, for many classes of frames, and in an order that a key varies.

    Each node divides its turns between two halves of about equal mass. It takes them in pairs, and
    where each half gets one of a pair, a coin decides which comes first. See also csrc/turns.c.
    """

    def __init__(self, sizes: np.ndarray, masses: np.ndarray) -> None:
        sums, levels, count = np.append(0, np.cumsum(masses)), [np.zeros((3, 0), np.int64)], 0
        low, high = np.array([[0], [len(sizes)]])[:, : len(sizes) - 1]
        while len(low):
            middle = np.searchsorted(sums, half := (sums[low] + sums[high]) / 2).clip(low + 1, high)
            middle = (middle - (sums[middle] - half > half - sums[middle - 1])).clip(
                low + 1, high - 1
            )
            share = (sums[middle] - sums[low]) / np.maximum(sums[high] - sums[low], 1e-300)
            low, high = np.append(low, middle), np.append(middle, high)
            is_node, count = high - low > 1, count + len(middle)
            # A class is the complement of its number, and so negative.
            children = np.where(is_node, count + np.cumsum(is_node) - 1, ~low).reshape(2, -1)
            levels.append(np.array([np.rint(share * 2**32).clip(1, 2**32 - 1), *children], int))
            low, high = low[is_node], high[is_node]
        # For each node: the first half's share, in units of 2^-32, and its two children.
        self._nodes = np.ascontiguousarray(np.concatenate(levels, 1).T)
        # For each class: its first place, its size, and the sides of its grid.
        self._classes = np.stack([np.cumsum(sizes) - sizes, sizes, *_grid(sizes)], 1)
        self._salted: tuple[int | None, Any] = None, None

    def draws(self, turns: np.ndarray, key: int, shuffles: bool) -> tuple[np.ndarray, np.ndarray]:
        """The place of each turn's frame among those of all classes, and the key of its pass."""
        arrays = (self._nodes, self._salts(key), self._classes)
        if found := kernels.take_turns(turns, *arrays, key, shuffles):
            return found
        classes, turns = self._descended(turns, key)
        first, sizes = self._classes[classes, :2].T
        passes, places = np.divmod(turns, sizes)
        keys = hashed(key, classes, passes)
        if shuffles and (many := np.flatnonzero(sizes > 1)).size:
            places[many] = permuted(places[many], sizes[many], keys[many])
        return first + places, keys

    def _descended(self, turns: np.ndarray, key: int) -> tuple[np.ndarray, np.ndarray]:
        """Each turn's class, and how many turns that has had before."""
        u, nodes = np.uint64, np.full(len(turns), 0 if len(self._nodes) else -1)
        turns, low, salts = turns.astype(u), u(2**32 - 1), self._salts(key)
        while len(live := np.flatnonzero(nodes >= 0)):
            (share, *children), salt = self._nodes[nodes[live]].T, salts[nodes[live]]
            is_odd = turns[live] & u(1)
            pair, share = turns[live] - is_odd, share.astype(u)
            due = (pair & low) * share + (salt & low)
            before = (pair >> u(32)) * share + (due >> u(32))
            firsts = (due & low) + share + share >> u(32)
            coin = hashed(salt, pair) >> u(63)
            is_first = np.where(firsts == 1, is_odd == coin, firsts == 2)
            turns[live] = np.where(is_first, before, pair - before) + is_odd * (firsts != 1)
            nodes[live] = np.where(is_first, *children)
        return ~nodes, turns.astype(np.int64)

    def _salts(self, key: int) -> np.ndarray:
        if (salted := self._salted)[0] != key:
            salted = self._salted = key, hashed(key, np.arange(len(self._nodes)))
        return salted[1]
