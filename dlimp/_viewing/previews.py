"""Writes some episodes of a dataset as a page or a video."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dlimp._viewing import page, scenes
from dlimp._viewing.opening import ALL, StoredDataset
from dlimp._viewing.splits import open_split
from dlimp._viewing.wording import counted, episode_range


@dataclass(frozen=True)
class Settings:
    start: int
    episodes: int
    fps: int
    size: int
    max_frames: int


def write(stored: StoredDataset, split_name: str, output: Path, settings: Settings) -> str:
    """Returns which episodes it wrote, in words."""
    split = open_split(stored, split_name)
    first, total = settings.start, split.episode_count
    shown = range(total)[first : first + settings.episodes]
    if not shown:
        held = f"the split {split.name!r} has {counted(total, 'episode')}"
        raise ValueError(f"There is no episode {first}: {held}, numbered from 0.")
    summary = f"{episode_range(shown)} of {total:,}"
    if split.name != ALL:
        summary += f" in {split.name}"

    def read_scenes() -> Iterator[scenes.Scene]:
        for episode in split.episodes(first, settings.episodes):
            yield scenes.arrange(episode, split.columns)

    with _replacing(output) as draft:
        if output.suffix.lower() == ".mp4":
            from dlimp._viewing import movie

            movie.write(read_scenes, str(draft), settings.fps, settings.size)
        else:
            limits = (settings.fps, settings.size, settings.max_frames)
            draft.write_text(page.render(read_scenes(), stored.path, summary, *limits), "utf-8")
    return summary


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A draft that takes the place of `path` only if it is finished."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give --output the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        os.replace(draft, path)
