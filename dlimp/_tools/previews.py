"""Writes some episodes of a dataset as a page or a video."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dlimp._base import storage
from dlimp._base.wording import counted, episode_range
from dlimp._formats.opening import ALL, StoredDataset
from dlimp._tools import page, scenes
from dlimp._tools.reading import episodes_of

_FPS = 10


@dataclass(frozen=True)
class Settings:
    start: int
    episodes: int
    # None for the dataset's own.
    fps: int | None
    size: int
    max_frames: int


def write(stored: StoredDataset, split: str, output: Path, settings: Settings) -> str:
    """Returns which episodes it wrote, in words."""
    source = stored.source(split)
    first, total = settings.start, len(source)
    shown = range(total)[first : first + settings.episodes]
    if not shown:
        held = f"the split {split!r} has {counted(total, 'episode')}"
        raise ValueError(f"There is no episode {first}: {held}, numbered from 0.")
    summary = f"{episode_range(shown)} of {total:,}"
    if split != ALL:
        summary += f" in {split}"

    fps = settings.fps or max(1, round(source.about.fps or _FPS))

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
            limits = (fps, settings.size, settings.max_frames)
            Path(draft).write_text(
                page.render(read_scenes(), stored.path, summary, *limits), "utf-8"
            )
    return summary
