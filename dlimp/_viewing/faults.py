"""Something wrong with a dataset, and where it is."""

from dataclasses import dataclass

from dlimp._viewing.opening import ALL
from dlimp._viewing.wording import episode_range, one_line


@dataclass(frozen=True)
class Fault:
    path: str
    problem: str
    # The episodes that it touches, if any, and the first one's place in the file.
    split: str = ""
    episodes: range = range(0)
    record: int = 0

    def __str__(self) -> str:
        split = "" if self.split == ALL else f"{self.split} "
        place = f"{split}{episode_range(self.episodes)} (record {self.record}): "
        return one_line(f"{self.path}: {place if self.episodes else ''}{self.problem}")
