"""Finds episodes that can be read, but look like failed recordings.

Each is reduced to a few numbers as it is read. Most rules then compare it with the others, since
what is usual in a dataset is no sign of failure.
"""

import collections
import functools
import hashlib
import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dlimp._base.episodes import Episode
from dlimp._base.keys import INSTRUCTION
from dlimp._base.notices import warn_once
from dlimp._base.wording import counted

_ACTION = re.compile(r"(^|/)actions?($|[/._])")
_BOOKKEEPING = re.compile(r"time|stamp|index|(\b|_)(id|t|step)\b|reward|discount|embedding")
# These are noisy even at rest.
_NO_POSITION = re.compile(r"vel|acc|effort|force|torque|wrench|current", re.IGNORECASE)
# These are dark or still by nature.
_NO_VIEW = re.compile(r"goal|target|mask|seg|depth|tactile|gelsight")
_INSTRUCTION = re.compile(r"(\b|_)(lang|language|instruction|task|prompt|caption)s?(\b|_)")
# A wider key is an image, an embedding or a point cloud.
_MOST_DIMENSIONS = 256

# A thumbnail's cells along a side, and the pixels sampled along a cell's.
_CELLS, _SAMPLES = 16, 8
# In levels of 255. Compression alone changes a cell by less than `_NOISE`.
_DARK, _NOISE, _REENCODED = 12, 6, 8
# Fewer steps show neither motion nor its lack, and fewer episodes show nothing to be usual.
_FEWEST_STEPS, _FEWEST_EPISODES = 5, 5
_LONG_FREEZE = 60
# Shares of the distance that a dimension usually covers in an episode.
_AT_REST, _MOVING, _JUMP = 0.05, 0.25, 0.5
# Bounds the search for a duplicate among episodes that differ only in their pictures.
_MOST_COMPARED = 200

# A split, and a position in it.
Place = tuple[str, int]


def thumbnail(key: str, image: np.ndarray) -> np.ndarray | None:
    """The brightness of each cell of a grid, if `image` is a camera's ordinary picture."""
    if image.dtype != np.uint8 or _NO_VIEW.search(key.lower()):
        return None
    rows, columns = map(_sampled_along, image.shape[:2])
    cells = image.take(rows, 0).take(columns, 1)[..., :3].reshape(_CELLS, len(rows) // _CELLS, -1)
    sums = np.add.reduce(cells, 1, np.float32).reshape(_CELLS**2, -1)
    return sums.dot(np.ones(sums.shape[1], np.float32)) / (cells.size // _CELLS**2)


@functools.cache
def _sampled_along(side: int) -> np.ndarray:
    count = _CELLS * min(_SAMPLES, -(-side // _CELLS))
    return np.arange(count) * side // count


@dataclass(slots=True)
class Summary:
    # The key and number of each dimension of the positions and of the actions.
    layout: tuple[tuple[str, ...], ...]
    length: int
    # How far each dimension ranges, of the positions or else of the actions.
    reach: np.ndarray
    # See `_largest_changes`.
    changes: np.ndarray
    has_instruction: bool
    # The cameras that show anything, and those that show only noise, which padding never has.
    lit: set[str] = field(default_factory=set)
    covered: set[str] = field(default_factory=set)
    # For each stretch in which a picture stands still: what to say, and the reach meanwhile.
    freezes: list[tuple[str, np.ndarray]] = field(default_factory=list)
    can_be_at_rest: bool = True
    reasons: list[str] = field(default_factory=list)
    # What a copy would share: a digest of its values, and a few small pictures.
    likeness: tuple[bytes, np.ndarray] | None = None


def summarised(episode: Episode, cameras: Mapping[str, Sequence[np.ndarray | None]]) -> Summary:
    """`cameras` has a thumbnail for each step, or None where the image is missing."""
    numbers, text = _numbers(episode), _instruction(episode)
    actions = [key for key in numbers if _ACTION.search(key.lower())]
    states = [key for key in numbers if key not in actions and not _NO_POSITION.search(key)]
    moving = states or actions
    layout = tuple(
        tuple(f"{key}[{i}]" for key in keys for i in range(numbers[key].shape[1]))
        for keys in (moving, actions)
    )

    def joined(keys: Iterable[str]) -> np.ndarray:
        return np.hstack([np.zeros((episode.length, 0)), *(numbers[key] for key in keys)])

    # The last step often only pads the episode with zeros.
    positions = joined(moving)[:-1]
    # At rest, an angle near 180 degrees flickers between the ends of its range.
    may_be_angle = np.abs(positions).max(0, initial=0) < 3.15
    positions = np.where(may_be_angle, np.unwrap(positions, axis=0), positions)
    changes = _largest_changes(joined(actions)[:-1])
    summary = Summary(layout, episode.length, _reach(positions), changes, bool(text))
    summary.can_be_at_rest = bool(moving) and episode.length >= _FEWEST_STEPS
    black, samples = np.zeros(_CELLS**2, np.float32), []
    for key, thumbnails in sorted(cameras.items()):
        frames = np.stack([black if one is None else one for one in thumbnails])
        _watch(summary, key, frames, positions)
        # Constant actions can be a steady speed.
        if not states and np.ptp(frames, axis=0).max() > _NOISE:
            summary.can_be_at_rest = False
        if key in summary.lit:
            samples.append(_sampled(frames))
    # Episodes in which nothing happens are alike without being copies.
    if summary.reach.any() or any(np.ptp(one, axis=0).max() > _REENCODED for one in samples):
        digest = hashlib.sha256(repr((episode.length, text, sorted(summary.lit))).encode())
        digest.update(joined(numbers).astype(np.float32).tobytes())
        for rows in _wide_arrays(episode, cameras):
            digest.update(rows.tobytes())
        summary.likeness = digest.digest(), np.array(samples, np.uint8)
    return summary


class Suspects:
    """`add` the summary of each episode, and then ask which were `found`."""

    def __init__(self) -> None:
        self._groups: dict[tuple[tuple[str, ...], ...], dict[Place, Summary]] = {}
        self._originals: dict[bytes, list[tuple[Place, np.ndarray]]] = {}

    def add(self, place: Place, summary: Summary) -> None:
        if self._groups.setdefault(summary.layout, {}).setdefault(place, summary) is not summary:
            return
        if summary.likeness and (original := self._original(place, *summary.likeness)):
            of_split = "" if original[0] == place[0] else f" of {original[0]}"
            summary.reasons.append(f"a duplicate of episode {original[1]}{of_split}")

    def found(self) -> dict[Place, list[str]]:
        """The reasons to suspect each episode that has any."""
        found = collections.defaultdict(list)
        for (_, actions), group in self._groups.items():
            places, summaries = list(group), list(group.values())
            for index, reason in (
                *_lacking(summaries),
                *_standing_still(summaries),
                *_jumps(summaries, actions),
                *_odd_lengths(summaries),
                *((i, reason) for i, one in enumerate(summaries) for reason in one.reasons),
            ):
                found[places[index]].append(reason)
        return dict(sorted(found.items()))

    def _original(self, place: Place, digest: bytes, pictures: np.ndarray) -> Place | None:
        """One motion may be rendered in many scenes, so the pictures must agree as well."""
        earlier = self._originals.setdefault(digest, [])
        for other, theirs in earlier[-_MOST_COMPARED:]:
            if (np.abs(pictures.astype(int) - theirs) <= _REENCODED).all():
                return other
        earlier.append((place, pictures))
        return None


def _numbers(episode: Episode) -> dict[str, np.ndarray]:
    """The actions and measurements, each as `[steps, dimensions]`."""
    numbers = {}
    for column in sorted(episode.columns, key=lambda column: column.key):
        name, rows, width = column.key.lower(), column.rows, math.prod(column.rows.shape[1:])
        if (
            rows.dtype.kind in ("biuf" if _ACTION.search(name) else "f")
            and not (column.is_constant or column.is_ragged or _BOOKKEEPING.search(name))
            and len(rows) == episode.length
            and 0 < width <= _MOST_DIMENSIONS
        ):
            values = rows.reshape(len(rows), width).astype(np.float64)
            # Leaves out dimensions with NaN, or with a huge number that stands for it.
            numbers[column.key] = np.where((np.abs(values) < 1e30).all(0), values, 0)
    return numbers


def _wide_arrays(episode: Episode, cameras: Container[str]) -> Iterator[np.ndarray]:
    """Point clouds and the like, which tell apart the scenes of one motion."""
    for column in sorted(episode.columns, key=lambda column: column.key):
        is_wide = math.prod(column.rows.shape[1:]) > _MOST_DIMENSIONS
        if is_wide and column.rows.dtype != object and column.key not in cameras:
            yield column.rows


def _instruction(episode: Episode) -> list[bytes]:
    texts = {
        column.key: column.rows
        for column in episode.columns
        if column.rows.dtype == object and _INSTRUCTION.search(column.key.lower())
    }
    keys = [key for key in texts if INSTRUCTION in key] or texts
    return sorted({text.strip(b"\0 \t\r\n") for key in keys for text in texts[key].flat} - {b""})


def _reach(values: np.ndarray) -> np.ndarray:
    return (np.ptp(values, axis=0) if len(values) else np.zeros(values.shape[1])).astype(np.float32)


def _largest_changes(actions: np.ndarray) -> np.ndarray:
    """Four rows with a value for each dimension.

    They are its reach, its reach less sudden changes, its largest change, and the step of that
    change if it is sudden, or else 0.
    """
    # Zeros also pad the start.
    first = int(actions.any(1).argmax()) if actions.size else 0
    actions = actions[first:]
    if len(actions) < _FEWEST_STEPS:
        return np.zeros((4, actions.shape[1]), np.float32)
    before, after = actions[:-1], actions[1:]
    plain = np.abs(after - before)
    # Angles wrap, and quaternions and rotation vectors change sign, while nothing turns.
    changes = np.where(np.abs(after + before) < plain / 4, np.abs(after + before), plain)
    for turn in (np.pi, 2 * np.pi, 360):
        changes = np.where(np.abs(plain - turn) < turn / 20, np.abs(plain - turn), changes)
    # Grippers and flags switch between -1, 0 and 1, or among a few other values.
    is_setting = np.abs(actions - actions.round().clip(-1, 1)) < 0.05
    is_switch = is_setting[:-1] & is_setting[1:] & (plain > 0.5)
    has_few_values = np.count_nonzero(np.diff(np.sort(actions, 0), axis=0), 0) < 4
    candidates = np.where(is_switch | has_few_values, 0, changes)
    largest = candidates.max(0)
    # One wild value makes two changes.
    ordinary = np.sort(changes, 0)[-3 - len(changes) // 50]
    steps = np.where(largest > 5 * ordinary, first + 1 + candidates.argmax(0), 0)
    smooth = np.where(changes > 5 * ordinary, 0, after - before).cumsum(0)
    return np.array([_reach(actions), _reach(smooth), changes.max(0), steps], np.float32)


def _watch(summary: Summary, key: str, frames: np.ndarray, positions: np.ndarray) -> None:
    """Notes where one camera is dark, and where its picture stands still."""
    is_dark, length = frames.max(1) <= _DARK, len(frames)
    if is_dark.all():
        if np.ptp(frames):
            summary.covered.add(key)
        return
    summary.lit.add(key)
    if is_dark.sum() >= max(3, min(length / 10, _LONG_FREEZE)):
        steps = f"{is_dark.sum():,} of {length:,} steps, first at {is_dark.argmax()}"
        summary.reasons.append(f"camera {key!r} is black or missing in {steps}")
    start, shortest = 0, max(_FEWEST_STEPS, min(length / 4, _LONG_FREEZE))
    if (np.abs(np.diff(frames, axis=0)).max(1) <= 2 * _NOISE).sum() < shortest - 1:
        return
    for stop in range(1, length + 1):
        # Against the stretch's first frame, so that slow motion adds up.
        if stop < length and np.abs(frames[stop] - frames[start]).max() <= _NOISE:
            continue
        if stop - start >= shortest and not is_dark[start]:
            reason = f"camera {key!r} is frozen in steps {start}-{stop - 1}"
            if positions.size:
                summary.freezes.append((reason, _reach(positions[start:stop])))
            elif stop - start == length:
                summary.reasons.append(reason)
        start = stop


def _sampled(frames: np.ndarray) -> np.ndarray:
    """Four thumbnails from the first to the last, each at half its size."""
    chosen = frames[np.linspace(0, len(frames) - 1, 4).astype(int)]
    return chosen.reshape(4, _CELLS // 2, 2, _CELLS // 2, 2).mean((2, 4))


def _lacking(summaries: Sequence[Summary]) -> Iterator[tuple[int, str]]:
    """Datasets pad absent cameras and leave episodes unlabelled, so only a rare lack counts."""
    count = len(summaries)
    most = max(count // 5, min(1, count - 1))
    for key in sorted({key for one in summaries for key in one.lit | one.covered}):
        dark = [index for index, one in enumerate(summaries) if key not in one.lit]
        for index in dark:
            if len(dark) <= most or key in summaries[index].covered or not summaries[index].lit:
                yield index, f"camera {key!r} is black or missing throughout"
    unlabelled = [index for index, one in enumerate(summaries) if not one.has_instruction]
    if len(unlabelled) <= most:
        yield from ((index, "the instruction is empty") for index in unlabelled)
    elif len(unlabelled) < count:
        warn_once(
            f"{len(unlabelled):,} of {count:,} episodes have no instruction. That is usual in "
            "this dataset, so they are not suspect."
        )


def _standing_still(summaries: Sequence[Summary]) -> Iterator[tuple[int, str]]:
    usual = np.quantile([one.reach for one in summaries], 0.75, axis=0)
    # A joint that is never used holds only noise.
    noise = np.quantile(usual, 0.75) / 100 if usual.size else 0
    is_used = usual > noise
    for index, one in enumerate(summaries):
        if one.can_be_at_rest and (one.reach <= np.maximum(_AT_REST * usual, noise)).all():
            yield index, "nothing moves"
        for reason, reach in one.freezes:
            # One dimension alone may be a gripper that is out of view.
            if (reach > _MOVING * usual)[is_used].sum() >= max(1, min(2, is_used.sum())):
                yield index, f"{reason} while the robot moves"


def _jumps(summaries: Sequence[Summary], names: Sequence[str]) -> Iterator[tuple[int, str]]:
    reach, smooth_reach, largest, steps = np.stack([one.changes for one in summaries], 1)
    least = _JUMP * np.quantile(reach, 0.75, axis=0, method="lower")
    if len(summaries) > 1:
        least = np.maximum(least, 3 * np.quantile(largest, 0.75, axis=0, method="lower"))
    if len(summaries) < _FEWEST_EPISODES:
        # Too few show which joints are idle, so those are measured against the busiest.
        busiest = smooth_reach.max(1, keepdims=True, initial=0)
        least = np.maximum(least, np.maximum(2 * smooth_reach, busiest / 50))
    is_gripper = np.array(["grip" in name.lower() for name in names], bool)
    is_jump = (steps > 0) & (largest > least) & ~is_gripper
    for index in np.flatnonzero(is_jump.any(1)).tolist():
        worst = (largest[index] * is_jump[index]).argmax()
        yield index, f"{names[worst]} jumps at step {steps[index, worst]:.0f}"


def _odd_lengths(summaries: Sequence[Summary]) -> Iterator[tuple[int, str]]:
    if len(summaries) < _FEWEST_EPISODES:
        return
    logs = np.log([max(one.length, 1) for one in summaries])
    low, middle, high = np.quantile(logs, [0.25, 0.5, 0.75])
    is_outside = (logs < low - 3 * (high - low)) | (logs > high + 3 * (high - low))
    for index in np.flatnonzero(is_outside & (np.abs(logs - middle) > np.log(3))).tolist():
        steps = counted(summaries[index].length, "step")
        yield index, f"it has {steps}, and the median is {np.exp(middle):,.0f}"
