"""Episodes as people list them: `3,7-9`, `val:2`, or a file with such entries and `#` comments."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from dlimp._base import annotations

_ENTRY = re.compile(r"(?:(\w[\w.-]*):)?([0-9]{1,18})(?:-([0-9]{1,18}))?")


def read(texts: Iterable[str], counts: Mapping[str, int], flag: str) -> dict[str, list[int]]:
    """For each split of `counts`, its listed numbers in order. Ranges include their end."""
    chosen: dict[str, set[int]] = {split: set() for split in counts}
    for where, entry in (found for text in texts for found in _entries(text, flag)):
        match = _ENTRY.fullmatch(entry)
        if not match:
            raise ValueError(
                f"{where}: {entry!r} is no episode. Give numbers and ranges such as 3,7-9, or a "
                "file of them in which other text follows a #."
            )
        split = match[1] or (next(iter(counts)) if len(counts) == 1 else "")
        if split not in counts:
            raise ValueError(
                f"{where}: {entry!r} must name one of the splits {list(counts)}, as in "
                f"{next(iter(counts))}:{match[2]}."
            )
        first, last = int(match[2]), int(match[3] or match[2])
        if not first <= last < counts[split]:
            raise ValueError(
                f"{where}: {entry!r} is not among the episodes of {split}, which are 0-"
                f"{counts[split] - 1}."
            )
        chosen[split].update(range(first, last + 1))
    return {split: sorted(numbers) for split, numbers in chosen.items()}


def _entries(text: str, flag: str) -> list[tuple[str, str]]:
    is_numbers = all(map(_ENTRY.fullmatch, _split(text)))
    if is_numbers or not os.path.isfile(path := os.path.expanduser(text)):
        return [(flag, entry) for entry in _split(text) or [text]]
    return [
        (f"{path}, line {number}", entry)
        for number, line in enumerate(annotations.read_text(Path(path)).splitlines(), 1)
        for entry in _split(line.partition("#")[0])
    ]


def _split(text: str) -> list[str]:
    return re.findall(r'[^\s,;"\[\]]+', re.sub(r"\s*([-:])\s*", r"\1", text))
