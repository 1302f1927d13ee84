"""Episodes as people list them: `3,7-9`, `val:2`, or a file with such entries and `#` comments."""

import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from dlimp._base import annotations
from dlimp._base.notices import warn_once

# A spreadsheet may write 3 as 3.0.
_NUMBER = r"([0-9]{1,18})(?:\.00?)?"
_ENTRY = re.compile(rf"(?:(\w[\w.-]*):)?{_NUMBER}(?:-{_NUMBER})?")
_HEADER = re.compile(r"episodes?|episode_?(index|number)|sep=.?", re.IGNORECASE)
# What a spreadsheet writes for a formula that failed, which would pass for a comment.
_FAILED_CELL = re.compile(r'"?#(N/A\b|[A-Z/0]+[!?])')
# 1,002 anywhere, 1,200 as a quoted cell, and 1 200 as a whole line.
_THOUSANDS = re.compile(r'\b[1-9]\d{0,2},0\d\d\b|"\d{1,3},\d{3}"|^"?\d{1,3}\s\d{3}"?$')
# The one split of undivided TFRecords goes by both names.
_UNDIVIDED = {"all", "train"}


def read(texts: Iterable[str], counts: Mapping[str, int], flag: str) -> dict[str, list[int]]:
    """For each split of `counts`, its listed numbers in order. Ranges include their end."""
    chosen: dict[str, set[int]] = {split: set() for split in counts}
    for where, line in (found for text in texts for found in _lines(text, flag)):
        for split, numbers in parse(line, counts, where):
            chosen[split].update(numbers)
    return {split: sorted(numbers) for split, numbers in chosen.items()}


def parse(
    text: str, counts: Mapping[str, int], where: str, split: str = ""
) -> list[tuple[str, range]]:
    """The entries of one line. `split` is for those that name none."""
    if found := _THOUSANDS.search(text.strip()):
        raise ValueError(
            f"{where}: {found[0]} may be one episode or two. Write one as 1200, and two as 1;200."
        )
    return [_entry(entry, counts, where, split) for entry in _split(text)]


def _entry(entry: str, counts: Mapping[str, int], where: str, split: str) -> tuple[str, range]:
    match = _ENTRY.fullmatch(entry)
    if not match:
        raise ValueError(
            f"{where}: {entry[:100]!r} is no episode. Give only numbers and ranges such as 3,7-9. "
            "In a list, put a # before any title or other column."
        )
    split, some = match[1] or split, next(iter(counts), "train")
    if len(counts) == 1 and (not split or {split, some} <= _UNDIVIDED):
        split = some
    if split not in counts:
        raise ValueError(
            f"{where}: {entry!r} must name one of the splits {list(counts)}, as in "
            f"{some}:{match[2]}."
        )
    first, last = int(match[2]), int(match[3] or match[2])
    if first > last:
        raise ValueError(f"{where}: {entry!r} runs backwards. Write {last}-{first}.")
    if last >= counts[split]:
        held = f"which are 0-{counts[split] - 1}" if counts[split] else "which has none"
        raise ValueError(f"{where}: {entry!r} is not among the episodes of {split}, {held}.")
    return split, range(first, last + 1)


def _lines(text: str, flag: str) -> list[tuple[str, str]]:
    """Each line that holds entries, with its place for errors."""
    entries, path = _split(text), os.path.expanduser(text)
    if entries and all(map(_ENTRY.fullmatch, entries)):
        return [(flag, text)]
    if not os.path.exists(path) or os.path.isdir(path):
        raise ValueError(
            f"{flag}: {text[:200]!r} is neither a file nor numbers and ranges such as 3,7-9."
        )
    contents, found = annotations.read_text(Path(path)), []
    for number, line in enumerate(io.StringIO(contents, newline=None), 1):
        where, listed = f"{path}, line {number}", line.partition("#")[0]
        if failed := _FAILED_CELL.match(line):
            raise ValueError(f"{where}: {failed[0]} is a spreadsheet's error. Fill in the episode.")
        words = _split(listed)
        if not words or _HEADER.fullmatch("".join(words)):
            continue
        if any(map(_HEADER.fullmatch, words)) and not any(map(_ENTRY.fullmatch, words)):
            # Another column may say which rows are meant, so it cannot be passed over.
            raise ValueError(f"{where} has several columns. Save only that of the episodes.")
        found.append((where, listed))
    if not found and "#" not in contents:
        warn_once(f"{flag}: {path} lists no episodes.")
    return found


def _split(text: str) -> list[str]:
    # Word processors turn the hyphen of a range into a dash.
    text = " ".join(text.replace("\N{EN DASH}", "-").split())
    return re.findall(r'[^ ,;"\[\]]+', re.sub(r" ?([-:]) ?", r"\1", text))
