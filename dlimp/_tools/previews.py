"""Writes some episodes of a dataset as a page or a video."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dlimp._base import episode_lists, storage
from dlimp._base.notices import warn_once
from dlimp._base.wording import counted
from dlimp._formats.opening import ALL, StoredDataset
from dlimp._tools import listing, page, scenes
from dlimp._tools.reading import episodes_of

_FPS = 10
_MOST_RANGES_NAMED = 6


@dataclass(frozen=True)
class Settings:
    start: int
    # How many, or which ones as `episode_lists` reads them.
    episodes: int | str
    # None for the dataset's own.
    fps: float | None
    size: int
    max_frames: int


def write(stored: StoredDataset, split: str, output: Path, settings: Settings) -> str:
    """Returns which episodes it wrote, in words."""
    source = stored.source(split)
    shown = _choose(stored, split, len(source), settings)
    summary = f"{_in_words(shown)} of {len(source):,}"
    if split != ALL:
        summary += f" in {split}"

    fps = settings.fps or source.about.fps or _FPS

    def read_scenes() -> Iterator[scenes.Scene]:
        for number, episode in episodes_of(source, shown, split):
            yield scenes.arrange(source, number, episode)

    if output.is_dir():
        raise IsADirectoryError(f"{output} is a folder. Give --output the name of a file.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with storage.replacing(str(output)) as draft:
        if output.suffix.lower() == ".mp4":
            from dlimp._tools import movie

            movie.write(read_scenes, draft, fps, settings.size)
        else:
            data = page.embed(read_scenes(), settings.size, settings.max_frames)
            data |= {"fps": fps, "list": listing.list_episodes(stored, source, split)}
            rate = _rate_in_words(settings.fps, source.about.fps)
            Path(draft).write_text(page.render(stored.path, f"{summary} {rate}", data), "utf-8")
    return summary


def _choose(stored: StoredDataset, split: str, total: int, settings: Settings) -> Sequence[int]:
    first, asked = settings.start, settings.episodes
    if isinstance(asked, str) and total:
        if first:
            raise ValueError("--start goes with a count of episodes. Leave it out with a list.")
        return _listed(stored, split, total, asked)
    if isinstance(asked, str) or first >= total:
        held = f"the split {split!r} has {counted(total, 'episode')}"
        raise ValueError(f"There is no episode {first}: {held}, numbered from 0.")
    return range(total)[first : first + asked]


def _listed(stored: StoredDataset, split: str, total: int, text: str) -> list[int]:
    """Plain numbers are of this split. A file for the whole dataset may name other splits too."""
    try:
        chosen = episode_lists.read([text], {split: total}, "--episodes")
    except ValueError as error:
        if split not in stored.splits:
            raise
        counts = {name: len(stored.source(name)) for name in stored.splits}
        try:
            chosen = episode_lists.read([text], counts, "--episodes")
        except ValueError:
            raise error from None
    others = [name for name, numbers in chosen.items() if numbers and name != split]
    advice = f" Pass --split {others[0]} to see those of {others[0]}." if others else ""
    if not chosen[split]:
        raise ValueError(f"--episodes: {text} lists no episode of {split}.{advice}")
    if others:
        warn_once(f"Only the listed episodes of {split} are shown.{advice}")
    return chosen[split]


def _in_words(numbers: Sequence[int]) -> str:
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    if len(runs) > _MOST_RANGES_NAMED:
        return counted(len(numbers), "episode")
    ranges = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"episode{'s' * (len(numbers) > 1)} {', '.join(ranges)}"


def _rate_in_words(asked: float | None, recorded: float | None) -> str:
    if not asked and not recorded:
        return f"at {_FPS} fps. The dataset gives no rate, which --fps sets"
    differs = asked and recorded and asked != recorded
    return f"at {asked or recorded:.4g} fps" + (f", recorded at {recorded:.4g}" if differs else "")
