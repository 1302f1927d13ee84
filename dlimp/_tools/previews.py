"""Writes some episodes of a dataset as a page or a video."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dlimp._base import episode_lists, storage
from dlimp._base.notices import warn_once
from dlimp._base.wording import counted, one_line
from dlimp._formats.opening import ALL, StoredDataset
from dlimp._formats.source import EpisodeError, Source
from dlimp._tools import listing, page, scenes
from dlimp._tools.reading import with_progress
from dlimp._write.tags import Tagger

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
    # A line for a shell that writes the same page again, once `--episodes` is added.
    command: str


@dataclass
class _Chosen:
    """The episodes to play."""

    source: Source
    split: str
    numbers: Sequence[int]
    # Why `read` has passed over an episode, by its number.
    faults: dict[int, str] = field(default_factory=dict)

    def read(self) -> Iterator[scenes.Scene]:
        for number in with_progress(self.numbers, self.split, len(self.numbers)):
            try:
                # Frames stay references, since a whole episode's may not fit in memory.
                yield scenes.arrange(self.source, number, self.source.read(number, lazy=True))
            except EpisodeError as error:
                self.faults[number] = one_line(error.cause)
                warn_once(one_line(error))

    def summary(self) -> str:
        played = [number for number in self.numbers if number not in self.faults]
        place = "" if self.split == ALL else f" in {self.split}"
        return f"{_in_words(played)} of {len(self.source):,}{place}"


def write(stored: StoredDataset, split: str, output: Path, settings: Settings) -> str:
    """Returns which episodes it wrote, in words."""
    source = stored.source(split)
    chosen = _Chosen(source, split, _choose(stored, split, len(source), settings))
    fps = settings.fps or source.about.fps or _FPS
    if output.is_dir():
        raise IsADirectoryError(f"{output} is a folder. Give --output the name of a file.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with storage.replacing(str(output)) as draft:
        if output.suffix.lower() == ".mp4":
            from dlimp._tools import movie

            movie.write(chosen.read, draft, fps, settings.size)
        else:
            Path(draft).write_text(_page(stored, chosen, fps, settings), "utf-8")
    return chosen.summary()


def _page(stored: StoredDataset, chosen: _Chosen, fps: float, settings: Settings) -> str:
    data = page.embed(chosen.read(), settings.size, settings.max_frames)
    listed = listing.list_episodes(stored, chosen.source, chosen.split)
    # The list reads only instructions, so it misses a fault in any other key.
    for number, fault in chosen.faults.items():
        listed["rows"][number]["fault"] = fault
    data |= {"fps": fps, "list": listed, "first": chosen.numbers[0], "command": settings.command}
    summary = f"{chosen.summary()} {_rate_in_words(settings.fps, chosen.source.about.fps)}"
    if any(_is_thinned(episode) for episode in data["episodes"]):
        most = counted(settings.max_frames, "picture")
        summary += f". A camera keeps at most {most} of an episode, which --max-frames sets"
    return page.render(stored.path, summary, data)


def _is_thinned(episode: dict[str, Any]) -> bool:
    return bool(episode["cameras"]) and len(episode["pictureSteps"]) < episode["length"]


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
        chosen, tagged = episode_lists.read(text, {split: total}, "--episodes")
    except ValueError as error:
        if split not in stored.splits:
            raise
        counts = {name: len(stored.source(name)) for name in stored.splits}
        try:
            chosen, tagged = episode_lists.read(text, counts, "--episodes")
        except ValueError:
            raise error from None
    if tagged:
        names = stored.splits if split in stored.splits else [split]
        sources = {name: stored.source(name) for name in names}
        places = ((name, number) for name in names for number in range(len(sources[name])))
        tagger = Tagger({at: (stored.format, sources[at[0]].locate(at[1])) for at in places})
        for name, number in filter(None, map(tagger.find, tagged)):
            chosen[name] = sorted({*chosen.get(name, ()), number})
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
    if not runs or len(runs) > _MOST_RANGES_NAMED:
        return counted(len(numbers), "episode")
    ranges = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"episode{'s' * (len(numbers) > 1)} {', '.join(ranges)}"


def _rate_in_words(asked: float | None, recorded: float | None) -> str:
    if not asked and not recorded:
        return f"at {_FPS} fps. The dataset gives no rate, which --fps sets"
    differs = asked and recorded and asked != recorded
    return f"at {asked or recorded:.4g} fps" + (f", recorded at {recorded:.4g}" if differs else "")
